"""Whether the harm of a swap may be that of something which goes with the feature."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from compolens.stats.estimate import Estimate, Sample
from compolens.stats.verdicts import Baseline
from compolens.syntax.causal.labelled import LabelledSplit, Unlabelled
from compolens.syntax.causal.residuals import Residuals
from compolens.syntax.causal.swap import Donor, Swap
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.intervention import erasing
from compolens.syntax.erasers.matching import explained_share, scaled_rest

_KEPT, _KEPT_IF_RIGHT = 0.8, 0.4  # of a swap's harm, after matching
_RIGHT = 0.95  # an accuracy
_EXPLAINED = 0.95  # then at most one token in 40 can have the code of another label
# Only the few examples in which a correlate disagrees can show a change, so a small one counts.
_LEAST, _TAIL = 0.5, 0.1  # a share of the margin; the chance that noise alone counts
_FACTORS = (2, -2)

Scores = Float[np.ndarray, " example"]


class Correlates:
    """The checks of one split. Each runs only if those before it found nothing.

    Args:
        split: The split and its scrubber.
        under: `under(edit, run)` scores the split in a block, with `run(score, batch)` if given.
        donors: Those of the swap.
        groups: Of the split's examples.
    """

    def __init__(
        self, split: LabelledSplit, under: Callable[..., Scores], donors: list[Donor], groups: Any
    ) -> None:
        self._split, self._under, self._donors, self._groups = split, under, donors, groups

    def doubt(self, baseline: Baseline, swapped: Estimate) -> str | None:
        """Why the model may follow something else, if it may."""
        if any(fit.own_directions is None for fit in self._split.scrubber._fits.values()):
            return (
                "a scrubber from an earlier release does not tell the feature from what goes with "
                "it. Fit it again"
            )
        try:
            poorly = bool(self._poorly_matched(baseline, swapped, _KEPT))
            residuals = Residuals(self._split, unmatched=poorly)
            # Each way of scaling has false alarms of its own, so both must show it.
            reason = self._scaled(baseline, residuals, widely=False)
            reason = reason and self._scaled(baseline, residuals, widely=True)
        except Unlabelled as cause:
            return self._without_labels(baseline, swapped, cause)
        # Where a correlate disagrees, the model is either right, which that check shows, or wrong.
        errs = baseline.intact.value < _RIGHT
        kept = _KEPT if errs else _KEPT_IF_RIGHT
        reason = reason or self._poorly_matched(baseline, swapped, kept)
        reason = reason or (self._mirrored(baseline) if errs else None)
        return reason and f"{reason}. More varied or more balanced data may settle it"

    def _without_labels(
        self, baseline: Baseline, swapped: Estimate, cause: Exception
    ) -> str | None:
        """Then only a clean code can say what the feature's value is."""
        scrubber, fits = self._split.scrubber, self._split.scrubber._fits.values()
        settle = f"The labels of this split may settle it. {cause}"
        if not any(map(probe.clean, scrubber._checks)) and all(
            explained_share(fit, scrubber._explained(fit)) < _EXPLAINED for fit in fits
        ):
            return (
                f"its code is noisy, and may include something else that the model reads. {settle}"
            )
        reason = self._poorly_matched(baseline, swapped, _KEPT) or self._mirrored(baseline)
        if not reason:
            pair = [own for f in _FACTORS if (own := self._with_rest(f)) is not None]
            reason = self._followed(baseline, pair) if pair else None
        return reason and f"{reason}. {settle}"

    @cached_property
    def _unmatched(self) -> float:
        """The score with as large a swap along the eraser's directions."""
        split = self._split
        subspaces = {site: fit.unmatched for site, fit in split.scrubber._fits.items()}
        swap = Swap(split.host, subspaces, self._donors, split.seed)
        return float(self._under(swap.applied(), swap.scored).mean())

    def _poorly_matched(self, baseline: Baseline, swapped: Estimate, kept: float) -> str | None:
        """Matching is seldom perfect. If it takes away much of the harm, so might a better one."""
        intact, unmatched = baseline.intact.value, self._unmatched
        if intact - swapped.value >= kept * (intact - unmatched):
            return None
        return (
            f"the swap takes the score from {intact:.2f} to {unmatched:.2f} along the eraser's "
            f"directions, and only to {swapped.value:.2f} along those in which similar tokens "
            "differ. So the harm may come from what correlates with the feature"
        )

    def _mirrored(self, baseline: Baseline) -> str | None:
        """If the answers follow the feature, mirroring or removing a correlate mends mistakes."""
        intact, least = baseline.intact.value, _LEAST * baseline.threshold.value
        for factor, harm in ((-1, least), (0, 1.0)):
            if (scores := self._with_rest(factor)) is None:
                return None
            if not -max(least, (1 - intact) / 2) <= intact - scores.mean() <= harm:
                return (
                    "the swap also moves something that goes with it, which the model reads: "
                    f"changing that alone takes the score from {intact:.2f} to {scores.mean():.2f}"
                )
        return None

    def _scaled(self, baseline: Baseline, residuals: Residuals, *, widely: bool) -> str | None:
        pair = [self._under(residuals.scaled(f, widely=widely), residuals.scored) for f in _FACTORS]
        return self._followed(baseline, pair)

    def _followed(self, baseline: Baseline, pair: list[Scores]) -> str | None:
        """From the scores with the residual doubled, and with it doubled and reversed."""
        kept, turned = (Sample(own[None], groups=self._groups).mean() for own in pair)
        gain = kept - turned
        if gain.value <= _LEAST * baseline.threshold.value or gain.lower(_TAIL) <= 0:
            return None
        return (
            "the swap also moves something that the labels do not explain, and that the answers "
            f"follow: the score is {kept.value:.2f} with that doubled, and {turned.value:.2f} if "
            f"it is reversed too"
        )

    def _with_rest(self, factor: float) -> Scores | None:
        fits = self._split.scrubber._fits.items()
        found = {site: own for site, fit in fits if (own := scaled_rest(fit, factor))}
        return self._under(erasing(self._split.host, found)) if found else None

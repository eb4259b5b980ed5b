"""Whether the harm of a swap may be that of something which goes with the feature."""

from collections.abc import Callable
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
from compolens.syntax.erasers.matching import scaled_rest

_KEPT = 0.8  # of a swap's harm, after matching
# Only the few examples in which a correlate disagrees can show a change, so a small one counts.
_LEAST, _TAIL = 0.5, 0.1  # a share of the margin; the chance that noise alone counts
_FACTOR = 2
_BALANCE = "More varied or more balanced data may settle it"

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
        return (
            self._poorly_matched(baseline.intact.value, swapped.value)
            or self._mirrored(baseline)
            or self._residual_helps(baseline)
        )

    def _poorly_matched(self, intact: float, swapped: float) -> str | None:
        """Matching is seldom perfect. If it takes away much of the harm, so might a better one."""
        split = self._split
        subspaces = {site: fit.unmatched for site, fit in split.scrubber._fits.items()}
        swap = Swap(split.host, subspaces, self._donors, split.seed)
        unmatched = self._under(swap.applied(), swap.scored).mean()
        if intact - swapped >= _KEPT * (intact - unmatched):
            return None
        return (
            f"the swap takes the score from {intact:.2f} to {unmatched:.2f} along the eraser's "
            f"directions, and only to {swapped:.2f} along those in which similar tokens differ. So "
            "the harm may come from what correlates with the feature. More balanced data, or "
            "labels on tokens of one kind, may settle it"
        )

    def _mirrored(self, baseline: Baseline) -> str | None:
        """If the answers follow the feature, a mirror image of a correlate mends the mistakes."""
        if (scores := self._with_rest(-1)) is None:
            return None
        intact, least = baseline.intact.value, _LEAST * baseline.threshold.value
        if -max(least, (1 - intact) / 2) <= intact - scores.mean() <= least:
            return None
        return (
            "the swap also moves something that goes with it, which the model reads: changing "
            f"that alone takes the score from {intact:.2f} to {scores.mean():.2f}. {_BALANCE}"
        )

    def _residual_helps(self, baseline: Baseline) -> str | None:
        """Without labels, only a clean code can say what the feature's value is."""
        try:
            residuals = Residuals(self._split)
            pair = [self._under(residuals.scaled(f), residuals.scored) for f in (_FACTOR, -_FACTOR)]
        except Unlabelled as cause:
            if not any(map(probe.clean, self._split.scrubber._checks)):
                return (
                    "a probe often misreads it, so its code may include something else that the "
                    f"model reads. The labels of this split can tell them apart. {cause}"
                )
            pair = [own for f in (_FACTOR, -_FACTOR) if (own := self._with_rest(f)) is not None]
        if not pair:
            return None
        kept, turned = (Sample(own[None], groups=self._groups).mean() for own in pair)
        gain = kept - turned
        if gain.value <= _LEAST * baseline.threshold.value or gain.lower(_TAIL) <= 0:
            return None
        return (
            "the swap also moves something that the labels do not explain, and that the answers "
            f"follow: the score is {kept.value:.2f} with that doubled, and {turned.value:.2f} if "
            f"it is reversed too. {_BALANCE}"
        )

    def _with_rest(self, factor: float) -> Scores | None:
        fits = self._split.scrubber._fits.items()
        found = {site: own for site, fit in fits if (own := scaled_rest(fit, factor))}
        return self._under(erasing(self._split.host, found)) if found else None

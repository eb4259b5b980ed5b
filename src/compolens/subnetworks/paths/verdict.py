"""From the falls of a metric under path patching to a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from compolens.core.data.groups import Grouping
from compolens.stats.estimate import Estimate, Sample, known, t_half_width
from compolens.stats.verdicts import (
    DOES_NOT,
    INCONCLUSIVE,
    MIN_TO_SHOW_NO_EFFECT,
    Finding,
    clearly_above,
    too_few,
    what_would_settle,
)

ALL, THROUGH, AROUND = "all paths", "through the receivers", "around the receivers"
CONTROLS = ("random senders", "random receivers")
ACTS_THROUGH, COUNTERACTED = "acts through", "counteracted"
_LEAST = 0.01  # of the gap. Shares of any smaller effect may be shares of rounding.

Falls = Float[np.ndarray, "draw example"]


@dataclass(frozen=True)
class Evidence:
    """How far the metric falls under each condition.

    Attributes:
        gap: How far it falls on the counterfactual itself.
        margin: The smallest effect that counts, as a share of that of all paths.
        scarce: The controls that had too few other units to draw from.
    """

    falls: Mapping[str, Falls]
    gap: Float[np.ndarray, " example"]
    grouping: Grouping
    margin: float
    scarce: tuple[str, ...] = ()

    def rows(self) -> list[dict[str, Any]]:
        """Each condition's effect with its interval, and its share of the whole."""
        whole, rows = self.falls[ALL].mean(), []
        for name, falls in self.falls.items():
            own = self._estimate(falls, name)
            row = {"condition": name, "effect": own.value, "low": own.lower(), "high": own.upper()}
            rows.append(row | {"share": own.value / whole if self._senders_matter() else np.nan})
        return rows

    def finding(self) -> Finding:
        """The verdict, and for an open one what would settle it."""
        if obstacle := self._obstacle():
            return Finding(INCONCLUSIVE, obstacle)
        verdict, reason = self._judge()
        if verdict == INCONCLUSIVE and self._times(30)._judge().verdict != INCONCLUSIVE:
            reason += ". " + what_would_settle(
                self.grouping, lambda n: self._times(n)._judge().verdict == INCONCLUSIVE
            )
        return Finding(verdict, f"{reason}.")

    def _obstacle(self) -> str | None:
        if reason := too_few(self.grouping.distinct):
            return f"{reason}."
        if not self.gap.mean() > t_half_width(self.gap, groups=self.grouping.groups):
            return (
                "The prompts do not clearly do better than their counterfactuals, so patching has "
                "nothing to take away. Use a task that the model can do, counterfactuals that "
                "change the answer, and enough groups."
            )
        if not self._senders_matter():
            return (
                "The senders have no clear effect on these examples, so there is nothing to trace. "
                "Choose them with rank_units."
            )
        return None

    def _senders_matter(self) -> bool:
        whole = self.falls[ALL][0]
        least = abs(whole.mean()) - t_half_width(whole, groups=self.grouping.groups)
        return bool(least > _LEAST * abs(self.gap.mean()))

    def _judge(self) -> Finding:
        falls, sign = self.falls, float(np.sign(self.falls[ALL].mean()))
        effects = {name: self._estimate(sign * own, name) for name, own in falls.items()}
        threshold, through = effects[ALL] * self.margin, effects[THROUGH]
        for verdict, side in ((ACTS_THROUGH, 1), (COUNTERACTED, -1)):
            if not clearly_above(through * side, threshold):
                continue
            for control in CONTROLS:
                # A draw that pushes the other way counts as doing nothing, and not as spread.
                drawn = sign * side * falls[control]
                drawn = drawn - drawn.mean(1, keepdims=True).clip(max=0)
                if not clearly_above(through * side, self._estimate(drawn, control)):
                    return Finding(INCONCLUSIVE, self._unspecific(control))
            if side < 0:
                return Finding(verdict, "What passes through the receivers works against the rest")
            rest = "Some of the effect also goes around them"
            if not clearly_above(effects[AROUND], threshold):
                small = self._is_small(falls[AROUND], threshold)
                rest = "Little goes around them" if small else "How much goes around them is open"
            return Finding(verdict, f"The senders act through the receivers. {rest}")
        if not self._is_small(falls[THROUGH], threshold):
            return Finding(
                INCONCLUSIVE,
                f"The paths carry neither clearly more nor clearly less than {self.margin:.0%} of "
                "the senders' effect",
            )
        # Where either of two routes keeps the answer, patching one alone changes nothing.
        if not self._is_small(falls[ALL] - falls[AROUND], threshold):
            return Finding(
                INCONCLUSIVE,
                "Patching the paths alone does little, but they may matter once the senders' other "
                "paths are patched too, as a backup does",
            )
        return Finding(DOES_NOT, "The senders matter, but act by other paths")

    def _unspecific(self, control: str) -> str:
        reason = f"The paths carry an effect, but not clearly more than with {control}"
        if control in self.scarce:
            return f"{reason}. Their layers have too few other units to draw from: choose fewer"
        return f"{reason}. Other units may do the same; if the draws differ, raise controls="

    def _is_small(self, falls: Falls, threshold: Estimate) -> bool:
        """By its size in each example, so that effects of both signs do not cancel."""
        enough = self.grouping.distinct >= MIN_TO_SHOW_NO_EFFECT
        return enough and clearly_above(threshold, self._estimate(abs(falls), "size", signed=False))

    def _estimate(self, falls: Falls, name: str, *, signed: bool = True) -> Estimate:
        """The intervals need bounds, and get those of the largest fall that was seen."""
        high = max(self._largest, float(abs(falls).max()))
        low = -high * signed
        sample = Sample((falls - low) / (high - low), None, name, self.grouping.groups)
        return sample.mean() * (high - low) + known(low)

    @cached_property
    def _largest(self) -> float:
        return max(float(abs(falls).max()) for falls in self.falls.values()) or 1.0

    def _times(self, copies: int) -> "Evidence":
        falls = {name: np.tile(own, copies) for name, own in self.falls.items()}
        return replace(self, falls=falls, grouping=self.grouping.times(copies))

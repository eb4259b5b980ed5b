"""Which units the test could not have found, and what would help."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compolens.neurons.results import summary
from compolens.stats.permutation import FALSE_DISCOVERY_RATE


class Power:
    """From the numbers and settings of an `Explanations`.

    Attributes:
        untestable: The units that would not beat chance even if they matched their formula.
        is_lacking: Whether that holds for most units, and none passes.
        noun: What the test counts.
    """

    def __init__(self, numbers: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> None:
        q_values, self._matched = numbers["q_value"], numbers["matched_groups"]
        self._passing = int((q_values <= FALSE_DISCOVERY_RATE).sum())
        self._tested, self._groups = int((~np.isnan(q_values)).sum()), settings["groups"]
        needed = FALSE_DISCOVERY_RATE * (self._passing + 1) / max(self._tested, 1)  # for one more
        self.untestable = (q_values > FALSE_DISCOVERY_RATE) & (numbers["least_p"] > needed)
        self.is_lacking = bool(not self._passing and 2 * self.untestable.sum() > self._tested)
        samples = "images" if len(settings["grid"]) == 2 else "samples"
        self.noun = "groups" if self._groups < len(numbers["held_out"]) else samples

    def evidence(self) -> str:
        """What the test has shown, and what it could not."""
        remedy, powerless = "", int(self.untestable.sum())
        if powerless:
            remedy = _remedy(
                int(np.median(self._matched[self.untestable])), self._groups, self.noun
            )
        counts = (self._passing, len(self.untestable), self._tested, powerless)
        return summary.evidence(*counts, self.noun, remedy)


def _remedy(typical: int, count: int, noun: str) -> str:
    """For units that, or whose formulas, occur in a `typical` number of the samples or groups."""
    if not typical:  # it was not recorded
        return f"Use more {noun}."
    note = " Near copies are one group, unless groups= is given." * (noun == "groups")
    if 2 * typical > count:
        return (
            f"Such units are active alike in most of the {count} {noun}, so permuting those "
            f"changes little. Use more {noun}, or a higher threshold.{note}"
        )
    return (
        f"Such a unit, or its formula, typically occurs in {typical} of the {count} {noun}. Use "
        f"more {noun}, or raise top_fraction if it is the unit that is rare.{note}"
    )

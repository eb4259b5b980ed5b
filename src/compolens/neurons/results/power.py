"""Which units the test could not have found, and what would help."""

import numpy as np
from jaxtyping import Bool, Float

from compolens.stats.permutation import FALSE_DISCOVERY_RATE


def untestable(
    least_p: Float[np.ndarray, " unit"], q_values: Float[np.ndarray, " unit"]
) -> Bool[np.ndarray, " unit"]:
    """The units that would not beat chance even if they matched their formula perfectly."""
    passing, tested = (q_values <= FALSE_DISCOVERY_RATE).sum(), (~np.isnan(q_values)).sum()
    needed = FALSE_DISCOVERY_RATE * (passing + 1) / max(tested, 1)  # for one more to pass
    return (q_values > FALSE_DISCOVERY_RATE) & (least_p > needed)


def remedy(typical: int, count: int, noun: str) -> str:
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

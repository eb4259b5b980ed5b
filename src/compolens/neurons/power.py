"""Which units the permutation test could not have found, and how much more data it would take."""

import math

import numpy as np
from jaxtyping import Bool, Float

from compolens.stats.permutation import FALSE_DISCOVERY_RATE


def untestable(
    least_p: Float[np.ndarray, " unit"], q_values: Float[np.ndarray, " unit"], permutations: int
) -> Bool[np.ndarray, " unit"]:
    """The units that would not beat chance even with a perfect formula."""
    return (q_values > FALSE_DISCOVERY_RATE) & (least_p > needed_p(q_values, permutations))


def needed_p(q_values: Float[np.ndarray, " unit"], permutations: int) -> float:
    """The exact p-value at which one more unit would pass Benjamini and Hochberg's procedure.

    A p-value from random permutations is higher on average, as the real data counts as one.
    """
    passing, tested = (q_values <= FALSE_DISCOVERY_RATE).sum(), (~np.isnan(q_values)).sum()
    return FALSE_DISCOVERY_RATE * (passing + 1) / max(tested, 1) - 1 / (permutations + 1)


def remedy(needed: float, held: int, active: int, share: float, noun: str, flat: bool) -> str:
    """Why such units cannot pass, and what would let them.

    Args:
        needed: The p-value that they must reach.
        held: The number of held-out samples or groups.
        active: In how many of those they are typically active.
        share: The argument `held_out`.
        noun: `"samples"` or `"groups"`.
        flat: Whether a sample has one position, so that all active ones look alike.
    """

    def fewest_active(count: int) -> int | None:
        orders = math.comb if flat else math.perm
        most = count // 2 if flat else count
        return next((k for k in range(1, most + 1) if orders(count, k) * needed >= 1), None)

    if (least := fewest_active(held)) is None:
        enough = next(count for count in range(held, held + 100) if fewest_active(count))
        return (
            f"{held} held-out {noun} have too few permutations to give a p-value of {needed:.2g}. "
            f"That takes at least {enough} held out, or {math.ceil(enough / share)} {noun} in all."
        )
    if 2 * active > held:
        return (
            f"Such units are active alike in most of the {held} held-out {noun}, so permuting "
            f"those changes little. Use more {noun}, or a higher threshold."
        )
    return (
        f"Such units are typically active in {active} of the {held} held-out {noun}, and it "
        f"takes at least {max(least, active + 1)}. Use more {noun}, or raise top_fraction or "
        "held_out."
    )

"""The verdict of the causal test on one feature and one split."""

from collections.abc import Callable

from compolens.stats.estimate import Estimate
from compolens.stats.verdicts import (
    DOES_NOT,
    INCONCLUSIVE,
    Baseline,
    Finding,
    clearly_above,
    too_few,
)

RELIES = "relies on it"
OPEN = "the sample is too small to tell"
ANY_TOKEN = (
    "The scrubber was loaded and the splits have no tags, so this is about the feature at any "
    "token, not only at those that were labelled"
)
_MIN_LEAD = 0.1


def judge(
    baseline: Baseline,
    erased: Estimate,
    control: Estimate,
    swapped: Estimate,
    doubt: Callable[[], str | None],
    *,
    borrowed: bool = False,
) -> Finding:
    """Whether the model relies on a feature.

    Args:
        baseline: The intact model's accuracy, chance, and the margin.
        erased: The accuracy with the feature erased.
        control: The accuracy with random directions erased.
        swapped: The accuracy with the feature's value taken from other examples.
        doubt: Says why the feature may not be erased on this split. It is asked only if needed.
        borrowed: Whether the eraser is another model's, and so may remove anything here.
    """
    intact, chance, threshold = baseline.intact, baseline.chance, baseline.threshold
    if reason := too_few(baseline.examples):
        return Finding(INCONCLUSIVE, reason)
    if not clearly_above(baseline.lead, _MIN_LEAD):
        measured = " with these sites mean-ablated (chance= sets another)" if chance.slopes else ""
        return Finding(
            INCONCLUSIVE,
            f"the score without any erasure, {intact.value:.2f}, is not clearly above chance, "
            f"{chance.value:.2f}{measured}",
        )
    change = (
        f"erasing it takes the score from {intact.value:.2f} to {erased.value:.2f}, another "
        f"example's value to {swapped.value:.2f}, and a random erasure to {control.value:.2f}"
    )
    if baseline.clearly_hurts(erased):
        if not clearly_above(control - erased, threshold):
            return Finding(INCONCLUSIVE, f"{change}, which is not clearly different")
        if not baseline.clearly_hurts(swapped):
            return Finding(
                INCONCLUSIVE,
                f"{change}. A real value does no clear harm, so the erasure may hurt only by "
                "making activations that never occur, or by removing what correlates with it",
            )
        if borrowed and (reason := doubt()):
            return Finding(
                INCONCLUSIVE, f"{change}, but the scrubber is another model's, and {reason}"
            )
        return Finding(
            RELIES,
            f"{change}. Whatever nearly always goes with it in this data counts as part of it",
        )
    if baseline.clearly_spares(erased) and clearly_above(threshold, erased - intact):
        if reason := doubt():
            return Finding(INCONCLUSIVE, f"{change}, but {reason}")
        if baseline.clearly_hurts(swapped):
            return Finding(
                INCONCLUSIVE, f"{change}: the model can do without the feature, but reads it"
            )
        return Finding(
            DOES_NOT,
            f"{change}. A linear probe on this split finds it at the labelled tokens of these "
            "sites before, and not after",
        )
    if clearly_above(erased - intact, threshold):
        return Finding(INCONCLUSIVE, f"{change}: the erasure helps")
    return Finding(INCONCLUSIVE, f"{change}; at a margin of {baseline.margin:.0%}, {OPEN}")


def is_open(
    baseline: Baseline, erased: Estimate, control: Estimate, swapped: Estimate, copies: int
) -> bool:
    """Whether the sample would still be too small if it were so many times as large."""
    given = (baseline.intact, baseline.chance, erased, control, swapped)
    intact, chance, *edited = (estimate.repeated(copies) for estimate in given)
    larger = Baseline(intact, chance, baseline.margin, baseline.examples * copies)
    return judge(larger, edited[0], edited[1], edited[2], lambda: None).reason.endswith(OPEN)

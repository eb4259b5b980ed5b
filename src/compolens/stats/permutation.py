"""The p-values of permutation tests, and their correction for many tests."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

FALSE_DISCOVERY_RATE = 0.05


def p_value(observed: Any, null: Float[np.ndarray, " draw"] | Any) -> float:
    """How often the null's draws are as high. A NaN, or a tie within rounding, is as high."""
    draws = np.asarray(null, dtype=float)
    return float(p_from_counts(np.count_nonzero(~(draws < observed - 1e-12)), len(draws)))


def p_from_counts(as_high: Any, draws: int) -> Any:
    """The observed value counts as one more draw, so p is never 0 (Phipson and Smyth, 2010)."""
    return (1 + as_high) / (1 + draws)


def sign_test(ours: Bool[np.ndarray, " pair"], control: Bool[np.ndarray, " pair"]) -> float:
    """The exact one-sided p-value, over all ways to swap the two outcomes within pairs."""
    from scipy.stats import binom

    return float(binom.sf((ours & ~control).sum() - 1, (ours != control).sum(), 0.5))


def q_values(p_values: Float[np.ndarray, "*test"]) -> Float[np.ndarray, "*test"]:
    """Benjamini and Hochberg's adjustment, over the p-values that are not NaN."""
    # Not by scipy.stats, whose import takes longer than a small call.
    adjusted, count = np.full(p_values.shape, np.nan), np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values, axis=None)[:count][::-1]
    scaled = p_values.flat[order] * (count / np.arange(count, 0, -1))
    adjusted.flat[order] = np.minimum.accumulate(scaled)
    return adjusted

"""The p-value of a permutation test."""

from typing import Any

import numpy as np
from jaxtyping import Float


def p_value(observed: Any, null: Float[np.ndarray, " draw"] | Any) -> float:
    """How often the null's draws are as high, with the observed value counted as one of them.

    So it is never 0 (Phipson and Smyth, 2010). A NaN, or a tie within rounding, is as high.
    """
    draws = np.asarray(null, dtype=float)
    return float((1 + np.count_nonzero(~(draws < observed - 1e-12))) / (1 + len(draws)))

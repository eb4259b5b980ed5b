"""Does a unit's IoU predict the model's accuracy, or do both only follow how often it fires?"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.neurons.concepts.arrays import as_numpy

_UNITS_PER_TERM, _DEGREE = 10, 3

Column = Float[np.ndarray, " unit"]


def accuracies(
    table: DataFrame, fires: Callable[[int], Tensor], samples: int, correct: Any
) -> DataFrame:
    """See `Explanations.accuracy_when_firing`."""
    scores = as_numpy(correct).astype(float)
    labelled = ~np.isnan(scores)
    if scores.shape != (samples,) or (np.abs(scores - 0.5) > 0.5).any():
        raise ValueError(
            f"correct needs true or false for each of the {samples} "
            "samples, such as predictions == labels."
        )
    seen = [scores[fires(unit).numpy() & labelled] for unit in table["unit"]]
    accuracy = [part.mean() if len(part) else np.nan for part in seen]
    counts = np.array(list(map(len, seen)), np.int64)
    rates = counts / max(labelled.sum(), 1)
    return table.assign(samples=counts, accuracy=accuracy, firing_rate=rates)


def correlations(table: DataFrame) -> DataFrame:
    """See `Explanations.accuracy_correlation`. `table` is that of `accuracy_when_firing`."""
    table = table.dropna(subset="accuracy")
    accuracy, rate = (table[name].to_numpy(float) for name in ("accuracy", "firing_rate"))
    # IoU is not linear in the rate, so a curve is taken out: the rate, and powers of its rank.
    rank = table["firing_rate"].rank(pct=True).to_numpy(float)
    powers = np.vander(rank, min(len(table) // _UNITS_PER_TERM, _DEGREE) + 1)
    fixed, nothing = np.column_stack([rate, powers]), np.ones((len(table), 1))
    rows = [
        (name, *(_partial(table[name].to_numpy(float), accuracy, by) for by in (nothing, fixed)))
        for name in ("iou", "held_out_iou", "shuffled_iou", "firing_rate")
    ]
    return frame(rows, ["score", "correlation", "firing_rate_fixed"])


def _partial(x: Column, y: Column, held: Float[np.ndarray, "unit term"]) -> float:
    """Pearson's r of what `held` does not predict; NaN if either has nothing left."""
    if np.isnan(both := np.column_stack([x, y])).any() or len(both) <= held.shape[1]:
        return np.nan
    left = both - held @ np.linalg.lstsq(held, both)[0]
    if (np.linalg.norm(left, axis=0) <= 1e-9 * np.linalg.norm(both, axis=0)).any():
        return np.nan
    return float(np.corrcoef(left.T)[0, 1])

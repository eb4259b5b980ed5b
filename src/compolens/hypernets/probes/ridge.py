"""Ridge regression from features to codes, scored on combinations that it has not seen."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float

from compolens.core.checks import require_integer
from compolens.core.data.codes import Codes, as_array, combinations, shuffled_order
from compolens.core.runtime.precision import with_float64
from compolens.core.runtime.seeds import numpy_generator
from compolens.stats.permutation import p_value
from compolens.stats.ridge import Ridge

Features = Float[np.ndarray, "task feature"]

_SHUFFLES, _FOLDS, _MIN_TASKS = 99, 8, 4
_CODES_AT_ONCE = 2**21  # shuffles are fitted together, so that the features are read less often


class Decoder:
    """Holds the true codes, their folds and their shuffles, so that feature sets share them."""

    def __init__(self, true: Codes, held_out: Any, seed: int, device: torch.device) -> None:
        require_integer("seed", seed, minimum=0)
        groups, rng = combinations(true), numpy_generator(seed, "decoding")
        if held_out is not None:
            self._folds = [_as_mask(held_out, len(true))]
        else:
            # If every task uses the same modules, group the tasks by their exact code instead.
            groups = groups if groups.any() else np.unique(true, axis=0, return_inverse=True)[1]
            folds = rng.permutation(count := groups.max() + 1)[groups.ravel()] % _FOLDS
            self._folds = [folds == fold for fold in range(min(count, _FOLDS))]
        self._scored = np.any(self._folds, axis=0)
        if min(len(true) - fold.sum() for fold in self._folds) < _MIN_TASKS:
            raise ValueError(
                f"Fewer than {_MIN_TASKS} tasks are left to fit a decoder on, once a combination "
                "is held out. Add tasks with other combinations of modules."
            )
        self.seen = sum(np.isin(groups[f], groups[~f]).sum() for f in self._folds)
        spread = true[self._scored].var(0)
        self.varies = spread > 1e-12 * np.square(true).mean(0)
        if not self.varies.any():
            raise ValueError("All held-out tasks have the same code. Hold out more combinations.")
        self._true, self._device = true, with_float64(device)
        self._orders = [np.arange(len(true))]
        self._orders += [shuffled_order(groups.ravel(), rng) for _ in range(_SHUFFLES)]

    def r2(self, features: Features, *, shuffles: bool = True) -> Float[np.ndarray, "draw module"]:
        """Held-out R² for the true codes, and then for each shuffle. NaN for a constant module."""
        orders = self._orders if shuffles else self._orders[:1]
        x, true, order, scored = (
            torch.as_tensor(np.array(part), device=self._device)
            for part in (features, self._true, orders, np.flatnonzero(self._scored))
        )
        parts, summed = order.split(max(_CODES_AT_ONCE // true.numel(), 1)), []
        for fold in self._folds:
            train, test = (order.new_tensor(np.flatnonzero(side)) for side in (~fold, fold))
            ridge = Ridge(x[train], x[test])
            misses = (ridge.predict(true[own[:, train]]) - true[own[:, test]] for own in parts)
            summed.append(torch.cat([miss.square().sum(1) for miss in misses]))
        errors = torch.stack(summed).sum(0).numpy(force=True)
        spreads = [true[own[:, scored]].var(1, correction=0) for own in parts]
        totals = torch.cat(spreads).numpy(force=True)
        usable = self.varies & (totals > 1e-12 * np.square(self._true).mean(0))
        return 1 - errors / np.where(usable, totals * self._scored.sum(), np.nan)


def means(r2: Float[np.ndarray, "draw module"]) -> Float[np.ndarray, " kept"]:
    """The mean over modules, for each draw in which any of them varies."""
    return np.nanmean(r2[np.isfinite(r2).any(1)], 1)


def summary(r2: Float[np.ndarray, "draw module"]) -> dict[str, float]:
    """The mean R² over modules, and how it compares with the shuffles."""
    observed, *others = means(r2)
    shuffled = np.array(others or [np.nan])
    return {
        "r2": float(observed),
        "shuffled_r2": float(np.median(shuffled)),
        "shuffled_high": float(np.quantile(shuffled, 0.95)),
        "p_value": p_value(observed, others),
    }


def _as_mask(held_out: Any, count: int) -> Bool[np.ndarray, " task"]:
    mask = as_array(held_out, "held_out")
    if mask.shape != (count,) or not np.isin(mask, (0, 1)).all() or not mask.any():
        raise ValueError(f"held_out must be True or False for each of the {count:,} tasks.")
    return mask != 0

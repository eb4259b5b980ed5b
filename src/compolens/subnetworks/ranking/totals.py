"""Running sums of the units' effects, which take the same memory for any number of examples."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.results.intervals import t_quantile
from compolens.core.runtime import seeds
from compolens.core.runtime.precision import with_float64
from compolens.core.runtime.processes import ProcessGroup
from compolens.subnetworks.ranking.effects import Effects, require_finite


class Totals:
    """Sums over the examples, kept apart for two random halves of them."""

    def __init__(self, units: int, seed: int, processes: ProcessGroup) -> None:
        self._seed, self._processes = seed, processes
        # For each half: the sums of 1, of the effects, of their squares and of their magnitudes.
        self._sums = torch.zeros(2, 4, units, dtype=torch.float64, device="cpu")
        self._seen = 0

    def add(self, effects: Effects) -> None:
        """Count a batch. Neighbours go to opposite halves, by the toss of a coin."""
        places = range(self._seen, self._seen + len(effects))
        halves = np.array([(seeds.derive(self._seed, "half", n // 2) + n) % 2 for n in places])
        self._seen += len(effects)
        self._sums = self._sums.to(device := with_float64(effects.device))
        for half in (0, 1):
            rows = torch.from_numpy(np.flatnonzero(halves == half)).to(device)
            part = effects.to(device).index_select(0, rows).double()
            terms = (torch.ones_like(part), part, part.square(), part.abs())
            self._sums[half] += torch.stack([term.sum(0) for term in terms])

    def result(self) -> tuple[int, dict[str, Float[Tensor, "..."]]]:
        """The number of examples, and each unit's figures."""
        sums = torch.stack(self._processes.gather(self._sums.cpu())).sum(0)
        require_finite(sums)
        (counts, total, squares, magnitudes), count = sums.sum(0), int(sums[:, 0, 0].sum())
        variance = (squares - total.square() / counts).clamp(min=0) / (counts - 1)
        figures = {
            "effect": total / counts,
            "error": t_quantile(count) * (variance / counts).sqrt(),
            "importance": magnitudes / counts,
            "halves": sums[:, 3] / sums[:, 0],
        }
        return count, {name: values.float() for name, values in figures.items()}

"""Running sums of the units' effects, which take the same memory for any number of examples."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.groups import Numbers
from compolens.core.runtime import seeds
from compolens.core.runtime.precision import with_float64
from compolens.core.runtime.processes import ProcessGroup
from compolens.stats.estimate import grouped_half_width
from compolens.subnetworks.ranking.effects import Effects, require_finite


class Totals:
    """Sums over the examples, kept apart for two random halves of their groups.

    Args:
        units: How many there are.
        sizes: The number of examples in each group. A group's own sum is kept until it is whole.
        seed: Fixes the halves.
        processes: That share the examples.
    """

    def __init__(self, units: int, sizes: Numbers, seed: int, processes: ProcessGroup) -> None:
        self._sizes, self._seed, self._processes = sizes, seed, processes
        # For each half: the sums of 1, of the effects and of their magnitudes.
        self._sums = torch.zeros(2, 3, units, dtype=torch.float64, device="cpu")
        # Over whole groups: the sums of their totals squared, and of their totals times their size.
        self._squares = torch.zeros(2, units, dtype=torch.float64, device="cpu")
        self._open: dict[int, Tensor] = {}
        self._seen = np.zeros_like(sizes)

    def add(self, effects: Effects, groups: Numbers) -> None:
        """Count a batch. Neighbouring groups go to opposite halves, by the toss of a coin."""
        effects = effects.to(device := with_float64(effects.device)).double()
        self._sums, self._squares = self._sums.to(device), self._squares.to(device)
        halves = np.array(
            [(seeds.derive(self._seed, "half", n // 2) + n) % 2 for n in groups.tolist()]
        )
        in_half = torch.from_numpy(np.equal.outer([0, 1], halves)).to(effects)
        self._sums[:, 0] += in_half.sum(1, keepdim=True)
        self._sums[:, 1:] += torch.stack([in_half @ effects, in_half @ effects.abs()], 1)
        present = np.unique(groups)
        totals = torch.from_numpy(np.equal.outer(present, groups)).to(effects) @ effects
        np.add.at(self._seen, groups, 1)
        whole = self._seen[present] == self._sizes[present]
        for total, group, is_whole in zip(totals, present.tolist(), whole, strict=True):
            if group in self._open:
                total += self._open.pop(group)
            if not is_whole:
                self._open[group] = total.clone()
        sizes = torch.from_numpy(self._sizes[present] * whole).to(effects)[:, None]
        self._squares += torch.stack(
            [(totals.square() * (sizes > 0)).sum(0), (totals * sizes).sum(0)]
        )

    def result(self, *, net: bool = False) -> dict[str, Float[Tensor, "..."]]:
        """Each unit's figures. With `net`, its importance is the size of its mean effect."""
        own = (self._sums.cpu(), self._squares.cpu(), {g: t.cpu() for g, t in self._open.items()})
        by_half, by_group, shared = zip(*self._processes.gather(own), strict=True)
        sums, (squares, weighted) = torch.stack(by_half).sum(0), torch.stack(by_group).sum(0)
        require_finite(sums)
        for group in sorted(set().union(*shared)):  # those that lie in several processes
            total = sum(part.get(group, 0) for part in shared)
            squares, weighted = squares + total**2, weighted + total * int(self._sizes[group])
        counts, total, magnitudes = sums.sum(0)
        mean = total / counts
        spread = squares - 2 * mean * weighted + mean.square() * int(np.square(self._sizes).sum())
        figures = {
            "effect": mean,
            "error": grouped_half_width(spread.clamp(min=0), self._sizes),
            "importance": mean.abs() if net else magnitudes / counts,
            "halves": (sums[:, 1].abs() if net else sums[:, 2]) / sums[:, 0],
        }
        return {name: values.float() for name, values in figures.items()}

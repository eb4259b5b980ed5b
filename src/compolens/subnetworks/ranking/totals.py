"""Running sums of the units' effects, which take the same memory for any number of examples."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.groups import Numbers
from compolens.core.runtime import seeds
from compolens.core.runtime.precision import with_float64
from compolens.core.runtime.processes import ProcessGroup
from compolens.stats.estimate import grouped_half_width, grouped_skew
from compolens.subnetworks.ranking.effects import Effects, require_finite

# Of a whole group's total and of its size. Their products are summed over the groups.
_POWERS = ((1, 1), (2, 0), (1, 2), (2, 1), (3, 0))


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
        self._moments = torch.zeros(len(_POWERS), units, dtype=torch.float64, device="cpu")
        self._open: dict[int, Tensor] = {}
        self._seen = np.zeros_like(sizes)

    def add(self, effects: Effects, groups: Numbers) -> None:
        """Count a batch. Neighbouring groups go to opposite halves, by the toss of a coin."""
        effects = effects.to(device := with_float64(effects.device)).double()
        self._sums, self._moments = self._sums.to(device), self._moments.to(device)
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
        self._moments += _moments(totals, self._sizes[present] * whole)

    def result(self, *, net: bool = False) -> dict[str, Float[Tensor, "..."]]:
        """Each unit's figures. With `net`, its importance is the size of its mean effect."""
        own = (self._sums.cpu(), self._moments.cpu(), {g: t.cpu() for g, t in self._open.items()})
        by_half, by_group, shared = zip(*self._processes.gather(own), strict=True)
        sums, moments = torch.stack(by_half).sum(0), torch.stack(by_group).sum(0)
        require_finite(sums)
        for group in sorted(set().union(*shared)):  # those that lie in several processes
            total = torch.stack([part[group] for part in shared if group in part]).sum(0)
            moments += _moments(total[None], self._sizes[[group]])
        counts, total, magnitudes = sums.sum(0)
        mean = total / counts
        (tn, tt, tnn, ttn, ttt), n = moments, self._sizes.astype(float)
        squares = (tt - 2 * mean * tn + mean**2 * (n**2).sum()).clamp(min=0)
        cubes = ttt - 3 * mean * ttn + 3 * mean**2 * tnn - mean**3 * (n**3).sum()
        figures = {
            "effect": mean,
            "error": grouped_half_width(squares, self._sizes),
            "skew": torch.from_numpy(grouped_skew(squares.numpy(), cubes.numpy(), self._sizes)),
            "importance": mean.abs() if net else magnitudes / counts,
            "halves": (sums[:, 1].abs() if net else sums[:, 2]) / sums[:, 0],
        }
        return {name: values.float() for name, values in figures.items()}


def _moments(totals: Float[Tensor, "group unit"], sizes: Numbers) -> Float[Tensor, "power unit"]:
    """A group of size 0 does not count."""
    n = torch.from_numpy(sizes).to(totals)
    return torch.stack([(n**b * (n > 0)) @ totals**a for a, b in _POWERS])

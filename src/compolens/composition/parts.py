"""The linear algebra: each part's directions, a readout, and how far a site is from a sum."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from compolens.composition.grid import Grid, Levels
from compolens.core.runtime.precision import full_precision
from compolens.hosts.adapters.base import Host
from compolens.units.patch import Activation, UnitValues, patch
from compolens.units.subspace import Subspace

_SHRINKAGE = 0.1  # times the mean variance, added to each
_STRONGER = (1.0, 100.0)
_REWEIGHTINGS = 8

Vectors = Float[Tensor, "example width"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    """One factor's directions at one site. Reading it ignores the other factors.

    In a convolution's map, it is read from the mean over the pixels, and written to each.

    Attributes:
        shape: Of one token's activation, such as `(width,)`, or `(channel, 1, 1)` for a map.
        levels: The coordinates of each level.
        factor: Its name.
        site: Where it was fitted.
        positions: The test's `positions`, if they held at this site.
        where: Otherwise, the tokens that were read: `"answer"`, `"first"`, `"last"` or `"all"`.
    """

    shape: tuple[int, ...]
    mean: Float[Tensor, " width"]
    readout: Float[Tensor, "rank width"]
    directions: Float[Tensor, "rank width"]
    levels: Mapping[Any, Float[Tensor, " rank"]]
    factor: str = ""
    site: str | None = None
    positions: Any = None
    where: str = "all"

    def read(self, x: Activation) -> UnitValues:
        """The coordinates of each token or map."""
        pixels = tuple(range(1 - len(self.shape), 0)) if set(self.shape[1:]) == {1} else ()
        subspace = Subspace(self.shape, self.mean, self.readout, self.directions).like(x)
        return subspace.read(x.mean(pixels, keepdim=True) if pixels else x)

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        """The activation in which the coordinates are `new`, where they were `old`."""
        with full_precision(x):
            change = (new - old) @ self.directions.to(old)
        return (x + change.unflatten(-1, self.shape)).to(x.dtype)

    def set(self, x: Activation, coordinates: UnitValues) -> Activation:
        """The activation with these coordinates: a level's, or those read from another."""
        return patch(x, coordinates, units=self)

    def _place(self, host: Host) -> tuple[str, Any]:
        """Its site and positions, for `path_test`."""
        if self.site is None:
            raise ValueError("This part has no site. Take it from a composition test's parts().")
        if self.positions is not None or (self.shape[1:] and set(self.shape[1:]) == {1}):
            return self.site, self.positions
        if self.where == "answer" and not (host.causal and not host.encoder_decoder):
            raise ValueError(
                "This part lies at the answer, which is the last token only in a causal model. Run "
                "the composition test with positions=, and take a part from before its last site."
            )
        return self.site, {"answer": -1, "last": -1, "first": 0, "all": None}[self.where]


def fit_parts(grid: Grid, levels: Levels, x: Vectors) -> list[Subspace]:
    """Regress the activations on the levels, for the directions along which each is written.

    They are read so that other parts, and what varies within a combination, count least.
    """
    design, x = torch.from_numpy(grid.design(levels)), x.double()
    effects = torch.linalg.pinv(design, rtol=1e-8) @ x
    mean, directions = effects[0], effects[1:]
    # Too much hides a small part behind large variation, and too little fits sampling noise.
    ratio, spread = len(x) / x.shape[1], _Spread(x - design @ effects, x)
    least = max(_SHRINKAGE * min(ratio, ratio**-4), 1e-6)
    free = len(x) - int(torch.linalg.matrix_rank(design, rtol=1e-8))
    best = min((least, *_STRONGER), key=lambda own: spread.error(directions, own, free))
    readout = spread.readout(directions, best)
    ranks = [size - 1 for size in grid.table.shape]
    pairs = zip(readout.float().split(ranks), directions.float().split(ranks), strict=True)
    return [Subspace((x.shape[1],), mean.float(), *pair) for pair in pairs]


def sums_of_others(grid: Grid, levels: Levels, x: Vectors) -> tuple[Levels, Vectors, Vectors]:
    """Combinations, their means, and the sum of each one's parts as fitted on all the others.

    One that the others do not fix is left out: any activation would be a sum there. The worst
    fit comes first.
    """
    cells, cell, counts = np.unique(levels, axis=0, return_inverse=True, return_counts=True)
    design, sizes = torch.from_numpy(grid.design(cells)), torch.from_numpy(counts)[:, None].double()
    totals = design.new_zeros(len(cells), x.shape[1])
    means = totals.index_add(0, torch.from_numpy(cell.ravel()), x.double()) / sizes
    # An exception must not bend the others' sums, however frequent it is.
    weights = trust = sizes.clamp(max=sizes.median())
    for _ in range(_REWEIGHTINGS):
        solving = torch.linalg.pinv(design * weights**0.5, rtol=1e-8) * weights.T**0.5
        residuals, free = means - design @ (solving @ means), 1 - (design * solving.T).sum(1)
        misses = residuals.square().sum(1, keepdim=True) * trust / free[:, None].clamp(min=1e-6)
        usual = misses.median().maximum(misses.max() / 1e4) + 1e-30  # so that no weight vanishes
        weights = trust / (1 + misses / usual) ** 2
    order = misses[:, 0].argsort(descending=True)
    order = order[free[order] > 1e-6]
    sums = means - residuals / free[:, None]  # the closed form of leaving one out
    return cells[order.numpy()], means[order].float(), sums[order].float()


@dataclass(frozen=True)
class Readout:
    """A linear classifier: the nearest mean, in units of the spread within an answer (LDA)."""

    weights: Float[Tensor, "answer width"]
    bias: Float[Tensor, " answer"]

    @classmethod
    def fit(cls, x: Vectors, answers: Int[np.ndarray, " example"], count: int) -> "Readout":
        """It never gives an answer that these examples lack."""
        x, members = x.double(), torch.eye(count, dtype=torch.float64, device="cpu")[answers]
        sizes = members.sum(0)
        means = members.T @ x / sizes.clamp(min=1)[:, None]
        weights = _Spread(x - means[answers], x).solved(means - x.mean(0), _SHRINKAGE)
        bias = -(weights * (means + x.mean(0))).sum(1) / 2
        return cls(weights, bias.where(sizes > 0, -torch.inf))

    def __call__(self, x: Vectors) -> Float[Tensor, "example answer"]:
        """Each answer's score."""
        return x.double() @ self.weights.T + self.bias


def interaction(grid: Grid, x: Vectors, halves: Int[np.ndarray, " example"]) -> float:
    """The share of the variance between combinations that no sum of parts explains.

    Each square is a product of the two halves' means, so that their noise does not add to it.
    """
    cells, cell = np.unique(grid.levels, axis=0, return_inverse=True)
    place = torch.from_numpy(halves * len(cells) + cell.ravel())
    counts = place.bincount(minlength=2 * len(cells)).view(2, -1)
    sums = x.new_zeros(2 * len(cells), x.shape[1]).index_add(0, place, x - x.mean(0))
    both = counts.all(0)
    means = (sums.unflatten(0, (2, -1)) / counts[..., None])[:, both].double()
    design = torch.from_numpy(grid.design(cells))[both]
    if not both.any() or torch.linalg.matrix_rank(design, rtol=1e-8) == len(design):
        return np.nan
    left = means - design @ (torch.linalg.pinv(design, rtol=1e-8) @ means)
    total = (means - means.mean(1, keepdim=True)).prod(0).sum()
    # Where the combinations hardly differ, this would be a ratio of noise.
    is_clear = total > 0.25 * (means - means.mean(1, keepdim=True)).square().sum() / 2
    return float((left.prod(0).sum() / total).clamp(0, 1)) if is_clear else np.nan


class _Spread:
    """The residuals' covariance, to which a share of its mean variance can be added."""

    def __init__(self, residuals: Vectors, x: Vectors) -> None:
        count, width = residuals.shape
        gram = residuals.T @ residuals if width <= count else residuals @ residuals.T
        squares, basis = torch.linalg.eigh(gram)
        self._squares = squares.clamp(min=0)
        self._axes = (basis * self._squares.sqrt()).T if width <= count else basis.T @ residuals
        self._unit = (gram.trace() + 1e-6 * (x - x.mean(0)).square().sum() + 1e-30) / width

    def solved(self, rows: Float[Tensor, "row width"], shrinkage: float) -> Tensor:
        """`rows` times its inverse, up to a factor (Woodbury's identity)."""
        return rows - (rows @ self._axes.T / (self._squares + shrinkage * self._unit)) @ self._axes

    def readout(self, directions: Float[Tensor, "row width"], shrinkage: float) -> Tensor:
        """It reads 1 from its own direction, 0 from the others, and the least from residuals."""
        weighted = self.solved(directions, shrinkage)
        return torch.linalg.pinv(directions @ weighted.T, rtol=1e-9, hermitian=True) @ weighted

    def error(self, directions: Float[Tensor, "row width"], shrinkage: float, free: int) -> float:
        """What that reads from new residuals, by generalized cross-validation (Golub et al., 1979).

        `free` is the residuals' degrees of freedom.
        """
        left = free - (self._squares / (self._squares + shrinkage * self._unit)).sum()
        return float((self.readout(directions, shrinkage) @ self._axes.T).norm() / left.abs())

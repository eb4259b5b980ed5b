"""Sifting, thresholding, upsampling and counting, as torch operations over many units at once.

They run on the device that holds the activations, and give exactly what the CPU's loops give.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from compolens.neurons import jit
from compolens.neurons.activations.thresholding import POSITION, Axis
from compolens.neurons.activations.top_values import BIN_SHIFT, EDGES, SAMPLE_SHIFT, Selected
from compolens.neurons.concepts.atoms import Atoms

VALUES_AT_ONCE = 2**24

Rows = Int[Tensor, " row"]
Active = tuple[Int[Tensor, " active"], Int[Tensor, " active"]]  # each position's unit and cell


def search_device(device: torch.device, values: int) -> torch.device | None:
    """Where torch operations search so many activations; `None` for the CPU's loops."""
    steps = values / 2  # most are under their threshold, and are soon dropped
    loops = jit.pays(steps) and (device.type == "cpu" or jit.chosen_form() == "numba")
    return None if loops else device


def moved(array: np.ndarray, device: torch.device) -> Tensor:
    """As a tensor. Unsigned integers, which most operations refuse, become signed ones."""
    signed = np.promote_types(array.dtype, np.int8) if array.dtype.kind == "u" else array.dtype
    return torch.from_numpy(np.require(array, signed, ("C", "W"))).to(device)


class DeviceSieve:
    """The `Sieve` of `TopValues`. Only the values that pass it leave the device."""

    def __init__(self, units: int, rank: int, device: torch.device) -> None:
        self._rank, self._edges = rank, moved(EDGES, device)
        self._bins = torch.zeros(units, len(EDGES) if rank else 0, dtype=torch.long, device=device)

    def __call__(
        self,
        values: Shaped[Tensor, "sample unit position"],
        peaks: Float[Tensor, "sample unit"] | None,
        samples: Int[np.ndarray, " sample"],
        floors: Float[np.ndarray, " unit"],
        width: int,
    ) -> Selected:
        """Raise the floors in place, and return the values that are above them."""
        values, device = values.transpose(0, 1), values.device
        low = moved(floors, device)
        if self._rank:
            low = self._raised(values.flatten(1), low)
            floors[:] = low.numpy(force=True)
        if width > 1 and peaks is not None:
            unit, row = (low[:, None] < peaks.T).nonzero().T
            kept, position = values[unit, row], 0
        else:
            unit, row, position = (values > low[:, None, None]).nonzero().T
            kept = values[unit, row, position][:, None]
        cells = moved(samples, device).long()[row] << SAMPLE_SHIFT | position
        starts = F.pad(unit.bincount(minlength=len(low)).cumsum(0), (1, 0))
        return starts.numpy(force=True), cells.numpy(force=True), kept.float().numpy(force=True)

    def _raised(self, values: Float[Tensor, "unit value"], low: Tensor) -> Float[Tensor, " unit"]:
        """The highest edge of a bin that `rank` of the values so far have reached."""
        unit, column = (values > low[:, None]).nonzero().T
        bits = (values[unit, column] + 0.0).view(torch.int32).long()  # the sum drops -0.0
        place = torch.where(bits < 0, ~bits, bits + 2**31) >> BIN_SHIFT
        self._bins.index_put_((unit, place), torch.ones_like(unit), accumulate=True)
        reached = (self._bins.flip(1).cumsum(1) >= self._rank).sum(1)
        return torch.fmax(low, self._edges[(reached - 1).clamp(min=0)])  # the lowest edges are NaN


def ranked(
    units: Rows,
    values: Float[Tensor, "row width"],
    floors: Float[Tensor, " unit"],
    ranks: list[int],
) -> Float[Tensor, "unit rank"]:
    """Each unit's values at these ranks from the top, or its floor where too few are above that."""
    row, column = (values > floors[units, None]).nonzero().T
    top, order = values[row, column].sort(descending=True)
    units, order = units[row][order].sort(stable=True)
    counts, wanted = units.bincount(minlength=len(floors))[:, None], units.new_tensor(ranks)
    places = (counts.cumsum(0) - counts + wanted - 1).clamp(max=len(top))
    return torch.where(wanted <= counts, F.pad(top[order], (0, 1))[places], floors[:, None])


def active(
    units: Rows,
    cells: Rows,
    values: Float[Tensor, "row width"],
    bounds: Float[Tensor, "2 unit"],
    axes: tuple[Axis, Axis] | None,
) -> Iterator[Active]:
    """The positions in `(low, high]` after any upsampling, in order and a part at a time."""
    size = max(VALUES_AT_ONCE // (len(axes[0].lower) * len(axes[1].lower) if axes else 1), 1)
    for unit, cell, part in zip(*(t.split(size) for t in (units, cells, values)), strict=True):
        if axes:
            maps, y, part = _rows_near(part, bounds[0, unit], *axes)
            unit, cell = unit[maps], cell[maps] + y * part.shape[1]
        row, position = (
            ((bounds[0, unit, None] < part) & (part <= bounds[1, unit, None])).nonzero().T
        )
        yield unit[row], cell[row] + position


def _rows_near(
    values: Float[Tensor, "map cell"], low: Float[Tensor, " map"], down: Axis, across: Axis
) -> tuple[Rows, Rows, Float[Tensor, "row column"]]:
    """The upsampled rows that may pass `low`, with the map and the height of each."""
    above, below, y_share, left, right, x_share = (
        moved(part, values.device) for part in (*down[:3], *across[:3])
    )
    raw = values.unflatten(1, (len(down.first), -1))
    passing = raw.amax(2) > low[:, None]
    maps, y = (passing[:, above] | passing[:, below]).nonzero().T
    wide = _mixed(raw[..., left], raw[..., right], x_share).flatten(0, 1)
    a, b = (wide.index_select(0, maps * raw.shape[1] + rows[y]) for rows in (above, below))
    return maps, y, _mixed(a, b, y_share[y, None])


def _mixed(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    return ((1 - share) * a).add_(share * b).clamp_(a.minimum(b), a.maximum(b))


def runs_of(units: Rows, cells: Rows) -> Int[Tensor, "run 4"]:
    """Rows of `(unit, sample, start, stop)`."""
    first = torch.ones_like(units, dtype=torch.bool)
    first[1:] = (units.diff() != 0) | (cells.diff() != 1)
    starts, ends = cells[first], cells[first.roll(-1)]
    columns = [units[first], starts >> SAMPLE_SHIFT, starts & POSITION, (ends & POSITION) + 1]
    return torch.stack(columns, 1).int()


class AtomCounter:
    """The atoms of all samples, on a device."""

    def __init__(self, atoms: Atoms, partners: list[np.ndarray], device: torch.device) -> None:
        arrays = (atoms.segments, atoms.starts, atoms.atom, np.stack(partners))
        self._segments, self._starts, self._atom, self._partners = (
            moved(array, device) for array in arrays
        )

    def add(self, hits: Int[Tensor, "partners unit atom"], units: Rows, cells: Rows) -> None:
        """Count active positions in each atom, for each table of partners."""
        for own, partners in zip(hits, self._partners, strict=True):
            samples = partners[cells >> SAMPLE_SHIFT]
            counted, samples = samples >= 0, samples.clamp(min=0)
            atoms = self._atom[self._starts[samples] + self._segments[samples, cells & POSITION]]
            own.index_put_((units, atoms.long()), (counted & (atoms > 0)).long(), accumulate=True)

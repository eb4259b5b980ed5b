"""Keeping, from a stream of activations, only those that may be above their unit's threshold.

A quantile is known only at the end, but a histogram of the values so far gives a lower bound on
it: the unit's *floor*. Values at or under it are dropped. The rest go to a temporary file in pages.
"""

import threading
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.bits import lowest, ones, packed
from compolens.neurons.jit import kernel, ranges

PAGE_BYTES = 2**26
SAMPLE_SHIFT = 32  # a *cell* packs a place into one integer: `sample << SAMPLE_SHIFT | position`

BIN_SHIFT = 21  # four bins to each power of two
_KEYS = np.arange(2**11, dtype=np.uint32) << BIN_SHIFT
EDGES = np.where(_KEYS >> 31, _KEYS ^ np.uint32(2**31), ~_KEYS).view(np.float32)
_LOWEST_BIN = 3  # that of -inf
_LONGEST_RUN = 2**24  # that float32 holds exactly

Selected = tuple[np.ndarray, np.ndarray, np.ndarray]  # each unit's first row; cells; values
Sieve = Callable[..., Selected]  # takes the arguments of `LoopSieve.__call__`


class LoopSieve:
    """Finds the values above the floors, with loops on the CPU."""

    def __init__(self, units: int, rank: int) -> None:
        self._rank = rank
        bins = np.zeros((units, len(EDGES) if rank else 0), np.int32)
        self._histogram = bins, np.full(units, _LOWEST_BIN), np.zeros(units, np.int64)

    def __call__(
        self,
        values: Shaped[Tensor, "sample unit position"],
        peaks: Float[Tensor, "sample unit"] | None,
        samples: Int[np.ndarray, " sample"],
        floors: Float[np.ndarray, " unit"],
        width: int,
    ) -> Selected:
        """Raise the floors in place, and return the values that are above them."""
        if peaks is None:
            return _select_runs(packed(values.numpy(), 1), samples.astype(np.int64))
        arrays = values.contiguous().numpy(), peaks.numpy()
        if self._rank:
            _raise_floors(*arrays, self._rank, EDGES, (floors, *self._histogram))
        return _select(*arrays, samples, floors, width)


class TopValues:
    """The activations above each unit's floor.

    Args:
        floors: Each unit's first floor.
        rank: A floor rises, but never past its unit's `rank`-th largest value. 0: it is fixed.
        width: How many values are kept together: 1, or a whole map that must be upsampled.
        file: Takes the values once they exceed `PAGE_BYTES`.
        boolean: Whether all values are 0 or 1. A stored number is then the length of a run of 1s.
    """

    def __init__(
        self,
        floors: Float[np.ndarray, " unit"],
        rank: int,
        width: int,
        file: IO[bytes],
        boolean: bool,
    ) -> None:
        self.floors, self.rank, self._width = floors.astype(np.float32), rank, width
        self._file, self._lock, self._boolean = file, threading.Lock(), boolean
        self._pending: list[Selected] = []
        self._written: list[tuple[int, np.ndarray]] = []  # per page: file offset, units' starts
        self._last: Selected

    def add(
        self,
        values: Shaped[Tensor, "sample unit position"],
        samples: Int[np.ndarray, " sample"],
        sieve: Sieve,
    ) -> None:
        """Add float32 or uint8 values, with -inf or 0 on padding."""
        peaks = None if self._boolean else values.amax(2)
        if peaks is not None and not (peaks < torch.inf).all():
            row, unit = (~(peaks < torch.inf)).nonzero()[0].tolist()
            raise ValueError(
                f"The activations hold NaN or infinity, first in sample {samples[row]} (unit "
                f"{unit} of those chosen). Check that input, or run the model in float32."
            )
        self._keep(sieve(values, peaks, samples, self.floors, self._width))

    def _keep(self, selected: Any) -> None:
        self._pending.append(selected)
        if sum(part.nbytes for parts in self._pending for part in parts) > PAGE_BYTES:
            starts, cells, kept = self._page()
            self._written.append((self._file.tell(), starts))
            try:
                self._file.writelines([cells.data, kept.reshape(-1).data])
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"Could not write activations to a temporary file ({error}). "
                    "Set TMPDIR to a folder with more room, or choose fewer units."
                ) from error

    def close(self) -> None:
        """Finish collecting."""
        self._last = self._page()

    def gathered(self, processes: ProcessGroup, file: IO[bytes]) -> "TopValues":
        """The values from all processes, for this one's share of the units. Close it first."""
        # Each process's floor is a lower bound for the pooled values too, so take the highest.
        floors, ranks = zip(*processes.gather([self.floors, self.rank]), strict=True)
        gathered = TopValues(np.max(floors, 0), min(ranks), self._width, file, self._boolean)
        units = len(self.floors)
        rows = np.diff(sum((starts for _, starts in self._written), self._last[0]))
        pages = np.cumsum(sum(processes.gather(rows))) * (8 + 4 * self._width) // PAGE_BYTES
        for chunk in np.split(np.arange(units), np.flatnonzero(np.diff(pages)) + 1):
            cells, values = map(np.concatenate, zip(*map(self.stored, chunk), strict=True))
            for counts, *parts in processes.gather([rows[chunk], cells, values]):
                own, sizes = chunk % processes.size == processes.rank, np.zeros(units + 1, np.int64)
                sizes[chunk + 1] = counts * own
                gathered._keep((sizes.cumsum(), *(part[own.repeat(counts)] for part in parts)))
        return gathered

    def read(self, unit: int) -> tuple[Int[np.ndarray, " row"], Float[np.ndarray, "row width"]]:
        """One unit's cells and their values. Those of one sample are together, and in order."""
        cells, values = self.stored(unit)
        if not self._boolean:
            return cells, values
        cells = ranges(cells, values[:, 0])
        return cells, np.ones((len(cells), 1), np.float32)

    def stored(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """As `read`, but of a run of 1s only its first cell and its length."""
        spans = [(starts[unit], starts[unit + 1]) for _, starts in self._written]
        starts, last_cells, last_values = self._last
        own = slice(starts[unit], starts[unit + 1])
        if not spans:
            return last_cells[own], last_values[own]
        count = sum(stop - start for start, stop in spans) + own.stop - own.start
        cells, values = np.empty(count, np.int64), np.empty((count, self._width), np.float32)
        row, file = 0, self._file
        with self._lock:
            for (place, starts), (start, stop) in zip(self._written, spans, strict=True):
                rows = slice(row, row := row + stop - start)
                file.seek(place + 8 * start)
                file.readinto(cells[rows])  # type: ignore[attr-defined]
                file.seek(place + 8 * starts[-1] + 4 * self._width * start)
                file.readinto(values[rows].reshape(-1))  # type: ignore[attr-defined]
        cells[row:], values[row:] = last_cells[own], last_values[own]
        return cells, values

    def _page(self) -> Selected:
        """The pending values, sorted by unit, without those that are now under their floor."""
        parts, self._pending = self._pending, []
        counts = np.zeros(len(self.floors), np.int64)
        alive = [_still_above(starts, kept, self.floors, counts) for starts, _, kept in parts]
        starts = np.concatenate([[0], np.cumsum(counts)])
        cells = np.empty(starts[-1], np.int64)
        values = np.empty((starts[-1], self._width), np.float32)
        cursors = starts[:-1].copy()
        for part, rows in zip(parts, alive, strict=True):
            _copy_by_unit(*part, rows, cursors, cells, values)
        return starts, cells, values


@kernel
def _select_runs(words: Any, samples: Any) -> Any:
    """The first cell and the length of each run of 1s. Each row of bits must end in a 0."""
    count, units, width = words.shape
    flips, total = np.empty((units, count * width), np.uint64), 0  # where a run starts or stops
    for sample in range(count):
        for unit in range(units):
            row, into = words[sample, unit], flips[unit, sample * width :]
            into[0] = row[0] ^ (row[0] << np.uint64(1))
            for word in range(width - 1):
                own = row[word + 1]
                into[word + 1] = own ^ (own << np.uint64(1) | row[word] >> np.uint64(63))
    for flip in flips.reshape(-1):
        total += ones(flip)
    most = total // 2 + count * units * (64 * width // _LONGEST_RUN)
    cells, lengths = np.empty(most, np.int64), np.empty((most, 1), np.float32)
    origins = ((samples << SAMPLE_SHIFT).reshape(-1, 1) + 64 * np.arange(width)).reshape(-1)
    starts, busy = np.zeros(units + 1, np.int64), np.empty(count * width, np.uint64)
    ends = np.empty(64 * count * width, np.int64)
    for unit in range(units):
        own, found, at = flips[unit], np.uint64(0), np.uint64(0)
        for word in range(len(own)):  # with no branch, as most words are empty
            busy[found] = word
            found += np.uint64(own[word] != 0)
        for word in busy[:found]:
            left = own[word]
            while left:
                ends[at] = origins[word] + lowest(left)
                left &= left - np.uint64(1)
                at += np.uint64(1)
        run = starts[unit]
        for pair in range(np.int64(at) // 2):
            for first in range(ends[2 * pair], ends[2 * pair + 1], _LONGEST_RUN):
                cells[run], lengths[run, 0] = first, min(ends[2 * pair + 1] - first, _LONGEST_RUN)
                run += 1
        starts[unit + 1] = run
    return starts, cells[: starts[-1]], lengths[: starts[-1]]


@kernel
def _raise_floors(values: Any, peaks: Any, rank: int, edges: Any, state: Any) -> None:
    floors, bins, levels, above = state
    for unit in range(len(floors)):
        floor, level, count, own = floors[unit], levels[unit], above[unit], bins[unit]
        for sample in range(len(values)):
            if peaks[sample, unit] <= floor:
                continue
            for value in values[sample, unit]:
                if value <= floor:
                    continue
                bits = np.float32(value + np.float32(0)).view(np.uint32)  # the sum drops -0.0
                key = np.uint32(~bits) if bits >> 31 else np.uint32(bits | 2**31)
                place = np.int64(key >> BIN_SHIFT)
                if place > level:
                    own[place] += 1
                    count += 1
                    while count >= rank:
                        level += 1
                        count -= own[level]
                        floor = edges[level]
        floors[unit], levels[unit], above[unit] = floor, level, count


@kernel
def _select(values: Any, peaks: Any, samples: Any, floors: Any, width: int) -> Any:
    count, units, positions = values.shape
    starts = np.zeros(units + 1, np.int64)
    for sample in range(count):
        for unit in range(units):
            floor = floors[unit]
            if peaks[sample, unit] > floor:
                rows = 1
                if width == 1:
                    rows, row = 0, values[sample, unit]
                    for position in range(positions):
                        rows += row[position] > floor
                starts[unit + 1] += rows
    starts = np.cumsum(starts)
    cells, kept = np.empty(starts[-1], np.int64), np.empty((starts[-1], width), np.float32)
    cursors = starts[:-1].copy()
    for sample in range(count):
        origin = np.int64(samples[sample]) << SAMPLE_SHIFT
        for unit in range(units):
            floor, at = floors[unit], cursors[unit]
            if peaks[sample, unit] <= floor:
                continue
            row = values[sample, unit]
            if width > 1:
                cells[at] = origin
                for position in range(width):
                    kept[at, position] = row[position]
                at += 1
            else:
                for position in range(positions):
                    if row[position] > floor:
                        cells[at], kept[at, 0] = origin | position, row[position]
                        at += 1
            cursors[unit] = at
    return starts, cells, kept


def _still_above_by_arrays(starts: Any, kept: Any, floors: Any, counts: Any) -> Any:
    units = np.repeat(np.arange(len(floors)), np.diff(starts))
    alive = kept.max(1) > floors[units]
    counts += np.bincount(units[alive], minlength=len(floors))
    return alive


@kernel(arrays=_still_above_by_arrays)
def _still_above(starts: Any, kept: Any, floors: Any, counts: Any) -> Any:
    alive = np.empty(len(kept), np.bool_)
    for unit in range(len(floors)):
        floor = floors[unit]
        for row in range(starts[unit], starts[unit + 1]):
            above = False
            for column in range(kept.shape[1]):
                above |= kept[row, column] > floor
            alive[row] = above
            counts[unit] += above
    return alive


def _copy_by_arrays(
    starts: Any, cells: Any, kept: Any, alive: Any, cursors: Any, to_cells: Any, to_values: Any
) -> None:
    counts = np.diff(np.append(0, alive.cumsum())[starts])
    rows = ranges(cursors, counts)
    to_cells[rows], to_values[rows] = cells[alive], kept[alive]
    cursors += counts


@kernel(arrays=_copy_by_arrays)
def _copy_by_unit(
    starts: Any, cells: Any, kept: Any, alive: Any, cursors: Any, to_cells: Any, to_values: Any
) -> None:
    for unit in range(len(cursors)):
        at = cursors[unit]
        for row in range(starts[unit], starts[unit + 1]):
            if alive[row]:
                to_cells[at] = cells[row]
                for column in range(kept.shape[1]):
                    to_values[at, column] = kept[row, column]
                at += 1
        cursors[unit] = at

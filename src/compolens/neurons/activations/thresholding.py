"""One unit's threshold, the positions where it is active, and their counts in each atom.

A *run* is a row `(sample, start, stop)` of consecutive active positions.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from compolens.neurons.activations.top_values import SAMPLE_SHIFT
from compolens.neurons.bits import lowest
from compolens.neurons.concepts.atoms import Atoms
from compolens.neurons.jit import helper, kernel, ranges

Runs = Int[np.ndarray, "run 3"]
POSITION = 2**SAMPLE_SHIFT - 1
_RUNS_AT_ONCE = 512


class Axis(NamedTuple):
    """Bilinear upsampling along one axis: each output mixes `lower` and `upper`."""

    lower: Int[np.ndarray, " output"]
    upper: Int[np.ndarray, " output"]
    share: Float[np.ndarray, " output"]  # of `upper`
    first: Int[np.ndarray, " input"]  # the outputs that each input reaches
    stop: Int[np.ndarray, " input"]

    @classmethod
    def of(cls, inputs: int, outputs: int) -> "Axis":
        """As `torch.nn.functional.interpolate` with `align_corners=False`, in float32."""
        half, scale = np.float32(0.5), np.float32(inputs) / np.float32(outputs)
        source = np.maximum(scale * (np.arange(outputs, dtype=np.float32) + half) - half, 0)
        lower = np.minimum(source.astype(np.int64), inputs - 1)
        upper, each = np.minimum(lower + 1, inputs - 1), np.arange(inputs)
        share = np.where(upper > lower, source - lower, 0).astype(np.float32)
        return cls(lower, upper, share, upper.searchsorted(each), lower.searchsorted(each, "right"))


def rank_of(top_fraction: float, count: int) -> int:
    """Counting from the top, the place of the value at or just under a quantile."""
    return count - math.floor((1 - top_fraction) * (count - 1))


def quantile(
    values: Float[np.ndarray, "row width"], floor: float, top_fraction: float, count: int
) -> np.float32:
    """As `numpy.quantile` of all `count` values, given only those above a lower `floor`."""
    top, ranks = np.sort(values[values > np.float32(floor)]), ranks_around(top_fraction, count)
    lower, upper = (float(top[-rank]) if rank <= len(top) else floor for rank in ranks)
    return between(lower, upper, top_fraction, count)


def ranks_around(top_fraction: float, count: int) -> list[int]:
    """Counting from the top, the places of the two values that a quantile lies between."""
    return [rank := rank_of(top_fraction, count), max(rank - 1, 1)]


def between(lower: float, upper: float, top_fraction: float, count: int) -> np.float32:
    """The quantile, from those two values."""
    if lower == -math.inf:
        return np.float32(lower)
    value = np.float32(lower + (upper - lower) * ((1 - top_fraction) * (count - 1) % 1))
    return np.float32(lower) if value == upper else value  # so that `upper` stays above it


def _peaks_by_arrays(cells: Any, values: Any, low: Any, high: Any) -> Any:
    rows, columns = np.nonzero((low < values) & (values <= high))
    found, samples = values[rows, columns], cells[rows] >> SAMPLE_SHIFT
    new = np.diff(samples, prepend=-1) != 0
    best = np.lexsort((-found, new.cumsum()))[new]
    return samples[best], found[best], (cells[rows[best]] & POSITION) + columns[best]


@kernel(arrays=_peaks_by_arrays)
def peaks(cells: Any, values: Any, low: Any, high: Any) -> Any:
    """The samples in which a raw value is active, with the largest such value and its position."""
    samples, places = np.empty(len(cells), np.int64), np.empty(len(cells), np.int64)
    largest, count = np.empty(len(cells), np.float32), 0
    for row in range(len(cells)):
        sample = cells[row] >> SAMPLE_SHIFT
        for column in range(values.shape[1]):
            value = values[row, column]
            if low < value <= high:
                new = count == 0 or samples[count - 1] != sample
                count += new
                if new or value > largest[count - 1]:
                    samples[count - 1], largest[count - 1] = sample, value
                    places[count - 1] = (cells[row] & POSITION) + column
    return samples[:count], largest[:count], places[:count]


@kernel
def direct_runs(cells: Any, values: Any, low: Any, high: Any) -> Any:
    """The runs in `(low, high]`, of activations that need no upsampling."""
    runs, count, previous = np.empty((len(cells), 3), np.int32), 0, -2
    for row in range(len(cells)):
        if low < values[row, 0] <= high:
            if cells[row] != previous + 1:
                runs[count, 0], runs[count, 1] = cells[row] >> SAMPLE_SHIFT, cells[row] & POSITION
                count += 1
            previous = cells[row]
            runs[count - 1, 2] = (previous & POSITION) + 1
    return runs[:count]


@kernel
def upsampled_runs(cells: Any, values: Any, low: Any, high: Any, down: Any, across: Any) -> Any:
    """The runs in `(low, high]` after upsampling, which is done only near values above `low`."""
    rows, columns = len(down.first), len(across.first)
    height, width = len(down.lower), len(across.lower)
    most = height * (width // 2 + 1)
    runs, count = np.empty((most + 16 * len(cells), 3), np.int32), 0
    left, right = np.empty(rows, np.int64), np.empty(rows, np.int64)
    wide = np.empty((rows, width), np.float32)  # raw rows, upsampled across
    for index in range(len(cells)):
        raw = values[index]
        top, bottom, leftmost, rightmost = height, 0, width, 0
        for row in range(rows):
            left[row], right[row] = width, 0
            for column in range(columns):
                if raw[row * columns + column] > low:
                    left[row] = min(left[row], across.first[column])
                    right[row] = across.stop[column]
                    top, bottom = min(top, down.first[row]), down.stop[row]
            leftmost, rightmost = min(leftmost, left[row]), max(rightmost, right[row])
        if top >= bottom:
            continue
        if count + most > len(runs):
            runs = np.concatenate((runs, np.empty_like(runs)))
        for row in range(down.lower[top], down.upper[bottom - 1] + 1):
            for x in range(leftmost, rightmost):
                a, b = raw[row * columns + across.lower[x]], raw[row * columns + across.upper[x]]
                wide[row, x] = _mixed(a, b, across.share[x])
        for y in range(top, bottom):
            above, below, share = down.lower[y], down.upper[y], down.share[y]
            stop, inside = max(right[above], right[below]), False
            for x in range(min(left[above], left[below]), stop):
                value = _mixed(wide[above, x], wide[below, x], share)
                if (low < value <= high) != inside:
                    inside = not inside
                    if inside:
                        runs[count, 0], runs[count, 1] = cells[index] >> SAMPLE_SHIFT, y * width + x
                        runs[count, 2] = y * width + stop
                        count += 1
                    else:
                        runs[count - 1, 2] = y * width + x
    return runs[:count]


@helper
def _mixed(a: Any, b: Any, share: Any) -> Any:
    """Held between the two, as rounding could lift it over a threshold that neither passes."""
    return min(max((np.float32(1) - share) * a + share * b, min(a, b)), max(a, b))


@kernel
def stored_runs(cells: Any, lengths: Any) -> Any:
    """Those of a bool unit, from the first cell and the length of each."""
    runs = np.empty((len(cells), 3), np.int32)
    for run in range(len(cells)):
        runs[run, 0], runs[run, 1] = cells[run] >> SAMPLE_SHIFT, cells[run] & POSITION
        runs[run, 2] = (cells[run] & POSITION) + np.int64(lengths[run, 0])
    return runs


def hits_by_segment(
    runs: Runs, partner: Int[np.ndarray, " sample"], atoms: Atoms
) -> Int[np.ndarray, " segment"]:
    """Active positions in each segment, giving sample i the concepts of `partner[i]` (-1: skip)."""
    hits = _hits(runs, partner, atoms.segments, atoms.starts, atoms.borders)
    hits[atoms.starts[:-1]] = 0  # padding
    return hits


def _hits_by_arrays(runs: Any, partner: Any, segments: Any, starts: Any, _: Any) -> Any:
    samples = partner[runs[:, 0]]
    lengths = (runs[:, 2] - runs[:, 1]) * (samples >= 0)
    samples = samples.repeat(lengths)
    own = starts[samples] + segments[samples, ranges(runs[:, 1], lengths)]
    return np.bincount(own, minlength=starts[-1])


@kernel(arrays=_hits_by_arrays)
def _hits(runs: Any, partner: Any, segments: Any, starts: Any, borders: Any) -> Any:
    hits, last = np.zeros(starts[-1], np.int64), np.uint64(63)
    rest = np.empty((_RUNS_AT_ONCE, 3), np.uint64)
    # Each round takes one span off every run, with no branch, so that reads of memory overlap.
    for first in range(0, len(runs), _RUNS_AT_ONCE):
        part, count = runs[first : first + _RUNS_AT_ONCE], np.uint64(0)
        for run in range(len(part)):
            other = partner[np.uint64(part[run, 0])]
            rest[count, 0], rest[count, 1], rest[count, 2] = other, part[run, 1], part[run, 2]
            count += np.uint64(other >= 0)
        while count:
            pending, count = count, np.uint64(0)
            for run in range(pending):
                sample, at, stop = rest[run, 0], rest[run, 1], rest[run, 2]
                # A span also ends with its word of `borders`.
                ahead = (borders[sample, at >> np.uint64(6)] | np.uint64(1) << last) >> (at & last)
                end = min(at + np.uint64(lowest(ahead) + 1), stop)
                segment = np.uint64(starts[sample]) + np.uint64(segments[sample, at])
                hits[segment] += np.int64(end - at)
                rest[count, 0], rest[count, 1], rest[count, 2] = sample, end, stop
                count += np.uint64(end < stop)
    return hits


def _hits_by_atom_by_arrays(hits: Any, starts: Any, atom: Any, folds: Any, shape: Any) -> Any:
    cells = np.repeat(folds, np.diff(starts)) * shape[1] + atom
    return np.bincount(cells, hits, math.prod(shape)).astype(np.int64).reshape(shape)


@kernel(arrays=_hits_by_atom_by_arrays)
def hits_by_atom(hits: Any, starts: Any, atom: Any, folds: Any, shape: Any) -> Any:
    """The segments' hits, summed as `[fold, atom]`. `folds` has each sample's."""
    sums = np.zeros(shape, np.int64)
    for sample in range(len(folds)):
        own = sums[folds[sample]]
        for segment in range(np.uint64(starts[sample]), np.uint64(starts[sample + 1])):
            own[np.uint64(atom[segment])] += hits[segment]
    return sums

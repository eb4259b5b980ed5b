"""One unit's threshold, the positions where it is active, and their counts in each atom.

A *run* is a row `(sample, start, stop)` of consecutive active positions.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from compolens.neurons.activations.top_values import SAMPLE_SHIFT
from compolens.neurons.jit import helper, kernel

Runs = Int[np.ndarray, "run 3"]
POSITION = 2**SAMPLE_SHIFT - 1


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


@kernel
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


@kernel(steps=lambda cells, *rest: len(cells) * len(rest[-2].lower) * len(rest[-1].lower))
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


def stored_runs(cells: Int[np.ndarray, " run"], lengths: Float[np.ndarray, "run 1"]) -> Runs:
    """Those of a bool unit, from the first cell and the length of each."""
    runs = np.empty((len(cells), 3), np.int32)
    runs[:, 0], runs[:, 1] = cells >> SAMPLE_SHIFT, cells & POSITION
    runs[:, 2] = runs[:, 1] + lengths[:, 0].astype(np.int32)
    return runs


@kernel
def hits_by_segment(runs: Any, partner: Any, segments: Any, starts: Any) -> Any:
    """Active positions in each segment, giving sample i the concepts of `partner[i]` (-1: skip)."""
    hits = np.zeros(starts[-1], np.int64)
    for run in range(len(runs)):
        sample = partner[runs[run, 0]]
        if sample >= 0:
            origin, row = np.uint64(starts[sample]), segments[sample]
            start, stop, other = np.uint64(runs[run, 1]), np.uint64(runs[run, 2]), False
            for position in range(start, stop):
                other |= row[position] != row[start]
            if not other:
                hits[origin + np.uint64(row[start])] += np.int64(stop - start)
            for position in range(start, stop if other else start):
                hits[origin + np.uint64(row[position])] += 1
            hits[origin] = 0  # padding
    return hits


@kernel
def hits_by_atom(hits: Any, starts: Any, atom: Any, folds: Any, shape: Any) -> Any:
    """The segments' hits, summed as `[fold, atom]`. `folds` has each sample's."""
    sums = np.zeros(shape, np.int64)
    for sample in range(len(folds)):
        own = sums[folds[sample]]
        for segment in range(np.uint64(starts[sample]), np.uint64(starts[sample + 1])):
            own[np.uint64(atom[segment])] += hits[segment]
    return sums

"""Does a formula match a unit on held-out samples better than when the samples are permuted?"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.activations import splits
from compolens.neurons.activations.thresholding import Runs
from compolens.neurons.concepts.atoms import Atoms
from compolens.neurons.jit import helper, kernel

MATCHES = 20  # a unit's test stops once this many permutations have done as well as the real data
_PER_UNIT = 25  # permutations per unit tested; under 20, one unit alone could not reach q = 0.05
_SCALE = 2**12  # makes whole numbers of shares, so that ties stay exact


class Layout(NamedTuple):
    """The held-out samples, arranged for permuting.

    A block's groups are permuted among each other. A *slot* is the k-th sample of each of them.
    Positions that only some of them have, such as the end of the longest sentence, are left out.
    Pooled samples have one position whatever their length, so for them the test counts only what
    a formula has beyond its usual share in that *stratum* of lengths.
    """

    samples: Int[np.ndarray, " place"]  # slot after slot
    slot_starts: Int[np.ndarray, " slot+1"]
    block_starts: Int[np.ndarray, " block+1"]  # in slots
    shared: Bool[np.ndarray, "slot position"]
    places: Int[np.ndarray, " sample"]  # the inverse of `samples`; -1 for all others
    strata: Int[np.ndarray, " sample"]  # empty, unless samples of several lengths were pooled

    @classmethod
    def of(
        cls, atoms: Atoms, groups: splits.Groups, held: splits.Chosen, lengths: Any, seed: int
    ) -> "Layout":
        """Arrange the held-out samples."""
        slots: list[tuple[int, ...]] = []
        block_starts = [0]
        for block in splits.blocks(groups, held, lengths, numpy_generator(seed, "test")):
            slots += zip(*block, strict=False)
            block_starts.append(len(slots))
        samples, places = np.concatenate(slots), np.full(len(held), -1)
        places[samples] = np.arange(len(samples))
        shared = np.stack([atoms.segments[list(slot)].all(0) for slot in slots])
        starts = np.cumsum([0, *map(len, slots)])
        pooled = atoms.segments.shape[1] == 1 and lengths.max() > max(lengths.min(), 1)
        strata = splits.length_strata(lengths) if pooled else np.zeros(0, np.int64)
        return cls(samples, starts, np.array(block_starts), shared, places, strata)


class Tested(NamedTuple):
    """One unit's test.

    Attributes:
        recall: The share of the unit's active positions that chance would cover.
        least_p: The share of permutations that change nothing of the unit. No p-value is lower.
        active_groups: In how many held-out groups it is active.
    """

    p_value: float
    recall: float
    least_p: float
    active_groups: int


def first_limit(units: int) -> int:
    """How many permutations a unit gets at first."""
    return _PER_UNIT * min(max(units, 80), 512)


def finer_limit(p_values: Float[np.ndarray, " unit"], limit: int) -> int:
    """How many permutations would let the units with the smallest p-value pass at q = 0.05."""
    unmatched = int(np.count_nonzero(p_values <= 1 / (limit + 1)))
    return max(limit, _PER_UNIT * len(p_values) // unmatched) if unmatched else limit


def permutation_test(
    layout: Layout, atoms: Atoms, runs: Runs, bits: Any, limit: int, seed: int
) -> Tested:
    """The sequential Monte Carlo test of Besag and Clifford (1991).

    The sizes of the unit and the formula do not change, so their overlap orders the IoUs.
    """
    places = layout.places[runs[:, 0]]
    order = np.flatnonzero(places >= 0)
    order = order[np.argsort(places[order], kind="stable")]
    placed = np.column_stack([places[order], runs[order, 1:]])
    ends = np.searchsorted(placed[:, 0], layout.slot_starts)
    compressed = (atoms.segments, atoms.starts, atoms.atom)
    usual = np.zeros(len(atoms.segments), np.int64)
    if len(strata := layout.strata):
        holds = np.unpackbits(bits.view(np.uint8), bitorder="little")[atoms.at(slice(None))[:, 0]]
        usual[:] = np.rint(_SCALE * np.bincount(strata, holds) / np.bincount(strata))[strata]
    overlaps, shapes, observed, met, expected, active, *power = _overlaps(
        layout, placed, ends, bits, usual, *compressed
    )
    p_value = _permute(overlaps, shapes, observed, limit, np.uint64(seed)) if met else 1.0
    return Tested(p_value, max(expected, 0) / active if active else 0.0, *power)


def _overlap_steps(layout: Layout, runs: Runs, *_: Any) -> int:
    block = int(np.diff(layout.slot_starts).max())
    return len(layout.samples) * (layout.shared.shape[1] + block) + len(runs) * block


@kernel(steps=_overlap_steps)
def _overlaps(
    layout: Any, runs: Any, ends: Any, bits: Any, usual: Any, segments: Any, starts: Any, atom: Any
) -> Any:
    """For each block, the overlap of each group's activity with each group's formula.

    Rows of zeros are dropped, after transposing a matrix if that drops more.
    """
    blocks, positions = len(layout.block_starts) - 1, segments.shape[1]
    kept = np.empty(len(layout.samples) * splits.MAX_BLOCK, np.int64)
    shapes, before = np.zeros((blocks, 2), np.int64), np.zeros(positions + 1, np.int32)
    holds = np.zeros(positions + 1, np.bool_)
    used, observed, met, expected, active, least_p, active_groups = 0, 0, 0, 0.0, 0, 1.0, 0
    for block in range(blocks):
        first, last = layout.block_starts[block], layout.block_starts[block + 1]
        size = layout.slot_starts[first + 1] - layout.slot_starts[first]
        if ends[first] == ends[last]:
            continue
        matrix, patterns = np.zeros((size, size), np.int64), np.zeros(size, np.uint64)
        for slot in range(first, last):
            origin, shared = layout.slot_starts[slot], layout.shared[slot]
            for run in range(ends[slot], ends[slot + 1]):
                for position in range(runs[run, 1], runs[run, 2]):
                    if shared[position]:
                        active += 1
                        patterns[runs[run, 0] - origin] += _mixed(slot * positions + position + 1)
            for column in range(size if ends[slot] < ends[slot + 1] else 0):
                sample, anywhere = layout.samples[origin + column], False
                for segment in range(1, starts[sample + 1] - starts[sample]):
                    own = np.int64(atom[starts[sample] + segment])
                    holds[segment] = (bits[own >> 6] >> np.uint64(own & 63)) & np.uint64(1) != 0
                    anywhere |= holds[segment]
                if not (anywhere or usual[sample]):
                    continue
                count = 0
                for position in range(positions):
                    count += holds[segments[sample, position]] & shared[position]
                    before[position + 1] = count
                for run in range(ends[slot], ends[slot + 1]):
                    overlap = before[runs[run, 2]] - before[runs[run, 1]]
                    matrix[column, runs[run, 0] - origin] += (
                        _SCALE * np.int64(overlap) - usual[sample]
                    )
                    if runs[run, 0] - origin == column:
                        met, expected = met + overlap, expected + usual[sample] / _SCALE
        least_p *= _share_that_keeps(patterns)
        rows, columns = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        for row in range(size):
            observed += matrix[row, row]
            active_groups += patterns[row] != 0
            for column in range(size):
                rows[row] |= matrix[row, column] != 0
                columns[column] |= matrix[row, column] != 0
        expected += matrix.sum() / size / _SCALE
        by_rows = rows.sum() <= columns.sum()
        for line in range(size):
            if rows[line] if by_rows else columns[line]:
                for other in range(size):
                    kept[used + other] = matrix[line, other] if by_rows else matrix[other, line]
                used += size
                shapes[block, 0] += 1
        shapes[block, 1] = size
    return kept[:used], shapes, observed, met, expected, active, least_p, active_groups


@helper
def _share_that_keeps(patterns: Any) -> float:
    """The share of all permutations that move each group to one with the same pattern."""
    distinct, counts = np.empty_like(patterns), np.zeros(len(patterns), np.int64)
    share, known = 1.0, 0
    for index in range(len(patterns)):
        distinct[known], place = patterns[index], 0
        while distinct[place] != patterns[index]:
            place += 1
        known, counts[place] = max(known, place + 1), counts[place] + 1
        share *= counts[place] / (index + 1)
    return share


@helper
def _mixed(number: Any) -> Any:
    """SplitMix64's hash."""
    state = np.uint64(number)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


@kernel(steps=lambda _, shapes, __, limit, ___: 4 * limit * shapes[:, 0].sum())
def _permute(overlaps: Any, shapes: Any, observed: int, limit: int, state: Any) -> float:
    orders = np.empty((len(shapes), splits.MAX_BLOCK), np.uint8)
    for block in range(len(shapes)):
        for place in range(splits.MAX_BLOCK):
            orders[block, place] = place
    matched = 0
    for drawn in range(1, limit + 1):
        total = at = 0
        for block in range(len(shapes)):
            order, size = orders[block], shapes[block, 1]
            for row in range(shapes[block, 0]):  # the start of a Fisher-Yates shuffle
                state += np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
                pick = row + (np.int64(_mixed(state) >> np.uint64(32)) * (size - row) >> 32)
                order[row], order[pick] = order[pick], order[row]
                total += overlaps[at + order[row]]
                at += size
        matched += total >= observed
        if matched == MATCHES:
            return MATCHES / drawn
    return (matched + 1) / (limit + 1)

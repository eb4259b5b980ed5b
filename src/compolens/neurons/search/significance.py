"""Does a formula match a unit better than when the samples are permuted?

Every sample counts, also those that the formula was fitted on, so the test pays for the search.
Under chance, each group's concepts are a random draw from those not yet dealt. Group after group,
we bet that the formula overlaps the unit more than such a draw would. The capital is a martingale,
so it reaches `1 / p` with probability at most `p` (Ville's inequality). A union bound then covers
every formula that the search could have returned.

Adding up tests of cross-fitted folds would not do: two samples on which a unit and a concept meet
by accident confirm each other, and the accident counts twice.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer, UInt64

from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.activations.collector import Collector
from compolens.neurons.activations.thresholding import Runs
from compolens.neurons.bits import is_set
from compolens.neurons.dependence import splits
from compolens.neurons.jit import helper, kernel, ranges

LEAST_P = 1e-12  # the test stops here
_BETS = np.array([0.02, 0.05, 0.12, 0.3, 0.7, 2.0])  # each gets an equal part of the capital
_MOST = 0.98  # of the capital, on one group
_FIRST_GROUPS = (32, 128, math.inf)  # that arrays try at once: a true formula needs few
_SCALE = 2**12  # makes whole numbers of weights, so that sums stay exact


class Mask(NamedTuple):
    """Where a unit is active or a formula holds: sample i has the spans `first[i]:last[i]`."""

    first: Int[np.ndarray, " sample"]
    last: Int[np.ndarray, " sample"]
    spans: Integer[np.ndarray, "span 2"]  # unsigned, which spares a check at each use as an index
    sizes: Int[np.ndarray, " sample"]  # in positions


class Layout(NamedTuple):
    """The samples, arranged for permuting.

    A block's groups are permuted among each other. A *slot* is the k-th sample of each of them.
    Positions that only some of them have, such as the end of the longest sentence, are left out.
    """

    samples: Int[np.ndarray, " place"]  # slot after slot
    slot_starts: Int[np.ndarray, " slot+1"]
    block_starts: Int[np.ndarray, " block+1"]  # in slots
    shared: Bool[np.ndarray, "slot position"]


class Tester:
    """Tests any unit of a collector against any formula."""

    def __init__(self, collector: Collector) -> None:
        atoms, groups, lengths = collector.atoms, collector.groups, collector.lengths
        self._atoms, self._groups, slots, block_starts = atoms, groups, list[Any](), [0]
        rng = numpy_generator(collector.options.seed, "test")
        for block in splits.blocks(groups, np.ones(len(groups), bool), lengths, rng):
            slots += zip(*block, strict=False)
            block_starts.append(len(slots))
        shared = np.stack([atoms.segments[list(slot)].all(0) for slot in slots])
        starts = np.cumsum([0, *map(len, slots)])
        self._layout = Layout(np.concatenate(slots), starts, np.array(block_starts), shared)
        pooled = atoms.segments.shape[1] == 1 and lengths.max() > max(lengths.min(), 1)
        self._strata = splits.length_strata(lengths) if pooled else None
        self._even = np.ones(len(groups), np.int64)
        self._span_starts = _span_starts(atoms.segments, atoms.starts)
        self._spans: Integer[np.ndarray, "span 2"] = np.empty(
            (self._span_starts[-1], 2), np.min_scalar_type(max(atoms.segments.shape[1], 256))
        )
        _fill_spans(atoms.segments, atoms.starts, self._span_starts.copy(), self._spans)
        occurring = atoms.weights(self._even > 0) @ collector.concepts._columns
        self._concepts = max(int(np.count_nonzero(occurring)), 1)
        self._operators = 5 if collector.options.xor else 3  # XOR may be negated

    def of_unit(self, runs: Runs) -> Mask:
        """From runs in which those of one sample are together."""
        return Mask(*_by_sample(runs, len(self._even)))

    def of_formula(self, bits: UInt64[np.ndarray, " word"]) -> Mask:
        """From a bit for each atom."""
        atoms = self._atoms
        segments = (atoms.starts, atoms.atom, atoms.sizes)
        return Mask(*_where(bits, *segments, self._span_starts, self._spans))

    def group_count(self, mask: Mask) -> int:
        """In how many groups it occurs."""
        return int(np.count_nonzero(np.bincount(self._groups[mask.last > mask.first])))

    def chance_iou(self, unit: Mask, formula: Mask) -> float:
        """The IoU of the overlap that a permutation gives on average."""
        overlap, both = _expected(self._layout, unit, formula)
        return overlap / (both - overlap) if overlap else 0.0

    def p_value(self, unit: Mask, formula: Mask, length: int) -> float:
        """For a formula of this length, however it was chosen."""
        # Length n gets 1 / (n (n + 1)) of the error rate, shared among all its formulas.
        price = math.log(length * (length + 1) * self._concepts)
        price += (length - 1) * math.log(self._operators * self._concepts)
        enough = price - math.log(LEAST_P)
        gained = _capital(self._layout, unit, formula, self._weights(formula), _BETS, enough)
        return max(math.exp(min(price - gained, 0)), LEAST_P)

    def _weights(self, formula: Mask) -> Int[np.ndarray, " sample"]:
        """A long sentence has more concepts, so pooled it counts less when the formula holds."""
        if (strata := self._strata) is None:
            return self._even
        holding = np.bincount(strata, formula.last > formula.first)
        return (_SCALE * np.bincount(strata) / holding.clip(1)).astype(np.int64)[strata]


def _places(layout: Layout) -> Any:
    """Each place's slot, and the place of its group's first sample."""
    counts = np.diff(layout.slot_starts)
    origins = layout.slot_starts[layout.block_starts[:-1]].repeat(np.diff(layout.block_starts))
    return np.arange(len(counts)).repeat(counts), ranges(origins, counts)


def _spans_at(layout: Layout, mask: Mask, places: Any) -> Any:
    """The place, start and stop of each span at these places."""
    first, last = (ends[layout.samples[places]] for ends in (mask.first, mask.last))
    return places.repeat(last - first), *mask.spans[ranges(first, last - first)].T.astype(np.int64)


def _covers(layout: Layout, mask: Mask, weights: Any) -> Int[np.ndarray, "slot position"]:
    """As `_cover`, for all slots."""
    places, *ends = _spans_at(layout, mask, np.arange(len(layout.samples)))
    (count, width), own = layout.shared.shape, weights[layout.samples[places]]
    rows = _places(layout)[0][places] * (width + 1)
    up, down = (np.bincount(rows + end, own, count * (width + 1)) for end in ends)
    return (up - down).astype(np.int64).reshape(count, -1).cumsum(1)[:, :-1] * layout.shared


def _capital_by_arrays(
    layout: Any, unit: Any, formula: Any, weights: Any, bets: Any, enough: float
) -> float:
    sizes = np.bincount(_places(layout)[1], unit.sizes[layout.samples], len(layout.samples))
    cover, dealt = _covers(layout, formula, weights).ravel(), (sizes > 0).cumsum()
    for most in (n for n in _FIRST_GROUPS if 2 * n < dealt[-1] or n == math.inf):
        gains, betting = _gains(layout, unit, formula, weights, cover, sizes * (dealt <= most))
        typical = (sizes**2).sum() / max(sizes.sum(), 1)
        stakes = np.minimum(bets * sizes[betting, None] / typical, _MOST)
        # NumPy's own logarithm may round otherwise than the compiled one, and its sums in pairs.
        terms = [-math.log(len(bets))] * len(bets)
        terms += map(math.log1p, (stakes * gains[:, None]).flat)
        logs = np.reshape(terms, (-1, len(bets))).cumsum(0)
        if (logs > enough).any():
            return float(logs[logs > enough][0])
    top = float(logs[-1].max())
    return top + math.log(np.cumsum(list(map(math.exp, logs[-1] - top)))[-1])


def _gains(layout: Any, unit: Any, formula: Any, weights: Any, cover: Any, sizes: Any) -> Any:
    """What a stake of 1 wins on each group that has a size and could overlap, and those groups."""
    (slots, groups), count = _places(layout), len(layout.samples)

    def cells(mask: Mask) -> Any:
        """Of the groups that are dealt, in the order of slot, position and group."""
        places, start, stop = _spans_at(layout, mask, np.flatnonzero(sizes[groups]))
        places = places.repeat(stop - start)
        keys = (slots[places] * layout.shared.shape[1] + ranges(start, stop - start)) * count
        return np.divmod(np.sort((keys + places)[layout.shared.ravel()[keys // count]]), count)

    (cell, place), (their_cell, their_place) = cells(unit), cells(formula)
    keys, running = (
        their_cell * count + their_place,
        np.append(0, weights[layout.samples[their_place]].cumsum()),
    )
    none, before, after = (
        running[keys.searchsorted(cell * count + at)] for at in (0, place, place + 1)
    )
    undealt = cover[cell] - (before - none)
    overlap, possible = (
        np.bincount(groups[place], own, count) for own in (after - before, undealt)
    )
    betting, dealt = np.flatnonzero(possible), np.append(0, (sizes > 0).cumsum())
    origin, end = (layout.slot_starts[slots[betting] + n] for n in (0, 1))
    left = end - origin - dealt[betting] + dealt[origin]
    return overlap[betting] / possible[betting] * left - 1, betting


@kernel(arrays=_capital_by_arrays)
def _capital(layout: Any, unit: Any, formula: Any, weights: Any, bets: Any, enough: float) -> float:
    """The log of the capital after all groups, or as soon as it is `enough`."""
    sizes = _group_sizes(layout, unit)
    # As in the IoU, a group counts by how much of the unit it has.
    typical = (sizes**2).sum() / max(sizes.sum(), 1)
    logs, own = np.full(len(bets), -np.log(len(bets))), np.zeros(layout.shared.shape[1], np.int64)
    for block in range(len(layout.block_starts) - 1):
        first, last = layout.block_starts[block], layout.block_starts[block + 1]
        origin = layout.slot_starts[first]
        count = left = layout.slot_starts[first + 1] - origin
        undealt = _cover(layout, first, last, formula, weights)
        for group in range(count):
            if not sizes[origin + group]:
                continue
            overlap = possible = 0
            for slot in range(first, last):
                sample = layout.samples[layout.slot_starts[slot] + group]
                shared, cover = layout.shared[slot], undealt[slot - first]
                for span in range(formula.first[sample], formula.last[sample]):
                    for position in range(formula.spans[span, 0], formula.spans[span, 1]):
                        own[position] = weights[sample] * shared[position]
                for span in range(unit.first[sample], unit.last[sample]):
                    for position in range(unit.spans[span, 0], unit.spans[span, 1]):
                        overlap, possible = overlap + own[position], possible + cover[position]
                for span in range(formula.first[sample], formula.last[sample]):
                    for position in range(formula.spans[span, 0], formula.spans[span, 1]):
                        cover[position] -= own[position]
                        own[position] = 0
            if possible:
                gain = overlap / possible * left - 1
                for index in range(len(bets)):
                    stake = min(bets[index] * sizes[origin + group] / typical, _MOST)
                    logs[index] += np.log1p(stake * gain)
                    if logs[index] > enough:
                        return logs[index]
            left -= 1
    return logs.max() + np.log(np.exp(logs - logs.max()).sum())


@helper
def _group_sizes(layout: Any, mask: Any) -> Any:
    """Each group's number of positions, at the place of its first sample."""
    sizes = np.zeros(len(layout.samples))
    for block in range(len(layout.block_starts) - 1):
        origin = layout.slot_starts[layout.block_starts[block]]
        for slot in range(layout.block_starts[block], layout.block_starts[block + 1]):
            for group in range(layout.slot_starts[slot + 1] - layout.slot_starts[slot]):
                sizes[origin + group] += mask.sizes[
                    layout.samples[layout.slot_starts[slot] + group]
                ]
    return sizes


@helper
def _cover(layout: Any, first: int, last: int, mask: Any, weights: Any) -> Any:
    """In these slots, the weight of the samples that have each shared position in the mask."""
    cover = np.zeros((last - first, layout.shared.shape[1] + 1), np.int64)
    for slot in range(first, last):
        row, total = cover[slot - first], 0
        for sample in layout.samples[layout.slot_starts[slot] : layout.slot_starts[slot + 1]]:
            for span in range(mask.first[sample], mask.last[sample]):
                row[mask.spans[span, 0]] += weights[sample]
                row[mask.spans[span, 1]] -= weights[sample]
        for position in range(len(row) - 1):
            total += row[position]
            row[position] = total * layout.shared[slot, position]
        row[-1] = 0
    return cover


def _expected_by_arrays(layout: Any, unit: Any, formula: Any) -> Any:
    ours, theirs = (_covers(layout, mask, np.ones(len(unit.first))) for mask in (unit, formula))
    firsts = layout.block_starts[:-1]
    overlaps = np.add.reduceat((ours * theirs).sum(1), firsts) / np.diff(layout.slot_starts)[firsts]
    return float(overlaps.cumsum()[-1]), int(ours.sum() + theirs.sum())


@kernel(arrays=_expected_by_arrays)
def _expected(layout: Any, unit: Any, formula: Any) -> Any:
    """The mean overlap over all permutations, and the sum of the two sizes."""
    overlap, both, even = 0.0, 0, np.ones(len(unit.first), np.int64)
    for block in range(len(layout.block_starts) - 1):
        first, last = layout.block_starts[block], layout.block_starts[block + 1]
        ours = _cover(layout, first, last, unit, even)
        theirs = _cover(layout, first, last, formula, even)
        overlap += (ours * theirs).sum() / (
            layout.slot_starts[first + 1] - layout.slot_starts[first]
        )
        both += ours.sum() + theirs.sum()
    return overlap, both


def _by_sample_by_arrays(runs: Any, samples: int) -> Any:
    first, heads = np.zeros(samples, np.int64), np.flatnonzero(np.diff(runs[:, 0], prepend=-1))
    first[runs[heads, 0]] = heads
    last = first + np.bincount(runs[:, 0], minlength=samples)
    sizes = np.bincount(runs[:, 0], runs[:, 2] - runs[:, 1], samples).astype(np.int64)
    return first, last, runs[:, 1:].astype(np.uint32), sizes


@kernel(arrays=_by_sample_by_arrays)
def _by_sample(runs: Any, samples: int) -> Any:
    first, last, sizes = (
        np.zeros(samples, np.int64),
        np.zeros(samples, np.int64),
        np.zeros(samples, np.int64),
    )
    spans = np.empty((len(runs), 2), np.uint32)
    for run in range(len(runs)):
        sample, spans[run, 0], spans[run, 1] = np.uint64(runs[run, 0]), runs[run, 1], runs[run, 2]
        last[sample] = run + 1
        sizes[sample] += runs[run, 2] - runs[run, 1]
    for run in range(len(runs) - 1, -1, -1):
        first[np.uint64(runs[run, 0])] = run
    return first, last, spans, sizes


def _where_by_arrays(
    bits: Any, starts: Any, atom: Any, sizes: Any, span_starts: Any, spans: Any
) -> Any:
    holds = is_set(bits, atom)
    counts = np.diff(span_starts) * holds
    ends, own = np.append(0, counts.cumsum())[starts], spans[ranges(span_starts[:-1], counts)]
    return ends[:-1], ends[1:], own.astype(np.uint32), np.add.reduceat(sizes * holds, starts[:-1])


@kernel(arrays=_where_by_arrays)
def _where(bits: Any, starts: Any, atom: Any, sizes: Any, span_starts: Any, spans: Any) -> Any:
    chosen, count, total = np.empty(len(atom), np.int64), np.uint64(0), 0
    for segment in range(len(atom)):  # with no branch, which could not be predicted
        chosen[count] = segment
        count += np.uint64(is_set(bits, atom[segment]))
    for segment in chosen[:count]:
        total += span_starts[segment + 1] - span_starts[segment]
    ends, covered = np.zeros(len(starts), np.int64), np.zeros(len(starts) - 1, np.int64)
    own, at, place = np.empty((total, 2), np.uint32), np.uint64(0), 0
    for sample in range(len(covered)):
        while place < count and chosen[place] < starts[sample + 1]:
            segment = chosen[place]
            for span in range(np.uint64(span_starts[segment]), np.uint64(span_starts[segment + 1])):
                own[at, 0], own[at, 1] = spans[span, 0], spans[span, 1]
                at += np.uint64(1)
            covered[sample] += sizes[segment]
            place += 1
        ends[sample + 1] = at
    return ends[:-1], ends[1:], own, covered


def _span_starts_by_arrays(segments: Any, starts: Any) -> Any:
    return np.bincount(_all_spans(segments, starts)[0] + 1, minlength=starts[-1] + 1).cumsum()


def _all_spans(segments: Any, starts: Any) -> Any:
    """Each span's segment, and its start and stop."""
    changes, real = np.ones((len(segments), segments.shape[1] + 1), bool), segments > 0
    changes[:, 1:-1] = segments[:, 1:] != segments[:, :-1]
    (sample, start), (_, last) = (
        (changes[:, :-1] & real).nonzero(),
        (changes[:, 1:] & real).nonzero(),
    )
    return starts[sample] + segments[sample, start], np.column_stack([start, last + 1])


@kernel(arrays=_span_starts_by_arrays)
def _span_starts(segments: Any, starts: Any) -> Any:
    """Where each segment's spans of consecutive positions begin, among those of all segments."""
    counts = np.zeros(starts[-1] + 1, np.int64)
    for sample in range(len(segments)):
        row = segments[sample]
        for position in range(len(row)):
            if row[position] and (position == 0 or row[position] != row[position - 1]):
                counts[starts[sample] + row[position] + 1] += 1
    return np.cumsum(counts)


def _fill_spans_by_arrays(segments: Any, starts: Any, _: Any, spans: Any) -> None:
    owners, found = _all_spans(segments, starts)
    spans[:] = found[np.argsort(owners, kind="stable")]


@kernel(arrays=_fill_spans_by_arrays)
def _fill_spans(segments: Any, starts: Any, cursors: Any, spans: Any) -> None:
    for sample in range(len(segments)):
        row, start = segments[sample], 0
        for stop in range(1, len(row) + 1):
            if stop == len(row) or row[stop] != row[start]:
                if row[start]:
                    segment = starts[sample] + row[start]
                    spans[cursors[segment], 0], spans[cursors[segment], 1] = start, stop
                    cursors[segment] += 1
                start = stop

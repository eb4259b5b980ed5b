"""A unit and its formula, sample by sample: where the two agree, and where they do not."""

from typing import Any

import numpy as np

from compolens.neurons.bits import is_set
from compolens.neurons.jit import helper, kernel, ranges
from compolens.neurons.views.stored import ACTIVE, HOLDS, LONGEST_RUN, OF_EACH_KIND, SHOWN, TOP


@kernel
def examine(bits: Any, runs: Any, hits: Any, atoms: Any, peaks: Any, top: Any) -> Any:
    """The samples to show, and their regions.

    Args:
        bits: The formula, as a bit for each atom.
        runs: The unit's active positions.
        hits: How many of those each segment has.
        atoms: The `segments`, `starts`, `atom` and `sizes` of the concepts.
        peaks: The unit's highest value in each sample, or -inf.
        top: Its top samples, then -1.
    """
    active, size, overlap = _totals(bits, hits, atoms)
    shown = _shown(active, size, overlap, peaks, top)
    return shown, _regions(shown, runs, atoms, bits)


def _totals_by_arrays(bits: Any, hits: Any, atoms: Any) -> Any:
    _, starts, atom, sizes = atoms
    holds = is_set(bits, atom)
    return np.add.reduceat([hits, sizes * holds, hits * holds], starts[:-1], 1)


@helper(arrays=_totals_by_arrays)
def _totals(bits: Any, hits: Any, atoms: Any) -> Any:
    """Each sample's positions where the unit is active, where the formula holds, and both."""
    _, starts, atom, sizes = atoms
    totals = np.empty((3, len(starts) - 1), np.int64)
    for sample in range(len(starts) - 1):
        active = size = overlap = 0
        for segment in range(np.uint64(starts[sample] + 1), np.uint64(starts[sample + 1])):
            holds, hit = is_set(bits, atom[segment]), hits[segment]
            active, size, overlap = (
                active + hit,
                size + sizes[segment] * holds,
                overlap + hit * holds,
            )
        totals[0, sample], totals[1, sample], totals[2, sample] = active, size, overlap
    return totals[0], totals[1], totals[2]


def _shown_by_arrays(active: Any, size: Any, overlap: Any, peaks: Any, top: Any) -> Any:
    shown = np.full(SHOWN, -1)
    shown[:TOP] = top[:TOP]
    for slot, alone in ((TOP, active - overlap), (TOP + OF_EACH_KIND, size - overlap)):
        alone[shown[shown >= 0]] = 0
        some = np.flatnonzero(alone)
        best = some[np.lexsort((-peaks[some], -alone[some], overlap[some] > 0))[:OF_EACH_KIND]]
        shown[slot : slot + len(best)] = best
    return shown


@helper(arrays=_shown_by_arrays)
def _shown(active: Any, size: Any, overlap: Any, peaks: Any, top: Any) -> Any:
    """The top samples; those with most of the unit alone; those with most of the formula alone."""
    shown, taken = np.full(SHOWN, -1, np.int64), np.zeros(len(active), np.bool_)
    for slot in range(SHOWN):
        most = 0
        if slot < TOP:
            shown[slot] = top[slot]
        for sample in range(len(active) if slot >= TOP else 0):
            alone = (active if slot < TOP + OF_EACH_KIND else size)[sample] - overlap[sample]
            alone += (alone > 0 and overlap[sample] == 0) * 2**32  # plain misses come first
            higher = alone == most and alone > 0 and peaks[sample] > peaks[shown[slot]]
            if (alone > most or higher) and not taken[sample]:
                most, shown[slot] = alone, sample
        if shown[slot] >= 0:
            taken[shown[slot]] = True
    return shown


def _regions_by_arrays(shown: Any, runs: Any, atoms: Any, bits: Any) -> Any:
    segments, starts, atom, _ = atoms
    flags = np.zeros((SHOWN, segments.shape[1]), np.uint8)
    for slot in np.flatnonzero(shown >= 0):
        row, own = segments[shown[slot]], runs[runs[:, 0] == shown[slot]]
        flags[slot] = HOLDS * (is_set(bits, atom[starts[shown[slot]] :][row]) & (row > 0))
        flags[slot, ranges(own[:, 1], own[:, 2] - own[:, 1])] |= ACTIVE
    flat = flags.ravel().astype(np.int16)
    firsts = np.flatnonzero(np.diff(flat, prepend=-1))
    pieces = -(-np.diff(firsts, append=len(flat)) // LONGEST_RUN)
    firsts = firsts.repeat(pieces) + LONGEST_RUN * ranges(0 * pieces, pieces)
    return (4 * np.diff(firsts, append=len(flat)) + flat[firsts]).astype(np.int16)


@helper(arrays=_regions_by_arrays)
def _regions(shown: Any, runs: Any, atoms: Any, bits: Any) -> Any:
    """The shown samples' flags, as `views.stored` reads them."""
    segments, starts, atom, _ = atoms
    flags, slots = np.zeros((SHOWN, segments.shape[1]), np.uint8), np.full(len(segments), -1)
    for slot in range(SHOWN):
        sample = shown[slot]
        if sample >= 0:
            slots[sample], origin = slot, starts[sample]
            for position in range(segments.shape[1]):
                segment = segments[sample, position]
                flags[slot, position] = HOLDS * is_set(bits, atom[origin + segment]) * (segment > 0)
    for run in range(len(runs)):
        slot = slots[runs[run, 0]]
        if slot >= 0:
            for position in range(runs[run, 1], runs[run, 2]):
                flags[slot, position] |= ACTIVE
    flat = flags.reshape(-1)
    coded, count, start = np.empty(len(flat), np.int16), 0, 0
    for stop in range(1, len(flat) + 1):
        if stop == len(flat) or flat[stop] != flat[start] or stop - start == LONGEST_RUN:
            coded[count] = 4 * (stop - start) + np.int64(flat[start])
            count, start = count + 1, stop
    return coded[:count].copy()

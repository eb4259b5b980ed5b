"""A unit and its formula, sample by sample: where the two agree, and where they do not."""

from typing import Any

import numpy as np

from compolens.neurons.jit import helper, kernel
from compolens.neurons.search.tables import is_set
from compolens.neurons.views.stored import ACTIVE, HOLDS, LONGEST_RUN, OF_EACH_KIND, SHOWN, TOP


def _steps(_: Any, runs: Any, hits: Any, atoms: Any, *__: Any) -> int:
    return len(runs) + 3 * len(hits) + 3 * SHOWN * atoms[0].shape[1]


@kernel(steps=_steps)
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
    _, starts, atom, sizes = atoms
    active, size, overlap = np.zeros((3, len(peaks)), np.int64)
    for sample in range(len(peaks)):
        for segment in range(np.uint64(starts[sample] + 1), np.uint64(starts[sample + 1])):
            active[sample] += hits[segment]
            if is_set(bits, atom[segment]):
                size[sample] += sizes[segment]
                overlap[sample] += hits[segment]
    shown = _shown(active, size, overlap, peaks, top)
    return shown, _regions(shown, runs, atoms, bits)


@helper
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


@helper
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

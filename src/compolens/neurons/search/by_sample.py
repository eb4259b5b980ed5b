"""A unit and its formulas, sample by sample: which terms matter, and where the two disagree."""

from typing import Any

import numpy as np

from compolens.neurons.jit import helper, kernel
from compolens.neurons.views.stored import ACTIVE, HOLDS, LONGEST_RUN, OF_EACH_KIND, SHOWN, TOP


def _steps(masks: Any, runs: Any, atoms: Any, *_: Any) -> int:
    segments, starts, atom, _sizes = atoms
    counted = len(atom) + len(starts) + int((runs[:, 2] - runs[:, 1]).sum())
    return len(masks) * (counted + 64 * masks.shape[1]) + SHOWN * segments.shape[1]


@kernel(steps=_steps)
def examine(
    masks: Any, runs: Any, atoms: Any, groups: Any, terms: Any, search: Any, peaks: Any, top: Any
) -> Any:
    """The shortest formula that is not clearly worse, the samples to show, and their regions.

    Args:
        masks: The unit's formulas from short to long, each as a bit for each atom.
        runs: Its active positions.
        atoms: The `segments`, `starts`, `atom` and `sizes` of the concepts.
        groups: Each fit sample's group, and -1 for a held-out one.
        terms: The length of each formula.
        search: The number of fit positions, and the log likelihood ratio that a term needs.
        peaks: The unit's highest value in each sample, or -inf.
        top: Its top samples, then -1.
    """
    segments, starts, atom, sizes = atoms
    holds = np.zeros(64 * masks.shape[1], np.int64)  # for each atom, a bit for each formula
    for level in range(len(masks)):
        for word in range(masks.shape[1]):
            bits = masks[level, word]
            for bit in range(64 if bits else 0):
                holds[64 * word + bit] |= np.int64(bits >> np.uint64(bit) & np.uint64(1)) << level
    hits = np.zeros(len(atom), np.int64)
    for run in range(len(runs)):
        own, row = hits[starts[runs[run, 0]] :], segments[runs[run, 0]]
        for position in range(runs[run, 1], runs[run, 2]):
            own[row[position]] += 1
    active = np.zeros(len(groups), np.int64)
    size = np.zeros((len(groups), len(masks)), np.int64)
    overlap = np.zeros((len(groups), len(masks)), np.int64)
    for sample in range(len(groups)):
        for segment in range(starts[sample] + 1, starts[sample + 1]):
            active[sample] += hits[segment]
            inside = holds[atom[segment]]
            for level in range(len(masks) if inside else 0):
                size[sample, level] += sizes[segment] * (inside >> level & 1)
                overlap[sample, level] += hits[segment] * (inside >> level & 1)
    short = _shortest(active, size, overlap, groups, terms, search)
    shown = _shown(active, size[:, short], overlap[:, short], peaks, top)
    return short, shown, _regions(shown, runs, atoms, holds, short)


@helper
def _shortest(active: Any, size: Any, overlap: Any, groups: Any, terms: Any, search: Any) -> int:
    """The first formula that scores about as well as any longer one on the fit samples.

    The best of n choices has a log likelihood ratio of about log(n) even in noise, so each further
    term must exceed that, by either of two measures.
    """
    count, (positions, bar) = len(terms), search
    sizes, hits = np.zeros((count, len(groups))), np.zeros((count, len(groups)))
    actives = np.zeros(len(groups))
    for sample in range(len(groups)):
        if groups[sample] >= 0:
            actives[groups[sample]] += active[sample]
            for level in range(count):
                sizes[level, groups[sample]] += size[sample, level]
                hits[level, groups[sample]] += overlap[sample, level]
    for level in range(count):
        beaten = False
        for longer in range(level + 1, count):
            counts = (actives, sizes[level], hits[level], sizes[longer], hits[longer])
            evidence = max(_of_the_gain(*counts), _of_the_change(*counts, positions))
            beaten |= evidence > bar * (terms[longer] - terms[level])
        if not beaten:
            return level
    return count - 1


@helper
def _of_the_gain(active: Any, size: Any, hits: Any, new_size: Any, new_hits: Any) -> float:
    """Half the squared z of the gain in IoU, with the delta method's error over groups."""
    union, new_union = (
        active.sum() + size.sum() - hits.sum(),
        active.sum() + new_size.sum() - new_hits.sum(),
    )
    iou, new_iou, variance = hits.sum() / union, new_hits.sum() / new_union, 1e-30
    for group in range(len(active)):
        before = hits[group] - iou * (active[group] + size[group] - hits[group])
        after = new_hits[group] - new_iou * (active[group] + new_size[group] - new_hits[group])
        variance += (after / new_union - before / union) ** 2
    return (new_iou - iou) ** 2 / variance / 2


@helper
def _of_the_change(
    active: Any, size: Any, hits: Any, new_size: Any, new_hits: Any, positions: int
) -> float:
    """How unlike the rest the unit is where the formula changes. A group counts as one draw.

    A rare word that fires the unit every time gains too little IoU for a z, but is no accident.
    """
    change, squares = new_size.sum() - size.sum(), 0.0
    if change == 0:
        return 0.0
    for group in range(len(active)):
        squares += (new_size[group] - size[group]) ** 2
    usual = (hits.sum() + 1) / (size.sum() + 2)
    if change > 0:
        usual = (active.sum() - hits.sum() + 1) / (positions - size.sum() + 2)
    rate = min(max((new_hits.sum() - hits.sum()) / change, 1e-9), 1 - 1e-9)
    divergence = rate * np.log(rate / usual) + (1 - rate) * np.log((1 - rate) / (1 - usual))
    return change**2 / squares * divergence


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
def _regions(shown: Any, runs: Any, atoms: Any, holds: Any, level: int) -> Any:
    """The shown samples' flags, as `views.stored` reads them."""
    segments, starts, atom, _ = atoms
    flags, slots = np.zeros((SHOWN, segments.shape[1]), np.uint8), np.full(len(segments), -1)
    for slot in range(SHOWN):
        sample = shown[slot]
        if sample >= 0:
            slots[sample], origin = slot, starts[sample]
            for position in range(segments.shape[1]):
                own = holds[atom[origin + segments[sample, position]]]
                flags[slot, position] = HOLDS * (own >> level & 1)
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

"""Beam search for one unit's formula.

As in Mu and Andreas, except that formulas with the same mask share one place in the beam.
"""

from typing import Any

import numpy as np
import torch

from compolens.neurons.jit import helper, kernel
from compolens.neurons.search.batched_beam import BatchedBeam
from compolens.neurons.search.tables import (
    AND,
    EXTRA,
    HITS,
    SIZE,
    extend,
    extended,
    promising,
    start,
    whole_table,
)

_PARENT, _STEP, _LEVEL = 3, 4, 5  # the columns of an entry, after its three sums


def _steps(index: Any, _: Any, length: int, width: int) -> int:
    return length * width * (index.atoms.size + index.totals.size)


def _beam_search_by_arrays(index: Any, hits: Any, length: int, width: int) -> Any:
    found = BatchedBeam(index, torch.device("cpu")).search(
        torch.from_numpy(hits)[None], length, width
    )
    return tuple(part[0].numpy() for part in found)


@kernel(arrays=_beam_search_by_arrays, steps=_steps)
def beam_search(index: Any, hits: Any, length: int, width: int) -> Any:
    """The best IoU and chain at each length. A chain's unused steps are -1."""
    best_scores, best_chains = np.zeros(length), np.full((length, length), -1, np.int64)
    active, whole = hits.sum(), whole_table(index, hits)
    scores, entries = np.zeros(width), np.zeros((width, 6), np.int64)
    count = 0
    # The formulas to extend: those that entered the beam in the last round.
    sums, chains = np.zeros((1, 3), np.int64), np.full((1, length), -1, np.int64)
    bits = index.present.reshape(1, -1)
    tables = whole.reshape(1, 3, -1)
    for level in range(length):
        for parent in range(len(sums)):
            table, own = tables[parent], sums[parent]
            for c in promising(scores[-1], active, own[SIZE], own[HITS], table, whole):
                for operator in range(3):
                    if level == 0 and operator != AND:
                        continue
                    hit = extended(operator, own[HITS], table[HITS, c], whole[HITS, c])
                    size = extended(operator, own[SIZE], table[SIZE, c], whole[SIZE, c])
                    union = active + size - hit
                    if hit <= scores[-1] * union * (1 - 1e-9) or hit / union <= scores[-1]:
                        continue
                    mask_hash = extended(operator, own[EXTRA], table[EXTRA, c], whole[EXTRA, c])
                    entry = (size, hit, mask_hash, parent, 4 * c + operator, level)
                    count = _insert(scores, entries, count, hit / union, entry)

        added = np.array([place for place in range(count) if entries[place, _LEVEL] == level])
        longer = np.empty((len(added), length), np.int64)
        sums = np.empty((len(added), 3), np.int64)
        for child, place in enumerate(added):
            for column in range(length):
                longer[child, column] = chains[entries[place, _PARENT], column]
            longer[child, level] = entries[place, _STEP]
            for column in range(3):
                sums[child, column] = entries[place, column]
        chains = longer
        if len(added) and added[0] == 0:
            for later in range(level, length):
                best_scores[later] = scores[0]
                for column in range(length):
                    best_chains[later, column] = chains[0, column]
        if level + 1 < length:
            to_bits = np.empty((len(added), bits.shape[1]), np.uint64)
            to_tables = np.empty((len(added), 3, whole.shape[1]), np.int64)
            for child, place in enumerate(added):
                parent, step = entries[place, _PARENT], entries[place, _STEP]
                into = (to_bits[child], to_tables[child])
                if level:
                    extend(index, hits, index.hashes, step, bits[parent], tables[parent], *into)
                else:
                    start(index, hits, step, whole, *into)
            bits, tables = to_bits, to_tables
    return best_scores, best_chains


@helper
def _insert(scores: Any, entries: Any, count: int, score: float, entry: Any) -> int:
    """Put an entry after all that are as good, unless one of them has its mask."""
    place = count
    while place and scores[place - 1] < score:
        place -= 1
    for other in range(place - 1, -1, -1):
        if scores[other] != score:
            break
        if entries[other, EXTRA] == entry[EXTRA]:
            return count
    count = min(count + 1, len(scores))
    for moved in range(count - 1, place, -1):
        scores[moved] = scores[moved - 1]
        for column in range(6):
            entries[moved, column] = entries[moved - 1, column]
    scores[place] = score
    for column in range(6):
        entries[place, column] = entry[column]
    return count

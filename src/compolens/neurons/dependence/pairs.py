"""Finding pairs of samples that are much alike, and joining them into groups."""

from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from compolens.core.data.groups import connected
from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.dependence.clumps import FEWEST_GROUPS, Members, Vectors, by_rarest_concept
from compolens.neurons.dependence.splits import Groups

SIZE = 128  # numbers that stand for a sample
LEAST_AGREEMENT = 0.5  # of two samples' concepts
_NEIGHBORS, _REACH = 4, 2**12

Pairs = Int[np.ndarray, "2 pair"]


@cache
def projection(units: int) -> sparse.csr_array:
    """Adds each unit to one feature, with a random sign.

    Of sparse units, any subset would miss the few that are active. And a dense projection would
    let a few units with huge values fill every feature.
    """
    rng = numpy_generator(0, "profiles")
    signs, features = (
        rng.choice(np.array([-1, 1], np.float32), units),
        rng.permutation(units) % SIZE,
    )
    return sparse.csr_array((signs, (np.arange(units), features)))


def closest(
    vectors: Vectors, least: float, present: sparse.csr_array
) -> tuple[Pairs, Float[np.ndarray, " pair"]]:
    """Each sample with its nearest ones that have this cosine, the closest pairs first."""
    found, count = [], len(vectors)
    # Among many samples, copies are looked for nearby, and among those with the same concept.
    for order in [np.arange(count)] + [by_rarest_concept(present)] * (count > _REACH):
        ordered = vectors[order]
        for rows in chunks((count, _REACH), 2**20):
            cosines = ordered[rows] @ ordered[rows.start : rows.stop + _REACH].T
            cosines[np.tril_indices(len(cosines))] = -1
            some = np.flatnonzero(cosines.max(1) >= least)
            top = torch.from_numpy(cosines[some]).topk(min(_NEIGHBORS, cosines.shape[1]))
            values, columns = (part.numpy() for part in top)
            row, place = np.nonzero(values >= least)
            ends = order[rows.start + np.stack([some[row], columns[row, place]])]
            found.append((values[row, place], np.sort(ends, 0)))
    cosines, pairs = map(np.hstack, zip(*found, strict=True))
    order = np.argsort(-cosines, kind="stable")
    return pairs[:, order], cosines[order]


def agreement(first: sparse.csr_array, second: sparse.csr_array, pairs: int) -> tuple[Any, Any]:
    """How many concepts each pair shares, and whether that is enough. A pair may have many rows."""
    shape = (pairs, first.shape[0] // max(pairs, 1))
    both, either = (
        marks.sum(1).reshape(shape).sum(1) for marks in (first * second, first + second)
    )
    return both, both >= LEAST_AGREEMENT * either


def joined(
    vectors: Vectors,
    clumps: list[Members],
    pairs: Pairs,
    least: float,
    cut_at: float = 1 / FEWEST_GROUPS,
) -> Groups:
    """Join the clumps, then the pairs in order.

    A chain whose mean cosine is under `least` is cut at a share of the samples, `cut_at`.
    """
    if not (clumps or pairs.size):
        return np.arange(len(vectors))
    sets, sums = DisjointSet(range(len(vectors))), vectors.astype(np.float64)
    for first, *others in map(np.ndarray.tolist, clumps):
        for other in others:
            sets.merge(first, other)
        sums[sets[first]] = vectors[[first, *others]].sum(0)
    for a, b in pairs.T.tolist():
        if not sets.connected(a, b):
            total, size = sums[sets[a]] + sums[sets[b]], sets.subset_size(a) + sets.subset_size(b)
            if size <= cut_at * len(vectors) or total @ total >= least * size**2:
                sets.merge(a, b)
                sums[sets[a]] = total
    return connected([[sets[sample]] for sample in range(len(vectors))])

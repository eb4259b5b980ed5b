"""Videos that look like a class, since they have most of a concept's samples.

A class moves its samples' mean, and leaves them about as far from each other as samples with equal
concepts usually are. The frames of a video are much closer.
"""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.dependence.clumps import LEAST_RANK, Members, Vectors

_FEWEST, _LARGEST = 8, 0.25  # a set's samples: their number, and their share of all
# Shares of the usual squared distance. A narrow real class, such as handwritten zeros, has a half.
_CLOSER, _CLOSER_WITHOUT_CLASSES, _INSIDE = 0.4, 0.8, 0.6
_CLOSER_IF_LARGE, _OVERSIZED = 0.65, 3  # for a set of so many times the usual cell's samples
_ALL = 0.97  # of a cell
_ALIKE = 2.0  # in deviations of the cosine of unrelated samples
_PAIRS, _QUANTILE = 64, 0.2  # a video with half of a set's samples has a quarter of its pairs


def narrow_sets(
    profiles: Vectors, present: sparse.csr_array, cells: sparse.csr_array, clumps: list[Members]
) -> list[Members]:
    """The videos among the clumps, and among the samples that have or lack a concept.

    `cells` has a row for each set of samples with equal concepts.
    """
    count, sizes, features = len(profiles), cells.sum(1), np.count_nonzero(profiles.any(0))
    # Where few samples have equal concepts, any two stand for the usual distance.
    common = 2 * sizes[sizes > 1].sum() > count
    largest = count if common else _LARGEST * count  # a larger set would bend that distance
    lacking = ~present[:, count - present.sum(0) <= _LARGEST * count].toarray()
    others = [*map(np.flatnonzero, lacking.T), *map(np.sort, clumps)]
    members, starts = np.concatenate([[], *others]), np.cumsum([0, *map(len, others)])
    marks = sparse.csr_array((np.ones(len(members), bool), members, starts), (len(others), count))
    sets = sparse.vstack([present.T, marks], format="csr")
    sets = sets[(sets.sum(1) >= _FEWEST) & (sets.sum(1) <= largest)]
    if not sets.shape[0] or features < LEAST_RANK:
        return []
    equal = cells[sizes > 1] if common else sparse.csr_array(np.ones((1, count)))
    (usual, likeness), alike = np.median(_close_pair(profiles, equal), 1), _ALIKE / features**0.5
    share = _CLOSER_WITHOUT_CLASSES if common and likeness < 0.75 * alike else _CLOSER
    # A video also makes its class far larger than the others.
    large = common and sets.sum(1) > _OVERSIZED * np.median(sizes[sizes > 1])
    shares = np.where(large, max(share, _CLOSER_IF_LARGE), share)
    distances, cosines = _close_pair(profiles, sets)
    sets = sets[(distances < shares * usual) & (cosines > alike)]
    if not common and 2 * len(np.unique(sets.indices)) > count:  # then that closeness is usual
        return []
    cores = [_core(profiles, own, usual) for own in np.split(sets.indices, sets.indptr[1:])[:-1]]
    # A large class, or one of two, may leave the units silent. It is the contrast for the others.
    small = _LARGEST * count * (len(sizes) > 2)
    return [
        own
        for own in cores
        if len(own) and (len(own) <= small or (cells[:, own].sum(1) < _ALL * sizes).all())
    ]


def _close_pair(profiles: Vectors, sets: sparse.csr_array) -> Float[np.ndarray, "2 set"]:
    """The squared distance and the cosine that the closer of each set's random pairs reach."""
    rng, sizes = numpy_generator(0, "scatter"), np.diff(sets.indptr)[:, None]
    first = rng.integers(sizes, size=(len(sizes), _PAIRS))
    second = (first + rng.integers(1, sizes, size=first.shape)) % sizes
    a, b = (sets.indices[sets.indptr[:-1, None] + places] for places in (first, second))
    squares = (profiles**2).sum(1)
    parts = chunks((len(sizes), _PAIRS * profiles.shape[1]), 2**20)
    dots = np.vstack([np.einsum("spf,spf->sp", profiles[a[n]], profiles[b[n]]) for n in parts])
    distances = squares[a] + squares[b] - 2 * dots
    cosines = dots / np.sqrt(squares[a] * squares[b]).clip(1e-30)
    return np.stack([np.quantile(distances, _QUANTILE, 1), np.quantile(cosines, 1 - _QUANTILE, 1)])


def _core(profiles: Vectors, members: Members, usual: float) -> Members:
    """The frames, without the set's other samples."""
    own = profiles[members]
    distances = ((own - np.median(own, 0)) ** 2).sum(1)
    centre = own[distances <= np.median(distances)].mean(0)
    return members[((own - centre) ** 2).sum(1) < _INSIDE * usual]

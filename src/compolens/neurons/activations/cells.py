"""Samples with exactly the same concepts.

Such a *cell* may be a class or a cell of a factorial design, whose samples are alike because of
their concepts. Or it is a video, whose frames are alike whatever their concepts are.
"""

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.activations.clumps import COMMON, Members, Vectors, follow

_SMALLEST, _FEWEST = 3, 15  # samples in a cell; cells of its size that the data could hold
_CROSSED = 0.15  # one video in each cell would give 0.45
_COMPARED = 128  # concepts, or samples, that are compared pair by pair
_PART = 5  # samples; fewer may be alike by chance
_CLEAR, _FORETOLD = 4.0, 0.2  # standard errors; a cosine


class Cells:
    """From each sample's concepts."""

    def __init__(self, present: sparse.csr_array) -> None:
        marks = numpy_generator(0, "cells").integers(2**63, size=present.shape[1], dtype=np.uint64)
        _, first, self._of_sample, self._sizes = np.unique(present @ marks, True, True, True)
        count, self._present = present.shape[0], present.astype(np.float64)
        self._concepts, self._totals = self._present[first], self._present.sum(0)
        self._members = sparse.csr_array((np.ones(count), (self._of_sample, np.arange(count))))
        self._large = self._sizes >= _SMALLEST

    def are_divided(self, clumps: list[Members]) -> bool:
        """Whether many samples are in clumps that share their cell with another."""
        sizes: dict[int, list[int]] = {}
        for clump in clumps:
            if len(clump) >= _PART and not np.ptp(cells := self._of_sample[clump]):
                sizes.setdefault(cells[0], []).append(len(clump))
        sharing = sum(sum(own) for own in sizes.values() if len(own) > 1)
        return sharing >= COMMON * len(self._of_sample)

    def are_kinds(self, profiles: Vectors) -> bool:
        """Whether they are classes, or a crossed design whose factors account for the samples."""
        if self._most(self._concepts @ (self._concepts.sum(0) == 1) == 1):
            return True
        if not (self._most(self._large) and self._crossed()):
            return False
        return follow(self._means(profiles)[self._large], self._concepts[self._large].toarray())

    def centred(self, profiles: Vectors) -> Vectors:
        """How each sample differs from its cell."""
        return profiles - (self._means(profiles) * self._large[:, None])[self._of_sample]

    def videos(self, vectors: Vectors, rank: float, known: list[Members]) -> list[Members]:
        """Those that are alike within, and unlike the other samples that have their concepts.

        Comparing whole cells shows a likeness that noise hides in any one pair. Beside `known`
        videos, a large cell or a concept's only one is one more video.
        """
        sums, sizes = self._members @ vectors, self._sizes
        pairs = (sizes * (sizes - 1)).clip(1)
        cosines = ((sums**2).sum(1) - self._members @ (vectors**2).sum(1)) / pairs
        least = _CLEAR / np.sqrt(rank * pairs / 2 + 1e-30)
        alike = (sizes >= _PART) & (cosines > least)
        for index in np.flatnonzero(alike):  # a few close pairs do not make the cell a video
            some = vectors[self._members[[index]].indices[:_COMPARED]]
            alike[index] = np.median((some @ some.T)[np.triu_indices(len(some), 1)]) > least[index]
        cell, concept = self._concepts.nonzero()
        others = self._totals[concept] - sizes[cell]
        chosen = alike & (np.bincount(cell, minlength=len(sizes)) > 0)
        if known:
            chosen[self._of_sample[np.concatenate(known)]] = False
        else:
            chosen[cell[others < sizes[cell]]] = False  # a class
            chosen &= sizes * _FEWEST <= len(vectors)
            if not chosen.any() or self._crossed():
                return []
            weights = sparse.csr_array((1 / others.clip(1), (cell, concept)), self._concepts.shape)
            weights, own = weights[chosen], sums[chosen]
            foretold = weights @ (self._present.T @ vectors) - weights.sum(1)[:, None] * own
            lengths = np.linalg.norm(foretold, axis=1) * np.linalg.norm(own, axis=1)
            if ((foretold * own).sum(1) / lengths.clip(1e-30)).mean() > _FORETOLD:
                return []
        members = self._members[chosen]
        return np.split(members.indices, members.indptr[1:])[:-1]

    def _means(self, profiles: Vectors) -> Vectors:
        return self._members @ profiles / self._sizes[:, None]

    def _most(self, cells: Bool[np.ndarray, " cell"]) -> bool:
        return bool(self._sizes[cells].sum() > (1 - COMMON) * self._sizes.sum())

    def _crossed(self) -> bool:
        """Whether concepts that can meet are less correlated than in as many random videos."""
        count = len(self._of_sample)
        common = np.argsort(-self._totals * (self._totals < count), kind="stable")[:_COMPARED]
        present, share = self._present[:, common], self._totals[common] / count
        both, variance = (present.T @ present).toarray() / count, share * (1 - share)
        variances = np.outer(variance, variance)
        meet = np.triu(both * variances > 0, 1)
        squares = (both - np.outer(share, share))[meet] ** 2 / variances[meet]
        return bool(meet.any() and np.median(squares) * len(self._sizes) < _CROSSED)

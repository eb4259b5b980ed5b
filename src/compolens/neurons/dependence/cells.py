"""Samples with exactly the same concepts.

Such a *cell* may be a class or a cell of a factorial design, whose samples are alike because of
their concepts. Or it is a video, whose frames are alike whatever their concepts are.
"""

import math

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse
from scipy.special import pdtr

from compolens.core.runtime.seeds import numpy_generator
from compolens.neurons.dependence.clumps import (
    COMMON,
    EXPLAINED,
    PART,
    WHOLE,
    Members,
    Vectors,
    explained,
)

_SMALLEST, _FEWEST = 3, 15  # samples in a cell; cells of its size that the data could hold
_CROSSED = 0.15  # one video in each cell would give 0.45
_COMPARED = 128  # concepts, or samples, that are compared pair by pair
_MAIN_EFFECTS, _UNLIKELY = 0.08, 0.02  # an adjusted R²; a probability
_CLEAR, _FORETOLD = 4.0, 0.2  # standard errors; a cosine


class Cells:
    """From each sample's concepts."""

    def __init__(self, present: sparse.csr_array) -> None:
        marks = numpy_generator(0, "cells").integers(2**63, size=present.shape[1], dtype=np.uint64)
        _, first, self._of_sample, self._sizes = np.unique(present @ marks, True, True, True)
        count, self._present = present.shape[0], present.astype(np.float64)
        self._concepts, self._totals = self._present[first], self._present.sum(0)
        self.members = sparse.csr_array((np.ones(count), (self._of_sample, np.arange(count))))
        self._large = self._sizes >= _SMALLEST

    def are_divided(self, clumps: list[Members]) -> bool:
        """Whether many samples are in clumps that share their cell with another."""
        sharing = []
        for cell, own in self._inside(clumps).items():
            if len(own) > 1 and not self._fills(max(own, key=len), cell):  # no class with oddities
                sharing += own
        return sum(map(len, sharing)) >= COMMON * len(self._of_sample)

    def kinds(self, profiles: Vectors, clumps: list[Members]) -> "Cells | None":
        """The classes, or the cells of a design whose factors account for the samples, if any."""
        if self._most(self._concepts @ (self._concepts.sum(0) == 1) == 1):
            return self
        if self._most(self._large) and self._crossed() and self._explained(profiles) > EXPLAINED:
            return self
        if len(factors := self._factors()) < 2:
            return None
        design = Cells(self._present[:, np.concatenate(factors)].astype(bool))
        # Videos with random levels would share cells. Any cell that is not one clump may be shared.
        possible, filled = float(math.prod(map(len, factors))), len(design._sizes)
        meetings = -np.log1p(-np.arange(filled) / possible).sum()
        inside = design._inside(clumps).items()
        whole = sum(design._fills(own[0], cell) for cell, own in inside if len(own) == 1)
        planned = pdtr(filled - whole, meetings) < _UNLIKELY
        if planned and design._most(design._large) and design._explained(profiles) > _MAIN_EFFECTS:
            return design
        return None

    def centred(self, profiles: Vectors, clumps: list[Members]) -> Vectors:
        """How each sample differs from its cell. A video in the cell counts once in its mean."""
        weights = np.ones(len(profiles))
        for cell, own in self._inside(clumps).items():
            for clump in own:
                weights[clump] = 1 if self._fills(clump, cell) else 1 / len(clump)
        means = self.members @ (profiles * weights[:, None]) / (self.members @ weights)[:, None]
        return profiles - (means * self._large[:, None])[self._of_sample]

    def videos(self, vectors: Vectors, rank: float, known: list[Members]) -> list[Members]:
        """Those that are alike within, and unlike the other samples that have their concepts.

        Comparing whole cells shows a likeness that noise hides in any one pair. The `known` videos
        are left out. Beside many, any cell that is about as alike as they are is one more.
        """
        free = np.setdiff1d(np.arange(len(vectors)), np.concatenate([[], *known]))
        places = (self._of_sample[free], free)
        members = sparse.csr_array((np.ones(len(free)), places), self.members.shape)
        sums, sizes = members @ vectors, np.diff(members.indptr)
        pairs = (sizes * (sizes - 1)).clip(1)
        cosines = ((sums**2).sum(1) - members @ (vectors**2).sum(1)) / pairs
        least = _CLEAR / np.sqrt(rank * pairs / 2 + 1e-30)
        alike = (sizes >= PART) & (cosines > least)
        for index in np.flatnonzero(alike):  # a few close pairs do not make the cell a video
            alike[index] = _likeness(vectors[members[[index]].indices]) > least[index]
        cell, concept = self._concepts.nonzero()
        others = self._totals[concept] - sizes[cell]
        chosen = alike & (np.bincount(cell, minlength=len(sizes)) > 0)
        if len(free) <= (1 - COMMON) * len(vectors):
            chosen &= cosines > np.median([_likeness(vectors[own]) for own in known]) / 2
        else:
            chosen[cell[others < sizes[cell]]] = False  # a class
            if self._most(self._large):  # among single samples, a large cell is no part of a design
                chosen &= sizes * _FEWEST <= len(vectors)
            if not chosen.any() or self._crossed():
                return []
            weights = sparse.csr_array((1 / others.clip(1), (cell, concept)), self._concepts.shape)
            weights, own = weights[chosen], sums[chosen]
            foretold = weights @ (self._present.T @ vectors) - weights.sum(1)[:, None] * own
            lengths = np.linalg.norm(foretold, axis=1) * np.linalg.norm(own, axis=1)
            if ((foretold * own).sum(1) / lengths.clip(1e-30)).mean() > _FORETOLD:
                return []
        members = members[chosen]
        return np.split(members.indices, members.indptr[1:])[:-1]

    def _inside(self, clumps: list[Members]) -> dict[int, list[Members]]:
        """Each cell's clumps."""
        found: dict[int, list[Members]] = {}
        for clump in clumps:
            cell = int(np.median(cells := self._of_sample[clump]))
            if len(clump) >= PART and (cells == cell).mean() > 1 - COMMON:  # strays may have joined
                found.setdefault(cell, []).append(clump)
        return found

    def _fills(self, clump: Members, cell: int) -> bool:
        return bool(len(clump) * WHOLE > self._sizes[cell])

    def _factors(self) -> list[Int[np.ndarray, " level"]]:
        """Sets of concepts of which each sample has exactly one.

        Their sum is constant, so they have equal rows in the covariance's null space.
        """
        common = self._common()
        marks = self._concepts[:, common]
        both, sums = (marks.T @ marks).toarray(), marks.sum(0)
        values, axes = np.linalg.eigh(both - np.outer(sums, sums) / len(self._sizes))
        null = axes[:, values < 1e-6]
        same = np.abs(null[:, None] - null).sum(2) < 1e-6
        return [common[own] for own in np.unique(same, axis=0) if (marks @ own == 1).all()]

    def _common(self) -> Int[np.ndarray, " concept"]:
        """The commonest of those that some samples have and others lack."""
        varying = np.flatnonzero(self._totals % len(self._of_sample))
        return varying[np.argsort(-self._totals[varying], kind="stable")[:_COMPARED]]

    def _explained(self, profiles: Vectors) -> float:
        return explained(self.means(profiles)[self._large], self._concepts[self._large].toarray())

    def means(self, profiles: Vectors) -> Vectors:
        """Each cell's."""
        return self.members @ profiles / self._sizes[:, None]

    def _most(self, cells: Bool[np.ndarray, " cell"]) -> bool:
        return bool(self._sizes[cells].sum() > (1 - COMMON) * self._sizes.sum())

    def _crossed(self) -> bool:
        """Whether concepts that can meet are less correlated than in as many random videos."""
        count, common = len(self._of_sample), self._common()
        present, share = self._present[:, common], self._totals[common] / count
        both, variance = (present.T @ present).toarray() / count, share * (1 - share)
        variances = np.outer(variance, variance)
        meet = np.triu(both * variances > 0, 1)
        squares = (both - np.outer(share, share))[meet] ** 2 / variances[meet]
        return bool(meet.any() and np.median(squares) * len(self._sizes) < _CROSSED)


def _likeness(vectors: Vectors) -> float:
    """The median cosine."""
    some = vectors[:_COMPARED]
    return float(np.median((some @ some.T)[np.triu_indices(len(some), 1)]))

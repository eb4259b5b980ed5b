"""Concepts in compressed form.

An *atom* is the exact set of concepts that hold at some position, such as {water, blue}. No formula
can tell two positions with the same atom apart, so a formula is stored as one bit for each atom.
A *segment* is all the positions of one sample that have the same atom.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Integer, UInt64
from scipy import sparse

from compolens.neurons.bits import packed
from compolens.neurons.jit import kernel, ranges

Indices = Int[np.ndarray, " index"]
Labels = Integer[np.ndarray, "sample position"]
NO_CONCEPT = -1
_CHUNK = 2**20  # positions handled at once


@dataclass(frozen=True)
class Layer:
    """A label for each position of some samples. A label stands for any number of concepts.

    Attributes:
        decode: Takes a list of labels. Returns pairs, as two arrays: an index into that list,
            and a concept that the label there stands for.
        zero_is_blank: Whether label 0 stands for nothing, so that rows of zeros can be skipped.
    """

    labels: Labels
    decode: Callable[[Indices], tuple[Indices, Indices]]
    zero_is_blank: bool = False

    @classmethod
    def of_mask(cls, mask: Bool[np.ndarray, "sample position"], concept: int) -> "Layer":
        """One concept, where the mask is true."""

        def decode(seen: Indices) -> tuple[Indices, Indices]:
            return np.flatnonzero(seen), np.full(np.count_nonzero(seen), concept)

        return cls(mask.view(np.uint8), decode, zero_is_blank=True)

    @classmethod
    def of_table(
        cls, labels: Labels, table: Mapping[int, int], error: Callable[[list[int]], str]
    ) -> "Layer":
        """Label `i` is concept `table[i]`, or `NO_CONCEPT`. `error` describes unknown labels."""

        def decode(seen: Indices) -> tuple[Indices, Indices]:
            distinct, where = np.unique(seen, return_inverse=True)
            if unknown := [label for label in distinct.tolist() if label not in table]:
                raise ValueError(error(unknown))
            concepts = np.array([table[label] for label in distinct.tolist()])[where]
            return np.flatnonzero(concepts != NO_CONCEPT), concepts[concepts != NO_CONCEPT]

        return cls(labels, decode)

    @classmethod
    def of_sets(cls, labels: Labels, members: sparse.csr_array, offset: int = 0) -> "Layer":
        """Label `i` is all the concepts in row `i` of `members`, numbered from `offset`."""

        def decode(seen: Indices) -> tuple[Indices, Indices]:
            which, concepts = members[seen].nonzero()
            return which, concepts + offset

        return cls(labels, decode)


@dataclass(frozen=True, eq=False)
class Atoms:
    """Which concepts hold at each position. Segment 0 of each sample, and atom 0, are padding.

    Attributes:
        segments: Each position's segment within its sample.
        starts: Where each sample's segments begin in `atom` and `sizes`.
        atom: Each segment's atom.
        sizes: Each segment's number of positions; 0 for padding.
        members: True at [atom, concept] for each concept of an atom.
    """

    segments: Labels
    starts: Int[np.ndarray, " sample+1"]
    atom: Int[np.ndarray, " segment"]
    sizes: Int[np.ndarray, " segment"]
    members: sparse.csr_array

    @cached_property
    def borders(self) -> UInt64[np.ndarray, "sample word"]:
        """A bit for each position, set where the next one is in another segment."""
        parts = (self.segments[chunk] for chunk in chunks(self.segments.shape))
        return np.concatenate([packed(part[:, 1:] != part[:, :-1], 1) for part in parts])

    def at(self, samples: Any) -> Int[np.ndarray, "sample position"]:
        """The atom at each position of these samples."""
        return self.atom[self.starts[:-1][samples, None] + self.segments[samples]]

    def weights(self, samples: Bool[np.ndarray, " sample"]) -> Int[np.ndarray, " atom"]:
        """How many positions each atom has in the chosen samples."""
        sizes = self.sizes * np.repeat(samples, np.diff(self.starts))
        return np.bincount(self.atom, sizes, self.members.shape[0]).astype(np.int64)

    def per_sample(self, chosen: Bool[np.ndarray, " atom"] | None = None) -> Indices:
        """How many positions of each sample have one of the chosen atoms; by default, any."""
        sizes = self.sizes if chosen is None else self.sizes * chosen[self.atom]
        return np.add.reduceat(sizes, self.starts[:-1])

    def repeated(self, positions: int) -> "Atoms":
        """Concepts of whole samples, repeated at this many positions."""
        segments = np.repeat(self.segments, positions, axis=1)
        return replace(self, segments=segments, sizes=self.sizes * positions)

    def of_samples(self, samples: Indices) -> "Atoms":
        """Those of these samples, in this order."""
        counts = np.diff(self.starts)[samples]
        starts = np.concatenate([[0], np.cumsum(counts)])
        own = ranges(self.starts[samples], counts)
        return Atoms(self.segments[samples], starts, self.atom[own], self.sizes[own], self.members)

    def only(self, concepts: Sequence[int]) -> "Atoms":
        """Without the other concepts. Atoms that only those told apart become one."""
        members = self.members[:, concepts]
        merged, first = _distinct(members, [0])
        return replace(self, atom=merged[self.atom], members=members[first])

    def positions(self) -> sparse.csr_array:
        """How many positions have each concept, as `[sample, concept]`."""
        shape = (len(self.segments), self.members.shape[0])
        return sparse.csr_array((self.sizes, self.atom, self.starts), shape) @ self.members

    def within(self, real: Bool[np.ndarray, "sample position"]) -> "Atoms":
        """The same concepts, with padding wherever `real` is false."""
        segments = self.segments * real
        return replace(self, segments=segments, sizes=_count(segments, self.starts))


def chunks(shape: Sequence[int], limit: int | None = None) -> Iterator[slice]:
    """Slices of the samples in `[sample, ...]`, each with at most `limit` values, or one sample."""
    step = max((limit or _CHUNK) // max(math.prod(shape[1:]), 1), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def true_at(pairs: Any, shape: tuple[int, int]) -> sparse.csr_array:
    """A sparse bool matrix that is true at each `(row, column)`."""
    rows, columns = np.asarray(pairs, np.int64).reshape(-1, 2).T
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


class Builder:
    """Builds `Atoms` from a few samples at a time."""

    def __init__(self, concepts: int) -> None:
        self._concepts = concepts
        self._segments: list[np.ndarray] = []
        self._counts: list[Indices] = []
        self._pairs: list[np.ndarray] = []  # rows of (segment, concept)
        self._total = 0

    def add(
        self, layers: Sequence[Layer], real: Bool[np.ndarray, "sample position"] | None = None
    ) -> None:
        """Add samples whose concepts are the union of these layers'."""
        # Positions fall in one segment when a 64-bit hash of all their labels is the same.
        keys: np.ndarray = np.zeros(layers[0].labels.shape, np.uint64)
        labels = [np.ascontiguousarray(layer.labels) for layer in layers]
        factors = _hash_factors(len(labels))
        used = [_hash_labels(keys, *pair) for pair in zip(labels, factors, strict=True)]
        segments, counts, first = _segment(keys, np.ones_like(keys, bool) if real is None else real)
        ids = np.flatnonzero(first >= 0)
        sample = np.repeat(np.arange(len(keys)), counts)[ids]
        places = sample * keys.shape[1] + first[ids]
        for layer, values, rows in zip(layers, labels, used, strict=True):
            look = np.flatnonzero(rows[sample]) if layer.zero_is_blank else slice(None)
            which, concepts = layer.decode(values.reshape(-1)[places[look]])
            self._pairs.append(np.column_stack([self._total + ids[look][which], concepts]))
        self._segments.append(segments.astype(np.min_scalar_type(counts.max())))
        self._counts.append(counts)
        self._total += int(counts.sum())

    def finish(self) -> Atoms:
        """All that was added. Segments with the same set of concepts get the same atom."""
        segments = np.concatenate(self._segments)
        starts = np.concatenate([[0], np.cumsum(np.concatenate(self._counts))])
        members = true_at(np.concatenate(self._pairs), (self._total, self._concepts))
        atom, first = _distinct(members, starts[:-1])
        return Atoms(segments, starts, atom, _count(segments, starts), members[first])


def _distinct(members: sparse.csr_array, padding: Any) -> tuple[Indices, Indices]:
    """A number for each row, the same for equal rows, and the first row with each number."""
    keys = members.astype(np.uint64) @ _hash_factors(members.shape[1]) + np.uint64(1)
    keys[padding] = 0
    _, first, rank = np.unique(keys, return_index=True, return_inverse=True)
    # In order of appearance, so that the atoms of one sample lie close in memory.
    order = np.argsort(first)
    return np.argsort(order).astype(np.int32)[rank], first[order]


def joined(first: Atoms, second: Atoms) -> Atoms:
    """The concepts of both, over the same samples. Atoms with one position cover all positions."""
    offset = first.members.shape[1]
    builder = Builder(offset + second.members.shape[1])
    for chunk in chunks(max(first.segments.shape, second.segments.shape)):
        ours, theirs = np.broadcast_arrays(first.at(chunk), second.at(chunk))
        layers = [Layer.of_sets(ours, first.members), Layer.of_sets(theirs, second.members, offset)]
        builder.add(layers, (ours > 0) & (theirs > 0))
    return builder.finish()


def _hash_factors(count: int) -> Integer[np.ndarray, " count"]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _hash_labels_by_arrays(keys: Any, labels: Any, factor: Any) -> Any:
    if labels.dtype.itemsize == 1 and labels.max() == 1 and labels.min() == 0:  # a mask
        np.add(keys, factor, out=keys, where=labels.view(bool))
    else:
        keys += labels.astype(np.uint64) * factor
    return labels.any(1)


@kernel(arrays=_hash_labels_by_arrays)
def _hash_labels(keys: Any, labels: Any, factor: Any) -> Any:
    """Add the labels to the hashes in `keys`. Returns which samples have a label other than 0."""
    used = np.zeros(len(labels), np.bool_)
    for sample in range(len(labels)):
        row, into = labels[sample], keys[sample]
        seen = False
        for position in range(len(row)):
            seen |= row[position] != 0
        if seen:
            used[sample] = True
            for position in range(len(row)):
                into[position] += np.uint64(row[position]) * factor
    return used


def _segment_by_arrays(keys: Any, real: Any) -> Any:
    heads = real.copy()  # where a span of one key begins
    heads[:, 1:] &= (keys[:, 1:] != keys[:, :-1]) | ~real[:, :-1]
    (sample, position), key = heads.nonzero(), keys[heads]
    order, new = np.lexsort((key, sample)), np.ones(len(key), bool)
    new[1:] = (np.diff(sample[order]) != 0) | (np.diff(key[order]) != 0)
    earliest = np.empty_like(order)  # the first span of the same sample and key
    earliest[order] = order[new][new.cumsum() - 1]
    opens = earliest == np.arange(len(key))
    ids, counts = opens.cumsum() + sample, np.bincount(sample[opens], minlength=len(keys)) + 1
    first = np.full(counts.sum(), -1)
    first[ids[opens]] = position[opens]
    numbers = np.append(0, ids[earliest] - (counts.cumsum() - counts)[sample])
    return numbers[heads.cumsum().reshape(keys.shape)] * real, counts, first


@kernel(arrays=_segment_by_arrays)
def _segment(keys: Any, real: Any) -> Any:
    """Number each sample's distinct keys from 1, and find a position that has each."""
    samples, positions = keys.shape
    segments = np.zeros(keys.shape, np.uint32)
    counts = np.ones(samples, np.int64)
    first = np.empty(samples * (positions + 1), np.int32)
    bits = int(np.log2(positions)) + 2
    slots = np.zeros(1 << bits, np.int32)  # a hash table, whose entries point into `first`
    total = 0
    for sample in range(samples):
        start, row = total, keys[sample]
        first[start] = -1
        total += 1
        current, key = 0, np.uint64(0)
        for position in range(positions):
            if not real[sample, position]:
                continue
            if current == 0 or row[position] != key:
                key = row[position]
                slot = np.int64((key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
                while slots[slot] > start and row[first[slots[slot]]] != key:
                    slot = (slot + 1) & (len(slots) - 1)
                if slots[slot] <= start:  # empty, or left by an earlier sample
                    slots[slot], first[total] = total, position
                    total += 1
                current = slots[slot] - start
            segments[sample, position] = current
        counts[sample] = total - start
    return segments, counts, first[:total]


def _count_by_arrays(segments: Any, starts: Any) -> Any:
    sizes = np.bincount((starts[:-1, None] + segments).ravel(), minlength=starts[-1])
    sizes[starts[:-1]] = 0
    return sizes


@kernel(arrays=_count_by_arrays)
def _count(segments: Any, starts: Any) -> Any:
    sizes = np.zeros(starts[-1], np.int64)
    for sample in range(len(segments)):
        own = sizes[starts[sample] :]
        for segment in segments[sample]:
            own[segment] += 1
        own[0] = 0
    return sizes

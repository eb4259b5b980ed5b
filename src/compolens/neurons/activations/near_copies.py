"""Samples that are nearly the same, such as neighbouring frames of a video."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from compolens.core.data.groups import connected
from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.activations.splits import Groups
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.concepts.vocabulary import Concepts

_SIZE, _SIDE = 128, 16  # of a profile, and of the grid on which maps are compared
_POINTS = 7  # along a side of a map, that stand for its mean
_CLIP, _SHRINK, _DETECTOR = 2.0, 2.0, 0.8
_LEAST_RANK, _COINCIDENCES = 8, 0.1
_COSINE_OF_IMAGES, _COSINE, _COSINE_ALONE, _LEAST_AGREEMENT = 0.5, 0.75, 0.97, 0.5
_NEIGHBORS, _REACH, _FEWEST_GROUPS = 4, 2**14, 30
_SERIAL, _FADED, _LONGEST_RUN = 1.0, 0.5, 100  # the first two in deviations of the cosine

Vectors = Float[np.ndarray, "sample feature"]
Pairs = Int[np.ndarray, "2 pair"]


class Profiles:
    """A few numbers from each sample's activations, by which near copies are told."""

    def __init__(self) -> None:
        self._parts: list[tuple[Int[np.ndarray, " sample"], Vectors]] = []

    @property
    def samples(self) -> Int[np.ndarray, " sample"]:
        """Those that were added."""
        return np.concatenate([np.zeros(0, np.int64), *(samples for samples, _ in self._parts)])

    def add(
        self,
        values: Shaped[Tensor, "sample unit *position"],
        samples: Int[np.ndarray, " sample"],
        real: Bool[Tensor, "sample *position"] | None,
    ) -> None:
        """Keep the means of some units; of parts of their maps, if there are few units."""
        values = values[:, :: -(-values.shape[1] // _SIZE)]
        if real is not None:
            real = real.to(values.device).bool()[:, None]
            values = values.masked_fill(~real, 0)
        if values.ndim == 4:
            side = min(round((_SIZE / values.shape[1]) ** 0.5), *values.shape[2:])
            down, across = (max(size // max(_POINTS, 2 * side), 1) for size in values.shape[2:])
            means = F.adaptive_avg_pool2d(values[..., ::down, ::across].float(), side).flatten(1)
        else:
            rows = values.reshape(*values.shape[:2], -1).float()
            counts = rows.shape[2] if real is None else real.reshape(len(real), -1).sum(1, True)
            means = rows.sum(2) / counts
        self._parts.append((samples, np.nan_to_num(means.numpy(force=True), neginf=0, posinf=0)))

    def gather(self, processes: ProcessGroup) -> None:
        """Add the other processes' samples."""
        self._parts = [part for own in processes.gather(self._parts) for part in own]

    def groups(self, concepts: Concepts) -> Groups:
        """Samples are near copies if both their activations and their concepts are much alike."""
        samples, profiles = map(np.concatenate, zip(*self._parts, strict=True))
        profiles, maps = profiles[np.argsort(samples)].astype(np.float64), len(concepts.shape) == 3
        profiles = (profiles - profiles.mean(0)) / profiles.std(0).clip(1e-30)
        present = concepts._atoms.positions() > 0
        if not maps:  # units that detect a concept make any two samples with it look alike
            share = present.sum(0)[:, None] / len(samples)
            bar = _DETECTOR * len(samples) * np.sqrt(share * (1 - share)) + 1e-6
            profiles *= (np.abs(present.T @ profiles) < bar).all(0)
        vectors, rank = _whitened(profiles)
        if rank < _LEAST_RANK:  # in so few dimensions, unrelated samples meet
            return np.arange(len(samples))
        images = maps or concepts._source.frames is not None
        least = max(_by_chance(len(samples), rank), _COSINE_OF_IMAGES if images else _COSINE)
        pairs, cosines = _closest(vectors, least)
        shared, alike = _agreement(present[pairs[0]], present[pairs[1]], len(cosines))
        # Two photographs of zebras are alike too, but are not neighbours, and their masks differ.
        close = cosines >= _COSINE
        if not maps:  # one shared label is only a class
            within = _alike_within_class(profiles, present, pairs)
            close &= (shared > 1) | (cosines >= _COSINE_ALONE) | within
        alike &= close | (pairs[1] - pairs[0] == 1)
        if not maps:
            return _joined(vectors, pairs[:, alike], least)
        alike |= _same_places(concepts, pairs)
        frames = _frames(vectors, rank)
        frames = frames[:, _same_places(concepts, frames)]
        return _joined(vectors, np.hstack([pairs[:, alike], frames]), least)


def _by_chance(samples: int, rank: float) -> float:
    """A cosine that few unrelated samples reach."""
    return (1 - (_COINCIDENCES / samples) ** (2 / rank)) ** 0.5


def _alike_within_class(
    profiles: Vectors, present: sparse.csr_array, pairs: Pairs
) -> Bool[np.ndarray, " pair"]:
    """Whether a pair is close even without the mean of its class: its one concept, or none."""
    counts, concepts = present.sum(1), present.shape[1]
    classes = np.where(counts == 1, present @ np.arange(concepts), concepts + (counts > 1))
    sums = np.zeros((concepts + 2, profiles.shape[1]))
    np.add.at(sums, classes, profiles)
    rest = profiles - sums[classes] / np.bincount(classes)[classes, None]
    vectors, rank = _whitened(rest / rest.std(0).clip(1e-6))
    if rank < _LEAST_RANK:
        return np.zeros(pairs.shape[1], bool)
    cosines = (vectors[pairs[0]] * vectors[pairs[1]]).sum(1)
    return cosines >= max(_by_chance(len(profiles), rank), _COSINE)


def _frames(vectors: Vectors, rank: float) -> Pairs:
    """Neighbours, in runs as long as the likeness lasts. A slow video has no close pairs."""
    run, deviation = 1, rank**-0.5  # of the cosine of unrelated samples
    while run < min(len(vectors) // _FEWEST_GROUPS, _LONGEST_RUN):
        likeness = np.median((vectors[run:] * vectors[:-run]).sum(1)) / deviation
        if likeness < (_FADED if run > 1 else _SERIAL):
            break
        run += 1
    later = np.flatnonzero(np.arange(len(vectors)) % run)
    return np.stack([later - 1, later])


def _same_places(concepts: Concepts, pairs: Pairs) -> Bool[np.ndarray, " pair"]:
    """Whether the masks of each pair agree."""
    same = np.zeros(pairs.shape[1], bool)
    for part in chunks((len(same), _SIDE**2)):
        first, second = _on_a_grid(concepts, pairs[:, part])
        shared, enough = _agreement(first, second, len(same[part]))
        same[part] = enough & (shared > 0)
    return same


def _agreement(first: sparse.csr_array, second: sparse.csr_array, pairs: int) -> tuple[Any, Any]:
    """How many concepts each pair shares, and whether that is enough. A pair may have many rows."""
    shape = (pairs, first.shape[0] // max(pairs, 1))
    both, either = (
        marks.sum(1).reshape(shape).sum(1) for marks in (first * second, first + second)
    )
    return both, both >= _LEAST_AGREEMENT * either


def _whitened(profiles: Vectors) -> tuple[Vectors, float]:
    """As vectors of length 1 in which no few features decide, and their effective dimension."""
    clipped = profiles.clip(-_CLIP, _CLIP)
    clipped -= clipped.mean(0)
    variances, axes = np.linalg.eigh(clipped.T @ clipped)
    padded = variances + _SHRINK * variances.mean() + 1e-30
    vectors, shares = clipped @ (axes / padded**0.5), variances / padded
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    return vectors.astype(np.float32), shares.sum() ** 2 / max((shares**2).sum(), 1e-30)


def _closest(vectors: Vectors, least: float) -> tuple[Pairs, Float[np.ndarray, " pair"]]:
    """Each sample with its nearest later ones that have this cosine, the closest pairs first."""
    found = []
    for rows in chunks((len(vectors), _REACH), 2**22):
        cosines = vectors[rows] @ vectors[rows.start : rows.stop + _REACH].T
        cosines[np.tril_indices(len(cosines))] = -1
        some = np.flatnonzero(cosines.max(1) >= least)
        top = torch.from_numpy(cosines[some]).topk(min(_NEIGHBORS, cosines.shape[1]))
        values, columns = (part.numpy() for part in top)
        row, place = np.nonzero(values >= least)
        found.append((values[row, place], some[row] + rows.start, columns[row, place] + rows.start))
    cosines, *pairs = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(-cosines, kind="stable")
    return np.stack(pairs)[:, order], cosines[order]


def _on_a_grid(concepts: Concepts, pairs: Pairs) -> list[sparse.csr_array]:
    """For each side of the pairs, the concepts at some places, as `[pair * place, concept]`."""
    atoms, (height, width) = concepts._atoms, concepts.shape[1:]
    grid = np.arange(height * width).reshape(height, width)
    places = grid[:: -(-height // _SIDE), :: -(-width // _SIDE)].ravel()
    at = atoms.atom[atoms.starts[pairs, None] + atoms.segments[pairs[..., None], places]]
    return [atoms.members[side.ravel()] for side in at]


def _joined(vectors: Vectors, pairs: Pairs, least: float) -> Groups:
    """Join the pairs in order. A long chain, whose ends are not alike, is cut into pieces."""
    if not pairs.size:
        return np.arange(len(vectors))
    sets, sums = DisjointSet(range(len(vectors))), vectors.astype(np.float64)
    for a, b in pairs.T.tolist():
        if not sets.connected(a, b):
            total, size = sums[sets[a]] + sums[sets[b]], sets.subset_size(a) + sets.subset_size(b)
            if size * _FEWEST_GROUPS <= len(vectors) or total @ total >= least * size**2:
                sets.merge(a, b)
                sums[sets[a]] = total
    return connected([[sets[sample]] for sample in range(len(vectors))])

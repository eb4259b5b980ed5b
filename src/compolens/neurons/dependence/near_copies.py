"""Samples that are nearly the same, such as neighbouring frames of a video."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Bool, Int, Shaped
from scipy import sparse
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence.cells import Cells
from compolens.neurons.dependence.clumps import (
    COMMON,
    FEWEST_GROUPS,
    LEAST_RANK,
    Vectors,
    copies,
    standing_apart,
)
from compolens.neurons.dependence.pairs import (
    LEAST_AGREEMENT,
    SIZE,
    Pairs,
    agreement,
    closest,
    joined,
    projection,
)
from compolens.neurons.dependence.scatter import narrow_sets
from compolens.neurons.dependence.splits import Chosen, Groups

_SIDE = 16  # of the grid on which maps are compared
_MARKS = 256  # bits in which a result keeps a sample's concepts
_POINTS = 7  # along a side of a map, that stand for its mean
_CLIP, _SHRINK, _DETECTOR = 2.0, 2.0, 0.8
_COINCIDENCES = 0.1
_COSINE_OF_IMAGES, _COSINE, _COSINE_ALONE = 0.5, 0.75, 0.97
_SERIAL, _FADED, _LONGEST_RUN = 1.0, 0.5, 100  # the first two in deviations of the cosine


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
        """Keep the units' means; those of parts of their maps, if there are few units."""
        units = values.shape[1]
        if real is not None:
            real = real.to(values.device).bool()[:, None]
            values = values.where(real, values.new_zeros(()))
        if values.ndim == 4:
            side = min(round((SIZE / units) ** 0.5) or 1, *values.shape[2:])
            down, across = (max(size // max(_POINTS, 2 * side), 1) for size in values.shape[2:])
            means = F.adaptive_avg_pool2d(values[..., ::down, ::across].float(), side).flatten(1)
        else:
            rows = values.reshape(*values.shape[:2], -1)
            counts = rows.shape[2] if real is None else real.reshape(len(real), -1).sum(1, True)
            means = rows.sum(2, dtype=torch.float32) / counts
        finite = means.nan_to_num(0, 0, 0).numpy(force=True)
        self._parts.append((samples, finite @ projection(units) if units > SIZE else finite))

    def gather(self, processes: ProcessGroup) -> None:
        """Add the other processes' samples."""
        self._parts = [part for own in processes.gather(self._parts) for part in own]

    def groups(self, concepts: Concepts) -> Groups:
        """Samples are near copies if both their activations and their concepts are much alike."""
        images = len(concepts.shape) == 3 or concepts._source.frames is not None
        masks = concepts if len(concepts.shape) == 3 else None
        return _groups(self._values(), concepts._atoms.positions() > 0, images, masks)

    def kept(self, concepts: Concepts, chosen: Chosen) -> dict[str, Tensor]:
        """What a result keeps of some samples, for `copies_of`."""
        profiles = torch.from_numpy(self._values()[chosen]).bfloat16().view(torch.int16)
        marks = torch.from_numpy(np.packbits(_hashed(concepts)[chosen], 1))
        return {"seen_profiles": profiles, "seen_concepts": marks}

    def copies_of(self, kept: Mapping[str, Tensor], concepts: Concepts, groups: Groups) -> Chosen:
        """Which of these samples, whose own groups are given, are near copies of kept ones."""
        ours, count = self._values(), len(groups)
        if "seen_profiles" not in kept or kept["seen_profiles"].shape[1] != ours.shape[1]:
            return np.zeros(count, bool)
        profiles = np.vstack([ours, kept["seen_profiles"].view(torch.bfloat16).double().numpy()])
        theirs = np.unpackbits(kept["seen_concepts"].numpy(), 1).astype(bool)
        present = sparse.csr_array(np.vstack([_hashed(concepts), theirs]))
        joint = _groups(profiles, present, concepts._source.frames is not None, None)
        found = np.isin(joint[:count], joint[count:])
        # A slow video shows only in its order. There, as alike as neighbours are is too alike.
        later = np.flatnonzero(np.diff(groups) == 0) + 1
        if 2 * len(later) >= count:
            vectors, rank = _whitened(_standard(profiles))
            neighbors = np.median((vectors[later] * vectors[later - 1]).sum(1))
            totals, marks = present.sum(1), theirs.T.astype(np.float32)
            for rows in chunks((count, len(theirs)), 2**22):
                both = present[rows] @ marks
                agree = both >= LEAST_AGREEMENT * (totals[rows, None] + totals[count:] - both)
                bars = np.maximum(neighbors, _by_chance(agree.sum(1).clip(1), rank))
                found[rows] |= (vectors[rows] @ vectors[count:].T).max(
                    1, initial=-1, where=agree
                ) >= bars
        return found

    def _values(self) -> Vectors:
        samples, profiles = map(np.concatenate, zip(*self._parts, strict=True))
        return profiles[np.argsort(samples)].astype(np.float64)


def _groups(
    profiles: Vectors, present: sparse.csr_array, images: bool, masks: Concepts | None
) -> Groups:
    """`present` has each sample's concepts, and `masks` their places, if those are maps."""
    profiles, count, cells = _standard(profiles), len(profiles), Cells(present)
    if not masks:  # units that detect a concept make any two samples with it look alike
        share = present.sum(0)[:, None] / count
        bar = _DETECTOR * count * np.sqrt(share * (1 - share)) + 1e-6
        profiles *= (np.abs(present.T @ profiles) < bar).all(0)
    clumps = standing_apart(_clipped(profiles), present)
    narrow = [] if masks else narrow_sets(profiles, present, cells.members, clumps)
    divided = cells.are_divided(clumps)  # then a clump that is a whole cell is a video too
    if kinds := None if masks or divided else cells.kinds(profiles, clumps):
        profiles = _standard(kinds.centred(profiles, clumps))
        clumps = standing_apart(_clipped(profiles), present)
    clumps = clumps if divided else copies(clumps, _clipped(profiles), present)
    if masks and sum(map(len, clumps)) < COMMON * count:  # zebras clump too, but their masks differ
        clumps = [c for c in clumps if _same_places(masks, np.stack([c[1:], c[:-1]])).mean() > 0.5]
    (vectors, rank), links = _whitened(profiles), np.zeros((2, 0), np.int64)
    if not (kinds or masks):
        clumps += cells.videos(vectors, rank, clumps)
    least = max(_by_chance(count, rank), _COSINE_OF_IMAGES if images else _COSINE)
    if rank >= LEAST_RANK:
        pairs, cosines = closest(vectors, least, present)
        shared, alike = agreement(present[pairs[0]], present[pairs[1]], len(cosines))
        # Two photographs of zebras are alike too, but are not neighbours, and their masks differ.
        close, neighbors = cosines >= _COSINE, pairs[1] - pairs[0] == 1
        if masks:
            alike = (alike & (close | neighbors)) | _same_places(masks, pairs)
            frames = _frames(vectors, rank)
            agree = _same_places(masks, frames)
        else:  # one shared label is only a class, and data that is sorted by class is no video
            alike &= (close & ((shared > 1) | (cosines >= _COSINE_ALONE))) | neighbors
            frames = _frames(*_whitened(_rest(profiles, present)))
            agree = agreement(present[frames[0]], present[frames[1]], frames.shape[1])[1]
        links = np.hstack([pairs[:, alike], frames[:, agree]])
    found = np.isin(np.arange(count), np.concatenate([[], *clumps]))
    clumps += [own for own in narrow if found[own].mean() < 1 - COMMON]  # or it joins two videos
    return joined(vectors, clumps, links, least)


def _standard(profiles: Vectors) -> Vectors:
    return (profiles - profiles.mean(0)) / profiles.std(0).clip(1e-30)


def _hashed(concepts: Concepts) -> Bool[np.ndarray, "sample mark"]:
    """Each sample's concepts, marked by their names, which another call can compare."""
    marks = np.zeros((concepts.shape[0], _MARKS), bool)
    places = np.array([xxhash.xxh3_64_intdigest(name.encode()) % _MARKS for name in concepts.names])
    samples, own = concepts._atoms.positions().nonzero()
    marks[samples, places[own]] = True
    return marks


def _by_chance(samples: Any, rank: float) -> Any:
    """A cosine that few unrelated samples reach."""
    return (1 - (_COINCIDENCES / samples) ** (2 / max(rank, 1))) ** 0.5


def _rest(profiles: Vectors, present: sparse.csr_array) -> Vectors:
    """What a regression on the commonest concepts leaves."""
    common = np.argsort(-present.sum(0), kind="stable")[: min(SIZE, len(profiles) // 8)]
    design = sparse.hstack([present[:, common], np.ones((len(profiles), 1))], format="csr")
    gram = (design.T @ design).toarray()
    rest = profiles - design @ np.linalg.solve(gram + 1e-3 * np.eye(len(gram)), design.T @ profiles)
    return rest / rest.std(0).clip(1e-2)


def _frames(vectors: Vectors, rank: float) -> Pairs:
    """Neighbours, in runs as long as the likeness lasts. A slow video has no close pairs."""
    run, deviation = 1, rank**-0.5  # of the cosine of unrelated samples
    while run < min(len(vectors) // FEWEST_GROUPS, _LONGEST_RUN):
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
        shared, enough = agreement(first, second, len(same[part]))
        same[part] = enough & (shared > 0)
    return same


def _clipped(profiles: Vectors) -> Vectors:
    clipped = profiles.clip(-_CLIP, _CLIP)
    return clipped - clipped.mean(0)


def _whitened(profiles: Vectors) -> tuple[Vectors, float]:
    """As vectors of length 1 in which no few features decide, and their effective dimension."""
    clipped = _clipped(profiles)
    variances, axes = np.linalg.eigh(clipped.T @ clipped)
    padded = variances + _SHRINK * variances.mean() + 1e-30
    vectors, shares = clipped @ (axes / padded**0.5), variances / padded
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    return vectors.astype(np.float32), shares.sum() ** 2 / max((shares**2).sum(), 1e-30)


def _on_a_grid(concepts: Concepts, pairs: Pairs) -> list[sparse.csr_array]:
    """For each side of the pairs, the concepts at some places, as `[pair * place, concept]`."""
    atoms, (height, width) = concepts._atoms, concepts.shape[1:]
    grid = np.arange(height * width).reshape(height, width)
    places = grid[:: -(-height // _SIDE), :: -(-width // _SIDE)].ravel()
    at = atoms.atom[atoms.starts[pairs, None] + atoms.segments[pairs[..., None], places]]
    return [atoms.members[side.ravel()] for side in at]

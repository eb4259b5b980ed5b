"""The folds, and the blocks of samples that the controls permute."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from compolens.core.data.groups import is_missing
from compolens.core.runtime.seeds import numpy_generator

Groups = Int[np.ndarray, " sample"]
Chosen = Bool[np.ndarray, " sample"]

MIN_BLOCK, MIN_STRATUM, MOST_FOLDS = 8, 24, 5


def group_ids(groups: Any, samples: int) -> Groups:
    """Each sample's group, numbered in order of appearance."""
    if groups is None:
        return np.arange(samples)
    labels = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if len(labels) != samples:
        raise ValueError(f"groups has {len(labels)} entries, but there are {samples} samples.")
    ids: dict[Any, int] = {}
    plain = [label.item() if hasattr(label, "item") else label for label in labels]
    if missing := [n for n, label in enumerate(plain) if is_missing(label)]:
        raise ValueError(f"groups needs one label for each sample. Sample {missing[0]} has none.")
    if any(isinstance(label, list | set | dict) for label in plain):
        raise ValueError("groups needs one label for each sample, such as a number or a name.")
    return np.array([ids.setdefault(label, len(ids)) for label in plain])


def folds(groups: Groups, share: float, seed: int) -> Int[np.ndarray, " sample"]:
    """Each sample's fold. Fold 0 is held out: random groups with about this share of the samples.

    With a share of 0, all are in fold 1.
    """
    if share == 0:
        return np.ones(len(groups), np.int64)
    sizes = np.bincount(groups)
    order = numpy_generator(seed, "held out").permutation(len(sizes))
    count = int(np.abs(np.cumsum(sizes[order]) - float(share) * len(groups)).argmin()) + 1
    count += count == 1 and len(sizes) * share >= 2  # one large group was drawn first
    if min(count, len(sizes) - count) < 2:
        kind = "samples" if len(sizes) == len(groups) else "groups"
        note = " Near copies are one group, unless groups= is given." * (kind == "groups")
        raise ValueError(
            f"held_out={share} leaves fewer than two of the {len(sizes)} {kind} in one part, so "
            f"none can be permuted. Use more {kind}, or held_out=0 to run no control.{note}"
        )
    others = min(max(round(1 / share), 2), MOST_FOLDS, len(sizes) - count + 1) - 1
    of_group = np.zeros(len(sizes), np.int64)
    of_group[order[count:]] = 1 + np.arange(len(sizes) - count) % others
    return of_group[groups]


def blocks(
    groups: Groups, chosen: Chosen, lengths: Int[np.ndarray, " sample"], rng: np.random.Generator
) -> list[list[list[int]]]:
    """The chosen groups, each as its samples, in blocks whose groups are alike in size.

    Permuting only within a block keeps sentences among those of their own length.
    """
    members: dict[int, list[int]] = {}
    for sample, group in zip(np.flatnonzero(chosen).tolist(), groups[chosen].tolist(), strict=True):
        members.setdefault(group, []).append(sample)
    listed, length = list(members.values()), lengths.tolist()
    by_size: dict[tuple[int, int], list[list[int]]] = {}
    for index in rng.permutation(len(listed)).tolist():
        samples = listed[index]
        by_size.setdefault((len(samples), sum(map(length.__getitem__, samples))), []).append(
            samples
        )
    pools: list[list[list[int]]] = [[]]
    for size in sorted(by_size):
        if len(pools[-1]) >= MIN_BLOCK:
            pools.append([])
        pools[-1] += by_size[size]
    if len(pools) > 1 and len(pools[-1]) < 2:
        pools[-2:] = [pools[-2] + pools[-1]]
    return pools


def shuffled_partners(
    groups: Groups, fit: Chosen, lengths: Int[np.ndarray, " sample"], seed: int
) -> Int[np.ndarray, " sample"]:
    """For each fit sample, one of another group whose concepts it gets. -1 for the rest."""
    partners = np.full(len(groups), -1)
    for block in blocks(groups, fit, lengths, numpy_generator(seed, "shuffle")):
        samples = np.concatenate(block)
        partners[samples] = np.roll(samples, max(map(len, block)))
    return partners


def length_strata(lengths: Int[np.ndarray, " sample"]) -> Int[np.ndarray, " sample"]:
    """A number for each sample, which it shares with enough others of about its length."""
    _, where, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    strata, number, size = np.zeros(len(counts), np.int64), 0, 0
    for index, count in enumerate(counts.tolist()):
        number, size = (number + 1, 0) if size >= MIN_STRATUM else (number, size)
        strata[index], size = number, size + count
    return strata.clip(max=max(number - (size < MIN_STRATUM), 0))[where]

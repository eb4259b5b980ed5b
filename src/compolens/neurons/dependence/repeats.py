"""Samples that occur more than once. Split between the fit and its test, they would pass any."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Identities, Identity, connected
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence.splits import Groups

Keys = Mapping[int, str]  # by sample; equal for repeats
_BEYOND_COINCIDENCE = 32


def grouped(groups: Groups, concepts: Concepts, keys_of: Callable[[list[int]], Keys]) -> Groups:
    """These groups, joined so that the repeats of a sample are in its group.

    Args:
        groups: Each sample's.
        concepts: Only samples that have the same ones are looked at, which for images are few.
        keys_of: Given those samples, their keys.
    """
    atoms = concepts._atoms
    outlines = [
        xxhash.xxh3_64_intdigest(atoms.atom[a:b].tobytes() + atoms.sizes[a:b].tobytes())
        for a, b in pairwise(atoms.starts.tolist())
    ]
    counts = Counter(outlines)
    if not (alike := [n for n, outline in enumerate(outlines) if counts[outline] > 1]):
        return groups
    keys = keys_of(alike)
    return connected(
        [[group, (outlines[n], keys.get(n, n))] for n, group in enumerate(groups.tolist())]
    )


def activation_keys(activations: Any, samples: list[int]) -> Keys:
    """For those whose activations are too varied to be equal by coincidence."""
    keys = {}
    for sample in samples:
        row = as_numpy(activations[sample])
        active = int(np.count_nonzero(row))
        graded = row.dtype.kind == "f" and (row != row.round()).any()
        if graded or min(active, row.size - active) >= _BEYOND_COINCIDENCE:
            keys[sample] = xxhash.xxh3_128_hexdigest(row.tobytes())
    return keys


def input_key(example: Identity, own_forward: bool) -> str:
    """Labels do not count, where it is known which part of an example the model takes."""
    return example.key if own_forward else example.inputs()[0]


def input_keys(batch: Any, own_forward: bool) -> list[str]:
    """Those of a batch's examples."""
    return [
        input_key(own, own_forward) for own in Identities().of(batch, count_examples(batch) or 0)
    ]

"""Samples that occur more than once. Split between the fit and its test, they would pass any."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Identities, Identity, connected
from compolens.neurons.activations.splits import group_ids
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.options import Options

Keys = Mapping[int, str]  # by sample; equal for repeats
_BEYOND_COINCIDENCE = 32


def with_repeats_grouped(
    options: Options, concepts: Concepts, keys_of: Callable[[list[int]], Keys]
) -> Options:
    """These options, with the repeats of a sample in its group.

    Args:
        options: The user's.
        concepts: Only samples that have the same ones are looked at, which for images are few.
        keys_of: Given those samples, their keys.
    """
    if not options.held_out:
        return options
    atoms = concepts._atoms
    outlines = [
        xxhash.xxh3_64_intdigest(atoms.atom[a:b].tobytes() + atoms.sizes[a:b].tobytes())
        for a, b in pairwise(atoms.starts.tolist())
    ]
    counts = Counter(outlines)
    if not (alike := [n for n, outline in enumerate(outlines) if counts[outline] > 1]):
        return options
    keys, groups = keys_of(alike), group_ids(options.groups, len(outlines)).tolist()
    ties = [[group, (outlines[n], keys.get(n, n))] for n, group in enumerate(groups)]
    return replace(options, groups=connected(ties))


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


def input_keys(batches: Iterable[Any], index: Any, own_forward: bool) -> dict[int, str]:
    """Those of all examples. `index(batch)` gives their samples, if they are not in order."""
    keys: dict[int, str] = {}
    for batch in batches:
        examples = Identities().of(batch, count_examples(batch) or 0)
        samples = as_numpy(index(batch)).ravel().tolist() if index else range(len(keys), 2**62)
        keys |= {n: input_key(own, own_forward) for n, own in zip(samples, examples, strict=False)}
    return keys

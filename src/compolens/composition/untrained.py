"""The control of a fitted readout, which can learn much from a model that has learned nothing."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import Weight, maskable_weights, reading_as

# A prime, so that no two rows start alike; times 8, so that each weight starts aligned in memory.
_PERIOD = 8 * 524_287


def untrained(host: Host, seed: int) -> AbstractContextManager[None]:
    """A block in which each weight has random entries, drawn from those of its kind in all blocks.

    The weights of one kind are views of one tensor, so this takes the memory of about one block.
    """
    kinds = defaultdict[Any, list[Weight]](list)
    for name, weight in maskable_weights(host).items():
        x = weight.read()
        kinds[re.sub(r"\.\d+\.", ".", name, count=1), x.shape, x.dtype, x.device].append(weight)
    drawn = (pair for own in kinds.values() for pair in zip(own, _drawn(own, seed), strict=True))
    return reading_as(host, {weight: (lambda _, x=x: x) for weight, x in drawn})


def _drawn(weights: list[Weight], seed: int) -> Iterator[Float[Tensor, "*shape"]]:
    """Consecutive stretches of a random sequence of their entries, which repeats if it is long."""
    like, draws = weights[0].read(), seeds.generator(seed, weights[0].name)
    size, count = like.numel(), len(weights)
    each = min(size, -(-_PERIOD // count))
    places = (
        torch.randint(size, (each,), generator=draws, device="cpu").to(like.device)
        if each < size
        else slice(None)
    )
    sample = torch.cat([weight.read().detach().flatten()[places] for weight in weights])
    order = torch.randperm(len(sample), generator=draws, device="cpu")[:_PERIOD]
    sequence = sample[order.to(like.device)]
    if size * count > _PERIOD:
        sequence = sequence.repeat(size // _PERIOD + 2)
    for number in range(count):
        yield sequence[number * size % _PERIOD :][:size].view(like.shape)

"""An attention layer's matrices, head by head."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.hook import Hook
from compolens.hosts.overrides import Override, overriding
from compolens.hosts.residual.norms import precise
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.layouts import HeadWeight, stores_input_first
from compolens.hosts.weights.naming import Weight

_KEY = re.compile(r"(?i)(^|\.)(_?w_?)?k[^.]*(\.weight)?$")
_GROUP_SIZES = ("num_key_value_groups", "repeat_kv_heads")
_GROUP_COUNTS = ("num_key_value_heads", "num_kv_heads")


@dataclass(frozen=True, eq=False)
class Projection:
    """A weight that gives queries, keys, values or all three. Its output has a slot for each.

    Attributes:
        readers: For each slot, `heads * letter + head`, where the letters are q, k and v.
        repeats: How many slots in a row share their entries of the weight, once `ungrouped`.
    """

    weight: Weight
    readers: list[int]
    repeats: int

    @classmethod
    def of(cls, weight: Weight, part: HeadWeight) -> "Projection | None":
        """`None` if its heads cannot each be given an input of their own."""
        heads = part.n_heads
        if part.head is None or part.mixed_by or (part.role == "fused" and part.group_size > 1):
            return None
        if part.role != "fused":
            letter = 0 if part.role == "query" else 1 if _KEY.search(weight.path) else 2
            return cls(weight, [heads * letter + head for head in range(heads)], part.group_size)
        order = part.head.view(3 * heads, -1)[:, 0].tolist()
        return cls(weight, [heads * order[:n].count(h) + h for n, h in enumerate(order)], 1)

    def matrices(self) -> Float[Tensor, "stored head_width width"]:
        """One for every `repeats` slots, as the model reads them now."""
        matrix = precise(self.weight.merged())
        if matrix.ndim == 3:
            return matrix.mT
        matrix = matrix.T if stores_input_first(*self.weight.owners[0]) else matrix
        return matrix.unflatten(0, (len(self.readers) // self.repeats, -1))


def output_matrices(weight: Weight, heads: int) -> Float[Tensor, "head head_width width"]:
    """Those of an output projection, as the model reads them now."""
    matrix = precise(weight.merged())
    if matrix.ndim == 3:
        return matrix
    matrix = matrix if stores_input_first(*weight.owners[0]) else matrix.T
    return matrix.unflatten(0, (heads, -1))


@contextmanager
def ungrouped(attention: nn.Module, outputs: dict[nn.Module, Projection]) -> Iterator[None]:
    """A block in which each query head has its own copy of the keys and values that it shares.

    Args:
        attention: The layer.
        outputs: For each projection, the module whose output is its result.
    """
    shared = {module: own for module, own in outputs.items() if own.repeats > 1}
    changes = [
        Override(module, name, partial(_instead, 1 if name in _GROUP_SIZES else len(own.readers)))
        for own in list(shared.values())[:1]
        for module in attention.modules()
        for name in (*_GROUP_SIZES, *_GROUP_COUNTS)
        if name in vars(module)
    ]
    hooks = (m.register_forward_hook(Hook(partial(_repeated, own))) for m, own in shared.items())
    with overriding(changes), attached(hooks):
        yield


def _instead(value: int, _: Any) -> int:
    return value


def _repeated(projection: Projection, _: Any, x: Tensor) -> Tensor | None:
    stored, by_head = len(projection.readers) // projection.repeats, x.ndim == 4
    parameter = projection.weight.parameter
    if x.shape[-1 - by_head :].numel() > parameter.numel() // _width(projection.weight):
        return None  # an outer block has done it, or the host itself
    heads = x if by_head else x.unflatten(-1, (stored, -1))
    heads = heads.repeat_interleave(projection.repeats, -2)
    return heads if by_head else heads.flatten(-2)


def _width(weight: Weight) -> int:
    """That of the stream."""
    shape = weight.parameter.shape
    return shape[0 if len(shape) == 2 and stores_input_first(*weight.owners[0]) else 1]

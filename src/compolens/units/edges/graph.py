"""Which edges a transformer has, and their names in MIB (Mueller et al., 2025)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool
from torch import Tensor

Marks = Bool[Tensor, " edge"]


@dataclass(frozen=True)
class Graph:
    """Each writer feeds each later reader.

    Readers come in groups: `a0` (the queries, keys and values of layer 0), `m0`, and so on to
    `logits`. Edges are in the order of their readers, and then of their writers.
    """

    layers: int
    heads: int
    parallel: bool

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]]) -> "Graph":
        """The inverse of `shapes`."""
        return cls(len(shapes) // 2, shapes["a0"][0] // 3, shapes["m0"][1] == 1)

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """For each group, the number of its readers, and of the writers before them."""
        shapes = {}
        for layer in range(self.layers):
            before = self.written_by(f"a{layer}").start
            shapes[f"a{layer}"] = [3 * self.heads, before]
            shapes[f"m{layer}"] = [1, before + self.heads * (not self.parallel)]
        return shapes | {"logits": [1, len(self.writers)]}

    @property
    def counts(self) -> dict[str, int]:
        """The number of edges into each group."""
        return {group: math.prod(shape) for group, shape in self.shapes.items()}

    @cached_property
    def writers(self) -> list[str]:
        """`input`, and then each layer's heads and its MLP."""
        return ["input", *(node for n in range(self.layers) for node in (*self._heads(n), f"m{n}"))]

    def written_by(self, group: str) -> slice:
        """The places among the `writers` of `input`, or of a layer's heads or MLP."""
        if group == "input":
            return slice(0, 1)
        start = 1 + int(group[1:]) * (self.heads + 1)
        end = start + self.heads
        return slice(start, end) if group[0] == "a" else slice(end, end + 1)

    def names(self) -> list[tuple[str, str]]:
        """The source and the target of each edge."""
        return [
            (writer, reader)
            for group, (_, before) in self.shapes.items()
            for reader in self._readers(group)
            for writer in self.writers[:before]
        ]

    def pruned(self, kept: Marks) -> Marks:
        """Only the edges that lie on a path of kept edges from `input` to `logits`."""
        parts = self._split(kept.clone())
        fed = torch.arange(len(self.writers), device=kept.device) == 0
        for group, part in parts.items():
            part &= fed[: part.shape[-1]]
            if group != "logits":
                fed[self.written_by(group)] = part.any(2).any(0)
        read = torch.zeros_like(fed)
        for group, part in reversed(parts.items()):
            if group != "logits":
                part &= read[self.written_by(group), None]
            read[: part.shape[-1]] |= part.any(1).any(0)
        return torch.cat([part.flatten() for part in parts.values()])

    def read(self, kept: Marks) -> Bool[Tensor, " writer"]:
        """Which writers have a kept edge."""
        read = kept.new_zeros(len(self.writers))
        for part in self._split(kept).values():
            read[: part.shape[-1]] |= part.any(1).any(0)
        return read

    def _split(self, marks: Marks) -> dict[str, Bool[Tensor, "letter node writer"]]:
        parts = zip(self.shapes.items(), marks.split(list(self.counts.values())), strict=True)
        return {g: part.view(min(readers, 3), -1, n) for (g, (readers, n)), part in parts}

    def _heads(self, layer: int) -> list[str]:
        return [f"a{layer}.h{head}" for head in range(self.heads)]

    def _readers(self, group: str) -> list[str]:
        if group[0] != "a":
            return [group]
        return [f"{head}<{letter}>" for letter in "qkv" for head in self._heads(int(group[1:]))]

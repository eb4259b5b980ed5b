"""A pass in which each edge is patched in part, with a gradient for how far.

Autograd would copy all writers' changes, and their gradient, once for each reader. Here all readers
share one buffer for each. An empty tensor links them, so that the backward pass reaches a writer
only after all its readers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.units.edges.passes import Gate, Patching, Tokens
from compolens.units.edges.wiring import ByReader, Wiring, Written


class SoftPatching(Patching):
    """For one backward pass. `opened` has a share from 0 to 1 for each edge into each group."""

    def __init__(
        self,
        wiring: Wiring,
        tokens: Tokens,
        baseline: Written,
        opened: Mapping[str, Float[Tensor, " edge"]],
    ) -> None:
        gates = {}
        for point in (point for point in wiring.taps if point.role == "read"):
            shares = opened[point.group].view(wiring.graph.shapes[point.group])
            if projection := wiring.projections.get(point):
                shares = shares[projection.readers]
            gates[point] = Gate(torch.arange(len(shares), device=shares.device), shares)
        super().__init__(wiring, tokens, baseline, gates)
        self._gradient, self._link = torch.zeros_like(baseline), baseline.new_empty(0)

    def _note(self, writers: slice, change: Written) -> None:
        super()._note(writers, change.detach())
        self._link = _Write.apply(change, self._link, self._gradient[writers])

    def _summed(self, opened: Float[Tensor, "reader writer"]) -> ByReader:
        count = opened.shape[1]
        return _Read.apply(opened, self._link, self.changes[:count], self._gradient[:count])


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, change: Written, link: Tensor, gradient: Written) -> Tensor:
        ctx.gradient = gradient
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> Any:
        return ctx.gradient.clone(), link, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, opened: Tensor, link: Tensor, changes: Written, gradient: Written) -> Any:
        ctx.parts = opened.detach(), changes.flatten(1), gradient.flatten(1)
        summed = changes.new_empty(len(opened), *changes.shape[1:])
        torch.mm(opened, changes.flatten(1), out=summed.flatten(1))
        return summed

    @staticmethod
    def backward(ctx: Any, summed: ByReader) -> Any:
        opened, changes, gradient = ctx.parts
        gradient.addmm_(opened.T, summed := summed.flatten(1))
        return summed @ changes.T, summed.new_empty(0), None, None

"""The masks while they train, where whole heads or neurons are dropped to zero.

Gating a weight's rows or columns equals gating its layer's outputs or inputs, which needs no copy
of the weight and no gradient for it. A weight that is read in any other way is gated at each read.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.core.runtime.recompute import recomputable, recomputing
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import Weight
from compolens.hosts.weights.neuron_layers import input_axis, only_convolves, only_multiplies
from compolens.run.shortcuts.replay import Fixed
from compolens.subnetworks.selection.units import Selection, UnitMap
from compolens.subnetworks.training.backward.gradients import Gradients
from compolens.subnetworks.training.gates import (
    Entries,
    Gate,
    ScoreState,
    Step,
    gate_values,
    update_scores,
)
from compolens.subnetworks.training.masks.soft_masks import Gated
from compolens.subnetworks.training.pruning import Kept
from compolens.units.gating import changing, gated_output, gating_of
from compolens.units.taps import Side


class UnitMasks:
    """Gates on the units of the selected weights. It is used as `SoftMasks` is."""

    def __init__(
        self,
        selection: Selection,
        learned: dict[str, ScoreState],
        reached: set[str],
        gate: Gate,
        *,
        processes: ProcessGroup = SINGLE_PROCESS,
        scale: float | None = None,
    ) -> None:
        self._selection, self._learned = selection, learned
        weights, units = selection.weights, selection.units
        self._base = {n: (w.parameter if w.kind else w.read()).detach() for n, w in weights.items()}
        self._sides = {name: _side(weight, units[name]) for name, weight in weights.items()}
        self._reads: dict[str, Callable[[Tensor], Tensor]] = {
            name: gating_of(weight, _axes(units[name]), partial(self._spread, name))
            if weight.kind
            else partial(self._read, name)
            for name, weight in weights.items()
        }
        like = {n: w.new_empty(units[n].count, dtype=torch.float32) for n, w in self._base.items()}
        self.gradients = Gradients(like, reached, processes, scale)
        self._in_order = {name for name, unit in units.items() if _in_order(unit)}
        self.use(gate)
        self._ungated = False  # while a layer runs whose activations take the gates

    @contextmanager
    def applied(self, host: Host) -> Iterator[None]:
        """Make the model run through the gates."""
        weights = self._selection.weights
        layers = [
            overrides.around_forward(weights[name].owners[0][0], partial(self._forward, name))
            for name, side in self._sides.items()
            if side
        ]
        reads = {weights[name]: read for name, read in self._reads.items()}
        with changing(host, reads), overrides.overriding(layers):
            yield

    def recording(self) -> AbstractContextManager[Any]:
        """A block for the forward pass of a step."""
        weights = self._selection.weights
        on_activations = all(side or weights[name].kind for name, side in self._sides.items())
        return nullcontext() if on_activations else recomputing()

    def use(self, gate: Gate | Kept) -> None:
        """From now on, use this gate, or exactly these units."""
        self._gates = gate if isinstance(gate, dict) else gate_values(gate, self._learned)

    def fix(self, fixed: Fixed) -> None:
        """Read the gates from these tensors."""
        self._gates = {group: fixed.put(group, gates) for group, gates in self._gates.items()}

    def update(self, loss: Float[Tensor, ""] | None, step: Step) -> None:
        """Backpropagate the step's last loss, update the scores, and move on to the next gate."""
        totals: dict[str, Tensor] = {}

        def take(name: str, gradient: Tensor) -> None:
            group = self._selection.units[name].group
            gradient = gradient.to(self._learned[group].scores.device)
            totals[group] = totals[group] + gradient if group in totals else gradient

        self.gradients.finish(loss, take)
        update_scores(self._learned, totals, step, self._selection.unit_sizes())
        self.use(step.next_gate)

    def _forward(self, name: str, usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._selection.weights[name].owners[0][0]
        # The loss may have paused our mask, opened one of its own, or begun a trace.
        is_ours = overrides.active(layer, "weight")[-1:] == [self._reads[name]]
        if kwargs or not (is_ours and (only_multiplies(layer) or only_convolves(layer))):
            return usual(*args, **kwargs)
        gates = self._spread(name)
        (x,), self._ungated = args, True
        try:
            if self._sides[name] == "input":
                return usual(x * gates.to(x.dtype))
            output = usual(x)
        finally:
            self._ungated = False
        shape = (-1, *[1] * (self._base[name].ndim - 2))  # a convolution's channels come first
        return gated_output(output, layer.bias, gates.view(shape))

    def _spread(self, name: str) -> Float[Tensor, " row_or_column"]:
        self.gradients.reentrant.on_read(name)
        gates = Gated.apply(self.gradients.leaves[name], partial(self._values, name))
        if name in self._in_order:  # on a GPU, the backward pass of indexing sorts
            return gates
        return self._selection.units[name].spread(gates).flatten()

    def _read(self, name: str, _: Any) -> Entries:
        base, unit = self._base[name], self._selection.units[name]
        if self._ungated:
            return base

        @torch.no_grad()
        def gated() -> Entries:
            return torch.mul(base, unit.spread(self._values(name)), out=torch.empty_like(base))

        self.gradients.reentrant.on_read(name)
        weight = _GatedWeight.apply(self.gradients.leaves[name], gated, base, unit)
        recomputable(weight, gated)
        return weight

    def _values(self, name: str) -> Float[Tensor, " unit"]:
        gates = self._gates[self._selection.units[name].group]
        return gates.to(self._base[name].device, torch.float32)


class _GatedWeight(torch.autograd.Function):
    """Returns `gated()`, and passes the gradient of each unit's gate to the leaf."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        leaf: Tensor, gated: Callable[[], Entries], base: Entries, unit: UnitMap
    ) -> Entries:
        return gated()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.base, ctx.unit = inputs[2:]

    @staticmethod
    def backward(ctx: Any, gradient: Entries) -> Any:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        return ctx.unit.total(gradient.float() * ctx.base), None, None, None


def _in_order(unit: UnitMap) -> bool:
    """Whether each unit is one row or column, in the order of their numbers."""
    return unit.ids.flatten().equal(torch.arange(unit.count, device=unit.ids.device))


def _axes(unit: UnitMap) -> list[int]:
    return [axis for axis, size in enumerate(unit.ids.shape) if size > 1]


def _side(weight: Weight, unit: UnitMap) -> Side | None:
    """Which activations of the weight's layer can take its gates, if any can."""
    (layer, attribute), *others = weight.owners
    axes = _axes(unit)
    if others or weight.kind or attribute != "weight" or len(axes) != 1:
        return None
    if only_multiplies(layer):
        return "input" if axes == [input_axis(weight)] else "output"
    return "output" if only_convolves(layer) and axes == [0] else None

"""The masks while they train: scores, the gated weights that the model reads, and their update.

A gated weight is worked out when it is read. Its gradient is turned into an update of the scores
as soon as it is complete, and freed, so autograd never holds a gate or a second gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.linear import recomputable
from compolens.hosts.base import Host
from compolens.hosts.weights import reading_as
from compolens.subnetworks.gates import ContinuousSparsification, Gate, Learned, Step
from compolens.subnetworks.ranking import Kept
from compolens.subnetworks.units import Selection

Entries = Float[Tensor, "*shape"]


class SoftMasks:
    """Gates on the selected weights.

    Attributes:
        learned: The scores and optimizer state of each group of units.
        reached: The weights that have had a gradient so far.
    """

    def __init__(
        self, selection: Selection, learned: dict[str, Learned], reached: set[str], gate: Gate
    ) -> None:
        self.learned = learned
        self.reached = reached
        self._selection = selection
        self._sizes = selection.unit_sizes()
        self._base = {n: w.read().detach().contiguous() for n, w in selection.weights.items()}
        # A leaf per weight, with its shape but no memory, on which the gradient collects.
        self._leaves = {
            name: base.new_zeros(()).expand_as(base).requires_grad_()
            for name, base in self._base.items()
        }
        self._gate: Gate | Kept = gate
        self._held: dict[tuple[str, bool], Entries] = {}
        self._latest: dict[tuple[str, bool], Entries] = {}

    @contextmanager
    def applied(self, host: Host) -> Iterator[None]:
        """Make the model read the gated weights."""
        weights = self._selection.weights
        with reading_as(host, {weights[name]: partial(self._read, name) for name in weights}):
            yield

    def use(self, gate: Gate | Kept) -> None:
        """From now on, read the weights through this gate, or with exactly these units."""
        self._gate = gate
        self._held.clear()
        self._latest.clear()

    def update(self, loss: Float[Tensor, ""], step: Step) -> None:
        """Backpropagate the loss, update the scores, and move on to the next gate."""
        waiting = set(self._leaves)
        pooled: dict[str, Tensor] = {}

        @torch.no_grad()
        def consume(name: str, leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                gradient = torch.zeros_like(self._base[name])
            else:
                self.reached.add(name)
            waiting.remove(name)
            gradient = gradient.to_dense() if gradient.is_sparse else gradient.contiguous()
            if unit := self._selection.units.get(name):
                total = unit.total(gradient.float().mul_(self._base[name]))
                total = total.to(self.learned[unit.group].scores.device)
                pooled[unit.group] = total + pooled.get(unit.group, 0)
            else:
                self._update_entries(name, gradient, step)

        self.use(step.gate)  # lets each gated weight go as soon as autograd is done with it
        handles = [
            leaf.register_post_accumulate_grad_hook(partial(consume, name))
            for name, leaf in self._leaves.items()
        ]
        try:
            # Not loss.backward(), which nnsight replaces. `inputs` spares the user's gradients.
            torch.autograd.backward(loss, inputs=list(self._leaves.values()))
        finally:
            for handle in handles:
                handle.remove()
        for name in sorted(waiting):  # this batch did not reach them; the penalty still does
            consume(name, self._leaves[name])
        for group, by_gate in pooled.items():
            self.learned[group].update(by_gate, step, group, self._sizes[group])
        self.use(step.next_gate)

    def _update_entries(self, name: str, gradient: Entries, step: Step) -> None:
        base, learned = self._base[name], self.learned[name]
        if self._compiled(name):
            from compolens.subnetworks import kernel

            kernel.update(gradient, base, learned, step)
        else:
            learned.update(gradient.float().mul_(base), step, name, 1)

    def _read(self, name: str, _: Any = None) -> Entries:
        key, cheap = (name, torch.is_grad_enabled()), self._compiled(name)
        store = self._latest if cheap else self._held
        if key not in store:
            self._latest.clear()
            store[key] = _Gated.apply(self._leaves[name], partial(self._gated, name))
            if cheap and torch.is_grad_enabled():
                recomputable(store[key], partial(self._read, name))
        return store[key]

    def _gated(self, name: str) -> Entries:
        base, unit, gate = self._base[name], self._selection.units.get(name), self._gate
        if isinstance(gate, ContinuousSparsification) and self._compiled(name):
            from compolens.subnetworks import kernel

            return kernel.gated(base, self.learned[name].scores, gate.sharpness)
        group = unit.group if unit else name
        gates = (
            gate[group]
            if isinstance(gate, dict)
            else gate.values(self.learned[group].scores, group)
        )
        gates = gates.to(base.device)
        return torch.mul(base, unit.spread(gates) if unit else gates, out=torch.empty_like(base))

    def _compiled(self, name: str) -> bool:
        if self._selection.units or not isinstance(self._gate, ContinuousSparsification):
            return False
        base = self._base[name]
        return base.is_cpu and base.dtype == torch.float32 and self.learned[name].large


class _Gated(torch.autograd.Function):
    """Has the value `compute()`, and hands its gradient to the leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Entries, compute: Callable[[], Entries]) -> Entries:
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: Entries) -> Any:
        return gradient, None

"""The masks while they train: scores, the gated weights that the model reads, and their update.

The gated weight is a leaf of the graph. Its gradient is turned into an update of the scores as
soon as it is complete, and freed, so autograd never holds a gate or a second gradient.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.hosts.base import Host
from compolens.hosts.weights import reading_as
from compolens.subnetworks.gates import ContinuousSparsification, Gate, Learned, Step
from compolens.subnetworks.units import Selection

# Below this size, starting the compiled kernel costs more than it saves.
KERNEL_ENTRIES = 2**16


class SoftMasks:
    """Gates on the selected weights.

    Attributes:
        learned: The scores and optimizer state of each group of units.
        reached: The weights that have had a gradient so far.
    """

    def __init__(
        self, selection: Selection, learned: dict[str, Learned], reached: set[str]
    ) -> None:
        self.learned = learned
        self.reached = reached
        self._selection = selection
        self._sizes = selection.unit_sizes()
        self._base = {n: w.read().detach().contiguous() for n, w in selection.weights.items()}
        self._gated = {n: torch.empty_like(w).requires_grad_() for n, w in self._base.items()}

    @contextmanager
    def applied(self, host: Host) -> Iterator[None]:
        """Make the model read the gated weights."""
        weights = self._selection.weights
        reads = {weights[name]: partial(_instead, gated) for name, gated in self._gated.items()}
        with reading_as(host, reads):
            yield

    @torch.no_grad()
    def write(self, gate: Gate) -> None:
        """Work out all gated weights from the scores."""
        for name in self._gated:
            self._write(name, gate)
        torch.clear_autocast_cache()  # it would go on serving casts of the old values

    @torch.no_grad()
    def write_hard(self, kept: Mapping[str, Bool[Tensor, "..."]]) -> None:
        """Make the model read as exactly these units, until the next `write`."""
        for name, gated in self._gated.items():
            unit = self._selection.units.get(name)
            mask = unit.spread(kept[unit.group].to(gated.device)) if unit else kept[name]
            torch.mul(self._base[name], mask, out=gated)
        torch.clear_autocast_cache()

    def update(self, loss: Float[Tensor, ""], step: Step) -> None:
        """Backpropagate the loss, update the scores, and leave the next gated weights in place."""
        waiting = set(self._gated)
        pooled: dict[str, Tensor] = {}

        @torch.no_grad()
        def consume(name: str, gated: Tensor) -> None:
            gradient, gated.grad = gated.grad, None
            if gradient is None:
                gradient = torch.zeros_like(gated)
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

        handles = [
            gated.register_post_accumulate_grad_hook(partial(consume, name))
            for name, gated in self._gated.items()
        ]
        try:
            # Not loss.backward(), which nnsight replaces. `inputs` spares the user's gradients.
            torch.autograd.backward(loss, inputs=list(self._gated.values()))
        finally:
            for handle in handles:
                handle.remove()
        for name in sorted(waiting):  # this batch did not reach them; the penalty still does
            consume(name, self._gated[name])
        if pooled:
            for group, by_gate in pooled.items():
                self.learned[group].update(by_gate, step, group, self._sizes[group])
            self.write(step.next_gate)
        torch.clear_autocast_cache()

    def _update_entries(self, name: str, gradient: Float[Tensor, "*shape"], step: Step) -> None:
        base, learned = self._base[name], self.learned[name]
        if self._compiled(name, step.gate):
            from compolens.subnetworks import kernel

            kernel.update(gradient, base, learned, self._gated[name], step)
        else:
            learned.update(gradient.float().mul_(base), step, name, 1)
            self._write(name, step.next_gate)

    def _write(self, name: str, gate: Gate) -> None:
        base, gated = self._base[name], self._gated[name]
        if unit := self._selection.units.get(name):
            gates = gate.values(self.learned[unit.group].scores, unit.group)
            torch.mul(base, unit.spread(gates.to(base.device)), out=gated)
        elif self._compiled(name, gate):
            from compolens.subnetworks import kernel

            kernel.write(base, self.learned[name].scores, gated, gate.sharpness)
        else:
            torch.mul(base, gate.values(self.learned[name].scores, name), out=gated)

    def _compiled(self, name: str, gate: Gate) -> bool:
        base = self._base[name]
        fits = base.is_cpu and base.dtype == torch.float32 and base.numel() >= KERNEL_ENTRIES
        return fits and isinstance(gate, ContinuousSparsification)


def _instead(gated: Tensor, _: Tensor) -> Tensor:
    return gated

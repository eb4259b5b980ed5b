"""The masks while they train: scores, the gated weights that the model reads, and their update.

A large weight's gradient is turned into an update of the scores as soon as it is complete, and
then overwritten with the next gated weight. So autograd never holds a gate or a second gradient.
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
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import reading_as
from compolens.run.shortcuts.replay import Fixed
from compolens.subnetworks.selection.units import Selection
from compolens.subnetworks.training.backward.gradients import Gradients
from compolens.subnetworks.training.gates import (
    ContinuousSparsification,
    Entries,
    Gate,
    ScoreState,
    Step,
    update_scores,
)
from compolens.subnetworks.training.kernels import fused
from compolens.subnetworks.training.pruning import Kept


class SoftMasks:
    """Gates on the single entries of the selected weights.

    With `cache_gated`, each gated weight stays in memory between steps. Otherwise it is computed at
    each use, and again in the backward pass.

    Attributes:
        learned: The scores and optimizer state of each weight.
    """

    def __init__(
        self,
        selection: Selection,
        learned: dict[str, ScoreState],
        reached: set[str],
        gate: Gate,
        *,
        processes: ProcessGroup = SINGLE_PROCESS,
        cache_gated: bool = True,
        scale: float | None = None,
    ) -> None:
        self.learned = learned
        self._selection, self._cache_gated = selection, cache_gated
        self._sizes = selection.unit_sizes()
        self._base = {n: w.read().detach().contiguous() for n, w in selection.weights.items()}
        self.gradients = Gradients(self._base, reached, processes, scale)
        self._gate: Gate | Kept = gate
        self._values: dict[str, Entries] = {}
        self._fixed = Fixed()

    @contextmanager
    def applied(self, host: Host) -> Iterator[None]:
        """Make the model read the gated weights."""
        weights = self._selection.weights
        with reading_as(host, {weights[name]: partial(self._read, name) for name in weights}):
            yield

    def recording(self) -> AbstractContextManager[Any]:
        """A block for the forward pass of a step."""
        return nullcontext() if self._cache_gated else recomputing()

    def use(self, gate: Gate | Kept) -> None:
        """From now on, read the weights through this gate, or with exactly these units."""
        self._gate = gate
        self._values.clear()

    def fix(self, fixed: Fixed) -> None:
        """Read the gated weights from these tensors, which the next update writes to."""
        self._fixed = fixed
        for name in self._base:
            self._values[name] = fixed.put(name, self._value(name))

    def update(self, loss: Float[Tensor, ""] | None, step: Step) -> None:
        """Backpropagate the step's last loss, update the scores, and move on to the next gate."""
        small: dict[str, Tensor] = {}  # the gradients of small weights, which are updated together
        # Not stored at once: checkpointing may still read a weight under the old gate in this step.
        next_values: dict[str, Entries] = {}

        def take(name: str, gradient: Tensor) -> None:
            self._values.pop(name, None)
            if not self.learned[name].large:
                small[name] = gradient.float().mul_(self._base[name])
                return
            # Without a loss the backward pass is over, so nothing reads the gated weight any more.
            out = self._fixed.get(name, gradient) if loss is None else gradient
            if (gated := self._update_entries(name, gradient, step, out)) is not None:
                next_values[name] = gated

        self.gradients.finish(loss, take)
        update_scores(self.learned, small, step, self._sizes)
        self._gate, self._values = step.next_gate, next_values

    def _update_entries(
        self, name: str, gradient: Entries, step: Step, room: Entries
    ) -> Entries | None:
        base, learned, out = self._base[name], self.learned[name], None
        if not (kernel := self._kernel(name)):
            learned.update(gradient.float().mul_(base), step, name, 1)
            return None
        if self._cache_gated:
            out = room if room.dtype == base.dtype else torch.empty_like(base)
        kernel.update(gradient, base, learned, step, out)
        return out

    def _read(self, name: str, _: Any = None) -> Entries:
        self.gradients.reentrant.on_read(name)
        weight = Gated.apply(self.gradients.leaves[name], partial(self._value, name))
        if not self._cache_gated:
            recomputable(weight, partial(self._value, name))
        return weight

    def _value(self, name: str) -> Entries:
        if (value := self._values.get(name)) is None:
            if not self._cache_gated:
                self._values.clear()
            with torch.inference_mode(False), torch.no_grad():
                value = self._values[name] = self._gated(name)
        return value

    def _gated(self, name: str) -> Entries:
        base, gate = self._base[name], self._gate
        if isinstance(gate, ContinuousSparsification) and (kernel := self._kernel(name)):
            return kernel.gated(base, self.learned[name].scores, gate.sharpness)
        gates = (
            gate[name] if isinstance(gate, dict) else gate.values(self.learned[name].scores, name)
        )
        return torch.mul(base, gates.to(base.device), out=torch.empty_like(base))

    def _kernel(self, name: str) -> Any:
        if not isinstance(self._gate, ContinuousSparsification):
            return None
        base = self._base[name]
        return fused.kernel_for(base.device, base.dtype) if self.learned[name].large else None


class Gated(torch.autograd.Function):
    """Returns `compute()`, and passes the gradient of that value to the leaf."""

    generate_vmap_rule = True

    @staticmethod
    def forward(leaf: Entries, compute: Callable[[], Entries]) -> Entries:
        """The computed value."""
        return compute().detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is needed. It is apart from `forward` so that `torch.func` can run it."""

    @staticmethod
    def jvp(ctx: Any, tangent: Entries, _: Any) -> Entries:
        """Its tangent, unchanged."""
        return tangent

    @staticmethod
    def backward(ctx: Any, gradient: Entries) -> Any:
        """Its gradient, unchanged."""
        return gradient, None

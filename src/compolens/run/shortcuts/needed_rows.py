"""Multiplying only the tokens that a language model's read positions depend on.

Padding is skipped in all linear layers, and after the last attention so is every position that is
not read. Whether a model allows this is tried on the model itself, once for each kind of batch.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import dropwhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from compolens.core.runtime.recompute import in_checkpoint
from compolens.core.runtime.torch_internals import has_global_hooks
from compolens.hosts.adapters.base import Host
from compolens.hosts.libraries import from_library, is_patched
from compolens.hosts.members import snapshot
from compolens.hosts.open_blocks import open_on
from compolens.hosts.overrides import around_forward, overriding
from compolens.hosts.weights.layouts import attention_weights
from compolens.hosts.weights.naming import Weight, find_weights
from compolens.hosts.weights.neuron_layers import only_multiplies

Rows = Int[Tensor, " needed"]  # among all tokens of a batch


class NeededRows:
    """Skips tokens in the linear layers from the first masked weight on.

    Earlier layers are left to `PrefixCache`. The user's `own_loss` might read what a pass leaves
    on the model, so under it nothing is skipped in a model that could keep anything.
    """

    def __init__(self, host: Host, masked: Iterable[Weight], *, own_loss: bool) -> None:
        self._host, self._parts, self._own_loss = host, host.modules(), own_loss
        weights, first = find_weights(host), {weight.name for weight in masked}
        names = list(dropwhile(lambda name: name not in first, weights))
        layers = {name: weights[name].owners[0][0] for name in names}
        usable = [n for n in names if only_multiplies(layers[n]) and not weights[n].is_embedding]
        # Rerun in the backward pass, a checkpointed layer would see all tokens again.
        checkpointed = any(_is_checkpointed(m) for m in self._parts)
        self._unknown = own_loss and not all(map(from_library, self._parts))
        if checkpointed or self._unknown or not host.unembedding() or not host.storage.plain:
            usable = []
        self._layers = [layers[name] for name in usable]
        late = _after_attention(host, weights) if usable else []
        self._late = {layers[name] for name in late if name in usable}
        self._allowed: dict[Any, bool] = {}

    def run(
        self,
        read: Callable[[], Tensor],
        shape: torch.Size,
        real: Bool[Tensor, "batch position"] | None,
        columns: Int[Tensor, "batch read"] | None,
    ) -> Tensor:
        """`read()`, which runs the model on tokens of this shape and uses only these columns."""
        if not self._layers or self._watched():
            return read()
        plan: dict[nn.Module, Rows] = {}
        kind: list[Any] = [shape[0] == shape[1]]
        # Off the CPU, finding the padding would wait for the device.
        if real is not None and real.is_cpu and real.shape == shape and not real.all():
            plan |= dict.fromkeys(self._layers, real.flatten().nonzero()[:, 0])
            kind.append(("padding first", bool((real[:, 1:] > real[:, :-1]).any())))
        if columns is not None and columns.shape[1] < shape[1]:
            starts = torch.arange(shape[0], device=columns.device)[:, None] * shape[1]
            plan |= dict.fromkeys(self._late, (starts + columns % shape[1]).flatten())
            kind.append("late")

        def skipping(fill: float) -> Tensor:
            changes = (
                around_forward(layer, partial(_on_rows, shape, rows, fill))
                for layer, rows in plan.items()
            )
            with overriding(changes):
                return read()

        if plan and (key := tuple(kind)) not in self._allowed:
            with torch.no_grad():
                self._allowed[key] = torch.equal(skipping(0), skipping(1))
        if not (plan and self._allowed[key]):
            return read()
        state = partial(snapshot, self._parts if self._own_loss else (), frozenset())
        before, result = state(), skipping(0)
        if before[0] == state()[0]:
            return result
        self._layers = []
        return read()

    def seen_by_loss(self) -> bool:
        """Whether the user's loss might learn of what happens in a pass, or of one more pass."""
        return self._own_loss and (self._unknown or self._hooked() or is_patched(self._parts))

    def _watched(self) -> bool:
        """Whether anything but the model might read the skipped tokens."""
        if in_checkpoint() or open_on(self._parts):
            return True
        return self.seen_by_loss() if self._own_loss else self._hooked()

    def _hooked(self) -> bool:
        hooks = (self._host.foreign_hooks(part, collectors=False) for part in self._parts)
        return has_global_hooks() or any(hooks)


def _on_rows(
    shape: torch.Size, rows: Rows, fill: float, usual: Callable[[Tensor], Tensor], x: Tensor
) -> Float[Tensor, "... width"]:
    """A layer's output. The other rows are 0, or with `fill` a pattern that no norm removes."""
    if x.shape[:-1] != shape or in_checkpoint():
        return usual(x)
    rows = rows.to(x.device)
    computed = usual(x.flatten(0, 1).index_select(0, rows))
    output = computed.new_zeros(shape.numel(), computed.shape[1])
    if fill:
        output += fill * (torch.arange(output.shape[1], device=output.device) % 7 - 3)
    return output.index_copy(0, rows, computed).unflatten(0, shape)


def _after_attention(host: Host, weights: dict[str, Weight]) -> list[str]:
    """The last attention's output projection, and the weights outside attention that follow it."""
    attention, names = attention_weights(host, weights), list(weights)
    outputs = [name for name in names if name in attention and attention[name].role == "output"]
    if not outputs:
        return []
    return [outputs[-1], *(n for n in names[names.index(outputs[-1]) :] if n not in attention)]


def _is_checkpointed(module: nn.Module) -> bool:
    return vars(module).get("gradient_checkpointing") is True

"""Hooks on the values that go into a weight or come out of it: those of heads and neurons."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.weights.naming import CONVOLUTIONS, Weight
from compolens.hosts.weights.neuron_layers import is_linear

Side = Literal["input", "output"]
Values = Float[Tensor, "batch position width"]

# A HookedTransformer has no layer for each matrix. It has these hook points beside them instead.
_HOOK_POINTS = {
    ("W_O", "input"): ("hook_z",),
    ("W_out", "input"): ("hook_post",),
    ("W_in", "output"): ("hook_pre_linear", "hook_pre"),
    ("W_gate", "output"): ("hook_pre",),
    **{(f"W_{part}", "output"): (f"hook_{part.lower()}",) for part in "QKV"},
}


@dataclass(frozen=True, eq=False)
class Tap:
    """One side of one weight. On every host it shows its values as `[batch, position, width]`.

    A convolution's positions are its pixels, and a plain MLP has one position.

    Attributes:
        module: What is hooked.
        on_input: Whether the values are that module's input, and not its output.
        by_head: Whether they have an axis for heads there.
    """

    weight: Weight
    side: Side
    module: nn.Module
    on_input: bool = False
    by_head: bool = False

    @property
    def channels_first(self) -> bool:
        """Whether its units are a convolution's channels."""
        return isinstance(self.weight.owners[0][0], CONVOLUTIONS)

    @property
    def when_masked(self) -> Float[Tensor, " width"] | None:
        """What a unit gives if its weights are zero: its bias, or `None` for zero."""
        owner, attribute = self.weight.owners[0]
        name = "bias" if attribute == "weight" else attribute.replace("W_", "b_")
        bias = getattr(owner, name, None) if self.side == "output" else None
        return None if bias is None else bias.detach().flatten()

    def hook(self, edit: Callable[[Values], Values | None], tokens: Callable[[], Any]) -> Any:
        """Replace the values by `edit(values)`, unless that is `None`. Returns the handle.

        `tokens()` gives the running call's token ids, if it has any: some models merge the
        axes of rows and positions in their MLPs.
        """

        def changed(x: Tensor) -> Tensor:
            moved = x.movedim(1, -1) if self.channels_first else x
            flat = moved.flatten(-2) if self.by_head else moved
            ids = tokens()
            merged = flat.ndim == 2 and ids is not None and len(flat) == ids.numel()
            rows = len(ids) if merged else len(flat) if flat.ndim > 1 else 1
            if (result := edit(flat.reshape(rows, -1, flat.shape[-1]))) is None:
                return x
            result = result.reshape(moved.shape)
            return result.movedim(-1, 1).contiguous() if self.channels_first else result

        if self.on_input:
            return self.module.register_forward_pre_hook(
                Hook(lambda args: (changed(args[0]), *args[1:]))
            )
        return self.module.register_forward_hook(Hook(lambda _, output: changed(output)))


def tap_of(host: Host, weight: Weight, side: Side) -> Tap:
    """Where to hook one side of a weight."""
    owner, attribute = weight.owners[0]
    if is_linear(owner) or isinstance(owner, CONVOLUTIONS):
        owner = weight.adapter.layer if weight.adapter else owner
        if side == "input" and (wrapper := bridge_around(host, owner)) is not None:
            return Tap(weight, side, wrapper.hook_in)  # so that run_with_cache sees the change
        return Tap(weight, side, owner, on_input=side == "input")
    children = dict(owner.named_children())
    for point in _HOOK_POINTS.get((attribute.lstrip("_"), side), ()):
        if point in children:
            return Tap(weight, side, children[point], by_head=weight.parameter.ndim == 3)
    if attribute in ("W_O", "W_out") and side == "output":
        return Tap(weight, side, owner)
    raise ValueError(
        f"{weight.name!r} is held by a {type(owner).__name__}, where the values of its units "
        f"cannot be reached. Leave it out with '!{weight.name}', or ablate to zero."
    )


def bridge_around(host: Host, layer: nn.Module) -> Any:
    """On a `TransformerBridge`, the component that wraps this layer; otherwise `None`."""
    if not hasattr(type(host.module), "original_model"):
        return None
    wrappers = (m for m in host.modules() if any(child is layer for child in m.children()))
    return next((m for m in wrappers if getattr(m, "original_component", None) is layer), None)

"""Hooks on the values of heads, neurons and channels: at a site, or beside a weight."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.sites.editing import SiteHook, editable_sites
from compolens.hosts.weights.naming import CONVOLUTIONS, Weight
from compolens.hosts.weights.neuron_layers import is_linear
from compolens.units.dictionaries.features import Features
from compolens.units.dictionaries.known_features import KnownFeatures

Side = Literal["input", "output", "site"]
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
    """Where some units' values pass. On every host it shows them as `[batch, position, width]`.

    A convolution's positions are its pixels, and a plain MLP has one position.

    Attributes:
        name: That of the site, or of the weight that the units lie beside.
        module: What is hooked.
        shape: How the units lie in its last axes: `(-1, 1, 1)` for channels, or `(-1, -1)` by head.
        on_input: Whether the values are that module's input, and not its output.
        weight: That weight, unless the units are a site's.
        side: Whether they go into the weight or come out of it.
        features: If given, the units are these, and `shape` is how they lie.
        first: Whether its hook is part of what the layer gives, and so runs before all others.
    """

    name: str
    module: nn.Module
    shape: tuple[int, ...] = (-1,)
    on_input: bool = False
    weight: Weight | None = None
    side: Side = "site"
    features: Features | None = None
    first: bool = False

    @property
    def channels_first(self) -> bool:
        """Whether its units are a convolution's channels."""
        return len(self.shape) > 1 and set(self.shape[1:]) == {1}

    @property
    def owner(self) -> nn.Module:
        """The module that an open block counts as changing."""
        return self.weight.owners[0][0] if self.weight else self.module

    @property
    def when_masked(self) -> Float[Tensor, " width"] | None:
        """What a unit gives if its weights are zero: its bias, or `None` for zero."""
        if not self.weight or self.side != "output":
            return None
        return None if (bias := self.weight.bias()) is None else bias.detach().flatten()

    def hook(self, edit: Callable[[Values], Values | None], tokens: Callable[[], Any]) -> Any:
        """Replace the values by `edit(values)`, unless that is `None`. Returns the handle.

        `tokens()` gives the running call's token ids, if it has any: some models merge the
        axes of rows and positions in their MLPs.
        """

        def changed(x: Tensor, _: Any = None) -> Tensor | None:
            self._require_fitting(x)
            axis = -len(self.shape)
            moved = x.movedim(axis, -1) if self.channels_first else x
            flat = moved if self.channels_first else moved.flatten(axis)
            ids = tokens()
            merged = flat.ndim == 2 and ids is not None and len(flat) == ids.numel()
            rows = len(ids) if merged else len(flat) if flat.ndim > 1 else 1
            if (result := edit(flat.reshape(rows, -1, flat.shape[-1]))) is None:
                return None
            result = result.reshape(moved.shape)
            return result.movedim(-1, axis).contiguous() if self.channels_first else result

        def before(args: Any) -> Any:
            return None if (x := changed(args[0])) is None else (x, *args[1:])

        if self.on_input:
            return self.module.register_forward_pre_hook(Hook(before))
        at_site = partial(self.features.edited, changed) if self.features else changed
        hook = SiteHook(self.name, self.module, at_site) if self.weight is None else None
        after = Hook(hook or (lambda _, x: changed(x)))
        return self.module.register_forward_hook(after, prepend=self.first)

    def _require_fitting(self, x: Tensor) -> None:
        last = x.shape[-len(self.shape) :]
        if len(last) < len(self.shape) or any(
            abs(n) > 1 and n != m for n, m in zip(self.shape, last, strict=True)
        ):
            raise ValueError(
                f"{self.name!r} has shape {list(x.shape)} here, but {math.prod(self.shape)} units "
                "were found there. Use the model that they were found in."
            )


def tap_at(host: Host, site: str, shape: Sequence[int], known: KnownFeatures | None = None) -> Tap:
    """The tap of a site's own units or its features, for which one value each has this shape."""
    features = known.checked() if known else None
    return Tap(site, editable_sites(host, site)[site], tuple(shape), features=features)


def tap_of(host: Host, weight: Weight, side: Side) -> Tap:
    """Where to hook one side of a weight."""
    owner, attribute = weight.owners[0]
    beside = partial(Tap, weight.name, weight=weight, side=side)
    if is_linear(owner) or isinstance(owner, CONVOLUTIONS):
        shape = (-1, *[1] * len(getattr(owner, "kernel_size", ())))
        owner = weight.adapter.layer if weight.adapter else owner
        if side == "input" and (wrapper := bridge_around(host, owner)) is not None:
            return beside(wrapper.hook_in, shape)  # so that run_with_cache sees the change
        # In compatibility mode, a gated MLP multiplies by its layers' weights itself.
        if host.processing() and ".mlp." in weight.name and (wrapper := bridge_around(host, owner)):
            return beside(wrapper.hook_out, shape)
        return beside(owner, shape, side == "input")
    children = dict(owner.named_children())
    for point in _HOOK_POINTS.get((attribute.lstrip("_"), side), ()):
        if point in children:
            return beside(children[point], (-1,) * (weight.parameter.ndim - 1))
    if attribute in ("W_O", "W_out") and side == "output":
        return beside(owner)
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

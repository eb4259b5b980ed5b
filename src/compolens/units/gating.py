"""Scaling whole rows or columns of a weight by scaling its layer's outputs or inputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from compolens.core.names import brief
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.naming import CONVOLUTIONS, Weight, reading_as
from compolens.hosts.weights.neuron_layers import input_axis, is_linear

Transforms = dict[Weight, Callable[[Tensor], Tensor]]


@dataclass(frozen=True, eq=False)
class Gating:
    """A weight's transform that needs no weight: a factor for each index along one axis."""

    axis: int
    gates: Callable[[], Shaped[Tensor, " unit"]]

    def __call__(self, weight: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """The same on the weight's values, for those who read them."""
        return _scaled(weight, self.gates().view(-1, *[1] * (weight.ndim - 1 - self.axis)))


def gating_of(weight: Weight, varying: list[int], gates: Callable[[], Tensor]) -> Gating:
    """For gates that vary along these axes of a weight. Refuses what activations cannot show."""
    (layer, attribute), *tied = weight.owners
    convolves = isinstance(layer, CONVOLUTIONS) and not layer.transposed
    axes = [0, 1] if is_linear(layer) or (convolves and layer.groups == 1) else [0] * convolves
    if tied or attribute != "weight" or len(varying) > 1 or not set(varying or [0]) <= set(axes):
        raise ValueError(
            f"{weight.name!r} is {weight.kind}, so it cannot be masked entry by entry. Only whole "
            "heads and neurons of linear layers and convolutions can. Use granularity='head' or "
            "'neuron', or load the model whole, in float32 or bfloat16."
        )
    return Gating(varying[0] if varying else 0, gates)


def gated_output(output: Tensor, bias: Tensor | None, gates: Tensor) -> Tensor:
    """A layer's output, had its weight been gated. The gates have its units' axis first."""
    if bias is None:
        return _scaled(output, gates)
    bias = bias.to(output.dtype).view(-1, *gates.shape[1:])
    if gates.dtype == torch.bool:
        return output.where(gates, bias)
    return torch.lerp(bias, output, gates.to(output.dtype))


def changing(host: Host, transforms: Transforms) -> AbstractContextManager[None]:
    """`reading_as`, where each weight that is no plain tensor has a `Gating`."""
    gated: Any = {weight: own for weight, own in transforms.items() if weight.kind}
    return _gating(host, transforms, gated) if gated else reading_as(host, transforms)


@contextmanager
def _gating(host: Host, transforms: Transforms, gated: dict[Weight, Gating]) -> Iterator[None]:
    called: set[nn.Module] = set()

    def in_effect(weight: Weight) -> Tensor | None:
        """The gates, shaped for the layer's activations, unless `unmasked` has paused them."""
        called.add(weight.owners[0][0])
        if gated[weight] not in weight.transforms:
            return None
        return gated[weight].gates().view(-1, *[1] * (weight.parameter.ndim - 2))

    def on_input(weight: Weight, usual: Callable[..., Any], x: Tensor, *args: Any) -> Any:
        return usual(x if (gates := in_effect(weight)) is None else _scaled(x, gates), *args)

    def on_output(weight: Weight, _: Any, output: Tensor) -> Tensor:
        if (gates := in_effect(weight)) is None:
            return output
        return gated_output(output, weight.bias(), gates.to(output.device))

    def witness(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = usual(*args, **kwargs)
        called.add(host.module)
        return output

    layers = {weight: weight.owners[0][0] for weight in gated}
    inputs = {weight for weight in gated if gated[weight].axis == input_axis(weight)}
    changes = [overrides.around_forward(layers[w], partial(on_input, w)) for w in inputs]
    # The gates are part of what the layer gives, so they come before any edit of its output.
    hooks = (
        layers[weight].register_forward_hook(Hook(partial(on_output, weight)), prepend=True)
        for weight in gated.keys() - inputs
    )
    changes.append(overrides.around_calls(host.module, witness))
    with reading_as(host, transforms), overrides.overriding(changes), attached(hooks):
        yield
    if called and (missed := [w for w in gated if layers[w] not in called]):
        raise ValueError(
            f"The model ran without calling the layers of {brief([w.name for w in missed], 3)}, so "
            f"their units were not removed: a weight that is {missed[0].kind} is masked only in "
            "its layer's own call. Leave these weights out, or load the model whole."
        )


def _scaled(x: Tensor, gates: Tensor) -> Tensor:
    gates = gates.to(x.device)
    return x.where(gates, 0) if gates.dtype == torch.bool else x * gates.to(x.dtype)

"""Masked attention heads that give their mean output instead of zero (Wang et al., 2022).

The part of the output projection that a mask removes, times that projection's mean input, is added
back to its output. This also holds for the soft masks of a search.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.hook import Hook
from compolens.hosts.open_blocks import Block, open_on, opened
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.layouts import attention_weights, stores_input_first
from compolens.hosts.weights.naming import Weight, layer_weights, unmasked, watching
from compolens.hosts.weights.neuron_layers import is_linear
from compolens.units.calls import Call, tracking
from compolens.units.hooks import hooked
from compolens.units.means import ONE_LENGTH, Mean, Means
from compolens.units.taps import Values, bridge_around, tap_of

AT_MEAN = "masked heads at their mean"


@contextmanager
def heads_at_mean(
    model: Any,
    data: Any,
    *,
    by_position: bool = False,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Iterator[None]:
    """A block in which a masked attention head gives its mean output, not zero.

    It holds for `only`, `ablated` and a search alike, and changes nothing while no mask is open.
    Where two such blocks are open, the inner one's means are used.

    Args:
        model: A model of any host.
        data: Batches or single examples. The mean is the whole model's, over all their
            tokens but padding.
        by_position: Take a mean for each position. Use it for prompts from a template, where heads
            also tell the model which slot it is in. All inputs must then have one length.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Seeds whatever the loader or the model draws.
        progress: Whether to show a bar.

    Examples:
        >>> with cl.heads_at_mean(model, batches), circuit.only(model):
        ...     logits = model(tokens)
    """
    host, batches = host_of(model), Batches(data, batch_size)
    weights = layer_weights(host)
    parts = attention_weights(host, weights)
    layers = [
        _Projection(host, weights[name], part.n_heads)
        for name, part in parts.items()
        if part.role == "output"
    ]
    if not layers:
        raise ValueError("heads_at_mean found no attention layer in this model. Leave it out.")
    bar = tqdm(batches, "Reading", batches.count, leave=False, disable=not progress)
    with frozen(host, seed), torch.no_grad(), unmasked(model), host.changeable(), bar:
        means = _mean_inputs(host, layers, bar, forward, by_position)
    owners = {layer.weight.name: layer.owner for layer in layers}
    description = AT_MEAN + (" for each position" if by_position else "")
    block = _MeansBlock(description, owners.values(), list(means.values()))

    def shift(layer: _Projection, by_head: bool, _: Any, output: Tensor) -> Tensor:
        if not layer.weight.masked or _innermost([layer.owner]) is not block:
            return output
        mean, call = means[layer], calls.get(layer.weight.name, Call())
        if by_position:
            left_padded = call.real is not None and not call.real[:, 0].all()
            if output.shape[1] != len(mean) or call.past or left_padded:
                raise ValueError(f"The means are for {len(mean)} positions. {ONE_LENGTH}")
        return output + layer.removed_output(mean, by_head).to(output)

    # They come before any edit of the same output, since they are part of what the layer gives.
    handles = (
        module.register_forward_hook(Hook(partial(shift, layer, by_head)), prepend=True)
        for layer in layers
        for module, by_head in layer.outputs()
    )
    with (
        host.changeable(),
        tracking(host, owners if by_position else {}) as calls,
        attached(handles),
        opened(block),
    ):
        yield


def requiring_means(host: Host, masked: Collection[str]) -> AbstractContextManager[None]:
    """A block in which the model refuses to run these weights' heads outside `heads_at_mean`."""
    weights = layer_weights(host)

    def checked(owner: nn.Module) -> None:
        if not _innermost([owner]):
            raise ValueError(
                "This subnetwork was found inside compolens.heads_at_mean, so open that block too. "
                "To use zeros all the same, take subnetwork.with_ablation('zero')."
            )

    parts = attention_weights(host, weights).items()
    outputs = [weights[name] for name, part in parts if name in masked and part.role == "output"]
    return watching(host, {w: partial(checked, w.owners[0][0]) for w in outputs})


def ablation_of(host: Host, masked: Collection[str]) -> str:
    """What masking these weights does now: `"zero"`, `"mean"`, or `"mean and zero"`."""
    weights = layer_weights(host)
    parts = attention_weights(host, weights)
    at_mean = {
        parts[name].layer
        for name in masked
        if name in parts
        and parts[name].role == "output"
        and _innermost([weights[name].owners[0][0]])
    }
    if not at_mean:
        return "zero"
    covered = all(name in parts and parts[name].layer in at_mean for name in masked)
    return "mean" if covered else "mean and zero"


class _MeansBlock(Block):
    """An open `heads_at_mean`."""


def _innermost(modules: list[nn.Module]) -> Block | None:
    return next((b for b in reversed(open_on(modules)) if isinstance(b, _MeansBlock)), None)


class _Projection:
    """The output projection of one attention layer."""

    def __init__(self, host: Host, weight: Weight, n_heads: int) -> None:
        self.weight, self._n_heads = weight, n_heads
        self.owner, attribute = weight.owners[0]
        self._bridge = _attention_bridge(host, self.owner)
        if not (is_linear(self.owner) or attribute == "W_O"):
            raise ValueError(
                f"heads_at_mean needs a linear layer, but {weight.name!r} is held by a "
                f"{type(self.owner).__name__}. Leave it out, so that masked heads give zero."
            )

    def outputs(self) -> list[tuple[nn.Module, bool]]:
        """The modules that may give its output, and whether each gives it head by head.

        With `use_attn_result`, a bridge multiplies by the weight itself and skips the layer.
        """
        return [(self.owner, False), *([(self._bridge.hook_result, True)] if self._bridge else [])]

    def removed_output(self, mean: Mean, by_head: bool) -> Float[Tensor, "*position_and_head out"]:
        """What the masked entries would give for the mean input."""
        removed = self.weight.merged(masked=False) - self.weight.merged()
        removed = (
            removed.flatten(0, -2) if stores_input_first(*self.weight.owners[0]) else removed.T
        )
        if not by_head:
            return mean.to(removed) @ removed
        heads = (self._n_heads, -1)
        parts = mean.to(removed).unflatten(-1, heads), removed.unflatten(0, heads)
        scale = getattr(self._bridge, "_result_contribution_scale", 1.0)
        return scale * torch.einsum("...hd,hdm->...hm", *parts)


def _attention_bridge(host: Host, projection: nn.Module) -> Any:
    """On a `TransformerBridge`, the attention layer that has this output projection."""
    wrapper = bridge_around(host, projection)
    parents = (
        m for m in host.modules() if wrapper and dict(m.named_children()).get("o") is wrapper
    )
    return next(parents, None)


def _mean_inputs(
    host: Host, layers: list[_Projection], batches: Any, forward: Forward | None, by_position: bool
) -> dict[_Projection, Mean]:
    taps = {layer.weight.name: tap_of(host, layer.weight, "input") for layer in layers}
    means = Means(taps, by_position=by_position)

    def add(name: str, values: Values, call: Call) -> None:
        real = batch.real_at(name)  # the user's forward= may not pass the mask on
        means.add(name, values, call if real is None else Call(real=real))

    with hooked(host, taps, add):
        for given in batches:
            (batch := Batch(host, given)).run(forward)
    return dict(zip(layers, means.result().values(), strict=True))

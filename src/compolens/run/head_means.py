"""Masked attention heads that give their mean output instead of zero (Wang et al., 2022)."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import Block, open_on, opened
from compolens.hosts.weights.layouts import attention_weights
from compolens.hosts.weights.naming import layer_weights, watching
from compolens.run.patches import means_over
from compolens.units.calls import Call
from compolens.units.hooks import Taps, hooked
from compolens.units.masked_inputs import keeping_adapters, masked_inputs
from compolens.units.means import ONE_LENGTH
from compolens.units.patch import patch
from compolens.units.taps import Values, tap_of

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
    heads = {name: part.n_heads for name, part in parts.items() if part.role == "output"}
    if not heads:
        raise ValueError("heads_at_mean found no attention layer in this model. Leave it out.")
    units = {u.key: u for name in heads for u in masked_inputs(host, weights[name], heads[name])}
    inputs = {name: tap_of(host, weights[name], "input") for name in heads}
    with tqdm(batches, "Reading", batches.count, leave=False, disable=not progress) as bar:
        means = means_over(host, inputs, bar, forward, by_position=by_position, seed=seed)
    description = AT_MEAN + (" for each position" if by_position else "")
    block = _MeansBlock(description, [tap.owner for tap in inputs.values()], list(means.values()))

    def at_mean(key: str, x: Values, call: Call) -> Values | None:
        weight = units[key].weight
        if not weight.masked or _innermost([weight.owners[0][0]]) is not block:
            return None
        mean = means[weight.name]
        if by_position and (x.shape[1] != len(mean) or call.past or _left_padded(call)):
            raise ValueError(f"The means are for {len(mean)} positions. {ONE_LENGTH}")
        return patch(x, mean, units=units[key])

    taps = {key: own.tap for key, own in units.items()}
    with (
        keeping_adapters(map(weights.__getitem__, heads)),
        hooked(host, taps, at_mean),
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


def require_no_rival_means(host: Host, taps: Taps) -> None:
    """Refuse to set heads to zeros or to other means where a `heads_at_mean` seems meant for them.

    It is not, if it serves a mask that is open.
    """
    if _innermost([tap.owner for tap in taps.values()]) and not any(
        weight.masked for weight in layer_weights(host).values()
    ):
        raise ValueError(
            "heads_at_mean acts on masks that hold for all tokens, and this call would set heads "
            "to other values. Close that block, and pass ablation='mean'."
        )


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


def _left_padded(call: Call) -> bool:
    return call.real is not None and not call.real[:, 0].all()

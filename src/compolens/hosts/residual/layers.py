"""The parts of each block that read the residual stream and write to it.

Weights are known by name. Norms are known by the values that go through them in one pass.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from compolens.core.data.batches import leaves
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.residual.norms import Norm
from compolens.hosts.residual.projections import Projection
from compolens.hosts.sites.blocks import block_outputs, block_projections
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.layouts import attention_weights
from compolens.hosts.weights.naming import Weight, maskable_weights
from compolens.hosts.weights.neuron_layers import mlp_layers

_NORM = re.compile(r"Norm|LayerScale")


@dataclass(frozen=True, eq=False)
class Sublayer:
    """A block's attention, or its MLP.

    Attributes:
        entries: The modules that are called on the normalized stream.
        output: The weight that gives its result.
        norm: Through which it reads the stream.
        after: A norm or a scale between its result and the stream.
    """

    entries: list[nn.Module]
    output: Weight
    norm: Norm
    after: Norm | None


@dataclass(frozen=True, eq=False)
class Layer:
    """One block.

    Attributes:
        site: That of its output.
        parallel: Whether its MLP reads the stream as its attention does.
    """

    name: str
    site: str
    module: nn.Module
    heads: int
    projections: list[Projection]
    attention: Sublayer
    mlp: Sublayer
    parallel: bool


class _Call(NamedTuple):
    inputs: list[Tensor]
    output: Tensor


def refuse(host: Host, cause: str) -> NoReturn:
    """Say why this model has no edges."""
    raise ValueError(
        f"Edges need a residual stream that is the sum of what the heads and MLPs write, and "
        f"that they read through a norm. In this {type(host.module).__name__}, {cause}. Use "
        "granularity='head' or 'residual'."
    )


def layers_of(host: Host, run: Callable[[], Any]) -> list[Layer]:
    """The model's blocks, as far as `run()` shows them. Whether they add up is not checked here."""
    if host.encoder_decoder or not (sites := block_outputs(host)):
        refuse(host, f"there {'are two lists' if host.encoder_decoder else 'is no list'} of blocks")
    try:
        outputs = [block_projections(host, part) for part in ("attention", "mlp")]
    except ValueError as error:
        refuse(host, str(error).partition(". Use")[0])
    weights = {name: w for name, w in maskable_weights(host).items() if w.adapts is None}
    parts, feeders = attention_weights(host, weights), mlp_layers(weights)
    calls = _calls(host, run, [_at(host, s.removesuffix(".hook_resid_post")) for s in sites])
    layers = []
    for site, mixed, last in zip(sites, *outputs, strict=True):
        name, own = site.removesuffix(".hook_resid_post"), parts[mixed.name]
        if calls.keys().isdisjoint(_at(host, name.rpartition(".")[0]).modules()):
            continue  # a whole list that never runs, such as a vision tower on text
        given = [n for n, part in parts.items() if part.layer == own.layer and n != mixed.name]
        projections = [p for n in given if (p := Projection.of(weights[n], parts[n]))]
        if sorted(r for p in projections for r in p.readers) != list(range(3 * own.n_heads)):
            refuse(host, f"the heads of {own.layer!r} cannot each be given their own q, k and v")
        block, feeding = _at(host, name), [weights[n] for n in feeders[last.name]]
        if len(paths := {_parent(w) for w in (*feeding, last)}) == 1 and paths != {name}:
            entries, end = [_at(host, _parent(last))], _at(host, _parent(last))
        else:
            entries, end = [weight.owners[0][0] for weight in feeding], last.owners[0][0]
        sublayer, layer = partial(_sublayer, host, calls, name), _at(host, own.layer)
        attention, mlp = sublayer([layer], layer, mixed), sublayer(entries, end, last)
        if attention.after and attention.after.module is mlp.norm.module:
            attention = replace(attention, after=None)  # BLOOM's attention adds the stream itself
        parallel = _same(*(calls[s.norm.module].inputs[0] for s in (attention, mlp)))
        layers.append(Layer(name, site, block, own.n_heads, projections, attention, mlp, parallel))
    if not layers:
        refuse(host, "no block is called")
    if len({layer.heads for layer in layers}) > 1:
        refuse(host, "the blocks differ in their numbers of heads")
    return layers


def _sublayer(
    host: Host,
    calls: dict[nn.Module, _Call],
    block: str,
    entries: list[nn.Module],
    end: nn.Module,
    output: Weight,
) -> Sublayer:
    if not entries or any(module not in calls for module in (*entries, end)):
        refuse(host, f"the layer of {output.name!r} is never called")
    inside = set(_at(host, block).modules()) - {m for entry in entries for m in entry.modules()}
    norms = [
        (module, call)
        for module, call in reversed(calls.items())  # a wrapper ends after what it wraps
        if module in inside and _NORM.search(type(module).__name__) and call.inputs
    ]
    given, earlier = calls[entries[0]].inputs, list(calls)[: list(calls).index(entries[0])]
    before = [(m, c) for m, c in norms if m in earlier and any(_same(c.output, x) for x in given)]
    # The two norms of a parallel block give equal values if they are untrained, or folded.
    before.sort(key=lambda found: all(found[1].output.data_ptr() != x.data_ptr() for x in given))
    after = [(m, c) for m, c in norms if _same(c.inputs[0], calls[end].output)]
    if not before:
        refuse(host, f"no norm of {block!r} comes just before the layer of {output.name!r}")
    first, last = (
        found and Norm.of(found[0][0], found[0][1].inputs[0]) for found in (before, after)
    )
    assert first
    return Sublayer(entries, output, first, last or None)


def _calls(host: Host, run: Callable[[], Any], blocks: list[nn.Module]) -> dict[nn.Module, _Call]:
    """The first call of each module in these blocks, in the order in which they end."""
    calls: dict[nn.Module, _Call] = {}

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if module in calls and module in blocks:
            refuse(host, "a block runs more than once in a pass")
        if (result := next(_floats(output), None)) is not None:
            calls.setdefault(module, _Call(list(_floats([args, kwargs])), result))

    modules = [module for block in dict.fromkeys(blocks) for module in block.modules()]
    hooks = (m.register_forward_hook(Hook(partial(note, m)), with_kwargs=True) for m in modules)
    with host.changeable(), attached(hooks):
        run()
    return calls


def _floats(nested: Any) -> Iterator[Tensor]:
    return (x for x in leaves(nested) if isinstance(x, Tensor) and x.is_floating_point())


def _same(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and torch.equal(a.flatten(), b.flatten().to(a))


def _parent(weight: Weight) -> str:
    return weight.path.removesuffix(".weight").rpartition(".")[0]


def _at(host: Host, path: str) -> nn.Module:
    return reduce(getattr, filter(None, path.split(".")), host.module)

"""The blocks of a model, as sites."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile

from torch import nn

from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.layouts import attention_weights
from compolens.hosts.weights.naming import Weight, layer_weights
from compolens.hosts.weights.neuron_layers import mlp_layers

_AFTER_BLOCK = re.compile(r"(\w*blocks|encoder|decoder)\.\d+\.hook_resid_post")


def block_outputs(host: Host) -> list[str]:
    """The sites after the repeated blocks of a transformer or a ResNet; otherwise none."""
    sites = host.sites()
    if named := [name for name in sites if _AFTER_BLOCK.fullmatch(name)]:
        return named
    blocks = set(_blocks(host.module))
    return [name for name, module in sites.items() if module in blocks]


def from_first_block_with(host: Host, sites: Iterable[nn.Module | None]) -> list[nn.Module]:
    """All modules but those of the blocks that come before every one of these."""
    before, left = set[nn.Module](), set(sites)
    blocks = [set(block.modules()) for block in _blocks(host.module)]
    if left <= set().union(*blocks):
        before = before.union(*takewhile(left.isdisjoint, blocks))
    return [module for module in host.modules() if module not in before]


def block_projections(host: Host, part: str) -> list[Weight]:
    """For each block, the weight by which its `"attention"` or its `"mlp"` writes its result."""
    weights = {name: w for name, w in layer_weights(host).items() if w.adapts is None}
    outputs = [
        name for name, own in attention_weights(host, weights).items() if own.role == "output"
    ]
    last = list(mlp_layers(weights)) if part == "mlp" else outputs
    found = []
    for block in (site.removesuffix(".hook_resid_post") for site in block_outputs(host)):
        inside = [name for name in weights if name.startswith(f"{block}.")]
        own = [name for name in inside if name in last]
        if len(own) != 1 or (part == "mlp" and any("expert" in name for name in inside)):
            raise ValueError(
                f"{block!r} has no single {part} layer that we can find: it has none, several, or "
                "a mixture of experts. Use granularity='residual'."
            )
        found.append(weights[own[0]])
    return found


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that hold nothing but blocks."""
    members = list(module.children())
    if not (_is_list(module) and members and all(map(_is_block, members))):
        for member in members:
            yield from _blocks(member)
        return
    for member in members:
        is_stage = _is_list(member) or "Stage" in type(member).__name__
        yield from (is_stage and list(_blocks(member))) or [member]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_block(module: nn.Module) -> bool:
    return sum(parameter.ndim > 1 for parameter in module.parameters()) > 1

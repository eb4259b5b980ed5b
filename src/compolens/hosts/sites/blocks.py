"""The blocks of a model, as sites."""

import re
from collections.abc import Iterator

from torch import nn

from compolens.hosts.adapters.base import Host

_AFTER_BLOCK = re.compile(r"(\w*blocks|encoder|decoder)\.\d+\.hook_resid_post")


def block_outputs(host: Host) -> list[str]:
    """The sites after the repeated blocks of a transformer or a ResNet; otherwise none."""
    sites = host.sites()
    if named := [name for name in sites if _AFTER_BLOCK.fullmatch(name)]:
        return named
    blocks = set(_blocks(host.module))
    return [name for name, module in sites.items() if module in blocks]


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

"""The sites at which the test works."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core import names
from compolens.core.data.batches import leaves
from compolens.hosts.adapters.base import Host, main_output
from compolens.hosts.hook import Hook
from compolens.hosts.sites.blocks import block_outputs
from compolens.hosts.sites.editing import editable_sites, require_once
from compolens.hosts.sites.hooks import attached

# The modules of torch.nn whose layers belong to the layer before them.
_FOLLOWERS = ("activation", "batchnorm", "dropout", "flatten", "normalization")


def chosen_sites(host: Host, patterns: names.Patterns | None, run: Callable[[], Any]) -> list[str]:
    """In the order in which they fire. The last block is always one, as the verdict needs it."""
    modules = host.sites()
    asked = [] if patterns is None else list(editable_sites(host, patterns))
    blocks = [s for s in block_outputs(host) if not host.encoder_decoder or host.on_decoder(s)]
    candidates = blocks or _outer_layers(modules)
    fired: list[str] = []
    outputs: dict[str, Tensor] = {}

    def note(site: str, _: Any, output: Any) -> None:
        fired.append(site)
        if isinstance(x := next(iter(leaves(output)), None), Tensor) and x.is_floating_point():
            outputs[site] = x

    watched = dict.fromkeys([*candidates, *asked])
    hooks = (modules[site].register_forward_hook(Hook(partial(note, site))) for site in watched)
    with host.changeable(), attached(hooks):
        result = main_output(run())
    require_once({site: fired.count(site) for site in asked})
    usual = [s for s in fired if s in candidates and s in outputs and fired.count(s) == 1]
    if not blocks:
        layers, usual = usual, _hidden(usual, modules)
        if layers and outputs[layers[-1]].shape == result.shape:  # that is the model's readout
            reads_out = _has_matrix(modules[layers[-1]]) or _follows(modules[layers[-1]])
            usual = usual[:-1] if reads_out or torch.equal(outputs[layers[-1]], result) else usual
    if not (asked or usual):
        raise ValueError(
            "This model has no blocks or hidden layers that run once. Name some of "
            "compolens.sites(model) with sites=."
        )
    if not (asked and usual):
        return sorted(asked or usual, key=fired.index)
    asked, last = sorted(asked, key=fired.index), usual[-1]
    between = fired[fired.index(asked[-1]) + 1 : fired.index(last) + 1]
    is_later = not all(_follows(modules[site]) for site in between)
    differs = asked[-1] not in outputs or not torch.equal(outputs[asked[-1]], outputs[last])
    return [*asked, last] if is_later and differs else asked


def _outer_layers(modules: Mapping[str, nn.Module]) -> list[str]:
    """The sites that lie in no other, where a `Sequential` stands for its members."""
    whole = {name for name, module in modules.items() if not isinstance(module, nn.Sequential)}

    def is_outer(name: str) -> bool:
        parents = itertools.accumulate(name.split(".")[:-1], "{}.{}".format)
        return whole.isdisjoint(parents)

    return [name for name in modules if name in whole and is_outer(name)]


def _hidden(layers: list[str], modules: Mapping[str, nn.Module]) -> list[str]:
    """Each layer after its norm and its activation function."""
    layers = list(itertools.dropwhile(lambda site: _follows(modules[site]), layers))
    pairs = itertools.zip_longest(layers, layers[1:])
    return [site for site, after in pairs if not (after and _follows(modules[after]))]


def _follows(module: nn.Module) -> bool:
    folder, _, file = type(module).__module__.rpartition(".")
    return folder == "torch.nn.modules" and file in _FOLLOWERS and not _has_matrix(module)


def _has_matrix(module: nn.Module) -> bool:
    return any(x.ndim > 1 for x in (*module.parameters(), *module.buffers()))

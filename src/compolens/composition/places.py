"""The sites at which the test works."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core import names
from compolens.core.data.batches import leaves
from compolens.hosts.adapters.base import Host, main_output
from compolens.hosts.hook import Hook
from compolens.hosts.libraries import from_library
from compolens.hosts.sites.blocks import block_outputs
from compolens.hosts.sites.editing import editable_sites, require_once
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.neuron_layers import is_linear
from compolens.units.taps import Tap

# The modules of torch.nn whose layers belong to the layer before them.
_FOLLOWERS = ("activation", "batchnorm", "dropout", "flatten", "normalization")


class Places:
    """What one pass shows of a model's layers.

    Attributes:
        sites: In the order in which they fire. The last block is always one: the verdict needs it.
        outputs: Each one's in that pass.
        has_blocks: False for a plain network.
        head: The input of the model's last linear layer, if more than a norm leads there from the
            last site. Parts may still be merged on that way.
    """

    def __init__(self, host: Host, patterns: names.Patterns | None, run: Callable[[], Any]) -> None:
        self._host, self._named = host, host.sites()
        asked = [] if patterns is None else list(editable_sites(host, patterns))
        blocks = [s for s in block_outputs(host) if not host.encoder_decoder or host.on_decoder(s)]
        candidates, self.has_blocks = blocks or _outer_layers(self._named), bool(blocks)
        self._watch(list(dict.fromkeys([*candidates, *asked])), run)
        fired = self._fired
        require_once({site: fired.count(site) for site in asked})
        usual = [s for s in fired if s in candidates and s in self.outputs and fired.count(s) == 1]
        usual = usual if blocks else self._hidden(usual)
        self.sites = sorted(asked, key=fired.index) or usual
        if not self.sites:
            raise ValueError(
                "This model has no blocks or hidden layers that run once. Name some of "
                "compolens.sites(model) with sites=."
            )
        if asked and usual and fired.index(usual[-1]) > fired.index(self.sites[-1]):
            self.sites += [] if self._gives(self.sites[-1], self.outputs[usual[-1]]) else usual[-1:]
        self.head = self._head()

    def _watch(self, sites: list[str], run: Callable[[], Any]) -> None:
        self.outputs: dict[str, Tensor] = {}
        self._fired: list[str] = []
        self._layers: list[tuple[int, nn.Module]] = []  # each with the count of sites before it
        self._last_input = torch.zeros(0, device="cpu")

        def at_site(site: str, _: Any, output: Any) -> None:
            self._fired.append(site)
            if isinstance(x := next(iter(leaves(output)), None), Tensor) and x.is_floating_point():
                self.outputs[site] = x.clone()

        def at_layer(module: nn.Module, args: Any) -> None:
            self._layers.append((len(self._fired), module))
            if is_linear(module) and args:
                self._last_input = args[0].clone()

        def hooks() -> Iterator[Any]:
            for site in sites:
                yield self._named[site].register_forward_hook(Hook(partial(at_site, site)))
            for module in self._host.modules():
                if is_linear(module) or "activation" in type(module).__module__:
                    yield module.register_forward_pre_hook(Hook(partial(at_layer, module)))

        with self._host.changeable(), attached(hooks()):
            self._result = main_output(run())

    def _hidden(self, layers: list[str]) -> list[str]:
        """Each layer after its norm and its activation function, but not the model's readout."""
        follows = {site: _follows(self._named[site]) for site in layers}
        layers = list(itertools.dropwhile(follows.__getitem__, layers))
        pairs = itertools.zip_longest(layers, layers[1:])
        hidden = [site for site, after in pairs if not follows.get(after)]
        if hidden and self.outputs[last := hidden[-1]].shape == self._result.shape:
            computes = follows[last] or _has_matrix(self._named[last])
            return hidden[:-1] if computes or self._gives(last, self._result) else hidden
        return hidden

    def _head(self) -> Tap | None:
        site = self.sites[-1]
        later = [module for count, module in self._layers if count > self._fired.index(site)]
        head = next(filter(is_linear, reversed(later)), None)
        if head is None or sum(module is head for _, module in self._layers) > 1:
            return None
        only_a_norm = self.has_blocks and later[0] is head and from_library(self._host.module)
        if only_a_norm or self._gives(site, self._last_input):
            return None
        path = next((name for name, m in self._host.module.named_modules() if m is head), "head")
        return Tap(f"input of {path.replace('._original_component', '')}", head, on_input=True)

    def _gives(self, site: str, x: Tensor) -> bool:
        own = self.outputs.get(site)
        return own is not None and torch.equal(own.flatten(), x.flatten().to(own))


def _outer_layers(modules: Mapping[str, nn.Module]) -> list[str]:
    """The sites that lie in no other, where a `Sequential` stands for its members."""
    whole = {name for name, module in modules.items() if not isinstance(module, nn.Sequential)}

    def is_outer(name: str) -> bool:
        parents = itertools.accumulate(name.split(".")[:-1], "{}.{}".format)
        return whole.isdisjoint(parents)

    return [name for name in modules if name in whole and is_outer(name)]


def _follows(module: nn.Module) -> bool:
    folder, _, file = type(module).__module__.rpartition(".")
    return folder == "torch.nn.modules" and file in _FOLLOWERS and not _has_matrix(module)


def _has_matrix(module: nn.Module) -> bool:
    return any(x.ndim > 1 for x in (*module.parameters(), *module.buffers()))

"""Replaying a model's passes from graphs, where Python would start kernels slower than they run.

A graph repeats the kernels of one pass and none of its Python. So only known code is captured: our
own losses and metrics, on models that consist of library classes and have no hooks. Each graph must
also reproduce an ordinary pass before it is used.
"""

import logging
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import cloned, is_plain, leaves, to_device
from compolens.core.nested import map_leaves
from compolens.core.runtime.graphs import GRAPHS, Replay
from compolens.core.runtime.torch_internals import has_backward_hooks, has_global_hooks, hook_tables
from compolens.hosts.adapters.base import Host
from compolens.hosts.libraries import from_library, is_patched
from compolens.hosts.members import snapshot
from compolens.hosts.open_blocks import open_on
from compolens.run.ready import about

PAYS_FROM = 12  # passes. Capturing and checking a graph takes about as long as that many save.

_SAMPLE = 2**12  # the entries of each output that are compared
_log = logging.getLogger("compolens")


def as_tensors(function: Callable[..., Any], batch: Batch) -> Any:
    """The batch as tensors on the model's device, if `function` can be replayed on it."""
    known = about(function)
    if not (known and known.tensors) or (read := known.tensors(batch)) is None:
        return None
    fixed = all(isinstance(leaf, Tensor) or is_plain(leaf) for leaf in leaves(read))
    return to_device(read, batch.host.device) if fixed else None


def signature(inputs: Any) -> str:
    """Equal for inputs that differ only in the values of their tensors."""
    return repr(map_leaves(lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x, inputs))


class _Graph(NamedTuple):
    replay: Replay
    inputs: list[Tensor]
    outputs: Any


class Replays:
    """The graphs of one model. Make it before any hooks or overrides of ours are in place.

    Attributes:
        possible: False for a model that cannot be replayed, and from the first failure on.
        capturing: Whether the caller runs inside a capture, where it must not wait for the device.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._device = host, host.device
        wanted = os.environ.get("COMPOLENS_GRAPHS") == "1"  # see docs/scale.md for why it is off
        self.possible = wanted and self._device.type in GRAPHS and is_known(host)
        self.capturing = False
        self._graphs: dict[Hashable, _Graph] = {}
        self._backend: Any = None
        self._state: Any = None
        self._held: list[Tensor] = []

    def run(
        self, name: Hashable, function: Callable[..., Any], inputs: Any, given: Any = None
    ) -> Any:
        """`function(*inputs)` from a graph, or `None` if the caller must run it the usual way.

        The outputs hold until the next call. The function must have no other effect that matters,
        and all else that it reads must keep its address.

        Args:
            name: Tells the function from others.
            function: Returns a tuple. Each of its items is compared as a whole.
            inputs: Nested tensors and plain values. Each `signature` gets a graph.
            given: What the inputs were made from, for the pass that a new graph is compared with.
        """
        if not self.possible:
            return None
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (name, signature(inputs), torch.is_grad_enabled(), autocast)
        if graph := self._graphs.get(key):
            for place, tensor in zip(graph.inputs, _tensors(inputs), strict=True):
                place.copy_(tensor)
            graph.replay()
            return graph.outputs
        try:
            self._graphs[key] = self._captured(function, inputs, given or inputs, bool(autocast))
        except Exception as error:  # a fault of the user's will show again in the usual pass
            self._give_up(f"{type(error).__name__}: {error}")
            return None
        return self._graphs[key].outputs

    def still_valid(self) -> bool:
        """Whether the model is as it was captured. Ask after any code of the user's has run."""
        if self._graphs and self._snapshot()[0] != self._state:
            self._give_up("the model has changed")
        return self.possible

    def _captured(
        self, function: Callable[..., Any], inputs: Any, given: Any, autocast: bool
    ) -> _Graph:
        self._backend = self._backend or GRAPHS[self._device.type](self._device)
        with self._backend.rehearsing():
            expected = [_sample(part) for part in function(*given)]
        if not self._graphs:
            self._state, held = self._snapshot()
            self._held = [tensor.detach() for tensor in held]  # or a replay might read freed memory
        own, self.capturing = cloned(inputs), True
        try:
            replay, outputs = self._backend.capture(lambda: function(*own))
        finally:
            self.capturing = False
        replay()
        # In a capture, transformers skips checks by which it picks faster attention kernels.
        half = autocast or any(t.is_floating_point() and t.element_size() < 4 for t in self._held)
        for ours, usual in zip(map(_sample, outputs), expected, strict=True):
            if not (ours - usual).norm() <= (0.1 if half else 0.002) * usual.norm():
                raise ValueError(f"it is off by {(ours - usual).norm() / usual.norm():.2g}")
        return _Graph(replay, _tensors(own), outputs)

    def _snapshot(self) -> tuple[Any, list[Tensor]]:
        modules = self._host.modules()
        state, tensors = snapshot(modules, self._host.scratch)
        hooks = [len(table) for module in modules for table in hook_tables(module)]
        addresses = [tensor.data_ptr() for tensor in tensors]
        return (modules, state, addresses, hooks, has_global_hooks(), open_on(modules)), tensors

    def _give_up(self, reason: str) -> None:
        _log.info("This model runs without CUDA graphs: %s", reason)
        self.possible, self._backend, self._held = False, None, []
        self._graphs.clear()


class Fixed(dict[str, Tensor]):
    """Tensors that keep their addresses, so that graphs can read and write them."""

    def put(self, name: str, value: Tensor) -> Tensor:
        """The tensor of this name, now holding `value`. The first value stays where it is."""
        kept = self.setdefault(name, value)
        return kept if kept is value else kept.copy_(value)


def is_known(host: Host) -> bool:
    """Whether a pass runs nothing but the code of libraries, on one device."""
    modules = host.modules()
    if has_global_hooks() or open_on(modules) or not host.storage.plain:
        return False
    if any(host.foreign_hooks(m, collectors=False) or has_backward_hooks(m) for m in modules):
        return False
    on_one_device = len({parameter.device for parameter in host.module.parameters()}) == 1
    return on_one_device and all(map(from_library, modules)) and not is_patched(modules)


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def _sample(nested: Any) -> Tensor:
    """Entries from all over its tensors. An odd stride does not stay in one column."""
    flat = [tensor.detach().flatten() for tensor in _tensors(nested)]
    return torch.cat([part[:: len(part) // _SAMPLE | 1].float() for part in flat])

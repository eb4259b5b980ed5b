"""Computing the part of a model before its first change only once for each batch.

The loss may be the user's own, so nothing is assumed about it. A module's call is replayed only if
its code is a library's, it has no hook or mask, and its inputs and state are a recorded call's.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core.data.batches import cloned, digest, is_plain, leaves
from compolens.core.runtime.torch_internals import has_global_hooks, in_function_transform, version
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.libraries import from_library, is_patched
from compolens.hosts.members import own_parameters, snapshot
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.fused_gelu import is_fused


class PrefixCache:
    """Recorded outputs of the modules that no mask or patch influences.

    Attributes:
        hits: How many calls were replayed.
    """

    def __init__(self, host: Host, budget: Budget) -> None:
        self.hits, self._intact = 0, False
        # Inputs are compared by value, which on an accelerator would stall every step.
        self._enabled = budget.room > 0 and host.device.type == "cpu" and host.storage.plain
        self._host, self._budget, self._taken = host, budget, 0
        self._records: dict[nn.Module, _Record] = {}
        self._recording = False

    @contextmanager
    def around(self, changed: Iterable[nn.Module]) -> Iterator[None]:
        """Replay calls, until the block ends, of modules that hold none of these."""
        unknown = (m for m in self._host.modules() if self._enabled and not from_library(m))
        # The unembedding gives only the logits that are asked for, which its inputs do not show.
        owners, changes = {*changed, *unknown, *self._host.unembedding()[:1]}, []
        for module in self._host.modules() if self._enabled else ():
            inside = list(module.modules())
            if owners.isdisjoint(inside) and any(map(_multiplies, inside)):
                record = self._records.setdefault(module, _Record(inside, self._host.scratch))
                record.upstream = None
                changes.append(overrides.around_calls(module, partial(self._call, record)))
        with overrides.overriding(changes):
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A pass without patches or gradients, whose calls later passes can replay."""
        self._intact = True
        try:
            yield
        finally:
            self._intact = False

    def clear(self) -> None:
        """Drop all that was recorded."""
        for record in self._records.values():
            record.outputs.clear()
        self._budget.room, self._taken = self._budget.room + self._taken, 0

    def _call(
        self, record: "_Record", run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (
            self._recording
            or record.upstream is False
            or record.failures > 2
            or in_function_transform()
        ):
            return run(*args, **kwargs)
        inputs = leaves((args, kwargs))
        tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
        if torch.is_grad_enabled():  # only then can we see whether a mask feeds this module
            record.upstream = not any(tensor.requires_grad for tensor in tensors)
        known = record.upstream or self._intact or record.outputs
        if not known or not all(map(_is_value, inputs)) or self._has_hooks(record):
            return run(*args, **kwargs)

        state, held = record.state()
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = (digest((args, list(kwargs), kwargs, autocast)), hash(state))
        if key in record.outputs:
            self.hits += 1
            return cloned(record.outputs[key][0])
        if self._budget.room <= 0 or not (record.upstream or self._intact):
            return run(*args, **kwargs)

        versions, random_state = [version(t) for t in tensors], torch.get_rng_state()
        self._recording = True
        try:
            output = run(*args, **kwargs)
        finally:
            self._recording = False
        results = leaves(output)
        if any(getattr(leaf, "requires_grad", False) for leaf in results):
            record.upstream = False  # it reaches a mask by some way other than its arguments
        elif (
            all(map(_is_value, results))
            and versions == [version(tensor) for tensor in tensors]
            and torch.equal(random_state, torch.get_rng_state())
            and state == record.state()[0]
        ):
            size = sum(leaf.nbytes for leaf in results if isinstance(leaf, Tensor))
            if self._budget.take(size):
                record.outputs[key], self._taken = (cloned(output), held), self._taken + size
        else:
            record.failures += 1  # allow a few: hosts set attributes on their first call
        return output

    def _has_hooks(self, record: "_Record") -> bool:
        hooked = has_global_hooks() or any(
            self._host.foreign_hooks(module)
            or (set(overrides.overridden(module)) - {"__call__"} and not is_fused(module))
            for module in record.modules
        )
        return hooked or is_patched(record.modules)


class _Record:
    """The recorded calls of one module.

    Attributes:
        upstream: Whether it runs before every masked weight; `None` until that is known.
        failures: How many calls had side effects, and so could not be recorded.
    """

    def __init__(self, modules: list[nn.Module], scratch: frozenset[str]) -> None:
        self.modules, self.state = modules, partial(snapshot, modules, scratch)
        self.upstream: bool | None = None
        self.failures = 0
        self.outputs: dict[tuple[str, int], tuple[Any, list[Tensor]]] = {}


def _multiplies(module: nn.Module) -> bool:
    """Whether a module multiplies by a matrix, which makes it worth caching."""
    matrices = any(p.ndim > 1 for p in own_parameters(module).values())
    return matrices and not isinstance(module, nn.Embedding)


def _is_value(leaf: Any) -> bool:
    if type(leaf) is Tensor:
        return leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
    return is_plain(leaf)

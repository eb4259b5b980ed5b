"""Reading one site after another, without running the blocks before a site again.

The model's own forward pass always runs. Blocks that a batch has already been through return at
once, with the cached output of the last of them. The result is checked against a plain run.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.data.batches import cloned, leaves
from compolens.core.nested import map_leaves
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.torch_internals import version
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.frozen import frozen
from compolens.hosts.overrides import around_calls, overriding
from compolens.hosts.sites.editing import (
    Activation,
    StopForward,
    editable_sites,
    editing,
    require_once,
)
from compolens.run.shortcuts.logits import run_for_hooks

_NOISE = 3  # times the gap between two plain runs

Change = Callable[[Activation], Activation]


class SkippingFailed(Exception):
    """Skipping blocks does not give what the whole model gives."""


class Passes:
    """Each site's activations over the data, under the edits made at the sites before it.

    Attributes:
        shapes: Each site's shape on the first batch, in the order in which they fire.
    """

    def __init__(
        self,
        host: Host,
        batches: Sequence[Batch],
        sites: names.Patterns,
        forward: Forward | None,
        memory_budget: float,
    ) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self._host, self._batches = host, batches
        self._pass, self._faster = run_for_hooks(host, forward), faster_products(host.module)
        self._free_bytes = memory_budget
        self._sites = editable_sites(host, sites)
        self._stacks = _stacks(host, set(self._sites.values())) if memory_budget else []
        self._edits: dict[str, Change] = {}
        # For each site and stack, the number of blocks that have run by then.
        self._blocks_done: dict[str, Counter[int]] = {}
        self._block_outputs: dict[str, int] = {}  # the stack of each site that is a block's output
        # For each batch and stack: a number of blocks, and the output of the last of them.
        self._cached: list[dict[int, tuple[int, Any]]] = [{} for _ in batches]
        self._last_batch: dict[str, Activation] = {}
        self._skips = 0
        self._on_site: Callable[[Activation, str], Activation | None]

    @contextmanager
    def open(self, seed: int) -> Iterator[None]:
        """Freeze the model, and find the order of the sites."""
        with (
            torch.inference_mode(False),
            frozen(self._host, seed) as self._reseed,
            torch.no_grad(),
            editing(self._host, list(self._sites), lambda *at: self._on_site(*at), copies=False),
        ):
            self._trace()
            yield

    def read(self, site: str) -> Iterator[Activation]:
        """One activation for each batch. Read sites in the order of `shapes`."""
        seen: list[Activation] = []

        def on_site(activation: Activation, name: str, *, stop: bool) -> Activation | None:
            if name != site:
                return self._edits[name](activation) if name in self._edits else None
            seen.append(activation)
            if stop:
                raise StopForward
            return None

        # At a block's output, `_resume` stops the run, once it has cached that output.
        self._on_site = partial(on_site, stop=site not in self._block_outputs)
        for index, cached in enumerate(self._cached):
            skips_before = self._skips
            try:
                self._run(index, partial(self._resume, site, cached))
            except Exception as error:
                if self._skips == skips_before or _is_out_of_memory(error):
                    raise
                # Skipping is the cause only if the same batch runs without it.
                self._on_site = partial(on_site, stop=True)
                self._run(index, None)
                raise SkippingFailed from error
            require_once({site: len(seen)})
            yield (activation := seen.pop())
        self._last_batch[site] = activation.clone()

    def edit(self, site: str, change: Change) -> None:
        """Edit the site that was read last, in all later reads."""
        self._edits[site] = change
        stack = self._block_outputs.get(site, -1)
        for cached in self._cached:
            if stack in cached and cached[stack][0] == self._blocks_done[site][stack]:
                count, output = cached[stack]
                cached[stack] = count, _with_first(output, change)

    def confirm(self) -> None:
        """Raise `SkippingFailed` unless a plain run of the last batch gives all that was read."""
        if not self._skips:
            return
        plain = self._plain_run()
        gaps = {site: _gap(plain[site], read) for site, read in self._last_batch.items()}
        if far := [s for s in gaps if gaps[s] > 1e-5 * plain[s].float().nan_to_num().abs().mean()]:
            # On a GPU, two plain runs may differ too.
            again = self._plain_run()
            if any(gaps[site] > _NOISE * _gap(plain[site], again[site]) for site in far):
                raise SkippingFailed

    def _plain_run(self) -> dict[str, Activation]:
        seen: dict[str, Activation] = {}

        def on_site(activation: Activation, site: str) -> Activation | None:
            seen[site] = activation.clone()
            if len(seen) == len(self._sites):
                raise StopForward
            return self._edits[site](activation) if site in self._edits else None

        self._on_site = on_site
        self._run(len(self._batches) - 1, None)
        return seen

    def _run(self, index: int, on_block: Callable[..., Any] | None) -> None:
        changes = [
            around_calls(block, partial(on_block, stack, place))
            for stack, blocks in enumerate(self._stacks)
            for place, block in enumerate(blocks)
            if on_block
        ]
        self._reseed("batch", index)
        with overriding(changes), self._faster, suppress(StopForward):
            self._pass(self._batches[index].anew())

    def _trace(self) -> None:
        """Run the first batch, to learn the order of the sites and where they lie in stacks."""
        calls = dict.fromkeys(self._sites, 0)
        done: Counter[int] = Counter()
        out_of_order: set[int] = set()
        latest: list[Any] = []

        def on_site(activation: Activation, site: str) -> Activation:
            calls[site] += 1
            self.shapes[site], self._blocks_done[site] = activation.shape, done.copy()
            latest[:] = site, activation.clone()
            return latest[1]

        def on_block(stack: int, place: int, run: Any, /, *args: Any, **kwargs: Any) -> Any:
            latest.clear()
            output = run(*args, **kwargs)
            if done[stack] != place:
                out_of_order.add(stack)
            done[stack] += 1
            if latest and _is_unchanged(_first_tensor(output), latest[1]):
                self._block_outputs[latest[0]] = stack
                self._blocks_done[latest[0]][stack] += 1
            latest.clear()
            return output

        self._on_site = on_site
        self._run(0, on_block)
        self._on_site = lambda *_: None
        require_once(calls)
        self._stacks = [
            [] if c in out_of_order else blocks for c, blocks in enumerate(self._stacks)
        ]
        self._block_outputs = {
            site: stack for site, stack in self._block_outputs.items() if stack not in out_of_order
        }

    def _resume(
        self,
        site: str,
        cached: dict[int, tuple[int, Any]],
        stack: int,
        place: int,
        run: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        count, before = cached.get(stack, (0, None))
        if place < count:
            self._skips += 1
            return cloned(before) if place + 1 == count else before
        output = run(*args, **kwargs)
        if place + 1 == self._blocks_done[site][stack]:
            if (growth := _bytes(output) - _bytes(before)) <= self._free_bytes:
                self._free_bytes -= growth
                cached[stack] = place + 1, cloned(output)
            if self._block_outputs.get(site) == stack:
                raise StopForward
        return output


def _stacks(host: Host, sites: set[nn.Module]) -> list[list[nn.Module]]:
    """The outermost lists of blocks, and inner ones that hold many sites."""
    stacks: list[list[nn.Module]] = []
    inside: set[nn.Module] = set()
    for module in host.modules():
        blocks = list(module) if isinstance(module, nn.ModuleList | nn.Sequential) else []
        if len(set(blocks)) < max(len(blocks), 2) or any(b in c for c in stacks for b in blocks):
            continue
        if module not in inside or sum(not sites.isdisjoint(b.modules()) for b in blocks) > 2:
            stacks.append(blocks)
            inside.update(module.modules())
    return stacks


def _gap(a: Activation, b: Activation) -> float:
    return float((a.float().nan_to_num() - b.float().nan_to_num()).abs().mean())


def _first_tensor(output: Any) -> Tensor | None:
    return next((leaf for leaf in leaves(output) if isinstance(leaf, Tensor)), None)


def _with_first(output: Any, change: Change) -> Any:
    first: Any = _first_tensor(output)
    return map_leaves(lambda leaf: change(leaf) if leaf is first else leaf, output)


def _is_unchanged(tensor: Tensor | None, fresh: Tensor) -> bool:
    if tensor is None or fresh.is_inference():
        return False
    same = tensor.data_ptr() == fresh.data_ptr() and tensor.stride() == fresh.stride()
    return same and tensor.shape == fresh.shape and version(fresh) == 0


def _is_out_of_memory(error: Exception) -> bool:
    # On the CPU, torch raises a plain RuntimeError that only its text identifies.
    on_cpu = "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _bytes(output: Any) -> int:
    return sum(leaf.nbytes for leaf in leaves(output) if isinstance(leaf, Tensor))

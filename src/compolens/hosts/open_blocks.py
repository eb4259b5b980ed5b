"""Which interventions are open on a model, so that results and checkpoints can record them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from compolens.core.data.batches import digest
from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.adapters.base import Host


@dataclass(frozen=True, eq=False)
class Block:
    """One `with` block that changes a model.

    Attributes:
        description: What it does, in words that can follow "with".
        modules: The modules that it acts on.
        content: What tells it from another of the same description, such as its masks.
        in_effect: False while it is paused, as a mask is under `unmasked`.
        around_inner: Gives a context manager to hold while another block is open inside it.
        on_edges: Whether it patches edges, and so must see all that is done to heads and MLPs.
    """

    description: str
    modules: Iterable[nn.Module]
    content: Any
    in_effect: Callable[[], bool] = lambda: True
    around_inner: Callable[["Block"], AbstractContextManager[Any]] | None = None
    on_edges: bool = False


_open: list[Block] = []


@contextmanager
def opened(block: Block) -> Iterator[None]:
    """Count a block as open until this one ends."""
    with cleanup_stack() as undo:
        with uninterrupted():
            _open.append(block)
            undo.callback(_open.remove, block)
        for outer in _open.copy():
            if outer.around_inner and outer is not block:
                undo.enter_context(outer.around_inner(block))
        yield


def open_on(modules: Iterable[nn.Module]) -> list[Block]:
    """The blocks that act on any of these modules now, from the outermost in."""
    given, blocks = set(modules), _open.copy()  # a thread with another model may change the list
    return [block for block in blocks if not given.isdisjoint(block.modules) and block.in_effect()]


def described(host: Host) -> dict[str, Any]:
    """The entries of a result's settings that name the model, and any blocks that are open."""
    found = [
        {"description": block.description, "hash": digest(block.content)}
        for block in open_on(host.modules())
    ]
    return {"model": host.name} | ({"interventions": found} if found else {})


def live_state(host: Host) -> list[Any]:
    """What tells this model object, with the hooks that it has now, from all others.

    It holds within one process, for what no fingerprint can see.
    """
    hooks = [[*forward_hooks(m), *forward_pre_hooks(m)] for m in host.modules()]
    return [weakref.ref(host.module), hooks]

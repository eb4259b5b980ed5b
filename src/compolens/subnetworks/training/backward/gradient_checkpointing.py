"""Hugging Face's gradient checkpointing, for a frozen model in evaluation mode."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compolens.core.data.batches import leaves
from compolens.core.nested import map_leaves
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import is_a


def checkpointing(host: Host) -> AbstractContextManager[None]:
    """Checkpoint the layers that ask for it, which they themselves do only in training mode.

    Open this inside all other blocks.
    """
    cache_users: Any = weakref.WeakKeyDictionary()
    changes = [
        overrides.around_calls(layer, _CheckpointedLayer(host, layer, cache_users))
        for layer in host.modules()
        if is_a(layer, "transformers", "GradientCheckpointingLayer")
        and layer.gradient_checkpointing
        and not getattr(layer, "_can_checkpoint_with_cache", False)
    ]
    return overrides.overriding(changes)


class _CheckpointedLayer:
    """Checkpoints a call, unless running it again later would give something else."""

    def __init__(self, host: Host, layer: nn.Module, cache_users: Any) -> None:
        self._host, self._parts, self._cache_users = host, list(layer.modules()), cache_users
        self._at_start = self._hooks_and_masks()

    def __call__(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fresh = [self._is_fresh(leaf) for leaf in leaves((args, kwargs)) if _is_cache(leaf)]
        if not (
            torch.is_grad_enabled() and all(fresh) and self._hooks_and_masks() == self._at_start
        ):
            return run(*args, **kwargs)
        again = False

        def once_then_without_cache(*args: Any) -> Any:
            nonlocal again
            call = (args, kwargs)
            if again:
                call = map_leaves(lambda leaf: None if _is_cache(leaf) else leaf, call)
            again = True
            return run(*call[0], **call[1])

        return checkpoint(once_then_without_cache, *args, use_reentrant=False)

    def _is_fresh(self, cache: Any) -> bool:
        """Whether a key-value cache was empty when this pass began, so a rerun can omit it."""
        if cache not in self._cache_users:
            self._cache_users[cache] = None if cache.get_seq_length() else set()
        if self._cache_users[cache] is None or self in self._cache_users[cache]:
            return False
        self._cache_users[cache].add(self)
        return True

    def _hooks_and_masks(self) -> list[Any]:
        """What is open on the layer now. Any that the loss opened would be missing in a rerun."""
        return [
            (
                [*forward_hooks(module), *forward_pre_hooks(module)],
                self._host.foreign_hooks(module),
                [
                    overrides.active(module, n)
                    for n in overrides.overridden(module)
                    if n != "__call__"
                ],
            )
            for module in self._parts
        ]


def _is_cache(leaf: Any) -> bool:
    return is_a(leaf, "transformers", "Cache")

"""Recomputing a tensor in the backward pass, so that autograd need not keep it in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from compolens.core.runtime.torch_internals import active_pack_hook, version, view_base

_RECOMPUTE = "_compolens_recompute"


def recomputable(tensor: Tensor, compute: Callable[[], Tensor]) -> None:
    """Promise that `compute()` gives this tensor again, until its gradient is complete."""
    setattr(tensor, _RECOMPUTE, (compute, version(tensor)))


def recomputing(before_saving: Callable[[], None] | None = None) -> AbstractContextManager[Any]:
    """A block in which autograd saves `compute` in place of such a tensor, or of a view of it."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        assert before_saving
        before_saving()
        return _pack(tensor)

    return torch.autograd.graph.saved_tensors_hooks(
        pack if before_saving else _pack, lambda unpack: unpack()
    )


def in_checkpoint() -> bool:
    """Whether gradient checkpointing may run the caller again, after the open blocks have ended."""
    return active_pack_hook() not in (None, _pack)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    base, saved_version = view_base(tensor), version(tensor)
    compute, promised_version = getattr(base, _RECOMPUTE, (None, None))
    if compute and promised_version == saved_version and tensor.dtype == base.dtype:
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: compute().as_strided(*view)
    kept = tensor.detach()

    def unchanged() -> Tensor:
        if version(kept) != saved_version:  # autograd skips this check under a pack hook
            raise RuntimeError("A tensor that the gradient needs was changed in place.")
        return kept

    return unchanged

"""Nested batches of tensors and strings: moving, counting and hashing them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from compolens.core.nested import map_leaves


def leaves(batch: Any) -> list[Any]:
    """The tensors, strings and numbers of a nested batch."""
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch with its tensors on `device`."""
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, batch)


def cloned(batch: Any) -> Any:
    """The batch with a copy of each tensor."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is, or anything else as a CPU tensor, whatever torch's default device."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def count_examples(batch: Any) -> int | None:
    """The length of the batch's first tensor or list of strings, if it has one."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if is_text(batch):
        return len(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        batch = vars(batch)
    if not isinstance(batch, Mapping | list | tuple):
        return None
    if isinstance(batch, list) and batch and all(map(is_text, batch)):
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return next((n for n in map(count_examples, parts) if n is not None), None)


def digest(batch: Any, previous: str = "") -> str:
    """A hash of a batch's tensors and plain values, chained to an earlier hash."""
    state = xxhash.xxh3_128(previous.encode())
    for leaf in leaves(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, Tensor):
            state.update(f"{leaf.dtype}{leaf.shape}".encode())
            for piece in _bytes_on_cpu(leaf.detach()):
                state.update(piece.numpy().data)
        elif is_plain(leaf):
            state.update(f"{leaf!r},".encode())
    return state.hexdigest()


def _bytes_on_cpu(tensor: Tensor) -> Iterator[Tensor]:
    """From a GPU they come in pinned pieces, as a copy into fresh pageable memory is slow."""
    flat = (tensor if tensor.is_cuda else tensor.cpu()).contiguous().view(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if raw.is_cpu:
        yield raw
        return
    for piece in raw.split(2**24):
        yield torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece)


def is_plain(value: Any) -> bool:
    """Whether a value is fully described by its `repr`."""
    return value is None or isinstance(value, str | int | float | torch.dtype | torch.device)


def is_text(data: Any) -> bool:
    """Whether this is a list of strings."""
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(s, str) for s in data)

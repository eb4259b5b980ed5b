"""Applying a function to every value inside nested lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_COMMON_LEAVES = frozenset((Tensor, str, int, float, bool, type(None)))


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of a nested batch with `function` applied to each tensor, string and number."""
    if type(batch) in _COMMON_LEAVES:  # the checks below take ten times as long
        return function(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)  # keeps the class, such as a tokenizer's BatchEncoding
        for key, value in batch.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [map_leaves(function, item) for item in batch]
        return getattr(type(batch), "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(function, getattr(batch, field.name)))
        return record
    return function(batch)

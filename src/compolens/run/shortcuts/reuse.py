"""Multiplying each distinct row by a weight only once.

A patched pass equals an unpatched one up to the first layer and position that differ, and prompts
from a template share their first tokens. Rows are recognized by their content, so this needs no
knowledge of the model or of the score that runs it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compolens.core.runtime.linear import are_plain
from compolens.core.runtime.torch_internals import version, view_base
from compolens.run.shortcuts.budget import Budget

_MIN_ENTRIES = 2**17  # with a smaller weight, multiplying a row is about as quick as hashing it

Rows = Float[Tensor, "row width"]


class SharedProducts(TorchFunctionMode):
    """Products of linear layers, for passes without gradients in float32 on the CPU.

    Attributes:
        computed: How many rows were multiplied.
        reused: How many were not.
    """

    def __init__(self, model: nn.Module, budget: Budget) -> None:
        super().__init__()
        self.computed = self.reused = 0
        self._budget, self._taken = budget, 0
        self._keeping = False
        self._known: dict[Any, _Table] = {}
        # A small model's only large weights have a row for each word, and few of those are read.
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding))
        words = {(m.num_embeddings, m.embedding_dim) for m in tables}
        weights = (p for p in model.parameters() if p.shape not in words)
        large = (p.is_cpu and p.numel() >= _MIN_ENTRIES for p in weights)
        self._useful = budget.room > 0 and any(large)

    def active(self) -> AbstractContextManager[Any]:
        """The block in which products are shared. Open it inside `faster_products`."""
        return self if self._useful else nullcontext()

    @contextmanager
    def keeping(self, *, briefly: bool = False) -> Iterator[None]:
        """Keep the products of this block's passes while there is room: `briefly`, to its end."""
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False
            if briefly:
                self.clear()

    def clear(self) -> None:
        """Drop all that was kept."""
        self._known.clear()
        self._budget.room, self._taken = self._budget.room + self._taken, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs or not (func is F.linear or func is torch.addmm) or torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        at = int(func is torch.addmm)
        x, weight, bias = args[at], args[at + 1], (*args, None)[0 if at else 2]
        suits = are_plain(args) and weight.ndim == 2 and weight.numel() >= _MIN_ENTRIES
        if not (suits and x.ndim > 1 and x.numel() and (bias is None or bias.ndim == 1)):
            return func(*args)
        rows = x.detach().flatten(0, -2).contiguous()
        product = self._product(
            rows, lambda some: func(*args[:at], some, *args[at + 1 :]), (at, weight, bias)
        )
        return product.unflatten(0, x.shape[:-1])

    def _product(self, rows: Rows, multiply: Callable[[Rows], Rows], layer: Any) -> Rows:
        key = (layer[0], *(None if t is None else _identity(t) for t in layer[1:]))
        stored = isinstance(view_base(layer[1]), nn.Parameter)  # a masked copy never comes again
        table = self._known.get(key) or _Table(layer)
        hashes = list(map(xxhash.xxh3_128_intdigest, rows.numpy()))
        new = {row: index for index, row in enumerate(hashes) if row not in table.places}
        self.computed += len(new)
        self.reused += len(rows) - len(new)
        all_new = len(new) == len(rows)
        fresh = multiply(rows if all_new else rows.index_select(0, _indices(new.values())))
        if self._keeping and stored and self._budget.take(fresh.nbytes):
            self._taken += fresh.nbytes
            self._known[key] = table
            table.add(new, fresh)
            return table.rows.index_select(0, _indices(map(table.places.__getitem__, hashes)))
        if all_new:
            return fresh
        order = dict(zip(new, itertools.count()))
        if not table.places:
            return fresh.index_select(0, _indices(map(order.__getitem__, hashes)))
        products = table.rows.index_select(0, _indices(table.places.get(h, 0) for h in hashes))
        places = _indices(n for n, row in enumerate(hashes) if row in order)
        own = _indices(order[row] for row in hashes if row in order)
        return products.index_copy_(0, places, fresh if len(own) == len(fresh) else fresh[own])


class _Table:
    """The known products of one layer.

    Attributes:
        places: For the hash of each known row, where its product is among the `rows`.
    """

    rows: Rows

    def __init__(self, layer: Any) -> None:
        self._layer = layer  # held, so that no other tensors get their addresses
        self.places: dict[int, int] = {}

    def add(self, hashes: Iterable[int], products: Rows) -> None:
        """Keep more."""
        self.rows = torch.cat([self.rows, products]) if self.places else products
        self.places |= zip(hashes, itertools.count(len(self.places)))


def _indices(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), version(tensor)

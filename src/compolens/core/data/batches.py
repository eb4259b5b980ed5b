"""The kinds of data that users pass, as one stream of batches."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from compolens.core.checks import require_integer
from compolens.core.nested import map_leaves
from compolens.core.runtime import seeds


class Batches:
    """A checked, re-iterable view of the user's data. Batches stay on the device they came on.

    `name` is what errors call the data. A `batch_size` for data that is already in batches is
    refused, unless `may_be_batched` says that it may be meant for other data of the same call.

    Attributes:
        batch_size: The size of the batches that we cut; `None` if the data came in batches.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        name: str = "data",
        may_be_batched: bool = False,
    ) -> None:
        if isinstance(data, Iterator):
            raise TypeError(
                f"{name} is a generator or iterator, which is spent after one pass. "
                f"Pass something re-iterable: list({name}), or a DataLoader."
            )
        if isinstance(data, str | Mapping) or not isinstance(data, Iterable | Dataset):
            raise TypeError(
                f"{name} must be a list of batches, a DataLoader or a dataset, not a "
                f"{type(data).__name__}. If it is one batch, pass [{name}]; if it holds "
                "several splits, pick one."
            )
        if batch_size is not None:
            require_integer("batch_size", batch_size, minimum=1)
        if _is_filled_up(data):
            raise ValueError(
                f"accelerate fills the last batch of {name} with repeats, which would count twice. "
                "Use Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False, "
                "dispatch_batches=False)), or give each process its share yourself."
            )
        if isinstance(data, np.ndarray):
            data = torch.from_numpy(data)
        if _is_hf(data, "Dataset", "IterableDataset"):
            columns = {"columns": data.format["columns"]} if hasattr(data, "format") else {}
            data = data.with_format("torch", **columns)
        if isinstance(data, Tensor | Dataset) or _is_hf(data, "Dataset") or is_text(data):
            if batch_size is None:
                raise ValueError(
                    f"{name} holds single examples, not batches. Add batch_size=, such as 32."
                )
            if isinstance(data, IterableDataset):
                data = DataLoader(data, batch_size=int(batch_size))
        elif may_be_batched or batch_size is None or data == []:
            batch_size = None
        else:
            raise ValueError(
                f"batch_size= cuts up a dataset, a tensor or a list of strings, but {name} is a "
                f"{type(data).__name__}, whose items are taken as batches. Leave batch_size out, "
                "or pass a torch.utils.data.TensorDataset or a datasets.Dataset."
            )
        self._data, self._name = data, name
        self.batch_size = batch_size and int(batch_size)
        self._indexed = not isinstance(data, DataLoader) and (
            self.batch_size is not None or isinstance(data, Sequence)
        )

    def __iter__(self) -> Iterator[Any]:
        """One pass, in the data's own order."""
        if not self._indexed:
            return self._checked(self._data)
        return self._checked(map(self._take, self._groups(range(len(self._data)))))

    def forever(self, seed: int) -> Iterator[Any]:
        """Batches without end. A loader keeps its order; other data is shuffled for each pass."""
        return (batch for (batch,) in self.steps(seed, 1, 0))

    def steps(self, seed: int, size: int, at_least: int) -> Iterator[list[Any]]:
        """`forever`, in lists of `size` batches. Empty lists pad each pass to `at_least` steps."""
        while not self._indexed:
            batches, done = self._checked(self._data), 0
            while (step := list(itertools.islice(batches, size))) or done < at_least:
                done += 1
                yield step
        # Examples are shuffled once, alike for all seeds, so that batches recur and get cached.
        indices = range(len(self._data))
        shuffled = _shuffled(len(indices), seeds.generator(0, "examples"))
        groups = self._groups(shuffled if self.batch_size else indices)
        self._require_not_empty(bool(groups))
        count = max(-(-len(groups) // size), at_least)
        # Ready-made batches are shuffled as whole steps, so that the parts of a step stay together.
        order = (
            range(count) if self.batch_size else _shuffled(count, seeds.generator(0, "examples"))
        )
        for epoch in itertools.count():
            for index in _shuffled(count, seeds.generator(seed, "epoch", epoch)):
                chosen = groups[order[index] * size : (order[index] + 1) * size]
                yield list(self._checked(map(self._take, chosen))) if chosen else []

    def recur_within(self, steps: int) -> bool:
        """Whether `steps` batches of `forever` may hold the same batch twice."""
        if isinstance(getattr(self._data, "sampler", None), RandomSampler):
            return False
        return self.count is None or self.count < steps

    @property
    def in_order(self) -> bool:
        """False for a loader that may not give its dataset's examples from first to last."""
        loader = self._data
        if not isinstance(loader, DataLoader):
            return True
        if loader.num_workers > 1 and not loader.in_order:
            return False
        if isinstance(loader.dataset, IterableDataset):
            return loader.num_workers < 2
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if isinstance(getattr(sampler, "sampler", sampler), SequentialSampler):
            return True
        with seeds.fork_rng(0):
            order = [index for indices in sampler for index in np.ravel(indices).tolist()]
        return order == sorted(order)

    @property
    def count(self) -> int | None:
        """The number of batches in one pass, if the data knows it."""
        try:
            return -(-len(self._data) // (self.batch_size or 1))
        except TypeError:
            return None

    def _groups(self, indices: Sequence[int]) -> list[Sequence[int]]:
        size = self.batch_size or 1
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _take(self, indices: Sequence[int]) -> Any:
        if self.batch_size is None:
            return self._data[indices[0]]
        if isinstance(self._data, Tensor) or _is_hf(self._data, "Dataset"):
            return self._data[list(indices)]
        return default_collate([self._data[i] for i in indices])

    def _checked(self, batches: Iterable[Any]) -> Iterator[Any]:
        empty = True
        for batch in batches:
            if count_examples(batch) == 0:
                raise ValueError(f"{self._name} has a batch with no examples. Leave it out.")
            empty = False
            yield batch
        self._require_not_empty(not empty)

    def _require_not_empty(self, any_batch: bool) -> None:
        if not any_batch:
            raise ValueError(
                f"{self._name} is empty, or was spent by an earlier pass. It must give at least "
                "one batch every time it is iterated (a DataLoader with drop_last=True gives "
                "none from a small dataset)."
            )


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


def _shuffled(count: int, generator: torch.Generator) -> list[int]:
    return torch.randperm(count, generator=generator, device="cpu").tolist()


def is_text(data: Any) -> bool:
    """Whether this is a list of strings."""
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(s, str) for s in data)


def _is_filled_up(data: Any) -> bool:
    """Whether this is a loader of accelerate's that repeats examples to even out its shares."""
    if not (isinstance(data, DataLoader) and hasattr(type(data), "total_batch_size")):
        return False
    loader: Any = data
    parts = (loader.batch_sampler, loader.sampler, loader.dataset, getattr(loader, "state", None))
    shard = next((part for part in parts if getattr(part, "num_processes", 1) > 1), None)
    drops = getattr(shard, "drop_last", getattr(loader, "_drop_last", False))
    if shard is None or drops or not getattr(shard, "even_batches", True):
        return False
    try:
        return loader.total_dataset_length % loader.total_batch_size != 0
    except TypeError:  # a stream, whose length is unknown
        return True


def _is_hf(data: Any, *classes: str) -> bool:
    datasets = sys.modules.get("datasets")  # already imported, if the user has such a dataset
    return any(isinstance(data, getattr(datasets, name, ())) for name in classes)

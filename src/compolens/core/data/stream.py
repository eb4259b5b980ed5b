"""The kinds of data that users pass, as one stream of batches."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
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
from compolens.core.data.batches import count_examples, is_text
from compolens.core.data.examples import OF_ANSWERS, are_examples, collated
from compolens.core.data.prompts import joined, require_kept_order, require_one_order
from compolens.core.runtime import seeds
from compolens.core.runtime.shards import wait_for_all

BATCH_SIZE = 32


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
        if isinstance(data, DataLoader) and data.collate_fn is default_collate:
            require_one_order(data.dataset if isinstance(data.dataset, list | tuple) else ())
        require_kept_order(data.dataset if isinstance(data, DataLoader) else data)
        if isinstance(data, np.ndarray):
            data = torch.from_numpy(data)
        if is_table := hasattr(data, "iloc"):
            data = data.to_dict("records") if data.ndim == 2 else data.tolist()
        # A format replaces any transform that the dataset has.
        if _is_hf(data, "Dataset") and data.format["type"] != "custom":
            data = data.with_format("torch", columns=data.format["columns"])
        elif _is_hf(data, "IterableDataset"):
            data = data.with_format("torch")
        cuts = batch_size is not None and not may_be_batched
        single = isinstance(data, Tensor | Dataset) or _is_hf(data, "Dataset") or is_text(data)
        if single or (isinstance(data, Sequence) and are_examples(data, sure=is_table or cuts)):
            batch_size = batch_size or BATCH_SIZE
            if isinstance(data, IterableDataset):
                data = DataLoader(data, batch_size=int(batch_size), collate_fn=_collate)
        elif may_be_batched or batch_size is None or data == []:
            batch_size = None
        else:
            raise ValueError(
                f"batch_size= cuts up a dataset, a table or a list of examples, but {name} is a "
                f"{type(data).__name__}, whose items are taken as batches. Leave batch_size out, "
                "or pass a torch.utils.data.TensorDataset or a datasets.Dataset."
            )
        self._data, self._name = data, name
        self._begun: Iterator[Any] | None = None
        self.batch_size = batch_size and int(batch_size)
        self._indexed = not isinstance(data, DataLoader) and (
            self.batch_size is not None or isinstance(data, Sequence)
        )

    def __iter__(self) -> Iterator[Any]:
        """One pass, in the data's own order."""
        if not self._indexed:
            begun, self._begun = self._begun, None
            return begun or self._checked(_in_step(self._data))
        return self._checked(map(self._take, self._groups(range(len(self._data)))))

    def peek(self) -> Iterator[Any]:
        """A pass that may be broken off. What it takes from a stream, the next pass still gets."""
        if self.count is not None:
            return iter(self)
        ahead, self._begun = itertools.tee(self)
        return ahead

    def repeatable(self) -> "Batches":
        """For several whole passes. A stream may not give a second one, so it is kept in memory."""
        return self if self.count is not None else Batches(list(self), name=self._name)

    def forever(self, seed: int) -> Iterator[Any]:
        """Batches without end. A loader keeps its order; other data is shuffled for each pass."""
        return (batch for (batch,) in self.steps(seed, 1, 0))

    def steps(self, seed: int, size: int, at_least: int) -> Iterator[list[Any]]:
        """`forever`, in lists of `size` batches. Empty lists pad each pass to `at_least` steps."""
        while not self._indexed:
            batches, done = iter(self), 0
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
        if isinstance(self._data, Tensor):
            return self._data[list(indices)]
        if _is_hf(self._data, "Dataset"):
            columns = self._data[list(indices)]
            rows = zip(*columns.values(), strict=True)
            even = all(
                is_text(x) or (isinstance(x, Tensor) and (x.ndim == 1 or key not in OF_ANSWERS))
                for key, x in columns.items()
            )
            return columns if even else collated([dict(zip(columns, r, strict=True)) for r in rows])
        return _collate([self._data[i] for i in indices])

    def _checked(self, batches: Iterable[Any]) -> Iterator[Any]:
        empty = True
        for batch in map(joined, batches):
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


def _shuffled(count: int, generator: torch.Generator) -> list[int]:
    return torch.randperm(count, generator=generator, device="cpu").tolist()


def _collate(examples: list[Any]) -> Any:
    """Torch would transpose the lists in them."""
    first = examples[0]
    has_lists = type(first) is tuple and any(isinstance(part, list) for part in first)
    return (
        collated(examples) if has_lists or isinstance(first, Mapping) else default_collate(examples)
    )


def _is_prepared(data: Any) -> bool:
    return isinstance(data, DataLoader) and hasattr(type(data), "total_batch_size")


def _in_step(data: Any) -> Iterator[Any]:
    """Accelerate's loaders communicate: as a pass begins, or for each batch that they dispatch."""
    if _is_prepared(data):
        wait_for_all()
    for batch in data:
        yield batch
        if type(data).__name__ == "DataLoaderDispatcher":
            wait_for_all()


def _is_filled_up(data: Any) -> bool:
    """Whether this is a loader of accelerate's that repeats examples to even out its shares."""
    if not _is_prepared(data):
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

"""Labels that are given as a column of the data, or as `Concepts` of its samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import as_tensor, digest
from compolens.core.data.padding import LEFT_OUT
from compolens.core.names import brief
from compolens.hosts.adapters.base import Host


class Column:
    """`labels(batch)` for a column. Its strings are classes, numbered in their sorted order."""

    axes_of_an_example = 1  # with so few, a label holds for all the example's tokens

    def __init__(self, key: str, batches: Sequence[Any], gather: Any) -> None:
        self._key = key
        own = {value for batch in batches for value in self._of(batch) if isinstance(value, str)}
        self.names = sorted(set().union(*gather(own)))

    def __call__(self, batch: Any) -> Tensor:
        """Its labels. A class that the fit did not have is left out."""
        if not self.names:
            values = as_tensor(self._of(batch))
            return values.long() if values.dtype == torch.bool else values
        numbers = {name: number for number, name in enumerate(self.names)}
        return as_tensor([numbers.get(value, LEFT_OUT) for value in self._of(batch)])

    def _of(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping) or self._key not in batch:
            columns = brief(batch, 10) if isinstance(batch, Mapping) else "unnamed"
            raise ValueError(f"labels={self._key!r} names no column. The columns are {columns}.")
        return batch[self._key]


class OfConcepts:
    """`labels(batch)` with a 0 or 1 for each concept, for the batches that they describe."""

    def __init__(self, concepts: Any, host: Host, batches: Sequence[Any]) -> None:
        self.names, self.axes_of_an_example = concepts.names, 2
        read = list(Batch.each(host, batches))
        if (count := sum(batch.count or 0 for batch in read)) != concepts.shape[0]:
            raise ValueError(
                f"The data has {count} examples, but the concepts {concepts.shape[0]}. They must "
                "describe those of data, and then those of any validation, in their order."
            )
        samples = torch.arange(count, device="cpu").split([batch.count or 0 for batch in read])
        self._labels = {
            digest(batch.source): concepts._labels(own.numpy(), batch.ids, batch.real)
            for batch, own in zip(read, samples, strict=True)
        }

    def __call__(self, batch: Any) -> Tensor:
        """Its labels."""
        if (key := digest(batch)) not in self._labels:
            raise ValueError("The concepts describe other examples than these.")
        return self._labels[key].float()

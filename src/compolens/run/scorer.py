"""Scoring a model, example by example, on the same batches under many conditions."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Grouping, Groups, Identities, Identity, groups_by_set
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.run.ready import called
from compolens.run.shortcuts.reuse import SharedProducts

Score = Callable[[Any, Any], Tensor | float]
Scores = dict[str, Float[np.ndarray, " example"]]


class Scorer:
    """Holds the batches of each split, so that every condition meets the same examples.

    Attributes:
        batches: The user's, by split.
        read: The same, as they were read.
        pooled: Whether the score has given a batch's mean, and not a value for each example.
    """

    def __init__(
        self,
        host: Host,
        score: Score,
        data: Mapping[str, Iterable[Any]],
        reseed: Callable[..., None],
        processes: ProcessGroup = SINGLE_PROCESS,
        shared: SharedProducts | None = None,
        groups: Groups | Mapping[str, Groups] = None,
        accuracies: bool = True,
    ) -> None:
        self._shared, self.pooled, self._accuracies = shared, False, accuracies
        self._host, self.score, self._reseed, self.processes = host, score, reseed, processes
        self._rng = np.random.default_rng(0)
        reseed("scored data")
        with processes.fail_together():
            self.batches = {name: list(batches) for name, batches in data.items()}
            self._groups = groups_by_set(groups, data)
        self.read = {name: list(Batch.each(host, own)) for name, own in self.batches.items()}
        self._identities: dict[str, list[list[Identity]]] = {}
        self._groupings: dict[str, Grouping] = {}

    def grouping(self, name: str) -> Grouping:
        """The groups of a split's examples, in the order of its scores. Score it first."""
        if name not in self._groupings:
            self._groupings[name] = Grouping.of(self.identities(name))
        return self._groupings[name]

    def identities(self, name: str) -> list[Identity]:
        """Those of a split's examples, likewise."""
        return [own for part in self.processes.interleave(self._identities[name]) for own in part]

    def __call__(
        self, block: AbstractContextManager[None] | None = None, *, only: str | None = None
    ) -> Scores:
        """The scores of each split, or of `only` one, while the block is open."""
        self._reseed("scores")
        with (
            self.processes.fail_together(),
            torch.no_grad(),
            block or nullcontext(),
            faster_products(self._host.module),
            self._shared.active() if self._shared else nullcontext(),
        ):
            own = {
                name: self._checked(name, self._run(name, called))
                for name in self.batches
                if only in (None, name)
            }
        return {
            name: np.concatenate(self.processes.interleave(parts)) for name, parts in own.items()
        }

    def several(
        self, name: str, conditions: Callable[[Score, Batch], list[Any]]
    ) -> list[Float[np.ndarray, " example"]]:
        """One split's scores under several conditions, which `conditions(score, batch)` lists."""
        self._reseed("scores")
        with self.processes.fail_together(), torch.no_grad(), faster_products(self._host.module):
            results = zip(*self._run(name, conditions), strict=True)
            own = [self._checked(name, list(by_batch)) for by_batch in results]
        return [np.concatenate(self.processes.interleave(parts)) for parts in own]

    def _run(self, name: str, run: Callable[[Score, Batch], Any]) -> list[Any]:
        return [run(self.score, batch.anew()) for batch in self.read[name]]

    def _checked(self, name: str, results: list[Any]) -> list[Float[np.ndarray, " example"]]:
        parts: list[np.ndarray] = []
        reader, known = Identities(self._groups[name]), self._identities.setdefault(name, [])
        first = not known
        for batch, result in zip(self.batches[name], results, strict=True):
            values = torch.as_tensor(result, device="cpu").detach().double().numpy()
            if not self._accuracies and not np.isfinite(values).all():
                raise FloatingPointError(f"The loss is NaN or infinite on some rows of {name!r}.")
            in_range = ((values >= 0) & (values <= 1 + 1e-6)).all() or not self._accuracies
            if not in_range or not values.size:
                raise ValueError(
                    "score(model, batch) must return accuracies from 0 to 1, one per example or "
                    f"their mean, but on {name!r} it gave {values.ravel()[:4].round(3).tolist()}. "
                    "For a logit difference, return (difference > 0)."
                )
            count = count_examples(batch)
            if count and values.size > count and values.size > _longest_axis(batch):
                raise ValueError(
                    f"score(model, batch) gave {values.size} values for a batch of {count} "
                    f"examples on {name!r}. The intervals need one value for each example: average "
                    "over an example's tokens, as with .mean(1)."
                )
            self.pooled |= not values.ndim and count != 1
            if first:
                known.append(reader.of(batch, len(values) if values.ndim else count or 1))
            parts.append(_per_example(values, known[len(parts)], self._rng))
        if first:
            reader.require_all_used()
        return parts


def _longest_axis(batch: Any) -> int:
    """The most examples that a batch could hold, whichever of its lists or tensors counts them."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    if isinstance(batch, list | tuple):
        return max([len(batch), *map(_longest_axis, batch)])
    if isinstance(batch, Mapping):
        return max(map(_longest_axis, batch.values()), default=1)
    return count_examples(batch) or 1


def _per_example(
    values: np.ndarray, examples: list[Identity], rng: np.random.Generator
) -> Float[np.ndarray, " example"]:
    if values.ndim:
        return values.reshape(len(values), -1).mean(1)
    # A mean does not say which examples were right, so they are drawn at random. Putting them in
    # a fixed order would make the conditions look paired, and the intervals too narrow.
    # They are drawn in whole groups, which is the worst case.
    groups = Grouping.of(examples).groups
    places = rng.permutation(groups.max() + 1)[groups].argsort(kind="stable").argsort()
    return np.clip(values * len(examples) - places, 0, 1)

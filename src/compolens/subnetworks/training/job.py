"""What a search trains on, and its loss over batches and processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.checks import require_bytes, require_integer
from compolens.core.data.batches import count_examples
from compolens.core.data.stream import Batches
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.run.ready import called
from compolens.run.runner import Ablation, require_ablation
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.subnetworks.training.matching import Matching
from compolens.units.positions import recorded_positions

Loss = Callable[[Any, Any], Float[Tensor, ""]]


@dataclass(frozen=True)
class Job:
    """What to train on, and how to report."""

    host: Host
    loss: Loss
    batches: Batches
    cache: PrefixCache
    validation: Batches | None = None
    callback: Callable[[dict[str, Any]], Any] | None = None
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    label: str | None = None  # of the progress bar; None shows no bar
    require_reach: bool = True
    restoration: bool = True
    processes: ProcessGroup = SINGLE_PROCESS
    accumulate: int = 1
    memory_budget: float | None = None
    ablation: Ablation = "zero"
    positions: Any = None  # as settings record them
    mean_data: Sequence[Batches] = ()  # for mean ablation; by default the job's own batches
    matching: Matching | None = None  # for edges; `loss` then only tells one job from another

    def __post_init__(self) -> None:
        require_integer("accumulate", self.accumulate, minimum=1)
        require_ablation(self.ablation)
        if self.memory_budget is not None:
            require_bytes("memory_budget", self.memory_budget)

    @property
    def masks_weights(self) -> bool:
        """Whether zeros in the weights do the ablating. Otherwise units' values are patched."""
        return self.ablation == "zero" and self.positions is None

    def variant(self, name: str) -> "Job":
        """The job for one of several runs, with a checkpoint folder and a label of its own."""
        return replace(
            self,
            checkpoint=self.checkpoint and self.checkpoint / name,
            label=self.label and f"{self.label}, {name.replace('-', ' ')}",
        )

    def record(self) -> dict[str, Any]:
        """What decides what a step sees, where it differs from the default."""
        record: dict[str, Any] = {} if self.ablation == "zero" else {"ablation": self.ablation}
        record |= {} if self.positions is None else {"positions": self.positions}
        record |= {"batch_size": self.batches.batch_size} if self.batches.batch_size else {}
        counts = {"accumulate": self.accumulate, "processes": self.processes.size}
        return record | {name: count for name, count in counts.items() if count > 1}

    def steps_in_a_pass(self) -> int:
        """The steps in one pass of the process with the most batches; 0 if that is unknown."""
        counts = self.processes.gather(self.batches.count)
        return 0 if None in counts else -(-max(counts) // self.accumulate)

    def shares(self, batches: Sequence[Any]) -> Iterator[Any]:
        """Each batch's share of the examples that all processes have for this step."""
        counts = [count_examples(batch) or 1 for batch in batches]
        total: Any = sum(counts)
        if self.processes.size > 1:
            total = self.processes.sum(torch.full((), total, device=self.host.device))
        return (count / total for count in counts)

    def validation_loss(self) -> float:
        """`mean_loss` on the validation data."""
        return mean_loss(self.host, self.loss, self.validation or (), self.processes)


def checked_positions(positions: Any, granularity: Any) -> Any:
    """The argument `positions` of a search, as settings record it."""
    if positions is not None and granularity not in ("head", "neuron"):
        raise ValueError(
            f"A mask with granularity={granularity!r} holds for all tokens. Leave out positions=, "
            "or use granularity='head' or 'neuron'."
        )
    return recorded_positions(positions)


@torch.no_grad()
def mean_loss(
    host: Host,
    loss: Loss,
    batches: Iterable[Any],
    processes: ProcessGroup = SINGLE_PROCESS,
    *,
    checked: bool = True,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> float:
    """The loss over the batches of all processes, each weighted by its size."""
    with processes.fail_together(), around():
        own = [(scalar_loss(host, loss, b).detach(), count_examples(b) or 1) for b in batches]
    weighted = sum(value.float() * size for value, size in own)
    gathered = processes.gather([float(weighted), sum(size for _, size in own)])
    totals, sizes = zip(*gathered, strict=True)
    if math.isnan(mean := sum(totals) / sum(sizes)) and checked:
        raise FloatingPointError(
            "The loss on the validation data is NaN. Look for NaN in that data, or for a "
            "division by zero once weights are masked."
        )
    return mean


def scalar_loss(host: Host, loss: Loss, batch: Any) -> Float[Tensor, ""]:
    """The user's loss, checked."""
    with faster_products(host.module, min_entries=0):
        value = called(loss, Batch(host, batch))
    if not isinstance(value, Tensor):
        raise TypeError(
            f"loss(model, batch) must return a scalar tensor, not a {type(value).__name__}. "
            "Return the tensor itself, without .item() or float()."
        )
    if value.numel() != 1:
        raise ValueError(
            f"loss(model, batch) must return a scalar, not a tensor of shape "
            f"{tuple(value.shape)}. Reduce it, as with .mean()."
        )
    return value.reshape(()).to(host.device)

"""What a mask over edges starts from, and the loss that holds it to the whole model.

The mask is learned as in Edge Pruning (Bhaskar et al., 2024), but from a ranking.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.groups import as_numbers
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.frozen import frozen
from compolens.run.ready import Function, with_options
from compolens.run.runner import Gates
from compolens.run.scores.metric import default_metric
from compolens.run.shortcuts.budget import Budget
from compolens.subnetworks.edges.runner import EdgeRunner
from compolens.subnetworks.edges.tables import EDGE
from compolens.subnetworks.ranking.census import Census
from compolens.subnetworks.ranking.effects import per_example
from compolens.subnetworks.ranking.result import Ranking, best_first
from compolens.subnetworks.ranking.run import rank_units
from compolens.subnetworks.selection.units import Selection, by_group, counts_of
from compolens.subnetworks.training.gates import EXCLUDED, ScoreState
from compolens.subnetworks.training.pruning import Kept, Scores
from compolens.subnetworks.training.settings import Settings

_RANKED = 8  # batches


@dataclass(frozen=True, eq=False)
class Edges(Selection):
    """All edges of a model, each of which counts as one entry."""

    device: torch.device

    @property
    def size(self) -> int:
        """Their number."""
        return sum(counts_of(self.units).values())

    def devices(self) -> dict[str, torch.device]:
        """The model's, for each group."""
        return dict.fromkeys(self.units, self.device)

    def groups(self) -> dict[str, list[str]]:
        """None has any weights."""
        return {group: [] for group in self.units}

    def unit_sizes(self) -> dict[str, int]:
        """1 for each group."""
        return dict.fromkeys(self.units, 1)


@dataclass(frozen=True, eq=False)
class Matching:
    """The loss is the metric's squared distance from the whole model's, example by example.

    Attributes:
        gap: The root of that with no edge kept, so that the loss is 1 there, for any metric.
        seen: Hashes of the examples that have a say in the mask.
    """

    metric: Function
    runner: EdgeRunner
    ranking: Ranking
    gap: float
    seen: list[int]

    @classmethod
    def of(
        cls,
        host: Host,
        metric: Function | None,
        data: Sequence[Batches],
        *,
        most: int,
        seed: int,
        budget: Budget,
        accelerator: Any,
        progress: bool,
    ) -> "Matching":
        """Rank the edges on a few batches of `data[0]`. Of a stream, training takes `most`."""
        processes, batches = ProcessGroup(accelerator, host.model), data[0]
        with frozen(host, seed):
            read = [b if b.count else Batches(list(itertools.islice(b.peek(), most))) for b in data]
            seen = [key for b in read for key in Census(b, None, processes).seen]
            metric = metric or default_metric(read[0])
            count = min(_RANKED, read[0].count or 0)
            first = list(
                itertools.islice((batches if batches.count else read[0]).forever(0), count)
            )
        options: Any = {"seed": seed, "accelerator": accelerator, "progress": progress}
        ranking = rank_units(host.model, first, granularity=EDGE, metric=metric, **options)
        with frozen(host, seed), torch.no_grad(), processes.fail_together():
            runner = EdgeRunner(Batch(host, first[0]), budget)
            every = {
                g: torch.ones(n, dtype=torch.bool, device="cpu") for g, n in runner.counts.items()
            }
            with runner.open():
                ends = [runner.each(metric, Batch(host, batch), [{}, every]) for batch in first]
        own = torch.cat([(whole - empty).float().cpu() for whole, empty in ends])
        gap = float(torch.cat(processes.gather(own)).square().mean().sqrt())
        if not (gap and ranking._tensors["importance"].any()):
            raise ValueError(
                "The metric is the same with all edges patched, so any circuit would match the "
                "model. Use counterfactuals that change the answer."
            )
        return cls(metric, runner, ranking, gap, as_numbers(seen).unique().tolist())

    def edges(self) -> Edges:
        """What is searched."""
        return Edges({}, "edge", self.ranking._units, self.runner.device)

    def loss(self, batch: Batch, ablated: Gates) -> Float[Tensor, ""]:
        """That of a batch under these gates."""
        found = self.runner.run(self.metric, self.runner.prepare(self.metric, batch), ablated)
        return ((per_example(found, batch) - self.runner.intact) / self.gap).square().mean()

    def initial_scores(
        self, settings: Settings, density: float | None, within: Kept | None
    ) -> dict[str, ScoreState]:
        """The log of each edge's importance, over that of the last one that would be kept."""
        sizes = self.ranking._tensors["importance"].to(self.runner.device)
        inside = torch.cat(list(within.values())).to(sizes.device) if within else sizes >= 0
        sizes = sizes.clamp(min=1e-12 * sizes.max())
        last = sizes.square().mean().sqrt()
        if density:
            ordered = sizes[inside].sort(descending=True).values
            last = ordered[max(round(density * len(sizes)), 1) - 1]
        scores = (sizes / last).log() * settings.magnitude_prior + settings.initial_score
        groups = by_group(scores.masked_fill(~inside, EXCLUDED), self.runner.counts)
        return {group: ScoreState.start(own.clone()) for group, own in groups.items()}

    def order(self, circuits: Sequence[Kept]) -> Scores:
        """The number of circuits that hold an edge, plus its place in the ranking from 0 to 1."""
        places = best_first(self.ranking._tensors["importance"]).flip(0).argsort()
        groups = by_group(places / len(places), self.runner.counts)
        return {g: sum((kept[g].cpu() for kept in circuits), own) for g, own in groups.items()}


def metric_for_edges(metric: Function | None, loss: Any, **unused: Any) -> Function | None:
    """The metric to match, if one was given. Refuses the arguments that edges have no use for."""
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(
            "A mask over edges is learned over all of them, against their counterfactual values. "
            f"Leave out {given[0]}=."
        )
    if loss is None:
        return metric
    if not ((known := with_options(loss)) and known.metric):
        raise ValueError(
            "A mask over edges is trained to match the whole model on each example, which a loss "
            "cannot tell. Pass metric=, a function that gives a number for each."
        )
    return known.metric

"""Finding a subroutine's heads and neurons by ranking them for what is specific to it."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Grouping, Identities
from compolens.core.runtime import seeds
from compolens.core.runtime.linear import faster_products
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.run.runner import Run, Runner
from compolens.run.scorer import Scorer
from compolens.subnetworks.ranking.effects import integrated, require_finite
from compolens.subnetworks.ranking.result import top_units
from compolens.subnetworks.selection.patching import select_units
from compolens.subnetworks.selection.units import Selection, by_group, counts_of, masks_of
from compolens.subnetworks.sets.own_ablation import Means, OwnAblation
from compolens.subnetworks.structural.data.wordings import HALVES, Halves, halves_of, wordings_of
from compolens.subnetworks.structural.experiment import SEARCH, Plan
from compolens.subnetworks.structural.learned import ONE_DENSITY
from compolens.subnetworks.structural.progress import Progress
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training.settings import Search, as_densities
from compolens.units.positions import recorded_positions


@dataclass(frozen=True)
class RankedSettings:
    """What decides the units, besides the model, the data and the ablation."""

    seed: int
    density: float
    method: str = "attribution"
    granularity: str | list[str] = "neuron"
    weights: list[str] | None = None
    steps: int = 4
    positions: Any = None


class Attribution:
    """Runs each training example once. A seed only weighs the examples anew, as a resample does.

    Attributes:
        halves: For each subroutine, its sham split if it has one.
    """

    searchable = ("density",)

    def __init__(self, host: Host, selection: Selection, record: dict[str, Any]) -> None:
        self._host, self._selection, self._record = host, selection, record
        self._fingerprint = fingerprint(host)
        self.halves: dict[str, Halves | None] = {}
        self._effects: dict[str, Float[Tensor, "draw unit"]] = {}
        self._means: Means = {}
        self._draws: list[int | str] = []

    @staticmethod
    def default_search(arguments: dict[str, Any]) -> Search | None:
        """How many units carry a subroutine differs from model to model, so several are tried."""
        if arguments.get("density") is not None:
            return None
        if arguments.get("granularity") == "edge":
            return {"density": [0.001, 0.003, 0.01, 0.03, 0.1]}
        only_heads = arguments.get("granularity") in ("head", ["head"], ("head",))
        return {"density": [0.03, 0.1, 0.3] if only_heads else [0.003, 0.01, 0.03, 0.1, 0.3]}

    @staticmethod
    def resolve(arguments: dict[str, Any]) -> RankedSettings:
        """The settings for the user's arguments."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if unknown := sorted(given.keys() - RankedSettings.__annotations__):
            raise TypeError(
                f"method='attribution' trains no mask, and has no setting {names.brief(unknown)}. "
                "It takes density, granularity, steps and positions."
            )
        density, *more = as_densities(given["density"])
        if more:
            raise ValueError(ONE_DENSITY)
        given |= {"density": density, "positions": recorded_positions(given.get("positions"))}
        given |= {"weights": names.as_list(given["weights"])} if "weights" in given else {}
        require_integer("steps", (settings := RankedSettings(**given)).steps, minimum=1)
        require_integer("seed", settings.seed, minimum=0)
        return settings

    @staticmethod
    def select(host: Host, candidates: list[RankedSettings]) -> Selection:
        """The units to rank, which are the same for all settings."""
        return select_units(host, candidates[0].weights, candidates[0].granularity)

    record = staticmethod(dataclasses.asdict)

    def measure(
        self,
        runner: Runner,
        metric: Run,
        train: Mapping[str, Iterable[Any]],
        test: Scorer,
        plan: Plan,
        done: Progress,
    ) -> None:
        """Run the training examples of each subroutine."""
        host, processes, self._means = self._host, test.processes, runner.means
        settings, hidden = plan.candidates[0][1], not plan.progress
        self._draws = [*range(plan.seeds), SEARCH, *HALVES]

        def add(total: Tensor, batch: Batch, weights: Float[Tensor, "draw example"]) -> Tensor:
            effects = integrated(runner, metric, batch, settings.steps, pooled=True)
            if len(effects) != weights.shape[1]:
                raise ValueError(
                    f"The loss gave {len(effects)} values for a batch of {weights.shape[1]}. It "
                    "must give their mean, or one for each row of the batch's first tensor."
                )
            return total + (weights.to(effects) @ effects).cpu()

        for name, batches in train.items():
            weights = self._weights(name, list(batches), test, plan)
            total = torch.zeros(len(self._draws), sum(runner.counts.values()), device="cpu")
            with processes.fail_together(), runner.open(), faster_products(host.module):
                steps = [
                    partial(lambda b, w, total: add(total, Batch(host, b), w), *pair)
                    for pair in zip(batches, weights, strict=True)
                ]
                bar = partial(tqdm, desc=f"Ranking for {name}", disable=hidden, leave=False)
                total = done.folded([name, plan.seeds, weights], total, steps, bar)
            self._effects[name] = torch.stack(processes.gather(total)).sum(0)
            require_finite(self._effects[name])

    def effects(self, name: str, draw: int | str) -> Float[Tensor, " unit"]:
        """One subroutine's mean effects, over a seed's resample or over one of the `HALVES`."""
        return self._effects[name][self._draws.index(draw)]

    def with_any_effect(self) -> Subnetwork:
        """The units that matter at all on some subroutine's training examples."""
        marks = torch.cat([*self._effects.values()]).ne(0).any(0)
        selection = self._selection
        return Subnetwork(
            masks_of(
                selection.units, selection.shapes(), by_group(marks, counts_of(selection.units))
            )
        )

    def find(self, name: str, settings: RankedSettings, run: str, seed: int | str) -> Subnetwork:
        """One subroutine's units, from a resample of every subroutine's groups of examples."""
        others = [self.effects(other, seed) for other in self._effects if other != name]
        return self.specific(self.effects(name, seed), others, settings)

    def _weights(
        self, name: str, batches: list[Any], test: Scorer, plan: Plan
    ) -> list[Float[Tensor, "draw example"]]:
        """For each of this process's batches, what its examples count in each draw's mean."""
        processes, reader = test.processes, Identities(plan.groups)
        seed = plan.candidates[0][1].seed
        with processes.fail_together():
            sizes = [count_examples(batch) or 1 for batch in batches]
            own = [
                (processes.rank, reader.of(batch, size), wordings_of(batch, size))
                for batch, size in zip(batches, sizes, strict=True)
            ]
        ranks, identities, wordings = zip(*processes.interleave(own), strict=True)
        tested = [wordings_of(batch, count_examples(batch) or 1) for batch in test.batches[name]]
        self.halves[name] = halves = halves_of(
            [*chain(*wordings)], [*chain(*processes.interleave(tested))]
        )
        groups = Grouping.of([*chain(*identities)]).groups
        count = groups.max() + 1
        rngs = (seeds.numpy_generator(seed, name, draw) for draw in self._draws[: -len(HALVES)])
        rows = [
            np.bincount(rng.integers(count, size=count), minlength=count)[groups] for rng in rngs
        ]
        rows += [halves.train == side if halves else 0 * groups for side in (0, 1)]
        weights = torch.from_numpy(np.array([row / max(row.sum(), 1) for row in rows])).float()
        parts = weights.split(list(map(len, identities)), 1)
        return [part for part, rank in zip(parts, ranks, strict=True) if rank == processes.rank]

    def specific(
        self, own: Float[Tensor, " unit"], others: list[Tensor], settings: RankedSettings
    ) -> Subnetwork:
        """The top units by their own effect, less their largest absolute effect on the others."""
        selection, scores = self._selection, own - torch.stack(others).abs().amax(0)
        record = self.record(settings) | self._record
        found = top_units(
            selection.units,
            selection.shapes(),
            selection.granularity,
            scores.float(),
            max(1, min(round(settings.density * len(scores)), int((scores > 0).sum()))),
            fingerprint=self._fingerprint,
            settings=record,
            ablation=OwnAblation.of(record, self._means),
        )
        found._effects = own.float() if selection.granularity == "edge" else None
        return found

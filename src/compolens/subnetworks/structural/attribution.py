"""Finding a subroutine's heads and neurons by ranking them for what is specific to it."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.batches import to_device
from compolens.core.data.groups import Grouping, Groups, Identities, Numbers
from compolens.core.runtime import seeds
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.interventions.ablation import Ablator, Run
from compolens.subnetworks.own_ablation import Means, OwnAblation
from compolens.subnetworks.patching import recorded_positions, select_units
from compolens.subnetworks.ranking.effects import Effects, integrated, require_finite
from compolens.subnetworks.ranking.result import top_units
from compolens.subnetworks.structural.learned import ONE_DENSITY
from compolens.subnetworks.structural.progress import Progress
from compolens.subnetworks.structural.wordings import Wording, wordings_of
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training.settings import Search, as_densities
from compolens.subnetworks.units import Selection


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
    """Measures each training example's effects once. A seed then only resamples the examples.

    Attributes:
        effects: For each subroutine, those of its training examples in all processes.
        wordings: Of the same examples, for the sham split.
    """

    searchable = ("density",)

    def __init__(self, host: Host, selection: Selection, record: dict[str, Any]) -> None:
        self._host, self._selection, self._record = host, selection, record
        self._fingerprint = fingerprint(host)
        self.effects: dict[str, Effects] = {}
        self.wordings: dict[str, list[Wording]] = {}
        self._means: Means = {}
        self._groups: dict[str, Numbers] = {}

    @staticmethod
    def default_search(arguments: dict[str, Any]) -> Search | None:
        """How many units carry a subroutine differs from model to model, so several are tried."""
        if arguments.get("density") is not None:
            return None
        only_heads = arguments.get("granularity") in ("head", ["head"], ("head",))
        return {"density": [0.03, 0.1, 0.3] if only_heads else [0.003, 0.01, 0.03, 0.1]}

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
        ablator: Ablator,
        metric: Run,
        data: Mapping[str, Iterable[Any]],
        steps: int,
        processes: ProcessGroup,
        progress: bool,
        done: Progress,
        groups: Groups,
    ) -> None:
        """Run the training examples of each subroutine."""
        host, self._means = self._host, ablator.means

        def effects_on(batch: Any) -> Effects:
            return integrated(ablator, metric, to_device(batch, host.device), steps, pooled=True)

        for name, batches in data.items():
            effects, wordings, identities, reader = [], [], [], Identities(groups)
            with processes.fail_together(), ablator.open(), faster_products(host.module):
                for batch in tqdm(
                    batches, f"Ranking for {name}", disable=not progress, leave=False
                ):
                    effects.append(done.once(batch, partial(effects_on, batch)))
                    wordings.append(wordings_of(batch, len(effects[-1])))
                    identities.append(reader.of(batch, len(effects[-1])))
            self.effects[name] = torch.cat(processes.interleave(effects))
            self.wordings[name] = [row for part in processes.interleave(wordings) for row in part]
            examples = [own for part in processes.interleave(identities) for own in part]
            self._groups[name] = Grouping.of(examples).groups
            require_finite(self.effects[name])

    def find(self, name: str, settings: RankedSettings, run: str, seed: int | str) -> Subnetwork:
        """One subroutine's units, from a resample of every subroutine's groups of examples."""
        means = {
            own: _resampled_mean(
                effects, self._groups[own], seeds.numpy_generator(settings.seed, name, own, seed)
            )
            for own, effects in self.effects.items()
        }
        return self.specific(means.pop(name), list(means.values()), settings)

    def specific(
        self, own: Float[Tensor, " unit"], others: list[Tensor], settings: RankedSettings
    ) -> Subnetwork:
        """The top units by their own effect, less their largest absolute effect on the others."""
        selection, scores = self._selection, own - torch.stack(others).abs().amax(0)
        record = self.record(settings) | self._record
        return top_units(
            selection.units,
            selection.shapes(),
            selection.granularity,
            scores.float(),
            max(1, round(settings.density * len(scores))),
            fingerprint=self._fingerprint,
            settings=record,
            ablation=OwnAblation.of(record, self._means),
        )


def _resampled_mean(
    effects: Effects, groups: Numbers, rng: np.random.Generator
) -> Float[Tensor, " unit"]:
    count = groups.max() + 1
    drawn = np.bincount(rng.integers(count, size=count), minlength=count)[groups]
    return torch.from_numpy(drawn / drawn.sum()).float() @ effects

"""Finding a subroutine's subnetwork by training a mask."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from compolens.core.runtime.seeds import derive
from compolens.hosts.adapters.base import Host
from compolens.subnetworks.selection.units import Selection, select
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training.job import Job
from compolens.subnetworks.training.loop import Training
from compolens.subnetworks.training.settings import TUNABLE, Settings, resolve

# Low, so that a mask takes every weight that helps its subroutine. The sparsest working mask
# would leave redundant weights in the model, which hide the effects of removing it.
_DEFAULT_PENALTY = 0.01


class LearnedMasks:
    """Trains a mask for each request.

    Attributes:
        reached: The weights that some mask's loss has reached.
    """

    searchable = (*TUNABLE, "weights", "density", "steps", "method")

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self.reached: set[str] = set()

    @staticmethod
    def resolve(arguments: dict[str, Any]) -> Settings:
        """The settings for the user's arguments."""
        if arguments.get("penalty") is None and arguments.get("density") is None:
            arguments = arguments | {"penalty": _DEFAULT_PENALTY}
        if len((settings := resolve(**arguments)).densities) > 1:
            raise ValueError(ONE_DENSITY)
        return settings

    @staticmethod
    def select(host: Host, candidates: list[Settings]) -> Selection:
        """All that any of these settings searches."""
        found = [select(host, c.weights, c.granularity) for c in candidates]
        weights = {name: weight for own in found for name, weight in own.weights.items()}
        units = {name: unit for own in found for name, unit in own.units.items()}
        return Selection(weights, found[0].granularity, units)

    @staticmethod
    def record(settings: Settings) -> dict[str, Any]:
        """The settings as plain data."""
        return settings.record(next(iter(settings.densities), None))

    def find(self, name: str, settings: Settings, run: str, seed: int | str) -> Subnetwork:
        """One subroutine's mask. `run` names its checkpoint and its bar."""
        own_seed = derive(settings.seed, name, seed)  # no two subroutines share their noise
        # The test itself removes each mask from the whole model, on held-out data.
        job = dataclasses.replace(self._jobs[name].variant(run), restoration=False)
        training = Training(job, dataclasses.replace(settings, seed=own_seed))
        (subnetwork,) = training.run()
        self.reached |= training.state.reached
        return subnetwork


ONE_DENSITY = "The test takes one density. To try several: search={'density': [...]}."

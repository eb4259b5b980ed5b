"""The masks while they train, where a dropped unit is patched: not to zero, or not everywhere."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Host
from compolens.run.runner import Paired, Runner
from compolens.run.shortcuts.replay import Fixed
from compolens.subnetworks.selection.patching import taps_of
from compolens.subnetworks.selection.units import Selection, counts_of
from compolens.subnetworks.training.backward.gradients import Gradients
from compolens.subnetworks.training.gates import (
    Gate,
    ScoreState,
    Step,
    gate_values,
    update_scores,
)
from compolens.subnetworks.training.job import Job
from compolens.subnetworks.training.masks.soft_masks import Gated
from compolens.subnetworks.training.pruning import Kept
from compolens.units.positions import restored_positions


class UnitGates:
    """Gates on heads, neurons or edges. It is used as `SoftMasks` is, through `loss`."""

    def __init__(
        self,
        job: Job,
        selection: Selection,
        learned: dict[str, ScoreState],
        reached: set[str],
        gate: Gate,
        *,
        steps: int,
        scale: float | None,
    ) -> None:
        self._job, self._selection, self._steps = job, selection, steps
        self._learned, self._reached = learned, reached
        self._runner: Runner
        if job.matching:
            self._runner = job.matching.runner
        else:
            taps, counts = taps_of(job.host, selection.units), counts_of(selection.units)
            positions = restored_positions(job.positions)
            self._runner = Runner(job.host, taps, counts, job.ablation, positions)
        scores = {group: state.scores for group, state in learned.items()}
        self.gradients = Gradients(scores, set(), job.processes, scale)
        self.use(gate)

    @contextmanager
    def applied(self, host: Host) -> Iterator[None]:
        """Put the hooks in place."""
        job = self._job
        with self._runner.open():
            # A stream may never end, so the means see no more of it than training does.
            most = self._steps * job.accumulate
            parts = (itertools.islice(b, b.count or most) for b in job.mean_data or [job.batches])
            self._runner.take_means(job.loss, itertools.chain(*parts), job.processes)
            yield

    @property
    def means(self) -> dict[str, Tensor]:
        """Under mean ablation, what each group is set to. Known once it is applied."""
        return self._runner.means

    def loss(self, model: Any, batch: Any) -> Float[Tensor, ""]:
        """The job's loss under the gates."""
        if self._job.matching:
            return self._job.matching.loss(Batch(self._job.host, batch), self._ablated)
        batch = self._runner.prepare(self._job.loss, Batch(self._job.host, batch))
        return self._runner.run(self._job.loss, batch, self._ablated)

    def paired(self, batch: Any, tensors: Any) -> Paired | None:
        """What `loss` takes in a graph, for a batch that has been read as these tensors."""
        return self._runner.paired(self._job.loss, Batch(self._job.host, batch), tensors)

    def recording(self) -> AbstractContextManager[Any]:
        """A block for the forward pass of a step."""
        return nullcontext()

    def use(self, gate: Gate | Kept) -> None:
        """From now on, use this gate, or exactly these units."""
        self._gates = gate if isinstance(gate, dict) else gate_values(gate, self._learned)

    def fix(self, fixed: Fixed) -> None:
        """Read the gates from these tensors."""
        self._gates = {group: fixed.put(group, gates) for group, gates in self._gates.items()}

    def update(self, loss: Float[Tensor, ""] | None, step: Step) -> None:
        """Backpropagate the step's last loss, update the scores, and move on to the next gate."""
        gradients: dict[str, Tensor] = {}
        self.gradients.finish(loss, gradients.__setitem__)
        update_scores(self._learned, gradients, step, self._selection.unit_sizes())
        members = self._selection.groups()
        self._reached.update(name for group in self.gradients.reached for name in members[group])
        self.use(step.next_gate)

    def _ablated(self, group: str, rows: int) -> Tensor:
        if (kept := self._gates[group]).dtype == torch.bool:
            return ~kept
        self.gradients.reentrant.on_read(group)
        return 1 - Gated.apply(self.gradients.leaves[group], lambda: kept)

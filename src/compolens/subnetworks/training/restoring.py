"""Measuring a round's mask with the rest restored, on the gates that trained it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from compolens.core.data.batches import count_examples
from compolens.run.ready import about
from compolens.subnetworks.selection.units import Selection
from compolens.subnetworks.sets import restoration
from compolens.subnetworks.training.gates import EXCLUDED
from compolens.subnetworks.training.job import Job, mean_loss
from compolens.subnetworks.training.pruning import Kept, Scores
from compolens.subnetworks.training.replayed import Soft
from compolens.subnetworks.training.settings import Settings


class Restoring:
    """For a search whose rounds have so many `steps`, and whose data has a pass of `in_a_pass`."""

    def __init__(
        self, job: Job, settings: Settings, selection: Selection, steps: int, in_a_pass: int
    ) -> None:
        self.draws = restoration.draws_for(steps) if job.restoration else 0
        self._sampled = restoration.spread(self.draws, min(in_a_pass or steps, steps))
        self._sample: list[Any] = []
        self._seed, self._nests = settings.seed, len(settings.densities) > 1
        # A later round searches inside an earlier mask, but a random mask is drawn from all.
        pooled = self.draws and self._nests and not job.matching
        self._pools = restoration.pools(selection.magnitudes()) if pooled else {}

    def note(self, step: int, batches: list[Any]) -> None:
        """Keep some steps' batches, as a stream may not give them again."""
        self._sample += batches[: step in self._sampled]

    def measure(
        self, job: Job, soft: Soft, kept: Kept, scores: Scores, reseed: Callable[..., None]
    ) -> dict[str, Any]:
        """The record of it, from held-out data if there is any."""
        batches = self._sample
        if job.validation is not None:
            reseed("validation")
            with job.processes.fail_together():
                batches = restoration.held_out(job.validation, self.draws)

        @contextmanager
        def as_in_training() -> Iterator[None]:
            # The user's own loss may take gradients itself.
            with torch.set_grad_enabled(about(job.loss) is None), soft.recording():
                yield

        shares = [batches[draw % (len(batches) or 1) :: self.draws] for draw in range(self.draws)]
        sizes = job.processes.gather([sum(count_examples(b) or 1 for b in own) for own in shares])

        def searched(group: str) -> Tensor | None:
            return self._pools.get(group) if self._nests else scores[group] > EXCLUDED

        def loss(units: Kept, draw: int) -> float:
            soft.use(units)
            reseed("restoration", draw)
            arguments = (job.host, job.loss, shares[draw], job.processes)
            value = mean_loss(*arguments, checked=False, around=as_in_training)
            soft.use({})  # frees the gated weights before the next draw needs room
            return value

        counts = list(map(sum, zip(*sizes, strict=True)))
        rows = restoration.measure(kept, searched, loss, counts, self._seed)
        soft.use(kept)
        data = "training" if job.validation is None else "validation"
        return {"rows": rows, "data": data, "batches": sum(job.processes.gather(len(batches)))}

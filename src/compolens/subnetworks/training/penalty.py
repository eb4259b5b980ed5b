"""The default penalty of a search with a density, for a loss in any unit."""

import itertools
import math
from functools import partial

import torch

from compolens.hosts.frozen import frozen
from compolens.run.ready import about
from compolens.subnetworks.selection.units import select
from compolens.subnetworks.training.job import Job, mean_loss
from compolens.subnetworks.training.settings import Settings
from compolens.units.gating import Gating, Transforms, changing

_USUAL = 0.6  # the default suits a cross-entropy, which is at least log 2 for a model that guesses
_DAMPING = 0.1


def suited_penalty(job: Job, settings: Settings) -> float:
    """Halved for each time that the loss is half the usual, even with the weights damped.

    Otherwise the penalty's gradient drowns that of the loss, and the mask is a random one.
    """
    with job.processes.fail_together():
        weights = select(job.host, settings.weights, settings.granularity).weights.values()
    damped: Transforms = {
        w: Gating(0, partial(w.parameter.new_full, (len(w.parameter),), _DAMPING))
        if w.kind
        else partial(torch.mul, other=_DAMPING)
        for w in weights
    }
    around = partial(torch.set_grad_enabled, about(job.loss) is None)  # a loss may take gradients
    size = 0.0
    with torch.inference_mode(False), frozen(job.host, settings.seed):
        with job.processes.fail_together():
            first = list(itertools.islice(job.batches.peek(), 1))
        for transforms in (damped, {}):
            with changing(job.host, transforms):
                loss = mean_loss(
                    job.host, job.loss, first, job.processes, checked=False, around=around
                )
            if not abs(loss) < _USUAL:
                return settings.penalty
            size = max(size, abs(loss))
    return settings.penalty / 2 ** math.floor(math.log2(_USUAL / (size or _USUAL)))

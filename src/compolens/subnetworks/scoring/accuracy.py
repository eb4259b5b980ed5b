"""Ready-made `score(model, batch)` functions. Each takes the batches of the loss of its name."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from compolens.hosts.adapters.base import Forward
from compolens.hosts.running.replay import replayable
from compolens.subnetworks.scoring import answers, readouts

__all__ = ["logit_diff", "odd_one_out"]


@replayable(answers.as_tensors)
def logit_diff(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " batch"]:
    """1 where the correct answer is the likelier, 0 where it is not, and 0.5 for a tie."""
    return (answers.log_odds(model, batch, forward).sign() + 1) / 2


@replayable(readouts.odd_one_out_as_tensors)
def odd_one_out(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " problem"]:
    """1 where the odd stimulus is picked. In a tie of n that includes it, 1 / n."""
    logits, odd = readouts.odd_one_out_logits(model, batch, forward)
    best = (logits == logits.amax(1, keepdim=True)).float()
    return best.gather(1, odd[:, None])[:, 0] / best.sum(1)

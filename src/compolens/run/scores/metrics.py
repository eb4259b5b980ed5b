"""Ready-made `metric(model, batch)` functions, which give one number for each example.

A higher value is better. `logit_diff` and `prob_diff` take the batches of `losses.logit_diff`.
"""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward
from compolens.run.ready import ready
from compolens.run.scores import likelihoods, sentences

__all__ = ["logit_diff", "minimal_pairs", "prob_diff"]


@ready(likelihoods.as_tensors)
def logit_diff(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " batch"]:
    """The correct answer's logit minus the incorrect one's.

    For answers of several tokens, and for lists, it is `log P(correct) - log P(incorrect)`.

    Examples:
        >>> differences = cl.metrics.logit_diff(model, (["The keys"], [" are"], [" is"]))
    """
    return likelihoods.log_odds(Batch.of(model, batch), forward)


@ready(likelihoods.as_tensors)
def prob_diff(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, " batch"]:
    """The probability of the correct answers minus that of the incorrect ones.

    Examples:
        >>> differences = cl.metrics.prob_diff(model, (["The keys"], [" are"], [" is"]))
    """
    return likelihoods.probability_differences(Batch.of(model, batch), forward)


@ready(sentences.as_tensors)
def minimal_pairs(model: Any, batch: Any, *, tokenizer: Any = None) -> Float[Tensor, " pair"]:
    """`log P(good sentence) - log P(bad sentence)`, on the batches of `losses.minimal_pairs`.

    Examples:
        >>> differences = cl.metrics.minimal_pairs(model, (["The keys are"], ["The keys is"]))
    """
    return sentences.log_odds(Batch.of(model, batch), tokenizer)

"""Ready-made `metric(model, batch)` functions, which give one number for each example.

A higher value is better. `logit_diff` and `prob_diff` take the batches of `losses.logit_diff`.
"""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.twins import has_counterfactual, swapped
from compolens.hosts.adapters.base import Forward
from compolens.run.ready import ready
from compolens.run.scores import likelihoods, sentences

__all__ = ["log_odds_ratio", "logit_diff", "minimal_pairs", "prob_diff"]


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


@ready()
def log_odds_ratio(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " batch"]:
    """The `logit_diff` of each prompt minus that of its counterfactual, for the same answers.

    It is 0 for a model that ignores what the two differ in, whichever answer it prefers. Its fall
    under a patch is the log odds-ratio of CausalGym (Arora, Jurafsky and Potts, 2024).

    Examples:
        >>> twins = {"text": ["The keys"], "counterfactual": ["The key"]}
        >>> batch = twins | {"correct": [" are"], "incorrect": [" is"]}
        >>> ratios = cl.metrics.log_odds_ratio(model, batch)
    """
    if not has_counterfactual((read := Batch.of(model, batch)).source):
        raise ValueError(
            "log_odds_ratio compares each prompt with its twin, so a batch must be a mapping with "
            "the key 'counterfactual'. Without twins, use logit_diff."
        )
    return likelihoods.log_odds(read, forward) - likelihoods.log_odds(read.read(swapped), forward)


@ready(sentences.as_tensors)
def minimal_pairs(model: Any, batch: Any, *, tokenizer: Any = None) -> Float[Tensor, " pair"]:
    """`log P(good sentence) - log P(bad sentence)`, on the batches of `losses.minimal_pairs`.

    Examples:
        >>> differences = cl.metrics.minimal_pairs(model, (["The keys are"], ["The keys is"]))
    """
    return sentences.log_odds(Batch.of(model, batch), tokenizer)

"""Ready-made `score(model, batch)` functions, which give one accuracy for each example.

To set an option, use `functools.partial(score, ...)`.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward
from compolens.run.ready import ready
from compolens.run.scores import likelihoods, metrics, sentences
from compolens.run.scores import odd_one_out as oddness
from compolens.run.scores.exact_match import exact_match

__all__ = ["exact_match", "logit_diff", "minimal_pairs", "odd_one_out"]


@ready(likelihoods.as_tensors, metric=metrics.logit_diff, accuracy=True)
def logit_diff(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " batch"]:
    """1 where the correct answer is the likelier, 0 where it is not, and 0.5 for a tie.

    Examples:
        >>> right = cl.accuracy.logit_diff(model, (["The keys"], [" are"], [" is"]))
    """
    return likelihoods.right(metrics.logit_diff(model, batch, forward=forward))


@ready(sentences.as_tensors, metric=metrics.minimal_pairs, accuracy=True, chance=0.5)
@torch.no_grad()
def minimal_pairs(model: Any, batch: Any, *, tokenizer: Any = None) -> Float[Tensor, " pair"]:
    """1 where the acceptable sentence is the likelier, 0 where it is not, and 0.5 for a tie.

    A causal model gives a sentence's total log-probability, after BOS. An encoder gives the sum
    over its tokens, each masked in turn. An encoder-decoder gives that of the sentence as the
    output for the batch's `text`.

    Args:
        model: A language model of any host.
        batch: `(good, bad)`, or a mapping with `sentence_good` and `sentence_bad`, as from
            `read_blimp`. Each is a list of strings or, for a causal model, a batch of tokens.
        tokenizer: For text, if the model holds none.

    Examples:
        >>> right = cl.accuracy.minimal_pairs(model, (["The keys are here"], ["The keys is here"]))
    """
    return likelihoods.right(metrics.minimal_pairs(model, batch, tokenizer=tokenizer))


@ready(oddness.as_tensors, accuracy=True)
def odd_one_out(
    model: Any, batch: Any, *, forward: Forward | None = None
) -> Float[Tensor, " problem"]:
    """1 where the odd stimulus is picked. In a tie of n that includes it, 1 / n.

    Examples:
        >>> right = cl.accuracy.odd_one_out(model, (stimuli, odd))
    """
    logits, odd = oddness.logits(Batch.of(model, batch), forward)
    best = (logits == logits.amax(1, keepdim=True)).float()
    return best.gather(1, odd[:, None])[:, 0] / best.sum(1)

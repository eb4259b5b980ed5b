"""Ready-made losses. Each is a `loss(model, batch)` that works on every host.

A batch of text or tokens is a list of strings, a tensor of ids, or a mapping with `text` or with
`input_ids` and `attention_mask`. Padding never counts. To run the model your own way, use
`functools.partial(loss, forward=lambda model, batch: ...)`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.padding import LEFT_OUT
from compolens.hosts.adapters.base import Forward
from compolens.hosts.weights.naming import unmasked
from compolens.run.ready import ready
from compolens.run.scores import accuracy, likelihoods, metrics, sentences
from compolens.run.scores import odd_one_out as oddness
from compolens.run.shortcuts import chunked_logits

__all__ = ["kl", "logit_diff", "minimal_pairs", "next_token", "odd_one_out"]


@ready(lambda batch: batch.as_tokens.inputs)
def next_token(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean cross-entropy of each token given those before it.

    If the batch has `labels`, they are the targets, as in Hugging Face: -100 leaves one out.

    Examples:
        >>> loss = cl.losses.next_token(model, ["The keys are here", "The dog is old"])
    """
    batch = Batch.of(model, batch)
    host, tokens = batch.host, batch.tokens
    if host.encoder_decoder:
        targets = tokens["labels"]
    elif host.causal is False:
        raise ValueError(
            "next_token needs a causal language model, and this one sees the tokens that it "
            "should predict. Use compolens.losses.kl, or a loss of your own."
        )
    else:
        # Shifting the targets, not the logits, saves copying the largest tensor of the step.
        targets = tokens.get("labels", tokens["input_ids"])[:, 1:].long()
        if (real := tokens.get("attention_mask")) is not None:
            targets = targets.masked_fill((real[:, 1:] == 0) | (real[:, :-1] == 0), LEFT_OUT)
        targets = F.pad(targets, (0, 1), value=LEFT_OUT)
    targets = targets.to(host.device)
    if not forward and (losses := chunked_logits.cross_entropies(batch, targets)) is not None:
        return losses.sum() / (targets != LEFT_OUT).sum().to(losses.device)
    logits = batch.logits(forward)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten().to(logits.device))


@ready(likelihoods.as_tensors, metric=metrics.logit_diff)
def logit_diff(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean `softplus(incorrect logit - correct logit)`, after each prompt or at its mask token.

    It falls as the logit difference grows, and flattens once the model is confident. The plain
    difference has no lower bound, and would reward a mask for inflating logits without end.

    The batch is `(inputs, correct, incorrect)`, or a mapping with those last two keys. Answers
    are token ids, a classifier's classes, strings, or lists of answers that all count. For
    answers of several tokens and for lists, the difference is `log P(correct) - log P(incorrect)`.

    Examples:
        >>> loss = cl.losses.logit_diff(model, (["The keys"], [" are"], [" is"]))
    """
    return F.softplus(-likelihoods.log_odds(Batch.of(model, batch), forward)).mean()


@ready(sentences.as_tensors, metric=metrics.minimal_pairs)
def minimal_pairs(model: Any, batch: Any, *, tokenizer: Any = None) -> Float[Tensor, ""]:
    """Mean `softplus(log P(bad sentence) - log P(good sentence))`.

    It takes the batches of `compolens.accuracy.minimal_pairs`, and scores sentences as that does.

    Examples:
        >>> loss = cl.losses.minimal_pairs(model, (["The keys are here"], ["The keys is here"]))
    """
    return F.softplus(-sentences.log_odds(Batch.of(model, batch), tokenizer)).mean()


@ready(lambda batch: batch.as_tokens.inputs)
def kl(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean KL divergence of the masked model's predictions from the whole model's.

    Examples:
        >>> subnet = cl.find_subnetwork(model, batches, loss=cl.losses.kl, density=0.1)
    """
    batch = Batch.of(model, batch)
    if not forward and (each := chunked_logits.divergences(batch)) is not None:
        return each.sum() / batch.real.sum().to(each.device)
    with unmasked(model), torch.no_grad():
        whole = batch.logits(forward).log_softmax(-1)
    logits = batch.logits(forward)
    if logits.shape[-1] == 1 or logits.ndim > 3:
        raise ValueError(
            f"kl needs logits with the classes on the last axis, not {tuple(logits.shape)}. "
            "Rearrange them with functools.partial(compolens.losses.kl, forward=...)."
        )
    divergence = F.kl_div(logits.log_softmax(-1), whole, reduction="none", log_target=True).sum(-1)
    real = batch.output_real
    if real is None or real.shape != divergence.shape:
        return divergence.mean()
    real = real.to(divergence.device)
    return divergence.where(real, 0).sum() / real.sum()


@ready(oddness.as_tensors, accuracy=accuracy.odd_one_out)
def odd_one_out(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Cross-entropy of picking the stimulus least like the others (Lepori et al., 2023).

    The batch is `(stimuli, odd)`, or a mapping with the key `odd`; stimuli are laid out
    `[problem, stimulus, ...]`. A stimulus is embedded as the model's output or, for a
    transformer, its last block's state at the first token (the last, if the model is causal);
    on a Hugging Face model, that is after any final norm.
    `forward` gets the stimuli as one flat batch, and returns their embeddings.

    Examples:
        >>> loss = cl.losses.odd_one_out(model, (stimuli, odd))
    """
    return F.cross_entropy(*oddness.logits(Batch.of(model, batch), forward))

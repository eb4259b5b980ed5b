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

from compolens.core.data.padding import LEFT_OUT
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.running import chunked_logits, sentences
from compolens.hosts.running.replay import replayable
from compolens.hosts.weights.naming import unmasked
from compolens.subnetworks.scoring import answers, readouts

__all__ = ["kl", "logit_diff", "minimal_pairs", "next_token", "odd_one_out"]


@replayable(readouts.as_tensors)
def next_token(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean cross-entropy of each token given those before it.

    If the batch has `labels`, they are the targets, as in Hugging Face: -100 leaves one out.
    """
    host = host_of(model)
    tokens = host.tokens(batch)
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
    if (
        not forward
        and (losses := chunked_logits.cross_entropies(host, tokens, targets)) is not None
    ):
        return losses.sum() / (targets != LEFT_OUT).sum().to(losses.device)
    logits = readouts.logits(model, batch, forward)[0]
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten().to(logits.device))


@replayable(answers.as_tensors)
def logit_diff(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean `softplus(incorrect logit - correct logit)`, at each prompt's last token.

    It falls as the logit difference grows, and flattens once the model is confident. The plain
    difference has no lower bound, and would reward a mask for inflating logits without end.

    The batch is `(inputs, correct, incorrect)`, or a mapping with those last two keys. Answers
    are token ids, a classifier's classes, strings, or lists of answers that all count. For
    answers of several tokens and for lists, the difference is `log P(correct) - log P(incorrect)`.
    """
    return F.softplus(-answers.log_odds(model, batch, forward)).mean()


@replayable(sentences.as_tokens)
def minimal_pairs(model: Any, batch: Any, *, tokenizer: Any = None) -> Float[Tensor, ""]:
    """Mean `softplus(log P(bad sentence) - log P(good sentence))`.

    It takes the batches of `compolens.accuracy.minimal_pairs`, and scores sentences as that does.
    """
    return F.softplus(-sentences.log_odds(host_of(model), batch, tokenizer)).mean()


@replayable(readouts.as_tensors)
def kl(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Mean KL divergence of the masked model's predictions from the whole model's."""
    host = host_of(model)
    if not forward and host.unembedding() and host.holds_tokens(batch):
        tokens = host.tokens(batch)
        counted = tokens.get("attention_mask", torch.ones_like(tokens["input_ids"])) != 0
        fits = counted.shape == tokens["input_ids"].shape
        if fits and (each := chunked_logits.divergences(host, tokens, counted)) is not None:
            return each.sum() / counted.sum().to(each.device)
    with unmasked(model), torch.no_grad():
        whole = readouts.logits(model, batch, forward)[0].log_softmax(-1)
    logits, tokens = readouts.logits(model, batch, forward)
    if logits.shape[-1] == 1 or logits.ndim > 3:
        raise ValueError(
            f"kl needs logits with the classes on the last axis, not {tuple(logits.shape)}. "
            "Rearrange them with functools.partial(compolens.losses.kl, forward=...)."
        )
    divergence = F.kl_div(logits.log_softmax(-1), whole, reduction="none", log_target=True).sum(-1)
    real = host.output_mask(tokens)
    if real is None or real.shape != divergence.shape:
        return divergence.mean()
    real = real.to(divergence.device)
    return divergence.where(real, 0).sum() / real.sum()


@replayable(readouts.odd_one_out_as_tensors)
def odd_one_out(model: Any, batch: Any, *, forward: Forward | None = None) -> Float[Tensor, ""]:
    """Cross-entropy of picking the stimulus least like the others (Lepori et al., 2023).

    The batch is `(stimuli, odd)`, or a mapping with the key `odd`; stimuli are laid out
    `[problem, stimulus, ...]`. A stimulus is embedded as the model's output or, for a
    transformer, its last block's state at the first token (the last, if the model is causal);
    on a Hugging Face model, that is after any final norm.
    `forward` gets the stimuli as one flat batch, and returns their embeddings.
    """
    return F.cross_entropy(*readouts.odd_one_out_logits(model, batch, forward))

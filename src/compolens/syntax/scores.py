"""Exact match and minimal pairs, on any host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.core.checks import require_integer
from compolens.core.data.batches import is_text
from compolens.core.data.padding import LEFT_OUT
from compolens.hosts.adapters.base import Host, main_output
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.running import sentences
from compolens.hosts.running.generation import generate
from compolens.hosts.running.replay import replayable
from compolens.hosts.running.sentences import Tokens, ids_and_mask, required, tokenized


@torch.no_grad()
@replayable(sentences.as_tokens)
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
    """
    if tokenizer is not None and not any(map(is_text, sentences._sides(batch))):
        raise ValueError("These pairs are tokens already, so leave out tokenizer=, or pass text.")
    difference = sentences.log_odds(host_of(model), batch, tokenizer)
    return ((difference.sign() + 1) / 2).where(difference.isfinite(), torch.nan)


@torch.no_grad()
def exact_match(
    model: Any, batch: Any, *, tokenizer: Any = None, beams: int = 1, stop: str | None = None
) -> Float[Tensor, " batch"]:
    """1 where the model generates exactly the target, and otherwise 0.

    Args:
        model: A causal or encoder-decoder model of any host.
        batch: `(inputs, targets)`, or a mapping with `target` beside `text` or `input_ids`.
            Targets are strings, and outer white space does not count. Or the batch has `labels`,
            as for training: token ids that end with the end token, and -100 elsewhere.
        tokenizer: For text, if the model holds none. Its end token also ends an encoder-decoder's
            `labels`.
        beams: The width of the beam search. With 1 and `labels`, one forward pass is enough:
            greedy decoding gives the target exactly when each of its tokens is the likeliest.
        stop: Text at which an output ends, such as a line break, besides the end token.
    """
    require_integer("beams", beams, minimum=1)
    if stop is not None and not (isinstance(stop, str) and stop):
        raise ValueError(f"stop must be some text, such as a line break, not {stop!r}.")
    host = host_of(model)
    if host.causal is False and not host.encoder_decoder:
        raise ValueError("exact_match needs a model that generates. Try minimal_pairs.")
    if isinstance(batch, Mapping) and "labels" in batch and "target" not in batch:
        if stop is not None or (tokenizer is not None and not host.encoder_decoder):
            raise ValueError(
                f"{'stop' if stop else 'tokenizer'}= has no effect on a batch with 'labels', which "
                "is compared token by token. Leave it out, or give text under 'target'."
            )
        ending = tokenizer or getattr(host.generator, "config", None)
        return _matches_labels(
            host, host.tokens(batch), beams, getattr(ending, "eos_token_id", None)
        )
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], str):
        inputs, targets = batch
    else:
        targets = required(batch, "target")
        inputs = batch if "input_ids" in batch else required(batch, "text")
    tokens, tokenizer = tokenized(host, inputs, tokenizer), tokenizer or host.tokenizer
    if len(targets) != len(tokens["input_ids"]) or not all(isinstance(t, str) for t in targets):
        raise ValueError("exact_match needs one string as the target of each input.")
    # Twice the length, as a model may spell the same text in more tokens.
    limit = 2 * max(map(len, tokenizer(list(targets))["input_ids"])) + 2
    rows = generate(
        host, *ids_and_mask(host, tokens), limit=limit, beams=beams, end=tokenizer.eos_token_id
    )
    texts = tokenizer.batch_decode(
        rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    texts = [text.lstrip().split(stop)[0] for text in texts] if stop else texts
    right = [text.strip() == target.strip() for text, target in zip(texts, targets, strict=True)]
    return torch.tensor(right, device=host.device).float()


CHANCE = {minimal_pairs: 0.5, exact_match: 0.0}


def _matches_labels(host: Host, tokens: Tokens, beams: int, end: Any) -> Float[Tensor, " batch"]:
    labels = tokens["labels"]
    ids, real = ids_and_mask(host, tokens)
    if not host.encoder_decoder:
        labels = labels.masked_fill(real == 0, LEFT_OUT)
    elif end is not None:
        # Leave out the padding after the end token. At a target's start, that token is no end.
        ends = torch.isin(labels, torch.as_tensor(end, device=labels.device))[:, 1:-1]
        after = F.pad(ends.cumsum(1) > 0, (2, 0))[:, : labels.shape[1]]
        labels = labels.masked_fill(after, LEFT_OUT)
    wanted = labels != LEFT_OUT
    if beams == 1:
        inputs = {k: v for k, v in tokens.items() if k != "labels" or host.encoder_decoder}
        best = main_output(host.run(inputs)).argmax(-1).to(labels.device)
        if not host.encoder_decoder:
            best, labels, wanted = best[:, :-1], labels[:, 1:], wanted[:, 1:]
        # A row with no target has no score.
        return ((best == labels) | ~wanted).all(1).float().where(wanted.any(1), torch.nan)
    prompt = real if host.encoder_decoder else real * (wanted.cumsum(1) == 0)
    targets = [row[keep].tolist() for row, keep in zip(labels.cpu(), wanted.cpu(), strict=True)]
    rows = generate(host, ids, prompt, limit=max(map(len, targets)) + 4, beams=beams, end=None)
    right = [row[: len(t)] == t if t else torch.nan for row, t in zip(rows, targets, strict=True)]
    return torch.tensor(right, device=host.device).float()

"""How likely a language model finds whole sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.core.data.batches import is_text, to_device
from compolens.core.data.examples import SIDES
from compolens.core.data.padding import LEFT_OUT, padded, padded_tokens
from compolens.hosts.adapters.base import Host, encoded
from compolens.hosts.running.chunked_logits import cross_entropies
from compolens.hosts.running.logits import logits_of

_MASKED_ROWS = 64

Tokens = dict[str, Tensor]


def log_odds(host: Host, batch: Any, tokenizer: Any) -> Float[Tensor, " pair"]:
    """The log-probability of each acceptable sentence, minus that of its unacceptable twin."""
    sides = _sides(batch)
    if host.encoder_decoder:
        source = tokenized(host, _source(batch), tokenizer)
        good, bad = (_seq2seq_score(host, source, s, tokenizer or host.tokenizer) for s in sides)
    elif host.causal is False:
        good, bad = (_masked_score(host, side, tokenizer or host.tokenizer) for side in sides)
    else:
        good, bad = (_causal_score(host, side, tokenizer) for side in sides)
    if good.shape != bad.shape:
        raise ValueError(f"The batch has {len(good)} good sentences, but {len(bad)} bad ones.")
    return good - bad


def as_tokens(host: Host, batch: Any) -> tuple[Tokens, ...] | None:
    """A batch of tensors with the same `log_odds`, if the model is causal."""
    if host.encoder_decoder or host.causal is False:
        return None
    return tuple(_causal_tokens(host, side, None) for side in _sides(batch))


def _sides(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and all(side in batch for side in SIDES):
        return [batch[side] for side in SIDES]
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], str):
        return list(batch)
    raise ValueError(
        "minimal_pairs needs batches of (good sentences, bad sentences), or mappings with "
        "'sentence_good' and 'sentence_bad', as compolens.read_blimp gives."
    )


def _causal_tokens(host: Host, sentences: Any, tokenizer: Any) -> Tokens:
    if is_text(sentences):
        tokenizer = tokenizer or host.tokenizer
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        rows = tokenizer(list(sentences), add_special_tokens=False)["input_ids"]
        sentences = _padded(host, [row if row[:1] == [start] else [start, *row] for row in rows])
    ids, real = ids_and_mask(host, host.tokens(sentences))
    return {"input_ids": ids, "attention_mask": real}


def _causal_score(host: Host, sentences: Any, tokenizer: Any) -> Float[Tensor, " sentence"]:
    ids, real = _causal_tokens(host, sentences, tokenizer).values()
    targets = ids[:, 1:].masked_fill((real[:, 1:] == 0) | (real[:, :-1] == 0), LEFT_OUT)
    # Nothing is predicted from the last position.
    tokens = {"input_ids": ids[:, :-1], "attention_mask": real[:, :-1]}
    if (losses := cross_entropies(host, tokens, targets)) is not None:
        return -losses.sum(1).to(targets.device)
    return _log_probability(logits_of(host, host.run(tokens)), targets)


def _seq2seq_score(host: Host, source: Tokens, sentences: Any, tokenizer: Any) -> Tensor:
    labels = padded(tokenizer(text_target=list(sentences))["input_ids"], LEFT_OUT).to(host.device)
    return _log_probability(logits_of(host, host.run(source | {"labels": labels})), labels)


def _masked_score(host: Host, sentences: Any, tokenizer: Any) -> Float[Tensor, " sentence"]:
    spelled = tokenizer(list(sentences), return_special_tokens_mask=True)
    ids, real = ids_and_mask(host, _padded(host, spelled["input_ids"]))
    special = padded(spelled["special_tokens_mask"], 1).to(ids.device)
    total = torch.zeros(ids.shape, device=ids.device)
    for part in (special == 0).nonzero().split(_MASKED_ROWS):
        rows, places = part.T
        masked = ids[rows].scatter(1, places[:, None], tokenizer.mask_token_id)
        logits = logits_of(host, host.run({"input_ids": masked, "attention_mask": real[rows]}))
        at_masks = logits[range(len(rows)), places][:, None]
        total[rows, places] = _log_probability(at_masks, ids[rows, places][:, None])
    return total.sum(1)


def _log_probability(
    logits: Float[Tensor, "batch position token"], targets: Int[Tensor, "batch position"]
) -> Float[Tensor, " batch"]:
    flat = targets.flatten().to(logits.device)
    losses = F.cross_entropy(logits.flatten(0, 1), flat, reduction="none")
    return -losses.view(targets.shape).sum(1).to(targets.device)


def tokenized(host: Host, inputs: Any, tokenizer: Any) -> Tokens:
    """The tokens of text or of ids. A given tokenizer stands in for the model's."""
    if tokenizer is not None and is_text(inputs):
        return _padded(host, [encoded(tokenizer, text) for text in inputs])
    return host.tokens(inputs)


def ids_and_mask(host: Host, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """The token ids, and 1 where they are not padding."""
    found = host.real_tokens(tokens)
    assert found is not None
    return found[0], found[1].long()


def _padded(host: Host, rows: Sequence[Sequence[int]]) -> Tokens:
    return to_device(padded_tokens(rows), host.device)


def required(batch: Any, key: str) -> Any:
    """An entry of a batch."""
    if not isinstance(batch, Mapping) or key not in batch:
        raise ValueError(f"This score needs each batch to be a mapping with the key {key!r}.")
    return batch[key]


def _source(batch: Any) -> Any:
    """An encoder-decoder's input. BLiMP's `text` is only the start of its sentences."""
    text = required(batch, "text")
    if "correct" in batch and all(map(str.startswith, batch[SIDES[0]], text)):
        raise ValueError(
            "An encoder-decoder scores each sentence as the output for the batch's 'text', but "
            "here that is the start of the sentence. Put the model's input under 'text'."
        )
    return text

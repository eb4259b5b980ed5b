"""How likely a language model finds whole sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.tokens import start_token, without_added_end
from compolens.core.data.batches import is_text
from compolens.core.data.examples import COUNTERFACTUAL, SIDES
from compolens.core.data.padding import LEFT_OUT, padded, padded_tokens
from compolens.run.shortcuts.chunked_logits import cross_entropies

_MASKED_ROWS = 64
_NOT_OF_A_SIDE = (*SIDES, COUNTERFACTUAL, "text", "input_ids", "attention_mask", "labels")

Scores = Float[Tensor, " sentence"]


def log_odds(batch: Batch, tokenizer: Any) -> Float[Tensor, " pair"]:
    """The log-probability of each acceptable sentence, minus that of its unacceptable twin."""
    host, sides = batch.host, _sides(batch.source)
    if tokenizer is not None and not any(map(is_text, sides)):
        raise ValueError("These pairs are tokens already, so leave out tokenizer=, or pass text.")
    if host.encoder_decoder or host.causal is False:
        score = _seq2seq_score if host.encoder_decoder else _masked_score
        good, bad = (score(batch, side, tokenizer) for side in sides)
        equal = torch.tensor([a == b for a, b in zip(*sides, strict=False)], device=good.device)
    else:
        ours, theirs = _causal_sides(batch, tokenizer) if tokenizer else batch.read(_causal_sides)
        good, bad, equal = _causal_score(ours), _causal_score(theirs), _equal_rows(ours, theirs)
    if good.shape != bad.shape:
        raise ValueError(f"The batch has {len(good)} good sentences, but {len(bad)} bad ones.")
    # Beside other sentences, equal ones are rounded differently.
    return (good - bad).where(~equal.to(good.device), 0)


def as_tensors(batch: Batch) -> tuple[Any, ...] | None:
    """A batch of tensors with the same `log_odds`, if the model is causal."""
    if batch.host.encoder_decoder or batch.host.causal is False:
        return None
    return tuple(side.inputs for side in batch.read(_causal_sides))


def _sides(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and all(side in batch for side in SIDES):
        return [batch[side] for side in SIDES]
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], str):
        return list(batch)
    raise ValueError(
        "minimal_pairs needs batches of (good sentences, bad sentences), or mappings with "
        "'sentence_good' and 'sentence_bad', as compolens.read_blimp gives."
    )


def _shared(batch: Batch) -> dict[str, Any]:
    """The inputs that both sides get, such as an image."""
    entries = batch.source if isinstance(batch.source, Mapping) else {}
    return {key: x for key, x in entries.items() if key not in _NOT_OF_A_SIDE}


def _causal_sides(batch: Batch, tokenizer: Any = None) -> list[Batch]:
    """Each sentence after the start token, so that its first word counts, and with no end token."""
    host, sides = batch.host, []
    for side in _sides(batch.source):
        own = tokenizer or (host.tokenizer if is_text(side) else host.own_tokenizer)
        if is_text(side):
            side = padded_tokens(own(list(side), add_special_tokens=False)["input_ids"])
        read = Batch(host, _shared(batch) | Batch(host, side, own).tokens)
        ids, real = read.ids, read.real
        assert ids is not None
        assert real is not None
        read = read.packed(without_added_end(ids, real, own))
        sides.append(_started(read, start_token(host, own)))
    return sides


def _started(batch: Batch, start: int | None) -> Batch:
    if start is None:
        return batch
    ids, real = batch.tokens["input_ids"], batch.tokens["attention_mask"] != 0
    lacks = ids[:, :1] != start
    origins = torch.arange(ids.shape[1] + 1, device=ids.device) - lacks.long()
    inside = origins.clamp(0, ids.shape[1] - 1)
    real = (real.gather(1, inside) & (origins == inside)) | (origins < 0)
    return batch.relaid(ids.gather(1, inside).where(origins >= 0, start), real, inside)


def _causal_score(batch: Batch) -> Scores:
    ids, real = batch.tokens["input_ids"], batch.tokens["attention_mask"] != 0
    targets = ids[:, 1:].masked_fill(~real[:, 1:], LEFT_OUT)
    # Nothing is predicted from a sentence's last token, so no row has it.
    columns = torch.arange(targets.shape[1], device=ids.device).expand_as(targets)
    prompts = batch.relaid(ids[:, :-1], real[:, 1:] | (columns == 0), columns)
    if (losses := cross_entropies(prompts, targets)) is not None:
        return -losses.sum(1).to(targets.device)
    return _log_probability(prompts.logits(), targets)


def _equal_rows(ours: Batch, theirs: Batch) -> Tensor:
    rows = [
        b.tokens["input_ids"].where(b.tokens["attention_mask"] != 0, -1) for b in (ours, theirs)
    ]
    width, count = max(ids.shape[1] for ids in rows), min(map(len, rows))
    a, b = (F.pad(ids[:count], (0, width - ids.shape[1]), value=-1) for ids in rows)
    equal = (a == b).all(1)
    for key, x in ours.inputs.items():  # the same words may come with two images
        other = theirs.inputs.get(key)
        if isinstance(x, Tensor) and x.is_floating_point() and isinstance(other, Tensor):
            alike = x.shape == other.shape and len(x) == count
            equal = equal & (alike and (x == other).view(count, -1).all(1))
    return equal


def _seq2seq_score(batch: Batch, sentences: Any, tokenizer: Any) -> Scores:
    host, text = batch.host, required(batch.source, "text")
    if "correct" in batch.source and all(map(str.startswith, batch.source[SIDES[0]], text)):
        raise ValueError(  # as in BLiMP
            "An encoder-decoder scores each sentence as the output for the batch's 'text', but "
            "here that is the start of the sentence. Put the model's input under 'text'."
        )
    rows = (tokenizer or host.tokenizer)(text_target=list(sentences))["input_ids"]
    labels = padded(rows, LEFT_OUT).to(host.device)
    whole = Batch(host, _shared(batch) | {"text": text, "labels": labels}, tokenizer)
    return _log_probability(whole.logits(), labels)


def _masked_score(batch: Batch, sentences: Any, tokenizer: Any) -> Scores:
    host, tokenizer = batch.host, tokenizer or batch.host.tokenizer
    spelled = tokenizer(list(sentences), return_special_tokens_mask=True)
    ids, real = (x.to(host.device) for x in padded_tokens(spelled["input_ids"]).values())
    special = padded(spelled["special_tokens_mask"], 1).to(ids.device)
    total, shared = torch.zeros(ids.shape, device=ids.device), _shared(batch)
    for part in (special == 0).nonzero().split(_MASKED_ROWS):
        rows, places = part.T
        masked = ids[rows].scatter(1, places[:, None], tokenizer.mask_token_id)
        inputs = host.readable(shared | {"input_ids": masked, "attention_mask": real[rows]})
        inputs = {k: _at_rows(x, rows) if k in shared else x for k, x in inputs.items()}
        at_masks = Batch(host, inputs).logits()[range(len(rows)), places][:, None]
        total[rows, places] = _log_probability(at_masks, ids[rows, places][:, None])
    return total.sum(1)


def _at_rows(column: Any, rows: Int[Tensor, " row"]) -> Any:
    if isinstance(column, Tensor):
        return column[rows.to(column.device)]
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column


def _log_probability(
    logits: Float[Tensor, "batch position token"], targets: Int[Tensor, "batch position"]
) -> Scores:
    flat = targets.flatten().to(logits.device)
    losses = F.cross_entropy(logits.flatten(0, 1), flat, reduction="none")
    return -losses.view(targets.shape).sum(1).to(targets.device)


def required(batch: Any, key: str) -> Any:
    """An entry of a user's batch."""
    if not isinstance(batch, Mapping) or key not in batch:
        raise ValueError(f"This score needs each batch to be a mapping with the key {key!r}.")
    return batch[key]

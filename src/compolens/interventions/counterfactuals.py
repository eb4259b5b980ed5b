"""A batch with its counterfactuals in the place of its prompts."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.core.data.batches import is_text
from compolens.core.data.examples import COUNTERFACTUAL, INPUT_KEYS
from compolens.core.names import brief
from compolens.hosts.adapters.base import Host

Ids = Int[Tensor, "batch position"]
Tokens = tuple[Ids | None, Bool[Tensor, "batch position"]]  # the ids, and which are not padding


def has_counterfactual(batch: Any) -> bool:
    """Whether a batch brings counterfactuals."""
    return isinstance(batch, Mapping) and COUNTERFACTUAL in batch


def swapped(host: Host, batch: Any) -> dict[str, Any]:
    """The batch to run for the counterfactual values. Its tokens lie where the prompt's do."""
    if not has_counterfactual(batch):
        raise ValueError(
            "ablation='counterfactual' needs each batch to be a mapping with the key "
            f"{COUNTERFACTUAL!r}: for each prompt, one that differs from it in one respect. "
            "Without such prompts, use ablation='mean'."
        )
    other = batch[COUNTERFACTUAL]
    if "input_ids" in batch:
        return {**batch, "input_ids": _laid_out(host, batch, other)}
    key = _prompt_key(batch)
    own = batch[key]
    if is_text(own) and is_text(other):
        _require_same_rows(own, other)
        if getattr(host.model, "tokenizer", None) is not None:
            require_same_counts(host, _tokens(host, own), _tokens(host, other), COUNTERFACTUAL)
    elif not (isinstance(own, Tensor) and isinstance(other, Tensor)):
        raise TypeError(
            f"A counterfactual must be of its prompt's kind, but {key!r} holds a "
            f"{type(own).__name__} and {COUNTERFACTUAL!r} a {type(other).__name__}. Give both as "
            "lists of strings, or both as tensors."
        )
    elif own.shape != other.shape:
        raise ValueError(
            f"{COUNTERFACTUAL!r} has shape {list(other.shape)}, but {key!r} has {list(own.shape)}. "
            "Give each input one counterfactual of its own shape."
        )
    return {**batch, key: other}


def require_same_counts(host: Host, prompts: Tokens, others: Tokens, called: str) -> None:
    """Refuse the first row whose two inputs differ in their number of tokens."""
    counts = prompts[1].sum(1).cpu(), others[1].sum(1).cpu()
    for row in (counts[0] != counts[1]).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"In row {row} of the batch, the prompt has {_spelled(host, prompts, row)}, but its "
            f"{called} has {_spelled(host, others, row)}. Values are patched token by token, so "
            "both need the same number: reword one, or leave the row out. If some of these "
            "tokens are padding, give the input as a mapping with its attention_mask."
        )


def _spelled(host: Host, tokens: Tokens, row: int) -> str:
    ids, real = tokens
    own = real[row % len(real)].cpu()
    count = f"{int(own.sum())} tokens"
    if ids is None or ids.shape[1] != len(own):
        return count
    listed = ids[row % len(ids)].cpu()[own].tolist()
    if (tokenizer := getattr(host.model, "tokenizer", None)) is not None:
        listed = [tokenizer.decode([token]) for token in listed]
    return f"{count}, {listed}"


def _prompt_key(batch: Mapping[str, Any]) -> str:
    if known := [key for key in ("text", *INPUT_KEYS) if key in batch]:
        return known[0]
    others = [key for key in batch if key not in (COUNTERFACTUAL, "correct", "incorrect")]
    if len(others) > 1:
        others = [key for key in others if _form(batch[key]) == _form(batch[COUNTERFACTUAL])]
    if len(others) != 1:
        raise ValueError(
            f"Cannot tell which of {brief(batch, 8)} the counterfactual stands in for. Call that "
            "entry 'text', 'input_ids', 'images' or 'input'."
        )
    return others[0]


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else is_text(value)


def _tokens(host: Host, inputs: Any) -> tuple[Ids, Bool[Tensor, "batch position"]]:
    if (found := host.real_tokens(inputs)) is None:
        raise TypeError(
            f"The prompts are tokens, so {COUNTERFACTUAL!r} must be a tensor of token ids, a "
            "mapping with input_ids and attention_mask, or a list of strings."
        )
    return found


def _laid_out(host: Host, batch: Mapping[str, Any], other: Any) -> Ids:
    """The counterfactual's tokens, padded as the prompt's are."""
    (ids, real), (other_ids, other_real) = _tokens(host, batch), _tokens(host, other)
    _require_same_rows(ids, other_ids)
    if isinstance(other, Tensor) or (isinstance(other, Mapping) and "attention_mask" not in other):
        padding = ids[~real].unique()
        pad = getattr(getattr(host.model, "tokenizer", None), "pad_token_id", None)
        if (pad := int(padding) if len(padding) == 1 else pad) is not None and len(padding) < 2:
            # BOS may have the padding's id, so it is left out of both sides.
            real, other_real = real & _between(real & (ids != pad)), _between(other_ids != pad)
        elif other_ids.shape == ids.shape:
            other_real = real
    require_same_counts(host, (ids, real), (other_ids, other_real), COUNTERFACTUAL)
    return ids.masked_scatter(real, other_ids[other_real].to(ids))


def _between(marks: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    """From each row's first mark to its last."""
    return (marks.cumsum(1) > 0) & (torch.flip(marks.flip(1).cumsum(1), [1]) > 0)


def _require_same_rows(prompts: Any, others: Any) -> None:
    if len(prompts) != len(others):
        raise ValueError(
            f"The batch has {len(prompts)} prompts, but {len(others)} counterfactuals."
        )

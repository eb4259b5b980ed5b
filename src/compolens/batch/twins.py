"""A batch with its counterfactuals in the place of its prompts."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.tokens import Ids
from compolens.core.data.batches import is_text
from compolens.core.data.examples import COUNTERFACTUAL, INPUT_KEYS
from compolens.core.data.prompts import require_same_regions
from compolens.core.names import brief
from compolens.hosts.adapters.base import Host

Tokens = tuple[Ids | None, Bool[Tensor, "batch position"]]  # the ids, and which are not padding


def has_counterfactual(batch: Any) -> bool:
    """Whether a batch brings counterfactuals."""
    return isinstance(batch, Mapping) and COUNTERFACTUAL in batch


def twin_of(batch: Batch) -> Batch:
    """The batch to run for the counterfactual values.

    Its tokens lie where the prompt's do, unless the two are `meeting_by_region`.
    """
    if not has_counterfactual(batch.source):
        raise ValueError(
            "ablation='counterfactual' needs each batch to be a mapping with the key "
            f"{COUNTERFACTUAL!r}: for each prompt, one that differs from it in one respect. "
            "Without such prompts, use ablation='mean'."
        )
    twin = batch.read(swapped)
    if not (meeting_by_region(batch, twin) or "input_ids" in batch.source):
        own, other = batch.real, twin.real
        if own is not None and other is not None:
            require_same_counts(batch.host, (batch.ids, own), (twin.ids, other), COUNTERFACTUAL)
    return twin


def meeting_by_region(batch: Batch, twin: Batch) -> bool:
    """Whether both have regions, and some region has another number of tokens in the twin."""
    if not (batch.regions and twin.regions):
        return False
    for own, other in zip(batch.regions.prompts, twin.regions.prompts, strict=True):
        require_same_regions(own.regions, other.regions, COUNTERFACTUAL)
    return batch.regions.placeable and not batch.regions.lines_up_with(twin.regions)


def swapped(batch: Batch) -> Batch:
    """The batch with its counterfactuals for its prompts. Text may have any length."""
    host, given = batch.host, batch.source
    other = given[COUNTERFACTUAL]
    changes = dict(other) if isinstance(other, Mapping) else {_stands_for(given): other}
    if "input_ids" in given and Batch(host, changes).holds_tokens:
        dropped = ("attention_mask",) if batch.regions else ("attention_mask", "text")
        rest = {key: x for key, x in changes.items() if key not in dropped}
        changes = rest | _laid_out(batch, Batch(host, changes), masked="attention_mask" in changes)
    if "text" in given and not batch.regions and _are_regions(changes, given):
        raise ValueError(
            f"The counterfactual has the entries {brief(changes)}, which the batch lacks. If they "
            "are regions, give the prompt's text in the same ones."
        )
    for key, value in changes.items():
        _require_alike(key, given.get(key), value)
    entries = {**given, **changes}
    if batch.regions and "input_ids" in changes and "text" not in changes:
        del entries["text"]  # its regions are not the twin's
    return Batch(host, entries)


def _are_regions(changes: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return changes.keys().isdisjoint(given) and all(map(is_text, changes.values()))


def _require_alike(key: str, own: Any, other: Any) -> None:
    if own is None:
        raise ValueError(f"The counterfactual has the entry {key!r}, which the batch lacks.")
    if isinstance(own, Tensor) != isinstance(other, Tensor) or is_text(own) != is_text(other):
        raise TypeError(
            f"A counterfactual must be of its prompt's kind, but {key!r} holds a "
            f"{type(own).__name__} and {COUNTERFACTUAL!r} a {type(other).__name__}. Give both as "
            "lists of strings, or both as tensors."
        )
    if is_text(own):
        _require_same_rows(own, other)
    elif isinstance(own, Tensor) and own.shape != other.shape:
        raise ValueError(
            f"{COUNTERFACTUAL!r} has shape {list(other.shape)}, but {key!r} has {list(own.shape)}. "
            "Give each input one counterfactual of its own shape."
        )


def require_same_counts(host: Host, prompts: Tokens, others: Tokens, called: str) -> None:
    """Refuse the first row whose two inputs differ in their number of tokens."""
    counts = prompts[1].sum(1).cpu(), others[1].sum(1).cpu()
    for row in (counts[0] != counts[1]).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"In row {row} of the batch, the prompt has {_spelled(host, prompts, row)}, but its "
            f"{called} has {_spelled(host, others, row)}. Values are patched token by token, so "
            "both need the same number: reword one, or leave the row out. If some of these "
            "tokens are padding, give the input as a mapping with its attention_mask. Or give "
            "both as text in named regions, and run your own passes inside compolens.regions."
        )


def _spelled(host: Host, tokens: Tokens, row: int) -> str:
    ids, real = tokens
    own = real[row % len(real)].cpu()
    count = f"{int(own.sum())} tokens"
    if ids is None or ids.shape[1] != len(own):
        return count
    listed = ids[row % len(ids)].cpu()[own].tolist()
    if (tokenizer := host.own_tokenizer) is not None:
        listed = [tokenizer.decode([token]) for token in listed]
    return f"{count}, {listed}"


def _stands_for(batch: Mapping[str, Any]) -> str:
    """The entry that the counterfactual replaces."""
    other = batch[COUNTERFACTUAL]
    known = [key for key in ("input_ids", "text", *INPUT_KEYS) if key in batch]
    if isinstance(other, Tensor) and other.is_floating_point():  # an image beside a prompt
        known.sort(key=lambda key: key in ("input_ids", "text"))
    if known:
        return "text" if known[0] == "input_ids" and is_text(other) else known[0]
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


def _laid_out(batch: Batch, other: Batch, *, masked: bool) -> dict[str, Ids]:
    """The counterfactual's tokens and their types, padded as the prompt's are."""
    host, ids, other_ids = batch.host, batch.tokens["input_ids"], other.tokens["input_ids"]
    real, other_real = (own.real.to(ids.device) for own in (batch, other))  # type: ignore[union-attr]
    other_ids = other_ids.to(ids)
    _require_same_rows(ids, other_ids)
    if not (masked or "text" in other.source):
        padding = ids[~real].unique()
        pad = getattr(host.own_tokenizer, "pad_token_id", None)
        if (pad := int(padding) if len(padding) == 1 else pad) is not None and len(padding) < 2:
            # BOS may have the padding's id, so it is left out of both sides.
            real, other_real = real & _between(real & (ids != pad)), _between(other_ids != pad)
        elif other_ids.shape == ids.shape:
            other_real = real
    require_same_counts(host, (ids, real), (other_ids, other_real), COUNTERFACTUAL)
    return {
        key: batch.tokens[key].masked_scatter(
            real, x.to(ids.device)[other_real].to(batch.tokens[key])
        )
        for key, x in other.tokens.items()
        if key.endswith(("input_ids", "type_ids", "position_ids")) and key in batch.tokens
    }


def _between(marks: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    """From each row's first mark to its last."""
    return (marks.cumsum(1) > 0) & (torch.flip(marks.flip(1).cumsum(1), [1]) > 0)


def _require_same_rows(prompts: Any, others: Any) -> None:
    if len(prompts) != len(others):
        raise ValueError(
            f"The batch has {len(prompts)} prompts, but {len(others)} counterfactuals."
        )

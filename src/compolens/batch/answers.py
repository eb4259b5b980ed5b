"""A batch's correct and incorrect answers, and where the model predicts them.

An answer is a token or a class, a string of one or more tokens, or a list of such answers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.spelling import TAIL, Answer, Ending, Spelled, Speller
from compolens.batch.tokens import Ids, Real, without_added_end
from compolens.core.data.batches import as_tensor, is_text, to_device
from compolens.core.data.padding import first_real, last_real, padded

Table = Int[Tensor, "batch answer"]  # for each row all the tokens that count, filled up with -1
Sets = list[list[Answer]]  # for each row, the answers that count
Given = list[list[str | int]]

SIDES = ("correct", "incorrect")
_NO_MASK = (
    "This model sees both ways, so it predicts an answer only at a mask token. Put one into each "
    "prompt, and set model.tokenizer. For another head, pass a forward= that gives [batch, class]."
)


@dataclass(frozen=True)
class Answers:
    """Those of one batch, correct and incorrect.

    Attributes:
        tables: If every answer is one token.
        sets: Otherwise.
        columns: Where each row's first token is predicted; `None` for the last position.
        unplaced: Why it is unknown where, should the model give logits for each position.
    """

    tables: list[Table] | None
    sets: list[Sets] | None = None
    columns: Int[Tensor, " batch"] | None = None
    unplaced: str | None = None


def answered(batch: Batch) -> tuple[Batch, Answers]:
    """The prompts, as far as they come before their answers, and those."""
    if isinstance(batch.source, tuple) and isinstance(batch.source[-1], Answers):
        return batch, batch.source[-1]
    host, sides = batch.host, list(map(_parsed, entries(batch.source, SIDES)))
    spoken = any(isinstance(a, str) for s in sides if isinstance(s, list) for r in s for a in r)
    real, columns, unplaced, spelled = None, None, None, None
    if batch.ids is None or host.encoder_decoder:
        mask = batch.output_real
        columns = None if mask is None else last_real(mask)
        spelled = _spelled_alone(batch, sides, [""] * len(sides[0])) if spoken else None
    else:
        ids, real = batch.tokens["input_ids"], _real_where_given(batch)
        if (masks := _masks(batch, ids)) is not None:
            columns = masks
            spaces = [" " * bool(n > 1) for n in (masks - first_real(real)).tolist()] * spoken
            spelled = _spelled_alone(batch, sides, spaces) if spoken else None
        elif host.causal is False and not (host.generator and host.generator.can_generate()):
            unplaced = _NO_MASK
            spelled = _spelled_alone(batch, sides, [""] * len(ids)) if spoken else None
        else:
            if spoken or host.predicts_tokens:
                real = without_added_end(ids, real, host.own_tokenizer)
            if spoken:
                spelled = _spelled_after(batch, sides, ids, real)
                taken = as_tensor([row.taken for row in spelled]).to(real.device)
                real = real & (real.flip(1).cumsum(1).flip(1) > taken[:, None])
            columns = last_real(real)
            if spoken or "attention_mask" in batch.tokens or host.own_tokenizer is not None:
                batch = Batch(host, batch.tokens | {"attention_mask": real.long()})
    tables, sets = _laid_out(sides, spelled)
    placed = to_device((tables, columns), host.device)
    return batch, Answers(placed[0], sets, placed[1], unplaced)


def entries(batch: Any, keys: tuple[str, ...]) -> list[Any]:
    """Its answers, from a mapping with these keys or a sequence of inputs and answers."""
    if isinstance(batch, Mapping) and all(key in batch for key in keys):
        return [batch[key] for key in keys]
    fits = isinstance(batch, Sequence) and len(batch) == 1 + len(keys)
    if fits and not any(isinstance(part, str) for part in batch):
        return list(batch[1:])
    raise ValueError(
        f"This loss needs batches of (inputs, {', '.join(keys)}), or mappings that hold "
        f"{' and '.join(map(repr, keys))} beside the model's inputs."
    )


def has_answers(batch: Any) -> bool:
    """Whether a user's batch gives a correct answer."""
    if isinstance(batch, Mapping):
        return "correct" in batch
    return isinstance(batch, tuple) and len(batch) == 3


def has_sets(batch: Any) -> bool:
    """Whether it gives its answers as lists."""
    sides = (side for side in entries(batch, SIDES) if not isinstance(side, Tensor | Integral))
    return any(_is_set(row) for side in sides for row in side)


def require_rows(answers: int, rows: int) -> None:
    """Refuse a batch with more or fewer answers than examples."""
    if answers != rows:
        raise ValueError(
            f"Expected one integer answer for each of {rows} examples, or one string or list, "
            f"but got {answers}."
        )


def _real_where_given(batch: Batch) -> Real:
    """On the tokens' own device, from which they can be read without waiting for the model's."""
    ids = batch.tokens["input_ids"]
    return batch.tokens.get("attention_mask", torch.ones_like(ids)).to(ids.device) != 0


def _masks(batch: Batch, ids: Ids) -> Int[Tensor, " batch"] | None:
    """The column of each row's mask token, in a model that fills those in."""
    host = batch.host
    token = getattr(host.own_tokenizer or host.config, "mask_token_id", None)
    if host.causal or token is None or (host.causal is False and not host.predicts_tokens):
        return None
    if not (counts := (ids == token).sum(1)).any():
        return None
    for row in (counts != 1).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"Row {row} of the batch has {int(counts[row])} mask tokens. An answer is read at the "
            "mask, so each prompt needs exactly one."
        )
    return first_real(ids == token)


def _spelled_alone(batch: Batch, sides: list[Any], spaces: list[str]) -> list[Spelled]:
    """With `spaces`, a mask inside a sentence stands for a word and the space before it."""
    speller = Speller(batch.host.tokenizer)

    def spelled(answer: str | int, space: str) -> Answer:
        if not isinstance(answer, str):
            return (answer,)
        if not (tokens := speller.alone(space + answer.lstrip() if space else answer)):
            raise ValueError(f"The answer {answer!r} has no tokens.")
        return tokens

    rows = zip(_rows(sides, len(spaces)), spaces, strict=True)
    return [Spelled({answer: spelled(answer, space) for answer in row}) for row, space in rows]


def _spelled_after(batch: Batch, sides: list[Any], ids: Ids, real: Real) -> list[Spelled]:
    prompts = batch.prompts
    text: Any = prompts.get("text") if isinstance(prompts, Mapping) else prompts
    spaces = [prompt[-1:].isspace() for prompt in text] if is_text(text) else [False] * len(ids)
    tails = [row[own][1:][-TAIL:].tolist() for row, own in zip(ids.cpu(), real.cpu(), strict=True)]
    speller = Speller(batch.host.tokenizer)
    return [
        speller.after(Ending(tail, space), row, listed=len(row) > len(SIDES))
        for tail, space, row in zip(tails, spaces, _rows(sides, len(ids)), strict=True)
    ]


def _rows(sides: list[Any], count: int) -> Given:
    """Each row's answers, of both sides."""
    for side in sides:
        require_rows(len(side), count)
    correct, incorrect = map(_listed, sides)
    return [[*ours, *others] for ours, others in zip(correct, incorrect, strict=True)]


def _listed(side: Table | Given) -> Given:
    return side.tolist() if isinstance(side, Tensor) else side


def _laid_out(
    sides: list[Any], spelled: list[Spelled] | None
) -> tuple[list[Table] | None, list[Sets] | None]:
    if spelled is None:
        return [side if isinstance(side, Tensor) else padded(side, -1) for side in sides], None
    sets = [
        [_distinct([own.answers[a] for a in row]) for row, own in zip(side, spelled, strict=True)]
        for side in map(_listed, sides)
    ]
    if any(len(answer) > 1 for side in sets for row in side for answer in row):
        return None, sets
    return [padded([[token for (token,) in row] for row in side], -1) for side in sets], None


def _distinct(answers: list[Answer]) -> list[Answer]:
    """As "has" covers "hasn't", counting both would count that probability twice."""
    known = dict.fromkeys(answers)
    return [a for a in known if not any(a[:n] in known for n in range(1, len(a)))]


def _parsed(answers: Any) -> Table | Given:
    """A tensor stays one, so that its values need not leave the device."""
    if isinstance(answers, str | Integral):
        answers = [answers]
    if not isinstance(answers, Sequence):
        answers = as_tensor(answers)
        if answers.is_floating_point() or answers.numel() != len(torch.atleast_1d(answers)):
            raise ValueError(
                f"Expected one integer answer for each example, but got {answers.dtype} of shape "
                f"{tuple(answers.shape)}. Give an answer of several tokens as a string, and "
                "answers that all count as a list."
            )
        return answers.long().reshape(-1, 1)

    def one(answer: Any) -> str | int:
        answer = answer.item() if isinstance(answer, Tensor) and not answer.ndim else answer
        if not isinstance(answer, str | Integral):
            raise ValueError(f"An answer is an integer or a string, not {repr(answer)[:60]}.")
        return answer if isinstance(answer, str) else int(answer)

    rows = [list(dict.fromkeys(map(one, row if _is_set(row) else [row]))) for row in answers]
    if empty := [index for index, row in enumerate(rows) if not row]:
        raise ValueError(f"Row {empty[0]} has an empty list of answers. Leave that row out.")
    return rows


def _is_set(answer: Any) -> bool:
    return (
        isinstance(answer, list | tuple | set | frozenset | range) or getattr(answer, "ndim", 0) > 0
    )

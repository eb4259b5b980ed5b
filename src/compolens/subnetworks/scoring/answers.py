"""How likely a model finds the correct and the incorrect answers of a batch.

An answer is a token or a class, a string of one or more tokens, or a list of such answers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.core.data.examples import COUNTERFACTUAL
from compolens.core.data.padding import padded
from compolens.hosts.adapters.base import Forward, Host, last_real
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.running.generation import continuing
from compolens.hosts.running.logits import logits_at
from compolens.hosts.running.shortcuts import on_needed_rows
from compolens.subnetworks.scoring import readouts

Answer = tuple[int, ...]
Sets = list[list[Answer]]  # for each row, the answers that count
_SIDES = ("correct", "incorrect")


@dataclass(frozen=True)
class _Tokens:
    """Answers of one token: for each row all that count, filled up with -1."""

    table: Int[Tensor, "batch answer"]


def log_odds(model: Any, batch: Any, forward: Forward | None) -> Float[Tensor, " batch"]:
    """The log of P(correct) / P(incorrect). For two tokens, that is their logit difference."""
    correct, incorrect = _log_probabilities(model, batch, forward, normalized=False)
    return correct - incorrect


def probability_differences(
    model: Any, batch: Any, forward: Forward | None
) -> Float[Tensor, " batch"]:
    """P(correct) - P(incorrect)."""
    correct, incorrect = _log_probabilities(model, batch, forward, normalized=True)
    return correct.exp() - incorrect.exp()


def has_sets(batch: Any) -> bool:
    """Whether a batch gives its answers as lists."""
    _, sides = readouts.inputs_and_answers(batch, _SIDES)
    return any(_is_set(row) for side in sides if not isinstance(side, Tensor) for row in side)


def as_tensors(host: Host, batch: Any) -> tuple[Any, ...] | None:
    """A batch of tensors with the same `log_odds`, unless an answer has several tokens."""
    inputs, sides = _read(host, batch)
    tables = _tables(sides)
    return tables and (host.model_inputs(inputs), *map(_Tokens, tables))


def _read(host: Host, batch: Any) -> tuple[Any, list[Tensor | Sets]]:
    inputs, given = readouts.inputs_and_answers(batch, _SIDES)
    if isinstance(inputs, Mapping):
        inputs = {key: value for key, value in inputs.items() if key != COUNTERFACTUAL}
    spell = cache(host.answer_ids)
    return inputs, [_parsed(side, spell) for side in given]


def _tables(sides: list[Tensor | Sets]) -> tuple[Int[Tensor, "batch answer"], ...] | None:
    sets = [side for side in sides if not isinstance(side, Tensor)]
    if any(len(answer) > 1 for side in sets for row in side for answer in row):
        return None
    return tuple(
        side if isinstance(side, Tensor) else padded([[t for (t,) in row] for row in side], -1)
        for side in sides
    )


def _log_probabilities(
    model: Any, batch: Any, forward: Forward | None, *, normalized: bool
) -> list[Float[Tensor, " batch"]]:
    """Of the two sides. Unless `normalized`, they may share an unknown term in each row."""
    host = host_of(model)
    inputs, sides = _read(host, batch)
    if not (single := _tables(sides)):
        listed: Any = [
            [[(t,)] for [t] in s.tolist()] if isinstance(s, Tensor) else s for s in sides
        ]
        return _of_several_tokens(host, inputs, listed, forward)
    tables = [table.to(host.device) for table in single]
    wanted = None if normalized else torch.cat([table.flatten() for table in tables]).clamp(min=0)
    if wanted is not None and wanted.is_cpu:  # elsewhere, `unique` would wait for the device
        wanted = wanted.unique()
    logits = _last_logits(host, inputs, forward, wanted)
    logits = logits.log_softmax(-1) if normalized else logits
    totals = []
    for table in (table.to(logits.device) for table in tables):
        _require_rows(len(table), len(logits))
        if table.shape[1] == 1:
            totals.append(logits[torch.arange(len(logits), device=logits.device), table[:, 0]])
        else:
            picked = logits.gather(1, table.clamp(min=0))
            totals.append(picked.masked_fill(table < 0, -torch.inf).logsumexp(1))
    return totals


def _last_logits(
    host: Host, inputs: Any, forward: Forward | None, wanted: Tensor | None
) -> Float[Tensor, "batch class"]:
    tokens = host.tokens(inputs) if host.holds_tokens(inputs) else {}
    mask = host.output_mask(tokens)
    if forward is None and tokens:
        ids = tokens["input_ids"]
        columns = ids.new_full((len(ids),), -1) if mask is None else last_real(mask)
        run = lambda: readouts.run(host, inputs, tokens, None)  # noqa: E731
        read = partial(logits_at, host, run, columns[:, None], wanted)
        logits = on_needed_rows(host, read, tokens, columns[:, None])
        return logits[:, 0] if logits.ndim == 3 else logits
    logits = readouts.logits(host.model, inputs, forward)[0]
    if logits.ndim != 3:
        return logits
    rows = torch.arange(len(logits), device=logits.device)
    return logits[:, -1] if mask is None else logits[rows, last_real(mask).to(rows.device)]


def _of_several_tokens(
    host: Host, inputs: Any, sides: list[Sets], forward: Forward | None
) -> list[Float[Tensor, " batch"]]:
    """Each pass keeps the batch's rows, and appends to each the start of one of its answers."""
    if forward or host.encoder_decoder or host.causal is False or not host.holds_tokens(inputs):
        raise ValueError(
            "An answer of several tokens needs a causal language model, and no forward=. Use "
            "answers of one token, or compolens.losses.minimal_pairs."
        )
    found = host.real_tokens(inputs)
    assert found is not None
    ids, real = found
    for side in sides:
        _require_rows(len(side), len(ids))
    starts = [_starts([*correct, *incorrect]) for correct, incorrect in zip(*sides, strict=True)]
    longest = max(len(start) for row in starts for start in row)
    passes = [
        _continued(host, ids, real, [row[min(n, len(row) - 1)] for row in starts], longest)
        for n in range(max(map(len, starts)))
    ]
    table = torch.stack(passes)  # [pass, row, token of the answer, vocabulary]
    totals = []
    for side in sides:
        size = max(map(len, side))
        places = [
            (_pass_of(answer, starts[row]), row, step, token, row * size + member)
            for row, answers in enumerate(side)
            for member, answer in enumerate(answers)
            for step, token in enumerate(answer)
        ]
        *where, slot = torch.tensor(places, device=table.device).T
        sums = table.new_zeros(len(side) * size).index_add(0, slot, table[tuple(where)])
        unused = torch.ones_like(sums, dtype=torch.bool).index_fill(0, slot, False)
        totals.append(sums.masked_fill(unused, -torch.inf).view(-1, size).logsumexp(1))
    return totals


def _starts(answers: list[Answer]) -> list[Answer]:
    """The fewest continuations from which all these answers can be read."""
    starts: list[Answer] = []
    for start in sorted({answer[:-1] for answer in answers}, key=lambda s: (-len(s), s)):
        if not any(longer[: len(start)] == start for longer in starts):
            starts.append(start)
    return starts


def _pass_of(answer: Answer, starts: list[Answer]) -> int:
    return next(n for n, start in enumerate(starts) if start[: len(answer) - 1] == answer[:-1])


def _continued(
    host: Host, ids: Tensor, real: Tensor, starts: list[Answer], longest: int
) -> Float[Tensor, "batch step token"]:
    """The log-probabilities after each prompt, and after each token of its continuation."""
    added = padded([[*start, *[-1] * (longest - len(start))] for start in starts]).to(ids)
    columns = last_real(real)[:, None] + torch.arange(longest + 1, device=ids.device)
    prompt = F.pad(real, (0, longest))
    tokens = {
        "input_ids": F.pad(ids, (0, longest)).scatter(1, columns[:, 1:], added.clamp(min=0)),
        "attention_mask": prompt.scatter(1, columns[:, 1:], added >= 0).long(),
    }
    with continuing(prompt):
        return logits_at(host, lambda: host.run(tokens), columns).log_softmax(-1)


def _parsed(answers: Any, spell: Any) -> Int[Tensor, "batch answer"] | Sets:
    """A tensor stays one, so that its values need not leave the device."""
    if isinstance(answers, _Tokens):
        return answers.table
    if isinstance(answers, str | Integral):
        answers = [answers]
    if not isinstance(answers, Sequence):
        answers = answers if isinstance(answers, Tensor) else torch.as_tensor(answers, device="cpu")
        if answers.is_floating_point() or answers.numel() != len(torch.atleast_1d(answers)):
            raise ValueError(
                f"Expected one integer answer for each example, but got {answers.dtype} of shape "
                f"{tuple(answers.shape)}. Give an answer of several tokens as a string, and "
                "answers that all count as a list."
            )
        return answers.long().reshape(-1, 1)

    def one(answer: Any) -> Answer:
        if isinstance(answer, str):
            return spell(answer)
        answer = answer.item() if isinstance(answer, Tensor) and not answer.ndim else answer
        if not isinstance(answer, Integral):
            raise ValueError(f"An answer is an integer or a string, not {repr(answer)[:60]}.")
        return (int(answer),)

    rows = [list(dict.fromkeys(map(one, row if _is_set(row) else [row]))) for row in answers]
    if empty := [index for index, row in enumerate(rows) if not row]:
        raise ValueError(f"Row {empty[0]} has an empty list of answers. Leave that row out.")
    # "has" covers "hasn't": counting both would count that probability twice.
    return [
        [a for a in row if len(a) == 1 or not any(a[:n] in row for n in range(1, len(a)))]
        for row in rows
    ]


def _is_set(answer: Any) -> bool:
    return (
        isinstance(answer, list | tuple | set | frozenset | range) or getattr(answer, "ndim", 0) > 0
    )


def _require_rows(answers: int, rows: int) -> None:
    if answers != rows:
        raise ValueError(
            f"Expected one integer answer for each of {rows} examples, or one string or list, "
            f"but got {answers}."
        )

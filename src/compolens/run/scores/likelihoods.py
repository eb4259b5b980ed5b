"""How likely a model finds the correct and the incorrect answers of a batch."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.batch.answers import Answers, Sets, answered, require_rows
from compolens.batch.batch import Batch
from compolens.batch.spelling import Answer
from compolens.core.data.padding import padded
from compolens.core.names import brief
from compolens.hosts.adapters.base import Forward, logits_of
from compolens.run.shortcuts.block import on_needed_rows
from compolens.run.shortcuts.logits import logits_at, picked
from compolens.units.calls import continuing

Values = Float[Tensor, " batch"]
ByAnswer = Float[Tensor, "batch answer"]  # filled up with -inf


def log_odds(batch: Batch, forward: Forward | None) -> Values:
    """The log of P(correct) / P(incorrect). For two tokens, that is their logit difference."""
    correct, incorrect = _log_probabilities(batch, forward, normalized=False)
    return correct - incorrect


def probability_differences(batch: Batch, forward: Forward | None) -> Values:
    """P(correct) - P(incorrect)."""
    correct, incorrect = _log_probabilities(batch, forward, normalized=True)
    return correct.exp() - incorrect.exp()


def right(margins: Values) -> Values:
    """1 where they are above 0, 0 where they are below, and 0.5 for a tie. NaN stays NaN."""
    return ((margins.sign() + 1) / 2).where(~margins.isnan(), torch.nan)


def as_tensors(batch: Batch) -> tuple[Any, Answers] | None:
    """A batch of tensors with the same `log_odds`, unless an answer has several tokens."""
    prompts, answers = batch.read(answered)
    return None if answers.tables is None else (prompts.as_tokens.inputs, answers)


def of_each(batch: Batch, forward: Forward | None) -> Float[Tensor, "batch answer"]:
    """The log-probability of each listed correct answer, but for a term that a row's all share."""
    return _by_answer(batch, forward, normalized=False)[0]


def require_distinct(batch: Batch) -> None:
    """Refuse listed answers of which `of_each` would drop one."""
    answers, listed = batch.read(answered)[1], batch.source["correct"][0]
    counts = (answers.tables[0] >= 0).sum(1).tolist() if answers.tables else []
    if min(counts or map(len, (answers.sets or [])[0])) < len(listed):
        raise ValueError(
            f"Of the answers {brief(listed, 8)}, one has the same tokens as another, or as the "
            "start of another, so the model cannot choose between them. Reword one."
        )


def _log_probabilities(batch: Batch, forward: Forward | None, *, normalized: bool) -> list[Values]:
    """Of the two sides. Unless `normalized`, they may share an unknown term in each row."""
    sides = _by_answer(batch, forward, normalized=normalized)
    return [side[:, 0] if side.shape[1] == 1 else side.logsumexp(1) for side in sides]


def _by_answer(batch: Batch, forward: Forward | None, *, normalized: bool) -> list[ByAnswer]:
    prompts, answers = batch.read(answered)
    if answers.tables is None:
        return _of_several_tokens(prompts, answers, forward)
    wanted = None if normalized else torch.cat([t.flatten() for t in answers.tables]).clamp(min=0)
    if wanted is not None and wanted.is_cpu:  # elsewhere, `unique` would wait for the device
        wanted = wanted.unique()
    logits = _at_answers(batch, prompts, answers, forward, wanted)
    logits = logits.log_softmax(-1) if normalized else logits
    totals = []
    for table in (table.to(logits.device) for table in answers.tables):
        require_rows(len(table), len(logits))
        if table.shape[1] == 1:
            totals.append(picked(logits, table))
        else:
            totals.append(logits.gather(1, table.clamp(min=0)).masked_fill(table < 0, -torch.inf))
    return totals


def _at_answers(
    batch: Batch, prompts: Batch, answers: Answers, forward: Forward | None, wanted: Tensor | None
) -> Float[Tensor, "batch class"]:
    host, columns, real = batch.host, answers.columns, prompts.output_real
    if columns is not None and real is not None:
        # From the end, since a model may put positions of its own before the tokens.
        columns = (columns - real.shape[1])[:, None]
    if forward or columns is None or prompts.ids is None:
        logits = logits_of(host, batch.predict(forward))
        if logits.ndim == 3 and answers.unplaced:
            raise ValueError(answers.unplaced)
        logits = picked(logits, columns) if logits.ndim == 3 and columns is not None else logits
    else:
        read = partial(logits_at, host, prompts.predict, columns, wanted)
        logits = on_needed_rows(prompts, read, columns)
    return logits[:, -1] if logits.ndim == 3 else logits


def _of_several_tokens(prompts: Batch, answers: Answers, forward: Forward | None) -> list[ByAnswer]:
    """Each pass keeps the batch's rows, and appends to each the start of one of its answers."""
    host, sides, columns = prompts.host, answers.sets or list[Sets](), answers.columns
    if forward or host.encoder_decoder or host.causal is False or columns is None:
        raise ValueError(
            "An answer of several tokens needs a causal language model, and no forward=. Use "
            "answers of one token, or compolens.losses.minimal_pairs."
        )
    starts = [_starts([*correct, *incorrect]) for correct, incorrect in zip(*sides, strict=True)]
    longest = max(len(start) for row in starts for start in row)
    passes = [
        _continued(prompts, columns, [row[min(n, len(row) - 1)] for row in starts], longest)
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
        totals.append(sums.masked_fill(unused, -torch.inf).view(-1, size))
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
    prompts: Batch, last: Int[Tensor, " batch"], starts: list[Answer], longest: int
) -> Float[Tensor, "batch step token"]:
    """The log-probabilities after each prompt, and after each token of its continuation."""
    ids, prompt = (F.pad(x, (0, longest)) for x in (prompts.ids, prompts.real))  # type: ignore[arg-type]
    added = padded([[*start, *[-1] * (longest - len(start))] for start in starts]).to(ids)
    columns = last[:, None] + torch.arange(longest + 1, device=ids.device)
    longer = prompts.relaid(
        ids.scatter(1, columns[:, 1:], added.clamp(min=0)),
        prompt.scatter(1, columns[:, 1:], added >= 0),
        torch.arange(ids.shape[1], device=ids.device).minimum(last[:, None]),
    )
    with continuing(prompt):
        return logits_at(prompts.host, longer.predict, columns - ids.shape[1]).log_softmax(-1)

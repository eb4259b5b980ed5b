"""Cutting one subroutine's examples in two by their wording."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor

from compolens.core.data.batches import is_text
from compolens.core.data.examples import SIDES
from compolens.stats.verdicts import MIN_EXAMPLES

HALVES = ("first half", "second half")
_FEWEST_TO_RANK, _FIRST_WORDS = 4, 8

Sides = Int[np.ndarray, " example"]  # 0 or 1, and -1 for a wording that training never had


class Wording(NamedTuple):
    """What an example could be told apart by, in order of preference, and its correct answer."""

    traits: dict[str, Hashable]
    answer: Hashable


class Halves(NamedTuple):
    """The half of each training and test example, and the trait that decides it."""

    trait: str
    train: Sides
    test: Sides


def wordings_of(batch: Any, count: int) -> list[Wording]:
    """One for each example. A `template` column overrules what the prompts show."""
    if isinstance(batch, Sequence) and len(batch) == 3 and not is_text(batch):
        inputs = batch[0] if isinstance(batch[0], Mapping) else {"input_ids": batch[0]}
        batch = {**inputs, "correct": batch[1]}
    columns = batch if isinstance(batch, Mapping) else {}
    answers = _listed(columns.get("correct"), count) or [""] * count
    traits: list[dict[str, Hashable]]
    if templates := _listed(columns.get("template"), count):
        traits, answers = [{"template": template} for template in templates], [""] * count
    elif len(prompts := _words(columns)) == count:
        traits = [
            {"length": len(words)} | {f"word {n}": w for n, w in enumerate(words[:_FIRST_WORDS], 1)}
            for words in prompts
        ]
    else:
        traits = [{}] * count
    return list(map(Wording, traits, answers))


def halves_of(train: list[Wording], test: list[Wording]) -> Halves | None:
    """By the first trait that leaves enough examples on each side, and does not give the answer."""
    for trait in dict.fromkeys(name for wording in train for name in wording.traits):
        sizes, side_of = [0, 0], {}
        for value, count in Counter(w.traits.get(trait) for w in train).most_common():
            side_of[value] = side = sizes.index(min(sizes))
            sizes[side] += count
        ours, theirs = (
            np.array([side_of.get(w.traits.get(trait), -1) for w in part]) for part in (train, test)
        )
        enough = (
            min(sizes) >= _FEWEST_TO_RANK
            and min((theirs == 0).sum(), (theirs == 1).sum()) >= MIN_EXAMPLES
        )
        if enough and _share_answers(train, ours):
            return Halves(trait, ours, theirs)
    return None


def _share_answers(train: list[Wording], sides: Sides) -> bool:
    """Halves with answers of their own may well have units of their own."""
    a, b = (Counter(train[n].answer for n in np.flatnonzero(sides == side)) for side in (0, 1))
    return all(2 * sum(own[key] for key in a & b) > own.total() for own in (a, b))


def _words(columns: Mapping[str, Any]) -> list[list[Any]]:
    prompts = next((columns[k] for k in ("text", "input_ids", SIDES[0]) if k in columns), None)
    if prompts is not None and is_text(prompts):
        return [prompt.split() for prompt in prompts]
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        return []
    real = columns.get("attention_mask", prompts == prompts)
    return [row[marks != 0].tolist() for row, marks in zip(prompts.cpu(), real.cpu(), strict=True)]


def _listed(column: Any, count: int) -> list[str]:
    values = column.tolist() if isinstance(column, Tensor | np.ndarray) else column
    return list(map(repr, values)) if isinstance(values, Sequence) and len(values) == count else []

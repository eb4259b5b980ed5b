"""The data for one part of a task, and how one set is split into its three."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from compolens.core.checks import require_integer
from compolens.core.data.examples import SIDES, batch_rows, collated, examples_of
from compolens.core.data.groups import Groups, Identities, Numbers, carrying, connected
from compolens.core.runtime.seeds import derive

_ENOUGH_GROUPS = 30  # to test on. With fewer, no interval can show that an effect is small.


@dataclass(frozen=True, eq=False)
class Subroutine:
    """The data for one part of a task. The test set shares no example or group with the others.

    Attributes:
        train: What its mask is trained on: a task that needs this subroutine and no other.
        validation: A slice of the model's own task that needs this subroutine. Chooses settings.
        test: Another such slice, for the reported scores.
    """

    train: Any
    validation: Any
    test: Any

    @classmethod
    def split(
        cls,
        data: Any,
        *,
        groups: Groups = None,
        shares: Sequence[float] | None = None,
        batch_size: int = 32,
        seed: int = 0,
    ) -> Self:
        """Deal one set of examples out to the three, at random, in new batches.

        Equal prompts stay on one side, and so does a prompt that is another's counterfactual.

        Args:
            data: Batches, a mapping of columns, a DataFrame, a dataset or a list of examples.
            groups: What else must stay on one side, such as a noun or a template: the name of a
                column, a label for each example, or a function of an example. Two sets with the
                same groups, in equal numbers, are split alike. The batches keep the labels, so that
                every interval on them counts groups.
            shares: Of the examples, for training, validation and test. By default 0.6, 0.2 and
                0.2; with under 150 groups, the test gets 30 of them, or at most 0.6.
            batch_size: The most examples in a batch.
            seed: Fixes the draw.

        Examples:
            >>> tense = cl.Subroutine.split(rows, groups="noun")
        """
        require_integer("batch_size", batch_size, minimum=1)
        examples, reader = examples_of(data), Identities(groups)
        identities = reader.of_examples(examples)
        reader.require_all_used()
        prompts = {prompt for own in identities for prompt in own.prompts}
        owners = connected(
            [
                [
                    *own.prompts,
                    *prompts & {own.twin},
                    *[("label", own.label)] * (groups is not None),
                ]
                for own in identities
            ]
        )
        shares = _default_shares(owners, groups is not None) if shares is None else shares
        _require_shares(shares)
        draws = [derive(seed, "split", own.label or own.prompts[-1]) for own in identities]
        sides, parts = _dealt(owners, draws, shares), []
        for side in range(3):
            chosen = np.flatnonzero(sides == side).tolist()
            if side:  # the order of scored examples is free, and equal lengths need no padding
                chosen.sort(key=lambda n: _words(examples[n]))
            batches = []
            for rows in batch_rows([examples[n] for n in chosen], batch_size):
                batch = collated([examples[chosen[n]] for n in rows])
                labels = [identities[chosen[n]].label for n in rows]
                batches.append(batch if groups is None else carrying(batch, labels))
            parts.append(batches)
        return cls(*parts)


def _default_shares(owners: Numbers, grouped: bool) -> tuple[float, float, float]:
    """Intervals count groups. So if those are few and alike in size, most go to the test."""
    sizes, test = np.bincount(owners), 0.2
    if grouped and sizes.max() <= 0.3 * len(owners):
        test = float(np.clip(_ENOUGH_GROUPS / len(sizes), 0.2, 0.6))
    return 0.75 * (1 - test), 0.25 * (1 - test), test


def _dealt(owners: Numbers, draws: list[int], shares: Sequence[float]) -> Numbers:
    """Each example's side. Groups line up by their lowest draw, and the line is cut twice."""
    if (count := owners.max() + 1) < 3:
        raise ValueError(
            f"Each of the three sets needs a group of its own, and the examples form {count}. "
            "Choose finer groups. Prompts that are equal, or each other's "
            "counterfactual, join their groups into one."
        )
    lowest = np.full(count, max(draws))
    np.minimum.at(lowest, owners, draws)
    order, sizes = np.argsort(lowest, kind="stable"), np.bincount(owners) / len(owners)
    reached = sizes[order].cumsum()
    first = 1 + int(np.abs(reached[:-2] - shares[0]).argmin())
    second = 1 + first + int(np.abs(reached[first:-1] - shares[0] - shares[1]).argmin())
    cut = np.searchsorted([first, second], np.argsort(order), side="right")
    # A large group may lie across a cut.
    packed = _largest_first(order, sizes, shares)
    misses = [np.abs(np.bincount(sides, sizes, 3) - shares).max() for sides in (cut, packed)]
    return (packed if misses[1] < misses[0] - 0.02 else cut)[owners]


def _largest_first(
    order: Int[np.ndarray, " group"], sizes: np.ndarray, shares: Sequence[float]
) -> Int[np.ndarray, " group"]:
    """Each group goes to the side with the most room. The last ones go to any that is empty."""
    sides, room, empty = np.zeros(len(order), np.int64), list(shares), {0, 1, 2}
    for left, group in zip(
        range(len(order), 0, -1), sorted(order, key=lambda g: -sizes[g]), strict=True
    ):
        side = max(sorted(empty) if left <= len(empty) else range(3), key=room.__getitem__)
        sides[group], room[side] = side, room[side] - sizes[group]
        empty.discard(side)
    return sides


def _words(example: Any) -> int:
    keys = [key for key in ("text", SIDES[0]) if isinstance(example, Mapping) and key in example]
    return len(str(example[keys[0]]).split()) if keys else 0


def _require_shares(shares: Any) -> None:
    valid = isinstance(shares, Sequence) and len(shares) == 3
    valid = valid and all(isinstance(share, Real) and float(share) > 0 for share in shares)
    if not (valid and math.isclose(sum(shares), 1, abs_tol=0.011)):
        raise ValueError(
            "shares must be three numbers above 0 that add up to 1, for training, validation and "
            f"test, such as (0.6, 0.2, 0.2). Got {shares!r}."
        )

"""Which examples are put together, and which fit may be used on them.

A case has a base, a target that differs from it in every factor, and a source for each factor. A
source has the target's level of that factor, and of no other. All come from one bin of groups, so
that the cases of different bins are independent.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
from jaxtyping import Bool, Int

from compolens.composition.grid import Grid, Levels, at, swapped
from compolens.core.data.groups import Numbers

_MOST_FOLDS, _MOST_FOR_ONE_TARGET = 16, 40
_MANY_GROUPS, _MOST_PIECES = 30, 4
_BIN_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)  # in groups
_ENOUGH = 0.6  # of the cases that large bins give

Cells = Bool[np.ndarray, "*level"]
Case = tuple[int, Levels, list[int], int, int]


@dataclass(frozen=True, eq=False)
class Cases:
    """Examples are given by their row.

    Attributes:
        donor: An example with another answer than the base's, which gives its whole activation.
        bin: Cases with the same number are not independent.
    """

    base: Int[np.ndarray, " case"]
    target: Levels
    sources: Int[np.ndarray, "case factor"]
    donor: Int[np.ndarray, " case"]
    bin: Int[np.ndarray, " case"]

    @classmethod
    def of(cls, listed: list[Case], factors: int) -> "Cases":
        """From one tuple for each."""
        shapes = [(-1,), (-1, factors), (-1, factors), (-1,), (-1,)]
        return cls(
            *(np.array([c[n] for c in listed], int).reshape(s) for n, s in enumerate(shapes))
        )

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, chosen: np.ndarray) -> "Cases":
        return Cases(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def __add__(self, other: "Cases") -> "Cases":
        names = [field.name for field in fields(self)]
        return Cases(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))


def halves_of(grid: Grid, rng: np.random.Generator) -> Numbers:
    """Each example's half. Groups stay whole, and each combination is shared out evenly."""
    return _dealt(grid, np.arange(len(grid.levels)), 2, rng)


def folds(
    grid: Grid, cases: Cases, halves: Numbers, usable: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Numbers, Numbers]]:
    """The examples of each fit, and the cases that it serves.

    It sees neither their groups nor their targets. A case that no fit can serve is left out.
    """
    cells = np.ravel_multi_index(tuple(cases.target.T), grid.table.shape)
    targets = rng.permutation(np.unique(cells))
    own = np.ravel_multi_index(tuple(grid.levels.T), grid.table.shape)
    count = len(targets) if len(targets) <= _MOST_FOLDS else _MOST_FOLDS // 2
    groups = grid.grouping.groups
    # Half of few groups would give a weak fit, so those are left out a few bins at a time.
    pieces = 1 if grid.grouping.count >= _MANY_GROUPS else _MOST_PIECES
    piece = halves[cases.base] * pieces + cases.bin % pieces
    for left_out in (targets[n::count] for n in range(count)):
        for number in range(2 * pieces):
            served = np.flatnonzero((piece == number) & np.isin(cells, left_out))
            used = groups[np.append(cases.base[served], cases.sources[served])]
            unseen = np.isin(groups, used) if pieces > 1 else halves == number
            rows = np.flatnonzero(usable & ~unseen & ~np.isin(own, left_out))
            if len(rows) and len(served):
                base = grid.levels[cases.base[served]]
                steps = swapped(base, cases.target[served]).swapaxes(0, 1)
                known = np.all([grid.told_apart(grid.levels[rows], base, s) for s in steps], 0)
                yield from [(rows, served[known])] * bool(known.any())


class Drawing:
    """Draws cases.

    Args:
        grid: The examples.
        halves: Each example's.
        usable: The examples that may be bases and sources.
        sound: The combinations that swapping one part may lead to.
        rng: For all choices.
    """

    def __init__(
        self,
        grid: Grid,
        halves: Numbers,
        usable: np.ndarray,
        sound: Cells,
        rng: np.random.Generator,
    ) -> None:
        self._grid, self._sound, self._rng = grid, sound, rng
        self._halves = [np.flatnonzero(usable & (halves == half)) for half in (0, 1)]

    def for_each_base(self, targets: Cells) -> Cases:
        """One case for each example that can be a base, from the smallest bins that give enough.

        The more bins, the narrower the intervals; but a bin must hold a base and its sources.
        """
        listed, found = np.argwhere(targets), []
        for bins in self._ever_larger_bins():
            found.append([c for n, own in enumerate(bins) for c in self._by_base(listed, own, n)])
            if len(found[-1]) >= _ENOUGH * sum(map(len, bins)):
                break
        cases = next(own for own in found if len(own) >= _ENOUGH * max(map(len, found)))
        return Cases.of(cases, targets.ndim)

    def for_each_target(self, targets: Cells) -> Cases:
        """For each of these, cases from different bins: in all up to twice the examples."""
        most = np.clip(2 * len(self._grid.levels) // max(targets.sum(), 1), 1, _MOST_FOR_ONE_TARGET)
        best: dict[tuple[int, ...], list[Case]] = {tuple(t): [] for t in np.argwhere(targets)}
        for bins in self._ever_larger_bins():
            found = {t: list[Case]() for t, own in best.items() if len(own) < min(most, len(bins))}
            if not found:
                break
            for number in self._rng.permutation(len(bins)).tolist():
                if wanted := [target for target, own in found.items() if len(own) < most]:
                    for case in self._by_target(np.array(wanted), bins[number], number):
                        found[tuple(case[1])].append(case)
            best |= {target: own for target, own in found.items() if len(own) > len(best[target])}
        return Cases.of([case for own in best.values() for case in own], targets.ndim)

    def _ever_larger_bins(self) -> Iterator[list[Numbers]]:
        """Each bin's examples, up to one bin for each half."""
        counts = [len(np.unique(self._grid.grouping.groups[half])) for half in self._halves]
        for size in (*(size for size in _BIN_SIZES if size < max(counts)), max(counts)):
            yield [
                half[dealt == number]
                for half, count in zip(self._halves, counts, strict=True)
                if count
                for dealt in [_dealt(self._grid, half, max(count // size, 1), self._rng)]
                for number in range(dealt.max() + 1)
            ]

    def _by_base(self, targets: Levels, members: Numbers, number: int) -> list[Case]:
        targets = self._with_sources(targets, members)
        return [
            self._case(base, targets[choice], members, number)
            for base in (members if len(targets) else ())
            if (choice := self._best(self._grid.levels[base], targets)) is not None
        ]

    def _by_target(self, targets: Levels, members: Numbers, number: int) -> list[Case]:
        return [
            self._case(members[choice], target, members, number)
            for target in self._with_sources(targets, members)
            if (choice := self._best(self._grid.levels[members], target)) is not None
        ]

    def _with_sources(self, targets: Levels, members: Numbers) -> Levels:
        held = np.unique(self._grid.levels[members], axis=0)
        for factor, levels in enumerate(held.T):
            targets = targets[np.isin(targets[:, factor], levels)]
        return targets[np.all(_is_source(held, targets[:, None]).any(1), 1)]

    def _best(self, base: Levels, target: Levels) -> int | None:
        """Of several pairs, one in which most parts bear on an answer, and at least two do.

        A part does if it alone changes the base's answer, or if the target's needs it.
        """
        base, target = np.broadcast_arrays(base, target)
        table, alone = self._grid.table, swapped(base, target)
        without = at(table, swapped(target, base))
        bears = at(table, alone) != at(table, base)[:, None]
        bears |= (without >= 0) & (without != at(table, target)[:, None])
        counts = bears.sum(1) * ((base != target) & at(self._sound, alone)).all(1)
        return self._pick(counts == counts.max()) if counts.max() > 1 else None

    def _case(self, base: int, target: Levels, members: Numbers, number: int) -> Case:
        grid = self._grid
        sources = [members[self._pick(own)] for own in _is_source(grid.levels[members], target).T]
        for rows in (members, np.concatenate(self._halves)):  # in a bin, all answers may be alike
            if (others := grid.expected[rows] != grid.expected[base]).any():
                break
        return base, target, sources, rows[self._pick(others)] if others.any() else base, number

    def _pick(self, allowed: Bool[np.ndarray, " choice"]) -> int:
        choices = np.flatnonzero(allowed)
        return int(choices[self._rng.integers(len(choices))])


def _is_source(levels: Levels, target: Levels) -> Bool[np.ndarray, "*row factor"]:
    same = levels == target
    return same & (same.sum(-1, keepdims=True) == 1)


def _dealt(grid: Grid, rows: Numbers, count: int, rng: np.random.Generator) -> Numbers:
    """A pile for each of these rows. Groups that start with one combination are spread."""
    _, first, group = np.unique(grid.grouping.groups[rows], return_index=True, return_inverse=True)
    cells = np.ravel_multi_index(tuple(grid.levels[rows[first]].T), grid.table.shape)
    _, cell, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    # Piles that are too small for all combinations would, if sorted, lack the same ones.
    key = rng.permutation(len(sizes))[cell] * (2 * len(first) >= count * len(sizes))
    order = np.lexsort((rng.random(len(first)), key))
    return (order.argsort() % count)[group]

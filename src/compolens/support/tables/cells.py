"""Counting the rows in each combination of levels, and which combinations cannot occur."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas
from jaxtyping import Bool, Int

from compolens.core.data.levels import Factor
from compolens.core.names import brief
from compolens.support.tables import covering

Rows = Int[np.ndarray, "row factor"]  # levels; -1 where one is missing or not fixed
Group = tuple[int, ...]

MAX_CELLS, MAX_GROUPS, MAX_RULES, MAX_TOTAL_LEVELS = 2**22, 5000, 10_000, 4096


class Cells:
    """All combinations of the levels of `order` factors, numbered group after group.

    Attributes:
        groups: Each set of `order` factors.
        starts: The number of each group's first cell, and the number of cells.
        rules: A row for each impossible combination.
    """

    def __init__(self, sizes: Sequence[int], order: int, rules: Rows | None = None) -> None:
        if (count := math.comb(len(sizes), order)) > MAX_GROUPS or sum(sizes) > MAX_TOTAL_LEVELS:
            raise ValueError(
                f"These {len(sizes)} factors have {sum(sizes):,} levels and {count:,} sets of "
                f"{order}. The limits are {MAX_TOTAL_LEVELS:,} and {MAX_GROUPS:,}. Choose fewer "
                "with factors=."
            )
        self.sizes = np.array(sizes)
        self.groups: list[Group] = list(itertools.combinations(range(len(sizes)), order))
        counts = [math.prod(sizes[factor] for factor in group) for group in self.groups]
        if sum(counts) > MAX_CELLS:
            raise ValueError(
                f"There are {sum(counts):,} combinations of {order} levels, and the limit is "
                f"{MAX_CELLS:,}. Lower order=, or leave out a factor with many levels."
            )
        self.starts = np.cumsum([0, *counts])
        self.rules = np.zeros((0, len(sizes)), int) if rules is None else rules

    def of(self, rows: Rows, index: int) -> Int[np.ndarray, " row"]:
        """Each row's cell within one group. -1 for a row that lacks one of its levels."""
        cells, known = np.zeros(len(rows), int), np.ones(len(rows), bool)
        for factor in self.groups[index]:
            cells *= self.sizes[factor]
            cells += rows[:, factor]
            known &= rows[:, factor] >= 0
        return cells if known.all() else np.where(known, cells, -1)

    def counts(self, rows: Rows) -> Int[np.ndarray, " cell"]:
        """How many rows each cell has."""
        sizes = enumerate(np.diff(self.starts))
        return np.concatenate(
            [np.bincount(self.of(rows, i) + 1, None, n + 1)[1:] for i, n in sizes]
        )

    def block(self, values: np.ndarray, index: int) -> np.ndarray:
        """One group's part of a value for each cell, with an axis for each of its factors."""
        shape = self.sizes[list(self.groups[index])]
        return values[self.starts[index] : self.starts[index + 1]].reshape(shape)

    def levels(self, marked: Bool[np.ndarray, " cell"]) -> Rows:
        """The levels of the marked cells."""
        rows, done = np.full((int(marked.sum()), len(self.sizes)), -1, np.int16), 0
        for index, group in enumerate(self.groups):
            found = np.argwhere(self.block(marked, index))
            rows[done : (done := done + len(found)), list(group)] = found
        return rows

    def impossible(self, empty: Bool[np.ndarray, " cell"]) -> Bool[np.ndarray, " cell"]:
        """The empty cells that no whole row can have: by one rule, or by several together."""
        found = np.zeros_like(empty)
        if len(self.rules) and empty.any():
            found[empty] = ~covering.can_be_completed(self.levels(empty), self.sizes, self.rules)
        return found


def stacked(factors: Sequence[Factor]) -> Rows:
    """The levels of all rows, with each factor's next to each other in memory."""
    return np.stack([factor.codes for factor in factors]).astype(np.int16).T


def read_rules(impossible: Any, factors: Sequence[Factor], rows: Rows) -> Rows:
    """From dicts such as `{"shape": "ball", "corners": [3, 4]}`, or from a table with gaps."""
    if isinstance(impossible, pandas.DataFrame):
        impossible = [row.dropna().to_dict() for _, row in impossible.astype(object).iterrows()]
    listed = [impossible] if isinstance(impossible, Mapping) else impossible or []
    if not isinstance(listed, Sequence) or not all(isinstance(r, Mapping) and r for r in listed):
        raise TypeError(
            "impossible must be a list of dicts, such as [{'shape': 'ball', 'corners': [3, 4]}]."
        )
    places = {factor.key: place for place, factor in enumerate(factors)}
    rules: list[Any] = []
    for rule in listed:
        choices: list[Any] = [[-1]] * len(factors)
        for key, levels in rule.items():
            if key not in places:
                raise ValueError(
                    f"impossible names {key!r}, but the factors are {brief(places, 8)}."
                )
            factor = factors[places[key]]
            wanted = list(levels) if isinstance(levels, list | set | tuple | range) else [levels]
            choices[places[key]] = found = factor.codes_of(pandas.Series(wanted))
            if (found < 0).any():
                raise ValueError(
                    f"impossible names the level {wanted[found.argmin()]!r} of {key!r}, whose "
                    f"levels are {brief(factor.labels, 8)}."
                )
        if len(rules) + math.prod(map(len, choices)) > MAX_RULES:
            raise ValueError(
                f"impossible lists over {MAX_RULES:,} combinations, which is the limit."
            )
        broken = np.ones(len(rows), bool)
        for key in rule:
            broken &= np.isin(rows[:, places[key]], choices[places[key]], kind="table")
        if broken.any():
            raise ValueError(
                f"impossible has {dict(rule)}, but {broken.sum():,} rows have that combination, "
                f"first the one at position {broken.argmax()}. Remove the rule, or the rows."
            )
        rules += itertools.product(*choices)
    return np.array(rules, int).reshape(-1, len(factors))

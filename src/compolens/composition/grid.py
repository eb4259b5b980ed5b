"""The user's table as a grid: each example's combination of levels, and each one's answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas
from jaxtyping import Bool, Float, Int
from scipy.linalg import helmert
from scipy.optimize import linprog
from scipy.sparse import coo_array

from compolens.core.data.examples import COUNTERFACTUAL, INPUT_KEYS, OF_ANSWERS, examples_of
from compolens.core.data.groups import Grouping, Groups, Identities, is_missing
from compolens.core.data.levels import Factor, as_table, read_factors
from compolens.core.names import brief
from compolens.stats import ties

MOST_FACTORS, MOST_LEVELS = 4, 40
HOLE = -1
_MOST_INEQUALITIES, _INFEASIBLE = 30_000, 2  # the second is a status of linprog

_INPUTS = ("text", "image", *INPUT_KEYS)

Levels = Int[np.ndarray, "*row factor"]


@dataclass(frozen=True, eq=False)
class Grid:
    """The examples, and the combinations whose answers are known.

    Attributes:
        examples: The rows, without their answers.
        levels: Each example's.
        answers: The distinct ones.
        table: For each combination, the number of its answer, or `HOLE`.
    """

    examples: list[dict[str, Any]]
    grouping: Grouping
    factors: list[Factor]
    levels: Levels
    answers: list[Any]
    table: Int[np.ndarray, "*level"]

    @cached_property
    def combinations(self) -> Levels:
        """All that have an answer."""
        return np.argwhere(self.table != HOLE)

    @cached_property
    def expected(self) -> Int[np.ndarray, " example"]:
        """The number of each example's answer."""
        return at(self.table, self.levels)

    def contrasts(self, levels: Levels) -> list[Float[np.ndarray, "*row contrast"]]:
        """Each factor's levels as coordinates, in which all are equally far apart."""
        return [own[levels[..., f]] for f, own in enumerate(self._coordinates)]

    @cached_property
    def _coordinates(self) -> list[Float[np.ndarray, "level contrast"]]:
        return [helmert(size).T for size in self.table.shape]

    def design(self, levels: Levels) -> Float[np.ndarray, "row column"]:
        """That of a regression with an intercept and no interaction."""
        return np.hstack([np.ones((len(levels), 1)), *self.contrasts(levels)])

    def told_apart(self, known: Levels, first: Levels, second: Levels) -> Bool[np.ndarray, " row"]:
        """Whether the `known` combinations fix what a sum of parts gains from first to second."""
        design = self.design(np.unique(known, axis=0))
        steps = self.design(second) - self.design(first)
        projection = np.linalg.pinv(design, rcond=1e-8) @ design
        return np.abs(steps @ projection - steps).max(1) < 1e-6

    def is_a_sum(self, known: Levels) -> bool:
        """Whether a linear readout of a sum of parts can give these combinations' answers."""
        answers = np.unique(at(self.table, known), return_inverse=True)[1]
        count = answers.max() + 1
        if count == len(known) or count * len(known) > _MOST_INEQUALITIES:
            return True
        # Each combination's own answer must lead each other one by 1.
        row, other = np.nonzero(answers[:, None] != np.arange(count))
        columns = known + np.cumsum([0, *self.table.shape[:-1]])
        places = [columns[row] * count + own[:, None] for own in (other, answers[row])]
        signs = np.broadcast_to(np.array([1.0, -1])[:, None, None], (2, *places[0].shape))
        rows = np.broadcast_to(np.arange(len(row))[:, None], signs.shape)
        leads = coo_array((signs.ravel(), (rows.ravel(), np.ravel(places))))
        found = linprog(np.zeros(leads.shape[1]), leads, -np.ones(len(row)), bounds=(None, None))
        return found.status != _INFEASIBLE

    def named(self, levels: Levels) -> str:
        """One combination, in words."""
        return _named(self.factors, levels)


def at(values: np.ndarray, levels: Levels) -> np.ndarray:
    """The entries of a grid's array for these combinations."""
    return values[tuple(np.moveaxis(levels, -1, 0))]


def swapped(base: Levels, target: Levels) -> Int[np.ndarray, "*row swapped factor"]:
    """For each factor, the base with the target's level of that factor alone."""
    own = np.eye(base.shape[-1], dtype=bool)
    return np.where(own, target[..., None, :], base[..., None, :])


def read_grid(
    data: Any,
    factors: Any,
    answer: str | None,
    groups: Groups,
    unseen: Any,
    text_is_a_label: Callable[[Any], bool] = lambda _: False,
) -> Grid:
    """Check the arguments of these names."""
    keys = [factors] if isinstance(factors, str) else list(factors)
    if not 2 <= len(set(keys)) == len(keys) <= MOST_FACTORS or answer in keys:
        raise ValueError(
            f"factors must name 2 to {MOST_FACTORS} different columns, other than the answer's, "
            f"not {factors!r}."
        )
    if taken := [key for key in keys if key in _INPUTS]:
        raise ValueError(f"The column {taken[0]!r} would be the model's input. Rename that factor.")
    columns = keys if answer is None else [*keys, answer]
    rows = _rows(data, columns, "data")
    listed = rows + ([] if unseen is None else _rows(unseen, columns, "unseen"))
    read = _factors(data, listed, keys)
    levels = np.stack([factor.codes for factor in read], 1)
    given = [
        _named(read, own) if answer is None else _answer(row[answer])
        for row, own in zip(listed, levels, strict=True)
    ]
    answers, table = _answer_table(read, levels, given)
    dropped = (answer, COUNTERFACTUAL, *OF_ANSWERS)
    examples = [{key: x for key, x in row.items() if key not in dropped} for row in rows]
    reader = Identities(groups)
    identities = reader.of_examples(rows)
    reader.require_all_used()
    if "text" in rows[0] and text_is_a_label(rows[0]):  # which makes no two inputs differ
        bare = [row | {"text": ""} for row in rows]
        identities = Identities().of_examples(bare, [own.label for own in identities])
    grid = Grid(examples, Grouping.of(identities), read, levels[: len(rows)], answers, table)
    _require_separable(grid)
    return grid


def _rows(data: Any, columns: list[Any], name: str) -> list[dict[str, Any]]:
    if hasattr(data, "iloc"):
        as_table(data, columns, name)
    rows = examples_of(data)
    if not isinstance(rows[0], Mapping):
        raise TypeError(
            f"{name} must be a table, or a list with a dict for each example, with the input, a "
            "column for each factor and one for the answer."
        )
    kept = []
    for number, row in enumerate(rows):
        if absent := [key for key in columns if key not in row]:
            raise ValueError(
                f"Row {number} of {name} has no column {brief(absent)}, only {brief(row, 10)}. "
                "Name the columns with factors= and answer=."
            )
        plain = {key: _plain(row[key], key) for key in columns}
        empty = [key for key, x in plain.items() if is_missing(x) or x == ""]
        if name == "data" and not empty:
            inputs = {
                key: row[key] for key in _INPUTS if isinstance(row.get(key, 0), str | float | None)
            }
            empty = [key for key, x in inputs.items() if is_missing(x) or not str(x).strip()]
        if 0 < len(empty) < len(columns):
            raise ValueError(f"Row {number} of {name} has no {empty[0]!r}. Fill it in, or drop it.")
        kept += [] if empty else [{**row, **plain}]
    return kept


def _plain(value: Any, key: Any) -> Any:
    if isinstance(value, list | tuple | set | Mapping) or getattr(value, "ndim", 0) > 0:
        raise ValueError(f"The column {key!r} needs one value for each example, not several.")
    return value.item() if hasattr(value, "item") else value


def _factors(data: Any, rows: Sequence[Mapping[str, Any]], keys: list[Any]) -> list[Factor]:
    table = pandas.DataFrame({key: [row[key] for row in rows] for key in keys})
    for key in keys:
        if (count := table[key].nunique()) > MOST_LEVELS or count < 2:
            raise ValueError(
                f"The factor {key!r} has {count:,} level{'s' * (count != 1)}, but needs 2 to "
                f"{MOST_LEVELS}. Group its levels, or leave it out."
            )
        if isinstance(getattr(data, "dtypes", {}).get(key), pandas.CategoricalDtype):
            table[key] = table[key].astype("category")
    return read_factors(table, [key for key in keys if table[key].dtype.kind in "iuf"])


def _answer(value: Any) -> str | int:
    if isinstance(value, str):
        return value
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(value)  # type: ignore[call-overload]
    raise ValueError(f"An answer is text, a token's id or a class's number, not {value!r}.")


def _answer_table(
    factors: list[Factor], levels: Levels, given: list[Any]
) -> tuple[list[Any], Int[np.ndarray, "*level"]]:
    answers = sorted(set(given), key=repr)
    numbers = pandas.Index(answers, dtype=object).get_indexer(given)
    table = np.full([len(factor.values) for factor in factors], HOLE)
    table[tuple(levels.T)] = numbers
    for row in np.flatnonzero(at(table, levels) != numbers)[:1]:
        raise ValueError(
            f"Examples with {_named(factors, levels[row])} have the answers {given[row]!r} and "
            f"{answers[at(table, levels[row])]!r}. The answer must follow from the factors: add "
            "the one that decides between them, or leave such examples out."
        )
    for axis, factor in enumerate(factors):
        known = np.ma.masked_equal(table, HOLE)
        if (known.count(axis) > 1).any() and not known.ptp(axis).any():
            raise ValueError(
                f"The answer never changes with {factor.name!r} alone, so no answer could show "
                "that this part was put in. Leave it out of factors=."
            )
    return answers, table


def _require_separable(grid: Grid) -> None:
    known, sizes = np.unique(grid.levels, axis=0), grid.table.shape
    for f, factor in enumerate(grid.factors):
        first, second = np.zeros((2, sizes[f] * (sizes[f] - 1) // 2, len(sizes)), int)
        first[:, f], second[:, f] = np.triu_indices(sizes[f], 1)
        if grid.told_apart(known, first, second).any():
            continue
        found = (
            ties.tie(pandas.crosstab(known[:, f], known[:, g]).to_numpy(), factor.name, other.name)
            for g, other in enumerate(grid.factors)
            if g != f
        )
        cause = next((ties.in_words(tie) for tie in found if tie), "it follows from the others")
        raise ValueError(
            f"The part {factor.name!r} cannot be told from the others, as {cause}. Add examples "
            "in which it alone changes; compolens.check_factors lists them."
        )


def _named(factors: list[Factor], levels: Levels) -> str:
    return ", ".join(f"{f.name}={f.labels[n]}" for f, n in zip(factors, levels, strict=True))

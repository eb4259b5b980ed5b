"""The two sides of a split, and what came apart with the combinations."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas
from jaxtyping import Bool

from compolens.core.data.levels import Factor, combination_name
from compolens.core.names import percent
from compolens.support.tables.cells import Rows

_FEW_VALUES, _SHOWN, _COLUMNS = 12, 3, 8
_PLAIN = ("Value", "ClassLabel")
_APART, _BEYOND_CHANCE = 0.5, 3  # in standard deviations, and in standard errors
_UNEVEN = 1.5  # times the share that was asked for


class Sides(tuple[Any, Any]):
    """`(train, test)`, which also says what the split did.

    Attributes:
        explanation: The same as printing it.
        held_out: A row for each held-out combination, with its number of `rows`.
        differences: For the other columns, the most unequal first: the mean, or the share of one
            `level`, in `train` and in `test`, and how many standard deviations they lie `apart`.
        bins: The edges of each factor that was cut into ranges.
        surprises: The sentences that a caller who only unpacks it still has to see.
    """

    explanation: str
    held_out: pandas.DataFrame
    differences: pandas.DataFrame
    bins: dict[Any, list[float]]
    surprises: list[str]

    def __repr__(self) -> str:
        return self.explanation


def described(
    sides: Sides,
    table: Any,
    factors: Sequence[Factor],
    rows: Rows,
    test: Bool[np.ndarray, " row"],
    combinations: int,
    kept: str,
) -> Sides:
    """Fill in what a split of so many `combinations` did. `kept` says what training has."""
    held, counts = np.unique(rows[test], axis=0, return_counts=True)
    names = [combination_name(factors, row) for row in held[:_SHOWN]]
    sides.held_out = pandas.DataFrame(
        {f.key: np.array(f.labels, object)[codes] for f, codes in zip(factors, held.T, strict=True)}
    )
    sides.held_out.insert(len(factors), "rows", counts, allow_duplicates=True)
    sides.bins = {f.key: f.edges.tolist() for f in factors if f.edges is not None}
    columns = ["column", "level", "train", "test", "apart"]
    found = pandas.DataFrame(_differences(table, factors, test), columns=columns)
    sides.differences = found.sort_values("apart", ascending=False, ignore_index=True)

    total = int((rows >= 0).all(1).sum())
    asked, share = len(held) / combinations, counts.sum() / total
    size = (
        f"Held out {len(held):,} of {combinations:,} combinations ({percent(asked)}), which have "
        f"{counts.sum():,} of {total:,} rows ({percent(share)})"
    )
    more = [f"and {len(held) - _SHOWN:,} more"] * (len(held) > _SHOWN)
    lines = [f"{size}: {'; '.join(names + more)}.", kept]
    lines += [
        f"{f.name!r} was cut into {', '.join(f.labels)}." for f in factors if f.edges is not None
    ]
    least = max(_APART, _BEYOND_CHANCE * np.sqrt(1 / test.sum() + 1 / (~test).sum()))
    unequal = [_in_words(row) for row in sides.differences.itertuples() if row.apart >= least]
    sides.surprises = [f"{size}."] * (not 1 / _UNEVEN < share / asked < _UNEVEN)
    unequal[_COLUMNS:] = [f"and {len(unequal) - _COLUMNS} more"] * (len(unequal) > _COLUMNS)
    if unequal:
        lines.append(f"The sides also differ in {'; '.join(unequal)}.")
        sides.surprises.append(lines[-1])
    sides.explanation = "\n".join(lines)
    return sides


def _in_words(row: Any) -> str:
    if pandas.isna(row.level):
        return (
            f"the mean of {row.column!r}: {row.train:.4g} in training, {row.test:.4g} in the test"
        )
    return (
        f"{row.column}={row.level}: {percent(row.train)} of the training rows, "
        f"{percent(row.test)} of the test rows"
    )


def _differences(
    table: Any, factors: Sequence[Factor], test: Bool[np.ndarray, " row"]
) -> Iterator[tuple[Any, ...]]:
    for key, column in _other_columns(table, {factor.key for factor in factors}):
        known = column.notna().to_numpy()
        column, held = column[known], test[known]
        try:
            levels = sorted(column.unique().tolist(), key=str, reverse=True)
        except TypeError:  # of lists or arrays
            continue
        if len(levels) < 2 or held.all() or not held.any():
            continue
        if column.dtype.kind in "iuf" and len(levels) > 2:
            parts: dict[str | None, Any] = {None: column}
        else:  # of two levels, one says it all
            shown = levels[: 1 if len(levels) == 2 else None] if len(levels) <= _FEW_VALUES else []
            parts = {str(level): column == level for level in shown}
        rows = []
        for level, part in parts.items():
            if np.isfinite(values := part.to_numpy(float)).all():
                train, other = values[~held].mean(), values[held].mean()
                rows.append((key, level, train, other, abs(train - other) / values.std()))
        yield from sorted(rows, key=lambda row: row[-1])[-1:]


def _other_columns(table: Any, factors: set[Any]) -> Iterator[tuple[Any, pandas.Series]]:
    if not isinstance(table, pandas.DataFrame):  # a dataset, whose images stay where they are
        plain = [k for k, kind in table.features.items() if type(kind).__name__ in _PLAIN]
        table = table.select_columns(plain).to_pandas()
    return ((key, column) for key, column in table.items() if key not in factors)

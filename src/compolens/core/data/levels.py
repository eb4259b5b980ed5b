"""A table's columns as factors: a few levels each, and the level of each row."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas
from jaxtyping import Int

from compolens.core.data.misread import require_not_numbers, require_well_read
from compolens.core.names import brief, nearest

MISSING, UNSEEN = -1, -2
MAX_LEVELS = 2048
_FEW, _SOME, _MANY = 12, 64, 1000


@dataclass(frozen=True, eq=False)
class Factor:
    """One column.

    Attributes:
        key: The column's label.
        values: Each level as the table holds it. For a range of numbers, one that lies in it.
        codes: Each row's level, or `MISSING`.
        edges: If its numbers were cut into ranges, the lowest of each range and the highest of all.
    """

    key: Any
    values: pandas.Index
    codes: Int[np.ndarray, " row"]
    edges: np.ndarray | None = None

    @property
    def name(self) -> str:
        """The column's label as text."""
        return str(self.key)

    @property
    def labels(self) -> list[Any]:
        """The levels as text, numbers or booleans."""
        if self.edges is None:
            return [v if isinstance(v, str | int | float) else str(v) for v in self.values.tolist()]
        digits = next(
            d
            for d in range(3, 19)
            if len({f"{e:.{d}g}" for e in self.edges}) == len(set(self.edges))
        )
        ends = [f"{edge:.{digits}g}" for edge in self.edges]
        return [f"{low} to {high}" for low, high in pairwise(ends)]

    def codes_of(self, column: pandas.Series) -> Int[np.ndarray, " row"]:
        """The levels of other rows: also `UNSEEN`, for a value that is no level."""
        codes, distinct = pandas.factorize(column)
        values = _stripped(distinct)
        kinds = {_is_numeric(part) for part in (values.dropna(), self.values) if len(part)}
        if len(kinds) > 1:
            raise ValueError(
                f"The column {self.key!r} has numbers in one place and text in another: "
                f"{brief(self.values.tolist(), 3)} and {brief(values.dropna().tolist(), 3)}."
            )
        if self.edges is None:
            numbers = {value: number for number, value in enumerate(self.values)}
            found = np.array([numbers.get(value, UNSEEN) for value in values], int)
        else:
            floats = values.to_numpy(float)
            inside = (floats >= self.edges[0]) & (floats <= self.edges[-1])
            found = np.where(inside, np.searchsorted(self.edges[1:-1], floats, "right"), UNSEEN)
        return np.append(np.where(values.isna(), MISSING, found), MISSING)[codes]


def as_table(table: Any, columns: Sequence[Any] | None, name: str) -> pandas.DataFrame:
    """These columns of a DataFrame, a `datasets.Dataset` or a dict of columns."""
    is_dataset = hasattr(table, "select_columns") and hasattr(table, "to_pandas")
    if isinstance(table, Mapping) and not hasattr(table, "column_names"):
        table = pandas.DataFrame(table)
    if not (is_dataset or isinstance(table, pandas.DataFrame)):
        raise TypeError(
            f"{name} must be a DataFrame or a datasets.Dataset, with a column for each factor, and "
            f"not a {type(table).__name__}. Read a file with pandas.read_csv, or pick one split."
        )
    known = list(table.column_names if is_dataset else table.columns)
    chosen = known if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if absent := [key for key in chosen if key not in known]:
        if not is_dataset:
            require_well_read(table, name)
        close = nearest(list(map(str, known)), str(absent[0]))
        raise ValueError(f"{name} has no column {brief(absent)}. Nearest names: {close}.")
    if is_dataset:
        features, table = table.features, table.select_columns(chosen).to_pandas()
        for key in chosen:
            if labels := getattr(features[key], "names", None):
                table[key] = pandas.Categorical.from_codes(
                    table[key].fillna(-1).astype(int), labels
                )
    # Spreadsheets save empty columns without a header.
    blank = [k for k in chosen if re.fullmatch(r"Unnamed: \d+", str(k)) and table[k].isna().all()]
    table = table[[key for key in chosen if key not in blank or len(blank) == len(chosen)]]
    if table.empty or table.columns.astype(str).has_duplicates:
        raise ValueError(f"{name} needs at least one row, and a uniquely named column per factor.")
    require_well_read(table, name)
    return table


def read_factors(
    table: pandas.DataFrame, categorical: Sequence[Any] = (), bins: int = 4
) -> list[Factor]:
    """Numbers with many values are cut into `bins` ranges, unless `categorical` names them."""
    named = [categorical] if isinstance(categorical, str) else list(categorical)
    if unknown := [key for key in named if key not in list(table.columns)]:
        raise ValueError(
            f"categorical has {brief(unknown)}, but the factors are {brief(table, 8)}."
        )
    return [_factor(table[key], key, key in named, bins) for key in table.columns]


def _factor(column: pandas.Series, key: Any, categorical: bool, bins: int) -> Factor:
    if isinstance(column.dtype, pandas.CategoricalDtype):
        values = pandas.CategoricalIndex(column.cat.categories, dtype=column.dtype)
        return _checked(Factor(key, values, column.cat.codes.to_numpy(int)))
    try:
        codes, distinct = pandas.factorize(column)
    except TypeError as error:
        raise ValueError(
            f"The column {key!r} holds lists or arrays, not levels. Choose columns with factors=."
        ) from error
    values, rows = _stripped(distinct), int((codes >= 0).sum())
    repeats = len(values) <= rows / 2
    if not categorical and _is_numeric(values):
        numbers = values.to_numpy(float)
        if not np.isfinite(numbers).all():
            raise ValueError(f"The column {key!r} has an infinite value. Replace it with NaN.")
        limits = (_SOME, _MANY) if (numbers == numbers.round()).all() else (_FEW, _SOME)
        if len(values) > limits[repeats]:
            return _ranges(key, values, codes, bins)
    elif not categorical:
        require_not_numbers(values.dropna()[: 4 * MAX_LEVELS], key)
        if len(values) > _SOME and len(values) > 0.9 * rows:
            raise ValueError(
                f"The column {key!r} has {len(values):,} values in {rows:,} rows, like an id or a "
                "sentence. Choose columns with factors=, or name it in categorical=."
            )
    try:
        merged, levels = pandas.factorize(values, sort=True)
    except TypeError:  # values of types that have no common order
        merged, levels = pandas.factorize(values)
    return _checked(Factor(key, levels, np.append(merged, MISSING)[codes]))


def _ranges(key: Any, values: pandas.Index, codes: np.ndarray, bins: int) -> Factor:
    """With about as many rows in each."""
    numbers = values.to_numpy(float)
    order = numbers.argsort()
    below = np.bincount(codes[codes >= 0])[order].cumsum()
    starts = np.searchsorted(below, below[-1] * np.arange(bins) / bins, "right")
    starts = np.unique(np.append(starts, 1 if len(set(starts)) == 1 else 0))
    edges = np.append(numbers[order[starts]], numbers.max())
    middles = order[(starts + np.append(starts[1:], len(order)) - 1) // 2]
    found = np.append(np.searchsorted(edges[1:-1], numbers, "right"), MISSING)
    return Factor(key, values[middles], found[codes], edges)


def _checked(factor: Factor) -> Factor:
    if not (factor.codes >= 0).any():
        raise ValueError(f"The column {factor.key!r} has no values. Choose columns with factors=.")
    if len(factor.values) > MAX_LEVELS:
        raise ValueError(
            f"The column {factor.key!r} has {len(factor.values):,} levels, and the limit is "
            f"{MAX_LEVELS:,}. Group them, or choose columns with factors=."
        )
    return factor


def _stripped(distinct: Any) -> pandas.Index:
    """Without spaces around text. An empty cell is a missing value."""
    values = pandas.Index(distinct, tupleize_cols=False)
    if values.dtype.kind != "O":
        return values
    cells = [value.strip() or None if isinstance(value, str) else value for value in values]
    return pandas.Index(cells, tupleize_cols=False)


def _is_numeric(values: pandas.Index) -> bool:
    return getattr(values, "categories", values).dtype.kind in "iuf"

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
_SOME = 64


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
            for d in range(6, 19)
            if len({f"{e:.{d}g}" for e in self.edges}) == len(set(self.edges))
        )
        ends = [f"{edge:.{digits}g}" for edge in self.edges]
        return [f"{low} to {high}" for low, high in pairwise(ends)]

    def codes_of(self, column: pandas.Series) -> Int[np.ndarray, " row"]:
        """The levels of other rows: also `UNSEEN`, for a value that is no level."""
        codes, distinct = pandas.factorize(column)
        values = stripped(distinct)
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

    def seen_codes(self, column: pandas.Series) -> Int[np.ndarray, " row"]:
        """The same, where a level that is declared and has no row is `UNSEEN` too."""
        codes = self.codes_of(column)
        return np.where((codes >= 0) & (self.counts[codes.clip(0)] == 0), UNSEEN, codes)

    @property
    def counts(self) -> Int[np.ndarray, " level"]:
        """How many rows each level has."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]


def shown_level(level: Any) -> str:
    """A level as text, without a float's last digits."""
    return f"{level:.6g}" if isinstance(level, float) else str(level)


def combination_name(factors: Sequence[Factor], codes: Int[np.ndarray, " factor"]) -> str:
    """As in `colour=red, shape=cube`."""
    return ", ".join(
        f"{factor.name}={shown_level(factor.labels[code]) if code >= 0 else '(unseen)'}"
        for factor, code in zip(factors, codes, strict=True)
    )


def as_keys(keys: Any) -> list[Any]:
    """One column's name or several, as a list."""
    return [keys] if isinstance(keys, str) else list(keys)


def whole_table(table: Any, name: str) -> Any:
    """A DataFrame or a `datasets.Dataset` as it is. Columns or rows of dicts become a DataFrame."""
    of_rows = isinstance(table, list) and all(isinstance(row, Mapping) for row in table)
    if of_rows or (isinstance(table, Mapping) and not hasattr(table, "column_names")):
        return pandas.DataFrame(table)
    is_dataset = hasattr(table, "select_columns") and hasattr(table, "to_pandas")
    if not (is_dataset or isinstance(table, pandas.DataFrame)):
        raise TypeError(
            f"{name} must be a DataFrame or a datasets.Dataset, with a column for each factor, and "
            f"not a {type(table).__name__}. Read a file with pandas.read_csv, or pick one split."
        )
    return table


def as_table(table: Any, columns: Sequence[Any] | None, name: str) -> pandas.DataFrame:
    """These columns of a `whole_table`."""
    table = whole_table(table, name)
    is_dataset, attrs = not isinstance(table, pandas.DataFrame), getattr(table, "attrs", {})
    known = list(table.column_names if is_dataset else table.columns)
    chosen = known if columns is None else as_keys(columns)
    if absent := [key for key in chosen if key not in known]:
        if not is_dataset:
            require_well_read(table, name)
        close = nearest(list(map(str, known)), str(absent[0]))
        raise ValueError(f"{name} has no column {brief(absent)}. Nearest names: {close}.")
    if is_dataset:
        features, table = table.features, table.select_columns(chosen).to_pandas()
        table.attrs = attrs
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
    table: pandas.DataFrame,
    categorical: Sequence[Any] = (),
    edges: Mapping[Any, np.ndarray] | None = None,
) -> list[Factor]:
    """Numbers are cut at their `edges`. Those without are levels: `ranges` decides which."""
    named = as_keys(categorical)
    if unknown := [key for key in named if key not in list(table.columns)]:
        raise ValueError(
            f"categorical has {brief(unknown)}, but the factors are {brief(table, 8)}."
        )
    return [
        _ranges(table[key], key, edges[key])
        if edges and key in edges
        else _levels(table[key], key, key in named)
        for key in table.columns
    ]


def _levels(column: pandas.Series, key: Any, categorical: bool) -> Factor:
    if isinstance(column.dtype, pandas.CategoricalDtype):
        merged, levels = pandas.factorize(stripped(column.cat.categories))
        values = pandas.CategoricalIndex(levels, levels, column.cat.ordered)
        return _checked(Factor(key, values, np.append(merged, MISSING)[column.cat.codes]))
    try:
        codes, distinct = pandas.factorize(column)
    except TypeError as error:
        raise ValueError(
            f"The column {key!r} holds lists or arrays, not levels. Choose columns with factors=."
        ) from error
    values, rows = stripped(distinct), int((codes >= 0).sum())
    if not categorical and not _is_numeric(values):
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


def _ranges(column: pandas.Series, key: Any, edges: np.ndarray) -> Factor:
    numbers = column.to_numpy(float, na_value=np.nan)
    codes = np.where(np.isnan(numbers), MISSING, np.searchsorted(edges[1:-1], numbers, "right"))
    typical = []
    for code, ends in enumerate(pairwise(edges)):
        own = np.sort(column[codes == code].unique())
        empty = ends[0] if np.isfinite(ends[0]) else ends[1] - 1
        typical.append(own[(len(own) - 1) // 2] if len(own) else empty)
    return _checked(Factor(key, pandas.Index(typical), codes, edges))


def _checked(factor: Factor) -> Factor:
    if not (factor.codes >= 0).any():
        raise ValueError(f"The column {factor.key!r} has no values. Choose columns with factors=.")
    if len(factor.values) > MAX_LEVELS:
        raise ValueError(
            f"The column {factor.key!r} has {len(factor.values):,} levels, and the limit is "
            f"{MAX_LEVELS:,}. Group them, or choose columns with factors=."
        )
    return factor


def stripped(distinct: Any) -> pandas.Index:
    """Without spaces around text. An empty cell is a missing value."""
    values = pandas.Index(distinct, tupleize_cols=False)
    if values.dtype.kind not in "OU":
        return values
    cells = [value.strip() or None if isinstance(value, str) else value for value in values]
    return pandas.Index(cells, tupleize_cols=False)


def _is_numeric(values: pandas.Index) -> bool:
    return getattr(values, "categories", values).dtype.kind in "iuf"

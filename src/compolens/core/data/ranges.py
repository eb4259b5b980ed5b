"""Where a table's numbers are cut, so that a split, its check and its scores see the same levels.

The ranges come from both sides of a split together. A split's sides also carry them in `attrs`,
for whoever gets one side alone.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas

from compolens.core.checks import require_integer
from compolens.core.data.levels import Factor, as_keys, read_factors
from compolens.core.names import brief

BINS, FEW, _SOME, _MANY = 4, 12, 64, 1000
_UNEVEN = 4  # times as many rows for the commonest number as for the rarest
_CARRIED = "compolens_factors"


def read_binned(
    table: pandas.DataFrame, categorical: Any, bins: Any, test: pandas.DataFrame | None = None
) -> list[Factor]:
    """The factors of `table`, cut as `bins` says. See `check_factors`."""
    named, carried = as_keys(categorical), table.attrs.get(_CARRIED, {})
    numbers = {
        key: _numbers(table[key]) for key in table if key not in named and _has_numbers(table[key])
    }
    for key in (key for key, own in numbers.items() if not np.isfinite(own).all()):
        raise ValueError(f"The column {key!r} has an infinite value. Replace it with NaN.")
    asked, edges = _asked(bins, numbers), {}
    usual = bins if isinstance(bins, Integral) else None
    for key in (key for key in table if key not in named and key not in numbers):
        if _keeps_levels(carried.get(str(key)), table[key]):
            named.append(key)
    for key, own in numbers.items():
        wish, kept = asked.get(key, usual), carried.get(str(key))
        if isinstance(wish, np.ndarray):
            edges[key] = wish
        elif _keeps_edges(kept, own, wish):
            edges[key] = np.array(kept["edges"])
        elif key in asked or not _keeps_levels(kept, table[key]):
            other = _numbers(test[key]) if test is not None and _has_numbers(test[key]) else own[:0]
            # What lies beyond the table's own numbers stays unseen.
            both = np.append(own, other[(other >= own.min()) & (other <= own.max())])
            if key in asked or _is_measured(both):
                edges[key] = _widened(_quantile_edges(both, int(wish or BINS)), table[key].dtype)
    if usual and not edges:
        raise ValueError(
            f"bins={bins} has no effect: no column holds measurements. Leave it out, or name the "
            f"column to cut, as in bins={{{next(iter(numbers), 'age')!r}: {bins}}}."
        )
    return read_factors(table, named, edges)


def carry(side: Any, factors: Sequence[Factor], bins: Any) -> None:
    """Note on one side of a split how its factors were read, as data that JSON can hold."""
    notes: dict[str, Any] = {}
    for factor in factors:
        wish = bins.get(factor.key) if isinstance(bins, Mapping) else bins
        notes[factor.name] = {"levels": len(factor.values)}
        if factor.edges is not None:
            filled = len(np.unique(factor.codes[factor.codes >= 0]))
            count = BINS if wish is None else int(wish) if isinstance(wish, Integral) else None
            notes[factor.name] = {"edges": factor.edges.tolist(), "filled": filled, "bins": count}
    side.attrs = getattr(side, "attrs", {}) | {_CARRIED: notes}


def carried_factors(table: Any) -> list[Any] | None:
    """The columns by which a table was split, if it says."""
    keys = {str(key): key for key in getattr(table, "columns", ())}
    return [keys.get(name, name) for name in getattr(table, "attrs", {}).get(_CARRIED, ())] or None


def as_setting(bins: Any) -> Any:
    """`bins` as plain data. JSON has no infinity, so edges become text."""
    if isinstance(bins, Mapping):
        return {str(key): as_setting(own) for key, own in bins.items()}
    if bins is None or isinstance(bins, Integral):
        return int(bins or BINS)
    return [float(edge) if np.isfinite(edge) else str(float(edge)) for edge in bins]


def _is_measured(numbers: np.ndarray) -> bool:
    """Whether they are measurements, and not numbered classes or the steps of a design."""
    values, counts = np.unique(numbers, return_counts=True)
    whole = (values == values.round()).all()
    if len(values) > ((_SOME, _MANY) if whole else (FEW, _SOME))[len(values) <= len(numbers) / 2]:
        return True
    numbered = whole and values[0] >= 0 and values[-1] < 2 * len(values)
    return len(values) > FEW and not numbered and counts.max() >= _UNEVEN * counts.min()


def _quantile_edges(numbers: np.ndarray, bins: int) -> np.ndarray:
    """With about as many rows in each range."""
    values, counts = np.unique(numbers, return_counts=True)
    starts = np.searchsorted(counts.cumsum(), len(numbers) * np.arange(bins) / bins, "right")
    starts = np.unique(np.append(starts, int(len(set(starts)) == 1 and len(values) > 1)))
    return np.append(values[starts], values[-1])


def _widened(edges: np.ndarray, dtype: Any) -> np.ndarray:
    """A text file holds a float32's shortest digits, which are read back as another float64."""
    if dtype.kind != "f" or dtype.itemsize >= 8:
        return edges
    written = edges.astype(f"f{dtype.itemsize}").astype(str).astype(float)
    return np.append(np.minimum(edges, written)[:-1], max(edges[-1], written[-1]))


def _has_numbers(column: pandas.Series) -> bool:
    return column.infer_objects().dtype.kind in "iuf" and bool(column.notna().any())


def _numbers(column: pandas.Series) -> np.ndarray:
    return column.dropna().to_numpy(float)


def _keeps_levels(kept: Any, column: pandas.Series) -> bool:
    return bool(kept) and "levels" in kept and column.nunique() <= kept["levels"]


def _keeps_edges(kept: Any, numbers: np.ndarray, wish: Any) -> bool:
    """A column that was rescaled since the split no longer fills its ranges."""
    if not kept or "edges" not in kept or wish not in (None, kept["bins"]):
        return False
    counts = np.histogram(numbers, kept["edges"])[0]
    return counts.sum() == len(numbers) and np.count_nonzero(counts) == kept["filled"]


def _asked(bins: Any, numbers: Mapping[Any, np.ndarray]) -> dict[Any, Any]:
    """A number of ranges or their edges, for the columns that `bins` names."""
    if bins is None:
        return {}
    if not isinstance(bins, Mapping) and not np.ndim(bins):
        require_integer("bins", bins, minimum=2)
        return {}
    if not isinstance(bins, Mapping):
        measured = [key for key, own in numbers.items() if _is_measured(own)]
        if len(columns := measured or list(numbers)) != 1:
            raise ValueError(
                f"Say which column these edges are for, as in bins={{'age': [0, 18, 99]}}. Those "
                f"with numbers are {brief(numbers, 8)}."
            )
        bins = {columns[0]: bins}
    if unknown := [key for key in bins if key not in numbers]:
        raise ValueError(
            f"bins has {brief(unknown)}, but the factors that hold numbers and are not "
            f"categorical are {brief(numbers, 8)}."
        )
    return {key: _checked(wish, key, numbers[key]) for key, wish in bins.items()}


def _checked(wish: Any, key: Any, numbers: np.ndarray) -> Any:
    if not np.ndim(wish):
        require_integer(f"bins[{key!r}]", wish, minimum=2)
        return int(wish)
    edges = np.asarray(wish)
    numeric = edges.dtype.kind in "iuf" and edges.ndim == 1 and len(edges) > 2
    # The last range is closed, so it may hold a single number.
    if not (numeric and (edges[1:-1] > edges[:-2]).all() and edges[-1] >= edges[-2]):
        raise ValueError(
            f"The edges of {key!r} must be three or more rising numbers, not {wish!r}."
        )
    if numbers.min() < edges[0] or numbers.max() > edges[-1]:
        raise ValueError(
            f"{key!r} goes from {numbers.min():g} to {numbers.max():g}, beyond its edges "
            f"{edges[0]:g} and {edges[-1]:g}. Widen them; they may be infinite."
        )
    return edges.astype(float)

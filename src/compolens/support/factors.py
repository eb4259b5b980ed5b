"""Latents as users give them: an array, or a DataFrame of factors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from jaxtyping import Float

from compolens.core.data.codes import as_array
from compolens.core.data.levels import stripped
from compolens.core.data.misread import require_not_numbers, require_well_read
from compolens.core.names import brief

Column = Float[np.ndarray, " sample"]
Components = Mapping[str, Sequence[Any]]
Groups = dict[str, list[Any]]

MAX_DIMENSIONS, _MAX_INTEGER_LEVELS, _FEW_VALUES = 32, 16, 64
_BULK = 0.7  # of the range, for nine tenths of the samples; uniform ones take 0.9


@dataclass(frozen=True)
class Factor:
    """One dimension of a component. With `levels`, its values are their indices."""

    name: str
    train: Column
    test: Column
    levels: list[str] | None
    integer: bool

    def tail_share(self, low: float, high: float) -> float:
        """The samples' share from this interval to the nearer end; 1 if they do not thin out."""
        ends = np.quantile(self.train, [0, 0.05, 0.95, 1])
        if self.levels or ends[2] - ends[1] >= _BULK * (ends[3] - ends[0]):
            return 1.0
        return float(min((self.train > low).mean(), (self.train < high).mean()))

    @property
    def ends(self) -> tuple[float, float]:
        """The range without its outermost 0.1%, as far outliers would make the grid coarse."""
        both = np.quantile([self.train[:: len(self.train) // 2**16 + 1]], [0.001, 0.999])
        both = np.append(both, np.quantile(self.test, [0.001, 0.999], method="nearest"))
        half = 0.5 if self.integer else 0.0
        return (np.floor(both.min()) if half else both.min()) - half, both.max() + half


def as_latents(values: Any, name: str) -> Float[np.ndarray, "sample component dimension"]:
    """The latents as a checked array. With two axes, each component has one dimension."""
    try:
        array = as_array(values, name)
    except ValueError as error:
        if error.__cause__ is None:
            raise
        raise ValueError(
            f"{name} is ragged, or holds something other than numbers. It must be [sample, "
            "component, dimension]. check_latent_support also takes a DataFrame with components=, "
            "for categories and for components of different sizes."
        ) from error
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(
            f"{name} has shape {list(array.shape)}, not [sample, component, dimension]."
        )
    return np.atleast_3d(array)


def as_columns(keys: Any) -> list[Any]:
    """One column name or several, as a list."""
    return [keys] if isinstance(keys, str) else list(keys)


def as_components(given: Components | None) -> Groups:
    """The columns of each component that the user has named."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError("components must map names to columns, as in {'sprite': ['x', 'y']}.")
    return {str(name): as_columns(keys) for name, keys in (given or {}).items()}


def read(
    latents: Any, test: Any, components: Groups, categorical: list[Any], rng: np.random.Generator
) -> dict[str, list[Factor]]:
    """Each component's factors. Without `test`, test values are drawn from the whole box."""
    train, groups = _table(latents, "latents")
    other = None if test is None else _table(test, "test")[0]
    if other is not None and (odd := set(train.columns) ^ set(other.columns)):
        raise ValueError(
            f"latents and test must have the same factors, but only one of them has "
            f"{brief(sorted(map(str, odd)))}."
        )
    groups = _grouped(groups, components)
    if unknown := [name for name in categorical if name not in set(train.columns)]:
        raise ValueError(f"categorical has {unknown}, but the factors are {list(train)[:8]}.")
    draws = int(np.clip(len(train), 2**14, 2**18))

    def factor(key: Any, name: str) -> Factor:
        columns = [train[key]] if other is None else [train[key], other[key]]
        values, levels, integer = _encoded(columns, key, key in categorical)
        if other is not None:
            return Factor(name, values[: len(train)], values[len(train) :], levels, integer)
        low, high = (0, len(levels) - 1) if levels else (values.min(), values.max())
        if low == high:
            raise ValueError(
                f"The factor {key!r} is constant, so it has no range to check. Leave it "
                "out, or pass test= with the values that it will take."
            )
        if key not in categorical:
            _require_no_steps(train[key], key)
        drawn = rng.uniform(low, high + 1 if integer else high, draws)
        return Factor(name, values, np.floor(drawn) if integer else drawn, levels, integer)

    plain = not isinstance(latents, pandas.DataFrame)
    return {
        component: [factor(key, str(key[1] if plain and not components else key)) for key in keys]
        for component, keys in groups.items()
    }


def _require_no_steps(column: pandas.Series, key: Any) -> None:
    """Refuse a few repeated numbers, such as 0, 45 and 90: all between them would be gaps."""
    if (column := column.infer_objects()).dtype.kind not in "iuf":
        return
    values = np.sort(column.unique().astype(float))
    consecutive = (values == values.round()).all() and (np.diff(values) == 1).mean() >= 0.5
    if len(values) <= min(_FEW_VALUES, len(column) / 2) and not consecutive:
        raise ValueError(
            f"The factor {key!r} has only the values {brief(values.round(6).tolist())}. If it can "
            "take no others, name it in categorical=. If it can, pass test= with those to cover."
        )


def _table(values: Any, name: str) -> tuple[pandas.DataFrame, Groups]:
    """The columns of an array are named `(component, dimension)`."""
    if not isinstance(values, pandas.DataFrame):
        array = as_latents(values, name)
        if array.shape[1] > max(len(array), 1024):
            raise ValueError(f"{name} has shape {list(array.shape)}. Samples must come first.")
        groups = {str(k): [(k, d) for d in range(array.shape[2])] for k in range(array.shape[1])}
        keys = pandas.Index(list(np.ndindex(array.shape[1:])), tupleize_cols=False)
        return pandas.DataFrame(array.reshape(len(array), -1), columns=keys), groups
    if values.empty or values.columns.astype(str).has_duplicates:
        raise ValueError(f"{name} needs at least one row, and a uniquely named column per factor.")
    require_well_read(values, name)
    if len(gaps := np.argwhere(values.isna().to_numpy())):
        row, column = gaps[0]
        raise ValueError(
            f"{name} has NaN in row {values.index[row]}, column {values.columns[column]!r}. "
            "Fix or remove that row. check_factors takes a table with missing values."
        )
    return values, {str(key): [key] for key in values.columns}


def _grouped(default: Groups, given: Groups) -> Groups:
    """Each component's columns. Those that `components` does not name keep their default group."""
    groups = dict(given)
    named = [key for keys in groups.values() for key in keys]
    known = [key for keys in default.values() for key in keys]
    if set(named) - set(known) or len(set(named)) < len(named) or not all(groups.values()):
        raise ValueError(f"components must name factors among {known[:12]}, each at most once.")
    for name, keys in default.items():
        if rest := [key for key in keys if key not in named]:
            if name in groups:
                raise ValueError(f"{name!r} names both a component and a column outside it.")
            groups[name] = rest
    for name, keys in groups.items():
        if len(keys) > MAX_DIMENSIONS:
            raise ValueError(
                f"Component {name} has {len(keys)} dimensions, and the limit is {MAX_DIMENSIONS}. "
                "Pass the factors that generate the data, not the observations."
            )
    return groups


def _encoded(
    columns: list[pandas.Series], key: Any, categorical: bool
) -> tuple[Column, list[str] | None, bool]:
    """The values, their levels if they are few or unordered, and whether they are integers."""
    numeric = [column.dtype.kind in "iuf" for column in columns]
    column = pandas.concat(columns, ignore_index=True).infer_objects()
    if any(numeric) and column.dtype.kind not in "iuf":
        require_not_numbers(columns[numeric.index(False)].unique(), key)
        raise ValueError(f"The factor {key!r} has numbers in only one of latents and test.")
    if column.dtype.kind in "iuf" and (any(numeric) or columns[0].dtype == object):
        values = as_array(column.to_numpy(float), f"The factor {key!r}")
        if not categorical:
            integer, low, high = bool((values == values.round()).all()), values.min(), values.max()
            if not integer or high - low >= _MAX_INTEGER_LEVELS:
                return values, None, integer
            return values - low, [str(n) for n in range(int(low), int(high) + 1)], True
    found = pandas.Categorical(column)
    if (bare := stripped(found.categories)).hasnans:
        raise ValueError(f"The factor {key!r} has a cell with nothing but spaces. Fill it in.")
    merged, levels = pandas.factorize(bare, sort=column.dtype != "category" and bare.dtype == "str")
    found = pandas.Categorical.from_codes(merged[found.codes], levels)
    if not categorical and not isinstance(column.dtype, pandas.CategoricalDtype):
        require_not_numbers(found.categories, key)
    return found.codes.astype(float), [str(level) for level in found.categories], True

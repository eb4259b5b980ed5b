"""Does a table of factors have every combination of two levels, or of three?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas
import torch

from compolens.core.checks import require_integer
from compolens.core.data.levels import MISSING, UNSEEN, Factor, as_table, stripped
from compolens.core.data.ranges import as_setting, read_binned
from compolens.core.runtime.seeds import derive
from compolens.stats import ties
from compolens.support.tables import covering, design
from compolens.support.tables.cells import Cells, Rows, read_rules, stacked
from compolens.support.tables.result import KINDS, FactorReport

_LISTED_UNSEEN = 1000


def check_factors(
    table: Any,
    *,
    order: int = 2,
    factors: Sequence[Any] | None = None,
    test: Any = None,
    impossible: Any = None,
    thin: int = 5,
    categorical: Sequence[Any] = (),
    bins: Any = None,
    seed: int = 0,
) -> FactorReport:
    """Find the combinations of levels that a training set lacks, and the factors that are tied.

    Args:
        table: A DataFrame or a `datasets.Dataset`, with a column for each factor. A row with a
            missing value counts for the combinations of its other levels.
        order: How many levels make a combination: 2 for pairs, 3 for triples.
        factors: The columns that are factors. By default all.
        test: A table with the same columns, whose rows are compared with those of `table`.
        impossible: Combinations that cannot occur, as in `[{"shape": "ball", "corners": [3, 4]}]`,
            or as rows of `missing`. They are neither missed nor offered.
        thin: A combination that occurs in fewer rows than this is thin.
        categorical: Columns whose every value is a level, however many there are.
        bins: Measurements are cut into this many ranges of equal size, by default 4. A dict cuts
            the columns that it names, whatever they hold: `{"mass": 3, "age": [0, 18, 99]}`. The
            sides of a split keep the ranges that they were split by.
        seed: Fixes the rows of the repair.

    Examples:
        >>> report = cl.check_factors(train, factors=["color", "shape"], test=test)
    """
    for name, value, least in (("order", order, 1), ("thin", thin, 0), ("seed", seed, 0)):
        require_integer(name, value, minimum=least)
    chosen = as_table(table, factors, "table")
    other = None if test is None else as_table(test, list(chosen.columns), "test")
    read = read_binned(chosen, categorical, bins, other)
    if order > len(read):
        raise ValueError(f"order={order} needs as many factors, but the table has {len(read)}.")
    rows, sizes = stacked(read), [len(factor.values) for factor in read]
    cells, pairs = (Cells(sizes, n, read_rules(impossible, read, rows)) for n in (order, 2))
    counts = _counts(cells, rows)
    pair_counts = counts if order == 2 or len(read) < 2 else _counts(pairs, rows)
    known = pair_counts.clip(0)
    tied = (
        ties.tie(pairs.block(known, index), read[a].name, read[b].name)
        for index, (a, b) in enumerate(pairs.groups)
    )
    whole = (rows >= 0).all(1)
    gram = (
        design.gram(rows, sizes, known) if whole.all() else design.gram(_only(rows, whole), sizes)
    )
    record: dict[str, Any] = {"tied": list(filter(None, tied)), "rank": design.rank(gram)}
    record["examples"] = int((rows >= 0).any(1).sum())
    record["incomplete"] = record["examples"] - int(whole.sum())
    record["factors"] = [_described(factor) for factor in read]
    record["rows"] = [
        _summary([read[factor].name for factor in group], cells.block(counts, index), thin)
        for index, group in enumerate(cells.groups)
    ]
    arrays = {"counts": counts, "repair": _repair(cells, counts == 0, seed)}
    arrays |= {"pair_counts": pair_counts} if order != 2 and len(read) > 1 else {}
    if other is not None:
        arrays["test"], record["test"] = _compared(other, read, rows, cells, counts)
    record["settings"] = {"order": order, "factors": [factor.name for factor in read]}
    record["settings"] |= {"test": test is not None, "impossible": len(cells.rules), "thin": thin}
    record["settings"] |= {
        "categorical": list(map(str, np.ravel(categorical))),
        "bins": as_setting(bins),
        "seed": seed,
    }
    report = FactorReport._build(record, {k: torch.from_numpy(v) for k, v in arrays.items()})
    report._columns = {factor.key: factor.values for factor in read}
    return report


def _counts(cells: Cells, rows: Rows) -> np.ndarray:
    """-1 for an impossible cell."""
    counts = cells.counts(rows)
    return counts - cells.impossible(counts == 0)


def _only(rows: Rows, marked: Any) -> Rows:
    return rows.T[:, marked].copy().T


def _described(factor: Factor) -> dict[str, Any]:
    described = {"name": factor.name, "levels": factor.labels, "counts": factor.counts.tolist()}
    return described | {"typical": None if factor.edges is None else factor.values.tolist()}


def _summary(names: list[str], counts: np.ndarray, thin: int) -> dict[str, Any]:
    return {
        "factors": " + ".join(names),
        "combinations": int((counts >= 0).sum()),
        "missing": int((counts == 0).sum()),
        "thin": int(((counts > 0) & (counts < thin)).sum()),
        "impossible": int((counts < 0).sum()),
    }


def _repair(cells: Cells, missing: np.ndarray, seed: int) -> Rows:
    if len(cells.groups) == 1 or not missing.any():
        return cells.levels(missing)
    rows = covering.fewest_rows(
        missing, cells.groups, cells.starts, cells.sizes, cells.rules, derive(seed, "repair")
    )
    return rows[np.lexsort(rows.T[::-1])].astype(np.int16)


def combination_numbers(rows: Rows) -> np.ndarray:
    """Equal rows get equal numbers, counted from 0 in the order in which they first occur."""
    numbers = np.zeros(len(rows), int)
    for start in range(0, rows.shape[1], 2):  # two factors' levels fit beside any row number
        for column in rows.T[start : start + 2]:
            numbers = numbers * 4096 + column + 2
        numbers = pandas.factorize(numbers)[0]
    return numbers


def _compared(
    test: pandas.DataFrame, read: list[Factor], rows: Rows, cells: Cells, counts: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each test row's place in `KINDS`, and what is new in the test table."""
    columns, unseen = [], []
    for factor in read:
        columns.append(codes := factor.seen_codes(test[factor.key]))
        new = pandas.Series(stripped(test[factor.key][codes == UNSEEN]).astype(str))
        found = (new if factor.edges is None else new.map(lambda _: "out of range")).value_counts()
        unseen += [
            {"factor": factor.name, "level": level, "rows": int(count)}
            for level, count in found[:_LISTED_UNSEEN].items()
        ]
    other = np.stack(columns).astype(np.int16).T
    numbers = combination_numbers(np.concatenate([rows, other]))
    new = numbers[len(rows) :] > numbers[: len(rows)].max()
    lacking = np.zeros(len(other), bool)
    for index in range(len(cells.groups)):
        lacking |= np.append(cells.block(counts, index).ravel() <= 0, False)[cells.of(other, index)]
    has_unseen, incomplete = ((other == mark).any(1) for mark in (UNSEEN, MISSING))
    conditions = {"unseen level": has_unseen, "new combination": lacking | (new & ~incomplete)}
    conditions["incomplete"] = incomplete
    kinds = np.select(list(conditions.values()), list(map(KINDS.index, conditions)), 0)
    return kinds.astype(np.int8), {"unseen": unseen, "lacking": int((lacking & ~has_unseen).sum())}

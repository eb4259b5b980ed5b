"""A split that holds out whole combinations, while the training side keeps its support."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool

from compolens.core.checks import require_integer, warn
from compolens.core.data.levels import Factor, as_table, whole_table
from compolens.core.data.ranges import carry, read_binned
from compolens.core.names import percent
from compolens.core.runtime.seeds import numpy_generator
from compolens.support.tables import design
from compolens.support.tables.cells import Cells, Rows, read_rules, stacked
from compolens.support.tables.check import combination_numbers
from compolens.support.tables.sides import Sides, described

_TRIES = 8


def split_factors(
    table: Any,
    *,
    factors: Sequence[Any] | None = None,
    held_out: float | int = 0.2,
    order: int | None = None,
    impossible: Any = None,
    categorical: Sequence[Any] = (),
    bins: Any = None,
    seed: int = 0,
) -> Sides:
    """Split into `(train, test)`, so that every test row is a new combination of seen levels.

    The training side has every combination of `order` levels that the table has, and links its
    levels as well as the whole table does. Both sides keep the table's type, columns and order of
    rows. Print the pair to see what was done; `.held_out`, `.differences` and `.bins` have the
    figures. A warning says if the sides differ much in another column, or the share of the rows
    is far from that of the combinations.

    Args:
        table: A DataFrame or a `datasets.Dataset`.
        factors: The columns whose levels make a combination. By default all.
        held_out: The share of the combinations to hold out, or their number.
        order: The training side keeps every combination of this many levels. By default pairs; but
            with two factors single levels, since pairs are what is held out.
        impossible: As in `check_factors`.
        categorical: As in `check_factors`.
        bins: As in `check_factors`.
        seed: Chooses the combinations. The order of the rows does not matter.

    Examples:
        >>> train, test = cl.split_factors(table, factors=["color", "shape"], held_out=0.2)
    """
    require_integer("seed", seed, minimum=0)
    if not (isinstance(held_out, Real) and 0 < held_out < 1):
        require_integer("held_out, unless it is a share,", held_out, minimum=1)
    table = whole_table(table, "table")
    read = read_binned(chosen := as_table(table, factors, "table"), categorical, bins)
    if len(read) < 2:
        raise ValueError("A combination needs at least two factors.")
    order = min(2, len(read) - 1) if order is None else order
    require_integer("order", order, minimum=1)
    if order >= len(read):
        raise ValueError(
            f"No such split exists: with {len(read)} factors and order={order}, any combination "
            f"that is held out is missing from training. Pass order={len(read) - 1}."
        )
    rows, sizes = stacked(read), [len(factor.values) for factor in read]
    cells, whole = Cells(sizes, order, read_rules(impossible, read, rows)), (rows >= 0).all(1)
    unknown = ~whole
    if unknown.any() and hasattr(table, "isna"):  # spreadsheets save empty rows, which are harmless
        unknown &= ~table.isna().all(axis=1).to_numpy()
    if unknown.any():
        row = int(unknown.argmax())
        raise ValueError(
            f"Row {chosen.index[row]} has no value for {read[rows[row].argmin()].key!r}, so it may "
            f"be of a held-out combination. Drop the rows with a missing value ({unknown.sum():,} "
            "in all), or fill in a level such as 'none'."
        )
    numbers = combination_numbers(rows[whole])
    distinct = rows[whole][np.unique(numbers, return_index=True)[1]]
    wanted = max(round(held_out * len(distinct)), 1) if held_out < 1 else int(held_out)
    pinned = _extremes(chosen[whole], read, numbers, distinct)
    rng, canonical, most = numpy_generator(seed, "split"), np.lexsort(distinct.T), 0
    for _ in range(_TRIES):
        shuffled = canonical[rng.permutation(len(distinct))]
        held = shuffled[_removable(distinct[shuffled], cells, wanted, pinned[shuffled])]
        most = max(most, len(held))
        if len(held) in (0, wanted) or len(distinct) > 10_000:
            break
    if most < wanted:
        raise ValueError(_refusal(most, wanted, len(distinct), order, bool(pinned.any())))
    test = np.zeros(len(rows), bool)
    test[whole] = np.isin(numbers, held)
    take = table.select if hasattr(table, "select_columns") else table.take
    sides = Sides((take(np.flatnonzero(~test)), take(np.flatnonzero(test))))
    for side in sides:
        carry(side, read, bins)
    described(sides, table, read, rows, test, len(distinct), _kept(cells, rows, order))
    if sides.surprises:
        advice = "Print the split for more, or try another seed=."
        warn(" ".join([*sides.surprises, advice]))
    return sides


def _extremes(
    table: Any, factors: list[Factor], numbers: np.ndarray, distinct: Rows
) -> Bool[np.ndarray, " combination"]:
    """Training keeps each measurement's ends, as a number beyond them is an unseen level."""
    pinned = np.zeros(len(distinct), bool)
    for factor in (factor for factor in factors if factor.edges is not None):
        values = table[factor.key].to_numpy(float)
        for end in (values.min(), values.max()):
            pinned[min(set(numbers[values == end]), key=lambda n: distinct[n].tolist())] = True
    return pinned


def _kept(cells: Cells, rows: Rows, order: int) -> str:
    empty = cells.counts(rows) == 0
    what = {1: "levels", 2: "pairs of levels"}.get(order, f"sets of {order} levels")
    line = f"Training keeps all {(~empty).sum():,} {what} that the table has"
    lacking = (empty & ~cells.impossible(empty)).sum()
    return line + (f"; the table lacks {lacking:,} more." if lacking else ".")


def _refusal(most: int, wanted: int, count: int, order: int, measured: bool) -> str:
    kept = "level" if order == 1 else f"combination of {order} levels"
    kept += " and the extremes of the measurements" * measured
    if not most:
        return (
            f"No such split exists: each of the {count:,} combinations is needed in training, to "
            f"keep every {kept} or to link the levels. Add combinations"
            f"{', or lower order=' * (order > 1)}."
        )
    return (
        f"No split was found that holds out {wanted:,} of the {count:,} combinations and keeps "
        f"every {kept}, with all levels linked. The most was {most:,} ({percent(most / count)}). "
        f"Lower held_out={' or order=' * (order > 1)}."
    )


def _removable(
    distinct: Rows, cells: Cells, wanted: int, pinned: Bool[np.ndarray, " row"]
) -> np.ndarray:
    """Up to `wanted` rows without which the others have the same cells and the same rank."""
    kept, sizes = pinned.copy(), cells.sizes.tolist()
    for index in range(len(cells.groups)):
        first = np.full(cells.starts[index + 1] - cells.starts[index], -1)
        np.maximum.at(first, cells.of(distinct, index), np.arange(len(distinct)))
        kept[first[first >= 0]] = True
    levels = distinct + np.cumsum([0, *sizes[:-1]])
    inverse = _keep_rank(distinct, levels, sizes, kept)
    removed = np.flatnonzero(~kept)[:wanted].tolist()
    if len(removed) == wanted:
        return np.array(removed)
    # Some of the rows that were set aside are needed only if others go too.
    places = np.flatnonzero(kept)
    own = np.stack([cells.of(distinct[kept], i) for i in range(len(cells.groups))], 1)
    own += cells.starts[:-1]
    counts = np.bincount(own.ravel())
    for place, row_cells in zip(places, own, strict=True):
        if len(removed) < wanted and not pinned[place] and (counts[row_cells] > 1).all():
            pull = inverse[levels[place]].sum(0)
            if (leverage := pull[levels[place]].sum()) < 1 - 1e-6:  # at 1, the rank would fall
                inverse += np.outer(pull, pull / (1 - leverage))
                counts[row_cells] -= 1
                removed.append(place)
    return np.array(removed, int)


def _keep_rank(
    distinct: Rows, levels: Rows, sizes: list[int], kept: Bool[np.ndarray, " row"]
) -> np.ndarray:
    """Mark more rows until they span all. Returns the pseudo-inverse of their Gram matrix."""
    probe, count = np.cos(np.arange(1.0, sum(sizes) + 1) ** 2), 1
    while True:
        values, axes = np.linalg.eigh(design.gram(distinct[kept], sizes))
        spanned = values > design.TOLERANCE * values[-1]
        unreached = axes[:, ~spanned] @ (probe @ axes[:, ~spanned])
        outside = np.flatnonzero((np.abs(unreached[levels].sum(1)) > 1e-6) & ~kept)
        if not len(outside):
            return axes[:, spanned] / values[spanned] @ axes[:, spanned].T
        kept[outside[-count:]], count = True, 4 * count

"""The composition test's plots, drawn from its tables."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots

_CONTROLS = {
    "random": ("random directions", ":"),
    "shuffled": ("shuffled levels", "--"),
    "untrained": ("untrained copy", "-."),
}
_MOST_WITH_NUMBERS = 64  # cells


def by_site(table: DataFrame, labels: Sequence[str], ax: Axes | None) -> Axes:
    """A line for each part alone, for all together, and for each control."""
    ax, x = plots.axes(ax, width=6.0, height=3.8), np.arange(len(table))
    entries: dict[str, Any] = {}
    (entries["recombined, with 95% interval"],) = ax.plot(
        x, table["recombined"], "o-", color="black", linewidth=2, markersize=5, zorder=4
    )
    ax.fill_between(x, table["low"], table["high"], color="black", alpha=0.12, linewidth=0)
    if len(x) == 1:
        ax.vlines(x, table["low"], table["high"], color="black", alpha=0.12, linewidth=12)
    for index, name in enumerate(table.filter(like=" alone")):
        style: Any = {"color": plots.color(index), "marker": "s^vD"[index], "markersize": 4}
        (entries[name],) = ax.plot(x, table[name], zorder=3, **style)
    (entries["whole activation"],) = ax.plot(
        x, table["whole"], "o-", color=plots.PALE, linewidth=4, markersize=5, zorder=1
    )
    for name, (label, line) in _CONTROLS.items():
        if name in table:
            (entries[label],) = ax.plot(x, table[name], line, color=plots.color(5), marker=".")
    blocks = all(label.startswith("block ") for label in labels)
    ticks = [label.removeprefix("block ") if blocks else label.strip("'") for label in labels]
    every, slanted = len(x) // 25 + 1, sum(map(len, ticks)) > 50 and not blocks
    style = {"rotation": 35, "ha": "right", "fontsize": 8} if slanted else {}
    ax.set_xticks(x[::every], ticks[::every], parse_math=False, **style)
    ax.set(xlabel="After block" if blocks else "Site", ylabel="Share of cases answered correctly")
    ax.set(ylim=(-0.04, 1.04), xlim=(-0.3, len(x) - 0.7))
    ax.grid(axis="y", color=plots.GRID)
    plots.legend(ax, entries)
    return ax


def grid(table: DataFrame, levels: Sequence[list[Any]], site: str, ax: Axes | None) -> Axes:
    """Each cell has the model's accuracy on its left, and the recombined one on its right."""
    names = list(table.columns[: (factors := len(levels))])
    order = dict(zip(names, levels, strict=True))
    sides = names[: (factors + 1) // 2], names[(factors + 1) // 2 :]
    keys = [list(zip(*(table[name].tolist() for name in side), strict=True)) for side in sides]
    listed = (itertools.product(*(order[name] for name in side)) for side in sides)
    present = (filter(set(own).__contains__, full) for own, full in zip(keys, listed, strict=True))
    rows, columns = ({key: n for n, key in enumerate(own)} for own in present)
    values = np.full((len(rows), len(columns), 2), np.nan)
    where = [rows[key] for key in keys[0]], [columns[key] for key in keys[1]]
    values[where] = table[["accuracy", "recombined"]].to_numpy()
    words = [[", ".join(map(str, key)) for key in own] for own in (rows, columns)]
    extent = (-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5)
    style: Any = {"cmap": "viridis", "vmin": 0, "vmax": 1, "extent": extent}
    label = "Share answered correctly"
    ax = plots.heat_map(
        ax, values.reshape(len(rows), -1), words[0], words[1], label, wide=2, **style
    )
    ax.hlines(np.arange(len(rows) - 1) + 0.5, *extent[:2], color="white", linewidth=3)
    ax.vlines(np.arange(len(columns) - 1) + 0.5, *extent[2:], color="white", linewidth=3)
    small = len(rows) * len(columns) <= _MOST_WITH_NUMBERS and len(columns) <= 10
    for row, column, side in np.argwhere(~np.isnan(values)) if small else ():
        value = values[row, column, side]
        text: Any = {"color": "black" if value > 0.55 else "white", "fontsize": 8}
        ax.text(column + side / 2 - 0.25, row, f"{value:.2f}", ha="center", va="center", **text)
    ax.set_ylabel(", ".join(sides[0]), parse_math=False)
    ax.set_xlabel(", ".join(sides[1]), parse_math=False)
    title = f"Left: real examples. Right: recombined at {site}."
    ax.set_title(title, fontsize=9, parse_math=False)
    return ax

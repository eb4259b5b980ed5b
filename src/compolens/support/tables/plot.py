"""The plot of a table of factors: how many rows each pair of levels has."""

from typing import Any

import numpy as np

from compolens.core.data.levels import shown_level
from compolens.core.lazy_types import Axes
from compolens.core.names import brief
from compolens.core.results import plots
from compolens.support.tables.cells import Cells

_MOST_LEVELS, _MISSING = 48, plots.color(5)


def pairs(
    factors: list[dict[str, Any]],
    cells: Cells,
    counts: np.ndarray,
    chosen: list[str] | None,
    ax: Axes | None,
) -> Axes:
    """A block for each pair of factors. `counts` has -1 for an impossible pair."""
    from matplotlib import colors, patches, ticker

    names = [factor["name"] for factor in factors]
    if len(names) < 2:
        ax = plots.row_axes(ax, list(map(shown_level, factors[0]["levels"])))
        ax.barh(range(len(counts)), counts.clip(0), color=plots.color(0))
        ax.set_xlabel("Rows")
        return ax
    blocks = {group: cells.block(counts, index) for index, group in enumerate(cells.groups)}
    if chosen is None:
        worst = max(blocks, key=lambda group: (blocks[group] == 0).mean())
        shown = list(range(len(names)) if cells.sizes.sum() <= _MOST_LEVELS else worst)
    elif len(set(chosen)) < 2 or set(chosen) - set(names):
        raise ValueError(f"factors must name two or more of {brief(names, 12)}.")
    else:
        shown = sorted(set(map(names.index, chosen)))
    down, across = shown[:-1], shown[1:]
    matrix = np.block(
        [[blocks.get((a, b), np.full(cells.sizes[[a, b]], np.nan)) for b in across] for a in down]
    )
    rows, columns = (
        [f"{names[f]}: {shown_level(level)}" for f in side for level in factors[f]["levels"]]
        for side in (down, across)
    )
    scale = colors.LogNorm(0.5, max(np.nanmax(matrix), 10))
    filled = np.ma.masked_where(~(matrix > 0), matrix)
    ax = plots.heat_map(ax, filled, rows, columns, "Rows", cmap="Blues", norm=scale)
    if bar := ax.images[-1].colorbar:
        bar.ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    entries = {}
    for name, marked, color in (
        ("missing", matrix == 0, _MISSING),
        ("impossible", matrix < 0, plots.PALE),
    ):
        if marked.any():
            style: Any = {"cmap": colors.ListedColormap([color]), "interpolation": "nearest"}
            ax.imshow(np.ma.masked_where(~marked, marked), aspect="auto", **style)
            entries[name] = patches.Patch(color=color)
    for line, side in ((ax.axhline, down), (ax.axvline, across)):
        for end in cells.sizes[side].cumsum()[:-1]:
            line(end - 0.5, color="white", linewidth=3)
    if max(matrix.shape) <= 12 and np.nanmax(matrix) < 1e4:
        for row, column in np.argwhere(matrix >= 0):
            dark = not matrix[row, column] or scale(matrix[row, column]) > 0.6
            style = {"color": "white" if dark else "black", "fontsize": 7}
            ax.text(column, row, f"{matrix[row, column]:.0f}", ha="center", va="center", **style)
    part = "" if len(shown) == len(names) else f", for {len(shown)} of the {len(names)} factors"
    ax.set_xlabel(f"Pairs of levels{part}")
    if entries:
        plots.legend(ax, entries)
    return ax

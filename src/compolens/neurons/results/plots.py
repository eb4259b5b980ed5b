"""Plots of explanations and of copy-paste tests."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.core.results.plots import COLORS, NEUTRAL, PALE

_SERIES = {
    "iou": ("fitted", COLORS[0]),
    "shuffled_iou": ("fitted to shuffled concepts", NEUTRAL),
    "held_out_iou": ("held out", COLORS[1]),
}
_SHARING = {"no other unit": (1, 1), "1 or 2 others": (2, 3), "3 or more": (4, np.inf)}


def iou_by_length(table: DataFrame, chance: float, ax: Axes | None) -> Axes:
    """The mean over units, and the middle half of them. `chance` is for the held-out line."""
    ax, entries = _by_length(table, ax), {}
    for column, (label, color) in _SERIES.items():
        if table[column].notna().any():
            scores = table.groupby("length")[column]
            (entries[label],) = ax.plot(scores.mean(), color=color, marker="o", markersize=4)
            band = scores.quantile(0.25), scores.quantile(0.75)
            ax.fill_between(band[0].index, *band, color=color, alpha=0.15, linewidth=0)
    if not np.isnan(chance):
        line = ax.axhline(chance, color=COLORS[1], linestyle="--", linewidth=1)
        entries["by chance"] = line
    ax.set_ylabel("IoU: mean and middle half")
    ax.set_ylim(bottom=0)
    plots.legend(ax, entries)
    return ax


def uniqueness(table: DataFrame, ax: Axes | None) -> Axes:
    """Stacked bars of units, by how many others have their formula."""
    ax, entries = _by_length(table, ax), {}
    bottom = np.zeros(table["length"].nunique())
    for index, (label, span) in enumerate(_SHARING.items()):
        counted = table["units"].where(table["units"].between(*span), 0)
        units = counted.groupby(table["length"]).sum()
        bars = ax.bar(units.index, units, bottom=bottom, color=plots.color(index))
        entries[f"shared with {label}"], bottom = bars, bottom + units.to_numpy()
    ax.set_ylabel("Units")
    plots.legend(ax, entries)
    return ax


def accuracy(
    table: DataFrame, score: str, correlations: DataFrame, overall: float, ax: Axes | None
) -> Axes:
    """A point for each unit, and a grey one for its control."""
    ax, table, entries = plots.axes(ax), table.dropna(subset="accuracy"), {}
    names = {score: f"{len(table)} units", "shuffled_iou": "with shuffled concepts"}
    for (column, name), color, level in zip(names.items(), (COLORS[0], PALE), (3, 2), strict=True):
        if table[column].notna().any():
            plain, fixed = correlations.set_index("score").loc[column]
            name += f": r = {plain:.2f}" * (not np.isnan(plain))
            name += f"; {fixed:.2f} with the firing rate held fixed" * (not np.isnan(fixed))
            entries[name] = ax.scatter(
                table[column], table["accuracy"], 10, color=color, alpha=0.7, lw=0, zorder=level
            )
    line = ax.axhline(overall, color=NEUTRAL, linestyle="--", linewidth=1)
    ax.set_xlabel(f"{_SERIES[score][0].capitalize()} IoU")
    ax.set_ylabel("Accuracy when the unit fires")
    plots.legend(ax, entries | {"accuracy on all samples": line})
    return ax


def concepts(table: DataFrame, kinds: DataFrame, tested: bool, ax: Axes | None) -> Axes:
    """A bar for each concept, in the colour of its kind."""
    from matplotlib.patches import Patch

    labels = [textwrap.shorten(name, 40, placeholder="…") for name in table["concept"]]
    best = dict(zip(kinds["kind"], kinds["units"], strict=True))
    best |= {kind: 0 for kind in table["kind"] if kind not in best}
    ax, colors = plots.row_axes(ax, labels), _colors(best)
    ax.barh(range(len(table)), table["units"], color=[colors[kind] for kind in table["kind"]])
    _count_units(ax, tested, "and name the concept")
    named = list(best.items())[: len(COLORS)]
    plots.legend(ax, {f"{kind}: best for {n}": Patch(color=colors[kind]) for kind, n in named})
    return ax


def kinds_by_site(table: DataFrame, sites: list[str], tested: bool, ax: Axes | None) -> Axes:
    """Stacked bars: each site's units, by their kind of concept."""
    ax, entries = plots.row_axes(ax, sites, row_height=0.3), {}
    counts = table.pivot(index="site", columns="kind", values="units").reindex(sites).fillna(0)
    colors, left = _colors(counts.sum().sort_values(ascending=False).index), np.zeros(len(sites))
    for kind, color in colors.items():
        bars = ax.barh(range(len(sites)), counts[kind], left=left, color=color)
        entries["others" if color == PALE else kind], left = bars, left + counts[kind].to_numpy()
    _count_units(ax, tested, "by the kind of their best concept")
    plots.legend(ax, entries)
    return ax


def _colors(kinds: Iterable[str]) -> dict[str, str]:
    return {kind: COLORS[i] if i < len(COLORS) else PALE for i, kind in enumerate(kinds)}


def _count_units(ax: Axes, tested: bool, how: str) -> None:
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.set_xlabel(f"Units that {'beat chance' if tested else 'have a formula'}, {how}")


def class_drivers(table: DataFrame, beats_chance: Iterable[bool], ax: Axes | None) -> Axes:
    """A bar for each unit, named by its formula."""
    from matplotlib.patches import Patch

    formulas = table["formula"].astype(object).fillna("(not explained)")
    labels = [
        textwrap.fill(f"{unit}: {text}", 60, max_lines=2, placeholder=" …")
        for unit, text in zip(table["unit"], formulas, strict=True)
    ]
    ax = plots.row_axes(ax, labels, row_height=0.3)
    shades = {"formula beats chance": COLORS[0], "no evidence that it does": "#B8CFE0"}
    strong, pale = shades.values()
    ax.barh(range(len(table)), table["weight"], color=[strong if b else pale for b in beats_chance])
    ax.axvline(0, color=NEUTRAL, linewidth=1)
    ax.set_xlabel("Weight toward the class")
    plots.legend(ax, {label: Patch(color=color) for label, color in shades.items()})
    return ax


def paste_rates(table: DataFrame, ax: Axes | None) -> Axes:
    """The success rate of each kind of paste, with its interval."""
    ax = plots.row_axes(ax, list(table["paste"]), row_height=0.3)
    errors = [table["success"] - table["low"], table["high"] - table["success"]]
    ax.barh(range(len(table)), table["success"], 0.6, xerr=errors, color=[COLORS[0], PALE])
    ax.set_xlim(left=0, right=min(1, max(0.1, 1.2 * table["high"].max())))
    ax.set_xlabel("Share of predictions turned to the target, with 95% interval")
    return ax


def pasted_pictures(columns: list[list[tuple[Any, str]]], rows: list[str], ax: Axes | None) -> Axes:
    """A grid of pictures, each under its caption."""
    ax = plots.axes(ax, width=0.5 + 1.6 * len(columns), height=1.95 * len(rows))
    ax.set_axis_off()
    for column, cells in enumerate(columns):
        for row, (picture, caption) in enumerate(cells):
            left, top, shape = 1.05 * column, 1.27 * row, np.array(picture.shape[:2])
            height, width = shape / shape.max()
            ax.imshow(picture, extent=(left, left + width, top + height, top))
            ax.text(left, top - 0.02, caption, size=7.5, va="bottom", parse_math=False)
    for row, name in enumerate(rows):
        ax.text(-0.04, 1.27 * row + 0.5, name, rotation=90, ha="right", va="center", size=9)
    ax.set(xlim=(-0.2, 1.05 * len(columns)), ylim=(1.27 * len(rows) - 0.25, -0.24))
    return ax


def _by_length(table: DataFrame, ax: Axes | None) -> Axes:
    from matplotlib.ticker import MaxNLocator

    if table.empty:
        raise ValueError("No unit has a formula, so there is nothing to plot. Print it to see why.")
    ax = plots.axes(ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_xlabel("Maximum length of the formula")
    return ax

"""The look that all plots share."""

from collections.abc import Mapping, Sequence
from typing import Any

from compolens.core.lazy_types import Axes

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
NEUTRAL, PALE, GRID = "#555555", "#BBBBBB", "#E5E5E5"
_LABEL_LENGTH = 32


def axes(ax: Axes | None, *, width: float = 7.0, height: float = 3.6) -> Axes:
    """The given axes, or new ones of this size, in the project's style."""
    if ax is None:
        from matplotlib import pyplot

        from compolens.core.results.figure import Figure

        _, ax = pyplot.subplots(figsize=(width, height), layout="constrained", FigureClass=Figure)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def color(index: int) -> str:
    """The colour of a series."""
    return COLORS[index % len(COLORS)]


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Name the rows from the top down. A `$` in a name stays a `$`."""
    every = len(labels) // 80 + 1
    rows = range(0, len(labels), every)
    ax.set_yticks(rows, labels[::every], parse_math=False, fontsize=8)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.grid(axis="x", color=GRID)


def row_axes(ax: Axes | None, labels: Sequence[str], *, row_height: float = 0.2) -> Axes:
    """Axes with one named row per label."""
    ax = axes(ax, height=1.5 + row_height * min(len(labels), 80))
    label_rows(ax, labels)
    return ax


def heat_map(
    ax: Axes | None,
    values: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    label: str,
    wide: float = 1,
    **style: Any,
) -> Axes:
    """A matrix with named rows and so `wide` columns, and a colour bar with this label."""
    longest = [min(max(map(len, names)), _LABEL_LENGTH) for names in (rows, columns)]
    width = min(max(2.6 + 0.06 * longest[0] + 0.3 * wide * len(columns), 5.5), 14)
    height = min(max(1.4 + 0.06 * longest[1] + 0.24 * len(rows), 3.4), 14)
    ax = axes(ax, width=width, height=height)
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **style)
    for axis, names in ((ax.yaxis, rows), (ax.xaxis, columns)):
        every = len(names) // 64 + 1
        shown = [
            n if len(n) <= _LABEL_LENGTH else f"{n[:12]}…{n[13 - _LABEL_LENGTH :]}" for n in names
        ]
        axis.set_ticks(range(0, len(names), every), shown[::every], parse_math=False, fontsize=8)
    ax.tick_params(
        axis="x", labelrotation=90 if longest[1] > max(2, 40 * (wide - 1) / len(columns)) else 0
    )
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def legend(ax: Axes, entries: dict[str, Any]) -> None:
    """A legend of plain text under the x label, which leaves the top free for a title."""
    from matplotlib.transforms import ScaledTranslation

    figure: Any = ax.figure.figure  # the whole figure, also from within a subfigure
    figure.draw_without_rendering()  # long row labels narrow the axes
    labels = ax.xaxis.get_tightbbox() or ax.bbox
    drop = ScaledTranslation(0, (labels.y0 - ax.bbox.y0) / figure.dpi, figure.dpi_scale_trans)
    style: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
    style |= {"bbox_transform": ax.transAxes + drop, "fontsize": 8}
    for columns in (3, 2, 1):
        box = ax.legend(entries.values(), entries.keys(), ncols=columns, **style)
        for text in box.get_texts():
            text.set_parse_math(False)
        if box.get_window_extent().width <= ax.bbox.width:
            break


def score_bars(ax: Axes, series: Mapping[str, Any], chance: float | None) -> dict[str, Any]:
    """Each row's `score` with its interval, for each table. Returns the legend's entries."""
    entries: dict[str, Any] = {
        name: ax.barh(
            [row + offset(index, len(series)) for row in range(len(part))],
            part["score"],
            height=0.8 / len(series),
            xerr=[part["score"] - part["low"], part["high"] - part["score"]],
            color=color(index),
            error_kw={"linewidth": 1, "ecolor": "black"},
        )
        for index, (name, part) in enumerate(series.items())
    }
    for index, part in enumerate(series.values()):  # a bar of length 0 could not be seen
        rows = [row + offset(index, len(series)) for row in range(len(part))]
        ax.plot(part["score"], rows, "o", color=color(index), mec="black", ms=4, mew=0.6, zorder=3)
    if chance:
        entries["chance"] = ax.axvline(chance, color=NEUTRAL, linestyle="--", linewidth=1)
    ax.set(xlabel="Accuracy, with 95% interval", xlim=(-0.02, 1.02))
    return entries


def offset(index: int, count: int) -> float:
    """Where one of several series lies within a row."""
    return 0.8 * ((index + 0.5) / count - 0.5)

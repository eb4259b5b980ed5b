"""Plots of subnetworks and of the structural test, drawn from their tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from compolens.core import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


def density(frame: "DataFrame", ax: "Axes | None") -> "Axes":
    """A bar per weight."""
    ax = plots.row_axes(ax, _short(frame["weight"]))
    bars = ax.barh(range(len(frame)), frame["density"], color=plots.color(0))
    overall = frame["kept"].sum() / frame["total"].sum()
    line = ax.axvline(overall, color=plots.NEUTRAL, linestyle="--", linewidth=1)
    ax.set_xlabel("Share of entries kept")
    plots.legend(ax, {"each weight": bars, f"overall, {overall:.1%}": line})
    return ax


def overlap(frames: Mapping[str, "DataFrame"], ax: "Axes | None") -> "Axes":
    """A dot per weight and comparison, tied to a tick at its chance level."""
    weights = list(dict.fromkeys(name for frame in frames.values() for name in frame["weight"]))
    ax = plots.row_axes(ax, _short(weights), row_height=0.1 + 0.07 * len(frames))
    entries: dict[str, Any] = {}
    for index, (label, frame) in enumerate(frames.items()):
        rows = np.array([weights.index(name) for name in frame["weight"]])
        rows = rows + plots.offset(index, len(frames))
        ax.hlines(rows, frame["chance"], frame["iou"], color=plots.color(index), linewidth=1)
        (entries[label],) = ax.plot(frame["iou"], rows, "o", color=plots.color(index), markersize=4)
        (ticks,) = ax.plot(frame["chance"], rows, "|", color=plots.NEUTRAL)
    ax.set(xlabel="Overlap (intersection over union)", xlim=(-0.02, 1.02))
    plots.legend(ax, entries | {"chance": ticks})
    return ax


def history(frame: "DataFrame", ax: "Axes | None") -> "Axes":
    """The losses on the left axis and the density on the right."""
    ax = plots.axes(ax)
    right = ax.twinx()
    entries = {"training loss": ax.plot(frame["step"], frame["loss"], color=plots.color(0))[0]}
    checked = frame.dropna(subset="validation_loss")
    if len(checked):
        (entries["validation loss, hard mask"],) = ax.plot(
            checked["step"], checked["validation_loss"], "o", color=plots.color(1)
        )
    (entries["density"],) = right.plot(frame["step"], frame["density"], "--", color=plots.NEUTRAL)
    ax.set(xlabel="Step", ylabel="Loss")
    right.set(ylabel="Density", ylim=(0, 1.02))
    right.spines["top"].set_visible(False)
    plots.legend(ax, entries)
    return ax


def scores(frame: "DataFrame", chance: float | None, ax: "Axes | None") -> "Axes":
    """The structural test: a row per subroutine and condition, a bar per test set."""
    rows = list(dict.fromkeys(zip(frame["subroutine"].fillna(""), frame["condition"], strict=True)))
    tests = list(dict.fromkeys(frame["tested_on"]))
    labels = [state_label(*row) for row in rows]
    ax = plots.row_axes(ax, labels, row_height=0.16 * len(tests))
    parts = {f"tested on {test}": frame[frame["tested_on"] == test] for test in tests}
    entries = plots.score_bars(ax, parts, chance)
    for row in range(1, len(rows)):
        if rows[row][0] != rows[row - 1][0]:
            ax.axhline(row - 0.5, color=plots.NEUTRAL, linewidth=0.8)
    plots.legend(ax, entries)
    return ax


def state_label(subroutine: str | None, condition: str) -> str:
    """What a row of the structural test's table stands for."""
    if subroutine:
        return f"{subroutine}: {condition}"
    return "all selected weights zeroed" if condition == "emptied" else condition


def _short(weights: Any) -> list[str]:
    return [name.removesuffix(".weight") for name in weights]

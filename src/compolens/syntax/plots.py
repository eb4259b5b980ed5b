"""Plots of scrubbers and of causal tests, drawn from their tables."""

import os
from numbers import Real
from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots

_LINES: dict[str, Any] = {
    "intact": "-",
    "erased": "-",
    "random": "--",
    "swapped": (0, (3, 1, 1, 1, 1, 1)),
    "mean-ablated": ":",
}


def ranks(table: DataFrame, ax: Axes | None) -> Axes:
    """A bar per site."""
    ax = plots.row_axes(ax, list(table["site"]))
    ax.barh(range(len(table)), table["rank"], color=plots.color(0))
    ax.set_xlabel("Directions changed")
    ax.locator_params(axis="x", integer=True)
    return ax


def probes(table: DataFrame, ax: Axes | None) -> Axes:
    """For each site, the probe's accuracy before and after, and the baseline."""
    ax, rows = plots.row_axes(ax, list(table["site"]), row_height=0.25), range(len(table))
    ax.hlines(rows, table["probe_after"], table["probe_before"], color=plots.PALE, zorder=1)
    entries = {
        "before this site's eraser": ax.scatter(table["probe_before"], rows, color=plots.color(0)),
        "after it": ax.scatter(table["probe_after"], rows, color=plots.color(1)),
        "majority baseline": ax.scatter(table["majority"], rows, color="black", marker="|", s=150),
    }
    ax.set_xlabel("Accuracy of a linear probe on held-out tokens")
    plots.legend(ax, entries)
    return ax


def bars(table: DataFrame, chance: float | None, ax: Axes | None) -> Axes:
    """A row per model and erasure, a bar per split."""
    splits = dict(list(table.groupby("split", sort=False)))
    states = next(iter(splits.values()))
    labels = [
        ("subnetwork, " if row.model == "subnetwork" else "")
        + state_label(row.feature, row.condition)
        for row in states.itertuples()
    ]
    ax = plots.row_axes(ax, labels, row_height=0.1 + 0.1 * len(splits))
    entries = plots.score_bars(ax, {f"on {split}": part for split, part in splits.items()}, chance)
    for row in np.flatnonzero(states["condition"] == "intact")[1:]:
        ax.axhline(row - 0.5, color=plots.NEUTRAL, linewidth=0.8)
    plots.legend(ax, entries)
    return ax


def curves(table: DataFrame, along: str, chance: float | None, ax: Axes | None) -> Axes:
    """A line per erasure, over sites or steps, for one model and one split."""
    ax, points = plots.axes(ax, height=4.2), list(table[along].unique())
    numeric = all(isinstance(point, Real) for point in points)
    features = list(table["feature"].dropna().unique())
    entries: dict[str, Any] = {}
    for (feature, condition), part in table.groupby(
        ["feature", "condition"], sort=False, dropna=False
    ):
        part = part.sort_values(along) if numeric else part
        x = part[along] if numeric else [points.index(point) for point in part[along]]
        color = "black" if condition == "intact" else plots.color(features.index(feature))
        marker = "o" if _LINES[condition] == "-" else "."
        (line,) = ax.plot(x, part["score"], ls=_LINES[condition], color=color, marker=marker, ms=4)
        ax.fill_between(x, part["low"], part["high"], color=color, alpha=0.12, linewidth=0)
        if _LINES[condition] == "-":
            entries[state_label(feature, condition)] = line
    for condition, name in (
        ("random", "its random control"),
        ("swapped", "another example's value"),
        ("mean-ablated", "its sites at mean"),
    ):
        if (table["condition"] == condition).any():
            (entries[name],) = ax.plot([], [], ls=_LINES[condition], color=plots.NEUTRAL)
    if chance:
        entries["chance"] = ax.axhline(chance, color=plots.NEUTRAL, linestyle="-.", linewidth=1)
    label = "Training step" if along == "step" else "Site"
    if not numeric:
        ticks, pattern = _shortened([str(point) for point in points])
        turned: dict[str, Any] = {"rotation": 40, "ha": "right"} if max(map(len, ticks)) > 4 else {}
        ax.set_xticks(range(len(ticks)), ticks, parse_math=False, fontsize=8, **turned)
        label += pattern
    subject = "Subnetwork's accuracy" if table["model"].iloc[0] == "subnetwork" else "Accuracy"
    ax.set_xlabel(label, parse_math=False)
    ax.set_ylabel(f"{subject} on {table['split'].iloc[0]}", parse_math=False)
    ax.set_ylim(-0.02, 1.02)
    plots.legend(ax, entries)
    return ax


def state_label(feature: str | None, condition: str) -> str:
    """What a row of the causal test's table stands for."""
    endings = {"erased": " erased", "random": ": random control", "mean-ablated": ": sites at mean"}
    endings["swapped"] = " swapped"
    return "no erasure" if condition == "intact" else f"{feature}{endings[condition]}"


def _shortened(names: list[str]) -> tuple[list[str], str]:
    """The parts in which dotted names differ, and what they have in common."""
    parts = [name.split(".") for name in names]
    start = len(os.path.commonprefix(parts))  # noqa: RUF071
    end = len(os.path.commonprefix([part[start:][::-1] for part in parts]))  # noqa: RUF071
    if len(names) < 2 or not start + end:
        return names, ""
    pattern = ".".join([*parts[0][:start], "*", *parts[0][len(parts[0]) - end :]])
    return [".".join(part[start : len(part) - end]) for part in parts], f" {pattern}"

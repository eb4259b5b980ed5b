"""Plots of subnetworks and of the structural test, drawn from their tables."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots

EMPTIED = {
    "zero": "all selected weights zeroed",
    "mean": "all selected units at their mean",
    "counterfactual": "all selected units patched",
    "mean and zero": "selected heads at their mean, other weights at zero",
}
_NOTES = {"mean": " (at mean)", "mean and zero": " (heads at mean)"}


def density(frame: DataFrame, ax: Axes | None) -> Axes:
    """A bar per weight."""
    ax = plots.row_axes(ax, _short(frame["weight"]))
    bars = ax.barh(range(len(frame)), frame["density"], color=plots.color(0))
    overall = frame["kept"].sum() / frame["total"].sum()
    line = ax.axvline(overall, color=plots.NEUTRAL, linestyle="--", linewidth=1)
    ax.set_xlabel("Share of entries kept")
    plots.legend(ax, {"each weight": bars, f"overall, {overall:.1%}": line})
    return ax


def head_grid(
    sets: Mapping[str, Mapping[int | str, Bool[Tensor, " head"]]],
    ax: Axes | None,
    pooled: DataFrame | None = None,
) -> Axes:
    """A row per layer and a column per head: squares for the first set, dots for the second."""
    layers = next(iter(sets.values()))
    width, by_name = max(map(len, layers.values())), isinstance(next(iter(layers)), str)
    side = min(0.27, 6 / max(width, len(layers)))
    ax = plots.axes(ax, width=2.2 + 2.5 * by_name + side * width, height=1.3 + side * len(layers))
    plots.label_rows(ax, list(map(str, layers)))
    entries = {}
    for index, (name, kept) in enumerate(sets.items()):
        x = [np.flatnonzero(kept[layer]) for layer in layers]
        y = np.repeat(range(len(layers)), list(map(len, x)))
        style: Any = {"marker": "so"[index], "s": (side * (52, 28)[index]) ** 2}
        entries[name] = ax.scatter(np.concatenate(x), y, color=plots.color(index), **style)
    ax.set_xticks(range(0, width, width // 24 + 1))
    ax.tick_params(labelsize=8)
    ax.grid(color=plots.GRID)
    ax.set(xlim=(-0.6, width - 0.4), xlabel="Head", ylabel="Layer")
    if pooled is not None:
        caption = "Head\n{shared:.0f} shared; {expected:.1f} by chance"
        caption += " (p = {p_value:.2g})" * bool(pooled["p_value"].notna().all())
        ax.set_xlabel(caption.format(**pooled.iloc[0]))
    if len(entries) > 1:
        plots.legend(ax, entries)
    return ax


def overlap(frames: Mapping[str, DataFrame], ax: Axes | None) -> Axes:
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
    plots.legend(ax, entries | {"random masks": ticks})
    return ax


def history(frame: DataFrame, ax: Axes | None) -> Axes:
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


def restoration(frame: DataFrame, ax: Axes | None) -> Axes:
    """The found mask's loss by the share that is restored, and a line for the random mask."""
    ax = plots.axes(ax)
    found, chance = (frame[frame["mask"] == mask] for mask in ("found", "random"))
    (curve,) = ax.plot(100 * found["restored"], found["loss"], "o-", color=plots.color(0))
    (line,) = ax.plot([0, 100], [chance["loss"].item()] * 2, "--", color=plots.NEUTRAL, linewidth=1)
    ax.set(xlabel="Share of the rest that is restored at random (%)", ylabel="Loss")
    plots.legend(ax, {"this subnetwork": curve, "a random mask of its size": line})
    return ax


def scores(frame: DataFrame, chance: float | None, ablation: str, ax: Axes | None) -> Axes:
    """The structural test: a row per subroutine and condition, a bar per test set."""
    rows = list(dict.fromkeys(zip(frame["subroutine"].fillna(""), frame["condition"], strict=True)))
    tests = list(dict.fromkeys(frame["tested_on"]))
    labels = [state_label(*row, ablation) for row in rows]
    ax = plots.row_axes(ax, labels, row_height=0.16 * len(tests))
    parts = {f"tested on {test}": frame[frame["tested_on"] == test] for test in tests}
    entries = plots.score_bars(ax, parts, chance)
    for row in range(1, len(rows)):
        if rows[row][0] != rows[row - 1][0]:
            ax.axhline(row - 0.5, color=plots.NEUTRAL, linewidth=0.8)
    plots.legend(ax, entries)
    return ax


def damage(frame: DataFrame, ablation: str, ax: Axes | None) -> Axes:
    """A row per removed subnetwork and a column per test, shaded by the accuracy that is lost."""
    removed, tests = (list(dict.fromkeys(frame[column])) for column in ("removed", "tested_on"))
    ax = plots.axes(ax, width=2.4 + 1.25 * len(tests), height=1.3 + 0.75 * len(removed))
    lost = frame["damage"].to_numpy().reshape(len(removed), len(tests))
    image = ax.imshow(lost, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for place, row in zip(np.ndindex(lost.shape), frame.to_dict("records"), strict=True):
        text = "{intact:.2f} → {ablated:.2f}\nrandom: {random:.2f}".format(**row)
        color = "white" if lost[place] > 0.55 else "black"
        ax.text(place[1], place[0], text, ha="center", va="center", color=color, fontsize=9)
    ax.set_xticks(range(len(tests)), map(_wrapped, tests), parse_math=False)
    ax.set_yticks(range(len(removed)), map(_wrapped, removed), parse_math=False)
    done = "patched" if ablation == "counterfactual" else f"removed{_NOTES.get(ablation, '')}"
    ax.set(xlabel="Accuracy on", ylabel=f"Subnetwork {done}")
    ax.figure.colorbar(image, ax=ax, label="Accuracy lost")
    return ax


def density_curve(frame: DataFrame, margin: float, ax: Axes | None) -> Axes:
    """For each subroutine, the damage to it and to the others. A ring marks the chosen density."""
    ax = plots.axes(ax)
    entries: dict[str, Any] = {}
    for index, (name, rows) in enumerate(frame.sort_values("density").groupby("subroutine")):
        x, color = 100 * rows["density"], plots.color(index)
        (entries[f"{name} units, on {name}"],) = ax.plot(x, rows["damage_target"], "o-", c=color)
        (entries[f"{name} units, on the rest"],) = ax.plot(x, rows["damage_other"], ".:", c=color)
    chosen = frame[frame["chosen"]]
    entries["chosen"] = ax.scatter(
        100 * chosen["density"], chosen["damage_target"], 150, "none", edgecolors="black"
    )
    entries["margin"] = ax.axhline(margin, color=plots.NEUTRAL, linestyle="--", linewidth=1)
    ax.set(xscale="log", xlabel="Units ablated (%)", ylabel="Damage on the validation data")
    ticks = 100 * frame["density"].unique()
    ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    ax.minorticks_off()
    plots.legend(ax, entries)
    return ax


def state_label(subroutine: str | None, condition: str, ablation: str) -> str:
    """What a row of the structural test's table stands for."""
    if not subroutine:
        return EMPTIED[ablation] if condition == "emptied" else condition
    return f"{subroutine}: {condition}" + _NOTES.get(ablation, "")


def _wrapped(name: str) -> str:
    return textwrap.fill(name.replace("_", " ") if len(name) > 16 else name, 16)


def _short(weights: Any) -> list[str]:
    return [name.removesuffix(".weight") for name in weights]

"""Plots of a ranking and of its faithfulness, drawn from their tables."""

from typing import Any

import numpy as np
from jaxtyping import Float

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots

_EFFECT = "Fall of the metric when ablated"


def head_map(heads: DataFrame, ax: Axes | None) -> Axes:
    """A row per layer and a column per head: blue helps the metric, and red works against it."""
    layers = list(dict.fromkeys(heads["layer"]))
    grid = np.full((len(layers), heads["unit"].max() + 1), np.nan)
    grid[[layers.index(layer) for layer in heads["layer"]], heads["unit"]] = heads["effect"]
    side, by_name = min(0.3, 6 / max(grid.shape)), isinstance(layers[0], str)
    width, height = 2.4 + 2.5 * by_name + side * grid.shape[1], 1.2 + side * len(layers)
    ax = plots.axes(ax, width=width, height=max(height, 2.8))
    _heat_map(ax, grid, layers)
    ax.set_xticks(range(0, grid.shape[1], grid.shape[1] // 24 + 1))
    ax.set(xlabel="Head", ylabel="Layer")
    return ax


def layer_map(cells: DataFrame, kind: str, ax: Axes | None) -> Axes:
    """The same with a column per position. Where nothing was measured, it is grey."""
    positions = list(dict.fromkeys(cells["position"]))
    grid = cells["effect"].to_numpy().reshape(-1, len(positions))
    width, height = min(2.6 + 0.5 * len(positions), 11), min(1.8 + 0.25 * len(grid), 8)
    ax = plots.axes(ax, width=max(width, 4), height=max(height, 3))
    _heat_map(ax, grid, list(range(len(grid))))
    ax.set_facecolor(plots.PALE)
    named, every = isinstance(positions[0], str), len(positions) // 30 + 1
    slant: dict[str, Any] = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if named else {}
    )
    labels = list(map(str, positions[::every]))
    ax.set_xticks(range(0, len(positions), every), labels, parse_math=False, **slant)
    ax.set(xlabel="Position" if named else "Token", ylabel=f"Layer ({kind} output)")
    return ax


def _heat_map(ax: Axes, grid: Float[np.ndarray, "layer column"], layers: list[Any]) -> None:
    limit = np.nanmax(np.abs(grid)) or 1
    image = ax.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    plots.label_rows(ax, list(map(str, layers)))
    ax.grid(False)
    ax.tick_params(labelsize=8)
    ax.set_ylim(len(layers) - 0.5, -0.5)
    ax.figure.colorbar(image, ax=ax, label=_EFFECT)


def top_units(top: DataFrame, ax: Axes | None) -> Axes:
    """A bar for each unit's effect, and a dot for its importance."""
    ax, rows = plots.row_axes(ax, _labels(top)), range(len(top))
    error = top[["low", "high"]].sub(top["effect"], axis=0).abs().fillna(0).T
    style = {"linewidth": 1, "ecolor": "black"}
    bars = ax.barh(rows, top["effect"], xerr=error, color=plots.color(0), error_kw=style)
    entries: dict[str, Any] = {"effect, with 95% interval": bars}
    if "importance" in top and "source" not in top:
        (dots,) = ax.plot(top["importance"], rows, "o", color=plots.color(1), markersize=4)
        entries["importance: mean absolute effect"] = dots
    ax.axvline(0, color=plots.NEUTRAL, linewidth=0.8)
    ax.set_xlabel(_EFFECT)
    plots.legend(ax, entries)
    return ax


def _labels(top: DataFrame) -> list[str]:
    if "source" in top:
        return list(top["source"] + " → " + top["target"])
    return [
        f"layer {layer}, {kind} {unit}"
        if isinstance(layer, int)
        else f"{layer.removesuffix('.weight')}, {kind} {unit}"
        for kind, layer, unit in zip(top["kind"], top["layer"].tolist(), top["unit"], strict=True)
    ]


def curves(table: DataFrame, labels: dict[str, str], ax: Axes | None) -> Axes:
    """The faithfulness of each order of the units, over the share that is kept."""
    from matplotlib.ticker import FuncFormatter

    ax = plots.axes(ax)
    entries: dict[str, Any] = {}
    for index, (order, label) in enumerate(labels.items()):
        part = table[table["order"] == order]
        color = plots.NEUTRAL if order == "random" else plots.color(index)
        (entries[label],) = ax.plot(part["share"], part["faithfulness"], "o-", color=color, ms=3)
        ax.fill_between(part["share"], part["low"], part["high"], color=color, alpha=0.2, lw=0)
    ax.axhline(1, color=plots.PALE, linestyle="--", linewidth=1, zorder=0)
    ax.set(
        xscale="log", xlabel="Share of the units kept", ylabel="Faithfulness (1: the whole model)"
    )
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
    plots.legend(ax, entries)
    return ax

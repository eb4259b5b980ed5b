"""Plots of a training set's support."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from compolens.core import plots
from compolens.core.codes import Codes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS, _MOST_LINES = 48, 5000


def graph(
    links: Int[np.ndarray, "module module"],
    repair: Codes,
    names: list[str],
    title: str,
    ax: "Axes | None",
) -> "Axes":
    """Modules on a circle. `links` has the component that joins two of them, or -1."""
    from matplotlib.collections import LineCollection

    ax, own = plots.axes(ax, width=5, height=5), links.diagonal()
    order = np.where(own < 0, len(own), own).argsort(kind="stable")
    angles = 2 * np.pi * order.argsort() / len(names)
    places: Any = np.stack([np.sin(angles), np.cos(angles)], 1)
    pairs = np.argwhere(np.triu(links >= 0, 1))
    pairs = pairs[:: len(pairs) // _MOST_LINES + 1]
    colors = [plots.color(links[a, b]) for a, b in pairs]
    width = 1.5 if len(pairs) < 100 else 0.3
    ax.add_collection(LineCollection(list(places[pairs]), colors=colors, linewidths=width))
    dots: dict[str, Any] = {"s": min(160, 4000 / len(names)), "zorder": 3}
    shown = ax.scatter(*places[own >= 0].T, color=[plots.color(c) for c in own[own >= 0]], **dots)
    entries: dict[str, Any] = {"a colour for each component": shown}
    if (own < 0).any():
        hollow: Any = dots | {"facecolors": "white", "edgecolors": plots.NEUTRAL}
        entries["in no task"] = ax.scatter(*places[own < 0].T, **hollow)
    if len(repair):
        added = [p for code in repair for p in itertools.pairwise(order[code[order] != 0])]
        lines = [places[list(pair)] for pair in added]
        ax.add_collection(LineCollection(lines, colors="black", linestyles="--", linewidths=1))
        rings: Any = dots | {"s": 2.2 * dots["s"], "facecolors": "none", "edgecolors": "black"}
        entries["in the repair"] = ax.scatter(*places[repair.any(0)].T, linestyle="--", **rings)
    for module in order[:: len(names) // _MOST_LABELS + 1]:
        x, y = 1.16 * places[module]
        side = "center" if abs(x) < 0.1 else "left" if x > 0 else "right"
        ax.text(x, y, names[module][:20], ha=side, va="center", fontsize=9, parse_math=False)
    ax.set(xlim=(-1.6, 1.6), ylim=(-1.3, 1.3), aspect="equal", xticks=[], yticks=[], xlabel=title)
    ax.spines[:].set_visible(False)
    plots.legend(ax, entries)
    return ax

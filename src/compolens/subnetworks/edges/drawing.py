"""A circuit of edges as a drawing, with its layers from bottom to top."""

from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.subnetworks.edges.layout import HEIGHT, WIDTH, Point, layout

MOST_EDGES = 300
_HELPS, _HURTS = plots.COLORS[0], plots.COLORS[5]
# Where each input meets its head, as a share of the node's width, and how its edges are dashed.
_INPUTS: dict[str, tuple[str, float, Any]] = {
    "q": ("query", -0.34, (0, (3.2, 1.2))),
    "k": ("key", 0.0, (0, (1.0, 0.9))),
    "v": ("value", 0.34, "solid"),
}
_THINNEST, _THICKEST = 0.5, 4.0  # in points


def can_show(edges: DataFrame) -> bool:
    """Whether there are edges, and either few, or effects to pick the strongest by."""
    return len(edges) > 0 and ("effect" in edges or len(edges) <= MOST_EDGES)


def drawn(edges: DataFrame) -> DataFrame:
    """The edges that are drawn, strongest first, with each target's `node` and `input`."""
    if "effect" in edges:
        edges = edges.sort_values("effect", key=abs, ascending=False, kind="stable")
    parts = edges["target"][:MOST_EDGES].str.rstrip(">").str.partition("<")
    return edges[:MOST_EDGES].assign(node=parts[0], input=parts[2]).reset_index(drop=True)


def circuit(edges: DataFrame, ax: Axes | None) -> Axes:
    """Each edge has the id `edge-<its row in drawn>`, and each node `node-<its name>`."""
    from matplotlib.patches import FancyBboxPatch

    table = drawn(edges)
    effects = table["effect"].to_numpy() if "effect" in table else np.zeros(len(table))
    largest = float(abs(effects).max())
    strengths = np.sqrt(abs(effects) / largest) if largest else np.full(len(table), 0.3)
    places, ways = layout(list(zip(table["source"], table["node"], strict=True)))
    xs, ys = np.array([*places.values(), *(point for way in ways for point in way)]).T
    width, height = max(np.ptp(xs) + 1.2 * WIDTH, 3.4), np.ptp(ys) + 2 * HEIGHT
    own = ax is None
    ax = plots.axes(ax, width=width + 0.2, height=height + 0.8)
    middle = (xs.min() + xs.max()) / 2
    ax.set(xlim=(middle - width / 2, middle + width / 2), ylim=(-HEIGHT, height - HEIGHT))
    ax.set_axis_off()
    room = np.array(ax.bbox.size) / ax.figure.dpi
    scale = 1.0 if own else min(room[0] / width, room[1] / height)
    ax.set_aspect("auto" if own else "equal")
    for row, edge in table[::-1].iterrows():
        color = plots.NEUTRAL if not effects[row] else _HELPS if effects[row] > 0 else _HURTS
        line = _curve(places[edge["source"]], ways[row], places[edge["node"]], edge["input"])
        line.set(edgecolor=color, alpha=0.6 + 0.35 * strengths[row], gid=f"edge-{row}")
        line.set_linewidth(max(_THICKEST * strengths[row], _THINNEST) * scale)
        ax.add_patch(line)
    for name, (x, y) in places.items():
        fill = "white" if name[0] == "a" else plots.GRID
        style: Any = {"facecolor": fill, "edgecolor": "#333333", "linewidth": 0.7, "zorder": 3}
        shape = f"round,pad=0,rounding_size={0.02 if name[0] == 'm' else 0.05}"
        corner = x - WIDTH / 2, y - HEIGHT / 2
        ax.add_patch(FancyBboxPatch(corner, WIDTH, HEIGHT, shape, gid=f"node-{name}", **style))
        ax.text(x, y, name, ha="center", va="center_baseline", size=7.5 * scale, zorder=4)
    _legend(ax, largest, scale, len(edges))
    return ax


def _curve(source: Point, way: list[Point], target: Point, letter: str) -> Any:
    """From the top of a node, past the rows between, to its input's place under another."""
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    _, side, dashes = _INPUTS.get(letter, ("", 0.0, "solid"))
    ends = np.add(source, (0, HEIGHT / 2)), np.add(target, (side * WIDTH, -HEIGHT / 2))
    points = np.array([ends[0], *way, ends[1]])
    # A steep slope would cut the corner of a node beside the edge.
    across, up = np.diff(points, axis=0).T
    gentler = np.minimum(abs(across[1:]), abs(across[:-1])) * (across[1:] * across[:-1] > 0)
    slopes = np.pad((np.sign(across[1:]) * gentler / up[1:]).clip(-0.5, 0.5), 1)
    tangents = np.stack([slopes, np.ones(len(points))], 1)
    # It runs straight through each row, and bends only between them.
    half = HEIGHT / 2 * tangents
    points, tangents = (
        np.stack(x, 1).reshape(-1, 2)[1:-1]
        for x in ((points - half, points + half), (tangents, tangents))
    )
    points[0], points[-1] = ends
    reach = 0.35 * np.diff(points[:, 1:], axis=0)
    parts = points[:-1] + reach * tangents[:-1], points[1:] - reach * tangents[1:], points[1:]
    vertices = np.concatenate([points[:1], np.stack(parts, 1).reshape(-1, 2)])
    path = Path(vertices, [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))
    return PathPatch(path, fill=False, linestyle=dashes, capstyle="butt")


def _legend(ax: Axes, largest: float, scale: float, count: int) -> None:
    from matplotlib.lines import Line2D

    def line(color: str = plots.NEUTRAL, width: float = 1.5, dashes: Any = "solid") -> Any:
        return Line2D([], [], color=color, linewidth=width, linestyle=dashes, solid_capstyle="butt")

    entries = {name: line(dashes=dashes) for name, _, dashes in _INPUTS.values()}
    entries["value, MLP or logits"] = entries.pop("value")
    if largest:
        entries |= {"helps": line(_HELPS), "works against": line(_HURTS)}
        for share in (1, 0.1):
            entries[f"effect of {share * largest:.2g}"] = line(width=_THICKEST * share**0.5 * scale)
    title = f"The {MOST_EDGES} strongest of {count:,} edges" if count > MOST_EDGES else None
    style: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
    style |= {
        "fontsize": 7.5 * np.clip(scale, 0.75, 1),
        "title_fontsize": 8,
        "handlelength": 2.6,
        "columnspacing": 1.2,
    }
    ax.legend(entries.values(), entries.keys(), ncols=3, title=title, **style)

"""Where a circuit's nodes and edges lie in its drawing. Lengths are in inches."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

WIDTH, HEIGHT = 0.54, 0.18  # of a node
_ROW, _PAGE, _CLEARANCE, _LANE, _ROUNDS = 0.42, 6.4, 0.07, 0.07, 30

Point = tuple[float, float]


def layout(edges: Sequence[tuple[str, str]]) -> tuple[dict[str, Point], list[list[Point]]]:
    """Each node's place, and the points at which each edge passes the rows between its ends.

    A layer's heads have a row, and its MLP the next. As in Sugiyama et al. (1981), an edge takes
    room in each row that it passes, so that none runs behind a node.
    """
    import networkx

    nodes = sorted({*itertools.chain(*edges)}, key=lambda name: (_depth(name), name))
    depths = sorted(set(map(_depth, nodes)))
    row_of: dict[Any, int] = {name: depths.index(_depth(name)) for name in nodes}
    graph = networkx.Graph(edges)
    steps = dict(networkx.shortest_path_length(graph))
    apart = {a: {b: steps[a].get(b, 4) for b in nodes} for a in nodes}
    start = {name: [float(np.sin(n))] for n, name in enumerate(nodes)}
    found = networkx.kamada_kawai_layout(graph, apart, start, dim=1)
    x: dict[Any, float] = {name: _PAGE / 2 * float(found[name][0]) for name in nodes}
    routed, ways = networkx.Graph(), []
    for number, (source, target) in enumerate(edges):
        ends = row_of[source], row_of[target]
        ways.append(way := [(number, row) for row in range(ends[0] + 1, ends[1])])
        row_of |= {point: point[1] for point in way}
        x |= {point: float(np.interp(point[1], ends, (x[source], x[target]))) for point in way}
        networkx.add_path(routed, [source, *way, target])
    rows = [[item for item in x if row_of[item] == row] for row in range(len(depths))]
    for row in (rows + rows[::-1]) * _ROUNDS:
        x |= _spaced({item: sum(x[n] for n in routed[item]) / len(routed[item]) for item in row})
    # Pieces that are not linked drift apart.
    order = sorted(x, key=x.__getitem__)
    gaps = np.diff([x[item] for item in order], prepend=x[order[0]]).clip(max=1.6 * WIDTH)
    x = dict(zip(order, gaps.cumsum().tolist(), strict=True))
    step = max(_ROW, min(0.7, 4 / len(rows)))
    places = {item: (x[item], step * row_of[item]) for item in x}
    return {name: places[name] for name in nodes}, [[places[p] for p in way] for way in ways]


def _spaced(wanted: dict[Any, float]) -> dict[Any, float]:
    """The nearest places that leave room for all in a row, on the page if it fits."""
    from scipy.optimize import isotonic_regression

    order = sorted(wanted, key=wanted.__getitem__)
    is_node = np.array([isinstance(item, str) for item in order])
    left = _PAGE - is_node.sum() * (WIDTH + 2 * _CLEARANCE)
    lane = np.clip(left / max((~is_node).sum(), 1), _LANE / 4, _LANE)
    widths = np.where(is_node, WIDTH + 2 * _CLEARANCE, lane)
    packed = widths.cumsum() - widths / 2 - widths.sum() / 2
    shifts = isotonic_regression([wanted[item] for item in order] - packed).x
    room = max(_PAGE - widths.sum(), 0) / 2
    return dict(zip(order, (packed + shifts.clip(-room, room)).tolist(), strict=True))


def _depth(name: str) -> float:
    if not (layer := re.match(r"([am])(\d+)", name)):
        return -1 if name == "input" else np.inf
    return 2 * int(layer[2]) + (layer[1] == "m")

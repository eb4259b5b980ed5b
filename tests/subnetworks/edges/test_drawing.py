"""The drawing of a circuit, as a plot and in a report."""

import functools
import itertools

import numpy as np
import torch
from matplotlib.colors import to_hex

import compolens as cl
from compolens.core.results.plots import COLORS, NEUTRAL

import cases


@functools.cache
def ranking():
    ids = {"input_ids": cases.tokens(0, (3, 7)), "counterfactual": cases.tokens(1, (3, 7))}
    batch = ids | {"correct": torch.full([3], 1), "incorrect": torch.full([3], 2)}
    model = cases.transformer(num_hidden_layers=4)
    return cl.rank_units(model, [batch], granularity="edge", progress=False)


def parts(ax, kind):
    found = {p.get_gid().partition("-")[::2]: p for p in ax.patches}
    return {name: patch for (own, name), patch in found.items() if own == kind}


def test_each_edge_shows_its_ends_its_sign_its_strength_and_its_input():
    ax, table = ranking().top(100).plot(), ranking().to_frame().head(100)
    lines, boxes = parts(ax, "edge"), {n: p.get_bbox() for n, p in parts(ax, "node").items()}
    assert len(lines) == 100
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes.values(), 2))
    dashes, sides = {}, {}
    for row, edge in table.iterrows():
        line, (node, _, letter) = lines[str(row)], edge["target"].rstrip(">").partition("<")
        curves = [curve for curve, _ in line.get_path().iter_bezier()]
        points = np.concatenate([curve(np.linspace(0, 1, 9)) for curve in curves])
        assert boxes[edge["source"]].padded(1e-6).contains(*points[0])
        assert boxes[node].padded(1e-6).contains(*points[-1])
        assert points[0, 1] < points[-1, 1]
        assert not any(box.padded(-1e-6).count_contains(points) for box in boxes.values())
        assert to_hex(line.get_edgecolor()).upper() == COLORS[0 if edge["effect"] > 0 else 5]
        dashes.setdefault(letter, set()).add(line.get_linestyle())
        sides.setdefault(letter, set()).add(round(points[-1, 0] - boxes[node].x0, 3))
    for by_input in (dashes, sides):
        assert len(set.union(*(by_input[letter] for letter in "qkv"))) == 3
    widths = [lines[str(row)].get_linewidth() for row in range(100)]
    assert widths == sorted(widths, reverse=True) != widths[::-1]


def test_effects_last_as_long_as_they_come_from_one_ranking(tmp_path):
    (ranking().top(9) - ranking().top(6)).save(tmp_path)
    rest, expected = cl.load(tmp_path), ranking().to_frame()["effect"][6:9]
    assert sorted(rest.units()["effect"]) == sorted(expected)
    rest._effects = -rest._effects
    lines = parts((rest | ranking().top(1)).plot(), "edge").values()
    assert [to_hex(line.get_edgecolor()) for line in lines] == [NEUTRAL] * 4


def test_too_many_edges_and_none():
    ax = (~ranking().top(0)).plot()
    assert len(parts(ax, "edge")) == 300
    assert "300 strongest of" in ax.get_legend().get_title().get_text()
    assert ranking().top(0).plot().get_xlabel() == "Share of entries kept"


def test_a_click_on_a_node_shows_its_edges(browse, tmp_path):
    cl.write_report([ranking().top(2), ranking().top(20)], tmp_path / "report.html")
    table = ranking().to_frame().head(20)
    node = table["source"][0]
    own = table[(table["source"] == node) | table["target"].str.startswith(node)]
    first, circuit = browse(tmp_path / "report.html").locator(".circuit").all()
    circuit.locator(f'[data-node="{node}"]').click()
    shown = circuit.locator("[data-edge]:not(.faint)")
    assert sorted(int(e.get_attribute("data-edge")) for e in shown.all()) == list(own.index)
    rows = circuit.locator("tbody tr:visible").all_inner_texts()
    assert [row.split()[:2] for row in rows] == own[["source", "target"]].to_numpy().tolist()
    assert first.locator(".faint").count() == 0 < len(own) < 20
    circuit.locator(f'[data-node="{node}"]').press("Enter")
    assert shown.count() == 20

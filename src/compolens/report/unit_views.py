"""The data from which a page draws each unit's view, within a limit on its size."""

import base64
import io
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compolens.neurons.results import summary
from compolens.neurons.results.explanations import Explanations
from compolens.neurons.views import stored
from compolens.neurons.views.stored import Example
from compolens.neurons.views.viewer import Line, Token, Viewer

BUDGET = 16_000_000  # bytes of samples on a page, for one site
MAX_ILLUSTRATED = 2000
_QUALITIES = ((224, 70), (224, 50), (176, 50), (144, 45))  # a picture's longer side, and WebP's
_TRIED, _ALWAYS, _PATH_SIDE = 12, 3, 500  # the page's script draws on that square


def unit_views(
    found: Explanations, rows: Sequence[int], viewer: Viewer | None, budget: float
) -> tuple[dict[int, dict[str, Any]], dict[int, str], bool]:
    """Each row's view, the pictures by sample, and whether some samples were left out."""
    numbers, table = found._numbers, found._ranked().to_dict("index")
    views: dict[int, dict[str, Any]] = {}
    for row in rows:
        terms = [[text, *map(_rounded, scores)] for text, *scores in found._terms(row)]
        views[row] = {"heading": summary.one_unit(table[row]), "terms": terms, "examples": []}
        if "histogram" in numbers:
            ends = (*numbers["histogram_range"][row], numbers["threshold"][row])
            views[row]["histogram"] = numbers["histogram"][row].tolist()
            views[row]["ends"] = [*map(_rounded, (*ends, numbers["upper_threshold"][row]))]
    pictures: dict[int, str] = {}
    if not viewer:
        return views, pictures, False
    wanted = _most_wanted_first(numbers, rows[:MAX_ILLUSTRATED])
    quality = _QUALITIES[0] if viewer.shows_text else _quality(viewer, wanted, budget)
    complete = len(rows) <= MAX_ILLUSTRATED
    for row, slot, example in wanted:
        if budget <= 0:
            complete = False
            break
        shown: dict[str, Any] = {"slot": slot, "caption": viewer.caption(example)}
        if viewer.shows_text:
            shown["tokens"] = list(map(_compact, viewer.tokens(row, example)))
        else:
            shown["sample"], outlines = example.sample, viewer.outlines(example)
            shown["outlines"] = {color: _path(lines) for color, lines in outlines.items()}
            if example.sample not in pictures:
                pictures[example.sample] = _picture(viewer, example, *quality)
                budget -= len(pictures[example.sample])
        budget -= len(json.dumps(shown, separators=(",", ":")))
        views[row]["examples"].append(shown)
    for view in views.values():
        view["examples"].sort(key=lambda shown: shown.pop("slot"))
    return views, pictures, not complete


def _most_wanted_first(numbers: stored.Numbers, rows: Sequence[int]) -> list[Any]:
    """Every unit's first samples of each role come before any unit's others."""
    keyed = []
    for place, row in enumerate(rows):
        examples = stored.examples(numbers, row)
        roles = [example.role for example in examples]
        for slot, example in enumerate(examples):
            rank = slot - roles.index(example.role)
            first = rank < (_ALWAYS if example.role == stored.MOST_ACTIVE else 1)
            keyed.append(((0, slot, place) if first else (1, place, slot), row, slot, example))
    return [entry[1:] for entry in sorted(keyed, key=lambda entry: entry[0])]


def _quality(viewer: Viewer, wanted: list[Any], budget: float) -> tuple[int, int]:
    """The best at which a few pictures suggest that all will fit."""
    examples = list({example.sample: example for *_, example in wanted}.values())
    for quality in _QUALITIES:
        sizes = [len(_picture(viewer, example, *quality)) for example in examples[:_TRIED]]
        if sum(sizes) * len(examples) <= 0.7 * budget * len(sizes):
            break
    return quality


def _picture(viewer: Viewer, example: Example, side: int, quality: int) -> str:
    picture = viewer.picture(example.sample)
    picture.thumbnail((side, side))
    picture.save(buffer := io.BytesIO(), "WEBP", quality=quality, method=2)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _path(lines: list[Line]) -> str:
    """As an SVG path on a square of `_PATH_SIDE`, in short relative steps."""
    parts = []
    for line in lines:
        points = np.rint(_PATH_SIDE * line[:: 1 + (len(line) > 16)]).astype(int)
        steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
        parts.append(f"M{points[0, 0]} {points[0, 1]}l{steps}z")
    return "".join(parts)


def _compact(token: Token) -> list[Any]:
    """Its text, its shade in percent, and bits for active, true and peak; without final zeros."""
    marks, shade = token.active + 2 * token.holds + 4 * token.peak, round(100 * token.shade)
    return [token.text, shade, marks][: 3 if marks else 2 if shade else 1]


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None

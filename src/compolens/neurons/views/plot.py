"""The figure of one unit: its samples, its histogram, and what each term adds."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.core.results.plots import COLORS, NEUTRAL, PALE
from compolens.neurons.views import stored
from compolens.neurons.views.stored import Example, Numbers
from compolens.neurons.views.viewer import FORMULA, REGIONS, UNIT, Token, Viewer

_WIDTH, _HEADING, _CHARTS, _IMAGE_ROW, _TEXT_ROW, _LEGEND = 10, 0.75, 2.1, 2.15, 0.42, 0.3  # inches
_COLUMNS, _CHARACTERS = 5, 116
_PLAIN: dict[str, Any] = {"parse_math": False, "va": "top"}


def unit_figure(
    heading: Sequence[str],
    numbers: Numbers,
    row: int,
    terms: DataFrame,
    viewer: Viewer | None,
    ax: Axes | None,
) -> Axes:
    """Draw all the panels inside one axes, and return that."""
    examples = stored.examples(numbers, row) if viewer else []
    middle = _LEGEND * bool(examples)
    if viewer and viewer.shows_text:
        middle += _TEXT_ROW * len(examples)
    else:
        middle += _IMAGE_ROW * -(-len(examples) // _COLUMNS)
    charts = max(_CHARTS, 0.9 + 0.36 * len(terms))
    ax = plots.axes(ax, width=_WIDTH, height=_HEADING + middle + charts)
    ax.set(xlim=(0, _WIDTH), ylim=(_HEADING + middle + charts, 0))
    ax.set_axis_off()
    figure: Any = ax.figure.figure
    figure.draw_without_rendering()
    scale = ax.bbox.width / figure.dpi / _WIDTH  # of all text, in axes of another size
    title = textwrap.fill(heading[0], 100, max_lines=2, placeholder=" …")
    ax.text(0, 0, title, size=11 * scale, weight="bold", **_PLAIN)
    ax.text(0, 0.24 + 0.18 * title.count("\n"), heading[1], size=9 * scale, **_PLAIN)
    if viewer and examples:
        (_sentences if viewer.shows_text else _images)(ax, viewer, row, examples, scale)
    top, height = _HEADING + middle + 0.1, charts - 0.6
    if "histogram" in numbers:
        _histogram(_panel(ax, 0.6, top, 3, height, scale), numbers, row, scale)
    if len(terms):
        _terms(_panel(ax, 7.3, top, 2.6, height, scale), terms, scale)
    return ax


def _panel(ax: Axes, left: float, top: float, width: float, height: float, scale: float) -> Axes:
    """Axes that keep their place inside `ax`."""
    from matplotlib.transforms import Bbox

    corners, figure = [(left, top + height), (left + width, top)], ax.figure
    panel = figure.add_axes((0, 0, 1, 1))
    panel.set_axes_locator(
        lambda *_: Bbox((ax.transData - figure.transSubfigure).transform(corners))
    )
    panel.tick_params(labelsize=8 * scale)
    panel.set_in_layout(False)
    return plots.axes(panel)


def _images(ax: Axes, viewer: Viewer, row: int, examples: list[Example], scale: float) -> None:
    side, overlay = _WIDTH / _COLUMNS - 0.1, None
    for index, example in enumerate(examples):
        left, top = index % _COLUMNS * (side + 0.1), _HEADING + index // _COLUMNS * _IMAGE_ROW
        ax.text(left, top, viewer.caption(example), size=7.5 * scale, color=NEUTRAL, **_PLAIN)
        panel = _panel(ax, left, top + 0.16, side, side, scale)
        picture = viewer.picture(example.sample)
        panel.set_axis_off()
        overlay = viewer.overlay(example)
        extent = (0, (overlay or picture).width, (overlay or picture).height, 0)
        panel.imshow(picture, extent=extent)
        if overlay:
            panel.imshow(overlay.convert("RGBA"), extent=extent, interpolation="nearest")
    if overlay and examples[0].flags is not None:
        _key(ax, top + _IMAGE_ROW, REGIONS, scale)


def _sentences(ax: Axes, viewer: Viewer, row: int, examples: list[Example], scale: float) -> None:
    from matplotlib.patches import Rectangle

    step, marked = _WIDTH / _CHARACTERS, False
    font: dict[str, Any] = _PLAIN | {"family": "DejaVu Sans Mono", "size": 116 * step * scale}
    for index, example in enumerate(examples):
        left, top = 0.0, _HEADING + index * _TEXT_ROW
        ax.text(0, top, viewer.caption(example), size=7 * scale, color=NEUTRAL, **_PLAIN)
        for token in _one_line(viewer.tokens(row, example)):
            text = token.text.strip()
            left += step * token.text[:1].isspace()
            width, marked = step * _width(text), marked or token.holds or token.active
            ax.add_patch(Rectangle((left, top + 0.13), width, 0.2, fc=UNIT, alpha=token.shade))
            ax.text(left, top + 0.16, text, weight="bold" if token.active else None, **font)
            if token.holds:
                ax.plot([left, left + width], [top + 0.35] * 2, color=FORMULA, lw=2 * scale)
            left += width
    if marked:
        entries = {"activation; bold above the threshold": UNIT, "the formula is true": FORMULA}
        _key(ax, top + _TEXT_ROW, entries, scale)


def _one_line(tokens: list[Token]) -> list[Token]:
    """As many as fit, dropped first from the side that is further from the place of interest."""
    tokens = [
        t._replace(text=t.text[:1].isspace() * " " + " ".join(t.text.split())) for t in tokens
    ]
    centre = max(tokens, key=lambda token: (token.peak, token.active != token.holds))
    while len(tokens) > 1 and sum(_width(token.text) for token in tokens) > _CHARACTERS:
        before = next(index for index, token in enumerate(tokens) if token is centre)
        tokens = tokens[1:] if before > 0.6 * (len(tokens) - 1) else tokens[:-1]
    return [
        t._replace(text=textwrap.shorten(t.text, _CHARACTERS, placeholder="…"))
        if len(t.text) > _CHARACTERS
        else t
        for t in tokens
    ]


def _width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text
    )


def _key(ax: Axes, top: float, entries: dict[str, str], scale: float) -> None:
    from matplotlib.patches import Patch

    patches = [Patch(color=color, label=label) for label, color in entries.items()]
    place: dict[str, Any] = {"bbox_to_anchor": (_WIDTH / 2, top), "bbox_transform": ax.transData}
    style: dict[str, Any] = {"frameon": False, "fontsize": 8 * scale, "borderaxespad": 0}
    ax.legend(handles=patches, loc="upper center", ncols=3, **place, **style)


def _histogram(ax: Axes, numbers: Numbers, row: int, scale: float) -> None:
    counts, threshold = numbers["histogram"][row], numbers["threshold"][row]
    low, high = numbers["histogram_range"][row]
    ax.stairs(counts, np.linspace(low, high, len(counts) + 1), fill=True, color=PALE)
    for end in filter(np.isfinite, (threshold, numbers["upper_threshold"][row])):
        ax.axvline(end, color=UNIT, label=f"threshold {end:.3g}")
    ax.set(ylim=(0.5, max(2 * counts.max(), 10)), yscale="log")
    ax.set_xlabel(f"Activation, in a sample of {counts.sum():,} values", size=8 * scale)
    ax.set_ylabel("Count", size=8 * scale)
    if ax.lines:
        ax.legend(frameon=False, fontsize=7 * scale, loc="upper right")


def _terms(ax: Axes, terms: DataFrame, scale: float) -> None:
    series = {"iou": ("fitted", COLORS[0]), "held_out_iou": ("held out", COLORS[1])}
    series = {column: style for column, style in series.items() if terms[column].notna().any()}
    for index, (column, (label, color)) in enumerate(series.items()):
        rows = np.arange(len(terms)) + plots.offset(index, len(series))
        ax.barh(rows, terms[column], 0.8 / len(series), color=color, label=label)
    labels = [textwrap.fill(text, 52, max_lines=2, placeholder=" …") for text in terms["term"]]
    plots.label_rows(ax, labels)
    ax.tick_params(labelsize=8 * scale)
    ax.set_xlabel("IoU as the formula grows", size=8 * scale)
    ax.legend(
        frameon=False, fontsize=7 * scale, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97)
    )

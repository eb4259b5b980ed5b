"""The figure of one unit: its samples, its histogram, and what each term adds."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.core.results.plots import NEUTRAL, PALE
from compolens.neurons.views import stored
from compolens.neurons.views.stored import Example, Numbers
from compolens.neurons.views.viewer import FORMULA, REGIONS, UNIT, Token, Viewer

_WIDTH, _CHARTS, _IMAGE_ROW, _TEXT_ROW, _LEGEND = 10, 2.1, 2.3, 0.42, 0.3  # inches
_COLUMNS, _CHARACTERS = 5, 116
_PLAIN: dict[str, Any] = {"parse_math": False, "va": "top"}


def unit_figure(
    heading: Sequence[str],
    numbers: Numbers,
    row: int,
    terms: DataFrame,
    viewer: Viewer | None,
    ax: Axes | None,
    layout: tuple[int, int] | None,
    heat_map: bool,
) -> Axes:
    """Draw all the panels inside one axes, and return that."""
    examples = stored.examples(numbers, row) if viewer else []
    text, (rows, columns) = bool(viewer and viewer.shows_text), layout or (stored.SHOWN, _COLUMNS)
    if heat_map and (text or not viewer or "heat" not in numbers):
        raise ValueError("heat_map=True needs images as samples=, and units that are float maps.")
    examples, width = examples[: rows * columns], _WIDTH if text else _WIDTH * columns / _COLUMNS
    title = textwrap.fill(heading[0], int(10 * width), max_lines=3, placeholder=" …")
    scores = textwrap.fill(heading[1].replace(" = ", "\xa0=\xa0"), int(15 * width))
    below_title = 0.24 + 0.18 * title.count("\n")
    head = below_title + 0.3 + 0.15 * scores.count("\n")
    middle = _TEXT_ROW * len(examples) if text else _IMAGE_ROW * -(-len(examples) // columns)
    middle += _LEGEND * bool(examples) * (1 + (width < 6))
    charts = 0 if layout else max(_CHARTS, 0.9 + 0.36 * len(terms))
    ax = plots.axes(ax, width=width, height=head + middle + charts)
    ax.set(xlim=(0, width), ylim=(head + middle + charts, 0))
    ax.set_axis_off()
    figure: Any = ax.figure.figure
    figure.draw_without_rendering()
    scale = ax.bbox.width / figure.dpi / width  # of all text, in axes of another size
    ax.text(0, 0, title, size=11 * scale, weight="bold", **_PLAIN)
    ax.text(0, below_title, scores, size=9 * scale, **_PLAIN)
    if viewer and examples and text:
        _sentences(ax, viewer, row, examples, head, scale)
    elif viewer and examples:
        _images(ax, viewer, examples, head, columns, heat_map, scale)
    if layout:
        return ax
    top, height = head + middle + 0.1, charts - 0.6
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


def _images(
    ax: Axes,
    viewer: Viewer,
    examples: list[Example],
    head: float,
    columns: int,
    heat_map: bool,
    scale: float,
) -> None:
    from matplotlib.colors import LinearSegmentedColormap, to_rgba
    from matplotlib.patheffects import withStroke

    side, outlines = _WIDTH / _COLUMNS - 0.1, {}
    ramp = LinearSegmentedColormap.from_list("", [to_rgba(UNIT, 0), to_rgba(UNIT, 0.9)])
    halo = [withStroke(linewidth=2.4 * scale, foreground="white")]  # to show on any colour
    for index, example in enumerate(examples):
        left, top = index % columns * (side + 0.1), head + index // columns * _IMAGE_ROW
        name = viewer.name(example.sample)
        rest = viewer.caption(example).removeprefix(name).lstrip(",: ")
        caption = f"{name if len(name) < 32 else '…' + name[-30:]}\n{rest}"
        ax.text(left, top, caption, size=7.5 * scale, color=NEUTRAL, **_PLAIN)
        panel = _panel(ax, left, top + 0.3, side, side, scale)
        picture, outlines = viewer.picture(example.sample), viewer.outlines(example)
        shape = picture.size[::-1] if example.flags is None or not outlines else example.flags.shape
        frame: dict[str, Any] = {"extent": (0, 1, 1, 0), "aspect": shape[0] / shape[1]}
        # Under a heat map the picture is grey, so that orange is the activation alone.
        panel.imshow(picture.convert("L").convert("RGB") if heat_map else picture, **frame)
        if heat_map and example.heat is not None:
            panel.imshow(example.heat, ramp, vmin=0, vmax=255, interpolation="bilinear", **frame)
        for color, lines in outlines.items():
            for line in lines:
                panel.plot(*line.T, color=color, lw=1.4 * scale, path_effects=halo)
        panel.set(xlim=(0, 1), ylim=(1, 0))
        panel.set_axis_off()
    if outlines and examples[0].flags is not None:
        key = {"activation; outlined above the threshold": UNIT, "the formula is true": FORMULA}
        _key(ax, top + _IMAGE_ROW, key if heat_map else REGIONS, scale)


def _sentences(
    ax: Axes, viewer: Viewer, row: int, examples: list[Example], head: float, scale: float
) -> None:
    from matplotlib.patches import Rectangle

    step, marked = _WIDTH / _CHARACTERS, False
    font: dict[str, Any] = _PLAIN | {"family": "DejaVu Sans Mono", "size": 116 * step * scale}
    for index, example in enumerate(examples):
        left, top = 0.0, head + index * _TEXT_ROW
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
    width = ax.get_xlim()[1]
    place: dict[str, Any] = {"bbox_to_anchor": (width / 2, top), "bbox_transform": ax.transData}
    style: dict[str, Any] = {"frameon": False, "fontsize": 8 * scale, "borderaxespad": 0}
    ax.legend(handles=patches, loc="upper center", ncols=1 + (width >= 6), **place, **style)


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
    series = {"iou": ("fitted", PALE), "held_out_iou": ("held out", NEUTRAL)}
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

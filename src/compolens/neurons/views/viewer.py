"""A unit's examples on the user's samples: shaded tokens, or pictures with regions."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from compolens.core.checks import warn
from compolens.core.results.plots import COLORS
from compolens.neurons.activations.sketch import BEFORE_PEAK, WINDOW
from compolens.neurons.options import require_same_samples
from compolens.neurons.views.stored import ACTIVE, HOLDS, Example, Numbers
from compolens.neurons.views.tokens import Piece, Tokens, is_text, text_of
from compolens.vision import pictures
from compolens.vision.images import ImageFiles

UNIT, FORMULA = COLORS[1], COLORS[0]
REGIONS = {"the unit is active": UNIT, "the formula is true": FORMULA}
_LEAST_SIDE = 112
_MOST_CHARACTERS = 400


Line = Float[np.ndarray, "point 2"]  # across and down, as shares of a picture


class Token(NamedTuple):
    """A piece of text. `shade` goes from 0 at the unit's median to 1 at its highest value."""

    text: str
    shade: float = 0.0
    active: bool = False
    holds: bool = False
    peak: bool = False


class Viewer:
    """Shows the examples of one result.

    Attributes:
        shows_text: Whether the samples are text, and not images.
    """

    def __init__(self, numbers: Numbers, grid: Sequence[int], samples: Any) -> None:
        require_same_samples("samples", samples, len(numbers["held_out"]))
        samples = samples.tolist() if hasattr(samples, "iloc") else samples
        if isinstance(samples, ImageFiles) and "image_boxes" in numbers:
            samples = samples.files  # in their true colours
        self._numbers, self._grid, self._samples = numbers, tuple(grid), samples
        self.shows_text = not pictures.is_raw(samples[0]) and is_text(samples[0])
        if self.shows_text and len(grid) > 1:
            raise FileNotFoundError(
                f"These units are maps, so samples needs images, but {str(samples[0])[:100]!r} is "
                "not an image file. Check the path."
            )
        if not self.shows_text and getattr(samples[0], "ndim", 2) < 2:
            raise TypeError(
                "samples must hold images or text. For token ids, pass their strings: "
                "[tokenizer.convert_ids_to_tokens(row) for row in ids]."
            )
        self._pieces = lru_cache(None)(Tokens(numbers, sum(grid), samples).pieces)
        self._warned = False

    def caption(self, example: Example) -> str:
        """Which sample it is, and why it is shown."""
        words = example.role if example.value is None else f"peak {example.value:.3g}"
        if not self._grid and example.value is not None:
            words = f"value {example.value:.3g}"
            if example.flags is not None:
                words += f", formula {'true' if example.flags & HOLDS else 'false'}"
        held = ", held out" * bool(self._numbers["held_out"][example.sample])
        return f"{self.name(example.sample)}{held}: {words}"

    def name(self, sample: int) -> str:
        """An image's file name, or else the sample's number."""
        file = None if self.shows_text else getattr(self._samples, "files", self._samples)[sample]
        file = getattr(file, "filename", file)  # that of a PIL image
        return Path(file).name if isinstance(file, str | Path) and file else f"sample {sample}"

    def text(self, sample: int) -> str:
        """A sample's whole text."""
        return text_of(self._samples[sample])

    def token_at(self, sample: int, position: int) -> str | None:
        """The text of one position, if it is known."""
        found = (text.strip() for text, places in self._matched(sample) if position in places)
        return next(found, None)

    def tokens(self, row: int, example: Example) -> list[Token]:
        """The text around the place of interest, for the unit in this row."""
        if not (pieces := self._matched(example.sample)):
            whole = self.text(example.sample)
            return [Token(whole[:_MOST_CHARACTERS] + " …" * (len(whole) > _MOST_CHARACTERS))]
        width = self._grid[0]
        flags = np.zeros(width, np.uint8) if example.flags is None else example.flags
        alone = flags == (ACTIVE if example.role.startswith("unit") else HOLDS)
        centre = int(alone.argmax()) if example.peak is None else example.peak
        start = max(centre - BEFORE_PEAK, 0)
        # Outside the top samples, it is only known where the threshold is passed.
        values = np.where(flags & ACTIVE, self._numbers["threshold"][row], np.nan)
        if example.context is not None:
            values[start : start + WINDOW] = example.context[: len(values) - start]
        shades = self._shades(row, values)
        shown: list[Token] = []
        for text, places in pieces:
            if (inside := [p for p in places if p < len(flags)]) and inside[-1] < start:
                shown = [Token("…")]
            elif inside and inside[0] >= start + WINDOW:
                return [*shown, Token(" …")]
            else:
                own, peak = np.bitwise_or.reduce(flags[inside]), example.peak in inside
                shade = float(shades[inside].max(initial=peak and example.context is None))
                shown.append(Token(text, shade, bool(own & ACTIVE), bool(own & HOLDS), peak))
        return shown

    def picture(self, sample: int) -> Image.Image:
        """The part of an image that the model saw."""
        item = self._samples[sample]
        item = item[0] if isinstance(item, tuple | list) else item
        if "image_boxes" not in self._numbers:
            return pictures.picture(item)
        box, turned = (self._numbers[f"image_{name}"][sample] for name in ("boxes", "turned"))
        return pictures.picture(item, box, turned=bool(turned))

    def outlines(self, example: Example) -> dict[str, list[Line]]:
        """By colour, the edges of the unit and of its formula, if the units are maps."""
        if len(self._grid) != 2:
            return {}
        if (flags := example.flags) is None:
            flags = np.zeros(self._grid, np.uint8)
            flags.flat[example.peak or 0] = ACTIVE
        return {FORMULA: _edges(flags & HOLDS > 0), UNIT: _edges(flags & ACTIVE > 0)}

    def _matched(self, sample: int) -> list[Piece]:
        if not self._grid:
            return []
        if (pieces := self._pieces(sample)) is None and not self._warned:
            self._warned = True
            warn(
                f"Sample {sample} cannot be matched with the tokens that were explained, so no "
                "such sample is marked. Pass the same texts in the same order, or each one's "
                "tokens with the special ones, as model.to_str_tokens(text) gives them."
            )
        return pieces or []

    def _shades(self, row: int, values: np.ndarray) -> np.ndarray:
        if "histogram" not in self._numbers or "top_contexts" not in self._numbers:
            return np.isfinite(values) * 1.0
        counts, (low, high) = (self._numbers[n][row] for n in ("histogram", "histogram_range"))
        bins_below = np.searchsorted(counts.cumsum(), counts.sum() / 2) + 0.5
        median = min(low + (high - low) * bins_below / len(counts), self._numbers["threshold"][row])
        return np.nan_to_num((values - median) / max(high - median, 1e-30)).clip(0, 1)


def _edges(mask: Bool[np.ndarray, "row column"]) -> list[Line]:
    """Smooth closed lines around a region."""
    from contourpy import contour_generator
    from scipy.ndimage import gaussian_filter

    if not mask.any():
        return []
    scale = -(-_LEAST_SIDE // max(mask.shape))
    large = mask.repeat(scale, 0).repeat(scale, 1).astype(np.float32)
    soft = np.pad(gaussian_filter(large, max(0.3 * scale, 0.9), mode="nearest"), 1)
    # A region too small to outlast the blur still gets its line.
    lines: Any = contour_generator(z=soft).lines(min(0.5, 0.7 * soft.max()))
    return [((line - 0.5) / large.shape[::-1]).clip(0, 1) for line in lines]

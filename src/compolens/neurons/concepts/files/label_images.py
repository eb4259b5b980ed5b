"""Label PNGs, and the names of their grey values, palette indices or colours."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image

from compolens.core.names import brief
from compolens.neurons.concepts.atoms import NO_CONCEPT
from compolens.neurons.concepts.files.class_tables import (
    Label,
    Pairs,
    as_label,
    read_classes,
    required_label,
)
from compolens.vision.depth import label_values
from compolens.vision.images import opened, packed

_MOST_STRAY = 0.01  # of an image's pixels may have colours that the table lacks

Labels = Int[np.ndarray, "row column"]


class Classes:
    """What the labels stand for. See `Concepts.from_folders`.

    Attributes:
        colored: Whether they are colours, and not numbers.
        table: For each number or packed colour, its index in `names`, or `NO_CONCEPT`.
        stray: The files in which a few pixels had no known colour.
    """

    def __init__(self, names: Any, color_table: Any, ignore: Any) -> None:
        pairs, ignore = _pairs(names, color_table), () if ignore is None else ignore
        self.colored = any(isinstance(label, tuple) for label, _ in pairs)
        one = isinstance(ignore, str) or not isinstance(ignore, Iterable)
        ignored = [ignore] if one or (self.colored and as_label(ignore)) else list(ignore)
        known = {name for _, name in pairs}
        blank = {name for name in ignored if isinstance(name, str) and name in known}
        named: dict[int, str | None] = {}
        for label, name in pairs:
            if named.setdefault(self._code(label), name) != name:
                raise ValueError(f"{label} has two names: {named[self._code(label)]!r}, {name!r}.")
        for given in (x for x in ignored if not (isinstance(x, str) and x in blank)):
            if isinstance(given, str) and as_label(given) is None:
                raise ValueError(f"ignore has {given!r}, which is not among the names.")
            label = required_label(given, "ignore")
            if self.colored and isinstance(label, int) and label in range(len(pairs)):
                label = pairs[label][0]
            named[self._code(label)] = None
        self.names = [n for n in dict.fromkeys(named.values()) if n is not None and n not in blank]
        number = {name: index for index, name in enumerate(self.names)}
        self.table = {code: number.get(name or "", NO_CONCEPT) for code, name in named.items()}
        self.stray: list[str] = []

    def codes(self, file: Path) -> Labels:
        """Each pixel's grey value, palette index or packed colour."""
        with opened(file) as image:
            pixels = label_values(image, colors=self.colored)
            if self.colored:
                return self.of_colors(pixels, file)
            if image.mode in ("P", "PA"):
                self._require_indices(file, image, pixels[..., 0])
        if (pixels != pixels[..., :1]).any():
            raise ValueError(
                f"{file} holds colours, not class numbers. Say which class has which colour: "
                "color_table={'road': (128, 64, 128), ...}."
            )
        return pixels[..., 0]

    def of_colors(self, pixels: Int[np.ndarray, "row column channel"], name: Any) -> Labels:
        """Each pixel's packed colour."""
        channels = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)
        if not (channels and 0 <= pixels.min() <= pixels.max() <= 255):
            raise ValueError(
                f"{name} must hold colours from 0 to 255, as [height, width, 3], since the classes "
                "are named by colour. If it holds class numbers, name those."
            )
        return packed(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))

    def concepts(self, file: Path, codes: Labels) -> Labels:
        """Each pixel's index in `names`, or `NO_CONCEPT`."""
        distinct, where, counts = np.unique(codes, return_inverse=True, return_counts=True)
        unknown = np.array([code not in self.table for code in distinct.tolist()])
        if counts[unknown].sum() > self.colored * _MOST_STRAY * codes.size:
            commonest = distinct[unknown][np.argsort(-counts[unknown], kind="stable")]
            shown = [self.label(code) for code in commonest.tolist()]
            raise ValueError(
                f"{file} holds {brief(shown)}, which no class has. Name them, or pass "
                f"ignore={shown[0]} for one that stands for no concept. Labels that were resized "
                "must have been so with the nearest neighbor."
            )
        self.stray += [file.name] * bool(unknown.any())
        return np.array([self.table.get(c, NO_CONCEPT) for c in distinct.tolist()])[where]

    def _require_indices(self, file: Path, image: Image.Image, indices: Labels) -> None:
        """A program that shrinks a grey PNG gives it a palette, and numbers the greys anew."""
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        if (palette != palette[:, :1]).any() or len(np.unique(palette)) < len(palette):
            return
        greys = palette[used := np.unique(indices), 0]
        if (greys != used).any() and all(grey in self.table for grey in greys.tolist()):
            raise ValueError(
                f"{file} has a palette of greys, so its classes may be the indices "
                f"{brief(used.tolist())} or the greys {brief(greys.tolist())}. Save it as a grey "
                "PNG, or pass color_table= with the greys."
            )

    def label(self, code: int) -> Label:
        """A code as the user would write it."""
        return (code % 256, code // 256 % 256, code // 256**2) if self.colored else code

    def _code(self, label: Label) -> int:
        if isinstance(label, int) and not self.colored:
            return label
        return int(packed(np.broadcast_to(label, 3)))


def _pairs(names: Any, color_table: Any) -> Pairs:
    """Each value or colour, with its name."""
    if color_table is None:
        return read_classes(names)
    if isinstance(color_table, str | PathLike | Mapping) or hasattr(color_table, "iloc"):
        return read_classes(color_table, colors=True)
    if any(isinstance(entry, Mapping) for entry in color_table):
        return read_classes(color_table, colors=True)
    colors = [required_label(color, "color_table", colors=True) for color in color_table]
    named = dict(read_classes(names))
    if named.keys() != set(range(len(colors))):
        raise ValueError(
            f"color_table has {len(colors)} colours for {len(named)} names, which must be "
            "numbered from 0."
        )
    return [(color, named[index]) for index, color in enumerate(colors)]

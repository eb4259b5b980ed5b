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
from compolens.vision.header import header_of
from compolens.vision.images import opened, packed, require_unhidden, transparent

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
        for given in [x for x in ignored if not (isinstance(x, str) and x in blank)]:
            if isinstance(given, str) and as_label(given) is None:
                raise ValueError(f"ignore has {given!r}, which is not among the names.")
            label = required_label(given, "ignore")
            if self.colored and isinstance(label, int):
                if label in (numbered := _numbering(color_table if names is None else names)):
                    blank.add(numbered[label] or "")
                    continue
                if label in range(len(pairs)) and pairs[label][0] != (label,) * 3:
                    raise ValueError(
                        f"ignore has {label}, but the classes have colours and no such number. "
                        "Give its name or its colour."
                    )
            named[self._code(label)] = None
        self.names = [n for n in dict.fromkeys(named.values()) if n is not None and n not in blank]
        number = {name: index for index, name in enumerate(self.names)}
        self.table = {code: number.get(name or "", NO_CONCEPT) for code, name in named.items()}
        self.stray: list[str] = []
        self._first_seen: dict[int, tuple[int, str]] = {}  # a palette colour's index, and where

    def codes(self, file: Path) -> Labels:
        """Each pixel's grey value, palette index or packed colour."""
        with opened(file) as image:
            if _has_pages(image):
                raise ValueError(
                    f"{file} has several pages. Save one with a class at each pixel, or read them "
                    "as layers with from_label_maps."
                )
            return self.of_image(image)

    def of_image(self, image: Image.Image) -> Labels:
        """As `codes`, for an open image."""
        name, pixels = header_of(image).name, label_values(image, colors=self.colored)
        if not self.colored and (pixels != pixels[..., :1]).any():
            raise ValueError(
                f"{name} holds colours, not class numbers. Say which class has which colour: "
                "color_table={'road': (128, 64, 128), ...}."
            )
        codes = self.of_colors(pixels, name) if self.colored else pixels[..., 0]
        indexed = not self.colored and image.mode in ("P", "PA")
        if indexed:
            self._require_indices(image, np.unique(codes))
        if not (indexed and image.mode == "P"):  # there, transparency is only how an index looks
            self._require_unhidden(codes[transparent(image)], name)
        return codes

    def of_colors(self, pixels: Int[np.ndarray, "row column channel"], name: Any) -> Labels:
        """Each pixel's packed colour."""
        channels = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)
        if not (channels and 0 <= pixels.min() <= pixels.max() <= 255):
            raise ValueError(
                f"{name} must hold colours from 0 to 255, as [height, width, 3], since the classes "
                "are named by colour. If it holds class numbers, name those."
            )
        codes = packed(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))
        if pixels.shape[2] == 4:
            self._require_unhidden(codes[pixels[..., 3] == 0], name)
        return codes

    def concepts(self, file: Path, codes: Labels) -> Labels:
        """Each pixel's index in `names`, or `NO_CONCEPT`."""
        distinct, where, counts = np.unique(codes, return_inverse=True, return_counts=True)
        unknown = np.array([code not in self.table for code in distinct.tolist()])
        corner, stray = codes[1:, 1:], unknown[where].reshape(codes.shape)[1:, 1:]
        # A blended edge is thin. A patch of one colour is a class, whose colour may be mistyped.
        solid = (
            stray
            & (corner == codes[:-1, 1:])
            & (corner == codes[1:, :-1])
            & (corner == codes[:-1, :-1])
        )
        if solid.any() or counts[unknown].sum() > self.colored * _MOST_STRAY * codes.size:
            commonest = distinct[unknown][np.argsort(-counts[unknown], kind="stable")]
            shown = [self.label(code) for code in commonest.tolist()]
            raise ValueError(
                f"{file} holds {brief(shown)}, which no class has. Name them, or pass "
                f"ignore={shown[0]} for one that stands for no concept. Labels that were resized "
                "must have been so with the nearest neighbor."
            )
        self.stray += [file.name] * bool(unknown.any())
        return np.array([self.table.get(c, NO_CONCEPT) for c in distinct.tolist()])[where]

    def _require_unhidden(self, codes: Int[np.ndarray, " pixel"], name: Any) -> None:
        hidden = {self.table.get(code, NO_CONCEPT) for code in np.unique(codes).tolist()}
        require_unhidden(hidden - {NO_CONCEPT}, name)

    def _require_indices(self, image: Image.Image, used: Int[np.ndarray, " index"]) -> None:
        """A program that shrinks a file keeps only the colours in use, and numbers them anew."""
        (name, kind, *_), palette = header_of(image), np.reshape(image.getpalette() or [], (-1, 3))
        # A GIF fills its palette up with black.
        palette = palette[: np.flatnonzero(palette.any(1)).max(initial=used[-1]) + 1]
        if len(palette) <= used[-1] or (palette[used] == used[:, None]).all():
            return
        colors, greys = packed(palette).tolist(), palette[used, 0].tolist()
        all_grey = (palette == palette[:, :1]).all() and len(set(colors)) == len(colors)
        if all_grey and all(grey in self.table for grey in greys):
            raise ValueError(
                f"{name} has a palette of greys, so its classes may be the indices "
                f"{brief(used.tolist())} or the greys {brief(greys)}. Save it as a grey "
                "PNG, or pass color_table= with the greys."
            )
        remedy = "Name the classes by their colours, or export the labels as grey PNGs."
        if kind == "GIF" and len(palette) == len(used) < len(self.table):
            raise ValueError(
                f"{name} is a GIF whose palette has only the {len(used)} colours that it uses, so "
                f"its indices may have been numbered anew. {remedy}"
            )
        for index in (index for index in used.tolist() if colors.count(colors[index]) == 1):
            first, where = self._first_seen.setdefault(colors[index], (index, name))
            if first != index:
                raise ValueError(
                    f"{name} has the colour {tuple(palette[index].tolist())} at index {index}, and "
                    f"{where} at {first}, so their palettes were numbered anew. {remedy}"
                )

    def label(self, code: int) -> Label:
        """A code as the user would write it."""
        return (code % 256, code // 256 % 256, code // 256**2) if self.colored else code

    def _code(self, label: Label) -> int:
        if isinstance(label, int) and not self.colored:
            return label
        return int(packed(np.broadcast_to(label, 3)))


def _has_pages(image: Image.Image) -> bool:
    """Smaller pages are only previews of the first."""
    if not getattr(image, "is_animated", False):
        return False
    size = image.size
    image.seek(1)
    same = image.size == size
    image.seek(0)
    return same


def _numbering(table: Any) -> dict[Label, str | None]:
    """The classes by the numbers that a table gives them, if any."""
    try:
        return {label: name for label, name in read_classes(table) if isinstance(label, int)}
    except ValueError:  # it has only colours, or two numberings
        return {}


def _pairs(names: Any, color_table: Any) -> Pairs:
    """Each value or colour, with its name."""
    if color_table is None:
        return read_classes(names)
    whole = isinstance(color_table, str | PathLike | Mapping) or hasattr(color_table, "iloc")
    if whole or any(isinstance(entry, Mapping) for entry in color_table):
        pairs = read_classes(color_table, colors=True)
        given = () if names is None else read_classes(names)
        if unknown := {name for _, name in given} - {None, *(name for _, name in pairs)}:
            raise ValueError(
                f"color_table names its own classes, and lacks {brief(sorted(map(str, unknown)))}. "
                "Leave names= out, or give color_table as a list with a colour for each of them."
            )
        return pairs
    colors = [required_label(color, "color_table", colors=True) for color in color_table]
    named = dict(read_classes(names))
    if named.keys() != set(range(len(colors))):
        raise ValueError(
            f"color_table has {len(colors)} colours for {len(named)} names, which must be "
            "numbered from 0."
        )
    return [(color, named[index]) for index, color in enumerate(colors)]

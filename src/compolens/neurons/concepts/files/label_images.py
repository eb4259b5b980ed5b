"""Label PNGs, and the names of their grey values, palette indices or colours."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image

from compolens.core.data.delimited import read_rows, read_text
from compolens.core.names import brief
from compolens.neurons.concepts.atoms import NO_CONCEPT
from compolens.vision.images import opened

_CHANNELS = np.array([1, 256, 256**2], np.int32)
_MOST_STRAY = 0.01  # of an image's pixels may have colours that the table lacks
_COLOR_FIRST = re.compile(r"\s*(\d+)\s+(\d+)\s+(\d+)\s+(\S.*?)\s*")  # as in CamVid's own file

Labels = Int[np.ndarray, "row column"]


class Classes:
    """What the labels stand for. See `Concepts.from_folders`.

    Attributes:
        stray: The files in which a few pixels had no known colour.
    """

    def __init__(self, names: Any, color_table: Any, ignore: Any) -> None:
        pairs = _pairs(names, color_table)
        self._colored = any(not isinstance(label, Integral) for label, _ in pairs)
        one = isinstance(ignore, str | Integral) or (self._colored and _is_color(ignore))
        ignored = [ignore] if one else list(ignore)
        blank = {name for name in ignored if isinstance(name, str)}
        if unknown := blank - {name for _, name in pairs}:
            raise ValueError(f"ignore has {brief(sorted(unknown))}, which is not among the names.")
        named: dict[int, str | None] = {}
        for label, name in pairs:
            if named.setdefault(self._code(label), name) != name:
                raise ValueError(f"{label} has two names: {named[self._code(label)]!r}, {name!r}.")
        for label in (label for label in ignored if not isinstance(label, str)):
            by_index = self._colored and isinstance(label, Integral) and label in range(len(pairs))
            named[self._code(pairs[int(label)][0] if by_index else label)] = None
        self.names = [n for n in dict.fromkeys(named.values()) if n is not None and n not in blank]
        number = {name: index for index, name in enumerate(self.names)}
        self._concept = {code: number.get(name or "", NO_CONCEPT) for code, name in named.items()}
        self.stray: list[str] = []

    def codes(self, file: Path) -> Labels:
        """Each pixel's grey value, palette index or packed colour."""
        with opened(file) as image:
            if image.format == "JPEG":
                raise ValueError(f"{file} is a JPEG, which blurs labels. Export them as PNG.")
            if self._colored:
                return np.asarray(image.convert("RGBA"))[..., :3] @ _CHANNELS
            pixels = np.atleast_3d(np.asarray(image, np.int32))
            if image.mode in ("P", "PA"):
                self._require_indices(file, image, pixels[..., 0])
            elif pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
                raise ValueError(
                    f"{file} holds colours, not class numbers. Say which class has which colour: "
                    "color_table={'road': (128, 64, 128), ...}."
                )
        return pixels[..., 0]

    def concepts(self, file: Path, codes: Labels) -> Labels:
        """Each pixel's index in `names`, or `NO_CONCEPT`."""
        distinct, where, counts = np.unique(codes, return_inverse=True, return_counts=True)
        unknown = np.array([code not in self._concept for code in distinct.tolist()])
        if counts[unknown].sum() > self._colored * _MOST_STRAY * codes.size:
            commonest = distinct[unknown][np.argsort(-counts[unknown], kind="stable")]
            shown = [self._label(code) for code in commonest.tolist()]
            raise ValueError(
                f"{file} holds {brief(shown)}, which no class has. Name them, or pass "
                f"ignore={shown[0]} for one that stands for no concept. Labels that were resized "
                "must have been so with the nearest neighbor."
            )
        self.stray += [file.name] * bool(unknown.any())
        return np.array([self._concept.get(c, NO_CONCEPT) for c in distinct.tolist()])[where]

    def _require_indices(self, file: Path, image: Image.Image, indices: Labels) -> None:
        """A program that shrinks a grey PNG gives it a palette, and numbers the greys anew."""
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        if (palette != palette[:, :1]).any() or len(np.unique(palette)) < len(palette):
            return
        greys = palette[used := np.unique(indices), 0]
        if (greys != used).any() and all(grey in self._concept for grey in greys.tolist()):
            raise ValueError(
                f"{file} has a palette of greys, so its classes may be the indices "
                f"{brief(used.tolist())} or the greys {brief(greys.tolist())}. Save it as a grey "
                "PNG, or pass color_table= with the greys."
            )

    def _code(self, label: Any) -> int:
        if isinstance(label, Integral):
            return int(label) * int(_CHANNELS.sum() if self._colored else 1)
        if not _is_color(label):
            raise ValueError(f"A colour is three whole numbers from 0 to 255, not {label!r}.")
        return int(np.dot(label, _CHANNELS))

    def _label(self, code: int) -> Any:
        return tuple((code // _CHANNELS % 256).tolist()) if self._colored else code


def _pairs(names: Any, color_table: Any) -> list[tuple[Any, str | None]]:
    """Each value or colour, with its name."""
    if isinstance(names, str | PathLike):
        raise TypeError("names must be a list, with each class at the index of its value.")
    if isinstance(color_table, str | PathLike):
        return _read_table(Path(color_table).expanduser())
    table = color_table if isinstance(color_table, Mapping) else names
    if isinstance(table, Mapping):
        return [(b, a) if isinstance(a, str) else (a, b) for a, b in table.items()]
    if names is None:
        raise TypeError("Name the classes: names=[...] for numbers, or color_table= for colours.")
    labels = range(len(names)) if color_table is None else np.asarray(color_table).tolist()
    if len(labels) != len(names):
        raise ValueError(f"color_table has {len(labels)} colours for {len(names)} names.")
    return list(zip(labels, names, strict=True))


def _read_table(file: Path) -> list[tuple[Any, str | None]]:
    lines = [line for line in read_text(file).split("\n") if line.strip()]
    rows = [_COLOR_FIRST.fullmatch(line) for line in lines]
    if rows and all(rows):
        return [(tuple(map(int, row.groups()[:3])), row[4]) for row in rows if row]
    pairs: list[tuple[Any, str | None]] = []
    for line, row in read_rows(file, ("name", "r", "g", "b")):
        cells = [row[channel].removesuffix(".0") for channel in "rgb"]
        if not (row["name"] and all(map(str.isdecimal, cells))):
            raise ValueError(f"{file}, line {line}: expected a name and three whole numbers.")
        pairs.append((tuple(map(int, cells)), row["name"]))
    return pairs


def _is_color(value: Any) -> bool:
    parts = list(value) if isinstance(value, Iterable) else []
    return len(parts) == 3 and all(isinstance(p, Integral) and 0 <= int(p) <= 255 for p in parts)

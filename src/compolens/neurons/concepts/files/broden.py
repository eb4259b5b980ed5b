"""Concepts from a folder in Broden's format (Bau et al., 2017)."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from compolens.core.data.delimited import read_rows
from compolens.core.names import as_list, brief
from compolens.core.results.saved import PathLike
from compolens.neurons.concepts.atoms import NO_CONCEPT, Builder, Layer
from compolens.neurons.concepts.files.class_tables import read_classes
from compolens.neurons.concepts.source import Source
from compolens.vision.images import Framing, Preprocess, Size, read_label_image

_SIZES = ("ih", "iw", "sh", "sw")


def read(
    folder: PathLike,
    preprocess: Callable[[Any], Any] | None,
    categories: Sequence[str] | None,
    prefix: str,
    size: int | Size | None,
    progress: bool,
) -> Source:
    """See `Concepts.from_broden`. Labels that no chosen image has are left out."""
    root = Path(folder).expanduser()
    if not (index := root / "index.csv").is_file():
        raise FileNotFoundError(f"{index} does not exist. Pass a folder such as broden1_224.")
    if size is not None and preprocess is None:
        raise ValueError("size= needs preprocess=. Without it, the masks keep their stored size.")
    rows = [r for r in read_rows(index, ("image", *_SIZES)) if r[1]["image"].startswith(prefix)]
    if not rows:
        raise ValueError(f"{index} lists no image whose path starts with {prefix!r}.")
    columns = _categories(root, rows[0][1], categories)
    files = [root / "images" / row["image"] for _, row in rows]
    if missing := [str(file) for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{index} lists images that are missing: {brief(missing, 3)}.")
    names, table = _labels(root / "label.csv")
    framing = preprocess and Framing(Preprocess(preprocess), size)
    builder, shapes, sizes = Builder(len(names)), set(), []
    for line, row in tqdm(rows, "Reading masks", disable=not progress, leave=False):
        where = f"{index}, line {line}"
        height, width, *stored = (_integer(row[column], where) for column in _SIZES)
        items = [item.strip() for column in columns for item in row[column].split(";")]
        maps = [_label_map(root, item, tuple(stored), where) for item in items if item]
        maps = maps or [np.zeros(stored, np.int32)]
        if framing:
            maps = [framing(labels, (height, width)) for labels in maps]
        sizes.append((height, width))
        shapes.add(maps[0].shape)
        if len(shapes) > 1:
            raise ValueError(f"{where}: the masks differ in size. Pass preprocess= to resize them.")
        error = partial(_unknown_label, where)
        builder.add([Layer.of_table(labels.reshape(1, -1), table, error) for labels in maps])
    found = builder.finish()
    used = np.unique(found.members.indices)
    frames = framing.frames(sizes) if framing else None
    found = replace(found, members=found.members[:, used])
    images, kinds = frames.images(files) if frames else None, _kinds(root / "label.csv")
    return Source([names[c] for c in used], shapes.pop(), found, images, frames, kinds=kinds)


def _categories(root: Path, row: dict[str, str], chosen: Sequence[str] | None) -> list[str]:
    available = [column for column in row if column not in ("image", "split", *_SIZES)]
    if (root / "category.csv").is_file():  # columns that it does not list hold no labels
        listed = [r["name"].lower() for _, r in read_rows(root / "category.csv", ["name"])]
        available = [column for column in available if column in listed]
    wanted = [name.lower() for name in as_list(chosen)] if chosen is not None else available
    if unknown := [name for name in wanted if name not in available]:
        raise ValueError(f"{root} has no category {brief(unknown)}. It has {brief(available, 10)}.")
    return wanted


def _labels(file: Path) -> tuple[list[str], dict[int, int]]:
    """The names, and for each label number the index of its name."""
    named: dict[int, str] = {}
    for number, name in read_classes(file):
        if not (isinstance(number, int) and 0 <= number < 2**16 and (name or not number)):
            raise ValueError(f"{file}: label {number} needs a name, and a number up to 65535.")
        if name and named.setdefault(number, name) != name:
            raise ValueError(f"{file}: label {number} has two names. Remove one.")
    named.pop(0, None)
    if twice := [name for name, count in Counter(named.values()).items() if count > 1]:
        raise ValueError(f"{file} has duplicate concept names: {brief(twice)}. Rename them.")
    table = {0: NO_CONCEPT} | {number: index for index, number in enumerate(sorted(named))}
    return [named[number] for number in sorted(named)], table


def _kinds(file: Path) -> dict[str, str]:
    """Each name's commonest category, which comes first in `material(36);object(3)`."""
    rows = (row for _, row in read_rows(file, ("number", "name")))
    return {row["name"]: re.split("[(;]", row.get("category", ""))[0] for row in rows}


def _label_map(root: Path, item: str, size: Any, where: str) -> Int[np.ndarray, "row column"]:
    if item.removesuffix(".0").isdecimal():
        return np.full(size, min(_integer(item, where), 2**16), np.int32)
    if not (file := root / "images" / item).is_file():
        raise FileNotFoundError(f"{where}: {item!r} is neither a label number nor a mask file.")
    if (labels := read_label_image(file, channels=2)).shape != size:
        raise ValueError(f"{where}: {item} has size {labels.shape}, but sh and sw say {size}.")
    return labels


def _unknown_label(where: str, labels: list[int]) -> str:
    return f"{where}: label {labels[0]} is not in label.csv. Add it there."


def _integer(cell: str, where: str) -> int:
    if not (digits := cell.removesuffix(".0")).isdecimal():  # pandas writes 300 as 300.0
        raise ValueError(f"{where}: expected a whole number, but found {cell!r}.")
    return int(digits)

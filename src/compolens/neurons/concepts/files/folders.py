"""Concepts from a folder of images and a folder of label PNGs."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from compolens.core.names import brief
from compolens.core.results.saved import PathLike
from compolens.neurons.concepts.atoms import NO_CONCEPT, Builder, Layer
from compolens.neurons.concepts.files.label_images import Classes
from compolens.neurons.concepts.source import Source
from compolens.vision.images import Framing, Preprocess, Size, opened
from compolens.vision.orientation import is_sideways, turned_files
from compolens.vision.pictures import SUFFIXES


def read(
    images: PathLike,
    labels: PathLike,
    classes: Classes,
    preprocess: Callable[[Any], Any],
    size: int | Size | None,
    suffix: str,
    orientation: str | None,
    progress: bool,
) -> Source:
    """See `Concepts.from_folders`."""
    pairs = _paired(Path(images).expanduser(), Path(labels).expanduser(), suffix)
    framing, builder = Framing(Preprocess(preprocess), size), Builder(len(classes.names))
    shapes = [_labelled_size(*pair) for pair in pairs.items()]
    turned = turned_files(list(pairs), shapes, orientation)
    table = {index: index for index in range(NO_CONCEPT, len(classes.names))}
    listed = list(zip(pairs.values(), shapes, strict=True))
    for file, shape in tqdm(listed, "Reading masks", disable=not progress, leave=False):
        concepts = classes.concepts(file, framing(classes.codes(file), shape))
        builder.add([Layer.of_table(concepts.reshape(1, -1), table, str)])
    if classes.stray:
        warnings.warn(
            f"A few pixels of {brief(classes.stray, 3)} have colours that no class has. They "
            "count as unlabelled.",
            stacklevel=3,
        )
    frames = framing.frames(shapes, turned)
    return Source(classes.names, framing.size, builder.finish(), frames.images([*pairs]), frames)


def _paired(images: Path, labels: Path, suffix: str) -> dict[Path, Path]:
    """Each image's label file."""
    ours, theirs = _listed(images, labels), _listed(labels, images)
    marked = [file for file in theirs if file.stem.lower().endswith(suffix.lower())]
    if images.resolve() == labels.resolve():
        marked = [file for file in marked if suffix or file.suffix.lower() == ".png"]
        ours = sorted(set(ours) - set(marked), key=Path.as_posix)
    for folder, files in ((images, ours), (labels, marked)):
        if not files:
            ending = f" whose stem ends in {suffix!r}" * bool(suffix and files is marked)
            raise FileNotFoundError(f"{folder} holds no image{ending}. Check the path.")
    # Subfolders count only where they are needed to tell the images apart.
    nested = len({_key(file, None, "") for file in ours}) < len(ours)
    wanted = _by_key(ours, images if nested else None, "")
    given = _by_key(marked, labels if nested else None, suffix)
    if missing := [key for key in wanted if key not in given]:
        longer = [key.removeprefix(missing[0]) for key in given if key.startswith(missing[0])]
        fix = "Add the labels, or move those images away."
        if len(missing) == len(wanted) and longer:
            fix = f"If the labels' names have an ending, pass label_suffix={longer[0]!r}."
        raise FileNotFoundError(
            f"{len(missing):,} of {len(wanted):,} images have no label of the same stem in "
            f"{labels}: {brief(wanted[key].name for key in missing)}. {fix}"
        )
    if spare := [file.name for key, file in given.items() if key not in wanted]:
        warnings.warn(f"Skipped labels that have no image: {brief(spare, 3)}.", stacklevel=4)
    return {file: given[key] for key, file in wanted.items()}


def _listed(folder: Path, other: Path) -> list[Path]:
    """The images under a folder, without hidden ones and those under `other`."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    found, seen = [], {folder.resolve(), other.resolve()}
    for root, folders, files in os.walk(folder, followlinks=True):
        fresh = {Path(root, name).resolve(): name for name in folders if name[0] != "."}
        folders[:] = [name for path, name in fresh.items() if path not in seen]
        seen |= fresh.keys()
        found += [Path(root, f) for f in files if f[0] != "." and f.lower().endswith(SUFFIXES)]
    return sorted(found, key=Path.as_posix)


def _key(file: Path, root: Path | None, suffix: str) -> str:
    stem = file.stem[: len(file.stem) - len(suffix)]
    name = (file.relative_to(root).parent / stem).as_posix() if root else stem
    return unicodedata.normalize("NFC", name).lower()


def _by_key(files: list[Path], root: Path | None, suffix: str) -> dict[str, Path]:
    alike = defaultdict(list)
    for file in files:
        alike[_key(file, root, suffix)].append(file)
    if twice := [group for group in alike.values() if len(group) > 1]:
        raise ValueError(
            f"{twice[0][0]} and {twice[0][1]} have the same stem, so they cannot be paired. "
            "Rename or remove one."
        )
    return {key: group[0] for key, group in alike.items()}


def _labelled_size(image: Path, label: Path) -> Size:
    """The image's size, in the orientation that its label has. The label may be scaled."""
    with opened(image) as photograph, opened(label) as drawn:
        (width, height), (columns, rows) = photograph.size, drawn.size
        ways = [(height, width), *[(width, height)] * is_sideways(photograph)]
    for tall, wide in ways:
        if abs(rows * wide - columns * tall) < max(tall, wide, rows, columns):
            return tall, wide
    raise ValueError(
        f"{label} has height and width {(rows, columns)}, but {image} has {(height, width)}. A "
        "label must cover its whole image, in the same proportions."
    )

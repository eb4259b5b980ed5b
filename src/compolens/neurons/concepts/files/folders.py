"""Concepts from a folder of images and a folder of label PNGs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from compolens.core.checks import warn
from compolens.core.names import brief
from compolens.core.results.saved import PathLike
from compolens.neurons.concepts.atoms import NO_CONCEPT, Builder, Layer
from compolens.neurons.concepts.files.label_images import Classes
from compolens.neurons.concepts.files.pairing import paired
from compolens.neurons.concepts.source import Source
from compolens.vision.images import Framing, Preprocess, Size, opened
from compolens.vision.orientation import is_turned_on_reading, sizes_of, turned_files


def read(
    images: PathLike,
    labels: PathLike,
    classes: Classes,
    preprocess: Callable[[Any], Any],
    size: int | Size | None,
    suffix: str,
    stems: Any,
    orientation: str | None,
    progress: bool,
) -> Source:
    """See `Concepts.from_folders`."""
    pairs = paired(Path(images).expanduser(), Path(labels).expanduser(), suffix, stems)
    framing, builder = Framing(Preprocess(preprocess), size), Builder(len(classes.names))
    framed = {image: _labelled_size(image, label) for image, label in pairs.items()}
    shapes = [shape for shape, _ in framed.values()]
    upright = {image for image, (_, is_upright) in framed.items() if is_upright}
    turned = turned_files(list(pairs), shapes, orientation, upright)
    table = {index: index for index in range(NO_CONCEPT, len(classes.names))}
    listed = list(zip(pairs.values(), shapes, strict=True))
    for file, shape in tqdm(listed, "Reading masks", disable=not progress, leave=False):
        concepts = classes.concepts(file, framing(classes.codes(file), shape))
        builder.add([Layer.of_table(concepts.reshape(1, -1), table, str)])
    if classes.stray:
        warn(
            f"A few pixels of {brief(classes.stray, 3)} have colours that no class has. They "
            "count as unlabelled."
        )
    frames = framing.frames(shapes, turned)
    return Source(classes.names, framing.size, builder.finish(), frames.images([*pairs]), frames)


def _labelled_size(image: Path, label: Path) -> tuple[Size, bool]:
    """The image's size the way up that its label is, and whether that is known to be as displayed.

    The label may be scaled.
    """
    with opened(image) as photograph:
        sizes = sizes_of(photograph)
    with opened(label) as drawn:
        upright = is_turned_on_reading(drawn)
        rows, columns = sizes_of(drawn)["displayed" if upright else "stored"]
    for tall, wide in (sizes["stored"], sizes["displayed"]):
        if abs(rows * wide - columns * tall) < max(tall, wide, rows, columns):
            return (tall, wide), upright
    raise ValueError(
        f"{label} has height and width {(rows, columns)}, but {image} has {sizes['stored']}. A "
        "label must cover its whole image, in the same proportions."
    )

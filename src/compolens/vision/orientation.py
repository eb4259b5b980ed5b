"""Whether photographs with an EXIF orientation were annotated as displayed or as stored."""

from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags, Image

from compolens.core.names import brief
from compolens.vision.images import Size

_WAYS = ("displayed", "stored")


def turned_files(files: Sequence[Path], annotated: Sequence[Size], way: str | None) -> list[bool]:
    """Which files must get their EXIF orientation to fit masks of the annotated sizes.

    A quarter turn shows in the size. A half turn or a mirror image does not, so those follow
    `way`, or else the files that do show it.
    """
    if way not in (None, *_WAYS):
        raise ValueError(f"orientation must be 'displayed' or 'stored', not {way!r}.")
    fitting = {
        file: ways
        for file, size in zip(files, annotated, strict=True)
        if (ways := _fitting_ways(file, size, way))
    }
    shown = {ways[0] for ways in fitting.values() if len(ways) == 1}
    usual = shown.pop() if len(shown) == 1 else None
    if not usual and (unsure := [file.name for file, ways in fitting.items() if len(ways) > 1]):
        raise ValueError(
            f"{len(unsure):,} of the images have an EXIF orientation, and their sizes do not tell "
            f"how they were annotated: {brief(unsure, 3)}. Pass orientation='displayed' if "
            "they were annotated as a viewer shows them, or 'stored' if the tool ignored EXIF."
        )
    chosen = {file: usual if usual in ways else ways[0] for file, ways in fitting.items()}
    return [chosen.get(file) == _WAYS[0] for file in files]


def is_sideways(image: Image.Image) -> bool:
    """Whether its EXIF orientation swaps its height and width."""
    return _code(image) in (5, 6, 7, 8)


def _code(image: Image.Image) -> int | None:
    # Through the base class, since a PNG's own method decodes all its pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def _fitting_ways(file: Path, annotated: Size, only: str | None) -> list[str]:
    """The ways that give the annotated size; none for an image that is stored as displayed."""
    with Image.open(file) as image:
        stored, code = (image.height, image.width), _code(image)
        sizes = {"displayed": stored[::-1] if is_sideways(image) else stored, "stored": stored}
    ways = [way for way in _WAYS if sizes[way] == annotated and only in (None, way)]
    if not ways:
        raise ValueError(
            f"{file} has height and width {sizes[only or 'displayed']}, but was annotated at "
            f"{annotated}, so its masks would not fit. Use the original image, or scale the "
            f"annotations too{', or leave out orientation=' if only else ''}."
        )
    return ways if code in range(2, 9) else []

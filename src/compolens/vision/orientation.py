"""Whether photographs with an EXIF orientation were annotated as displayed or as stored."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from compolens.core.names import brief
from compolens.vision.header import header_of

Size = tuple[int, int]  # height, width

_WAYS = ("displayed", "stored")
_UNDO = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def other_way(image: Image.Image) -> Image.Image:
    """Pillow reads a TIFF as displayed, and all else as stored. This gives the other one."""
    if (header := header_of(image)).format != "TIFF":
        return ImageOps.exif_transpose(image)
    if header.orientation not in _UNDO:
        raise ValueError(f"{header.name} lost its orientation when it was loaded. Pass its path.")
    return image.transpose(_UNDO[header.orientation])


def sizes_of(image: Image.Image) -> dict[str, Size]:
    """The height and width of an image file that was just opened, as displayed and as stored."""
    file: Any = image
    stored = (image.height, image.width)
    if image.format == "TIFF":  # whose size depends on Pillow's version
        stored = (file.tag_v2[ExifTags.Base.ImageLength], file.tag_v2[ExifTags.Base.ImageWidth])
    sideways = header_of(image).orientation in (5, 6, 7, 8)
    return {"displayed": stored[::-1] if sideways else stored, "stored": stored}


def is_turned_on_reading(image: Image.Image) -> bool:
    """Whether Pillow gives its pixels otherwise than they are stored."""
    return image.format == "TIFF" and header_of(image).orientation in _UNDO


def turned_files(
    files: Sequence[Path],
    annotated: Sequence[Size],
    way: str | None,
    upright: Collection[Path] = (),
) -> list[bool]:
    """Which files must be read the `other_way` to fit masks of the annotated sizes.

    A quarter turn shows in the size. A half turn or a mirror image does not, so those follow
    `way`, or else the files that do show it. The masks of `upright` files are as displayed.
    """
    if way not in (None, *_WAYS):
        raise ValueError(f"orientation must be 'displayed' or 'stored', not {way!r}.")
    fitting, as_read = {}, {}
    for file, size in zip(files, annotated, strict=True):
        with Image.open(file) as image:
            if ways := _fitting_ways(image, size, "displayed" if file in upright else way):
                fitting[file] = ways
                as_read[file] = "displayed" if is_turned_on_reading(image) else "stored"
    shown = {ways[0] for ways in fitting.values() if len(ways) == 1}
    usual = shown.pop() if len(shown) == 1 else None
    if not usual and (unsure := [file.name for file, ways in fitting.items() if len(ways) > 1]):
        raise ValueError(
            f"{len(unsure):,} of the images have an EXIF orientation, and their sizes do not tell "
            f"how they were annotated: {brief(unsure, 3)}. Pass orientation='displayed' if "
            "they were annotated as a viewer shows them, or 'stored' if the tool ignored EXIF."
        )
    chosen = {file: usual if usual in ways else ways[0] for file, ways in fitting.items()}
    return [chosen.get(file) != as_read.get(file) for file in files]


def _fitting_ways(image: Image.Image, annotated: Size, only: str | None) -> list[str]:
    """The ways that give the annotated size; none for an image that is stored as displayed."""
    sizes, header = sizes_of(image), header_of(image)
    ways = [way for way in _WAYS if sizes[way] == annotated and only in (None, way)]
    if not ways:
        raise ValueError(
            f"{header.name} has height and width {sizes[only or 'displayed']}, but was "
            f"annotated at {annotated}, so its masks would not fit. Use the original image, or "
            f"scale the annotations too{', or leave out orientation=' if only else ''}."
        )
    return ways if header.orientation in _UNDO else []

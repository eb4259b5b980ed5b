"""What an image file's header says, which Pillow forgets as it loads or copies the pixels."""

import os
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

_KEPT = "compolens_header"


class Header(NamedTuple):
    """Of one image.

    Attributes:
        name: For messages.
        scale: The largest value that the file can hold in a channel.
        inverted: Whether 0 is white.
        orientation: Its EXIF code.
        lossy: Whether its compression changes values.
        signed: Whether a TIFF's integers are.
        swapped: Whether Pillow mixes up the bytes of its values.
    """

    name: str
    format: str | None
    scale: int
    inverted: bool
    orientation: int | None
    lossy: bool
    signed: bool
    swapped: bool


def header_of(image: Image.Image, file: Any = None) -> Header:
    """It is kept in `image.info`, so call this before the pixels are read."""
    if _KEPT not in image.info:
        tags, name = getattr(image, "tag_v2", {}), file or getattr(image, "filename", "")
        inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        # Through the base class, since a PNG's own method decodes all its pixels.
        code = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        signed = 2 in tags.get(ExifTags.Base.SampleFormat, ())
        # libtiff, which decompresses, has already put these in the machine's order.
        big_endian = getattr(tags, "prefix", None) == b"MM" and image.mode in ("I", "F")
        swapped = big_endian and image.info.get("compression") != "raw"
        facts = (image.format, _scale(image), inverted, code, _is_lossy(image), signed, swapped)
        image.info[_KEPT] = Header(str(name or "An image"), *facts)
    return image.info[_KEPT]


def _is_lossy(image: Any) -> bool:
    if image.format == "WEBP":
        if image.fp is None or image.fp.closed:  # its pixels are loaded
            return False
        image.fp.seek(12)
        while (chunk := image.fp.read(8))[:4] not in (b"VP8 ", b"VP8L", b""):
            size = int.from_bytes(chunk[4:], "little")
            image.fp.seek(size + size % 2, os.SEEK_CUR)
        return chunk[:4] == b"VP8 "
    compression = str(image.info.get("compression"))  # of a TIFF
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in compression


def _scale(image: Any) -> int:
    if image.format == "TIFF":
        return 2 ** int(np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1))) - 1
    if image.format in ("PNG", "PPM") and image.tile:
        decoder, *_, arguments = image.tile[0]
        if decoder.startswith("ppm") and image.mode != "1":
            return arguments[-1]
        if bits := re.search(r";(16|[24])", str(arguments)):
            return 2 ** int(bits[1]) - 1
    return 2**16 - 1 if image.format == "PPM" and image.mode == "I" else 255

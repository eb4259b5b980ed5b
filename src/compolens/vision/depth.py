"""Images other than of 8 unsigned bits, which Pillow clips, rescales or reads as if they were."""

import numpy as np
from jaxtyping import Int
from PIL import Image

from compolens.vision.header import header_of

_DARKEST = 16  # of 256 greys: 12 bits in a file of 16 reach no further
_EXACT = (None, "PNG", "TIFF", "BMP", "GIF", "PPM", "WEBP", "TGA", "PCX")  # known to keep labels


def rgb(image: Image.Image) -> Image.Image:
    """Any image as 8-bit RGB. The full range of a deeper one becomes 0 to 255."""
    name, kind, scale, inverted, *_ = header_of(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and kind == "PPM"):
        bits = 12 if scale == 2**12 - 1 and kind == "TIFF" else 16
        greys = (np.asarray(image) >> bits - 8).astype(np.uint8)
        if np.asarray(image).any():
            _require_visible(greys, name)
        image = Image.fromarray(~greys if inverted else greys)
    elif image.mode in ("I", "F") or (image.mode == "L" and header_of(image).signed):
        image = Image.fromarray(_without_scale(_stored(image), name))
    elif scale > 255 and image.format:  # a copy has no format, and may be a dark crop
        _require_visible(np.asarray(image.convert("RGB")), name)
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def label_values(image: Image.Image, *, colors: bool) -> Int[np.ndarray, "row column channel"]:
    """The numbers in a label image: one channel, or three. `colors` looks through a palette."""
    name, kind, scale, inverted, _, lossy, *_ = header_of(image)
    if lossy:
        raise ValueError(f"{name} is a lossy {kind}, which blurs labels. Export them as PNG.")
    grey = Image.getmodebase(image.mode) == "L"
    if kind not in _EXACT or (image.mode == "L" and scale < 255 and kind in ("PNG", "TIFF")):
        raise ValueError(
            f"{name} is a {kind} whose values Pillow may shift or stretch, such as greys of 2 or 4 "
            "bits. Save the labels as a grey PNG of 8 or 16 bits."
        )
    if scale > 255 and not grey:
        raise ValueError(
            f"{name} has several channels of more than 8 bits, whose low bits Pillow drops. Save "
            "the labels with one grey channel, which may have 16 bits, or as 8-bit colours."
        )
    if grey or (image.mode in ("P", "PA") and not colors):
        values = np.atleast_3d(_stored(image))[..., :1]
    else:
        values = np.asarray(image.convert("RGBA"))[..., :3]
    blank = image.mode in ("LA", "RGBA") and (values == values[0, 0]).all()
    if blank and np.ptp(np.asarray(image.getchannel("A"))):
        raise ValueError(
            f"{name} has one colour, and its labels in the transparency. Save that channel "
            "as a grey PNG."
        )
    if inverted and not colors and image.mode in ("1", "L"):  # Pillow gives how they look
        values = ~values
    if kind == "PPM" and image.mode != "F":  # Pillow stretches these to the mode's range
        values = np.rint(values * (scale / (255 if scale < 256 else 2**16 - 1)))
    if values.dtype.kind == "f" and not ((values % 1 == 0) & (np.abs(values) < 2**31)).all():
        raise ValueError(
            f"{name} holds fractions or NaN, and labels are whole numbers. Resize them with the "
            "nearest neighbor, and save them as integers."
        )
    if values.max() >= 2**31:
        raise ValueError(f"{name} holds {values.max()}. Number the labels under 2**31.")
    return values.astype(np.int32)


def _stored(image: Image.Image) -> np.ndarray:
    """Pillow takes a TIFF's 8 bits for unsigned, and its 32 bits for signed."""
    header, values = header_of(image), np.asarray(image)
    if header.swapped:
        raise ValueError(
            f"{header.name} is a compressed big-endian TIFF, whose values Pillow misreads. Save "
            "it little-endian, or without compression."
        )
    if header.format == "TIFF" and (image.mode, header.scale) in (("L", 255), ("I", 2**32 - 1)):
        return values.view(f"{'i' if header.signed else 'u'}{values.itemsize}")
    return values


def _require_visible(pixels: Int[np.ndarray, "..."], name: str) -> None:
    if pixels.max() < _DARKEST:
        raise ValueError(
            f"{name} has 16 bits but uses at most 12, so the model would see it nearly black. "
            "Scale the images to their full range, or to 8 bits."
        )


def _without_scale(values: np.ndarray, name: str) -> Int[np.ndarray, "row column"]:
    """Floats and signed or 32-bit integers, for which no format says what white is."""
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" and 0 <= low <= high <= 1:
        return np.rint(255 * values).astype(np.uint8)
    if 0 <= low <= high <= 255 and (high >= _DARKEST or (values % 1 == 0).all()):
        return np.rint(values).astype(np.uint8)
    raise ValueError(
        f"{name} has values from {low:g} to {high:g}, and its format does not say which is white. "
        "Scale the images to 8 bits, to unsigned 16 bits, or to floats from 0 to 1."
    )

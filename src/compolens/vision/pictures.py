"""Images as people pass them (paths, PIL images, tensors), and as people see them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from compolens.vision.depth import rgb
from compolens.vision.images import opened

_FORMATS = "png jpg jpeg jfif bmp gif tif tiff webp avif ppm pgm"
SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
WHOLE = (0.0, 0.0, 1.0, 1.0)


def is_raw(item: Any) -> bool:
    """Whether this is an image that is not yet preprocessed: a PIL image, or the path of one."""
    if isinstance(item, str):  # a sentence may end in a file's name, so it must also exist
        return item.lower().endswith(SUFFIXES) and os.path.isfile(os.path.expanduser(item))
    return isinstance(item, Image.Image | Path)


def are_raw(data: Any) -> bool:
    """Whether this is a list of such images."""
    return isinstance(data, list | tuple) and any(map(is_raw, data[:1]))


def picture(item: Any, box: Sequence[float] = WHOLE, *, turned: bool = False) -> Image.Image:
    """An image in RGB. A path or PIL image is cut to `box`, and pixels are taken as cut already."""
    if not is_raw(item) and not isinstance(item, str):
        return _from_pixels(item)
    with opened(item, turned=turned) as image:
        left, top, right, bottom = (np.tile(image.size, 2) * box).round().tolist()
        return rgb(image).crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def is_normalized(item: Any) -> bool:
    """Whether these are pixels whose true colours are lost."""
    if is_raw(item) or isinstance(item, str):
        return False
    return (pixels := _array(item)).dtype != np.uint8 and not 0 <= pixels.min() <= pixels.max() <= 1


def _from_pixels(item: Any) -> Image.Image:
    pixels = np.atleast_3d(_array(item))
    # Tensors have their channels first, and arrays mostly last.
    if np.ndim(item) == 3 and (isinstance(item, Tensor) or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if is_normalized(pixels):
        pixels = (pixels - pixels.min()) / max(np.ptp(pixels), 1e-9)
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else np.uint8(255 * pixels + 0.5))


def _array(item: Any) -> Float[np.ndarray, "..."]:
    if not isinstance(item, Tensor | np.ndarray) or item.ndim not in (2, 3):
        raise TypeError(
            "An image must be a path, a PIL image or pixels [channel, height, width], not "
            f"{repr(item)[:60]}."
        )
    if isinstance(item, np.ndarray):
        return item
    return (item.float() if item.is_floating_point() else item).numpy(force=True)

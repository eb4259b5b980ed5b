"""Each pixel's colour, as one of the eleven basic colour terms of English that Broden uses."""

from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image
from tqdm.auto import trange

from compolens.neurons.concepts.atoms import Builder, Layer
from compolens.neurons.concepts.source import Source
from compolens.vision import pictures

COLORS = "black grey white brown pink red orange yellow green blue purple"


def read(source: Source, images: Any, progress: bool) -> Source:
    """See `Concepts.with_colors`."""
    count, frames = len(source.atoms.segments), source.frames
    if len(source.position) != 2:
        raise ValueError("Colours need concepts [sample, height, width]. Add them before pooled().")
    images = source.images if images is None else images
    if images is None or len(images) != count:
        raise ValueError(f"Pass the concepts' {count} images, as with_colors(images=...).")
    images, names = getattr(images, "files", images), [f"color:{c}" for c in COLORS.split()]
    builder, table = Builder(len(names)), {index: index for index in range(len(names))}
    for index in trange(count, desc="Naming colours", disable=not progress, leave=False):
        if pictures.is_normalized(item := images[index]):
            raise ValueError(
                f"Image {index} is normalized, so its colours are lost. Pass paths, PIL images, "
                "or pixels as uint8 or from 0 to 1."
            )
        box, turned = (frames.boxes[index], frames.turned[index]) if frames else (pictures.WHOLE, 0)
        whole = pictures.picture(item, box, turned=bool(turned))
        small = whole.resize((source.position[1], source.position[0]), Image.Resampling.BOX)
        builder.add([Layer.of_table(color_terms(small).reshape(1, -1), table, str)])
    return Source(names, source.position, builder.finish())


def color_terms(image: Image.Image) -> Int[np.ndarray, "row column"]:
    """Each pixel's index in `COLORS`, by ranges of hue, saturation and value."""
    hue, saturation, value = np.moveaxis(np.asarray(image.convert("HSV")) / 255, 2, 0)
    hue = 360 * hue
    colorless, reddish = (saturation < 0.15) | (saturation * value < 0.08), (hue < 14) | (hue > 340)
    first_that_holds = [
        (value < 0.15) | (colorless & (value < 0.2)),
        colorless & (value < 0.82),
        colorless,
        ((hue >= 14) & (hue < 50) & ((value < 0.68) | ((saturation < 0.4) & (value < 0.85))))
        | (reddish & (saturation < 0.5) & (value < 0.6)),
        (reddish & (saturation < 0.5)) | ((hue > 305) & (hue <= 340) & (value > 0.65)),
        reddish,
        hue < 43,
        (hue < 70) & (value >= 0.6),
        hue < 172,
        hue < 258,
    ]
    return np.select(first_that_holds, range(len(first_that_holds)), len(first_that_holds))

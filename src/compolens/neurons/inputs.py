"""The data that a model gets beside the concepts: batches, or images that need preprocessing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compolens.core.data.batches import is_text
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.options import require_same_samples
from compolens.vision import pictures
from compolens.vision.images import Frames, Framing, ImageFiles, Preprocess, opened

_SAME_CROP = 0.01  # as a share of an image's side


def with_images(
    model: Any, data: Any, concepts: Concepts, preprocess: Callable[[Any], Any] | None
) -> tuple[Any, Concepts]:
    """Paths and PIL images as the model's inputs, and the concepts with the crop of those."""
    if not isinstance(concepts, Concepts):
        return data, concepts
    source = concepts._source
    if not pictures.are_raw(data):
        if is_text(data) and len(source.position) == 2:
            raise FileNotFoundError(f"{data[0][:200]!r} is not an image file. Check the path.")
        if preprocess is not None:
            raise ValueError("preprocess= is for a list of paths or PIL images. Leave it out.")
        return data, concepts
    require_same_samples("data", data, concepts.shape[0])
    _require_same_order(data, source.images.files if source.images else [])
    known = source.frames
    given = preprocess or (known.preprocess if known else getattr(model, "preprocess", None))
    if given is None:
        raise ValueError(
            "These images need preprocessing. Pass preprocess=, which turns a PIL image into the "
            "model's input: a torchvision transform, or a Hugging Face image processor."
        )
    transform = Preprocess(given)
    if known and preprocess is None:
        return known.images(data), concepts
    frames = _frames(data, transform, known)
    if source.position and frames:
        if known and np.abs(frames.boxes - known.boxes).max() > _SAME_CROP:
            raise ValueError(
                "preprocess= crops the images otherwise than the concepts' masks were cropped. "
                "Build the concepts with the same preprocess."
            )
        if not known and np.abs(frames.boxes - pictures.WHOLE).max() > _SAME_CROP:
            raise ValueError(
                "The preprocessing crops the images, so masks of whole images would be out of "
                "place. Build the concepts with Concepts.from_folders, or with "
                "from_label_maps(..., preprocess=). If the masks are cropped already, pass the "
                "preprocessed images as a tensor or a dataset."
            )
    if not frames:
        return ImageFiles(data, transform), concepts
    return frames.images(data), concepts._of(replace(source, frames=frames), concepts._neighbors)


def _frames(images: Any, preprocess: Preprocess, known: Frames | None) -> Frames | None:
    """The images' crops, unless the preprocessing does more than crop."""
    turned, sizes = known.turned.tolist() if known else [False] * len(images), []
    for item, turn in zip(images, turned, strict=True):
        with opened(item, turned=turn) as image:
            sizes.append((image.height, image.width))
    with suppress(ValueError):
        return Framing(preprocess, None).frames(sizes, turned)
    return None


def _require_same_order(given: Any, own: list[Any]) -> None:
    stems, wanted = ([Path(f).stem for f in fs if isinstance(f, str | Path)] for fs in (given, own))
    if stems != wanted and sorted(stems) == sorted(wanted):
        index = next(i for i, (a, b) in enumerate(zip(stems, wanted, strict=True)) if a != b)
        raise ValueError(
            f"The data is in another order than the concepts: sample {index} is {stems[index]!r}, "
            f"and not {wanted[index]!r}. Pass concepts.images."
        )

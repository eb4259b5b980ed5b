"""Preprocessing images, and giving their masks the same resize and crop."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from compolens.core.data.batches import as_tensor
from compolens.core.runtime.seeds import fork_rng
from compolens.vision.depth import label_values, rgb
from compolens.vision.header import header_of
from compolens.vision.orientation import Size, other_way

Edges = tuple[float, float]


def read_label_image(file: Path, *, channels: int) -> Int[np.ndarray, "row column"]:
    """Each pixel's label: its grey value, or `R + 256 * G + 65536 * B` over so many channels."""
    with opened(file) as image:
        labels = packed(label_values(image, colors=True)[..., :channels])
        require_unhidden(labels[transparent(image)].any(), file)
    return labels


def transparent(image: Image.Image) -> Bool[np.ndarray, "row column"]:
    """The pixels whose colour no viewer shows."""
    if image.mode not in ("LA", "RGBA", "P", "PA"):
        return np.zeros(image.size[::-1], bool)
    return np.asarray(image.convert("RGBA").getchannel("A")) == 0


def require_unhidden(hidden: Any, name: Any) -> None:
    """An eraser leaves the colour under a pixel, but an overlay's background is transparent too."""
    if hidden:
        raise ValueError(
            f"{name} has fully transparent pixels that hold the value of a class. If they are of "
            "that class, remove the transparency. If they are unlabelled, give them a value that "
            "stands for no concept."
        )


def packed(values: Int[np.ndarray, "... channel"]) -> Int[np.ndarray, "..."]:
    """One number for each colour."""
    return values @ 256 ** np.arange(values.shape[-1], dtype=np.int32)


class Preprocess:
    """A transform or Hugging Face image processor, as a function from any image to a tensor."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        if not callable(transform):
            raise TypeError(
                "preprocess must turn a PIL image into the model's input, as model.preprocess or "
                f"a torchvision transform does, but it is a {type(transform).__name__}."
            )
        self._transform: Any = getattr(transform, "_transform", transform)

    def __call__(self, image: Image.Image) -> Float[Tensor, "channel height width"]:
        """The model's input for one image."""
        result = self._transform(rgb(image))
        if isinstance(result, Mapping):
            result = result["pixel_values"][0]
        if isinstance(result, Image.Image):
            raise TypeError("preprocess must end in a tensor. Add ToTensor() to it.")
        return as_tensor(result)

    def __repr__(self) -> str:
        return f"Preprocess({self._transform!r})"


@contextmanager
def opened(item: Any, *, turned: bool = False) -> Iterator[Image.Image]:
    """A PIL image as it is, or the one in a file. For `turned`, see `orientation.other_way`."""
    if isinstance(item, Image.Image):
        header_of(item)
        yield other_way(item) if turned else item
        return
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a sideways one.
    with (file := Path(item).expanduser()).open("rb") as stream:
        try:
            image = Image.open(stream)
            header_of(image, file)
            yield other_way(image) if turned else image
        except Image.UnidentifiedImageError as error:
            raise OSError(
                f"Cannot read {item}: it is damaged, or of a kind that Pillow lacks, such as a "
                "TIFF of 64 bits. Copy it again, or save it as a PNG."
            ) from error
        except OSError as error:
            raise OSError(f"Cannot read {item}: {error}. Copy it again.") from error


class ImageFiles(Dataset[Tensor]):
    """Preprocessed images, from files or PIL images, read when they are asked for.

    Those whose index is in `turned` were annotated the other way up from how Pillow reads them.
    """

    def __init__(
        self, files: Sequence[Any], preprocess: Preprocess, turned: Collection[int] = ()
    ) -> None:
        self.files, self._preprocess, self._turned = list(files), preprocess, set(turned)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Float[Tensor, "channel height width"]:
        with opened(self.files[index], turned=int(index) % len(self) in self._turned) as image:
            return self._preprocess(image)


@dataclass(frozen=True, eq=False)
class Frames:
    """The part of each image that a preprocessing keeps.

    Attributes:
        boxes: Left, top, right and bottom, as shares of the image.
        turned: Whether it was annotated the other way up from how Pillow reads it.
    """

    preprocess: Preprocess
    boxes: Float[np.ndarray, "sample 4"]
    turned: Bool[np.ndarray, " sample"]

    def images(self, files: Sequence[Any]) -> ImageFiles:
        """The model's inputs for these files or PIL images."""
        return ImageFiles(files, self.preprocess, np.flatnonzero(self.turned).tolist())


class Framing:
    """Gives label maps the resize and crop that a preprocessing gives to images.

    The crop is measured by preprocessing grey gradients, so any library's transform works.

    Attributes:
        size: The size of the masks that it makes: by default half that of the model's input.
    """

    def __init__(self, preprocess: Preprocess, size: int | Size | None) -> None:
        self._preprocess = preprocess
        self._edges: dict[Size, tuple[Edges, Edges]] = {}
        ramp = np.add.outer(np.arange(96), np.arange(144))
        with fork_rng(0):
            first, *others = (self._apply(ramp) for _ in range(16))
            tall = self._apply(ramp.T)
        if any(not np.array_equal(first, other) for other in others) or first.shape != tall.shape:
            raise ValueError(
                "preprocess must give one size for all images and must not be random, or masks "
                "cannot be aligned with it. Use the evaluation transform (resize, centre crop)."
            )
        self._black, self._white = (self._apply(np.full((96, 144), v)).mean() for v in (0, 255))
        halved = (max(first.shape[0] // 2, 1), max(first.shape[1] // 2, 1))
        self.size: Size = (size, size) if isinstance(size, int) else size or halved
        if len(self.size) != 2 or min(self.size) < 1:
            raise ValueError(f"size must be a positive number or (height, width), not {size!r}.")

    def __call__(
        self, labels: Int[np.ndarray, "row column"], image: Size | None = None
    ) -> Int[np.ndarray, "height width"]:
        """The label under each output pixel's centre. `labels` covers a whole `image`."""
        picks, edges = [], self._edges_of(image or labels.shape)
        for (start, end), count, stored in zip(edges, self.size, labels.shape, strict=True):
            centres = start + (end - start) * (np.arange(count) + 0.5) / count
            picks.append(np.clip((centres * stored + 1e-6).astype(np.intp), 0, stored - 1))
        return labels[np.ix_(*picks)]

    def frames(self, images: Sequence[Size], turned: Sequence[bool] | None = None) -> Frames:
        """The crop of images of these sizes."""
        edges = np.array([self._edges_of(image) for image in images], np.float32)
        boxes = edges[:, ::-1].transpose(0, 2, 1).reshape(-1, 4).clip(0, 1)
        return Frames(self._preprocess, boxes, np.array(turned or [False] * len(images)))

    def _edges_of(self, image: Size) -> tuple[Edges, Edges]:
        if image not in self._edges:
            self._edges[image] = (self._measure(image, 0), self._measure(image, 1))
        return self._edges[image]

    def _apply(self, grey: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "height width"]:
        image = Image.fromarray(np.ascontiguousarray(np.rint(grey), np.uint8))
        return self._preprocess(image)[0].double().numpy()

    def _measure(self, image: Size, axis: int) -> Edges:
        """Where the output starts and ends along one axis, as shares of the image."""
        length = image[axis]
        ramp = np.expand_dims(255 * (np.arange(length) + 0.5) / length, 1 - axis)
        output = self._apply(np.broadcast_to(ramp, image))
        seen = np.moveaxis((output - self._black) / (self._white - self._black), axis, 0)
        centres = (np.arange(len(seen)) + 0.5) / len(seen)
        inner = slice(len(seen) // 8, len(seen) - len(seen) // 8)  # resizing distorts the border
        slope, start = np.polyfit(centres[inner], seen[inner].mean(1), 1)
        if not np.abs(seen - (start + slope * centres)[:, None]).max() < 0.02 + 1 / length:
            raise ValueError(
                "preprocess does more than resize, crop and normalize (it may pad, rotate or "
                "recolour), so masks cannot be aligned with it. Transform the masks yourself, "
                "and use Concepts.from_masks or from_label_maps."
            )
        pixels = np.array([start, start + slope]) * length
        pixels = np.where(np.abs(pixels - pixels.round()) < 0.25, pixels.round(), pixels)
        return float(pixels[0] / length), float(pixels[1] / length)

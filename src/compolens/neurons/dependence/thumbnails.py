"""Images that are nearly the same.

In the activations, a video that has a class to itself is like any tight class. Its pixels tell.
"""

from typing import Any

import numpy as np
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.core.data.batches import leaves
from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence.cells import Cells
from compolens.neurons.dependence.clumps import Vectors
from compolens.neurons.dependence.pairs import agreement, closest, joined, projection
from compolens.neurons.dependence.splits import Groups

_SIDE = 16  # pixels
_STILL, _MOVING = 0.95, 0.85  # cosines of two frames: pixel by pixel, and blurred
_STEP = 0.1  # of the squared distance between images with equal concepts
_BLANK = 0.2  # the median pixel's distance from the median, as a share of the pixels' deviation
_FLAT = 1e-3  # the norm of rounding errors


class Thumbnails:
    """A few numbers from each input image: of some of its pixels, and of a blurred copy."""

    def __init__(self, concepts: Concepts) -> None:
        self._concepts, self._parts = concepts, list[tuple[np.ndarray, ...]]()

    def add(self, batch: Any, samples: Int[np.ndarray, " sample"]) -> None:
        """Keep those of a batch, if it has images, and no masks that tell them apart."""
        found = [x for x in leaves(batch) if _holds_images(x, len(samples))]
        if found and len(self._concepts.shape) < 3:
            x = found[0].detach().float()
            small = F.interpolate(x, 2 * _SIDE), F.adaptive_avg_pool2d(x, _SIDE)
            sharp, blurred = (own.cpu().double().nan_to_num(0, 0, 0).flatten(2) for own in small)
            self._parts.append((samples, _sketch(sharp), _sketch(blurred), _is_scene(blurred)))

    def groups(self, processes: ProcessGroup) -> Groups | None:
        """Of all processes' images, if each sample has one."""
        parts = [part for own in processes.gather(self._parts) for part in own]
        if sum(len(part[0]) for part in parts) != self._concepts.shape[0]:
            return None
        samples, *sketches, scenes = map(np.concatenate, zip(*parts, strict=True))
        sharp, blurred = (_directions(own[np.argsort(samples)]) for own in sketches)
        cells = Cells(present := self._concepts._atoms.positions() > 0)
        pairs, videos = closest(sharp, _STILL, present)[0], False
        if scenes.mean() > 0.5:  # sprites at all places form chains too
            similar, cosines = closest(blurred, _MOVING, present)
            # Blurring also hides the noise around a class's pattern. But that has no small steps.
            usual = 1 - (blurred * (cells.members.T @ cells.means(blurred))).sum(1)
            steps = similar[:, 1 - cosines < _STEP * usual[similar].min(0)]
            if videos := 2 * len(np.union1d(pairs, steps)) > len(samples):
                pairs = np.hstack([pairs, similar])
        _, alike = agreement(present[pairs[0]], present[pairs[1]], pairs.shape[1])
        return joined(blurred, [], pairs[:, alike], 0 if videos else _MOVING, cut_at=0)


def _holds_images(x: Any, count: int) -> bool:
    shape = x.shape if isinstance(x, Tensor) and x.ndim == 4 else (0, 0)
    return shape[0] == count and shape[1] in (1, 3) and min(shape[2:]) >= _SIDE


def _is_scene(x: Float[Tensor, "sample channel pixel"]) -> Bool[np.ndarray, " sample"]:
    """Whether it has no blank background."""
    apart = (x - x.median(2, keepdim=True).values).norm(dim=1)
    return (apart.median(1).values > _BLANK * apart.square().mean(1).sqrt()).numpy()


def _sketch(x: Float[Tensor, "sample channel pixel"]) -> Vectors:
    """Without the mean colour, which a class may share."""
    pixels = (x - x.mean(2, keepdim=True)).flatten(1).numpy()
    return pixels @ projection(pixels.shape[1])


def _directions(sketches: Vectors) -> Vectors:
    centred = sketches - sketches.mean(0)
    return (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(_FLAT)).astype(np.float32)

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
_STILL, _MOVING = 0.95, 0.8  # cosines of two frames: pixel by pixel, and blurred
_STEP = 0.1  # of the squared distance between images with equal concepts
# A share of the pixels, and how near a colour they are: the corner's, or the median.
_BLANK = (0.25, 0.15), (0.5, 0.45)
_SMOOTH = 0.5  # the share of the variance that blurring leaves
_FLAT = 1e-3  # the norm of rounding errors

Pixels = Float[Tensor, "sample channel pixel"]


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
            self._parts.append(
                (samples, _sketch(sharp), _sketch(blurred), _is_scene(sharp, blurred))
            )

    def groups(self, processes: ProcessGroup) -> Groups | None:
        """Of all processes' images, if each sample has one."""
        parts = [part for own in processes.gather(self._parts) for part in own]
        if sum(len(part[0]) for part in parts) != self._concepts.shape[0]:
            return None
        samples, *sketches, scenes = map(np.concatenate, zip(*parts, strict=True))
        sharp, blurred = (_directions(own[np.argsort(samples)]) for own in sketches)
        present, scenes = self._concepts._atoms.positions() > 0, scenes.mean() > 0.5
        # Sprites at all places form chains too, and blurring hides the noise around a pattern.
        pairs, cosines = closest(*(blurred, _MOVING) if scenes else (sharp, _STILL), present)
        cells, least = Cells(present), _MOVING if scenes else _STILL
        usual = 1 - (blurred * (cells.members.T @ cells.means(blurred))).sum(1)
        steps = pairs[:, 1 - cosines < _STEP * usual[pairs].min(0)]
        if scenes and 2 * len(np.unique(steps)) > len(samples):
            least = 0  # a moving camera leaves a video's ends unlike
        _, alike = agreement(present[pairs[0]], present[pairs[1]], pairs.shape[1])
        return joined(blurred, [], pairs[:, alike], least, cut_at=0)


def _holds_images(x: Any, count: int) -> bool:
    shape = x.shape if isinstance(x, Tensor) and x.ndim == 4 else (0, 0)
    return shape[0] == count and shape[1] in (1, 3) and min(shape[2:]) >= _SIDE


def _is_scene(sharp: Pixels, blurred: Pixels) -> Bool[np.ndarray, " sample"]:
    """Whether it is smooth like a photograph, and has no blank background."""
    scene = blurred.var(2).sum(1) > _SMOOTH * sharp.var(2).sum(1)
    colours = blurred[..., :1], blurred.median(2, keepdim=True).values
    for colour, (share, near) in zip(colours, _BLANK, strict=True):
        apart = (blurred - colour).norm(dim=1)
        scene &= apart.quantile(share, 1) > near * apart.square().mean(1).sqrt()
    return scene.numpy()


def _sketch(x: Pixels) -> Vectors:
    """Without the mean colour, which a class may share."""
    pixels = (x - x.mean(2, keepdim=True)).flatten(1).numpy()
    return pixels @ projection(pixels.shape[1])


def _directions(sketches: Vectors) -> Vectors:
    centred = sketches - sketches.mean(0)
    return (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(_FLAT)).astype(np.float32)

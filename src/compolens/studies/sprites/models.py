"""The decoders of the sprites study: one for each sprite, or one for the whole scene."""

import bisect
import math
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.studies.common.networks import mlp
from compolens.support.model import CompositionalModel
from compolens.tasks import sprites

Latents = Float[Tensor, "batch *sprite 5"]

_SIDES = 12


def build(head: str, composition: str | None, size: int, parameters: int) -> nn.Module:
    """The widest model within this many parameters. With no composition, it is monolithic."""
    alpha = composition == "alpha"
    decoder = partial(_HEADS[head], 1 if composition else 2, size, 4 if alpha else 3)
    copies = 2 if composition and not alpha else 1  # with alpha, both sprites use one decoder
    with torch.device("meta"):
        width = bisect.bisect(range(1, 1024), parameters, key=lambda w: copies * count(decoder(w)))
    if composition is None:
        return decoder(width)
    parts = [decoder(width) for _ in range(copies)] * (2 // copies)
    return CompositionalModel(parts, compose=sprites.COMPOSITIONS[composition])


def count(model: nn.Module) -> int:
    """The number of parameters. Shared ones count once."""
    return sum(parameter.numel() for parameter in model.parameters())


class _Polygon(nn.Module):
    """Paints one convex polygon in one colour, as in Deng et al. (2020), arXiv 1909.05736."""

    directions: Tensor
    heights: Tensor

    def __init__(self, count: int, size: int, channels: int, width: int) -> None:
        super().__init__()
        self._size, self._gain, outputs = size, 64 / width, 2 + _SIDES + channels
        self.standardize = _Standardized(2, 2, 2, 2, 4)
        self.mlp = mlp([5 * count, width, width, outputs])
        self.skip = nn.Linear(5 * count, outputs, bias=False)
        nn.init.zeros_(self.skip.weight)
        self.log_sharpness = nn.Parameter(torch.ones(()))
        angles = torch.arange(_SIDES) * math.tau / _SIDES
        centres = (torch.arange(size) + 0.5) / size
        pixels = torch.stack(torch.meshgrid(centres, centres, indexing="ij")).flatten(1) * 2 - 1
        self.register_buffer("directions", torch.stack([angles.cos(), angles.sin()]))
        self.register_buffer("heights", self.directions.T @ pixels)

    def forward(self, latents: Latents) -> sprites.Images:
        z = self.standardize(latents)
        x = self._gain * self.mlp(z) + self.skip(z)
        centre, sides, color = x.tensor_split([2, 2 + _SIDES], 1)
        edges = 0.5 * centre @ self.directions + 0.03 * sides + 0.2
        outside = (self.heights - edges[..., None]).amax(1, keepdim=True)
        mask = (-self.log_sharpness.exp() * outside).sigmoid()
        return (mask * (0.3 * color[..., None] + 0.5)).unflatten(2, (self._size, self._size))


class _Pixels(nn.Module):
    """Paints a mask of free pixels in one colour, for each sprite that it is given."""

    def __init__(self, count: int, size: int, channels: int, width: int) -> None:
        super().__init__()
        self._count, self._size = count, size
        self.standardize = _Standardized(8, 8, 2, 2, 4)
        self.mlp = mlp([5 * count, width, width, width, count * (size**2 + channels)])

    def forward(self, latents: Latents) -> sprites.Images:
        x = self.mlp(self.standardize(latents)).unflatten(1, (self._count, -1))
        masks, colors = x.tensor_split([self._size**2], 2)
        return ((colors + 0.5).mT @ (masks - 3).sigmoid()).unflatten(2, (self._size, self._size))


def _published(count: int, size: int, channels: int, width: int) -> nn.Module:
    """An MLP, and convolutions that double 4 by 4 maps until the image is whole."""
    maps = 32 * count
    dense = mlp([5 * count, width, width, width, 16 * maps], nn.ELU)
    layers = [nn.Flatten(), dense, nn.Unflatten(1, (maps, 4, 4))]
    for after in [maps] * (size.bit_length() - 4) + [channels]:
        layers += [nn.ELU(), nn.Upsample(scale_factor=2, mode="bilinear")]
        layers += [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(maps, after, 2)]
    return nn.Sequential(*layers)


class _Standardized(nn.Module):
    """Centres each latent, and gives it a range of this length."""

    centre: Tensor
    gain: Tensor

    def __init__(self, *lengths: float) -> None:
        super().__init__()
        low, high = torch.tensor(sprites.LOW), torch.tensor(sprites.HIGH)
        self.register_buffer("centre", (low + high) / 2)
        self.register_buffer("gain", torch.tensor(lengths) / (high - low))

    def forward(self, latents: Latents) -> Float[Tensor, "batch latent"]:
        return ((latents - self.centre) * self.gain).flatten(1)


_HEADS = {"polygon": _Polygon, "pixels": _Pixels, "published": _published}

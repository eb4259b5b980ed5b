"""A model's norm as a plain function, which can run on other inputs without firing its hooks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

Vectors = Float[Tensor, "*token width"]

_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_LARGE = 64.0  # beside which any epsilon vanishes
_SMALL = 2.0**-9  # whose square is near the usual ones


@dataclass(frozen=True, eq=False)
class Norm:
    """`module(x)` is `gain * standardized(x)`, plus a constant.

    Attributes:
        centres: Whether it subtracts the mean, as a layer norm does.
        epsilon: `None` if it does not divide, as in a ViT's layer scale.
    """

    module: nn.Module
    gain: Float[Tensor, " width"]
    centres: bool
    epsilon: float | None

    @classmethod
    def of(cls, module: nn.Module, like: Vectors) -> "Norm":
        """From what it does to five vectors, since libraries store their gains in many ways."""
        ones = like.new_ones(like.shape[-1])
        signs = 1 - 2 * (ones.cumsum(0, dtype=torch.int64) % 2).to(ones)
        probes = _LARGE * torch.stack([0 * ones, ones, signs, 2 * signs, _SMALL / _LARGE * signs])
        found = precise(module.forward(probes[None]))[0]
        level, once, twice, small = found[1:] - found[0]
        centres, divides = (bool(x.norm() < 0.5 * once.norm()) for x in (level, twice - once))
        known = (getattr(part, name, None) for part in module.modules() for name in _EPSILONS)
        measured = _SMALL**2 * float((once.norm() / small.norm()).square() - 1)  # OLMo stores none
        epsilon = next((e for e in known if isinstance(e, float)), measured) if divides else None
        plain = cls(module, ones, centres, epsilon)
        return cls(module, once / plain.standardized(precise(probes[2])), centres, epsilon)

    def centred(self, x: Vectors) -> Vectors:
        """Without its mean, if the norm subtracts that."""
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale(self, x: Vectors) -> Float[Tensor, "*token 1"]:
        """What the norm multiplies this input by."""
        if self.epsilon is None:
            return torch.ones_like(x[..., :1])
        return (self.centred(x).square().mean(-1, keepdim=True) + self.epsilon).rsqrt()

    def standardized(self, x: Vectors) -> Vectors:
        """Centred and scaled."""
        if self.centres and self.epsilon is not None:
            return F.layer_norm(x, x.shape[-1:], eps=self.epsilon)
        return self.centred(x) * self.scale(x)


def precise(x: Tensor) -> Tensor:
    """In float32 or better."""
    return x.to(torch.promote_types(x.dtype, torch.float32))

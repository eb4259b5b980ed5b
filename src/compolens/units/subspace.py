"""A few directions at one site, and setting an activation's coordinates along them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.precision import full_precision
from compolens.units.patch import Activation, UnitValues, patch


@dataclass(frozen=True)
class Subspace:
    """Coordinates are `readout @ (x - mean)`. Adding `directions[i]` to `x` raises the ith by 1.

    Attributes:
        shape: Of one token's activation, such as `(width,)` or `(head, head_width)`.
        reach: The norm beyond which an activation is left alone, if there is one.
    """

    shape: tuple[int, ...]
    mean: Float[Tensor, " width"]
    readout: Float[Tensor, "rank width"]
    directions: Float[Tensor, "rank width"]
    reach: float | None = None

    @property
    def rank(self) -> int:
        """The number of directions."""
        return len(self.readout)

    def like(self, x: Activation) -> "Subspace":
        """On the activation's device, in float32 or better."""
        to = {"device": x.device, "dtype": torch.promote_types(x.dtype, torch.float32)}
        moved = {name: getattr(self, name).to(**to) for name in ("mean", "readout", "directions")}
        return replace(self, **moved)

    def set(
        self, x: Activation, target: Float[Tensor, "... rank"] | None = None, gate: Any = None
    ) -> Activation:
        """The activation with its coordinates set to `target`. Without one they are erased."""
        return patch(x, target, gate, self)

    def read(self, x: Activation) -> Float[Tensor, "batch *position rank"]:
        """Where each token lies in the subspace."""
        with full_precision(x):
            flat = x.flatten(-len(self.shape)).to(self.readout)
            return F.linear(flat, self.readout, self._offset)

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        """The activation, moved along the directions alone."""
        flat = x.reshape(-1, self.readout.shape[1]).to(self.readout.dtype)
        change = (new - old).view(len(flat), self.rank)
        if self.reach is not None:
            change = change * (flat.detach().norm(dim=1, keepdim=True) <= self.reach)
        with full_precision(x):
            return torch.addmm(flat, change, self.directions).view(x.shape).to(x.dtype)

    @cached_property
    def _offset(self) -> Float[Tensor, " rank"]:
        return -self.readout @ self.mean

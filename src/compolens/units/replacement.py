"""What an activation is changed to: zero, a mean, a source's values, or a projection."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.units.patch import Activation, patch
from compolens.units.positions import Mask
from compolens.units.subspace import Subspace


@dataclass(frozen=True)
class Replacement:
    """New values for each token's activation, or for its coordinates in a subspace.

    Attributes:
        shape: Of one token's activation, such as `(width,)` or `(head, head_width)`.
        values: One vector for all tokens, such as a mean, or one by `[batch, position]`, where an
            axis of size 1 serves all. `None` stands for zero.
        subspace: If given, only the coordinates along it are set, and the rest is kept.
        given: For values from a source, the positions at which it has one.
    """

    shape: tuple[int, ...]
    values: Float[Tensor, "... size"] | None = None
    subspace: Subspace | None = None
    given: Mask | None = None

    @classmethod
    def projection(
        cls, subspace: Subspace, values: Tensor | None = None, given: Mask | None = None
    ) -> "Replacement":
        """Set the coordinates along a subspace. With no values, this erases it."""
        return cls(subspace.shape, values, subspace, given)

    @property
    def rank(self) -> int:
        """The number of directions that it changes."""
        return self.subspace.rank if self.subspace else torch.Size(self.shape).numel()

    def like(self, x: Activation) -> "Replacement":
        """On the activation's device, in float32 or better."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        values = None if self.values is None else self.values.to(x.device, dtype)
        return replace(self, values=values, subspace=self.subspace and self.subspace.like(x))

    def apply(
        self, x: Activation, values: Float[Tensor, "... size"] | None, where: Tensor | None
    ) -> Activation:
        """Replaced `where` it is true. `values` is the part of its own that these tokens meet."""
        if self.subspace:
            gate = None if where is None else where.flatten(-len(self.shape))
            return patch(x, values, gate, self.subspace)
        return patch(x, None if values is None else values.unflatten(-1, self.shape), where)

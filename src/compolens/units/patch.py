"""What units are, and the one function that replaces their values."""

from typing import Protocol

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

Activation = Float[Tensor, "batch ..."]
UnitValues = Float[Tensor, "batch ... unit"]


class Units(Protocol):
    """How to read some values from an activation, and how to write others back."""

    def read(self, x: Activation) -> UnitValues:
        """Their values."""

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        """The activation in which they are `new`, where they were `old`."""


class _Entries:
    """Each entry of an activation is a unit."""

    def read(self, x: Activation) -> UnitValues:
        return x

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        return new.to(x.dtype)


ENTRIES = _Entries()


def patch(
    x: Activation,
    baseline: Float[Tensor, "..."] | None = None,
    gate: Shaped[Tensor, "..."] | None = None,
    units: Units = ENTRIES,
) -> Activation:
    """Move the units' values toward a baseline, as far as the gate is open.

    Args:
        x: The activation.
        baseline: A mean or a source's values; by default zero. It broadcasts to the units' values.
        gate: From 0 to 1, or bool; by default open. It broadcasts alike.
        units: By default the activation's entries.
    """
    old = units.read(x)
    baseline = old.new_zeros(()) if baseline is None else baseline.to(old.device)
    if gate is None:
        new = baseline.to(old.dtype).expand_as(old).clone()
    elif gate.dtype == torch.bool:
        new = torch.where(gate.to(old.device), baseline.to(old.dtype), old)
    else:
        precise = torch.promote_types(old.dtype, torch.float32)
        new = torch.lerp(old.to(precise), baseline.to(precise), gate.to(old.device, precise))
    return units.write(x, old, new)

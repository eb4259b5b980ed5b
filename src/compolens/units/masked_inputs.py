"""What the masked entries of an attention layer's output projection are given, as units."""

from dataclasses import dataclass
from functools import partial

import torch

from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.layouts import stores_input_first
from compolens.hosts.weights.naming import Weight
from compolens.hosts.weights.neuron_layers import is_linear
from compolens.units.patch import Activation, UnitValues
from compolens.units.taps import Tap, bridge_around


@dataclass(frozen=True)
class MaskedInputs:
    """A mask acts as if its entries were given zeros. Other values go through them to the output.

    This holds for any mask, also for the soft ones of a search.

    Attributes:
        weight: The projection's.
        tap: Where its output passes.
        heads: The number of heads that the output keeps apart; 1 if it is their sum.
        scale: What the host multiplies that output by.
    """

    weight: Weight
    tap: Tap
    heads: int = 1
    scale: float = 1.0

    @property
    def key(self) -> str:
        """Tells it from the others of a model."""
        return f"{self.weight.name} {self.tap.shape}"

    def read(self, x: Activation) -> UnitValues:
        """Zeros, which are the same for all rows."""
        width = self.weight.parameter.numel() * self.heads // x.shape[-1]
        return x.new_zeros(x.shape[1], width)

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        """The output, had the masked entries been given `new`."""
        removed = self.weight.merged(masked=False) - self.weight.merged()
        removed = (
            removed.flatten(0, -2) if stores_input_first(*self.weight.owners[0]) else removed.T
        )
        change = (new - old).to(removed).unflatten(-1, (self.heads, -1))
        added = torch.einsum("...hd,hdm->...hm", change, removed.unflatten(0, (self.heads, -1)))
        return x + self.scale * added.flatten(-2).to(x)


def masked_inputs(host: Host, weight: Weight, heads: int) -> list[MaskedInputs]:
    """One for each module that may give the projection's output.

    With `use_attn_result`, a bridge multiplies by the weight itself and skips the layer.
    """
    owner, attribute = weight.owners[0]
    if not (is_linear(owner) or attribute == "W_O"):
        raise ValueError(
            f"heads_at_mean needs a linear layer, but {weight.name!r} is held by a "
            f"{type(owner).__name__}. Leave it out, so that masked heads give zero."
        )
    tap = partial(Tap, weight.name, weight=weight, side="output", first=True)
    found, wrapper = [MaskedInputs(weight, tap(owner))], bridge_around(host, owner)
    for layer in host.modules() if wrapper else ():
        if dict(layer.named_children()).get("o") is wrapper:
            scale = getattr(layer, "_result_contribution_scale", 1.0)
            by_head = tap(layer.get_submodule("hook_result"), (-1, -1))
            found.append(MaskedInputs(weight, by_head, heads, scale))
    return found

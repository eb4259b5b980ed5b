"""Layers with peft's adapters. Their heads and neurons are those of the merged model."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.adapters.detect import is_a

_LORA_LAYERS = ("Linear", "Conv1d", "Conv2d", "Conv3d")
_QUANTIZED_LAYERS = ("Linear4bit", "Linear8bitLt", "TorchaoLoraLinear")


@dataclass(frozen=True)
class Adapter:
    """What peft has put around one layer.

    Attributes:
        layer: The module that the model calls in that layer's place.
        factors: The layers A and B and the scale of each LoRA that is in effect.
        unsupported: The name of its kind, if masks on weights cannot remove its units exactly.
    """

    layer: Any
    factors: list[tuple[Any, Any, float]]
    unsupported: str = ""

    @property
    def others(self) -> list[nn.Module]:
        """The layers A of the LoRAs that are switched off."""
        return [a for a in self.layer.lora_A.values() if all(a is not f[0] for f in self.factors)]

    def change(self, read: Callable[[nn.Module], Tensor]) -> Float[Tensor, "rows columns"] | float:
        """What merging would add to the layer's weight. `read` gives the weight of A or B."""
        total: Any = 0.0
        for *layers, scale in () if self.layer.disable_adapters else self.factors:
            a, b = map(read, layers)
            product = scale * b.flatten(1) @ a.flatten(1)
            total += product.T if getattr(self.layer, "fan_in_fan_out", False) else product
        return total


@dataclass(frozen=True)
class Adapters:
    """All of a model's.

    Attributes:
        around: The adapter of each layer that has one in effect.
        base_of: For each parameter of an adapter, the layer that it adapts.
        idle: Parameters that no run reads: those of other adapters, and spare copies of layers.
    """

    around: dict[nn.Module, Adapter]
    base_of: dict[nn.Parameter, nn.Module]
    idle: set[nn.Parameter]


def adapters_in(modules: Iterable[Any]) -> Adapters:
    """Look through a model's modules."""
    found = Adapters({}, {}, set())
    for module in modules if "peft" in sys.modules else ():
        if is_a(module, "peft", "BaseTunerLayer"):
            base, active = module.get_base_layer(), []
            for name, part in _parts(module):
                own = set(part.parameters() if isinstance(part, nn.Module) else [part])
                found.base_of.update(dict.fromkeys(own, base))
                if name in module.active_adapters and not (
                    module.disable_adapters or module.merged
                ):
                    active.append(name)
                else:
                    found.idle.update(own)
            # IA3 only scales the layer's inputs or outputs, so the layer's own weight is enough.
            if active and not is_a(module, "peft", "IA3Layer"):
                found.around[base] = _adapter(module, list(dict.fromkeys(active)))
        elif is_a(module, "peft", "ModulesToSaveWrapper"):
            copies = dict(module.modules_to_save)
            used = [] if module.disable_adapters else copies.keys() & set(module.active_adapters)
            spare = [copy for name, copy in copies.items() if name not in used]
            for copy in [*spare, module.original_module] if used else spare:
                found.idle.update(copy.parameters())
    return found


def _parts(layer: Any) -> Iterator[tuple[str, Any]]:
    for attribute in layer.adapter_layer_names:
        yield from getattr(layer, attribute).items()


def _adapter(layer: Any, active: list[str]) -> Adapter:
    method, kind = type(layer).__module__.split(".")[-2], type(layer).__name__
    if method != "lora" or kind not in (*_LORA_LAYERS, *_QUANTIZED_LAYERS):
        return Adapter(layer, [], f"{method} {kind}")
    for name in active:
        if name in layer.lora_variant:
            return Adapter(layer, [], type(layer.lora_variant[name]).__name__)
        if layer.lora_B[name].bias is not None:
            return Adapter(layer, [], "lora_bias")
    return Adapter(layer, [(layer.lora_A[n], layer.lora_B[n], layer.scaling[n]) for n in active])

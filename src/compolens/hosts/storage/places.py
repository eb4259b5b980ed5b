"""Where a model's tensors are kept, and how to get their values."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core.runtime.shards import exchanging, is_sharded
from compolens.core.runtime.torch_internals import FsdpGroup, fsdp_groups, own_tensors, version
from compolens.hosts.members import own_buffers, own_parameters
from compolens.hosts.storage import quantized

Place = tuple[nn.Module, str]  # a module, and the attribute of one of its tensors


class Storage:
    """The tensors of one model's modules.

    Attributes:
        offloaded: For each that accelerate loads only while its layer runs, its hook and its key.
        sharded: For each that FSDP2 has sharded, the parameter with this process's shard.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.offloaded = {
            (inner, name): (hook, f"{path}.{name}".lstrip("."))
            for module in modules
            for hook in _offloading_hooks(module)
            for path, inner in (module.named_modules() if hook.place_submodules else [("", module)])
            for name in [
                *own_parameters(inner),
                *(own_buffers(inner) if hook.offload_buffers else ()),
            ]
        }
        self._groups: list[FsdpGroup] = [
            group for module in modules if is_sharded(module) for group in fsdp_groups(module)
        ]
        self.sharded = {place: p for g in self._groups for place, p in g.parameters().items()}

    @cached_property
    def quantized(self) -> list[nn.Module]:
        """The layers that any library has quantized."""
        return list(filter(quantized.is_quantized, self.modules))

    @property
    def plain(self) -> bool:
        """Whether all tensors are ordinary ones in memory."""
        return not (self.offloaded or self.sharded or self.quantized)

    @property
    def device(self) -> torch.device | None:
        """Where the first layer runs that is offloaded or sharded, if any is."""
        devices = [hook.execution_device for hook, _ in self.offloaded.values()]
        return next(map(torch.device, [*devices, *(g.device for g in self._groups)]), None)

    @property
    def dtype(self) -> torch.dtype | None:
        """What FSDP's mixed precision computes in."""
        return next((group.dtype for group in self._groups if group.dtype), None)

    def places(self) -> dict[Tensor, Place]:
        """Of the parameters that the modules hold now."""
        return {p: (m, name) for m in self.modules for name, p in own_parameters(m).items()}

    def kind(self, place: Place) -> str:
        """`"offloaded"`, `"sharded"` or `"quantized"`; empty for an ordinary tensor."""
        if place in self.offloaded or place in self.sharded:
            return "offloaded" if place in self.offloaded else "sharded"
        return "quantized" if quantized.is_supported(_held(place)) else ""

    def shape(self, place: Place) -> torch.Size:
        """That of its values."""
        return quantized.shape(_held(place))

    def stand_in(self, place: Place) -> nn.Parameter:
        """One NaN, spread to the shape of its values on the device where its layer runs."""
        held = _held(place)
        device = self.offloaded[place][0].execution_device if place in self.offloaded else None
        device = self.device if place in self.sharded else held.device if device is None else device
        value = torch.full((), torch.nan, dtype=torch.float32, device=device)
        return nn.Parameter(value.expand(self.shape(place)), requires_grad=False)

    def values(self, place: Place) -> Tensor:
        """The whole tensor, as an ordinary one."""
        held = _held(place)
        if held.is_meta and place in self.offloaded:
            hook, key = self.offloaded[place]
            return hook.weights_map[key].detach().to(hook.execution_device, held.dtype)
        if place in self.sharded and hasattr(held, "full_tensor"):
            return self._gathered(place)
        if place in self.sharded:  # gathered for the moment, in memory that FSDP will free
            return held.detach().clone()
        return quantized.values(place[0], held) if quantized.is_supported(held) else held

    def contents(self, place: Place) -> Any:
        """What to hash. Offloading or sharding a model does not change it."""
        if place in self.sharded:
            return self._gathered(place)
        if place in self.offloaded:
            return self.values(place)
        return quantized.contents(place[0], _held(place))

    def signs(self, place: Place) -> tuple[int, int]:
        """What changes when its values do, as far as can be told without reading them."""
        if place in self.offloaded:
            return id(self.offloaded[place][0].weights_map), 0
        held = self.sharded[place] if place in self.sharded else _held(place)
        return id(held), version(held)

    def require_loaded(self, modules: Sequence[nn.Module]) -> None:
        """Refuse parameters that have no values, or that something other than FSDP2 has split."""
        for module in filter(own_tensors, modules):
            for name, parameter in own_parameters(module).items():
                if parameter.is_meta and (module, name) not in self.offloaded:
                    raise ValueError(
                        "The model's weights are on the meta device: not loaded, or remote. Load "
                        "them first: in nnsight, with dispatch=True or model.dispatch()."
                    )
                if hasattr(parameter, "full_tensor") and (module, name) not in self.sharded:
                    raise ValueError(
                        f"The weights of a {type(module).__name__} are split by tensor "
                        "parallelism, which is not supported. Shard the model with fully_shard."
                    )

    def require_supported(self) -> None:
        """Refuse quantized layers whose weights we can neither list nor read."""
        for layer in self.quantized:
            known = [n for n, p in own_parameters(layer).items() if quantized.is_supported(p)]
            if not known or any(self.kind((layer, name)) != "quantized" for name in known):
                raise ValueError(
                    f"The model has quantized weights (in a {type(layer).__name__}) whose heads "
                    "and neurons cannot be found. Quantize it with bitsandbytes or torchao, and "
                    "neither offload nor shard those layers; or use sites=."
                )

    def _gathered(self, place: Place) -> Tensor:
        with exchanging(self.modules) as exchange:
            assert exchange
            return exchange.whole(self.sharded[place])


def _held(place: Place) -> Any:
    module, name = place
    return nn.Module.__getattr__(module, name)


def _offloading_hooks(module: nn.Module) -> list[Any]:
    if (hook := vars(module).get("_hf_hook")) is None:
        return []
    return [own for own in getattr(hook, "hooks", [hook]) if getattr(own, "offload", False)]

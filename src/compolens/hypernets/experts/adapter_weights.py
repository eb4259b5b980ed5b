"""The weights of a peft model's LoRA adapters, laid out like those of the true modules."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from compolens.core import names
from compolens.core.data.codes import as_array
from compolens.hosts.adapters.detect import is_a

_MOST_ENTRIES = 2**27
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def lora_layers(model: Any) -> dict[str, Any]:
    """By the names that they had before peft. None for what is no model."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    layers = {n: m for n, m in modules if is_a(m, "peft", "BaseTunerLayer")}
    return {name.removeprefix("base_model.model."): layer for name, layer in layers.items()}


def laid_out(
    model: Any, true_modules: Any, chosen: names.Patterns | None
) -> tuple[Any, Any, list[str]]:
    """The adapters' changes and the true modules in one layout, and the layers left out."""
    layers = lora_layers(model) | lora_layers(true_modules)
    by_layer = isinstance(true_modules, Mapping) and all(
        isinstance(module, Mapping) for module in true_modules.values()
    )
    if by_layer:
        true_modules = {
            module: {_full_name(layers, str(key)): value for key, value in parts.items()}
            for module, parts in true_modules.items()
        }
    named = [key for parts in true_modules.values() for key in parts] if by_layer else list(layers)
    listing = f"This list: {names.brief(layers, 8)}"
    keys = names.select(list(layers), chosen, kind="layer", default=named, listing=listing)
    both = [learned := _changes(model, keys)]
    if lora_layers(true_modules):
        both.append(true_modules := _changes(true_modules, keys))
        by_layer = True
    elif not by_layer and len(keys) > 1:
        raise ValueError(
            f"The adapters change {len(keys)} layers: {names.brief(keys)}. Choose one with "
            "layers=, or give each true module as a dict from a layer's name to its weight."
        )
    shapes = {key: x.shape for own in both for parts in own.values() for key, x in parts.items()}
    shapes = {key: shapes[key] for key in keys}
    true = {k: _joined(k, v, shapes) for k, v in true_modules.items()} if by_layer else true_modules
    experts = {name: _joined(name, parts, shapes) for name, parts in learned.items()}
    return experts, true, [name for name in layers if name not in keys]


def _full_name(layers: Mapping[str, Any], key: str) -> str:
    key = key.removeprefix("base_model.model.").removesuffix(".weight")
    found = [key] if key in layers else [name for name in layers if name.endswith(f".{key}")]
    if len(found) != 1:
        raise ValueError(f"{key!r} must name one of the adapted layers: {names.brief(layers, 8)}.")
    return found[0]


def _changes(model: Any, keys: list[str]) -> dict[str, dict[str, np.ndarray]]:
    """What merging each adapter would add to each layer's weight."""
    for name, config in getattr(model, "peft_config", {}).items():
        if (
            str(start := getattr(config, "init_lora_weights", ""))
            .lower()
            .startswith(_CHANGE_THE_BASE)
        ):
            raise ValueError(
                f"The adapter {name!r} began as {start!r}, which changes the base weights too. "
                "Convert it to a plain LoRA with peft first."
            )
    layers, entries = lora_layers(model), 0
    found: dict[str, dict[str, np.ndarray]] = {}
    for key in filter(layers.__contains__, keys):
        if not is_a(layer := layers[key], "peft", "LoraLayer") or layer.lora_variant:
            raise ValueError(
                f"{key!r} needs plain LoRA adapters, not DoRA or another kind. Choose others with "
                "layers=, or pass the changes to the weights as arrays."
            )
        if any(p.is_meta or hasattr(p, "full_tensor") for p in layer.lora_A.parameters()):
            raise ValueError(f"The adapters of {key!r} are offloaded or sharded. Load them whole.")
        for adapter in layer.r:
            with torch.no_grad():
                change = layer.get_delta_weight(adapter)
            if (entries := entries + change.numel()) > _MOST_ENTRIES:
                raise ValueError(
                    f"The adapters change over {_MOST_ENTRIES:,} weights. Choose some with layers=."
                )
            found.setdefault(adapter, {})[key] = as_array(change, f"The adapter {adapter!r}")
    if not found:
        raise ValueError(f"One model has no adapter on {names.brief(keys)}. Choose other layers=.")
    return found


def _joined(name: Any, parts: Mapping[str, Any], shapes: Mapping[str, Any]) -> np.ndarray:
    """A layer that it leaves out is not changed."""
    arrays = []
    for key, shape in shapes.items():
        arrays.append(as_array(parts[key], repr(name)) if key in parts else np.zeros(shape))
        if arrays[-1].shape != shape:
            raise ValueError(
                f"{name!r} has shape {list(arrays[-1].shape)} at {key!r}, whose weight has "
                f"{list(shape)}. A torch Linear keeps its weight as [out, in]."
            )
    if len(set(shapes.values())) > 1:
        return np.concatenate([array.ravel() for array in arrays])
    return np.stack(arrays) if len(arrays) > 1 else arrays[0]

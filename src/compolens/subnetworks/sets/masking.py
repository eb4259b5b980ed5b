"""Making a model read its weights through binary masks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.core import names
from compolens.hosts.adapters.base import Host
from compolens.hosts.open_blocks import Block, opened
from compolens.hosts.weights.fingerprint import Fingerprint, fingerprint, warn_if_different
from compolens.hosts.weights.layouts import attention_weights
from compolens.hosts.weights.naming import Weight, layer_weights, refuse_alias
from compolens.subnetworks.selection.units import UnitMap, of_units
from compolens.units.gating import Gating, changing, gating_of

Mask = Bool[Tensor, "*shape"]
Masks = Mapping[str, Mask]

OTHER_MODEL = "the same mask may be a different subnetwork"


@contextmanager
def masked(
    host: Host,
    masks: Masks,
    found_on: Fingerprint | None,
    units: Mapping[str, UnitMap] | None = None,
    *,
    keep: bool,
    stored: bool = False,
) -> Iterator[None]:
    """A block in which only the entries inside the masks are kept, or only those outside.

    With `stored`, each weight is masked once, for callers who know that it will not change.
    """
    reads: dict[Weight, Callable[[Tensor], Tensor]] = {}
    weights = weights_for(host, masks, found_on)
    if units and any(weight.adapter for weight in weights.values()):
        # The units take in the adapters that are on now, which may not be those of back then.
        whole, masks = of_units(layer_weights(host), "mixed", dict(units)), dict(masks)
        layers = {weight.owners[0][0]: name for name, weight in weights.items()}
        for name, weight in whole.weights.items():
            if name not in masks and weight.adapts is not None:
                base = layers[weight.adapts]
                kept = whole.units[name].spread(units[base].touched(masks[base]))
                weights[name], masks[name] = weight, kept.expand(weight.parameter.shape)
    for name, weight in weights.items():
        if weight.kind:
            reads[weight] = _on_units(weight, masks[name], keep)
            continue
        reads[weight] = partial(_masked, masks[name].to(weight.parameter.device), keep)
        if stored:
            reads[weight] = partial(_always, reads[weight](weight.read()))
    first = next(iter(reads))
    block = Block(
        f"a subnetwork of {names.brief(masks, 2)} {'kept alone' if keep else 'removed'}",
        [weight.owners[0][0] for weight in reads],
        (list(masks), masks),
        in_effect=lambda: reads[first] in first.transforms,
    )
    with changing(host, reads), opened(block):
        yield


def weights_for(
    host: Host, masks: Mapping[str, Any], found_on: Fingerprint | None
) -> dict[str, Weight]:
    """The model's weights for these masks or shapes. Others are refused; another model warns."""
    available = layer_weights(host) if masks else {}
    for name, mask in masks.items():
        if name not in available:
            refuse_alias(available, name)
            raise ValueError(
                f"This mask is for another model or host: there is no weight {name!r} here. "
                f"Nearest names: {names.nearest(list(available), name)}."
            )
        if (own := tuple(getattr(mask, "shape", mask))) != (
            shape := available[name].parameter.shape
        ):
            raise ValueError(
                f"This mask is for another model: {name!r} has shape {tuple(shape)} here, but its "
                f"mask has shape {own}. Use the model that it was found on."
            )
    if found_on:
        warn_if_different(found_on, host, OTHER_MODEL)
    return {name: available[name] for name in masks}


def _masked(mask: Mask, keep: bool, weight: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    mask = mask.to(weight.device)
    return torch.where(mask, weight, 0) if keep else torch.where(mask, 0, weight)


def _on_units(weight: Weight, mask: Mask, keep: bool) -> Gating:
    """A mask of whole rows or columns, as gates on its layer's activations."""
    for axis in range(mask.ndim):
        first = mask.narrow(axis, 0, 1)
        if mask.stride(axis) == 0 or torch.equal(mask, first.expand_as(mask)):
            mask = first
    varying = [axis for axis, size in enumerate(mask.shape) if size > 1]
    kept = mask.flatten().repeat(1 if varying else len(weight.parameter))
    gates = (kept == keep).to(weight.parameter.device)
    return gating_of(weight, varying, lambda: gates)


def _always(value: Tensor, _: Tensor) -> Tensor:
    return value


def renaming(
    host: Host, masks: Masks, units: Mapping[str, UnitMap], found_on: Fingerprint | None
) -> tuple[dict[str, str], dict[str, str]] | None:
    """The names of these weights and of their groups of units here, if another host found them.

    A weight is recognized by its values. Of a head, the output projection is enough.
    """
    theirs = (found_on or {}).get("parameters", {})
    if not theirs.keys() >= masks.keys() or masks.keys() <= dict(host.named_parameters()).keys():
        return None
    available, by_value = layer_weights(host), defaultdict[str, list[str]](list)
    for name, parameter in fingerprint(host, quick=True)["parameters"].items():
        by_value[parameter["hash"]] += [name] * (name in available)
    found = {name: by_value[theirs[name]["hash"]] for name in masks}
    weights = {old: new[0] for old, new in found.items() if len(new) == 1}
    if any(available[name].adapter for name in weights.values()):  # a unit has a share of that too
        return None
    heads = {name for name, unit in units.items() if unit.kind == "head"}
    parts = attention_weights(host, available) if heads else {}
    outputs = {old: parts[weights[old]] for old in heads if weights.get(old) in parts}
    groups = {units[old].group: p.layer for old, p in outputs.items() if p.role == "output"}
    groups |= {old: new for old, new in weights.items() if old not in heads}
    whole = masks.keys() - heads <= weights.keys() and all(
        u.group in groups for u in units.values()
    )
    return (weights, groups) if whole else None

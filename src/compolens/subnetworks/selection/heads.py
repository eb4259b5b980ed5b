"""Attention heads and experts as researchers write them: `(layer, number)`."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.core.names import brief
from compolens.subnetworks.selection.units import UnitMap

Layer = int | str


def numbered(layers: Iterable[str]) -> dict[str, Layer]:
    """Each attention layer's number. If the names do not give distinct numbers, its name."""
    found = {name: re.findall(r"(?:^|\.)(\d+)(?=\.|$)", name) for name in layers}
    numbers = {name: int(digits[0]) for name, digits in found.items() if len(digits) == 1}
    return dict(numbers) if len(set(numbers.values())) == len(found) else {n: n for n in found}


def kept_units(units: Mapping[str, UnitMap], heads: Any) -> dict[str, Bool[Tensor, " unit"]]:
    """For each layer, which units make up exactly these heads or experts."""
    layers = {unit.group: unit for unit in units.values()}
    kind = next(iter(layers.values())).kind
    known = {label: name for name, label in numbered(layers).items()}
    chosen = {
        name: torch.zeros(unit.count, unit.heads, dtype=torch.bool, device="cpu")
        for name, unit in layers.items()
    }
    for pair in heads:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{kind}s must be pairs (layer, {kind}), such as [(9, 6)], not {pair!r}."
            )
        layer, head = pair
        if (name := known.get(layer, layer)) not in layers:
            what = "attention" if kind == "head" else kind
            raise ValueError(f"There is no {what} layer {layer!r}. Choose from {brief(known)}.")
        count = chosen[name].numel()
        if not isinstance(head, Integral) or not 0 <= int(head) < count:
            raise ValueError(
                f"Layer {layer!r} has {kind}s 0 to {count - 1}, and no {kind} {head!r}."
            )
        chosen[name].view(-1)[int(head)] = True
    if split := [name for name, marks in chosen.items() if (marks.any(1) != marks.all(1)).any()]:
        raise ValueError(
            f"In {brief(split)}, the chosen heads share keys and values with others. Choose whole "
            "groups, or leave the keys and values out of weights=."
        )
    return {name: marks.any(1) for name, marks in chosen.items()}

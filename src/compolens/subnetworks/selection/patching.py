"""Heads and neurons as values in a forward pass: which there are, and where to hook them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from compolens.core import names
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.layouts import attention_weights, neuron_axes
from compolens.hosts.weights.naming import Weight, layer_weights
from compolens.run.patches import patched
from compolens.subnetworks.selection.units import (
    Selection,
    UnitMap,
    groups_of,
    hidden_neurons,
    of_units,
    own_layers,
    select,
)
from compolens.units.taps import Tap, tap_at, tap_of

Units = Mapping[str, UnitMap]


def select_units(host: Host, patterns: names.Patterns | None, granularity: Any) -> Selection:
    """The heads, the neurons (hidden units and channels) or both, in these weights' layers."""
    listed = isinstance(granularity, Sequence) and not isinstance(granularity, str)
    kinds = list(granularity) if listed else [granularity]
    if not kinds or any(kind not in ("head", "neuron") for kind in kinds):
        raise ValueError(
            "Units are ranked with granularity='head', 'neuron' or ['head', 'neuron'], not "
            f"{granularity!r}. For whole layers, rank_units takes one of 'residual', 'attention' "
            "and 'mlp', and for edges 'edge'. For single weights, learn a mask with "
            "find_subnetwork."
        )
    available = layer_weights(host)
    chosen = own_layers(available, patterns, [n for n, w in available.items() if not w.auxiliary])
    units: dict[str, UnitMap] = {}
    if "head" in kinds:
        units |= _heads(host, available, chosen, names.as_list(patterns))
    if "neuron" in kinds:
        units |= hidden_neurons(available, chosen, names.as_list(patterns))
    layout: Any = kinds[0] if len(set(kinds)) == 1 else "mixed"
    return of_units(available, layout, units)


def taps_of(host: Host, units: Units) -> dict[str, Tap]:
    """Where each group's values are. Those of heads are the input of their output projection."""
    if any(unit.kind == "edge" for unit in units.values()):
        raise ValueError("Edges can only take a source's values, as in only(model, source=...).")
    if not units or any(unit.kind == "expert" for unit in units.values()):
        raise ValueError(
            f"{'Experts' if units else 'Single weights'} have no values to patch: only heads and "
            "neurons can take a source's values or their mean. Use granularity='head' or "
            "'neuron', or ablate to zero."
        )
    sites = {
        n: tap_at(host, n, u.ids.shape, u.features) for n, u in units.items() if u.side == "site"
    }
    if len(sites) == len(units):  # which needs no weight
        return sites
    weights, groups = layer_weights(host), groups_of(units)
    shared = (n for n, u in units.items() if u.kind == "neuron" and u.group != n)
    if other := next((name for name in shared if weights[name].adapts is None), None):
        raise ValueError(
            f"These units are read by both {units[other].group!r} and {other!r}, so they have no "
            "one place to patch. Ablate to zero, or edit their site with compolens.edited."
        )
    parts = (
        attention_weights(host, weights) if any(u.kind == "head" for u in units.values()) else {}
    )
    outputs = {part.layer: name for name, part in parts.items() if part.role == "output"}
    return {
        group: sites.get(group)
        or tap_of(host, weights[outputs[group] if unit.kind == "head" else group], unit.side)
        for group, unit in groups.items()
    }


def patched_units(
    host: Host, units: Units, chosen: Mapping[str, Bool[Tensor, " unit"]], called: str, **how: Any
) -> AbstractContextManager[None]:
    """A block in which the chosen units of each group are patched. See `Subnetwork.ablated`."""
    taps, groups = taps_of(host, units), groups_of(units)
    entries = {g: chosen[g].repeat_interleave(_width(taps[g], groups[g])) for g in taps}
    return patched(host, taps, entries, called, **how)


def _width(tap: Tap, unit: UnitMap) -> int:
    """How many of a tap's entries belong to one unit."""
    if unit.kind != "head":
        return 1
    assert tap.weight
    weight = tap.weight.parameter
    return weight.numel() // weight.shape[neuron_axes(tap.weight)[0]] // unit.count


def _heads(
    host: Host, available: dict[str, Weight], chosen: dict[str, Weight], patterns: list[str]
) -> Units:
    """Over the same weights as `Subnetwork.from_heads`, so that the two can be compared."""
    if all(pattern.startswith("!") for pattern in patterns):
        select(host, patterns or None, "head")  # refuses layers that would silently stay whole
    units, parts = select(host, None, "head", known=True).units, attention_weights(host, available)
    layers = {parts[name].layer for name in chosen if name in parts}
    if not layers:
        raise ValueError(
            f"weights= selects no attention layer. Leave it out, or use {names.brief(parts)}."
        )
    return {name: unit for name, unit in units.items() if unit.group in layers}

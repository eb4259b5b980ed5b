"""Granularity: which entries of which weights are kept or dropped together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from compolens.core import names
from compolens.core.results.result import Record, Tensors
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.experts import expert_weights
from compolens.hosts.weights.layouts import (
    HeadWeight,
    attention_layer,
    attention_weights,
    neuron_axes,
)
from compolens.hosts.weights.naming import (
    CONVOLUTIONS,
    Weight,
    layer_weights,
    maskable_weights,
    select_weights,
)
from compolens.hosts.weights.neuron_layers import (
    has_attention,
    input_axis,
    is_linear,
    mlp_layers,
    output_kinds,
)
from compolens.units.dictionaries.known_features import KnownFeatures
from compolens.units.taps import Side

Granularity = Literal["weight", "neuron", "head", "expert", "edge"]
Layout = Granularity | Literal["feature", "mixed"]  # a mixed subnetwork has several kinds


@dataclass(frozen=True, eq=False)
class UnitMap:
    """How one weight divides into units.

    Attributes:
        group: The name of the weight (for neurons) or of the layer (for heads and experts).
        ids: The unit of each entry, broadcastable to the weight's shape.
        count: The number of units in the group.
        heads: Query heads per unit; above 1 when they share keys and values that are masked.
        kind: What the units are, as in `Subnetwork.units()`. Old saved neurons have none.
        side: Whether neurons are the weight's outputs or its inputs. Those of a `"site"` have no
            weight, and their mask has the shape of `ids`.
        features: The dictionary whose features the site's units are, if they are not its own.
    """

    group: str
    ids: Int[Tensor, "*axes"]
    count: int
    heads: int = 1
    kind: str = ""
    side: Side = "output"
    features: KnownFeatures | None = None

    def spread(self, values: Shaped[Tensor, " unit"]) -> Shaped[Tensor, "*axes"]:
        """One value per unit, as a tensor that broadcasts to the weight."""
        return values[self.ids.to(values.device)]

    def total(self, entries: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, " unit"]:
        """The sum over each unit's entries."""
        sums = entries.sum_to_size(self.ids.shape).flatten()
        ids = self.ids.to(entries.device).flatten()
        return sums.new_zeros(self.count).index_put_((ids,), sums, accumulate=True)

    def touched(self, mask: Bool[Tensor, "*shape"]) -> Bool[Tensor, " unit"]:
        """Which units have an entry in the mask."""
        shared = [axis for axis, size in enumerate(self.ids.shape) if size == 1]
        for axis in shared:  # a mask of units repeats one entry along these
            mask = mask if mask.stride(axis) else mask.narrow(axis, 0, 1)
        return self.total((mask.any(shared, keepdim=True) if shared else mask).float()) > 0

    def same(self, other: "UnitMap") -> bool:
        """Whether both divide a weight alike."""
        return self.group == other.group and torch.equal(self.ids.cpu(), other.ids.cpu())


@dataclass(frozen=True, eq=False)
class Selection:
    """The weights to search, and their units. `units` is empty if each entry is its own unit."""

    weights: dict[str, Weight]
    granularity: Layout
    units: dict[str, UnitMap]

    @property
    def size(self) -> int:
        """The number of entries in all the weights."""
        return sum(weight.parameter.numel() for weight in self.weights.values())

    @property
    def masked(self) -> bool:
        """Whether an open block masks any of the weights."""
        return any(weight.masked for weight in self.weights.values())

    def alive(self) -> dict[str, Bool[Tensor, "..."]]:
        """Masks of what is not pruned. Those of units take no room."""
        sites = {name: unit for name, unit in self.units.items() if unit.side == "site"}
        masks = {name: torch.ones_like(u.ids, dtype=torch.bool) for name, u in sites.items()}
        for name, weight in self.weights.items():
            masks[name] = weight.read() != 0
            if unit := self.units.get(name):
                masks[name] = unit.spread(unit.touched(masks[name])).expand_as(masks[name])
        return masks

    def owners(self) -> list[nn.Module]:
        """The modules that hold the weights."""
        return [module for weight in self.weights.values() for module, _ in weight.owners]

    def devices(self) -> dict[str, torch.device]:
        """Where each group's scores live."""
        return {
            g: self.weights[members[0]].parameter.device for g, members in self.groups().items()
        }

    def density(self, kept: Mapping[str, Bool[Tensor, "..."]]) -> float:
        """The share of all entries that lie in the kept units."""
        sizes = self.unit_sizes()
        return sum(int(k.count_nonzero()) * sizes[group] for group, k in kept.items()) / self.size

    def groups(self) -> dict[str, list[str]]:
        """The weights in each group of units."""
        members: dict[str, list[str]] = {}
        for name in self.weights:
            members.setdefault(self.units[name].group if self.units else name, []).append(name)
        return members

    def unit_sizes(self) -> dict[str, int]:
        """The number of entries in one unit of each group."""
        if not self.units:
            return dict.fromkeys(self.weights, 1)
        return {
            group: sum(self.weights[n].parameter.numel() // self.units[n].count for n in members)
            for group, members in self.groups().items()
        }

    def magnitudes(self) -> dict[str, Float[Tensor, "..."]]:
        """Each entry's absolute value, or each unit's norm, as the forward pass reads it now."""
        found = {}
        for group, members in self.groups().items():
            if self.units:
                own = [name for name in members if name == group or not self.weights[name].adapts]
                values = (self.weights[name].merged().detach().float() for name in own)
                totals = [self.units[n].total(x**2) for n, x in zip(own, values, strict=True)]
                found[group] = torch.stack([t.to(totals[0].device) for t in totals]).sum(0).sqrt()
            else:
                found[group] = self.weights[group].read().detach().float().abs().contiguous()
        return found

    def masks(self, kept: Mapping[str, Bool[Tensor, "..."]]) -> dict[str, Bool[Tensor, "..."]]:
        """A mask of each weight's shape, from the kept units of each group."""
        devices = self.devices()
        kept = {group: units.to(devices[group]) for group, units in kept.items()}
        if not self.units:
            return dict(kept)
        return masks_of(self.units, self.shapes(), kept)

    def shapes(self) -> dict[str, list[int]]:
        """Each weight's shape, and that of each site's units."""
        sites = {name: list(u.ids.shape) for name, u in self.units.items() if u.side == "site"}
        return {name: list(w.parameter.shape) for name, w in self.weights.items()} | sites


def groups_of(units: Mapping[str, UnitMap]) -> dict[str, UnitMap]:
    """One `UnitMap` for each group."""
    return {unit.group: unit for unit in units.values()}


def counts_of(units: Mapping[str, UnitMap]) -> dict[str, int]:
    """The number of units in each group."""
    return {unit.group: unit.count for unit in units.values()}


def by_group(
    values: Shaped[Tensor, " unit"], counts: Mapping[str, int]
) -> dict[str, Shaped[Tensor, " some"]]:
    """One value for each unit of all groups, cut into the groups."""
    return dict(zip(counts, values.split(list(counts.values())), strict=True))


def masks_of(
    units: Mapping[str, UnitMap],
    shapes: Mapping[str, Sequence[int]],
    kept: Mapping[str, Bool[Tensor, " unit"]],
) -> dict[str, Bool[Tensor, "..."]]:
    """A mask of each weight's shape, from the kept units of each group. Its entries are views."""
    return {
        name: unit.spread(kept[unit.group]).expand(*shapes[name]) for name, unit in units.items()
    }


def joined(a: Mapping[str, UnitMap], b: Mapping[str, UnitMap]) -> dict[str, UnitMap] | None:
    """The units of both, unless one has none, or they divide a weight or a layer differently."""
    ours, theirs = groups_of(a), groups_of(b)
    alike = all(a[name].same(b[name]) for name in a.keys() & b.keys()) and all(
        ours[group].count == theirs[group].count for group in ours.keys() & theirs.keys()
    )
    return {**a, **b, **a} if a and b and alike else None


def other_features(a: Mapping[str, UnitMap], b: Mapping[str, UnitMap]) -> list[str]:
    """The sites at which one has a dictionary's features, and the other not the same ones."""
    pairs = {site: (a[site].features, b[site].features) for site in a if site in b}
    return [site for site, (x, y) in pairs.items() if (not x.same(y) if x else y)]


def packed_units(units: Mapping[str, UnitMap], prefix: str) -> tuple[Record, Tensors]:
    """The units as part of a saved file."""
    record: Record = {
        "units": {name: [u.group, u.count, u.heads] for name, u in units.items()},
        "unit_kinds": {name: [u.kind, u.side] for name, u in units.items()},
    }
    if known := {name: u.features.record() for name, u in units.items() if u.features}:
        record |= {"dictionaries": known}
    return record, {f"{prefix}units/{name}": u.ids.int() for name, u in units.items()}


def unpacked_units(record: Record, tensors: Tensors, prefix: str) -> dict[str, UnitMap]:
    """The inverse of `packed_units`, whose keys it takes out of the record."""
    kinds = record.pop("unit_kinds")
    for site, known in record.pop("dictionaries", {}).items():
        kinds[site] = [*kinds[site], KnownFeatures(**known)]
    return {
        name: UnitMap(group, tensors[f"{prefix}units/{name}"].long(), count, heads, *kinds[name])
        for name, (group, count, heads) in record.pop("units").items()
    }


def select(
    host: Host, patterns: names.Patterns | None, granularity: Granularity, *, known: bool = False
) -> Selection:
    """Resolve the `weights` and `granularity` arguments.

    With `known`, attention layers whose heads cannot be placed are left out, and not refused.
    """
    if granularity not in get_args(Granularity) or granularity == "edge":  # edges have no weights
        raise ValueError(
            f"granularity must be 'weight', 'neuron', 'head' or 'expert', not {granularity!r}. "
            "find_subnetwork also takes 'edge'."
        )
    if granularity in ("weight", "expert"):
        available = maskable_weights(host, f"granularity={granularity!r}")
    else:
        available = layer_weights(host)
    default = [name for name, weight in available.items() if weight.by_default]
    if granularity == "weight":
        chosen = select_weights(available, patterns, default)
        if odd := [name for name, weight in chosen.items() if weight.standardized]:
            raise ValueError(
                f"The layers of {names.brief(odd, 3)} standardize their weights, so a masked entry "
                "would not be zero in effect, and would shift the others. Use "
                "granularity='neuron', which is exact, or leave them out with weights=."
            )
        return Selection(chosen, granularity, {})
    if granularity == "neuron" and all(p.startswith("!") for p in names.as_list(patterns)):
        chosen = own_layers(available, patterns, [n for n in default if not available[n].auxiliary])
        units = hidden_neurons(available, chosen, [])
    elif granularity == "head":
        units = _heads(attention_weights(host, available), available, patterns, known)
    elif granularity == "expert":
        units = _experts(available, patterns)
    else:
        kinds = output_kinds(available)
        chosen = own_layers(available, patterns, [n for n in default if not available[n].auxiliary])
        units = {name: neurons_of(w, neuron_axes(w), kinds[name]) for name, w in chosen.items()}
    return of_units(available, granularity, units)


def own_layers(
    available: Mapping[str, Weight], patterns: names.Patterns | None, default: list[str]
) -> dict[str, Weight]:
    """The chosen weights, less those of adapters whose layers are chosen: they go with these."""
    chosen = select_weights(available, patterns, default)
    layers = {weight.owners[0][0] for weight in chosen.values()}
    return {name: weight for name, weight in chosen.items() if weight.adapts not in layers}


def of_units(
    available: Mapping[str, Weight], layout: Layout, units: dict[str, UnitMap]
) -> Selection:
    """These units, which take in the rows or columns of any LoRA on their weights."""
    adapters = {w.owners[0][0]: name for name, w in available.items() if w.adapts is not None}
    whole = dict(units)
    for name, unit in units.items():
        if not (adapter := available[name].adapter):
            continue
        if adapter.unsupported:
            raise ValueError(
                f"{name!r} has an adapter ({adapter.unsupported}) through which masks cannot "
                "remove whole units. Merge it first, with model.merge_and_unload()."
            )
        on_output = unit.ids.numel() == unit.ids.shape[neuron_axes(available[name])[0]]
        for a, b, _ in adapter.factors:
            shape = [1] * unit.ids.ndim
            shape[0 if on_output else 1] = -1
            whole[adapters[b if on_output else a]] = replace(unit, ids=unit.ids.view(shape))
    return Selection({name: available[name] for name in whole}, layout, whole)


def at_sites(shapes: Mapping[str, Sequence[int]]) -> Selection:
    """The units of some sites, given the shape that one value for each has there."""
    units = {}
    for site, shape in shapes.items():
        ids = torch.arange(math.prod(shape), device="cpu").view(*shape)
        units[site] = UnitMap(site, ids, ids.numel(), kind="neuron", side="site")
    return Selection({}, "neuron", units)


def neurons_of(weight: Weight, axes: tuple[int, ...], kind: str, side: Side = "output") -> UnitMap:
    """A unit for each index along these axes."""
    shape = torch.Size(n if axis in axes else 1 for axis, n in enumerate(weight.parameter.shape))
    ids = torch.arange(shape.numel(), device=weight.parameter.device).view(shape)
    return UnitMap(weight.name, ids, shape.numel(), kind=kind, side=side)


def _experts(available: dict[str, Weight], patterns: names.Patterns | None) -> dict[str, UnitMap]:
    if not (parts := expert_weights(available)):
        raise ValueError(
            "granularity='expert' found no experts: a module named `experts` that lists them, or "
            "stacks their matrices on the first axis. Use 'neuron' or 'weight'."
        )
    chosen = own_layers(available, patterns, list(parts))
    layers = {parts[name].layer for name in chosen if name in parts}
    wanted = {name for name, part in parts.items() if part.layer in layers}
    # In a list, an expert with none of its weights chosen would be a unit that masks nothing.
    listed = {name for name in wanted if parts[name].expert.numel() == 1}
    if odd := sorted((chosen.keys() - wanted) | (listed - chosen.keys())):
        raise ValueError(
            "granularity='expert' needs whole layers of experts and nothing else, which does not "
            f"hold for {names.brief(odd, 3)}. Choose a layer as "
            f"'{next(iter(parts.values())).layer}.*'."
        )
    return {
        name: UnitMap(part.layer, part.expert, part.n_experts, kind="expert")
        for name, part in parts.items()
        if name in chosen
    }


def _heads(
    attention: dict[str, HeadWeight],
    available: dict[str, Weight],
    patterns: names.Patterns | None,
    only_known: bool,
) -> dict[str, UnitMap]:
    layers = {name: attention_layer(weight.path) for name, weight in available.items()}
    known = {layers[name] for name in attention} | {None}
    unknown = list(dict.fromkeys(str(layer) for layer in layers.values() if layer not in known))
    needs = (
        "That takes a module with a num_heads or n_heads attribute, projections named like q_proj "
        "and o_proj, and heads that work apart from each other."
    )
    if not attention:
        where = f" whose heads it can place (it tried {names.brief(unknown, 2)})" * bool(unknown)
        raise ValueError(
            f"granularity='head' found no attention layer{where}. {needs} Use 'neuron' or 'weight'."
        )
    listed = names.as_list(patterns)
    if listed and all(pattern.startswith("!") for pattern in listed):
        left = {layers[name] for name in select_weights(available, listed, list(available))}
        unknown = [layer for layer in unknown if layer in left]
    if unknown and all(pattern.startswith("!") for pattern in listed) and not only_known:
        raise ValueError(
            f"The heads of {names.brief(unknown, 3)} cannot be placed, so those layers would stay "
            f"whole. {needs} Name the other layers with weights=, or use granularity='neuron'."
        )
    # The output projection alone removes a head. By default, the other weights come with it only
    # where they hold nothing that several heads share.
    default = [
        name
        for name, part in attention.items()
        if part.head is not None and part.group_size == 1 and not part.mixed_by
        if part.role == "output" or not getattr(available[name].adapter, "unsupported", "")
    ]
    chosen = own_layers(available, patterns, default)
    if headless := [name for name in chosen if name not in attention]:
        raise ValueError(
            f"granularity='head' needs attention weights, but {names.brief(headless)} have no "
            f"heads. Leave out weights=, or choose among {names.brief(attention)}."
        )
    heads_per_unit: dict[str, int] = {}
    for name in chosen:
        layer = attention[name].layer
        heads_per_unit[layer] = max(heads_per_unit.get(layer, 1), attention[name].group_size)
    units = {}
    for name, weight in chosen.items():
        part = attention[name]
        if part.head is None:
            raise ValueError(
                f"The order of the heads inside {name!r} is unknown. Leave it out with "
                f"'!{name}': masking the output projection alone already removes the whole head."
            )
        if part.mixed_by:
            raise ValueError(
                f"{part.mixed_by!r} acts on several heads together, so masking one head in "
                f"{name!r} would change the others. Leave it out with '!{name}': masking the "
                "output projection alone already removes the whole head."
            )
        size = heads_per_unit[part.layer]
        ids = (part.head // size).to(weight.parameter.device)
        units[name] = UnitMap(part.layer, ids, part.n_heads // size, size, "head", "input")
    return units


def hidden_neurons(
    available: dict[str, Weight], chosen: dict[str, Weight], patterns: list[str]
) -> dict[str, UnitMap]:
    """An MLP's hidden units, masked where they are read, and the channels of convolutions."""
    if experts := [name for name in chosen if "expert" in name]:
        raise ValueError(
            f"{experts[0]!r} belongs to a mixture of experts, whose neurons see only some tokens. "
            "Leave such weights out with weights='!*expert*', or use granularity='head'."
        )
    layers = mlp_layers(available)
    feeding = {name for feeders in layers.values() for name in feeders}
    wanted = [p for p in patterns if not p.startswith("!")]
    units, with_channels = {}, not has_attention(available)
    for name, weight in available.items():
        owner = weight.owners[0][0]
        if name in layers:
            # In a plain MLP a weight reads one layer and feeds the next, and stands for the next.
            own = [*layers[name], *([] if name in feeding else [name])]
            found = [n in chosen for n in own]
            if any(found) if wanted else all(found):
                units[name] = neurons_of(weight, (input_axis(weight),), "neuron", "input")
        elif name in chosen and name not in feeding:
            convolution = isinstance(owner, CONVOLUTIONS)
            if (convolution and with_channels) or (
                name in wanted and (convolution or is_linear(owner))
            ):
                units[name] = neurons_of(weight, neuron_axes(weight), "neuron")
    if not units:
        raise ValueError(
            "granularity='neuron' found no MLP and no convolution among these weights. Give the "
            "exact name of each linear layer whose outputs are neurons, as weights=[...]."
        )
    return units

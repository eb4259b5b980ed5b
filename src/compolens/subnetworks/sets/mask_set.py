"""What a subnetwork is made of: masks over weights and units, which combine as sets do."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from compolens.core import names
from compolens.core.results import saved
from compolens.core.results.result import Record, Result, Tensors
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.fingerprint import warn_if_different
from compolens.hosts.weights.naming import Weight
from compolens.subnetworks.selection.heads import Layer, numbered
from compolens.subnetworks.selection.units import (
    Layout,
    UnitMap,
    groups_of,
    joined,
    other_features,
    packed_units,
    unpacked_units,
)
from compolens.subnetworks.sets.masking import OTHER_MODEL, Mask, Masks, renaming, weights_for
from compolens.subnetworks.sets.own_ablation import OwnAblation

Units = dict[str, UnitMap]


class MaskSet(Result):
    """The state of a `Subnetwork`, its set operations, and its saved form."""

    def __init__(self, masks: Mapping[str, Mask]) -> None:
        if not isinstance(masks, Mapping) or not masks:
            raise ValueError("A Subnetwork needs at least one mask: {weight name: bool tensor}.")
        for name, mask in masks.items():
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
                raise TypeError(
                    f"The mask for {name!r} must be a bool tensor, not "
                    f"{getattr(mask, 'dtype', type(mask).__name__)}. Threshold it: mask > 0."
                )
        self._masks = dict(masks)
        self._granularity: Layout = "weight"
        self._units: Units = {}
        self._scores: dict[str, Tensor] = {}  # for each group of units, where they are known
        self._effects: Tensor | None = None  # of all edges, in the ranking that chose these
        self._ablation = OwnAblation()
        self._record = {"fingerprint": None, "settings": {}, "history": [], "search": []}

    @classmethod
    def _of(
        cls,
        masks: Mapping[str, Mask],
        granularity: Layout,
        units: Units,
        scores: Mapping[str, Tensor] | None = None,
        ablation: OwnAblation | None = None,
        **record: Any,
    ) -> Self:
        built = cls(masks)
        built._granularity, built._units = granularity, units
        built._scores = {group: values.cpu() for group, values in (scores or {}).items()}
        built._record |= record
        built._ablation = ablation or OwnAblation()
        return built

    def __and__(self, other: Self) -> Self:
        return self._combined(other, operator.and_)

    def __or__(self, other: Self) -> Self:
        return self._combined(other, operator.or_)

    def __sub__(self, other: Self) -> Self:
        return self._combined(other, lambda ours, theirs: ours & ~theirs)

    def __invert__(self) -> Self:
        return self._derived({name: ~mask for name, mask in self._masks.items()})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MaskSet):
            return NotImplemented
        alike = not other_features(self._units, other._units)
        return (
            alike
            and self._masks.keys() == other._masks.keys()
            and all(
                torch.equal(mask, other._masks[name].to(mask.device))
                for name, mask in self._masks.items()
            )
        )

    def _masks_of(self, kept: Mapping[str, Mask]) -> dict[str, Mask]:
        """Masks like ours, that keep these units."""
        if not self._units:
            return {name: kept[name].to(mask.device) for name, mask in self._masks.items()}
        return {
            name: unit.spread(kept[unit.group].to(mask.device)).expand_as(mask)
            for name, mask in self._masks.items()
            for unit in [self._units[name]]
        }

    def _weights_in(self, host: Host) -> dict[str, Weight]:
        masks = {name: mask for name, mask in self._masks.items() if name not in self._sites}
        return weights_for(host, masks, self._record["fingerprint"])

    @property
    def _sites(self) -> list[str]:
        return [name for name, unit in self._units.items() if unit.side == "site"]

    def _require_weights(self, needed_by: str) -> None:
        if self._sites:
            raise ValueError(
                f"{needed_by} needs weights, but these are the units of the site "
                f"{self._sites[0]!r}. Use only(model) or ablated(model), and a plain control()."
            )

    def _on(self, host: Host) -> Self:
        """The same under the names of another host, if that has these very weights."""
        if not (found := renaming(host, self._masks, self._units, self._record["fingerprint"])):
            return self
        weights, groups = found
        masks = {new: self._masks[old] for old, new in weights.items()}
        units = {
            new: replace(self._units[old], group=groups[self._units[old].group])
            for old, new in (weights.items() if self._units else ())
        }
        means = {groups[group]: mean for group, mean in self._ablation.means.items()}
        return self._of(masks, self._granularity, units, None, replace(self._ablation, means=means))

    def _covering(self, masks: Mapping[str, Mask]) -> dict[str, Mask]:
        """Our masks for these weights, on their devices; all true where we have none."""
        if (self._granularity == "edge") != ("logits" in masks and "a0" in masks):
            raise ValueError("Edges lie within edges only, and weights within weights.")
        return {
            name: self._masks[name].to(m.device) if name in self._masks else torch.ones_like(m)
            for name, m in masks.items()
        }

    def _kept_units(self, masks: Mapping[str, Mask] | None = None) -> dict[str, Mask]:
        masks = masks or self._masks
        if not self._units:
            return dict(masks)
        kept: dict[str, Mask] = {}
        for name, mask in masks.items():
            unit = self._units[name]
            kept[unit.group] = unit.touched(mask).cpu() | kept.get(unit.group, False)
        return kept

    def _kept_heads(self) -> dict[Layer, Mask]:
        sizes = {unit.group: unit.heads for unit in self._units.values() if unit.kind == "head"}
        kept = self._kept_units()
        return {n: kept[name].repeat_interleave(sizes[name]) for name, n in numbered(sizes).items()}

    def _same_units(self, other: Self) -> bool:
        return self._granularity == other._granularity and all(
            unit.same(other._units[name]) for name, unit in self._units.items()
        )

    def _derived(self, masks: Mapping[str, Mask]) -> Self:
        kept = {"fingerprint": self._record["fingerprint"], "ablation": self._ablation}
        built = self._of(masks, self._granularity, self._units, **kept)
        built._effects = self._effects
        return built

    @property
    def _ranked_on(self) -> list[int]:
        """The examples and groups of the rankings and searches that chose its units."""
        return self._record.get("ranked_on", [])

    def _require_same_features(self, *others: "MaskSet | None") -> None:
        if odd := [site for o in others if o for site in other_features(self._units, o._units)]:
            raise ValueError(
                f"At {names.brief(odd)} the subnetworks do not hold features of one dictionary, so "
                "the same numbers are different units. Find both with the same dictionaries=."
            )

    def _require_comparable(self, other: Self) -> None:
        """Under two names, the same units would count as different ones."""
        shapes = [{n: mask.shape for n, mask in s._masks.items()} for s in (self, other)]
        if "edge" in (self._granularity, other._granularity) and shapes[0] != shapes[1]:
            raise ValueError("Edges can only be combined or compared with edges of the same model.")
        self._require_same_features(other)
        kinds = [
            {u.side == "site" for u in s._units.values() if u.kind not in ("head", "feature")}
            for s in (self, other)
        ]
        if all(kinds) and len(kinds[0] | kinds[1]) > 1:
            raise ValueError(
                "One subnetwork has the units of a site, and the other neurons of weights, which "
                "may be the same ones. Find both with sites=, or both with granularity='neuron'."
            )
        ours, theirs = ((s._record["fingerprint"] or {}).get("parameters") for s in (self, other))
        if ours and theirs and ours.keys().isdisjoint(theirs):
            raise ValueError(
                "The subnetworks were found on different hosts or models, which name their "
                "weights differently. Find both on one."
            )

    def _combined(self, other: Self, combine: Callable[[Mask, Mask], Mask]) -> Self:
        if not isinstance(other, MaskSet):
            return NotImplemented
        self._require_comparable(other)
        units = joined(self._units, other._units)
        require_same_weights(
            self._masks, other._masks, where_shared=bool(self._units and other._units)
        )
        ours, found_on = self._record["fingerprint"], other._record["fingerprint"]
        if ours and found_on:
            warn_if_different(ours, found_on, OTHER_MODEL)
        both = {**self._masks, **other._masks, **self._masks}
        ablation = self._ablation.joined(other._ablation)
        if units is None:
            masks = _combine(self._masks, other._masks, combine)
            return self._of(masks, "weight", {}, None, ablation, fingerprint=ours or found_on)
        kept = _combine(self._kept_units(), other._kept_units(), combine)
        layout = self._granularity if self._granularity == other._granularity else "mixed"
        # Two scores for one unit come from different runs, so neither is the unit's score.
        scores = {
            group: values
            for group, values in (self._scores | other._scores).items()
            if torch.equal(values, self._scores.get(group, values))
        }
        built = self._of(both, layout, units, scores, ablation, fingerprint=ours or found_on)
        built._masks = built._masks_of(kept)
        if ranked_on := {*self._ranked_on, *other._ranked_on}:
            built._record["ranked_on"] = sorted(ranked_on)
        if self._effects is not None and other._effects is not None:
            built._effects = self._effects if torch.equal(self._effects, other._effects) else None
        return built

    def _packed(self, prefix: str = "") -> tuple[Record, Tensors]:
        record, tensors = packed_units(self._units, prefix)
        # The mask of a unit's entries is one bit that is repeated.
        stored = {
            name: mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
            for name, mask in self._masks.items()
        }
        record |= {
            "stored_shapes": {name: list(mask.shape) for name, mask in stored.items()},
            "granularity": self._granularity,
            "shapes": {name: list(mask.shape) for name, mask in self._masks.items()},
        }
        tensors |= {f"{prefix}mask/{name}": saved.pack(m) for name, m in stored.items()}
        tensors |= {f"{prefix}scores/{group}": s.clone() for group, s in self._scores.items()}
        tensors |= {} if self._effects is None else {f"{prefix}effects": self._effects.clone()}
        ablation, means = self._ablation.packed(prefix)
        return self._record | record | ablation, tensors | means

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors, prefix: str = "") -> Self:
        stored = record.pop("stored_shapes")
        masks = {
            name: saved.unpack(tensors[f"{prefix}mask/{name}"], stored[name]).expand(shape)
            for name, shape in record.pop("shapes").items()
        }
        units = unpacked_units(record, tensors, prefix)
        keys = {group: f"{prefix}scores/{group}" for group in groups_of(units)}
        scores = {group: tensors[key] for group, key in keys.items() if key in tensors}
        ablation = OwnAblation.unpacked(record, tensors, prefix)
        built = cls._of(masks, record.pop("granularity"), units, scores, ablation, **record)
        built._effects = tensors.get(f"{prefix}effects")
        return built


def _combine(
    a: Mapping[str, Mask], b: Mapping[str, Mask], combine: Callable[[Mask, Mask], Mask]
) -> dict[str, Mask]:
    """What one of the two does not cover, it does not keep."""
    combined = {}
    for name, mask in {**a, **b, **a}.items():
        empty = mask.new_zeros(())
        combined[name] = combine(a.get(name, empty), b.get(name, empty).to(mask.device))
    return combined


def require_same_weights(a: Masks, b: Masks, *, where_shared: bool = False) -> None:
    """Refuse subnetworks that cannot be compared or combined."""
    compared = a.keys() & b.keys() if where_shared else a.keys() | b.keys()
    shapes = [{(n, mask.shape) for n, mask in masks.items() if n in compared} for masks in (a, b)]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise ValueError(
            f"The subnetworks cover different weights or shapes: {names.brief(differing)}. "
            "Find both on one model with the same weights= argument."
        )

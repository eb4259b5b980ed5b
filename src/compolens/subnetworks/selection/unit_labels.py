"""Units as tables show them: by kind, layer and number."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.subnetworks.selection.heads import Layer, numbered
from compolens.subnetworks.selection.units import Layout, UnitMap, groups_of


def layers_of(units: Mapping[str, UnitMap]) -> dict[str, Layer]:
    """Each group's layer: a number for heads and for an MLP's neurons, if the names give one."""
    groups = groups_of(units)
    layers: dict[str, Layer] = {group: group for group in groups}
    for kind in ("head", "neuron"):
        layers |= numbered(g for g, u in groups.items() if (u.kind, u.side) == (kind, "input"))
    return layers | numbered(g for g, unit in groups.items() if unit.kind == "expert")


def kept_table(
    units: Mapping[str, UnitMap],
    layout: Layout,
    kept: Mapping[str, Bool[Tensor, " unit"]],
    scores: Mapping[str, Float[Tensor, " unit"]],
) -> DataFrame:
    """The table of `Subnetwork.units`."""
    groups, layers = groups_of(units), layers_of(units)
    values = {
        g: scores[g].tolist() if g in scores else [np.nan] * u.count for g, u in groups.items()
    }
    rows = [
        (name, layers[name], unit.kind, index * unit.heads + offset, index, values[name][index])
        for name, unit in groups.items()
        for index in kept[name].nonzero()[:, 0].tolist()
        for offset in range(unit.heads)
    ]
    table = frame(rows, ["name", "layer", "kind", "unit", "group", "score"])
    columns = {
        "head": {"name": "layer", "unit": "head", "group": "group"},
        "neuron": {"name": "weight", "unit": "neuron"},
        "expert": {"layer": "layer", "unit": "expert"},
        "feature": {"name": "site", "unit": "feature"},
        "mixed": {"kind": "kind", "layer": "layer", "unit": "unit"},
    }[layout]
    if layout == "neuron" and all(unit.kind for unit in groups.values()):
        columns["kind"] = "kind"
    if scores:
        columns["score"] = "score"
    return table[list(columns)].rename(columns=columns)

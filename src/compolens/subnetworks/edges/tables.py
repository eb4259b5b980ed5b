"""Edges as the units of a result, as a table, and in MIB's file format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.subnetworks.selection.units import Selection, at_sites
from compolens.units.edges.graph import Graph, Marks

EDGE = "edge"

Shapes = Mapping[str, Sequence[int]]


def selection_of(graph: Graph) -> Selection:
    """A group of units for each group of readers."""
    units = at_sites(graph.shapes).units
    return Selection({}, "edge", {group: replace(u, kind=EDGE) for group, u in units.items()})


def edge_table(shapes: Shapes) -> DataFrame:
    """The `source` and the `target` of every edge."""
    return frame(Graph.of(shapes).names(), ["source", "target"])


def kept_edges(
    masks: Mapping[str, Bool[Tensor, "..."]], scores: Mapping[str, Tensor], effects: Tensor | None
) -> DataFrame:
    """The same for the marked edges, with their `score` and `effect` if all have one."""
    table = edge_table(shapes := {group: mask.shape for group, mask in masks.items()})
    groups = Graph.of(shapes).shapes
    if scores.keys() == groups.keys():
        table = table.assign(score=torch.cat([scores[group] for group in groups]).numpy())
    table = table if effects is None else table.assign(effect=effects.numpy())
    kept = torch.cat([masks[group].flatten().cpu() for group in groups])
    return table[kept.numpy()].reset_index(drop=True)


def mib_json(graph: Graph, width: int, scores: Float[Tensor, " edge"], kept: Marks) -> str:
    """The text of a file that MIB and EAP-IG read."""
    kept = graph.pruned(kept)
    nodes = dict(zip(graph.writers, graph.read(kept).tolist(), strict=True)) | {"logits": True}
    edges = zip(graph.names(), scores.tolist(), kept.tolist(), strict=True)
    config: dict[str, Any] = {"n_layers": graph.layers, "n_heads": graph.heads}
    return json.dumps(
        {
            "cfg": config | {"parallel_attn_mlp": graph.parallel, "d_model": width},
            "nodes": {name: {"in_graph": inside} for name, inside in nodes.items()},
            "edges": {"->".join(e): {"score": s, "in_graph": inside} for e, s, inside in edges},
        }
    )

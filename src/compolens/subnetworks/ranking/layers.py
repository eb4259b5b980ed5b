"""The effect of ablating a whole layer's output, by layer and position."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.groups import Grouping, Groups, Identities, Numbers
from compolens.core.data.prompts import MIXED
from compolens.core.data.stream import Batches
from compolens.core.results.result import Record
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.blocks import block_outputs, block_projections
from compolens.run.reading import unit_shapes
from compolens.run.runner import Run
from compolens.run.sweep import Cell, Place, Sweep
from compolens.stats.estimate import skew_of, t_half_width
from compolens.subnetworks.ranking.effects import per_example, require_finite
from compolens.units.taps import Tap, tap_at, tap_of

KINDS = ("residual", "attention", "mlp")
EACH = "each"

Effects = Float[np.ndarray, "layer example"]  # NaN for an example that lacks the position


def layer_taps(host: Host, kind: str, metric: Run, batches: Batches) -> dict[str, Tap]:
    """For each block, its output, or what its attention or its MLP adds to the residual stream."""
    if host.encoder_decoder or not (blocks := block_outputs(host)):
        raise ValueError(
            f"granularity={kind!r} needs a model with one list of blocks, and this has "
            f"{'two' if host.encoder_decoder else 'none'}. Rank its heads, neurons or sites=."
        )
    if kind == "residual":
        shapes = {site: [-1] for site in blocks}
        if not Batch(host, next(batches.peek())).holds_tokens:  # channels may come first
            shapes = unit_shapes(host, blocks, metric, batches)
        return {site: tap_at(host, site, shape) for site, shape in shapes.items()}
    # Not the modules' outputs, since in some models those include the residual stream. Without
    # its weight a tap is a site, which zero ablation empties of the bias too.
    taps = (tap_of(host, weight, "output") for weight in block_projections(host, kind))
    return {tap.name: replace(tap, weight=None) for tap in taps}


@torch.no_grad()
def measured(
    sweep: Sweep,
    metric: Run,
    batches: Iterable[Batch],
    groups: Groups,
    processes: ProcessGroup,
    *,
    each: bool,
) -> Record:
    """The `cells` of the map, and how much data they rest on."""
    reader, parts, identities = Identities(groups), [], []
    with processes.fail_together():
        for batch in batches:
            with faster_products(batch.host.module):
                parts.append(found := _effects(sweep, metric, batch, each))
            identities.append(reader.of(batch.source, next(iter(found.values())).shape[1]))
        reader.require_all_used()
    parts, identities = processes.interleave(parts), processes.interleave(identities)
    places = list(dict.fromkeys(place for part in parts for place in part))
    if len(set(map(type, places))) > 1:
        raise ValueError(MIXED)
    if odd := [p for p in places if isinstance(p, str) and any(p not in own for own in parts)]:
        raise ValueError(
            f"Only some prompts have the region {odd[0]!r}. Give every prompt that region; it may "
            "be ''."
        )
    grouping, layers = Grouping.of([own for part in identities for own in part]), len(sweep.counts)
    lacking = [np.full((layers, len(part)), np.nan) for part in identities]
    effects = {
        place: np.hstack([part.get(place, none) for part, none in zip(parts, lacking, strict=True)])
        for place in places
    }
    cells = [
        {"layer": layer, "position": place, **_estimate(effects[place][layer], grouping.groups)}
        for layer in range(layers)
        for place in places
    ]
    if not any(cell["examples"] for cell in cells):
        raise ValueError(
            "No token was ablated: no prompt has these positions, or their counterfactuals lack "
            "them. Choose other positions."
        )
    return {"cells": cells, "examples": len(grouping.groups), "groups": grouping.count}


def _effects(sweep: Sweep, metric: Run, batch: Batch, each: bool) -> dict[Place, Effects]:
    cells = sweep.cells(metric, batch, each=each)
    falls = [per_example(c.intact, batch) - per_example(c.ablated, batch) for c in cells]
    require_finite(stacked := torch.stack(falls).cpu())
    by_place: dict[Place, list[Any]] = {}
    for cell, fall in zip(cells, stacked.numpy(), strict=True):
        rows = _examples_with(cell, len(fall))
        by_place.setdefault(cell.place, []).append(np.where(rows.numpy(), fall, np.nan))
    return {place: np.stack(layers) for place, layers in by_place.items()}


def _examples_with(cell: Cell, count: int) -> Bool[Tensor, "*example"]:
    """Those that have a token to ablate, in any of the metric's passes."""
    if count == 1:
        return torch.cat(cell.rows).any()
    if all(len(rows) == count for rows in cell.rows):
        return torch.stack(cell.rows).any(0)
    if len(marks := torch.cat(cell.rows).unique()) > 1:
        raise ValueError(
            "Only some rows have a position of the map, and the metric does not run the "
            "model on one row for each example, so it is unknown which examples count. Run it on "
            "the whole batch at once, or pass batch_size=1."
        )
    return marks[0]


def _estimate(falls: Float[np.ndarray, " example"], groups: Numbers) -> Record:
    """Over the examples that have the position. `None` stands for what they cannot tell."""
    has = ~np.isnan(falls)
    falls, groups = falls[has].astype(float), np.unique(groups[has], return_inverse=True)[1]
    return {
        "effect": float(falls.mean()) if has.any() else None,
        "error": t_half_width(falls, groups=groups) if groups.any() else None,
        "skew": skew_of(falls, groups) if groups.any() else None,
        "examples": len(falls),
    }

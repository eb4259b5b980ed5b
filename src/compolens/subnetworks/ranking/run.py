"""Ranking heads and neurons by how much a metric depends on them."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.groups import Groups, Identities, as_numbers, require_order
from compolens.core.data.stream import Batches
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.run.reading import unit_shapes
from compolens.run.ready import Function
from compolens.run.runner import Ablation, Runner
from compolens.run.scores.metric import default_metric, metric_name
from compolens.run.shortcuts.budget import Budget
from compolens.run.sweep import Sweep
from compolens.subnetworks.edges.runner import EdgeRunner, require_edge_options
from compolens.subnetworks.edges.tables import EDGE, selection_of
from compolens.subnetworks.paths.ends import end_of
from compolens.subnetworks.paths.runner import PathRunner
from compolens.subnetworks.ranking import effects, layers
from compolens.subnetworks.ranking.census import Census
from compolens.subnetworks.ranking.result import LayerMap, Ranking
from compolens.subnetworks.ranking.totals import Totals
from compolens.subnetworks.selection.features import hashes_of, select_features, wants_features
from compolens.subnetworks.selection.idle import without_idle
from compolens.subnetworks.selection.patching import select_units, taps_of
from compolens.subnetworks.selection.units import at_sites, counts_of
from compolens.subnetworks.sets.own_ablation import OwnAblation
from compolens.units.positions import recorded_positions


@in_step
def rank_units(
    model: Any,
    data: Any,
    *,
    granularity: str | list[str] | None = None,
    ablation: Ablation = "counterfactual",
    method: Literal["integrated", "exact"] | None = None,
    metric: Function | None = None,
    weights: names.Patterns | None = None,
    sites: names.Patterns | None = None,
    dictionaries: Mapping[str, Any] | None = None,
    positions: Any = None,
    through: Any = None,
    via: str | None = None,
    groups: Groups = None,
    steps: int | None = None,
    opening: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    cache_gb: float = 1.0,
    accelerator: Any = None,
    progress: bool = True,
) -> Ranking:
    """Measure how much ablating each head, neuron or layer lowers a metric. The model is unchanged.

    Args:
        model: A model of any host.
        data: Batches or single examples. For the default metric and ablation, a batch
            is `{"text": ..., "counterfactual": ..., "correct": ..., "incorrect": ...}`.
        granularity: `"head"` (the default), `"neuron"`, or a list of both. A neuron is a hidden
            unit of an MLP, or a channel of a convolution. `"residual"`, `"attention"` or `"mlp"`
            ablates that whole output of each block. `"edge"` ranks what each head and MLP gives
            to each later one.
        ablation: What an ablated unit is set to: its value on the `"counterfactual"`, its
            `"mean"` over `data`, or `"zero"`.
        method: `"integrated"` gradients estimate all units in a few passes. `"exact"` ablates
            one unit at a time, in a pass for each. By default heads and neurons are integrated,
            and whole layers are exact.
        metric: `metric(model, batch)` returns a number for each example; higher is better. By
            default the logit difference or, for lists of answers, that of their probabilities.
        weights: Rank only the units in the layers of these weights, named as in `find_subnetwork`.
        sites: Instead, rank the channels or dimensions of these sites, as `explain_neurons`
            numbers them.
        dictionaries: For `granularity="feature"`, `{site: sae}`: any object with `encode` and
            `decode`. What it cannot reconstruct is never ablated.
        positions: Ablate only at these tokens: an index, a region's name, a list of them, or a
            slice. For whole layers, `"each"` gives a map by layer and region, or else by token.
        through: Count only what each unit does by way of these receivers, as in `path_test`.
        via: As in `path_test`.
        groups: Examples that are not independent, such as those about one noun: the name of a
            column, a function of an example, or a label for each. Intervals count groups.
        steps: The number of points at which the gradient is taken: 3, or for edges 5.
        opening: How far all units are ablated at the end of those steps. Halfway, an effect is
            near that of ablating the unit alone. With 1, it is the unit's share of the effect of
            ablating all. It is 0.5, or for edges 1.
        seed: Fixes the two halves of the data, which are ranked apart as a check.
        batch_size: For data that comes as single examples; 32 by default.
        cache_gb: Gigabytes for the results that exact passes share, on the CPU.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches.
        progress: Whether to show a bar.

    Examples:
        >>> ranking = cl.rank_units(model, batches, granularity="head")
        >>> circuit = ranking.top(5)
        >>> where = cl.rank_units(model, batches, granularity="residual", positions="each")
    """
    host, processes = host_of(model), ProcessGroup(accelerator, model)
    by_feature = wants_features(granularity, dictionaries, weights=weights, sites=sites)
    whole = granularity in layers.KINDS
    each = isinstance(positions, str) and positions == layers.EACH
    method = ("exact" if whole else "integrated") if method is None else method
    if method not in ("integrated", "exact"):
        raise ValueError(f"method must be 'integrated' or 'exact', not {method!r}.")
    edges = granularity == EDGE
    usual = (5, 1.0) if edges else (3, 0.5)
    steps, opening = usual[0] if steps is None else steps, usual[1] if opening is None else opening
    if edges:
        require_edge_options(ablation, cache_gb, weights=weights, sites=sites, positions=positions)
    require_integer("steps", steps, minimum=1)
    if not (isinstance(opening, Real) and 0 <= opening <= 1):
        raise ValueError(f"opening must be a share from 0 to 1, not {opening!r}.")
    if method == "exact" and (steps, opening) != usual:
        raise ValueError("method='exact' takes no gradients. Leave out steps= and opening=.")
    if whole and not (method == "exact" and weights is None and sites is None):
        raise ValueError(
            f"granularity={granularity!r} ablates every layer in turn, exactly. Leave out "
            "method=, weights= and sites=."
        )
    if each and not whole:
        raise ValueError(
            "positions='each' maps whole layers, so pass granularity='residual', 'attention' or "
            "'mlp'. For heads and neurons, give one position in each call."
        )
    if (via is not None and through is None) or (through is not None and (whole or edges)):
        raise ValueError(
            "through= ranks heads, neurons or features by their paths to some receivers, and via= "
            "names an input of those. Pass such a granularity and through=, or leave both out."
        )
    require_integer("seed", seed, minimum=0)
    batches = Batches(data, batch_size).repeatable()
    with fork_rng(seed), processes.fail_together():
        metric = metric or default_metric(batches)
    hidden, budget = not (progress and processes.is_main), Budget.of(cache_gb)
    settings = {"ablation": ablation, "method": method, "seed": seed, "batch_size": batch_size}
    settings |= {"positions": positions if each else recorded_positions(positions)}
    settings |= {"metric": metric_name(metric), **described(host)}
    if whole:
        require_order(Identities(groups), batches)
        taps = layers.layer_taps(host, str(granularity), metric, batches)
        chosen = 0 if each else positions  # any index, so that convolutions are refused
        sweep = Sweep(host, taps, dict.fromkeys(taps, 1), ablation, chosen, budget)
        settings, found_on = settings | {"granularity": granularity}, fingerprint(host)
        processes.require_same(settings=settings, weights=found_on)
        with torch.inference_mode(False), frozen(host, seed):
            with sweep.open():
                sweep.take_means(metric, batches, processes)
            shown = tqdm(batches, "Ranking", batches.count, disable=hidden, leave=False)
            cells = layers.measured(
                sweep, metric, Batch.each(host, shown), groups, processes, each=each
            )
        return LayerMap._build(cells | {"settings": settings, "fingerprint": found_on})
    runner: Runner | None = None
    if edges:
        with fork_rng(seed), processes.fail_together():
            runner = EdgeRunner(Batch(host, next(batches.peek())))
        selection = selection_of(runner.wiring.graph)
    elif by_feature:
        granularity, selection = "feature", select_features(host, dictionaries, metric, batches)
    elif sites is None:
        granularity = "head" if granularity is None else granularity
        weights = without_idle(host, weights, metric, [batches], processes)
        selection = select_units(host, weights, granularity)
    elif weights is None and granularity in (None, "neuron"):
        granularity, selection = "neuron", at_sites(unit_shapes(host, sites, metric, batches))
    else:
        raise ValueError("sites= says which units to rank. Leave out weights= and granularity=.")
    counts = counts_of(selection.units)
    if through is not None:
        with fork_rng(seed), processes.fail_together():
            end = end_of(host, through, "through", Batch(host, next(batches.peek())), via)
        taps = taps_of(host, selection.units)
        runner = PathRunner(host, taps, counts, ablation, positions, budget, end)
        settings |= {"through": end.record, "via": via}
    runner = runner or Runner(
        host, taps_of(host, selection.units), counts, ablation, positions, budget
    )
    settings |= {"granularity": granularity, "weights": weights and names.as_list(weights)}
    settings |= {"steps": steps, "opening": opening} if method == "integrated" else {}
    settings |= {} if selection.weights else {"sites": list(selection.units)}
    found_on = fingerprint(host)
    processes.require_same(settings=settings | hashes_of(selection.units), weights=found_on)
    passes = 1 if method == "integrated" else sum(counts.values())
    total = batches.count and batches.count * passes
    with (
        torch.inference_mode(False),
        frozen(host, seed) as reseed,
        runner.open(),
        tqdm(desc="Ranking", total=total, disable=hidden, leave=False) as bar,
    ):
        runner.take_means(metric, batches, processes)
        reseed("batches")
        census = Census(batches, groups, processes)
        totals = Totals(sum(counts.values()), np.bincount(census.grouping.groups), seed, processes)
        reseed("batches")  # so that a loader shuffles in the same way again
        with processes.fail_together(), faster_products(host.module):
            for given in batches:
                batch = Batch(host, given)
                if method == "integrated":
                    found = effects.integrated(runner, metric, batch, steps, opening=opening)
                    totals.add(found, census.groups_of(given, len(found)))
                    bar.update()
                    continue
                columns = []
                for column in effects.exact(runner, metric, batch):
                    columns.append(column)
                    bar.update()
                totals.add(torch.stack(columns, 1), census.groups_of(given, len(columns[0])))
    figures = totals.result(net=edges) | {"seen": as_numbers(census.seen).unique()}
    record = {
        "settings": settings,
        "fingerprint": found_on,
        "examples": len(census.grouping.groups),
    }
    record |= {"groups": census.grouping.count}
    record |= {"granularity": selection.granularity, "shapes": selection.shapes()}
    record |= {"width": runner.wiring.width} if isinstance(runner, EdgeRunner) else {}
    return Ranking._of(record, figures, selection.units, OwnAblation.of(settings, runner.means))

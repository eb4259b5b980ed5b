"""A model's wiring, checked on the model itself."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.nested import map_leaves
from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.frozen import frozen
from compolens.hosts.residual.layers import layers_of, refuse
from compolens.hosts.residual.norms import precise
from compolens.hosts.sites.editing import StopForward
from compolens.units.calls import Call
from compolens.units.edges.magnified import magnified_hooks
from compolens.units.edges.passes import Patching, Recording, Tokens, gates_of
from compolens.units.edges.wiring import INPUT, LOGITS, Point, Wiring, gap, tolerance
from compolens.units.taps import Values

_IN_ONE_SUM = 2  # roundings


def checked_wiring(batch: Batch, other: Batch, forward: Forward | None = None) -> Wiring:
    """The wiring, if nothing else writes to the stream, and nothing reads it by another way.

    Between two inputs, the stream must differ by the sum of the writers' differences. And with
    every edge patched, each writer must do what it does on the other input.
    """
    host = batch.host
    host.require_idle()
    if not forward:
        batch, other = _first_row(batch), _first_row(other)
    coarse = tolerance(host) > tolerance(host, 0)
    with torch.inference_mode(False), frozen(host, 0), torch.no_grad():
        wiring = Wiring(host, layers_of(host, lambda: batch.predict(forward)))
        try:
            with magnified_hooks(host) if coarse else nullcontext():
                gaps = _gaps(wiring, batch, other, forward)
        except (RuntimeError, IndexError, KeyError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            refuse(host, f"the blocks do not run with an input for each head ({error!r:.120})")
    rounding = "rounding (load the model in float32), " * coarse
    for what, (found, allowed) in gaps.items():
        if not found <= allowed:
            refuse(
                host,
                f"{what}, by {float(found):.1%}. The cause may be {rounding}a norm, a scale or an "
                "adapter that we do not know, or a hook or edit that is open",
            )
    return wiring


def _gaps(
    wiring: Wiring, batch: Batch, other: Batch, forward: Any
) -> dict[str, tuple[Tensor, float]]:
    """What would be wrong with each part, by how much, and how much rounding explains."""
    source, graph, usual = Recording(), wiring.graph, tolerance(wiring.host)

    def disturbed(point: Point, x: Values, call: Call) -> Values:
        if point == INPUT:  # so that every token differs, whatever the two inputs are
            noise = torch.randn(x.shape, generator=seeds.generator(0, "edges"), device="cpu")
            x = x + noise.to(x) * x.std()
        source(point, x, call)
        source.values[point] = x.clone()
        if point == LOGITS:
            raise StopForward
        return x

    try:
        with wiring.hooked(disturbed), suppress(StopForward):
            other.predict(forward)
    except ValueError as error:  # the model's own; those of the later passes may be ours
        raise RuntimeError(str(error)) from error
    tokens = Tokens.all_in(source.values[INPUT])
    baseline = wiring.all_written(expected := source.at(tokens))

    def run(patched: Mapping[str, Tensor]) -> Patching:
        patching = Patching(wiring, tokens, baseline, gates_of(wiring, patched))

        def edit(point: Point, x: Values, call: Call) -> Values | None:
            if point == INPUT:
                source.require_aligned(wiring.host, x, call, "counterfactual")
            if point == LOGITS:
                patching.values[point] = precise(tokens.picked(x))
                raise StopForward
            changed = patching(point, x, call)
            if point in wiring.projections and changed is not None:
                patching.values[point] = precise(tokens.picked(changed))
            return changed

        with wiring.hooked(edit), suppress(StopForward):
            batch.predict(forward)
        return patching

    plain, gaps = run({}), {}
    sums = plain.changes.cumsum_(0)
    missed = length = sums.new_zeros(())
    for group, (_, writers) in graph.shapes.items():
        stream = plain.values[point := LOGITS if group == "logits" else Point(group, "stream")]
        what = f"the stream at {group!r} differs from the sum of its writers"
        found = stream + sums[writers - 1].to(stream)
        gaps[what] = gap(found, expected[point]), usual
        # In half precision, a whole pass's rounding would hide one layer. One sum's does not.
        last_missed, missed = missed.to(found), found - expected[point]
        last_length, length = length.to(found), stream.norm(dim=1).max(expected[point].norm(dim=1))
        share = (missed - last_missed).norm(dim=1) / length.max(last_length)
        what = f"what is added to the stream before {group!r} is not what its writers give"
        gaps[what] = share.nan_to_num().mean(), tolerance(wiring.host, _IN_ONE_SUM)
    every = run({g: torch.ones(n, dtype=torch.bool, device="cpu") for g, n in graph.counts.items()})
    for group in wiring.sublayers:
        what = f"{group!r} misses its counterfactual value when all its edges are patched"
        gaps[what] = gap(every.values[point := Point(group, "write")], expected[point]), usual
    for point, projection in wiring.projections.items():  # or one head would hide among the others
        found, own = (
            x[point].unflatten(1, (len(projection.readers), -1)) for x in (every.values, expected)
        )
        shares = (found - own).norm(dim=2) / found.norm(dim=2).max(own.norm(dim=2))
        what = f"a head misses its counterfactual input at {projection.weight.name!r}"
        gaps[what] = shares.nan_to_num().median(0).values.max(), usual
    return gaps


def _first_row(batch: Batch) -> Batch:
    host: Host = batch.host
    inputs = batch.as_tokens.inputs if host.tokenizes else batch.inputs
    if isinstance(inputs, Mapping):
        inputs = {key: x for key, x in inputs.items() if key != "labels"}
    rows = batch.count

    def first(x: Any) -> Any:
        return x[:1] if isinstance(x, Tensor) and x.ndim and len(x) == rows else x

    return Batch(host, map_leaves(first, inputs))

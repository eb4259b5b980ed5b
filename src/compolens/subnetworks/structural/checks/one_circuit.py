"""Telling two abilities from two wordings that early layers only pass on to one circuit."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import watching
from compolens.run.ready import called
from compolens.run.scorer import Scorer
from compolens.subnetworks.selection.units import Selection, counts_of
from compolens.subnetworks.structural.attribution import Attribution
from compolens.subnetworks.structural.checks.readout import readout_of
from compolens.subnetworks.structural.experiment import SEARCH, Experiment
from compolens.subnetworks.subnetwork import Subnetwork

_NEEDED = 0.5  # of a subroutine's lead over chance


def only_relayed(found: Mapping[str, Subnetwork]) -> str | None:
    """Units in the first of several layers may only pass on the inputs, whatever follows."""
    if all(own.granularity == "edge" for own in found.values()):
        return None  # different inputs to one circuit are what edges are ranked to find
    for subnetwork in found.values():
        kept = subnetwork._kept_units().items()
        first, *later = (float(subnetwork._scores[group][marks].sum()) for group, marks in kept)
        if not later or first < 9 * sum(later):
            return None
    return (
        "all subroutines' units lie in the first layer, where they may only pass on different "
        "inputs to one circuit. Search the later layers alone, with weights= or dictionaries="
    )


def one_circuit(
    host: Host,
    scorer: Scorer,
    selection: Selection,
    attribution: Attribution,
    experiment: Experiment,
    margin: float,
) -> dict[str, str]:
    """For each subroutine that does not part from another in the last layers that both need, why.

    However many layers lie before those, they may only pass on two wordings of one ability.
    """
    if host.predicts_tokens or selection.granularity == "edge":
        return {}
    counts = counts_of(selection.units)
    layers = _as_they_run(host, scorer, selection)
    layer_of = torch.cat(
        [torch.full((n,), layers.index(g), device="cpu") for g, n in counts.items()]
    )
    readout = readout_of(host, scorer, next(iter(scorer.batches)))
    for name, weight in selection.weights.items():
        unit = selection.units.get(name)
        if readout and unit and unit.side == "output" and weight.owners[0][0] is readout.layer:
            layer_of[layer_of == layers.index(unit.group)] = -1  # modules share the classes too
    every = replace(next(iter(experiment.chosen.values())), density=1.0)
    pairs, reasons = [*itertools.permutations(experiment.chosen, 2)], {}
    for first, layer in reversed([*enumerate(layers)][1:]):
        late = (layer_of >= first).float()
        if first not in layer_of:
            continue
        needed = experiment.damage(attribution.specific(late, [0 * late], every))
        for name, other in [pair for pair in pairs if min(map(needed.__getitem__, pair)) > _NEEDED]:
            pairs.remove((name, other))
            ours, theirs = (attribution.effects(own, SEARCH) * late for own in (name, other))
            damage = experiment.damage(attribution.specific(ours, [theirs], every))
            if damage[name] - damage[other] <= margin:
                reasons[name] = (
                    f"{name} and {other} both need the layers from {layer!r} on, and do not come "
                    "apart there. Earlier units may only pass on different inputs to one circuit"
                )
        if not pairs:
            break
    return reasons


def _as_they_run(host: Host, scorer: Scorer, selection: Selection) -> list[str]:
    """The groups of units, by their last use. A model may list its layers in any order."""
    used, clock = dict.fromkeys(counts_of(selection.units), 0), itertools.count(1)

    def note(group: str) -> None:
        used[group] = next(clock)

    units = selection.units
    reads = {w: partial(note, units[n].group) for n, w in selection.weights.items() if n in units}
    with scorer.processes.fail_together(), torch.no_grad(), watching(host, reads):
        for batches in scorer.read.values():
            for batch in batches[:1]:
                called(scorer.score, batch.anew())
    return scorer.processes.gather(sorted(used, key=used.__getitem__))[0]

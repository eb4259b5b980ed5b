"""Telling two abilities with different answers from one ability that was cut by its answers.

Two classes of a classifier can always be removed without its other two: it is enough to remove
what voices them. So if the model gives each subroutine answers of its own, the subroutines must
also come apart before its readout, the layer that gives the classes.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.core.data.batches import leaves
from compolens.core.data.padding import last_real
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.naming import CONVOLUTIONS, layer_weights
from compolens.run.ready import called
from compolens.run.scorer import Score, Scorer
from compolens.run.shortcuts.logits import picked
from compolens.stats.ridge import Ridge
from compolens.stats.verdicts import Baseline
from compolens.subnetworks.subnetwork import Subnetwork

_LAST_LAYERS = 8  # among which the readout is looked for


class _Readout(NamedTuple):
    """What the last layer got and gave for one test set."""

    layer: nn.Module
    features: Float[Tensor, "example place feature"]
    answers: Int[Tensor, " example"]


def only_voiced(
    host: Host,
    scorer: Scorer,
    found: Mapping[str, Subnetwork],
    baselines: Mapping[str, Baseline],
) -> dict[str, str]:
    """For each subroutine whose subnetwork may only voice its answers, what shows that."""
    if host.predicts_tokens or not all(
        intact := [readout_of(host, scorer, name) for name in found]
    ):
        return {}
    by_name: dict[str, Any] = dict(zip(found, intact, strict=True))
    pairs = [
        (a, b)
        for a, b in itertools.permutations(found, 2)
        if _apart(by_name[a].answers, by_name[b].answers)
    ]
    reasons = {}
    for name, other in pairs:
        opening = f"{name} and {other} have no answer in common, and"
        if found[name].granularity == "edge":
            reasons[name] = (
                f"{opening} for edges it is not checked that they part before the readout"
            )
            continue
        alone = readout_of(host, scorer, name, found[other]._applied(host.model, keep=True))
        features = alone and _read_by(host, found[other], alone)
        groups, answers = scorer.grouping(name).groups, by_name[name].answers
        if features is not None and (accuracy := _decoded(features, answers, groups)):
            reasons[name] = reasons[other] = (
                f"{opening} the subnetwork for {other} works out the answers of {name} too: a "
                f"linear probe before the readout gets {accuracy:.2f} of them"
            )
        elif _needs_readout(host, scorer, name, found[name], by_name[name].layer, baselines[name]):
            reasons[name] = f"{opening} {name} breaks only if its weights in the readout go too"
    return reasons


def readout_of(
    host: Host, scorer: Scorer, test: str, block: AbstractContextManager[None] | None = None
) -> _Readout | None:
    """`None` unless the model gives one row of scores for each example."""
    layers = {weight.owners[0][0] for weight in layer_weights(host).values()}
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    outputs: list[Tensor] = []
    found: list[_Readout | None] = []

    inputs: dict[nn.Module, Any] = {}  # in an nnsight trace, a hook on the output does not get them

    def remember(layer: nn.Module, _: Any, output: Any) -> None:
        x = next(iter(inputs.pop(layer, ())), None)
        if isinstance(x, Tensor) and isinstance(output, Tensor):
            calls[:] = [*calls[-_LAST_LAYERS:], (layer, x, output)]

    def hooks() -> Iterator[Any]:
        for layer in layers:
            yield layer.register_forward_pre_hook(Hook(partial(inputs.__setitem__, layer)))
            yield layer.register_forward_hook(Hook(partial(remember, layer)))
        yield host.module.register_forward_hook(Hook(lambda _, output: outputs.append(output)))

    def scored(score: Score, batch: Batch) -> list[Any]:
        calls.clear()
        outputs.clear()
        scores = called(score, batch)
        found.append(_classified(calls, outputs, batch.real))
        return [scores]

    with host.changeable(), attached(hooks()), block or nullcontext():
        scorer.several(test, scored)
    if not all(scorer.processes.gather(all(found) and len({f and f.layer for f in found}) == 1)):
        return None
    own: Any = found
    parts = scorer.processes.interleave([part[1:] for part in own])
    return _Readout(own[0].layer, *map(torch.cat, zip(*parts, strict=True)))


def _classified(calls: list[Any], outputs: list[Any], real: Tensor | None) -> _Readout | None:
    """The readout is the last layer with an output for each class. Another head may follow it."""
    given = [x for x in leaves(outputs[-1:]) if isinstance(x, Tensor) and x.ndim == 2]
    for scores in [*given, *(output for *_, output in reversed(calls))]:
        for layer, x, output in reversed(calls):
            axis = 1 if isinstance(layer, CONVOLUTIONS) else -1
            fits = scores.ndim == 2 and output.shape[axis] == scores.shape[1] > 1
            if fits and len(x) == len(scores):
                x = x.movedim(axis, -1).reshape(len(x), -1, x.shape[axis]).float()
                padded = real is not None and real.shape == x.shape[:2]
                last = last_real(real if padded else x.new_ones(x.shape[:2]))  # type: ignore[arg-type]
                # It may be pooled over the positions, or read at either end.
                places = torch.stack([x.mean(1), x[:, 0], picked(x, last[:, None])[:, 0]], 1)
                return _Readout(layer, places.cpu(), scores.argmax(1).cpu())
    return None


def _apart(ours: Int[Tensor, " example"], theirs: Int[Tensor, " other"]) -> bool:
    """Whether the two sets' answers differ, but for the model's mistakes."""
    size = int(max(ours.max(), theirs.max())) + 1
    shares = [answers.bincount(minlength=size) / len(answers) for answers in (ours, theirs)]
    return float(torch.minimum(*shares).sum()) < 0.25


def _read_by(host: Host, subnetwork: Subnetwork, readout: _Readout) -> Float[Tensor, "example own"]:
    """The last hidden neurons are masked in the readout, after its input was seen."""
    weights, kept = subnetwork._weights_in(host), subnetwork._kept_units()
    for name, unit in subnetwork._units.items():
        if unit.side == "input" and weights[name].owners[0][0] is readout.layer:
            return readout.features[..., kept[unit.group]].flatten(1)
    return readout.features.flatten(1)


def _decoded(
    features: Float[Tensor, "example feature"],
    answers: Int[Tensor, " example"],
    groups: Int[np.ndarray, " example"],
) -> float | None:
    """A probe's accuracy on held-out groups, if it is nearer to perfect than to guessing."""
    fold = torch.from_numpy(groups if len(groups) == len(answers) else np.arange(len(answers)))
    fold = torch.randperm(len(answers), generator=torch.Generator().manual_seed(0))[fold] % 2 == 0
    labels, right = answers.unique(return_inverse=True)[1], 0
    if min(fold.sum(), (~fold).sum()) < 2:
        return None
    for train in (fold, ~fold):
        probe = Ridge(features[train].double(), features[~train].double())
        guesses = probe.predict(nn.functional.one_hot(labels)[None, train].double())[0]
        right += int((guesses.argmax(1) == labels[~train]).sum())
    accuracy, guessing = right / len(labels), int(labels.bincount().max()) / len(labels)
    return accuracy if accuracy > (1 + guessing) / 2 else None


def _needs_readout(
    host: Host,
    scorer: Scorer,
    test: str,
    subnetwork: Subnetwork,
    readout: nn.Module,
    baseline: Baseline,
) -> bool:
    weights = subnetwork._weights_in(host)
    # Hidden neurons are masked where the next layer reads them.
    hidden = {name for name, unit in subnetwork._units.items() if unit.side != "output"}
    spared = {
        name: torch.zeros_like(mask)
        for name, mask in subnetwork._masks.items()
        if name not in hidden and weights[name].owners[0][0] is readout
    }
    if not spared:
        return False
    block = subnetwork._derived(subnetwork._masks | spared)._applied(host.model, keep=False)
    return baseline.intact.value - scorer(block, only=test)[test].mean() <= baseline.threshold.value

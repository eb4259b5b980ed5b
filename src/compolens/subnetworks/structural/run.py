"""The structural test of Lepori, Serre and Pavlick (2023), with its controls."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.groups import Groups, groups_by_set
from compolens.core.data.stream import Batches
from compolens.core.results import saved
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.run.ready import Function
from compolens.run.runner import Ablation
from compolens.run.scorer import Score, Scorer
from compolens.run.scores.metric import Metric
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.reuse import SharedProducts
from compolens.stats.verdicts import INCONCLUSIVE, Finding
from compolens.subnetworks.edges.runner import EdgeRunner, require_edge_options
from compolens.subnetworks.edges.tables import EDGE, selection_of
from compolens.subnetworks.selection.features import select_features, wants_features
from compolens.subnetworks.selection.idle import without_idle
from compolens.subnetworks.structural.attribution import Attribution
from compolens.subnetworks.structural.bench import Bench
from compolens.subnetworks.structural.data.cues import cue_comes_last, default_place
from compolens.subnetworks.structural.data.held_out import held_out
from compolens.subnetworks.structural.data.subroutine import Subroutine
from compolens.subnetworks.structural.experiment import Plan
from compolens.subnetworks.structural.learned import LearnedMasks
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.structural.verdict import Criteria, cannot_do
from compolens.subnetworks.training.job import Job, Loss, checked_positions
from compolens.subnetworks.training.settings import Search, grid

MAX_SUBROUTINES, MAX_SEEDS = 32, 100


@in_step
def structural_test(
    model: Any,
    subroutines: Mapping[str, Subroutine],
    *,
    loss: Loss | None = None,
    score: Score | None = None,
    metric: Function | None = None,
    ablation: Ablation | None = None,
    weights: names.Patterns | None = None,
    dictionaries: Mapping[str, Any] | None = None,
    groups: Groups | Mapping[str, Groups] = None,
    seeds: int = 3,
    seed: int = 0,
    search: Search | None = None,
    chance: float | None = None,
    competence: float = 0.8,
    margin: float = 0.2,
    control: Literal["count", "magnitude"] = "count",
    retry: bool = True,
    stop_early: bool = False,
    batch_size: int | None = None,
    checkpoint: saved.PathLike | None = None,
    cache_gb: float = 1.0,
    accumulate: int = 1,
    memory_budget: float | None = None,
    accelerator: Any = None,
    progress: bool = True,
    **settings: Any,
) -> StructuralTest:
    """Find a subnetwork for each subroutine, and test whether it can be removed alone.

    Args:
        model: A model of any host, trained on a task that needs all the subroutines.
        subroutines: From 2 to 32, by name.
        loss: `loss(model, batch)` trains the masks, or ranks the units. By default it is
            `losses.logit_diff` or, for pairs of sentences, `losses.minimal_pairs`.
        score: `score(model, batch)` returns accuracies from 0 to 1: one per example, or their
            mean, which gives wider intervals. By default, the accuracy that goes with that loss.
        metric: In place of both, a number for each example that is above 0 where it is right.
        ablation: What a removed head or neuron is set to: `"zero"`, its `"mean"` over all training
            data, or its value on each batch's `"counterfactual"`. By default zero for a learned
            mask; under attribution, the counterfactual if the data has one, and else the mean.
        weights: The weights to search, as in `find_subnetwork`.
        dictionaries: With `method="attribution"`, rank these features instead, as in `rank_units`.
        groups: Examples that are not independent, such as those about one noun: the name of a
            column, a function of an example, or each subroutine's labels for its test examples.
            Intervals count groups. The batches of `Subroutine.split` bring their own.
        seeds: The number of masks per subroutine, at most 100.
        seed: Fixes the result.
        search: Settings to try, such as `{"penalty": [0.3, 3], "weights": [...]}`. Each
            subroutine gets the one with the most specific ablation on the validation data.
        chance: The score of guessing. By default, the score with all selected weights ablated.
        competence: The score that the intact model and each subnetwork must reach.
        margin: The smallest effect that counts, as a share of the intact model's lead over chance.
        control: What the random masks match in each weight: the `"count"` of kept units, or their
            `"magnitude"` as well.
        retry: Whether a mask that fails on the validation data, among others that work, is
            trained once more with a new seed.
        stop_early: Train no mask if the verdict is known beforehand to be `"inconclusive"`. By
            default that is a warning, and the masks are trained all the same.
        batch_size: For data that comes as single examples; 32 by default.
        checkpoint: A folder. The same call resumes from it.
        cache_gb: Memory for the results that passes share, on the CPU.
        accumulate: The batches in one step of a mask's training.
        memory_budget: The bytes that a search may take on each device, as in `find_subnetwork`.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of every set.
        progress: Whether to show bars.
        **settings: `steps`, `density`, `granularity`, `positions`, `method`, `penalty`,
            `learning_rate`, `initial_score` or `magnitude_prior`, as in `find_subnetwork`.
            Without a density, the penalty is 0.01 by default. `method="attribution"` trains
            nothing, and ranks units as `rank_units` does, with its `granularity`, `steps` and
            `positions`. The default is heads and neurons at a causal language model's last token,
            and otherwise neurons at all positions. `density` is then the share of the units, by
            default chosen on the validation data. `granularity="edge"` ranks edges in that way.

    Examples:
        >>> tense, number = cl.Subroutine.split(tense_rows), cl.Subroutine.split(number_rows)
        >>> result = cl.structural_test(model, {"tense": tense, "number": number})
    """
    host, processes = host_of(model), ProcessGroup(accelerator, model)
    progress = progress and processes.is_main
    _require_subroutines(subroutines)
    require_integer("seeds", seeds, minimum=1, maximum=MAX_SEEDS)
    measure, budget = Metric.of(metric, loss, score), Budget.of(cache_gb)
    criteria = Criteria(chance, competence, margin)
    if control not in ("count", "magnitude"):
        raise ValueError(f"control must be 'count' or 'magnitude', not {control!r}.")
    if by_edge := settings.get("granularity") == EDGE:
        unusable = {"weights": weights, "positions": settings.get("positions")}
        require_edge_options(ablation := ablation or "counterfactual", cache_gb, **unusable)
        if settings.setdefault("method", "attribution") != "attribution" or control != "count":
            raise ValueError(
                "The structural test ranks edges, and they have no weights to match. Leave out "
                "method= and control=."
            )
    ranked = settings.get("method") == "attribution"
    if ranked and (accumulate != 1 or memory_budget is not None):
        raise ValueError(
            "method='attribution' trains no mask, so accumulate= and memory_budget= would change "
            "nothing. Leave them out. To use less memory, make the batches smaller."
        )
    if by_feature := wants_features(settings.get("granularity"), dictionaries, weights=weights):
        settings["granularity"] = "feature"
        if not ranked or control != "count":
            raise ValueError(
                "Features have no weights to mask or to match. Pass method='attribution', and "
                "leave out control=."
            )
    positions = None if ranked else settings.pop("positions", None)
    positions = checked_positions(positions, settings.get("granularity", "weight"))
    method: Any = Attribution if ranked else LearnedMasks
    search = Attribution.default_search(settings) if ranked and not search else search
    changes = grid(search, method.searchable)
    batches = partial(Batches, batch_size=batch_size, may_be_batched=True)
    train, validation, test = (
        {
            name: batches(getattr(data, split), name=f"the {split} data of {name!r}")
            for name, data in subroutines.items()
        }
        for split in ("train", "validation", "test")
    )
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    with processes.fail_together():
        if folder and processes.is_main:
            saved.require_writable(folder)
    if not (by_feature or by_edge or any("weights" in change for change in changes)):
        weights = without_idle(host, weights, measure.accuracy, test.values(), processes)
    given = {"weights": weights, "seed": seed} | settings
    with fork_rng(seed), processes.fail_together():
        test = {name: own.repeatable() for name, own in test.items()}
        place = default_place(host, test.values(), given) if ranked and not by_edge else {}
        obstacle = cue_comes_last(host, train, test) if place else None
    given |= {key: value for key, value in place.items() if given.get(key) is None}
    obstacle = next(filter(None, processes.gather(obstacle)), None)
    resolved = [method.resolve(given | change) for change in changes]
    edges = None
    if by_feature:
        selection = select_features(host, dictionaries, measure.accuracy, next(iter(test.values())))
    elif by_edge:
        with fork_rng(seed), processes.fail_together():
            edges = EdgeRunner(Batch(host, next(next(iter(test.values())).peek())))
        selection = selection_of(edges.wiring.graph)
    else:
        selection = method.select(host, resolved)
    open_blocks = described(host)
    with torch.inference_mode(False), frozen(host, seed) as reseed:
        shared = SharedProducts(host.module, budget)
        scorer = partial(
            Scorer, host, measure.accuracy, reseed=reseed, processes=processes, shared=shared
        )
        by_set, tested, seen = groups_by_set(groups, test), {}, {}
        for sets in (test, validation, train) if ranked else (test, validation):
            reseed("scored data")
            with processes.fail_together():  # a second pass may give other examples, or none
                sets |= {name: Batches(list(batches)) for name, batches in sets.items()}
        for name, own in test.items():
            tested[name], by_set[name], seen[name] = held_out(
                host, name, list(own), (train[name], validation[name]), by_set[name], processes
            )
        left_out = _incompetent(scorer(tested, groups=by_set), competence) if len(test) > 2 else {}
        for name in left_out:
            del train[name], validation[name], tested[name], by_set[name]
        scorers = scorer(validation), scorer(tested, groups=by_set)
        matched = control == "magnitude"
        bench = Bench(host, selection, measure, *scorers, criteria, budget, matched, obstacle)
        candidates = list(zip(changes, resolved, strict=True))
        of_training = None if isinstance(groups, Mapping) else groups
        plan = Plan(candidates, seeds, stop_early, progress, of_training)
        if ranked:
            outcome = bench.rank(train, ablation, plan, folder, edges)
        else:
            jobs = {
                name: Job(
                    host,
                    measure.loss,
                    train[name],
                    bench.cache,
                    checkpoint=folder and folder / f"subroutine-{index + 1}",
                    label=f"Mask for {name}" if progress else None,
                    require_reach=False,
                    processes=processes,
                    accumulate=accumulate,
                    memory_budget=memory_budget,
                    ablation=ablation or "zero",
                    positions=positions,
                    mean_data=list(train.values()),
                )
                for index, name in enumerate(subroutines)
                if name in train
            }
            outcome = bench.learn(jobs, plan, retry=retry)
    first, *others = map(method.record, resolved)
    record = {
        key: value for key, value in first.items() if all(o.get(key) == value for o in others)
    }
    record |= {"seeds": seeds, "seed": seed, **vars(criteria), "ablation": outcome.ablation}
    record |= {"control": control} | ({} if ranked else {"retry": retry, "accumulate": accumulate})
    record |= {} if positions is None else {"positions": positions}
    record |= {"sites": list(selection.units)} if by_feature else {}
    record |= {"batch_size": batch_size, "search": changes if search else None}
    return outcome.result(
        record | {"retrained": outcome.experiment.retrained} | open_blocks, left_out, seen
    )


def _incompetent(scorer: Scorer, competence: float) -> dict[str, Finding]:
    """The subroutines that the model cannot do, if at least two others remain to be compared."""
    intact = {name: float(scores.mean()) for name, scores in scorer().items()}
    failed = {
        name: Finding(INCONCLUSIVE, f"{cannot_do(name, score, competence)} It is left out.")
        for name, score in intact.items()
        if score < competence
    }
    return failed if len(intact) - len(failed) >= 2 else {}


def _require_subroutines(subroutines: Any) -> None:
    if not isinstance(subroutines, Mapping) or not all(
        isinstance(name, str) and isinstance(data, Subroutine) for name, data in subroutines.items()
    ):
        raise TypeError("subroutines must be {name: Subroutine(train, validation, test)}.")
    if len(subroutines) > MAX_SUBROUTINES:
        raise ValueError(
            f"Each of the {len(subroutines)} subroutines would be scored on all others. At most "
            f"{MAX_SUBROUTINES} can be. Test them in smaller sets."
        )
    if len(subroutines) < 2:
        raise ValueError(
            "The test needs two subroutines or more: it asks whether removing one spares another."
        )

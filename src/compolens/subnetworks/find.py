"""Finding the weights that a loss depends on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict, Unpack, overload

import torch

from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.stream import Batches
from compolens.core.results import saved
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.run.ready import Function
from compolens.run.runner import Ablation
from compolens.run.scores.metric import Metric
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.subnetworks.edges.tables import EDGE
from compolens.subnetworks.selection.idle import without_idle
from compolens.subnetworks.selection.units import Granularity, select
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training.job import Job, Loss, checked_positions
from compolens.subnetworks.training.loop import Training
from compolens.subnetworks.training.matching import Matching, metric_for_edges
from compolens.subnetworks.training.penalty import suited_penalty
from compolens.subnetworks.training.settings import (
    TUNABLE,
    Method,
    Search,
    grid,
    resolve,
    resolve_for,
)


class _Options(TypedDict, total=False):
    """The keyword arguments that the two overloads share, for type checkers and editors."""

    loss: Loss | None
    metric: Function | None
    weights: names.Patterns | None
    steps: int
    seed: int
    granularity: Granularity
    method: Method
    ablation: Ablation | None
    positions: Any
    penalty: float | None
    learning_rate: float | None
    initial_score: float | None
    magnitude_prior: float | None
    batch_size: int | None
    validation: Any
    search: Search | None
    restoration: bool
    callback: Callable[[dict[str, Any]], Any] | None
    checkpoint: saved.PathLike | None
    checkpoint_every: int | None
    cache_gb: float
    accumulate: int
    memory_budget: float | None
    accelerator: Any
    progress: bool


@overload
def find_subnetwork(
    model: Any, data: Any, *, density: Sequence[float], **options: Unpack[_Options]
) -> list[Subnetwork]: ...
@overload
def find_subnetwork(
    model: Any, data: Any, *, density: float | None = None, **options: Unpack[_Options]
) -> Subnetwork: ...
@in_step
def find_subnetwork(
    model: Any,
    data: Any,
    *,
    loss: Loss | None = None,
    metric: Function | None = None,
    weights: names.Patterns | None = None,
    steps: int = 200,
    seed: int = 0,
    density: float | Sequence[float] | None = None,
    granularity: Granularity = "weight",
    method: Method = "continuous_sparsification",
    ablation: Ablation | None = None,
    positions: Any = None,
    penalty: float | None = None,
    learning_rate: float | None = None,
    initial_score: float | None = None,
    magnitude_prior: float | None = None,
    batch_size: int | None = None,
    validation: Any = None,
    search: Search | None = None,
    restoration: bool = True,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    checkpoint: saved.PathLike | None = None,
    checkpoint_every: int | None = None,
    cache_gb: float = 1.0,
    accumulate: int = 1,
    memory_budget: float | None = None,
    accelerator: Any = None,
    progress: bool = True,
) -> Subnetwork | list[Subnetwork]:
    """Learn a binary mask over frozen weights that keeps a loss low. The model is not changed.

    Args:
        model: A TransformerLens, nnsight, Hugging Face or plain torch model.
        data: Batches or single examples.
        loss: `loss(model, batch)` returns a scalar. Only magnitude pruning needs none.
        metric: In place of `loss`, a number for each example that should stay above 0. A mask
            over edges matches the whole model's instead; by default as in `rank_units`.
        weights: Names or globs over `compolens.weights(model)`; a leading `!` leaves matches out.
            By default all but the embeddings, and layers that never run; for heads, the attention
            weights; for neurons, the hidden units of the MLPs.
        steps: The number of updates.
        seed: The same seed gives the same result.
        density: The share of the selected entries to keep. A list gives nested subnetworks from
            one run, which shares its steps among them. With `None`, the penalty decides.
        granularity: What is kept or dropped whole: `"weight"`, `"neuron"`, `"head"`, `"expert"`
            or `"edge"`.
        method: `"continuous_sparsification"`, `"hard_concrete"` or `"magnitude"`.
        ablation: What a dropped head or neuron is set to: `"zero"`, its `"mean"` over `data`, or
            its value on each batch's `"counterfactual"`. Single weights can only be zero, which is
            the default, and edges only counterfactual.
        positions: Drop heads or neurons only at these tokens: an index, a region's name, a list of
            them or a slice. `only` and `ablated` then do the same.
        penalty: The objective is `loss + penalty * density`. With a density, the default is lower
            for a small loss.
        learning_rate: Adam's learning rate for the scores. For single weights and a density, the
            default follows from their number, the density and the steps.
        initial_score: Where the scores start. A unit is kept if its score ends above 0.
        magnitude_prior: How much higher the scores of large weights start; with 0, all start equal.
            For edges, those that a ranking finds important.
        batch_size: For data that comes as single examples; 32 by default.
        validation: Held-out data, on which the history tracks the hard mask's loss.
        search: Settings to try, as `{"penalty": [0.3, 1, 3]}` or a list of dicts. The one with
            the lowest objective on the validation data wins.
        restoration: Whether to measure a learned mask with what it dropped restored at random.
        callback: Called after each step with that step's row of the history, as a dict.
        checkpoint: A folder. The same call resumes from it, to the same mask.
        checkpoint_every: Steps between checkpoints; by default a tenth of the run.
        cache_gb: Gigabytes in which to cache the activations before the first masked weight, or
            for edges those of the counterfactuals (CPU).
        accumulate: The number of batches in one step. Their losses are weighted by their sizes.
        memory_budget: The bytes that the search may take on each device, beside the model and its
            activations. By default, what is free. A search that needs more is refused.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches.
        progress: Whether to show a bar.

    Returns:
        A `Subnetwork`, or a list of them if `density` is a list.

    Examples:
        >>> subnet = cl.find_subnetwork(model, batches, loss=cl.losses.logit_diff, density=0.1)
    """
    host, processes = host_of(model), ProcessGroup(accelerator, model)
    trained = loss if metric is None else Metric.of(metric, loss).loss
    if edges := granularity == EDGE:
        other = None if ablation == "counterfactual" else ablation
        unusable = {"weights": weights, "ablation": other, "memory_budget": memory_budget}
        metric = metric_for_edges(metric, loss, **unusable)
    loss, ablation = trained, ablation or ("counterfactual" if edges else "zero")
    arguments: dict[str, Any] = {
        **{"method": method, "granularity": granularity, "weights": weights, "steps": steps},
        **{"seed": seed, "density": density, "penalty": penalty, "learning_rate": learning_rate},
        **{"initial_score": initial_score, "magnitude_prior": magnitude_prior},
    }
    given, positions = resolve(**arguments), checked_positions(positions, granularity)
    changes = grid(search, (*TUNABLE, "steps", "method"))
    candidates = [resolve(**arguments | change) for change in changes]
    if search is not None and validation is None:
        raise ValueError("search= compares its settings on held-out data. Add validation=.")
    require_integer("accumulate", accumulate, minimum=1)  # Job checks too late for its use below
    if checkpoint_every is not None:
        require_integer("checkpoint_every", checkpoint_every, minimum=1)
        if checkpoint is None:
            raise ValueError("checkpoint_every= needs a folder to save in. Add checkpoint=.")
    if not any(candidate.trains for candidate in candidates):
        unused: dict[str, Any] = {"checkpoint": checkpoint, "positions": positions}
        unused |= {name: arguments[name] for name in TUNABLE}
        unused |= {"accumulate": accumulate if accumulate > 1 else None}
        unused |= {"validation": validation} if search is None else {}
        if listed := [f"{name}=" for name, value in unused.items() if value is not None]:
            raise ValueError(
                f"method='magnitude' trains nothing, so it has no use for {', '.join(listed)}. "
                "Leave that out, or choose a method that learns."
            )
    if not (edges or callable(loss)) and (given.trains or search is not None):
        raise TypeError(
            "loss must be a function loss(model, batch), such as compolens.losses.next_token."
        )
    batches = Batches(data, batch_size)
    if validation is not None:
        validation = Batches(validation, batch_size, name="validation", may_be_batched=True)
    if given.trains and not edges:
        arguments["weights"] = without_idle(host, weights, loss, [batches], processes)  # type: ignore[arg-type]
        given, *candidates = (resolve(**arguments | change) for change in [{}, *changes])
    if granularity == "weight":  # the default learning rate follows from their number
        entries = select(host, arguments["weights"], granularity).size
        given, *candidates = (resolve_for(entries, **arguments | c) for c in [{}, *changes])
    recur = batches.recur_within(steps * accumulate * len(candidates))
    budget, matching = Budget.of(cache_gb if recur else 0), None
    if edges:
        read = [batches] if search is None else [batches, validation]
        most = accumulate * sum(candidate.steps for candidate in candidates)
        how: Any = {"seed": seed, "accelerator": accelerator, "progress": progress}
        matching = Matching.of(host, metric, read, most=most, budget=budget, **how)
        loss, budget = Metric.of(matching.metric).loss, Budget(0)
    job = Job(
        host,
        loss,  # type: ignore[arg-type]
        batches,
        PrefixCache(host, budget),
        validation,
        callback,
        None if checkpoint is None else Path(checkpoint).expanduser(),
        checkpoint_every,
        "Finding a subnetwork" if progress and processes.is_main else None,
        restoration=restoration,
        processes=processes,
        accumulate=accumulate,
        memory_budget=memory_budget,
        ablation=ablation,
        positions=positions,
        matching=matching,
    )
    if not (job.masks_weights or all(candidate.trains for candidate in candidates)):
        idle = "positions=" if ablation == "zero" else f"ablation={ablation!r}"
        raise ValueError(
            f"method='magnitude' never runs the model, so {idle} would change nothing. Leave it "
            "out, or choose a method that learns."
        )
    if given.trains and given.densities and penalty is None and not edges:
        given = replace(given, penalty=suited_penalty(job, given))
        candidates = [
            replace(c, penalty=given.penalty) if own.get("penalty") is None else c
            for c, own in zip(candidates, changes, strict=True)
        ]
    if search is None:
        found = Training(job, given).run()
    else:
        trials = (
            Training(job.variant(f"setting-{index + 1}"), candidate).run()
            for index, candidate in enumerate(candidates)
        )
        found = _best(job, changes, trials, 0 if given.densities else given.penalty, seed)
    return found if isinstance(density, Iterable) else found[0]


def _best(
    job: Job,
    changes: list[dict[str, Any]],
    trials: Iterable[list[Subnetwork]],
    penalty: float,
    seed: int,
) -> list[Subnetwork]:
    """The trial with the lowest objective. All are compared under the same penalty."""
    rows: list[dict[str, Any]] = []
    for change, found in zip(changes, trials, strict=True):
        loss = fmean(_validation_loss(job, subnetwork, seed) for subnetwork in found)
        density = fmean(subnetwork.density for subnetwork in found)
        objective = loss + penalty * density
        if all(objective < row["objective"] for row in rows):
            best, winner = found, len(rows)
        rows.append(change | {"density": density, "validation_loss": loss, "objective": objective})
    rows = [row | {"chosen": index == winner} for index, row in enumerate(rows)]
    for subnetwork in best:
        subnetwork._record["search"] = rows
    return best


def _validation_loss(job: Job, subnetwork: Subnetwork, seed: int) -> float:
    history = subnetwork._record["history"]
    if history and history[-1]["validation_loss"] is not None:
        return history[-1]["validation_loss"]
    with frozen(job.host, seed), torch.no_grad(), subnetwork.only(job.host.model):
        return job.validation_loss()

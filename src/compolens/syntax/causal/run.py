"""The causal test: does erasing a feature cost more than erasing as many random directions?"""

import gc
from collections.abc import Callable, Mapping
from typing import Any

from compolens.core.data.groups import Groups
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.detect import in_step
from compolens.run.ready import Function
from compolens.run.scorer import Score
from compolens.syntax.causal.experiment import Experiment
from compolens.syntax.causal.result import CausalTest
from compolens.syntax.erasers.scrubber import Scrubber

Scrubbers = Scrubber | Mapping[str, Scrubber]


@in_step
def causal_test(
    model: Any,
    data: Mapping[str, Any],
    *,
    scrubbers: Scrubbers,
    score: Score | None = None,
    metric: Function | None = None,
    subnetwork: Any = None,
    groups: Groups | Mapping[str, Groups] = None,
    chance: float | None = None,
    margin: float = 0.1,
    controls: int = 3,
    batch_size: int | None = None,
    seed: int = 0,
    accelerator: Any = None,
    progress: bool = True,
) -> CausalTest:
    """Score a model, and its subnetwork, with each feature erased or swapped, and with controls.

    Args:
        model: A model of any host. It is not changed.
        data: Batches for each split, such as `{"test": ..., "generalization": ...}`. `does not`
            needs batches that also have the inputs and labels that the scrubber was fitted on.
        scrubbers: `{feature name: Scrubber}`, or one scrubber. Each is fitted again for weights
            other than its own, such as the subnetwork's. A loaded one has no data for that: it
            is applied as it is, and takes the labels of a split from its `tags`.
        score: `score(model, batch)` gives accuracies from 0 to 1, best one for each example.
        metric: In its place, a number for each example that is above 0 where it is right.
        subnetwork: A `Subnetwork`, to repeat the table inside `subnetwork.only(model)`.
        groups: Examples that are not independent: a column's name, a function of an example, or
            each split's labels. Intervals count groups.
        chance: What guessing scores. It is known for `exact_match` and `minimal_pairs`. For other
            scores it is by default what the model gets with the scrubber's sites mean-ablated.
        margin: The share of the lead over chance below which a loss does not count.
        controls: The number of random erasures for each feature.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Fixes the controls.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of every split.
        progress: Whether to show a bar.

    Examples:
        >>> splits, scrubbers = {"test": batches}, {"number": scrubber}
        >>> test = cl.causal_test(model, splits, scrubbers=scrubbers, score=cl.accuracy.logit_diff)
    """
    test = Experiment.of(locals())
    test.run(model, subnetwork, {})
    return test.result(None)


@in_step
def layer_sweep(
    model: Any,
    data: Mapping[str, Any],
    *,
    scrubbers: Scrubbers,
    score: Score | None = None,
    metric: Function | None = None,
    subnetwork: Any = None,
    groups: Groups | Mapping[str, Groups] = None,
    chance: float | None = None,
    margin: float = 0.1,
    controls: int = 3,
    batch_size: int | None = None,
    seed: int = 0,
    accelerator: Any = None,
    progress: bool = True,
) -> CausalTest:
    """`causal_test` at each of a scrubber's sites alone, with an eraser fitted for that site.

    The tables gain the column `site`.

    Examples:
        >>> sweep = cl.layer_sweep(model, splits, scrubbers=scrubbers, score=cl.accuracy.logit_diff)
    """
    test = Experiment.of(locals())
    test.require_fit_data("layer_sweep")
    test.run(model, subnetwork, {}, by_site=True)
    return test.result("site")


def checkpoint_sweep(
    checkpoints: Mapping[Any, Any],
    data: Mapping[str, Any],
    *,
    load: Callable[[Any], Any],
    scrubbers: Scrubbers,
    score: Score | None = None,
    metric: Function | None = None,
    subnetwork: Any = None,
    groups: Groups | Mapping[str, Groups] = None,
    chance: float | None = None,
    margin: float = 0.1,
    controls: int = 3,
    batch_size: int | None = None,
    seed: int = 0,
    accelerator: Any = None,
    progress: bool = True,
) -> CausalTest:
    """`causal_test` on each checkpoint of a training run, with its erasers fitted again.

    `checkpoints` maps each step to what `load` turns into a model, such as a folder. One model is
    held at a time. `subnetwork` may be a function that finds one for each model. The tables gain
    the column `step`.

    Examples:
        >>> runs = {1000: "run/1000", 2000: "run/2000"}
        >>> sweep = cl.checkpoint_sweep(runs, splits, load=load, scrubbers=scrubbers, score=score)
    """
    if not isinstance(checkpoints, Mapping) or not checkpoints:
        raise TypeError(
            "checkpoints must map each step to what load= takes: {100: 'run/100', ...}."
        )
    steps = [step.item() if hasattr(step, "item") else step for step in checkpoints]
    if not all(isinstance(step, int | float | str) for step in steps):
        raise TypeError("The keys of checkpoints must be numbers or strings, such as the steps.")
    test = Experiment.of(locals())
    test.require_fit_data("checkpoint_sweep")
    for step, checkpoint in zip(steps, checkpoints.values(), strict=True):
        with fork_rng(seed):
            model = load(checkpoint)
        test.run(model, subnetwork(model) if callable(subnetwork) else subnetwork, {"step": step})
        del model
        gc.collect()  # hooks leave cycles, which would keep the model beside the next
    return test.result("step")

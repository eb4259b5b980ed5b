"""The composition test (after Geiger et al., 2021 and 2024, and Huang et al., 2024)."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.composition.bench import Bench
from compolens.composition.cases import halves_of
from compolens.composition.choices import Choice
from compolens.composition.grid import read_grid
from compolens.composition.plan import Plan
from compolens.composition.record import recorded
from compolens.composition.result import CompositionTest
from compolens.composition.trial import Trial
from compolens.composition.untrained import untrained
from compolens.composition.verdict import Judge
from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.groups import Groups
from compolens.core.runtime import seeds
from compolens.core.runtime.linear import faster_products
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.hosts.weights.naming import maskable_weights, require_loaded
from compolens.run.shortcuts.budget import Budget
from compolens.units.positions import recorded_positions


@in_step
def composition_test(
    model: Any,
    data: Any,
    *,
    factors: Sequence[str],
    answer: str | None = "answer",
    groups: Groups = None,
    sites: names.Patterns | None = None,
    positions: Any = None,
    readout: bool | None = None,
    unseen: Any = None,
    forward: Forward | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    cache_gb: float = 1.0,
    progress: bool = True,
) -> CompositionTest:
    """Take each part from a different example, and see whether the model puts them together.

    Nothing is trained, and the model is not changed.

    Args:
        model: A model of any host.
        data: A list of dicts, a DataFrame or a dataset. Each example has its input as `"text"`,
            `"images"`, `"input"` or `"input_ids"`, a level of each factor, and its answer.
        factors: The columns of 2 to 4 factors, with up to 40 levels each.
        answer: The column of the answer: text, a token's id, or a class by number or name. With
            `None`, each combination is its own answer, which a readout gives.
        groups: Examples that are not independent, such as those about one noun: the name of a
            column, a function of an example, or a label for each. No fit sees the groups that it
            is tested on, and intervals count groups.
        sites: Names or globs over `compolens.sites(model)`; by default the outputs of all blocks.
            The last block is always tested.
        positions: An index, a list, a slice or a region's name; by default where the answer is
            read. Over several, a part is read from their mean and written to each. The last of
            several sites is always tested where the answer is read.
        readout: Whether to fit a linear readout on the last site. By default it is fitted if the
            model has no output for these answers.
        unseen: Rows with the factors and the answer, for combinations that have no example. They
            are recombined too, and have no say in the verdict.
        forward: `forward(model, batch)` runs the model, where the default would not.
        seed: Fixes the halves of the groups, the cases and the controls.
        batch_size: The number of examples in one pass: by default 32, or 128 short prompts.
        cache_gb: Gigabytes for the results that passes share, on the CPU.
        progress: Whether to show a bar.

    Examples:
        >>> composition = cl.composition_test(model, table, factors=["tense", "number"])
        >>> verdict, by_site = composition.verdict, composition.to_frame()
    """
    host, budget = host_of(model), Budget.of(cache_gb)
    require_integer("seed", seed, minimum=0)
    if batch_size is not None:
        require_integer("batch_size", batch_size, minimum=1)
    if not (readout is None or isinstance(readout, bool)) or (answer is None and readout is False):
        raise ValueError("readout must be True, False or None, and answer=None needs a readout.")
    require_loaded(host)

    def text_is_a_label(row: Any) -> bool:
        return forward is None and Batch(host, dict.fromkeys(row, "")).text_is_a_label

    grid = read_grid(data, factors, answer, groups, unseen, text_is_a_label)
    rng = seeds.numpy_generator(seed, "cases")
    halves = halves_of(grid, rng)
    settings = {"factors": [factor.name for factor in grid.factors], "answer": answer, "seed": seed}
    settings |= {"positions": recorded_positions(positions), "batch_size": batch_size}
    settings |= described(host)
    with (
        torch.inference_mode(False),
        frozen(host, seed),
        torch.no_grad(),
        tqdm(desc="Recombining", disable=not progress, leave=False) as bar,
    ):
        choice = Choice.of(
            host, grid.answers, grid.examples[0], forward, readout or answer is None or readout
        )
        if choice.by == "readout":
            maskable_weights(host, "The control of a fitted readout")
        bench = Bench(choice, grid.examples, sites, positions, batch_size, budget)
        with bench.runner.open(), faster_products(host.module):
            trial = Trial(bench, grid, halves, seed, bar.update)
            plan = Plan.of(grid, trial.correct, halves, rng)
            bar.reset(len(plan.cases) * len(bench.taps) * (1 + (choice.by == "readout")))
            trial.prepare(plan.cases, plan.folds)
            outcomes = trial.run(bench.taps, ["recombined", "whole", "random", "shuffled"])
            if choice.by == "readout":
                with untrained(host, seed):
                    control = Trial(bench, grid, halves, seed, bar.update)
                    control.prepare(plan.cases, plan.folds)
                    for site, own in control.run(bench.taps, ["untrained"]).items():
                        outcomes[site].right.update(own.right)
            last_two = [own.right["recombined"][plan.judged] for own in outcomes.values()][-2:]
            if bench.optional and all(2 * right.sum() <= len(right) for right in last_two):
                del outcomes[bench.optional]
            known = cache(lambda sites: trial.run(sites, ["known"]))
            judge = Judge(grid, plan, outcomes, known, cache(lambda s: trial.sums(s, plan.usable)))
            record, tensors = recorded(judge, trial, bench, halves)
    settings |= {"sites": list(outcomes), "readout": choice.by == "readout"}
    record |= {"settings": settings, "fingerprint": fingerprint(host)}
    return CompositionTest._build(record, tensors)

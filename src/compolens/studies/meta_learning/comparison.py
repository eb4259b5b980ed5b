"""Comparing the four meta-learners on several splits of a task family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, product
from typing import Any

from compolens.studies.common.output import Output, Rows
from compolens.studies.meta_learning.training import LEARNERS, Budget, Split, TaskFamily, Trainer


@dataclass(frozen=True)
class GridPreset:
    """All settings of a run in a grid world, except its seed. A `small` world is soon learned."""

    name: str
    splits: tuple[str, ...]
    budget: Budget
    seeds: int
    resumes: bool = False
    small: bool = False


def compare(output: Output, tasks: Callable[[Any, int], tuple[TaskFamily, Split]]) -> Rows:
    """Write and return a row for each split, seed, learner and test.

    `tasks(split, seed)` builds one of the preset's splits. Rates are tuned on the first.
    """
    preset = output.preset

    @lru_cache(1)
    def trainer(split: Any, seed: int) -> Trainer:
        return Trainer(*tasks(split, seed), preset.budget, seed, output.device)

    def tune(name: str) -> Any:
        return output.remembered(name, partial(trainer(preset.splits[0], output.seed).tuned, name))

    def train(part: tuple[Any, int, str]) -> Rows:
        kind, seed, name = part
        own = trainer(kind, seed)
        split, support, score = own.split, own.split.support, own.family.score
        fault = "disconnected" if support.compositional else "not compositional"
        labels = {"split": split.name, "seed": seed, **split.facts}
        labels["checker"] = "connected" if support.connected else fault
        found = output.remembered((split.name, seed, name), partial(own.run, name, tuned[name]))
        scores = ", ".join(f"{row['tested_on']} {row[score]:.3f}" for row in found)
        print(f"{split.name}, seed {seed}, {name}: {score} {scores}", flush=True)
        return [labels | row for row in found]

    tuned = dict(zip(LEARNERS, output.spread(tune, LEARNERS), strict=True))
    parts = product(preset.splits, output.seeds(preset.seeds), LEARNERS)
    rows = list(chain(*output.spread(train, parts)))
    output.write_results({"runs": rows})
    return rows

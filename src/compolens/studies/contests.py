"""A study in which the four meta-learners meet on several splits of a world."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from compolens.studies.contest import LEARNERS, Budget, Contest, Split, World
from compolens.studies.output import Output

Setting = Callable[[int], tuple[World, Split]]


@dataclass(frozen=True)
class GridPreset:
    """All that decides a run in a grid world, but its seed."""

    name: str
    splits: tuple[str, ...]
    budget: Budget
    seeds: int
    resumes: bool = False


def hold(
    output: Output, settings: Sequence[Setting], budget: Budget, seeds: range
) -> list[dict[str, Any]]:
    """A row for each split, seed, learner and test. Rates are tuned on the first of them."""
    rows, tuned = [], {}
    for setting in settings:
        for seed in seeds:
            world, split = setting(seed)
            contest, support = Contest(world, split, budget, seed, output.device), split.support
            checker = "not compositional" if not support.compositional else "disconnected"
            known = {"split": split.name, "seed": seed, **split.facts}
            known["checker"] = "connected" if support.connected else checker
            for name in LEARNERS:
                if name not in tuned:
                    tuned[name] = output.remembered(name, partial(contest.tuned, name))
                key = split.name, seed, name
                found = output.remembered(key, partial(contest.run, name, tuned[name]))
                rows += [known | row for row in found]
                scores = ", ".join(f"{r['tested_on']} {r[world.score]:.3f}" for r in found)
                print(f"{split.name}, seed {seed}, {name}: {world.score} {scores}", flush=True)
    return rows

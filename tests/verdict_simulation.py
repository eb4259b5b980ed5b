"""How often each verdict comes, on simulated scores whose truth is known.

Run this file to print the tables of docs/verdicts.md.
"""

import itertools
from typing import NamedTuple

import numpy as np

from compolens.core.data.groups import Grouping
from compolens.stats.estimate import Sample, known
from compolens.stats.verdicts import Baseline
from compolens.subnetworks.structural.verdict import MASKED, Criteria, Evidence, Run
from compolens.syntax.causal.verdict import judge

SEEDS, EXAMPLES, CHANCE = (2, 3, 5), (24, 160, 1000), 0.5
# The standard deviation of the damage between seeds, and whether they fail on the same examples.
WORLDS = [(0.0, True), (0.0, False), (0.05, True), (0.1, True), (0.1, False)]
TYPICAL = (0.02, True)
GROUPS, CORRELATIONS, GROUP_SIZE = (5, 10, 30, 100), (0.0, 0.2, 0.5), 30


class Grouped(NamedTuple):
    """A test set whose scores correlate within each group."""

    count: int
    correlation: float


def draw(rng, examples):
    """Each example's difficulty, and their groups. `examples` is a number, or `Grouped`."""
    if not isinstance(examples, Grouped):
        return rng.random(examples), Grouping.independent(examples)
    groups = np.arange(examples.count).repeat(GROUP_SIZE)
    typical = rng.random(len(groups)) < examples.correlation**0.5
    difficulty = np.where(typical, rng.random(examples.count)[groups], rng.random(len(groups)))
    return difficulty, Grouping(groups, np.arange(len(groups)))


def scores(rng, difficulty, damage, spread=0.0, *, seeds=1, shared=True):
    """Right or wrong for each seed and example, for a perfect model after this mean damage."""
    damages = damage + spread * rng.standard_normal((seeds, 1))
    draws = difficulty if shared else rng.random((seeds, len(difficulty)))
    return 1.0 * (draws >= damages * (1 - CHANCE))


def structural(rng, seeds, examples, spill, world):
    """The verdict on a subroutine whose removal takes it to chance, and another by `spill`."""
    spread, shared = world
    damages = {"subnetwork": (0, 1), "random subnetwork": (1, 1), "random ablation": (0, 0)}
    damages["ablated"] = (1, spill)
    table = {Run("intact"): {}, Run("emptied"): {}}
    groupings = {}
    for test in "ab":
        difficulty, groupings[test] = draw(rng, examples)
        table[Run("intact")][test] = np.ones(len(difficulty))
        table[Run("emptied")][test] = scores(rng, difficulty, 1)[0]
        for name, condition in itertools.product("ab", MASKED):
            damage = damages[condition][name != test]
            noise = spread if condition == "ablated" else 0.0
            rows = scores(rng, difficulty, damage, noise, seeds=seeds, shared=shared)
            for seed, row in enumerate(rows):
                table.setdefault(Run(condition, name, seed), {})[test] = row
    evidence = Evidence(table, Criteria(CHANCE, 0.8, 0.2), groupings)
    return "inconclusive" if evidence.obstacle("") else evidence._judge("a", False, True)[0]


def causal(rng, controls, examples, damage, control_damage, world):
    """The verdict on an erasure with this damage, whose random controls do `control_damage`."""
    spread, shared = world
    difficulty, grouping = draw(rng, examples)
    erased = Sample(scores(rng, difficulty, damage, shared=shared), groups=grouping.groups)
    random = scores(rng, difficulty, control_damage, spread, seeds=controls, shared=shared)
    intact = Sample(np.ones((1, len(difficulty)))).mean()
    baseline = Baseline(intact, known(CHANCE), 0.1, len(difficulty))
    control = Sample(random, seeds="controls").mean()
    # Another example's value does the same damage: the hardest case for a false verdict.
    return judge(baseline, erased.mean(), control, erased.mean(), lambda: None).verdict


def rate(verdicts, simulate, *arguments, runs):
    rng = np.random.default_rng(0)
    return np.mean([simulate(rng, *arguments) in verdicts for _ in range(runs)])


def false_modular(seeds, examples, runs, worlds=WORLDS):
    """In the worst world, with the true spill right at the margin."""
    return max(rate(["modular"], structural, seeds, examples, 0.2, w, runs=runs) for w in worlds)


def false_reliance(controls, examples, runs, worlds=WORLDS):
    """The same, with the erasure just the margin worse than no erasure, or than its control."""
    cases = [(0.1, 0.0, (0.0, True)), *((0.5, 0.4, world) for world in worlds)]
    return max(rate(["relies on it"], causal, controls, examples, *c, runs=runs) for c in cases)


def false_in_groups(examples, runs):
    """False `modular`, `relies on it` and `does not`, with the truth at the margin."""
    worlds = [(0.0, True), (0.1, True)]
    return [
        false_modular(3, examples, runs, worlds),
        false_reliance(3, examples, runs, worlds),
        rate(["does not"], causal, 3, examples, 0.1, 0.0, worlds[0], runs=runs),
    ]


def power(seeds, examples, runs):
    sizes = (seeds, examples)
    return [
        rate(["modular"], structural, *sizes, 0.0, TYPICAL, runs=runs),
        rate(["modular"], structural, *sizes, 0.1, TYPICAL, runs=runs),
        rate(["modular", "specific"], structural, *sizes, 0.1, TYPICAL, runs=runs),
        rate(["relies on it"], causal, *sizes, 0.5, 0.05, TYPICAL, runs=runs),
        rate(["does not"], causal, *sizes, 0.0, 0.0, TYPICAL, runs=runs),
    ]


if __name__ == "__main__":
    for sizes in itertools.product(SEEDS, EXAMPLES):
        rates = [false_modular(*sizes, 2000), false_reliance(*sizes, 2000), *power(*sizes, 1000)]
        print("|", " | ".join([*map(str, sizes), *(f"{rate:.1%}" for rate in rates)]), "|")
    for grouped in itertools.starmap(Grouped, itertools.product(GROUPS, CORRELATIONS)):
        modular, _, specific, relies, does_not = power(3, grouped, 500)
        rates = [*false_in_groups(grouped, 1000), modular, specific, relies, does_not]
        print("|", " | ".join([*map(str, grouped), *(f"{rate:.1%}" for rate in rates)]), "|")

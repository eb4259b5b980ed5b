"""From the scores of a structural test to its table and its verdict."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from compolens.core.data.groups import Grouping
from compolens.stats.estimate import Estimate, Sample, known
from compolens.stats.verdicts import (
    INCONCLUSIVE,
    Baseline,
    Finding,
    clearly_above,
    require_shares,
    too_few,
    what_would_settle,
)

MASKED = ("subnetwork", "random subnetwork", "ablated", "random ablation")
MODULAR, PARTIAL, SPECIFIC = "modular", "partial", "specific"
_OPEN = "is open"  # ends the reasons that more test data could change
_OTHER_SETTINGS = {
    False: "more steps, a lower penalty or a higher density",
    True: "other weights, positions or kinds of unit",
}
_VERBS = {
    "zero": "Removing",
    "mean": "Mean-ablating",
    "mean and zero": "Mean-ablating the heads of",
    "counterfactual": "Patching",
}


class Run(NamedTuple):
    """One state of the model: `"intact"`, `"emptied"`, or a subroutine's mask from one seed."""

    condition: str
    subroutine: str | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Criteria:
    """The thresholds of the verdict. See `structural_test`."""

    chance: float | None
    competence: float
    margin: float

    def __post_init__(self) -> None:
        require_shares(**vars(self))

    def for_gaps(self) -> "Criteria":
        """For the share of the gap between twin and prompt, of which the twin itself has none."""
        return replace(self, chance=0.0)


def withdrawn(finding: Finding, objection: str | None) -> Finding:
    """The finding, unless it claims a dissociation against which a control objects."""
    if objection and finding.verdict in (MODULAR, PARTIAL, SPECIFIC):
        return Finding(INCONCLUSIVE, f"{finding.reason} But {objection}.")
    return finding


def cannot_do(test: str, intact: float, competence: float) -> str:
    """Why a subroutine gets no verdict."""
    return (
        f"The intact model cannot do the task: it scores {intact:.2f} on {test}, below the "
        f"{competence:.2f} required."
    )


class Evidence:
    """The scores of all runs on all test sets.

    Attributes:
        baselines: For each test set, what its effects are measured against.
        groupings: For each test set, the groups of its examples.
    """

    def __init__(
        self,
        scores: Mapping[Run, Mapping[str, Float[np.ndarray, " example"]]],
        criteria: Criteria,
        groupings: Mapping[str, Grouping] | None = None,
        gaps: Mapping[Run, Mapping[str, Float[np.ndarray, " example"]]] | None = None,
    ) -> None:
        self._criteria, self._names, self._scores = criteria, list(scores[Run("intact")]), scores
        self.groupings = groupings or {
            test: Grouping.independent(len(values))
            for test, values in scores[Run("intact")].items()
        }
        # An accuracy flips only once half of the gap has moved, so it would hide any less.
        self._gaps = Evidence(gaps, criteria.for_gaps(), self.groupings) if gaps else None
        rows = defaultdict(list)
        for run, by_test in scores.items():
            for test, values in by_test.items():
                rows[run.subroutine, run.condition, test].append(values)
        self._samples = {
            (name, condition, test): Sample(
                np.stack(by_seed), test, name, self.groupings[test].groups
            )
            for (name, condition, test), by_seed in rows.items()
        }
        self.baselines = {}
        for test in self._names:
            intact, emptied = (self._mean(None, state, test) for state in ("intact", "emptied"))
            chance = emptied if criteria.chance is None else known(criteria.chance)
            examples = self.groupings[test].distinct
            self.baselines[test] = Baseline(intact, chance, criteria.margin, examples)

    def rows(self) -> list[dict[str, Any]]:
        """Each score with its interval."""
        return [
            {"subroutine": name, "condition": condition, "tested_on": test}
            | sample.mean().as_score()
            | ({"gap": self._gaps._mean(name, condition, test).value} if self._gaps else {})
            for (name, condition, test), sample in self._samples.items()
        ]

    def obstacle(self, emptied: str) -> str | None:
        """Why no mask could lead to a verdict, if none could. It needs no mask to tell.

        Args:
            emptied: The emptied model in words, such as "all selected weights zeroed".
        """
        for test, baseline in self.baselines.items():
            intact, competence = baseline.intact.value, self._criteria.competence
            if intact < competence:
                return cannot_do(test, intact, competence)
            if reason := too_few(baseline.examples):
                return f"On {test}, {reason}."
            floor = self._mean(None, "emptied", test)
            if self._could_be_passed_empty(test):
                why = (
                    "That test does not need these weights, or can be passed with a constant answer"
                )
                if intact - floor.value > max(baseline.threshold.value, 0.05):
                    why = self._to_settle(test, partial(Evidence._could_be_passed_empty, test=test))
                return (
                    f"With {emptied}, the model scores {floor.value:.2f} on {test}, which is not "
                    f"clearly below the intact {intact:.2f}. {why}."
                )
            if not clearly_above(baseline.lead):
                return f"The intact model's {intact:.2f} on {test} is not clearly above chance."
        return None

    def finding(self, name: str, ablation: str = "zero", *, ranked: bool = False) -> Finding:
        """The verdict on one subroutine, if there is no `obstacle`."""
        alone, judged = self._mean(name, "subnetwork", name).value, self._gaps or self
        if lacking := [test for test, own in judged.baselines.items() if own.lead.value <= 0]:
            return Finding(
                INCONCLUSIVE,
                f"The prompts of {lacking[0]} do no better than their counterfactuals, so patching "
                "has nothing to take away. Use counterfactuals that change the answer.",
            )
        judge = partial(
            Evidence._judge, name=name, ranked=ranked, works=alone >= self._criteria.competence
        )
        verdict, why = judge(judged)
        if alone < self._criteria.competence and verdict not in (SPECIFIC, PARTIAL):
            return Finding(
                INCONCLUSIVE,
                f"No subnetwork was found that does {name}: the one tested scores {alone:.2f}, and "
                f"its removal is not clearly specific. Try {_OTHER_SETTINGS[ranked]}.",
            )
        if verdict == MODULAR and ablation == "counterfactual" and judged is self:
            verdict = SPECIFIC
            why = (
                f"it hurts {name} most. An accuracy hides any spill of under half the way to the "
                "twins, so pass metric= in place of score= to show that the rest is spared"
            )
        if why.endswith(_OPEN):
            smallest = min(self._names, key=lambda test: self.groupings[test].count)
            why += ". " + judged._to_settle(smallest, lambda more: judge(more)[1].endswith(_OPEN))
        tests = list(dict.fromkeys([name, *self._names]))
        changes = " and ".join(
            f"{test} from {self.baselines[test].intact.value:.2f} "
            f"to {self._mean(name, 'ablated', test).value:.2f}"
            for test in tests
        )
        if judged is not self:
            shares = (f"{judged._damage(name, 'ablated', test).value:.0%}" for test in tests)
            changes += f", and their logits {' and '.join(shares)} of the way to the twins'"
        reason = f"{_VERBS[ablation]} the {name} subnetwork takes {changes}: {why}."
        return withdrawn(Finding(verdict, reason), judged._one_way(name) if ranked else None)

    def dissociates(self) -> bool:
        """Whether each ablation hurts its own test clearly more than every other."""
        return all(
            clearly_above(self._excess(name, "ablated", other), self._criteria.margin)
            for name, other in itertools.permutations(self._names, 2)
        )

    def _judge(self, name: str, ranked: bool, works: bool) -> tuple[str, str]:
        """`works` says whether the subnetwork does its subroutine by itself."""
        parts = "units" if ranked else "weights"
        margin, others = self._criteria.margin, [test for test in self._names if test != name]
        excess = {other: self._excess(name, "ablated", other) for other in others}
        # A subroutine may simply be the more fragile one. Random masks rule that out, unless it
        # has whole matrices to itself; then the other ablations do, by sparing it.
        beats_random = all(
            clearly_above(excess[other], self._excess(name, "random ablation", other))
            for other in others
        )
        dissociated = all(clearly_above(self._excess(o, "ablated", name), margin) for o in others)
        specific = all(clearly_above(own, margin) for own in excess.values()) and (
            beats_random or dissociated
        )
        selective = all(clearly_above(-self._excess(name, "subnetwork", other)) for other in others)
        spill = [(self.baselines[other], self._floored(name, "ablated", other)) for other in others]
        spared = all(baseline.clearly_spares(score) for baseline, score in spill)
        harmed = any(baseline.clearly_hurts(score, tries=len(spill)) for baseline, score in spill)

        if specific and spared and selective and works:
            control = "more than random masks of its size do"
            if not beats_random:
                control = "though random masks in the same matrices may do so too"
            return MODULAR, f"it breaks {name} alone, {control}"
        if specific and harmed:
            return PARTIAL, f"it hurts {name} most, but not {name} alone"
        if specific and spared and not works:
            why = f"it breaks {name} alone, but the subnetwork cannot do {name} by itself"
            return SPECIFIC, why
        if specific and spared:
            return SPECIFIC, (
                f"it breaks {name} alone, but the subnetwork by itself is not clearly better at "
                f"{name} than at the rest. Try a sparser one"
            )
        if specific:
            return SPECIFIC, f"it hurts {name} most. Whether the rest is spared {_OPEN}"
        if harmed:
            hint = ". A sparser subnetwork may not: search over penalty or density"
            why = f"the {parts} found for {name} serve more than {name}"
            return "entangled", why + hint if selective and not ranked else why
        if self.baselines[name].clearly_spares(self._floored(name, "ablated", name)):
            return "redundant", f"the model does {name} without these {parts} too"
        return INCONCLUSIVE, f"what it breaks {_OPEN}"

    def _one_way(self, name: str) -> str | None:
        """A ranking looks for differences, and finds some in one direction in mere wordings."""
        margin = self._criteria.margin
        for other in (test for test in self._names if test != name):
            harmed = self._damage(other, "ablated", name).value > margin
            if harmed and self._excess(other, "ablated", name).value <= margin:
                return (
                    f"the units of {other} break {name} about as much as {other}, and two wordings "
                    "of one ability can come apart in one direction too"
                )
        return None

    def _could_be_passed_empty(self, test: str) -> bool:
        return not self.baselines[test].clearly_hurts(self._mean(None, "emptied", test))

    def _to_settle(self, test: str, is_open: Callable[["Evidence"], bool]) -> str:
        def open_with(copies: int) -> bool:
            scores = {
                run: {name: np.tile(values, copies) for name, values in own.items()}
                for run, own in self._scores.items()
            }
            groupings = {name: own.times(copies) for name, own in self.groupings.items()}
            return is_open(Evidence(scores, self._criteria, groupings))

        return what_would_settle(self.groupings[test], open_with)

    def _mean(self, name: str | None, condition: str, test: str) -> Estimate:
        return self._samples[name, condition, test].mean()

    def _floored(self, name: str, condition: str, test: str) -> Estimate:
        """The accuracy, with a mask that falls below chance counted as at chance."""
        chance = self.baselines[test].chance.value
        return self._samples[name, condition, test].at_least(chance).mean()

    def _damage(self, name: str, condition: str, test: str) -> Estimate:
        """The share of its lead over chance that a mask costs one test."""
        baseline = self.baselines[test]
        return (baseline.intact - self._floored(name, condition, test)) / baseline.lead

    def _excess(self, name: str, condition: str, other: str) -> Estimate:
        """How much more a mask damages its own subroutine than another."""
        return self._damage(name, condition, name) - self._damage(name, condition, other)

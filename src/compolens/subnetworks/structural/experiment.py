"""The runs of a structural test: its masks, their controls, and the scores of each."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from compolens.core.data.groups import Groups
from compolens.core.runtime.seeds import derive
from compolens.run.scorer import Scorer, Scores
from compolens.subnetworks.structural.states import State, States
from compolens.subnetworks.structural.verdict import MASKED, Criteria, Evidence, Run
from compolens.subnetworks.subnetwork import Subnetwork, overlap

SEARCH = "search"  # in place of a seed, for the units that the settings are chosen with
# For a subroutine's name, its settings, a name for the run, and a seed.
Find = Callable[[str, Any, str, int | str], Subnetwork]
Rank = tuple[float, ...]  # the higher the better
Candidates = list[tuple[dict[str, Any], Any]]  # what `search` changes, and the whole settings


class Plan(NamedTuple):
    """What to run. See `structural_test`."""

    candidates: Candidates
    seeds: int
    stop_early: bool
    progress: bool
    groups: Groups = None  # of the training examples


class Experiment:
    """Finds the subnetworks, and collects their scores and their controls' scores.

    Attributes:
        chosen: The settings of each subroutine.
        pool: What the controls are drawn from.
        scores: On the test data, as far as `measure` has got.
        gaps: For the same runs, the share of the gap between twin and prompt that is left. Empty
            where that is not known.
    """

    def __init__(
        self,
        states: States,
        validation: Scorer,
        test: Scorer,
        criteria: Criteria,
        magnitudes_from: Any,
    ) -> None:
        self._states, self._validation, self._test = states, validation, test
        self._criteria, self._magnitudes_from = criteria, magnitudes_from
        self.found: dict[str, list[Subnetwork]] = {}
        self.chosen: dict[str, Any] = {}
        self.pool = states.alive
        self.search: list[dict[str, Any]] = []
        self.retrained: dict[str, list[int]] = {}
        self.scores: dict[Run, Scores] = {}
        self.gaps: dict[Run, Scores] = {}
        self._waiting = {Run("intact"): State(), Run("emptied"): State(states.alive)}

    def add_learned(
        self, name: str, find: Find, candidates: Candidates, seeds: int, *, retry: bool
    ) -> None:
        """Choose a setting for one subroutine on validation data, then find a mask per seed."""
        tried = (find(name, own, f"setting-{n}", 0) for n, (_, own) in enumerate(candidates, 1))
        settings, first = self._choose(name, candidates, tried, self._rank_learned)
        if len(candidates) > 1:  # the winner was picked for its scores, so it is no fair draw
            first = find(name, settings, "seed-0", "after the search")
        found = [first, *(find(name, settings, f"seed-{s}", s) for s in range(1, seeds))]
        competence, checked = self._criteria.competence, range(seeds if retry else 0)
        failed = [seed for seed in checked if self._alone(name, found[seed]) < competence]
        # A fit can collapse as its gates harden. If most seeds work, the model is not to blame.
        for seed in failed if 2 * len(failed) <= seeds else ():
            found[seed] = find(name, settings, f"again-{seed}", seeds + seed)
            self.retrained.setdefault(name, []).append(seed)
        self._add(name, settings, found)

    def add_ranked(self, find: Find, candidates: Candidates, seeds: int) -> None:
        """The same for all subroutines, whose candidates are scored in one go."""
        chosen = dict.fromkeys(self._test.batches, candidates[0][1])
        if len(candidates) > 1:
            tried = {n: [find(n, own, "", SEARCH) for _, own in candidates] for n in chosen}
            states = [
                state
                for name, subnetworks in tried.items()
                for own in subnetworks
                for state in (State(own), State(own, keep=True, only=name))
            ]
            self._states.scores(self._validation, [State(), State(self._states.alive), *states])
            for name, subnetworks in tried.items():
                chosen[name], _ = self._choose(name, candidates, subnetworks, self._rank_units)
        for name, settings in chosen.items():
            self._add(name, settings, [find(name, settings, "", s) for s in range(seeds)])

    def _add(self, name: str, settings: Any, found: list[Subnetwork]) -> None:
        self.found[name], self.chosen[name] = found, settings
        for seed, subnetwork in enumerate(found):
            control = subnetwork.control(
                seed=derive(settings.seed, name, seed),
                within=self.pool,
                magnitudes_from=self._magnitudes_from,
            )
            states = (State(own, keep) for keep in (True, False) for own in (subnetwork, control))
            self._waiting |= zip((Run(c, name, seed) for c in MASKED), states, strict=True)

    def measure(self, also: Sequence[State] = ()) -> list[Scores]:
        """Score all that waits on the test data. Returns what is judged of some further states."""
        runs, states = list(self._waiting), [*self._waiting.values(), *also]
        scores = self._states.scores(self._test, states)
        gaps = self._states.gaps(self._test, states)
        self.scores |= zip(runs, scores, strict=False)
        self.gaps |= zip(runs, gaps or (), strict=False)
        self._waiting.clear()
        return (gaps or scores)[len(runs) :]

    def evidence(self) -> Evidence:
        """The scores so far, with the groups of their examples."""
        groupings = {name: self._test.grouping(name) for name in self._test.batches}
        return Evidence(self.scores, self._criteria, groupings, self.gaps)

    def runs(self) -> list[dict[str, Any]]:
        """The mean score of every run."""
        return [
            {"subroutine": run.subroutine, "seed": run.seed, "condition": run.condition}
            | {"tested_on": test, "score": mean, "examples": len(scores[test])}
            for run, scores in self.scores.items()
            for test, mean in _means(scores).items()
        ]

    def overlaps(self) -> list[dict[str, Any]]:
        """Each weight's overlap, as a mean over all pairs of masks."""
        import pandas

        rows = []
        for a, b in itertools.combinations_with_replacement(self.found, 2):
            ours, theirs = self.found[a], self.found[b]
            if a != b and ours[0].settings.get("method") == "attribution":
                continue  # the units were selected for not being shared
            pairs = itertools.combinations(ours, 2) if a == b else itertools.product(ours, theirs)
            shared = [name for name in ours[0]._masks if name in theirs[0]._masks]
            frames = [
                overlap(_part(first, shared), _part(second, shared), within=self._states.alive)
                for first, second in (pairs if shared else ())
            ]
            if frames:
                mean = pandas.concat(frames).groupby("weight", sort=False, as_index=False).mean()
                kind = {"kind": "within" if a == b else "between", "a": a, "b": b}
                rows += [kind | row for row in mean.to_dict("records")]
        return rows

    def _choose(
        self,
        name: str,
        candidates: Candidates,
        tried: Iterable[Subnetwork],
        rank_of: Callable[[str, Subnetwork], tuple[Rank, dict[str, float]]],
    ) -> tuple[Any, Subnetwork]:
        rows, best_rank = [], None
        for index, ((change, _), subnetwork) in enumerate(zip(candidates, tried, strict=True)):
            rank, figures = rank_of(name, subnetwork)
            if best_rank is None or rank > best_rank:
                best_rank, winner, best = rank, index, subnetwork
            ablated = self._validated(State(subnetwork))
            rows.append(
                {"subroutine": name, **change, "density": subnetwork.density}
                | {"subnetwork_target": self._alone(name, subnetwork)}
                | {"ablated_target": ablated.pop(name), "ablated_other": fmean(ablated.values())}
                | figures
            )
        self.search += [row | {"chosen": index == winner} for index, row in enumerate(rows)]
        return candidates[winner][1], best

    def _rank_learned(self, name: str, subnetwork: Subnetwork) -> tuple[Rank, dict[str, float]]:
        """Rank a mask as the paper does: first that it works, then how specific its ablation is.

        Among masks that are not specific, the one that hurts its own subroutine most wins.
        """
        ablated = self._validated(State(subnetwork))
        floored = {test: max(ablated[test], self._floor[test]) for test in ablated}
        specificity = fmean(floored[test] for test in ablated if test != name) - floored[name]
        if specificity < self._criteria.margin * (1 - self._floor[name]):
            specificity = 0.0
        works = min(self._alone(name, subnetwork), self._criteria.competence)
        return (works, specificity, -floored[name], -subnetwork.density), {}

    def _rank_units(self, name: str, subnetwork: Subnetwork) -> tuple[Rank, dict[str, float]]:
        """Units that are specific count even if they fail alone, as a few of many usually do."""
        damage, margin = self.damage(subnetwork), self._criteria.margin
        own, other = damage.pop(name), max(damage.values())
        specificity = own - other if own - other > margin else 0.0
        works = self._alone(name, subnetwork) >= self._criteria.competence
        modular = bool(specificity) and works and other < margin / 2
        density = subnetwork.settings["density"]
        price = 0.05 * math.log10(density)  # so that noise does not buy ten times the units
        rank = modular, bool(specificity), (specificity or own) - price
        return rank, {"density": density, "damage_target": own, "damage_other": other}

    def damage(self, subnetwork: Subnetwork) -> dict[str, float]:
        """The share of each validation set's lead over chance that its removal takes."""
        states = [State(), State(subnetwork)]
        scores = self._states.scores(self._validation, states)
        gaps = self._states.gaps(self._validation, states)
        intact, ablated = map(_means, gaps or scores)
        lead = {test: intact[test] - (0 if gaps else self._floor[test]) for test in intact}
        return {
            test: min((intact[test] - ablated[test]) / lead[test], 1.0) if lead[test] > 0 else 0.0
            for test in intact
        }

    def _alone(self, name: str, subnetwork: Subnetwork) -> float:
        return self._validated(State(subnetwork, keep=True, only=name))[name]

    @cached_property
    def _floor(self) -> dict[str, float]:
        if self._criteria.chance is None:
            return self._validated(State(self._states.alive))
        return dict.fromkeys(self._validation.batches, self._criteria.chance)

    def _validated(self, state: State) -> dict[str, float]:
        return _means(self._states.scores(self._validation, [state])[0])


def _part(subnetwork: Subnetwork, weights: list[str]) -> Subnetwork:
    if subnetwork.granularity == "edge":  # two sets of edges cover the same groups
        return subnetwork
    return Subnetwork({name: subnetwork._masks[name] for name in weights})


def _means(scores: Scores) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in scores.items()}

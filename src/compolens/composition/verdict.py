"""From the cases' outcomes to a verdict, and to the reason why a combination fails."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtr

from compolens.composition.grid import Grid, Levels, at, swapped
from compolens.composition.plan import Plan
from compolens.composition.trial import Outcomes
from compolens.stats.estimate import Estimate, known
from compolens.stats.verdicts import INCONCLUSIVE, Finding, clearly_above, too_few

ADDITIVE, COMBINED, JOINT = "additive", "combined", "joint"
NOT_EXTRACTED, NOT_COMBINED = "not extracted", "not combined"
CONTROLS = ("random", "shuffled", "untrained")
_WORKS, _FAILS, _BY_CHANCE = 2 / 3, 1 / 3, 0.05


@dataclass(frozen=True)
class Judge:
    """A swap works if most cases are clearly right, and fails if most are clearly wrong.

    Attributes:
        with_known_levels: For some sites, the outcomes of a swap that is not read from its source.
        copies: Judge as if there were so many times as many groups.
    """

    grid: Grid
    plan: Plan
    outcomes: Mapping[str, Outcomes]
    with_known_levels: Callable[[tuple[str, ...]], Mapping[str, Outcomes]]
    copies: int = 1

    def share(self, site: str, condition: str) -> Estimate:
        """Of the judged cases, those that are right."""
        return self._share(self.outcomes[site].right[condition])

    def alone(self, site: str, factor: int) -> Estimate | None:
        """The same for one part alone, where its swap should change the answer."""
        cases, table = self.plan.cases, self.grid.table
        base = self.grid.levels[cases.base]
        changes = at(table, swapped(base, cases.target)[:, factor]) != at(table, base)
        among = self.plan.judged & changes
        return self._share(self.outcomes[site].alone[factor], among) if among.any() else None

    def arrival(self, factor: int) -> str | None:
        """The first site at which this part can be swapped alone."""
        shares = ((site, self.alone(site, factor)) for site in self.outcomes)
        return next((site for site, share in shares if share and self._works(share)), None)

    @cached_property
    def working(self) -> list[str]:
        """The sites at which the parts can be recombined."""
        last = list(self.outcomes)[-1]
        return [
            site
            for site in self.outcomes
            if self.plan.sound
            and self._works(self.share(site, "recombined"), 1 if site == last else self._tries)
            and not self._matching_control(site)
        ]

    def verdict(self) -> Finding:
        """Only `inconclusive` comes with a reason."""
        plan, sites = self.plan, list(self.outcomes)
        if reason := self._why_untestable():
            return Finding(INCONCLUSIVE, reason)
        if (last := sites[-1]) in self.working:
            if odd := self._exceptions(last):
                return Finding(
                    INCONCLUSIVE,
                    f"Recombining works at the last site, but clearly not for {odd[0]}, which the "
                    "model gets right. So some combinations have an entry of their own",
                )
            sums = self.grid.is_a_sum(np.argwhere(plan.accuracy > 0.5))
            return Finding(ADDITIVE if sums else COMBINED, "")
        carrying = [site for site in sites if self._works(self.share(site, "whole"), self._tries)]
        for site in sites:
            if self._works(self.share(site, "recombined"), self._tries) and not self.working:
                return Finding(INCONCLUSIVE, _CONTROL_PASSES[self._matching_control(site)])
        if not carrying or (self.working and last not in carrying):
            where = "the last site" if self.working else "any site"
            return Finding(
                INCONCLUSIVE,
                f"Not even the whole activation clearly carries the answer at {where}. If it "
                "scores low, choose other sites or positions",
            )
        # A noisy model may get any of a case's answers wrong, even if its parts add up.
        bound = _FAILS * plan.intact.value ** (self.grid.table.ndim + 1)
        needed = [last] if self.working else sites
        if not all(self._fails(self.share(site, "recombined"), bound) for site in needed):
            where = "the last site" if self.working else "the best site"
            return Finding(INCONCLUSIVE, f"At {where}, recombining neither clearly works nor fails")
        checked = self.with_known_levels(tuple(site for site in needed if site in carrying))
        if not all(self._fails(self._share(o.right["known"]), _FAILS) for o in checked.values()):
            return Finding(
                INCONCLUSIVE,
                "The parts can be written, but the fit cannot yet read them from an example. Give "
                "it more examples",
            )
        return Finding(COMBINED if self.working else JOINT, "")

    def targets(self) -> Iterator[tuple[Levels, np.ndarray]]:
        """Each combination that is a target, and its cases."""
        distinct, numbers = np.unique(self.plan.cases.target, axis=0, return_inverse=True)
        return ((target, numbers.ravel() == n) for n, target in enumerate(distinct))

    def diagnosis(self, among: np.ndarray) -> tuple[str, str | None]:
        """Why the model fails on the target of these cases, and the site that shows it.

        The first site at which the parts can be swapped decides: a later one may lie behind the
        step that fails.
        """
        for site, own in self.outcomes.items() if self.plan.beats_chance else ():
            if not self._works(self._share(np.all(own.alone, 0), among), 1):
                continue
            together = self._share(own.right["recombined"], among)
            if self._works(together, 1):
                return NOT_EXTRACTED, site
            if self._fails(together, _FAILS):
                found = self.with_known_levels((site,))[site].right["known"]
                if self._fails(self._share(found, among), _FAILS):
                    return NOT_COMBINED, site
        return INCONCLUSIVE, None

    @property
    def _tries(self) -> int:
        return len(self.outcomes)

    def _share(self, right: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        return self.plan.share(right, among).repeated(self.copies)

    def _works(self, share: Estimate, tries: int | None = None) -> bool:
        return share.value >= _WORKS and clearly_above(share, 0.5, tries=tries or self._tries)

    def _fails(self, share: Estimate, bound: float) -> bool:
        return share.value <= bound and clearly_above(known(0.5), share)

    def _matching_control(self, site: str) -> str:
        """A control that recombining does not clearly beat. An untrained model must not be near."""
        recombined = self.share(site, "recombined")
        for name in (name for name in CONTROLS if name in self.outcomes[site].right):
            if not clearly_above(recombined - self.share(site, name), 0.1 * (name == "untrained")):
                return name
        return ""

    def _exceptions(self, site: str) -> list[str]:
        """Targets that fail clearly, or more often than any would at the others' rate."""
        right, bins = self.outcomes[site].right["recombined"], self.plan.cases.bin
        targets = [own for own in self.targets() if at(self.plan.accuracy, own[0]) > 0.5]

        def is_odd(among: np.ndarray) -> bool:
            share, others = self._share(right, among), right[self.plan.judged & ~among]
            count, rate = len(set(bins[among])), (others.sum() + 1) / (len(others) + 2)
            is_rare = bdtr(round(share.value * count), count, rate) < _BY_CHANCE / len(targets)
            return share.value <= _FAILS and (is_rare or self._fails(share, _FAILS))

        return [self.grid.named(target) for target, among in targets if is_odd(among)]

    def _why_untestable(self) -> str | None:
        plan, grid = self.plan, self.grid
        if reason := too_few(grid.grouping.distinct * self.copies):
            return reason
        if not (
            plan.does_the_task and clearly_above(plan.intact.repeated(self.copies), plan.chance)
        ):
            how = "does not clearly do" if plan.does_the_task else "is too often wrong at"
            return (
                f"The model {how} the task: it scores {plan.intact.value:.2f}, where always giving "
                f"one answer scores {plan.chance:.2f}"
            )
        if not plan.sound:
            return (
                "No case can be built from the combinations that the model gets right. A case "
                "takes a base, a target that differs from it in every factor, and those in "
                "between, and the fit needs them in other groups too"
            )
        return None


_CONTROL_PASSES = {
    "random": "Recombining does not clearly beat random directions",
    "shuffled": "Recombining does not clearly beat the directions of shuffled levels",
    "untrained": (
        "Recombining works, but not clearly better than in a copy of the model with shuffled "
        "weights. With a fitted readout, this task is too easy to show what the model has learned"
    ),
}

"""From the cases' outcomes to a verdict, and to the reason why a combination fails."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compolens.composition.grid import Grid, Levels, at, swapped
from compolens.composition.plan import Plan
from compolens.composition.trial import Outcomes, Sums
from compolens.stats.estimate import Estimate, known
from compolens.stats.verdicts import INCONCLUSIVE, Finding, clearly_above, too_few

ADDITIVE, COMBINED, JOINT = "additive", "combined", "joint"
NOT_EXTRACTED, NOT_COMBINED = "not extracted", "not combined"
CONTROLS = ("random", "shuffled", "untrained")
_WORKS, _FAILS = 2 / 3, 1 / 3
_FEW_SUMS = 0.1  # of the combinations
_TO_TELL = 8  # examples of each combination


@dataclass(frozen=True)
class Judge:
    """A swap works if most cases are clearly right, and fails if most are clearly wrong.

    Attributes:
        with_known_levels: For some sites, the outcomes of a swap that is not read from its source.
        sums: For a site, what the sum of each combination's parts gives.
        copies: Judge as if there were so many times as many groups.
    """

    grid: Grid
    plan: Plan
    outcomes: Mapping[str, Outcomes]
    with_known_levels: Callable[[tuple[str, ...]], Mapping[str, Outcomes]]
    sums: Callable[[str], Sums]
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
            if reason := self._exception(last):
                return Finding(INCONCLUSIVE, f"Recombining works at the last site, but {reason}")
            adds_up = self.grid.is_a_sum(np.argwhere(plan.accuracy > 0.5))
            return Finding(ADDITIVE if adds_up else COMBINED, "")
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
        needed = [site for site in needed if site in carrying]
        checked = self.with_known_levels(tuple(needed))
        if not all(self._fails(self._share(o.right["known"]), _FAILS) for o in checked.values()):
            return Finding(
                INCONCLUSIVE,
                "The parts can be written, but the fit cannot yet read them from an example. Give "
                "it more examples",
            )
        # One exception among a case's combinations makes it fail, so a minority can fail most.
        for site in needed:
            if (sums := self.sums(site).specific).sum() > max(1, _FEW_SUMS * len(sums)):
                return Finding(
                    INCONCLUSIVE,
                    f"Most cases fail at {site!r}, but the sum of the parts gives the answer there "
                    f"for {sums.sum()} of {len(sums)} combinations. So it may be a sum with many "
                    "exceptions",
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

    def _exception(self, site: str) -> str | None:
        """What speaks against a sum for some combination that the model gets right."""
        right, sums, grid = self.outcomes[site].right["recombined"], self.sums(site), self.grid
        failing = [
            grid.named(target)
            for target, among in self.targets()
            if at(self.plan.accuracy, target) > 0.5
            and self._fails(self.plan.share(right, among), _FAILS)
        ]
        odd = [grid.named(own) for own in sums.combinations[~sums.right]]
        if failing:
            return (
                f"clearly not for {next((own for own in odd if own in failing), failing[0])}, "
                "which the model gets right. So some combinations have an entry of their own"
            )
        if not odd:
            return None
        fewest = np.unique(grid.levels, axis=0, return_counts=True)[1].min()
        return (
            f"the sum of its parts does not give the answer of {odd[0]}, which the model gets "
            f"right. It may have an entry of its own: about {max(_TO_TELL, 2 * fewest)} examples "
            "of each combination would tell"
        )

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

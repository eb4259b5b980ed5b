"""The sham split: a control for a ranking that looks for differences.

One subroutine is cut in two by wording, and its halves are ranked as if they were two subroutines.
If those come apart too, then the method finds "modules" in mere wording.
"""

from collections.abc import Mapping
from typing import Any

from compolens.core.data.groups import Grouping
from compolens.run.scorer import Scores
from compolens.subnetworks.structural.attribution import Attribution, RankedSettings
from compolens.subnetworks.structural.data.wordings import HALVES, Halves
from compolens.subnetworks.structural.states import State
from compolens.subnetworks.structural.verdict import Criteria, Evidence, Run


class Sham:
    """The sham split of one subroutine.

    Attributes:
        states: The model without each half's units.
    """

    def __init__(
        self, name: str, halves: Halves, attribution: Attribution, settings: RankedSettings
    ) -> None:
        self._name, self._halves = name, halves
        a, b = (attribution.effects(name, half) for half in HALVES)
        found = attribution.specific(a, [b], settings), attribution.specific(b, [a], settings)
        self.states = [State(subnetwork, only=name) for subnetwork in found]

    @classmethod
    def of(cls, name: str, attribution: Attribution, settings: RankedSettings) -> "Sham | None":
        """The split, if the data allows one."""
        halves = attribution.halves[name]
        return halves and cls(name, halves, attribution, settings)

    def record(
        self,
        scores: Mapping[Run, Scores],
        ablated: list[Scores],
        criteria: Criteria,
        grouping: Grouping,
    ) -> dict[str, Any] | None:
        """Its scores, and whether the halves come apart; `None` if their scores could not tell."""
        whole = {run: scores[run] for run in (Run("intact"), Run("emptied"))}
        whole |= {Run("ablated", half, 0): own for half, own in zip(HALVES, ablated, strict=True)}
        if len(ablated[0][self._name]) != len(sides := self._halves.test):
            return None
        by_half = {
            run: {half: own[self._name][sides == side] for side, half in enumerate(HALVES)}
            for run, own in whole.items()
        }
        groupings = {half: grouping.where(sides == side) for side, half in enumerate(HALVES)}
        evidence = Evidence(by_half, criteria, groupings)
        if any(baseline.lead.value <= 0 for baseline in evidence.baselines.values()):
            return None
        rows = [row for row in evidence.rows() if row["condition"] != "emptied"]
        return {"by": self._halves.trait, "dissociates": evidence.dissociates(), "scores": rows}


def objection(name: str, sham: Mapping[str, Any] | None) -> str | None:
    """What the sham split holds against a dissociation, if anything."""
    if not (sham and sham["dissociates"]):
        return None
    return (
        f"two halves of {name}, cut by {sham['by']}, come apart too, so the ranking may be finding "
        "wordings. Try a lower density, or vary the wording alike in all subroutines"
    )

"""What the intact model's answers allow: which cases are run, and which of them are judged."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from compolens.composition.cases import Cases, Drawing, folds
from compolens.composition.grid import HOLE, Grid, at
from compolens.core.data.groups import Numbers
from compolens.stats.estimate import Estimate, Sample
from compolens.stats.verdicts import clearly_above

_NEEDED_LEAD = 2 / 3  # of the way from guessing to always being right


@dataclass(frozen=True, eq=False)
class Plan:
    """A wrong answer says nothing about its parts, so only correct examples are put together.

    Attributes:
        intact: The model's accuracy.
        chance: That of always giving the most common answer.
        accuracy: The same for each combination; NaN where it has no example.
        judged: The cases that the verdict rests on. The others are for the targets that those
            lack, such as the ones that the model gets wrong.
        sound: False if no such cases exist. Then `judged` ones are drawn from all examples.
    """

    intact: Estimate
    chance: float
    accuracy: Float[np.ndarray, "*level"]
    usable: Bool[np.ndarray, " example"]
    cases: Cases
    folds: list[tuple[Numbers, Numbers]]
    judged: Bool[np.ndarray, " case"]
    sound: bool

    @classmethod
    def of(cls, grid: Grid, correct: np.ndarray, halves: Numbers, rng: np.random.Generator) -> Self:
        """Draw the cases, given which examples the model answers correctly."""
        intact = Sample(correct[None] * 1.0, groups=grid.grouping.groups).mean()
        chance = np.bincount(grid.expected).max() / len(correct)
        counts, right = np.zeros((2, *grid.table.shape))
        np.add.at(counts, tuple(grid.levels.T), 1)
        np.add.at(right, tuple(grid.levels.T), correct)
        accuracy = np.divide(right, counts, out=np.full(counts.shape, np.nan), where=counts > 0)
        able, usable = accuracy > 0.5, correct & at(accuracy > 0.5, grid.levels)
        drawing = Drawing(grid, halves, usable, able, rng)
        main, others = drawing.for_each_base(able), Cases.of([], grid.table.ndim)
        asked = grid.table != HOLE
        asked[tuple(main.target.T)] = False
        if intact.value > chance:
            others = drawing.for_each_target(asked)
        sound = len(main) > 0 and intact.value > chance
        if not (sound or len(others)):
            usable, shown = np.ones_like(correct), counts > 0
            main = Drawing(grid, halves, usable, shown, rng).for_each_base(shown)
        cases, judged = main + others, np.arange(len(main) + len(others)) < len(main)
        found = list(folds(grid, cases, halves, usable, rng))
        served = np.concatenate([own for _, own in found] + [np.zeros(0, int)])
        ends = np.cumsum([0, *(len(own) for _, own in found)])
        found = [(rows, np.arange(ends[n], ends[n + 1])) for n, (rows, _) in enumerate(found)]
        judged = judged[served]
        sound, judged = sound and judged.any(), judged if judged.any() else ~judged
        return cls(intact, float(chance), accuracy, usable, cases[served], found, judged, sound)

    @property
    def beats_chance(self) -> bool:
        """Whether the model clearly does better than guessing."""
        return clearly_above(self.intact, self.chance)

    @property
    def does_the_task(self) -> bool:
        """A model that does little better may have its right combinations by luck."""
        return self.intact.value >= self.chance + _NEEDED_LEAD * (1 - self.chance)

    def share(self, right: np.ndarray, among: np.ndarray | None = None) -> Estimate:
        """Of some cases, by default the judged ones, with an interval that counts their bins."""
        among = self.judged if among is None else among
        return Sample(right[None, among] * 1.0, groups=self.cases.bin[among]).mean()

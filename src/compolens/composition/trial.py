"""Recombining the parts of each case at each site, and under each control."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.composition.bench import Bench, Moved
from compolens.composition.cases import Cases
from compolens.composition.choices import Scores, chosen
from compolens.composition.grid import Grid, Levels, at, swapped
from compolens.composition.parts import Readout, Vectors, fit_parts, sums_of_others
from compolens.core.data.groups import Numbers
from compolens.core.runtime import seeds
from compolens.units.subspace import Subspace

_MEASURED = 256  # cases whose distance from natural activations is taken

Changes = Float[Tensor, "part case width"]
Right = Bool[np.ndarray, " case"]


@dataclass(frozen=True)
class Outcomes:
    """Which cases came out right at one site.

    Attributes:
        alone: For each part, whether swapping it alone gave that combination's answer.
        right: For each condition.
    """

    alone: Bool[np.ndarray, "part case"]
    right: dict[str, Right]


@dataclass(frozen=True)
class Sums:
    """What the model does at one site with the sum of each combination's parts.

    Attributes:
        right: Whether it gives that combination's answer.
        specific: Whether that shows a sum. If others share the answer, a joint code may give it
            too, so the sum must also lie nearest to this combination's own activations.
    """

    combinations: Levels
    right: Bool[np.ndarray, " combination"]
    specific: Bool[np.ndarray, " combination"]


class Trial:
    """One model's activations, and what follows from them.

    Attributes:
        vectors: Each site's.
        correct: The examples that the model answers correctly.
    """

    def __init__(
        self, bench: Bench, grid: Grid, halves: Numbers, seed: int, tick: Callable[[int], object]
    ) -> None:
        self._bench, self._grid, self._halves = bench, grid, halves
        self._seed, self._tick = seed, tick
        order, found, outcomes = [], [], []
        for rows, batch in bench.batches(np.arange(len(grid.levels))):
            vectors, outcome = bench.read(batch)
            order += rows
            found.append(vectors)
            outcomes.append(outcome.cpu())
        back = np.argsort(order)
        self.vectors = {s: _joined(s, [own[s] for own in found])[back] for s in bench.taps}
        self._intact = last = torch.cat(outcomes)[back]
        self._readouts = []
        if bench.choice.by == "readout":
            self._readouts = [
                Readout.fit(last[halves != half], grid.expected[halves != half], len(grid.answers))
                for half in (0, 1)
            ]
        self.correct = self._answers(self._intact, halves) == grid.expected

    def prepare(self, cases: Cases, folds: Sequence[tuple[Numbers, Numbers]]) -> None:
        """Fit the parts for each fold, also on shuffled levels."""
        self._cases, self._fold = cases, np.zeros(len(cases), int)
        self._fits: dict[tuple[str, bool], list[list[Subspace]]] = {}
        grid, rng = self._grid, seeds.numpy_generator(self._seed, "shuffled levels")
        for number, (rows, served) in enumerate(folds):
            self._fold[served] = number
            levels = {False: grid.levels[rows], True: grid.levels[rng.permutation(rows)]}
            for site, x in self.vectors.items():
                for shuffled, own in levels.items():
                    fitted = fit_parts(grid, own, x[rows])
                    self._fits.setdefault((site, shuffled), []).append(fitted)

    def run(self, sites: Iterable[str], conditions: Sequence[str]) -> dict[str, Outcomes]:
        """Each case under these conditions. `alone` is filled in with `"recombined"`."""
        cases, parts = self._cases, self._grid.table.ndim
        outcomes = {
            site: Outcomes(
                np.zeros((parts, len(cases)), bool),
                {name: np.zeros(len(cases), bool) for name in conditions},
            )
            for site in sites
        }
        for places, batch in self._bench.batches(cases.base):
            with self._bench.moving(batch, self._intact[cases.base[places]]) as moved:
                for site, own in outcomes.items():
                    for name in conditions:
                        steps = self._steps(moved, site, name, np.array(places))
                        own.right[name][places] = np.all(steps, 0)
                        if name == "recombined":
                            own.alone[:, places] = steps[1:]
                    self._tick(len(places))
        return outcomes

    def sums(self, site: str, usable: Bool[np.ndarray, " example"]) -> Sums:
        """Write each sum over an example with another answer.

        Unlike a case, a sum has no noise of a source, and no other combination can make it fail.
        """
        grid, x, rows = self._grid, self.vectors[site], np.flatnonzero(usable)
        with torch.autocast("cpu", enabled=False):
            cells, means, sums = sums_of_others(grid, grid.levels[rows], x[rows])
            nearest = [torch.cdist(own, means).argmin(1) for own in sums.split(256) if len(own)]
        answers, right = at(grid.table, cells), np.zeros(len(cells), bool)
        rng = seeds.numpy_generator(self._seed, "bases of sums")
        bases = np.array([rng.choice(rows[grid.expected[rows] != own]) for own in answers], int)
        for places, batch in self._bench.batches(bases):
            with self._bench.moving(batch, self._intact[own := bases[places]]) as moved:
                given = self._answers(moved(site, sums[places] - x[own]), self._halves[own])
            right[places] = given == answers[places]
        is_nearest = np.concatenate([[], *nearest]) == np.arange(len(cells))
        return Sums(cells, right, right & (is_nearest | (np.bincount(answers)[answers] == 1)))

    @torch.autocast("cpu", enabled=False)
    def distance(self, site: str, judged: Bool[np.ndarray, " case"]) -> float:
        """How far a recombined activation lies from the nearest real one, where a real one has 1.

        Both are compared with the other half's.
        """
        places = np.flatnonzero(judged)[:: int(judged.sum()) // _MEASURED + 1]
        x, base = self.vectors[site], self._cases.base[places]
        other = torch.from_numpy(self._halves[base][:, None] != self._halves)
        moved = x[base] + self._changes(site, "recombined", places).sum(0)
        edited, natural = (
            torch.cdist(own - x.mean(0), x - x.mean(0)).where(other, torch.inf).amin(1).mean()
            for own in (moved, x[base])
        )
        return float(edited / natural) if natural > 1e-3 * x.std(0).norm() else np.nan

    def _steps(self, moved: Moved, site: str, condition: str, places: Numbers) -> list[Right]:
        """Whether all parts together give their answer, and then whether each alone does."""
        grid, cases, x = self._grid, self._cases[places], self.vectors[site]

        def gives(change: Vectors, answers: Int[np.ndarray, " case"]) -> Right:
            return self._answers(moved(site, change), self._halves[cases.base]) == answers

        if condition == "whole":
            right = gives(x[cases.donor] - x[cases.base], grid.expected[cases.donor])
            return [right & (cases.donor != cases.base)]
        changes = self._changes(site, condition, places)
        steps = [gives(changes.sum(0), at(grid.table, cases.target))]
        answers = at(grid.table, swapped(grid.levels[cases.base], cases.target)).T
        for change, own in zip(changes, answers, strict=True):
            if condition == "recombined" or np.all(steps, 0).any():
                steps.append(gives(change, own))
        return steps

    @torch.autocast("cpu", enabled=False)
    def _changes(self, site: str, condition: str, places: Numbers) -> Changes:
        """What each part's swap adds. Under `"known"`, that is not read from its source."""
        grid, cases, x = self._grid, self._cases[places], self.vectors[site]
        changes = x.new_zeros(grid.table.ndim, len(places), x.shape[1])
        for number in np.unique(self._fold[places]):
            own = np.flatnonzero(self._fold[places] == number)
            some = cases[own]
            before, after = grid.contrasts(grid.levels[some.base]), grid.contrasts(some.target)
            for f, part in enumerate(self._fits[site, condition == "shuffled"][number]):
                step = (x[some.sources[:, f]] - x[some.base]) @ part.readout.T
                step = (
                    torch.from_numpy(after[f] - before[f]).to(x) if condition == "known" else step
                )
                changes[f, own] = step @ part.directions
        if condition != "random":
            return changes
        draws = seeds.generator(self._seed, "random directions", int(places[0]))
        random = torch.randn(changes.shape, generator=draws, device="cpu")
        return random * (changes.norm(dim=2, keepdim=True) / random.norm(dim=2, keepdim=True))

    def _answers(self, outcome: Scores, halves: Numbers) -> Numbers:
        if not self._readouts:
            return chosen(outcome).numpy()
        return np.choose(halves, [chosen(own(outcome.cpu())).numpy() for own in self._readouts])


def _joined(site: str, parts: list[Vectors]) -> Vectors:
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError(f"The width of {site!r} differs between examples. Choose another site.")
    if not (x := torch.cat(parts)).isfinite().all():
        raise FloatingPointError(
            f"{site!r} is NaN or infinite. Look for NaN in the data, or for overflow in float16."
        )
    return x

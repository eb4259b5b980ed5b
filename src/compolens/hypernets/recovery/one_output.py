"""The search for tasks with one output.

With several outputs, its readout tells a hidden unit from the others. With one, a unit can be one
teacher unit in some tasks and another in the rest, and spare modules hide that. So this search
asks for fewer and fewer modules, and offers fresh units that can take such pieces over.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from compolens.hypernets.recovery import even_student as even
from compolens.hypernets.recovery.even_student import EXACT, EvenStudent
from compolens.hypernets.recovery.student import Student, descend, pieces, truncated
from compolens.hypernets.task_set import Examples

# Chosen on teachers with the seeds 100 to 119 and 200 to 209.
_FIRST_RATE, _RATE, _FRESH = 0.15, 0.05, 24
_STRONG, _WEAK_UNIT, _PATIENCE, _BATCH = 0.02, 3e-4, 3, 3072
# The weakest units are the likeliest to be wrong. Each round regrows those under this share.
_REGROWN = (0, 0.2, 0.08, 0.3, 0.04, 0.15)
_TRIES, _ROUGHLY = 3, 6  # the second counts iterations
_ROUGH = 5e-4  # an error that a few wrong units can cause


class OneOutputSearch:
    """Fits an `EvenStudent`.

    Args:
        examples: The training examples of the tasks that the modules are fitted on.
        error: A student's error on held-out examples of those tasks.
        steps: As in `recover_modules`.
        penalty: The same.
        generator: Draws fresh units and batches.
        tick: Called after each round.
    """

    def __init__(
        self,
        examples: Examples,
        error: Callable[[Student], float],
        steps: int,
        penalty: float,
        generator: torch.Generator,
        tick: Callable[[], object],
    ) -> None:
        self._examples, self._error, self._steps, self._penalty = examples, error, steps, penalty
        self._generator, self._tick = generator, tick

    def run(self, start: Student, tolerance: float) -> tuple[Student, Tensor]:
        """The student with the fewest modules that fits, and the strengths before any were cut."""
        student, first = self._begun(start)
        fits = [self._polished(student, _ROUGHLY)]
        while (modules := len(fits[-1][0].modules)) > 1:
            last, allowed = fits[-1][0], max(2 * fits[-1][1], _ROUGH)
            for _ in range(_TRIES):  # a try that comes close is carried on
                last, error = self._polished(self._shaken(last, modules - 1), _ROUGHLY)
                if not allowed < error < 3 * allowed:
                    break
            if error > allowed:
                break
            fits.append((last, error))
        # A rough fit can also lack a weak module. Then the one before it does far better.
        student, error = self._settled(*fits.pop())
        while fits and error > tolerance:
            larger = self._settled(*fits.pop())
            if larger[1] > error / 2:
                break
            student, error = larger
        return even.with_relu(student), first

    def _begun(self, start: Student) -> tuple[Student, Tensor]:
        steps, y = self._steps * 6 // 5, self._examples.y
        student = self._descend(EvenStudent(*start), y, 5 / 3, steps, _FIRST_RATE)
        first = _strengths(student)
        for _ in range(2):
            student = self._shaken(student, int((_strengths(student) > _STRONG).sum()))
        return truncated(student, int((_strengths(student) > _STRONG / 2).sum())), first

    def _settled(self, student: Student, error: float) -> tuple[Student, float]:
        """Add what is missing and regrow what is wrong, for as long as that helps."""
        failures = 0
        if len(student.readout) == 1:
            return student, error
        for share in _REGROWN:
            sound = ~pieces(student)
            if failures == _PATIENCE or (error < EXACT and sound[1:].all()):
                break
            sizes = even.effects(student).norm(dim=(0, 1))
            sound &= sizes >= share * sizes[1:].max()
            tried, found = self._polished(self._regrown(student, sound))
            if found > EXACT:
                tried, found = self._polished(self._regrown(tried, None))
            smaller = found < 2 * max(error, EXACT) and len(tried.readout) < len(student.readout)
            if smaller or (error > EXACT and found < error / 2):
                student, error, failures = tried, found, 0
            else:
                failures += 1
        return student, error

    def _polished(self, student: Student, iterations: int = 20) -> tuple[Student, float]:
        for _ in range(2):
            if even.can_polish(student):
                student = even.polished(student, self._examples, iterations)
            else:
                student = self._descend(student, self._examples.y, 0, self._steps // 2, 0.005)
            before, student = len(student.readout), even.tidied(student, _WEAK_UNIT)
            if len(student.readout) == before:
                break
        self._tick()
        return student, self._error(student)

    def _shaken(self, student: Student, modules: int) -> Student:
        student = truncated(student, max(modules, 1))
        student = even.joined(student, *self._fresh(student))
        return self._descend(student, self._examples.y, 1, self._steps * 3 // 5, _RATE)

    def _regrown(self, student: Student, kept: Tensor | None) -> Student:
        """These units, and fresh ones that fit what is left, scaled up so that weak units show."""
        if kept is not None:
            kept = kept.index_fill(0, kept.new_zeros(1, dtype=torch.long), True)
            student = student._replace(
                modules=student.modules[:, :, kept], readout=student.readout[kept]
            )
        left = self._examples.y - student.predict(student.codes, self._examples.x)
        size, whole = left.square().mean().sqrt(), kept is None or bool(kept.all())
        fresh: Student = EvenStudent(student.codes, *self._fresh(student))
        how = (20, self._steps // 4, _RATE) if whole else (5, self._steps // 2, _FIRST_RATE)
        fresh = self._descend(fresh, left / size, *how, fixed_codes=True)
        sizes = even.effects(fresh).norm(dim=(0, 1))[1:]
        best = 1 + sizes.argsort(descending=True)[: 3 if whole else None]
        best = best[sizes[best - 1] > sizes.max() / (4 if whole else 20)] if len(sizes) else best
        return even.joined(student, fresh.modules[:, :, best], fresh.readout[best] * size)

    def _fresh(self, student: Student) -> tuple[Tensor, Tensor]:
        modules, inputs, _ = student.modules.shape
        shapes = {(modules, inputs, _FRESH): 0.3 / math.sqrt(modules), (_FRESH, 1): 0.03}
        weights, readout = (
            (scale * torch.randn(shape, generator=self._generator, device="cpu")).to(student.codes)
            for shape, scale in shapes.items()
        )
        return weights, readout

    def _descend(
        self, student: Student, y: Tensor, penalty: float, steps: int, rate: float, **options: bool
    ) -> Student:
        """`penalty` is a multiple of the user's."""
        how = {"rate": rate, "penalty": penalty * self._penalty} | options
        student = descend(student, self._batches(y, steps), steps=steps, **how)  # type: ignore[arg-type]
        return even.tidied(student, 0.01 if penalty else 0)

    def _batches(self, y: Tensor, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        size = min(y.shape[1], max(_BATCH // len(y), 16))
        x, y = (torch.cat([t, t[:, :size]], 1).mT.contiguous() for t in (self._examples.x, y))
        starts = torch.randint(y.shape[2] - size, (steps,), generator=self._generator, device="cpu")
        return (
            (x.narrow(2, s, size), y.narrow(2, s, size)) for s in itertools.cycle(starts.tolist())
        )


def _strengths(student: Student) -> Tensor:
    values = torch.linalg.svdvals(even.effects(student)[..., 1:].flatten(1))
    return values[: len(student.modules)] / values[0]

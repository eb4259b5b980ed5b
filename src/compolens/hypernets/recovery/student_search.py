"""The search behind `recover_modules`: scale the tasks, fit, prune and fine-tune."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.core.runtime import seeds
from compolens.hypernets.recovery.one_output import OneOutputSearch
from compolens.hypernets.recovery.student import Student, descend, infer, pruned, truncated
from compolens.hypernets.task_set import TaskSet

# Chosen on teachers with the seeds 100 to 103.
_RATE, _TUNING_RATE, _CUT, _NEGLIGIBLE = 0.05, 0.005, 0.05, 1e-5
_FITTED_TASKS, _BATCH, _POOL, _CHUNK = 128, 3072, 2**18, 2**13
_POLISHED = 2**15  # examples
_JACOBIAN_ENTRIES = 2**21  # in one chunk of tasks, for each start
RETRY = 3  # a second attempt multiplies the steps by this, and divides the penalty by it


class Fit(NamedTuple):
    """A student, its singular values before pruning, and its training and held-out errors."""

    student: Student
    strengths: Float[Tensor, " module"]
    errors: tuple[Float[Tensor, " task"], Float[Tensor, " task"]]

    @property
    def error(self) -> float:
        """The mean error on held-out examples."""
        return float(self.errors[1].mean().nan_to_num(math.inf))


class Search:
    """Fits students to whitened and rescaled tasks, so that the settings suit any units."""

    def __init__(self, given: TaskSet, modules: int, hidden: int, seed: int, progress: bool):
        self._sizes, self._seed, self._progress = (modules, hidden), seed, progress
        self._whitening = _whitening(given.x)
        self._output_scale = _root_mean_square(given.y)
        y, owners = given.y / self._output_scale, given.owners
        energy = y.new_zeros(len(given)).index_add_(0, owners, y.square().mean(1))
        if not energy.all():
            raise ValueError(
                f"Task {int(energy.argmin())} has no module: all its outputs are 0. Remove it."
            )
        self._task_scale = (energy / given.counts).sqrt()[:, None]
        x, y = given.x @ self._whitening, y / self._task_scale[owners]
        scaled = TaskSet(x, y, given.starts, given.counts).shuffled(seeds.generator(seed, "split"))
        self._held, self._train = scaled.split((given.counts // 8).clamp(min=1))

    def attempt(self, steps: int, penalty: float, tolerance: float, earlier: Fit | None) -> Fit:
        """Fit the modules on a sample of the tasks, and infer the codes of the other tasks."""
        train, generator = self._train, seeds.generator(self._seed, "attempt", steps)
        chosen = torch.randperm(len(train), generator=generator, device="cpu").to(train.x.device)
        if earlier:  # the tasks that were fitted worst may use a rare module
            worst = earlier.errors[0].argsort(descending=True)[: _FITTED_TASKS // 4]
            chosen = torch.cat([worst, chosen[~torch.isin(chosen, worst)]])
        chosen = chosen[: max(_FITTED_TASKS, 8 * self._sizes[0])]
        held, first = self._held.only(chosen), steps * 3 // 5
        windows = self._batches(chosen, steps)
        with tqdm(windows, "Recovering", steps, leave=False, disable=not self._progress) as bar:
            batches, student = iter(bar), self._start(len(chosen), generator)
            student = descend(student, batches, steps=first, rate=_RATE, penalty=penalty)
            cut = _CUT / RETRY if earlier else _CUT
            student, strengths = pruned(student, cut if penalty else 0)
            fine_tune = partial(descend, steps=steps - first, rate=_TUNING_RATE, penalty=0)
            student = fine_tune(student, batches)
            # A spare dimension can survive pruning. Drop it if the fit is as good without it.
            error = float(_errors(student, held).mean())
            allowed = min(max(1.05 * error, _NEGLIGIBLE), tolerance)
            while penalty and error <= tolerance and len(student.modules) > 1:
                smaller = fine_tune(truncated(student, len(student.modules) - 1), batches)
                if not _errors(smaller, held).mean() <= allowed:
                    break
                student = smaller
        return self._completed(student, chosen, strengths)

    def with_one_output(self, steps: int, penalty: float, tolerance: float, number: int) -> Fit:
        """As `attempt`, by the search for such tasks. Each `number` has a start of its own."""
        train, generator = self._train, seeds.generator(self._seed, "one output", number)
        chosen = torch.randperm(len(train), generator=generator, device="cpu").to(train.x.device)
        chosen = chosen[: max(_FITTED_TASKS, 8 * self._sizes[0])]
        held = self._held.only(chosen)
        count = min(int(train.counts[chosen].max()), _POLISHED // len(chosen))
        with tqdm(desc="Recovering", unit="round", leave=False, disable=not self._progress) as bar:
            search = OneOutputSearch(
                train.take(chosen, count),
                lambda student: float(_errors(student, held).mean()),
                steps,
                penalty,
                generator,
                bar.update,
            )
            student, strengths = search.run(self._start(len(chosen), generator, 2), tolerance)
        return self._completed(student, chosen, strengths)

    def _completed(self, student: Student, chosen: Tensor, strengths: Tensor) -> Fit:
        """With the codes of the tasks that were not chosen."""
        train = self._train
        rest = torch.ones_like(train.counts, dtype=torch.bool).index_fill_(0, chosen, False)
        codes = student.codes.new_empty(len(train), len(student.modules))
        codes[chosen], codes[rest] = student.codes, all_codes(student, train.only(rest))
        student = student._replace(codes=codes)
        return Fit(student, strengths, (_errors(student, train), _errors(student, self._held)))

    def in_original_units(self, student: Student) -> dict[str, Tensor]:
        """The student's tensors for the user's own inputs and outputs."""
        modules = math.sqrt(len(self._whitening)) * self._whitening @ student.modules
        codes, readout = student.codes * self._task_scale, student.readout * self._output_scale
        # Give the codes a mean length of 1, and move their scale into the modules.
        size = codes.norm(dim=1).mean()
        return {"codes": codes / size, "modules": modules * size, "readout": readout}

    def _start(self, tasks: int, generator: torch.Generator, wider: int = 1) -> Student:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(self._train.x)

        (modules, hidden), x, y = self._sizes, self._train.x, self._train.y
        hidden *= wider
        return Student(
            0.5 * normal(1, modules) + 0.1 * normal(tasks, modules),
            normal(modules, x.shape[1], hidden) / math.sqrt(modules),
            normal(hidden, y.shape[1]) / math.sqrt(hidden),
        )

    def _batches(self, tasks: Tensor, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Random slices of each task's examples. Slices are views, so a step copies nothing."""
        length = min(int(self._train.counts[tasks].max()), _POOL // len(tasks))
        size = min(length, max(_BATCH // len(tasks), 16))
        x, y = (part.mT.contiguous() for part in self._train.take(tasks, length + size)[:2])
        rng = seeds.numpy_generator(self._seed, "windows")
        for start in itertools.cycle(rng.integers(length, size=steps).tolist()):
            yield x.narrow(2, start, size), y.narrow(2, start, size)


def _root_mean_square(values: Float[Tensor, "example width"]) -> Float[Tensor, " width"]:
    size = values.square().mean(0).sqrt()
    return size.where(size > 0, 1)


def _whitening(x: Float[Tensor, "example input"]) -> Float[Tensor, "input direction"]:
    """Makes the inputs uncorrelated, and of length 1 on average."""
    scale = _root_mean_square(x)
    moments = ((x / scale).T @ (x / scale) / len(x)).cpu().double()
    variances, axes = torch.linalg.eigh(moments)
    kept = variances > 1e-6 * variances[-1]
    return (axes[:, kept] / (variances[kept] * kept.sum()).sqrt()).to(x) / scale[:, None]


def all_codes(student: Student, tasks: TaskSet) -> Float[Tensor, "task module"]:
    """Infer the code of every task, a chunk at a time."""
    codes = student.codes.new_empty(len(tasks), len(student.modules))
    modules, _, hidden = student.modules.shape
    for chosen, examples in tasks.chunks(min(_CHUNK, _JACOBIAN_ENTRIES // (modules * hidden))):
        codes[chosen] = infer(student, examples)
    return codes


def _errors(student: Student, tasks: TaskSet) -> Float[Tensor, " task"]:
    errors = student.codes.new_empty(len(tasks))
    for chosen, examples in tasks.chunks(8 * _CHUNK):
        squared = (student.predict(student.codes[chosen], examples.x) - examples.y).square().mean(2)
        errors[chosen] = examples.mean(squared)
    return errors

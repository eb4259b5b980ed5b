"""Recovering modules from the user's (x, y) tasks."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.checks import require_integer, warn
from compolens.core.data.batches import as_tensor
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief
from compolens.core.results.result import TableResult
from compolens.core.runtime.precision import full_precision
from compolens.hypernets import plots
from compolens.hypernets.recovery.even_student import EXACT
from compolens.hypernets.recovery.student import Student, pieces
from compolens.hypernets.recovery.student_search import RETRY, Fit, Search, all_codes
from compolens.hypernets.task_set import TaskSet


def recover_modules(
    tasks: Any,
    *,
    max_modules: int = 12,
    max_hidden: int = 32,
    steps: int = 2500,
    penalty: float = 3e-4,
    tolerance: float = 1e-4,
    seed: int = 0,
    progress: bool = True,
) -> "RecoveredModules":
    """Fit `y = relu(x @ W / sqrt(inputs)) @ readout`, where each task's code mixes modules into W.

    This fits a student of its own to the data, and never looks at a model of yours.

    Args:
        tasks: `[(x [n, inputs], y [n, outputs]), ...]`. Tasks may differ in size.
        max_modules: An upper bound on the number of modules. Use about twice the true number.
        max_hidden: The same for the hidden units.
        steps: Adam steps. A fit that does not converge is tried again with three times as many.
        penalty: Drives spare modules and units to zero, which are then pruned. 0 keeps all.
        tolerance: The fit has converged if its squared error on held-out examples is at most this
            share of the outputs' mean square. For noisy data, set it above the noise.
        seed: Fixes the initial weights and the batches.
        progress: Whether to show a bar.

    Examples:
        >>> learned = cl.recover_modules(tasks, max_modules=8, max_hidden=16)
    """
    for name, value in {"max_modules": max_modules, "max_hidden": max_hidden}.items():
        require_integer(name, value, minimum=1, maximum=4096)
    require_integer("steps", steps, minimum=10)
    require_integer("seed", seed, minimum=0)
    if not all(isinstance(v, Real) and 0 <= v < math.inf for v in (penalty, tolerance)):
        raise ValueError(f"penalty and tolerance must be at least 0, not {penalty}, {tolerance}.")
    given = _as_regression(TaskSet.of(tasks))
    given.require_examples(max(max_modules, 2), "to fit its code. Add some, or lower max_modules.")
    with full_precision(given.x):
        search = Search(given, max_modules, max_hidden, seed, progress)
        one_output = bool(penalty) and given.y.shape[1] == 1
        fit = (_with_restart if one_output else _with_retry)(search, steps, penalty, tolerance)
        tensors = search.in_original_units(fit.student) | {"strengths": fit.strengths}
    columns = (column.tolist() for column in (given.counts, *fit.errors))
    rows = [
        {"task": task, "examples": count, "error": error, "held_out_error": held}
        for task, (count, error, held) in enumerate(zip(*columns, strict=True))
    ]
    settings: dict[str, Any] = {"max_modules": max_modules, "max_hidden": max_hidden}
    settings |= {"steps": steps, "penalty": penalty, "tolerance": tolerance, "seed": seed}
    record = {"rows": rows, "settings": settings, "doubtful": one_output and _is_doubtful(fit)}
    result = RecoveredModules._build(record, tensors)
    if not result.converged or result._misfits() or record["doubtful"]:
        warn(result.explanation.replace("\n", " "))
    return result


def _with_retry(search: Search, steps: int, penalty: float, tolerance: float) -> Fit:
    fit = search.attempt(steps, penalty, tolerance, None)
    if fit.error <= tolerance:
        return fit
    second = search.attempt(RETRY * steps, penalty / RETRY, tolerance, fit)
    # The first fit is the smaller model, so keep it unless it is clearly worse.
    return second if second.error <= max(tolerance, fit.error / 2) else fit


def _with_restart(search: Search, steps: int, penalty: float, tolerance: float) -> Fit:
    fit = search.with_one_output(steps, penalty, tolerance, 0)
    if not _is_doubtful(fit):
        return fit
    second = search.with_one_output(steps, penalty, tolerance, 1)
    return min(fit, second, key=lambda each: (_is_doubtful(each), each.error))


def _is_doubtful(fit: Fit) -> bool:
    """With one output, wrong units can fit to 1e-6, and pieces of units can fit exactly."""
    return fit.error > 100 * EXACT or bool(pieces(fit.student).any())


class RecoveredModules(TableResult):
    """What `recover_modules` found. At best, its modules are linear mixtures of the true ones.

    `to_frame()` has a row for each `task`: its `examples`, and the squared `error` and
    `held_out_error` as shares of its outputs' mean square.
    """

    @property
    def modules(self) -> Float[Tensor, "module input hidden"]:
        """The modules that are left after pruning."""
        return self._tensors["modules"]

    @property
    def codes(self) -> Float[Tensor, "task module"]:
        """The code of each training task."""
        return self._tensors["codes"]

    @property
    def readout(self) -> Float[Tensor, "hidden output"]:
        """The layer that all tasks share."""
        return self._tensors["readout"]

    @property
    def n_modules(self) -> int:
        """How many modules it found."""
        return len(self.modules)

    @property
    def error(self) -> float:
        """The mean of `held_out_error`, on an eighth of each training task's examples."""
        rows = self._record["rows"]
        return sum(row["held_out_error"] for row in rows) / len(rows)

    @property
    def converged(self) -> bool:
        """Whether `error` is within the tolerance."""
        return self.error <= self._record["settings"]["tolerance"]

    @property
    def explanation(self) -> str:
        """How many modules, and how far to trust that."""
        settings = self._record["settings"]
        lines = [
            f"Found {self.n_modules} modules and {len(self.readout)} hidden units, with a relative "
            f"error of {self.error:.1e} on held-out examples."
        ]
        if not self.converged:
            lines.append(
                f"The fit did not converge to tolerance={settings['tolerance']:g}, so the modules "
                "and their number may be wrong. Add examples, or raise max_modules, max_hidden or "
                "steps. If the outputs are noisy, raise tolerance."
            )
        elif misfits := self._misfits():
            lines.append(
                f"The tasks {brief(misfits)} do not fit these modules. They may use another one."
            )
        elif self._record["doubtful"]:
            lines.append(
                "Recovery is not shown: with one output, wrong units can fit this well. It takes "
                "an exact fit in which no unit is a piece of another. Try another seed or more "
                "examples, and check new combinations with combination_test."
            )
        if settings["penalty"] and self.n_modules == settings["max_modules"]:
            lines.append("That equals max_modules, so there may be more. Raise it.")
        if self.n_modules >= len(self.codes):
            lines.append(
                "That is a module for each task, so there is no evidence of shared modules."
            )
        return "\n".join(lines)

    def infer(self, x: Any, y: Any) -> Float[Tensor, "*task module"]:
        """The code of a new task, from its examples. A leading axis of tasks is fine too."""
        x = self._inputs(x)
        y = as_tensor(y).detach().to(x)
        y = y[..., None] if y.ndim < x.ndim else y
        if x.ndim not in (2, 3) or y.shape != (*x.shape[:-1], self.readout.shape[1]):
            raise ValueError(
                f"x has shape {list(x.shape)} and y {list(y.shape)}. They need a row for each "
                f"example, and y needs {self.readout.shape[1]} columns."
            )
        support = TaskSet.of(zip(x, y, strict=True) if x.ndim == 3 else [(x, y)])
        support.require_examples(self.n_modules, "to infer its code: one per module. Add some.")
        with full_precision(x):
            codes = all_codes(self._student(x), support)
        return codes if x.ndim == 3 else codes[0]

    def adapt(self, x: Any, y: Any) -> Callable[[Any], Tensor]:
        """Infer a new task's code with the modules frozen, and return `predict(x)`."""
        code, flat = self.infer(x, y), as_tensor(y).ndim < as_tensor(x).ndim

        def predict(inputs: Any) -> Tensor:
            inputs = self._inputs(inputs)
            with full_precision(inputs):
                outputs = self._student(inputs).predict(code.to(inputs), inputs)
            return outputs[..., 0] if flat else outputs

        return predict

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the singular values of the codes before pruning."""
        return plots.strengths(self._tensors["strengths"].tolist(), self.n_modules, ax)

    def __repr__(self) -> str:
        return (
            f"RecoveredModules(n_modules={self.n_modules}, hidden={len(self.readout)}, "
            f"error={self.error:.1e}, converged={self.converged})"
        )

    def _summary(self) -> DataFrame:
        """The tasks that fit worst."""
        return self.to_frame().nlargest(5, "held_out_error")

    def _misfits(self) -> list[str]:
        """The tasks with a large error, which the mean over many tasks would hide."""
        bound = max(100 * self._record["settings"]["tolerance"], 0.01)
        return [str(row["task"]) for row in self._record["rows"] if row["error"] > bound]

    def _inputs(self, x: Any) -> Tensor:
        x, width = as_tensor(x).detach(), self.modules.shape[1]
        if x.shape[-1:] != (width,):
            raise ValueError(f"x has shape {list(x.shape)}, but the input width is {width}.")
        return x.to(torch.promote_types(x.dtype, torch.float32))

    def _student(self, like: Tensor) -> Student:
        modules = self.modules / math.sqrt(self.modules.shape[1])
        return Student(*(part.to(like) for part in (self.codes, modules, self.readout)))


def _as_regression(tasks: TaskSet) -> TaskSet:
    if tasks.x.ndim != 2 or tasks.y.ndim > 2 or not (tasks.x.numel() and tasks.y.numel()):
        raise ValueError(
            "Each task needs x of shape [n, inputs] and y of shape [n, outputs], but an example "
            f"has the shapes {list(tasks.x.shape[1:])} and {list(tasks.y.shape[1:])}."
        )
    x = tasks.x.to(torch.promote_types(tasks.x.dtype, torch.float32))
    if not x.any():
        raise ValueError("All inputs are 0, so there is nothing to fit.")
    return TaskSet(x, tasks.y.reshape(len(x), -1).to(x), tasks.starts, tasks.counts)

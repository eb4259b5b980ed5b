"""Does a learner handle combinations of modules that it was not trained on?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from compolens.core.checks import require_integer
from compolens.core.data.batches import as_tensor
from compolens.core.data.codes import as_codes, combinations
from compolens.core.data.groups import Groups
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hypernets import plots
from compolens.hypernets.learners import losses
from compolens.hypernets.recovery.code_search import CodeSearch, CodeSlot
from compolens.hypernets.recovery.recover import RecoveredModules
from compolens.hypernets.recovery.table_scores import score_tables
from compolens.hypernets.task_set import Examples, TaskSet
from compolens.run.scorer import Score
from compolens.stats.estimate import t_half_width

_CHUNK = 2**14
_NO_ADAPT = (
    "learner needs a method adapt(x, y) that returns predict(x). For a model of your own, pass "
    "site= or argument= to say where its code goes, and the code will be inferred."
)


def combination_test(
    learner: Any,
    tasks: Any,
    *,
    trained_on: Any,
    true_codes: Any = None,
    factors: Sequence[Any] | None = None,
    score: Score | None = None,
    metric: Any = None,
    groups: Groups = None,
    categorical: Sequence[Any] = (),
    bins: Any = None,
    batch_size: int | None = None,
    site: str | None = None,
    argument: str | None = None,
    start: Any = None,
    forward: Forward | None = None,
    shots: int | None = None,
    loss: losses.Loss | str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Compare a model on combinations that it was trained on with those that it was not.

    With `true_codes`, it adapts to each task on some examples and takes the loss on the others,
    and returns a `CombinationTest`. Without, it scores any model on the rows of two tables, and
    returns `CombinationScores`.

    Args:
        learner: Your own model, with `site` or `argument`. Or anything with `adapt(x, y)` that
            returns `predict(x)`, or such a function itself. For tables, any model at all.
        tasks: `[(x, y), ...]`, or the test table.
        trained_on: The true codes of the training tasks, or the training table. Its rows are
            scored too if the test table has no seen combination.
        true_codes: The true codes of these tasks, `[task, module]`.
        factors: The tables' columns that make a combination. By default those of `split_factors`.
        score: `score(model, rows)` gives each row an accuracy from 0 to 1. A torch model's rows
            come as a batch, and any other's as a DataFrame.
        metric: Instead, a number for each row that is above 0 where the model is right.
        groups: Rows that are not independent.
        categorical: As in `check_factors`.
        bins: As in `check_factors`.
        batch_size: How many rows to score at once. By default 32 for a torch model, or else all.
        site: The site whose output is the model's code. For each task, the code that fits its
            examples best takes that output's place. The model is not changed.
        argument: Instead, the name of the argument of `model(x, ...)` that takes the code.
        start: Codes to search from, `[task, ...]`; best are those of the training tasks. With
            `argument` they are needed, for the code's shape.
        forward: With `site`: `forward(model, x)` runs the model, where `model(x)` would not.
        shots: How many examples to adapt on. By default half of the smallest task's.
        loss: As for `MAML`. By default the learner's own, or half the mean squared error. For
            tables, `loss(model, rows)` gives each row's, in place of a score.
        seed: Fixes the split of the examples, the control and the intervals.
        progress: Whether to show a bar.

    Examples:
        >>> result = cl.combination_test(learner, new_tasks, true_codes=new_codes, trained_on=codes)
        >>> rows = [{"a": a, "b": b, "sum": a + b} for a in range(4) for b in range(4)]
        >>> train, test = cl.split_factors(rows, factors=["a", "b"])
        >>> def right(model, rows):
        ...     return model(rows["a"], rows["b"]) == rows["sum"]
        >>> scores = cl.combination_test(lambda a, b: a + b, test, trained_on=train, score=right)
    """
    require_integer("seed", seed, minimum=0)
    of_tables: dict[str, Any] = {"factors": factors, "score": score, "metric": metric}
    of_tables |= {"groups": groups, "bins": bins, "batch_size": batch_size}
    of_tasks = {
        "site": site,
        "argument": argument,
        "start": start,
        "forward": forward,
        "shots": shots,
    }
    idle = of_tasks if true_codes is None else of_tables | {"categorical": categorical or None}
    if unused := [name for name, value in idle.items() if value is not None]:
        kind = "tasks, which need" if true_codes is None else "tables, which take no"
        raise ValueError(f"{unused[0]}= is for {kind} true_codes=.")
    if true_codes is None:
        of_tables |= {"categorical": categorical, "loss": loss, "seed": seed}
        return score_tables(learner, tasks, trained_on, **of_tables)
    by_code = site is not None or argument is not None
    if not by_code and (start is not None or forward is not None):
        raise ValueError("start= and forward= need site= or argument=, which holds the code.")
    if not callable(getattr(learner, "adapt", learner)):
        raise TypeError(_NO_ADAPT)
    given = TaskSet.of(tasks).shuffled(seeds.generator(seed, "split"))
    shots = max(int(given.counts.min()) // 2, 1) if shots is None else shots
    require_integer("shots", shots, minimum=1)
    given.require_examples(shots + 1, "to adapt and to score. Add some, or lower shots=.")
    true = as_codes(true_codes, "true_codes", rows=len(given))
    known = as_codes(trained_on, "trained_on")
    if known.shape[1] != true.shape[1]:
        raise ValueError(
            f"true_codes has {true.shape[1]} modules, and trained_on {known.shape[1]}."
        )
    numbers, trained = np.split(combinations(np.vstack([true, known])), [len(true)])
    rng = seeds.numpy_generator(seed, "combinations")
    others = torch.from_numpy(_control_tasks(numbers, rng)).to(given.x.device)
    measure = losses.resolve(
        getattr(learner, "loss", None) if loss is None and not by_code else loss
    )

    support, query = given.split(torch.full_like(given.counts, shots))
    found = np.empty((2, len(given)))
    bar = tqdm(desc="Adapting", total=len(given), leave=False, disable=not progress)
    with frozen(host_of(learner), seed) if by_code else seeds.fork_rng(seed), bar:
        adapter = learner
        if by_code:
            slot = CodeSlot(host_of(learner), site, argument, forward, start, given)
            adapter = CodeSearch(slot, measure, seed)
        for chosen, own in query.chunks(_CHUNK):
            predict = _adapted(adapter, support.take(chosen, shots))
            for line, part in zip(
                found, (own, query.take(others[chosen], own.x.shape[1])), strict=True
            ):
                values = measure(predict(part.x).detach().to(part.y.device), part.y)
                line[chosen.cpu().numpy()] = part.mean(values).double().cpu().numpy()
            bar.update(len(chosen))
    if not np.isfinite(found).all():
        raise FloatingPointError(
            f"The loss of task {np.isfinite(found).all(0).argmin()} is not finite."
        )

    if (true == true[0]).all():  # there is no other task to adapt to
        found[1] = np.nan
    sizes, seen, rows = (true != 0).sum(1), np.isin(numbers, trained), []
    for was_seen, size in sorted(set(zip(seen.tolist(), sizes.tolist(), strict=True))):
        values, control = found[:, (seen == was_seen) & (sizes == size)]
        mean, half = float(values.mean()), t_half_width(values) if len(values) > 1 else np.nan
        low = max(mean - half, 0.0) if values.min() >= 0 else mean - half
        row = {"modules": size, "combination": "seen" if was_seen else "unseen"}
        row |= {"tasks": len(values), "loss": mean, "low": low}
        rows.append(row | {"high": mean + half, "other_task": float(control.mean())})
    named = "a function" if callable(loss) else loss
    settings: dict[str, Any] = {"shots": shots, "loss": named, "seed": seed}
    if by_code:
        settings |= {"site": site, "argument": argument}
        settings |= {"start": start is not None, "forward": forward is not None}
    settings |= described(host_of(learner)) if isinstance(learner, torch.nn.Module) else {}
    record = {"rows": rows, "settings": settings}
    return CombinationTest._build(record, {"losses": torch.from_numpy(found[0].copy())})


class CombinationTest(TableResult):
    """What `combination_test` found.

    `to_frame()` has a row for each number of `modules` and kind of `combination`: the `tasks`,
    their mean `loss` with its 95% interval, and a control, `other_task`: the loss when the learner
    is adapted to one task and scored on another. A single task has no interval, and if all tasks
    have one code there is no control: these are NaN.
    """

    @property
    def losses(self) -> Tensor:
        """The loss of each task."""
        return self._tensors["losses"]

    @property
    def unseen_loss(self) -> float:
        """The mean over the tasks of unseen combinations; NaN if there are none."""
        return self._mean("unseen", "loss")

    @property
    def seen_loss(self) -> float:
        """The same for the combinations of the training tasks."""
        return self._mean("seen", "loss")

    @property
    def explanation(self) -> str:
        """The losses beside their control."""
        lines = []
        for kind in dict.fromkeys(row["combination"] for row in self._record["rows"]):
            control = "All tasks have one code, so there is no control."
            if not np.isnan(other := self._mean(kind, "other_task")):
                control = f"Adapted to the wrong task, the learner gets {other:.2g}."
            lines.append(
                f"On {kind} combinations the loss is {self._mean(kind, 'loss'):.2g}. {control}"
            )
        return "\n".join(lines)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the loss by the number of modules combined."""
        return plots.by_size(self.to_frame(), ax)

    def __repr__(self) -> str:
        return (
            f"CombinationTest(unseen_loss={self.unseen_loss:.2g}, seen_loss={self.seen_loss:.2g})"
        )

    def _mean(self, kind: str, column: str) -> float:
        rows = [row for row in self._record["rows"] if row["combination"] == kind]
        total = sum(row["tasks"] for row in rows)
        return sum(row[column] * row["tasks"] for row in rows) / total if rows else float("nan")


def _control_tasks(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each task, a random task of another combination. If there is none, any other task."""
    if (groups == groups[0]).all():
        return np.roll(np.arange(len(groups)), 1)
    order, counts = groups.argsort(), np.bincount(groups)
    return order[
        (counts.cumsum()[groups] + rng.integers(len(groups) - counts[groups])) % len(groups)
    ]


def _adapted(learner: Any, support: Examples) -> Any:
    """`predict` for stacked tasks. A user's own learner is adapted to them one by one."""
    if isinstance(learner, RecoveredModules):
        return learner.adapt(support.x, support.y)
    if hasattr(learner, "fitted_jointly"):
        codes = learner.infer(support.x, support.y)
        return torch.no_grad()(lambda x: learner(x, codes))
    try:
        each = list(map(getattr(learner, "adapt", learner), support.x, support.y))
    except Exception as error:
        if isinstance(learner, torch.nn.Module) and not hasattr(learner, "adapt"):
            raise TypeError(_NO_ADAPT) from error
        raise
    if not all(map(callable, each)):
        raise TypeError(_NO_ADAPT)
    return lambda x: torch.stack([as_tensor(f(part)) for f, part in zip(each, x, strict=True)])

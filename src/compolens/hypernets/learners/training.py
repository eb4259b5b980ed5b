"""Training a learner on many tasks."""

import math
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm

from compolens.core.checks import require_integer
from compolens.core.data.batches import digest
from compolens.core.lazy_types import Axes
from compolens.core.results import checkpoints, saved
from compolens.core.results.result import TableResult
from compolens.core.runtime import seeds
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import run_identity
from compolens.hypernets import plots
from compolens.hypernets.learners.hypernetwork import Hypernetwork
from compolens.hypernets.learners.meta_learners import MAML, Learner
from compolens.hypernets.task_set import Examples, TaskSet

Method = Literal["joint", "bilevel", "first_order"]

_KIND, _LOGGED_STEPS = "MetaTrainingCheckpoint", 50


def meta_train(
    learner: Learner,
    tasks: Any,
    *,
    method: Method | None = None,
    steps: int = 1000,
    batch_size: int = 32,
    shots: int | None = None,
    learning_rate: float = 3e-3,
    code_rate: float | None = None,
    weight_decay: float = 0.01,
    clip: float = 1.0,
    checkpoint: saved.PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "MetaTraining":
    """Train a learner in place, with AdamW and a cosine schedule.

    Args:
        learner: A `Hypernetwork`, `MAML` or `ANIL`.
        tasks: `[(x, y), ...]`. Except for a joint fit, it may be a function `(count, generator)`
            that gives fresh `(support, query)`, each `(x, y)` or `(x, y, real)` with the axes
            `[task, example]`.
        method: `"joint"` keeps a code for each task and fits them with the shared weights, which
            is fast. `"bilevel"` infers each code anew on a support set, and differentiates the
            query loss through that; `"first_order"` does not. By default joint where it can be.
        steps: The number of outer steps.
        batch_size: Tasks in a step.
        shots: Examples of each task in a step; in a bilevel step, in its support and its query.
            By default 32. A function that draws episodes chooses their size itself.
        learning_rate: The peak learning rate of the shared weights.
        code_rate: The peak learning rate of the codes, in a joint fit. By default 0.03.
        weight_decay: Applies to the shared weights only.
        clip: The gradient of the shared weights is clipped to this norm.
        checkpoint: A folder to save progress in. The same call on a new learner resumes from it.
        seed: Fixes the batches.
        progress: Whether to show a bar.

    Examples:
        >>> learner = cl.Hypernetwork(torch.nn.Linear(8, 3), n_modules=4)
        >>> training = cl.meta_train(learner, tasks)
    """
    if not isinstance(learner, Learner):
        raise TypeError(f"learner must be a Hypernetwork, MAML or ANIL, not {type(learner)}.")
    if shots is not None and callable(tasks):
        raise ValueError(
            "shots= has no effect when tasks is a function, whose episodes are used whole. Leave "
            "it out, and have the function draw that many examples."
        )
    shots = 32 if shots is None else shots
    for name, value in {"steps": steps, "batch_size": batch_size, "shots": shots}.items():
        require_integer(name, value, minimum=1)
    require_integer("seed", seed, minimum=0)
    joint_applies = not (isinstance(learner, MAML) or callable(tasks))
    method = method or ("joint" if joint_applies else "bilevel")
    if method not in ("joint", "bilevel", "first_order") or (
        method == "joint" and not joint_applies
    ):
        raise ValueError(
            f"method={method!r} does not apply. It is 'bilevel', 'first_order' or, for a list of "
            "tasks and a learner other than MAML, 'joint'."
        )
    if code_rate is not None and method != "joint":
        raise ValueError(
            f"code_rate= has no effect with method={method!r}, which infers each code anew. Leave "
            "it out, and set the learner's inner_rate."
        )
    code_rate = 0.03 if code_rate is None else code_rate
    settings: dict[str, Any] = {"method": method, "steps": steps, "batch_size": batch_size}
    settings |= {"learning_rate": learning_rate, "code_rate": code_rate, "clip": clip, "seed": seed}
    settings |= {"weight_decay": weight_decay, "inner_steps": learner.inner_steps}
    settings |= {"inner_rate": learner.inner_rate, "shots": shots}
    with torch.enable_grad():
        trainer = _Trainer(learner, tasks, settings)
        rows = trainer.run(checkpoint, progress)
    tensors = {} if trainer.codes is None else {"codes": trainer.codes.detach()}
    settings = settings | described(host_of(learner))
    return MetaTraining._build({"rows": rows, "settings": settings}, tensors)


class MetaTraining(TableResult):
    """The log of `meta_train`. `to_frame()` has a `step` and the mean `loss` since the last row."""

    @property
    def codes(self) -> Float[Tensor, "task code"]:
        """The code of each training task, after a joint fit."""
        if "codes" not in self._tensors:
            raise AttributeError("Only a joint fit keeps codes. Use learner.infer(x, y).")
        return self._tensors["codes"]

    @property
    def loss(self) -> float:
        """The training loss at the end."""
        return self._record["rows"][-1]["loss"]

    @property
    def explanation(self) -> str:
        """The loss at the start and at the end."""
        first, last = self._record["rows"][0], self._record["rows"][-1]
        return (
            f"The loss went from {first['loss']:.3g} to {self.loss:.3g} in {last['step']:,} steps."
        )

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the training loss."""
        return plots.training(self.to_frame(), ax)

    def __repr__(self) -> str:
        return f"MetaTraining(method={self.settings['method']!r}, loss={self.loss:.3g})"


def _warmup_cosine(done: int, steps: int) -> float:
    """The learning rate's factor. It rises over the first 5% of the steps."""
    return min(20 * (done + 1) / steps, 1) * ((1 + math.cos(math.pi * done / steps)) / 2)


class _Trainer:
    def __init__(self, learner: Learner, tasks: Any, settings: dict[str, Any]) -> None:
        self._learner, self._settings, self._episodes = learner, settings, tasks
        self._shared = [p for p in learner.parameters() if p.requires_grad]
        self.codes: Tensor | None = None
        if not callable(tasks):
            given = TaskSet.of(tasks)
            learner._require_examples(given)
            if settings["method"] != "joint":
                given.require_examples(
                    2 * settings["shots"], "for support and query. Lower shots=."
                )
            given = given.shuffled(seeds.generator(settings["seed"], "order"))
            self._tasks = TaskSet(*(learner._cast(part) for part in vars(given).values()))
        groups = [{"params": self._shared, "lr": settings["learning_rate"]}]
        if settings["method"] == "joint":
            self.codes = learner.start().detach().repeat(len(self._tasks), 1).requires_grad_()
            groups.append({"params": [self.codes], "lr": settings["code_rate"], "weight_decay": 0})
        self._optimizer = torch.optim.AdamW(
            groups, weight_decay=settings["weight_decay"], fused=True
        )
        self._learned = [p for group in groups for p in group["params"]]

    def run(self, folder: saved.PathLike | None, progress: bool) -> list[dict[str, Any]]:
        steps, rows = self._settings["steps"], []
        checkpoint = self._checkpoint(folder) if folder else None
        if checkpoint and (found := checkpoint.load()):
            checkpoints.restore(found[1], self._optimizer, self._learned)
            rows = found[0]["rows"]
        done, recent = rows[-1]["step"] if rows else 0, []
        schedule = LambdaLR(self._optimizer, lambda step: _warmup_cosine(done + step, steps))
        bar: dict[str, Any] = {"initial": done, "leave": False, "disable": not progress}
        for step in tqdm(range(done + 1, steps + 1), "Meta-training", steps, **bar):
            recent.append(self._step(step))
            schedule.step()
            if step % math.ceil(steps / _LOGGED_STEPS) and step < steps:
                continue
            rows.append({"step": step, "loss": float(torch.stack(recent).mean())})
            recent.clear()
            if not math.isfinite(rows[-1]["loss"]):
                raise FloatingPointError(
                    f"The loss is NaN or infinite by step {step}. Lower learning_rate or "
                    "inner_rate, or check the episodes for NaN."
                )
            if checkpoint:
                tensors = checkpoints.optimizer_tensors(self._optimizer, self._learned)
                checkpoint.save({"rows": rows}, tensors)
        self._finish()
        torch.clear_autocast_cache()
        return rows

    def _checkpoint(self, folder: saved.PathLike) -> checkpoints.Checkpoint:
        fresh = callable(self._episodes)
        data = self._episodes(2, seeds.generator(0)) if fresh else vars(self._tasks)
        run = {"start": digest([self._settings, self._learned, data]), **self._settings}
        run |= run_identity(host_of(self._learner))
        return checkpoints.Checkpoint(folder, _KIND, run, [self._loss(1).item()])

    def _loss(self, step: int) -> Tensor:
        learner = self._learner
        torch.clear_autocast_cache()  # an open autocast block would reuse the old weights
        codes, query = self._adapted(seeds.generator(self._settings["seed"], "step", step))
        return query.mean(learner.loss(learner(query.x, codes), query.y)).mean()

    def _step(self, step: int) -> Tensor:
        settings, loss = self._settings, self._loss(step)
        gradients = torch.autograd.grad(loss, self._learned, allow_unused=True)
        for parameter, gradient in zip(self._learned, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.contiguous()
        torch.nn.utils.clip_grad_norm_(self._shared, settings["clip"], foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _adapted(self, generator: torch.Generator) -> tuple[Tensor, Examples]:
        """A batch of tasks: their codes, and the examples to score them on."""
        learner, count, shots = self._learner, self._settings["batch_size"], self._settings["shots"]
        if callable(self._episodes):
            support, query = map(learner._moved, self._episodes(count, generator))
        else:
            drawn = torch.randint(2**31, (2, count), generator=generator, device="cpu")
            tasks, offsets = drawn.to(self._tasks.x.device)
            tasks, offsets = tasks % len(self._tasks), offsets[:, None]
            query = self._tasks.take(tasks, shots, offsets)
            if self.codes is not None:
                return self.codes.index_select(0, tasks), query
            support = self._tasks.take(tasks, shots, offsets + shots)
        bilevel = self._settings["method"] == "bilevel"
        codes = learner._inner(
            support, learner.inner_steps, learner.inner_rate, differentiable=bilevel
        )
        return codes if bilevel else learner.start() + (codes - learner.start()).detach(), query

    def _finish(self) -> None:
        """After a joint fit, new tasks start from the mean code."""
        learner = self._learner
        learner.fitted_jointly.fill_(self.codes is not None)
        if self.codes is None:
            return
        mean = self.codes.detach().mean(0)
        if isinstance(learner, Hypernetwork):
            learner.first_code.detach().copy_(mean)
        else:
            for name, values in learner._named(mean[None]).items():
                learner.target.get_parameter(name).detach().copy_(values[0])

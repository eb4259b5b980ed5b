"""Training and scoring the four meta-learners on one split of a task family."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from compolens.core.runtime import seeds
from compolens.hypernets.learners import losses
from compolens.hypernets.learners.hypernetwork import Hypernetwork
from compolens.hypernets.learners.meta_learners import ANIL, MAML, Learner
from compolens.hypernets.learners.training import Method, meta_train
from compolens.hypernets.probes.decode import decode_codes
from compolens.hypernets.task_set import Examples
from compolens.studies.common.networks import FanInLinear, mlp
from compolens.studies.common.output import Rows
from compolens.support.codes import SupportReport, check_support

Masks = Bool[Tensor, "task module"]
check_modules = partial(check_support, tol=1e-4, as_modules=True)
Metrics = Callable[[Tensor, Examples], dict[str, Float[Tensor, " task"]]]

LEARNERS = ("ANIL", "MAML", "Linear", "Nonlinear")
_CHUNK = 32


@dataclass(frozen=True)
class Recipe:
    """One learner's size and training settings."""

    depth: int
    width: int
    inner_rate: float
    learning_rate: float
    steps: int
    method: Method = "bilevel"
    inner_steps: int = 10
    batch_size: int = 128
    weight_decay: float = 0.01


@dataclass(frozen=True)
class Budget:
    """The data and tuning that every learner gets. In a grid world, an example is an episode.

    Attributes:
        pool: The numbers of training tasks and of examples of each, which are drawn once. With
            `None`, every step draws fresh data.
        shots: How many examples of a pooled task one step uses.
        trials: Factors to try on the learning rate and on the inner rate, on validation tasks.
        published: Use the published form of a hypernetwork and of its inputs.
        test_steps: Steps of inference at a decaying rate. A learner uses these in place of its
            own inner loop if they validate better.
        n_modules: The modules of a hypernetwork. By default twice the length of a true code.
    """

    recipes: dict[str, Recipe]
    support: int
    query: int
    test_tasks: int = 1024
    pool: tuple[int, int] | None = None
    shots: int = 32
    trials: tuple[float, ...] = (1,)
    published: bool = True
    test_steps: int = 0
    n_modules: int | None = None

    def evened(self, steps: int, maml_width: int) -> "Budget":
        """With as many steps for MAML as for the others."""
        recipes = {name: replace(recipe, steps=steps) for name, recipe in self.recipes.items()}
        return replace(self, recipes=recipes | {"MAML": replace(recipes["MAML"], width=maml_width)})


@dataclass(frozen=True)
class TaskFamily:
    """Tasks and their scores. `codes` draws a task for each mask, and `examples` its data."""

    examples: Callable[[Tensor, int, torch.Generator], tuple[Tensor, ...]]
    outputs: int
    loss: losses.Loss
    metrics: Metrics
    score: str
    codes: Callable[[Masks, torch.Generator], Tensor] = lambda masks, _: masks


@dataclass(frozen=True)
class Split:
    """The masks to train on, named sets of masks to test on, and the check of their support."""

    name: str
    train: Masks
    tests: dict[str, Masks]
    check: Callable[[Masks], SupportReport] = check_modules
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def support(self) -> SupportReport:
        """Whether the training masks are compositional and connected."""
        return self.check(self.train)


class Inference(NamedTuple):
    """How a test task's code is found."""

    steps: int
    rate: float
    decays: bool


class Trainer:
    """Trains and scores the learners on one split with one seed. All get the same data."""

    def __init__(
        self, family: TaskFamily, split: Split, budget: Budget, seed: int, device: torch.device
    ) -> None:
        self.family, self.split, self._budget = family, split, budget
        self._seed, self._device = seed, device

    def tuned(self, name: str, checkpoint: Path | None = None) -> dict[str, float]:
        """The learning rate that does best in short runs, on new tasks of training combinations."""
        recipe, found = self._budget.recipes[name], {}
        if len(self._budget.trials) == 1:
            return {"learning_rate": recipe.learning_rate}
        for rate in (recipe.learning_rate * factor for factor in self._budget.trials):
            short = replace(recipe, learning_rate=rate, steps=max(recipe.steps // 6, 1))
            learner = self._trained(name, short, checkpoint and checkpoint / f"{rate:g}")
            found[rate] = self._validation_loss(learner, self._as_trained(recipe))
        return {"learning_rate": min(found, key=lambda rate: found[rate])}

    def run(self, name: str, tuned: dict[str, float], checkpoint: Path | None) -> Rows:
        """Train a learner. Gives a row for new tasks of the training masks, and one per test."""
        recipe = replace(self._budget.recipes[name], learning_rate=tuned["learning_rate"])
        started = time.monotonic()
        learner = self._trained(name, recipe, checkpoint)
        row: dict[str, Any] = {"learner": name, "seconds": round(time.monotonic() - started)}
        ways = [self._as_trained(recipe)]
        if steps := self._budget.test_steps:
            ways += [Inference(steps, recipe.inner_rate * f, True) for f in self._budget.trials]
        ways = list(dict.fromkeys(ways))
        way = min(ways, key=partial(self._validation_loss, learner)) if ways[1:] else ways[0]
        row |= {"learning_rate": recipe.learning_rate, "inner_rate": way.rate}
        row |= {"inner_steps": way.steps}
        rows, known = [], list[Tensor]()
        for test, masks in {"seen": self.split.train, **self.split.tests}.items():
            scores, *codes = self._scored(learner, masks, self._budget.test_tasks, way, test)
            rows.append(row | {"tested_on": test} | {k: float(v.mean()) for k, v in scores.items()})
            rows[-1]["by_task"] = [round(v, 4) for v in scores[self.family.score].tolist()]
            if known and isinstance(learner, Hypernetwork):
                learned, true = map(torch.cat, zip(known, codes, strict=True))
                held_out = torch.arange(len(true)) >= len(known[0])
                found = decode_codes(learned, true, held_out=held_out, seed=self._seed)
                rows[-1] |= {"r2": found.r2, "shuffled_r2": found.shuffled_r2}
            known = known or codes
        return rows

    def _as_trained(self, recipe: Recipe) -> Inference:
        joint = recipe.method == "joint"
        steps = self._budget.test_steps if joint else recipe.inner_steps
        return Inference(steps, recipe.inner_rate, joint)

    def _validation_loss(self, learner: Learner, way: Inference) -> float:
        count = max(self._budget.test_tasks // 2, 1)
        scores = self._scored(learner, self.split.train, count, way, "validation")[0]
        return float(scores["loss"].mean().nan_to_num(math.inf))

    def _scored(
        self, learner: Learner, masks: Masks, count: int, way: Inference, purpose: str
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Each task's metrics, its inferred code and its true one."""
        generator, scores, inferred = seeds.generator(self._seed, purpose), [], []
        true = self._codes(masks, count, generator)
        sizes = self._budget.support, self._budget.query
        for codes in true.split(_CHUNK):
            support, query = (learner._moved(self._examples(codes, n, generator)) for n in sizes)
            code = learner._inner(support, way.steps, way.rate, falling=way.decays).detach()
            with torch.no_grad():
                outputs = learner(query.x, code)
            loss = query.mean(learner.loss(outputs, query.y))
            scores.append(self.family.metrics(outputs, query) | {"loss": loss})
            inferred.append(code.cpu() if isinstance(learner, Hypernetwork) else codes)
        joined = {name: torch.cat([part[name] for part in scores]) for name in scores[0]}
        return joined, torch.cat(inferred), true

    def _trained(self, name: str, recipe: Recipe, checkpoint: Path | None) -> Learner:
        learner = self._learner(name, recipe).to(self._device)
        options = ("method", "steps", "batch_size", "learning_rate", "weight_decay")
        meta_train(
            learner,
            self._pool if self._budget.pool else self._episodes,
            shots=self._budget.shots if self._budget.pool else None,
            code_rate=recipe.inner_rate / 2 if recipe.method == "joint" else None,
            checkpoint=checkpoint,
            seed=self._seed,
            **{option: getattr(recipe, option) for option in options},
        )
        return learner

    def _learner(self, name: str, recipe: Recipe) -> Learner:
        budget, outputs = self._budget, self.family.outputs
        options: dict[str, Any] = {"loss": self.family.loss, "inner_steps": recipe.inner_steps}
        options["inner_rate"] = recipe.inner_rate
        sizes = [int(self._varying_inputs.sum()), *[recipe.width] * recipe.depth, outputs]
        generated = name in ("Linear", "Nonlinear")
        layer = FanInLinear if generated and budget.published else nn.Linear
        with seeds.fork_rng(seeds.derive(self._seed, "learner")):
            target = mlp(sizes, layer=layer)
        if not generated:
            return (MAML if name == "MAML" else ANIL)(target, **options)
        if budget.published:
            options |= {"offset": False, "code_per_layer": True, "normalize": True}
        options |= {"nonlinear": True} if name == "Nonlinear" else {"output_bias": outputs}
        modules = budget.n_modules or 2 * self.split.train.shape[1]
        return Hypernetwork(target, n_modules=modules, seed=self._seed, **options)

    def _episodes(self, count: int, generator: torch.Generator) -> tuple[Examples, Examples]:
        masks = self.split.train
        chosen = masks[torch.randint(len(masks), (count,), generator=generator)]
        codes, budget = self.family.codes(chosen, generator), self._budget
        support = self._examples(codes, budget.support, generator)
        return support, self._examples(codes, budget.query, generator)

    @cached_property
    def _pool(self) -> list[tuple[Tensor, Tensor]]:
        assert self._budget.pool
        (count, size), generator = self._budget.pool, seeds.generator(self._seed, "pool")
        masks, tasks = self.split.train, []
        codes = self._codes(masks, max(count, len(masks)), generator).unique(dim=0)
        for part in codes.split(_CHUNK):
            x, y, real = self._examples(part, size, generator)
            real = torch.ones(x.shape[:2], dtype=torch.bool) if real is None else real
            tasks += [(a[kept], b[kept]) for a, b, kept in zip(x, y, real, strict=True)]
        return tasks

    @cached_property
    def _varying_inputs(self) -> Bool[Tensor, " input"]:
        """Constant inputs, such as a grid's border, are dropped to save time."""
        generator = seeds.generator(self._seed, "inputs")
        masks = torch.cat([self.split.train, *self.split.tests.values()])
        x = self.family.examples(self._codes(masks, 256, generator), 8, generator)[0]
        return (x.amax((0, 1)) > x.amin((0, 1))) | self._budget.published

    def _codes(self, masks: Masks, count: int, generator: torch.Generator) -> Tensor:
        """Tasks that use the masks as evenly as they can."""
        order = torch.randperm(len(masks), generator=generator)
        return self.family.codes(masks[order[torch.arange(count) % len(masks)]], generator)

    def _examples(self, codes: Tensor, count: int, generator: torch.Generator) -> Examples:
        x, *rest = self.family.examples(codes, count, generator)
        return Examples(x[..., self._varying_inputs], *rest)

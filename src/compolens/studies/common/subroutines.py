"""The experiment of Lepori, Serre and Pavlick (2023), for sentences and for images alike."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch.nn.functional as F
from pandas import DataFrame
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.report import structural
from compolens.report.page import Table
from compolens.run.scores import accuracy, odd_one_out
from compolens.studies.common.output import Output
from compolens.subnetworks.find import find_subnetwork
from compolens.subnetworks.selection.units import select
from compolens.subnetworks.structural.data.subroutine import Subroutine
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.structural.run import structural_test
from compolens.subnetworks.training.settings import TUNABLE, grid

CHANCE = 0.25  # each problem is to pick one of four


@dataclass(frozen=True)
class Sizes:
    """Numbers of problems. The last three are for each subroutine."""

    base: int
    base_validation: int
    mask: int
    validation: int
    test: int


@dataclass(frozen=True, kw_only=True)
class SubroutinePreset:
    """The settings that the language and the vision study share.

    Attributes:
        conditions: The kinds of model to test.
        base_temperature: Divides the logits in base training. At the published 1, a short run
            often learns the easier subroutine and stalls on the other.
        mask_temperature: The same in mask training.
        masked_shares: The shares of the blocks, counted from the last, to try masks on.
        search: The mask settings to try.
        pruned_density: The share of the searched weights' entries that a pruned model keeps.
    """

    name: str
    conditions: tuple[Any, ...]
    batch_size: int = 16
    base_seeds: int = 1
    base_learning_rate: float
    base_temperature: float = 1.0
    mask_seeds: int = 3
    mask_temperature: float = 1.0
    masked_shares: tuple[float, ...]
    search: dict[str, list[float]]
    pruned_density: float = 0.5
    resumes: bool = False


class Case(NamedTuple):
    """One model to test."""

    task: Any
    condition: Any
    seed: int

    @property
    def labels(self) -> dict[str, Any]:
        """What tells it from the other cases."""
        return self.condition.labels(self.task) | {"seed": self.seed}

    @property
    def title(self) -> str:
        """A heading."""
        return "; ".join(f"{name.capitalize()}: {value}" for name, value in self.labels.items())

    @property
    def folder(self) -> str:
        """A name for its files."""
        return re.sub(",? ", "-", " ".join(map(str, self.labels.values())))


class Data(NamedTuple):
    """Batches to train the base model on, to validate it, and for each subroutine."""

    train: list[Any]
    validation: list[Any]
    subroutines: dict[str, Subroutine]

    @classmethod
    def of(cls, task: Any, sizes: Sizes, batches: Callable[[Any], list[Any]]) -> Self:
        """Draw the task's problems, and cut them up with `batches`."""
        subroutines = {
            name: Subroutine(
                batches(task.mask_training(name, sizes.mask)),
                batches(task.probe(name, sizes.validation, "validation")),
                batches(task.probe(name, sizes.test, "test")),
            )
            for name in task.subroutines
        }
        validation = task.base(sizes.base_validation, "validation")
        return cls(batches(task.base(sizes.base)), batches(validation), subroutines)


@dataclass(frozen=True)
class BaseModel:
    """A model that has learned its task, and how to train masks on it.

    Attributes:
        weights: Gives the weights to search, for a share of the blocks.
        pruned_weights: The weights that pruning applies to.
        penalty: For each masked entry. `None` leaves the default of `structural_test`.
        mask_settings: They hold unless the preset's search varies them.
    """

    model: Any
    data: Data
    mask_steps: int
    weights: Callable[[float], list[str]]
    pruned_weights: str | list[str]
    penalty: float | None
    forward: Forward | None = None
    mask_settings: dict[str, float] = field(default_factory=dict)

    def pruned(self, preset: SubroutinePreset, seed: int, checkpoint: Path | None) -> Self:
        """With a copy of the model that keeps only a subnetwork for the whole task."""
        whole_task = find_subnetwork(
            self.model,
            self.data.train,
            loss=odd_one_out_loss(preset.base_temperature, self.forward),
            weights=self.pruned_weights,
            density=preset.pruned_density,
            steps=self.mask_steps,
            learning_rate=0.1,
            seed=seed,
            restoration=False,
            checkpoint=checkpoint,
        )
        return replace(self, model=whole_task.pruned_copy(self.model))

    def test(self, preset: SubroutinePreset, seed: int, checkpoint: Path | None) -> StructuralTest:
        """Run the structural test."""
        search, changes = [], grid(preset.search, (*TUNABLE, "density"))
        for weights in map(self.weights, preset.masked_shares):
            fixed: dict[str, Any] = {"weights": weights}
            if self.penalty:
                entries = select(host_of(self.model), weights, "weight").size
                fixed["penalty"] = self.penalty * entries
            search += [fixed | self.mask_settings | change for change in changes]
        return structural_test(
            self.model,
            self.data.subroutines,
            loss=odd_one_out_loss(preset.mask_temperature, self.forward),
            score=partial(accuracy.odd_one_out, forward=self.forward),
            chance=CHANCE,
            seeds=preset.mask_seeds,
            seed=seed,
            search=search,
            checkpoint=checkpoint,
            steps=self.mask_steps,
        )


class Outcome(NamedTuple):
    """A case's structural test, and what the study's own analysis gave."""

    case: Case
    result: StructuralTest
    analysis: Any


def run_cases(
    output: Output,
    cases: Sequence[Case],
    train: Callable[[Case], BaseModel],
    analyse: Callable[[Any, StructuralTest, Case], Any] = lambda *_: None,
) -> list[Outcome]:
    """Train, test and analyse each case. Only the main process gets the outcomes."""
    groups: dict[Case, list[Case]] = {}  # a pruned model shares the training of the whole one
    for case in cases:
        whole = case._replace(condition=replace(case.condition, pruned=False))
        groups.setdefault(whole, []).append(case)
    order, preset = list(chain(*groups.values())), output.preset

    def test_group(whole: Case) -> list[Any]:
        base, analyses = None, []
        for case in groups[whole]:
            print(f"\n[{order.index(case) + 1}/{len(order)}] {case.title}", flush=True)
            tested = base = base or train(whole)
            if case.condition.pruned:
                tested = base.pruned(preset, case.seed, output.checkpoint(case.folder, "pruning"))
            result = tested.test(preset, case.seed, output.checkpoint(case.folder, "masks"))
            print(result, flush=True)
            result.save(output.folder / "tests" / case.folder)
            analyses.append(analyse(tested.model, result, case))
        return analyses

    analyses = chain(*output.spread(test_group, groups))
    if not output.main:
        return []
    results = [StructuralTest.load(output.folder / "tests" / case.folder) for case in order]
    outcomes = list(map(Outcome, order, results, analyses))
    if len(outcomes) > 1:
        print(f"\n{_summary(outcomes).to_string(index=False)}")
    return outcomes


def summary_table(outcomes: Sequence[Outcome]) -> Table:
    """A row for each model and subroutine."""
    caption = "Each cell has the test accuracy on the mask's own subroutine / on the other one."
    return Table.of(_summary(outcomes), caption)


def odd_one_out_loss(temperature: float, forward: Forward | None = None) -> Callable[..., Any]:
    """`losses.odd_one_out` with its logits divided by a temperature, for short training runs."""

    def loss(model: Any, batch: Any) -> Tensor:
        logits, odd = odd_one_out.logits(Batch.of(model, batch), forward)
        return F.cross_entropy(logits / temperature, odd)

    return loss


def late_blocks(model: Any, share: float) -> list[str]:
    """The names of the last blocks, which are this share of all."""
    count = len(model.blocks)
    return [f"blocks.{index}" for index in range(count - max(round(share * count), 1), count)]


def _summary(outcomes: Sequence[Outcome]) -> DataFrame:
    rows = [case.labels | row for case, result, _ in outcomes for row in structural.summary(result)]
    table = DataFrame(rows)
    constant = [name for name in outcomes[0].case.labels if table[name].nunique() == 1]
    return table.drop(columns=constant)

"""When does a student recover its teacher's modules? Schug et al. (2024), arXiv 2312.15001."""

import itertools
import math
import time
import warnings
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from compolens.core.runtime import seeds
from compolens.hypernets.learners.hypernetwork import Hypernetwork
from compolens.hypernets.learners.training import meta_train
from compolens.hypernets.probes.decode import decode_codes
from compolens.hypernets.recovery.alignment import module_alignment
from compolens.hypernets.recovery.combinations import combination_test
from compolens.hypernets.recovery.recover import recover_modules
from compolens.studies.common.networks import FanInLinear
from compolens.studies.common.output import Output
from compolens.studies.teacher_student import report
from compolens.support.codes import check_support
from compolens.tasks import teachers

_TASKS, _EXAMPLES = 48, 48 * 1024


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed.

    Attributes:
        sets: How many task sets of each kind.
        factors: The student's sizes in the sweep, as multiples of the teacher's.
        test: The number of test tasks for each number of modules, and of examples for each task.
        bilevel: The outer and inner steps of the published training, if it is to run as well.
    """

    name: str
    seeds: int
    sets: int
    factors: tuple[int, ...]
    sweep_seeds: int
    test: tuple[int, int]
    steps: int = 2500
    bilevel: tuple[int, int] | None = None
    resumes: bool = False


PRESETS = {
    "quick": Preset("quick", seeds=5, sets=1, factors=(1, 2, 4, 8), sweep_seeds=2, test=(16, 256)),
    "medium": Preset("medium", 1, 1, (2,), 1, test=(64, 256), resumes=True),
    "paper": Preset(
        "paper", 5, 6, (1, 2, 4, 8, 16, 32), 3, (512, 2048), bilevel=(60_000, 300), resumes=True
    ),
}


@dataclass(frozen=True)
class Trial:
    """A teacher, a task set and a student, whose `method` is penalty, no penalty or bilevel."""

    codes: str
    support: str
    masks: str
    seed: int
    factor: int = 2
    method: str = "penalty"

    def run(self, preset: Preset, device: torch.device, folder: Path | None = None) -> Any:
        """Fit the student, and test it on continuous codes of every number of modules."""
        teacher, generator = teachers.Teacher.random(self.seed), seeds.generator(self.seed, "data")
        masks = teachers.masks_of(self.masks)
        repeats = -(-_TASKS // len(masks)) if self.codes == "continuous" else 1
        true = self._codes(masks.repeat(repeats, 1), generator)
        x, y = (p.to(device) for p in teacher.examples(true, _EXAMPLES // len(true), generator))
        started = time.monotonic()
        learner: Any
        with warnings.catch_warnings():  # the report's table shows these cases
            warnings.filterwarnings("ignore", "Found .* modules")
            if self.method == "bilevel":
                learner = self._bilevel(teacher, masks, preset, device, folder)
                weights = learner.generate(learner.infer(x, y))["0.weight"].mT
                row: dict[str, Any] = {"modules": learner.n_modules}
            else:
                weights = learner = recover_modules(
                    list(zip(x, y, strict=True)),
                    max_modules=6 * self.factor,
                    max_hidden=16 * self.factor,
                    steps=preset.steps,
                    seed=self.seed,
                    progress=False,
                    **{"penalty": 0} if self.method == "no penalty" else {},
                )
                row = {"modules": learner.n_modules, "fit_error": learner.error}
            row |= {"seconds": time.monotonic() - started}
        support = check_support(true, tol=1e-4)
        row |= {"checker": support.connected, "alignment": math.nan, "chance": math.nan}
        if support.compositional:  # with a lower rank, even the true modules would not align
            truth: dict[str, Any] = {"true_modules": teacher.modules, "true_codes": true}
            alignment = module_alignment(weights, layout="in_out", **truth)
            row |= {"alignment": float(alignment), "chance": alignment.chance}

        (count, size), every = preset.test, teachers.all_masks(6, 6)
        chances = (every.sum(1) == torch.arange(1, 7)[:, None]).float()
        drawn = every[torch.multinomial(chances, count, True, generator=generator).flatten()]
        new = teachers.continuous_codes(drawn, generator)
        new_x, new_y = (part.to(device) for part in teacher.examples(new, size, generator))
        tasks = list(zip(new_x, new_y, strict=True))
        test = combination_test(
            learner, tasks, true_codes=new, trained_on=true, seed=self.seed, progress=False
        )
        if self.factor == 2 and self.method != "no penalty":
            codes = torch.cat([learner.infer(x, y), learner.infer(new_x, new_y)])
            held = torch.arange(len(codes)) >= len(true)
            if len(true) > 3:
                row["r2"] = decode_codes(codes, torch.cat([true, new]), held_out=held).r2
        sizes = test.losses.view(6, count).mean(1).tolist()
        return asdict(self) | row | {"ood_loss": test.unseen_loss, "loss_by_modules": sizes}

    def _codes(self, masks: Tensor, generator: torch.Generator) -> Tensor:
        if self.codes == "discrete":
            return teachers.discrete_codes(masks)
        return teachers.continuous_codes(masks, generator)

    def _bilevel(
        self,
        teacher: teachers.Teacher,
        masks: Tensor,
        preset: Preset,
        device: torch.device,
        folder: Path | None,
    ) -> Hypernetwork:
        assert preset.bilevel

        def episodes(count: int, generator: torch.Generator) -> Any:
            drawn = masks[torch.randint(len(masks), (count,), generator=generator)]
            codes = self._codes(drawn, generator)
            return [teacher.examples(codes, 256, generator) for _ in range(2)]

        with seeds.fork_rng(self.seed):
            layers = FanInLinear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 4, bias=False)
        options: dict[str, Any] = {"generate": "0.weight", "offset": False, "seed": self.seed}
        options |= {"n_modules": 12, "inner_steps": preset.bilevel[1], "inner_rate": 0.003}
        learner = Hypernetwork(nn.Sequential(*layers).to(device), **options)
        options = {"steps": preset.bilevel[0], "batch_size": 64, "learning_rate": 1e-3}
        options |= {"weight_decay": 0, "checkpoint": folder, "seed": self.seed}
        meta_train(learner, episodes, method="first_order", **options)
        return learner


def run(out: Path, preset: Preset, **options: Any) -> None:
    """Connected against disconnected support, and then the sweep over the student's size."""
    output = Output("teacher-student", out, preset, **options)
    # The penalty is ours, and can hide what disconnected support costs. The paper has none.
    methods = ["no penalty", "penalty", *["bilevel"] * bool(preset.bilevel)]
    main = [
        Trial(*kind, masks, seed, method=method)
        for method in methods
        for kind, sets in teachers.TASK_SETS.items()
        for masks, seed in itertools.product(sets[: preset.sets], output.seeds(preset.seeds))
    ]
    sweep = [
        Trial(codes, "connected", teachers.TASK_SETS[codes, "connected"][0], seed, *student)
        for codes in ("continuous", "discrete")
        for student in itertools.product(preset.factors, ["penalty", "no penalty"])
        for seed in output.seeds(preset.sweep_seeds)
    ]
    distinct = list(dict.fromkeys(main + sweep))
    with tqdm(desc="Students", total=len(distinct), leave=False) as bar:

        def row(trial: Trial) -> Any:
            bar.update(distinct.index(trial) - bar.n)
            return output.remembered(trial, partial(trial.run, preset, output.device))

        found = dict(zip(distinct, output.spread(row, distinct), strict=True))
    rows, swept = ([found[trial] for trial in trials] for trials in (main, sweep))
    print(report.summary(rows).to_string(index=False, float_format="{:.3g}".format))
    output.write_results({"runs": rows, "sweep": swept})
    report.write(output, rows, swept)

"""Do hypernetworks generalize where MAML and ANIL do not? Schug et al. (2024), 2312.15001."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pandas import DataFrame

from compolens.report.page import Section, Table
from compolens.studies.common.output import Output
from compolens.studies.meta_learning import families, report
from compolens.studies.meta_learning.comparison import compare
from compolens.studies.meta_learning.training import LEARNERS, Budget, Recipe, Split, TaskFamily

_PUBLISHED = {
    "M = 4, K = 2": (0.608, 0.554, 0.764, 0.909),
    "M = 8, K = 1": (0.558, 0.474, 0.267, 0.269),
    "M = 8, K = 2": (0.598, 0.606, 0.875, 0.961),
    "M = 8, K = 4": (0.606, 0.628, 0.935, 0.957),
    "M = 8, K = 2, tested at K = 8": (0.586, 0.580, 0.606, 0.331),
}


@dataclass(frozen=True)
class Preset:
    """`splits` holds arguments of `families.hyperteacher_split`; `hidden` the teacher's width."""

    name: str
    splits: tuple[tuple[str, int, int, float], ...]
    hidden: int
    budget: Budget
    seeds: int
    resumes: bool = False


_JOINT = partial(Recipe, depth=3, steps=3000, method="joint", batch_size=64)
_QUICK = Preset(
    "quick",
    (("compositional", 4, 3, 0.25), ("compositional", 4, 3, 0.75), ("non-compositional", 4, 3, 0)),
    hidden=16,
    budget=Budget(
        {
            "ANIL": _JOINT(width=96, inner_rate=0.03, learning_rate=0.01, weight_decay=0.05),
            "MAML": Recipe(3, 64, 0.02, 0.005, 800, inner_steps=3, batch_size=8),
            "Linear": _JOINT(width=32, inner_rate=0.1, learning_rate=0.02, weight_decay=0.5),
            "Nonlinear": _JOINT(width=32, inner_rate=0.1, learning_rate=0.005, weight_decay=0.5),
        },
        support=256,
        query=64,
        test_tasks=48,
        pool=(0, 1024),
        shots=24,
        trials=(0.3, 1, 3),
        test_steps=300,
        published=False,
    ),
    seeds=1,
)
_MEDIUM = replace(
    _QUICK,
    name="medium",
    splits=_QUICK.splits[:1],
    budget=_QUICK.budget.evened(3000, maml_width=64),
    resumes=True,
)
_PAPER = Preset(
    "paper",
    (
        *(("compositional", 8, 2, share) for share in (0.25, 0.5, 0.75, 0.9)),
        *(("compositional", *size, 0.25) for size in ((4, 2), (8, 1), (8, 4))),
        *((kind, 8, 2, 0) for kind in ("non-compositional", "connected", "disconnected")),
    ),
    hidden=32,
    budget=Budget(
        {
            "ANIL": Recipe(3, 512, 0.03, 1e-3, 200_000, inner_steps=100, weight_decay=1e-4),
            "MAML": Recipe(3, 384, 0.01, 1e-3, 200_000, weight_decay=1e-4),
            "Linear": Recipe(3, 128, 0.3, 1e-3, 200_000),
            "Nonlinear": Recipe(3, 128, 0.3, 3e-3, 200_000),
        },
        support=256,
        query=256,
    ),
    seeds=3,
    resumes=True,
)
PRESETS = {preset.name: preset for preset in (_QUICK, _MEDIUM, _PAPER)}


def run(out: Path, preset: Preset, **options: Any) -> None:
    """Train the four learners on each split, and write the report."""
    output = Output("hyperteacher", out, preset, **options)

    def tasks(split: tuple[str, int, int, float], seed: int) -> tuple[TaskFamily, Split]:
        family = families.hyperteacher(seed, modules=split[1], hidden=preset.hidden)
        return family, families.hyperteacher_split(*split, seed)

    rows = compare(output, tasks)
    swept = [row for row in rows if row["tested_on"] == families.UNSEEN and "held_out" in row]
    swept = [row for row in swept if row["size"] == swept[0]["size"]]
    table = DataFrame.from_dict(_PUBLISHED, "index", columns=LEARNERS).reset_index(names="setting")
    caption = "Accuracy on unseen combinations, with a teacher of 32 units and 200,000 steps."
    sections = [
        report.comparison(rows, "accuracy", {}),
        Section("The share held out", [report.by_share(swept)]),
        Section("Published", [Table.of(table, caption)]),
    ]
    lead = (
        f"A deep teacher of {preset.hidden} units a layer takes its weights from two masks, each "
        "of up to K of M modules. Learners adapt to a task from its examples, and are scored by "
        "agreement with the teacher's class; chance is about 0.125. The paper finds that "
        "hypernetworks lead by far when the support is compositional and connected."
    )
    output.write_report("Which meta-learner generalizes to new tasks?", lead, sections)

"""Meta-learning the optimal paths to modular goals. Schug et al. (2024), arXiv 2312.15001."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from compolens.studies.common.output import Output
from compolens.studies.meta_learning import families, report
from compolens.studies.meta_learning.comparison import GridPreset, compare
from compolens.studies.meta_learning.training import Budget, Recipe

_SPLITS = ("compositional", "non-compositional")
_JOINT = partial(Recipe, depth=2, steps=1500, method="joint", batch_size=32, weight_decay=0.3)
_QUICK = Budget(
    {
        "ANIL": _JOINT(width=128, inner_rate=0.02, learning_rate=0.003),
        "MAML": Recipe(2, 32, 0.01, 0.005, 400, inner_steps=2, batch_size=8),
        "Linear": _JOINT(width=32, inner_rate=0.05, learning_rate=0.01),
        "Nonlinear": _JOINT(width=32, inner_rate=0.05, learning_rate=0.01),
    },
    support=1,
    query=1,
    test_tasks=128,
    pool=(0, 48),
    trials=(0.3, 1, 3),
    test_steps=50,
    published=False,
    n_modules=12,
)
_MEDIUM = replace(_QUICK.evened(3000, maml_width=96), pool=(0, 256))
_PAPER = Budget(
    {
        "ANIL": Recipe(2, 512, 0.01, 1e-3, 200_000, inner_steps=100),
        "MAML": Recipe(2, 384, 0.01, 1e-3, 200_000),
        "Linear": Recipe(2, 32, 0.3, 3e-3, 200_000),
        "Nonlinear": Recipe(2, 32, 0.1, 1e-3, 200_000),
    },
    support=1,
    query=1,
    n_modules=8,
)
PRESETS = {
    "quick": GridPreset("quick", _SPLITS, _QUICK, seeds=1),
    "medium": GridPreset("medium", _SPLITS[:1], _MEDIUM, seeds=1, resumes=True, small=True),
    "paper": GridPreset("paper", _SPLITS, _PAPER, seeds=3, resumes=True),
}


def run(out: Path, preset: GridPreset, **options: Any) -> None:
    """Train the four learners on each split, and write the report."""
    output = Output("grid-goals", out, preset, **options)
    family = partial(families.goals, small=preset.small)
    rows = compare(output, lambda kind, s: (family(s), families.goals_split(kind, s)))
    lead = (
        "A goal is a quadrant, an interaction, a maze and a kind of object. Learners see one "
        "optimal episode, and choose among 6 actions at each step of another. The paper's plots "
        "show that hypernetworks beat MAML and ANIL on unseen goals, and that holding out a "
        "quadrant hurts the hypernetworks more."
    )
    others = {"episodes": "The share of episodes that are right at every step."}
    output.write_report("Do goals compose?", lead, [report.comparison(rows, "accuracy", others)])

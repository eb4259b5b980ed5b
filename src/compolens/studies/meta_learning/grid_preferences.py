"""Meta-learning the optimal values of modular preferences. Schug et al. (2024), 2312.15001."""

from functools import partial
from pathlib import Path
from typing import Any

from compolens.studies.common.output import Output
from compolens.studies.meta_learning import families, report
from compolens.studies.meta_learning.comparison import GridPreset, compare
from compolens.studies.meta_learning.training import Budget, Recipe

_SPLITS = ("compositional", "non-compositional", "connected", "disconnected")
_JOINT = partial(Recipe, depth=2, steps=1600, method="joint", batch_size=32, weight_decay=0.3)
_QUICK = Budget(
    {
        "ANIL": _JOINT(width=128, inner_rate=0.03, learning_rate=0.003),
        "MAML": Recipe(2, 48, 0.01, 0.005, 400, inner_steps=2, batch_size=8),
        "Linear": _JOINT(width=48, inner_rate=0.1, learning_rate=0.01),
        "Nonlinear": _JOINT(width=48, inner_rate=0.1, learning_rate=0.003),
    },
    support=16,
    query=16,
    test_tasks=64,
    pool=(138, 192),
    trials=(0.3, 1, 3),
    test_steps=50,
    published=False,
    n_modules=10,
)
_MEDIUM = _QUICK.evened(3000, maml_width=96)
_PAPER = Budget(
    {
        "ANIL": Recipe(4, 512, 0.01, 3e-4, 100_000, inner_steps=100),
        "MAML": Recipe(3, 368, 0.01, 1e-3, 100_000),
        "Linear": Recipe(3, 64, 0.1, 3e-4, 100_000),
        "Nonlinear": Recipe(2, 64, 0.1, 3e-4, 100_000),
    },
    support=16,
    query=16,
    n_modules=32,
)
PRESETS = {
    "quick": GridPreset("quick", _SPLITS, _QUICK, seeds=1),
    "medium": GridPreset("medium", _SPLITS[:1], _MEDIUM, seeds=1, resumes=True, small=True),
    "paper": GridPreset("paper", _SPLITS, _PAPER, seeds=3, resumes=True),
}


def run(out: Path, preset: GridPreset, **options: Any) -> None:
    """Train the four learners on each split, and write the report."""
    output = Output("grid-preferences", out, preset, **options)
    family = partial(families.preferences, small=preset.small)
    rows = compare(output, lambda kind, s: (family(s), families.preferences_split(kind, s)))
    lead = (
        "An agent collects objects, whose colours give rewards by a mixture of up to 3 of 8 "
        "preferences. Learners see the optimal action values of some episodes, and predict those "
        "of others. The paper's plots show that hypernetworks have a lower loss on unseen "
        "combinations than MAML and ANIL, and that disconnected support raises it."
    )
    others = {
        "optimal": "How often the action of the highest predicted value is optimal.",
        "loss_of_zeros": "The control: the loss of predicting 0 everywhere.",
    }
    output.write_report("Do preferences compose?", lead, [report.comparison(rows, "loss", others)])

"""The conditions and sizes of the vision study."""

from dataclasses import dataclass, replace

from compolens.studies.common.subroutines import Sizes, SubroutinePreset
from compolens.tasks.shapes import RULES, SMALLEST_IMAGE, ShapeTask


@dataclass(frozen=True)
class Condition:
    """One kind of model to test."""

    architecture: str
    pretrained: bool = False
    pruned: bool = False

    def labels(self, task: ShapeTask) -> dict[str, str]:
        """Its description in headings, tables and file names."""
        model = "pretrained" if self.pretrained else "from scratch"
        if self.architecture == "vit":
            model = f"ViT {model}"
        return {"rule": task.rule, "model": f"{model}, pruned" if self.pruned else model}


@dataclass(frozen=True, kw_only=True)
class Preset(SubroutinePreset):
    """All settings of a run, except its seed."""

    rules: tuple[str, ...]
    images: dict[str, int]  # the side of an image, for each rule
    sizes: Sizes
    pretraining_steps: int
    base_steps: int
    mask_steps: int
    penalty: float | None = None  # for each masked entry
    pruned_density: float = 0.6
    explained: int = 400  # the number of problems whose images the channels are explained on


def _conditions(architecture: str) -> tuple[Condition, ...]:
    kinds = ((False, False), (False, True), (True, False))
    return tuple(Condition(architecture, *kind) for kind in kinds)


# Chosen on validation data, with seed 100 and the rule inside-contact.
_QUICK = Preset(
    name="quick",
    rules=RULES[:1],
    conditions=_conditions("small"),
    images=SMALLEST_IMAGE,
    sizes=Sizes(16_000, 256, 1600, 200, 400),
    pretraining_steps=300,
    base_steps=2500,
    base_learning_rate=0.01,
    base_temperature=0.5,
    mask_steps=300,
    mask_temperature=0.2,
    masked_shares=(0.5,),
    search={"density": [0.1, 0.15]},
)
_MEDIUM = replace(
    _QUICK, name="medium", rules=RULES, conditions=(Condition("small"),), mask_seeds=1, resumes=True
)
_PAPER = Preset(
    name="paper",
    rules=RULES,
    conditions=(*_conditions("resnet50"), Condition("vit")),
    images=dict.fromkeys(RULES, 128),
    sizes=Sizes(10_000, 500, 10_000, 500, 1000),
    batch_size=64,
    base_seeds=3,
    pretraining_steps=31_300,
    base_steps=15_700,
    base_learning_rate=1e-4,
    mask_steps=14_130,
    masked_shares=(1.0, 9 / 16, 3 / 16),
    search={
        "learning_rate": [0.01, 0.0001],
        "initial_score": [0.1, 0.05, 0.0, -0.05],
        "magnitude_prior": [0.0],
    },
    penalty=1e-8,
    explained=2000,
    resumes=True,
)
PRESETS = {preset.name: preset for preset in (_QUICK, _MEDIUM, _PAPER)}

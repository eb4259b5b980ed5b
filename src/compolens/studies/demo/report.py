"""The demo's page: the answer, one picture, and the four steps behind it."""

from typing import Any

from compolens.report import causal, structural
from compolens.report.page import Figure, Section, Table
from compolens.report.settings import settings_note
from compolens.studies.common.output import Output
from compolens.studies.demo.formulas import Formulas
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.subnetwork import overlap
from compolens.syntax.causal.result import CausalTest

STEPS = (
    "Are there separate units for tense and for number?",
    "Are there separate weights?",
    "What do the top neurons respond to?",
    "What happens if number is erased?",
)
_ANSWERS = {
    "modular": "Yes. Each has units of its own, and can be switched without touching the other.",
    "specific": "Largely. Each has units that matter clearly more for it than for the other.",
    "partial": "In part. Each has units that matter most for it, but for the other too.",
    "entangled": "No. The units that carry one also carry the other.",
    "redundant": "Not in a few units. The model does both without the top ones.",
    "mixed": "In part. The two do not come apart in the same way.",
    "inconclusive": "This run cannot tell.",
}


def question(model: str) -> str:
    """What the demo asks."""
    return (
        f"Does {model} choose among is, are, was and were with separate units for tense and number?"
    )


def write(
    output: Output,
    model: str,
    example: dict[str, Any],
    neurons: StructuralTest,
    weights: StructuralTest,
    formulas: Formulas,
    erased: CausalTest,
) -> None:
    """Write the whole report."""
    caption = (
        "Accuracy before and after one subroutine's units are patched. Beneath it, the same for "
        "as many random units. If the two are separate parts, only the diagonal is dark."
    )
    parts = [_ranked(neurons, example), _learned(weights), _explained(formulas), _erased(erased)]
    verdicts = [neurons.verdict, weights.verdict, None, None]
    sections = [
        Section(
            "The answer", [_ANSWERS[neurons.verdict], Figure.of(neurons.plot_damage(), caption)]
        )
    ]
    sections += map(Section, (f"{n}. {step}" for n, step in enumerate(STEPS, 1)), parts, verdicts)
    lead = "The model is pretrained and was not changed. Every score is on nouns that no fit saw."
    output.write_report(question(model), lead, [*sections, structural.GUIDE, causal.GUIDE])


def _ranked(test: StructuralTest, example: dict[str, Any]) -> list[object]:
    twins = [
        f"For {name}, “{row['text']}” should go on with “{row['correct'].strip()}”, and its twin "
        f"“{row['counterfactual']}” with “{row['incorrect'].strip()}”."
        for name, row in example.items()
    ]
    count = len(test.subnetworks["tense"][0].units())
    return [
        f"Each prompt has a twin that differs in one respect. {' '.join(twins)} To patch a unit "
        "is to give it the value that it has on the twin. If the unit carries the difference, "
        "the model then gives the twin's verb.",
        f"We took the {count:,} heads and neurons that, at the last token, matter most for tense "
        "and least for number, and the other way round. The control is as many random units from "
        "the same layers.",
        *test.explanation.splitlines(),
        Figure.of(test.plot(), "Each set of units alone ('subnetwork') and patched ('ablated')."),
        *settings_note(test),
    ]


def _learned(test: StructuralTest) -> list[object]:
    (tense,), (number,) = test.subnetworks.values()
    shared = overlap(tense, number, pooled=True).iloc[0]
    return [
        f"For each subroutine we trained a mask that keeps {tense.density:.0%} of the MLP weights "
        "after the first block, and sets the rest to zero. Then we tried each mask alone, and the "
        "model without it. The control is a random mask of the same size. Zero is a value that "
        "the model has never met, so this is a harsher test than patching, and its outcome varies "
        "with the seed and the processor.",
        *test.explanation.splitlines(),
        f"The two masks overlap with an intersection over union of {shared['iou']:.2f}. "
        f"Random masks would give {shared['chance']:.2f}, but masks for unrelated tasks give more.",
        Figure.of(test.plot(), "Each mask alone ('subnetwork') and removed ('ablated')."),
        *settings_note(test),
    ]


def _explained(formulas: Formulas) -> list[object]:
    caption = "A neuron is named by its layer and number. An IoU of 1 is a perfect match."
    return [
        "We searched for the logical formula, over tense, number and the prompts' words, that best "
        "matches when each top neuron is active at the last token. The control is "
        "the match that chance gives.",
        formulas.explanation,
        Table.of(formulas.table, caption),
    ]


def _erased(test: CausalTest) -> list[object]:
    return [
        "After each block but the first, we erased the one direction from which the subject's "
        "number can be read. If the two are separate parts, number falls to guessing and tense "
        "stays. The control erases a random direction, and the swap takes the number from another "
        "prompt.",
        *test.explanation.splitlines(),
        Figure.of(
            test.plot(), "Both subroutines, with number erased, swapped, and under the control."
        ),
    ]

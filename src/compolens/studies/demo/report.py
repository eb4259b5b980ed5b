"""The demo's page: the answer, one picture, and the five steps behind it."""

from collections.abc import Mapping, Sequence
from typing import Any

from compolens.report.page import Figure, Note, Section, Table
from compolens.report.settings import settings_note
from compolens.studies.common.output import Output
from compolens.studies.demo import story
from compolens.studies.demo.formulas import Formulas


def write(
    output: Output,
    model: str,
    example: Mapping[str, Any],
    tests: Mapping[str, Any],
    formulas: Formulas,
    told: Sequence[str],
) -> None:
    """Write the whole report. `told` is what the terminal has shown for each step."""
    composition = tests["composition"]
    caption = (
        "After each block, at the last token: how often the model gives the right verb when its "
        "tense, its number, or both come from other prompts."
    )
    answer = [story.answer(composition), Figure.of(composition.plot(), caption)]
    findings = [[*text.splitlines()] for text in (composition.explanation, *told[1:])]
    parts = [
        _recombined(composition, findings[0]),
        _ranked(tests["neurons"], example, findings[1]),
        _learned(tests["weights"], findings[2]),
        _explained(formulas, findings[3]),
        _erased(tests["erasure"], findings[4]),
    ]
    sections = [Section("The answer", answer, composition.verdict)]
    sections += map(Section, (f"{n}. {step}" for n, step in enumerate(story.STEPS, 1)), parts)
    lead = "The model is pretrained and was not changed. Every score is on nouns that no fit saw."
    output.write_report(story.question(model), lead, sections)


def _recombined(test: Any, findings: list[str]) -> list[object]:
    return [
        "“Right now, the pilot at the lake” goes on with “is”. Inside the model, we give it the "
        "tense of a past prompt about one pilot, and the number of a present prompt about several. "
        "If the model composes the two, it now says “were”, which none of the three prompts asks "
        "for. Each part is a direction, fitted on other nouns and without any prompt for “were”. "
        "Each of the four verbs is left out in turn.",
        *findings,
        Table.of(test._summary(), "The share of the cases that are right, with its 95% interval."),
        Figure.of(test.plot_combinations(), "The same for each combination."),
        *settings_note(test),
    ]


def _ranked(test: Any, example: Mapping[str, Any], findings: list[str]) -> list[object]:
    row = example["tense"]
    caption = (
        "Accuracy before and after one part's units are patched. Beneath it, the same for as many "
        "random units from the same layers."
    )
    return [
        f"Each prompt has a twin that differs in one respect, as “{row['text']}” and "
        f"“{row['counterfactual']}” do. To patch a unit is to give it the value that it has on the "
        "twin. If it carries the difference, the model then gives the twin's verb, and scores 0. "
        "We took the units that, at the last token, matter most for one part and least for the "
        "other.",
        *findings,
        Figure.of(test.plot_damage(), caption),
        *(Note(line) for line in test.explanation.splitlines() if line.startswith("The units of")),
        *settings_note(test),
    ]


def _learned(test: Any, findings: list[str]) -> list[object]:
    return [
        "For each part we trained one mask on the weights of the blocks in which the parts arrive. "
        "Then we tried it alone, and the model without it. Guessing scores 0.5. The figures vary "
        "with the seed.",
        *findings,
        Figure.of(test.plot(), "Each mask alone ('subnetwork') and removed ('ablated')."),
        *settings_note(test),
    ]


def _explained(formulas: Formulas, findings: list[str]) -> list[object]:
    return [
        "We searched for the logical formula, over tense, number and the prompts' words, that best "
        "matches when each top neuron is active at the last token. It counts only if it beats "
        "chance on held-out prompts.",
        *findings,
        Table.of(formulas.table, "An intersection over union (IoU) of 1 is a perfect match."),
    ]


def _erased(test: Any, findings: list[str]) -> list[object]:
    return [
        "We erased the one direction from which the subject's number can be read, at the last "
        "token. If the two are separate parts, number suffers and tense stays.",
        *findings,
        Figure.of(test.plot(), "Both parts, with number erased, swapped, and under the control."),
    ]

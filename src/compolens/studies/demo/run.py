"""Does a pretrained model choose among is, are, was and were by composing tense and number?"""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compolens.composition.result import CompositionTest
from compolens.hosts.pretrained import is_encoder, load_decoder
from compolens.report import causal, structural
from compolens.studies.common.output import Output
from compolens.studies.demo import report, story
from compolens.studies.demo.steps import Steps
from compolens.studies.language import run as odd_one_out

MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed and its model.

    Attributes:
        nouns: Those of the composition test, with four prompts each.
        per_noun: The prompts for each noun and subroutine, in the two structural tests.
        labelled_per_noun: The same for the eraser's fit.
        explained_per_noun: The same for the formulas.
        erased_per_noun: The same for the test of the erasure.
        explained: The number of top neurons of each subroutine that get a formula.
    """

    name: str = "demo"
    nouns: int = 60
    per_noun: int = 1
    labelled_per_noun: int = 12
    explained_per_noun: int = 8
    erased_per_noun: int = 2
    neuron_density: float = 0.01
    weight_density: float = 0.02
    mask_steps: int = 25
    learning_rate: float = 0.01
    explained: int = 5


PRESETS = {"demo": Preset()}


def run(out: Path, preset: Preset, *, model: str = MODEL, **options: Any) -> None:
    """Take the five steps, print each finding as it comes, and write the results and the report."""
    if is_encoder(model):  # it cannot continue a prompt
        odd_one_out.run(out, odd_one_out.PRESETS["demo"], model=model, **options)
        return
    output = Output("demo", out, preset, **options)
    if not output.main:  # there is nothing to share out
        return
    steps = Steps(load_decoder(model, device=output.device), preset, output.seed)
    print(story.question(model), flush=True)
    composition = steps.recombine()
    told = [_told(1, str(composition))]
    neurons = steps.rank_neurons()
    told.append(_told(2, story.of_units(neurons, composition)))
    first, arrived = _arrivals(composition)
    weights = steps.learn_masks(first)
    told.append(_told(3, story.of_weights(weights, first)))
    formulas = steps.explain(neurons)
    told.append(_told(4, formulas.explanation))
    scrubber, erased = steps.erase_number(composition.settings["sites"][arrived])
    told.append(_told(5, story.of_erasure(erased, arrived)))
    tests = {"composition": composition, "neurons": neurons, "weights": weights, "erasure": erased}
    for name, test in tests.items():
        test.save(output.folder / "tests" / name)
    scrubber.save(output.folder / "scrubber")
    condition: Any = {"task": "copula", "plural": None, "pretrained": True, "pruned": False}
    condition |= {"seed": output.seed}
    output.write_results(
        {
            "model": model,
            "composition": composition._record,
            "tests": [condition | structural.record(test) for test in (neurons, weights)],
            "pretraining": {},
            "formulas": formulas.table.to_dict("records"),
            "erasure": causal.record(erased),
        }
    )
    report.write(output, model, steps.example, tests, formulas, told)
    print(f"\n{_wrapped(f'Answer: {story.answer(composition)}')}")


def _arrivals(composition: CompositionTest) -> tuple[int, int]:
    """The blocks in which one part begins to arrive, and by which both have arrived."""
    alone = composition.to_frame().filter(like=" alone")
    begun, arrived = alone.max(axis=1) > 0.25, alone.min(axis=1) > 0.5
    first = max(int(begun.argmax()), 1)  # block 0 serves as part of the embedding
    return first, max(int(arrived.argmax()), first)


def _told(number: int, finding: str) -> str:
    print(f"\n[{number}/5] {story.STEPS[number - 1]}\n{_wrapped(finding)}", flush=True)
    return finding


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 100) for line in text.splitlines())

"""Does a pretrained model choose among is, are, was and were with separate units for each cue?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compolens.hosts.pretrained import is_encoder, load_decoder
from compolens.report import causal, structural
from compolens.studies.common.output import Output
from compolens.studies.demo import report
from compolens.studies.demo.steps import Steps
from compolens.studies.language import run as odd_one_out

MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed and its model.

    Attributes:
        per_noun: The prompts for each noun and subroutine, in the two structural tests.
        labelled_per_noun: The same for the formulas and the erasers.
        erased_per_noun: The same for the test of the erasure, which must show that a loss is small.
        explained: The number of top neurons of each subroutine that get a formula.
    """

    name: str = "demo"
    per_noun: int = 2
    labelled_per_noun: int = 16
    erased_per_noun: int = 4
    neuron_density: float = 0.01
    weight_density: float = 0.02
    mask_steps: int = 30
    explained: int = 5


PRESETS = {"demo": Preset()}


def run(out: Path, preset: Preset, *, model: str = MODEL, **options: Any) -> None:
    """Take the four steps, print each finding as it comes, and write the results and the report."""
    if is_encoder(model):  # it cannot continue a prompt
        odd_one_out.run(out, odd_one_out.PRESETS["demo"], model=model, **options)
        return
    output = Output("demo", out, preset, **options)
    if not output.main:  # there is nothing to share out
        return
    steps = Steps(load_decoder(model, device=output.device), preset, output.seed)
    print(f"{report.question(model)}", flush=True)
    neurons = _told(1, steps.rank_neurons(), output.folder / "tests" / "neurons")
    weights = _told(2, steps.learn_masks(), output.folder / "tests" / "weights")
    formulas = steps.explain(neurons)
    print(f"\n[3/4] {report.STEPS[2]}\n{formulas}", flush=True)
    scrubber, erased = steps.erase_number()
    scrubber.save(output.folder / "scrubber")
    _told(4, erased, output.folder / "tests" / "erasure")
    condition: Any = {"task": "copula", "plural": None, "pretrained": True, "pruned": False}
    condition |= {"seed": output.seed}
    output.write_results(
        {
            "model": model,
            "tests": [condition | structural.record(test) for test in (neurons, weights)],
            "pretraining": {},
            "formulas": formulas.table.to_dict("records"),
            "erasure": causal.record(erased),
        }
    )
    report.write(output, model, steps.example, neurons, weights, formulas, erased)


def _told(number: int, result: Any, folder: Path) -> Any:
    print(f"\n[{number}/4] {report.STEPS[number - 1]}\n{result}", flush=True)
    result.save(folder)
    return result

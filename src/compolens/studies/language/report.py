"""The page of the language study."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pandas import DataFrame

from compolens.report import structural
from compolens.report.page import Section, Table
from compolens.studies.common.output import Output
from compolens.studies.common.subroutines import CHANCE, Outcome, summary_table
from compolens.tasks.sentences import SentenceTask

# Means over the result files that Lepori et al. released, for their pretrained bert-small.
_PUBLISHED = {
    ("subject", "singular"): ("1.00 / 0.28", "0.33 / 0.84"),
    ("verb", "singular"): ("1.00 / 0.71", "0.58 / 1.00"),
    ("subject", "plural"): ("1.00 / 0.27", "0.27 / 0.74"),
    ("verb", "plural"): ("1.00 / 0.31", "0.40 / 1.00"),
    ("antecedent", "singular"): ("1.00 / 0.84", "0.25 / 0.46"),
    ("pronoun", "singular"): ("1.00 / 0.69", "0.33 / 0.45"),
    ("antecedent", "plural"): ("0.91 / 0.29", "0.31 / 0.92"),
    ("pronoun", "plural"): ("1.00 / 0.31", "0.54 / 0.97"),
}


def write(output: Output, model: str, outcomes: Sequence[Outcome]) -> None:
    """Write the whole report."""
    if blocks := output.preset.blocks:
        model = f"the first {blocks} blocks of {model}"
    lead = (
        f"We trained {model} to pick the ungrammatical sentence out of four. That takes two "
        "subroutines: finding the grammatical number of each of two words. Then we froze the "
        "model, and looked for the weights behind each subroutine. Guessing scores 0.25. Base "
        "training, mask training, validation and test share no sentence. The method is that of "
        "Lepori, Serre and Pavlick (2023)."
    )
    overview: list[str | Table] = [summary_table(outcomes)]
    if effects := ablation_effects(outcomes):
        overview.append(
            "The ablation effect is the accuracy on the removed subroutine minus that on the other "
            "one, so -0.75 is perfectly modular. Its mean over the tasks that both kinds of model "
            f"learned is {effects['pretrained']:+.2f} for pretrained models, and "
            f"{effects['random']:+.2f} for those trained from random weights. The authors' "
            "released runs give -0.47 and -0.26. These means come from few models, and have no "
            "interval."
        )
    tested = {(name, o.case.labels["number"]) for o in outcomes for name in o.result.verdicts}
    rows = [(*key, *scores) for key, scores in _PUBLISHED.items() if key in tested]
    published = DataFrame(rows, columns=["subroutine", "number", "subnetwork", "ablated"])
    caption = "For comparison: means over the authors' released runs, with pretrained bert-small."
    overview.append(Table.of(published, f"{caption} They used their own sentences."))
    sections = [Section("Results", overview), structural.GUIDE]
    for case, result, _ in outcomes:
        sections.append(structural.section(case.title, result, intro=[_example(case.task)]))
    output.write_report("Does this language model compose subroutines?", lead, sections)


def ablation_effects(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """The mean effect for pretrained and for random weights, over tasks that both learned."""
    effects: dict[Any, dict[str, float]] = {}
    for case, result, _ in outcomes:
        condition = case.condition
        if condition.pruned or not condition.trained or not all(result.subnetworks.values()):
            continue
        rows = structural.signatures(result)
        if all(row["intact"]["target"] >= result.settings["competence"] for row in rows):
            effects.setdefault(case.task, {})[case.labels["weights"]] = fmean(
                max(row["ablated"]["target"], CHANCE) - max(row["ablated"]["other"], CHANCE)
                for row in rows
            )
    pairs = [pair for pair in effects.values() if len(pair) == 2]
    return {kind: fmean(pair[kind] for pair in pairs) for kind in pairs[0]} if pairs else {}


def _example(task: SentenceTask) -> str:
    problems = {name: task.probe(name, 1, "test")[0] for name in task.subroutines}
    odd = [f"“{p.sentences[p.odd]}” ({name})" for name, p in problems.items()]
    first = problems[task.subroutines[0]]
    return (
        f"Grammatical sentences are like “{first.sentences[first.odd - 1]}”. "
        f"Ungrammatical ones are like {' and '.join(odd)}."
    )

"""Structural tests as parts of a report, and as plain data."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from compolens.report.page import Figure, Section, Table, cell
from compolens.report.settings import settings_note
from compolens.subnetworks.structural.result import StructuralTest

GUIDE = Section(
    "How to read the structural test",
    [
        "For each subroutine, a subnetwork was found that does it and ignores the other: a mask "
        "was trained over the frozen weights, or heads and neurons were ranked. 'subnetwork' keeps "
        "only that part, and 'ablated' removes it. To patch a unit is to give it the value that it "
        "has on a counterfactual prompt. The random controls do the same with a random mask that "
        "has the same count in each weight. Scores are test accuracies, as means over seeds, with "
        "95% intervals over examples and seeds.",
        "Only the ablation is evidence of structure. A mask can build a working subnetwork out "
        "of untrained weights; it cannot make the model depend on it.",
        "modular: removing the subnetwork breaks its subroutine and spares the other. specific: it "
        "hurts its subroutine clearly more than the other, and whether that one is spared is open. "
        "partial: it hurts its subroutine most, but the other too. entangled: it hurts both. "
        "redundant: the model does without it. mixed: the subroutines differ. inconclusive: the "
        "model or the subnetwork cannot do the task, or the intervals are too wide to tell.",
    ],
)


def section(
    title: str,
    result: StructuralTest,
    *,
    intro: list[str],
    plot_overlap: Callable[[StructuralTest], Any] = StructuralTest.plot_overlap,
) -> Section:
    """One test: its reasons, scores, overlap and validation figures."""
    parts: list[object] = [*intro, *result._words().splitlines()]
    parts.append(Figure.of(result.plot(), "Test accuracy with each mask and with its control."))
    parts.append(Table.of(result._summary(), "The same scores, with their 95% intervals."))
    if len(result.damage):
        parts.append(Figure.of(result.plot_damage(), "Which removal hurts which task."))
    if result._tried_densities:
        parts.append(Figure.of(result.plot_density(), "How the number of units was chosen."))
    if len(result.sham):
        parts.append(
            Table.of(result.sham, "The sham split: each subroutine cut in two by wording.")
        )
    if len(result.overlap):
        caption = (
            "Overlap between masks. Even those for unrelated tasks overlap more than random ones."
        )
        parts.append(Figure.of(plot_overlap(result), caption))
    if len(search := result.search):
        settings = search.columns[1 : search.columns.get_loc("subnetwork_target")]
        fixed = [name for name in settings if search[name].astype(str).nunique() == 1]
        caption = "The first mask of each setting, on the validation data."
        caption += "".join(f" {name}: {cell(search[name].iloc[0])}." for name in fixed)
        parts.append(Table.of(search.drop(columns=fixed), caption))
    return Section(title, [*parts, *settings_note(result)], result.verdict)


def signatures(result: StructuralTest) -> list[dict[str, Any]]:
    """A row per subroutine: each condition's score on it (`target`) and on the rest (`other`)."""
    scores = result.to_frame()
    rows = []
    for name, found in result.subnetworks.items():
        row: dict[str, Any] = {"subroutine": name, "verdict": result.verdicts[name]}
        row["density"] = fmean(subnetwork.density for subnetwork in found)
        relevant = scores[(scores["subroutine"] == name) | (scores["condition"] == "intact")]
        for condition, part in relevant.groupby("condition", sort=False):
            own = part["tested_on"] == name
            row[condition] = {
                "target": float(part["score"][own].mean()),
                "other": float(part["score"][~own].mean()),
            }
        rows.append(row)
    return rows


def summary(result: StructuralTest) -> list[dict[str, str]]:
    """The signatures as text."""
    states = ("intact", "subnetwork", "ablated", "random ablation")
    return [
        {"subroutine": row["subroutine"], "density": f"{row['density']:.1%}"}
        | {state: "{target:.2f} / {other:.2f}".format(**row[state]) for state in states}
        | {"verdict": row["verdict"]}
        for row in signatures(result)
    ]


def record(result: StructuralTest) -> dict[str, Any]:
    """All of a test but its masks."""
    return {
        "verdict": result.verdict,
        "explanation": result.explanation,
        "subroutines": signatures(result),
        **{key: value for key, value in result._record.items() if key != "findings"},
    }

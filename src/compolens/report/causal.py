"""Causal tests as parts of a report, and as plain data."""

from typing import Any

from compolens.report.page import Figure, Section, Table
from compolens.syntax.causal.result import CausalTest

GUIDE = Section(
    "How to read the causal test",
    [
        "An erasure (LEACE) removes all that a linear probe could read of a feature. Its random "
        "control removes as many directions, drawn at random in whitened space. The 95% "
        "intervals cover the variation over sentences and over the control's draws.",
        "A swap gives the feature the value that it has in another sentence. An erasure can do "
        "harm just by making activations that never occur, and a swap cannot.",
        "relies on it: the erasure costs clearly more than its control, and the swap clearly costs "
        "too. does not: the erasure clearly costs next to nothing, and a fresh probe confirms, on "
        "the scored sentences, that the feature was there and is gone. inconclusive: neither is "
        "clear, those sentences have no labels for the probe, or the model cannot do the task.",
        "What survives an erasure may use another route, or a nonlinear code of the same feature.",
    ],
)


def parts(test: CausalTest) -> list[Any]:
    """One test's plot, scores and verdicts."""
    findings = test.findings.drop(columns=["reason", "step"], errors="ignore").round(2)
    found = [
        Figure.of(test.plot(), "Accuracy with each erasure, its control, and the swap."),
        Table.of(test._summary(), "The same scores, with their 95% intervals."),
        Table.of(findings, "The effect is the control's score less the erased score."),
    ]
    if "moved" in (edits := test.to_frame().query("condition != 'intact'")):
        moved = edits.pivot_table("moved", ["model", "feature", "split"], "condition", sort=False)
        caption = "How far each edit moves the activations, as a share of their spread."
        found.append(Table.of(moved.round(2).rename_axis(columns=None).reset_index(), caption))
    return found


def record(test: CausalTest) -> dict[str, Any]:
    """All of a test."""
    return {"verdict": test.verdict, **test._record}

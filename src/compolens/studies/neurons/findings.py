"""The analyses that both studies of neurons run, as numbers and as parts of a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.results import saved
from compolens.neurons.causal.paste_result import PasteTest
from compolens.neurons.causal.pastes import NothingToPaste
from compolens.neurons.results.explanations import Explanations
from compolens.report.neurons import overview, table
from compolens.report.page import Figure, Section, Table
from compolens.stats.permutation import FALSE_DISCOVERY_RATE

_PASTES, _ATTEMPTS = 3, 30


@dataclass(frozen=True)
class Findings:
    """One model's explanations, and what their analysis needs.

    Attributes:
        correct: For each sample, whether the model is right; NaN if it has no label.
        weights: The weights of the last layer, which reads the explained units.
        pastes: The copy-paste tests, by unit.
    """

    found: Explanations
    correct: Float[np.ndarray, " sample"]
    weights: Float[Tensor, "class unit"]
    class_names: Sequence[str]
    pastes: dict[int, PasteTest]

    def record(self) -> dict[str, Any]:
        """The numbers, for `results.json`."""
        units, lengths = self.found.to_frame(), self.found.by_length().drop(columns="unit")
        unique = self.found.uniqueness().groupby("length").size().rename("distinct_formulas")
        by_length = lengths.groupby("length").mean(numeric_only=True).join(unique)
        correlations = self.found.accuracy_correlation(self.correct).set_index("score")
        plain, fixed = correlations["correlation"], correlations["firing_rate_fixed"].dropna()
        return {
            "summary": self.found.explanation,
            "settings": self.found.settings,
            "beat_chance": int((units["q_value"] <= FALSE_DISCOVERY_RATE).sum()),
            "by_length": by_length.reset_index().to_dict("records"),
            "accuracy": float(np.nanmean(self.correct)),
            "correlation": plain["iou"],
            "shuffled_correlation": plain["shuffled_iou"],
            "firing_rate_correlation": plain["firing_rate"],
            "accuracy_correlation": plain.to_dict(),
            "correlation_with_firing_rate_fixed": fixed.to_dict(),
            "pastes": self._paste_rows(),
            "units": units.to_dict("records"),
        }

    def save(self, folder: Path) -> None:
        """Save the results and a spreadsheet of the units, and print a summary."""
        self.found.save(folder / "explanations")
        saved.write_text(folder / "units.csv", self.found.to_frame().to_csv(index=False))
        for number, test in enumerate(self.pastes.values(), 1):
            test.save(folder / f"paste-{number}")
        print(self.found, flush=True)
        if self.pastes:
            pastes = frame(self._paste_rows()).drop(columns="formula")
            print("\nCopy-paste examples:")
            print(pastes.to_string(index=False, float_format="{:.2g}".format), flush=True)

    def sections(self, name: str, intro: str, published: str, samples: Any) -> list[Section]:
        """The findings, then the table of units."""
        parts: list[Any] = [intro, self.found.explanation, *overview(self.found)]
        if not self.found.by_length().empty:
            caption = (
                "Is the model more accurate where its better explained units fire? A correlation "
                "that shuffled concepts give too comes from the firing rate, not the formulas."
            )
            parts += [Figure.of(self.found.plot_accuracy(self.correct), caption), published]
            target = next((test.settings["target"] for test in self.pastes.values()), 0)
            drivers = self.found.plot_class_drivers(self.weights[target], top=6)
            parts.append(Figure.of(drivers, f"The units that drive {self.class_names[target]}."))
        if self.pastes:
            caption = (
                "Copy-paste examples: how often pasting in what a unit's formula describes turns "
                "the prediction to the class that the unit drives. Nobody checked that the true "
                "label stays the same."
            )
            unit, test = next(iter(self.pastes.items()))
            parts.append(Table.of(frame(self._paste_rows()).drop(columns="formula"), caption))
            parts.append(Figure.of(test.plot(), f"Unit {unit}: {test.settings['formula']}"))
        else:
            parts.append("No unit that beats chance has a formula that can be pasted.")
        return [Section(name, parts), Section(f"{name}: units", [table(self.found, samples)])]

    def _paste_rows(self) -> list[dict[str, Any]]:
        rows = []
        for unit, test in self.pastes.items():
            ours, random = test.to_frame()["success"]
            rows.append(
                {"unit": unit, "formula": test.settings["formula"]}
                | {"target": self.class_names[test.settings["target"]], "trials": len(test.trials)}
                | {"success": ours, "random_paste": random, "p_value": test.p_value}
            )
        return rows


def strongest_pastes(
    found: Explanations,
    weights: Float[Tensor, "class unit"],
    attack: Callable[..., PasteTest],
) -> dict[int, PasteTest]:
    """Test the units that beat chance and have the highest IoU times weight, one per class."""
    rows = found.to_frame().query(f"q_value <= {FALSE_DISCOVERY_RATE}")
    units, weights = rows["unit"].tolist(), weights.detach().float().cpu()
    lead, targets = (weights - weights.mean(0))[:, units].max(0)
    lead *= torch.tensor(rows["iou"].tolist())
    tests: dict[int, PasteTest] = {}
    attempts = 0
    for index in torch.argsort(lead, descending=True, stable=True).tolist():
        unit, target = units[index], int(targets[index])
        if len(tests) == _PASTES or attempts == _ATTEMPTS:
            break
        if all(test.settings["target"] != target for test in tests.values()):
            attempts += 1
            try:
                tests[unit] = attack(formula=found.formula(unit), target=target)
            except NothingToPaste:
                continue
    return tests

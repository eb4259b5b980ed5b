"""Explanations on a page: a table of units that can be sorted and searched."""

import math
from dataclasses import dataclass
from typing import Any

from compolens.core.results import saved
from compolens.neurons.explanations import Explanations
from compolens.neurons.sites import SiteExplanations
from compolens.neurons.views.viewer import REGIONS
from compolens.report.page import Figure, Section, Table, cell, render, write
from compolens.report.unit_views import BUDGET, unit_views

_SENTENCES, _BEFORE, _AFTER = 3, 12, 6
_CAPTIONS = (
    "IoU against the length of the formula. Compare the fitted line with that of shuffled "
    "concepts, and the held-out line with its dashed chance level.",
    "How many units share their formula with others, at each length.",
    "The concepts that most short formulas name. The legend counts each unit once, under the kind "
    "of its best single concept.",
)
_COLUMNS = {
    "iou": "IoU",
    "shuffled_iou": "shuffled",
    "held_out_iou": "held out",
    "chance_iou": "chance",
    "q_value": "q",
}

GUIDE = Section(
    "How to read the explanations",
    [
        "A unit is active where it exceeds its threshold. Its formula is the one that overlaps "
        "best with the active positions, by intersection over union (IoU), on the samples used for "
        "the search. A search finds some formula even in noise: 'shuffled' is the IoU that it "
        "reaches when each sample is given the concepts of another.",
        "'Held out' is the same formula's IoU on samples that the search never saw, and 'chance' "
        "is the IoU after permuting those samples. A unit beats chance if its q-value is at most "
        "0.05; about one in twenty of those may be a false discovery. Beating chance shows that "
        "the formula is related to the unit. The held-out IoU shows how well it describes it. "
        "The method is that of Mu and Andreas (2020).",
        "A unit's first formula is the shortest that scores about as well as any longer one on "
        "the fitted samples, and its view draws that one. The full formula stands under it in "
        "small print; the table's scores are those of the full one. A q-value in brackets would "
        "not have reached 0.05 with any formula, as the unit is active in too few held-out "
        "samples.",
    ],
)


@dataclass(frozen=True)
class UnitTable(Table):
    """Rows of a unit, its formula or status, its numbers, and its top samples.

    Attributes:
        data: What the page's script draws each unit's view from.
    """

    data: dict[str, Any]
    illustrated: bool
    kind = "units"
    colors = REGIONS


def neuron_report(
    found: Explanations | SiteExplanations,
    path: saved.PathLike,
    *,
    samples: Any = None,
    title: str = "What do these units respond to?",
) -> None:
    """Write one self-contained HTML page, with a sortable, searchable table of the units.

    A click on a unit opens the view of `Explanations.plot_unit`.

    Args:
        found: The result of `explain` or `explain_neurons`.
        path: The file to write.
        samples: The images or texts to show the units on, as in `Explanations.plot_unit`.
        title: The page's heading.

    Examples:
        >>> cl.neuron_report(found, "units.html", samples=images)
    """
    if isinstance(found, SiteExplanations):
        lead = f"The units of {len(found)} sites, explained in one pass of the model."
        sections = [Section("Across sites", across(found)), GUIDE, *by_site(found, samples)]
    else:
        lead = found.explanation
        sections = [Section("Scores", overview(found)), GUIDE]
        sections.append(Section("Units", [table(found, samples)]))
    write(path, render(title, lead, sections))


def overview(found: Explanations) -> list[Figure]:
    """The plots that need nothing but the result."""
    return list(map(Figure.of, found._plots(), _CAPTIONS))


def across(found: SiteExplanations) -> list[object]:
    """The sites side by side."""
    caption = "Each site's units, under the kind of their best single concept."
    return [Figure.of(found.plot(), caption), Table.of(found._summary(), "Mean scores.")]


def by_site(found: SiteExplanations, samples: Any) -> list[Section]:
    """A section for each site. They share the room for samples."""
    return [
        Section(site, [own.explanation, *overview(own), table(own, samples, BUDGET / len(found))])
        for site, own in found.items()
    ]


def table(found: Explanations, samples: Any, budget: float = BUDGET) -> UnitTable:
    """All units, those with the strongest evidence first."""
    units, viewer = found._ranked(), None if samples is None else found._viewer(samples)
    columns = list(_COLUMNS) if found.settings["held_out"] else ["iou"]
    views, pictures, cut = unit_views(found, units.index.tolist(), viewer, budget)
    rows = [
        {
            "row": row,
            "unit": unit["unit"],
            "short": unit["short_formula"],
            "formula": unit["formula"] if unit["status"] == "explained" else None,
            "status": unit["status"],
            "numbers": [_number(unit, column) for column in columns],
            "sentences": [
                _around_the_peak(shown["tokens"])
                for shown in views[row]["examples"][:_SENTENCES]
                if "tokens" in shown and not shown["caption"].endswith("alone")
            ],
        }
        for row, unit in units.to_dict("index").items()
    ]
    caption = "Click a unit to see it, or a heading to sort."
    caption += " To keep the page small, units with less evidence have fewer samples." * cut
    header = ["unit", "formula", *(_COLUMNS[column] for column in columns)]
    return UnitTable(caption, header, rows, {"views": views, "pictures": pictures}, bool(viewer))


def _number(unit: dict[str, Any], column: str) -> tuple[Any, str]:
    """What it is sorted by, and what is shown."""
    shown = f"({cell(unit[column])})" if column == "q_value" and not unit["testable"] else None
    return "" if math.isnan(unit[column]) else unit[column], shown or cell(unit[column])


def _around_the_peak(tokens: list[list[Any]]) -> tuple[str, str, str]:
    texts = [token[0] for token in tokens]
    peak = next((i for i, token in enumerate(tokens) if sum(token[2:]) & 4), None)
    if peak is None:
        return "".join(texts), "", ""
    word = texts[peak].lstrip()
    before = "".join(texts[max(peak - _BEFORE, 0) : peak]) + texts[peak].removesuffix(word)
    return before, word, "".join(texts[peak + 1 : peak + 1 + _AFTER])

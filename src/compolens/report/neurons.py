"""Explanations on a page: a table of units that can be sorted and searched."""

import math
from dataclasses import dataclass
from typing import Any

from compolens.core.results import saved
from compolens.neurons.formula import Formula
from compolens.neurons.results import summary
from compolens.neurons.results.explanations import Explanations
from compolens.neurons.results.sites import SiteExplanations
from compolens.neurons.views.viewer import REGIONS
from compolens.report.page import Figure, Section, Table, cell, render, write
from compolens.report.unit_views import BUDGET, unit_views

_SENTENCES, _BEFORE, _AFTER = 3, 12, 6
_CAPTIONS = (
    "IoU against the length of the formula. Compare the fitted line with that of shuffled "
    "concepts, and the held-out line with its dashed chance level.",
    "How many units share their formula with others, at each length.",
    "The concepts that most formulas name. The legend counts each unit once, under the kind "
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
        "A unit is active where it exceeds its threshold. A search looks for the formulas that "
        "overlap best with the active positions, by intersection over union (IoU). It finds some "
        "formula even in noise: 'shuffled' is the IoU that it reaches when each sample is given "
        "the concepts of another. The method is that of Mu and Andreas (2020).",
        "'Held out' scores each sample by a search that never saw it, and a formula keeps a term "
        "only if that score clearly rises. 'Chance' is the IoU after permuting the samples. The "
        "formula that is shown is the one that was tested. It beats chance if its q-value is at "
        "most 0.05; at most one in twenty of those is expected to be a false discovery. Beating "
        "chance shows that the formula is related to the unit. The held-out IoU shows how well it "
        "describes it. Where the table says 'too few', the unit or its formula occurs so rarely "
        "that not even a perfect match would pass.",
    ],
)


@dataclass(frozen=True)
class UnitTable(Table):
    """Rows of a unit, its formula or status, its numbers, and its top samples.

    Attributes:
        data: What the page's script draws each unit's view from.
        concepts: Those that the table can be filtered by.
    """

    data: dict[str, Any]
    illustrated: bool
    concepts: list[str]
    tested: bool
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
    lead = summary.subject(found.settings)
    if isinstance(found, SiteExplanations):
        sections = [*by_site(found, samples), Section("Across sites", across(found)), GUIDE]
    else:
        sections = [Section("Units", [found.explanation, table(found, samples)])]
        sections += [Section("Scores", overview(found)), GUIDE]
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
        Section(site, [own.explanation, table(own, samples, BUDGET / len(found)), *overview(own)])
        for site, own in found.items()
    ]


def table(found: Explanations, samples: Any, budget: float = BUDGET) -> UnitTable:
    """All units, those that beat chance and are best described first."""
    units, viewer = found._ranked(), None if samples is None else found._viewer(samples)
    columns = list(_COLUMNS) if found.settings["held_out"] else ["iou"]
    views, pictures, cut = unit_views(found, units.index.tolist(), viewer, budget)
    rows = [
        {
            "row": row,
            "unit": unit["unit"],
            "formula": unit["formula"] if unit["status"] == "explained" else None,
            "passes": unit["passes"],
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
    supported = found._named.groupby("unit")["concept"].agg(list).to_dict()
    mentioned = set[str]()
    for row in rows:
        named = list(Formula.parse(row["formula"])._literals()) if row["formula"] else []
        views[row["row"]]["concepts"] = [leaf._name for leaf, sign in named if sign >= 0]
        mentioned |= {leaf._name for leaf, _ in named}
        under_xor = [leaf._name for leaf, sign in named if sign == 0]  # tested with the formula
        views[row["row"]]["supported"] = [*supported.get(row["unit"], ()), *under_xor]
    concepts = sorted({name for view in views.values() for name in view["concepts"]})
    caption = "Click a unit to see it, and then step with ← and →. Click a heading to sort."
    caption += " To keep the page small, units with less evidence have fewer samples." * cut
    header = ["unit", "formula", *(_COLUMNS[column] for column in columns)]
    data = {"views": views, "pictures": pictures, "site": found.settings.get("site")}
    data["mentioned"] = sorted(mentioned)
    return UnitTable(caption, header, rows, data, bool(viewer), concepts, found._tested)


def _number(unit: dict[str, Any], column: str) -> tuple[Any, str]:
    """What it is sorted by, and what is shown."""
    shown = unit["too_few"] if column == "q_value" else None
    return "" if math.isnan(unit[column]) else unit[column], shown or cell(unit[column])


def _around_the_peak(tokens: list[list[Any]]) -> tuple[str, str, str]:
    texts = [token[0] for token in tokens]
    peak = next((i for i, token in enumerate(tokens) if sum(token[2:]) & 4), None)
    if peak is None:
        return "".join(texts), "", ""
    word = texts[peak].lstrip()
    before = "".join(texts[max(peak - _BEFORE, 0) : peak]) + texts[peak].removesuffix(word)
    return before, word, "".join(texts[peak + 1 : peak + 1 + _AFTER])

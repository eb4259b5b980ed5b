"""The page of the teacher-student study."""

from typing import Any

from matplotlib.axes import Axes
from pandas import DataFrame

from compolens.core.results import plots
from compolens.report.page import Figure, Section, Table
from compolens.studies.common.figures import lines_by
from compolens.studies.common.output import Output, Rows

_PUBLISHED = {"connected": "high", "disconnected": "lower"}
_ALIGNMENT = ["alignment", "lowest", "chance", "published_alignment"]
_OOD = "Loss on unseen combinations"


def summary(rows: Rows) -> DataFrame:
    """A row for each task set and method, with medians over seeds."""
    groups = DataFrame(rows).groupby(["method", "codes", "support", "masks"], sort=False)
    medians = [c for c in ("modules", "fit_error", "ood_loss", "r2") if c in groups.obj]
    table = groups[[*medians, "alignment", "chance"]].median()
    table.insert(0, "checker", groups["checker"].all().map({True: "passes", False: "fails"}))
    table.insert(len(table.columns) - 1, "lowest", groups["alignment"].min())
    table = table.reset_index()
    table["published_alignment"] = table["support"].map(_PUBLISHED)
    return table


def write(output: Output, rows: Rows, sweep: Rows) -> None:
    """Write the comparison of supports, and the sweep over the student's size."""
    lead = (
        "A teacher mixes 6 modules into the weights of a network with 16 hidden units. A student "
        "of twice that size sees only inputs and outputs of some combinations, and is tested on "
        "others. The column 'masks' lists the modules of each training task."
    )
    runs = DataFrame(rows).query("method == 'no penalty'")
    medians = runs.groupby(["codes", "support"])["ood_loss"].median()
    ratios = (
        f"{medians[codes, 'disconnected'] / medians[codes, 'connected']:.2g} with {codes} codes"
        for codes in ("continuous", "discrete")
    )
    scores = summary(rows)
    supports = [
        f"Without connected support, the median loss on unseen combinations changes by a factor of "
        f"{' and '.join(ratios)}. That is without a penalty, as in the paper, and so are the "
        "plots. The method 'penalty' is ours.",
        Table.of(scores.drop(columns=_ALIGNMENT), "Medians over seeds."),
        Table.of(
            scores.filter(["method", "codes", "masks", *_ALIGNMENT]),
            "How well the learned modules match the true ones. The paper has only plots.",
        ),
        Figure.of(_scatter(runs), "A dot per student. A high alignment does not prove a low loss."),
        Figure.of(_by_modules(runs), "The median loss, by the number of modules in a test task."),
    ]
    sizes = DataFrame(sweep).groupby(["codes", "method", "factor"])
    table = sizes[["modules", "fit_error", "ood_loss", "alignment"]].median().reset_index()
    sweeps = [
        "The paper uses weight decay and removes no modules. It finds that a somewhat larger "
        "student helps. At 16 to 32 times the teacher's size, alignment falls to 0.67-0.85 with "
        "discrete codes, and stays high with continuous ones. Our default penalty also removes "
        "the modules that a student does not need.",
        Figure.of(_by_size(table, "alignment", "Alignment"), "Alignment, by the student's size."),
        Figure.of(_by_size(table, "ood_loss", _OOD), "The loss, by the student's size."),
        Table.of(table, "Medians over seeds, with connected support."),
    ]
    sections = [Section("Connected and disconnected", supports), Section("Larger students", sweeps)]
    output.write_report("When does a student recover the modules?", lead, sections)


def _scatter(runs: DataFrame) -> Axes:
    ax, entries = plots.axes(None), dict[str, Any]()
    for index, (kind, part) in enumerate(runs.groupby(["codes", "support"])):
        style: Any = {"color": plots.color(index), "marker": "ox"[index % 2]}
        entries[", ".join(kind)] = ax.scatter(part["alignment"], part["ood_loss"], **style)
    entries["chance"] = ax.axvline(runs["chance"].mean(), color=plots.NEUTRAL, linestyle="--")
    ax.set(xlabel="Alignment", ylabel=_OOD, yscale="log", xlim=(0, 1.03))
    plots.legend(ax, entries)
    return ax


def _by_modules(runs: DataFrame) -> Axes:
    losses = runs.explode("loss_by_modules").astype({"loss_by_modules": float})
    losses["size"] = losses.groupby(level=0).cumcount() + 1
    table = losses.groupby(["codes", "support", "size"])["loss_by_modules"].median().reset_index()
    style = {"xlabel": "Modules combined", "ylabel": "Loss", "yscale": "log"}
    return lines_by(table, ["codes", "support"], "size", "loss_by_modules", **style)


def _by_size(table: DataFrame, column: str, label: str) -> Axes:
    style = {"xlabel": "Times the teacher's size", "ylabel": label}
    style["yscale"] = "log" if column == "ood_loss" else "linear"
    ax = lines_by(table, ["codes", "method"], "factor", column, **style)
    ax.set_xscale("log", base=2)
    ax.set_xticks(factors := sorted(set(table["factor"])), map(str, factors))
    return ax

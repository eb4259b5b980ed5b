"""Tables and plots that compare meta-learners."""

from typing import Any

import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from pandas import DataFrame

from compolens.core.results import plots
from compolens.report.page import Figure, Section, Table
from compolens.stats.estimate import t_half_width
from compolens.studies.common.figures import lines_by
from compolens.studies.common.output import Rows

_HYPERNETWORKS = ("Linear", "Nonlinear")


def comparison(rows: Rows, score: str, others: dict[str, str]) -> Section:
    """`score` decides which learner leads; `others` are further columns, with their captions."""
    runs = DataFrame(rows)
    unseen = runs.query("tested_on == 'unseen'")
    over = "seeds" if runs["seed"].nunique() > 1 else "the tasks of one seed"
    parts: list[object] = [f"The learners are compared by a paired t-test over {over}."]
    parts += [_lead(name, part, score) for name, part in unseen.groupby("split", sort=False)]
    parts.append(Figure.of(_bars(unseen, score), f"{score.capitalize()} on unseen combinations."))
    captions = {score: f"{score.capitalize()}, as a mean over seeds."} | others
    captions["r2"] = "R² of the true codes, decoded from the inferred ones."
    keys = ["split", "checker", "tested_on"]
    for column, caption in captions.items():
        table = runs.pivot_table(column, keys, "learner", sort=False).reset_index()
        if column == "r2":
            shuffled = runs.dropna(subset="r2").groupby(["split", "tested_on"], sort=False)
            table["shuffled"] = shuffled["shuffled_r2"].mean().to_numpy()
        parts.append(Table.of(table, caption))
    settings = ["learning_rate", "inner_rate", "inner_steps", "seconds"]
    table = unseen.groupby("learner", sort=False)[settings].median().reset_index()
    parts.append(Table.of(table, "The rates that tuning chose, and the time to train."))
    return Section("Four learners", parts)


def by_share(rows: Rows) -> Figure:
    """The accuracy by the share of combinations that were held out."""
    means = DataFrame(rows).groupby(["learner", "held_out"], sort=False)["accuracy"].mean()
    labels = {"xlabel": "Share of combinations held out", "ylabel": "Accuracy"}
    ax = lines_by(means.reset_index(), ["learner"], "held_out", "accuracy", **labels)
    return Figure.of(ax, "Accuracy on unseen combinations, as more are held out from training.")


def _samples(runs: DataFrame, score: str) -> Any:
    """One learner's score for each seed or, with one seed, for each task."""
    return np.array(runs[score] if len(runs) > 1 else runs["by_task"].iloc[0])


def _lead(split: str, unseen: DataFrame, score: str) -> str:
    samples = {name: _samples(runs, score) for name, runs in unseen.groupby("learner")}
    ranked = sorted(samples, key=lambda name: samples[name].mean(), reverse=score != "loss")
    ours, theirs = (next(n for n in ranked if (n in _HYPERNETWORKS) == k) for k in (True, False))
    outcome = "it leads" if ranked[0] == ours else "it trails"
    gaps = samples[ours] - samples[theirs]
    if len(gaps) < 2 or not abs(gaps.mean()) > t_half_width(gaps):
        outcome = "no clear difference"
    return (
        f"• {split}: the best hypernetwork, {ours.lower()}, has {score} "
        f"{samples[ours].mean():.2f}, and {theirs} {samples[theirs].mean():.2f}: {outcome}."
    )


def _bars(unseen: DataFrame, score: str) -> Axes:
    rows = [
        (*key, (values := _samples(runs, score)).mean(), scipy.stats.sem(values))
        for key, runs in unseen.groupby(["learner", "split"], sort=False)
    ]
    table = DataFrame(rows, columns=["learner", "split", "score", "sem"])
    table["low"], table["high"] = (table["score"] + k * table["sem"] for k in (-2, 2))
    ax = plots.row_axes(None, list(table["split"].unique()), row_height=0.6)
    entries = plots.score_bars(ax, dict(list(table.groupby("learner", sort=False))), None)
    ax.set_xlabel(f"{score.capitalize()}, with two standard errors")
    if score == "loss":
        ax.set_xlim(0, 1.05 * table["high"].max())
    plots.legend(ax, entries)
    return ax

"""Plots of the probes and of training."""

from collections.abc import Sequence
from typing import Any

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots


def strengths(values: Sequence[float], kept: int, ax: Axes | None) -> Axes:
    """The singular values of the codes."""
    ax, entries = plots.axes(ax), {}
    for name, part, color in (
        (f"kept: {kept} modules", range(min(kept, len(values))), plots.color(0)),
        ("pruned", range(kept, len(values)), plots.NEUTRAL),
    ):
        if part:
            points = [index + 1 for index in part], [values[index] for index in part]
            entries[name] = ax.scatter(*points, color=color, clip_on=False)
    ax.set(xlabel="Code dimension", ylabel="Relative singular value", ylim=(0, 1.05))
    ax.locator_params(axis="x", integer=True)
    plots.legend(ax, entries)
    return ax


def cosines(table: DataFrame, ax: Axes | None) -> Axes:
    """Each true unit's best cosine."""
    ax = plots.axes(ax)
    bars = ax.bar(table["unit"], table["cosine"], color=plots.color(0))
    chance = ax.scatter(table["unit"], table["chance"], color="black", marker="_", zorder=3)
    ax.set(xlabel="True hidden unit", ylabel="Cosine with its best match", ylim=(0, 1.02))
    ax.locator_params(axis="x", integer=True)
    plots.legend(ax, {"learned": bars, "chance": chance})
    return ax


def decodability(table: DataFrame, by: str, tokens: float | None, ax: Axes | None) -> Axes:
    """R² with its controls. Values below -1 are drawn at -1."""
    ax, rows = plots.row_axes(ax, list(table[by]), row_height=0.25), range(len(table))
    entries: dict[str, Any] = {
        "true codes": ax.barh(rows, table["r2"].clip(lower=-1), color=plots.color(0)),
        "shuffled, 95th percentile": ax.scatter(
            table["shuffled_high"].clip(lower=-1), rows, color="black", marker="|", zorder=3
        ),
    }
    if tokens is not None:
        entries["tokens alone"] = ax.axvline(max(tokens, -1), color=plots.color(1), linestyle="--")
    lowest = min(table["r2"].min(), table["shuffled_high"].min(), tokens or 0)
    clipped = " (drawn at -1 where lower)" if lowest < -1 else ""
    ax.set(xlabel=f"R² on held-out tasks{clipped}", xlim=(min(ax.get_xlim()[0], 0) - 0.02, 1.02))
    plots.legend(ax, entries)
    return ax


def by_size(table: DataFrame, ax: Axes | None) -> Axes:
    """The loss by the number of modules."""
    ax, entries = plots.axes(ax), dict[str, Any]()
    for index, (kind, rows) in enumerate(table.groupby("combination", sort=False)):
        errors = [rows["loss"] - rows["low"], rows["high"] - rows["loss"]]
        entries[f"{kind} combinations"] = ax.errorbar(
            rows["modules"], rows["loss"], errors, marker="o", color=plots.color(index)
        )
    entries["adapted to the wrong task"] = ax.scatter(
        table["modules"], table["other_task"], color=plots.NEUTRAL, marker="x"
    )
    ax.set(xlabel="Modules combined", ylabel="Loss, with 95% interval")
    ax.set_yscale("log" if (table["low"].fillna(table["loss"]) > 0).all() else "linear")
    ax.set_xticks(sorted(set(table["modules"])))
    plots.legend(ax, entries)
    return ax


def by_combination(
    totals: DataFrame, parts: dict[str, DataFrame], count: int, measure: str, ax: Axes | None
) -> Axes:
    """For each kind its total, and then some of the `count` combinations."""
    labels, entries = [], dict[str, Any]()
    for kind, part in parts.items():
        labels += [f"all {kind}", *(n if len(n) < 61 else f"{n[:59]}…" for n in part["levels"])]
    ax, start = plots.row_axes(ax, labels), 0
    for kind, part in parts.items():
        color = plots.color({"seen": 0, "unseen": 1}.get(kind, 3))
        for rows, marker in ((totals[totals["combination"] == kind], "D"), (part, "o")):
            values, places = rows[measure], range(start, start := start + len(rows))
            errors = [(values - rows["low"]).clip(lower=0), (rows["high"] - values).clip(lower=0)]
            style: Any = {"fmt": marker, "color": color, "markersize": 6 if marker == "D" else 4}
            entries[kind] = ax.errorbar(values, places, xerr=errors, linewidth=1, **style)
    shown = sum(map(len, parts.values()))
    some = f"\n({shown} of {count:,} combinations: the weakest of each kind)" * (shown < count)
    ax.set_xlabel(f"{measure.capitalize()}, with 95% interval{some}")
    if measure == "score":
        ax.set_xlim(-0.02, 1.02)
    plots.legend(ax, entries)
    return ax


def training(table: DataFrame, ax: Axes | None) -> Axes:
    """The training loss."""
    ax = plots.axes(ax)
    ax.plot(table["step"], table["loss"], color=plots.color(0))
    ax.set(xlabel="Step", ylabel="Training loss")
    ax.set_yscale("log" if (table["loss"] > 0).all() else "linear")
    return ax


def norms(table: DataFrame, ax: Axes | None) -> Axes:
    """The length of each module's vector."""
    ax = plots.row_axes(ax, list(table["module"]), row_height=0.25)
    ax.barh(range(len(table)), table["norm"], color=plots.color(0))
    ax.set_xlabel("Length of the module's vector")
    return ax


def conditions(table: DataFrame, ax: Axes | None) -> Axes:
    """The score under each patch."""
    ax = plots.row_axes(ax, list(table["condition"]), row_height=0.3)
    bars = plots.score_bars(ax, {"score": table}, None)["score"]
    colors = {"composed": plots.color(0), "prompted": plots.color(2), "own vector": plots.color(2)}
    for bar, condition in zip(bars, table["condition"], strict=True):
        bar.set_color(colors.get(condition, plots.PALE))
    return ax


def matching(
    cosines: Any, modules: list[str], experts: list[str], pairs: Any, ax: Axes | None
) -> Axes:
    """Each module's cosine with each expert. `pairs` has the rows and columns of the matching."""
    style: Any = {"cmap": "Blues", "vmin": 0, "vmax": 1}
    ax = plots.heat_map(ax, cosines, modules, experts, "Cosine, without its sign", **style)
    ax.set(xlabel="Expert", ylabel="True module")
    plots.legend(ax, {"matched": _dots(ax, *pairs)})
    return ax


def expert_links(
    values: Any, linked: Any, experts: list[str], levels: list[str], label: str, ax: Axes | None
) -> Axes:
    """A measure of each expert on the tasks with each level, less that on the other tasks."""
    top = float(abs(values).max()) or 1
    ax = plots.heat_map(ax, values, experts, levels, label, cmap="RdBu", vmin=-top, vmax=top)
    ax.set(xlabel="Task factor", ylabel="Expert")
    plots.legend(ax, {"linked": _dots(ax, *linked.nonzero())})
    return ax


def _dots(ax: Axes, rows: Any, columns: Any) -> Any:
    size = min(30, 1200 / max(ax.get_xlim()[1], ax.get_ylim()[0], 1))
    return ax.scatter(columns, rows, s=size, color="white", edgecolors="black", linewidths=0.7)

"""How much of the model's behaviour a ranking's top units keep (Mueller et al., 2025)."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer
from compolens.core.data.groups import (
    Grouping,
    Groups,
    Identities,
    new_to,
    require_order,
)
from compolens.core.data.stream import Batches
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import TableResult
from compolens.core.runtime import seeds
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.run.ready import Function
from compolens.run.runner import Ablation, Runner
from compolens.run.scores import metrics
from compolens.run.scores.metric import metric_name
from compolens.run.shortcuts.budget import Budget
from compolens.stats.estimate import ends, skew_of, t_half_width
from compolens.subnetworks.edges.blocks import require_graph
from compolens.subnetworks.edges.runner import EdgeRunner, require_edge_options
from compolens.subnetworks.edges.tables import EDGE
from compolens.subnetworks.ranking import plots
from compolens.subnetworks.ranking.effects import per_example, require_finite
from compolens.subnetworks.ranking.result import Ranking, marks_of
from compolens.subnetworks.selection.patching import taps_of
from compolens.subnetworks.selection.units import by_group, counts_of
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.units.edges.graph import Graph
from compolens.units.positions import restored_positions

_PER_MILLE = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)

Values = Float[np.ndarray, "*draw example"]
_ALL_SEEN = (
    "The ranking was made on these very examples or groups, so it would look more faithful than it "
    "is. Use others, such as the test set of compolens.Subroutine.split."
)


class Faithfulness(TableResult):
    """What `faithfulness` found.

    Its table has a row for each `order` of the units (`"absolute"`, `"signed"` or `"random"`) and
    `share` of them: how many `units` are kept, and their `faithfulness`, from `low` to `high`.
    """

    @property
    def cmd(self) -> float:
        """The area between the curve by absolute effect and 1. The best is 0."""
        return self._area("absolute", distance=True)

    @property
    def cpr(self) -> float:
        """The area under the curve by signed effect. Do not tune for it: it rewards exceeding 1."""
        return self._area("signed", distance=False)

    @property
    def explanation(self) -> str:
        """The two areas, beside those of random rankings."""
        record, rows = self._record, self.to_frame().query("order == 'absolute'")
        cmd, cpr = (self._area("random", distance=distance) for distance in (True, False))
        near = rows[(rows["faithfulness"] - 1).abs() <= 0.1 + 1e-9].iloc[0]
        tested = f"\nTested on {record['tested_on']}" if record["tested_on"] else ""
        if record["left_out"]:
            tested += f", without {record['left_out']:,} that the ranking had seen"
        tested += "." * bool(tested)
        return (
            f"The metric is {record['intact']:.3g} in the whole model, and {record['emptied']:.3g} "
            f"with all units ablated. The top {near['units']:,} units are the fewest tried that "
            "come within 10% of that gap.\n"
            f"CMD is {_short(self.cmd)} (0 is best) and CPR {self.cpr:.2f}. Random rankings give "
            f"{cmd:.2f} and {cpr:.2f}.{tested}"
        )

    def to_frame(self) -> DataFrame:
        """The curves. A single example gives no interval."""
        return super().to_frame().astype({"low": float, "high": float})

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the curves with their intervals, beside that of random rankings."""
        labels = {
            "absolute": f"by absolute effect (CMD {_short(self.cmd)})",
            "signed": f"by signed effect (CPR {self.cpr:.2f})",
            "random": "random rankings",
        }
        return plots.curves(self.to_frame(), labels, ax)

    def __repr__(self) -> str:
        return f"Faithfulness(cmd={self.cmd:.3g}, cpr={self.cpr:.3g})"

    def _area(self, order: str, *, distance: bool) -> float:
        rows = self.to_frame().query("order == @order")
        heights = (abs(1 - rows["faithfulness"]) if distance else rows["faithfulness"]).to_numpy()
        return float(np.diff(rows["share"]) @ (heights[1:] + heights[:-1]) / 2)

    def _summary(self) -> DataFrame:
        table = self.to_frame().pivot(
            index=["share", "units"], columns="order", values="faithfulness"
        )
        table = table[["absolute", "signed", "random"]].round(2).add(0).rename_axis(columns=None)
        table = table.rename(
            columns={"absolute": "by absolute effect", "signed": "by signed effect"}
        )
        return table.reset_index().assign(share=[f"{n / 10:g}%" for n in _PER_MILLE])


@in_step
def faithfulness(
    model: Any,
    ranking: Ranking | Subnetwork,
    data: Any,
    *,
    metric: Function | None = None,
    ablation: Ablation | None = None,
    groups: Groups = None,
    controls: int = 3,
    seed: int = 0,
    batch_size: int | None = None,
    cache_gb: float = 1.0,
    accelerator: Any = None,
    progress: bool = True,
) -> Faithfulness:
    """Keep a ranking's top 0.1% to 100% of the units, ablate the rest, and measure the metric.

    Faithfulness is 0 with no unit kept, and 1 with all. The ranking's `positions` apply.

    Args:
        model: The model that was ranked.
        ranking: From `rank_units`, or a circuit of edges from `find_subnetwork`, whose `score` is
            the order.
        data: As in `rank_units`. Examples that the ranking saw are left out.
        metric: By default the ranking's, if that is a ready-made one.
        ablation: By default the ranking's.
        groups: As in `rank_units`.
        controls: The number of random rankings.
        seed: Fixes them.
        batch_size: For data that comes as single examples; 32 by default.
        cache_gb: Gigabytes for the results that the passes share, on the CPU.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches.
        progress: Whether to show a bar.

    Examples:
        >>> curve = cl.faithfulness(model, ranking, held_out_batches)
    """
    host, processes = host_of(model), ProcessGroup(accelerator, model)
    ranking = _as_ranking(ranking)
    require_integer("controls", controls, minimum=1)
    ranked, whole = ranking.settings, ranking.top(0)._on(host)
    units = whole._units
    metric, ablation = metric or _metric_of(ranked["metric"]), ablation or ranked["ablation"]
    whole._weights_in(host)
    positions = restored_positions(ranked["positions"])
    counts = counts_of(units)
    batches, reader = Batches(data, batch_size).repeatable(), Identities(groups)
    graph = Graph.of(ranking._record["shapes"]) if whole.granularity == EDGE else None
    runner: Runner
    if graph:
        require_edge_options(ablation, cache_gb)
        with seeds.fork_rng(seed), processes.fail_together():
            runner = EdgeRunner(Batch(host, next(batches.peek())))
        require_graph(host, runner.wiring.graph, graph)
    else:
        taps = taps_of(host, units)
        runner = Runner(host, taps, counts, ablation, positions, Budget.of(cache_gb))
    total = sum(counts.values())
    sizes = [total * share // 1000 for share in _PER_MILLE]
    orders = [ranking._tensors["effect"].abs(), ranking._tensors["effect"]]
    # Most features are silent, and would make any ranking look good beside chance.
    counted = orders[0] > 0 if whole.granularity == "feature" else 1
    orders += [
        counted * torch.rand(total, generator=seeds.generator(seed, "ranking", n), device="cpu")
        for n in range(controls)
    ]
    kept = [marks_of(orders[0], size) for size in (total, 0)]
    kept += [marks_of(order, size) for order in orders for size in sizes]
    choices = [by_group(~(graph.pruned(marks) if graph else marks), counts) for marks in kept]
    settings = {"metric": metric_name(metric), "ablation": ablation, "controls": controls}
    settings |= {"seed": seed, "positions": ranked["positions"], **described(host)}
    require_order(reader, batches)
    parts, identities = [], []
    hidden = not (progress and processes.is_main)
    with frozen(host, seed), torch.no_grad(), runner.open():
        runner.take_means(metric, batches, processes)
        with processes.fail_together(), faster_products(host.module):
            for batch in tqdm(batches, "Faithfulness", batches.count, disable=hidden, leave=False):
                found = runner.each(metric, read := Batch(host, batch), choices)
                parts.append(torch.stack([per_example(values, read) for values in found]))
                identities.append(reader.of(batch, parts[-1].shape[1]))
            reader.require_all_used()
    examples = [own for part in processes.interleave(identities) for own in part]
    new = new_to(examples, ranking._tensors.get("seen"), _ALL_SEEN)
    values = torch.cat([part.cpu() for part in processes.interleave(parts)], 1).double()[:, new]
    require_finite(values)
    (intact, emptied), grouping = values[:2].numpy(), Grouping.of(examples).where(new)
    _require_gap(intact, emptied, grouping)
    curves = values[2:].view(len(orders), len(sizes), -1).numpy()
    rows = [
        {"order": order, "share": share / 1000, "units": size}
        | _point(draws[:, index] - emptied, intact - emptied, grouping)
        for order, draws in (
            ("absolute", curves[:1]),
            ("signed", curves[1:2]),
            ("random", curves[2:]),
        )
        for index, (share, size) in enumerate(zip(_PER_MILLE, sizes, strict=True))
    ]
    whole_and_empty = {"intact": float(intact.mean()), "emptied": float(emptied.mean())}
    tested = {"tested_on": str(grouping), "left_out": int((~new).sum())}
    return Faithfulness._build({"rows": rows, "settings": settings, **whole_and_empty, **tested})


def _short(cmd: float) -> str:
    """Good rankings of edges differ only in the third decimal."""
    return f"{cmd:.{3 if cmd < 0.05 else 2}f}"


def _as_ranking(found: Any) -> Ranking:
    """As much of one as `faithfulness` reads."""
    if isinstance(found, Ranking):
        return found
    if not (isinstance(found, Subnetwork) and "seen" in found._record):
        raise TypeError(
            "ranking must come from rank_units, or from find_subnetwork(granularity='edge'), not "
            f"be any other {type(found).__name__}."
        )
    graph = Graph.of({group: mask.shape for group, mask in found._masks.items()})
    order = torch.cat([found._scores[group] for group in graph.shapes])
    seen = torch.tensor(found._record["seen"], device="cpu")
    record = found._record | {"granularity": EDGE, "shapes": graph.shapes}
    record["settings"] = found.settings | {"positions": None}
    figures = {"effect": order, "importance": order, "seen": seen}
    return Ranking._of(record, figures, found._units, found._ablation)


def _point(gains: Values, gap: Values, grouping: Grouping) -> dict[str, Any]:
    """A ratio of means, with its interval over groups (the delta method) and over draws."""
    value = float(gains.mean() / gap.mean())
    if grouping.count < 2:
        return {"faithfulness": value, "low": None, "high": None}
    rest, groups = (gains.mean(0) - value * gap) / gap.mean(), grouping.groups
    error = math.hypot(t_half_width(rest, groups=groups), t_half_width(gains.mean(1) / gap.mean()))
    interval = ends(value, error, skew_of(rest, groups))
    return {"faithfulness": value} | {end: float(x) for end, x in interval.items()}


def _metric_of(name: str) -> Function:
    if name not in metrics.__all__:
        raise ValueError(
            "The ranking was made with a metric of your own. Pass it as metric= here too."
        )
    return getattr(metrics, name)


def _require_gap(intact: Values, emptied: Values, grouping: Grouping) -> None:
    if abs((intact - emptied).mean()) <= t_half_width(intact - emptied, groups=grouping.groups):
        raise ValueError(
            f"The metric is {intact.mean():.3g} in the whole model and {emptied.mean():.3g} with "
            f"all units ablated. On {grouping} that is no clear difference, so there is nothing "
            "to be faithful to. Use more examples, or counterfactuals that change the answer."
        )

"""Every unit's effect on a metric."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from compolens.core.checks import require_integer
from compolens.core.data.groups import in_words
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief
from compolens.core.results.result import Record, Result, Tensors
from compolens.core.results.saved import PathLike
from compolens.stats.estimate import ends
from compolens.subnetworks.edges.tables import EDGE, edge_table, mib_json
from compolens.subnetworks.ranking import plots
from compolens.subnetworks.selection.unit_labels import layers_of
from compolens.subnetworks.selection.units import (
    UnitMap,
    by_group,
    counts_of,
    groups_of,
    masks_of,
    packed_units,
    unpacked_units,
)
from compolens.subnetworks.sets.own_ablation import OwnAblation
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.units.edges.graph import Graph
from compolens.units.positions import Chosen, restored_positions

_SHOWN, _COMPARED = 15, 30
_ABLATED = {
    "counterfactual": "take their counterfactual values",
    "mean": "are set to their mean",
    "zero": "are set to zero",
}


class Ranking(Result):
    """What `rank_units` found."""

    _units: dict[str, UnitMap]
    _ablation: OwnAblation

    @classmethod
    def _of(
        cls, record: Record, figures: Tensors, units: Mapping[str, UnitMap], ablation: OwnAblation
    ) -> Self:
        built = cls._build(record, figures)
        built._units, built._ablation = dict(units), ablation
        return built

    @property
    def repeatability(self) -> float:
        """Spearman's correlation of the units' importance on two random halves of the examples."""
        first, second = (frame({"half": half.numpy()})["half"] for half in self._tensors["halves"])
        return float(first.rank().corr(second.rank())) if first.std() * second.std() > 0 else np.nan

    @property
    def explanation(self) -> str:
        """What was ranked, and how well the order repeats."""
        settings, count = self._record["settings"], len(self._tensors["effect"])
        kind = self._record["granularity"]
        units = f"{kind}s" if kind in ("head", "neuron", "feature", EDGE) else "units"
        how = "one at a time" if settings["method"] == "exact" else "by integrated gradients"
        examples: int = self._record["examples"]
        tested = in_words(examples, self._record["groups"])
        words = (
            f"{count:,} {units}, ranked {how} on {tested}. An effect "
            f"is how far the metric ({settings['metric']}) falls when {units} "
            f"{_ABLATED[settings['ablation']]}.\n"
        )
        if "through" in settings:
            words += f"Only the paths through {settings['through']['description']} count.\n"
        if not self._tensors["importance"].any():
            return words + "No unit has any effect, so the order means nothing."
        if np.isnan(self.repeatability):
            return words + "There are too few examples or units to tell whether the order repeats."
        top = min(_COMPARED, -(-count // 5))
        first, second = (set(best_first(half)[:top].tolist()) for half in self._tensors["halves"])
        return words + (
            f"Two halves of the examples agree on {len(first & second)} of their top {top} "
            f"({top * top / count:.2g} by chance), and their rank correlation is "
            f"{self.repeatability:.2f}."
        )

    def to_frame(self) -> DataFrame:
        """A row per unit, the most important first.

        After `kind`, `layer` and `unit` come `effect`, the mean fall of the metric, its 95%
        interval from `low` to `high`, and `importance`, the mean absolute fall. Edges have a
        `source` and a `target` instead, and their importance is the size of their effect.
        """
        order = best_first(self._tensors["importance"]).numpy()
        return self._table().iloc[order].reset_index(drop=True)

    def top(self, count: int) -> Subnetwork:
        """The subnetwork of the `count` most important units. Their `score` is their importance."""
        require_integer("count", count, minimum=0)
        importance, record = self._tensors["importance"], self._record
        if count > len(importance):
            raise ValueError(f"The ranking has {len(importance):,} units, not {count:,}.")
        settings = record["settings"] | {"top": count}
        found = {"fingerprint": record["fingerprint"], "settings": settings}
        found |= {"ablation": self._ablation}
        if "seen" in self._tensors:
            found["ranked_on"] = self._tensors["seen"].tolist()
        best = top_units(
            self._units, record["shapes"], record["granularity"], importance, count, **found
        )
        best._effects = self._tensors["effect"] if record["granularity"] == EDGE else None
        return best

    def save_mib(self, path: PathLike, *, top: int | None = None) -> None:
        """Write the edges' effects as a JSON file of the Mechanistic Interpretability Benchmark.

        Args:
            path: The file.
            top: How many edges are `in_graph`, before those that lead nowhere are dropped. By
                default all.
        """
        if self._record.get("granularity") != EDGE:
            raise ValueError("MIB's file holds edges. Rank with granularity='edge'.")
        graph, effect = Graph.of(self._record["shapes"]), self._tensors["effect"]
        kept = self.top(len(effect) if top is None else top)._masks
        marks = torch.cat([kept[group].flatten() for group in graph.shapes])
        Path(path).write_text(mib_json(graph, self._record["width"], effect, marks))

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the heads' effects, layer by layer. With no heads, it is `plot_top`."""
        if self._record["granularity"] in ("neuron", "feature", EDGE):
            return self.plot_top(ax=ax)
        table = self._table()
        return plots.head_map(table[table["kind"] == "head"], ax)

    def plot_top(self, *, count: int = 20, ax: Axes | None = None) -> Axes:
        """Plot the effect of the most important units, with its interval."""
        require_integer("count", count, minimum=1)
        return plots.top_units(self.to_frame().head(count), ax)

    def __repr__(self) -> str:
        units, kind = len(self._tensors["effect"]), self._record["granularity"]
        return f"Ranking(units={units}, granularity={kind!r})"

    def _table(self) -> DataFrame:
        effect, error, skew, importance = (
            self._tensors[name].double().numpy()
            for name in ("effect", "error", "skew", "importance")
        )
        return self._labels().assign(
            effect=effect, **ends(effect, error, skew), importance=importance
        )

    def _labels(self) -> DataFrame:
        if self._record["granularity"] == EDGE:
            return edge_table(self._record["shapes"])
        groups, layers = groups_of(self._units), layers_of(self._units)
        rows = [(u.kind, layers[g], index) for g, u in groups.items() for index in range(u.count)]
        return frame(rows, ["kind", "layer", "unit"])

    def _summary(self) -> DataFrame:
        return self.to_frame().head(_SHOWN)

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        if self._record["granularity"] not in ("neuron", "feature", EDGE):
            yield self.plot_top()

    def _packed(self) -> tuple[Record, Tensors]:
        record, tensors = packed_units(self._units, "")
        return self._record | record, self._tensors | tensors | self._ablation.packed("")[1]

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        if "cells" in record:
            return cast(Self, LayerMap._build(record))
        units = unpacked_units(record, tensors, "")
        figures = {name: values for name, values in tensors.items() if "/" not in name}
        return cls._of(record, figures, units, OwnAblation.unpacked(record, tensors, ""))


class LayerMap(Ranking):
    """What `rank_units` found for whole layers."""

    @property
    def repeatability(self) -> float:
        """NaN: a map has intervals, and no order to repeat."""
        return np.nan

    @property
    def explanation(self) -> str:
        """What was ablated, and which positions some examples lack."""
        record, settings = self._record, self._record["settings"]
        words = (
            f"An effect is how far the metric ({settings['metric']}) falls when one layer's "
            f"{settings['granularity']} outputs {_ABLATED[settings['ablation']]} at a position. "
            f"Measured exactly, on {in_words(record['examples'], record['groups'])}."
        )
        counts = {self._position(cell): cell["examples"] for cell in record["cells"]}
        if some := [place for place, count in counts.items() if 0 < count < record["examples"]]:
            words += (
                f"\nAt {brief(some)}, the mean is over the examples that have a token to ablate."
            )
        if none := [place for place, count in counts.items() if not count]:
            words += (
                f"\nNothing was measured at {brief(none)}: every prompt or its twin has no token "
                "there. Join such a region with its neighbour."
            )
        return words

    def to_frame(self) -> DataFrame:
        """A row for each `layer` and `position`, with the `effect` from `low` to `high`."""
        cells = self._record["cells"]
        table = frame([(c["layer"], self._position(c)) for c in cells], ["layer", "position"])
        effect, error, skew = (
            np.array([c[key] for c in cells], float) for key in ("effect", "error", "skew")
        )
        return table.assign(effect=effect, **ends(effect, error, skew))

    def top(self, count: int) -> Subnetwork:
        """Refused, as a subnetwork holds heads and neurons."""
        raise ValueError(
            "A map of whole layers has no top units, and so no subnetwork and no faithfulness. "
            "Rank heads or neurons at the position that it shows, with positions=."
        )

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot a heat map by layer and position."""
        return plots.layer_map(self.to_frame(), self.settings["granularity"], ax)

    def plot_top(self, *, count: int = 20, ax: Axes | None = None) -> Axes:
        """Plot the largest effects, with their intervals."""
        require_integer("count", count, minimum=1)
        table = self.to_frame().dropna(subset="effect").rename(columns={"position": "unit"})
        table = table.sort_values("effect", key=abs, ascending=False, kind="stable")
        return plots.top_units(table.head(count).assign(kind="layer"), ax)

    def __repr__(self) -> str:
        layers, positions = self.to_frame()[["layer", "position"]].nunique()
        kind = self.settings["granularity"]
        return f"Ranking(layers={layers}, positions={positions}, granularity={kind!r})"

    def _position(self, cell: Record) -> int | str:
        if cell["position"] is not None:
            return cell["position"]
        if (given := self._record["settings"]["positions"]) is None:
            return "all"
        one = isinstance(given, list) and len(given) == 1
        return given[0] if one else str(Chosen.of(restored_positions(given)))

    def _summary(self) -> DataFrame:
        table = self.to_frame()
        grid = table.pivot(index="layer", columns="position", values="effect")
        grid = grid[table["position"].unique()].round(2).add(0).rename_axis(columns=None)
        return grid.reset_index(allow_duplicates=True)

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()

    def _packed(self) -> tuple[Record, Tensors]:
        return self._record, {}

    @classmethod
    def _saved_kind(cls) -> str:
        return Ranking._saved_kind()


def best_first(scores: Float[Tensor, " unit"]) -> Int[Tensor, " unit"]:
    """The order of the units. In a tie, the earlier unit comes first."""
    return scores.argsort(descending=True, stable=True)


def marks_of(scores: Float[Tensor, " unit"], count: int) -> Tensor:
    """True for the best `count` units."""
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(
        0, best_first(scores)[:count], True
    )


def top_units(
    units: dict[str, UnitMap],
    shapes: Mapping[str, Any],
    layout: Any,
    scores: Float[Tensor, " unit"],
    count: int,
    **record: Any,
) -> Subnetwork:
    """The subnetwork of the units with the highest scores."""
    counts = counts_of(units)
    masks = masks_of(units, shapes, by_group(marks_of(scores, count), counts))
    return Subnetwork._of(masks, layout, units, by_group(scores, counts), **record)

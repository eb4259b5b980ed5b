"""What `combination_test` found on tables."""

import math
from typing import Any

import pandas
from torch import Tensor

from compolens.core.data.groups import in_words
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import TableResult
from compolens.hypernets import plots

KINDS = ("seen", "unseen", "unseen level")
_SHOWN = 30


class CombinationScores(TableResult):
    """What `combination_test` found on tables.

    `to_frame()` has a row for each combination: its `levels`; whether the `combination` is "seen",
    "unseen" or has an "unseen level"; its `rows` and their `groups`; and the `score` or `loss`,
    with its 95% interval from `low` to `high`. The loss of a single group has no interval.
    """

    @property
    def totals(self) -> DataFrame:
        """The same for all rows of each kind of `combination`."""
        table = pandas.DataFrame.from_dict(self._record["totals"], orient="index")
        return table.astype({"low": float, "high": float}).reset_index(names="combination")

    @property
    def gap(self) -> tuple[float, float, float]:
        """How much worse unseen combinations fare than seen ones, and the ends of its interval."""
        totals, key = self.totals.set_index("combination"), self._measure
        better, worse = ("seen", "unseen") if key == "score" else ("unseen", "seen")
        a, b = totals.loc[better], totals.loc[worse]
        value = float(a[key] - b[key])
        down = math.hypot(a[key] - a["low"], b["high"] - b[key])
        return value, value - down, value + math.hypot(a["high"] - a[key], b[key] - b["low"])

    @property
    def scores(self) -> Tensor:
        """The score or the loss of each test row."""
        return self._tensors["scores"]

    @property
    def explanation(self) -> str:
        """Both figures, their gap, and the weakest unseen combination."""
        table, key, lines = self.to_frame(), self._measure, []
        for total in self.totals.to_dict("records"):
            count = int((table["combination"] == (kind := total["combination"])).sum())
            what = f"{count:,} {kind} combination{'s' * (count > 1)}"
            what = "rows with an unseen level" if kind == KINDS[2] else what
            size = in_words(total["rows"], total["groups"])
            size += " that it was trained on" * (self._record["stand_in"] and kind == KINDS[0])
            lines.append(f"On {what} the {key} is {self._figure(total)}, over {size}.")
        lines.append(self._comparison())
        if len(unseen := table[table["combination"] == "unseen"]) > 1:
            weakest = unseen.sort_values(key, ascending=key == "score").iloc[0]
            lines.append(f"The weakest is {weakest['levels']}, with {self._figure(weakest)}.")
        lines.append("The intervals are for these combinations. Others may be easier or harder.")
        return "\n".join(lines)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the total of each kind, and up to 15 of its combinations, the weakest first."""
        table, key = self.to_frame(), self._measure
        table = table.sort_values(key, ascending=key == "score", kind="stable")
        parts = {kind: table[table["combination"] == kind] for kind in ("unseen", KINDS[2], "seen")}
        shown = {kind: part.head(_SHOWN // 2) for kind, part in parts.items() if len(part)}
        return plots.by_combination(self.totals, shown, len(table), key, ax)

    def __repr__(self) -> str:
        totals, key = self._record["totals"], self._measure
        figures = ", ".join(f"{kind}_{key}={totals[kind][key]:.3g}" for kind in KINDS[1::-1])
        return f"CombinationScores({figures})"

    @property
    def _measure(self) -> str:
        return "loss" if self._record["settings"]["measure"] == "loss" else "score"

    def _comparison(self) -> str:
        gap, low, high = self.gap
        if not (low > 0 or high < 0):
            return f"No clear difference: unseen combinations fare worse by {_interval(*self.gap)}."
        size = _interval(abs(gap), *sorted([abs(low), abs(high)]))
        if low > 0 and self._record["stand_in"]:
            return (
                f"The test rows fare worse than the training rows, by {size}. That may be "
                "overfitting alone. To tell, put new rows of seen combinations in the test."
            )
        return f"Unseen combinations fare {'worse' if low > 0 else 'better'}, by {size}."

    def _figure(self, row: Any) -> str:
        return _interval(row[self._measure], row["low"], row["high"])


def _interval(value: float, low: float, high: float) -> str:
    value, low, high = (float(f"{x:.3g}") for x in (value, low, high))
    return f"{value:g} (no interval)" if math.isnan(low) else f"{value:g} ({low:g} to {high:g})"

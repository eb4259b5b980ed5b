"""What `check_factors` found."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas

from compolens.core.data.levels import shown_level
from compolens.core.data.ranges import BINS, FEW
from compolens.core.lazy_types import Axes
from compolens.core.names import brief
from compolens.core.results.result import TableResult
from compolens.stats import ties
from compolens.support.tables import plot
from compolens.support.tables.cells import Cells, Rows

KINDS = ("seen", "new combination", "unseen level", "incomplete")
_EXAMPLES = 3


class FactorReport(TableResult):
    """What `check_factors` found.

    `to_frame()` has a row for each set of `order` `factors`: how many `combinations` of their
    levels are possible, and how many are `missing`, `thin` or `impossible`.
    """

    _columns: dict[Any, pandas.Index] | None = None  # the table's own types, which are not saved

    @property
    def covered(self) -> bool:
        """Whether every possible combination of `order` levels occurs."""
        return not (self._counts == 0).any()

    @property
    def connected(self) -> bool:
        """Whether the whole rows link all levels, so that each one's effect can be told apart."""
        return self._record["rank"] == self._full_rank

    @property
    def missing(self) -> pandas.DataFrame:
        """A row for each missing combination. The factors that are not in it are left empty."""
        return self._frame(self._cells().levels(self._counts == 0))

    @property
    def thin(self) -> pandas.DataFrame:
        """The same for the thin combinations, with a last column that counts their rows."""
        marked = (self._counts > 0) & (self._counts < self.settings["thin"])
        table = self._frame(self._cells().levels(marked))
        table.insert(table.shape[1], "rows", self._counts[marked], allow_duplicates=True)
        return table

    @property
    def confounded(self) -> pandas.DataFrame:
        """A row for each pair of tied factors, `first` and `second`.

        The `tie` is "same", "determines" (the first, the second), "separate groups" or "nearly".
        `strength` is Cramér's V, and `groups` counts the sets of levels that never mix.
        """
        return pandas.DataFrame(self._record["tied"], columns=ties.COLUMNS)

    @property
    def repair(self) -> pandas.DataFrame:
        """Few whole rows that have all missing combinations. For `order` factors, the fewest."""
        return self._frame(self._tensors["repair"].numpy())

    @property
    def test_rows(self) -> np.ndarray:
        """For each test row: "seen", "new combination", "unseen level" or "incomplete"."""
        self._require_test()
        return np.array(KINDS, object)[self._tensors["test"].numpy()]

    @property
    def unseen_levels(self) -> pandas.DataFrame:
        """The `factor`, the `level` and the number of `rows`, for what only the test table has."""
        self._require_test()
        return pandas.DataFrame(self._record["test"]["unseen"], columns=["factor", "level", "rows"])

    @property
    def explanation(self) -> str:
        """What is missing, tied and thin, and how that bears on the published conditions."""
        lines = [*self._coverage(), *self._reading(), *self._test(), *self._conditions()]
        return "\n".join(lines)

    def plot(self, *, ax: Axes | None = None, factors: Sequence[Any] | None = None) -> Axes:
        """Plot how often pairs of levels occur: for all factors if they fit, or the worst two."""
        counts = self._tensors.get("pair_counts", self._tensors["counts"]).numpy()
        chosen = None if factors is None else list(map(str, factors))
        return plot.pairs(self._record["factors"], self._cells(2), counts, chosen, ax)

    def __repr__(self) -> str:
        return (
            f"FactorReport(covered={self.covered}, missing={(self._counts == 0).sum()}, "
            f"confounded={len(self._record['tied'])})"
        )

    @property
    def _counts(self) -> np.ndarray:
        return self._tensors["counts"].numpy()

    @property
    def _full_rank(self) -> int:
        return 1 + sum(len(factor["levels"]) - 1 for factor in self._record["factors"])

    def _cells(self, order: int | None = None) -> Cells:
        sizes = [len(factor["levels"]) for factor in self._record["factors"]]
        return Cells(sizes, order or self.settings["order"])

    def _frame(self, rows: Rows) -> pandas.DataFrame:
        described = self._record["factors"]
        columns = self._columns or {
            f["name"]: pandas.Index(f["typical"] or f["levels"]) for f in described
        }
        table = {}
        for (key, values), codes in zip(columns.items(), rows.T, strict=True):
            gaps = (codes < 0).any()
            table[key] = np.array([*values, None], object)[codes] if gaps else values[codes]
        return pandas.DataFrame(table)

    def _require_test(self) -> None:
        if "test" not in self._tensors:
            raise ValueError("There is no test table. Pass one to check_factors, as test=.")

    def _summary(self) -> pandas.DataFrame:
        """The sets of factors that lack something."""
        table = self.to_frame().query("missing > 0 or thin > 0")
        table = table.sort_values("missing", ascending=False, kind="stable").head(12)
        return table if table["impossible"].any() else table.drop(columns="impossible")

    def _named(self, marked: np.ndarray) -> str:
        first, described = np.zeros_like(marked), self._record["factors"]
        first[np.flatnonzero(marked)[:_EXAMPLES]] = True
        shown = "; ".join(
            " with ".join(
                f"{f['name']}={shown_level(f['levels'][n])}"
                for f, n in zip(described, row, strict=True)
                if n >= 0
            )
            for row in self._cells().levels(first)
        )
        return shown + (
            f"; and {marked.sum() - _EXAMPLES:,} more" if marked.sum() > _EXAMPLES else ""
        )

    def _coverage(self) -> list[str]:
        order, thin, counts = self.settings["order"], self.settings["thin"], self._counts
        kinds = {1: "levels", 2: "pairs of levels", 3: "triples of levels"}
        what = f"{(counts >= 0).sum():,} {'possible ' if (counts < 0).any() else ''}"
        what += kinds.get(order, f"sets of {order} levels")
        lines = [f"Covered: all {what} occur."]
        if not self.covered:
            added, bound = (
                len(self._tensors["repair"]),
                max(r["missing"] for r in self._record["rows"]),
            )
            least = "the fewest possible" if added == bound else f"no fewer than {bound:,} would do"
            lines = [
                f"Not covered: {(counts == 0).sum():,} of the {what} never occur: "
                f"{self._named(counts == 0)}.",
                f"To cover them, add the {added:,} row{'s' * (added > 1)} of .repair ({least}).",
            ]
        tied = [f"Tied: {ties.in_words(found)}." for found in self._record["tied"]]
        lines += tied[:6] + [f".confounded has {len(tied) - 6} more."] * (len(tied) > 6)
        if (few := (counts > 0) & (counts < thin)).any():
            if few.sum() == (counts > 0).sum():
                return [*lines, f"Thin: every combination has fewer than {thin} rows."]
            lines.append(f"Thin, with fewer than {thin} rows: {self._named(few)}.")
        return lines

    def _reading(self) -> list[str]:
        """What was made of the columns."""
        described, lines = self._record["factors"], []
        if cut := [f["name"] for f in described if f["typical"]]:
            lines.append(
                f"The numbers of {brief(cut)} were cut into ranges; see bins= and categorical=."
            )
        many = [
            f
            for f in described
            if len(f["levels"]) > FEW and not any(isinstance(level, str) for level in f["levels"])
        ]
        if many and not self.covered:
            lines.append(
                f"Each number of {brief(f['name'] for f in many)} is a level. To cut measurements "
                f"into ranges, pass bins={dict.fromkeys((f['name'] for f in many[:3]), BINS)}."
            )
        if constant := [f["name"] for f in described if len(f["levels"]) == 1]:
            lines.append(f"There is only one level of {brief(constant)}.")
        if count := self._record["incomplete"]:
            lines.append(f"{count:,} rows have a missing value, and count for their other levels.")
        return lines

    def _test(self) -> list[str]:
        if "test" not in self._tensors:
            return []
        seen, new, unseen, incomplete = np.bincount(self._tensors["test"].numpy(), minlength=4)
        line = f"Of the test rows, {seen:,} occur in training, and {new:,} are new combinations "
        line += "of seen levels"
        if 0 < (lacking := self._record["test"]["lacking"]) < new:
            line += f" ({lacking:,} of them with a missing one)"
        line += f". {unseen:,} have an unseen level"
        line += f", and {incomplete:,} a missing value." if incomplete else "."
        return [line]

    def _conditions(self) -> list[str]:
        absent = [
            f"{f['name']}={level}"
            for f in self._record["factors"]
            for level, count in zip(f["levels"], f["counts"], strict=True)
            if not count
        ]
        unseen = [
            f"{r['factor']}={r['level']}" for r in self._record.get("test", {}).get("unseen", ())
        ]
        first = "That holds for the levels in this table"
        if unseen:
            first = f"That fails, since only the test has {brief(unseen)}"
        elif absent:
            first = f"That fails for {brief(absent)}, which the column declares and no row has"
        second = "That holds: the rows link all levels"
        if not self.connected:
            second = (
                "That fails: the effects of some levels cannot be told apart (the whole rows have "
                f"rank {self._record['rank']} in one-hot form, and need {self._full_rank})"
            )
        return [
            "The theorems ask for less than all pairs, but assume a model that composes as the "
            "data does.",
            f"Wiedemer et al. (2023) need each level to occur, in a context that shows it. "
            f"{first}; a table cannot tell what is shown.",
            f"Schug et al. (2024) need the levels to be connected through shared rows. {second}.",
        ]

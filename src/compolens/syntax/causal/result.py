"""The outcome of a causal test."""

from collections.abc import Iterator, Sequence
from typing import Any

from compolens.core.data.groups import in_words
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief
from compolens.stats.verdicts import DOES_NOT, VerdictResult, crossed, overall
from compolens.syntax import plots

_TABLES = ("scores", "findings", "checks")
_IN_FULL = {DOES_NOT: "does not rely on it"}
_MOVES = (
    " The erasure moves the activations by {erased:.2f} of their spread, the swap by "
    "{swapped:.2f}, and the control by {random:.2f}."
)


class CausalTest(VerdictResult):
    """What `causal_test`, `layer_sweep` or `checkpoint_sweep` found."""

    @property
    def verdict(self) -> str:
        """`"relies on it"`, `"does not"`, `"inconclusive"` or `"mixed"`, over all `findings`."""
        return overall([row["verdict"] for row in self._record["findings"]])

    @property
    def verdicts(self) -> dict[str, str]:
        """The same for each feature."""
        rows = self._record["findings"]
        return {
            feature: overall([row["verdict"] for row in rows if row["feature"] == feature])
            for feature in dict.fromkeys(row["feature"] for row in rows)
        }

    @property
    def findings(self) -> DataFrame:
        """The `verdict` and its `reason` for each `model`, `feature` and `split`.

        `effect` is the control's score less the erased score, with its 95% interval.
        """
        return frame(self._record["findings"])

    @property
    def explanation(self) -> str:
        """The findings in words, a line each."""
        lines = [
            f"{row['feature']}, {self._place(row)}on {row['split']}: "
            f"{_IN_FULL.get(row['verdict'], row['verdict'])}. "
            f"{row['reason'][0].upper()}{row['reason'][1:]}.{self._moves(row)}"
            for row in self._record["findings"]
        ]
        sizes = {
            row["split"]: in_words(row["examples"], row["groups"]) for row in self._record["scores"]
        }
        tested = "; ".join(f"{size} of {split}" for split, size in sizes.items())
        lines.append(f"Tested on {tested}.")
        if self._record["settings"]["controls"] == 1:
            lines.append("With one control, each verdict is about that one random erasure.")
        return "\n".join(lines)

    @property
    def checks(self) -> DataFrame:
        """`Scrubber.to_frame()` for every scrubber that was applied."""
        return frame(self._record["checks"])

    def at(self, point: Any) -> "CausalTest":
        """The test at one step or site of a sweep."""
        along = self._record["settings"]["along"]
        known = list(dict.fromkeys(row[along] for row in self._record["scores"] if along))
        if point not in known:
            raise ValueError(f"This result has no step or site {point!r}. It has {brief(known)}.")
        tables = {
            name: [row for row in self._record[name] if row[along] == point] for name in _TABLES
        }
        return self._build(tables | {"settings": self.settings | {"along": None}})

    def to_frame(self) -> DataFrame:
        """The table: `model`, `feature`, `condition`, `split`, `score`, `low`, `high`, `examples`.

        `model` is `"whole"` or `"subnetwork"`. `condition` is `"intact"`, which has no feature,
        `"erased"`, `"random"`, `"swapped"` for another example's value, or `"mean-ablated"` where
        that stands for chance. The 95% intervals are over `groups` of examples and, for
        `"random"`, over its draws. `moved` is how far the edit moves a token, where the tokens of
        the fit lie 1 from their mean: both as root mean squares, at the site that moves most.
        """
        return frame(self._record["scores"])

    def plot(
        self, *, ax: Axes | None = None, split: str | None = None, model: str | None = None
    ) -> Axes:
        """Plot the scores with their intervals: as bars or, for a sweep, as curves.

        Args:
            ax: Where to draw.
            split: Show only this one. A sweep shows one at a time: by default the last.
            model: Show only `"whole"` or `"subnetwork"`. A sweep by default shows the last.
        """
        table, along = self.to_frame(), self._record["settings"]["along"]
        for column, value in {"split": split, "model": model}.items():
            known = list(table[column].unique())
            if value is not None and value not in known:
                raise ValueError(f"There is no {column} {value!r}. Choose from {brief(known)}.")
            if value is not None or along:
                table = table[table[column] == (value or known[-1])]
        chance = self._record["settings"]["chance"]
        return plots.curves(table, along, chance, ax) if along else plots.bars(table, chance, ax)

    def __repr__(self) -> str:
        return f"CausalTest(verdict={self.verdict!r}, features={self.verdicts})"

    @classmethod
    def _joined(cls, sweeps: Sequence["CausalTest"]) -> "CausalTest":
        """Sweeps with the same settings, over different steps, as one."""
        tables = {name: [row for s in sweeps for row in s._record[name]] for name in _TABLES}
        return cls._build(tables | {"settings": sweeps[0].settings})

    def _summary(self) -> DataFrame:
        return crossed("erasure", ((self._label(r), r["split"], r) for r in self._record["scores"]))

    def _moves(self, finding: dict[str, Any]) -> str:
        """How far the edits behind a finding move the activations, if that was measured."""
        place = [name for name in ("step", "site", "model", "feature", "split") if name in finding]
        moved = {
            row["condition"]: row["moved"]
            for row in self._record["scores"]
            if "moved" in row and all(row[name] == finding[name] for name in place)
        }
        return _MOVES.format(**moved) if moved else ""

    def _plots(self) -> Iterator[Axes]:
        if not self._record["settings"]["along"]:
            yield self.plot()
            return
        for model, split in dict.fromkeys((r["model"], r["split"]) for r in self._record["scores"]):
            yield self.plot(split=split, model=model)

    def _label(self, row: dict[str, Any]) -> str:
        return self._place(row) + plots.state_label(row["feature"], row["condition"])

    def _place(self, row: dict[str, Any]) -> str:
        along = self._record["settings"]["along"]
        at = "" if not along else f"step {row['step']}, " if along == "step" else f"{row['site']}, "
        return f"{at}subnetwork, " if row["model"] == "subnetwork" else at

"""What `concept_test` found, and its verdict."""

from collections.abc import Mapping
from typing import Any, Self

from compolens.core.data.groups import Grouping
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.core.results.result import TableResult
from compolens.stats.estimate import Estimate, Sample, known
from compolens.stats.verdicts import (
    DOES_NOT,
    INCONCLUSIVE,
    Baseline,
    Finding,
    VerdictResult,
    clearly_above,
    crossed,
    too_few,
)

SPECIFIC, NOT_SPECIFIC = "specific", "not specific"
CONDITIONS = INTACT, SILENCED, RANDOM = ("intact", "its units silenced", "random units silenced")
WITH = "with the concept"
PARTS = (WITH, "without it")
_MIN_LEAD = 0.1


class ConceptTest(VerdictResult, TableResult):
    """Whether a concept's units matter where that concept is.

    `to_frame()` has a row for each `condition` and kind of `samples`, with the `score`, its 95%
    interval from `low` to `high`, and the number of `examples`.
    """

    @classmethod
    def _judged(
        cls,
        samples: Mapping[tuple[str, str], Sample],
        groupings: Mapping[str, Grouping],
        left_out: int,
        settings: dict[str, Any],
    ) -> Self:
        scores = {key: sample.mean() for key, sample in samples.items()}
        if not settings["score"]:  # a model agrees with itself for certain
            scores |= {(INTACT, part): known(1.0) for part in PARTS}
        sizes = {part: samples[INTACT, part].scores.shape[1] for part in PARTS}
        rows = [
            {"condition": condition, "samples": part, **score.as_score(), "examples": sizes[part]}
            for (condition, part), score in scores.items()
        ]
        chance, margin = known(settings["chance"]), settings["margin"]
        baselines = [
            Baseline(scores[INTACT, p], chance, margin, groupings[p].distinct) for p in PARTS
        ]
        finding = _judge(scores, *baselines)
        tested = " and ".join(f"{own} {part}" for part, own in groupings.items())
        tested = f"{groupings[WITH]} that have both regions" if settings["regions"] else tested
        tested += (
            f", leaving out {left_out:,} that the formulas were fitted on, or their copies"
            * (left_out > 0)
        )
        record = {"rows": rows, "settings": settings, "tested_on": tested}
        return cls._build(record | finding._asdict())

    @property
    def verdict(self) -> str:
        """`"specific"`, `"not specific"`, `"does not"` (matter) or `"inconclusive"`."""
        return self._record["verdict"]

    @property
    def explanation(self) -> str:
        """The damage beside its control, and why that gives the verdict."""
        scores = {(row["condition"], row["samples"]): row["score"] for row in self._record["rows"]}
        ours, random = (
            [scores[INTACT, part] - scores[condition, part] for part in PARTS]
            for condition in (SILENCED, RANDOM)
        )
        settings = self.settings
        measure = "the score" if settings["score"] else "agreement with the intact model"
        where = {
            "site": ("when done in its region", "in the rest of the image"),
            "output": ("in its region", "in the rest of the image"),
        }.get(settings["regions"], PARTS)
        return (
            f"Silencing the {len(settings['units'])} units of {settings['concept']} lowers "
            f"{measure} by {ours[0]:.3f} {where[0]} and {ours[1]:.3f} {where[1]}; random "
            f"units, by {random[0]:.3f} and {random[1]:.3f}. {self._record['reason']}."
        ) + (f"\nTested on {tested}." if (tested := self._record["tested_on"]) else "")

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the score under each condition, with the concept and without it."""
        ax, table = plots.row_axes(ax, CONDITIONS, row_height=0.45), self.to_frame()
        parts = {part: table[table["samples"] == part] for part in PARTS}
        entries = plots.score_bars(ax, parts, self.settings["chance"])
        if not self.settings["score"]:
            ax.set_xlabel("Agreement with the intact model, with 95% interval")
        plots.legend(ax, entries)
        return ax

    def __repr__(self) -> str:
        return f"ConceptTest(verdict={self.verdict!r}, units={len(self.settings['units'])})"

    def _summary(self) -> DataFrame:
        rows = self._record["rows"]
        return crossed("model", [(r["condition"], f"samples {r['samples']}", r) for r in rows])


def _judge(scores: Mapping[tuple[str, str], Estimate], has: Baseline, lacks: Baseline) -> Finding:
    if reason := too_few(min(has.examples, lacks.examples)):
        return Finding(INCONCLUSIVE, f"On one side, {reason}")
    if not all(clearly_above(baseline.lead, _MIN_LEAD) for baseline in (has, lacks)):
        return Finding(INCONCLUSIVE, "The intact model is not clearly above chance on both sides")
    # As shares of the lead over chance, so that an easier side does not seem to suffer more.
    ours, random = (
        [(b.intact - scores[c, p]) / b.lead for b, p in zip((has, lacks), PARTS, strict=True)]
        for c in (SILENCED, RANDOM)
    )
    if not has.clearly_hurts(scores[SILENCED, WITH]):
        if has.clearly_spares(scores[SILENCED, WITH]):
            return Finding(DOES_NOT, f"The damage is clearly under the margin of {has.margin:.0%}")
        return Finding(INCONCLUSIVE, f"That is not clearly past the margin of {has.margin:.0%}")
    if not clearly_above(ours[0], random[0]):
        return Finding(INCONCLUSIVE, "They do not clearly hurt more than random units")
    gap = ours[0] - ours[1]
    if clearly_above(gap) and clearly_above(gap, random[0] - random[1]):
        return Finding(SPECIFIC, "They hurt more with the concept, and more so than random units")
    if clearly_above(known(has.margin), gap):
        return Finding(NOT_SPECIFIC, "They matter, but hurt about as much without the concept")
    return Finding(INCONCLUSIVE, "They matter, but not clearly more with the concept than without")

"""The verdict engine: when an effect counts, when none can be seen, and how a verdict prints.

Each test lists its own verdicts. All of them decide by the same two questions: is an effect
clearly above a threshold, and is it clearly below it? If neither, nothing is claimed.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from compolens.core.data.groups import Grouping
from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.core.results.result import Result
from compolens.stats.estimate import TAIL, Estimate, known

INCONCLUSIVE, MIXED, DOES_NOT = "inconclusive", "mixed", "does not"
MIN_EXAMPLES, MIN_TO_SHOW_NO_EFFECT = 20, 30
_MOST_COLUMNS, _INTERVAL = 3, "{score:.2f} [{low:.2f}, {high:.2f}]"


class Finding(NamedTuple):
    """A verdict and its reason."""

    verdict: str
    reason: str


@dataclass(frozen=True)
class Baseline:
    """What effects on one test set are measured against.

    Attributes:
        intact: The model's accuracy with no intervention.
        chance: The accuracy of guessing.
        margin: The smallest effect that counts, as a share of the lead over chance.
        examples: The size of the test set, without repeats.
    """

    intact: Estimate
    chance: Estimate
    margin: float
    examples: int

    @property
    def lead(self) -> Estimate:
        """How far the intact model is above chance."""
        return self.intact - self.chance

    @property
    def threshold(self) -> Estimate:
        """The margin as a difference of accuracies."""
        return self.lead * self.margin

    def clearly_hurts(self, score: Estimate, *, tries: int = 1) -> bool:
        """Whether a score is clearly more than the margin below the intact model's."""
        return clearly_above(self.intact - score, self.threshold, tries=tries)

    def clearly_spares(self, score: Estimate) -> bool:
        """Whether a score is clearly less than the margin below the intact model's."""
        enough = self.examples >= MIN_TO_SHOW_NO_EFFECT
        return enough and clearly_above(self.threshold, self.intact - score)


def clearly_above(larger: Estimate, smaller: Estimate | float = 0.0, *, tries: int = 1) -> bool:
    """Whether the whole interval of their difference lies above 0.

    Where any of several comparisons would do, pass their number as `tries`. That widens the
    interval, so that the chance of a false claim stays the same (Bonferroni).
    """
    difference = larger - (smaller if isinstance(smaller, Estimate) else known(smaller))
    return difference.lower(TAIL / tries) > 0


def too_few(examples: int) -> str | None:
    """Why a test set of this size allows no verdict, if it does not."""
    if examples >= MIN_EXAMPLES:
        return None
    return f"{examples} distinct examples are too few to tell; it takes at least {MIN_EXAMPLES}"


def what_would_settle(grouping: Grouping, is_open: Callable[[int], bool]) -> str:
    """How much more test data it takes, given whether the verdict `is_open` on n times as much."""
    kind = "groups of test examples" if grouping.count < grouping.distinct else "test examples"
    for copies in (2, 3, 5, 10, 30):
        if not is_open(copies):
            return (
                f"With these scores, about {copies * grouping.count:,} {kind} would settle it, "
                f"where there are {grouping.count:,}"
            )
    return f"More {kind} would hardly settle it: the scores lie at the margin, or the seeds differ"


def require_shares(**values: float | None) -> None:
    """Refuse a threshold that is not a share. `None` stands for a default."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 <= value < 1):
            raise ValueError(f"{name} must be a share from 0 to below 1, not {value!r}.")


def overall(verdicts: Iterable[str]) -> str:
    """Their common verdict; inconclusive if any is; otherwise mixed."""
    distinct = set(verdicts)
    if INCONCLUSIVE in distinct:
        return INCONCLUSIVE
    return distinct.pop() if len(distinct) == 1 else MIXED


def crossed(corner: str, scores: Iterable[tuple[str, str, Mapping[str, Any]]]) -> DataFrame:
    """Scores with their intervals, from `(state of the model, test set, row)`.

    The test sets are the columns, unless that would be the wider table.
    """
    cells = [(state, f"on {test}", _INTERVAL.format(**row)) for state, test, row in scores]
    states, tests = ({cell[axis] for cell in cells} for axis in (0, 1))
    if len(tests) > max(len(states), _MOST_COLUMNS):
        corner, cells = "tested", [(test, state, text) for state, test, text in cells]
    rows: dict[str, dict[str, str]] = {}
    for row, column, text in cells:
        rows.setdefault(row, {corner: row})[column] = text
    return frame(list(rows.values()))


class VerdictResult(Result):
    """A result that prints as a table, whose first column names the rows, and a verdict."""

    @property
    @abstractmethod
    def verdict(self) -> str:
        """The answer, in a word or two."""

    def __str__(self) -> str:
        table = self._summary()
        text = table.set_index(table.columns[0]).rename_axis(None).to_string()
        return f"{text}\n\nVerdict: {self.verdict}\n{self._words()}"

    def _heading(self) -> str:
        return f"{super()._heading()}: {self.verdict}"

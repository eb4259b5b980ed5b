"""What all tests with a verdict share."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

INCONCLUSIVE, MIXED = "inconclusive", "mixed"


def overall(verdicts: Iterable[str]) -> str:
    """Their common verdict; inconclusive if any is; otherwise mixed."""
    distinct = set(verdicts)
    if INCONCLUSIVE in distinct:
        return INCONCLUSIVE
    return distinct.pop() if len(distinct) == 1 else MIXED


class Judged(ABC):
    """A result that prints as a table, a verdict and its reasons."""

    @property
    @abstractmethod
    def verdict(self) -> str:
        """The answer, in a word or two."""

    @property
    @abstractmethod
    def explanation(self) -> str:
        """The reasons, a line each."""

    @abstractmethod
    def _summary(self) -> "DataFrame":
        """The table as text, whose first column names the rows."""

    def __str__(self) -> str:
        table = self._summary()
        text = table.set_index(table.columns[0]).rename_axis(None).to_string()
        return f"{text}\n\nVerdict: {self.verdict}\n{self.explanation}"

    def _repr_html_(self) -> str:
        reasons = html.escape(self.explanation).replace("\n", "<br>")
        return f"<p><b>{self.verdict}</b><br>{reasons}</p>{self._summary().to_html(index=False)}"

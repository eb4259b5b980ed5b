"""What all results have in common, and how they print and display."""

import copy
import html
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import saved

_STYLE: dict[str, Any] = {"index": False, "float_format": "{:.3g}".format, "na_rep": ""}
_PRINTED_ROWS, _DISPLAYED_ROWS = 40, 30

Record = dict[str, Any]
Tensors = dict[str, Tensor]


class Result(ABC):
    """What an instrument found: a value that needs no model to be read, plotted or saved."""

    _record: Record  # plain data, with the `settings`
    _tensors: Tensors

    @property
    @abstractmethod
    def explanation(self) -> str:
        """What was found, in words."""

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that it was made with, and any `interventions` that were open."""
        return copy.deepcopy(self._record["settings"])

    @abstractmethod
    def to_frame(self) -> DataFrame:
        """Its table."""

    @abstractmethod
    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Its main plot."""

    def save(self, path: saved.PathLike) -> None:
        """Write it to a folder, replacing a result of the same kind that was saved there."""
        saved.save(path, self._saved_kind(), *self._packed())

    @classmethod
    def load(cls, path: saved.PathLike) -> Self:
        """Read it from a folder, or from the Hub as `"hf://owner/repo"`. No model is needed."""
        return cls._unpacked(*saved.load(path, cls._saved_kind()))

    @classmethod
    def _saved_kind(cls) -> str:
        return next(c.__name__ for c in cls.__mro__ if c.__module__.startswith("compolens."))

    @classmethod
    def _build(cls, record: Record, tensors: Tensors | None = None) -> Self:
        built = cls()
        built._record, built._tensors = record, tensors or {}
        return built

    def _packed(self) -> tuple[Record, Tensors]:
        """What is saved."""
        return self._record, self._tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        """The inverse of `_packed`."""
        return cls._build(record, tensors)

    def __str__(self) -> str:
        table = self._summary()
        if table.empty:
            return self._words()
        shown = table.to_string(max_rows=_PRINTED_ROWS, max_colwidth=70, **_STYLE)
        return f"{shown}\n\n{self._words()}"

    def _repr_html_(self) -> str:
        return displayed(self._heading(), self._words(), self._summary())

    def _words(self) -> str:
        """The explanation, and what had been done to the model at the time."""
        blocks = [block["description"] for block in self.settings.get("interventions", ())]
        return self.explanation + (f"\nMade with {'; '.join(blocks)}." if blocks else "")

    def _heading(self) -> str:
        return type(self).__name__

    def _summary(self) -> DataFrame:
        """The table for reading, where `to_frame()` is for working with."""
        return self.to_frame()

    def _plots(self) -> Iterator[Axes]:
        """For a report."""
        yield self.plot()


def displayed(heading: str, words: str, table: DataFrame) -> str:
    """A notebook's view. All text stays text: two dollar signs are not mathematics."""
    lines = html.escape(words).replace("\n", "<br>")
    rows = "" if table.empty else table.to_html(max_rows=_DISPLAYED_ROWS, border=0, **_STYLE)
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">'
        f"<p><strong>{html.escape(heading)}</strong><br>{lines}</p>{rows}</div>"
    )


class TableResult(Result):
    """A table, a few figures and perhaps some tensors. Its record has `rows` and `settings`."""

    def to_frame(self) -> DataFrame:
        """The table. The class describes its columns."""
        return frame(self._record["rows"])

    def _packed(self) -> tuple[Record, Tensors]:
        return {"result": self._record}, self._tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        # JSON has no NaN, so a table's gaps were saved as null.
        rows = [
            {column: math.nan if value is None else value for column, value in row.items()}
            for row in record["result"]["rows"]
        ]
        return cls._build(record["result"] | {"rows": rows}, tensors)

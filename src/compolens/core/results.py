"""A result that is a table, a few figures beside it, and perhaps some tensors."""

import copy
import html
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from compolens.core import saved
from compolens.core.tables import frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_SHOWN_ROWS = 40


class Result(ABC):
    """Saves, loads and displays itself. Its record has `rows` and `settings`."""

    _record: dict[str, Any]
    _tensors: dict[str, Tensor]

    @classmethod
    def _build(cls, record: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> Self:
        built = cls()
        built._record, built._tensors = record, tensors or {}
        return built

    @property
    @abstractmethod
    def explanation(self) -> str:
        """What was found, in words."""

    @abstractmethod
    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot it."""

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that it was made with."""
        return copy.deepcopy(self._record["settings"])

    def to_frame(self) -> "DataFrame":
        """The table. The class describes its columns."""
        return frame(self._record["rows"])

    def save(self, path: saved.PathLike) -> None:
        """Write it to a folder, replacing a result that was saved there before."""
        saved.save(path, type(self).__name__, {"result": self._record}, self._tensors)

    @classmethod
    def load(cls, path: saved.PathLike) -> Self:
        """Read it from a folder or a Hugging Face repo id. No model is needed."""
        record, tensors = saved.load(path, cls.__name__)
        return cls._build(_with_nan(record["result"]), tensors)

    def __str__(self) -> str:
        return f"{self.to_frame().to_string(**_style())}\n\n{self.explanation}"

    def _repr_html_(self) -> str:
        words = html.escape(self.explanation).replace("\n", "<br>")
        return f"<p>{words}</p>{self.to_frame().to_html(**_style())}"


def _style() -> dict[str, Any]:
    return {"index": False, "float_format": "{:.3g}".format, "max_rows": _SHOWN_ROWS}


def _with_nan(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so a table's gaps were saved as null."""
    rows = [{k: float("nan") if v is None else v for k, v in r.items()} for r in record["rows"]]
    return record | {"rows": rows}

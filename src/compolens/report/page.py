"""One self-contained HTML page: text, tables and figures, with nothing to fetch."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jinja2

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True)
class Table:
    """Rows of text under a caption."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    kind = "table"

    @classmethod
    def of(cls, frame: "DataFrame", caption: str) -> "Table":
        """A DataFrame, with its numbers rounded for reading."""
        cells = [[cell(value) for value in row] for row in frame.itertuples(index=False)]
        return cls(caption, [str(name).replace("_", " ") for name in frame.columns], cells)


@dataclass(frozen=True)
class Figure:
    """A PNG image, in base 64, under a caption."""

    caption: str
    png: str
    kind = "figure"

    @classmethod
    def of(cls, ax: "Axes", caption: str) -> "Figure":
        """A picture of the figure that these axes belong to, which is then closed."""
        from matplotlib import pyplot

        figure, buffer = ax.get_figure(root=True), io.BytesIO()
        assert figure is not None
        figure.savefig(buffer, format="png", dpi=150)
        pyplot.close(figure)
        return cls(caption, base64.b64encode(buffer.getvalue()).decode())


@dataclass(frozen=True)
class Section:
    """A heading, a verdict if there is one, and paragraphs, tables and figures in order."""

    title: str
    parts: Sequence[object]
    verdict: str | None = None


def render(title: str, lead: str, sections: Sequence[Section]) -> str:
    """The page. All text is escaped."""
    loader = jinja2.PackageLoader("compolens.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(title=title, lead=lead, sections=sections)


def cell(value: object) -> str:
    """A value as text for reading."""
    if isinstance(value, float):
        return "" if value != value else f"{value:.3g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)

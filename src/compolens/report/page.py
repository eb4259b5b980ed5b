"""One self-contained HTML page: text, tables and figures, with nothing to fetch."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jinja2

from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import saved

MAX_ROWS = 20_000


@dataclass(frozen=True)
class Note:
    """A line in small print."""

    caption: str
    kind = "note"


@dataclass(frozen=True)
class Table:
    """Rows of text under a caption."""

    caption: str
    header: list[str]
    rows: list[Any]
    kind = "table"

    @classmethod
    def of(cls, frame: DataFrame, caption: str) -> "Table":
        """A DataFrame, with its numbers rounded for reading."""
        if len(frame) > MAX_ROWS:
            caption += f" The first {MAX_ROWS:,} of {len(frame):,} rows."
        cells = [list(map(cell, row)) for row in frame[:MAX_ROWS].itertuples(index=False)]
        return cls(caption, [str(name).replace("_", " ") for name in frame.columns], cells)


@dataclass(frozen=True)
class Figure:
    """A PNG image, in base 64, under a caption. `width` is in CSS pixels."""

    caption: str
    png: str
    width: int
    kind = "figure"

    @classmethod
    def of(cls, ax: Axes, caption: str) -> "Figure":
        """A picture of the figure that these axes belong to, which is then closed."""
        from matplotlib import pyplot

        figure, buffer = cast(Any, ax.figure.figure), io.BytesIO()
        figure.savefig(buffer, format="png", dpi=150)
        pyplot.close(figure)
        png = base64.b64encode(buffer.getvalue()).decode()
        return cls(caption, png, round(100 * figure.get_figwidth()))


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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    parts = (part for section in sections for part in section.parts)
    colors = next((part.colors for part in parts if hasattr(part, "colors")), None)
    template = environment.get_template("page.html")
    return template.render(title=title, lead=lead, sections=sections, colors=colors)


def write(path: saved.PathLike, page: str) -> None:
    """Write a page, and any folders above it."""
    if (file := Path(path).expanduser()).is_dir():
        raise IsADirectoryError(f"{file} is a folder. Name a file, such as {file / 'report.html'}.")
    old = file.read_text("utf-8", "replace") if file.is_file() else ""
    ours = old.startswith("<!doctype html>") and "compolens" in old
    if old and not (ours or old.startswith(page.partition("<title>")[0])):
        raise FileExistsError(f"{file} is not a report of compolens. Choose another name.")
    file.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(file, page)


def cell(value: object) -> str:
    """A value as text for reading."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)

"""A circuit's drawing as a part of a report, in which a click on a node shows its edges."""

import io
import re
from dataclasses import dataclass
from typing import Any, cast

from compolens.core.lazy_types import DataFrame
from compolens.report.page import cell
from compolens.subnetworks.edges import drawing


@dataclass(frozen=True)
class Circuit:
    """A drawing in SVG, and a row for each edge in it. Both hold only names of our own."""

    svg: str
    width: int
    rows: list[dict[str, str]]
    caption = "Click a node to see its edges. Click it again, or beside it, to see all."
    kind = "circuit"

    @classmethod
    def of(cls, edges: DataFrame) -> "Circuit":
        """From the table of `Subnetwork.units`."""
        from matplotlib import pyplot, rc_context

        figure, buffer = cast(Any, drawing.circuit(edges, None).figure), io.StringIO()
        with rc_context({"svg.fonttype": "path"}):
            blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(buffer, format="svg", metadata=blank)
        pyplot.close(figure)
        svg = "<svg" + buffer.getvalue().partition("<svg")[2]
        svg = re.sub(r' xmlns\S*="[^"]*"|<style.*?</style>', "", svg, flags=re.S)
        # Ids would repeat on a page with two circuits.
        svg = re.sub(r'<g id="(edge|node)-', r'<g data-\1="', svg)
        rows = [
            {column: cell(value) for column, value in row.items()}
            for row in drawing.drawn(edges).to_dict("records")
        ]
        return cls(re.sub(r'<g id="[^"]*"', "<g", svg), round(110 * figure.get_figwidth()), rows)

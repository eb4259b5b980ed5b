"""What the path test found."""

import math

from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import plots
from compolens.core.results.result import TableResult
from compolens.stats.verdicts import VerdictResult
from compolens.subnetworks.paths.verdict import ALL, CONTROLS


class PathTest(VerdictResult, TableResult):
    """What `path_test` found.

    `to_frame()` has a row for each `condition`. Its `effect` is how far the metric falls, with a
    95% interval from `low` to `high`, and its `share` is of the effect of all paths.

    - `all paths`: the senders take their counterfactual values.
    - `through the receivers`: only the receivers get that change.
    - `around the receivers`: all others get it, and the receivers are held as they were.
    - `random senders` through the same receivers, and the same senders through `random receivers`.
    """

    @property
    def verdict(self) -> str:
        """`"acts through"`, `"counteracted"`, `"does not"` or `"inconclusive"`."""
        return self._record["verdict"]

    @property
    def explanation(self) -> str:
        """Which paths were tested, and what they carry."""
        record, settings = self._record, self._record["settings"]
        ends = (settings[end]["description"] for end in ("senders", "receivers"))
        return (
            f"From {' to '.join(ends)}.\n{record['reason']}\n"
            f"The metric ({settings['metric']}) is {record['intact']:.3g} on the prompts and "
            f"{record['counterfactual']:.3g} on their counterfactuals. Tested on "
            f"{record['tested_on']}."
        )

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each condition's effect with its interval, beside the margin."""
        table = self.to_frame().set_index("condition")
        ax, effect = plots.row_axes(ax, list(table.index), row_height=0.3), table["effect"]
        bars = ax.barh(
            range(len(table)),
            effect,
            xerr=[effect - table["low"], table["high"] - effect],
            color=[plots.PALE if name in CONTROLS else plots.color(0) for name in table.index],
            error_kw={"linewidth": 1, "ecolor": "black"},
        )
        ax.axvline(0, color=plots.NEUTRAL, linewidth=0.8)
        margin = ax.axvline(self.settings["margin"] * effect[ALL], c=plots.NEUTRAL, ls="--", lw=1)
        ax.set_xlabel("Fall of the metric when patched, with 95% interval")
        plots.legend(ax, {"senders": bars[0], "controls": bars[-1], "margin": margin})
        return ax

    def __repr__(self) -> str:
        return f"PathTest({self.verdict}, share={self._record['rows'][1]['share']:.2f})"

    def _summary(self) -> DataFrame:
        whole = abs(self._record["rows"][0]["effect"]) or 1
        digits = min(max(2, 2 - math.floor(math.log10(whole))), 6)
        rows = [
            (
                row["condition"],
                "{effect:z.{0}f} [{low:z.{0}f}, {high:z.{0}f}]".format(digits, **row),
                "" if math.isnan(row["share"]) else f"{row['share']:z.0%}",
            )
            for row in self._record["rows"]
        ]
        return frame(rows, ["patched", "effect", "share"])

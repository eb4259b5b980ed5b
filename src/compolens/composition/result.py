"""What the composition test found."""

from collections.abc import Iterator
from typing import Any

import torch
from scipy.linalg import helmert

from compolens.composition import plots, words
from compolens.composition.parts import Part
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief
from compolens.core.results.result import TableResult
from compolens.stats.verdicts import VerdictResult
from compolens.units.positions import restored_positions


class CompositionTest(VerdictResult, TableResult):
    """What `composition_test` found.

    `to_frame()` has a row for each `site`, with the share of the cases that come out right:

    - `recombined`, with its 95% interval from `low` to `high`, and each factor `alone`.
    - `whole`, when all of the activation is swapped. It shows whether the answer is there at all.
    - `control`, the best of `random` directions, `shuffled` levels and, under a fitted readout,
      an `untrained` copy.

    `interaction` is the share of the variance between combinations that no sum of parts explains.
    `distance` is that of recombined activations from the nearest real one, where real ones have 1.
    """

    @property
    def verdict(self) -> str:
        """`"additive"`, `"combined"`, `"joint"` or `"inconclusive"`."""
        return self._record["verdict"]

    @property
    def explanation(self) -> str:
        """Where each part arrives, where they can be recombined, and what that does not show."""
        return "\n".join(words.sentences(self._record))

    @property
    def site(self) -> str:
        """The first site at which recombining works, or else the one at which it does best."""
        best = self.to_frame().set_index("site")["recombined"].fillna(0)[::-1].idxmax()
        return next(iter(self._record["working"]), best)

    def combinations(self, *, site: str | None = None) -> DataFrame:
        """A row for each combination, with the model's `accuracy` beside the `recombined` one.

        Where the model is mostly wrong, `failure` says why: `"not extracted"`, `"not combined"` or
        `"inconclusive"`.

        Args:
            site: Where to recombine; by default at `site`.
        """
        number, record = self._number(site), self._record
        names = record["settings"]["factors"]
        levels = [
            [own[n] for own, n in zip(record["levels"], row["levels"], strict=True)]
            for row in record["combinations"]
        ]
        columns = ["answer", "examples", "accuracy", "cases", "recombined", "failure"]
        rows = [
            [*own, *(row[c][number] if c == "recombined" else row[c] for c in columns)]
            for own, row in zip(levels, record["combinations"], strict=True)
        ]
        names = [f"{name} (factor)" if name in columns else name for name in names]
        return frame(rows, [*names, *columns]).astype({"accuracy": float, "recombined": float})

    def parts(self, *, site: str | None = None) -> dict[str, Part]:
        """Each factor's directions at a site, fitted on all examples that the model gets right.

        Args:
            site: By default `site`.
        """
        n, record, tensors = self._number(site), self._record, self._tensors
        shape, parts = tuple(record["shapes"][n]), {}
        place = {"site": (site := record["settings"]["sites"][n]), "where": record["where"]}
        if site not in record["at_output"]:
            place["positions"] = restored_positions(record["settings"]["positions"])
        for f, name in enumerate(record["settings"]["factors"]):
            own = record["levels"][f]
            levels = dict(zip(own, torch.from_numpy(helmert(len(own)).T).float(), strict=True))
            axes: Any = {
                "readout": tensors[f"{n}/{f}/read"],
                "directions": tensors[f"{n}/{f}/write"],
            }
            parts[name] = Part(
                factor=name, shape=shape, mean=tensors[f"{n}/mean"], levels=levels, **axes, **place
            )
        return parts

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each part alone, all together and the controls, site by site."""
        return plots.by_site(self.to_frame(), self._record["labels"], ax)

    def plot_combinations(self, *, site: str | None = None, ax: Axes | None = None) -> Axes:
        """Plot the grid, with the model's own accuracy beside the recombined one."""
        label = self._record["labels"][self._number(site)]
        return plots.grid(self.combinations(site=site), self._record["levels"], label, ax)

    def __repr__(self) -> str:
        return f"CompositionTest({self.verdict}, factors={self.settings['factors']})"

    def _number(self, site: str | None) -> int:
        if (site := site or self.site) not in (sites := self._record["settings"]["sites"]):
            raise ValueError(f"{site!r} was not tested. The sites are {brief(sites)}.")
        return sites.index(site)

    def _summary(self) -> DataFrame:
        table = self.to_frame()
        interval: Any = "{:.2f} [{:.2f}, {:.2f}]".format
        shown = table[[*table.filter(like=" alone"), "recombined", "control", "whole"]]
        shown = shown.map("{:.2f}".format)
        shown["recombined"] = list(map(interval, table["recombined"], table["low"], table["high"]))
        shown.insert(0, "site", self._record["labels"])
        return shown.replace(r"^nan.*", "", regex=True)

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        yield self.plot_combinations()

"""The explanations of several sites."""

from collections.abc import Iterator, Mapping
from typing import Self

from compolens.core import names
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import Record, Result, Tensors
from compolens.neurons.results import plots
from compolens.neurons.results.explanations import Explanations
from compolens.stats.permutation import FALSE_DISCOVERY_RATE


class SiteExplanations(Result, Mapping[str, Explanations]):
    """What `explain_neurons(sites=...)` found: `found[site]` is that site's `Explanations`."""

    _sites: dict[str, Explanations]

    @classmethod
    def _of(cls, sites: Mapping[str, Explanations]) -> Self:
        settings = next(iter(sites.values())).settings
        own = ("site", "grid", "site_units", "unit_shape", "dictionary")
        settings = {key: value for key, value in settings.items() if key not in own}
        built = cls._build({"settings": settings | {"sites": list(sites)}})
        built._sites = dict(sites)
        return built

    @property
    def explanation(self) -> str:
        """What was found at each site."""
        return "\n".join(f"{site}: {found.explanation}" for site, found in self.items())

    def to_frame(self) -> DataFrame:
        """The rows of each site's `to_frame()`, with the `site` first."""
        return _stacked({site: found.to_frame() for site, found in self.items()})

    def by_kind(self) -> DataFrame:
        """Each site's `Explanations.by_kind()`, with the `site` first."""
        return _stacked({site: found.by_kind() for site, found in self.items()})

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each site's units that beat chance, by the kind of concept that explains them."""
        return plots.kinds_by_site(self.by_kind(), list(self), bool(self.settings["held_out"]), ax)

    def __getitem__(self, site: str) -> Explanations:
        if site not in self._sites:
            raise KeyError(f"{site!r} was not explained. The sites are {names.brief(self._sites)}.")
        return self._sites[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        return f"SiteExplanations({len(self)} sites, {sum(map(len, self.values()))} units)"

    def _summary(self) -> DataFrame:
        rows = []
        for site, found in self.items():
            table = found.to_frame()
            row = {"site": site, "units": len(table)}
            if self.settings["held_out"]:
                row["beat_chance"] = (table["q_value"] <= FALSE_DISCOVERY_RATE).sum()
            means = table[["iou", "shuffled_iou", "held_out_iou", "chance_iou"]].mean()
            rows.append(row | means.dropna().to_dict())
        return frame(rows)

    def _packed(self) -> tuple[Record, Tensors]:
        parts = [found._packed() for found in self.values()]
        tensors = {f"{n}/{key}": t for n, part in enumerate(parts) for key, t in part[1].items()}
        return {"sites": [record for record, _ in parts]}, tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        sites = {}
        for index, own in enumerate(record["sites"]):
            keys = [key for key in tensors if key.startswith(f"{index}/")]
            kept = {key.partition("/")[2]: tensors[key] for key in keys}
            sites[own["settings"]["site"]] = Explanations._unpacked(own, kept)
        return cls._of(sites)


def _stacked(tables: Mapping[str, DataFrame]) -> DataFrame:
    import pandas

    return pandas.concat(tables, names=["site"]).reset_index("site").reset_index(drop=True)

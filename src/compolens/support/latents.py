"""Does each component cover its test range? After Wiedemer et al. (2023), arXiv 2307.05596."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from compolens.core.checks import require_integer, warn
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief, percent
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import numpy_generator
from compolens.support import factors, lookalikes, plots
from compolens.support.factors import Components, Factor
from compolens.support.gaps import MAX_GAPS, Gap, Search, between

_COLUMNS = ["gap", "component", "dimension", "interval", "low", "high", "share"]
_BINS, _PLOTTED_SAMPLES, _PRINTED_GAPS = 200, 2000, 6
_TAIL = 0.02  # of the samples


def check_latent_support(
    latents: Any,
    *,
    test: Any = None,
    components: Components | None = None,
    categorical: Sequence[Any] = (),
    seed: int = 0,
    progress: bool = True,
) -> "LatentSupport":
    """Look for values of one component that the test has and the training set lacks.

    Args:
        latents: The training set's `[sample, component, dimension]`, or a DataFrame of factors.
        test: A sample of the test distribution, in the same form. By default, the whole box that
            `latents` spans.
        components: Groups a DataFrame's columns, as in `{"sprite": ["x", "y", "shape"]}`. Any
            other column is a component of its own.
        categorical: Numeric columns to treat as categories; in an array, pairs `(component,
            dimension)`. Text, categories and booleans always are. A factor of integers need only
            cover the integers.
        seed: Fixes the points that are drawn from the box, where there is no `test`.
        progress: Whether to show a bar.

    Examples:
        >>> report = cl.check_latent_support(train_latents, test=test_latents)
    """
    require_integer("seed", seed, minimum=0)
    rng = numpy_generator(seed, "latent support")
    categorical, grouped = factors.as_columns(categorical), factors.as_components(components)
    found = factors.read(latents, test, grouped, categorical, rng)
    settings: dict[str, Any] = {"test": test is not None, "seed": seed}
    settings["components"] = {name: list(map(str, keys)) for name, keys in grouped.items()}
    settings["categorical"] = list(map(str, categorical))
    record: dict[str, Any] = {key: [] for key in ("rows", "resolution", "factors", "unjudged")}
    record |= {"uncovered": {}, "settings": settings}
    tensors, count, in_tails = {}, 0, 0
    for name, own in tqdm(found.items(), "Searching", leave=False, disable=not progress):
        search = Search(own, len(found), rng)
        if not search.resolutions and not search.gaps:
            record["unjudged"].append(name)
        gaps = [gap for gap in search.gaps if test is not None or not _in_tail(own, gap)]
        in_tails += len(search.gaps) - len(gaps)
        inside = [np.all([between(own[d].test, g.box[d]) for d in g.box], 0) for g in gaps]
        record["uncovered"][name] = float(np.any(inside, 0).mean())
        for size, (width, share) in search.resolutions.items():
            row = {"component": name, "dimensions": size, "width": width, "share": share}
            record["resolution"].append(row)
        for gap in gaps:
            for d, interval in gap.box.items():
                row = {"gap": count, "component": name, **_interval_columns(own[d], interval)}
                record["rows"].append(row | {"share": gap.share})
            tensors[f"dots/{count}"], count = _nearby_samples(own, gap, rng), count + 1
        for factor in own:
            tensors[f"counts/{len(record['factors'])}"], described = _histogram(factor)
            record["factors"].append({"component": name, **described})
    if record["unjudged"] and not count:
        raise ValueError(
            f"There are too few samples to detect a gap in component {brief(record['unjudged'])}. "
            "Pass a few hundred at least, in latents and in test."
        )
    if in_tails and not count:
        raise ValueError(
            "The samples thin out towards the ends of their ranges, as normal ones do, and the "
            "only gaps found lie there. Whether those matter depends on the test: pass test=."
        )
    if tied := lookalikes.tied_levels(found):
        record["tied"] = tied
        warn(tied)
    return LatentSupport._build(record, {k: torch.from_numpy(v) for k, v in tensors.items()})


class LatentSupport(TableResult):
    """What `check_latent_support` found.

    `to_frame()` has a row for each `dimension` of each `gap`: its `component`, the `interval` from
    `low` to `high` or the missing level, and the `share` of the test that lies in the whole gap.
    """

    @property
    def compositional(self) -> bool:
        """Whether no component has a gap, down to the `resolution`."""
        return not self._record["rows"]

    @property
    def uncovered(self) -> dict[str, float]:
        """For each component, the share of the test that lies in its gaps."""
        return dict(self._record["uncovered"])

    @property
    def resolution(self) -> DataFrame:
        """The smallest gap that can be detected, by `component` and number of `dimensions`.

        It spans `width` of each dimension's range, and holds about `share` of the test points.
        """
        return frame(self._record["resolution"], ["component", "dimensions", "width", "share"])

    @property
    def explanation(self) -> str:
        """The gaps, and how fine a gap could have been missed."""
        against = "the test sample"
        if not self.settings["test"]:
            against = "the whole box that the sample spans. Values outside it were not checked"
        verdict = "Compositional: no gap" if self.compositional else "Not compositional: gaps"
        first = f"{verdict} found when compared with {against}."
        lines = [first, *self._gaps(), self._record.get("tied"), *self._limits()]
        return "\n".join(filter(None, lines))

    def to_frame(self) -> DataFrame:
        """The gaps. The class describes the columns."""
        return frame(self._record["rows"], _COLUMNS)

    def plot(self, *, ax: Axes | None = None, gap: int | None = None) -> Axes:
        """Plot where each factor has samples, and the gaps; or one gap, among the samples."""
        table, described = self.to_frame(), self._record["factors"]
        if gap is None:
            counts = [self._tensors[f"counts/{i}"].numpy() for i in range(len(described))]
            return plots.coverage(described, counts, table, ax)
        if f"dots/{gap}" not in self._tensors:
            raise ValueError(f"There is no gap {gap!r}. See the column 'gap' of to_frame().")
        dots = self._tensors[f"dots/{gap}"].numpy()
        return plots.one_gap(described, dots, table[table["gap"] == gap], ax)

    def __repr__(self) -> str:
        count = len({row["gap"] for row in self._record["rows"]})
        return f"LatentSupport(compositional={self.compositional}, gaps={count})"

    def _summary(self) -> DataFrame:
        return self.to_frame().drop(columns=["low", "high"])

    def _gaps(self) -> list[str]:
        table, lines = self.to_frame().sort_values("share", ascending=False, kind="stable"), []
        for _, rows in table.groupby("gap", sort=False):
            sides = " and ".join(f"{r.dimension} in {r.interval}" for r in rows.itertuples())
            first = rows.iloc[0]
            lines.append(
                f"Component {first.component} has no sample with dimension {sides}: "
                f"{percent(first.share)} of the test."
            )
        if len(lines) > _PRINTED_GAPS:
            lines[_PRINTED_GAPS:] = [f"to_frame() has {len(lines) - _PRINTED_GAPS} more."]
        if (table.groupby("component")["gap"].nunique() == MAX_GAPS).any():
            lines.append(f"The search stops at {MAX_GAPS} gaps in a component.")
        return lines

    def _limits(self) -> list[str]:
        table, lines = self.resolution, []
        if len(table) and not table["width"].any():
            lines.append(
                "Levels, and their combinations within a component, were compared as sets."
            )
        elif len(table):
            alone = table.query("dimensions == 1")["width"].max()
            most = table.drop_duplicates("component", keep="last").query("dimensions > 1")
            lines.append(f"Gaps are detected down to {percent(alone)} of a dimension's range")
            if len(most):
                worst = most.sort_values("width").iloc[-1]
                lines[0] += f", or {worst.width:.0%} of each of {worst.dimensions} ranges"
            lines[0] += f", if they hold {percent(table['share'].max())} of the test."
        sizes = frame(self._record["factors"]).groupby("component", sort=False).size()
        depths = table.groupby("component")["dimensions"].max().reindex(sizes.index, fill_value=0)
        if len(short := sizes.index[depths < sizes]):
            lines.append(
                f"Component {brief(short)} was checked in only {depths[short].min()} dimensions at "
                "a time: more would take more samples, or too long."
            )
        return [*lines, "check_sufficient_support tests the second condition, on the composition."]


def _in_tail(own: list[Factor], gap: Gap) -> bool:
    """Whether few samples would lie there in any case."""
    return math.prod(own[d].tail_share(*ends) for d, ends in gap.box.items()) < _TAIL


def _interval_columns(factor: Factor, interval: tuple[float, float]) -> dict[str, Any]:
    low, high = map(float, interval)
    if factor.levels:
        level = factor.levels[round(low + 0.5)]
        return {"dimension": factor.name, "interval": f"{{{level}}}", "low": None, "high": None}
    # A gap is open towards the training samples, and closed where the test ends.
    first, last = float(factor.test.min()), float(factor.test.max())
    left, right = "[" if low < first else "(", "]" if high > last else ")"
    low, high = max(low, first), min(high, last)
    digits = max(3, 2 + int(np.log10(1 + max(abs(low), abs(high)) / (high - low or np.inf))))
    text = f"{left}{low:.{digits}g}, {high:.{digits}g}{right}"
    return {"dimension": factor.name, "interval": text, "low": low, "high": high}


def _nearby_samples(own: list[Factor], gap: Gap, rng: np.random.Generator) -> np.ndarray:
    """The first two coordinates of samples that lie within the gap in its other dimensions."""
    rows = rng.integers(len(own[0].train), size=16 * _PLOTTED_SAMPLES)
    for d in list(gap.box)[2:]:
        rows = rows[between(own[d].train[rows], gap.box[d])]
    return np.stack([own[d].train[rows[:_PLOTTED_SAMPLES]] for d in list(gap.box)[:2]])


def _histogram(factor: Factor) -> tuple[np.ndarray, dict[str, Any]]:
    """A factor's histogram, and the facts that label its plot."""
    low, high = (f(np.append(factor.train, factor.test)) for f in (np.min, np.max))
    low, high = (0, len(factor.levels) - 1) if factor.levels else (float(low), float(high))
    half = 0.5 if factor.integer or low == high else 0
    bins = int(min(_BINS, high - low + 1 if half else len(factor.train) / 20 + 1))
    counts = np.histogram(factor.train, bins, (low - half, high + half))[0]
    record = {"name": factor.name, "low": low - half, "high": high + half}
    return counts, record | {"levels": factor.levels}

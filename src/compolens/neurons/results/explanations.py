"""What a search found, and the analyses of it."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results import saved
from compolens.core.results.result import Result
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.concepts.source import kind_of
from compolens.neurons.formula import Formula
from compolens.neurons.results import firing, plots, summary
from compolens.neurons.results.power import Power
from compolens.neurons.views.plot import unit_figure
from compolens.neurons.views.stored import SHOWN
from compolens.neurons.views.viewer import Viewer
from compolens.stats.permutation import FALSE_DISCOVERY_RATE
from compolens.units.dictionaries.known_features import explained

# Saved as their index: add new ones at the end.
STATUSES = ("explained", "dead", "saturated", "always on", "rare", "no concept", "inhibited")
SCORES = ("iou", "held_out_iou", "shuffled_iou")


class Explanations(Result):
    """A formula for each unit, with its scores and controls."""

    # The record has the `formulas`, by unit and length.

    @property
    def held_out(self) -> Bool[Tensor, " sample"]:
        """Which samples were kept out of the fit of the formulas."""
        return self._tensors["held_out"].clone()

    @property
    def summary(self) -> str:
        """Another name for `explanation`."""
        return self.explanation

    @property
    def explanation(self) -> str:
        """How many units beat chance, and the mean scores."""
        words = summary.scores(self.to_frame(), self._power.evidence() if self._tested else None)
        if self._record["settings"].get("masks_as_given"):
            words += " The masks were taken as given, so they must have the crop of the images."
        return words

    def formula(self, unit: int, *, length: int | None = None) -> Formula | None:
        """A unit's formula: the one that is shown and tested. `None` if it is not explained.

        Args:
            unit: The unit's number at its site.
            length: Instead, the best fitting one of at most this length, which is not tested.
        """
        row = self._row(unit)
        if length is not None:
            require_integer("length", length, minimum=1, maximum=self._record["settings"]["length"])
        texts = self._record["formulas"][row]
        return texts and Formula.parse(texts[(length or self._numbers["length"][row]) - 1])

    def short_formula(self, unit: int) -> Formula | None:
        """Another name for `formula(unit)`."""
        return self.formula(unit)

    def units(self, concept: names.Patterns) -> list[int]:
        """The units whose formula names a concept, where both it and that concept beat chance.

        A concept under `NOT` or `XOR` does not count.

        Args:
            concept: A name, a glob or a list of them.
        """
        named, wanted = self._named, names.as_list(concept)
        known = named["concept"].unique().tolist()
        chosen = {name for pattern in wanted for name in names.matching(known, pattern)}
        return sorted(set(named["unit"][named["concept"].isin(chosen)].tolist()))

    def fires(self, unit: int) -> Bool[Tensor, " sample"]:
        """The samples in which a unit is active anywhere, before any upsampling."""
        bits = self._tensors["fires"][self._row(unit)]
        return saved.unpack(bits, self._tensors["held_out"].shape)

    def to_frame(self) -> DataFrame:
        """A row for each `unit`, with its `formula` as text.

        | Column | Meaning |
        |---|---|
        | `iou` | on the fit samples |
        | `shuffled_iou` | what the same search reaches on them with shuffled concepts |
        | `held_out_iou` | cross-fitted: on each sample, as far as a search without it agrees |
        | `chance_iou` | the IoU that is expected when the samples are permuted |
        | `p_value`, `q_value` | of this formula; `q_value` is corrected for many units |
        | `status` | `explained`, or why the unit has no formula and NaN scores |
        | `threshold`, `active` | the value above which it is active, and how often that is |
        | `testable` | false if the unit or its formula is in too few samples to beat chance |
        | `short_formula`, `short_held_out_iou` | other names for `formula` and `held_out_iou` |
        """
        numbers = self._numbers
        scores = {
            name: numbers[name][np.arange(len(self)), numbers["length"] - 1] for name in SCORES
        }
        return frame(
            {"unit": numbers["unit"], "formula": self._formulas}
            | scores
            | {name: numbers[name] for name in ("p_value", "q_value", "chance_iou")}
            | {"status": np.array(STATUSES)[numbers["status"]]}
            | {name: numbers[name] for name in ("threshold", "active")}
            | {"short_formula": self._formulas, "short_held_out_iou": scores["held_out_iou"]}
            | {"testable": ~np.isnan(numbers["q_value"]) & ~self._power.untestable}
        )

    def by_length(self) -> DataFrame:
        """Each explained unit's best `formula` at each maximum `length`, with its three IoUs."""
        numbers = self._numbers
        rows = [
            (numbers["unit"][row], level + 1, text, *(numbers[name][row, level] for name in SCORES))
            for row, texts in enumerate(self._record["formulas"])
            for level, text in enumerate(texts or ())
        ]
        return frame(rows, ["unit", "length", "formula", *SCORES])

    def by_concept(self) -> DataFrame:
        """Each `concept`, its `kind`, and how many `units` it has: `len(found.units(concept))`."""
        counts = self._named.groupby(["concept", "kind"]).size().rename("units").reset_index()
        return counts.sort_values("units", ascending=False, kind="stable", ignore_index=True)

    def by_kind(self) -> DataFrame:
        """For each `kind` of concept, how many `units` beat chance with such a best concept."""
        counts = Counter(self._named.drop_duplicates("unit")["kind"])
        return frame(counts.most_common(), ["kind", "units"])

    def top_samples(self, *, samples: Any = None) -> DataFrame:
        """For each `unit`, up to 8 samples in which it is most active, and where.

        `position` counts along a sentence's tokens, or row by row through `settings["grid"]`.

        Args:
            samples: Text as in `plot_unit`, to add each sample's `text` and the `token` there.
        """
        numbers = self._numbers
        rows, ranks = np.nonzero(numbers["top_samples"] >= 0)
        found = {
            name: numbers[f"top_{name}s"][rows, ranks] for name in ("sample", "position", "value")
        }
        table = frame({"unit": numbers["unit"][rows]} | found)
        if samples is None:
            return table
        if not (viewer := self._viewer(samples)).shows_text:
            raise TypeError("samples must be text here. To see images, use plot_unit.")
        places = table["sample"].tolist(), table["position"].tolist()
        texts = {sample: viewer.text(sample) for sample in set(places[0])}
        return table.assign(
            token=list(map(viewer.token_at, *places)), text=table["sample"].map(texts)
        )

    def uniqueness(self) -> DataFrame:
        """At each `length`, each `formula` and how many `units` have it or a logical equivalent."""
        rows = []
        for level in range(self._record["settings"]["length"]):
            counts = Counter(
                Formula.parse(texts[level]) for texts in self._record["formulas"] if texts
            )
            rows += [(level + 1, str(formula), count) for formula, count in counts.most_common()]
        return frame(rows, ["length", "formula", "units"])

    def accuracy_when_firing(self, correct: Any) -> DataFrame:
        """The model's `accuracy` on the `samples` where each explained unit fires, beside its IoU.

        IoU tends to follow the `firing_rate`, so see `accuracy_correlation` before relating them.

        Args:
            correct: For each sample, whether the model is right; NaN if it has no label.
        """
        return firing.accuracies(self._explained(), self.fires, len(self.held_out), correct)

    def accuracy_correlation(self, correct: Any) -> DataFrame:
        """Over units, Pearson's `correlation` of each `score` with `accuracy_when_firing`.

        The rows `shuffled_iou` and `firing_rate` are controls. `firing_rate_fixed` is the partial
        correlation, once a smooth curve in the firing rate is taken out of both sides.
        """
        return firing.correlations(self.accuracy_when_firing(correct))

    def class_drivers(self, weights: Float[Tensor, " unit"], *, top: int = 10) -> DataFrame:
        """The units with the largest `weight` toward a class, then those most against it.

        Args:
            weights: From each of the site's units to the class, such as `model.fc.weight[207]`.
                They mean this only at the site that the last linear layer reads.
            top: How many units of each sign.
        """
        require_integer("top", top, minimum=1)
        values, count = as_numpy(weights), self._record["settings"]["site_units"]
        if values.shape != (count,):
            raise ValueError(
                f"weights needs one number for each of the site's {count} units, but has shape "
                f"{values.shape}. Pass the class's row of the last layer: model.fc.weight[index]."
            )
        table = self.to_frame()[["unit", "formula", "iou", "held_out_iou", "q_value"]]
        table.insert(1, "weight", values[table["unit"]])
        table = table.sort_values("weight", ascending=False, kind="stable", ignore_index=True)
        place, weight = table.index, table["weight"]
        chosen = ((place < top) & (weight > 0)) | ((place >= len(table) - top) & (weight < 0))
        return table[chosen].reset_index(drop=True)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot IoU against length: fitted, with shuffled concepts, held out, and by chance."""
        return plots.iou_by_length(self.by_length(), self.to_frame()["chance_iou"].mean(), ax)

    def plot_unit(
        self,
        unit: int,
        *,
        samples: Any = None,
        layout: tuple[int, int] | None = None,
        heat_map: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot a unit and its formula on samples, its histogram, and what each term adds.

        The samples are its top ones, and those where the two disagree most.

        Args:
            unit: The unit's number at its site.
            samples: In the concepts' order. Images: `concepts.images`, paths, PIL images or
                preprocessed tensors. Text: strings, parses, lists of words or of tokens, or pairs.
            layout: `(rows, columns)`, for a figure of only that many samples, and no charts.
            heat_map: Whether to shade images by the activation.
            ax: The axes to draw all the panels in.

        Examples:
            >>> ax = found.plot_unit(83, samples=images, layout=(1, 4), heat_map=True)
        """
        if layout is not None:
            if np.shape(layout) != (2,) or samples is None:
                raise ValueError("layout is (rows, columns) of the samples, and needs samples=.")
            for count in layout:
                require_integer("layout", count, minimum=1, maximum=SHOWN)
        row, viewer = self._row(unit), None if samples is None else self._viewer(samples)
        heading = summary.one_unit(self._ranked().loc[row])
        terms = frame(self._terms(row), ["term", "iou", "held_out_iou"])
        return unit_figure(heading, self._numbers, row, terms, viewer, ax, layout, heat_map)

    def plot_concepts(self, *, top: int = 20, ax: Axes | None = None) -> Axes:
        """Plot the `top` rows of `by_concept`, with `by_kind` as the legend."""
        require_integer("top", top, minimum=1)
        return plots.concepts(self.by_concept()[:top], self.by_kind(), self._tested, ax)

    def plot_uniqueness(self, *, ax: Axes | None = None) -> Axes:
        """Plot how many units share their formula, at each length."""
        return plots.uniqueness(self.uniqueness(), ax)

    def plot_accuracy(self, correct: Any, *, ax: Axes | None = None) -> Axes:
        """Plot `accuracy_when_firing` against IoU (held out, if any), with its correlations."""
        table = self.accuracy_when_firing(correct)
        score = "held_out_iou" if self._tested else "iou"
        overall = float(np.nanmean(as_numpy(correct)))
        return plots.accuracy(table, score, firing.correlations(table), overall, ax)

    def plot_class_drivers(
        self, weights: Float[Tensor, " unit"], *, top: int = 10, ax: Axes | None = None
    ) -> Axes:
        """Plot `class_drivers`. A unit whose formula does not beat chance is drawn pale."""
        table = self.class_drivers(weights, top=top)
        return plots.class_drivers(table, table["q_value"] <= FALSE_DISCOVERY_RATE, ax)

    def __len__(self) -> int:
        return len(self._record["formulas"])

    def __repr__(self) -> str:
        beating = (self._numbers["q_value"] <= FALSE_DISCOVERY_RATE).sum()
        tested = f"{beating} beat chance" if self._tested else "no controls"
        tested = "too little power to test" if self._power.is_lacking else tested
        return f"Explanations({len(self)} units, length={self.settings['length']}, {tested})"

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self._tensors.items()}

    def _explained(self) -> DataFrame:
        table = self.to_frame().query("status == 'explained'").reset_index(drop=True)
        return table[["unit", "formula", *SCORES, "q_value"]]

    @property
    def _tested(self) -> bool:
        return bool(self._record["settings"]["held_out"])

    @cached_property
    def _power(self) -> Power:
        return Power(self._numbers, self._record["settings"])

    @cached_property
    def _formulas(self) -> list[str | None]:
        pairs = zip(self._record["formulas"], self._numbers["length"], strict=True)
        return [texts and texts[length - 1] for texts, length in pairs]

    @cached_property
    def _named(self) -> DataFrame:
        """The concepts that beat chance in the formulas that do, each unit's best one first."""
        rows, kinds, numbers = [], self._record["kinds"], self._numbers
        for row, text in enumerate(self._formulas):
            if text and not numbers["q_value"][row] > FALSE_DISCOVERY_RATE:
                best = Formula.parse(self._record["formulas"][row][0]).concepts
                tested = zip(
                    Formula.parse(text)._positive(), numbers["concept_q"][row], strict=False
                )
                own = [leaf._name for leaf, q_value in tested if not q_value > FALSE_DISCOVERY_RATE]
                for name in sorted(dict.fromkeys(own), key=lambda name: name not in best):
                    rows.append((numbers["unit"][row], name, kinds.get(name, kind_of(name))))
        return frame(rows, ["unit", "concept", "kind"])

    def _ranked(self) -> DataFrame:
        """The table: units that beat chance first, then by held-out IoU. Its index is the row."""
        table = self.to_frame()
        table["passes"] = table["q_value"] <= FALSE_DISCOVERY_RATE
        table["too_few"] = np.where(self._power.untestable, f"too few {self._power.noun}", "")
        return table.sort_values(["passes", "held_out_iou", "iou"], ascending=False)

    def _terms(self, row: int) -> list[tuple[str, float, float]]:
        """What each longer formula adds to the one before, with its fitted and held-out IoU."""
        texts, found = self._record["formulas"][row] or [], []
        for level, text in enumerate(texts):
            if level == 0 or text != texts[level - 1]:
                added = Formula.parse(text)._added_to(Formula.parse(texts[level - 1]))
                scores = (float(self._numbers[name][row, level]) for name in SCORES[:2])
                shown = " (chosen)" * (text == self._formulas[row] and len(set(texts)) > 1)
                found.append(((f"… {added}" if added and level else text) + shown, *scores))
        return found  # type: ignore[return-value]

    def _viewer(self, samples: Any) -> Viewer:
        return Viewer(self._numbers, self._record["settings"]["grid"], samples)

    def _place(self, dictionaries: Any) -> tuple[str, list[int], Any]:
        """The site, the shape in which a value for each unit fits there, and any features."""
        settings = self._record["settings"]
        if "unit_shape" not in settings or (settings["encode"] and "dictionary" not in settings):
            raise ValueError(
                "To change these units, their place in the model must be known. Explain them "
                "with explain_neurons, and without encode= or with a dictionary's own sae.encode."
            )
        return settings["site"], settings["unit_shape"], explained(settings, dictionaries)

    def _silencing(
        self, concept: Any, dictionaries: Any
    ) -> tuple[str, Bool[Tensor, " unit"], list[int], Any]:
        """The site, a mark on each of a concept's units, the shape that they fit, any features."""
        settings, (site, shape, known) = self._record["settings"], self._place(dictionaries)
        if not (units := self.units(concept)):
            raise ValueError(
                f"No unit that beats chance has {concept!r} in its formula, with evidence for that "
                f"concept. The commonest concepts are: {names.brief(self.by_concept()['concept'])}."
            )
        marks = torch.from_numpy(np.isin(np.arange(settings["site_units"]), units))
        return site, marks, shape, known

    def _summary(self) -> DataFrame:
        """The ten best units."""
        table = self._ranked().query("status == 'explained'")[:10]
        return table[["unit", "formula", *SCORES, "q_value"]].dropna(axis="columns", how="all")

    def _plots(self) -> Iterator[Axes]:
        if any(self._record["formulas"]):
            yield self.plot()
            yield self.plot_uniqueness()
        if len(self._named):
            yield self.plot_concepts()

    def _row(self, unit: int) -> int:
        if not len(rows := np.flatnonzero(self._numbers["unit"] == unit)):
            raise ValueError(f"Unit {unit!r} is not among the {len(self)} that were explained.")
        return int(rows[0])

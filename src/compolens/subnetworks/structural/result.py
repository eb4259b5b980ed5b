"""The outcome of a structural test."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import Record, Tensors
from compolens.stats.verdicts import MIN_EXAMPLES, VerdictResult, crossed, overall
from compolens.subnetworks import plots
from compolens.subnetworks.selection.unit_labels import layers_of
from compolens.subnetworks.structural.verdict import MODULAR, PARTIAL, SPECIFIC
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.units.positions import Chosen, restored_positions

_LAYERS = 6  # that a printout names


class StructuralTest(VerdictResult):
    """What `structural_test` found.

    Attributes:
        subnetworks: For each subroutine, its `Subnetwork` from each seed.
    """

    subnetworks: dict[str, list[Subnetwork]]

    @property
    def verdict(self) -> str:
        """The verdict that the subroutines share, else `"inconclusive"` if any is, else `"mixed"`.

        Each is `"modular"`, `"specific"`, `"partial"`, `"entangled"`, `"redundant"` or
        `"inconclusive"`. Beside a `"specific"` one, `"modular"` and `"partial"` count as that too.
        A subroutine that the model cannot do does not count, if two others remain.
        """
        left_out = self._record["left_out"]
        verdicts = {verdict for name, verdict in self.verdicts.items() if name not in left_out}
        return overall(verdicts - {MODULAR, PARTIAL} if SPECIFIC in verdicts else verdicts)

    @property
    def verdicts(self) -> dict[str, str]:
        """The verdict on each subroutine."""
        return {name: verdict for name, (verdict, _) in self._record["findings"].items()}

    @property
    def explanation(self) -> str:
        """The reasons for the verdict, a line each."""
        reasons = list(dict.fromkeys(reason for _, reason in self._record["findings"].values()))
        for name, seeds in self._record["settings"]["retrained"].items():
            reasons.append(
                f"Of the masks for {name}, {len(seeds)} failed on the validation data and had one "
                "more try, with a new seed."
            )
        if self._record["settings"]["seeds"] == 1 and any(self.subnetworks.values()):
            reasons.append(
                "With one seed, each verdict is about that one mask. Another seed may find a mask "
                "that behaves differently."
            )
        reasons += [
            self._where(name)
            for name, found in self.subnetworks.items()
            if found and found[0]._units
        ]
        if sets := self._record["tested_on"]:
            reasons.append(
                f"Tested on {'; '.join(f'{own} of {name}' for name, own in sets.items())}."
            )
        if seen := [f"{n:,} of {name}" for name, n in self._record["seen"].items() if n]:
            reasons.append(
                "These test examples were left out, as the training or validation data has their "
                f"input, counterfactual or group: {'; '.join(seen)}."
            )
        return "\n".join([*reasons, *self._sham_words(), *self._record["caveats"]])

    @property
    def runs(self) -> DataFrame:
        """The scores behind `to_frame()`, seed by seed, with the number of `examples`."""
        return frame(self._record["runs"]).astype({"seed": "Int64"})

    @property
    def overlap(self) -> DataFrame:
        """Each weight's `iou` and `chance` between the masks of subroutines `a` and `b`.

        `kind` is `"within"` for seeds of one subroutine, and otherwise `"between"`. Ranked units
        have only the first, since they are selected for differing between subroutines.
        """
        columns = ["kind", "a", "b", "weight", "iou", "chance"]
        return frame(self._record["overlap"], columns).astype({"iou": float, "chance": float})

    @property
    def search(self) -> DataFrame:
        """Each setting's scores on the validation data. Tune on these, never on `to_frame()`."""
        return frame(self._record["search"])

    @property
    def sham(self) -> DataFrame:
        """Under `method="attribution"`, the scores of each `subroutine` cut in two `by` wording.

        A row has the half whose units were `removed`, the half `tested_on`, and the score as in
        `to_frame()`.
        """
        keys = ["tested_on", "score", "low", "high"]
        rows = [
            (name, sham["by"], row["subroutine"] or "nothing", *(row[key] for key in keys))
            for name, sham in self._record.get("sham", {}).items()
            for row in (sham["scores"] if sham else ())
        ]
        return frame(rows, ["subroutine", "by", "removed", *keys])

    @property
    def damage(self) -> DataFrame:
        """A row for each subnetwork that was `removed` and each set that it was `tested_on`.

        The accuracies are `intact`, `ablated` and `random`; `damage` is the first less the second.
        """
        removals = ("ablated", "random ablation")
        score = {
            (r["subroutine"], r["condition"], r["tested_on"]): r["score"]
            for r in self._record["scores"]
        }
        rows = [
            (name, test, score[None, "intact", test], *(score[name, c, test] for c in removals))
            for name, test in itertools.product(self.subnetworks, repeat=2)
            if self.subnetworks[name]
        ]
        table = frame(rows, ["removed", "tested_on", "intact", "ablated", "random"])
        return table.assign(damage=table["intact"] - table["ablated"])

    def to_frame(self) -> DataFrame:
        """The test scores: `subroutine`, `condition`, `tested_on`, `score`, `low` and `high`.

        Scores are means over seeds, with 95% intervals over examples and seeds. The conditions
        `"intact"` and `"emptied"` (all selected weights ablated) belong to no subroutine. Under
        patching, `gap` is the share of the logit gap between twin and prompt that is left.
        """
        return frame(self._record["scores"])

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot every score with its interval, controls included."""
        return plots.scores(self.to_frame(), self._record["settings"]["chance"], self._ablation, ax)

    def plot_damage(self, *, ax: Axes | None = None) -> Axes:
        """Plot which removal hurts which task, with the random control in each cell."""
        if (damage := self.damage).empty:
            raise ValueError("The test stopped early, so no subnetwork was removed. See plot().")
        return plots.damage(damage, self._ablation, ax)

    def plot_density(self, *, ax: Axes | None = None) -> Axes:
        """Plot the damage that ranked units do on the validation data, at each density tried."""
        if not self._tried_densities:
            raise ValueError(
                "Only a test with method='attribution' and no fixed density has this curve."
            )
        return plots.density_curve(self.search, self._record["settings"]["margin"], ax)

    def plot_overlap(self, *, ax: Axes | None = None) -> Axes:
        """Plot the overlap within and between subroutines, weight by weight."""
        frames = {
            f"within {a}" if a == b else f"{a} with {b}": rows
            for (a, b), rows in self.overlap.groupby(["a", "b"], sort=False)
        }
        if not frames:
            raise ValueError("No two masks cover the same weights. Use more seeds.")
        return plots.overlap(frames, ax)

    def _packed(self) -> tuple[Record, Tensors]:
        records: dict[str, list[Record]] = {name: [] for name in self.subnetworks}
        tensors: Tensors = {}
        for index, (name, found) in enumerate(self.subnetworks.items()):
            for seed, subnetwork in enumerate(found):
                record, packed = subnetwork._packed(f"{index}/{seed}/")
                records[name].append(record)
                tensors |= packed
        return self._record | {"subnetworks": records}, tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        loaded = cls._build(record)
        loaded.subnetworks = {
            name: [
                Subnetwork._unpacked(r, tensors, f"{index}/{seed}/") for seed, r in enumerate(rs)
            ]
            for index, (name, rs) in enumerate(record.pop("subnetworks").items())
        }
        return loaded

    def __repr__(self) -> str:
        return f"StructuralTest(verdict={self.verdict!r}, subroutines={self.verdicts})"

    @property
    def _tried_densities(self) -> bool:
        return any("damage_target" in row for row in self._record["search"])

    @property
    def _ablation(self) -> str:
        return self._record["settings"]["ablation"]

    def _where(self, name: str) -> str:
        counts: Counter[Any] = Counter()
        for subnetwork in self.subnetworks[name]:
            layers = layers_of(subnetwork._units)
            for group, kept in subnetwork._kept_units().items():
                counts[layers[group]] += int(kept.sum())
        shares = [
            f"{layer} ({n / counts.total():.0%})" for layer, n in (+counts).most_common(_LAYERS)
        ]
        more = f" and {len(+counts) - _LAYERS} more" * (len(+counts) > _LAYERS)
        positions = restored_positions(self.subnetworks[name][0]._ablation.positions)
        at = "all positions" if positions in (None, slice(None)) else Chosen.of(positions)
        where = (
            f"layer{'s' * (len(shares) > 1)} {', '.join(shares)}{more}" if shares else "no layer"
        )
        words = f"The units of {name} lie in {where}, and are ablated at {at}."
        if self.subnetworks[name][0].granularity == "edge":
            words = f"The edges of {name} lead into {', '.join(shares)}{more}."
        if self._tried_densities:
            density = self.subnetworks[name][0].settings["density"]
            words += f" They are the top {100 * density:.3g}%, as chosen on the validation data."
        return words

    def _sham_words(self) -> Iterator[str]:
        shams = self._record.get("sham", {})
        if passed := [
            f"{n} (by {s['by']})" for n, s in shams.items() if s and not s["dissociates"]
        ]:
            yield (
                f"Control: we split the prompts of {' and of '.join(passed)} in two, and found no "
                "separate units for the two halves."
            )
        if lacking := [name for name, sham in shams.items() if not sham]:
            yield (
                f"The data of {' and '.join(lacking)} allows no sham split, so it is not checked "
                "whether mere wordings come apart too. That takes a score for each example, and "
                f"a 'template' column with two values that {MIN_EXAMPLES} test examples each have."
            )

    def _summary(self) -> DataFrame:
        cells = (
            (plots.state_label(r["subroutine"], r["condition"], self._ablation), r["tested_on"], r)
            for r in self._record["scores"]
        )
        return crossed("model", cells)

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        if any(self.subnetworks.values()):
            yield self.plot_damage()
        if self._tried_densities:
            yield self.plot_density()
        if self._record["overlap"]:
            yield self.plot_overlap()

"""What `paste_test` found."""

import textwrap
from typing import Any

import numpy as np

from compolens.core.checks import require_integer
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import Result
from compolens.neurons.results import plots
from compolens.stats.estimate import Sample
from compolens.stats.permutation import sign_test

_PASTES = {"formula": "after", "random": "after_random"}
# For each version of a sample: its columns of the class and of the unit's response.
_VERSIONS = {
    "before": ("before", "response_before"),
    "pasted": ("after", "response_after"),
    "random paste": ("after_random", "response_random"),
}


class PasteTest(Result):
    """What `paste_test` found."""

    @property
    def examples(self) -> list[Any]:
        """Up to 8 edited samples that the model classified as the target: images or pairs."""
        images = [self._tensors[n] for n in sorted(self._tensors) if n.startswith("example/")]
        return images or [tuple(pair) for pair in self._record["pairs"]]

    @property
    def trials(self) -> DataFrame:
        """Each `sample`, what was pasted, and the class `before`, `after` and `after_random`.

        With `unit=`, there is also the class `after_held`, and the unit's highest `response_*`. A
        `lead_*` is the target's logit less the mean of the others.
        """
        return frame(self._record["trials"])

    @property
    def p_value(self) -> float:
        """Of an exact one-sided sign test: does the formula's paste beat the random one?"""
        return sign_test(*map(self._successes, _PASTES))

    @property
    def explanation(self) -> str:
        """The success rate beside its control, and the unit's part in it."""
        ours, random = (self._successes(paste).mean() for paste in _PASTES)
        return (
            f"Pasting in {self.settings['formula']} turns {ours:.0%} of {len(self.trials)} "
            f"predictions to {self._name(self.settings['target'])}, and a random paste "
            f"{random:.0%} (p = {self.p_value:.2g}). Nothing checks that the true label stays the "
            f"same.{'' if self.settings['unit'] is None else self._of_the_unit()}"
        )

    def to_frame(self) -> DataFrame:
        """The `success` rate of each `paste`, with its exact 95% interval over the `trials`."""
        rates = {paste: Sample(self._successes(paste)[None] * 1.0).mean() for paste in _PASTES}
        count = len(self._record["trials"])
        rows = [(paste, *rate.as_score().values(), count) for paste, rate in rates.items()]
        return frame(rows, ["paste", "success", "low", "high", "trials"])

    def through_unit(self) -> DataFrame:
        """Each mean `change` in the target's lead, with its 95% interval from `low` to `high`.

        The rows are what each paste adds, and what is undone by holding the unit, or a random
        other one, at the values that it had before the paste.

        Examples:
            >>> watched = {"explanations": found, "unit": 83}
            >>> cl.paste_test(model, images, concepts, target=207, **watched).through_unit()
        """
        if self.settings["unit"] is None:
            raise ValueError("No unit was watched. Pass explanations= and unit= to paste_test.")
        rows = [(name, *_interval(change)) for name, change in self._changes().items()]
        return frame(rows, ["effect", "change", "low", "high"])

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot both success rates."""
        return plots.paste_rates(self.to_frame(), ax)

    def plot_examples(self, *, top: int = 6, ax: Axes | None = None) -> Axes:
        """Plot the `top` images, at most six, before and after each paste. Successes come first.

        Each has the model's class for it, and the unit's highest response.

        Examples:
            >>> result = cl.paste_test(model, images, concepts, formula="water", target=207)
            >>> ax = result.plot_examples()
        """
        require_integer("top", top, minimum=1)
        if "shown/0" not in self._tensors:
            raise ValueError("This result holds no pictures. Read its examples and trials instead.")
        columns, unit = [], self.settings["unit"]
        for place, index in enumerate(self._record["shown"][:top]):
            trial, captions = self._record["trials"][index], []
            for label, response in _VERSIONS.values():
                name = textwrap.shorten(
                    self._name(trial[label]).split(", ")[0], 26, placeholder="…"
                )
                captions.append(
                    name if unit is None else f"{name}\nunit {unit}: {trial[response]:.3g}"
                )
            columns.append(
                list(zip(self._tensors[f"shown/{place}"].numpy(), captions, strict=True))
            )
        return plots.pasted_pictures(columns, list(_VERSIONS), ax)

    def __repr__(self) -> str:
        ours, random = (self._successes(paste).mean() for paste in _PASTES)
        return (
            f"PasteTest(success={ours:.2f}, random={random:.2f}, p_value={self.p_value:.2g}, "
            f"trials={len(self._record['trials'])})"
        )

    def _plots(self) -> Any:
        yield self.plot()
        if "shown/0" in self._tensors:
            yield self.plot_examples()

    def _name(self, index: int) -> str:
        return self._record["classes"].get(str(index), f"class {index}")

    def _successes(self, paste: str) -> np.ndarray:
        target = self._record["settings"]["target"]
        return np.array([trial[_PASTES[paste]] == target for trial in self._record["trials"]])

    def _changes(self) -> dict[str, Any]:
        trials = self.trials
        return {
            "paste": trials["lead_after"] - trials["lead_before"],
            "random paste": trials["lead_random"] - trials["lead_before"],
            "undone by holding the unit": trials["lead_after"] - trials["lead_held"],
            "undone by holding another": trials["lead_after"] - trials["lead_other_held"],
        }

    def _of_the_unit(self) -> str:
        before, after, random = (self.trials[own].mean() for _, own in _VERSIONS.values())
        rise, _, undone, control = self._changes().values()
        words = (
            f"\nThe highest response of unit {self.settings['unit']} goes from {before:.3g} to "
            f"{after:.3g} on average, and to {random:.3g} with a random paste. "
        )
        if not _interval(rise)[1] > 0:
            return words + "The paste does not clearly raise the target's logit."
        clear = _interval(undone)[1] > 0 and _interval(undone - control)[1] > 0
        return words + (
            f"The target's lead over the mean logit rises by {rise.mean():.3g}. Holding the unit "
            f"at its old values undoes {undone.mean() / rise.mean():.0%} of that, and holding a "
            f"random unit {control.mean() / rise.mean():z.0%}: "
            f"{'that part goes' if clear else 'no part clearly goes'} through the unit."
        )


def _interval(values: Any) -> tuple[float, float, float]:
    """The mean and Student's 95% interval. A logit is no score from 0 to 1, as `Sample` needs."""
    from scipy.stats import t

    reach = t.ppf(0.975, len(values) - 1) * values.sem()
    return values.mean(), values.mean() - reach, values.mean() + reach

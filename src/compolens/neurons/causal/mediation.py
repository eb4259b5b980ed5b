"""Does a paste act through a unit? Hold the unit at its old values, and see how much is undone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Host
from compolens.neurons.results.explanations import Explanations
from compolens.run.runner import Runner
from compolens.units.patch import patch
from compolens.units.taps import Values, tap_at

Logits = Float[Tensor, "sample class"]
Classify = Callable[[Sequence[Any]], Logits]


class UnitWatch:
    """Reads and holds one unit, inside `runner.open()`. The control holds a random other one."""

    def __init__(
        self,
        host: Host,
        explanations: Explanations,
        unit: Any,
        dictionaries: Any,
        text: bool,
        seed: int,
    ) -> None:
        site, shape, known = explanations._place(dictionaries)
        explanations._row(unit)
        self._unit, self._count, self._text = int(unit), explanations.settings["site_units"], text
        taps = {site: tap_at(host, site, shape, known)}
        self.runner = Runner(host, taps, {site: self._count}, "zero")
        self._rng = numpy_generator(seed, "other units")

    def compare(
        self,
        classify: Classify,
        originals: Sequence[Any],
        pasted: Sequence[Any],
        controls: Sequence[Any],
        target: int,
    ) -> tuple[list[Logits], list[dict[str, Any]]]:
        """The logits after each paste, and each trial's columns of `PasteTest.trials`."""
        logits, values = zip(
            *(self._read(classify, items) for items in (originals, pasted, controls)), strict=True
        )
        own = torch.full((len(pasted),), self._unit, device="cpu")
        offsets = torch.from_numpy(self._rng.integers(1, max(self._count, 2), len(pasted)))
        held = [
            self.runner.edited(partial(classify, pasted), partial(_hold, values[0], units))
            for units in (own, (own + offsets) % self._count)
        ]
        columns = {"after_held": held[0].argmax(1)}
        for name, x in zip(("before", "after", "random"), values, strict=True):
            columns[f"response_{name}"] = x[..., self._unit].amax(1)
        names = ("before", "after", "random", "held", "other_held")
        for name, own in zip(names, [*logits, *held], strict=True):
            columns[f"lead_{name}"] = _lead(own.float(), target)
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return list(logits[1:]), [dict(zip(columns, row, strict=True)) for row in rows]

    def _read(self, classify: Classify, items: Sequence[Any]) -> tuple[Logits, Values]:
        seen: list[Values] = []
        logits = self.runner.edited(
            partial(classify, items), lambda _, x, __: seen.append(x.clone())
        )
        if len(seen) != 1 or len(seen[0]) != len(items) or (self._text and seen[0].shape[1] > 1):
            raise ValueError(
                "To hold a unit, its site must run once, and for text have one value for each "
                "pair, since a new word moves the tokens. Pass formula= in place of unit=."
            )
        return logits, seen[0]


def _hold(old: Values, units: Tensor, _: str, x: Values, __: Any) -> Values:
    """Give each row's unit its old values."""
    return patch(x, old, torch.nn.functional.one_hot(units, x.shape[-1]).to(x)[:, None])


def _lead(logits: Logits, target: int) -> Float[Tensor, " sample"]:
    """The target's logit less the mean of the others. It is linear, so effects add up."""
    others = (logits.sum(1) - logits[:, target]) / max(logits.shape[1] - 1, 1)
    return logits[:, target] - others

"""Ablating one whole site at a time, at one position after another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.run.runner import Run, Runner
from compolens.units.calls import Call
from compolens.units.positions import Chosen, Mask
from compolens.units.taps import Values

Place = int | str | None  # an index, a region, or all of the runner's own positions


class Cell(NamedTuple):
    """One site ablated at one place.

    Attributes:
        rows: Those that have a token there, and a value to give it.
    """

    site: str
    place: Place
    intact: Any
    ablated: Any
    rows: Bool[Tensor, " row"]


class _Seen(NamedTuple):
    """One call of a site in the intact pass: which tokens have a value to take, and a new one."""

    call: Call
    usable: Mask
    changed: Mask


class Sweep(Runner):
    """A runner whose taps have one unit each. It makes no pass that would change no value."""

    def cells(self, run: Run, batch: Batch, *, each: bool) -> Iterator[Cell]:
        """Every site at `each` region or token of a batch, or else at the runner's positions."""
        own, whole = self._positions, torch.ones(1, dtype=torch.bool, device=self.device)
        seen: dict[str, list[_Seen]] = {name: [] for name in self.counts}

        def watch(name: str, number: int, x: Values, call: Call) -> None:
            target, paired = self._target(name, number, x, call)
            usable = call.real_in(x) if paired is None else call.real_in(x) & paired
            changed = (x != target).any(-1)
            changed = changed if paired is None else changed & paired
            seen[name].append(_Seen(Call(**vars(call)), usable.cpu(), changed.cpu()))

        with self._shared_passes(run, batch, watch) as intact:
            places = _places(batch, next(iter(seen.values()))[0]) if each else [None]
            try:
                for place in places:
                    self._positions = own if place is None else Chosen([place])
                    for name, found in seen.items():
                        masks = [self._where(part) for part in found]
                        ablated = intact
                        if any(
                            (m & part.changed).any() for m, part in zip(masks, found, strict=True)
                        ):
                            ablated = self._under(run, batch, {name: whole})
                        rows = (masks[0] & found[0].usable).any(1)
                        yield Cell(name, place, intact, ablated, rows)
            finally:
                self._positions = own

    def _where(self, seen: _Seen) -> Mask:
        if not self._positions:
            return torch.ones_like(seen.usable)
        return seen.call.mask(self._positions, seen.usable).cpu()


def _places(batch: Batch, first: _Seen) -> list[Place]:
    if batch.regions:
        return list(dict.fromkeys(name for p in batch.regions.prompts for name in p.regions))
    return list(range(int(first.usable.sum(1).max())))

"""Ablating one whole site at a time, at one position after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.run.runner import Run, Runner
from compolens.units.calls import Call
from compolens.units.hooks import Taps
from compolens.units.positions import Chosen, Mask
from compolens.units.taps import Values

Place = int | str | None  # an index, a region, or all of the runner's own positions

_ALL = torch.ones(1, dtype=torch.bool, device="cpu")


class Cell(NamedTuple):
    """One site ablated at one place.

    Attributes:
        rows: For each pass that the metric makes, those that have a token there, and a value to
            give it.
    """

    place: Place
    intact: Any
    ablated: Any
    rows: list[Bool[Tensor, " row"]]


class _Seen(NamedTuple):
    """One call of a site in the intact pass: which tokens have a value to take, and a new one."""

    call: Call
    usable: Mask
    changed: Mask


class Sweep(Runner):
    """A runner whose taps have one unit each, and come in the order of the forward pass.

    It makes no pass that would change no value. And it hooks only the tap that it ablates, since
    a block with a hook cannot be replayed. So `open()` serves `take_means` alone.
    """

    def cells(self, run: Run, batch: Batch, *, each: bool) -> list[Cell]:
        """Every site at `each` region or token of a batch, or else at the runner's positions."""
        taps, own = self._taps, self._positions
        seen: dict[str, list[_Seen]] = {name: [] for name in taps}
        last = dict([*taps.items()][-1:])

        def watch(name: str, number: int, x: Values, call: Call) -> None:
            target, paired = self._target(name, number, x, call)
            usable, changed = call.real_in(x), (x != target).any(-1)
            if paired is not None:
                usable, changed = usable & paired, changed & paired
            seen[name].append(_Seen(Call(**vars(call)), usable.cpu(), changed.cpu()))

        def look() -> None:
            with self._only(taps):
                self._counted(run, self.prepare(run, batch), watch)

        def unchanged() -> Any:
            with self._only(last):
                return self.run(run, batch, None)

        try:
            self._taps, cells = last, []  # every block before the last can then be recorded whole
            with self.resuming(unchanged, look) as intact:
                places = _places(batch, next(iter(seen.values()))) if each else [None]
                for name, calls in seen.items():
                    with self._only({name: taps[name]}):
                        for place in places:
                            self._positions = own if place is None else Chosen([place])
                            rows, changes = self._reach(calls)
                            ablated = self._under(run, batch, {name: _ALL}) if changes else intact
                            cells.append(Cell(place, intact, ablated, rows))
            return cells
        finally:
            self._taps, self._positions, self._edit = taps, own, None

    def _may_lack(self, call: Call) -> bool:
        return True  # `Cell.rows` tells

    @contextmanager
    def _only(self, taps: Taps) -> Iterator[None]:
        self._taps = taps
        with self._hooked():
            yield

    def _reach(self, calls: list[_Seen]) -> tuple[list[Bool[Tensor, " row"]], bool]:
        """The rows that have a token to ablate, and whether any value would change."""
        positions = self._positions
        masks = [
            seen.call.mask(positions, seen.usable) if positions else torch.ones_like(seen.usable)
            for seen in calls
        ]
        changes = any((mask & seen.changed).any() for mask, seen in zip(masks, calls, strict=True))
        rows = [(mask & seen.usable).any(1) for mask, seen in zip(masks, calls, strict=True)]
        return rows, changes


def _places(batch: Batch, calls: list[_Seen]) -> list[Place]:
    if batch.regions:
        return list(dict.fromkeys(name for p in batch.regions.prompts for name in p.regions))
    return list(range(max(int(seen.usable.sum(1).max()) for seen in calls)))

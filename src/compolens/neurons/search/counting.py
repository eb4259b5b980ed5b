"""Each unit's active positions, their counts in each atom, and the formulas that fit those best.

There are two ways to get them, with the same result: loops on the CPU, one unit in each thread, and
torch operations on the activations' device, over many units at once.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from compolens.neurons import jit
from compolens.neurons.activations import on_device, thresholding
from compolens.neurons.activations.collector import Collector
from compolens.neurons.activations.on_device import AtomCounter, moved
from compolens.neurons.activations.thresholding import Runs
from compolens.neurons.search.batched_beam import BatchedBeam
from compolens.neurons.search.beam import beam_search
from compolens.neurons.search.exact import exact_search
from compolens.neurons.search.tables import Index

FIT, SHUFFLED = range(2)  # whose concepts each sample gets
_MOST_ENTRIES = 2**28  # a unit whose beam needs a larger tensor is searched on the CPU


class Counted(NamedTuple):
    """One unit. `shuffled` gives its hits when each sample has the concepts of another."""

    threshold: float
    runs: Runs
    peaks: tuple[np.ndarray, ...]
    shuffled: Callable[[], Int[np.ndarray, " atom"]]
    best: Callable[[int, np.ndarray], Any]  # given `FIT` or `SHUFFLED` and hits, as `beam_search`


Pending = list[tuple[int, Callable[[], Counted]]]


class Counter:
    """Counts on the CPU.

    Attributes:
        stop: Set its entry to end an exact search.
    """

    def __init__(self, collector: Collector, index: Index, partners: list[np.ndarray]) -> None:
        self._collector, self._index, self._partners = collector, index, partners
        self._length, self._beam = int(collector.options.length), collector.options.beam
        self.stop = np.zeros(1, bool)

    def chunks(self, units: Sequence[int]) -> Iterator[Pending]:
        """The units, each with a function that finishes its counting in any thread."""
        yield [(unit, partial(self._counted, unit)) for unit in units]

    def _counted(self, unit: int) -> Counted:
        threshold, runs, peaks = self._collector.unit(unit)
        return Counted(threshold, runs, peaks, partial(self._shuffled, runs), self._best)

    def _shuffled(self, runs: Runs) -> Int[np.ndarray, " atom"]:
        atoms, partners = self._collector.atoms, self._partners[SHUFFLED]
        hits = thresholding.hits_by_segment(runs, partners, atoms)
        one_fold, shape = np.zeros(len(partners), np.int64), (1, len(self._index.sizes))
        return thresholding.hits_by_atom(hits, atoms.starts, atoms.atom, one_fold, shape)[0]

    def _best(self, _: int, hits: np.ndarray) -> Any:
        return self.search(self._index, hits)

    def search(self, index: Index, hits: Int[np.ndarray, " atom"]) -> Any:
        """The search that was asked for, on the CPU."""
        if self._beam is None:
            return exact_search(index, hits, self._length, self.stop)
        return beam_search(index, hits, self._length, int(self._beam))


class DeviceCounter(Counter):
    """Counts, and runs the beam search, on the collector's device."""

    def chunks(self, units: Sequence[int]) -> Iterator[Pending]:
        """As many units at a time as keep each tensor small."""
        collector, device = self._collector, self._collector.device
        assert device is not None
        self._atoms = AtomCounter(collector.atoms, self._partners, device)
        self._batched = BatchedBeam(self._index, device)
        each, size, stored = self._batched.entries(self._beam or 1), 0, {}
        for unit in units:
            stored[unit] = collector.top.read(unit)
            size += max(each, stored[unit][1].size)
            if size > on_device.VALUES_AT_ONCE or unit == units[-1]:
                loops = each >= _MOST_ENTRIES or (device.type == "cpu" and jit.pays())
                yield self._chunk(stored, device, search=bool(self._beam) and not loops)
                size, stored = 0, {}

    def _chunk(self, stored: dict[int, Any], device: torch.device, *, search: bool) -> Pending:
        collector, count = self._collector, len(stored)
        cells, values = (
            moved(np.concatenate(parts), device) for parts in zip(*stored.values(), strict=True)
        )
        rows = [len(own) for own, _ in stored.values()]
        units = moved(np.repeat(np.arange(count), rows), device)
        bounds = collector.bounds[:, list(stored)]
        if collector.top.rank:
            bounds[0] = self._thresholds(list(stored), units, values)
        hits = cells.new_zeros(len(self._partners), count, len(self._index.sizes))
        found = []
        for part in on_device.active(units, cells, values, moved(bounds, device), collector.axes):
            self._atoms.add(hits, *part)
            found.append(on_device.runs_of(*part).numpy(force=True))
        runs, best = np.concatenate(found), []
        for own in hits if search else ():
            searched = self._batched.search(own, self._length, int(self._beam or 1))
            best.append([part.numpy(force=True) for part in searched])
        counts, starts = hits.numpy(force=True), runs[:, 0].searchsorted(np.arange(count + 1))

        def best_of(row: int, which: int, _: np.ndarray) -> Any:
            return [part[row] for part in best[which]]

        def counted(row: int, unit: int) -> Counted:
            return Counted(
                float(bounds[0, row]),
                np.ascontiguousarray(runs[starts[row] : starts[row + 1], 1:]),
                thresholding.peaks(*stored[unit], *bounds[:, row]),
                partial(counts.__getitem__, (SHUFFLED, row)),
                partial(best_of, row) if search else self._best,
            )

        return [(unit, partial(counted, row, unit)) for row, unit in enumerate(stored)]

    def _thresholds(self, chosen: list[int], units: Tensor, values: Tensor) -> Any:
        collector, share = self._collector, self._collector.options.fraction
        floors = moved(collector.top.floors[chosen], values.device)
        ranks = thresholding.ranks_around(share, collector.value_count)
        ends = on_device.ranked(units, values, floors, ranks).tolist()
        return [
            thresholding.between(lower, upper, share, collector.value_count)
            for lower, upper in ends
        ]

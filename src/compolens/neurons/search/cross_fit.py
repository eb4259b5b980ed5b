"""Scoring a unit's formulas on every sample, by searches that did not see that sample."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt64

from compolens.neurons.activations.collector import Collector
from compolens.neurons.bits import is_set, unpacked
from compolens.neurons.jit import kernel
from compolens.neurons.search import tables
from compolens.neurons.search.beam import beam_search
from compolens.neurons.search.tables import Index

_NARROW, _SLACK = 2, 1.02
_CLEAR = 1.5  # standard errors
_WORTH = 0.03  # of the IoU, or of what it lacks: with much data, even a trifle is clear

Counts = Float[np.ndarray, "length group"]


class CrossFit:
    """The formulas that are shown were fitted without fold 0. This fits them without each other.

    Args:
        collector: A closed one.
        search: Takes an index and hits, and returns what `beam_search` does.
    """

    def __init__(self, collector: Collector, search: Callable[[Index, np.ndarray], Any]) -> None:
        self._collector, self._search = collector, search
        atoms, folds, columns = collector.atoms, collector.folds, collector.concepts._columns
        self._indices = [
            Index.of(columns, atoms.weights(folds != fold)) for fold in range(1, folds.max() + 1)
        ]

    def counts(
        self,
        hits: Int[np.ndarray, " segment"],
        by_fold: Int[np.ndarray, "fold atom"],
        shown: UInt64[np.ndarray, "length word"],
    ) -> tuple[Counts, Counts]:
        """Each group's overlap and union with the formulas that were fitted without it.

        An overlap counts only where the shown formula holds too, so that it gets no credit for
        what another one found.
        """
        collector, atoms, masks = self._collector, self._collector.atoms, [shown]
        width = min(collector.options.beam or _NARROW, _NARROW)
        for index, own in zip(self._indices, by_fold.sum(0) - by_fold[1:], strict=True):
            # A narrow beam mostly does as well. The shown formulas tell where it did not.
            scores, chains = beam_search(index, own, len(shown), int(width))
            if (tables.ious(shown, index.sizes, own) > _SLACK * scores).any():
                chains = self._search(index, own)[1]
            masks.append(tables.masks(index, chains))
        segments = (atoms.starts, atoms.atom, atoms.sizes)
        return _counts(np.stack(masks), hits, segments, collector.folds, collector.groups)


def improving(overlaps: Counts, unions: Counts, levels: Int[np.ndarray, " level"]) -> list[int]:
    """The first of these levels, and each whose IoU is clearly above that of the last one kept."""
    totals = unions.sum(1, keepdims=True)
    ious = overlaps.sum(1, keepdims=True) / totals
    errors = (overlaps - ious * unions) / totals  # each group's, by the delta method
    kept = [int(levels[0])]
    for level in levels[1:].tolist():
        before, error = ious[kept[-1], 0], np.linalg.norm(errors[level] - errors[kept[-1]])
        if ious[level, 0] - before > max(_CLEAR * error, _WORTH * min(before, 1 - before)):
            kept.append(level)
    return kept


def _counts_by_arrays(masks: Any, hits: Any, segments: Any, folds: Any, groups: Any) -> Any:
    starts, atom, sizes = segments
    holds = unpacked(masks, atom.max() + 1).swapaxes(0, 1)
    fold, group = (np.repeat(own, np.diff(starts)) for own in (folds, groups))
    inside = holds[:, fold, atom]
    overlaps, unions = hits * (inside & holds[:, 0, atom]), hits + (sizes - hits) * inside
    return tuple(np.stack([np.bincount(group, row) for row in own]) for own in (overlaps, unions))


@kernel(arrays=_counts_by_arrays)
def _counts(masks: Any, hits: Any, segments: Any, folds: Any, groups: Any) -> Any:
    starts, atom, sizes = segments
    overlaps, unions = np.zeros((2, masks.shape[1], groups.max() + 1))
    anywhere = masks[:, 0].copy()  # most segments are in no formula
    for level in range(1, masks.shape[1]):
        anywhere |= masks[:, level]
    for sample in range(len(folds)):
        fold, group, active = folds[sample], groups[sample], 0
        some = anywhere[fold]
        for segment in range(np.uint64(starts[sample]), np.uint64(starts[sample + 1])):
            active += hits[segment]
            if is_set(some, atom[segment]):
                for level in range(masks.shape[1]):
                    if is_set(masks[fold, level], atom[segment]):
                        confirmed = is_set(masks[0, level], atom[segment])
                        overlaps[level, group] += hits[segment] * confirmed
                        unions[level, group] += sizes[segment] - hits[segment]
        for level in range(masks.shape[1]):
            unions[level, group] += active
    return overlaps, unions

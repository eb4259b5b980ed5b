"""Finding each unit's formula from the collected activations, and running its controls."""

import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int, UInt64
from tqdm.auto import tqdm

from compolens.core.checks import warn
from compolens.core.results.saved import to_json
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.neurons import formula
from compolens.neurons.activations import thresholding
from compolens.neurons.activations.collector import Collector
from compolens.neurons.activations.sketch import TOP_SAMPLES
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.dependence import splits
from compolens.neurons.formula import Formula
from compolens.neurons.results.explanations import SCORES, STATUSES, Explanations
from compolens.neurons.search import by_sample, cross_fit, tables
from compolens.neurons.search.counting import FIT, SHUFFLED, Counted, Counter, DeviceCounter
from compolens.neurons.search.cross_fit import Counts, CrossFit
from compolens.neurons.search.significance import Mask, Tester
from compolens.neurons.search.tables import Index
from compolens.neurons.search.xor import with_xor
from compolens.neurons.views import stored, tokens
from compolens.stats.permutation import FALSE_DISCOVERY_RATE, q_values

_OPERATORS = (formula.OR, formula.AND, formula.NOT, formula.XOR)  # as `tables` numbers them
_CONVINCING = 1e-3  # with a higher p-value, a formula gives way to a shorter one that has a lower
_KEPT_MASKS = 128  # of single concepts, which many units share


def search(
    collector: Collector,
    settings: dict[str, Any],
    processes: ProcessGroup = SINGLE_PROCESS,
    tokenizer: Any = None,
) -> Explanations:
    """Explain all the units of a closed collector. Processes divide the units among them."""
    job, options, count = _Search(collector), collector.options, len(collector.units)
    own = processes.share(range(count))
    with processes.fail_together():
        _for_each(job.explain, own, job.counter, options.progress)
    job.gather(processes)
    job.formulas = processes.interleave(processes.share(job.formulas))
    job.regions = processes.interleave(processes.share(job.regions))
    numbers = job.numbers | {"q_value": q_values(job.numbers["p_value"]), "unit": collector.units}
    numbers |= {"held_out": ~collector.fit, "upper_threshold": collector.bounds[1]}
    numbers["concept_q"] = _concept_q_values(numbers.pop("concept_p"), numbers["p_value"])
    numbers |= _for_views(collector, job, tokenizer)
    low, high = json.loads(to_json([as_numpy(end).astype(float) for end in options.ends]))
    settings = settings | {
        "length": options.length,
        "beam": options.beam,
        "xor": options.xor,
        "top_fraction": options.fraction if collector.by_quantile else None,
        "threshold": low,
        "upper_threshold": high,
        "units": None if options.units is None else collector.units.tolist(),
        "min_active": options.min_active,
        "held_out": options.held_out,
        "groups": int(collector.groups.max()) + 1,
        "seed": options.seed,
        "concepts": len(collector.concepts.names),
        "grid": list(collector.grid),
        "site_units": collector.site_units,
    }
    tensors = {name: torch.tensor(values, device="cpu") for name, values in numbers.items()}
    record: dict[str, Any] = {"settings": settings, "formulas": job.formulas}
    record["kinds"] = {
        name: kind for name, kind in collector.concepts._source.kinds.items() if kind
    }
    found = Explanations._build(record, tensors)
    if found._power.is_lacking:
        warn(found._power.evidence())
    return found


def _concept_q_values(of_concepts: np.ndarray, of_units: np.ndarray) -> np.ndarray:
    """Each p-value already counts all concepts, so the tests that remain are the units."""
    units, named = (np.count_nonzero(~np.isnan(p)) for p in (of_units, of_concepts))
    return q_values(np.minimum(of_concepts * units / max(named, 1), 1))


def _for_views(collector: Collector, job: "_Search", tokenizer: Any) -> dict[str, np.ndarray]:
    """The tensors from which a unit is drawn on its samples."""
    source, numbers, real = collector.concepts._source, job.numbers, collector.atoms.segments
    shape = source.position if len(source.position) > 1 else collector.grid
    kept = collector.even.histograms(numbers["top_values"][:, 0]) | {
        "regions": np.concatenate(job.regions),
        "region_starts": np.cumsum([0, *map(len, job.regions)]),
        "region_shape": np.array(real.shape[1:] if len(shape) == 1 else shape, np.int64),
    }
    if source.frames:
        kept |= {"image_boxes": source.frames.boxes, "image_turned": source.frames.turned}
    if collector.contexts:
        kept["top_contexts"] = collector.contexts.around(numbers["top_samples"] >= 0)
    if len(shape) == 1:
        shown = np.union1d(numbers["top_samples"], numbers["shown_samples"])
        shown, real = shown[shown >= 0].tolist(), real > 0
        ranges = np.column_stack([real.argmax(1), real.shape[1] - real[:, ::-1].argmax(1)])
        if source.parses:
            ranges = np.array([(0, len(row.ids)) for _, row in source.parses])
            kept |= tokens.packed({sample: source.parses[sample] for sample in shown})
        elif collector.ids and getattr(tokenizer, "is_fast", False):
            kept |= tokens.packed(tokens.decoded(tokenizer, {s: collector.ids[s] for s in shown}))
        if source.parses or collector.knows_padding:
            kept["token_ranges"] = ranges.astype(np.int32)
    return kept


def _alone(tester: Tester, index: Index, concept: int) -> Mask:
    return tester.of_formula(tables.masks(index, np.array([[4 * concept + tables.AND]]))[0])


def _for_each(
    work: Callable[[int, Counted], None], units: Sequence[int], counter: Counter, progress: bool
) -> None:
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        done = itertools.chain.from_iterable(
            pool.map(lambda pending: work(pending[0], pending[1]()), chunk)
            for chunk in counter.chunks(units)
        )
        for _ in tqdm(done, "Searching", len(units), leave=False, disable=not progress):
            pass
    except BaseException:
        counter.stop[0] = True
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class _Search:
    """The data that all units share, and a row of results each. Threads write different rows."""

    def __init__(self, collector: Collector) -> None:
        self._collector, self._options, atoms = collector, collector.options, collector.atoms
        self._leaves = collector.concepts._leaves
        self._index = Index.of(collector.concepts._columns, atoms.weights(collector.fit))
        self._positions = int(self._index.sizes.sum())
        samples = np.arange(len(collector.fit))
        partners = [np.where(collector.fit, samples, -1)]
        if self._options.held_out:
            groups, lengths, seed = collector.groups, collector.lengths, self._options.seed
            partners.append(splits.shuffled_partners(groups, collector.fit, lengths, seed))
            self._cross_fit = CrossFit(collector, self._search)
            self._tester = Tester(collector)
            self._of_concept = lru_cache(_KEPT_MASKS)(partial(_alone, self._tester, self._index))
        kind = DeviceCounter if collector.device else Counter
        self.counter = kind(collector, self._index, partners)
        count, length = len(collector.units), self._options.length
        self.formulas: list[list[str] | None] = [None] * count
        self.regions = [np.zeros(0, np.int16)] * count
        self.numbers: dict[str, np.ndarray] = {
            **{name: np.full((count, length), np.nan) for name in SCORES},
            **{n: np.full(count, np.nan) for n in ("threshold", "active", "chance_iou", "p_value")},
            "least_p": np.full(count, np.nan),
            "concept_p": np.full((count, length), np.nan),
            "matched_groups": np.zeros(count, np.int64),
            "length": np.zeros(count, np.int64),
            "shown_samples": np.full((count, stored.SHOWN), -1),
            "status": np.zeros(count, np.uint8),
            "top_samples": np.full((count, TOP_SAMPLES), -1),
            "top_positions": np.full((count, TOP_SAMPLES), -1),
            "top_values": np.full((count, TOP_SAMPLES), np.nan, np.float32),
            "fires": np.zeros((count, (len(samples) + 7) // 8), np.uint8),
        }
        if len(collector.grid) == 2 and not collector.boolean:
            shape = (count, stored.SHOWN, *stored.heat_shape(collector.grid))
            self.numbers["heat"] = np.zeros(shape, np.uint8)

    def explain(self, unit: int, counted: Counted) -> None:
        """Fill in one unit's row."""
        numbers = self.numbers
        numbers["threshold"][unit] = counted.threshold
        self._record_firing(unit, *counted.peaks)
        atoms, folds = self._collector.atoms, self._collector.folds
        everywhere, shape = np.arange(len(folds)), (folds.max() + 1, len(self._index.sizes))
        hits = thresholding.hits_by_segment(counted.runs, everywhere, atoms)
        by_fold = thresholding.hits_by_atom(hits, atoms.starts, atoms.atom, folds, shape)
        fit = by_fold[1:].sum(0)
        active = int(fit.sum())
        numbers["active"][unit] = active / self._positions
        status = self._status(unit, active)
        if status == "explained":
            scores, chains = self._with_xor(self._index, fit, counted.best(FIT, fit))
            status = status if scores[0] else "no concept"
        numbers["status"][unit] = STATUSES.index(status)
        if status != "explained":
            return
        numbers["iou"][unit], formulas = scores, list[Formula]()
        gains = np.diff(scores, prepend=0) > 0
        for level, chain in enumerate(chains):
            if gains[level]:
                steps = tables.trimmed(self._index, chain[chain >= 0]).tolist()
                own = formula.chain((_OPERATORS[s % 4], self._leaves[s // 4]) for s in steps)
            chain[:] = steps + [-1] * (len(chain) - len(steps))
            formulas.append(own)
        self.formulas[unit] = list(map(str, formulas))
        masks, level = tables.masks(self._index, chains), int(np.flatnonzero(gains)[-1])
        if self._options.held_out:
            counts = self._cross_fit.counts(hits, by_fold, masks)
            level = self._run_controls(unit, counted, counts, formulas, masks, gains)
        numbers["length"][unit] = level + 1
        peaks = np.full(len(atoms.segments), -np.inf, np.float32)
        peaks[counted.peaks[0]] = counted.peaks[1]
        numbers["shown_samples"][unit], self.regions[unit] = by_sample.examine(
            masks[level],
            counted.runs,
            hits,
            (atoms.segments, atoms.starts, atoms.atom, atoms.sizes),
            peaks,
            numbers["top_samples"][unit],
        )
        if "heat" in numbers:
            maps = self._collector.maps(unit, numbers["shown_samples"][unit], counted.threshold)
            low, high = min(counted.threshold, 0), numbers["top_values"][unit, 0]
            numbers["heat"][unit] = stored.heat_maps(maps, low, high)

    def _run_controls(
        self,
        unit: int,
        counted: Counted,
        counts: tuple[Counts, Counts],
        formulas: list[Formula],
        masks: UInt64[np.ndarray, "length word"],
        gains: Bool[np.ndarray, " length"],
    ) -> int:
        """Choose one of the formulas, and test it. Returns its index."""
        numbers, tester, shuffled = self.numbers, self._tester, counted.shuffled()
        best = self._with_xor(self._index, shuffled, counted.best(SHUFFLED, shuffled))
        numbers["shuffled_iou"][unit] = best[0]
        overlaps, unions = counts
        same = np.maximum.accumulate(np.arange(len(gains)) * gains)  # the first with this formula
        held_out = numbers["held_out_iou"][unit] = (overlaps.sum(1) / unions.sum(1))[same]
        active, tested = tester.of_unit(counted.runs), {}
        for level in reversed(cross_fit.improving(overlaps, unions, np.flatnonzero(gains))):
            holds = tester.of_formula(masks[level])
            chance = tester.chance_iou(active, holds)
            p_value = tester.p_value(active, holds, formulas[level].length)
            tested[level] = (p_value if held_out[level] > chance else 1.0, chance, holds)
            if tested[level][0] <= _CONVINCING:
                break
        level = min(tested, key=lambda level: (tested[level][0], level))
        (p_value, numbers["chance_iou"][unit], holds), shown = tested[level], formulas[level]
        numbers["p_value"][unit] = numbers["least_p"][unit] = p_value
        if p_value * len(self.formulas) > FALSE_DISCOVERY_RATE:  # otherwise it passes for sure
            perfect = (tester.p_value(own, own, shown.length) for own in (active, holds))
            numbers["least_p"][unit] = max(perfect)
        numbers["matched_groups"][unit] = min(map(tester.group_count, (active, holds)))
        for place, leaf in enumerate(shown._positive()):
            if shown.length > 1:
                alone = self._of_concept(
                    self._collector.concepts._column_of[leaf._kind, leaf._name]
                )
                p_value = tester.p_value(active, alone, 1)
            numbers["concept_p"][unit, place] = p_value
        return level

    def _search(self, index: Index, hits: Int[np.ndarray, " atom"]) -> Any:
        return self._with_xor(index, hits, self.counter.search(index, hits))

    def _with_xor(self, index: Index, hits: Int[np.ndarray, " atom"], best: Any) -> Any:
        wanted = self._options.xor and self._options.length > 1 and best[0][0]
        return with_xor(index, hits, *map(np.ascontiguousarray, best)) if wanted else best

    def gather(self, processes: ProcessGroup) -> None:
        """Fill in the numbers for the units of the other processes."""
        own = {name: processes.share(values) for name, values in self.numbers.items()}
        for rank, theirs in enumerate(processes.gather(own)):
            for name, values in theirs.items():
                self.numbers[name][rank :: processes.size] = values

    def _status(self, unit: int, active: int) -> str:
        threshold, peak = self.numbers["threshold"][unit], self.numbers["top_values"][unit, 0]
        if active == 0:
            return "saturated" if self._collector.by_quantile and threshold > 0 else "dead"
        if active == self._positions:
            return "always on"
        if self._collector.by_quantile and self._collector.even.dips(unit, threshold, peak):
            values = self._collector.top.read(unit)[1]
            if 2 * (values > 0).sum() < (values > threshold).sum():
                return "inhibited"
        return "rare" if active < self._options.min_active * self._positions else "explained"

    def _record_firing(
        self, unit: int, samples: np.ndarray, values: np.ndarray, positions: np.ndarray
    ) -> None:
        fires = np.zeros(len(self._collector.fit), bool)
        fires[samples] = True
        self.numbers["fires"][unit] = np.packbits(fires)
        top = np.flatnonzero(values >= np.sort(values)[-TOP_SAMPLES:][:1].max(initial=-np.inf))
        top = top[np.lexsort((samples[top], -values[top]))[:TOP_SAMPLES]]
        for name, found in (("samples", samples), ("values", values), ("positions", positions)):
            self.numbers[f"top_{name}"][unit, : len(top)] = found[top]

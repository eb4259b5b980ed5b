"""Finding each unit's formula from the collected activations, and running its controls."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from compolens.core.checks import warn
from compolens.core.results.saved import to_json
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.core.runtime.seeds import derive
from compolens.neurons import formula
from compolens.neurons.activations import splits
from compolens.neurons.activations.collector import Collector
from compolens.neurons.activations.sketch import TOP_SAMPLES
from compolens.neurons.activations.thresholding import Runs
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.explanations import SCORES, STATUSES, Explanations
from compolens.neurons.search import by_sample, significance, tables
from compolens.neurons.search.counting import (
    FIT,
    HELD_OUT,
    SHUFFLED,
    Counted,
    Counter,
    DeviceCounter,
)
from compolens.neurons.search.significance import Layout, Tested
from compolens.neurons.search.tables import Index
from compolens.neurons.views import stored, tokens
from compolens.stats.permutation import q_values

_OPERATORS = {tables.OR: formula.OR, tables.AND: formula.AND, tables.AND_NOT: formula.NOT}
_JUNK_RATE = 0.1  # a bound on the chance that a useless term stays in a short formula


def search(
    collector: Collector,
    settings: dict[str, Any],
    processes: ProcessGroup = SINGLE_PROCESS,
    tokenizer: Any = None,
) -> Explanations:
    """Explain all the units of a closed collector. Processes divide the units among them."""
    job, options, count = _Search(collector), collector.options, len(collector.units)
    limit = significance.first_limit(count)
    own = processes.share(range(count))
    with processes.fail_together():
        _for_each(partial(job.explain, limit=limit), own, job.counter, options.progress)
    job.gather(processes, list(job.numbers))
    job.formulas = processes.interleave(processes.share(job.formulas))
    job.regions = processes.interleave(processes.share(job.regions))
    p_values = job.numbers["p_value"]
    while (finer := significance.finer_limit(p_values[~np.isnan(p_values)], limit)) > limit:
        undecided = [unit for unit in own if p_values[unit] <= significance.MATCHES / (limit + 1)]
        limit = max(finer, 2 * limit)
        _for_each(partial(job.retest, limit=limit), undecided, job.counter, options.progress)
        job.gather(processes, ["p_value"])
    numbers = job.numbers | {"q_value": q_values(p_values), "unit": collector.units}
    numbers |= {"held_out": collector.held, "upper_threshold": collector.bounds[1]}
    numbers |= _for_views(collector, job, tokenizer)
    low, high = json.loads(to_json([as_numpy(end).astype(float) for end in options.ends]))
    settings = settings | {
        "length": options.length,
        "beam": options.beam,
        "top_fraction": options.fraction if collector.by_quantile else None,
        "threshold": low,
        "upper_threshold": high,
        "units": None if options.units is None else collector.units.tolist(),
        "min_active": options.min_active,
        "held_out": options.held_out,
        "groups": int(collector.groups.max()) + 1,
        "seed": options.seed,
        "permutations": limit if options.held_out else 0,
        "concepts": len(collector.concepts.names),
        "grid": list(collector.grid),
        "site_units": collector.site_units,
    }
    tensors = {name: torch.tensor(values, device="cpu") for name, values in numbers.items()}
    record: dict[str, Any] = {"settings": settings, "formulas": job.formulas}
    record["kinds"] = {
        name: kind for name, kind in collector.concepts._source.kinds.items() if kind
    }
    record["held_out_groups"] = len(np.unique(collector.groups[collector.held]))
    found = Explanations._build(record, tensors)
    if found._has_no_power:
        warn(found._evidence())
    return found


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


def _iou(overlap: float, both_sizes: float) -> float:
    return overlap / (both_sizes - overlap) if both_sizes else 0.0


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
            seed, lengths = self._options.seed, collector.lengths
            self._held_sizes = atoms.weights(collector.held)
            self._layout = Layout.of(atoms, collector.groups, collector.held, lengths, seed)
            partners.append(
                splits.shuffled_partners(collector.groups, collector.fit, lengths, seed)
            )
            partners.append(np.where(collector.held, samples, -1))
        kind = DeviceCounter if collector.device else Counter
        self.counter = kind(collector, self._index, partners)
        count, length = len(collector.units), self._options.length
        self.formulas: list[list[str] | None] = [None] * count
        self.regions = [np.zeros(0, np.int16)] * count
        self._fit_groups = np.where(collector.fit, collector.groups, -1)
        self._bar = math.log(len(_OPERATORS) * len(self._leaves) / _JUNK_RATE)
        self._chains: dict[int, np.ndarray] = {}
        self.numbers: dict[str, np.ndarray] = {
            **{name: np.full((count, length), np.nan) for name in SCORES},
            **{n: np.full(count, np.nan) for n in ("threshold", "active", "chance_iou", "p_value")},
            "least_p": np.full(count, np.nan),
            "active_groups": np.zeros(count, np.int64),
            "short_length": np.zeros(count, np.int64),
            "shown_samples": np.full((count, stored.SHOWN), -1),
            "status": np.zeros(count, np.uint8),
            "top_samples": np.full((count, TOP_SAMPLES), -1),
            "top_positions": np.full((count, TOP_SAMPLES), -1),
            "top_values": np.full((count, TOP_SAMPLES), np.nan, np.float32),
            "fires": np.zeros((count, (len(samples) + 7) // 8), np.uint8),
        }

    def explain(self, unit: int, counted: Counted, limit: int) -> None:
        """Fill in one unit's row."""
        numbers = self.numbers
        numbers["threshold"][unit] = counted.threshold
        self._record_firing(unit, *counted.peaks)
        hits = counted.hits(FIT)
        active = int(hits.sum())
        numbers["active"][unit] = active / self._positions
        status = self._status(unit, active)
        if status == "explained":
            scores, chains = counted.best(FIT, hits)
            status = status if scores[0] else "no concept"
        numbers["status"][unit] = STATUSES.index(status)
        if status != "explained":
            return
        numbers["iou"][unit], self._chains[unit] = scores, chains[-1]
        texts: list[str] = []
        masks: list[np.ndarray] = []  # of each length's formula, as a bit for each atom
        new = np.flatnonzero(np.diff(scores, prepend=0) > 0)  # the lengths that gain anything
        for level, chain in enumerate(chains):
            if level in new:
                steps, bits = self._trimmed(chain)
                text = str(formula.chain((_OPERATORS[s % 3], self._leaves[s // 3]) for s in steps))
            texts.append(text)
            masks.append(bits)
        self.formulas[unit] = texts
        self._examine(unit, counted, np.stack(masks)[new], new + 1)
        if self._options.held_out:
            self._run_controls(unit, counted, masks, limit)

    def _examine(self, unit: int, counted: Counted, masks: np.ndarray, lengths: np.ndarray) -> None:
        atoms, numbers = self._collector.atoms, self.numbers
        peaks = np.full(len(atoms.segments), -np.inf, np.float32)
        peaks[counted.peaks[0]] = counted.peaks[1]
        short, numbers["shown_samples"][unit], self.regions[unit] = by_sample.examine(
            masks,
            counted.runs,
            (atoms.segments, atoms.starts, atoms.atom, atoms.sizes),
            self._fit_groups,
            lengths,
            (self._positions, self._bar),
            peaks,
            numbers["top_samples"][unit],
        )
        numbers["short_length"][unit] = lengths[short]

    def _run_controls(
        self, unit: int, counted: Counted, masks: list[np.ndarray], limit: int
    ) -> None:
        numbers, hits = self.numbers, counted.hits(HELD_OUT)
        active = hits.sum()
        for level, bits in enumerate(masks):
            size, overlap = tables.sums_inside(bits, self._held_sizes, hits)
            numbers["held_out_iou"][unit, level] = _iou(overlap, active + size)
        numbers["shuffled_iou"][unit] = counted.best(SHUFFLED, counted.hits(SHUFFLED))[0]
        tested = self._test(unit, counted.runs, masks[-1], limit)
        numbers["p_value"][unit], recall, numbers["least_p"][unit] = tested[:3]
        numbers["active_groups"][unit] = tested.active_groups
        numbers["chance_iou"][unit] = _iou(min(recall * active, (active + size) / 2), active + size)

    def retest(self, unit: int, counted: Counted, limit: int) -> None:
        """Work out one unit's p-value again, with more permutations."""
        bits = self._trimmed(self._chains[unit])[1]
        self.numbers["p_value"][unit] = self._test(unit, counted.runs, bits, limit)[0]

    def gather(self, processes: ProcessGroup, names: list[str]) -> None:
        """Fill in these columns for the units of the other processes."""
        own = {name: processes.share(self.numbers[name]) for name in names}
        for rank, theirs in enumerate(processes.gather(own)):
            for name in names:
                self.numbers[name][rank :: processes.size] = theirs[name]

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

    def _trimmed(self, chain: np.ndarray) -> tuple[list[int], np.ndarray]:
        steps = chain[chain >= 0]
        used, bits = tables.trimmed(self._index, steps)
        return steps[used].tolist(), bits

    def _test(self, unit: int, runs: Runs, bits: np.ndarray, limit: int) -> Tested:
        seed = derive(self._options.seed, "permutations", int(self._collector.units[unit]))
        atoms = self._collector.atoms
        return significance.permutation_test(self._layout, atoms, runs, bits, limit, seed)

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

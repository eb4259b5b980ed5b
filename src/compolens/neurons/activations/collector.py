"""Matching batches of activations to the concepts' samples and positions."""

import math
from collections import ChainMap
from collections.abc import Callable
from typing import IO

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from compolens.core.data.groups import connected
from compolens.core.names import brief
from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.activations import thresholding
from compolens.neurons.activations.on_device import DeviceSieve, search_device
from compolens.neurons.activations.pooling import Pool, pooled
from compolens.neurons.activations.sketch import Contexts, EvenSample
from compolens.neurons.activations.thresholding import Axis, Runs
from compolens.neurons.activations.top_values import SAMPLE_SHIFT, LoopSieve, Sieve, TopValues
from compolens.neurons.concepts.atoms import Atoms
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence import repeats, splits
from compolens.neurons.dependence.near_copies import Profiles
from compolens.neurons.options import Options

Values = Shaped[Tensor, "sample unit *position"]
Real = Bool[Tensor, "sample *position"]
Samples = Int[np.ndarray, " sample"]

_LEADING_TOKENS = (0, 1, 2, 5)  # the usual numbers, for activations that come without a model
_USUAL_TOKENS = 16  # in a sentence, where only the first batch's are known


class Collector:
    """Collects the chosen units' activations, keeping only those that may pass the threshold.

    Attributes:
        atoms: The concepts, with the activations' padding; set by `close`.
        groups, folds, fit: Each sample's group and fold, and whether it is outside fold 0; final
            after `close`.
        grid: The shape of one sample's activations.
        top: The kept activations.
        device: Where torch operations do the search; `None` if the CPU's loops do.
        leading: How many tokens come before a ViT's patches, if its model has said.
        lengths: Each sample's number of positions, before any pooling; complete after `close`.
        even: An even sample of all the activations.
        profiles: What tells near copies.
        contexts: For text, the activations around the highest ones.
        ids: The tokens of the samples that have no parse, with -1 on padding.
    """

    atoms: Atoms
    grid: tuple[int, ...]
    top: TopValues
    device: torch.device | None
    leading: int | None = None
    _sieve: Sieve

    def __init__(self, concepts: Concepts, options: Options, file: IO[bytes]) -> None:
        self.concepts, self.options, self._file = concepts, options, file
        self._count, self._position = concepts.shape[0], concepts.shape[1:]
        self.groups = splits.group_ids(options.groups, self._count)
        self._split()  # refuses too few groups before any data is read
        self.profiles = Profiles()
        self._seen = np.zeros(self._count, bool)
        self._real: list[tuple[Samples, np.ndarray]] = []
        self._widths = np.zeros(self._count, np.int64)
        self.axes: tuple[Axis, Axis] | None = None
        self.lengths = np.zeros(self._count, np.int64)
        self.contexts: Contexts | None = None
        self.ids: dict[int, list[int]] = {}

    @property
    def started(self) -> bool:
        """Whether any batch has been added."""
        return hasattr(self, "top")

    @property
    def knows_padding(self) -> bool:
        """Whether any batch came with a mask."""
        return bool(self._real)

    def add(
        self,
        values: Values,
        samples: Samples,
        real: Real | None = None,
        ids: Tensor | None = None,
        pool: Pool | None = None,
    ) -> None:
        """Add a batch. `real` is false on padding, and `ids` are the tokens, if it has any."""
        self._mark_seen(samples, len(values))
        if pool:
            values, self.lengths[samples] = pooled(values, real, pool)
            real = ids = None
        if real is not None and real.shape != (len(values), *values.shape[2:]):
            raise ValueError(
                f"The activations have {len(values)} samples and positions of shape "
                f"{tuple(values.shape[2:])}, but the tokens or the mask have shape "
                f"{tuple(real.shape)}. Choose a site with a vector per token, or set unit_dim=."
            )
        if real is None and values.ndim == 3 and len(self._position) == 2:
            values = _patch_grid(values, self._position, self.leading)
        if not self.started:
            self._start(values, real)
        self._require_same_layout(values)
        self.profiles.add(values.detach(), samples, real)
        values = values.detach().reshape(*values.shape[:2], -1)
        real = None if real is None else real.cpu().reshape(len(real), -1).bool()
        if self.by_quantile and (self.top.floors < 0).any():
            self.even.add_to_lowest(values, samples, real)
        if self.options.units is not None:
            values = values[:, torch.from_numpy(self.units).to(values.device)]
        values = values.to(self.device or "cpu")
        values = values.view(torch.uint8) if self.boolean else values.float()
        if self.concepts._source.parses is not None:
            values, real = self._aligned_to_parses(values, samples, real, ids)
        elif real is not None:
            self._require_padded_alike(real)
            self._real.append((samples, real.numpy().copy()))
            if ids is not None and ids.shape == real.shape:
                self.ids |= zip(samples.tolist(), ids.cpu().where(real, -1).tolist(), strict=True)
        if real is not None:
            padding = ~real[:, None].to(values.device)
            values = values.masked_fill(padding, 0 if self.boolean else -math.inf)
        self._widths[samples] = values.shape[2]
        self.top.add(values, samples, self._sieve)
        self.even.add(values, samples, real)
        if self.contexts:
            self.contexts.add(values, samples)

    def gather(self, processes: ProcessGroup, file: IO[bytes]) -> None:
        """Add the other processes' samples, for the units that this process will explain."""
        processes.require_same(units=(self.site_units, self.boolean, self.axes and self.grid))
        gathered = processes.gather([self._seen, self._widths, self._real, self.lengths, self.ids])
        seen, widths, real, lengths, ids = zip(*gathered, strict=True)
        if len(twice := np.flatnonzero(np.sum(seen, 0) > 1)):
            raise ValueError(
                f"Sample {brief(twice.tolist())} came to more than one process. Each needs its own "
                "share; a loader that accelerate prepared needs even_batches=False."
            )
        self._seen, self._widths = np.any(seen, 0), np.max(widths, 0)
        self._real = [part for parts in real for part in parts]
        self.lengths, self.ids = np.max(lengths, 0), dict(ChainMap(*ids))
        self.even.gather(processes)
        self.profiles.gather(processes)
        if self.contexts:
            self.contexts.gather(processes)
        self.top.close()
        self.top = self.top.gathered(processes, file)

    def close(
        self, keys_of: Callable[[list[int]], repeats.Keys], of_images: splits.Groups | None = None
    ) -> None:
        """Finish collecting all samples, and split them.

        `keys_of` is as in `repeats.grouped`. `of_images` are the groups that the inputs show.
        """
        if not self._seen.all():
            raise ValueError(
                f"The data has {self._seen.sum()} samples, but the concepts have {self._count}. "
                "They must be the same samples (a loader must not have drop_last=True)."
            )
        self.top.close()
        self.even.close()
        del self._sieve
        atoms, widest = self.concepts._atoms, int(self._widths.max())
        if not self._position:
            atoms = atoms.repeated(widest)
        elif len(self._position) == 1 and widest < self._position[0]:
            raise self._mismatch((widest,))
        if self._real or self._widths.min() < widest:
            real = np.arange(widest) < self._widths[:, None]
            for samples, rows in self._real:
                real[samples, : rows.shape[1]] = rows
            atoms = atoms.within(real)
        self.atoms, self.grid = atoms, (widest,) if len(self.grid) == 1 else self.grid
        counts = atoms.per_sample()
        self.lengths = self.lengths if self.lengths.any() else counts
        if self.options.held_out:
            near = (
                self.profiles.groups(self.concepts) if self.options.groups is None else self.groups
            )
            if of_images is not None:
                near = connected(np.stack([near, -1 - of_images], 1).tolist())
            self.groups = repeats.grouped(near, self.concepts, keys_of)
            self._split()
        self.value_count = int((self._widths if self.axes else counts).sum())
        if not counts[self.fit].any():
            raise ValueError("Every position is padding. The mask must be false on padding only.")
        if 0 < self.top.rank < thresholding.rank_of(self.options.fraction, self.value_count):
            raise ValueError(
                "The first batch has far fewer positions than the rest, so too few activations "
                "were kept to find the quantile. Pad it to their length."
            )

    def unit(self, index: int) -> tuple[float, Runs, tuple[np.ndarray, ...]]:
        """A chosen unit's threshold, its runs of active positions, and `thresholding.peaks`."""
        cells, values = self.top.stored(index)
        low, high = self.bounds[:, index]
        if self.boolean:
            peaks = thresholding.peaks(cells, np.ones_like(values), low, high)
            return float(low), thresholding.stored_runs(cells, values), peaks
        if self.top.rank:
            floor, share = float(self.top.floors[index]), self.options.fraction
            low = thresholding.quantile(values, floor, share, self.value_count)
        if self.axes:
            runs = thresholding.upsampled_runs(cells, values, low, high, *self.axes)
        else:
            runs = thresholding.direct_runs(cells, values, low, high)
        return float(low), runs, thresholding.peaks(cells, values, low, high)

    def maps(self, index: int, samples: Samples, low: float) -> Float[np.ndarray, "sample *grid"]:
        """A chosen unit's values, as far as they are sure to be kept; -inf for the rest."""
        cells, values = self.top.read(index)
        maps = np.full((len(samples), math.prod(self.grid)), -np.inf, np.float32)
        kept = values.max(1) > low
        rows, slots = np.nonzero((cells >> SAMPLE_SHIFT)[kept, None] == samples)
        columns = (cells[kept][rows, None] & thresholding.POSITION) + np.arange(values.shape[1])
        maps[slots[:, None], columns] = values[kept][rows]
        return maps.reshape(-1, *self.grid)

    def _split(self) -> None:
        self.folds = splits.folds(self.groups, self.options.held_out, self.options.seed)
        self.fit = self.folds > 0

    def _start(self, values: Values, real: Real | None) -> None:
        options, position = self.options, self._position
        self.grid, self.boolean = tuple(values.shape[2:]), values.dtype == torch.bool
        self.site_units = values.shape[1]
        self.units = options.chosen_units(self.site_units)
        self.bounds = options.bounds(self.site_units)
        self.by_quantile = options.threshold is None and not self.boolean
        if self.boolean:
            if options.threshold is not None or options.top_fraction is not None:
                raise ValueError("Bool activations take no threshold and no top_fraction.")
            self.bounds[0] = 0
        most = math.prod(self.grid)  # positions that a sample can have
        if len(self.grid) == 1 and len(position) < 2:  # batches of text differ in length
            most = position[0] if position else max(4 * most, 128)
        elif position and self.grid != position:
            if self.boolean or real is not None or not _can_upsample(self.grid, position):
                raise self._mismatch(self.grid)
            self.axes = Axis.of(self.grid[0], position[0]), Axis.of(self.grid[1], position[1])
        rank = thresholding.rank_of(options.fraction, most * self._count) + 1
        width = most if self.axes else 1
        rank = rank if self.by_quantile else 0
        self.top = TopValues(self.bounds[0], rank, width, self._file, self.boolean)
        searched = self._count * len(self.units) * math.prod(position or self.grid)
        self.device = search_device(values.device, searched)
        sizes = len(self.units), self.top.rank
        self._sieve = DeviceSieve(*sizes, self.device) if self.device else LoopSieve(*sizes)
        cells = self._count * math.prod(self.grid)
        if len(self.grid) == 1:
            cells = int(self.concepts._atoms.sizes.sum()) * (1 if position else _USUAL_TOKENS)
            self.contexts = None if self.boolean else Contexts(self.bounds)
        self.even = EvenSample(cells, self.site_units)

    def _require_same_layout(self, values: Values) -> None:
        grid = tuple(values.shape[2:])
        same_grid = grid == self.grid or len(grid) == len(self.grid) == 1
        same_type = (values.dtype == torch.bool) == self.boolean
        if not (same_grid and same_type and values.shape[1] == self.site_units):
            raise ValueError(
                f"The activations change shape between batches: {self.site_units} units at "
                f"{self.grid}, then {values.shape[1]} at {grid}. Give all inputs one size, and "
                "check unit_dim=."
            )
        parsed = self.concepts._source.parses is not None
        if len(self._position) == 1 and not parsed and grid[0] > self._position[0]:
            raise self._mismatch(grid)

    def _require_padded_alike(self, real: Bool[Tensor, "sample position"]) -> None:
        if len(self._position) == 1 and real.shape[1] < self._position[0] and not real[:, 0].all():
            raise ValueError(
                f"This batch is padded on the left to {real.shape[1]} tokens, but the concepts "
                f"have {self._position[0]} positions. Pad every batch to that many tokens."
            )

    def _aligned_to_parses(
        self, values: Tensor, samples: Samples, real: Tensor | None, ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Move each sentence's tokens to the left, and check that they are the parsed ones."""
        expected = [(self.concepts._source.parses or [])[sample][1].ids for sample in samples]
        lengths, width = torch.tensor([len(row) for row in expected], device="cpu"), values.shape[2]
        if real is None:
            if width != self._position[0]:
                raise self._mismatch((width,))
            real = torch.arange(width, device="cpu") < lengths[:, None]
        rows = None if ids is None else ids.cpu()
        for row, tokens in enumerate(expected):
            found = tokens if rows is None or None in tokens else rows[row, real[row]].tolist()
            if found != tokens or real[row].sum() != len(tokens):
                raise ValueError(
                    f"Sample {samples[row]} has {int(real[row].sum())} tokens, not the same as "
                    f"the {len(tokens)} of its parse. Give the parsed text, in the same order, "
                    "and build the concepts with from_parses(..., tokenizer=model). Padded ids "
                    "need an attention_mask."
                )
        order = (~real).byte().argsort(stable=True)[:, : self._position[0]]
        values = values.gather(2, order[:, None].to(values.device).expand(-1, values.shape[1], -1))
        is_word = self.concepts._atoms.segments[samples, : order.shape[1]] > 0
        return values, torch.from_numpy(is_word)

    def _mark_seen(self, samples: Samples, count: int) -> None:
        if samples.shape != (count,) or samples.dtype.kind not in "iu":
            raise ValueError(f"index must give one integer for each of a batch's {count} samples.")
        if not 0 <= samples.min() <= samples.max() < self._count:
            raise ValueError(
                f"The data has sample {samples.max() if samples.min() >= 0 else samples.min()}, "
                f"but the concepts have {self._count} samples. They must be the same samples, "
                "and the site's first axis must count them."
            )
        distinct, times = np.unique(samples, return_counts=True)
        if len(twice := distinct[(times > 1) | self._seen[distinct]]):
            raise ValueError(f"index gives sample {brief(twice.tolist())} more than once.")
        self._seen[samples] = True

    def _mismatch(self, grid: tuple[int, ...]) -> ValueError:
        hint = "Only float maps that are smaller, with the same proportions, are upsampled."
        if len(self._position) == 1:
            hint = "Check the special tokens: TransformerLens puts BOS first."
        elif not grid:
            hint = "For one value a sample, use concepts.pooled()."
        return ValueError(
            f"The activations have positions of shape {grid}, but the concepts have "
            f"{self._position}. {hint} If the units are on another axis, set unit_dim=."
        )


def _can_upsample(grid: tuple[int, ...], position: tuple[int, ...]) -> bool:
    if len(grid) != 2 or len(position) != 2 or grid[0] > position[0] or grid[1] > position[1]:
        return False
    # A network's strides round each side of its maps by less than one.
    return abs(grid[0] * position[1] - grid[1] * position[0]) < max(position)


def _patch_grid(values: Values, position: tuple[int, ...], known: int | None) -> Values:
    """A ViT's tokens as a map of the concepts' proportions, without class and register tokens."""
    for leading in _LEADING_TOKENS if known is None else (known, 0):
        count = max(values.shape[2] - leading, 1)
        rows = max(round(math.sqrt(count * position[0] / position[1])), 1)
        if rows > 1 and count * position[0] == rows * rows * position[1]:
            return values[:, :, leading:].unflatten(2, (rows, -1))
    return values

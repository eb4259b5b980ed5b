"""What is kept of the activations under the threshold: an even sample, and each peak's context."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup

BINS, TOP_SAMPLES = 32, 8
WINDOW, BEFORE_PEAK = 32, 20  # in tokens
_FEWEST, _MOST, _OF_ALL_UNITS = 512, 4096, 2**24  # values in the even sample
# GELU, SiLU, Mish and hard swish dip to between -0.16 and -0.38, and return to 0 from below.
_DEEPEST_DIP, _PILE, _TAIL = -0.5, 5, 0.02

Values = Shaped[Tensor, "sample unit position"]
Samples = Int[np.ndarray, " sample"]


class EvenSample:
    """Every n-th value of each unit, however the samples are batched.

    Args:
        cells: About how many values each unit has.
        units: How many units the site has.
    """

    def __init__(self, cells: int, units: int) -> None:
        self._stride = max(cells // int(np.clip(_OF_ALL_UNITS // units, _FEWEST, _MOST)), 1)
        self._parts: list[Float[np.ndarray, "cell unit"]] = []
        self._lowest = np.full(_PILE, np.inf, np.float32)

    def add(self, values: Values, samples: Samples, real: Tensor | None) -> None:
        """Add values of the chosen units."""
        self._parts.append(self._drawn(values, samples, real))

    def add_to_lowest(self, values: Values, samples: Samples, real: Tensor | None) -> None:
        """Add values of all the site's units, so that no status depends on which were chosen."""
        drawn = self._drawn(values, samples, real)
        self._keep_lowest([drawn[drawn < min(self._lowest[-1], 0)]])

    def gather(self, processes: ProcessGroup) -> None:
        """Add what the other processes drew."""
        parts, lowest = zip(*processes.gather([self._parts, self._lowest]), strict=True)
        self._parts = [part for own in parts for part in own]
        self._keep_lowest([own for rank, own in enumerate(lowest) if rank != processes.rank])

    def close(self) -> None:
        """Finish collecting."""
        self._values, self._parts = np.concatenate(self._parts), []
        self._minima = self._values.min(0, initial=np.inf)

    def dips(self, unit: int, threshold: float, peak: float) -> bool:
        """Whether a unit's highest values include those of its most negative inputs.

        That takes a function that dips below 0 and returns. Either values pile up at the bottom
        of the dip, or the unit has no positive value and its highest all but vanish.
        """
        bottom, fifth = self._lowest[[0, -1]]
        if not (threshold < 0 and bottom > _DEEPEST_DIP):
            return False
        return fifth <= 0.99 * bottom or (peak <= 0 and threshold > _TAIL * self._minima[unit])

    def histograms(self, peaks: Float[np.ndarray, " unit"]) -> dict[str, np.ndarray]:
        """Each unit's counts in bins of equal width, from its lowest value to its peak."""
        low = np.nan_to_num(self._minima, posinf=0)
        high = np.fmax(self._values.max(0, initial=-np.inf), np.fmax(peaks, low))
        high = np.where(high > low, high, low + 1)
        bins = ((self._values - low) / (high - low) * BINS).astype(np.int32).clip(max=BINS - 1)
        counts = np.bincount((bins + BINS * np.arange(len(low))).ravel(), None, BINS * len(low))
        return {
            "histogram": counts.reshape(-1, BINS).astype(np.int32),
            "histogram_range": np.stack([low, high], 1),
        }

    def _drawn(self, values: Values, samples: Samples, real: Tensor | None) -> np.ndarray:
        offsets = samples.astype(np.int64) * 2654435761 >> 11  # Knuth's multiplicative hash
        chosen = (offsets[:, None] + np.arange(values.shape[2])) % self._stride == 0
        cells = np.nonzero(chosen if real is None else chosen & real.numpy())
        rows, positions = (torch.from_numpy(index).to(values.device) for index in cells)
        drawn = values[rows, :, positions].float().numpy(force=True)
        return drawn[np.isfinite(drawn).all(1)]  # -inf may stand for padding

    def _keep_lowest(self, parts: list[np.ndarray]) -> None:
        self._lowest = np.sort(np.concatenate([self._lowest, *parts]))[:_PILE]


class Contexts:
    """For each unit, its values around its peak in each of its top sentences."""

    def __init__(self, bounds: Float[np.ndarray, "2 unit"]) -> None:
        self._high, self._bar = bounds[1], np.nextafter(bounds[0], np.float32(np.inf))
        self._parts: list[list[np.ndarray]] = []  # units, samples, peaks, values

    def add(self, values: Values, samples: Samples) -> None:
        """Add a batch, with -inf on padding."""
        high, bar = (torch.from_numpy(x).to(values.device) for x in (self._high, self._bar))
        bounded = np.isfinite(self._high).any()
        inside = values.masked_fill(values > high[:, None], -torch.inf) if bounded else values
        peaks = inside.amax(2)
        bar = bar.maximum(peaks.topk(min(TOP_SAMPLES, len(peaks)), dim=0).values[-1])
        rows, units = (peaks >= bar).nonzero().T
        starts = (inside[rows, units].argmax(1) - BEFORE_PEAK).clamp(min=0)
        columns = starts[:, None] + torch.arange(WINDOW, device=values.device)
        around = values[rows[:, None], units[:, None], columns.clamp(max=values.shape[2] - 1)]
        around = around.masked_fill((columns >= values.shape[2]) | around.isinf(), torch.nan)
        found = [part.numpy(force=True) for part in (units, rows, peaks[rows, units], around)]
        self._parts.append([found[0], samples[found[1]], *found[2:]])
        if sum(len(part[0]) for part in self._parts) > 2 * TOP_SAMPLES * len(self._bar):
            self._keep_the_top()

    def gather(self, processes: ProcessGroup) -> None:
        """Add the other processes' sentences."""
        self._parts = [part for own in processes.gather(self._parts) for part in own]

    def around(self, top: Bool[np.ndarray, "unit rank"]) -> Float[np.ndarray, "unit rank token"]:
        """The values, in the order of the top samples. `top` marks the ranks that a unit has."""
        ranks, values = self._keep_the_top(), np.full((*top.shape, WINDOW), np.nan, np.float32)
        units, *_, around = self._parts[0]
        values[units, ranks] = around
        return np.where(top[..., None], values, np.nan)

    def _keep_the_top(self) -> Int[np.ndarray, " row"]:
        units, samples, peaks, _ = parts = list(map(np.concatenate, zip(*self._parts, strict=True)))
        order = np.lexsort((samples, -peaks, units))
        ranks = np.arange(len(order)) - units[order].searchsorted(units[order])
        last = order[ranks == TOP_SAMPLES - 1]
        self._bar[units[last]] = peaks[last]
        self._parts = [[part[order[ranks < TOP_SAMPLES]] for part in parts]]
        return ranks[ranks < TOP_SAMPLES]

"""Drawing the units of a random control. A seed gives one control on all devices."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from compolens.subnetworks.sets.masking import Mask

_MOST_BINS, _UNITS_IN_A_BIN = 32, 4
_ROUNDS = 4
_IN_THE_CACHE = 2**16


def draw(
    kept: Mask,
    pool: Mask | None,
    magnitudes: Float[Tensor, "*units"] | None,
    rng: np.random.Generator,
) -> Mask:
    """As many units as are kept, uniformly from the pool, or from all if there is none.

    What the pool lacks comes from outside it. With `magnitudes`, each bin of units of similar
    magnitude keeps its count.
    """
    flat, device = kept.flatten(), kept.device
    pool = torch.ones_like(flat) if pool is None else pool.flatten().to(device)
    if magnitudes is None:
        return _uniformly(flat, pool, rng).view(kept.shape)
    candidates = (pool | flat).nonzero()[:, 0]
    ordered = candidates[magnitudes.flatten().to(device)[candidates].argsort(stable=True)]
    drawn = torch.zeros_like(flat)
    for units in ordered.tensor_split(min(max(len(ordered) // _UNITS_IN_A_BIN, 1), _MOST_BINS)):
        drawn[units] = _uniformly(flat[units], pool[units], rng)
    return drawn.view(kept.shape)


def _uniformly(kept: Mask, pool: Mask, rng: np.random.Generator) -> Mask:
    drawn, count = torch.zeros_like(pool), int(kept.count_nonzero())
    if pool.all():  # the same draw as below, without a list of all entries
        return drawn.index_fill_(0, _shuffled(len(pool), count, rng, pool.device), True)
    for candidates in (pool, ~pool):
        if count:
            indices = candidates.nonzero()[:, 0]
            chosen = _shuffled(len(indices), min(count, len(indices)), rng, pool.device)
            drawn.index_fill_(0, indices[chosen], True)
            count -= len(chosen)
    return drawn


def _shuffled(
    total: int, count: int, rng: np.random.Generator, device: torch.device
) -> Int[Tensor, " count"]:
    """The first `count` numbers of a random order of `range(total)`, in integer arithmetic alone.

    The order is a Feistel network's: each half of a number's bits is in turn flipped by a random
    function of the other half. Numbers past the range are skipped (Black and Rogaway, 2002).
    """
    bits = total.bit_length()
    low_bits, high_bits = bits // 2, bits - bits // 2
    flips = [
        torch.from_numpy(rng.integers(2**of, size=(_ROUNDS, 2**by), dtype=np.int32)).to(device)
        for of, by in ((high_bits, low_bits), (low_bits, high_bits))
    ]
    parts, start = [torch.arange(0, device=device)], 0
    while count:
        size = _IN_THE_CACHE if device.type == "cpu" else 2 * count
        numbers = torch.arange(start, start := min(start + size, 2**bits), device=device)
        high, low = (numbers >> low_bits).int(), (numbers & 2**low_bits - 1).int()
        for of_high, of_low in zip(*flips, strict=True):
            high ^= of_high.index_select(0, low)
            low ^= of_low.index_select(0, high)
        numbers = high.long() << low_bits | low
        parts.append(numbers[numbers < total][:count])
        count -= len(parts[-1])
    return torch.cat(parts)

"""How a learned mask does when what it dropped is restored at random.

A circuit that the model uses works whatever else is there. One that the mask has built out of the
model's weights needs the rest to be gone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compolens.core.data.stream import Batches
from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.core.results.result import Record
from compolens.core.runtime import seeds
from compolens.subnetworks.sets import controls
from compolens.subnetworks.sets.masking import Mask

SHARES = (0.0, 0.25, 0.5, 1.0)
_HELD_OUT = 4  # validation batches for each draw, at most
_SLIGHT = 0.1  # of a lead over the random mask


def draws_for(steps: int) -> int:
    """How many draws a run of so many steps can afford. Each takes five passes a batch."""
    return min(max(steps // 50, 1), 16)


def spread(count: int, total: int) -> set[int]:
    """One index from each of `count` stretches of the data, which may be sorted by class."""
    stretches = np.array_split(np.arange(total), min(count, total) or 1) if count else []
    rng = seeds.numpy_generator(0, "restored batches")
    return {int(rng.choice(stretch)) for stretch in stretches if len(stretch)}


def held_out(validation: Batches, draws: int) -> list[Any]:
    """The validation batches to measure on."""
    chosen = spread(_HELD_OUT * draws, validation.count or sum(1 for _ in validation))
    return [batch for index, batch in enumerate(validation) if index in chosen]


def pools(magnitudes: Mapping[str, Tensor]) -> dict[str, Mask]:
    """The units that do not read as zero, for the groups in which some do."""
    return {group: own != 0 for group, own in magnitudes.items() if not own.all()}


def measure(
    kept: Mapping[str, Mask],
    searched: Callable[[str], Mask | None],
    loss: Callable[[dict[str, Tensor], int], float],
    examples: Sequence[int],
    seed: int,
) -> list[dict[str, Any]]:
    """A row for each share that is restored, and one for a random mask.

    Args:
        kept: The mask, for each group of units.
        searched: The units of a group that the mask could have kept, or `None` for all.
        loss: With exactly these units, on the batches of this draw.
        examples: How many each draw has.
        seed: Fixes the draws, on all devices.
    """
    losses = defaultdict[tuple[str, float], list[float]](list)
    for draw in range(len(examples)):
        rng = partial(seeds.numpy_generator, seed, "restoration", draw)
        for share in SHARES:
            units = {group: _restored(own, share, rng(group)) for group, own in kept.items()}
            losses["found", share].append(loss(units, draw))
            units.clear()  # only one draw is in memory at a time
        units = {g: controls.draw(own, searched(g), None, rng(g)) for g, own in kept.items()}
        losses["random", 0.0].append(loss(units, draw))
        units.clear()
    return [
        {"mask": mask, "restored": share, "loss": mean if math.isfinite(mean) else None}
        for (mask, share), values in losses.items()
        for mean in [sum(v * n for v, n in zip(values, examples, strict=True)) / sum(examples)]
    ]


def _restored(kept: Mask, share: float, rng: np.random.Generator) -> Mask:
    if share in (0, 1):
        return torch.ones_like(kept) if share else kept
    # A byte for each unit: a float would take four times the memory, and far longer.
    noise = rng.bit_generator.random_raw(-(-kept.numel() // 8)).view(np.uint8)[: kept.numel()]
    return torch.from_numpy(noise < round(256 * share)).view(kept.shape).to(kept.device) | kept


def table(record: Record | None) -> DataFrame:
    """The rows of a subnetwork's record of this, if it has one."""
    rows = record["rows"] if record else []
    return frame(rows, ["mask", "restored", "loss"]).astype({"restored": float, "loss": float})


def in_words(record: Record) -> str:
    """The losses, and how much of what the mask gains is lost again."""
    losses = [math.nan if row["loss"] is None else row["loss"] for row in record["rows"]]
    alone, quarter, half, whole, chance = losses
    count = record["batches"]
    words = (
        f"On {count} {record['data']} batch{'es' * (count > 1)}, its loss is {alone:.3g}, and a "
        f"random mask's {chance:.3g}.\nWith a quarter, half and all of the rest restored at "
        f"random, it is {quarter:.3g}, {half:.3g} and {whole:.3g}."
    )
    if not math.isfinite(sum(losses)):
        return words
    if (lead := chance - alone) <= _SLIGHT * max(chance - whole, 0):
        return f"{words}\nOn these batches it is hardly better than the random mask, if at all."
    undone = (max(quarter, half, whole) - alone) / lead
    amount = "none" if undone < 0.005 else "all" if undone > 0.995 else f"up to {undone:.0%}"
    words += f"\nThat undoes {amount} of its lead over the random mask"
    # A random mask also breaks all else that the model does, which makes any share look small.
    if undone < 0.5 and whole - alone > _SLIGHT * lead:
        return (
            f"{words}. But it beats the whole model, so part of that lead is the mask's own work."
        )
    return (
        f"{words} (little, for a circuit that the model uses; most, for one that the mask built)."
    )

"""From scores to a mask of an exact size."""

import struct
from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.subnetworks.selection.units import Selection

Scores = Mapping[str, Float[Tensor, "..."]]
Kept = dict[str, Bool[Tensor, "..."]]

_INFINITY = 0x7F800000  # its bits in float32


def keep_best(scores: Scores, sizes: Mapping[str, int], entries: int) -> Kept:
    """The highest-scoring units that hold `entries` entries, or as near as whole units come."""
    if set(sizes.values()) == {1}:
        return _keep_entries(scores, entries)
    flat = torch.cat([score.cpu() for score in scores.values()])
    cost = [sizes[group] for group, score in scores.items() for _ in range(len(score))]
    kept, smallest = [False] * len(flat), min(cost)
    for unit in flat.argsort(descending=True, stable=True).tolist():
        if cost[unit] - entries < smallest / 2:
            kept[unit] = True
            entries -= cost[unit]
    parts = torch.tensor(kept, device="cpu").split([len(score) for score in scores.values()])
    return {group: part.to(scores[group].device) for group, part in zip(scores, parts, strict=True)}


def keep_largest(selection: Selection, density: float) -> Kept:
    """Magnitude pruning: the same share of each weight or layer, rounded to the exact total."""
    scores = selection.magnitudes()
    for score in scores.values():
        position = (1 - density) * (score.numel() - 1)
        ranks = int(position), min(int(position) + 1, score.numel() - 1)
        if score.is_cpu:
            below, above = (score.flatten().kthvalue(rank + 1).values for rank in ranks)
        else:  # where `kthvalue` would give a whole tensor to one block of threads
            below, above = score.flatten().sort().values[list(ranks)]
        score /= torch.lerp(below, above, position % 1).clamp(min=1e-20)
    return keep_best(scores, selection.unit_sizes(), round(density * selection.size))


def _keep_entries(scores: Scores, count: int) -> Kept:
    # Bisection over the float32 values, where a sort would need several copies of the scores.
    low, high = -_INFINITY, _INFINITY
    while low < high:
        middle = (low + high) // 2
        above = sum(int((score > _float_at(middle)).count_nonzero()) for score in scores.values())
        if above == count:
            low = high = middle
        elif above > count:
            low = middle + 1
        else:
            high = middle
    threshold = _float_at(low)
    kept = {group: score > threshold for group, score in scores.items()}
    missing = count - sum(int(mask.count_nonzero()) for mask in kept.values())
    for group, score in scores.items():
        if missing:  # ties go to the earliest entries
            tied = (score == threshold).flatten().nonzero()[:missing, 0]
            kept[group].view(-1)[tied] = True
            missing -= len(tied)
    return kept


def _float_at(rank: int) -> float:
    """The float32 value with this rank among all float32 values, where 0.0 has rank 0."""
    value = struct.unpack("f", struct.pack("i", abs(rank)))[0]
    return value if rank >= 0 else -value

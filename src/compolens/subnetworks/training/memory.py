"""The bytes that a search needs beside the model and its activations, and whether they fit."""

import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import torch

from compolens.hosts.weights.naming import Weight
from compolens.subnetworks.selection.units import Selection
from compolens.subnetworks.training import gates
from compolens.subnetworks.training.settings import Settings

_WORKING = 24  # temporary bytes for each entry of the one weight that is being updated


@dataclass(frozen=True)
class MemoryNeeds:
    """The properties of a search that decide how much memory it needs.

    Attributes:
        trains: Whether it learns scores.
        per_entry: Whether each entry has a score of its own.
        accumulates: Whether gradients are summed over batches.
        masks: How many hard masks it ends with.
        validates: Whether validation makes one more mask during training.
    """

    trains: bool
    per_entry: bool
    accumulates: bool
    masks: int
    validates: bool

    def bytes(self, weights: list[Weight], *, cache_gated: bool) -> int:
        """The peak. With `cache_gated`, each gated weight is kept from one step to the next."""
        during = at_the_end = 0
        for weight in weights:
            stored = weight.parameter
            copies = int(weight.masked or (self.per_entry and not stored.is_contiguous()))
            copies += int(cache_gated and self.per_entry)
            each = copies * stored.element_size()
            if self.per_entry and self.trains:
                # A score and two moments. A small weight's gradient also waits for the step's end.
                each += 8 if stored.numel() >= gates.LARGE else 16
                each += 4 if self.accumulates else 0
                each += self.masks - 1 + int(self.validates)
            during += each * stored.numel()
            at_the_end += (self.masks + 4) * stored.numel() if self.per_entry else 0
        largest = max((weight.parameter.numel() for weight in weights), default=0)
        return max(during, at_the_end) + _WORKING * largest


class Room(NamedTuple):
    """What fits beside all that a search must have."""

    gated_weights: bool  # kept from one step to the next
    gradients: bool  # all at once beside those, as a graph needs them


def spare_room(
    selection: Selection,
    settings: Settings,
    budget: float | None,
    *,
    accumulate: int,
    validates: bool,
) -> Room:
    """What would make the search faster, and fits. Refuses a search that does not fit at all."""
    masks, gated, gradients = len(settings.densities) or 1, True, True
    needs = MemoryNeeds(settings.trains, not selection.units, accumulate > 1, masks, validates)
    for device in {weight.parameter.device for weight in selection.weights.values()}:
        weights = [w for w in selection.weights.values() if w.parameter.device == device]
        room = free_bytes(device) if budget is None else budget
        least, most = (
            needs.bytes(weights, cache_gated=cache_gated) for cache_gated in (False, True)
        )
        if least > room:
            source = "the free memory" if budget is None else "memory_budget"
            raise ValueError(
                f"This search needs {_size(least)} on {device} beside the model and its "
                f"activations, and {source} is {_size(room)}. {_options(needs, weights, room)}"
            )
        # Of the memory that is free, half is left for the activations.
        limit = room if budget is not None else (least + room) / 2
        gated &= most <= limit
        gradients &= most + needs.per_entry * sum(w.parameter.nbytes for w in weights) <= limit
    return Room(gated, gradients)


def free_bytes(device: torch.device) -> float:
    """What can still be allocated, if the device reports it."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu":
        return psutil.virtual_memory().available + psutil.swap_memory().free
    return float("inf")


def _options(needs: MemoryNeeds, weights: list[Weight], room: float) -> str:
    counts = range(1, len(weights))
    fitting = bisect.bisect(
        counts, room, key=lambda n: needs.bytes(weights[-n:], cache_gated=False)
    )
    options = []
    if fitting:
        first = weights[-fitting].name
        options.append(f"the last {fitting} of these {len(weights)} weights, from {first!r}")
    for name, change in {
        "granularity='neuron' or 'head'": replace(needs, per_entry=False),
        "accumulate=1": replace(needs, accumulates=False),
    }.items():
        if (size := change.bytes(weights, cache_gated=False)) <= room:
            options.append(f"{name} ({_size(size)})")
    if not options:
        return "Select smaller weights, or spread the model over more devices with device_map."
    return f"What would fit: {'; '.join(options)}."


def _size(count: float) -> str:
    return f"{count / 1e9:.3g} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"

"""The fingerprints that compolens 0.1.0 saved, which have `weights` and no `parameters`.

A mask's covered its own weights in full. A scrubber's or task vectors' covered a grid of entries
of every matrix.
"""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.batches import digest
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import find_weights

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def like(expected: Mapping[str, Any], host: Host) -> dict[str, Any]:
    """This model's fingerprint, of the same kind as the expected one."""
    weights, places = {}, host.storage.places()
    for name, stored in host.named_parameters():
        if saved := expected["weights"].get(name):
            weight = host.storage.values(places[stored]) if stored in places else stored
            hashed = _grid_hash(weight)
            hashed = hashed if hashed == saved["hash"] else _full_hash(weight)
            weights[name] = {"shape": list(weight.shape), "hash": hashed}
    return {"processing": host.processing(), "weights": weights}


def open_masks(host: Host) -> str:
    """What a scrubber's fingerprint has under `masks`."""
    hashes = [(name, _full_hash(w.read())) for name, w in find_weights(host).items() if w.masked]
    return digest(hashes) if hashes else ""


def _grid_hash(weight: Float[Tensor, "*shape"]) -> str:
    grid = tuple(slice(None, None, -(-size // 8) or 1) for size in weight.shape)
    return digest(weight.detach()[grid])


def _full_hash(weight: Float[Tensor, "*shape"]) -> str:
    integers = _INTEGERS[weight.element_size()]
    bits = weight.detach().contiguous().view(integers).flatten(1)
    return digest([bits.sum(0, dtype=integers), bits.sum(1, dtype=integers)])

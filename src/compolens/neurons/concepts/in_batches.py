"""The concepts at the tokens of a batch, whose padding may differ from theirs."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.neurons.concepts.source import Source


def atoms_at(
    source: Source, samples: np.ndarray, ids: Any, real: Any
) -> Int[np.ndarray, "row column"]:
    """The atom at each token of a batch of these samples, and 0 on its padding."""
    atoms, parses, real = source.atoms.at(samples), source.parses, real.numpy(force=True)
    if parses:  # their positions do not count the padding
        own = [parses[sample][1].ids for sample in samples]
        fits = real.sum(1).tolist() == list(map(len, own))
        if fits and ids is not None:
            given = (row[marks].tolist() for row, marks in zip(ids.cpu(), real, strict=True))
            fits = all(None in ours or ours == row for ours, row in zip(own, given, strict=True))
        columns = (real.cumsum(1) - 1).clip(0, atoms.shape[1] - 1)
    else:
        width = real.shape[1]
        fits = width == atoms.shape[1] or (width < atoms.shape[1] and real[:, 0].all())
        columns = np.broadcast_to(np.arange(width), real.shape)
    if not fits:
        raise ValueError(
            f"The tokens of samples {samples[0]} to {samples[-1]} are not the concepts' "
            "positions. Give the same text, in the same order and with the same padding."
        )
    return np.take_along_axis(atoms, columns, 1) * real


def labels(source: Source, samples: np.ndarray, ids: Any, real: Any) -> Bool[Tensor, "... concept"]:
    """Where each concept holds in a batch of these samples."""
    if len(source.position) > 1:
        raise ValueError("A scrubber needs labels for tokens or whole samples. Use pooled().")
    atoms = source.atoms.at(samples)
    if not source.position:
        atoms = atoms[:, 0]
    elif real is not None:
        atoms = atoms_at(source, samples, ids, real)
    members = source.atoms.members[atoms.ravel()].toarray() != 0
    return torch.from_numpy(members).view(*atoms.shape, -1)

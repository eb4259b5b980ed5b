"""Massive activations (Sun et al., 2024): a few tokens whose norm dwarfs that of all others."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup

_MASSIVE = 10  # times the median norm of the labelled tokens
_REACH, _FAR = 1.5, 5  # times the largest ordinary one: what is spared, and what warns
_DOUBTFUL, _ENOUGH = 3, 256  # times a first median, and the tokens that this is taken from

Tokens = tuple[Float[Tensor, "token width"], Float[Tensor, "token label"]]


@dataclass(frozen=True)
class Outliers:
    """What the norms at one site show.

    Attributes:
        limit: The norm above which a labelled token is massive.
        reach: The norm above which `spare_outliers` leaves any token alone.
        ratio: The largest norm over the largest ordinary one, if some token is far out; else 0.
    """

    limit: float
    reach: float
    ratio: float


class NormScreen:
    """Keeps a site's norms. With `spare`, it holds tokens back until they are known as ordinary."""

    def __init__(self, *, spare: bool) -> None:
        self._spare, self._cut = spare, 0.0
        self._labelled: list[Tensor] = []
        self._others: list[Tensor] = []
        self._waiting: list[Tokens] = []

    def note(self, labelled: Float[Tensor, " token"], others: Float[Tensor, " other"]) -> None:
        """Add the norms of a batch's tokens with a label and without."""
        self._labelled.append(labelled)
        self._others.append(others)

    def passed(self, tokens: Tokens) -> list[Tokens]:
        """Those of these tokens, and of earlier ones, that can go into the fit now."""
        if not self._spare:
            return [tokens]
        fresh = [tokens]
        if not self._cut and sum(map(len, self._labelled)) >= _ENOUGH:
            self._cut = _DOUBTFUL * _median(torch.cat(self._labelled))
            fresh, self._waiting = [*self._waiting, tokens], []
        if not self._cut:
            self._waiting += fresh
            return []
        small, large = zip(*(divided(part, self._cut) for part in fresh), strict=True)
        self._waiting += large
        return list(small)

    def finish(self, processes: ProcessGroup) -> tuple[Outliers, list[Tokens]]:
        """The result over all processes, and the tokens that are still held back."""
        own = [torch.cat(parts).cpu() for parts in (self._labelled, self._others)]
        *gathered, cuts = zip(*processes.gather([*own, self._cut]), strict=True)
        labelled, others = (torch.cat(parts) for parts in gathered)
        limit = max(_MASSIVE * _median(labelled), *cuts) or math.inf
        ordinary = float(labelled.where(labelled <= limit, 0).max()) if len(labelled) else 0
        largest = float(torch.cat([labelled, others]).max())
        massive = labelled[labelled > limit]
        far = ordinary and (len(massive) or largest > _FAR * ordinary)
        # What is left out of the fit is also left alone.
        reach = min(_REACH * ordinary, limit) if len(massive) else _REACH * ordinary
        if largest <= reach:  # nothing here needs sparing, and other data may be a little larger
            reach = max(reach, limit)
        return Outliers(limit, reach, largest / ordinary if far else 0), self._waiting


def norms_of(x: Float[Tensor, "token width"]) -> Float[Tensor, " token"]:
    """In float32 or better."""
    return torch.linalg.vector_norm(x, dim=1, dtype=torch.promote_types(x.dtype, torch.float32))


def divided(tokens: tuple[Tensor, ...], limit: float) -> tuple[Any, Any]:
    """The rows whose norm is within the limit, and the others. NaN counts as within."""
    large = norms_of(tokens[0]) > limit
    return tuple(part[~large] for part in tokens), tuple(part[large] for part in tokens)


def _median(norms: Float[Tensor, " token"]) -> float:
    """Of those that are not zero, as after a ReLU many may be."""
    return float(norms[norms > 0].cpu().median().nan_to_num(0))

"""Taking out of a feature's directions what they owe to another feature that goes with it.

An eraser's directions lean on all that correlates with the feature, so a swap along them can harm
a model that follows a correlate alone. The examples in which the two part show this: they stay
right however far the feature is pushed, and the rest of their activation lies on the far side.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import as_tensor, digest
from compolens.core.runtime.precision import full_precision, with_float64
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import derive
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.editing import editing
from compolens.run.ready import called
from compolens.run.scorer import Score
from compolens.syntax.erasers.leace import Fit, shrunk
from compolens.units.patch import Activation
from compolens.units.subspace import Subspace

_BEYOND = 2  # times as far on the other side of the mean, so that no wide margin withstands it
_FOLDS = 16  # of the examples, whose spread tells a lean from noise
_CLEAR = 2  # standard errors
_SHARPER = 64  # times less shrinkage at most, as a covariance may be singular

# The sums of each token's rest times its coordinates, and in a last column those of their squares.
Sums = Float[Tensor, "*part rank column"]


class Lean:
    """Reverses the feature, and notes in which examples the model stays right."""

    def __init__(self, host: Host, fits: dict[str, Fit]) -> None:
        self._host = host
        self._subspaces = {site: _sharpened(fit, host.device) for site, fit in fits.items()}
        self._by_row: dict[str, Sums] = {}
        self._sums = {
            site: torch.zeros(2, _FOLDS, own.rank, len(own.mean) + 1, device="cpu").double()
            for site, own in self._subspaces.items()
        }

    def applied(self) -> AbstractContextManager[None]:
        """A block in which the feature is reversed. Run each batch through `scored`."""
        return editing(self._host, list(self._subspaces), self._edit, copies=False)

    def scored(self, score: Score, batch: Batch) -> Any:
        """The batch's scores. Their mean alone would not say which examples stay right."""
        self._by_row.clear()
        scores = called(score, batch)
        right = as_tensor(scores).detach().cpu().double()
        start = derive(0, digest(batch.source)) % _FOLDS  # the same in any process
        for site, sums in self._by_row.items():
            if right.ndim and len(right) and not len(sums) % len(right):
                rows = torch.arange(len(sums), device="cpu") % len(right)
                weights = right.reshape(len(right), -1).mean(1)[rows, None, None]
                own = sums.cpu().double().nan_to_num(0, 0, 0)
                both = torch.stack([own, own * weights])
                self._sums[site].index_add_(1, (start + rows) % _FOLDS, both)
        return scores

    def removed(self, processes: ProcessGroup) -> dict[str, Subspace]:
        """The subspaces without their lean."""
        return {
            site: _straightened(own, *torch.stack(processes.gather(self._sums[site])).sum(0))
            for site, own in self._subspaces.items()
        }

    def _edit(self, x: Activation, site: str) -> Activation:
        subspace = self._subspaces[site].like(x)
        values = subspace.read(x)
        if site not in self._by_row:  # a score may run the model again
            flat = x.reshape(len(x), -1, len(subspace.mean)).to(values)
            ordinary = flat.norm(dim=2, keepdim=True) <= (subspace.reach or torch.inf)
            own = values.view(*flat.shape[:2], subspace.rank) * ordinary
            with full_precision(x):
                rest = own.mT @ (flat - subspace.mean - own @ subspace.directions)
            self._by_row[site] = torch.cat([rest, own.square().sum(1)[..., None]], 2)
        return subspace.set(x, -_BEYOND * values)


def _sharpened(fit: Fit, device: torch.device) -> Subspace:
    """Shrinkage makes a readout lean too. With many tokens for each dimension, little is needed."""
    if not fit.subspace.rank:
        return fit.subspace
    directions = fit.subspace.directions.to(device := with_float64(device)).double()
    count = fit.tokens * min(max(fit.tokens // directions.shape[1], 1), _SHARPER)
    readout = torch.linalg.solve(shrunk(fit.covariance.to(device).double(), count), directions.T).T
    return replace(fit.subspace, readout=torch.linalg.solve(readout @ directions.T, readout).cpu())


def _straightened(subspace: Subspace, every: Sums, right: Sums) -> Subspace:
    """Each direction loses its projection on how the examples that stay right differ."""
    share = right[..., -1:].sum(0) / every[..., -1:].sum(0).clamp(min=1e-300)
    folds, directions = (share * every - right)[..., :-1], subspace.directions.cpu().double()
    along, lean = (folds * directions).sum(2), folds.sum(0)
    clear = along.mean(0) > _CLEAR * along.std(0) / _FOLDS**0.5
    # Noise lengthens the lean. Products of different folds are free of that.
    square = lean.square().sum(1)
    signal = (square - folds.square().sum((0, 2))) * _FOLDS / (_FOLDS - 1)
    steps = (along.sum(0) / signal.maximum(square / 4)).where(clear, 0)
    return replace(subspace, directions=directions - steps[:, None] * lean)

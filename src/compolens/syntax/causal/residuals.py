"""Scaling what the labels leave unexplained along the directions of a swap.

If the answers follow the feature, that residual is noise, and its sign does not matter. If they
follow a correlate, the residual holds the right answer wherever the two disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import digest
from compolens.core.runtime.precision import full_precision
from compolens.core.runtime.seeds import generator
from compolens.hosts.sites.editing import editing
from compolens.run.ready import called
from compolens.run.scorer import Score
from compolens.syntax.causal.labelled import LabelledSplit, Tokens, Unlabelled
from compolens.syntax.erasers.leace import Fit, generalized_inverse
from compolens.syntax.erasers.matching import moved_by_a_swap
from compolens.syntax.erasers.outliers import norms_of
from compolens.units.patch import Activation
from compolens.units.subspace import Subspace

_KEY, _SAME = 16, 0.05  # numbers that tell a token; a share of their spread, for rounding
_ROWS = 1024  # that are looked up at once
_TOLD = 0.9  # of the tokens that any site tells apart

Keys = Float[Tensor, "token key"]


class Residuals:
    """Those of one split's labelled tokens.

    A score may run its inputs in any layout, so tokens are known by their activation at one site.
    """

    def __init__(self, split: LabelledSplit, *, unmatched: bool = False) -> None:
        scrubber, self._split = split.scrubber, split
        self._subspaces = {
            site: moved_by_a_swap(fit, scrubber._explained(fit), unmatched=unmatched)
            for site, fit in scrubber._fits.items()
        }
        self._sketches = {site: _sketch(fit, split.seed) for site, fit in scrubber._fits.items()}
        self._keys: dict[str, dict[str, Keys]] = {site: {} for site in self._sketches}
        self._coordinates: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}
        self._widely: dict[str, Subspace] = {}
        self._read()
        # At the embeddings, say, a word looks the same in all contexts. Such sites are left alone.
        counts = [sum(map(_distinct, keys.values())) for keys in self._keys.values()]
        distinct = torch.tensor(split.processes.gather(counts), device="cpu").sum(0)
        self._sites = list(self._keys)[int((distinct >= _TOLD * distinct.max()).long().argmax()) :]
        self._first = self._sites[0]

    def _read(self) -> None:
        """By batch and site, note the coordinates that the labels predict, and the rest."""
        read: dict[str, dict[str, Tensor]] = {site: {} for site in self._subspaces}
        sums: dict[str, Any] = dict.fromkeys(read, 0)

        def visit(tokens: Tokens) -> None:
            name = digest(tokens.batch.source)
            labels = F.pad(tokens.labels.cpu().double(), (1, 0), value=1)
            for site, x in tokens.activations.items():
                self._keys[site][name] = self._sketches[site].like(x).read(x)
                subspace, x = self._subspaces[site], x.cpu().double()
                own = read[site][name] = torch.cat([labels, subspace.read(x)], 1)
                ordinary = norms_of(x := x.flatten(1)) <= (subspace.reach or torch.inf)
                sums[site] += own[ordinary].T @ torch.cat([own, x - subspace.mean], 1)[ordinary]

        self._split.read(visit, for_probe=False)
        for site, subspace in self._subspaces.items():
            total = self._split.processes.sum(sums[site])
            (squares, products), n = total.tensor_split([len(total)], 1), len(total) - subspace.rank
            directions = generalized_inverse(squares)[n:] @ products
            self._widely[site] = replace(subspace, directions=directions)
            weights = generalized_inverse(squares[:n, :n]) @ squares[:n, n:]
            for name, own in read[site].items():
                predicted = own[:, :n] @ weights
                self._coordinates[name, site] = predicted.float(), (own[:, n:] - predicted).float()

    @contextmanager
    def scaled(self, factor: float, *, widely: bool = False) -> Iterator[None]:
        """A block in which they are so many times as large. Run each batch through `scored`.

        `widely` moves all that varies with them, so that both signs give the same covariance.
        """
        self._moved = self._widely if widely else self._subspaces
        self._factor, self._found = factor, torch.zeros((), device=self._split.host.device)
        with editing(self._split.host, self._sites, self._edit, copies=False):
            yield
        counts = float(self._found), sum(map(len, self._keys[self._first].values()))
        found, labelled = map(sum, zip(*self._split.processes.gather(counts), strict=True))
        if 2 * found < labelled:
            raise Unlabelled("The score must run the very inputs that the split has labels for")

    def scored(self, score: Score, batch: Batch) -> Any:
        """The score, with this batch's tokens looked for."""
        self._batch = digest(batch.source)
        return called(score, batch)

    def _edit(self, x: Activation, site: str) -> Activation:
        if not len(self._keys[self._first][self._batch]):
            return x
        if site == self._first:
            self._tokens = self._looked_up(x)
        (rows, known), subspace = self._tokens, self._moved[site].like(x)
        predicted, residual = (part.to(x.device) for part in self._coordinates[self._batch, site])
        target = (predicted + self._factor * residual)[rows.to(x.device)]
        return subspace.set(x.reshape(-1, *subspace.shape), target, known[:, None]).view(x.shape)

    def _looked_up(self, x: Activation) -> tuple[Int[Tensor, " token"], Bool[Tensor, " token"]]:
        """For each token the nearest labelled one, and whether it is that token."""
        own = self._sketches[self._first].like(x).read(x).view(-1, _KEY)
        keys = self._keys[self._first][self._batch]
        with full_precision(x):
            nearest = [torch.cdist(part, keys).min(1) for part in own.split(_ROWS)]
        distances, rows = map(torch.cat, zip(*nearest, strict=True))
        known = distances <= _SAME
        self._found += known.sum().to(self._found)
        return rows, known


def _sketch(fit: Fit, seed: int) -> Subspace:
    """Random coordinates, in which tokens lie about 1 from their mean."""
    mean, drawn = fit.subspace.mean, generator(seed, "keys")
    keys = torch.randn(_KEY, len(mean), generator=drawn, device="cpu")
    keys /= (_KEY * fit.covariance.trace()).sqrt().clamp(min=1e-15)
    return Subspace(fit.subspace.shape, mean, keys, keys)


def _distinct(keys: Keys) -> int:
    return len(keys.round(decimals=3).cpu().unique(dim=0)) if len(keys) else 0

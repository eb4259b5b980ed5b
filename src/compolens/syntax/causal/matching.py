"""A feature's directions, without what they owe to another feature that goes with it.

An eraser's directions lean on all that correlates with the feature, so a swap along them can harm
a model that follows a correlate alone. Tokens that differ in the feature and in little else show
its own directions (matching; Rubin, 1973).
"""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.syntax.erasers.leace import Fit
from compolens.units.subspace import Subspace

_APART = 0.5  # of a token's mean square distance to all, in the feature
_RIDGE = 0.01  # so that coordinates which the labels hardly explain do not move
# Where classes overlap, matched tokens are close. Their labels limit how far that is magnified.
_BY_LABEL = 1 / 3

Places = Float[Tensor, "token axis"]


class Matching:
    """Works in the few axes that span a feature, its readout, and what varies along with it."""

    def __init__(self, fit: Fit, labels: Float[Tensor, "label label"]) -> None:
        self._subspace = own = fit.subspace
        covariance, loadings = fit.labels[1] if fit.labels else labels, fit.loadings.double()
        self._effects = torch.linalg.pinv(covariance, rtol=1e-10, hermitian=True) @ loadings
        self._explained = loadings.T @ self._effects  # the coordinates have unit variance
        along = own.directions @ fit.covariance.to(own.directions)
        self._axes = torch.linalg.qr(torch.cat([own.directions, own.readout, along]).T.double()).Q

    def places(self, x: Float[Tensor, "token width"]) -> Places:
        """Where tokens lie along the axes. A massive one lies nowhere, at NaN."""
        x = x.cpu().double()
        ordinary = x.norm(dim=1, keepdim=True) <= (self._subspace.reach or torch.inf)
        return (x @ self._axes).where(ordinary, torch.nan)

    def subspace(self, places: Places, labels: Float[Tensor, "token label"] | None) -> Subspace:
        """The feature's own. Without labels, what the eraser reads stands in for them."""
        read = places @ (self._explained @ self._subspace.readout.double() @ self._axes).T
        values = read if labels is None else labels.double() @ self._effects
        places, read, values = (x[places.isfinite().all(1)] for x in (places, read, values))
        if not values.numel():
            return self._subspace
        apart = torch.cdist(values, values).square_()
        alike = apart < _APART * apart.mean(1, keepdim=True)
        nearest = torch.cdist(places, places).masked_fill_(alike, torch.inf).argmin(1)
        steps, moves = (x[nearest] - x for x in (read.lerp(values, _BY_LABEL), places))
        squares = steps.T @ steps
        squares.diagonal().add_(_RIDGE * torch.linalg.matrix_norm(squares, 2) + 1e-30)
        own = self._explained @ torch.linalg.solve(squares, steps.T @ moves) @ self._axes.T
        return replace(self._subspace, directions=own)

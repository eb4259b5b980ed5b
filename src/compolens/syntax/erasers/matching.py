"""A feature's directions, without what they owe to another feature that goes with it.

An eraser's directions lean on all that correlates with the feature, so a swap along them can harm
a model that follows a correlate alone. Tokens that differ in their label and in little else show
the feature's own directions (matching; Rubin, 1973).
"""

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.syntax.erasers.leace import Fit

_MATCHED = 1024  # tokens, for which all the others are candidates
_APART = 0.5  # of a token's mean square distance to all, in the feature
_RIDGE = 0.01  # so that coordinates which the labels hardly explain do not move
# Where classes overlap, matched tokens are close. Their labels limit how far that is magnified.
_BY_LABEL = 1 / 3


def own_directions(
    fit: Fit, x: Float[Tensor, "token width"], labels: Float[Tensor, "token label"]
) -> Float[Tensor, "rank width"]:
    """From some of the fit's tokens, in a random order and on the CPU."""
    directions, readout, x = fit.subspace.directions, fit.subspace.readout, x.double()
    if not (len(directions) and len(x)):
        return directions
    # Distances count in the few axes that span the feature, and what varies along with it.
    spanned = torch.cat([directions, readout, directions @ fit.covariance.double()])
    axes, labels = torch.linalg.qr(spanned.T).Q, labels.double() - labels.double().mean(0)
    places, read = x @ axes, x @ readout.T
    values = labels @ torch.linalg.lstsq(labels, read, rcond=1e-8, driver="gelsd").solution
    explained = values.T @ values / len(x)  # the coordinates have unit variance
    apart = torch.cdist(values[:_MATCHED], values).square_()
    alike = apart < _APART * apart.mean(1, keepdim=True)
    nearest = torch.cdist(places[:_MATCHED], places).masked_fill_(alike, torch.inf).argmin(1)
    feature = (read @ explained).lerp(values, _BY_LABEL)
    steps, moves = (own[nearest] - own[:_MATCHED] for own in (feature, places))
    squares = steps.T @ steps
    squares.diagonal().add_(_RIDGE * torch.linalg.matrix_norm(squares, 2) + 1e-30)
    return explained @ torch.linalg.solve(squares, steps.T @ moves) @ axes.T

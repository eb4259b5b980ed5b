"""A feature's directions, without what they owe to another feature that goes with it.

An eraser's directions lean on all that correlates with the feature, so a swap along them can harm
a model that follows a correlate alone. Tokens that differ in their label and in little else show
the feature's own directions (matching; Rubin, 1973).
"""

from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from compolens.syntax.erasers.leace import Fit, shrunk
from compolens.units.subspace import Subspace

_MATCHED = 1024  # tokens, for which all the others are candidates
_ROWS = 32  # of them at once, which stay in the processor's cache
_APART = 0.5  # of a token's mean square distance to all, in the feature
_RIDGE = 0.01  # so that coordinates which the labels hardly explain do not move
# A pair's readouts must differ by this share of the gap between its labels, or one label is wrong.
_STEP = 0.4
_CLOSE, _CALIPER = 0.2, 2  # a quantile of the pairs' distances; further pairs are no real match
_MOVED, _ROUNDING = 0.25, 1e-4  # in deviations of what is moved; as a share of the swap's size
_CLEAN = 0.9  # the share of a code that its labels explain
_LIGHT = 0.03  # of the mean variance, with one token for each dimension
# A ridge, as a share of the mean variance. With less, the readout memorizes a small vocabulary.
_HEAVY = 0.5
_LEVERAGE = 0.8  # at most, as a token's left-out reading divides by 1 minus it

Coordinates = Float[Tensor, "token rank"]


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
    values = _predicted(read, labels)
    explained = values.T @ values / len(x)  # the coordinates have unit variance
    clean = places
    if explained.trace() > _CLEAN * len(explained):
        # Beside a large gap, noise in the feature itself would decide which token is nearest.
        along = x @ (own_axes := _feature_axes(fit)).T
        clean = places - (along - _predicted(along, labels)) @ own_axes @ axes
    unseen = _left_out(fit, x, read, values @ torch.linalg.pinv(explained, rtol=0.05))
    distances, nearest = _matches(clean - clean.mean(0), values, unseen)
    (kept,) = (distances <= _CALIPER * distances.nanquantile(_CLOSE)).nonzero().T
    steps, moves = (own[nearest[kept]] - own[kept] for own in (read @ explained, places))
    squares = steps.T @ steps
    squares.diagonal().add_(_RIDGE * torch.linalg.matrix_norm(squares, 2) + 1e-30)
    return explained @ torch.linalg.solve(squares, steps.T @ moves) @ axes.T


def _matches(
    places: Float[Tensor, "token axis"], values: Coordinates, unseen: Coordinates
) -> tuple[Float[Tensor, " matched"], Int[Tensor, " matched"]]:
    """For the first tokens, the distance to the nearest with another label, or NaN, and which."""
    pairs = (places, places), (values, values), (unseen - _STEP * values, values)
    factors, found = [_as_product(*pair) for pair in pairs], []
    for rows in torch.arange(min(len(places), _MATCHED), device="cpu").split(_ROWS):
        squares, apart, beyond_step = (left[rows] @ right for left, right in factors)
        alike = (apart < _APART * apart.mean(1, keepdim=True)).logical_or_(beyond_step < 0)
        found.append(squares.masked_fill_(alike, torch.inf).min(1))
    squares, nearest = map(torch.cat, zip(*found, strict=True))
    return squares.clamp(min=0).sqrt().nan_to_num(posinf=torch.nan), nearest


def _as_product(a: Coordinates, b: Coordinates) -> tuple[Tensor, Tensor]:
    """Two matrices, whose product has `(a[i] - a[j]) @ (b[i] - b[j])` at `[i, j]`."""
    own = (a * b).sum(1, keepdim=True)
    left, right = ([a], [-2 * a]) if a is b else ([a, b], [-b, -a])
    ones = torch.ones_like(own)
    return torch.cat([*left, own, ones], 1), torch.cat([*right, ones, own], 1).T


def _left_out(
    fit: Fit, x: Float[Tensor, "token width"], read: Coordinates, ideal: Coordinates
) -> Coordinates:
    """What a fit without each token would read. Its own label pulls it, even if that is wrong."""
    root, _ = torch.linalg.cholesky_ex(shrunk(_padded(fit, _ROUNDING), fit.tokens))
    white = torch.linalg.solve_triangular(
        root.float(), (x - fit.subspace.mean).float().T, upper=False
    )
    leverage = (white.square().sum(0) / fit.tokens).nan_to_num(0).clamp(max=_LEVERAGE)[:, None]
    return (read - leverage * ideal) / (1 - leverage)


def _predicted(x: Coordinates, labels: Float[Tensor, "token label"]) -> Coordinates:
    """From centred labels, and without the mean."""
    return labels @ torch.linalg.lstsq(labels, x, rcond=1e-8, driver="gelsd").solution


def scaled_rest(fit: Fit, factor: float) -> Subspace | None:
    """Erasing this scales what a swap still moves besides the feature, if there is any.

    The centre is the value that the feature predicts. At -1, noise does as little harm as before.
    But a correlate that disagrees with the feature is turned round.
    """
    moves, covariance = fit.swapped.directions, fit.covariance.double()
    if not len(moves):
        return None
    feature = _feature_axes(fit)
    _, sizes, axes = torch.linalg.svd(moves - moves @ feature.T @ feature, full_matrices=False)
    axes = axes[sizes > _ROUNDING * moves.norm()]
    variances, turn = torch.linalg.eigh(axes @ covariance @ axes.T)
    axes, spreads = turn.T @ axes, variances.clamp(min=1e-30).sqrt()[:, None]
    _, shifts, turn = torch.linalg.svd(moves @ (axes / spreads).T, full_matrices=False)
    if not len(turn := turn[shifts > _MOVED]):
        return None
    read, write, shared = turn @ (axes / spreads), turn @ (axes * spreads), covariance @ feature.T
    predicted = read @ shared @ torch.linalg.pinv(feature @ shared, hermitian=True) @ feature
    return replace(fit.subspace, readout=read - predicted, directions=(1 - factor) * write)


def moved_by_a_swap(
    fit: Fit, explained: Float[Tensor, "rank rank"], *, unmatched: bool
) -> Subspace:
    """The swap's directions, and apart from them its rest, read with little noise.

    `explained` is the covariance that the labels give to the eraser's coordinates. With
    `unmatched`, the eraser's own directions count too.
    """
    rest, erased = scaled_rest(fit, 0), fit.subspace.directions
    parts = [
        fit.swapped.directions,
        rest.directions if rest else None,
        erased if unmatched else None,
    ]
    moves = torch.cat([part for part in parts if part is not None])
    _, sizes, axes = torch.linalg.svd(moves, full_matrices=False)
    axes = axes[sizes > 10 * _ROUNDING * sizes[:1]]
    within = _padded(fit, _HEAVY) - erased.T @ explained @ erased
    read = torch.linalg.solve(within, axes.T).T
    return replace(fit.subspace, readout=torch.linalg.solve(read @ axes.T, read), directions=axes)


def explained_share(fit: Fit, explained: Float[Tensor, "rank rank"]) -> float:
    """How much of the best code's variance the labels explain, adjusted for the width."""
    axes, free = _feature_axes(fit), 1 - len(fit.covariance) / fit.tokens
    if not len(axes) or free <= 0:
        return 0.0
    moves, total = fit.subspace.directions @ axes.T, axes @ fit.covariance.double() @ axes.T
    share = float((torch.linalg.pinv(total) @ moves.T @ explained @ moves).trace()) / len(axes)
    return 1 - (1 - share) / free


def _feature_axes(fit: Fit) -> Float[Tensor, "rank width"]:
    """Orthonormal. The eraser's own readout is shrunk so far that it may read a correlate too."""
    return torch.linalg.qr(torch.linalg.solve(_padded(fit, 1e-6), fit.subspace.directions.T)).Q.T


def _padded(fit: Fit, least: float) -> Float[Tensor, "width width"]:
    covariance = fit.covariance.double()
    ridge = covariance.diagonal().mean() * (_LIGHT * (len(covariance) / fit.tokens) ** 2 + least)
    return covariance + ridge.clamp(min=1e-30).expand(len(covariance)).diag()

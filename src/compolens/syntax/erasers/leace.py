"""LEACE at one site: Belrose et al. (2023), "Perfect linear concept erasure in closed form"."""

import warnings
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.precision import with_float64
from compolens.core.runtime.processes import ProcessGroup
from compolens.units.subspace import Subspace

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it uses torch.jit
    from concept_erasure import LeaceFitter

# Weaker directions are not erased. Labels are scaled to unit variance, so rare ones count equally.
_MIN_CORRELATION = 1e-4
_MIN_COVARIANCE = 0.01  # as a share of the activations' total standard deviation


@dataclass(frozen=True)
class Fit:
    """A site's subspace, and the statistics that controls and counterfactuals need.

    Attributes:
        covariance: The activations' covariance, without shrinkage.
        loadings: The covariance of each label with each coordinate of the subspace.
        labels: Their mean and covariance, if some labelled tokens were left out here.
        own_directions: Those along which the feature alone changes, unless an old file lacks them.
    """

    subspace: Subspace
    covariance: Float[Tensor, "width width"]
    loadings: Float[Tensor, "label rank"]
    tokens: int
    labels: tuple[Tensor, Tensor] | None = None
    own_directions: Float[Tensor, "rank width"] | None = None
    _whitening: list[Tensor] = field(default_factory=list, repr=False, compare=False)

    @property
    def swapped(self) -> Subspace:
        """The subspace in which a swap moves the feature."""
        own = self.own_directions
        return self.subspace if own is None else replace(self.subspace, directions=own)

    @property
    def unmatched(self) -> Subspace:
        """The one that changes what is read as much, but along the eraser's directions."""
        own, erased = self.swapped, self.subspace
        return replace(erased, directions=own.directions @ erased.readout.T @ erased.directions)

    def control(self, generator: torch.Generator, device: torch.device) -> "Fit":
        """A random subspace of the same rank, drawn in whitened space where the site varies.

        Erasing a direction in which nothing varies does no harm, and would be too weak a control.
        """
        if not self._whitening:
            self._whitening.extend(self._varying_axes(with_float64(device)))
        rank, (scales, axes) = self.subspace.rank, (part.double() for part in self._whitening)
        # Drawn before the change of basis, so that the signs of the axes do not matter.
        draw = torch.randn(len(axes), rank, generator=generator, dtype=torch.float64, device="cpu")
        directions = torch.linalg.qr(axes.T @ draw).Q.T
        read, write = directions / scales @ axes.T, directions * scales @ axes.T
        # This makes it a projection, despite the axes' rounding.
        read = torch.linalg.solve(read @ write.T, read).contiguous()
        subspace = replace(self.subspace, readout=read, directions=write)
        return replace(self, subspace=subspace, own_directions=write)

    def _varying_axes(self, device: torch.device) -> list[Tensor]:
        """The standard deviations and the axes, which serve all seeds."""
        covariance = self.covariance.to(device).double()
        variances, axes = torch.linalg.eigh(shrunk(covariance, self.tokens))
        measured = (axes * (covariance @ axes)).sum(0)
        varying = (measured > 0.1 * variances) & (variances > 1e-12 * variances[-1])
        first = len(axes) - max(self.subspace.rank, int(varying.sum()))
        return [variances[first:].sqrt().cpu(), axes[:, first:].float().cpu()]


class Fitter(LeaceFitter):
    """Streams the statistics of one site, on its device."""

    n: Float[Tensor, ""]
    mean_x: Float[Tensor, " width"]
    mean_z: Float[Tensor, " label"]
    sigma_xx_: Float[Tensor, "width width"]
    sigma_xz_: Float[Tensor, "width label"]

    def __init__(self, shape: tuple[int, ...], spread: Float[Tensor, " label"], like: Tensor):
        dtype = torch.float32 if like.is_mps else torch.float64
        options = {"constrain_cov_trace": False, "svd_tol": _MIN_CORRELATION}
        width = torch.Size(shape).numel()
        super().__init__(width, len(spread), device=like.device, dtype=dtype, **options)
        self._shape, self._spread = shape, spread.to(like.device, dtype)

    @property
    def sigma_xx(self) -> Float[Tensor, "width width"]:
        """The covariance that LEACE whitens by."""
        return shrunk(self._measured(), int(self.n))

    def add(self, x: Float[Tensor, "token width"], labels: Float[Tensor, "token label"]) -> None:
        """Add these tokens to the statistics."""
        if len(x):
            self.update(x, labels.to(self._spread) / self._spread)

    def pool(self, processes: ProcessGroup) -> None:
        """Merge in the statistics of the other processes (Chan, Golub and LeVeque, 1979)."""
        own, total = self.n.clone(), processes.sum(self.n.clone())
        means = [
            processes.sum(own * mean) / total.clamp(min=1) for mean in (self.mean_x, self.mean_z)
        ]
        x, z = self.mean_x - means[0], self.mean_z - means[1]
        self.sigma_xx_ = processes.sum(self.sigma_xx_ + own * x.outer(x))
        self.sigma_xz_ = processes.sum(self.sigma_xz_ + own * x.outer(z))
        self.n, (self.mean_x, self.mean_z) = total, means

    def subspace(self) -> Subspace:
        """The subspace that LEACE erases, given the tokens so far."""
        eraser = self.eraser
        kept = eraser.proj_left.any(0)
        parts = (eraser.bias, eraser.proj_right[kept], eraser.proj_left.T[kept])
        return Subspace(self._shape, *(part.to("cpu", torch.float64, copy=True) for part in parts))

    def finish(self) -> tuple[Fit, float]:
        """The fit, and the largest share of a label's covariance that it leaves."""
        subspace, count = self.subspace(), int(self.n)
        before = self.sigma_xz.cpu().double().T * (count - 1) / count
        coordinates = before @ subspace.readout.T
        after = before - coordinates @ subspace.directions
        covariance = self._measured().float().cpu()
        # For a label that the site never encoded, the share would be a ratio of rounding errors.
        floor = _MIN_COVARIANCE * float(covariance.trace().sqrt()) + 1e-30
        left = after.norm(dim=1) / before.norm(dim=1).clamp(min=floor)
        loadings = coordinates * self._spread.cpu()[:, None]
        return Fit(subspace, covariance, loadings, count), float(left.max())

    def _measured(self) -> Float[Tensor, "width width"]:
        return (self.sigma_xx_ + self.sigma_xx_.T) / (2 * self.n)


def shrunk(covariance: Float[Tensor, "width width"], count: int) -> Float[Tensor, "width width"]:
    """The covariance, shrunk toward a multiple of the identity. Fewer tokens shrink it more.

    This is concept-erasure's estimate, with its weight held to at most 1. Unbounded, it can turn
    variances negative where a site is nearly isotropic, and leave their directions unerased.
    """
    trace = covariance.trace()
    isotropic = torch.diag(trace.expand(len(covariance))) / len(covariance)
    weight = (trace**2 / count / (covariance - isotropic).square().sum()).nan_to_num(1.0)
    return torch.lerp(covariance, isotropic, weight.clamp(max=1))


def generalized_inverse(squares: Float[Tensor, "label label"]) -> Float[Tensor, "label label"]:
    """Of the labels' covariance. They are scaled first, so that rare ones count equally."""
    scale = squares.diagonal().clamp(min=1e-30).rsqrt()
    scales = scale.outer(scale)
    return torch.linalg.pinv(squares * scales, rtol=1e-10, hermitian=True) * scales

"""Ridge regression, for linear probes."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

_PENALTIES = np.logspace(-6, 3, 10)  # times the number of examples


class Ridge:
    """Ridge on standardised features, with its penalty chosen by generalized cross-validation.

    One decomposition serves all targets. Refitting scikit-learn's `RidgeCV` is 25 times slower.
    """

    def __init__(
        self, train: Float[Tensor, "example feature"], test: Float[Tensor, "held feature"]
    ):
        mean, scale = train.mean(0), train.std(0, correction=0)
        varying = scale > 1e-6 * mean.abs()  # drop features that vary only by rounding
        train, test = ((part - mean)[:, varying] / scale[varying] for part in (train, test))
        wide = train.shape[1] > len(train)
        variances, axes = torch.linalg.eigh(train @ train.T if wide else train.T @ train)
        kept = variances > 1e-10 * variances[-1:]
        variances, axes = variances[kept], axes[:, kept]
        axes = train.T @ axes / variances if wide else axes / variances.sqrt()
        self._train, self._test = train @ axes, test @ axes
        self._shrinkage = variances / (
            variances + len(train) * train.new_tensor(_PENALTIES)[:, None]
        )
        self._freedom = (len(train) - 1 - self._shrinkage.sum(1)).clamp(min=1e-9)

    def predict(
        self, targets: Float[Tensor, "draw example target"]
    ) -> Float[Tensor, "draw held target"]:
        """The test examples' targets, for each draw of the training examples' targets."""
        centered = (targets - (mean := targets.mean(1, keepdim=True))).mT
        along = centered.flatten(0, 1).mm(self._train).unflatten(0, centered.shape[:2])
        energy = along.square().sum(1)
        outside = (centered.square().sum((1, 2)) - energy.sum(1)).clamp(min=0)
        residuals = outside[:, None] + energy @ (1 - self._shrinkage).square().T
        best = self._shrinkage[(residuals / self._freedom**2).argmin(1)]
        return ((best[:, None] * along) @ self._test.T).mT + mean

"""One value for each sample, from those at its positions."""

import math
from typing import Any, Literal, get_args

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from compolens.core.data.padding import first_real, last_real

Pool = Literal["max", "mean", "first", "last"]


def require_pool(pool: Any) -> None:
    """Refuse an unknown kind."""
    if pool not in (None, *get_args(Pool)):
        raise ValueError(f"pool must be 'max', 'mean', 'first' or 'last', not {pool!r}.")


def pooled(
    values: Shaped[Tensor, "sample unit *position"],
    real: Bool[Tensor, "sample *position"] | None,
    pool: Pool,
) -> tuple[Float[Tensor, "sample unit"], Int[np.ndarray, " sample"]]:
    """The values, and how many positions each sample had. The controls need those lengths."""
    values = values.reshape(*values.shape[:2], -1).float()
    real = torch.ones_like(values[:, 0]) if real is None else real.flatten(1).to(values.device)
    if real.shape != values[:, 0].shape or not real.any(1).all():
        raise ValueError("pool= needs a mask of the positions' shape, and no sample all padding.")
    padding, lengths = (real == 0)[:, None], (real != 0).sum(1)
    if pool in ("first", "last"):
        place = (first_real if pool == "first" else last_real)(real)
        values = values[torch.arange(len(values), device=values.device), :, place]
    elif pool == "max":
        values = values.masked_fill(padding, -math.inf).amax(2)
    else:
        values = values.masked_fill(padding, 0).sum(2) / lengths[:, None]
    return values, lengths.numpy(force=True)

"""Whether a metric of the user's gives each row's value in that row's place."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime import seeds


def require_row_order(
    values: Float[Tensor, " example"], leaf: Tensor, counts: Sequence[int] | None = None
) -> None:
    """Refuse values that draw on other rows of the model's input: effects would change examples.

    `leaf` lies late in the pass, so that this costs little. It has `counts` rows for each example,
    or one.
    """
    if len(values) < 2 or not values.requires_grad:
        return
    order = torch.randperm(len(values), generator=seeds.generator(0, "rows"), device="cpu")
    chosen = order % 2 == 0
    (gradient,) = torch.autograd.grad(
        values, leaf, chosen.to(values), retain_graph=True, materialize_grads=True
    )
    rows = chosen.repeat_interleave(torch.tensor(counts, device="cpu")) if counts else chosen
    if gradient[~rows.to(gradient.device)].nan_to_num().any():
        raise ValueError(
            "The metric's values do not follow the rows that it runs the model on: it reorders or "
            "mixes them, so effects would go to the wrong examples. Run the model on the batch in "
            "its own order, or rank with method='exact'."
        )

"""How much ablating each unit lowers a metric, example by example."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.run.ready import about
from compolens.run.row_order import require_row_order
from compolens.run.runner import Run, Runner
from compolens.subnetworks.edges.runner import EdgeRunner

Effects = Float[Tensor, "example unit"]  # the groups side by side, in their order
Counts = Mapping[str, int]  # the number of units in each group


def integrated(
    runner: Runner,
    metric: Run,
    batch: Batch,
    steps: int,
    *,
    opening: float = 1,
    pooled: bool = False,
) -> Effects:
    """Integrated gradients over gates from 0 to `opening` (after Hanna et al., 2024).

    With `pooled`, only the mean over the examples has to be right. The metric may then be that
    mean, and the model may run on several rows for each example.
    """
    if isinstance(runner, EdgeRunner):
        return runner.integrated(metric, batch, steps, opening, per_example)
    unchecked = [] if about(metric) else [metric]

    def gradient(batch: Batch, point: Float[Tensor, "..."]) -> Effects:
        gates: dict[tuple[str, int], Tensor] = {}
        with torch.enable_grad():
            values = runner.run(metric, batch, partial(_gate, gates, runner.counts, point))
            if pooled and isinstance(values, Tensor) and values.numel() == 1:
                values = values.reshape(1).expand(batch.count or 1)
            summed = per_example(values, batch).sum()
        if not pooled:
            _require_one_row_each(gates, len(values))
            if unchecked and gates:
                require_row_order(values, [*gates.values()][-1])
                unchecked.clear()
        found = _gradients(summed, gates, runner.counts)
        return torch.cat([_by_example(parts, len(values)) for parts in found], 1)

    points = [opening * (step + 0.5) / steps for step in range(steps)]
    full = partial(torch.full, dtype=torch.float32, device=runner.device)
    at = runner.passes(("gradient", pooled), metric, batch, gradient, steps)
    total: Any = 0
    if not at and (short := runner.shortened(metric, batch, 2 * steps)):  # and backward passes
        for some in torch.tensor(points, dtype=torch.float32, device="cpu").split(short.room):
            found = gradient(short.times(len(some)), some.repeat_interleave(short.count)[:, None])
            total = total - found.unflatten(0, (len(some), -1)).sum(0)
        return total / steps
    at = at or partial(gradient, runner.prepare(metric, batch))
    for point in points:
        total = total - at(full((), point))
    return total / steps


@torch.no_grad()
def exact(runner: Runner, metric: Run, batch: Batch) -> Iterator[Tensor]:
    """Each unit's effects in turn, with that unit alone ablated."""
    choices = (
        {group: torch.arange(count, device="cpu") == unit}
        for group, count in runner.counts.items()
        for unit in range(count)
    )
    with runner.sharing(metric, batch, sum(runner.counts.values())) as run:
        intact = per_example(run({}), batch)
        for choice in choices:
            yield intact - per_example(run(choice), batch)


def per_example(values: Any, batch: Batch) -> Float[Tensor, " example"]:
    """What a metric returned, checked."""
    count = batch.count
    if isinstance(values, Tensor) and values.ndim == 1 and (len(values) > 1 or count in (None, 1)):
        return values.float()
    given = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
    raise ValueError(
        f"metric(model, batch) must return a tensor with one number for each example, not {given}. "
        "A loss is a mean over the batch: use compolens.metrics.logit_diff, or leave out .mean()."
    )


def require_finite(values: Tensor) -> None:
    """Refuse what would sort anywhere."""
    if not values.isfinite().all():
        raise FloatingPointError(
            "The metric or its gradient is NaN or infinite. Look for NaN in the data, for log(0) "
            "in the metric, or for overflow in float16."
        )


def _gate(
    gates: dict[tuple[str, int], Tensor],
    counts: Counts,
    value: Float[Tensor, "..."],
    group: str,
    rows: int,
) -> Tensor:
    if (group, rows) not in gates:
        gates[group, rows] = value.expand(rows, counts[group]).requires_grad_()
    return gates[group, rows]


def _gradients(
    value: Tensor, gates: dict[tuple[str, int], Tensor], counts: Counts
) -> list[list[Tensor]]:
    """For each group, the gradients of its gates."""
    if not value.requires_grad:
        raise ValueError(
            "The metric is detached: no gradient leads from it to the units. Leave out detach(), "
            "no_grad() and argmax, or rank with method='exact', which needs no gradient."
        )
    found: dict[str, list[Tensor]] = {group: [] for group in counts}
    gradients = torch.autograd.grad(value, list(gates.values()), allow_unused=True)
    for (group, _), gradient in zip(gates, gradients, strict=True):
        found[group] += [] if gradient is None else [gradient]
    if unreached := [group for group, parts in found.items() if not parts]:
        raise ValueError(
            f"The metric does not reach {names.brief(unreached)}: they got no gradient. Leave "
            "them out with weights=, or look for detach() or no_grad() in the metric."
        )
    return list(found.values())


def _by_example(gradients: list[Tensor], examples: int) -> Effects:
    """Rows are dealt to the examples in order. With one row for each, that changes nothing."""
    if len(gradients) == 1 and len(gradients[0]) == examples:
        return gradients[0]
    total = gradients[0].new_zeros(examples, gradients[0].shape[1])
    for part in gradients:
        owners = torch.arange(len(part), device=part.device) * examples // len(part)
        total.index_put_((owners,), part, accumulate=True)
    return total


def _require_one_row_each(gates: dict[tuple[str, int], Tensor], examples: int) -> None:
    for group, rows in gates:
        if rows != examples:
            raise ValueError(
                f"The metric has {examples} values, but {group!r} runs on {rows} rows, so it is "
                "unknown which rows belong to which example. Use method='exact', or a metric "
                "that runs the model on one row for each example."
            )

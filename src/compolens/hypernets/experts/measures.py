"""How much each example uses each expert, and what it loses without it."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.hosts.hook import Hook
from compolens.hosts.overrides import overriding
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.expert_groups import Expert
from compolens.run.ready import called
from compolens.run.scorer import Score
from compolens.units.positions import Chosen

ROUTING, CHANGE = "routing weight", "change in the output"


class Measures:
    """Measures a frozen model, batch by batch.

    Attributes:
        use: What "use" means: the router's weight if all layers show it, or else the change that
            removing the expert causes in the model's output. The first batch decides.
    """

    def __init__(
        self,
        host: Host,
        experts: list[Expert],
        score: Score,
        forward: Forward | None,
        positions: Chosen | None,
    ) -> None:
        self._host, self._experts, self._score, self._forward = host, experts, score, forward
        self.use = ROUTING if all(expert.stack is not None for expert in experts) else CHANGE
        self._positions, self._done = positions, 0

    def __call__(self, batch: Batch) -> Float[Tensor, "3 example expert"]:
        """The use, the damage, and the intact model's score."""
        intact = self._scores(batch)
        use = self._routing(batch, len(intact)) if self.use == ROUTING else None
        if use is None:
            if self.use == ROUTING and self._done:
                raise ValueError("The routing could be read for some batches only.")
            self.use, output = CHANGE, self._output(batch, len(intact))
        damages, changes = [], []
        for expert in self._experts:
            with overriding(expert.removal):
                damages.append(intact - self._scores(batch))
                if use is None:
                    change = self._output(batch, len(intact)) - output
                    changes.append(self._mean(batch, _lengths(change)))
        damage, self._done = torch.stack(damages, 1), self._done + len(intact)
        use = torch.stack(changes, 1) if use is None else use
        return torch.stack([use.to(damage), damage, intact[:, None].expand_as(damage)])

    def require_all_used(self) -> None:
        """Refuse a mask that has not a row for each example."""
        given = self._positions and self._positions.given
        if isinstance(given, Tensor) and len(given) not in (1, self._done):
            raise ValueError(f"positions has {len(given)} rows for {self._done} examples.")

    def _scores(self, batch: Batch) -> Float[Tensor, " example"]:
        scores = torch.as_tensor(called(self._score, batch), device=self._host.device)
        if scores.ndim != 1 or len(scores) != (batch.count or len(scores)):
            raise ValueError(
                f"score gave shape {list(scores.shape)} for {batch.count} examples. It "
                "must give one number for each, such as its accuracy or minus its loss."
            )
        return scores.float()

    def _output(self, batch: Batch, count: int) -> Float[Tensor, "example ..."]:
        output = main_output(batch.run(self._forward)).float()
        if output.shape[:1] != (count,):
            raise ValueError(
                f"The model's output has shape {list(output.shape)} for {count} examples. Pass a "
                "forward= that gives a row for each."
            )
        return output

    def _routing(self, batch: Batch, count: int) -> Float[Tensor, "example expert"] | None:
        """Each expert's mean weight over an example's tokens, if each layer is given it once."""
        calls: dict[Any, list[Any]] = {expert.stack: [] for expert in self._experts}

        def note(stack: Any, args: Any, kwargs: dict[str, Any]) -> None:
            calls[stack].append([*args, *kwargs.values()])

        with attached(
            stack.register_forward_pre_hook(Hook(partial(note, stack)), with_kwargs=True)
            for stack in calls
        ):
            batch.run(self._forward)
        parts = []
        for stack, seen in calls.items():
            given = [x for x in seen[0][1:] if isinstance(x, Tensor)] if len(seen) == 1 else []
            chosen = [x for x in given if not x.is_floating_point() and x.ndim == 2]
            weights = [x for x in given if x.is_floating_point()]
            if len(given) != 2 or not (chosen and weights) or chosen[0].shape != weights[0].shape:
                return None
            if len(chosen[0]) % count:
                return None
            width = sum(expert.stack is stack for expert in self._experts)
            dense = weights[0].new_zeros(len(chosen[0]), width + 1, dtype=torch.float32)
            dense.scatter_add_(1, chosen[0].long().clamp(max=width), weights[0].float())
            parts.append(self._mean(batch, dense[:, :width].unflatten(0, (count, -1))))
        return torch.cat(parts, 1)

    def _mean(self, batch: Batch, values: Float[Tensor, "example position ..."]) -> Tensor:
        """Over the chosen positions that are not padding."""
        real = batch.real
        if self._positions is not None:
            real = self._chosen(self._positions, batch, values.shape[:2])
        elif real is None or real.shape != values.shape[:2]:
            return values.mean(1)
        real = (real != 0).to(values).view(*real.shape, *[1] * (values.ndim - 2))
        return (values.where(real > 0, 0)).sum(1) / real.sum(1)

    def _chosen(
        self, chosen: Chosen, batch: Batch, shape: torch.Size
    ) -> Bool[Tensor, "example position"]:
        real = (
            torch.ones(shape, dtype=torch.bool, device="cpu")
            if batch.real is None
            else batch.real.cpu()
        )
        if real.shape != shape or shape[1] == 1:
            raise ValueError(
                f"positions= needs the {self.use} at each token, but it has {shape[1]} for each "
                "example. Leave positions out, or pass a forward= that gives all of them."
            )
        mask = chosen.mask(real, shape[1], batch.layout if chosen.names else None)
        if isinstance(chosen.given, Tensor) and len(mask) > 1:  # a row for each example of the data
            mask = mask[self._done : self._done + len(real)]
            if len(mask) < len(real):
                raise ValueError(f"positions has {len(chosen.given)} rows, and the data has more.")
        if not (has := (mask := mask & real).any(1)).all():
            raise ValueError(
                f"Example {self._done + int(has.int().argmin())} has no token at {chosen}. Choose "
                "positions that all have."
            )
        return mask


def _lengths(change: Float[Tensor, "example ..."]) -> Float[Tensor, "example position"]:
    """The length of the change at each position. An output without positions has one."""
    by_position = change.flatten(2) if change.ndim > 2 else change.view(len(change), 1, -1)
    return by_position.norm(dim=2)

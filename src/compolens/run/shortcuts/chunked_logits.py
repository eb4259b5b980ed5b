"""Losses over the whole vocabulary, which hold the logits of only a few tokens at a time.

Each chunk's gradient is taken at once, back to the last states, and the chunk is then dropped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.core.data.padding import LEFT_OUT
from compolens.core.runtime.recompute import in_checkpoint
from compolens.hosts.adapters.base import main_output
from compolens.hosts.weights.naming import unmasked
from compolens.hosts.weights.neuron_layers import only_multiplies
from compolens.run.shortcuts.block import on_needed_rows, shortcuts_of
from compolens.run.shortcuts.logits import unwatched_unembedding, with_head

CHUNK_ENTRIES = {"cpu": 2**23, "other": 2**27}  # logits in a chunk
_FEWEST_ROWS = 64  # below this, reading the unembedding takes longer than multiplying by it

Rows = Int[Tensor, " row"]  # among all tokens of a batch
LogProbabilities = Float[Tensor, "row token"]
# From some rows' log-probabilities, which it may overwrite: their losses, and the logits' gradient.
Objective = Callable[..., tuple[Float[Tensor, " row"], LogProbabilities]]


@dataclass(frozen=True)
class _Predictions:
    """The logits at some positions, not yet computed."""

    states: Float[Tensor, "row width"]
    weight: Float[Tensor, "token width"]
    bias: Float[Tensor, " token"] | None
    cap: float

    def cross_entropy(self, targets: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """Each row's negative log-probability of its target."""
        targets = targets.to(self.weight.device)[:, None]

        def objective(ours: LogProbabilities, rows: slice) -> tuple[Tensor, Tensor]:
            picked = ours.gather(1, targets[rows])
            return -picked[:, 0], ours.exp_().scatter_(1, targets[rows], picked.expm1())

        return self._losses(objective)

    def divergence_from(self, other: "_Predictions") -> Float[Tensor, " row"]:
        """Each row's KL(other, these)."""

        def objective(ours: LogProbabilities, rows: slice) -> tuple[Tensor, Tensor]:
            theirs = other._logits(other.states[rows]).log_softmax(-1)
            wanted = theirs.exp()
            return theirs.sub_(ours).mul_(wanted).sum(-1), ours.exp_().sub_(wanted)

        return self._losses(objective)

    def _logits(self, states: Float[Tensor, "row width"]) -> Float[Tensor, "row token"]:
        logits = _capped(F.linear(states, self.weight, self.bias), self.cap)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _losses(self, objective: Objective) -> Float[Tensor, " row"]:
        entries = CHUNK_ENTRIES["cpu" if self.weight.is_cpu else "other"]
        size = max(entries // len(self.weight), _FEWEST_ROWS)
        chunks = (slice(start, start + size) for start in range(0, max(len(self.states), 1), size))
        losses = [
            _Chunk.apply(self.states[rows], self._logits, partial(objective, rows=rows))
            for rows in chunks
        ]
        return torch.cat(losses)


class _Chunk(torch.autograd.Function):
    """The losses of some states. It keeps their gradient, and not their logits."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, logits_of: Any, objective: Any) -> Tensor:
        ctx.functions = logits_of, objective
        fixed = states.detach().requires_grad_(states.requires_grad)
        losses, gradient = _with_gradient(fixed, logits_of, objective, differentiable=False)
        ctx.save_for_backward(states, gradient)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Float[Tensor, " row"]) -> Any:
        states, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller wants a second derivative
            _, gradient = _with_gradient(states, *ctx.functions, differentiable=True)
        return (upstream[:, None] * gradient).to(states.dtype), None, None


@torch.enable_grad()
def _with_gradient(states: Tensor, logits_of: Any, objective: Any, *, differentiable: bool) -> Any:
    logits = logits_of(states)
    losses, slopes = objective(logits.detach().log_softmax(-1))
    if not states.requires_grad:
        return losses, None
    if differentiable:  # the slopes are the probabilities, less a constant
        slopes = slopes + logits.softmax(-1) - logits.detach().softmax(-1)
    return losses, torch.autograd.grad(logits, states, slopes, create_graph=differentiable)[0]


def cross_entropies(
    batch: Batch, targets: Int[Tensor, "batch position"]
) -> Float[Tensor, "batch position"] | None:
    """The loss at each position, or 0 without a target; `None` if all logits must be computed."""
    rows = _rows_of(counted := targets != LEFT_OUT)
    if not (ours := _predictions(batch, rows)):
        return None
    return _spread(ours.cross_entropy(targets.flatten()[rows].clamp(min=0)), rows, counted)


def divergences(batch: Batch) -> Float[Tensor, "batch position"] | None:
    """As `cross_entropies`, the KL divergence from the model without its masks."""
    counted = batch.real
    if counted is None or batch.ids is None or counted.shape != batch.ids.shape:
        return None
    if not (ours := _predictions(batch, rows := _rows_of(counted))):
        return None
    with unmasked(batch.host.model), torch.no_grad():
        whole = _predictions(batch, rows)
    return _spread(ours.divergence_from(whole), rows, counted) if whole else None


def _rows_of(counted: Bool[Tensor, "batch position"]) -> Rows:
    """The tokens to predict at. Off the CPU these are all, since choosing would wait for it."""
    every = torch.arange(counted.numel(), device=counted.device)
    return every[counted.flatten()] if counted.is_cpu else every


def _spread(
    values: Float[Tensor, " row"], rows: Rows, counted: Bool[Tensor, "batch position"]
) -> Float[Tensor, "batch position"]:
    spread = values.new_zeros(counted.numel()).index_copy(0, rows.to(values.device), values)
    return spread.view(counted.shape).where(counted.to(values.device), 0)


def _predictions(batch: Batch, rows: Rows) -> _Predictions | None:
    """At these of the batch's tokens; `None` where only the model's own logits will do."""
    found, head = shortcuts_of(batch), unwatched_unembedding(batch.host)
    if not found or not isinstance(head, nn.Linear) or not only_multiplies(head) or in_checkpoint():
        return None
    weight, bias = head.weight, head.bias
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return None
    if found.rows.seen_by_loss():
        return None
    width = batch.tokens["input_ids"].shape[1]

    def run(stand_in: Tensor) -> tuple[list[Tensor], Tensor]:
        seen: list[Tensor] = []

        def unembed(_: Any, states: Tensor) -> Tensor:
            seen.append(states)
            return stand_in.expand(len(states), 1, -1).clone()

        return seen, main_output(with_head(head, unembed, batch.predict))

    if found.logit_cap is None:
        ramp = torch.linspace(-9, 9, len(weight), device=weight.device).sinh().to(weight.dtype)
        with torch.no_grad():
            seen, output = run(ramp)
        whole = [states.shape[:-1] for states in seen] == [batch.tokens["input_ids"].shape]
        found.logit_cap = _cap_that_gives(output, ramp) if whole else math.nan
    if math.isnan(found.logit_cap):
        return None

    def states() -> Tensor:
        (seen,), _ = run(weight.new_zeros(len(weight)))
        return seen[:, -width:].flatten(0, 1)[rows.to(seen.device)].to(weight.device)

    return _Predictions(on_needed_rows(batch, states), weight, bias, found.logit_cap)


def _cap_that_gives(output: Tensor, ramp: Float[Tensor, " token"]) -> float:
    """The soft cap by which a model has turned these logits into its output, if it is one."""
    if output.shape[1:] == (1, len(ramp)):
        given = output[0, 0].to(ramp)
        for cap in (math.inf, float(given[-1])):
            tolerance = 4 * torch.finfo(ramp.dtype).eps
            if torch.allclose(given, _capped(ramp, cap), rtol=tolerance, atol=0):
                return cap
    return math.nan


def _capped(logits: Tensor, cap: float) -> Tensor:
    return logits if cap == math.inf else torch.tanh(logits / cap) * cap

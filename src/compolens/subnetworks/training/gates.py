"""The relaxations that make a binary mask differentiable, and Adam's step on their scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam

from compolens.core.runtime import seeds

Values = Float[Tensor, "*units"]  # one for each unit of a group
Entries = Float[Tensor, "*shape"]  # one for each entry of a weight

FINAL_SHARPNESS = 200.0
# Past this logit a gate is exactly 0 or 1. Denormal weights would slow every matrix product.
SATURATION = 17.0
EXCLUDED = -1e30  # the score of a unit that is left out of the search; no step can move it
MOMENTUM, SECOND_MOMENTUM, EPSILON = 0.9, 0.99, 1e-16  # bfloat16 would round away a 0.999
LARGE = 2**16  # groups of this many units or more get bfloat16 moments and a fused kernel


@dataclass(frozen=True)
class ContinuousSparsification:
    """The gate `sigmoid(sharpness * score)` of Savarese, Silva and Maire (2020)."""

    sharpness: float

    @classmethod
    def at(cls, step: int, progress: float, seed: int) -> "ContinuousSparsification":
        """The gate of a step. It sharpens as the round's `progress` goes from 0 to 1."""
        return cls(FINAL_SHARPNESS**progress)

    def values(self, scores: Values, group: str) -> Values:
        """The gates."""
        logits = scores * self.sharpness
        return logits.sigmoid().masked_fill_(logits < -SATURATION, 0)

    def slopes(self, scores: Values, group: str) -> tuple[Values, Values]:
        """The derivatives of the gates and of the penalty term, with respect to the scores."""
        gates = self.values(scores, group)
        slopes = gates.mul_(1 - gates).mul_(self.sharpness)
        return slopes, slopes


@dataclass(frozen=True)
class HardConcrete:
    """The noisy gate of Louizos, Welling and Kingma (2018), whose noise `seed` fixes."""

    seed: int
    sharpness = 1.0
    temperature = 2 / 3

    @classmethod
    def at(cls, step: int, progress: float, seed: int) -> "HardConcrete":
        """The gate of a step, with noise of its own."""
        return cls(seeds.derive(seed, "noise", step))

    def values(self, scores: Values, group: str) -> Values:
        """The gates."""
        return (1.2 * self._concrete(scores, group) - 0.1).clamp_(0, 1)

    def slopes(self, scores: Values, group: str) -> tuple[Values, Values]:
        """The derivatives of the gates and of their probability of being open."""
        concrete = self._concrete(scores, group)
        unclipped = (concrete > 1 / 12) & (concrete < 11 / 12)
        chance = (scores + self.temperature * math.log(11)).sigmoid_()
        gate_slopes = concrete * (1 - concrete) * unclipped * (1.2 / self.temperature)
        return gate_slopes, chance * (1 - chance)

    def _concrete(self, scores: Values, group: str) -> Values:
        generator = seeds.generator(self.seed, group, device=scores.device)
        noise = torch.empty_like(scores).uniform_(generator=generator).logit_(eps=1e-6)
        return noise.add_(scores).div_(self.temperature).sigmoid_()


Gate = ContinuousSparsification | HardConcrete


class Step(NamedTuple):
    """The hyperparameters of one update.

    Attributes:
        number: Counts from 1, for Adam's bias correction.
        gate: The gate that the forward pass used.
        next_gate: The gate that the next one will use.
        rate: The learning rate.
        penalty: The cost of keeping one entry.
        shift: Subtracted from every score, to steer towards a target density.
    """

    number: int
    gate: Gate
    next_gate: Gate
    rate: float
    penalty: float
    shift: Float[Tensor, ""] | None = None

    @property
    def corrected_rate(self) -> float:
        """The rate with both of Adam's bias corrections folded in."""
        return self.rate * math.sqrt(1 - SECOND_MOMENTUM**self.number) / (1 - MOMENTUM**self.number)


class ScoreState(NamedTuple):
    """The scores of one group of units, in float32, and Adam's moments for them."""

    scores: Values
    mean: Values
    square: Values

    @classmethod
    def start(cls, scores: Values) -> "ScoreState":
        """Fresh moments. A large group stores them in bfloat16, and still computes in float32."""
        dtype = torch.bfloat16 if scores.numel() >= LARGE else torch.float32
        return cls(scores, *(torch.zeros_like(scores, dtype=dtype) for _ in range(2)))

    @property
    def large(self) -> bool:
        """Whether the moments are stored in bfloat16."""
        return self.mean.dtype == torch.bfloat16

    def update(self, gate_grad: Values, step: Step, group: str, unit_size: int) -> None:
        """One Adam step, from the loss's gradient for the gates, which it overwrites."""
        update_scores({group: self}, {group: gate_grad}, step, {group: unit_size})


def update_scores(
    states: Mapping[str, ScoreState],
    gate_grads: Mapping[str, Values],
    step: Step,
    unit_sizes: Mapping[str, int],
) -> None:
    """`ScoreState.update` for several groups, which share the overhead of each operation."""
    updated, gradients, counts = list[ScoreState](), list[Tensor](), list[Tensor]()
    fused = all(gradient.is_cpu or gradient.is_cuda for gradient in gate_grads.values())
    for groups in _alike(step.gate, gate_grads, unit_sizes):
        own = [states[group].scores for group in groups]
        gate_slopes, penalty_slopes = step.gate.slopes(_joined(own), groups[0])
        gradient = _joined([gate_grads[group] for group in groups]).mul_(gate_slopes)
        gradient.add_(penalty_slopes, alpha=step.penalty * unit_sizes[groups[0]])
        gradients += _cut_like(own, gradient)
        updated += (states[group] for group in groups)
        # Fused Adam reads step counts on the device, and the plain one on the CPU: neither waits.
        device = gradient.device if fused else "cpu"
        counts += torch.full((len(own),), step.number - 1, dtype=torch.float32, device=device)
    scores = [state.scores for state in updated]
    if step.shift is not None:
        for values in scores:
            values.sub_(step.shift.to(values.device))
    means, squares = [s.mean.float() for s in updated], [s.square.float() for s in updated]
    adam(
        scores,
        gradients,
        means,
        squares,
        [],
        counts,
        lr=step.rate,
        beta1=MOMENTUM,
        beta2=SECOND_MOMENTUM,
        # Our kernels add EPSILON before the bias correction, and torch adds it after.
        eps=EPSILON / math.sqrt(1 - SECOND_MOMENTUM**step.number),
        weight_decay=0,
        amsgrad=False,
        maximize=False,
        foreach=False,
        fused=fused,
    )
    for state, mean, square in zip(updated, means, squares, strict=True):
        if state.large:
            state.mean.copy_(mean)
            state.square.copy_(square)


def gate_values(gate: Gate, states: Mapping[str, ScoreState]) -> dict[str, Values]:
    """The gates of all groups."""
    scores = {group: state.scores for group, state in states.items()}
    found: dict[str, Values] = {}
    for groups in _alike(gate, scores, {}):
        own = [scores[group] for group in groups]
        found.update(zip(groups, _cut_like(own, gate.values(_joined(own), groups[0])), strict=True))
    return found


def _alike(
    gate: Gate, values: Mapping[str, Values], unit_sizes: Mapping[str, int]
) -> Iterable[list[str]]:
    """Groups that can be computed as one. On a GPU, starting a kernel costs more than its work."""
    alike: dict[object, list[str]] = {}
    for group, own in values.items():
        noise = group if isinstance(gate, HardConcrete) else None
        alike.setdefault((own.device, unit_sizes.get(group), noise), []).append(group)
    return alike.values()


def _joined(parts: Sequence[Values]) -> Float[Tensor, " unit"]:
    return torch.cat([part.flatten() for part in parts]) if parts[1:] else parts[0].flatten()


def _cut_like(parts: Sequence[Values], whole: Float[Tensor, " unit"]) -> list[Values]:
    pieces = whole.split([part.numel() for part in parts])
    return [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]

"""The schedule of a search: its rounds, its initial scores, and steering to a target density."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime import seeds
from compolens.subnetworks.selection.units import Selection
from compolens.subnetworks.training.gates import EPSILON, EXCLUDED, Gate, ScoreState, Step
from compolens.subnetworks.training.pruning import Kept
from compolens.subnetworks.training.settings import METHODS, Settings

_JITTER = 0.01  # breaks the tie between identical units, and makes seeds differ on one batch
_SAMPLE = 2**15
_MAX_SHIFT = 8.0


@dataclass(frozen=True)
class Round:
    """The steps `start <= step < stop`, which anneal the gates once and end in one mask."""

    start: int
    stop: int
    density: float | None

    def gate(self, step: int, settings: Settings) -> Gate:
        """The gate at a step."""
        if (kind := METHODS[settings.method].gate) is None:
            raise ValueError(f"method={settings.method!r} has no gate to train.")
        return kind.at(step, self._progress(step), settings.seed)

    def goal(self, step: int, initial: float) -> float:
        """The mean gate to aim for. It reaches the target halfway (Zhu and Gupta, 2017)."""
        target = initial if self.density is None else self.density
        return target + (initial - target) * max(1 - 2 * self._progress(step), 0) ** 3

    def _progress(self, step: int) -> float:
        return (step - self.start) / (self.stop - self.start)


def rounds(settings: Settings) -> list[Round]:
    """The steps, shared among the target densities from the highest down."""
    targets: list[float | None] = [*sorted(set(settings.densities), reverse=True)] or [None]
    edges = [settings.steps * i // len(targets) for i in range(len(targets) + 1)]
    return [Round(*span, d) for span, d in zip(itertools.pairwise(edges), targets, strict=True)]


def initial_scores(
    selection: Selection, settings: Settings, within: Kept | None
) -> dict[str, ScoreState]:
    """Fresh scores. Units that read as zero, or lie outside `within`, are excluded."""
    learned = {}
    for group, scores in selection.magnitudes().items():
        if within is not None:
            scores *= within[group].to(scores.device)
        excluded = scores == 0
        typical = scores.norm() / (excluded.numel() - excluded.count_nonzero()).clamp(min=1).sqrt()
        scores.div_(typical).log_().clamp_(-4, 4).mul_(settings.magnitude_prior)
        generator = seeds.generator(settings.seed, "scores", group, device=scores.device)
        scores += torch.empty_like(scores).normal_(0, _JITTER, generator=generator)
        learned[group] = ScoreState.start(
            scores.add_(settings.initial_score).masked_fill_(excluded, EXCLUDED)
        )
    return learned


class DensityEstimator:
    """Estimates the density from a fixed sample of the scores, without waiting for the device."""

    def __init__(
        self, selection: Selection, learned: Mapping[str, ScoreState], density: float
    ) -> None:
        self._learned = learned
        self._device = next(iter(learned.values())).scores.device
        units = sum(state.scores.numel() for state in learned.values())
        share = min(1.0, max(_SAMPLE, 1000 / density) / units)  # a thousand kept units, at least
        sizes = selection.unit_sizes()
        self._picks, sample_weights = {}, []
        for group, (scores, *_) in learned.items():
            count = max(round(share * scores.numel()), 1)
            picks = seeds.numpy_generator(0, group).choice(scores.numel(), count, replace=False)
            self._picks[group] = torch.from_numpy(picks).sort().values.to(scores.device)
            each = sizes[group] * scores.numel() / count / selection.size
            sample_weights.append(
                torch.full((count,), each, dtype=torch.float32, device=self._device)
            )
        self._sample_weights = torch.cat(sample_weights)

    def hard(self) -> Float[Tensor, ""]:
        """The share of entries whose score is positive."""
        return self._mean(self._sample() > 0)

    def soft(self, sharpness: float) -> Float[Tensor, ""]:
        """The mean gate."""
        return self._mean((self._sample() * sharpness).sigmoid_())

    def shift(self, goal: float, step: Step) -> Float[Tensor, ""]:
        """What to subtract from every score so that the mean gate is `goal` after this step."""
        # Predict Adam's step from its moments, or it would lift units back over the threshold.
        drift = self._sample("mean") / self._sample("square").sqrt_().add_(EPSILON)
        sample = self._sample().sub_(drift, alpha=step.corrected_rate)
        sharpness = step.next_gate.sharpness
        shift = sample.new_zeros(())
        for halvings in range(1, 19):  # bisection
            mean = self._mean((sample - shift).mul_(sharpness).clamp_(min=-30).sigmoid_())
            shift.add_((mean - goal).sign_(), alpha=_MAX_SHIFT / 2**halvings)
        return shift

    def _sample(self, part: str = "scores") -> Float[Tensor, " sample"]:
        picked = [getattr(self._learned[g], part).take(p) for g, p in self._picks.items()]
        return torch.cat([values.to(self._device, torch.float32) for values in picked])

    def _mean(self, values: Tensor) -> Float[Tensor, ""]:
        return (values * self._sample_weights).sum()

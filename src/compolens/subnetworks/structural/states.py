"""Scoring the model with subnetworks kept alone or removed. Equal states are scored once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import as_tensor, digest
from compolens.run.ready import Function, with_options
from compolens.run.runner import Choice, Runner
from compolens.run.scorer import Score, Scorer, Scores
from compolens.run.scores.likelihoods import right
from compolens.subnetworks.structural.progress import Progress
from compolens.subnetworks.subnetwork import Subnetwork


class State(NamedTuple):
    """The model, intact by default. With `only`, it is scored on that one set."""

    subnetwork: Subnetwork | None = None
    keep: bool = False
    only: str | None = None


class States(ABC):
    """Scores states of one model.

    Attributes:
        alive: All that can be found or drawn as a control; in a pruned model, what is left.
    """

    def __init__(self, alive: Subnetwork) -> None:
        self.alive = alive
        self._known: dict[tuple[Scorer, str, str], np.ndarray] = {}

    def gaps(self, scorer: Scorer, states: Sequence[State]) -> list[Scores] | None:
        """For states that were scored, the share of each gap from twin to prompt that is left."""
        return None

    def scores(self, scorer: Scorer, states: Sequence[State]) -> list[Scores]:
        """The scores of each state."""
        wanted = [_places(scorer, state) for state in states]
        missing = {
            place: state
            for state, places in zip(states, wanted, strict=True)
            for place in places.values()
            if place not in self._known
        }
        self._known |= self._computed(scorer, missing)
        return [{name: self._known[place] for name, place in own.items()} for own in wanted]

    @abstractmethod
    def _computed(self, scorer: Scorer, missing: Mapping[Any, State]) -> dict[Any, np.ndarray]:
        """The scores for each `(scorer, name of a set, key of a state)`."""


class MaskedWeights(States):
    """One state after the other, so that each weight is masked once for all batches."""

    def __init__(
        self, model: Any, alive: Subnetwork, cached: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(alive)
        self._model, self._cached = model, cached

    def _computed(self, scorer: Scorer, missing: Mapping[Any, State]) -> dict[Any, np.ndarray]:
        found: dict[Any, np.ndarray] = {}
        for key, (subnetwork, keep, only) in {k: s for (_, _, k), s in missing.items()}.items():
            block = subnetwork._applied(self._model, keep=keep, stored=True) if subnetwork else None
            with self._cached():
                found |= {(scorer, n, key): s for n, s in scorer(block, only=only).items()}
        return found


class PatchedUnits(States):
    """One batch after the other, so that its counterfactual runs once for all states."""

    def __init__(
        self, runner: Runner, alive: Subnetwork, margin: Function | None, done: Progress
    ) -> None:
        super().__init__(alive)
        self._margin = margin if runner.ablation == "counterfactual" else None
        self._runner, self._done = runner, done
        self._gaps: dict[tuple[Scorer, str, str], np.ndarray] = {}

    def gaps(self, scorer: Scorer, states: Sequence[State]) -> list[Scores] | None:
        """They are known for counterfactuals, if there is a metric, such as a logit difference."""
        if not self._margin:
            return None
        return [{n: self._gaps[at] for n, at in _places(scorer, s).items()} for s in states]

    def _computed(self, scorer: Scorer, missing: Mapping[Any, State]) -> dict[Any, np.ndarray]:
        found: dict[Any, np.ndarray] = {}
        with self._runner.open():
            for name in scorer.batches:
                if places := [place for place in missing if place[1] == name]:
                    choices = [self._ablated(missing[place]) for place in places]
                    each = partial(self._each, [key for *_, key in places], choices)
                    scores = scorer.several(name, each)
                    found |= zip(places, scores, strict=False)
                    self._gaps |= zip(places, scores[len(places) :], strict=False)
        return found

    def _each(
        self, keys: list[str], choices: list[Choice], score: Score, batch: Batch
    ) -> list[Any]:
        """The score under each choice, and then the gap under each, if that is known."""

        def accuracies() -> Tensor:
            found = self._runner.each(score, batch, choices)
            return torch.stack([as_tensor(values).cpu().double() for values in found])

        def scores() -> Tensor:
            if not (margin := self._margin):
                return accuracies()
            found = self._runner.each(margin, batch, [{}, *choices])
            margins = torch.stack([self._runner.on_counterfactual, *found]).cpu().double()
            whole, left = margins[1] - margins[0], margins[2:] - margins[0]
            # A prompt that does no better than its twin has no gap to lose.
            gaps = (left / whole).clamp(0, 1).where(whole > 0, 0)
            follows = (known := with_options(score)) and known.metric
            return torch.cat([right(margins[2:]) if follows else accuracies(), gaps])

        return list(self._done.once((keys, batch.source), scores))

    def _ablated(self, state: State) -> Choice:
        if state.subnetwork is None:
            return {}
        if state.subnetwork is self.alive:
            counts = self._runner.counts.items()
            return {group: torch.ones(n, dtype=torch.bool, device="cpu") for group, n in counts}
        return {group: kept ^ state.keep for group, kept in state.subnetwork._kept_units().items()}


def _places(scorer: Scorer, state: State) -> dict[str, tuple[Scorer, str, str]]:
    """For each set that a state is scored on, the key under which its scores are kept."""
    masks = state.subnetwork._masks.items() if state.subnetwork else ()
    key = digest([state.keep, *masks])
    return {name: (scorer, name, key) for name in scorer.batches if state.only in (None, name)}

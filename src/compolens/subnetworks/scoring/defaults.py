"""The loss, score and metric that a batch gets when the user names none."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.examples import SIDES
from compolens.hosts.adapters.base import Host
from compolens.hosts.running import sentences
from compolens.hosts.running.replay import replayable
from compolens.subnetworks.scoring import accuracy, answers, losses, metrics

Metric = Callable[[Any, Any], Float[Tensor, " example"]]


def metric_for(batch: Any) -> Metric:
    """The logit difference; for sets of answers, the difference of probabilities."""
    if _are_sentences(batch):
        return metrics.minimal_pairs
    return metrics.prob_diff if answers.has_sets(batch) else metrics.logit_diff


def _as_tensors(host: Host, batch: Any) -> Any:
    if not _are_sentences(batch):
        return answers.as_tensors(host, batch)
    sides = sentences.as_tokens(host, batch)
    return sides and dict(zip(SIDES, sides, strict=True))


@replayable(_as_tensors)
def log_odds(model: Any, batch: Any) -> Float[Tensor, " example"]:
    """Of the correct answer to the incorrect one or, without answers, of two sentences."""
    return (metrics.minimal_pairs if _are_sentences(batch) else metrics.logit_diff)(model, batch)


@replayable(_as_tensors)
def loss(model: Any, batch: Any) -> Float[Tensor, ""]:
    """`losses.logit_diff` or `losses.minimal_pairs`, whichever the batch is for."""
    return F.softplus(-log_odds(model, batch)).mean()


@replayable(_as_tensors)
def score(model: Any, batch: Any) -> Float[Tensor, " example"]:
    """The accuracy that goes with `loss`."""
    return (log_odds(model, batch).sign() + 1) / 2


def score_behind(given: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """The accuracy that goes with a ready-made loss. Any other loss gets `score`."""
    if given is losses.minimal_pairs:
        return _pairs_score
    return accuracy.odd_one_out if given is losses.odd_one_out else score


def margin_behind(given: Callable[..., Any]) -> Metric | None:
    """The logit difference whose sign a ready-made score is; `None` for any other score."""
    known = [(score, log_odds), (accuracy.logit_diff, metrics.logit_diff)]
    return next((metric for ready, metric in known if ready is given), None)


def metric_behind(given: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What to rank units by in place of a loss. A higher value is better.

    A ready-made loss flattens where the model is confident, so its own difference is used.
    """
    known = {
        loss: log_odds,
        losses.logit_diff: metrics.logit_diff,
        losses.minimal_pairs: metrics.minimal_pairs,
    }
    negated = lambda model, batch: -given(model, batch)  # noqa: E731
    return next((metric for ready, metric in known.items() if ready is given), negated)


@replayable(sentences.as_tokens)
def _pairs_score(model: Any, batch: Any) -> Float[Tensor, " pair"]:
    return (metrics.minimal_pairs(model, batch).sign() + 1) / 2


def _are_sentences(batch: Any) -> bool:
    return isinstance(batch, Mapping) and SIDES[0] in batch and "correct" not in batch

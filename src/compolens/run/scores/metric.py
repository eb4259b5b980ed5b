"""One number for each example, and the loss and the accuracy that follow from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.batch.answers import has_sets
from compolens.batch.batch import Batch
from compolens.core.data.examples import SIDES
from compolens.run.ready import Function, about, called, ready, with_options
from compolens.run.scores import likelihoods, metrics, sentences

_ENOUGH_TO_TELL = 8  # examples, to tell a probability from a margin


@dataclass(frozen=True)
class Metric:
    """The arguments `metric`, `loss` and `score`, with those that were left out filled in.

    Attributes:
        values: What units are ranked by. Higher is better.
        loss: What a mask is trained on.
        accuracy: From 0 to 1 for each example.
        margin: The number whose sign the accuracy is, if that is known.
    """

    values: Function
    loss: Function
    accuracy: Function
    margin: Function | None

    @classmethod
    def of(cls, metric: Any = None, loss: Any = None, score: Any = None) -> "Metric":
        """With none of them, it is the log-odds of the correct answer, or of the good sentence."""
        for name, function in {"metric": metric, "loss": loss, "score": score}.items():
            if not (function is None or callable(function)):
                raise TypeError(
                    f"{name} must be a function {name}(model, batch), not {function!r}."
                )
        if metric is not None and not (loss is None and score is None):
            raise ValueError("metric= stands for both loss= and score=. Leave those out, or it.")
        known = with_options(metric)
        if known and known.accuracy and not known.metric:  # such as exact_match
            return cls(metric, metric, known.accuracy, None)
        values = (known and known.metric) or metric or log_odds
        of_loss, of_score = with_options(loss), with_options(score)
        if loss is not None:
            # A ready-made loss flattens where the model is confident, so its metric ranks better.
            values = (of_loss and of_loss.metric) or (lambda model, batch: -loss(model, batch))
        if score is not None:
            return cls(values, loss or _loss(values), score, of_score and of_score.metric)
        margin = values if loss is None else (of_loss and of_loss.metric) or log_odds
        if of_loss and of_loss.accuracy:
            return cls(values, loss, of_loss.accuracy, None)
        return cls(values, loss or _loss(values), _accuracy(margin), margin)


def accuracy_of(metric: Any, score: Any, example: str) -> Function:
    """For a test that needs one of the two arguments."""
    if metric is None and score is None:
        raise TypeError(f"Pass metric= or score=, such as score=compolens.accuracy.{example}.")
    return Metric.of(metric, None, score).accuracy


def default_metric(batches: Iterable[Any]) -> Function:
    """The logit difference; if any answers are lists, the difference of probabilities."""
    for batch in batches:
        if _are_sentences(batch):
            return metrics.minimal_pairs
        if has_sets(batch):
            return metrics.prob_diff
    return metrics.logit_diff


def metric_name(metric: Any) -> str:
    """Its name in `compolens.metrics`, or `"your own"`."""
    return next((n for n in metrics.__all__ if getattr(metrics, n) is metric), "your own")


def _as_tensors(batch: Batch) -> Any:
    if not _are_sentences(batch.source):
        return likelihoods.as_tensors(batch)
    sides = sentences.as_tensors(batch)
    return sides and dict(zip(SIDES, sides, strict=True))


@ready(_as_tensors)
def log_odds(model: Any, batch: Any) -> Float[Tensor, " example"]:
    """Of the correct answer to the incorrect one or, without answers, of two sentences."""
    pairs = _are_sentences((batch := Batch.of(model, batch)).source)
    return (metrics.minimal_pairs if pairs else metrics.logit_diff)(model, batch)


def _loss(metric: Function) -> Function:
    return _derived(metric, lambda values: F.softplus(-values).mean())


def _accuracy(metric: Function) -> Function:
    if with_options(metric):
        return _derived(metric, likelihoods.right)
    checked = False

    def right(values: Tensor) -> Tensor:
        nonlocal checked
        if not checked and values.numel() >= _ENOUGH_TO_TELL:
            checked = True
            _require_signed(values)
        return (values > 0).float().where(~values.isnan(), torch.nan)

    return _derived(metric, right)


def _require_signed(values: Tensor) -> None:
    if ((values >= 0) & (values <= 1)).all() and (values != values.round()).any():
        raise ValueError(
            "An example counts as right where the metric is above 0, but all its values lie "
            "between 0 and 1, as a probability's do. Use a difference of logits, or pass it as "
            "score=."
        )


def _derived(metric: Function, reduce: Any) -> Function:
    def derived(model: Any, batch: Any) -> Tensor:
        values = torch.as_tensor(called(metric, Batch.of(model, batch)))
        return reduce(2.0 * values - 1 if values.dtype == torch.bool else values * 1.0)

    return ready(known.tensors, metric=metric)(derived) if (known := about(metric)) else derived


def _are_sentences(batch: Any) -> bool:
    return isinstance(batch, Mapping) and SIDES[0] in batch and "correct" not in batch

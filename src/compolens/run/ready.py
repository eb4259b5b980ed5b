"""What is known of a ready-made `function(model, batch)`. Nothing is assumed of any other."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from compolens.batch.batch import Batch

Function = Callable[[Any, Any], Any]  # of a model and a batch: a metric, a loss or a score
F = TypeVar("F", bound=Callable[..., Any])


class Ready(NamedTuple):
    """One function of ours. It also takes a `Batch`, and reads only the model's output.

    Attributes:
        tensors: Does all its work on text, and returns a batch of tensors with the same result, or
            `None` if there is none. A graph can replay the function on that.
        metric: For a loss or an accuracy, the number for each example that it follows from.
        accuracy: For a loss or an accuracy, the accuracy that goes with it.
        chance: What guessing scores, if that is known.
    """

    function: Function
    tensors: Callable[[Batch], Any] | None = None
    metric: Function | None = None
    accuracy: Function | None = None
    chance: float | None = None


def ready(tensors: Callable[[Batch], Any] | None = None, **known: Any) -> Callable[[F], F]:
    """Mark a function as ours. `accuracy=True` says that it is one itself."""

    def mark(function: F) -> F:
        itself: Any = {"accuracy": function} if known.get("accuracy") is True else {}
        vars(function)["_ready"] = Ready(function, tensors, **known | itself)
        return function

    return mark


def about(function: Any) -> Ready | None:
    """What is known of it. `functools.wraps` copies the mark, which then names another function."""
    known = getattr(function, "_ready", None)
    return known if isinstance(known, Ready) and known.function is function else None


def with_options(function: Any) -> Ready | None:
    """The same, also through `functools.partial`, whose options the related functions get too."""
    if not isinstance(function, partial):
        return about(function)
    if function.args or not (known := about(function.func)):
        return None
    related = (f and partial(f, **function.keywords) for f in (known.metric, known.accuracy))
    return Ready(function, None, *related, known.chance)  # type: ignore[call-arg, arg-type]


def called(function: Function, batch: Batch) -> Any:
    """Ours gets the batch as it was read, and the user's gets their own object."""
    with batch.being_run():
        return function(batch.host.model, batch if with_options(function) else batch.given)

"""Keeping what a search has seen out of its test data, on which it would look too good."""

import inspect
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor

from compolens.core.data.batches import count_examples, digest
from compolens.core.data.groups import Groups, Identities, Identity, some_rows
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host

_STREAMED = 200  # batches that are read of a stream, which may have no end
_DISTINCT = 0.9

Example = tuple[Identity, str]  # with a hash of only the columns that the model names


class HeldOut(NamedTuple):
    """This process's test batches and their `groups`, and how many examples all have left out."""

    batches: list[Any]
    groups: Groups
    left_out: int


def held_out(
    host: Host,
    name: str,
    test: list[Any],
    seen: Iterable[Batches],
    groups: Groups,
    processes: ProcessGroup,
) -> HeldOut:
    """Without the examples whose input, twin or group is in the `seen` sets."""
    reader = Identities(groups)
    with processes.fail_together():
        tested = [_read(host, b, reader.of(b, count_examples(b) or 1)) for b in test]
        reader.require_all_used()
        own = [
            example
            for batches in seen
            for batch in islice(batches.peek(), batches.count or _STREAMED)
            for example in _read(
                host, batch, _identities(batch, None if reader.by_order else groups)
            )
        ]
    others, whole = ([*chain(*processes.gather(part))] for part in (own, [*chain(*tested)]))
    prompts = {other.inputs()[0] for other, _ in others}
    twins = {key for other, _ in others for key in other.inputs()[1:]}
    labels = set() if reader.by_order else {other.label for other, _ in others} - {None}
    # Where the named columns repeat, the loss must give the model more of the batch.
    tell_apart = len({named for _, named in whole}) > _DISTINCT * len(whole)
    copied = {named for _, named in others} if tell_apart else set()

    def is_new(own: Identity, named: str) -> bool:
        inputs = own.inputs()  # one twin may serve all prompts, as a blank image does
        is_apart = inputs[0] not in twins and own.label not in labels
        return is_apart and prompts.isdisjoint(inputs) and named not in copied

    rows = [[row for row, own in enumerate(part) if is_new(*own)] for part in tested]
    with processes.fail_together():
        if not any(rows):
            raise ValueError(
                f"Each test example of {name!r} has its input, its counterfactual or its group in "
                "the training or validation data, so the scores would look too good. Bring others, "
                "or deal all the examples out with compolens.Subroutine.split."
            )
    parts = [*zip(test, tested, rows, strict=True)]
    return HeldOut(
        [some_rows(batch, kept, len(part)) for batch, part, kept in parts if kept],
        [part[n][0].label for _, part, kept in parts for n in kept] if reader.by_order else groups,
        sum(processes.gather(sum(len(part) - len(kept) for _, part, kept in parts))),
    )


def _identities(batch: Any, groups: Groups) -> list[Identity]:
    count = count_examples(batch) or 1
    try:
        return Identities(groups).of(batch, count)
    except (ValueError, LookupError):  # only the test data has to have groups
        return Identities().of(batch, count)


def _read(host: Host, batch: Any, identities: list[Identity]) -> list[Example]:
    """A model that needs several arguments may get any column, under another name."""
    arguments = inspect.signature(host.module.forward).parameters.values()
    needed = [
        p.name for p in arguments if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    named = identities
    if isinstance(batch, Mapping) and len(needed) < 2:
        named = Identities().of(host.readable(batch), len(identities))
    elif len(needed) > 1:  # such as a question beside a scene
        rest = list(batch[1:-1][: len(needed) - 1]) if isinstance(batch, tuple | list) else []
        rest += [batch.get(name) for name in needed[1:]] if isinstance(batch, Mapping) else []
        columns = [x for x in rest if isinstance(x, Tensor) and x.shape[:1] == (len(identities),)]
        named = identities = [
            own._replace(beside=digest([own.beside, *(x[row] for x in columns)]))
            for row, own in enumerate(identities)
        ]
    return [(own, part.inputs()[0]) for own, part in zip(identities, named, strict=True)]

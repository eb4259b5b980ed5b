"""Keeping what a search has seen out of its test data, on which it would look too good."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor

from compolens.core.data.batches import count_examples, digest, leaves
from compolens.core.data.examples import COUNTERFACTUAL, OF_ANSWERS
from compolens.core.data.groups import Groups, Identities, Identity, some_rows
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup

_STREAMED = 200  # batches that are read of a stream, which may have no end
_DISTINCT = 0.9

Example = tuple[Identity, list[str]]


class HeldOut(NamedTuple):
    """This process's test batches and their `groups`, and how many examples all have left out."""

    batches: list[Any]
    groups: Groups
    left_out: int


def held_out(
    name: str, test: list[Any], seen: Iterable[Batches], groups: Groups, processes: ProcessGroup
) -> HeldOut:
    """Without the examples whose input, twin or group is in the `seen` sets."""
    reader = Identities(groups)
    with processes.fail_together():
        tested = [
            _with_parts(batch, reader.of(batch, count_examples(batch) or 1)) for batch in test
        ]
        reader.require_all_used()
        sets = [_examples(batches, None if reader.by_order else groups) for batches in seen]
    *sets, whole = ([*chain(*processes.gather(own))] for own in (*sets, [*chain(*tested)]))
    others = [identity for identity, _ in chain(*sets)]
    prompts = {other.inputs()[0] for other in others}
    twins = {key for other in others for key in other.inputs()[1:]}
    labels = set() if reader.by_order else {other.label for other in others} - {None}
    copied = _telling(whole) & set().union(*map(_telling, sets))

    def is_new(own: Identity, parts: list[str]) -> bool:
        inputs = own.inputs()  # one twin may serve all prompts, as a blank image does
        is_apart = inputs[0] not in twins and own.label not in labels
        return is_apart and prompts.isdisjoint(inputs) and copied.isdisjoint(parts)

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


def _examples(batches: Batches, groups: Groups) -> list[Example]:
    found = []
    for batch in islice(batches.peek(), batches.count or _STREAMED):
        count = count_examples(batch) or 1
        try:
            identities = Identities(groups).of(batch, count)
        except (ValueError, LookupError):  # only the test data has to have groups
            identities = Identities().of(batch, count)
        found += _with_parts(batch, identities)
    return found


def _with_parts(batch: Any, identities: list[Identity]) -> list[Example]:
    """Each with a hash of its prompt, and of each of its arrays but its twin and its answers."""
    if isinstance(batch, Mapping):
        batch = [x for key, x in batch.items() if key not in (COUNTERFACTUAL, *OF_ANSWERS)]
    arrays = [x for x in leaves(batch) if isinstance(x, Tensor) and x.shape[1:].numel() > 1]
    columns = [x.cpu().float() for x in arrays if len(x) == len(identities)]
    return [
        (own, [*own.prompts[-1:], *(digest(x[row]) for x in columns)])
        for row, own in enumerate(identities)
    ]


def _telling(examples: list[Example]) -> set[str]:
    """The values of each column in which nearly all examples differ.

    One of these in two sets shows a copy, whatever the other columns and the form of the batch.
    """
    columns = map(set, zip(*(parts for _, parts in examples), strict=False))
    return set().union(*(own for own in columns if len(own) > max(_DISTINCT * len(examples), 9)))

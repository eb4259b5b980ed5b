"""Keeping what a search has seen out of its test data, on which it would look too good."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Groups, Identities, Identity, some_rows
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup

_STREAMED = 200  # batches that are read of a stream, which may have no end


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
        tested = [reader.of(batch, count_examples(batch) or 1) for batch in test]
        reader.require_all_used()
        own = [
            identity
            for batches in seen
            for batch in itertools.islice(batches.peek(), batches.count or _STREAMED)
            for identity in _identities(batch, None if reader.by_order else groups)
        ]
    others = [*itertools.chain(*processes.gather(own))]
    prompts = {other.inputs()[0] for other in others}
    twins = {key for other in others for key in other.inputs()[1:]}
    labels = set() if reader.by_order else {other.label for other in others} - {None}

    def is_new(own: Identity) -> bool:
        inputs = own.inputs()  # one twin may serve all prompts, as a blank image does
        return prompts.isdisjoint(inputs) and inputs[0] not in twins and own.label not in labels

    rows = [[row for row, own in enumerate(part) if is_new(own)] for part in tested]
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
        [part[row].label for _, part, kept in parts for row in kept] if reader.by_order else groups,
        sum(processes.gather(sum(len(part) - len(kept) for _, part, kept in parts))),
    )


def _identities(batch: Any, groups: Groups) -> list[Identity]:
    count = count_examples(batch) or 1
    try:
        return Identities(groups).of(batch, count)
    except (ValueError, LookupError):  # only the test data has to have groups
        return Identities().of(batch, count)

"""Layers that never run on the user's data, such as an image encoder beside plain text."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.data.stream import Batches
from compolens.core.nested import map_leaves
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.frozen import frozen
from compolens.hosts.weights.naming import layer_weights, watching
from compolens.run.ready import Function, called

PATIENCE = 50  # batches, after which a weight that none has reached counts as unused


def _first_row(inputs: Any) -> Any:
    """Of each tensor."""
    return map_leaves(lambda x: x[:1] if isinstance(x, Tensor) and x.ndim else x, inputs)


def without_idle(
    host: Host,
    patterns: names.Patterns | None,
    function: Function,
    sets: Iterable[Batches],
    processes: ProcessGroup,
) -> names.Patterns | None:
    """The argument `weights`, less those that no run reads. Weights that it names all stay."""
    listed = names.as_list(patterns)
    if not all(pattern.startswith("!") for pattern in listed):
        return patterns
    # An expert that gets none of these tokens may get others.
    weights = {
        name: weight
        for name, weight in layer_weights(host).items()
        if weight.by_default and "expert" not in name
    }
    unread = dict.fromkeys(weights)

    def run(batch: Batch) -> None:
        # A plain pass on one example mostly settles it. Any fault shows again in the function.
        with suppress(Exception), torch.no_grad():
            Batch(host, _first_row(batch.as_tokens.inputs)).predict()
        if unread:
            called(function, batch)

    reads = {weight: partial(unread.pop, name, None) for name, weight in weights.items()}
    with processes.fail_together(), frozen(host, 0), watching(host, reads):
        for batches in sets:
            for batch in itertools.islice(batches.peek(), PATIENCE if unread else 0):
                run(Batch(host, batch))
                if not unread:
                    break
    shares = processes.gather(list(unread))
    idle = [name for name in unread if all(name in share for share in shares)]
    return [*listed, *(f"!{name}" for name in idle)] if 0 < len(idle) < len(weights) else patterns

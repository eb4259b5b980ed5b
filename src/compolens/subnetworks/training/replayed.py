"""A step's forward and backward pass as one graph. The update stays outside it.

So the rate, the sharpness and the noise may change from step to step, and Python starts the update
while the device still runs the graph.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.padding import LEFT_OUT
from compolens.core.nested import map_leaves
from compolens.run.shortcuts.replay import PAYS_FROM, Fixed, Replays, as_tensors, signature
from compolens.subnetworks.training.job import Job
from compolens.subnetworks.training.masks.soft_masks import SoftMasks
from compolens.subnetworks.training.masks.unit_gates import UnitGates
from compolens.subnetworks.training.masks.unit_masks import UnitMasks

Soft = SoftMasks | UnitMasks | UnitGates

_MOST_SHAPES = 32
_MOST_PADDING = 1.25  # times a batch's own width
_PADDED_WITH = {"input_ids": 0, "attention_mask": 0, "labels": LEFT_OUT}


class Shapes:
    """Which shapes of batch get a graph: the first ones, and no more than the run can pay for.

    On a causal language model, a batch that is a little narrower than one of those is padded to it.
    """

    def __init__(self, job: Job, most: int) -> None:
        self._job, self._may_pad = job, bool(job.host.unembedding()) and job.masks_weights
        self._most = most
        self._known: set[str] = set()
        self._widths: set[int] = set()

    @classmethod
    def of(cls, job: Job, steps: int) -> "Shapes | None":
        """For rounds of this many steps; `None` if no batch would get a graph."""
        most = min(steps * job.accumulate // PAYS_FROM, _MOST_SHAPES)
        possible = (
            most and job.processes.size == 1 and not job.matching and Replays(job.host).possible
        )
        return cls(job, most) if possible else None

    def fitted(self, batch: Any) -> Any:
        """The batch as tensors of such a shape, or `None`."""
        if (read := as_tensors(self._job.loss, Batch(self._job.host, batch))) is None:
            return None
        width = _width(read) if self._may_pad else 0
        for wider in sorted(w for w in self._widths if width <= w <= _MOST_PADDING * width):
            if signature(padded := _padded(read, wider)) in self._known:
                return padded
        if len(self._known) == self._most:
            return None
        self._widths.add(width)
        self._known.add(signature(read := _padded(read, width)))
        return read


class ReplayedPasses:
    """The passes of one round. Make it before `soft` is applied to the model."""

    def __init__(self, job: Job, soft: Soft, shapes: Shapes | None) -> None:
        self._soft, self._shapes, self._replays = soft, shapes, Replays(job.host)
        self._gates, self._gradients = Fixed(), Fixed()

    def backpropagate(
        self, loss: Callable[[Any, Any], Float[Tensor, ""]], batch: Any, share: float, *, last: bool
    ) -> Float[Tensor, ""] | None:
        """Add the gradients of `loss(batch, share)` to the step's. `None` if no graph can.

        Args:
            loss: Runs the model under the gates.
            batch: As the user gave it.
            share: Of the step's examples.
            last: Whether the step has no more batches.
        """
        soft, replays = self._soft, self._replays
        if not (self._shapes and replays.possible) or (read := self._shapes.fitted(batch)) is None:
            return None
        if isinstance(soft, UnitGates) and (read := soft.paired(batch, read)) is None:
            return None
        soft.fix(self._gates)
        found = replays.run("step", partial(self._pass, loss), (read, share), (batch, share))
        # Asked only now, while the device works. Until its outputs are taken, a pass has no effect.
        if not replays.still_valid():
            self._gates.clear()
            self._gradients.clear()
            return None
        soft.gradients.take(found[1], last=last)
        return found[0]

    def _pass(self, loss: Callable[[Any, Any], Tensor], *inputs: Any) -> tuple[Tensor, Any]:
        found: dict[str, Tensor] = {}

        def keep(name: str, gradient: Tensor) -> None:
            # All graphs write where the first one does, so more shapes take no more memory.
            if name in found:
                found[name].add_(gradient)
            elif self._replays.capturing or name in self._gradients:
                found[name] = self._gradients.put(name, gradient)
            else:
                found[name] = gradient

        self._soft.gradients.backward(value := loss(*inputs), keep)
        return value.detach(), dict(sorted(found.items()))


def _parts(batch: Any) -> list[Any]:
    """The batch's mappings of tokens. A pair of sentences has two."""
    if isinstance(batch, Mapping):
        return [batch] if "input_ids" in batch else _parts(tuple(batch.values()))
    return [part for item in batch for part in _parts(item)] if isinstance(batch, tuple) else []


def _width(batch: Any) -> int:
    """That of its longest row of tokens; 0 if we do not know how to pad all of its inputs."""
    parts = _parts(batch)
    known = all("attention_mask" in part and part.keys() <= _PADDED_WITH.keys() for part in parts)
    shapes = {x.shape[1:] for part in parts for x in part.values()} if known else ()
    return max(shape[0] for shape in shapes) if {len(shape) for shape in shapes} == {1} else 0


def _padded(batch: Any, width: int) -> Any:
    padded = map_leaves(lambda leaf: leaf, batch)
    for part in _parts(padded) if width else ():
        for key, x in part.items():
            if x.shape[1] < width:
                part[key] = F.pad(x, (0, width - x.shape[1]), value=_PADDED_WITH[key])
    return padded

"""Training masks through `torch.utils.checkpoint(..., use_reentrant=True)`.

Such a segment gets no gradient unless one of its inputs requires one, which in a frozen model may
not be so. It also runs a backward pass of its own, so a weight's gradient may come in pieces.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from compolens.core.nested import map_leaves
from compolens.core.runtime.cleanup import cleanup_stack
from compolens.hosts.storage.places import Storage

Scalar = Float[Tensor, ""]

_FORWARD, _BACKWARD = CheckpointFunction.forward.__code__, CheckpointFunction.backward.__code__


class ReentrantCheckpoints:
    """Notices reentrant checkpoints in a loss, and from then on gets gradients through them.

    Attributes:
        found: Whether the loss has used one. If so, no gradient is whole until `backward` returns.
    """

    def __init__(self) -> None:
        self.found = False
        self._first_batch = True
        self._unfrozen = False
        self._training = False  # not in validation, which needs no gradient

    def forward(
        self, loss: Callable[[Any], Scalar], batch: Any, model: nn.Module, reseed: Callable[[], Any]
    ) -> Scalar:
        """`loss(batch)`. The batch on which a checkpoint is first noticed runs twice."""
        if not self.found:
            value = self._watching(loss, batch)
            if self._first_batch:  # a segment without a masked weight shows only in the graph
                self.found |= any(n.name() == "CheckpointFunctionBackward" for n in _graph(value))
                self._first_batch = False
            if not self.found:
                return value
            if not Storage(list(model.modules())).plain:
                raise ValueError(
                    "Reentrant checkpoints do not work on a quantized, offloaded or sharded model. "
                    "Pass use_reentrant=False to torch.utils.checkpoint."
                )
            del value
            reseed()
        # Unfreeze the model for the forward pass, so that every segment's inputs require gradients.
        with cleanup_stack() as undo:
            for parameter in filter(torch.is_floating_point, model.parameters()):
                undo.callback(parameter.requires_grad_, False)
                parameter.requires_grad_()
            return self._watching(loss, map_leaves(_requiring_grad, batch))

    def backward(self, loss: Scalar, leaves: Iterable[Tensor]) -> None:
        """Backpropagate to these leaves, and leave the gradients of the user's tensors alone."""
        # torch.autograd.backward, because nnsight replaces Tensor.backward.
        if not self.found:
            torch.autograd.backward(loss, inputs=list(leaves))
            return
        # A reentrant checkpoint refuses `inputs=`, so all other leaves are frozen instead.
        others = {node.variable for node in _graph(loss) if hasattr(node, "variable")} - set(leaves)
        with cleanup_stack() as undo:
            for leaf in others:
                undo.callback(leaf.requires_grad_, leaf.requires_grad)
                leaf.requires_grad_(False)
            self._watching(torch.autograd.backward, loss)

    def on_read(self, name: str) -> None:
        """Call at each read of a masked weight. Refuses a segment that would give a wrong mask."""
        if not self._training or (torch.is_grad_enabled() and not self.found):
            return
        code, segment = _outermost_segment()
        if code is _FORWARD:
            segment.compolens_masked = True
            if self._unfrozen and not any(segment.needs_input_grad):
                raise _refusal(name, "none of whose inputs can carry a gradient")
            self.found = True
        elif code is _BACKWARD and not hasattr(segment, "compolens_masked"):
            raise _refusal(name, "that ran inside compolens.unmasked without torch.no_grad")

    def _watching(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._training, self._unfrozen = True, self.found
        try:
            return function(argument)
        finally:
            self._training = False


def _outermost_segment() -> tuple[Any, Any]:
    """The code and the context of the outermost reentrant checkpoint on the call stack, if any."""
    found: tuple[Any, Any] = (None, None)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _FORWARD or frame.f_code is _BACKWARD:
            found = frame.f_code, frame.f_locals["ctx"]
    return found


def _graph(loss: Scalar) -> set[Any]:
    """The nodes of autograd's graph."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [source for source, _ in node.next_functions]
    return nodes


def _requiring_grad(leaf: Any) -> Any:
    is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
    # The second copy is no leaf of the graph, so the model may write to it in place.
    return leaf.detach().clone().requires_grad_().clone() if is_float else leaf


def _refusal(name: str, problem: str) -> ValueError:
    return ValueError(
        f"{name!r} is used in a reentrant gradient checkpoint {problem}, so its mask cannot be "
        "trained. Pass use_reentrant=False to torch.utils.checkpoint, or switch checkpointing off."
    )

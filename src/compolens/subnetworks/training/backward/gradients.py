"""Each gated weight's gradient, summed over batches and processes, and passed on when complete."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup
from compolens.subnetworks.training.backward.reentrant import ReentrantCheckpoints
from compolens.subnetworks.training.gates import Entries

FIRST_SCALE = 1024.0


class Gradients:
    """The gradient for each entry of some tensors: gated weights, or the gates of units.

    Attributes:
        leaves: A tensor per weight, with its shape but no memory, on which the gradient collects.
        reached: The weights that have had a gradient in this process.
        reentrant: Runs the forward and backward passes, in case they use reentrant checkpoints.
        scale: In float16, what the loss is multiplied by, so that small gradients survive.
    """

    def __init__(
        self,
        weights: Mapping[str, Entries],
        reached: set[str],
        processes: ProcessGroup,
        scale: float | None,
    ) -> None:
        self._weights, self._processes = weights, processes
        self.reached, self.reentrant = reached, ReentrantCheckpoints()
        self.leaves = {n: w.new_zeros(()).expand_as(w).requires_grad_() for n, w in weights.items()}
        first = next(iter(weights.values()))
        self.scale = None if scale is None else first.new_full((), scale, dtype=torch.float32)
        self._sums: dict[str, Tensor] = {}

    def add(self, loss: Float[Tensor, ""]) -> None:
        """Backpropagate a batch that is not the last of its step."""
        self.backward(loss, lambda name, gradient: self._add(name, gradient.float()))

    def take(self, gradients: Mapping[str, Tensor], *, last: bool) -> None:
        """Count a batch's gradients, which its next pass will overwrite."""
        for name, gradient in gradients.items():
            kept = last or name in self._sums
            self._add(name, gradient if kept else gradient.to(torch.float32, copy=True))

    def finish(self, loss: Float[Tensor, ""] | None, take: Callable[[str, Tensor], None]) -> None:
        """Backpropagate the last batch, if any. `take` gets each weight's gradient once."""
        waiting, ready = dict.fromkeys(self.leaves), set()
        overflows: list[Tensor] = []

        def pass_on(name: str) -> None:
            del waiting[name]
            take(name, self._complete(name, overflows))

        def on_gradient(name: str, gradient: Tensor) -> None:
            self._add(name, gradient)
            if self._processes.size == 1:
                pass_on(name)
                return
            # All processes must reduce in the same order, even if their batches take other paths.
            ready.add(name)
            while waiting and (last := next(reversed(waiting))) in ready:
                pass_on(last)

        if loss is not None and self.reentrant.found:
            self.add(loss)  # the gradients come in pieces, so none is complete before the end
        elif loss is not None:
            self.backward(loss, on_gradient)
        with torch.no_grad():
            for name in reversed(list(waiting)):  # the penalty still acts on those not reached
                pass_on(name)
        if self.scale is not None:
            self.scale.div_(torch.where(torch.stack(overflows).any(), 4, 1))

    def backward(self, loss: Float[Tensor, ""], take: Callable[[str, Tensor], None]) -> None:
        """Hand each gradient of one batch to `take`, as soon as it is there."""

        @torch.no_grad()
        def collect(name: str, leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                return
            self.reached.add(name)
            gradient = gradient.to_dense() if gradient.is_sparse else gradient.contiguous()
            take(name, gradient)

        handles = [
            leaf.register_post_accumulate_grad_hook(partial(collect, name))
            for name, leaf in self.leaves.items()
        ]
        try:
            scaled = loss if self.scale is None else loss.float() * self.scale.to(loss.device)
            self.reentrant.backward(scaled, self.leaves.values())
        finally:
            for handle in handles:
                handle.remove()

    def _add(self, name: str, gradient: Tensor) -> None:
        self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient

    def _complete(self, name: str, overflows: list[Tensor]) -> Tensor:
        weight = self._weights[name]
        if (gradient := self._sums.pop(name, None)) is None:
            gradient = weight.new_zeros(weight.shape, dtype=torch.float32)
        if self._processes.size > 1:
            gradient = self._processes.sum(gradient.float())
        if self.scale is None:
            return gradient
        scale = self.scale.to(weight.device)
        gradient = gradient.float().div_(scale)
        # Skip the entries that overflowed under loss scaling. At scale 1 a non-finite gradient is
        # real, so keep it and let the caller raise.
        overflowed = ~gradient.isfinite() & (scale > 1)
        overflows.append(overflowed.any().to(self.scale.device))
        return gradient.masked_fill_(overflowed, 0)

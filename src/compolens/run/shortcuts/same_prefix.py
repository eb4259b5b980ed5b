"""Linear layers that skip the tokens which a prompt and its counterfactual start with.

In a causal model those give the same in every pass. Unlike a cache of keys and values, this skips
another number of tokens in each row, and the padding too.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor, nn

from compolens.hosts.overrides import around_forward, overriding
from compolens.hosts.weights.neuron_layers import only_multiplies
from compolens.units.edges.passes import Tokens


class SamePrefix:
    """For one call of the model. It records while `tokens` is `None`, and skips from then on.

    Attributes:
        tokens: Those that are computed.
        unread: Layers whose result does not matter in this pass.
    """

    def __init__(self) -> None:
        self.tokens: Tokens | None = None
        self.unread: Collection[nn.Module] = ()
        self._outputs: dict[nn.Module, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """Those of what it has recorded."""
        return sum(x.nbytes for x in self._outputs.values())

    def run(self, layer: nn.Module, usual: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The layer's output."""
        if self.tokens is None:
            self._outputs[layer] = usual(x)
            return self._outputs[layer].clone()
        known = self._outputs[layer]
        if layer in self.unread:
            return known.clone()
        places = self.tokens.places
        if len(places) == known.shape[:-1].numel():
            return usual(x)
        return (
            known.flatten(0, -2).index_copy(0, places, usual(self.tokens.picked(x))).view_as(known)
        )


def skipping(
    layers: Iterable[nn.Module], current: Callable[[], SamePrefix | None]
) -> AbstractContextManager[None]:
    """A block in which the plain linear layers among these run through `current()`."""

    def run(layer: nn.Module, usual: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        prefix = current() if only_multiplies(layer) else None  # a trace may have begun
        return usual(x) if prefix is None else prefix.run(layer, usual, x)

    return overriding([around_forward(m, partial(run, m)) for m in layers if only_multiplies(m)])

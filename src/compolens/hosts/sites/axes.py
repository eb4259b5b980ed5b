"""What the axes of a site's activation are, as the model's own operations show it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from compolens.core.data.batches import leaves
from compolens.core.runtime.torch_internals import view_base
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.sites.hooks import attached

_CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_ON_LAST_AXIS = {"linear", "matmul", "__matmul__", "bmm", "addmm", "embedding"}
_REARRANGING = {"reshape", "view", "flatten", "unflatten", "einsum", "rearrange"}
_LEADING = ("cls_token", "class_token", "distillation_token", "register_tokens", "storage_tokens")
# Watchers of several sites must not follow each other's questions, or each would double the work.
_following: ContextVar[bool] = ContextVar("following", default=False)


class _Channels(NamedTuple):
    axis: int
    convolved: bool


class UnitAxis(TorchFunctionMode):
    """Follows the channels from each convolution and linear layer to a site, in one pass.

    Attributes:
        map_sizes: The number of pixels of each convolution's output, up to the site.
    """

    def __init__(self) -> None:
        super().__init__()
        self.map_sizes: set[int] = set()
        self._channels = WeakTensorKeyDictionary()
        self._maps_channels_last = self._done = False
        self._at_site: _Channels | None = None

    @contextmanager
    def watching(self, site: nn.Module) -> Iterator[None]:
        """A block in which the model runs at least once."""

        def reached(_: Any, output: Any) -> None:
            first = next((leaf for leaf in leaves(output) if isinstance(leaf, Tensor)), None)
            if not self._done and first is not None:
                self._at_site, self._done = self._channels.get(first), True

        with attached(m.register_forward_hook(Hook(reached), prepend=True) for m in [site]), self:
            yield

    def of(self, x: Shaped[Tensor, "batch ..."], site: str) -> int:
        """The axis of the site's units: 1 or -1."""
        found = self._at_site
        if x.ndim < 4:
            return 1 if found == (1, True) else -1
        if found and found.axis in (1, x.ndim - 1):
            return 1 if found.axis == 1 else -1
        if self._maps_channels_last:
            raise ValueError(
                f"{site!r} has shape {list(x.shape)}, and this model keeps its channels first in "
                "some places and last in others. Pass unit_dim=1 or unit_dim=-1."
            )
        return 1

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (self._done or _following.get()) and isinstance(result, Tensor) and result.ndim > 1:
            name = getattr(function, "__name__", "")
            inputs = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
            token = _following.set(True)
            try:
                if found := self._follow(name, inputs, result):
                    self._channels[result] = found
            finally:
                _following.reset(token)
        return result

    def _follow(self, name: str, inputs: list[Tensor], result: Tensor) -> _Channels | None:
        if name in _CONVOLUTIONS:
            self.map_sizes.add(result.shape[2:].numel())
            return _Channels(1, True)
        if name in _ON_LAST_AXIS:
            self._maps_channels_last |= name == "linear" and result.ndim > 3
            return _Channels(result.ndim - 1, False)
        known = sorted((x for x in inputs if x in self._channels), key=lambda x: -x.numel())
        if not known:
            return None
        x, (axis, convolved) = known[0], self._channels[known[0]]
        fitting = [a for a in range(1, result.ndim) if result.shape[a] == x.shape[axis]]
        if view_base(result) is view_base(x) and result is not x:
            fitting = [a for a in fitting if result.stride(a) == x.stride(axis)]
        elif name not in _REARRANGING:
            return _Channels(axis, convolved) if result.ndim == x.ndim else None
        if len(fitting) > 1:  # then it must keep its place, counted from the nearer end
            fitting = [a for a in fitting if a == (result.ndim - 1 if axis == x.ndim - 1 else axis)]
        return _Channels(fitting[0], convolved) if fitting else None


def leading_tokens(host: Host) -> int | None:
    """How many class and register tokens a ViT puts before its patches, if it says."""
    modules = host.modules()
    for module in modules:
        if isinstance(count := vars(module).get("num_prefix_tokens"), int):  # timm
            return count
    tokens = {
        parameter: parameter.shape[:-1].numel()
        for name, parameter in host.named_parameters()
        if name.rpartition(".")[2] in (*_LEADING, "class_embedding")
    }
    return sum(tokens.values()) if tokens else None


def unflattened(x: Shaped[Tensor, "row ..."], tokens: torch.Size | None, site: str) -> Tensor:
    """An activation with a row for each token of a batch, as `[batch, position, width]`.

    Any other is returned as it is, and so is an expert's, whose rows come in the router's order.
    """
    flat = tokens is not None and x.ndim == 2 and len(x) == tokens.numel() and tokens[1] > 1
    return x.unflatten(0, tokens) if flat and ".experts." not in site else x

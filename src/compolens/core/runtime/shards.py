"""Running a model that FSDP2 has sharded, when the processes make different passes.

FSDP gathers each layer's weights from all processes, and hangs unless all ask for the same layers
in the same order. Ours do not: they have other batches, skip blocks and stop early. So each says
what it needs, and all send their shards for every such request, also while they wait for others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from compolens.core.runtime import torch_internals
from compolens.core.runtime.cleanup import cleanup_stack

_WAITING, _LEAVING = -1, -2  # said in place of a request's number

# Not a context variable, as a GPU's backward pass runs in another thread.
_open: list["Exchange"] = []


def is_sharded(module: Any) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def class_of(module: nn.Module) -> type:
    """A module's class, without the one that `fully_shard` puts on top."""
    kinds = type(module).__mro__
    names = [kind.__name__ for kind in kinds]
    return kinds[names.index("FSDPModule") + 1 if "FSDPModule" in names else 0]


class Exchange:
    """Requests for the weights of one model, numbered alike in all processes."""

    def __init__(self, modules: Sequence[Any]) -> None:
        if not hasattr(modules[0], "reset_iter_state"):
            raise ValueError(
                f"A sharded model needs FSDPModule.reset_iter_state, which torch "
                f"{torch.__version__} lacks. Upgrade torch, or give each process the whole model."
            )
        self.modules = modules
        self.groups = [group for module in modules for group in torch_internals.fsdp_groups(module)]
        parameters = [p for group in self.groups for p in group.parameters().values()]
        self._size = distributed.get_world_size()
        if any(p.device_mesh.ndim > 1 or p.device_mesh.size() != self._size for p in parameters):
            raise ValueError(
                "This model is not sharded over all processes along one axis. Call fully_shard "
                "with its default mesh: hybrid sharding and tensor parallelism are not supported."
            )
        self._device, self._team = self.groups[0].device, parameters[0].device_mesh.get_group()
        self._numbers = {id(p): len(self.groups) + n for n, p in enumerate(parameters)}
        self._answers = [partial(self._layer, group) for group in self.groups]
        self._answers += [partial(self._parameter, p) for p in parameters]

    def whole(self, parameter: Tensor) -> Tensor:
        """All shards of one parameter, joined."""
        return self.ask(self._numbers[id(parameter)])

    def ask(self, number: int) -> Tensor:
        """One request's answer."""
        return self._round(number)[1]

    def wait(self, *, leaving: bool = False) -> None:
        """Answer the others until none of them has a request."""
        own = _LEAVING if leaving else _WAITING
        while (said := self._round(own)[0]) != {own}:
            if _LEAVING in said and not leaving and max(said) < 0:
                raise RuntimeError(
                    "Another process has left this call. See the error that it gave."
                )

    def reset(self) -> None:
        """Let go of all gathered weights, also after a pass that was broken off."""
        for module in self.modules:
            if torch_internals.is_fsdp_root(module):
                module.reset_iter_state()
            module.reshard()

    def _round(self, own: int) -> tuple[set[int], Any]:
        said = set(self._gathered(torch.full((1,), own, device=self._device)).tolist())
        answer = None
        for number in sorted(number for number in said if number >= 0):
            with torch.inference_mode(False), torch.no_grad():
                found = self._answers[number]()
            answer = found if number == own else answer
        return said, answer

    def _layer(self, group: torch_internals.FsdpGroup) -> Tensor:
        return self._gathered(group.own_bytes())

    def _parameter(self, parameter: Any) -> Tensor:
        return parameter.detach().to(self._device).full_tensor()

    def _gathered(self, own: Tensor) -> Tensor:
        everyone = own.new_empty(self._size, len(own))
        distributed.all_gather(list(everyone), own, self._team)
        return everyone.flatten()


class _Requesting:
    """Takes the place of the all-gather of one group of parameters."""

    def __init__(self, exchange: Exchange, number: int) -> None:
        self._exchange, self._number, self._checked = exchange, number, False

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        group = self._exchange.groups[self._number]
        if not (self._checked or torch.equal(input_tensor.view(torch.uint8), group.own_bytes())):
            raise ValueError(
                "FSDP gathers something other than this model's stored shards, as it does for "
                "quantized weights, or if reshard_after_forward is a number. Shard plain weights, "
                "with reshard_after_forward=True or False."
            )
        self._checked = True
        output_tensor.view(torch.uint8).copy_(self._exchange.ask(self._number))


@contextmanager
def exchanging(modules: Sequence[nn.Module]) -> Iterator[Exchange | None]:
    """A block that all processes enter, if any of these modules is sharded. Such blocks nest."""
    sharded = list(filter(is_sharded, modules))
    if sharded and _open and not set(sharded) <= set(_open[0].modules):
        raise ValueError("One call cannot run two sharded models. Leave one of them whole.")
    if not sharded or _open:
        yield _open[0] if sharded else None
        return
    exchange = Exchange(sharded)
    with cleanup_stack() as undo:
        undo.callback(_open.clear)
        undo.callback(exchange.reset)
        _open.append(exchange)
        for number, group in enumerate(exchange.groups):
            undo.callback(group.gather_with, group.gather_with(_Requesting(exchange, number)))
        try:
            yield exchange
        except Exception:
            exchange.wait(leaving=True)
            raise
        exchange.wait(leaving=True)


def wait_for_all() -> None:
    """Call before any other communication, during which no request could be answered."""
    for exchange in _open:
        exchange.wait()

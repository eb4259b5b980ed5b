"""Copies of weights that a model's own code keeps, such as a transposed one.

One from before a block would hide the mask, and one from inside it would outlive it. The layers of
the common libraries keep none, so only other classes are watched.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core.runtime.torch_internals import BUFFERS, aliased
from compolens.hosts.libraries import from_library
from compolens.hosts.members import TORCHS_OWN, own_buffers
from compolens.hosts.overrides import Override, active, around_calls

_SKIPPED = TORCHS_OWN - {BUFFERS}
_LONG = 256  # entries, as in a log or a vocabulary, which would slow down each call

Place = tuple[nn.Module, str]  # of a weight
Call = Callable[..., Any]


def guards(
    modules: Iterable[nn.Module], stored: Mapping[Place, Tensor]
) -> tuple[list[Override], list[Tensor]]:
    """Overrides against such copies, and the buffers that could take one in place."""
    changes, buffers = [], []
    for module in (m for m in modules if not from_library(m)):
        inside, sizes = set(module.modules()), dict[int, list[Place]]()
        for place in (place for place in stored if place[0] in inside):
            sizes.setdefault(stored[place].numel(), []).append(place)
        changes += [around_calls(module, partial(_dropping, module, sizes))] * bool(sizes)
        buffers += [x for x in own_buffers(module).values() if x.ndim > 1 and x.numel() in sizes]
        for name, x in _held(module, sizes):
            for place in sizes[x.numel()]:
                if not aliased(x, stored[place]) and _is_copy(x, stored[place]):
                    changes += _requiring_a_read(module, name, place)
    return changes, buffers


def _dropping(
    module: nn.Module, sizes: dict[int, list[Place]], usual: Call, /, *args: Any, **kwargs: Any
) -> Any:
    """A call that keeps a copy leaves the module as it was, so the next one copies anew."""
    own = vars(module)
    tables = [own, *(x for key, x in own.items() if key not in _SKIPPED and _is_table(x))]
    before, known = [(x, x.copy()) for x in tables], {id(x): x for _, x in _held(module, sizes)}
    try:
        return usual(*args, **kwargs)
    finally:
        new = [x for _, x in _held(module, sizes) if id(x) not in known]
        if any(_is_copy(x, getattr(*place)) for x in new for place in sizes[x.numel()]):
            for table, old in before:
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(old)


def _requiring_a_read(module: nn.Module, name: str, place: Place) -> list[Override]:
    reads: list[None] = []

    def noted(value: Tensor) -> Tensor:
        reads.append(None)
        return value

    def checked(usual: Call, /, *args: Any, **kwargs: Any) -> Any:
        reads.clear()
        output = usual(*args, **kwargs)
        if not reads and noted in active(*place):
            raise ValueError(
                f"A {type(module).__name__} keeps a copy of a weight in {name!r}, and ran without "
                "reading the weight itself, so the mask had no effect. Clear that copy before the "
                "block, or leave the weight out with weights=."
            )
        return output

    return [Override(*place, noted), around_calls(module, checked)]


def _held(module: nn.Module, sizes: Mapping[int, Any]) -> Iterator[tuple[str, Tensor]]:
    """Its tensors of these sizes, also those in a dict, a list or a tuple."""
    for name, value in vars(module).items():
        if name not in _SKIPPED and (isinstance(value, Tensor | tuple) or _is_table(value)):
            parts = value.items() if isinstance(value, dict) else [(name, value)]
            for key, part in parts:
                for x in part if isinstance(part, list | tuple) else [part]:
                    if isinstance(x, Tensor) and x.numel() in sizes and x.is_floating_point():
                        yield key if name == BUFFERS else name, x


def _is_table(value: Any) -> bool:
    return isinstance(value, dict | list) and len(value) < _LONG


def _is_copy(x: Tensor, weight: Tensor) -> bool:
    """Whether it has the weight's values, in any order, precision and scale."""
    ours, theirs = (y.detach().cpu().float().abs().flatten().sort().values for y in (x, weight))
    rounding = 4 * max(torch.finfo(y.dtype).eps for y in (x, weight, ours))
    return torch.allclose(ours / ours[-1], theirs / theirs[-1], rounding, rounding**2)

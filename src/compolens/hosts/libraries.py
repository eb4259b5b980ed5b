"""Telling the modules of libraries, whose code is known, from the user's own."""

from types import FunctionType

from torch import nn

from compolens.hosts.overrides import own_class

_LIBRARIES = frozenset(
    ("torch", "transformers", "transformer_lens", "nnsight", "timm", "torchvision", "peft")
) | {"compolens"}


def from_library(module: nn.Module) -> bool:
    """Whether its class, its `forward` and any function that it holds all come from a library."""
    kind = own_class(module)
    held = [value for value in vars(module).values() if type(value) is FunctionType]
    sources = (getattr(code, "__module__", None) or "" for code in (kind, kind.forward, *held))  # type: ignore[attr-defined]
    return all(source.partition(".")[0] in _LIBRARIES for source in sources)

"""Changing what a module's attribute reads as, without writing to the module.

For the length of a block, the object gets a subclass in which the name is a property. Unlike
parametrizations and pre-hooks, this reaches every reader on every host, and it leaves
parameters, hooks and `state_dict` alone.
"""

import copy
import copyreg
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.core.runtime.read_only import masked_copy
from compolens.hosts.members import own_parameters

_STACKS = "_compolens_overrides"
_STORED = "_compolens_parameters"  # the overridden ones, which must stay where they are


@dataclass(frozen=True, eq=False)
class Override:
    """Makes `owner.<attribute>` read as `transform(value)`.

    Overrides of one attribute compose, outermost first. `transform=None` suspends the outer ones.
    A parameter must not be replaced meanwhile, unless the override `only_watches` its reads.
    """

    owner: Any
    attribute: str
    transform: Callable[[Any], Any] | None
    only_watches: bool = False


def around_calls(module: nn.Module, wrapper: Callable[..., Any]) -> Override:
    """An override under which calling the module runs `wrapper(usual_call, *args, **kwargs)`."""
    return Override(module, "__call__", lambda usual_call: partial(wrapper, usual_call))


def around_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Override:
    """Like `around_calls`, but inside the module's hooks, so that they see the change."""
    return Override(module, "forward", lambda usual: partial(wrapper, usual))


def own_class(owner: Any) -> type:
    """An object's class, as it is outside all blocks."""
    return type(owner).__bases__[0] if _STACKS in vars(type(owner)) else type(owner)


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Apply overrides until the block ends. Blocks may end in any order."""
    with cleanup_stack() as undo:
        with uninterrupted():
            for override in overrides:
                _add(override)
                undo.callback(_remove, override)
        yield


def overridden(owner: Any) -> list[str]:
    """The attributes of an object that are overridden now."""
    return list(getattr(type(owner), _STACKS, ()))


def active(owner: Any, attribute: str) -> list[Callable[[Any], Any]]:
    """The transforms that a read of the attribute goes through now."""
    transforms: list[Callable[[Any], Any]] = []
    for override in getattr(type(owner), _STACKS, {}).get(attribute, ()):
        transforms = [] if override.transform is None else [*transforms, override.transform]
    return transforms


def _add(override: Override) -> None:
    owner, attribute = override.owner, override.attribute
    if not hasattr(type(owner), _STACKS):
        object.__setattr__(owner, "__class__", _private_subclass(type(owner)))
    subclass = _subclass_of(owner)
    if attribute not in (stacks := getattr(subclass, _STACKS)):
        parameters = own_parameters(owner) if isinstance(owner, nn.Module) else {}
        if attribute in parameters and not override.only_watches:
            getattr(subclass, _STORED)[attribute] = parameters[attribute]
        setattr(subclass, attribute, _property(owner, attribute, attribute in parameters))
    stacks.setdefault(attribute, []).append(override)


def _remove(override: Override) -> None:
    owner, attribute = override.owner, override.attribute
    stacks = getattr(subclass := _subclass_of(owner), _STACKS)
    stacks[attribute].remove(override)
    if stacks[attribute]:
        return
    del stacks[attribute]
    delattr(subclass, attribute)
    stored = getattr(subclass, _STORED).pop(attribute, None)
    if not stacks and type(owner) is subclass:
        object.__setattr__(owner, "__class__", subclass.__bases__[0])
    elif not stacks:  # torch's parametrizations put a class of their own on top
        on_top = next(kind for kind in type(owner).__mro__ if subclass in kind.__bases__)
        on_top.__bases__ = subclass.__bases__
    # Code that writes to torch's own table gets past the refusals.
    if stored is not None and own_parameters(owner).get(attribute) is not stored:
        owner.register_parameter(attribute, stored)
        raise _stored_back(owner, attribute)


def _subclass_of(owner: Any) -> type:
    return next(kind for kind in type(owner).__mro__ if _STACKS in vars(kind))


def _stored_back(owner: Any, attribute: str) -> ValueError:
    return ValueError(
        f"Something replaces the weight {attribute!r} of a {type(owner).__name__} while it is "
        "masked, which would store the mask in the model for good. The weight is as it was. "
        "peft does this for LoRA on experts or on target_parameters: use "
        "model.merge_and_unload(). Otherwise leave it out, or replace it outside the block."
    )


def _property(owner: Any, attribute: str, is_parameter: bool) -> property:
    subclass = _subclass_of(owner)
    # An object's own `forward`, such as accelerate's, goes before that of its class.
    is_plain = attribute in vars(owner) and not inspect.isdatadescriptor(
        getattr(subclass, attribute, None)
    )

    def write(owner: Any, value: Any) -> None:
        vars(owner)[attribute] = value

    def read(owner: Any) -> Any:
        if is_parameter:
            value = nn.Module.__getattr__(owner, attribute)
        elif is_plain:
            value = vars(owner)[attribute]
        else:
            value = getattr(super(subclass, owner), attribute)
        for transform in active(owner, attribute):
            value = masked_copy(transform(value))
        return value

    return property(read, write if is_plain else None)


def _private_subclass(base: type) -> type:
    """A subclass with the name of `base`, for one object. Its copies and pickles are of `base`."""

    @contextmanager
    def as_base(owner: Any) -> Iterator[None]:
        with cleanup_stack() as undo:
            undo.callback(object.__setattr__, owner, "__class__", type(owner))
            object.__setattr__(owner, "__class__", base)
            yield

    def deepcopy(owner: Any, memo: dict[int, Any]) -> Any:
        with as_base(owner):
            return copy.deepcopy(owner, memo)

    def reduce(owner: Any, protocol: int) -> Any:
        with as_base(owner):
            _, _, *state = owner.__reduce_ex__(protocol)
        return (copyreg._reconstructor, (base, object, None), *state)  # type: ignore[attr-defined]

    def refusing(method: str) -> Callable[..., Any]:
        def checked(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            # loralib sets `merged` after it has added to what it takes for the stored weight.
            if name in members[_STORED] or (name == "merged" and members[_STORED]):
                raise _stored_back(owner, name)
            return getattr(base, method)(owner, name, *args, **kwargs)

        return checked

    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": reduce,
        _STACKS: {},
        _STORED: {},
    }
    if issubclass(base, nn.Module):
        setters = ("__setattr__", "__delattr__", "register_parameter", "register_buffer")
        members |= {method: refusing(method) for method in setters}
    # Only replace __deepcopy__, never add it: a wrapper that forwards attribute look-ups would
    # then be copied as the object that it wraps.
    if hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    return type(base)(base.__name__, (base,), members)

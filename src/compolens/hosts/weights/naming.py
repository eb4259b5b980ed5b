"""Finding a model's weights by name, and changing what they read as."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from compolens.core import names
from compolens.core.runtime.cleanup import cleanup_stack
from compolens.core.runtime.read_only import read_only
from compolens.core.runtime.torch_internals import aliased, own_tensors
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.members import own_parameters
from compolens.hosts.overrides import Override
from compolens.hosts.storage.places import Storage
from compolens.hosts.weights import copies
from compolens.hosts.weights.adapted import Adapter, adapters_in
from compolens.hosts.weights.computed import Computed, computed_weights

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
PATCHED = "_compolens_patched"  # overridden on a module whose units are patched
_BIAS = re.compile(r"bias|^_?b_")
_EMBEDDING = re.compile(r"W_E|W_U|W_pos|pos_embed.*")
_UNEMBEDDING = re.compile(r"(.+\.)?(unembed|lm_head|embed_out)\.(weight|lora_.+)")
# What peft and torch's reparametrizations add to a weight's name.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_REPARAMETRIZED = re.compile(r"(parametrizations\.[^.]+\.)?[^.]+$")
# Matrices that pass through exp or a sigmoid, such as Mamba's decay rates.
_NOT_A_FACTOR = re.compile(r"(?i)(^|_)log(_|$|it)|^time_(decay|first|mix)")
_GATED = "_compolens_gated"  # overridden in place of a weight that is no plain tensor


@dataclass(frozen=True, eq=False)
class Weight:
    """One matrix or kernel.

    Attributes:
        name: Its name in `compolens.weights`.
        parameter: The tensor as stored, with no mask. With a `storage`, it has only its shape.
        owners: Each module that holds it, and under which attribute. Tied weights have several.
        aliases: Its other names.
        computed: If the layer reads something that is computed from the parameter. Masks act on
            that, and `owners` has its attribute.
        adapter: The peft adapter around its layer, if one is in effect.
        adapts: For a weight of an adapter, the layer that it adapts.
        idle: Whether it is known to do nothing of its own, as in an adapter that is switched off.
        kind: `"quantized"`, `"offloaded"` or `"sharded"`; empty for a plain tensor.
        storage: Has its values, unless it is a plain tensor.
    """

    name: str
    parameter: nn.Parameter
    owners: list[tuple[nn.Module, str]]
    aliases: list[str] = field(default_factory=list)
    computed: Computed | None = None
    adapter: Adapter | None = None
    adapts: nn.Module | None = None
    idle: bool = False
    kind: str = ""
    storage: Storage | None = None

    @property
    def transforms(self) -> list[Callable[[Tensor], Tensor]]:
        """What the open blocks do to it, outermost first."""
        module, attribute = self.owners[0]
        return overrides.active(module, _GATED + attribute if self.storage else attribute)

    def bias(self) -> Float[Tensor, "*out"] | None:
        """That of its layer."""
        module, attribute = self.owners[0]
        name = "bias" if attribute == "weight" else attribute.replace("W_", "b_")
        if self.storage and name in own_parameters(module):
            return self.storage.values((module, name))
        return getattr(module, name, None)

    @property
    def path(self) -> str:
        """Its name as it would be with no adapter around it and no reparametrization."""
        path = _WRAPPING.sub("", self.name)
        return _REPARAMETRIZED.sub(self.computed.attribute, path, 1) if self.computed else path

    @property
    def auxiliary(self) -> bool:
        """Whether it is none of the model's own layers, and so has no heads or neurons."""
        return self.idle or self.adapts is not None

    @property
    def by_default(self) -> bool:
        """Whether `weights=None` selects it: a matrix in which zero means removed."""
        return not (self.is_embedding or self.idle or _NOT_A_FACTOR.search(self.owners[0][1]))

    @property
    def standardized(self) -> bool:
        """Whether its layer subtracts each row's mean before it multiplies, as in BiT and NFNet."""
        return bool(re.search(r"StdConv|StandardizedConv", type(self.owners[0][0]).__name__))

    def merged(self, *, masked: bool = True) -> Float[Tensor, "*shape"]:
        """What the layer multiplies by in effect, with its adapter, and with or without masks."""
        value = self.read() if masked else self._unmasked()
        if not (self.adapter and self.adapter.factors):
            return value
        change = self.adapter.change(partial(self._factor, masked))
        return (value.flatten(1) + change).view_as(value).to(value)

    def _factor(self, masked: bool, layer: Any) -> Float[Tensor, "*shape"]:
        if not (self.storage and self.storage.kind((layer, "weight"))):
            return layer.weight if masked else own_parameters(layer)["weight"]
        value = self.storage.values((layer, "weight"))
        for transform in overrides.active(layer, f"{_GATED}weight") if masked else ():
            value = transform(value)
        return value

    def read(self) -> Float[Tensor, "*shape"]:
        """The tensor that a forward pass would see now, through any open blocks."""
        value = self._unmasked()
        for transform in self.transforms:
            value = transform(value)
        return value

    def _unmasked(self) -> Float[Tensor, "*shape"]:
        if self.storage and self.computed and self.kind != "quantized":
            raise ValueError(
                f"{self.name!r} is {self.kind}, and has a parametrization, so its values "
                "cannot be read. Merge that into the weight first."
            )
        if self.storage:
            return self.storage.values(self.owners[0])
        return self.computed.value() if self.computed else self.parameter

    @property
    def masked(self) -> bool:
        """Whether an open block changes what it reads as."""
        return bool(self.transforms)

    @property
    def is_embedding(self) -> bool:
        """Whether it maps tokens or positions to vectors, or vectors back to tokens."""
        adapted = isinstance(self.adapts, nn.Embedding)
        return bool(adapted or _UNEMBEDDING.fullmatch(self.path)) or any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag) or _EMBEDDING.fullmatch(attribute)
            for module, attribute in self.owners
        )


def weights(model: Any) -> list[str]:
    """The names of the model's matrices and kernels; no biases or norms.

    A tensor that two modules share, such as a tied embedding, is listed once, and a mask on it
    acts in both.

    Examples:
        >>> cl.weights(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8)))
        ['0.weight']
    """
    return list(find_weights(host_of(model)))


def find_weights(host: Host) -> dict[str, Weight]:
    """All the model's weights by name."""
    modules, owners = host.modules(), defaultdict(list)
    computed = {c.stored: (module, c) for module in modules for c in computed_weights(module)}
    for module in modules:
        for attribute, parameter in own_parameters(module).items():
            reader, how = computed.get(parameter, (module, None))
            owners[parameter].append((reader, how.attribute if how else attribute))
    adapters, places = adapters_in(modules), host.storage.places()
    idle = adapters.idle.union(*(how.scales for _, how in computed.values()))
    found: dict[Tensor, Weight] = {}
    for name, parameter in host.named_parameters():
        held_by = owners[parameter]
        if parameter in found:
            found[parameter].aliases.append(name)
        elif held_by and _is_matrix(parameter, *held_by[0]):
            away = host.storage.kind(place := places[parameter])
            found[parameter] = Weight(
                name,
                host.storage.stand_in(place) if away else parameter,
                held_by,
                computed=computed.get(parameter, (None, None))[1],
                adapter=adapters.around.get(held_by[0][0]),
                adapts=adapters.base_of.get(parameter),
                idle=parameter in idle,
                kind=away,
                storage=host.storage if away else None,
            )
    return {weight.name: weight for weight in found.values()}


def layer_weights(host: Host) -> dict[str, Weight]:
    """`find_weights`, for those who need only the layers, and the heads and neurons in them."""
    require_loaded(host)
    host.storage.require_supported()
    return find_weights(host)


def maskable_weights(host: Host, needed_by: str = "This") -> dict[str, Weight]:
    """`find_weights`, after refusing a model whose weights are not all plain tensors in memory."""
    require_loaded(host)
    if not (storage := host.storage).plain:
        kind = "quantized" if storage.quantized else "sharded" if storage.sharded else "offloaded"
        raise ValueError(
            f"{needed_by} needs the model's weights entry by entry, but they are {kind}. Load it "
            "whole, in float32 or bfloat16. Heads, neurons and sites work on it as it is."
        )
    return find_weights(host)


def require_loaded(host: Host) -> None:
    """Refuse a model whose weights have no values."""
    host.storage.require_loaded(list(host.module.modules()))


def select_weights(
    available: Mapping[str, Weight], patterns: names.Patterns | None, default: list[str]
) -> dict[str, Weight]:
    """The weights that the patterns choose."""
    for pattern in names.as_list(patterns):
        if not names.matching(list(available), pattern):
            refuse_alias(available, pattern)
    chosen = names.select(list(available), patterns, kind="weight", default=default)
    return {name: available[name] for name in chosen}


def refuse_alias(available: Mapping[str, Weight], pattern: str) -> None:
    """Refuse a name that exists only as the second name of a tied weight."""
    for weight in available.values():
        if aliases := names.matching(weight.aliases, pattern):
            raise ValueError(
                f"{names.brief(aliases)} is tied to {weight.name!r}: they are one tensor. "
                f"Use the name {weight.name!r}; its mask acts in both places."
            )


@contextmanager
def reading_as(
    host: Host, transforms: Mapping[Weight, Callable[[Tensor], Tensor]], *, guarded: bool = True
) -> Iterator[None]:
    """Make each weight read as a function of its value, for every module that holds it.

    The layer of a weight with a `storage` sees nothing of this: use `units.gating` there.
    No forward pass can write to a weight that is `guarded`.
    """
    plain = [weight for weight in transforms if guarded and not weight.storage]
    places = {place: w.parameter for w in plain if not w.computed for place in w.owners}
    changes, stored = copies.guards(host.modules() if places else [], places)
    stored += [x for weight in plain for x in _with_aliases(weight)]
    changes += [
        Override(module, _GATED + attribute if weight.storage else attribute, transform)
        for weight, transform in transforms.items()
        for module, attribute in weight.owners
    ]
    adapted = {weight.adapter.layer for weight in transforms if weight.adapter}
    changes += [
        Override(layer, method, lambda _: _refuse_merge)
        for layer in adapted
        for method in ("merge", "unmerge")
    ]
    # A mask on a layer and on its LoRA would not reach another LoRA that is switched on later.
    layers = {weight.owners[0][0] for weight in transforms}
    changes += [
        overrides.around_forward(other, _refuse_switch)
        for adapter in (weight.adapter for weight in transforms if weight.adapter)
        if any(a in layers or b in layers for a, b, _ in adapter.factors)
        for other in adapter.others
    ]
    with cleanup_stack() as undo:
        # A layer keeps the last weight that it computed, and that one may be masked.
        for module in {change.owner for change in changes}:
            for name in {how.attribute for how in computed_weights(module)} & vars(module).keys():
                undo.callback(vars(module).update, {name: vars(module)[name]})
        with read_only(stored), host.changeable(), overrides.overriding(changes):
            yield


@contextmanager
def watching(host: Host, watchers: Mapping[Weight, Callable[[], Any]]) -> Iterator[None]:
    """Call each weight's function whenever it is read."""

    def seen(weight: Weight, value: Tensor) -> Tensor:
        watchers[weight]()
        return value

    plain = {weight: partial(seen, weight) for weight in watchers if not weight.storage}
    others = [
        Override(*place, partial(seen, weight), only_watches=True)
        for weight in watchers.keys() - plain.keys()
        for place in weight.owners
    ]
    with reading_as(host, plain, guarded=False), overrides.overriding(others):
        yield


@contextmanager
def unmasked(model: Any) -> Iterator[None]:
    """Run the model without its masks, from inside a loss or a `with` block.

    All weight masks that are open on the model pause until this block ends. Activation edits stay.

    Examples:
        >>> with subnet.only(model), cl.unmasked(model):
        ...     logits = model(tokens)  # the whole model's
    """
    (host := host_of(model)).require_whole_run()
    pauses = [
        Override(module, attribute, None)
        for module in host.modules()
        for attribute in overrides.overridden(module)
        if attribute in (PATCHED, *own_parameters(module))
        or attribute.startswith(_GATED)
        or attribute in (c.attribute for c in computed_weights(module))
    ]
    with overrides.overriding(pauses):
        yield


def _with_aliases(weight: Weight) -> list[Tensor]:
    """The stored weight, and whatever else its layers hold of the same memory."""
    held = [
        x for module, _ in weight.owners for x in (*vars(module).values(), *own_tensors(module))
    ]
    views = [x for x in held if type(x) is Tensor and aliased(x, weight.parameter)]
    return [weight.parameter, *views]


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise ValueError(
        "An adapter cannot be merged or unmerged while its weights are masked, as the change would "
        "go to the masked copy and be lost. Do that outside the block."
    )


def _refuse_switch(*_: Any, **__: Any) -> None:
    raise ValueError(
        "The model ran another adapter than the one that this mask covers, so the masked units "
        "were not removed. Choose it with set_adapter, outside the block."
    )


def _is_matrix(parameter: Tensor, module: nn.Module, attribute: str) -> bool:
    if parameter.ndim < 2 or _BIAS.search(attribute):
        return False
    if isinstance(module, (nn.Linear, *CONVOLUTIONS)):
        return True
    if "Norm" in type(module).__name__ and not list(module.children()):
        return False
    # A class token or a per-channel scale is a vector, however many axes of size 1 it has.
    return parameter.ndim == 2 or sum(size > 1 for size in parameter.shape) > 1

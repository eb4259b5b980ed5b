"""Telling whether a result meets the model that it came from.

A fingerprint covers every parameter, every buffer, and the kinds and options of the layers. It is
the same on every device.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from compolens.core import names
from compolens.core.checks import warn
from compolens.core.data.batches import digest, is_plain, leaves
from compolens.core.runtime.shards import class_of, exchanging
from compolens.core.runtime.torch_internals import version
from compolens.hosts.adapters.base import Host
from compolens.hosts.members import own_buffers
from compolens.hosts.open_blocks import described
from compolens.hosts.storage.places import Place, Storage
from compolens.hosts.storage.quantized import shape as shape_of
from compolens.hosts.weights import first_fingerprints

Fingerprint = Mapping[str, Any]

LARGE_MODEL = 2**28  # bytes of parameters from which a check reuses earlier hashes
# Options that name things, serve training, or only choose what is returned or cached.
_NO_EFFECT_ON_OUTPUT = re.compile(
    r"train|drop|inplace|checkpoint|warn|momentum|init|seed|loss|problem|label|name|path|version"
    r"|(?<!per_)token|prepend|dtype|device|cache|return|output_(attentions|hidden|router)"
    r"|^use_(attn|hook|split)|^compute_type_is_set|^support_avx"
)
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")  # of peft's layers
_hashes = WeakTensorKeyDictionary()
_hashes_by_place: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def fingerprint(host: Host, *, quick: bool = False) -> dict[str, Any]:
    """All that the model's output depends on, apart from open blocks and the user's hooks.

    With `quick`, a large model's tensors are read again only if they show signs of change.
    """
    parameters, storage = dict(host.named_parameters()), host.storage
    quick = quick and sum(p.numel() * p.element_size() for p in parameters.values()) > LARGE_MODEL
    places = storage.places()
    with exchanging(storage.modules):
        hashes = {
            p: _hash_at(storage, places[p], quick)
            if p in places and storage.kind(places[p])
            else _hash(p, quick)
            for p in dict.fromkeys(parameters.values())
        }
    described = {n: {"shape": list(shape_of(p)), "hash": hashes[p]} for n, p in parameters.items()}
    return {
        "model": class_of(host.module).__name__,
        "processing": host.processing(),
        "parameters": described,
        "configuration": _configuration(host),
    }


def run_identity(host: Host) -> dict[str, Any]:
    """What a checkpoint records of the model: its fingerprint, and the blocks that are open."""
    found, blocks = fingerprint(host), described(host).get("interventions", [])
    return found["configuration"] | {
        "the model's parameters": digest(found["parameters"]),
        "the open interventions": sorted(f"{b['description']} {b['hash']}" for b in blocks),
    }


def difference(expected: Fingerprint, actual: Fingerprint | Host) -> str | None:
    """How a model, or another fingerprint, differs from the expected one. `None` if it does not."""
    if isinstance(actual, Host):
        if "parameters" in expected:
            actual = fingerprint(actual, quick=True)
        else:
            actual = first_fingerprints.like(expected, actual)
    if (was := expected["processing"]) != (now := actual["processing"]):
        return (
            f"This result was found {'in' if was else 'without'} {was or now}, and the model is "
            f"{'no longer' if was else 'now'} in it. That mode folds layer norms into the weights"
        )
    changed = []
    for part in ("parameters", "weights", "configuration"):
        ours, theirs = expected.get(part), actual.get(part)
        if ours and theirs:
            # Another version of a library has other options, so only shared ones are compared.
            keys = ours | theirs if part == "parameters" else [key for key in ours if key in theirs]
            changed += [key for key in keys if ours.get(key) != theirs.get(key)]
    if not changed:
        return None
    return (
        f"The values of {names.brief(changed, 3)} differ from those that this result was found on "
        "(another checkpoint, dtype or configuration)"
    )


def warn_if_different(expected: Fingerprint, actual: Fingerprint | Host, consequence: str) -> None:
    """Warn of any `difference`, at the user's own line."""
    if cause := difference(expected, actual):
        warn(f"{cause}, so {consequence}.")


def require_same_shapes(expected: Fingerprint, host: Host) -> None:
    """Refuse a model in which a matrix has another shape than it had in the fit."""
    known = expected.get("parameters") or expected.get("weights", {})
    for name, parameter in host.named_parameters():
        shape = list(shape_of(parameter))
        if len(shape) > 1 and name in known and known[name]["shape"] != shape:
            raise ValueError(
                f"This was fitted on another model: {name!r} has shape {shape} here, not "
                f"{known[name]['shape']}. Fit it again on this model."
            )


def _hash(parameter: Tensor, quick: bool) -> str:
    values = torch.atleast_2d(parameter.detach())
    # A write through `.data` does not raise the version. If it covers a whole row or column, it
    # crosses the middle row or column.
    cross = [values[len(values) // 2 :][:1], values[:, values.shape[1] // 2 :][:, :1]]
    signs = (parameter.data_ptr(), version(parameter), digest(cross))
    if not (quick and parameter in _hashes and _hashes[parameter][0] == signs):
        _hashes[parameter] = signs, digest(parameter)
    return _hashes[parameter][1]


def _hash_at(storage: Storage, place: Place, quick: bool) -> str:
    """Of a parameter that is no plain tensor, and may be another object after each pass."""
    known, signs = _hashes_by_place.setdefault(place[0], {}), storage.signs(place)
    if not (quick and place[1] in known and known[place[1]][0] == signs):
        known[place[1]] = signs, digest(storage.contents(place))
    return known[place[1]][1]


def _configuration(host: Host) -> dict[str, str]:
    """A hash of the layers' kinds, and one for each option and buffer of each kind."""
    found: dict[str, list[Any]] = defaultdict(list)
    # nnsight adds modules of its own, which compute nothing.
    modules = [m for m in host.modules() if not type(m).__module__.startswith("nnsight.")]
    libraries = sorted({class_of(module).__module__.partition(".")[0] for module in modules})
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in libraries]
    layers = found[f"the kinds of layer (in versions {' '.join(filter(None, versions))})"]
    for module in modules:
        layers.append(kind := class_of(module).__name__)
        for name, value in _options(module).items() if "dropout" not in kind.lower() else ():
            found[f"{kind}.{name}"].append(repr(value))
        for name in own_buffers(module):
            found[f"{kind}.{name}"].append(_summary(host.storage.values((module, name))))
    config = getattr(host.module, "cfg", None) or getattr(host.module, "config", None)
    for name, value in getattr(config, "__dict__", {}).items():
        if is_plain(value) and not (name.startswith("_") or _NO_EFFECT_ON_OUTPUT.search(name)):
            found[f"config.{name}"].append(value)
    for name, value in _library_options(modules):
        found[name].append(value)
    return {name: digest(values) for name, values in found.items()}


def _library_options(modules: list[nn.Module]) -> Iterator[tuple[str, str]]:
    """The options in all configs, however deep, and the integers of libraries' own layers."""
    configs: dict[int, Any] = {}
    for module in modules:
        own = vars(module)
        configs |= {id(own[name]): own[name] for name in ("cfg", "config") if name in own}
        if class_of(module).__module__.startswith(("transformers.", "timm.", "torchvision.")):
            integers = {name: value for name, value in own.items() if type(value) is int}
            yield from _entries(f"{class_of(module).__name__}'s ", integers)
    for config in configs.values():
        yield from _entries(f"{type(config).__name__}'s ", config)


def _entries(path: str, config: Any) -> Iterator[tuple[str, str]]:
    entries = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    for name, value in entries.items():
        if not isinstance(name, str) or name[:1] == "_" or _NO_EFFECT_ON_OUTPUT.search(name):
            continue
        if isinstance(value, Mapping) or type(value).__name__.endswith("Config"):
            yield from _entries(f"{path}{name}.", value)
        elif name != "architectures" and all(map(is_plain, listed := leaves(value))):
            yield path + name, repr(listed)


def _options(module: nn.Module) -> dict[str, Any]:
    """A layer's own options. Integers are left out, as they may be counters of its calls."""
    declared = [*getattr(module, "__constants__", ()), *_ADAPTER_SWITCHES]
    return {
        name: value
        for name, value in vars(module).items()
        if name in declared or (isinstance(value, float | bool | str) and not name.startswith("_"))
        if not _NO_EFFECT_ON_OUTPUT.search(name)
    }


def _summary(buffer: Tensor) -> Any:
    """Whole numbers exactly. Others are rounded, as rotary tables differ between processors."""
    if buffer.is_meta or buffer.layout != torch.strided:
        return []
    if not buffer.is_floating_point() or torch.equal(buffer, buffer.round()):
        return digest(buffer)
    values = buffer.detach().flatten().cpu().double().nan_to_num(0, 0, 0)
    ramp = torch.linspace(1, 2, len(values), device="cpu")
    return [f"{float(part.mean()):.4g}" for part in (values.abs(), values.clamp(min=0) * ramp)]

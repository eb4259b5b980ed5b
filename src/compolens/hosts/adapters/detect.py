"""Recognizing a host from the model's class, without importing any host."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn

from compolens.core.runtime.shards import exchanging
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.envoy import host_for_envoy
from compolens.hosts.adapters.hugging_face import HuggingFaceHost
from compolens.hosts.adapters.lens import BridgeHost, EncoderHost, HookedHost, LensHost
from compolens.hosts.adapters.wrappers import PeftHost, WrapperHost, language_model_in

F = TypeVar("F", bound=Callable[..., Any])


def host_of(model: Any) -> Host:
    """The adapter for this model's library."""
    if is_a(model, "nnsight", "Envoy"):
        return host_for_envoy(model, _host_class(model._module))
    # torch.compile returns a wrapper whose only child is the original module.
    module = next(model.children()) if is_a(model, "torch", "OptimizedModule") else model
    return _host_class(module)(model, module)


def in_step(instrument: F) -> F:
    """For a function of a model. If that is sharded, the processes serve each other throughout."""

    @wraps(instrument)
    def call(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        known = isinstance(model, nn.Module) or is_a(model, "nnsight", "Envoy")
        with exchanging(host_of(model).modules() if known else []):
            return instrument(*args, **kwargs)

    return cast(F, call)


def is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance` for a class that we must not import."""
    return any(
        cls.__name__ == name and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def _host_class(module: Any) -> type[Host]:
    if is_a(module, "transformer_lens", "RemoteBridge"):
        raise TypeError(
            "This bridge runs on a remote engine, so its weights are out of reach. "
            "Load the model locally with TransformerBridge.boot_transformers(name)."
        )
    if not isinstance(module, nn.Module):
        raise TypeError(
            "model must be a torch.nn.Module, a TransformerLens model or an nnsight model, "
            f"not a {type(module).__name__}."
        )
    if isinstance(module, torch.jit.ScriptModule) or is_a(module, "torch", "OptimizedModule"):
        raise TypeError(
            "A scripted model, or a compiled one inside nnsight, does not see masks and hooks. "
            "Pass the module that it was made from."
        )
    if is_a(module, "transformer_lens", "TransformerBridge"):
        return BridgeHost
    if is_a(module, "transformer_lens", "HookedTransformer"):
        return LensHost
    if any(is_a(module, "transformer_lens", f"HookedEncoder{end}") for end in ("", "Decoder")):
        return EncoderHost
    if is_a(module, "transformer_lens", "HookedRootModule") and hasattr(module, "hook_dict"):
        return HookedHost
    if is_a(module, "peft", "PeftModel"):
        inside = module.get_base_model()  # type: ignore[operator]
        return PeftHost if is_a(inside, "transformers", "PreTrainedModel") else Host
    if is_a(module, "transformers", "PreTrainedModel"):
        return HuggingFaceHost
    return Host if language_model_in(module) is None else WrapperHost

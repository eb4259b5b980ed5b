"""Wrappers around a Hugging Face model: peft's, and any other."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, wraps
from typing import Any

from torch import nn

from compolens.hosts.adapters.base import Host, parameter_names
from compolens.hosts.adapters.hugging_face import HuggingFaceHost
from compolens.hosts.overrides import Override, overriding

_OF_ADAPTERS = ("adapter_names", "alora_offsets", "task_ids")


class PeftHost(HuggingFaceHost):
    """A `PeftModel`. The wrapper is what runs. All questions go to the model inside it."""

    module: Any

    @property
    def pretrained(self) -> Any:
        return self.module.get_base_model()

    @property
    def virtual_tokens(self) -> int:
        return getattr(self.module.active_peft_config, "num_virtual_tokens", None) or 0

    @property
    def generator(self) -> Any:
        return None if self.virtual_tokens else super().generator

    @property
    def takes_left_padding(self) -> bool:
        return super().takes_left_padding and not self.virtual_tokens

    def generate(self, **arguments: Any) -> Any:
        return self.module.generate(**self._unsynced(arguments))

    def final_states(self, inputs: Any) -> Any:
        self.require_own_positions()
        return super().final_states(inputs)

    def unembedding(self) -> list[Any]:
        return [] if self.virtual_tokens else super().unembedding()

    def _argument_names(self) -> list[str]:
        return [*super()._argument_names(), *_OF_ADAPTERS]


class WrapperHost(HuggingFaceHost):
    """Any other module that holds one language model. What it does around that is unknown."""

    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(model, module)
        parameters = inspect.signature(module.forward).parameters.values()
        self._passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.tokenizes = "input_ids" in self._argument_names()

    @cached_property
    def pretrained(self) -> Any:
        return language_model_in(self.module)

    @property
    def generator(self) -> Any:
        return None

    @property
    def takes_left_padding(self) -> bool:
        # Around an encoder, it may well read the first position.
        return (
            "attention_mask" in self._argument_names()
            and self.causal
            and super().takes_left_padding
        )

    def unembedding(self) -> list[Any]:
        return []

    def run(self, inputs: Any) -> Any:
        def with_positions(forward: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(forward)
            def call(*args: Any, **kwargs: Any) -> Any:
                given = dict(zip(parameter_names(forward), args, strict=False)) | kwargs
                known = {key: x for key, x in given.items() if x is not None}
                added = {} if "position_ids" in known else self._positions(known)
                return forward(*args, **kwargs | added)

            return call

        # The wrapper may not pass positions on, so they are given to the model inside.
        with overriding([Override(self.pretrained, "forward", with_positions)]):
            return Host.run(self, inputs)

    def final_states(self, inputs: Any) -> Any:
        return self.run(inputs)

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self.require_usable_padding(batch.get("attention_mask"))
        return Host.arguments(self, batch)

    def _argument_names(self) -> list[str]:
        inner = [*super()._argument_names(), *_OF_ADAPTERS] if self._passes_on else []
        return [*parameter_names(self.module.forward), *inner]


def language_model_in(module: nn.Module) -> Any:
    """The one Hugging Face model among a module's parts, if there is one and it takes tokens."""
    found, waiting = [], list(module.children()) if "transformers" in sys.modules else []
    while waiting:
        part = waiting.pop()
        libraries = {kind.__module__.partition(".")[0] for kind in type(part).__mro__}
        if "transformers" in libraries and hasattr(type(part), "from_pretrained"):
            found.append(part)
        elif "transformer_lens" not in libraries:
            waiting += part.children()
    fits = len(set(found)) == 1 and getattr(found[0], "main_input_name", "") == "input_ids"
    return found[0] if fits else None

"""TransformerLens: `TransformerBridge` and, before version 4, `HookedTransformer`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compolens.core.data.examples import INPUT_KEYS
from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.adapters.base import ROUTER, Host, encoded, parameter_names
from compolens.hosts.adapters.hugging_face import (
    classifies,
    decoder_start,
    skips_left_padding,
    with_own_padding,
)

# A fused layer, which a bridge keeps but never reads once it has split it.
_FUSED = re.compile(r"(.+)\.(w?qkv|qkv_proj|c_attn|query_key_value|gate_up_proj)\.[^.]+", re.I)


class HookedHost(Host):
    """Any `HookedRootModule`, such as a `HookedResNet`. Its sites are its hook points."""

    module: Any

    def sites(self) -> dict[str, nn.Module]:
        return dict(self.module.hook_dict)

    def _after_last_block(self, inputs: Any) -> Any:
        """The last block's output, for a transformer without a working `stop_at_layer`."""
        seen: list[Any] = []
        point = self.module.blocks[-1].hook_resid_post
        with cleanup_stack() as undo:
            with uninterrupted():
                undo.enter_context(point.register_forward_hook(lambda *call: seen.append(call[2])))
            self.run(inputs)
        return seen[-1]


class EncoderHost(HookedHost):
    """A `HookedEncoder` or a `HookedEncoderDecoder`, which name their arguments differently."""

    tokenizes = True

    @property
    def predicts_tokens(self) -> bool:
        return True

    @property
    def causal(self) -> bool:
        return self.encoder_decoder

    @property
    def encoder_decoder(self) -> bool:
        return hasattr(self.module, "decoder")

    def run(self, inputs: Any) -> Any:
        tokens = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        ids = tokens["input_ids"]
        mask = tokens.get("attention_mask", torch.ones_like(ids))
        arguments = {"input": ids, "one_zero_attention_mask": mask}
        if self.encoder_decoder:  # T5, whose decoder starts from token 0
            shifted = F.pad(tokens.get("labels", ids[:, :1])[:, :-1].clamp(min=0), (1, 0))
            arguments["decoder_input"] = tokens.get("decoder_input_ids", shifted)
        return self.model(**self.arguments(arguments | tokens))

    def final_states(self, inputs: Any) -> Any:
        return self.run(inputs) if self.encoder_decoder else self._after_last_block(inputs)


class LensHost(HookedHost):
    """A `HookedTransformer`, and what a bridge has in common with it."""

    tokenizes = True

    @property
    def predicts_tokens(self) -> bool:
        return self.config is None or self.module.original_model.get_output_embeddings() is not None

    @property
    def causal(self) -> bool:
        return getattr(self.module.cfg, "attention_dir", "causal") == "causal"

    def unembedding(self) -> list[nn.Module]:
        return [self.module.unembed] if self.causal else []

    def run(self, inputs: Any, **options: Any) -> Any:
        arguments = self.arguments(inputs if isinstance(inputs, Mapping) else {"input": inputs})
        return self.model(arguments.pop("input"), **arguments, **options)

    def final_states(self, inputs: Any) -> Any:
        return self.run(inputs, stop_at_layer=len(self.module.blocks))

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        main = next((k for k in INPUT_KEYS if k in batch), "")
        if not main:
            raise ValueError(
                f"The batch needs the key 'input_ids' or 'text', but has {list(batch)}. "
                "Rename one, or pass forward=lambda model, batch: ..."
            )
        taken = set(self._argument_names()) - {main, "input_ids"}
        return {"input": batch[main]} | {key: batch[key] for key in batch if key in taken}

    def encode(self, text: str) -> Sequence[int]:
        if self.module.tokenizer is None:
            return super().encode(text)  # raises an error that says what to pass
        ids = self.module.to_tokens(text, move_to_device=False)[0].tolist()
        return encoded(self.tokenizer, text, ids)


class BridgeHost(LensHost):
    """A `TransformerBridge`."""

    scratch = frozenset(("_pattern", "_captured_pre_ln_residual"))  # in TransformerLens 3

    @property
    def causal(self) -> bool:
        # TransformerLens 3 leaves BERT's config at the default, which is causal.
        return super().causal and any(self._causal_flags or [True])

    @property
    def config(self) -> Any:
        config = getattr(self.module.original_model, "config", None)
        return config if hasattr(config, "get_text_config") else None

    @property
    def generator(self) -> Any:
        original = self.module.original_model
        return original if hasattr(original, "generation_config") else None

    @property
    def takes_left_padding(self) -> bool:
        inner = self.module.original_model
        return skips_left_padding(inner) and (self.causal or not classifies(inner))

    def unembedding(self) -> list[nn.Module]:
        wrapper = dict(self.module.named_children()).get("unembed")
        head = getattr(wrapper, "original_component", None)
        if wrapper is None or not isinstance(head, nn.Linear):
            return []
        watched = forward_hooks(self.module.original_model)
        return [head, wrapper] if self.causal and not (self.encoder_decoder or watched) else []

    def final_states(self, inputs: Any) -> Any:
        # TransformerLens 3 ignores a stop after the last block, and returns the logits.
        return (
            self._after_last_block(inputs) if _major_version() < 4 else super().final_states(inputs)
        )

    def modules(self) -> list[nn.Module]:
        # The wrapped model is not a child of the bridge, and holds some dropout modules alone.
        return list(dict.fromkeys([*self.module.modules(), *self.module.original_model.modules()]))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        state = self.module.state_dict(keep_vars=True)  # it has TransformerLens's names
        named = {name: value for name, value in state.items() if isinstance(value, nn.Parameter)}
        listed, paths = set(named.values()), {}
        for path, parameter in self.module.original_model.named_parameters():
            paths[parameter] = path.replace("._original_component", "")
        # It leaves out what has no bridge of its own, such as a mixture's experts.
        for parameter in [p for p in paths if p not in listed]:
            name = self.module.adapter.convert_hf_key_to_tl_key(paths[parameter])
            fused = _FUSED.fullmatch(name)
            if not (fused and any(f"{fused[1]}.{part}.weight" in named for part in ("q", "in"))):
                named.setdefault(name, parameter)
        order = {parameter: place for place, parameter in enumerate(paths)}
        return iter(sorted(named.items(), key=lambda item: order.get(item[1], len(order))))

    def require_editable(self, site: str) -> None:
        block, _, label = site.rpartition(".")
        if label.startswith("hook_resid_mid"):
            raise ValueError(
                f"On a TransformerBridge, an edit at {site!r} reaches the MLP but not the skip "
                f"connection. Edit '{block}.hook_attn_out' or '{block}.hook_resid_post' instead, "
                f"or '{block}.ln2.hook_in' for that input alone."
            )
        owner: Any = reduce(_part, filter(None, block.split(".")), self.module)
        inside = getattr(owner, "original_component", None)
        routes = label == "hook_out" and _hides_routing(owner, inside)
        if routes or label == "hook_router_scores":
            raise ValueError(
                f"{site!r} fires after the router has chosen its experts, so an edit would change "
                "nothing. Edit the router's hook_expert_weights if it has them, or its hook_in."
            )
        if label in ("hook_scale", "hook_normalized") and isinstance(inside, nn.Identity):
            raise ValueError(
                f"This model has no norm at {block!r}, so an edit at {site!r} would change "
                f"nothing. Edit '{block}.hook_out' instead."
            )
        if label in ("hook_pattern", "hook_attn_scores", "hook_cross_pattern"):
            # TransformerLens 3 lacks hook_fires_post_hoc. There, its base class fires too late.
            plain = type(owner).forward.__qualname__ == "AttentionBridge.forward"
            late = getattr(owner, "hook_fires_post_hoc", lambda _: plain)
            if label == "hook_cross_pattern" or late(label):
                raise ValueError(
                    f"In this architecture {site!r} fires after attention is done, so an edit "
                    f"would change nothing. Edit '{block}.hook_z' instead."
                )

    def _foreign_call(self, module: nn.Module) -> bool:
        # Blocks keep pre-hooks of their own, which feed hook points inside the same block.
        pre_hooks = [getattr(hook, "__name__", "") for hook in forward_pre_hooks(module).values()]
        return "forward" in vars(module) or bool(
            {*pre_hooks} - {"_capture_pre_ln1", "_capture_mlp_in"}
        )

    def processing(self) -> str:
        return "compatibility mode" if getattr(self.module, "_weights_processed", False) else ""

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self.require_usable_padding(batch.get("attention_mask"))
        arguments = super().arguments(batch)
        if "use_cache" in self._argument_names() and "past_key_values" not in arguments:
            arguments.setdefault("use_cache", False)
        if self.encoder_decoder and not (ids := arguments["input"]).is_floating_point():
            # Or the bridge would have the decoder repeat the source, padding and all.
            arguments |= decoder_start(self.module.original_model, ids, arguments)
        arguments["input"] = with_own_padding(self.module.original_model, arguments["input"], batch)
        return self._positions(arguments) | arguments

    def _positions(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those that the bridge would derive from the mask, for which it waits for the device."""
        mask, ids = arguments.get("attention_mask"), arguments["input"]
        derives = getattr(self.module, "_accepts_derived_position_ids", lambda: False)
        if not (
            isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == ids.shape and derives()
        ):
            return {}
        real, columns = mask != 0, torch.arange(mask.shape[1], device=mask.device)
        counted = (real.cumsum(1) - 1).clamp(min=0)
        shifted = (real & (counted != columns)).any(1, keepdim=True)
        return {"position_ids": counted.where(shifted, columns)}

    def _argument_names(self) -> list[str]:
        return [*super()._argument_names(), *parameter_names(self.module.original_model.forward)]


def _part(module: Any, name: str) -> Any:
    return getattr(module, name, None)


def _hides_routing(wrapper: Any, inside: Any) -> bool:
    """Whether a bridge's output is a router's logits, beside experts that are chosen already."""
    is_router = ROUTER.search(type(inside).__name__) and not isinstance(inside, nn.Linear)
    return hasattr(wrapper, "hook_expert_weights") or bool(is_router and hasattr(inside, "top_k"))


@cache
def _major_version() -> int:
    return int(version("transformer-lens").partition(".")[0])

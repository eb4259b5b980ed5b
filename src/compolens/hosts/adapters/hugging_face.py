"""Hugging Face transformers models."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core.data.padding import first_real
from compolens.hosts.adapters.base import Host, parameter_names

# Model types that take no position_ids and need none, and those for which these are not enough.
# The sweep over architectures checks these lists.
_SKIP_PADDING = (
    *("bloom", "mpt", "xlnet", "mamba", "mamba2", "falcon_mamba"),
    *("t5", "mt5", "umt5", "longt5", "switch_transformers"),
    *("fsmt", "m2m_100", "nllb-moe", "seamless_m4t", "seamless_m4t_v2"),
)
_READ_PADDING = ("deepseek_v4", "flaubert", "git", "mpnet", "recurrent_gemma", "xlm")
_READ_ALL_PADDING = (  # on the right too
    *("canine", "convbert", "cpmant", "fnet", "funnel", "mobilebert", "mra", "nystromformer"),
    *("prophetnet", "yoso"),
)
_CLASSIFIER = re.compile(r"For(SequenceClassification|MultipleChoice)")
_POSITIONS_FIRST = ("fsmt", "xlnet")


class HuggingFaceHost(Host):
    """A `PreTrainedModel`."""

    tokenizes = True

    @property
    def pretrained(self) -> Any:
        """The `PreTrainedModel` itself."""
        return self.module

    @property
    def causal(self) -> bool:
        model = self.pretrained
        if isinstance(declared := getattr(model.config, "causal", None), bool):
            return declared
        return any(flags) if (flags := self._causal_flags) else model.can_generate()

    @property
    def config(self) -> Any:
        return self.pretrained.config

    @property
    def predicts_tokens(self) -> bool:
        return self.pretrained.get_output_embeddings() is not None

    @property
    def generator(self) -> Any:
        return self.pretrained if hasattr(self.pretrained, "generate") else None

    @property
    def takes_left_padding(self) -> bool:
        # Most classifiers read their first or their last position. A causal one finds its token.
        reads_an_end = classifies(self.pretrained) and (self.encoder_decoder or not self.causal)
        return skips_left_padding(self.pretrained) and (
            self._reads_last_position or not reads_an_end
        )

    @property
    def _reads_last_position(self) -> bool:
        return getattr(self.config, "summary_type", "") == "last" and classifies(self.pretrained)

    def require_usable_padding(self, mask: Any) -> None:
        kind = self.pretrained.config.model_type
        reads = kind in _READ_ALL_PADDING and not self.encoder_decoder
        reads = reads or (kind.startswith("t5gemma") and classifies(self.pretrained))
        if self._reads_last_position and isinstance(mask, Tensor) and not mask[:, -1].all():
            raise ValueError(
                f"The batch is padded on the right, where a {kind} classifier reads its answer. "
                "Pass token ids that are padded on the left."
            )
        if reads and isinstance(mask, Tensor) and not mask.all():
            raise ValueError(
                f"The batch is padded, which changes the outputs of a {kind} model on either "
                "side. Put only rows of one length into a batch."
            )
        super().require_usable_padding(mask)

    def require_batch_first(self, site: str) -> None:
        if self.pretrained.config.model_type in _POSITIONS_FIRST and re.search(r"layers?\.", site):
            raise ValueError(
                f"{site!r} has its positions on the first axis and the examples on the second. "
                "Use compolens.read_activations or compolens.edited, and swap the axes yourself."
            )

    def unembedding(self) -> list[nn.Module]:
        model = self.pretrained
        head = model.get_output_embeddings() if self.causal and not self.encoder_decoder else None
        return [head] if isinstance(head, nn.Linear) else []

    def run(self, inputs: Any) -> Any:
        return self.model(**self._keywords(inputs))

    def final_states(self, inputs: Any) -> Any:
        body: Any = self.pretrained.base_model
        call = self._keywords(inputs)
        call.pop("labels", None)
        if not self.storage.sharded:
            return body(**call)
        seen: list[Any] = []  # only a call of the whole model gathers the embeddings
        with body.register_forward_hook(lambda *hooked: seen.append(hooked[2])):
            self.model(**call)
        return seen[-1]

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self.require_usable_padding(batch.get("attention_mask"))
        arguments = super().arguments(batch)
        taken = self._argument_names()
        if "use_cache" in taken and "past_key_values" not in arguments:
            arguments.setdefault("use_cache", False)
        if self.encoder_decoder and "input_ids" in arguments and not classifies(self.pretrained):
            arguments |= decoder_start(self.pretrained, arguments["input_ids"], arguments)
        if "input_ids" in arguments:
            arguments["input_ids"] = with_own_padding(
                self.pretrained, arguments["input_ids"], batch
            )
        return self._positions(arguments) | arguments

    def _positions(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Those that count from each row's first token, where the model would count its padding."""
        mask, takes = arguments.get("attention_mask"), parameter_names(self.pretrained.forward)
        shifts = "position_ids" in takes and isinstance(mask, Tensor)
        if not (shifts and self._padding_shifts(arguments)):
            return {}
        columns = torch.arange(mask.shape[1], device=mask.device)  # type: ignore[union-attr]
        return {"position_ids": (columns - first_real(mask)[:, None]).clamp(min=0)}  # type: ignore[arg-type]

    def _argument_names(self) -> list[str]:
        return parameter_names(self.pretrained.forward)

    def _keywords(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            inputs = {self._argument_names()[0]: inputs}
        return self.arguments(inputs)

    def _padding_shifts(self, arguments: Mapping[str, Any]) -> bool:
        """Whether left padding would shift the positions that the model works out itself."""
        # With images, some models number the positions along several axes.
        on_grid = any("grid" in key for key in arguments)
        if on_grid or arguments.get("input_ids") is None or self.virtual_tokens:
            return False
        has_image = any("pixel_values" in key for key in arguments)
        if has_image and not hasattr(self.config, "image_token_id"):
            return False  # the image's patches come first, and take positions too
        # RoBERTa and similar models number positions from the pad id, and skip padding themselves.
        embeddings = getattr(self.pretrained.base_model, "embeddings", None)
        same_shape = arguments["attention_mask"].shape == arguments["input_ids"].shape
        return same_shape and not hasattr(embeddings, "padding_idx")


def classifies(model: Any) -> bool:
    """Whether a `PreTrainedModel` gives one answer for a whole text."""
    return any(_CLASSIFIER.search(kind.__name__) for kind in type(model).__mro__)


def with_own_padding(model: Any, ids: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """A causal classifier finds a row's last token by its pad id, and not by the mask."""
    mask = batch.get("attention_mask")
    if not (classifies(model) and isinstance(mask, Tensor) and mask.shape == ids.shape):
        return ids
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return ids if pad is None else ids.where(mask != 0, pad)


def skips_left_padding(model: Any) -> bool:
    """Whether a `PreTrainedModel` can be run so that left padding changes nothing."""
    kind = getattr(getattr(model, "config", None), "model_type", "")
    if kind in _SKIP_PADDING or kind in _READ_PADDING:
        return kind in _SKIP_PADDING
    return "position_ids" in parameter_names(model.forward)


def decoder_start(model: Any, ids: Tensor, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The start token alone as the decoder's input, unless the arguments give it one."""
    if any(key.startswith(("labels", "decoder_input")) for key in arguments):
        return {}
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return {"decoder_input_ids": torch.full_like(ids[:, :1], start)}

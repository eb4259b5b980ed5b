"""A plain torch module as a host. The other hosts subclass it and override what differs."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from compolens.core.data.batches import cloned, to_device
from compolens.core.data.examples import INPUT_KEYS
from compolens.core.data.padding import LEFT_OUT, padded_tokens
from compolens.core.names import brief
from compolens.core.nested import map_leaves
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.compiled import eagerly

_READS_ENCODER = re.compile(
    r"(encoder_attn|EncDecAttention|cross_?(attn|attention))\.(self\.)?"
    r"(hook_)?(k|v|key|value)(_proj)?\b"
)
_BEFORE_DECODER = re.compile(r"encoder|shared|(?<!un)embed")

_ALWAYS_READ = (*INPUT_KEYS, "attention_mask", "labels", "decoder_input_ids")
_tokenized: ContextVar[dict[Any, Any] | None] = ContextVar("tokenized", default=None)

ROUTER = re.compile(r"Router|Gate|Gating")  # in the class name of what chooses experts

Forward = Callable[[Any, Any], Any]


class Host:
    """How to name the parts of one model, and how to run it on a batch.

    Attributes:
        model: The very object that the user passed.
        module: The torch module that does its computing.
        scratch: Attributes of modules that each run overwrites before it reads them.
    """

    scratch: frozenset[str] = frozenset()

    def __init__(self, model: Any, module: nn.Module) -> None:
        self.model = model
        self.module = module

    def modules(self) -> list[nn.Module]:
        """Every module that takes part in a run, once each."""
        return list(self.module.modules())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that a run reads. A tied one comes under each of its names."""
        return self.module.named_parameters(remove_duplicate=False)

    def sites(self) -> dict[str, nn.Module]:
        """The module whose output each site is."""
        return {
            name: module
            for name, module in self.module.named_modules()
            if name and not _only_holds(module)
        }

    def require_editable(self, site: str) -> None:
        """Refuse a site at which an edit would not reach everything downstream."""

    def foreign_hooks(self, module: nn.Module) -> bool:
        """Whether the module has hooks, or a replaced `forward`, other than the host's own."""
        return bool(forward_hooks(module) or forward_pre_hooks(module) or "forward" in vars(module))

    def seen_by_host(self) -> AbstractContextManager[None]:
        """A block in which the host's own ways to run the model see our changes, or are refused."""
        return nullcontext()

    def require_whole_run(self) -> None:
        """Refuse to open a block that is meant for only some rows of the running batch."""

    def require_idle(self) -> None:
        """Refuse to start a run of our own in the middle of one of the user's."""

    def unembedding(self) -> list[nn.Module]:
        """A causal language model's last layer, then any other modules that see its logits."""
        return []

    @contextmanager
    def changeable(self) -> Iterator[None]:
        """A block in which every run of the model sees our masks and hooks."""
        self.require_whole_run()
        with self.seen_by_host(), eagerly():
            yield

    def processing(self) -> str:
        """How the host has rewritten the weights, if it has."""
        return ""

    @property
    def device(self) -> torch.device:
        """Where batches go: the device of the first parameter."""
        return next((p.device for p in self.module.parameters()), torch.device("cpu"))

    @property
    def causal(self) -> bool | None:
        """Whether a token sees only the tokens before it; `None` if we cannot tell."""
        return None

    def _causal_flags(self) -> list[bool]:
        """The `is_causal` attribute of each Hugging Face attention module."""
        own = (m for m in self.modules() if not type(m).__module__.startswith("transformer_lens"))
        return [vars(m)["is_causal"] for m in own if "is_causal" in vars(m)]

    @property
    def encoder_decoder(self) -> bool:
        """Whether the outputs follow a second sequence, not the input's tokens."""
        return bool(getattr(getattr(self.module, "config", None), "is_encoder_decoder", False))

    @property
    def generator(self) -> Any:
        """The Hugging Face model that does the computing, if there is one that can generate."""
        return None

    def on_decoder(self, site: str) -> bool:
        """Whether a site's positions are those of an encoder-decoder's output."""
        if not self.encoder_decoder or _READS_ENCODER.search(site):
            return False
        return "decoder" in site or not _BEFORE_DECODER.search(site)  # the head comes after it

    def output_mask(self, batch: Mapping[str, Any]) -> Bool[Tensor, "batch position"] | None:
        """Which positions of the model's output are not padding, if the batch says so."""
        key = "decoder_attention_mask" if self.encoder_decoder else "attention_mask"
        if batch.get(key) is not None:
            return batch[key] != 0
        return batch["labels"] != LEFT_OUT if self.encoder_decoder and "labels" in batch else None

    @property
    def virtual_tokens(self) -> int:
        """How many learned tokens the model puts before those that it is given."""
        return 0

    def require_own_positions(self) -> None:
        """Refuse a model whose positions are not those of the batch's tokens."""
        if self.virtual_tokens:
            raise ValueError(
                f"This adapter puts {self.virtual_tokens} virtual tokens before the batch's own, "
                "so their positions would not match. Write a loss or a forward= of your own, and "
                "edit activations with compolens.edited."
            )

    @property
    def takes_left_padding(self) -> bool:
        """Whether padding before a row's tokens leaves their outputs as they are."""
        return True

    def require_batch_first(self, site: str) -> None:
        """Refuse a site whose first axis is known to be the positions."""

    def require_usable_padding(self, mask: Any) -> None:
        """Refuse an attention mask with padding that would change the outputs."""
        if self.takes_left_padding or not isinstance(mask, Tensor) or mask.ndim != 2:
            return
        if not mask[:, 0].all():
            raise ValueError(
                "The batch is padded on the left, which changes this model's outputs: it counts "
                "the padding among its positions, or reads it. Pad on the right, with "
                "tokenizer.padding_side = 'right'."
            )

    def run(self, batch: Any) -> Any:
        """The default `forward(model, batch)`."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping):
            return self.model(**self.arguments(inputs))
        return self.model(inputs)

    def call(self, batch: Any, forward: Forward | None) -> Any:
        """Run the model with the user's `forward`, or else with the default."""
        return forward(self.model, batch) if forward else self.run(batch)

    def final_states(self, batch: Any) -> Any:
        """Run the model up to, but not through, its unembedding."""
        return self.run(batch)

    def inputs(self, batch: Any) -> Any:
        """The part of a batch that goes into the model, in the model's float type."""
        dtypes = (p.dtype for p in self.module.parameters() if p.is_floating_point())
        dtype = next(dtypes, torch.get_default_dtype())
        return map_leaves(
            lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x,
            _model_input(batch),
        )

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a mapping that the model's `forward` takes by name."""
        taken = self._argument_names()
        if not taken:  # forward(**kwargs)
            return dict(batch)
        arguments = {key: value for key, value in batch.items() if key in taken}
        if not arguments and (key := next((k for k in INPUT_KEYS if k in batch), None)):
            return {taken[0]: batch[key]}
        if not arguments:
            raise ValueError(
                f"The batch has keys {brief(batch)}, but the model takes {brief(taken)}. "
                "Rename them, or pass forward=lambda model, batch: ..."
            )
        return arguments

    def model_inputs(self, batch: Any) -> Any:
        """All of a batch that a run may read, with any text as tokens."""
        inputs = self.tokens(batch) if self.holds_tokens(batch) else self.inputs(batch)
        if not isinstance(inputs, Mapping) or not (taken := self._argument_names()):
            return inputs
        return {key: x for key, x in inputs.items() if key in taken or key in _ALWAYS_READ}

    def _argument_names(self) -> list[str]:
        return parameter_names(self.module.forward)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that the host keeps with the model."""
        if (tokenizer := getattr(self.model, "tokenizer", None)) is None:
            raise TypeError(
                f"The batch holds text, but this {type(self.model).__name__} has no tokenizer. "
                "Pass token ids, such as tokenizer(texts, padding=True, return_tensors='pt'), or "
                "set model.tokenizer = tokenizer."
            )
        return tokenizer

    def encode(self, text: str) -> Sequence[int]:
        """Token ids, with the special tokens that the host itself would add."""
        return encoded(self.tokenizer, text)

    def answer_ids(self, text: str) -> tuple[int, ...]:
        """The tokens of a string that continues a prompt."""
        alone, word, both = self.tokenizer([text, "a", f"a{text}"], add_special_tokens=False)[
            "input_ids"
        ]
        if not alone:
            raise ValueError(f"The answer {text!r} has no tokens.")
        # Some SentencePiece tokenizers spell a leading space differently at the start of a text.
        in_context = len(alone) > 1 and text[0] == " " and both[: len(word)] == word
        return tuple(both[len(word) :] if in_context else alone)

    def holds_tokens(self, batch: Any) -> bool:
        """Whether a batch is text or token ids."""
        inputs = _model_input(batch)
        if isinstance(inputs, Mapping):
            return "input_ids" in inputs or "text" in inputs
        if isinstance(inputs, Tensor):
            return inputs.ndim == 2 and not inputs.is_floating_point()
        return isinstance(inputs, Sequence)

    def real_tokens(self, batch: Any) -> tuple[Tensor, Tensor] | None:
        """The token ids of a batch and which of them are not padding; `None` if it has no tokens.

        Without an attention mask, padding is a run of the tokenizer's pad id at a row's end and,
        if the tokenizer pads on the left, at its start.
        """
        if not self.holds_tokens(batch):
            return None
        tokens = self.tokens(batch)
        ids, mask = tokens["input_ids"], tokens.get("attention_mask")
        tokenizer: Any = getattr(self.model, "tokenizer", None)
        if mask is None and (pad := getattr(tokenizer, "pad_token_id", None)) is not None:
            mask = (ids != pad).flip(1).cumsum(1).flip(1)
            if getattr(tokenizer, "padding_side", "right") == "left":
                begun = (ids != pad).cumsum(1)
                if list(self.encode("a"))[:1] == [pad]:  # the run's last pad is the BOS token
                    begun = begun + F.pad(begun[:, 1:], (0, 1), value=1)
                mask = mask * begun
        return ids, torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0

    def tokens(self, batch: Any) -> dict[str, Any]:
        """Any batch of text or tokens, as a mapping with `input_ids`."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping) and "input_ids" not in inputs:
            if "text" not in inputs:
                raise ValueError(
                    f"The batch needs the key 'input_ids' or 'text', but has {brief(inputs)}."
                )
            return {**inputs, **self.tokens(inputs["text"])}
        if isinstance(inputs, Mapping):
            if not isinstance(inputs["input_ids"], Tensor):
                raise ValueError(
                    "input_ids must be one tensor, but its rows are lists or differ in length. "
                    "Tokenize with padding='max_length', or use a DataLoader that pads."
                )
            return dict(inputs)
        if isinstance(inputs, Tensor):
            return {"input_ids": inputs}
        texts = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        known = {} if (kept := _tokenized.get()) is None else kept
        if (key := (id(self.module), texts)) not in known:
            # Padded here, on the right: a pad id cannot be told from a real end-of-text token.
            known[key] = padded_tokens(list(map(self.encode, texts)))
        return to_device(cloned(known[key]), self.device)


@contextmanager
def remembering_tokens() -> Iterator[None]:
    """A block of many passes over one batch, in which its text is tokenized once."""
    token = _tokenized.set({})
    try:
        yield
    finally:
        _tokenized.reset(token)


def _only_holds(module: nn.Module) -> bool:
    """Whether it is a list or a dict that never runs. A DenseNet's block is one that does."""
    containers = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return isinstance(module, containers) and type(module).forward is nn.Module.forward


def encoded(tokenizer: Any, text: str, ids: Sequence[int] | None = None) -> Sequence[int]:
    """The text's token ids, or the given ones, with no start token added to one in the text.

    A chat template writes the BOS token itself.
    """
    ids = tokenizer(text)["input_ids"] if ids is None else ids
    if len(ids) > 1 and ids[0] == ids[1]:
        starts = [getattr(tokenizer, f"{kind}_token_id", None) for kind in ("bos", "cls")]
        if (
            ids[0] in starts
            and list(ids[:2]) != tokenizer.encode(text, add_special_tokens=False)[:2]
        ):
            return ids[1:]
    return ids


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The arguments that a function takes by name."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _model_input(batch: Any) -> Any:
    if isinstance(batch, Sequence) and not all(isinstance(item, str) for item in batch):
        return _model_input(batch[0])
    return batch


def main_output(output: Any) -> Float[Tensor, "batch ..."]:
    """The logits or states in whatever a model returned."""
    for field in ("logits", "last_hidden_state"):
        if isinstance(output, Mapping) and field in output:
            return output[field]
    first = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(first, Tensor):
        raise TypeError(
            f"The model returned a {type(output).__name__} with no logits in it. "
            "Pass forward=lambda model, batch: ... to pick them out."
        )
    return first


def first_real(mask: Int[Tensor, "batch position"]) -> Int[Tensor, " batch"]:
    """The position of each row's first token that is not padding."""
    return mask.long().argmax(1)


def last_real(mask: Int[Tensor, "batch position"]) -> Int[Tensor, " batch"]:
    """The position of each row's last token that is not padding."""
    return mask.shape[1] - 1 - first_real(mask.flip(1))

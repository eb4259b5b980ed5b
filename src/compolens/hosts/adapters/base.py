"""A plain torch module as a host. The other hosts subclass it and override what differs."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.core.data.examples import INPUT_KEYS
from compolens.core.names import brief
from compolens.core.runtime.shards import class_of, is_sharded
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.compiled import eagerly
from compolens.hosts.storage.places import Storage

_READS_ENCODER = re.compile(
    r"(encoder_attn|EncDecAttention|cross_?(attn|attention))\.(self\.)?"
    r"(hook_)?(k|v|key|value)(_proj)?\b"
)
_BEFORE_DECODER = re.compile(r"encoder|shared|(?<!un)embed")
_signatures = WeakKeyDictionary[Any, dict[str, inspect.Parameter]]()

_ALWAYS_READ = (
    *INPUT_KEYS,
    "attention_mask",
    "labels",
    "decoder_input_ids",
    "decoder_attention_mask",
)

_COLLECTORS = "transformers.utils.output_capturing"

ROUTER = re.compile(r"Router|Gate|Gating")  # in the class name of what chooses experts

Forward = Callable[[Any, Any], Any]


class Host:
    """How to name the parts of one model, and how to run it on a batch.

    Attributes:
        model: The very object that the user passed.
        module: The torch module that does its computing.
        scratch: Attributes of modules that each run overwrites before it reads them.
        tokenizes: Whether text must be tokenized for it. A plain module may take text itself.
    """

    scratch: frozenset[str] = frozenset()
    tokenizes = False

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

    def foreign_hooks(self, module: nn.Module, *, collectors: bool = True) -> bool:
        """Whether the module has hooks, or a replaced `forward`, other than the host's own.

        transformers leaves `collectors` in place, which act only if hidden states are asked for.
        """
        hooks = forward_hooks(module).values()
        return self._foreign_call(module) or any(
            collectors or getattr(hook, "__module__", None) != _COLLECTORS for hook in hooks
        )

    def _foreign_call(self, module: nn.Module) -> bool:
        return bool(forward_pre_hooks(module) or "forward" in vars(module))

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

    @cached_property
    def storage(self) -> Storage:
        """Which of its tensors are quantized, offloaded or sharded."""
        return Storage(self.modules())

    @property
    def device(self) -> torch.device:
        """Where batches go: where the first parameter is used, or else the first buffer."""
        if (first := next(self._tensors(), None)) is None:
            return torch.device("cpu")
        away = first.is_meta or hasattr(first, "full_tensor")
        return (away and self.storage.device) or first.device

    @property
    def dtype(self) -> torch.dtype:
        """What a batch's floats are cast to: the type of the first float parameter or buffer."""
        if is_sharded(self.module) and self.storage.dtype:
            return self.storage.dtype
        floats = (p for p in self._tensors() if p.is_floating_point())
        dtypes = (p.dtype for p in floats if not hasattr(p, "quant_state"))  # those are packed bits
        return next(dtypes, torch.get_default_dtype())

    def _tensors(self) -> Iterator[Tensor]:
        yield from self.module.parameters()
        yield from self.module.buffers()

    @property
    def config(self) -> Any:
        """That of the Hugging Face model that does the computing, if there is one."""
        return None

    @property
    def name(self) -> str:
        """What results call the model: its name on the Hub, or else its class."""
        named = getattr(getattr(self.module, "cfg", None), "model_name", None)
        named = getattr(self.config, "name_or_path", None) or named
        return named if isinstance(named, str) and named else class_of(self.module).__name__

    @property
    def predicts_tokens(self) -> bool:
        """Whether its head is known to be a language model's."""
        return False

    @property
    def causal(self) -> bool | None:
        """Whether a token sees only the tokens before it; `None` if we cannot tell."""
        return None

    @cached_property
    def _causal_flags(self) -> list[bool]:
        """The `is_causal` attribute of each Hugging Face attention module that sees text."""
        if getattr(self.config, "is_causal", None) is False:
            return [False]  # this overrides them
        texts = hasattr(self.config, "vision_config")
        own = (m for m in self.modules() if not type(m).__module__.startswith("transformer_lens"))
        return [
            vars(m)["is_causal"]
            for m in own
            if "is_causal" in vars(m) and not (texts and "Vision" in type(m).__name__)
        ]

    @property
    def encoder_decoder(self) -> bool:
        """Whether the outputs follow a second sequence, not the input's tokens."""
        return bool(getattr(getattr(self.module, "config", None), "is_encoder_decoder", False))

    @property
    def generator(self) -> Any:
        """The Hugging Face model that does the computing, if there is one that can generate."""
        return None

    def generate(self, **arguments: Any) -> Any:
        """Run the `generator`."""
        return self.generator.generate(**self._unsynced(arguments))

    def _unsynced(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Otherwise transformers has a sharded model's processes wait for each other."""
        return arguments | {"synced_gpus": False} if self.storage.sharded else arguments

    def on_decoder(self, site: str) -> bool:
        """Whether a site's positions are those of an encoder-decoder's output."""
        if not self.encoder_decoder or _READS_ENCODER.search(site):
            return False
        return "decoder" in site or not _BEFORE_DECODER.search(site)  # the head comes after it

    @property
    def virtual_tokens(self) -> int:
        """How many learned tokens the model puts before those that it is given."""
        return 0

    def require_own_positions(self) -> None:
        """Refuse a model whose positions are not those of the batch's tokens."""
        if self.virtual_tokens:
            raise ValueError(
                f"This adapter puts {self.virtual_tokens} virtual tokens before the batch's own, "
                "so their positions would not match. Edit its activations with compolens.edited."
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

    def run(self, inputs: Any) -> Any:
        """Run the model on a `Batch`'s inputs."""
        if isinstance(inputs, Mapping):
            return self.model(**self.arguments(inputs))
        return self.model(inputs)

    def final_states(self, inputs: Any) -> Any:
        """Run the model up to, but not through, its unembedding."""
        return self.run(inputs)

    def arguments(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a mapping that the model's `forward` takes by name."""
        taken = self._argument_names()
        if not taken:  # forward(**kwargs)
            return dict(batch)
        arguments = {key: value for key, value in batch.items() if key in taken}
        first = _parameters(self.module.forward).get(taken[0])
        needed = not arguments or (first is not None and first.default is first.empty)
        key = next((key for key in INPUT_KEYS if key in batch and key not in taken), None)
        if key and needed and taken[0] not in arguments:
            arguments[taken[0]] = batch[key]
        if not arguments:
            raise ValueError(
                f"The batch has keys {brief(batch)}, but the model takes {brief(taken)}. "
                "Rename them, or pass forward=lambda model, batch: ..."
            )
        return arguments

    def readable(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The entries that a run may read. If it has none, all stay, for an error to name."""
        taken = {*(names := self._argument_names()), *_ALWAYS_READ}
        return (names and {key: x for key, x in batch.items() if key in taken}) or batch

    def _argument_names(self) -> list[str]:
        return parameter_names(self.module.forward)

    @property
    def own_tokenizer(self) -> Any:
        """The tokenizer that the host keeps with the model, if any."""
        return getattr(self.model, "tokenizer", None)

    @property
    def tokenizer(self) -> Any:
        """The same, where one is needed."""
        if (tokenizer := self.own_tokenizer) is None:
            raise TypeError(
                f"The batch holds text, but this {type(self.model).__name__} has no tokenizer. "
                "Pass token ids, such as tokenizer(texts, padding=True, return_tensors='pt'), or "
                "set model.tokenizer = tokenizer."
            )
        return tokenizer

    def encode(self, text: str) -> Sequence[int]:
        """Token ids, with the special tokens that the host itself would add."""
        return encoded(self.tokenizer, text)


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
    return list(_parameters(function))


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A method's are read once, as every pass asks for them several times."""
    method = function.__func__ if inspect.ismethod(function) else None
    if inspect.isfunction(method) and method in _signatures:
        return _signatures[method]
    parameters = inspect.signature(function).parameters.values()
    found = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if inspect.isfunction(method):
        _signatures[method] = found
    return found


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


def logits_of(host: Host, output: Any) -> Float[Tensor, "batch ..."]:
    """The logits in whatever a model returned, in at least float32."""
    if isinstance(output, Mapping) and "logits" not in output:
        raise TypeError(
            f"This {type(host.module).__name__} returns no logits. Load the model with its head "
            "(AutoModelForCausalLM, for example), or write a loss on its hidden states."
        )
    logits = main_output(output)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))

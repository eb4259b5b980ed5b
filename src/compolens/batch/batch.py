"""One batch of the user's, read once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.batch.regions import Layout, Regions
from compolens.batch.tokens import Ids, Real, padding_of, tokenized
from compolens.core.data.batches import count_examples, leaves, to_device
from compolens.core.data.examples import INPUT_KEYS
from compolens.core.data.padding import LEFT_OUT
from compolens.core.data.prompts import as_prompts, joined, prompts_in
from compolens.core.names import brief
from compolens.core.nested import map_leaves
from compolens.hosts.adapters.base import Forward, Host, logits_of
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.sites.axes import unflattened

T = TypeVar("T")
_BY_TOKEN = ("type_ids", "position_ids", "cross_attention_mask", "labels")
_running: ContextVar["Batch | None"] = ContextVar("running", default=None)


class Batch:
    """All that the model gets, and which of its tokens are real. Each part is read on first use.

    Args:
        host: The model's.
        source: The batch as the user gave it.
        tokenizer: For its text, in place of the model's.
    """

    def __init__(self, host: Host, source: Any, tokenizer: Any = None) -> None:
        self.host, self.source, self._tokenizer = host, joined(source), tokenizer
        self._read: dict[Any, Any] = {}

    @classmethod
    def of(cls, model: Any, batch: Any) -> "Batch":
        """That of what a ready-made function was given, which may be one already."""
        return batch if isinstance(batch, Batch) else cls(host_of(model), batch)

    @classmethod
    def of_prompts(cls, host: Host, given: Any, forward: Forward | None = None) -> "Batch":
        """That of a batch, or of its bare `"text"` or `"counterfactual"`, perhaps in regions."""
        batch = cls(host, given)
        if forward and isinstance(given, Mapping):  # its entries are the user's to read
            return batch
        bare = not (isinstance(given, Mapping) and batch.holds_tokens)
        text = as_prompts(given) if bare and host.own_tokenizer is not None else given
        return batch if text is given else cls(host, prompts_in(text) or text)

    @staticmethod
    def running() -> "Batch | None":
        """The batch whose regions hold for the model's next pass."""
        return _running.get()

    @contextmanager
    def being_run(self) -> Iterator[None]:
        """A block in which hooks can find its regions, if it has any."""
        token = _running.set(self if self.regions else _running.get())
        try:
            yield
        finally:
            _running.reset(token)

    @classmethod
    def each(cls, host: Host, batches: Iterable[Any]) -> Iterator["Batch"]:
        """One for each of the user's batches."""
        return (cls(host, batch) for batch in batches)

    def anew(self) -> "Batch":
        """For one more pass over a batch that is kept. Only tokens stay on the model's device."""
        large = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(self.source))
        return Batch(self.host, self.source, self._tokenizer) if large else self

    def read(self, reader: Callable[["Batch"], T]) -> T:
        """`reader(self)`, which runs only once. This is how it holds its answers and its twin."""
        if reader not in self._read:
            self._read[reader] = reader(self)
        return self._read[reader]

    @property
    def given(self) -> Any:
        """The user's own object on the model's device: a new copy, which their code may change."""
        return map_leaves(lambda leaf: leaf, self._on_device)

    @cached_property
    def _on_device(self) -> Any:
        return to_device(self.source, self.host.device)

    @cached_property
    def count(self) -> int | None:
        """The number of examples, if it shows."""
        return count_examples(self.source)

    @cached_property
    def prompts(self) -> Any:
        """The part that goes into the model, as it was given: of `(inputs, labels)`, the first."""
        part = self.source
        while isinstance(part, Sequence) and not all(isinstance(item, str) for item in part):
            part = part[0]
        return part

    @property
    def holds_tokens(self) -> bool:
        """Whether the prompts are text or token ids."""
        prompts = self.prompts
        if isinstance(prompts, Mapping):
            return "input_ids" in prompts or ("text" in prompts and not self.text_is_a_label)
        if isinstance(prompts, Tensor):
            return prompts.ndim == 2 and not prompts.is_floating_point()
        return isinstance(prompts, Sequence)

    @property
    def text_is_a_label(self) -> bool:
        """It is beside another input, for a model that has no way to tokenize it."""
        tokenizer = self.host.own_tokenizer if self._tokenizer is None else self._tokenizer
        reads_tokens = tokenizer is not None or self.host.predicts_tokens
        return not reads_tokens and any(key in self.prompts for key in INPUT_KEYS)

    @cached_property
    def tokens(self) -> dict[str, Any]:
        """The prompts as a mapping with `input_ids`, still on the device that they came on."""
        prompts = self.prompts
        entries = dict(prompts) if isinstance(prompts, Mapping) else {"text": prompts}
        if "input_ids" not in entries:
            if "text" not in entries:
                raise ValueError(
                    f"The batch needs the key 'input_ids' or 'text', but has {brief(entries)}."
                )
            text = entries["text"] if isinstance(prompts, Mapping) else entries.pop("text")
            if isinstance(text, Mapping | Tensor):
                entries |= text if isinstance(text, Mapping) else {"input_ids": text}
            else:
                entries |= tokenized(self.host, text, self._tokenizer)
        if not isinstance(ids := entries.get("input_ids"), Tensor):
            raise ValueError(
                "input_ids must be one tensor, but its rows are lists or differ in length. Pass "
                "the examples one by one, as a list of dicts or a dataset, and they are padded."
            )
        if entries.get("attention_mask") is None and ids.ndim == 2:
            entries |= padding_of(ids, self._tokenizer or self.host.own_tokenizer, self.host)
        return entries

    @cached_property
    def inputs(self) -> Any:
        """What the model is run on: on its device, in its float type, and with text as tokens."""
        host, inputs = self.host, self.prompts
        has_ids = isinstance(inputs, Mapping) and "input_ids" in inputs
        if has_ids or (host.tokenizes and self.holds_tokens):
            inputs = self.tokens
        device, dtype = host.device, host.dtype

        def placed(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.to(device, dtype if x.is_floating_point() else x.dtype)

        return map_leaves(placed, host.readable(inputs) if isinstance(inputs, Mapping) else inputs)

    @cached_property
    def as_tokens(self) -> "Batch":
        """The same with any text as tokens, also for a model that could be given text."""
        return Batch(self.host, self.tokens) if self.holds_tokens else self

    @cached_property
    def ids(self) -> Ids | None:
        """Its tokens, unless it has none, or text that only the user's own code can tokenize."""
        with suppress(TypeError, ValueError):
            return self.tokens["input_ids"].to(self.host.device) if self.holds_tokens else None
        return None

    @cached_property
    def real(self) -> Real | None:
        """Which of its positions are not padding, as far as that is known."""
        entries = self.prompts if self.ids is None else self.tokens
        mask = entries.get("attention_mask") if isinstance(entries, Mapping) else None
        if isinstance(mask, Tensor):
            return mask.to(self.host.device) != 0
        return None if self.ids is None else torch.ones_like(self.ids, dtype=torch.bool)

    @cached_property
    def regions(self) -> Regions | None:
        """Those of its prompts, if they have any."""
        text = self.prompts
        prompts = prompts_in(text.get("text") if isinstance(text, Mapping) else text)
        return Regions(prompts, self._tokenizer or self.host.own_tokenizer) if prompts else None

    @cached_property
    def layout(self) -> Layout:
        """Where its regions lie among its own tokens."""
        if not self.regions:
            raise ValueError(
                "A position is given by name, but the prompts have no regions. Give each 'text' "
                "as a mapping from names to pieces of text, or use an index."
            )
        return self.regions.located(self.tokens["input_ids"], self.tokens.get("attention_mask"))

    def has_run_on(self, ids: Ids) -> bool:
        """Whether this very tensor is the one that `predict` gives the model."""
        tokens = vars(self).get("as_tokens")
        return tokens is not None and vars(tokens).get("inputs", {}).get("input_ids") is ids

    @property
    def output_real(self) -> Real | None:
        """The same for the model's output, which in an encoder-decoder has other positions."""
        if not self.host.encoder_decoder:
            return self.real
        entries = self.prompts if isinstance(self.prompts, Mapping) else {}
        for key, padding in (("decoder_attention_mask", 0), ("labels", LEFT_OUT)):
            if isinstance(entries.get(key), Tensor):
                return entries[key].to(self.host.device) != padding
        return None

    def real_at(self, site: str) -> Real | None:
        """The same for a site."""
        return self.output_real if self.host.on_decoder(site) else self.real

    def by_example(self, site: str, x: Tensor) -> Tensor:
        """A site's activation with a row for each example, if the site has one for each token."""
        self.host.require_batch_first(site)
        if x.ndim != 2 or len(x) == self.count:
            return x
        if (real := self.real_at(site)) is None:
            # Of a decoder or of a model of one's own, the input shows the positions.
            inputs = self.prompts
            if self.host.on_decoder(site):
                inputs = inputs.get("decoder_input_ids") if isinstance(inputs, Mapping) else None
            real = inputs if isinstance(inputs, Tensor) and inputs.ndim in (2, 3) else None
        return unflattened(x, None if real is None else real.shape[:2], site)

    def run(self, forward: Forward | None = None) -> Any:
        """What the model returns, through the user's `forward` if there is one."""
        with self.being_run():
            return forward(self.host.model, self.given) if forward else self.host.run(self.inputs)

    def predict(self, forward: Forward | None = None) -> Any:
        """The same on tokens, and without the labels of which a host would compute a loss."""
        if forward or not self.holds_tokens:
            return self.run(forward)
        inputs, keeps = self.as_tokens.inputs, self.host.encoder_decoder
        with self.being_run():
            return self.host.run({key: x for key, x in inputs.items() if key != "labels" or keeps})

    def logits(self, forward: Forward | None = None) -> Float[Tensor, "batch ..."]:
        """Its logits, without those of any image patches that the model puts before the tokens."""
        logits, real = logits_of(self.host, self.predict(forward)), self.output_real
        leading = logits.ndim == 3 and real is not None and logits.shape[1] > real.shape[1]
        return logits[:, -real.shape[1] :] if leading else logits  # type: ignore[union-attr]

    def relaid(self, ids: Ids, real: Real, origins: Int[Tensor, "batch position"]) -> "Batch":
        """The same inputs around other tokens.

        Args:
            ids: The new tokens.
            real: Which of them are not padding.
            origins: For each, the old column whose token type and the like it takes.
        """
        old, entries = self.tokens["input_ids"].shape, dict(self.tokens)
        for key, x in self.tokens.items():
            if key.endswith(_BY_TOKEN) and isinstance(x, Tensor) and x.shape[:2] == old:
                columns = origins.to(x.device).view(*origins.shape, *[1] * (x.ndim - 2))
                entries[key] = x.take_along_dim(columns, 1)
        if "position_ids" in entries:  # they count on from the first token's
            first = entries["position_ids"].gather(1, real.long().argmax(1, keepdim=True))
            entries["position_ids"] = first + (real.cumsum(1) - 1).clamp(min=0)
        return Batch(self.host, entries | {"input_ids": ids, "attention_mask": real.long()})

    def packed(self, real: Bool[Tensor, "batch position"], side: str = "right") -> "Batch":
        """The same with only these tokens, and all padding on one side."""
        order = (real ^ (side == "right")).byte().argsort(dim=1, stable=True)
        ids = self.tokens["input_ids"].to(real.device)
        return self.relaid(ids.gather(1, order), real.gather(1, order), order)

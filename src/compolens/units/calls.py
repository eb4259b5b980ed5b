"""Where the tokens are at a site: among a batch's padding, and along a generation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.batch.regions import Layout
from compolens.hosts.adapters.base import Host, parameter_names
from compolens.hosts.adapters.detect import is_a
from compolens.hosts.overrides import Override, overriding
from compolens.hosts.sites.hooks import watching_calls
from compolens.units.positions import Chosen, Mask, Position, token_columns

# TransformerLens's names for the arguments that Hugging Face, and a batch, call otherwise.
_SYNONYMS = {"input": "input_ids", "one_zero_attention_mask": "attention_mask"}


_generation: ContextVar[object] = ContextVar("generation", default=None)
_prompt: ContextVar[Tensor | None] = ContextVar("prompt", default=None)


def running_generation() -> object:
    """What tells the generation that is running from all others; `None` outside of any."""
    return _generation.get()


@contextmanager
def generating() -> Iterator[None]:
    """Mark the forward passes in this block as the steps of one generation."""
    token = _generation.set(running_generation() or object())
    try:
        yield
    finally:
        _generation.reset(token)


def running_prompt() -> Bool[Tensor, "batch position"] | None:
    """Inside `continuing`, which positions belong to the prompt."""
    return _prompt.get()


@contextmanager
def continuing(prompt: Bool[Tensor, "batch position"]) -> Iterator[None]:
    """Mark the passes in this block as prompts with answers after them, as if generated."""
    token = _prompt.set(prompt)
    try:
        yield
    finally:
        _prompt.reset(token)


def real_or_all(real: Tensor | None, shape: Sequence[int]) -> Mask:
    """`Batch.real_at` on the CPU, or all true if the site has other positions than the tokens."""
    if real is not None and real.shape == tuple(shape):
        return real.cpu()
    return torch.ones(tuple(shape), dtype=torch.bool, device="cpu")


def token_places(
    batch: Batch, site: str, position: Position, shape: Sequence[int]
) -> Int[Tensor, " batch"]:
    """Each row's column for one position, at a site whose first two axes have this shape."""
    return token_columns(real_or_all(batch.real_at(site), shape), position, batch, site)


@dataclass
class Call:
    """What the forward pass that is running has been given, as one site meets it.

    Attributes:
        past: The positions that a key-value cache already holds.
        real: Which positions are not padding, if the arguments say so.
        generation: The `running_generation`.
        ids: Its tokens, if the arguments have them.
        batch: The batch that is being run, if it has regions.
        decoder: Whether the site's positions are those of an encoder-decoder's output.
        prompt: The `real` of the first pass of a generation.
    """

    past: int = 0
    real: Bool[Tensor, "batch position"] | None = None
    generation: object = None
    ids: Int[Tensor, "batch position"] | None = None
    batch: Batch | None = None
    decoder: bool = False
    prompt: Bool[Tensor, "batch position"] | None = None

    def real_in(self, x: Tensor) -> Mask:
        """Which positions of an activation are not padding: all, if they are not the tokens'."""
        self.require_own_rows(x)
        known = self.real if self.real is not None and self.real.shape == x.shape[:2] else None
        return x.new_ones(x.shape[:2], dtype=torch.bool) if known is None else known.to(x.device)

    def require_own_rows(self, x: Tensor) -> None:
        """Refuse one row that serves a whole padded batch, since no padding is its own."""
        real = self.real
        if real is None or len(real) == 1 or x.shape[:2] != (1, real.shape[1]) or real.all():
            return
        raise ValueError(
            "A site has one row for the whole batch, as a position embedding does, but the rows "
            "are padded differently. Choose a later site, or run one prompt at a time."
        )

    def mask(self, positions: Chosen, x: Tensor) -> Mask:
        """Where these positions are in an activation. They run on through a generation."""
        layout = self.layout(x.shape[:2]) if positions.names else None
        prompt, past = self.prompt, self.past
        if prompt is not None and len(prompt) == len(x) and (past or self._is_longer(prompt)):
            prompt = prompt.to(x.device)
        else:
            prompt = x.new_ones(len(x), past, dtype=torch.bool) if past else self.real_in(x)
        return positions.mask(prompt, past + x.shape[1], layout)[:, past:]

    def _is_longer(self, prompt: Mask) -> bool:
        return self.real is not None and self.real.shape[1] > prompt.shape[1]

    def layout(self, shape: Sequence[int]) -> Layout | None:
        """Where the regions lie in an activation `[batch, position]`; `None` past the prompt."""
        if self.decoder or self.past:
            return None
        if not (self.batch and self.batch.regions):
            raise ValueError(
                "A position is given by name, but the regions of this pass are unknown. Give each "
                "'text' as a mapping from names to pieces of text, and run a pass of your own "
                "inside `with compolens.regions(model, prompts) as texts:`. Or use indices."
            )
        if self.ids is None or self.ids.shape != tuple(shape):
            raise ValueError(
                "Regions need a model that is called on token ids, and has a position for each. "
                "Use indices, and twins with as many tokens as their prompts."
            )
        # The batch's own tokens can be read without waiting for the device.
        if self.batch.has_run_on(self.ids) and running_prompt() is None:
            return self.batch.layout
        return self.batch.regions.located(self.ids, self.real)


@contextmanager
def tracking(host: Host, sites: Mapping[str, nn.Module]) -> Iterator[dict[str, Call]]:
    """Keep each site's `Call` up to date, however the user runs the model."""
    for site in sites:
        host.require_own_positions()
        host.require_batch_first(site)
    calls = {site: Call() for site in sites}
    prompt_mask: dict[str, Tensor] = {}

    def note(below: list[str], module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        past, given = _cached([*args, *kwargs.values()]), arguments_as_batch(module, args, kwargs)
        given = prompt_mask | given  # with a static cache, a step gets only a mask of four axes
        masks: dict[bool, Any] = {}  # for the decoder's sites, and for the others
        for site in below:
            decoder = host.on_decoder(site)
            generation = running_generation()
            if not (past or (generation and generation is calls[site].generation)):
                calls[site].prompt = None
            calls[site].past, calls[site].generation = past, generation
            calls[site].batch, calls[site].decoder = Batch.running(), decoder
            # A decoder's own `attention_mask` and `input_ids` are not those of a batch.
            if module is host.module or not (host.encoder_decoder and "decoder" in site):
                if decoder not in masks:
                    prompt = running_prompt()
                    masks[decoder] = Batch(host, given).real_at(site) if prompt is None else prompt
                calls[site].real = masks[decoder]
            if calls[site].prompt is None and not past:
                calls[site].prompt = calls[site].real
            outer = decoder and "decoder_input_ids" in given
            ids = given.get("decoder_input_ids" if outer else "input_ids")
            # A model that also takes images embeds the tokens before its language model runs.
            if ids is not None or module is host.module or host.encoder_decoder:
                calls[site].ids = ids

    def note_tokenized(args: Any, _: Any) -> None:
        """A `HookedTransformer` that is given text pads it itself."""
        for site, call in calls.items():
            if call.real is None and args:
                call.real, call.ids = Batch(host, args[0]).real_at(site), args[0]

    def marked(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(mask := kwargs.get("attention_mask"), Tensor):
            prompt_mask["attention_mask"] = mask
        try:
            with generating():
                return generate(*args, **kwargs)
        finally:
            prompt_mask.clear()

    # The innermost is called last, and has the last word: an encoder has no cache.
    stacks = [m for m in host.modules() if is_a(m, "transformers", "PreTrainedModel")]
    with ExitStack() as stack:
        for module in dict.fromkeys([host.module, *stacks]):
            parts = set(module.modules())
            if below := [site for site, part in sites.items() if part in parts]:
                stack.enter_context(watching_calls(module, partial(note, below, module)))
        if (
            sites
            and not stacks
            and isinstance(embed := getattr(host.module, "embed", 0), nn.Module)
        ):
            stack.enter_context(watching_calls(embed, note_tokenized))
        for owner in {host.module, host.generator} if sites else ():
            if hasattr(type(owner), "generate") and "generate" not in vars(owner):
                marking = Override(owner, "generate", partial(partial, marked))
                stack.enter_context(overriding([marking]))
        yield calls


def arguments_as_batch(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's tensors under the keys that a batch would have."""
    # nnsight replaces `forward` by an object that shows the unbound method's signature.
    taken = [name for name in parameter_names(module.forward) if name != "self"]
    given = dict(zip(taken, args, strict=False))
    named = {_SYNONYMS.get(name, name): value for name, value in {**given, **kwargs}.items()}
    return {name: x for name, x in named.items() if isinstance(x, Tensor) and x.ndim == 2}


def _cached(arguments: list[Any]) -> int:
    for value in arguments:
        if is_a(value, "transformers", "Cache"):
            return int(value.get_seq_length())
        if type(value).__name__.endswith("KeyValueCache"):
            return value[0].past_keys.shape[1]
    return 0

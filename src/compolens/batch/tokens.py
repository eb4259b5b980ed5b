"""From text to token ids, and what a tokenizer adds around them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.core.data.batches import cloned
from compolens.core.data.padding import last_real, padded_tokens
from compolens.hosts.adapters.base import Host, encoded

Ids = Int[Tensor, "batch position"]
Real = Bool[Tensor, "batch position"]  # true where a token is not padding

_remembered: ContextVar[dict[Any, Any] | None] = ContextVar("tokenized", default=None)


def tokenized(host: Host, text: str | Sequence[str], tokenizer: Any = None) -> dict[str, Tensor]:
    """`input_ids` and their `attention_mask`, padded on the right."""
    texts = (text,) if isinstance(text, str) else tuple(text)
    known = {} if (kept := _remembered.get()) is None else kept
    if (key := (id(host.module), id(tokenizer), texts)) not in known:
        encode = host.encode if tokenizer is None else partial(encoded, tokenizer)
        known[key] = padded_tokens(list(map(encode, texts)))
    return cloned(known[key])


@contextmanager
def remembering_tokens() -> Iterator[None]:
    """A block of many passes over one batch, in which a user's function tokenizes it only once."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def padding_of(ids: Ids, tokenizer: Any, host: Host) -> dict[str, Tensor]:
    """The `attention_mask` of ids that came without one, if the tokenizer has a pad id.

    Padding is a run of that id at a row's end and, if the tokenizer pads on the left, at its start.
    """
    if (pad := getattr(tokenizer, "pad_token_id", None)) is None:
        return {}
    real = (ids != pad).flip(1).cumsum(1).flip(1) > 0
    if getattr(tokenizer, "padding_side", "right") == "left":
        begun = (ids != pad).cumsum(1)
        start = host.encode("a") if tokenizer is host.own_tokenizer else encoded(tokenizer, "a")
        if list(start)[:1] == [pad]:  # the run's last pad is the BOS token
            begun = begun + F.pad(begun[:, 1:], (0, 1), value=1)
        real = real & (begun > 0)
    lone_start = ~real.any(1, keepdim=True) & (torch.arange(ids.shape[1], device=ids.device) == 0)
    return {"attention_mask": (real | lone_start).long()}


def without_added_end(ids: Ids, real: Real, tokenizer: Any) -> Real:
    """Which tokens are the text's own, where the tokenizer puts an end token after each."""
    if tokenizer is None:
        return real
    whole, own = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    for token in reversed(whole):
        if token in own or not own:
            break
        last = last_real(real)[:, None]
        real = real.scatter(1, last, ids.gather(1, last) != token)
    return real


def start_token(host: Host, tokenizer: Any) -> int | None:
    """What a causal language model sees before a sentence's first word."""
    config = host.config.get_text_config() if host.config else None
    owner = config if tokenizer is None else tokenizer
    for kind in ("bos", "eos"):
        token = getattr(owner, f"{kind}_token_id", None)
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and token < getattr(config, "vocab_size", token + 1):
            return token
    return None

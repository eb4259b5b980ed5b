"""Passes that differ only at a prompt's last token, on the kept keys and values of the others."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compolens.batch.answers import Answers, answered
from compolens.batch.batch import Batch
from compolens.core.data.padding import first_real, last_real
from compolens.core.nested import map_leaves
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.sites.editing import StopForward
from compolens.run.ready import Function
from compolens.run.shortcuts.logits import logits_at
from compolens.run.shortcuts.replay import as_tensors, is_known

_PAYS_FROM = 4  # passes and tokens
_ROWS = 256  # in one pass. With fewer, it waits for Python and for the weights to be read.
_TOKENS = 4096  # whose keys and values one pass may hold
_NOISIER = 20  # times the tolerance, for a model whose own rounding is shown to be as large


class LastToken(Batch):
    """A batch's last tokens and its answers. No pass changes the others' cache.

    Attributes:
        copies: How many times the batch's rows follow each other, each time for other patches.
    """

    def __init__(self, host: Host, source: Any, cache: Any, copies: int = 1) -> None:
        super().__init__(host, source)
        self._cache, self.copies = cache, copies

    @property
    def room(self) -> int:
        """The most copies for one pass."""
        rows, width = self.tokens["attention_mask"].shape
        return max(1, min(_ROWS, _TOKENS // width) // rows)

    def times(self, copies: int) -> "LastToken":
        """The same with so many copies."""
        source = map_leaves(lambda x: x if x is None else torch.cat([x] * copies), self.source)
        return LastToken(self.host, source, self._cache, copies)

    def stacked(
        self, run: Callable[[Batch, Tensor], Tensor], gates: Iterable[Tensor]
    ) -> list[Tensor]:
        """`run(batch, gates)` for each. All but the first are stacked, with a copy for each."""
        rest = iter(gates)
        found = [run(self, next(rest))]  # alone, so that it rounds as its counterfactual did
        size = self.room if found[0].ndim else 1  # a mean over the rows would mix the copies
        while some := list(itertools.islice(rest, size)):
            found += run(self.times(len(some)), torch.stack(some)).view(-1, *found[0].shape)
        return found

    def rounded_otherwise(self) -> "LastToken":
        """The same with each key off in its last digit."""
        cache, draws = copy.deepcopy(self._cache), torch.Generator().manual_seed(0)
        for layer in cache.layers:
            if isinstance(keys := getattr(layer, "keys", None), Tensor):
                signs = torch.randn(keys.shape, generator=draws, device="cpu").sign().to(keys)
                layer.keys = keys.nextafter(signs * torch.inf)
        return LastToken(self.host, self.source, cache)

    def predict(self, forward: Forward | None = None) -> Any:
        """What the model returns for these tokens."""
        cache = copy.copy(self._cache)
        cache.layers = [self._for_one_pass(layer) for layer in cache.layers]
        return self.host.run(self.inputs | {"past_key_values": cache, "use_cache": True})

    def _for_one_pass(self, kept: Any) -> Any:
        """One layer of the cache. A plain one is only read, and so holds no copies."""

        def joined(old: Tensor, new: Tensor) -> Tensor:
            parts = old.expand(self.copies, *old.shape), new.unflatten(0, (self.copies, -1))
            return torch.cat(parts, -2).flatten(0, 1)

        if _is_plain(kept):
            layer = copy.copy(kept)
            layer.update = lambda k, v, *_, **__: (joined(kept.keys, k), joined(kept.values, v))
            return layer
        layer, rows = copy.deepcopy(kept), len(self.tokens["input_ids"])
        layer.reorder_cache(torch.arange(rows // self.copies, device="cpu").repeat(self.copies))
        return layer


class KeptKeys:
    """This shortcut for one model. Make it before any hooks of ours are in place.

    Attributes:
        on: False unless the model generates in this way itself, and from the first failure on.
    """

    def __init__(self, host: Host, *, wanted: bool) -> None:
        generates = wanted and host.generator is not None and host.causal
        self.on = bool(
            generates and not (host.encoder_decoder or host.virtual_tokens) and is_known(host)
        )
        self._tolerance = max(1e-4, 4 * torch.finfo(host.dtype).eps) if self.on else 0
        self._compared: set[tuple[int, int, bool]] = set()  # width, longest row, and if padded

    def suits(self, function: Function, batch: Batch, passes: int) -> bool:
        """Whether the function reads only the last token's logits, and keeping the keys pays."""
        if not self.on or batch.regions or batch.real is None:
            return False
        tensors = as_tensors(function, batch)
        at_answers = isinstance(tensors, tuple) and isinstance(tensors[-1], Answers)
        return at_answers and min(passes, batch.real.shape[1]) >= _PAYS_FROM

    def shortened(
        self, batches: Sequence[Batch], short: Callable[..., Tensor], usual: Callable[[], Tensor]
    ) -> list[LastToken]:
        """The last tokens of a batch and of any twins; none if they must run whole.

        For the first batch of each width, each copy in `short(*those)` must be near `usual()`.
        """
        try:
            found = [last for batch in batches if self.on and (last := _last_token(batch))]
            if len(found) < len(batches):
                return []
            real = found[0].tokens["attention_mask"]
            kind = real.shape[1], int(real.sum(1).max()), not real.all()
            if kind not in self._compared:
                self._compared.add(kind)
                self.on = self._agrees(found, short, usual())
        except Exception:  # a fault of the user's will show again in the usual pass
            self.on = False
        return found if self.on else []

    def _agrees(self, found: list[LastToken], short: Callable[..., Tensor], usual: Tensor) -> bool:
        ours, allowed = short(*found), self._tolerance * usual.abs().max()
        gap = (ours.to(usual).view(-1, *usual.shape) - usual).abs().max()
        if not allowed < gap <= _NOISIER * allowed:
            return bool(gap <= allowed)
        # Attention scores as large as Pythia's magnify rounding, in a whole pass just as much.
        again = short(*(last.rounded_otherwise() for last in found))
        return bool(gap <= 4 * (again - ours).to(usual).abs().max())


def _is_plain(layer: Any) -> bool:
    """Whether this layer of a cache holds all keys and values, and nothing else."""
    return type(layer).__name__ == "DynamicLayer"


def _last_token(batch: Batch) -> LastToken | None:
    """Run all tokens but the last, and return a batch of that one, unless it is of another kind."""
    from transformers import DynamicCache

    host, (prompts, answers) = batch.host, batch.read(answered)
    real = prompts.real
    if answers.tables is None or real is None or prompts.ids is None or real.sum(1).min() < 2:
        return None
    ends = last_real(real)
    # Closing a gap in a row would move its tokens into a sliding window.
    if (ends - first_real(real) >= real.sum(1)).any() or answers.columns is None:
        return None
    if not torch.equal(answers.columns, ends):
        return None
    inputs = prompts.packed(real, "left").inputs
    if set(inputs) - {"input_ids", "attention_mask"} or not (host.takes_left_padding or real.all()):
        return None
    places = {key: x for key, x in host.arguments(inputs).items() if key == "position_ids"}
    cached = {"past_key_values": (cache := DynamicCache(config=host.config)), "use_cache": True}
    before = {key: x[:, :-1] for key, x in (inputs | places).items()}
    ends = torch.zeros(len(real), 1, dtype=torch.long, device=real.device)

    def fill_and_stop(*states: Any, **options: Any) -> None:
        del cache.layers[-1].update
        cache.layers[-1].update(*states, **options)
        raise StopForward

    if _is_plain(cache.layers[-1]):
        cache.layers[-1].update = fill_and_stop
    with suppress(StopForward):
        logits_at(host, lambda: host.run(before | cached), ends, ends[0])
    last = inputs | {key: (inputs | places)[key][:, -1:] for key in ("input_ids", *places)}
    read = replace(answers, columns=ends[:, 0] + real.shape[1] - 1)
    return LastToken(host, (last, read), cache)

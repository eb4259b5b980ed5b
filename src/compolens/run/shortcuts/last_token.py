"""Passes that differ only at a prompt's last token, on the kept keys and values of the others."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compolens.batch.answers import answered
from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward, Host
from compolens.run.shortcuts.logits import logits_at
from compolens.run.shortcuts.replay import is_known


class LastToken(Batch):
    """A batch's last tokens and its answers. Each pass gets a copy of the others' cache."""

    def __init__(self, host: Host, source: Any, cached: dict[str, Any]) -> None:
        super().__init__(host, source)
        self._cached = cached

    def predict(self, forward: Forward | None = None) -> Any:
        """What the model returns for these tokens."""
        return self.host.run(self.inputs | copy.deepcopy(self._cached))


def may_keep_keys(host: Host) -> bool:
    """Whether the model generates in this way itself. Ask before any hooks of ours are in place."""
    generates = host.generator is not None and host.causal and not host.encoder_decoder
    return bool(generates and not host.virtual_tokens and is_known(host))


def agrees(host: Host, short: Tensor, usual: Tensor) -> bool:
    """Whether scores from the last token alone differ from the usual ones only by rounding."""
    tolerance = max(1e-4, 4 * torch.finfo(host.dtype).eps)
    return bool((short.to(usual) - usual).abs().max() <= tolerance * usual.abs().max())


def on_last_token(batch: Batch) -> LastToken | None:
    """Run all tokens but the last, and return a batch of that one.

    `None` if the batch is of another kind. The caller compares a first pass with an ordinary one.
    """
    from transformers import DynamicCache

    host, (prompts, answers) = batch.host, batch.read(answered)
    real = prompts.real
    if answers.tables is None or real is None or prompts.ids is None or real.sum(1).min() < 2:
        return None
    inputs = prompts.packed(real, "left").inputs
    if set(inputs) - {"input_ids", "attention_mask"} or not (host.takes_left_padding or real.all()):
        return None
    places = {key: x for key, x in host.arguments(inputs).items() if key == "position_ids"}
    cached = {"past_key_values": DynamicCache(config=host.config), "use_cache": True}
    before = {key: x[:, :-1] for key, x in (inputs | places).items()}
    ends = torch.zeros(len(real), 1, dtype=torch.long, device=real.device)
    logits_at(host, lambda: host.run(before | cached), ends, ends[0])
    last = inputs | {key: (inputs | places)[key][:, -1:] for key in ("input_ids", *places)}
    read = replace(answers, columns=ends[:, 0] + real.shape[1] - 1)
    return LastToken(host, (last, read), cached)

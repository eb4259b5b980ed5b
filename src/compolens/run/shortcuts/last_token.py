"""Passes that differ only at a prompt's last token, on the kept keys and values of the others."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch

from compolens.batch.answers import answered
from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Host
from compolens.run.shortcuts.logits import logits_at
from compolens.run.shortcuts.replay import is_known


def may_keep_keys(host: Host) -> bool:
    """Whether the model generates in this way itself. Ask before any hooks of ours are in place."""
    generates = host.generator is not None and host.causal and not host.encoder_decoder
    return bool(generates and not host.virtual_tokens and is_known(host))


def on_last_token(batch: Batch) -> Callable[[], Batch] | None:
    """Run all tokens but the last. Returns what makes a batch of that one, for one more pass.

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
    return lambda: Batch(host, (last | copy.deepcopy(cached), read))

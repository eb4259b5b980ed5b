"""Generating tokens without sampling, on any host."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.examples import collated, rows_of
from compolens.hosts.overrides import Override, overriding
from compolens.units.calls import generating

_OF_TARGETS = ("labels", "decoder_", "tokens", "images")


def generate(
    batch: Batch, real: Any, *, limit: int, beams: int, end: int | None
) -> list[list[int]]:
    """Each row's likeliest continuation of its `real` tokens, up to and with its end token."""
    host, how = batch.host, dict[str, Any](limit=limit, beams=beams, end=end)
    inputs = {k: x for k, x in batch.as_tokens.inputs.items() if not k.startswith(_OF_TARGETS)}
    prompts = Batch(host, inputs).packed(real, "right" if host.encoder_decoder else "left")
    if not (host.encoder_decoder or host.takes_left_padding or real.all()):
        alone = (_unpadded(Batch(host, collated([row]))) for row in rows_of(prompts.inputs))
        return [generate(row, row.real, **how)[0] for row in alone]
    inputs = {key: x for key, x in prompts.inputs.items() if key != "position_ids"}
    ids = inputs["input_ids"]
    if (generator := host.generator) is None:
        new = _greedy(Batch(host, inputs), limit, beams, end)
        ends = [end]
    else:
        ending = generator.generation_config.eos_token_id if end is None else end
        ends = ending if isinstance(ending, list) else [ending]
        options: dict[str, Any] = {"do_sample": False, "num_beams": beams, "max_new_tokens": limit}
        options |= {"eos_token_id": ending, "pad_token_id": ends[0] or 0, "max_length": None}
        with overriding([Override(generator, "generation_config", _only_tokens)]):
            whole = host.generate(**inputs, **options)
        new = getattr(whole, "sequences", whole)[:, 1 if host.encoder_decoder else ids.shape[1] :]
    rows = new.tolist()
    return [row[: next((i + 1 for i, t in enumerate(row) if t in ends), None)] for row in rows]


def _unpadded(row: Batch) -> Batch:
    columns = row.inputs["attention_mask"].nonzero().T[1:]
    return row.relaid(row.inputs["input_ids"].gather(1, columns), columns >= 0, columns)


def _only_tokens(config: Any) -> Any:
    """A generation config without its penalties, bans and other changes to the likeliest token.

    A forced first token stays: it names the language to translate into.
    """
    kept = ("bos", "eos", "pad", "decoder_start", "forced_bos")
    return type(config)(
        **{f"{kind}_token_id": getattr(config, f"{kind}_token_id") for kind in kept}
    )


@generating()
def _greedy(prompts: Batch, limit: int, beams: int, end: int | None) -> Int[Tensor, "batch new"]:
    host, ids, real = (
        prompts.host,
        prompts.inputs["input_ids"],
        prompts.inputs["attention_mask"] != 0,
    )
    if beams > 1:
        raise ValueError(
            f"A {type(host.module).__name__} has no beam search. Leave out beams=, or load the "
            "model with TransformerBridge, nnsight or Hugging Face."
        )
    new = ids[:, :0]
    while new.shape[1] < limit and not (end is not None and (new == end).any(1).all()):
        if host.encoder_decoder:
            step = Batch(host, prompts.inputs | {"labels": F.pad(new, (0, 1))})
        else:
            longer = torch.cat([ids, new], 1)
            columns = torch.arange(longer.shape[1], device=ids.device).clamp(max=ids.shape[1] - 1)
            step = prompts.relaid(longer, real[:, columns], columns.expand_as(longer))
        new = torch.cat([new, step.logits()[:, -1:].argmax(-1).to(new)], 1)
    return new

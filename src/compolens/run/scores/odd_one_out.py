"""Picking the stimulus that is least like the others (Lepori et al., 2023)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.batch.answers import entries
from compolens.batch.batch import Batch
from compolens.core.data.batches import as_tensor
from compolens.core.data.padding import first_real, last_real
from compolens.hosts.adapters.base import Forward, main_output


def as_tensors(batch: Batch) -> tuple[Tensor, Tensor] | None:
    """The stimuli and the odd ones, if the stimuli are one tensor."""
    stimuli, odd = _read(batch)
    return (stimuli, as_tensor(odd)) if isinstance(stimuli, Tensor) else None


def logits(
    batch: Batch, forward: Forward | None
) -> tuple[Float[Tensor, "problem stimulus"], Int[Tensor, " problem"]]:
    """How unlike the others each stimulus is, and the position of the odd one."""
    host, (stimuli, odd) = batch.host, _read(batch)
    flat = Batch(host, _flatten(stimuli, len(odd)))
    states = main_output(flat.run(forward) if forward else host.final_states(flat.as_tokens.inputs))
    if states.ndim == 3:
        real = flat.output_real
        fits = real is not None and real.shape == states.shape[:2]
        mask = real.to(states.device) if fits else states.new_ones(states.shape[:2])  # type: ignore[union-attr]
        position = last_real(mask) if host.causal else first_real(mask)
        states = states[torch.arange(len(states), device=states.device), position]
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    embeddings = F.normalize(states.flatten(1), dim=-1).unflatten(0, (len(odd), -1))
    similarity = (embeddings * embeddings.sum(1, keepdim=True)).sum(-1)
    return -similarity, _indices(odd, similarity)


def _read(batch: Batch) -> tuple[Any, Any]:
    given, (odd,) = batch.source, entries(batch.source, ("odd",))
    if isinstance(given, Mapping):
        return {key: x for key, x in given.items() if key != "odd"}, odd
    return given[0], odd


def _flatten(inputs: Any, problems: int) -> Any:
    """[problem, stimulus, ...] as one batch of stimuli."""
    if isinstance(inputs, Mapping):
        return {key: _flatten(value, problems) for key, value in inputs.items()}
    if isinstance(inputs, Tensor) and inputs.ndim < 2:
        return inputs
    if len(inputs) != problems or (isinstance(inputs, Tensor) and inputs.ndim < 3):
        raise ValueError(
            f"The batch has {problems} answers, so its inputs must be laid out "
            f"[{problems} problems, stimuli, ...], with the stimuli of a problem together."
        )
    if isinstance(inputs, Tensor):
        return inputs.flatten(0, 1)
    return [stimulus for problem in inputs for stimulus in problem]


def _indices(answers: Any, output: Float[Tensor, "batch class"]) -> Int[Tensor, " batch"]:
    indices = torch.as_tensor(answers, device=output.device)
    if indices.numel() != len(output) or indices.is_floating_point():
        raise ValueError(
            f"Expected one integer answer for each of {len(output)} examples, but got "
            f"{indices.dtype} of shape {tuple(indices.shape)}."
        )
    return indices.long().flatten()

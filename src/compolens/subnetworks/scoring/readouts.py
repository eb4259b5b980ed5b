"""What the ready-made losses and accuracies read from a model, on any host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from compolens.core.data.batches import as_tensor
from compolens.hosts.adapters.base import Forward, Host, first_real, last_real, main_output
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.running.logits import logits_of


def logits(
    model: Any, batch: Any, forward: Forward | None
) -> tuple[Float[Tensor, "batch ..."], dict[str, Any]]:
    """The model's output in at least float32, and the batch's tokens if it has any."""
    host = host_of(model)
    tokens = host.tokens(batch) if host.holds_tokens(batch) else {}
    return logits_of(host, run(host, batch, tokens, forward)), tokens


def run(host: Host, batch: Any, tokens: dict[str, Any], forward: Forward | None) -> Any:
    """Whatever the model returns for a batch, whose `tokens` are empty if it has none."""
    if forward is not None:
        return forward(host.model, batch)
    if tokens and not host.encoder_decoder:  # given labels, a host computes a loss of its own
        return host.run({key: value for key, value in tokens.items() if key != "labels"})
    return host.run(tokens or batch)


def as_tensors(host: Host, batch: Any) -> Any:
    """A batch of tensors on which `run` gives the same."""
    return host.model_inputs(batch)


def odd_one_out_as_tensors(host: Host, batch: Any) -> tuple[Tensor, Tensor] | None:
    """The stimuli and the odd ones, if the stimuli are one tensor."""
    inputs, (odd,) = inputs_and_answers(batch, ("odd",))
    return (inputs, as_tensor(odd)) if isinstance(inputs, Tensor) else None


def odd_one_out_logits(
    model: Any, batch: Any, forward: Forward | None
) -> tuple[Float[Tensor, "problem stimulus"], Int[Tensor, " problem"]]:
    """How unlike the others each stimulus is, and the position of the odd one."""
    inputs, (odd,) = inputs_and_answers(batch, ("odd",))
    host = host_of(model)
    stimuli = _flatten(inputs, len(odd))
    if host.holds_tokens(stimuli) and forward is None:
        stimuli = host.tokens(stimuli)
    states = main_output(forward(model, stimuli) if forward else host.final_states(stimuli))
    if states.ndim == 3:
        mask = host.output_mask(stimuli) if isinstance(stimuli, Mapping) else None
        mask = states.new_ones(states.shape[:2]) if mask is None else mask.to(states.device)
        position = last_real(mask) if host.causal else first_real(mask)
        states = states[torch.arange(len(states), device=states.device), position]
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    embeddings = F.normalize(states.flatten(1), dim=-1).unflatten(0, (len(odd), -1))
    similarity = (embeddings * embeddings.sum(1, keepdim=True)).sum(-1)
    return -similarity, _indices(odd, similarity)


def inputs_and_answers(batch: Any, keys: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """The inputs and the answers, from a mapping with these keys or a sequence in this order."""
    if isinstance(batch, Mapping) and all(key in batch for key in keys):
        return {k: v for k, v in batch.items() if k not in keys}, [batch[key] for key in keys]
    fits = isinstance(batch, Sequence) and len(batch) == 1 + len(keys)
    if fits and not any(isinstance(part, str) for part in batch):
        return batch[0], list(batch[1:])
    raise ValueError(
        f"This loss needs batches of (inputs, {', '.join(keys)}), or mappings that hold "
        f"{' and '.join(map(repr, keys))} beside the model's inputs."
    )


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

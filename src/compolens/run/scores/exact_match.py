"""Whether a model generates exactly its target, on any host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.tokens import without_added_end
from compolens.core.checks import require_integer
from compolens.core.data.padding import LEFT_OUT
from compolens.run.ready import ready
from compolens.run.scores.generation import generate
from compolens.run.scores.sentences import required


@ready(accuracy=True, chance=0.0)
@torch.no_grad()
def exact_match(
    model: Any, batch: Any, *, tokenizer: Any = None, beams: int = 1, stop: str | None = None
) -> Float[Tensor, " batch"]:
    """1 where the model generates exactly the target, and otherwise 0.

    Args:
        model: A causal or encoder-decoder model of any host.
        batch: `(inputs, targets)`, or a mapping with `target` beside `text` or `input_ids`.
            Targets are strings, and outer white space does not count. Or the batch has `labels`,
            as for training: token ids that end with the end token, and -100 elsewhere.
        tokenizer: For text, if the model holds none. Its end token also ends an encoder-decoder's
            `labels`.
        beams: The width of the beam search. With 1 and `labels`, one forward pass is enough:
            greedy decoding gives the target exactly when each of its tokens is the likeliest.
        stop: Text at which an output ends, such as a line break, besides the end token.

    Examples:
        >>> right = cl.accuracy.exact_match(model, (["one key, two"], ["keys"]), stop=",")
    """
    require_integer("beams", beams, minimum=1)
    if stop is not None and not (isinstance(stop, str) and stop):
        raise ValueError(f"stop must be some text, such as a line break, not {stop!r}.")
    read = Batch.of(model, batch)
    host, batch = read.host, read.source
    if host.causal is False and not host.encoder_decoder:
        raise ValueError("exact_match needs a model that generates. Try minimal_pairs.")
    if isinstance(batch, Mapping) and "labels" in batch and "target" not in batch:
        if stop is not None or (tokenizer is not None and not host.encoder_decoder):
            raise ValueError(
                f"{'stop' if stop else 'tokenizer'}= has no effect on a batch with 'labels', which "
                "is compared token by token. Leave it out, or give text under 'target'."
            )
        ending = tokenizer or getattr(host.generator, "config", None)
        return _matches_labels(read, beams, getattr(ending, "eos_token_id", None))
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], str):
        inputs, targets = batch
    else:
        targets = required(batch, "target")
        inputs = batch
    prompts, tokenizer = Batch(host, inputs, tokenizer).as_tokens, tokenizer or host.tokenizer
    ids, real = prompts.tokens["input_ids"].to(host.device), prompts.real
    if len(targets) != len(ids) or not all(isinstance(t, str) for t in targets):
        raise ValueError("exact_match needs one string as the target of each input.")
    # Twice the length, as a model may spell the same text in more tokens.
    limit = 2 * max(map(len, tokenizer(list(targets))["input_ids"])) + 2
    real = real if host.encoder_decoder else without_added_end(ids, real, tokenizer)  # type: ignore[arg-type]
    rows = generate(prompts, real, limit=limit, beams=beams, end=tokenizer.eos_token_id)
    texts = tokenizer.batch_decode(
        rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    texts = [text.lstrip().split(stop)[0] for text in texts] if stop else texts
    right = [text.strip() == target.strip() for text, target in zip(texts, targets, strict=True)]
    return torch.tensor(right, device=host.device).float()


def _matches_labels(batch: Batch, beams: int, end: Any) -> Float[Tensor, " batch"]:
    host, real = batch.host, batch.real
    labels = batch.tokens["labels"].to(host.device)
    if not host.encoder_decoder:
        labels = labels.masked_fill(real == 0, LEFT_OUT)
    elif end is not None:
        # Leave out the padding after the end token. At a target's start, that token is no end.
        ends = torch.isin(labels, torch.as_tensor(end, device=labels.device))[:, 1:-1]
        after = F.pad(ends.cumsum(1) > 0, (2, 0))[:, : labels.shape[1]]
        labels = labels.masked_fill(after, LEFT_OUT)
    wanted = labels != LEFT_OUT
    if beams == 1:
        best = batch.logits().argmax(-1).to(labels.device)
        if not host.encoder_decoder:
            best, labels, wanted = best[:, :-1], labels[:, 1:], wanted[:, 1:]
        # A row with no target has no score.
        return ((best == labels) | ~wanted).all(1).float().where(wanted.any(1), torch.nan)
    prompt = real if host.encoder_decoder else real & (wanted.cumsum(1) == 0)
    targets = [row[keep].tolist() for row, keep in zip(labels.cpu(), wanted.cpu(), strict=True)]
    rows = generate(batch, prompt, limit=max(map(len, targets)) + 4, beams=beams, end=None)
    right = [row[: len(t)] == t if t else torch.nan for row, t in zip(rows, targets, strict=True)]
    return torch.tensor(right, device=host.device).float()

"""Training a study's base model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm

from compolens.core.data.batches import digest, to_device
from compolens.core.data.stream import Batches
from compolens.core.results import checkpoints
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.seeds import derive, fork_rng
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.weights.fingerprint import run_identity
from compolens.hosts.weights.naming import find_weights
from compolens.subnetworks.training.job import Loss, mean_loss

_KIND = "FineTuning"


@dataclass(frozen=True)
class Plan:
    """How long and how fast to train. The weights with the best validation loss are kept."""

    steps: int
    learning_rate: float
    validate_every: int
    weight_decay: float = 0.0  # on weight matrices, but not on embeddings

    def rate_factor(self, step: int) -> float:
        """The learning rate rises over the first tenth of the steps and falls in the last third."""
        return min(10 * step / self.steps, 1, 3 * (1 - (step - 1) / self.steps))


def fine_tune(
    model: Any,
    loss: Loss,
    train: Sequence[Any],
    validation: Sequence[Any],
    plan: Plan,
    *,
    seed: int,
    checkpoint: Path | None = None,
    after_step: Callable[[int], None] = lambda _: None,
    train_mode: bool = False,
    progress: bool = True,
) -> None:
    """Train all parameters that need a gradient, in place, with AdamW. Resumes from `checkpoint`.

    `train_mode` switches dropout and batch statistics on for the training steps.
    """
    host = host_of(model)
    parameters = [p for p in model.parameters() if p.requires_grad]
    weights = find_weights(host).values()
    decaying = {w.parameter for w in weights if not w.is_embedding and plan.weight_decay}
    groups = [
        {"params": [p for p in parameters if (p in decaying) == decays], "weight_decay": rate}
        for decays, rate in ((False, 0.0), (True, plan.weight_decay))
    ]
    optimizer = torch.optim.AdamW(groups, plan.learning_rate, fused=True)
    learned = [*parameters, *(b for name, b in model.named_buffers() if ".running_" in name)]
    done, best_loss, best = 0, float("inf"), [tensor.detach().clone() for tensor in learned]
    store = None
    if checkpoint:
        run = asdict(plan) | {"start": digest([best, train[0], len(train), seed])}
        with fork_rng(seed, [host.device]):
            first_loss = mean_loss(host, loss, [train[0]], checked=False)
        store = checkpoints.Checkpoint(checkpoint, _KIND, run | run_identity(host), [first_loss])
    if store and (found := store.load()):
        record, tensors = found
        done, best_loss = record["done"], record["best_loss"]
        best = [tensors.pop(f"{index}/best") for index in range(len(learned))]
        checkpoints.restore(tensors, optimizer, learned)
    schedule = LambdaLR(optimizer, lambda taken: plan.rate_factor(done + taken + 1))
    batches = itertools.islice(Batches(train).forever(seed), done, plan.steps)
    bar = tqdm(batches, "Fine-tuning", plan.steps, leave=False, initial=done, disable=not progress)
    for step, batch in enumerate(bar, done + 1):
        model.train(train_mode)
        dropout = fork_rng(derive(seed, "fine-tuning", step), [host.device])
        with torch.enable_grad(), faster_products(host.module), dropout:
            torch.autograd.backward(loss(model, to_device(batch, host.device)))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        model.eval()
        after_step(step)
        if step % plan.validate_every and step < plan.steps:
            continue
        with fork_rng(derive(seed, "validation"), [host.device]):  # a loss may augment its batch
            value = mean_loss(host, loss, Batches(validation))
        if value < best_loss:
            best_loss, best = value, [tensor.detach().clone() for tensor in learned]
        if store:
            tensors = {f"{index}/best": values for index, values in enumerate(best)}
            if step < plan.steps:
                tensors |= checkpoints.optimizer_tensors(optimizer, learned)
            store.save({"done": step, "best_loss": best_loss}, tensors)
    for tensor, values in zip(learned, best, strict=True):
        tensor.detach().copy_(values)
    model.eval()  # also if the checkpoint left no step to take

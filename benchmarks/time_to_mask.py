"""The time to a mask of equal held-out loss, beside NeuroSurgeon 0.1.0. Run: make bench.

A mask on single weights must have no more held-out loss than the whole model. The run is made
longer until it does. NeuroSurgeon takes no target density, so it runs first, and compolens must
then be as sparse. If NeuroSurgeon's longest run falls short, its loss is the goal. Its learning
rate is chosen for each task, on validation data and with another seed. No default of compolens was
chosen on these tasks. On a CPU, the times are CPU seconds on one thread.
"""

import argparse
import copy
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
import transformers
from measure import DEVICE, ON_GPU, now, table
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import compolens as cl
from compolens.tasks import abilities

LADDER = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
RATES, TUNING_SEED = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1), 100
clock = now if ON_GPU else time.process_time


class Task(NamedTuple):
    model: nn.Module
    layers: list[str]
    loss: Callable
    plain_loss: Callable  # the same, as a user of the peer would write it
    train: list
    validation: list
    test: list


def language_model(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return tokenizer, model.to(DEVICE).eval()


def layers_in(model, *parents):
    return [
        name.removesuffix(".weight")
        for name, weight in model.named_parameters()
        if name.startswith(parents) and weight.ndim > 1
    ]


def greater_than():
    """The last two blocks of distilgpt2 must end a span of years after its start."""
    tokenizer, model = language_model("distilbert/distilgpt2")

    def encoded(batch):
        answers = {
            side: torch.tensor(tokenizer(batch[side])["input_ids"])[:, 0]
            for side in ("correct", "incorrect")
        }
        tokens = tokenizer(batch["text"], padding=True, return_tensors="pt")
        return {key: value.to(DEVICE) for key, value in {**tokens, **answers}.items()}

    def plain(model, batch):
        mask = batch["attention_mask"]
        logits = model(input_ids=batch["input_ids"], attention_mask=mask).logits
        rows = torch.arange(len(logits), device=logits.device)
        last = logits[rows, mask.sum(1) - 1]
        return F.softplus(last[rows, batch["incorrect"]] - last[rows, batch["correct"]]).mean()

    rows = abilities.examples("greater-than", 400, 0, tokenizer.encode)
    data = cl.Subroutine.split(rows, groups="group", shares=(0.6, 0.2, 0.2), batch_size=8)
    parts = (list(map(encoded, part)) for part in (data.train, data.validation, data.test))
    layers = layers_in(model, "transformer.h.4", "transformer.h.5")
    return Task(model, layers, cl.losses.logit_diff, plain, *parts)


def next_token():
    """The blocks of Pythia-14M must predict the text of Python's language reference."""
    tokenizer, model = language_model("EleutherAI/pythia-14m")
    texts = sorted({" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")})
    random.Random(0).shuffle(texts)
    tokens = torch.tensor(tokenizer(" ".join(texts), verbose=False)["input_ids"], device=DEVICE)
    batches = list(tokens[: 116 * 128].view(-1, 4, 32))

    def plain(model, batch):
        return model(input_ids=batch, labels=batch).loss

    parts = batches[20:], batches[:8], batches[8:20]
    return Task(model, layers_in(model, "gpt_neox.layers"), cl.losses.next_token, plain, *parts)


def digits():
    """The last block of ResNet-18's third stage, under a fitted readout, must tell digits apart."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images = F.interpolate(images[order].float().view(-1, 1, 8, 8) / 8 - 1, 32, mode="bilinear")
    images, labels = images.repeat(1, 3, 1, 1).to(DEVICE), labels[order].to(DEVICE)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).to(DEVICE).eval()
    model.layer4 = nn.Identity()
    with torch.no_grad():
        fit = LogisticRegression(max_iter=1000).fit(model(images[:1280]).cpu(), labels[:1280].cpu())
        model.fc = nn.Linear(256, 10, device=DEVICE)
        model.fc.weight.copy_(torch.tensor(fit.coef_))
        model.fc.bias.copy_(torch.tensor(fit.intercept_))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    batches = list(zip(images.split(32), labels.split(32), strict=True))
    parts = batches[:40], batches[40:48], batches[48:56]
    return Task(model, layers_in(model, "layer3.1"), loss, loss, *parts)


def neurosurgeon(task, steps, seed, *, learning_rate, start=-0.05, penalty=1):
    from NeuroSurgeon.Models import CircuitConfig, CircuitModel

    settings = {"ablation": "none", "mask_unit": "weight", "mask_bias": False}
    settings["mask_init_value"] = start
    config = CircuitConfig("continuous_sparsification", settings, task.layers, add_l0=False)
    circuit = CircuitModel(config, copy.deepcopy(task.model)).to(DEVICE)
    circuit.train()  # the gates alone: dropout stays off, and the norms stay fixed
    layers = [circuit.wrapped_model.get_submodule(name) for name in task.layers]
    scores = [layer.weight_mask_params for layer in layers]
    optimizer, size = torch.optim.Adam(scores, learning_rate), sum(s.numel() for s in scores)
    batches = random.Random(seed).sample(task.train, len(task.train))
    for step, batch in zip(range(steps), itertools.cycle(batches)):
        circuit.temperature = 200 ** (step / steps)
        loss = task.plain_loss(circuit.wrapped_model, batch)
        (loss + penalty * sum(layer.calculate_l0() for layer in layers) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return cl.Subnetwork({f"{n}.weight": s > 0 for n, s in zip(task.layers, scores, strict=True)})


def compolens(task, steps, seed, **settings):
    options = {"weights": [f"{name}.weight" for name in task.layers], "progress": False} | settings
    return cl.find_subnetwork(
        task.model, task.train, loss=task.loss, steps=steps, seed=seed, **options
    )


@torch.no_grad()
def mean_loss(task, data):
    return statistics.fmean(float(task.loss(task.model, batch)) for batch in data)


def trial(task, data, method, steps, seed, **settings):
    """The seconds, and the mask's loss and density."""
    start = clock()
    found = method(task, steps, seed, **settings)
    seconds = clock() - start
    with found.only(task.model):
        return seconds, mean_loss(task, data), found.density


def tuned_rate(task):
    """The peer's best rate for the shortest of three runs that reaches the goal, or the longest."""
    goal, best = mean_loss(task, task.validation), RATES.index(0.01)

    @functools.cache
    def loss(steps, index):
        rate = RATES[index]
        return trial(task, task.validation, neurosurgeon, steps, TUNING_SEED, learning_rate=rate)[1]

    for steps in (8, 24, 64):
        last = None
        while best != last:  # until neither neighbour is better
            near = range(max(best - 1, 0), min(best + 2, len(RATES)))
            last, best = best, min(near, key=functools.partial(loss, steps))
        if loss(steps, best) <= goal:
            break
    return RATES[best]


def race(task, goal, method, seed, **settings):
    """The fewest steps that reach the goal, and the figures of that trial."""
    for steps in LADDER:
        seconds, loss, density = trial(task, task.test, method, steps, seed, **settings)
        if loss <= goal:
            return steps, seconds, loss, density
    return f"over {steps}", seconds, loss, density


TASKS = {make.__name__: make for make in (next_token, greater_than, digits)}


def racing(tasks, seeds):
    for name in tasks:
        task = TASKS[name]()
        whole, rate = mean_loss(task, task.test), tuned_rate(task)
        yield name, "", "the whole model", "", "", whole, 1, ""
        compolens(task, 1, 0)  # loads the compiled update
        for seed in range(seeds):
            _, theirs, loss, density = peer = race(
                task, whole, neurosurgeon, seed, learning_rate=rate
            )
            yield name, seed, f"NeuroSurgeon, learning_rate={rate}", *peer, 1
            ours = race(task, max(whole, loss), compolens, seed, density=density)
            yield name, seed, "compolens, defaults", *ours, theirs / ours[1]
            steps = ours[0] if ours[0] in LADDER else LADDER[-1]
            fixed = trial(
                task, task.test, compolens, steps, seed, density=density, learning_rate=0.1
            )
            yield name, seed, "the same run with learning_rate=0.1", steps, *fixed, ""


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # or the peer's closed gates would slow its products
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=1)
    columns = ("Task", "Seed", "Training", "Steps", "Seconds", "Loss", "Density", "Speed-up")
    title = "Time to a mask that does as well as the whole model on held-out data"
    table(title, columns, racing(**vars(parser.parse_args())))

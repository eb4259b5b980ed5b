"""The time to a mask of equal held-out loss, beside NeuroSurgeon 0.1.0. Run: make bench.

A mask on the weights of distilgpt2's blocks must choose among is, are, was and were with no more
held-out loss than the whole model. The run is made longer until it does. NeuroSurgeon takes no
target density, so it runs first, and compolens must then be as sparse. With --tune, each
method's learning rates are tried on validation nouns, with another seed.
"""

import argparse
import copy
import itertools
import random

import torch
import torch.nn.functional as F
import transformers
from measure import DEVICE, HAS_BFLOAT16, now, table

import compolens as cl
from compolens.tasks import copulas

MODEL, SEEDS = "distilbert/distilgpt2", (0, 1, 2)
LADDER = (12, 16, 24, 32, 48, 64, 96, 128, 192)
LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
NAMES = [f"transformer.h.{block}.{layer}" for block in range(6) for layer in LAYERS]


def task(seed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")

    def encoded(batch):
        answers = {
            side: torch.tensor(tokenizer(batch[side])["input_ids"])[:, 0]
            for side in ("correct", "incorrect")
        }
        tokens = tokenizer(batch["text"], padding=True, return_tensors="pt")
        return {key: value.to(DEVICE) for key, value in {**tokens, **answers}.items()}

    rows = [
        row
        for name in copulas.SUBROUTINES
        for row in copulas.examples(name, 4, seed, lambda text: len(tokenizer.encode(text)))
    ]
    random.Random(seed).shuffle(rows)
    data = cl.Subroutine.split(rows, groups="noun", shares=(0.6, 0.2, 0.2), batch_size=16)
    return [list(map(encoded, part)) for part in (data.train, data.validation, data.test)]


def plain_logit_diff(model, batch):
    mask = batch["attention_mask"]
    logits = model(input_ids=batch["input_ids"], attention_mask=mask).logits
    rows = torch.arange(len(logits), device=logits.device)
    last = logits[rows, mask.sum(1) - 1]
    return F.softplus(last[rows, batch["incorrect"]] - last[rows, batch["correct"]]).mean()


def neurosurgeon(model, data, steps, seed, *, learning_rate, start=-0.05, penalty=1):
    from NeuroSurgeon.Models import CircuitConfig, CircuitModel

    settings = {"ablation": "none", "mask_unit": "weight", "mask_bias": False}
    settings["mask_init_value"] = start
    config = CircuitConfig("continuous_sparsification", settings, NAMES, add_l0=False)
    circuit = CircuitModel(config, copy.deepcopy(model)).to(DEVICE)
    circuit.train()  # the gates alone: dropout stays off
    layers = [circuit.wrapped_model.get_submodule(name) for name in NAMES]
    scores = [layer.weight_mask_params for layer in layers]
    optimizer, size = torch.optim.Adam(scores, learning_rate), sum(s.numel() for s in scores)
    for step, batch in zip(range(steps), itertools.cycle(data)):
        circuit.temperature = 200 ** (step / steps)
        loss = plain_logit_diff(circuit, batch)
        (loss + penalty * sum(layer.calculate_l0() for layer in layers) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return cl.Subnetwork({f"{n}.weight": s > 0 for n, s in zip(NAMES, scores, strict=True)})


def compolens(model, data, steps, seed, *, bfloat16=False, **settings):
    options = {"loss": cl.losses.logit_diff, "progress": False} | settings
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bfloat16):
        return cl.find_subnetwork(model, data, steps=steps, seed=seed, **options)


@torch.no_grad()
def mean_loss(model, data):
    return float(torch.stack([cl.losses.logit_diff(model, batch) for batch in data]).mean())


def race(model, method, settings, train, held_out, seed):
    """The fewest steps that reach the goal, their seconds, and the mask's loss and density."""
    goal = mean_loss(model, held_out)
    for steps in LADDER:
        start = now()
        found = method(model, train, steps, seed, **settings)
        seconds = now() - start
        with found.only(model):
            if (loss := mean_loss(model, held_out)) <= goal:
                return steps, seconds, loss, found.density
    return f"over {steps}", seconds, loss, found.density


TUNED = {"learning_rate": 0.01}  # the best for both
VARIANTS = {"compolens, defaults": {}, "compolens, tuned": TUNED}
if HAS_BFLOAT16:
    VARIANTS["the same, bfloat16 products"] = TUNED | {"bfloat16": True}


def tuning(model, seed=100):
    train, validation, _ = task(seed)
    grids = {
        neurosurgeon: ({}, (0.005, 0.01, 0.02)),
        compolens: ({"density": 0.213}, (0.003, 0.01, 0.03)),  # as sparse as the peer at 0.01
    }
    for method, (fixed, rates) in grids.items():
        for rate in rates:
            found = race(model, method, fixed | {"learning_rate": rate}, train, validation, seed)
            yield seed, f"{method.__name__}, learning_rate={rate}", *found


def racing(model):
    for seed in SEEDS:
        train, _, test = task(seed)
        yield seed, "the whole model", "", "", mean_loss(model, test), 1
        *found, density = race(model, neurosurgeon, TUNED, train, test, seed)
        yield seed, "NeuroSurgeon, tuned", *found, density
        compolens(model, train, 1, seed)  # loads the compiled update
        for name, settings in VARIANTS.items():
            settings = settings | {"density": density}
            yield seed, name, *race(model, compolens, settings, train, test, seed)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # or the peer's closed gates would slow its products
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    rows = tuning if parser.parse_args().tune else racing
    distilgpt2 = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).eval()
    columns = ("Seed", "Training", "Steps", "Seconds", "Held-out loss", "Density")
    table("Time to a mask that does as well as the whole model", columns, rows(distilgpt2))

"""The structural test on distilgpt2's units: its time, and whether its verdict repeats."""

import os

import measure
import torch
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl
from compolens.tasks import copulas

SEEDS = range(5)
THREADS = [int(count) for count in os.environ.get("THREADS", "2 1").split()]


def examples(model, name, seed):
    return copulas.examples(
        name, 4, seed, lambda text: model.to_tokens(text).shape[1], for_last_token=True
    )


def split(rows, seed):
    return cl.Subroutine.split(rows, groups="noun", shares=(0.25, 0.24, 0.51), seed=seed)


def tense_and_number(model, seed):
    return {name: split(examples(model, name, seed), seed) for name in copulas.SUBROUTINES}


def number_in_two_templates(model, seed):
    rows = examples(model, "number", seed)
    return {
        name: split([row for row in rows if row["template"] == name], seed)
        for name in copulas.TEMPLATES
    }


def runs(model, task):
    for threads in THREADS:
        torch.set_num_threads(threads)
        for seed in SEEDS:
            data, start = task(model, seed), measure.now()
            result = cl.structural_test(
                model, data, method="attribution", seed=seed, progress=False
            )
            seconds, prompts = measure.now() - start, result.runs["examples"].min()
            ablated = " ".join(f"{score:.2f}" for score in result.damage["ablated"])
            yield threads, seed, prompts, seconds, ablated, ", ".join(result.verdicts.values())


if __name__ == "__main__":
    distilgpt2 = TransformerBridge.boot_transformers("distilbert/distilgpt2", device=measure.DEVICE)
    columns = ["threads", "seed", "test prompts", "seconds", "damage matrix", "verdicts"]
    for task in (tense_and_number, number_in_two_templates):
        measure.table(task.__name__.replace("_", " ").capitalize(), columns, runs(distilgpt2, task))

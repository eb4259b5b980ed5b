"""The composition test on distilgpt2: its time, and whether its verdict repeats."""

import os

import measure
import torch
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl
from compolens.tasks import copulas

SEEDS = range(5)
THREADS = [int(count) for count in os.environ.get("THREADS", "2 1").split()]


def runs(model):
    rows = copulas.table(80, 0)
    options = {"factors": copulas.SUBROUTINES, "groups": "noun", "progress": False}
    for threads in THREADS:
        torch.set_num_threads(threads)
        for seed in SEEDS:
            start = measure.now()
            result = cl.composition_test(model, rows, seed=seed, **options)
            seconds, scores = measure.now() - start, result.to_frame()["recombined"]
            yield threads, seed, seconds, " ".join(f"{s:.2f}" for s in scores), result.verdict


if __name__ == "__main__":
    distilgpt2 = TransformerBridge.boot_transformers("distilbert/distilgpt2", device=measure.DEVICE)
    columns = ["threads", "seed", "seconds", "recombined, by block", "verdict"]
    measure.table("Tense and number, on 320 prompts", columns, runs(distilgpt2))

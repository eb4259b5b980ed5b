"""Fitting and applying a scrubber, beside a plain loop over concept-erasure. Run: make bench."""

import argparse
import statistics
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from concept_erasure import LeaceFitter
from measure import DEVICE, ON_GPU, gpt2, table, timed

import compolens as cl
from compolens.core.runtime.linear import faster_products

SHAPE, CLASSES = (8, 64), 17  # as many as the universal parts of speech


def plain_pass(model, data):
    for batch in data:
        model(batch["input_ids"], use_cache=False)


@contextmanager
def erasing(model, erasers):
    with ExitStack() as stack:
        for block, eraser in zip(model.h, erasers, strict=False):
            stack.enter_context(block.register_forward_hook(lambda _, __, x, e=eraser: e(x)))
        yield


def plain_loop(model, data):
    """One pass for each block, with the earlier erasers applied."""
    erasers, seen = [], []
    # Its default tolerance leaves weak directions in, so with many tokens it would erase less.
    options = {"device": DEVICE, "dtype": torch.float64, "svd_tol": 1e-5}
    for block in model.h:
        fitter = LeaceFitter(model.config.n_embd, CLASSES, **options)
        with erasing(model, erasers), block.register_forward_hook(lambda *a: seen.append(a[2])):
            for batch in data:
                plain_pass(model, [batch])
                fitter.update(seen.pop(), F.one_hot(batch["tags"], CLASSES))
        erasers.append(fitter.eraser)
    return erasers


def statistics_alone(activations, data):
    """The same fit on activations that are already there."""
    model = torch.nn.Sequential(torch.nn.Identity())
    model.anchor = torch.nn.Parameter(torch.zeros((), device=DEVICE))  # batches follow the model
    batches = [(x, batch["tags"]) for x, batch in zip(activations, data, strict=True)]
    cl.fit_scrubber(model, batches, labels=lambda batch: batch[1], sites="0", progress=False)


def fits(model, data):
    """Prints the table, and returns the peer's erasers and our scrubber."""
    plain_pass(model, data[:1])
    with faster_products(model):  # as in our fit, so that the ratio counts passes alone
        one_pass, _ = timed(lambda: plain_pass(model, data))
    seen = cl.read_activations(model, data, sites="h.0", progress=False)["h.0"].split(SHAPE[0])
    per_site, _ = timed(lambda: statistics_alone(seen, data), 3)  # the first loads the solvers
    seconds, erasers = timed(lambda: plain_loop(model, data))
    rows = [("a plain pass", one_pass, ""), ("one site's statistics and checks", per_site, "")]
    rows.append(("concept-erasure, a pass for each block", seconds, ""))
    blocks, scrubbers = {"sites": ["h.?", "h.??"]}, []
    for name, arguments in {
        "compolens": blocks,
        "compolens, two sites inside each block": {"sites": ["h.*.attn", "h.*.mlp"]},
        "compolens, memory_budget=0": blocks | {"memory_budget": 0},
    }.items():
        seconds, scrubber = timed(
            partial(cl.fit_scrubber, model, data, **arguments, progress=False)
        )
        rows.append((name, seconds, (seconds - per_site * len(scrubber.sites)) / one_pass))
        scrubbers.append(scrubber)
    title = f"Fitting erasers to GPT-2 small, on {len(data) * SHAPE[0] * SHAPE[1]:,} tokens"
    table(title, ("Fit", "Seconds", "Plain passes, less the statistics"), rows)
    return erasers, scrubbers[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=120 if ON_GPU else 12)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The erasure is not verified")
    model = gpt2("GPT-2 small").transformer  # no head: a pass is its blocks
    ids = torch.randint(5000, (options.batches, *SHAPE), device=DEVICE)
    erasers, scrubber = fits(model, [{"input_ids": part, "tags": part % CLASSES} for part in ids])

    variants = {
        "no erasure": nullcontext,
        "concept-erasure": lambda: erasing(model, erasers),
        "compolens": lambda: scrubber.applied(model),
    }
    outputs, rows = {}, []
    for tokens in (ids[0], ids[0, :1, :1]):
        times = {name: [] for name in variants}
        for _ in range(options.rounds):  # in turns, so that a busy spell falls on all
            for name, block in variants.items():
                with block():
                    model(tokens[:1, :1])
                    seconds, result = timed(partial(model, tokens, use_cache=False))
                times[name].append(seconds)
                outputs.setdefault(name, result[0])
        for name, spans in times.items():
            ratios = [a / b for a, b in zip(spans, times["no erasure"], strict=True)]
            added = f"{statistics.median(ratios) - 1:.1%}"
            rows.append((name, tokens.numel(), 1000 * statistics.median(spans), added))
    table("A forward pass with the erasers", ("Erasure", "Tokens", "ms", "Added"), rows)
    change = (outputs["concept-erasure"] - outputs["no erasure"]).norm()
    difference = (outputs["compolens"] - outputs["concept-erasure"]).norm() / change
    print(f"\nThe two erased outputs differ by {difference:.1e} of what the erasure changes.")


if __name__ == "__main__":
    main()

"""Fitting and applying a scrubber, beside a plain loop over concept-erasure. Run: make bench."""

import argparse
import statistics
import time
import warnings
from contextlib import ExitStack, contextmanager, nullcontext

import torch
import torch.nn.functional as F
import transformers
from concept_erasure import LeaceFitter

import compolens as cl
from compolens.core.linear import faster_products

MODEL = "openai-community/gpt2"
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
    for block in model.h:
        fitter = LeaceFitter(model.config.n_embd, CLASSES, dtype=torch.float64)
        with erasing(model, erasers), block.register_forward_hook(lambda *a: seen.append(a[2])):
            for batch in data:
                plain_pass(model, [batch])
                fitter.update(seen.pop(), F.one_hot(batch["tags"], CLASSES))
        erasers.append(fitter.eraser)
    return erasers


def statistics_alone(activations, data):
    """The same fit on activations that are already there."""
    model = torch.nn.Sequential(torch.nn.Identity())
    batches = [(x, batch["tags"]) for x, batch in zip(activations, data, strict=True)]
    cl.fit_scrubber(model, batches, labels=lambda batch: batch[1], sites="0", progress=False)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The erasure is not verified")
    model = transformers.AutoModel.from_pretrained(MODEL).eval()  # no head: a pass is its blocks
    ids = torch.randint(5000, (options.batches, *SHAPE), generator=torch.manual_seed(0))
    data = [{"input_ids": part, "tags": part % CLASSES} for part in ids]

    plain_pass(model, data[:1])
    with faster_products(model):  # as in our fit, so that the ratio counts passes alone
        one_pass, _ = timed(plain_pass, model, data)
    seen = cl.read_activations(model, data, sites="h.0", progress=False)["h.0"].split(SHAPE[0])
    per_site, _ = timed(statistics_alone, seen, data)
    print(f"{MODEL}: {ids.numel():,} tokens, {len(model.h)} blocks")
    print(f"A plain pass: {one_pass:.1f} s. One site's statistics and checks: {per_site:.2f} s.")
    print(f"\n{'Fit':42}{'seconds':>8}{'passes, less statistics':>25}")
    seconds, erasers = timed(plain_loop, model, data)
    print(f"{'concept-erasure, a pass for each block':42}{seconds:8.1f}")
    blocks = {"sites": ["h.?", "h.??"]}
    scrubbers = []
    for name, arguments in {
        "compolens": blocks,
        "compolens, two sites inside each block": {"sites": ["h.*.attn", "h.*.mlp"]},
        "compolens, memory_budget=0": blocks | {"memory_budget": 0},
    }.items():
        seconds, scrubber = timed(cl.fit_scrubber, model, data, **arguments, progress=False)
        passes = (seconds - per_site * len(scrubber.sites)) / one_pass
        print(f"{name:42}{seconds:8.1f}{passes:25.2f}")
        scrubbers.append(scrubber)

    variants = {
        "no erasure": nullcontext,
        "concept-erasure": lambda: erasing(model, erasers),
        "compolens": lambda: scrubbers[0].applied(model),
    }
    outputs = {}
    print(f"\n{'Forward pass':20}{'tokens':>8}{'ms':>8}{'added':>8}")
    for tokens in (ids[0], ids[0, :1, :1]):
        times = {name: [] for name in variants}
        for _ in range(options.rounds):  # in turns, so that a busy spell falls on all
            for name, block in variants.items():
                with block():
                    model(tokens[:1, :1])
                    seconds, result = timed(model, tokens, use_cache=False)
                times[name].append(seconds)
                outputs.setdefault(name, result[0])
        for name, spans in times.items():
            ratios = [a / b for a, b in zip(spans, times["no erasure"], strict=True)]
            milliseconds, added = 1000 * statistics.median(spans), statistics.median(ratios) - 1
            print(f"{name:20}{tokens.numel():8}{milliseconds:8.1f}{added:8.1%}")
    change = (outputs["concept-erasure"] - outputs["no erasure"]).norm()
    difference = (outputs["compolens"] - outputs["concept-erasure"]).norm() / change
    print(f"\nThe two erased outputs differ by {difference:.1e} of what the erasure changes.")


if __name__ == "__main__":
    main()

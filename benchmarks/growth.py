"""Each instrument's time and peak memory at a usual size and at ten times it. Run: make bench.

A case takes a size, builds its inputs, and returns the call to measure.
"""

import argparse
import os
import tempfile
import warnings
from functools import partial

import probe_sets
import torch
import torch.nn.functional as F
from measure import DEVICE, gpt2, in_own_process, peak_bytes, reset_peak, table, timed
from torch import nn

import compolens as cl
from compolens.hosts.pretrained import bridged
from compolens.tasks import teachers

QUIET = {"progress": False}
VOCABULARY = 500


def transformer(blocks=2):
    return gpt2((blocks, 128, 4), vocab_size=VOCABULARY, n_positions=32)


def tokens(count):
    return list(torch.randint(VOCABULARY, (count, 32), device=DEVICE).split(16))


def masks(blocks=2, steps=20):
    options = {"loss": cl.losses.next_token, "steps": steps, "density": 0.2} | QUIET
    return partial(cl.find_subnetwork, transformer(blocks), tokens(64), **options)


def mask_algebra(side):
    a, b = (
        cl.Subnetwork({"w": torch.randint(2, (side, 4000), device=DEVICE, dtype=torch.bool)})
        for _ in range(2)
    )

    def call():
        with tempfile.TemporaryDirectory() as folder:
            (a & b).control().save(f"{folder}/mask")
            return cl.overlap(a, cl.Subnetwork.load(f"{folder}/mask"))

    return call


def structure(count):
    def split(column):
        return [(x, (x[:, column] > 0).long()) for x in torch.randn(count, 8).split(100)]

    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2)).to(DEVICE)
    subroutines = {str(i): cl.Subroutine(split(i), split(i), split(i)) for i in range(2)}
    options = {"seeds": 2, "steps": 20, "density": 0.3} | QUIET
    options["loss"] = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
    options["score"] = lambda model, batch: model(batch[0]).argmax(1) == batch[1]
    return partial(cl.structural_test, model, subroutines, **options)


def scrubber(count=256, blocks=2):
    options = {"labels": lambda ids: ids % 5, "sites": ["*.h.?", "*.h.??"][: 1 + (blocks > 10)]}
    return partial(cl.fit_scrubber, transformer(blocks), tokens(count), **options, **QUIET)


def causal(count):
    fit, pairs = scrubber(), {"test": list(zip(tokens(count), tokens(count), strict=True))}
    options = {"scrubbers": fit(), "score": cl.accuracy.minimal_pairs} | QUIET
    return partial(cl.causal_test, fit.args[0], pairs, **options)


def formulas(images=1000, concepts=200, units=100):
    layers, names, activations = probe_sets.pictures(images, 28, concepts, units)
    concepts = partial(cl.Concepts.from_label_maps, list(layers), names, ignore=-1)
    return lambda: cl.explain(activations.to(DEVICE), concepts(), **QUIET)


def neurons(count):
    layers, names, _ = probe_sets.pictures(count, 28, 200, 1)
    model = nn.Sequential(nn.Conv2d(4, 64, 4, 4)).to(DEVICE)
    images = torch.from_numpy(layers).transpose(0, 1).float().sin_()
    concepts = cl.Concepts.from_label_maps(list(layers), names, ignore=-1)
    return partial(cl.explain_neurons, model, images, concepts, site="0", batch_size=100, **QUIET)


def codes(count, modules=6):
    return torch.rand(count, modules) * F.one_hot(torch.randint(modules, (count, 3))).amax(1)


def tasks(count):
    teacher = teachers.Teacher.random(0, 6, 16, 16, 4)
    examples = teacher.examples(codes(count), 100, torch.Generator().manual_seed(0))
    return list(zip(*(part.to(DEVICE) for part in examples), strict=True))


def recovery(count):
    return partial(cl.recover_modules, tasks(count), max_modules=12, max_hidden=32, **QUIET)


def meta_training(count):
    target = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(DEVICE)
    return partial(
        cl.meta_train, cl.Hypernetwork(target, n_modules=8), tasks(count), steps=200, **QUIET
    )


def decoding(count):
    true = codes(count)
    return partial(cl.decode_codes, true @ torch.randn(6, 64) + torch.randn(count, 64), true)


def attention(count):
    options = {"true_codes": (codes(count) > 0).float()} | QUIET
    return partial(cl.probe_attention, bridged(transformer()), tokens(count), **options)


def task_vectors(count):
    model, data = transformer(), tokens(count)
    single = F.one_hot(torch.arange(count) % 6).float()
    unseen = single + single.roll(1, 1)
    seen = single + single.roll(2, 1) * (torch.arange(count)[:, None] % 12 < 6)

    def score(model, batch):
        return model(batch).logits[:, -1, 0].sigmoid()

    def call():
        vectors = cl.fit_task_vectors(model, data, true_codes=seen, site="*.h.0", **QUIET)
        cl.task_vector_test(model, data, vectors=vectors, true_codes=unseen, score=score, **QUIET)

    return call


def code_support(count):
    return partial(cl.check_support, codes(count, 32) > 0)


def coverage(count):
    return partial(cl.check_latent_support, torch.rand(count, 2, 5, device=DEVICE))


def rank(outputs):
    latents, part = torch.rand(20_000, 2, 5, device=DEVICE), nn.Linear(5, outputs).to(DEVICE)
    return partial(cl.check_sufficient_support, latents, parts=part, compose=torch.add, **QUIET)


def by(case, argument):
    return lambda size: case(**{argument: size})


CASES = {
    ("find_subnetwork", "blocks"): (by(masks, "blocks"), 4),
    ("find_subnetwork", "steps"): (by(masks, "steps"), 40),
    ("control, save, load, overlap", "rows of 4,000"): (mask_algebra, 2500),
    ("structural_test", "examples"): (structure, 5000),
    ("fit_scrubber", "sentences"): (scrubber, 1000),
    ("fit_scrubber", "blocks"): (by(scrubber, "blocks"), 4),
    ("causal_test", "pairs"): (causal, 200),
    ("explain", "images"): (formulas, 2000),
    ("explain", "concepts"): (by(formulas, "concepts"), 400),
    ("explain", "units"): (by(formulas, "units"), 200),
    ("explain_neurons", "images"): (neurons, 2000),
    ("recover_modules", "tasks"): (recovery, 60),
    ("meta_train", "tasks"): (meta_training, 200),
    ("decode_codes", "tasks"): (decoding, 5000),
    ("probe_attention", "prompts"): (attention, 500),
    ("fit_task_vectors, task_vector_test", "prompts"): (task_vectors, 200),
    ("check_support", "tasks"): (code_support, 50_000),
    ("check_latent_support", "samples"): (coverage, 100_000),
    ("check_sufficient_support", "outputs"): (rank, 300),
}


def measure(key, factor):
    """Seconds, and the peak megabytes above the inputs and the libraries."""
    warnings.simplefilter("ignore")  # on random data, the instruments rightly complain
    case, size = CASES[key]
    torch.manual_seed(0)
    os.environ["COMPOLENS_SEARCH"] = "numba"
    case(max(size // 10, 2))()  # loads the compiled loops
    call = case(size * factor)
    before = reset_peak()
    return timed(call)[0], (peak_bytes() - before) / 1e6


def row(key):
    (seconds, size), (longer, larger) = (in_own_process(measure, key, n) for n in (1, 10))
    usual = f"{CASES[key][1]:,} {key[1]}"
    return key[0], usual, seconds, longer, longer / seconds, round(size), round(larger)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of an instrument's name")
    only = parser.parse_args().only
    columns = ("Instrument", "Usual size", "Seconds", "At ten times", "Ratio", "MB", "At ten times")
    table("Growth", columns, (row(key) for key in CASES if only in key[0]))

"""The time and memory of one mask-training step, beside NeuroSurgeon 0.1.0. Run: make bench.

Every variant runs in a process of its own, on the same model, batches and loss. The variants take
turns, so that a busy spell on the machine falls on all of them.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import torch
import transformers

import compolens as cl
from compolens.core.linear import fast_linear

MODEL = "distilbert/distilgpt2"
BATCHES, SHAPE = 4, (8, 16)
WARM_UP = BATCHES + 1  # a first pass over the data, in which nothing can be reused
LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def loss(model, batch):
    return model(input_ids=batch, labels=batch).loss


def compolens(model, layers, data, steps, tick, **options):
    weights = [f"{layer}.weight" for layer in layers]
    options |= {"steps": steps, "callback": lambda _: tick(), "progress": False}
    cl.find_subnetwork(model, data, loss=loss, weights=weights, **options)


def neurosurgeon(model, layers, data, steps, tick, fused=False):
    from NeuroSurgeon.Models import CircuitConfig, CircuitModel

    settings = {"ablation": "none", "mask_unit": "weight", "mask_bias": False}
    config = CircuitConfig("continuous_sparsification", settings | {"mask_init_value": 0.5}, layers)
    circuit = CircuitModel(config, model)

    def annealed(step):
        circuit.temperature = 200 ** (step / steps)
        return circuit

    train(annealed, circuit.parameters(), data, steps, tick, lr=0.05, fused=fused or None)


def fine_tuning(model, layers, data, steps, tick):
    model.requires_grad_(False)
    weights = [model.get_submodule(layer).weight.requires_grad_() for layer in layers]
    train(lambda _: model, weights, data, steps, tick, lr=1e-5, fused=True)


def without_onednn(*arguments):
    # The products then go through MKL, as the peer's do, and as ours do on most processors.
    torch.backends.mkldnn.enabled = False
    compolens(*arguments)


def fine_tuning_with_our_products(*arguments):
    with fast_linear(torch.device("cpu")):
        fine_tuning(*arguments)


def train(model_at, parameters, data, steps, tick, **options):
    optimizer = torch.optim.Adam([p for p in parameters if p.requires_grad], **options)
    for step, batch in zip(range(steps), itertools.cycle(data)):
        loss(model_at(step), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()


PEER = "NeuroSurgeon"
COMMON = {
    PEER: neurosurgeon,
    "NeuroSurgeon, fused Adam": partial(neurosurgeon, fused=True),
    "fine-tuning, fused Adam": fine_tuning,
    "fine-tuning, our products": fine_tuning_with_our_products,
    "compolens": compolens,
    "compolens, oneDNN off": without_onednn,
}
SETTINGS = {
    "all blocks": (range(6), COMMON | {"compolens, density=0.1": partial(compolens, density=0.1)}),
    "last two blocks": (
        range(4, 6),
        COMMON | {"compolens, cache_gb=0": partial(compolens, cache_gb=0)},
    ),
}


def measure(variant, blocks, steps):
    """The median seconds of a step, and the peak bytes beyond those of the loaded model."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_safetensors=True).eval()
    torch.manual_seed(0)
    data = list(torch.randint(model.config.vocab_size, (BATCHES, *SHAPE)))
    with torch.no_grad():
        loss(model, data[0])  # brings the memory-mapped weights in
    before, times = psutil.Process().memory_info().rss, []
    layers = [f"transformer.h.{block}.{layer}" for block in blocks for layer in LAYERS]
    variant(model, layers, data, WARM_UP + steps, lambda: times.append(time.perf_counter()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[WARM_UP - 1 :])]
    return statistics.median(gaps), peak - before


def in_own_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="processes per variant")
    parser.add_argument("--steps", type=int, default=15, help="timed steps per process")
    options = parser.parse_args()
    print(f"{MODEL}, batches of {SHAPE}, {torch.get_num_threads()} threads, {torch.__version__=}")
    for setting, (blocks, variants) in SETTINGS.items():
        runs = {name: [] for name in variants}
        for _, (name, variant) in itertools.product(range(options.rounds), variants.items()):
            runs[name].append(in_own_process(variant, blocks, options.steps))
        print(f"\n{setting:26} {'ms':>5} {'(range)':12} step rate  extra MB  share")
        peer_seconds, peer_bytes = map(statistics.median, zip(*runs[PEER], strict=True))
        for name, figures in runs.items():
            times, sizes = zip(*figures, strict=True)
            seconds, size = statistics.median(times), statistics.median(sizes)
            spread = f"({1000 * min(times):.0f}-{1000 * max(times):.0f})"
            print(
                f"{name:26} {1000 * seconds:5.0f} {spread:12} {peer_seconds / seconds:8.2f}x "
                f"{size / 1e6:9.0f} {size / peer_bytes:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

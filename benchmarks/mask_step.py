"""The time and memory of one mask-training step, beside NeuroSurgeon 0.1.0. Run: make bench.

Every variant has the same model, batches and loss, and on a CPU a process of its own, for the sake
of its peak memory. The variants take turns, so that a busy spell on the machine falls on them all.
"""

import argparse
import collections
import gc
import itertools
import math
import operator
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from measure import (
    DEVICE,
    GPT2_SHAPES,
    HAS_BFLOAT16,
    ON_GPU,
    gpt2,
    in_own_process,
    now,
    peak_bytes,
    reset_peak,
    table,
    timed,
    with_graphs,
)

import compolens as cl
from compolens.subnetworks.training.gates import ContinuousSparsification, ScoreState, Step
from compolens.subnetworks.training.kernels import fused

BATCHES, SHAPE = 4, (8, 128) if ON_GPU else (16, 16)
WARM_UP = BATCHES + 1  # a first pass over the data, in which nothing can be reused
LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def next_token(model, batch):
    return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss


def logit_diff(model, batch, **options):
    logits = model(input_ids=batch["input_ids"], **options).logits[:, -1]
    answers = torch.stack([batch["correct"], batch["incorrect"]], 1)
    return F.softplus(logits.gather(1, answers).diff()).mean()


def compolens(loss, model, layers, data, steps, tick, *, onednn=False, **options):
    """With our own form of the loss. oneDNN is off unless asked for, as on most processors."""
    torch.backends.mkldnn.enabled = onednn or torch.is_autocast_enabled(DEVICE.type)
    options = {"loss": getattr(cl.losses, loss.__name__), "progress": False} | options
    options |= {"steps": steps, "callback": lambda _: tick()}
    cl.find_subnetwork(model, data, weights=[f"{name}.weight" for name in layers], **options)


def neurosurgeon(loss, model, layers, data, steps, tick, *, unit="weight", **options):
    from NeuroSurgeon.Models import CircuitConfig, CircuitModel

    settings = {"ablation": "none", "mask_unit": unit, "mask_bias": False, "mask_init_value": 0.5}
    config = CircuitConfig("continuous_sparsification", settings, layers)
    circuit = CircuitModel(config, model).to(DEVICE)

    def annealed(step, batch):
        circuit.temperature = 200 ** (step / steps)
        return loss(circuit, batch, **options)

    train(annealed, circuit.parameters(), data, steps, tick, lr=0.05)


def fine_tuning(loss, model, layers, data, steps, tick):
    model.requires_grad_(False)
    weights = [model.get_submodule(layer).weight.requires_grad_() for layer in layers]
    train(lambda _, batch: loss(model, batch), weights, data, steps, tick, lr=1e-5, fused=True)


def short_of_memory(loss, model, layers, *arguments):
    entries = sum(model.get_submodule(layer).weight.numel() for layer in layers)
    compolens(loss, model, layers, *arguments, memory_budget=10 * entries)


def in_bfloat16(variant, *arguments, **options):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        variant(*arguments, **options)


def train(loss_at, parameters, data, steps, tick, **options):
    optimizer = torch.optim.Adam([p for p in parameters if p.requires_grad], **options)
    for step, batch in zip(range(steps), itertools.cycle(data)):
        loss_at(step, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()


PEER = "NeuroSurgeon"
BOTH = {PEER: neurosurgeon, "compolens": compolens}
OURS = BOTH | (
    {"compolens, CUDA graphs": partial(with_graphs, compolens)}
    if ON_GPU
    else {"compolens, oneDNN": partial(compolens, onednn=True)}
)
WEIGHTS = OURS | {
    "compolens, 10 bytes a weight": short_of_memory,
    "NeuroSurgeon, logits_to_keep=1": partial(neurosurgeon, logits_to_keep=1),
    "fine-tuning, fused Adam": fine_tuning,
}
NEURONS = {name: partial(run, granularity="neuron") for name, run in OURS.items()}
NEURONS[PEER] = partial(neurosurgeon, unit="neuron")
GROUPS = {
    "weights, logit_diff, float32": (logit_diff, WEIGHTS),
    "neurons, logit_diff, float32": (logit_diff, NEURONS),
    "weights, next_token, float32": (next_token, OURS),
}
if HAS_BFLOAT16:
    GROUPS |= {
        name.replace("float32", "bfloat16 autocast"): (
            loss,
            {key: partial(in_bfloat16, run) for key, run in variants.items() if key in OURS},
        )
        for name, (loss, variants) in GROUPS.items()
    }
SHAPES = ["GPT-2 small", "GPT-2 XL"] if ON_GPU else ["distilgpt2"]


def prepared(shape):
    """The model, the layers of its blocks, and the batches."""
    model, depth = gpt2(shape), GPT2_SHAPES[shape][0]
    data = [
        {"input_ids": ids, "correct": ids[:, 0], "incorrect": ids[:, 1]}
        for ids in torch.randint(model.config.vocab_size, (BATCHES, *SHAPE), device=DEVICE)
    ]
    with torch.no_grad():
        next_token(model, data[0])
    return model, [f"transformer.h.{n}.{layer}" for n in range(depth) for layer in LAYERS], data


def measure(variant, shape, steps):
    """The median seconds of a step, and the peak bytes beyond those of the loaded model."""
    gc.collect()
    arguments = prepared(shape)
    before, times = reset_peak(), []
    try:
        variant(*arguments, WARM_UP + steps, lambda: times.append(now()))
    except torch.OutOfMemoryError:
        return math.nan, math.nan
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[WARM_UP - 1 :])]
    return statistics.median(gaps), peak_bytes() - before


def compared(shape, loss, variants, options):
    runs, call = {name: [] for name in variants}, operator.call if ON_GPU else in_own_process
    for _, (name, variant) in itertools.product(range(options.rounds), variants.items()):
        runs[name].append(call(measure, partial(variant, loss), shape, options.steps))
    peer = statistics.median(seconds for seconds, _ in runs[PEER])
    for name, figures in runs.items():
        times, sizes = zip(*figures, strict=True)
        seconds, size = statistics.median(times), statistics.median(sizes)
        spread = f"{1000 * seconds:.1f} ({1000 * min(times):.1f}-{1000 * max(times):.1f})"
        yield name, spread, 1 / seconds, f"{peer / seconds:.2f}x", f"{size / 1e6:,.0f}"


def where_the_time_goes(shape, steps):
    """Each part's milliseconds in a step, by torch's profiler."""
    kernel = fused.kernel_for(DEVICE, torch.float32)
    kernel.update = torch.profiler.record_function("_update")(kernel.update)
    parts = {
        "matrix products": ("mm", "linear_pointwise"),
        # The profiler books a Triton kernel to the autograd node whose hook started it.
        "the fused update": ("AccumulateGrad" if ON_GPU else "_update",),
        "attention": ("attention",),
        "copies": ("copy_",),
    }
    schedule = torch.profiler.schedule(wait=WARM_UP - 1, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profile:
        compolens(logit_diff, *prepared(shape), WARM_UP + steps + 1, profile.step)
    totals = collections.Counter()
    for event in profile.key_averages():
        if event.device_type == torch.autograd.DeviceType.CPU:
            found = (part for part, keys in parts.items() if any(k in event.key for k in keys))
            own = event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            totals[next(found, "all else")] += own / steps / 1000
    return [(part, ms, f"{ms / totals.total():.0%}") for part, ms in totals.most_common()]


def bandwidth(dtype):
    """The update's gigabytes a second on one large weight, against an addition in place."""
    count, gate = 2**28 if ON_GPU else 2**26, ContinuousSparsification(2.0)
    gradient, weight, scores = (torch.randn(count, device=DEVICE) for _ in range(3))
    seconds, _ = timed(partial(gradient.add_, weight), 9)
    limit = 12 * count / seconds
    gradient, weight, learned = gradient.to(dtype), weight.to(dtype), ScoreState.start(scores)
    arguments = (gradient, weight, learned, Step(1, gate, gate, 0.05, 1e-6), gradient)
    seconds, _ = timed(partial(fused.kernel_for(DEVICE, dtype).update, *arguments), 9)
    reached = (16 + 3 * dtype.itemsize) * count / seconds
    return dtype, f"{reached / 1e9:,.0f}", f"{limit / 1e9:,.0f}", f"{reached / limit:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1 if ON_GPU else 3, help="runs of a variant")
    parser.add_argument("--steps", type=int, default=15, help="timed steps per process")
    options = parser.parse_args()
    columns = ("Training", "ms (range)", "Steps a second", "Against the peer", "Extra MB")
    for shape, (name, (loss, variants)) in itertools.product(SHAPES, GROUPS.items()):
        title = f"A mask step on {shape}: {name}, batches of {SHAPE}"
        table(title, columns, compared(shape, loss, variants, options))
    parts = in_own_process(where_the_time_goes, shape := SHAPES[0], options.steps)
    table(f"Where a step's time goes, on {shape}", ("Part", "ms", "Share"), parts)
    dtypes = (torch.float32, torch.bfloat16) if ON_GPU else (torch.float32,)
    columns = ("Weights", "Update, GB/s", "Addition, GB/s", "Share")
    table("Memory bandwidth", columns, (in_own_process(bandwidth, dtype) for dtype in dtypes))


if __name__ == "__main__":
    main()

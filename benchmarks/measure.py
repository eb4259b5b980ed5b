"""What the benchmarks share: the device, clocks, peak memory, models and Markdown tables."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import torch
import transformers

DEVICE = torch.device(os.environ.get("DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
ON_GPU = DEVICE.type == "cuda"
# Without instructions for them, bfloat16 products take 30 times as long.
HAS_BFLOAT16 = ON_GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()
GPT2_SHAPES = {"distilgpt2": (6, 768, 12), "GPT-2 small": (12, 768, 12), "GPT-2 XL": (48, 1600, 25)}


def now():
    """Seconds, once the device has caught up."""
    if ON_GPU:
        torch.cuda.synchronize(DEVICE)
    return time.perf_counter()


def timed(function, repeats=1):
    """The median seconds, and the last result."""
    times = []
    for _ in range(repeats):
        start = now()
        result = function()
        times.append(now() - start)
    return statistics.median(times), result


def reset_peak():
    """The bytes in use. The peak starts from there, except on a CPU outside Linux."""
    if ON_GPU:  # all that torch reserves, since a graph's own memory does not count as allocated
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(DEVICE)
        return torch.cuda.memory_reserved(DEVICE)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss


def peak_bytes(on_gpu=ON_GPU):
    if on_gpu:
        return torch.cuda.max_memory_reserved(DEVICE)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def gpt2(shape, **options):
    """With random weights, which take as long as trained ones and need no download."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    layers, width, heads = GPT2_SHAPES.get(shape, shape)
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=heads, **options)
    with DEVICE:
        return transformers.GPT2LMHeadModel(config).eval()


def with_graphs(function, *arguments, **options):
    with mock.patch.dict(os.environ, COMPOLENS_GRAPHS="1"):
        return function(*arguments, **options)


def table(title, columns, rows):
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    hardware = [torch.cuda.get_device_name(DEVICE)] if ON_GPU else []
    hardware += [torch.cpu.get_capabilities()["cpu_name"], f"{torch.get_num_threads()} threads"]
    print(f"# Performance on {', '.join(hardware)}, with torch {torch.__version__}")

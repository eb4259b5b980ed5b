"""The tests and the main figures on one GPU, in eight minutes and offline. Run: make gpu-check.

Each check has a process and a time limit of its own, so one that fails or hangs stops no other.
With DEVICE=simulated or DEVICE=cpu it is a rehearsal on tiny models, whose figures mean nothing.
"""

import importlib.util
import itertools
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
NAME = os.environ.setdefault("DEVICE", "cuda")
REHEARSAL = not NAME.startswith("cuda")
HOSTS = ("transformer_lens", "nnsight", "timm")
MISSING = [name for name in HOSTS if not importlib.util.find_spec(name)]
DEADLINE = 470
QUIET = {"progress": False}


def mask_steps(shape, batch=(8, 128)):
    import torch
    from measure import DEVICE, gpt2, now

    import compolens as cl

    model = gpt2((2, 256, 4), vocab_size=500) if REHEARSAL else gpt2(shape)
    data, rates = list(torch.randint(500, (4, *((2, 8) if REHEARSAL else batch))).to(DEVICE)), []
    for granularity in ("weight", "neuron"):
        times = []
        options = {"granularity": granularity, "callback": lambda _, t=times: t.append(now())}
        cl.find_subnetwork(model, data, loss=cl.losses.next_token, steps=16, **options, **QUIET)
        rates.append(f"{10 / (times[14] - times[4]):.3g} on {granularity}s")
    return f"steps a second: {', '.join(rates)}"


def graphed_steps(shape):
    import logging

    from measure import with_graphs

    logging.basicConfig()
    logging.getLogger("compolens").setLevel(logging.INFO)  # says why, if no graph is used
    return with_graphs(mask_steps, shape)


def bandwidth():
    import mask_step
    import torch

    if NAME == "simulated":
        return "skipped: this device has no fused kernel"
    _, reached, _, share = mask_step.bandwidth(torch.float32)
    return f"{reached} GB/s, {share} of an addition's (goal: 80%)"


def ranking():
    import torch
    from measure import DEVICE, gpt2, timed

    import compolens as cl

    model = gpt2((2, 32, 4), vocab_size=500) if REHEARSAL else gpt2((20, 2048, 16))
    data = [
        {"input_ids": ids, "counterfactual": other, "correct": [3] * 32, "incorrect": [4] * 32}
        for ids, other in torch.randint(500, (2, 2, 32, 16)).to(DEVICE)
    ]
    rank = partial(cl.rank_units, model, granularity=["head", "neuron"], **QUIET)
    rank(data[:1])
    return f"{timed(lambda: rank(data))[0]:.3g} s for all heads and neurons, on 64 prompts"


def on_8b(job):
    """Seconds and peak memory on Llama 3 8B's shape, with random weights in bfloat16."""
    import torch
    import transformers
    from measure import DEVICE, peak_bytes, reset_peak, timed

    layers, width, hidden, tokens = (2, 64, 128, 500) if REHEARSAL else (32, 4096, 14336, 128256)
    config = transformers.LlamaConfig(
        vocab_size=tokens,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    before = reset_peak()
    seconds, what = timed(lambda: job(model))
    return f"{seconds:.3g} s and {(peak_bytes() - before) / 1e9:.3g} GB beside the model, {what}"


def composition(model):
    import torch

    import compolens as cl

    rows = [
        {"input_ids": [*[10] * 13, 20 + group, 1 + a, 3 + b], "a": a, "b": b, "group": group}
        | {"answer": 2 * a + b}
        for group, a, b in itertools.product(range(80), (0, 1), (0, 1))
    ]
    # Random weights give no answers, so the four answers' rows are fitted. One pass does that.
    with torch.no_grad():
        ids = torch.tensor([row["input_ids"] for row in rows], device=model.device)
        means = model.model(ids).last_hidden_state[:, -1].unflatten(0, (-1, 4)).float().mean(0)
        model.lm_head.weight[:4] = torch.linalg.pinv(means).T
    found = cl.composition_test(model, rows, factors=["a", "b"], groups="group", **QUIET)
    return f"for {len(rows)} prompts and {len(found.to_frame())} sites: {found.verdict}"


def edges(model):
    import torch

    import compolens as cl

    data = [
        {"input_ids": ids, "counterfactual": other, "correct": [3] * 8, "incorrect": [4] * 8}
        for ids, other in torch.randint(500, (2, 2, 8, 16)).to(model.device)
    ]
    found = cl.rank_units(model, data, granularity="edge", **QUIET)
    return f"for {len(found.to_frame()):,} edges on 16 prompts"


def formulas():
    import probe_sets
    from measure import DEVICE, timed

    import compolens as cl

    sizes = (60, 14, 100, 4) if REHEARSAL else (2000, 56, 320, 512)
    layers, names, activations = probe_sets.pictures(*sizes)
    concepts = cl.Concepts.from_label_maps(list(layers), names, ignore=-1)
    search, seconds, tables = partial(cl.explain, activations.to(DEVICE), concepts, **QUIET), [], []
    for path in ("numba", ""):
        os.environ["COMPOLENS_SEARCH"] = path
        tables.append(search().to_frame())
        seconds.append(f"{path or 'default'} {timed(search)[0]:.3g} s")
    assert tables[0].equals(tables[1]), "the two paths differ"
    return f"{', '.join(seconds)}, with equal results"


def scrubber():
    import torch
    from measure import DEVICE, gpt2, timed

    import compolens as cl

    model = gpt2((2, 32, 4), vocab_size=500) if REHEARSAL else gpt2("GPT-2 small")
    data = list(torch.randint(500, (4 if REHEARSAL else 120, 8, 64)).to(DEVICE))
    options = {"labels": lambda ids: ids % 17} | QUIET
    options["sites"] = [f"transformer.h.{n}" for n in range(model.config.n_layer)]
    fitting, found = timed(lambda: cl.fit_scrubber(model, data, **options))
    controls, _ = timed(lambda: [found.control(seed=seed) for seed in range(3)])
    return f"{fitting:.3g} s to fit every block, {controls:.3g} s for three controls"


def control():
    import torch
    from measure import DEVICE, timed

    import compolens as cl

    blocks, width, hidden = (2, 64, 172) if REHEARSAL else (32, 4096, 11008)
    masks = [torch.rand(rows, width, device=DEVICE) < 0.1 for rows in [width] * 4 + [hidden] * 3]
    subnet = cl.Subnetwork({f"{n}.{i}": m for n in range(blocks) for i, m in enumerate(masks)})
    return f"{timed(subnet.control)[0]:.3g} s for a tenth of all weights"


FIGURES = {
    "Mask, GPT-2 small": partial(mask_steps, "GPT-2 small"),
    "The same with CUDA graphs": partial(graphed_steps, "GPT-2 small"),
    "Mask, GPT-2 XL": partial(mask_steps, "GPT-2 XL"),
    "The update's bandwidth": bandwidth,
    "Ranking, 1B shape": ranking,
    "Composition test, 8B shape": partial(on_8b, composition),
    "Edge ranking, 8B shape": partial(on_8b, edges),
    "Formula search": formulas,
    "Scrubber, GPT-2 small": scrubber,
    "Random mask, 7B shape": control,
}


def commands():
    """Each check's name, command and most seconds. The figures come first, on a quiet device."""
    for name in FIGURES:
        yield name, [__file__, name], 70
    tests = ["tests/devices/test_instruments.py", "tests/devices/test_placement.py"]
    tests += ["tests/devices/test_graphs.py", "tests/devices/test_pretrained_models.py"]
    tests += [] if REHEARSAL else ["tests/hosts/test_contract.py", "tests/devices/test_kernels.py"]
    workers = ["-n", str(min(os.cpu_count(), 8))] if importlib.util.find_spec("xdist") else []
    options = [
        "-q",
        "-rfEP",
        "--tb=short",
        "--device",
        NAME,
        "--without",
        ",".join(MISSING),
        *workers,
    ]
    yield "Tests", ["-m", "pytest", *tests, *options], DEADLINE


def outcome(arguments, limit, log):
    """The last line that a check prints, marked if it failed."""
    settings = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    settings |= {"OMP_NUM_THREADS": "1"} if "pytest" in arguments else {}
    streams = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
    with psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=settings, **streams) as process:
        try:
            printed, failure = process.communicate(timeout=limit)[0], "FAILED"
        except subprocess.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            printed, failure = process.communicate()[0], f"FAILED: stopped after {limit:.0f} s"
    print(printed, file=log, flush=True)
    last = (printed.strip().splitlines() or [""])[-1]
    return f"{failure}. {last}" if process.returncode else last


def main():
    end = time.monotonic() + DEADLINE
    rows = [(f"Host {name}", "skipped: it is not installed", 0) for name in MISSING]
    with (ROOT / "gpu-check.log").open("w") as log:
        title = outcome([__file__, "hardware"], 60, log)
        for name, arguments, limit in commands():
            start = time.monotonic()
            result = outcome(arguments, max(min(limit, end - start), 0), log)
            rows.append((name, result, time.monotonic() - start))
            print(f"{name}: {result}", file=sys.stderr, flush=True)
    lines = [f"# {title}", "", "| Check | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {result} | {seconds:.0f} |" for name, result, seconds in rows]
    (ROOT / "gpu-check.md").write_text(text := "\n".join(lines) + "\n", "utf-8")
    print(f"\n{text}\nThe table is in gpu-check.md, and all output in gpu-check.log.")
    return any(result.startswith("FAILED") for _, result, _ in rows)


def hardware():
    import torch

    device = f"A rehearsal on {NAME}" if REHEARSAL else torch.cuda.get_device_name(NAME)
    return f"{device}, with torch {torch.__version__}"


def one_check(name):
    warnings.filterwarnings("ignore", "The erasure is not verified")  # the labels are random
    if NAME == "simulated":
        sys.path.append(str(ROOT / "tests"))
        importlib.import_module("simulated").install()
    try:
        print((FIGURES | {"hardware": hardware})[name]())
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        raise


if __name__ == "__main__":
    sys.exit(one_check(sys.argv[1]) if sys.argv[1:] else main())

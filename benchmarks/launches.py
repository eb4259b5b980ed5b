"""How many operations Python starts in a pass, with and without graphs. Run: make bench.

It counts on the tests' simulated device, so it needs no GPU. The model has the depth of GPT-2
small, and is narrow: the counts do not depend on the width.
"""

import importlib
import itertools
import operator
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from measure import gpt2, table, with_graphs

import compolens as cl
from compolens.run.runner import Runner
from compolens.subnetworks.training import gates
from compolens.subnetworks.training.kernels import fused

sys.path.append(str(Path(__file__).parents[1] / "tests"))
simulated = importlib.import_module("simulated")
QUIET = {"progress": False}


def one_launch(gradient, weight, learned, step, out):
    """Stands for the fused update, which on a GPU is one kernel for each weight."""
    out.copy_(weight)


def counts():
    return simulated.launches.total(), simulated.waits.total()


def at_each_tick(seen):
    """Count whenever a progress bar moves. A callback would make each step wait."""
    return mock.patch("tqdm.auto.tqdm.update", side_effect=lambda: seen.append(counts()))


def mask_step(model, data, **options):
    seen, kernel = [], SimpleNamespace(update=one_launch, gated=lambda weight, *_: weight.clone())
    options |= {"loss": cl.losses.logit_diff, "steps": 20} | QUIET
    watched = at_each_tick(seen)
    with watched, mock.patch.object(fused, "kernel_for", return_value=kernel):
        cl.find_subnetwork(model, data, **options)
    return seen


def exact_pass(model, data):
    seen = []
    with at_each_tick(seen):
        cl.rank_units(model, data[:1], method="exact", weights="*.h.[0-3].*", **QUIET)
    return seen


def gradient_pass(model, data):
    seen, usual = [], Runner.passes
    with mock.patch.object(Runner, "passes", lambda *a: (seen.append(counts()), usual(*a))[1]):
        cl.rank_units(model, data * 3, granularity=["head", "neuron"], **QUIET)
    return seen


JOBS = {
    "A mask step on weights": mask_step,
    "A mask step on neurons": lambda *given: mask_step(*given, granularity="neuron"),
    "A pass of an exact ranking": exact_pass,
    "A batch of a ranking by gradients": gradient_pass,
}


def typical(seen):
    """The median operations and waits between two counts."""
    gaps = [map(operator.sub, later, earlier) for earlier, later in itertools.pairwise(seen)]
    return [f"{statistics.median(column):,.0f}" for column in zip(*gaps, strict=True)]


def main():
    simulated.install()
    gates.LARGE = 0  # as all weights of the real model are
    model = gpt2((12, 16, 4), vocab_size=100).to(device := torch.device("simulated"))
    data = [
        {"input_ids": ids, "counterfactual": other, "correct": ids[:, 0], "incorrect": ids[:, 1]}
        for ids, other in torch.randint(100, (4, 2, 4, 8)).to(device)
    ]
    rows = (
        (name, *typical(job(model, data)), *typical(with_graphs(job, model, data)))
        for name, job in JOBS.items()
    )
    columns = ("Pass", "Operations", "Waits", "With graphs: operations", "Waits")
    table("Operations that Python starts", columns, rows)


if __name__ == "__main__":
    main()

"""How often the path test's verdict is right, and how often false, on networks wired by hand."""

import sys
from collections import Counter
from pathlib import Path

import pandas
import torch

import compolens as cl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import wired

NOISE, RUNS, RUNS_AT_THE_MARGIN = 0.002, 10, 200


def tested(model, receivers, examples, seed, **options):
    ends = {"senders": wired.units(model, [wired.S]), "receivers": wired.units(model, receivers)}
    data = [wired.prompts(examples, seed=seed)]
    return cl.path_test(model, data, **ends, seed=seed, progress=False, **options)


def known_wirings():
    """Each run has its own noise in the weights, prompts and controls."""
    for name, (wires, receivers, truth) in wired.TRUTHS.items():
        models = (wired.network(wires, NOISE, seed) for seed in range(1, RUNS + 1))
        found = Counter(tested(m, receivers, 64, n).verdict for n, m in enumerate(models, 1))
        right = found.pop(truth, 0)
        undecided = found.pop("inconclusive", 0)
        yield name, truth, right, undecided, found.total()


def at_the_margin():
    """The margin is set to the true share, so any verdict but `inconclusive` is false."""
    wires = [wired.SENT, (wired.R, "a", "out", 1), (("mlp", 1), "a", "out", 4)]
    model = wired.network(wires, NOISE)
    share = tested(model, [wired.R], 20_000, 0, controls=2).to_frame()["share"][1]
    for examples in (32, 500):
        runs = range(1, RUNS_AT_THE_MARGIN + 1)
        verdicts = [tested(model, [wired.R], examples, n, margin=share, controls=2) for n in runs]
        yield examples, share, len(runs), sum(v.verdict != "inconclusive" for v in verdicts)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for rows, columns in (
        (known_wirings(), ["network", "truth", "right", "inconclusive", "false"]),
        (at_the_margin(), ["examples", "share", "runs", "false"]),
    ):
        print(pandas.DataFrame(rows, columns=columns).to_string(index=False), flush=True)

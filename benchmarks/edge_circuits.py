"""Learned circuits of edges beside the top of a ranking, on wordings that neither has seen.

Usage: python benchmarks/edge_circuits.py FOLDER [TASK ...]

FOLDER is as in edges.py, which also shows that the ranking is EAP-IG's. Every task has the default
settings. Those were chosen for IOI in GPT-2, without the test's templates and names.
"""

import sys
from functools import partial

import circuits
import torch
from edges import SHARES, ioi, measured, pretrained, words_in
from measure import table

import compolens as cl
from compolens.batch.batch import Batch
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.subnetworks.edges.runner import EdgeRunner

ENOUGH = 0.9
QUIET = {"progress": False}


def indirect_objects(folder, tokenizer, sizes):
    """The test has other templates and other names."""
    templates, names, *others = words_in(folder)
    names = [name for name in names if len(tokenizer.tokenize(f" {name}")) == 1]
    cut = 2 * len(names) // 3
    train, test = (templates[:53], names[:cut], *others), (templates[53:], names[cut:], *others)
    return ioi(train, sizes[0], 0), ioi(test, sizes[1], 1)


def years(_, tokenizer, sizes):
    """The test has other nouns and other verbs."""
    train = circuits.greater_than(sizes[0], 0, tokenizer, circuits.EVENTS[:5])
    test = circuits.greater_than(sizes[1], 1, tokenizer, circuits.EVENTS[5:], ("ran", "went on"))
    return [
        [dict(zip(b, row, strict=True)) for b in part for row in zip(*b.values(), strict=True)]
        for part in (train, test)
    ]


TASKS = {  # with the numbers of prompts to train and to test on
    "ioi": ("openai-community/gpt2", indirect_objects, (128, 64)),
    "greater-than": ("openai-community/gpt2", years, (128, 64)),
    "grouped-query": ("HuggingFaceTB/SmolLM2-135M-Instruct", indirect_objects, (32, 32)),
}


@torch.no_grad()
def fewest(model, ranking, test, curve):
    """The top edges that reach `ENOUGH`, in five steps between two points of the curve."""
    high = curve.query("faithfulness >= @ENOUGH").iloc[0]
    low = max(curve.query("units < @high.units")["units"], default=1)
    counts = [round(low * (high.units / low) ** (n / 5)) for n in range(1, 5)]
    host, metric = host_of(model), getattr(cl.metrics, ranking.settings["metric"])
    batches = [Batch(host, batch) for batch in Batches(test)]
    choices = [{g: m.flatten() for g, m in (~ranking.top(n)).masks.items()} for n in (0, *counts)]
    with frozen(host, 0), (runner := EdgeRunner(batches[0])).open():
        values = [torch.stack(runner.each(metric, batch, [{}, *choices])) for batch in batches]
    whole, empty, *kept = torch.cat(values, 1).mean(1).tolist()
    points = [(n, (value - empty) / (whole - empty)) for n, value in zip(counts, kept, strict=True)]
    return next(p for p in [*points, (high.units, high.faithfulness)] if p[1] >= ENOUGH)


def main(folder, *chosen):
    for task in chosen or TASKS:
        name, prompts, sizes = TASKS[task]
        model = pretrained(name)
        train, test = prompts(folder, model.tokenizer, sizes)
        how = {"granularity": "edge", "batch_size": 8} | QUIET
        jobs = {
            "ranking": partial(cl.rank_units, model, train, **how),
            "learned": partial(
                cl.find_subnetwork, model, train, density=SHARES[:-1], cache_gb=4, **how
            ),
        }
        rows = []
        for method, job in jobs.items():
            seconds, _, found = measured(job)
            found = found[0] if isinstance(found, list) else found
            result = cl.faithfulness(model, found, test, controls=1, **QUIET)
            curve = result.to_frame().query("order == 'absolute'")
            first = curve.query("faithfulness >= @ENOUGH").iloc[0]
            point = first.units, first.faithfulness
            point = fewest(model, found, test, curve) if method == "ranking" else point
            rows.append((method, seconds, result.cmd, *point, *curve["faithfulness"][:-1]))
        columns = ["Edges", "Seconds", "CMD", "Edges for 90%", "Their faithfulness"]
        table(f"{task}, {name}", [*columns, *map(str, curve["units"][:-1])], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

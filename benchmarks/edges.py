"""Ranking GPT-2's edges for IOI, and the faithfulness curve, beside EAP-IG and TransformerLens.

Usage: python benchmarks/edges.py FOLDER [PROMPTS] [JOB ...]

FOLDER has the `templates.json`, `names.json`, `places.json` and `objects.json` of MIB's IOI task.
EAP-IG is timed if `eap` can be imported, which needs TransformerLens 3. TransformerLens's own
ranking needs version 4. Each job has its own process. On a CPU, seconds are CPU time.
"""

import importlib.util
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import DEVICE, ON_GPU, in_own_process, now, peak_bytes, reset_peak, table

import compolens as cl

NAME, BOS, BATCH = "openai-community/gpt2", "<|endoftext|>", 16
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def words_in(folder):
    kinds = ("templates", "names", "places", "objects")
    return [json.loads((Path(folder) / f"{kind}.json").read_text()) for kind in kinds]


def ioi(lists, count, seed, early=False):
    """With `early`, twins differ in their first word too, so that next to nothing is shared."""
    draw, rows = random.Random(seed), []
    templates, names, places, objects = lists
    for _ in range(count):
        pair, template = draw.sample(names, 2), draw.choice(templates)
        words = {"name_A": pair[0], "name_B": pair[1]}
        words |= {"place": draw.choice(places), "object": draw.choice(objects)}
        giver, answer = draw.sample(pair, 2)
        starts = ("Well, ", "So, ") if early else (BOS, BOS)
        text, twin = (
            start + template.format(**words, name_C=name)
            for start, name in zip(starts, (giver, answer), strict=True)
        )
        rows.append(
            {
                "text": text,
                "counterfactual": twin,
                "correct": f" {answer}",
                "incorrect": f" {giver}",
            }
        )
    return rows


def measured(function):
    """Seconds, peak gigabytes with the model, and the result."""
    clock = now if ON_GPU else time.process_time
    reset_peak()
    start = clock()
    result = function()
    return clock() - start, peak_bytes() / 1e9, result


def pretrained(name=NAME):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model


def ours(train, test):
    model, options = pretrained(), {"batch_size": BATCH, "progress": False}
    cl.metrics.logit_diff(model, {key: [value] for key, value in train[0].items()})
    *cost, ranking = measured(lambda: cl.rank_units(model, train, granularity="edge", **options))
    edges = ranking.to_frame()
    scores = dict(zip(edges["source"] + "->" + edges["target"], edges["effect"], strict=True))
    if not test:
        return cost, scores, None, None
    *curve_cost, curve = measured(lambda: cl.faithfulness(model, ranking, test, **options))
    rows = curve.to_frame().query("order != 'random'")
    return cost, scores, curve_cost, rows["faithfulness"].tolist()


def eap_ig(train, test):
    from eap.attribute import attribute
    from eap.evaluate import evaluate_baseline, evaluate_graph
    from eap.graph import Graph
    from transformer_lens import HookedTransformer

    model = HookedTransformer.from_pretrained("gpt2", device=str(DEVICE)).requires_grad_(False)
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    graph = Graph.from_model(model)

    def batches(rows):
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            texts = [[r[key].removeprefix(BOS) for r in part] for key in ("text", "counterfactual")]
            answers = [
                [model.to_single_token(r[k]) for k in ("correct", "incorrect")] for r in part
            ]
            yield *texts, torch.tensor(answers, device=DEVICE)

    def margins(logits, _, lengths, answers):
        two = logits[range(len(logits)), lengths - 1].gather(1, answers)
        return two[:, 0] - two[:, 1]

    def rank():
        def loss(*given):  # MIB gives it one too, so that a positive score helps
            return -margins(*given).sum()

        attribute(model, graph, list(batches(train)), loss, "EAP-IG-inputs", ig_steps=5, quiet=True)

    def curves():
        def value(count, absolute):
            graph.apply_topn(count, absolute)
            return float(evaluate_graph(model, graph, data, margins, quiet=True).mean())

        data = list(batches(test))
        whole, empty = float(evaluate_baseline(model, data, margins).mean()), value(0, True)
        counts = [int(share * len(graph.edges)) for share in SHARES]
        return [(value(n, by) - empty) / (whole - empty) for by in (True, False) for n in counts]

    *cost, _ = measured(rank)
    scores = {name: float(edge.score) for name, edge in graph.edges.items()}
    *curve_cost, curve = measured(curves) if test else (None,)
    return cost, scores, curve_cost, curve


def lens(train, _):
    """Plain gradients, so one step where the others take five."""
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis import attribution_patching as tool

    model = TransformerBridge.boot_transformers(NAME, device=str(DEVICE)).eval()

    def rank():
        for row in train:
            own, twin = (
                model.to_tokens(row[k], prepend_bos=False) for k in ("text", "counterfactual")
            )
            good, bad = (model.to_single_token(row[k]) for k in ("correct", "incorrect"))
            margin = lambda x, good=good, bad=bad: x[0, -1, good] - x[0, -1, bad]  # noqa: E731
            tool.attribution_patch(model, own, twin, margin, tool.EdgeAttributionConfig("edge"))

    return measured(rank)[:2], None, None, None


def cmd(curve):
    gaps = abs(1 - np.array(curve[: len(SHARES)]))
    return float(np.diff(SHARES) @ (gaps[1:] + gaps[:-1]) / 2)


def main(folder, count="16", *chosen):
    count, peer = int(count), importlib.util.find_spec("eap")
    lists = words_in(folder)
    train, test, early = ioi(lists, count, 0), ioi(lists, count, 1), ioi(lists, count, 0, True)
    jobs = {"compolens": (ours, train, test), "compolens-early": (ours, early, None)}
    jobs["compolens-4x-prompts"] = (ours, ioi(lists, 4 * count, 0), None)
    if peer:
        jobs |= {"EAP-IG": (eap_ig, train, test), "EAP-IG-early": (eap_ig, early, None)}
    else:
        jobs["TransformerLens"] = (lens, train, None)
    found = {name: in_own_process(*job) for name, job in jobs.items() if name in (chosen or jobs)}
    rows = [
        (name, *cost, *(curve_cost or ("", "")), cmd(curve) if curve else "")
        for name, (cost, _, curve_cost, curve) in found.items()
    ]
    columns = ["Job", "Ranking, s", "Peak GB", "Curves, s", "Peak GB", "CMD"]
    table(f"The edges of GPT-2, on {count} prompts", columns, rows)
    if {"compolens", "EAP-IG"} <= found.keys():
        (_, own, _, curve), (_, theirs, _, other) = found["compolens"], found["EAP-IG"]
        a, b = (np.array([scores[edge] for edge in theirs]) for scores in (own, theirs))
        shared = len(set(np.argsort(-abs(a))[:324]) & set(np.argsort(-abs(b))[:324]))
        print(
            f"\nScores: correlation {np.corrcoef(a, b)[0, 1]:.6f}, {shared} of the top 324 shared,"
        )
        print(f"off by at most {abs(a - b).max():.1g} where the largest is {abs(b).max():.2g}.")
        print(f"Curves: off by at most {abs(np.subtract(curve, other)).max():.1g}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

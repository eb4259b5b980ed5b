"""Each call that touches only activations, as `call(model, share, **team)` on a language case.

`share` picks this process's batches. A call returns tables and tensors, to compare between models.
"""

import copy
import itertools

import pandas
import torch

import compolens as cl

from cases import output, tokens
from scrubbing import tagged

QUIET = {"progress": False}


def prompts(seed=0, count=3):
    return [
        {"input_ids": (ids := tokens(n, (6, 7))), "counterfactual": tokens(50 + n, (6, 7))}
        | {"correct": ids[:, 0], "incorrect": ids[:, 0] - 1}
        for n in range(seed, seed + count)
    ]


def blocks(model):
    ends = ("h.0", "h.1", "layers.0", "layers.1", "0.hook_resid_post", "1.hook_resid_post")
    return [site for site in cl.sites(model) if site.endswith(ends)]


def gradients(model, share, **team):
    ranking = cl.rank_units(
        model, share(prompts()), granularity=["head", "neuron"], **QUIET, **team
    )
    return [ranking.to_frame().sort_values(["kind", "layer", "unit"])["effect"].to_numpy()]


def solved(model, data):
    """With the answers that the model gives, so that it can do the task."""
    for batch in data:
        logits = output(model, batch["input_ids"])[:, -1].detach()
        batch |= {"correct": logits.argmax(1), "incorrect": logits.argmin(1)}
    return data


def curves(model, share, **team):
    data, options = solved(model, prompts(count=6)), QUIET | team
    ranking = cl.rank_units(model, share(data[:3]), method="exact", ablation="mean", **options)
    curve = cl.faithfulness(model, ranking, share(data[3:]), ablation="zero", controls=1, **options)
    layers = cl.rank_units(model, share(data[:3]), granularity="mlp", **options)
    return [result.to_frame() for result in (ranking, curve, layers)]


def patching(model, share, **team):
    found, top = [], cl.rank_units(model, share(prompts()), ablation="mean", **QUIET, **team).top(3)
    for block in (
        top.only(model),
        top.ablated(model, source=tokens(1)),
        top.with_ablation("zero").ablated(model),
    ):
        with block, torch.no_grad():
            found.append(output(model, tokens()))
    with cl.heads_at_mean(model, [tokens(2)], **QUIET), top.with_ablation("zero").only(model):
        found.append(output(model, tokens()).detach())
        with cl.unmasked(model):
            return [*found, output(model, tokens()).detach()]


def structure(model, share, **team):
    a, b = (share(solved(model, prompts(9 * n))) for n in range(2))
    subroutines = {"a": cl.Subroutine(a, a, b), "b": cl.Subroutine(b, b, a)}
    test = cl.structural_test(model, subroutines, method="attribution", **QUIET, **team)
    return [test.to_frame()]


def masks(model, share, **team):
    found, options = [], {"loss": cl.losses.logit_diff, "steps": 2, "density": 0.5} | QUIET | team
    for how in (
        {"granularity": "head"},
        {"granularity": "neuron"},
        {"granularity": "head", "ablation": "counterfactual"},
    ):
        # Each step sees all the batches, however they are shared.
        subnet = cl.find_subnetwork(model, share(prompts()), accumulate=3, **options, **how)
        found += [subnet.history, subnet.units()]
    return found


def erasing(model, share, **team):
    data, sites = share(tagged(5)), blocks(model)
    scrubber = cl.fit_scrubber(model, data, sites=sites, **QUIET, **team)
    pairs = {"test": share([(tokens(seed), tokens(seed + 9)) for seed in range(3)])}
    options = {"score": cl.accuracy.minimal_pairs, "controls": 1} | QUIET | team
    test = cl.causal_test(model, pairs, scrubbers=scrubber, **options)
    with scrubber.applied(model), torch.no_grad():
        return [test.to_frame(), output(model, tokens())]


def explaining(model, share, **team):
    ids, site = tokens(0, (24, 7)), blocks(model)[0]
    concepts = cl.Concepts.from_masks({f"c{n}": ids % 3 == n for n in range(3)})
    data = [{"input_ids": ids[rows], "rows": rows} for rows in torch.arange(24).split(8)]
    options = {"units": [0, 1], "top_fraction": 0.3, "index": lambda batch: batch["rows"]}
    found = cl.explain_neurons(model, share(data), concepts, site=site, **options, **QUIET, **team)
    return [found.to_frame()["iou"].to_numpy()]


def reading(model, share, **team):
    first, last = blocks(model)
    with cl.edited(model, sites=first, edit=lambda x, _: 2 * x):
        return [cl.read_activations(model, [tokens()], sites=last, **QUIET)[last]]


def factors():
    return [
        {"input_ids": [1, 10 + n, 3 + a, 5 + b], "a": a, "b": b, "n": n, "answer": 2 * a + b}
        for n, a, b in itertools.product(range(6), (0, 1), (0, 1))
    ]


def composing(model, share, **team):
    test = cl.composition_test(model, factors(), factors=["a", "b"], groups="n", **QUIET)
    return [test.to_frame()]


def other_passes(model, share, **team):
    """Generation, and the states before the unembedding."""

    def score(model, batch):
        odd = {"input_ids": batch["input_ids"][:4, None].expand(-1, 4, -1), "odd": torch.arange(4)}
        odd["input_ids"] = (odd["input_ids"] + torch.arange(4)[:, None]) % 40 + 2
        labels = batch["input_ids"].where(torch.arange(7) > 3, -100)
        labels[:, -1] = 1
        cl.accuracy.exact_match(
            model, {"input_ids": labels.where(labels > 0, 5), "labels": labels}, beams=2
        )
        return cl.losses.odd_one_out(model, (odd["input_ids"], odd["odd"])).expand(6)

    options = {"metric": score, "ablation": "zero", "method": "exact", "weights": "*.1.*"}
    return [cl.rank_units(model, share(prompts()), **options, **QUIET, **team).to_frame()]


CALLS = [gradients, patching, masks, erasing, explaining, reading, composing]
SLOW = [curves, structure, other_passes]


def assert_equal(ours, theirs, label, tolerance=1e-4):
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, pandas.DataFrame):
            pandas.testing.assert_frame_equal(a, b, atol=tolerance, rtol=tolerance, obj=str(label))
        else:
            torch.testing.assert_close(
                copy.copy(a),
                copy.copy(b),
                atol=tolerance,
                rtol=tolerance,
                msg=lambda text: f"{label}: {text}",
            )

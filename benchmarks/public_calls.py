"""Each public call's time on Pythia-14M, over that of the plain passes that its method needs.

A plain pass runs all prompts through the blocks, without hooks or logits. Its backward pass
reaches the first block, and takes no matrix's gradient. Times are CPU seconds on one thread.

The passes that are needed follow from the method and its default controls, not from our code. A
read ends at its site, a changed pass starts after its first change, and a change at the last token
needs only that token. Tokens that prompts have in common count for each, and statistics are free.
"""

import argparse
import time
import warnings
from functools import partial

import measure
import nnsight
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import main_output
from compolens.hosts.adapters.detect import host_of
from compolens.tasks import copulas

NAME, QUIET = "EleutherAI/pythia-14m", {"progress": False}
SIZES = {"small": (16, ""), "large": (48, "It was a long and quiet day in the old town. ")}
TABLE = copulas.table(64, 0)
NEEDED = ("rank_units", "fit_scrubber", "fit_task_vectors", "explain_neurons")  # by later calls
BLOCKS, HEADS = 6, 4


def after(block):
    """The share of a pass that follows a block."""
    return (BLOCKS - 1 - block) / BLOCKS


EACH_BLOCK = sum(map(after, range(BLOCKS)))


def hugging_face():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return model


HOSTS = {  # how to load the model, and its blocks' outputs
    "TransformerLens": (partial(TransformerBridge.boot_transformers, NAME), "blocks.{}.hook_out"),
    "nnsight": (
        partial(nnsight.LanguageModel, NAME, dtype=torch.float32, dispatch=True),
        "gpt_neox.layers.{}",
    ),
    "Hugging Face": (hugging_face, "gpt_neox.layers.{}"),
}


def prompts(model, subroutine, nouns, opening):
    """Four for each noun."""
    encode = host_of(model).encode
    rows = copulas.examples(subroutine, 4, 0, lambda text: len(encode(text)), for_last_token=True)
    longer = ("text", "counterfactual")
    return [row | {key: opening + row[key] for key in longer} for row in rows[: 4 * nouns]]


def plain_passes(model, batches):
    """The seconds of a forward pass, and of one with its backward pass."""
    host = host_of(model)
    inputs = [Batch(host, batch).inputs for batch in batches]
    norm = next(p for p in host.module.requires_grad_(False).parameters() if p.ndim == 1)

    def run():
        for own in inputs:
            states = main_output(host.final_states(own))
            if states.requires_grad:
                states.sum().backward()

    forward = min(seconds(run) for _ in range(3))
    norm.requires_grad_()
    return forward, min(seconds(run) for _ in range(3))


def calls(model, site, rows, other_rows):
    """Each call's name, its forward passes, those with a backward pass, and the call."""
    host, count, middle, every = host_of(model), len(rows), site.format(3), site.format("?")
    batches = [
        {key: [row[key] for row in rows[start : start + 32]] for key in rows[0]}
        for start in range(0, count, 32)
    ]
    tokens = [Batch(host, {"text": batch["text"]}).tokens for batch in batches]
    tokens = [{key: own[key] for key in ("input_ids", "attention_mask")} for own in tokens]
    yield plain_passes(model, tokens)
    last = count / sum(own["input_ids"].numel() for own in tokens)  # one token's share of a pass

    def on(function, data=batches, **options):
        return partial(function, model, data, **options, **QUIET)

    def inside(*blocks):
        with torch.no_grad(), blocks[0](), blocks[-1]():
            return [cl.metrics.logit_diff(model, batch) for batch in batches]

    early, late = (cl.Subnetwork.from_heads(model, [head]) for head in [(1, 1), (4, 2)])
    doubled = partial(cl.edited, model, sites=middle, edit=lambda x, _: 2 * x)
    yield "read_activations", 1, 0, on(cl.read_activations, tokens[:1] * len(tokens), sites=every)
    yield "read_codes", 1 - after(3), 0, on(cl.read_codes, site=middle, position=-1)
    yield "edited, only", 1, 0, partial(inside, doubled, partial(late.only, model))
    yield "heads_at_mean", 2, 0, partial(inside, on(cl.heads_at_mean), partial(late.only, model))

    ranking = yield "rank_units", 1, 3, on(cl.rank_units)
    yield "rank_units, exact", 2 + HEADS * EACH_BLOCK, 0, on(cl.rank_units, method="exact")
    options = {"granularity": "residual", "positions": -1}
    yield "rank_units, layers", 2 + EACH_BLOCK * last, 0, on(cl.rank_units, **options)
    yield "rank_units, edges", 2, 5, on(cl.rank_units, granularity="edge")
    # Five orders at 1, 2, 4 and 12 heads, and no head at all.
    yield (
        "faithfulness",
        2 + 21 * after(0),
        0,
        partial(cl.faithfulness, model, ranking, other_rows, **QUIET),
    )
    # The senders and five controls up to the receivers, and twelve runs on from there.
    passes = 2 + after(1) + 5 * (after(1) - after(4)) + 12 * after(4)
    yield "path_test", passes, 0, on(cl.path_test, senders=early, receivers=late)
    for unit, gradients in (
        ("weight", 4),
        ("neuron", 0),
    ):  # a matrix's costs as much as its product
        options = {"steps": 4 * len(batches), "density": 0.5, "granularity": unit}
        options["loss"] = cl.losses.logit_diff
        yield f"find_subnetwork, {unit}s", gradients, 4, on(cl.find_subnetwork, **options)
    split = partial(cl.Subroutine.split, groups="noun", shares=(0.25, 0.25, 0.5))
    both = {"number": split(rows), "tense": split(other_rows)}
    # Prompts and twins, then 27 states on the test data and 16 on half as much validation data.
    passes = 4 + 35 * last, 2.5 * last
    yield "structural_test, ranked", *passes, on(cl.structural_test, both, method="attribution")
    options = {"steps": 16 * len(both["tense"].train), "density": 0.5, "seeds": 1, "retry": False}
    yield "structural_test, learned", 10 + 8, 8, on(cl.structural_test, both, **options)
    options = {"factors": copulas.SUBROUTINES, "groups": "noun"}
    opening = rows[0]["text"].rpartition(". ")[0]
    table = [row | {"text": f"{opening}. " * bool(opening) + row["text"]} for row in TABLE[:count]]
    yield (
        "composition_test",
        1 + 6 * EACH_BLOCK * last,
        0,
        on(cl.composition_test, table, **options),
    )

    labelled = [own | {"tags": own["input_ids"] % 3} for own in tokens]
    scrubber = yield "fit_scrubber", 2, 0, on(cl.fit_scrubber, labelled, sites=every)
    options = {"scrubbers": scrubber, "score": cl.accuracy.logit_diff}
    # Intact, the swap's source, and six edits: erased, three random, swapped and at the mean.
    yield "causal_test", 2 + 6 * after(0), 0, on(cl.causal_test, {"test": batches}, **options)
    yield "layer_sweep", 2 + 6 * EACH_BLOCK, 0, on(cl.layer_sweep, {"test": batches}, **options)

    codes = torch.arange(count)[:, None] % 15 + 1 >> torch.arange(4) & 1
    seen = codes.where(codes.cumsum(1) <= 2, 0)
    if site.startswith("blocks"):  # the others have no site for attention
        yield "probe_attention", 1, 0, on(cl.probe_attention, true_codes=codes)
    options = {"true_codes": seen, "site": middle}
    vectors = yield "fit_task_vectors", 1 - after(3), 0, on(cl.fit_task_vectors, **options)
    options = {"vectors": vectors, "true_codes": codes[codes.sum(1) > 2].repeat(9, 1)[:count]}
    options["score"] = cl.accuracy.logit_diff
    yield "task_vector_test", 1 + 8 * after(3) * last, 0, on(cl.task_vector_test, **options)

    concepts = cl.Concepts.from_sets(row["text"].split()[-8:] for row in rows)
    on_concepts = partial(lambda f, **options: f(model, batches, concepts, **options, **QUIET))
    options = {"site": middle, "pool": "mean", "top_fraction": 0.2, "length": 1}
    found = yield (
        "explain_neurons",
        1 - after(3),
        0,
        partial(on_concepts, cl.explain_neurons, **options),
    )
    options = {"explanations": found, "concept": str(found.to_frame()["formula"].mode()[0])}
    options["score"] = cl.accuracy.logit_diff
    yield "concept_test", 1 + 6 * after(3), 0, partial(on_concepts, cl.concept_test, **options)


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def ratios(model, site, size, only):
    """For each call, its passes, its seconds and their ratio."""
    steps = calls(model, site, *(prompts(model, name, *size) for name in ("number", "tense")))
    (forward, backward), found, result = next(steps), {}, None
    while True:
        try:
            name, forwards, backwards, call = steps.send(result)
        except StopIteration:
            return found
        if only in name or name in NEEDED:
            start, result = time.process_time(), call()
            taken = time.process_time() - start
            ratio = taken / (forwards * forward + backwards * backward)
            found[name] = f"{ratio:.1f}x ({taken:.2f} s, {forwards:.2g} + {backwards:.2g} passes)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of a call's name")
    only, columns = parser.parse_args().only, {}
    warnings.simplefilter("ignore")  # so small a model fails at the task
    torch.set_num_threads(1)
    for library, (load, site) in HOSTS.items():
        model = load()
        if not columns:
            ratios(model, site, SIZES["small"], only)  # for the imports
        for label, size in SIZES.items():
            columns[f"{library}, {label}"] = ratios(model, site, size, only)
    names = [name for name in next(iter(columns.values())) if only in name]
    rows = ([name, *(column.get(name, "") for column in columns.values())] for name in names)
    measure.table("Public calls, with passes forward + forward and back", ["Call", *columns], rows)

"""What is read and what a change does, against plain hooks on one example at a time."""

import numpy as np
import pytest
import torch
import transformers

import compolens as cl
from compolens.composition.bench import Bench
from compolens.composition.choices import Choice
from compolens.core.data.examples import examples_of
from compolens.core.data.padding import padded_tokens
from compolens.hosts.adapters.detect import host_of
from compolens.run.shortcuts.budget import Budget

import cases
from checks import untouched

MASK, ANSWERS = 1, [0, 2, 1]


def ragged(lengths=(7, 4, 6, 3, 7)):
    return [cases.tokens(n, (length,)) for n, length in enumerate(lengths)]


def padded(inputs, side="right"):
    return examples_of(padded_tokens([x.tolist() for x in inputs], 0, side))


def by_hand(model, x, site, place, change, read):
    """The vector at `place`, and what is `read` from the output once `change` is added there."""
    seen = []

    def hook(_, __, output):
        values = (output[0] if isinstance(output, tuple) else output).clone()
        if values.ndim == 4:
            seen.append(values[0].mean((1, 2)))
            values += change[:, None, None]
        elif values.ndim == 2:
            seen.append(values[0].clone())
            values += change
        else:
            seen.append(values[0][place].reshape(-1, len(change)).mean(0))
            values[0][place] += change
        return (values, *output[1:]) if isinstance(output, tuple) else values

    if site.startswith("input of "):
        modules = cases.module_of(model).named_modules()
        head = [m for path, m in modules if site[9:] == path.replace("._original_component", "")][
            -1
        ]
        handle = head.register_forward_pre_hook(lambda *call: hook(*call, call[1][0]))
    else:
        handle = host_of(model).sites()[site].register_forward_hook(hook)
    with handle, torch.no_grad():
        scores = read(cases.output(model, x[None])[0])
    return seen[0], scores


def compare(model, rows, inputs, places, read, answers=ANSWERS, where=None, **options):
    host = host_of(model)
    choice = Choice.of(host, answers, rows[0], None, None)
    with untouched(model), torch.no_grad():
        bench = Bench(choice, rows, options.get("sites"), options.get("positions"), 8, Budget.of(1))
        with bench.runner.open():
            ((_, batch),) = bench.batches(np.arange(len(rows)))
            vectors, intact = bench.read(batch)
            changes = {site: cases.noise(*x.shape)() for site, x in vectors.items()}
            with bench.moving(batch, intact) as moved:
                scores = {site: moved(site, change) for site, change in changes.items()}
    assert where in (None, bench.where)
    for site, change in changes.items():
        assert not torch.allclose(scores[site], intact, atol=1e-3)
        for n, (x, place) in enumerate(zip(inputs, places, strict=True)):
            place = -1 if options and site in bench.at_output else place
            vector, expected = by_hand(model, x, site, place, change[n], read(n))
            torch.testing.assert_close(vectors[site][n], vector, atol=1e-4, rtol=1e-4)
            ours = scores[site][n] - scores[site][n, 0]
            torch.testing.assert_close(ours, expected - expected[0], atol=2e-4, rtol=1e-3)
    return bench


@pytest.mark.parametrize("name", cases.params(n for n in cases.CASES if "bert" not in n))
def test_a_change_is_made_where_the_answer_is_read(name):
    case = cases.CASES[name]
    if case.batch is cases.tokens:
        inputs, key, place = ragged(), "input_ids", -1
    else:
        inputs, key, place = list(case.batch()), "input", 0 if "vit" in name else ...
    rows = padded(inputs) if key == "input_ids" else [{key: x} for x in inputs]

    def read(_):
        return lambda logits: (logits[-1] if logits.ndim == 2 else logits)[ANSWERS]

    bench = compare(case.build(), rows, inputs, [place] * len(rows), read)
    assert len(bench.taps) == (4 if "resnet" in name else 2)
    if name.startswith(("hf", "nnsight", "bridge-gpt2", "bridge-llama")):
        assert bench._kept_keys.on


@pytest.mark.parametrize("kind", ["gpt_neox", "bloom", "mistral", "opt", "mamba"])
def test_kept_keys_serve_other_architectures_or_are_not_used(kind):
    options = {"mistral": {"sliding_window": 3, "num_key_value_heads": 2}}.get(kind, {})
    model, inputs = cases.transformer(kind, **options), ragged()
    rows = padded(inputs)
    compare(model, rows, inputs, [-1] * 5, lambda _: lambda logits: logits[-1, ANSWERS])


def test_the_hooks_that_transformers_leaves_behind_do_not_cost_the_shortcut():
    model, inputs = cases.transformer(), ragged()
    model(cases.tokens(), output_hidden_states=True)
    read = lambda _: lambda logits: logits[-1, ANSWERS]  # noqa: E731
    assert compare(model, padded(inputs), inputs, [-1] * 5, read)._kept_keys.on


def test_the_users_own_hook_sees_whole_prompts():
    model, inputs = cases.transformer(), ragged((6,) * 4)

    def third_token(_, __, x):
        return x + (torch.arange(x.shape[1]) == 2)[:, None] * x.flip(-1)

    model.transformer.h[1].ln_1.register_forward_hook(third_token)
    rows = padded(inputs)
    bench = compare(model, rows, inputs, [-1] * 4, lambda _: lambda logits: logits[-1, ANSWERS])
    assert not bench._kept_keys.on


@pytest.mark.parametrize(("positions", "place"), [(1, 1), (slice(-2, None), slice(-2, None))])
def test_chosen_positions_count_each_prompts_own_tokens(positions, place):
    inputs = ragged()
    rows = padded(inputs, "left")

    def read(_):
        return lambda logits: logits[-1, ANSWERS]

    compare(cases.transformer(), rows, inputs, [place] * 5, read, positions=positions)


@pytest.mark.parametrize("build", [cases.transformer, cases.bridge])
def test_a_masked_model_is_changed_at_its_mask(build):
    model, places = build("bert", mask_token_id=MASK), [2, 1, 4, 0, 6]
    inputs = [x.index_fill(0, torch.tensor(p), MASK) for x, p in zip(ragged(), places, strict=True)]
    rows = padded(inputs)
    compare(model, rows, inputs, places, lambda n: lambda logits: logits[places[n], ANSWERS])


@pytest.mark.parametrize(("kind", "place", "where"), [("bert", 0, "first"), ("gpt2", -1, "last")])
def test_a_classifier_is_changed_at_the_token_that_its_head_reads(kind, place, where):
    config, inputs = cases.transformer(kind, num_labels=3).config, ragged()
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    rows = padded(inputs)
    compare(model, rows, inputs, [place] * 5, lambda _: lambda x: x[ANSWERS], where=where)


def test_a_vit_that_pools_is_changed_at_all_its_tokens():
    model, inputs = cases.vision_transformer(), list(cases.noise(3, 3, 32, 32)())
    model.global_pool = "avg"
    rows = [{"images": x} for x in inputs]
    compare(model, rows, inputs, [...] * 3, lambda _: lambda x: x[ANSWERS], where="all")


def test_answers_of_several_tokens_are_scored_whole():
    texts, answers = ["the red cat", "a cat", "the cat a"], [" red cat", " a red", " the"]
    tokenizer = cases.small_tokenizer(texts + answers)
    model = cases.transformer(vocab_size=len(tokenizer))
    model.tokenizer, site = tokenizer, "transformer.h.0"
    rows = [{"text": text} for text in texts]
    choice = Choice.of(host_of(model), answers, rows[0], None, None)
    bench, change = Bench(choice, rows, site, None, 8, Budget.of(1)), torch.randn(3, 16)
    ((_, batch),) = bench.batches(np.arange(3))
    with bench.runner.open(), bench.moving(batch, bench.read(batch)[1]) as moved:
        scores = moved(site, change)
    for n, text in enumerate(texts):
        for a, answer in enumerate(answers):
            ids, end = tokenizer(text + answer, return_tensors="pt").input_ids[0], len(text.split())

            def read(logits, ids=ids, end=end):
                return logits.log_softmax(-1)[range(end - 1, len(ids) - 1), ids[end:]].sum()

            expected = by_hand(model, ids, site, end - 1, change[n], read)[1]
            torch.testing.assert_close(scores[n, a], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [cases.t5, cases.t5_bridge])
def test_an_encoder_decoder_is_tested_in_its_decoder(build):
    rows = [
        {"input_ids": cases.tokens(n, (4 + n % 3,)), "a": n % 2, "b": n // 2 % 2, "answer": n % 4}
        for n in range(24)
    ]
    result = cl.composition_test(build(), rows, factors=["a", "b"], progress=False)
    assert ["decoder" in site for site in result.to_frame()["site"]] == [True] * 3
    assert result.verdict == "inconclusive"


def test_a_regions_tokens_are_read_and_changed():
    prompts = [{"who": "the red cat", "end": " is"}, {"who": "a cat", "end": " is here now"}]
    tokenizer = cases.small_tokenizer(["".join(prompt.values()) for prompt in prompts])
    model = cases.transformer(vocab_size=len(tokenizer))
    model.tokenizer = tokenizer
    inputs = [tokenizer("".join(p.values()), return_tensors="pt").input_ids[0] for p in prompts]
    rows, places = [{"text": prompt} for prompt in prompts], [slice(3, 4), slice(2, 5)]

    def read(_):
        return lambda logits: logits[-1, ANSWERS]

    compare(model, rows, inputs, places, read, positions="end")
    assert compare(model, rows, inputs, [-1, -1], read)._kept_keys.on

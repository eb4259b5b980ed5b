"""Answers of several tokens, sets of answers and sentence pairs, against the model's own output."""

import gzip
import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import compolens as cl

from cases import small_tokenizer, transformer
from checks import assert_same

PROMPTS = ["the dog", "the old dogs near the wall", "a dog near"]


@pytest.fixture(scope="module")
def model():
    tokenizer = small_tokenizer([*PROMPTS, " has have hasn haven't is are"])
    built = transformer(vocab_size=len(tokenizer))
    built.tokenizer = tokenizer
    return built


def log_probability(model, prompt, answers):
    totals = []
    for answer in [answers] if isinstance(answers, str) else answers:
        start, rest = (model.tokenizer(text)["input_ids"] for text in (prompt, answer))
        logits = model(torch.tensor([start + rest])).logits[0, len(start) - 1 : -1]
        totals.append(-F.cross_entropy(logits, torch.tensor(rest), reduction="sum"))
    return torch.stack(totals).logsumexp(0)


@pytest.mark.parametrize(
    ("correct", "incorrect"),
    [
        ([" has", " have", " is"], [" have", " has", " are"]),
        ([" hasn't", " have", " is near the"], [" haven't", " hasn't", " is near a"]),
        ([[" has", " is"], [" are"], " is"], [[" have", " are"], [" is", " has", " dog"], " are"]),
        ([[" hasn't", " is"], " are", " is"], [[" haven't", " are old"], [" is"], " are"]),
    ],
)
def test_metrics_are_made_of_the_answers_probabilities(model, correct, incorrect):
    good, bad = (
        torch.stack([log_probability(model, *row) for row in zip(PROMPTS, side, strict=True)])
        for side in (correct, incorrect)
    )
    left = dict(model.tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt"))
    for inputs in (PROMPTS, left):
        batch = inputs, correct, incorrect
        assert_same(cl.metrics.logit_diff(model, batch), good - bad)
        assert_same(cl.metrics.prob_diff(model, batch), good.exp() - bad.exp())
        assert_same(cl.losses.logit_diff(model, batch), F.softplus(bad - good).mean())
        assert torch.equal(cl.accuracy.logit_diff(model, batch), (good > bad).float())


def test_an_answer_that_goes_on_from_another_is_not_counted_twice(model):
    both, short = ((PROMPTS[:1], [own], [" are"]) for own in ([" is", " is old"], [" is"]))
    assert_same(cl.metrics.prob_diff(model, both), cl.metrics.prob_diff(model, short))


def test_a_hook_on_the_logits_sees_them_all_and_is_obeyed(model):
    batch = PROMPTS, [" is"] * 3, [" are"] * 3
    plain = cl.metrics.logit_diff(model, batch)
    with model.lm_head.register_forward_hook(
        lambda _, __, logits: logits / logits.std(-1, keepdim=True)
    ):
        ids = model.tokenizer(PROMPTS[0], return_tensors="pt")["input_ids"]
        good, bad = (model.tokenizer(word)["input_ids"][0] for word in (" is", " are"))
        logits, hooked = model(ids).logits[0, -1], cl.metrics.logit_diff(model, batch)
    assert_same(hooked[0], logits[good] - logits[bad])
    assert not torch.allclose(hooked, plain)


def test_the_loss_on_minimal_pairs_is_that_of_the_sentences_probabilities(model):
    batch = {
        "sentence_good": ["the dog is", "a dog near"],
        "sentence_bad": ["the dog are", "a near"],
    }
    good, bad = (
        torch.stack([log_probability(model, "<s>", s) for s in side]) for side in batch.values()
    )
    loss, weight = cl.losses.minimal_pairs(model, batch), model.transformer.h[0].mlp.c_fc.weight
    expected = F.softplus(bad - good).mean()
    assert_same(loss, expected)
    assert_same(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight))


def test_read_blimp_keeps_the_prefix_and_the_words_where_all_pairs_have_them(tmp_path):
    whole = {"sentence_good": "Dogs haven't won.", "sentence_bad": "Dogs hasn't won."}
    words = {"one_prefix_word_good": "haven't", "one_prefix_word_bad": "hasn't"}
    rows = [whole | words | {"one_prefix_prefix": "Dogs"}] * 3 + [whole]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = cl.read_blimp(tmp_path / "a.jsonl", batch_size=2)
    assert [first[k][0] for k in ("text", "correct", "incorrect")] == [
        "Dogs",
        " haven't",
        " hasn't",
    ]
    assert list(second) == ["sentence_good", "sentence_bad", "UID"]


def test_blimps_own_prefixes_and_words_spell_its_sentences():
    if not (folder := Path(os.environ.get("COMPOLENS_TEST_DATA", "")) / "blimp").is_dir():
        pytest.skip("needs COMPOLENS_TEST_DATA")
    for file in folder.glob("*.jsonl.gz"):
        (batch,) = cl.read_blimp(file, batch_size=1000)
        with gzip.open(file, "rt") as lines:
            assert ("text" in batch) == json.loads(next(lines))["one_prefix_method"]
        for key, side in (("correct", "sentence_good"), ("incorrect", "sentence_bad")):
            starts = map(str.__add__, batch.get("text", ()), batch.get(key, ()))
            assert all(map(str.startswith, batch[side], starts)), file.name

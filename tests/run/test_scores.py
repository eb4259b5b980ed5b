import gzip
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import main_output
from compolens.hosts.adapters.detect import host_of
from compolens.run.scores.generation import generate

from cases import output, tokens, transformer
from scrubbing import SEQUENCE_TO_SEQUENCE

GOOD = ["The dogs are barking.", "She likes herself.", "These books were sold today."]
BAD = ["The dogs is barking.", "She likes themselves.", "These book were sold today."]


def pretrained(kind, name):
    model = getattr(transformers, f"AutoModelFor{kind}LM").from_pretrained(name)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def test_minimal_pairs_compare_total_log_probabilities(language):
    model, good, bad = language.build(), tokens(0, (16, 5)), tokens(1, (16, 5))
    good[:, 0] = bad[:, 0] = 1  # the start token
    total = [
        output(model, x)[:, :-1].log_softmax(-1).gather(2, x[:, 1:, None]).sum((1, 2))
        for x in (good, bad)
    ]
    padded = {
        "input_ids": F.pad(bad, (2, 1), value=9),
        "attention_mask": F.pad(torch.ones_like(bad), (2, 1)),
    }
    assert torch.equal(
        cl.accuracy.minimal_pairs(model, (good, padded)), (total[0] > total[1]).float()
    )
    assert set(cl.accuracy.minimal_pairs(model, (good, good)).tolist()) == {0.5}


def test_one_pass_says_what_greedy_generation_would(language):
    model, ids = language.build(), tokens(0, (4, 4))
    for _ in range(3):
        ids = torch.cat([ids, output(model, ids)[:, -1:].argmax(-1)], 1)
    rows = generate(
        Batch(host_of(model), F.pad(ids[:, :4], (0, 2))),
        F.pad(torch.ones(4, 4).bool(), (0, 2)),
        limit=3,
        beams=1,
        end=0,
    )
    assert all(
        row == wanted[: len(row)] for row, wanted in zip(rows, ids[:, 4:].tolist(), strict=True)
    )
    ids[1, -1] = (ids[1, -1] + 1) % 50
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(7) < 4, -100)}
    assert cl.accuracy.exact_match(model, batch).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize(("build", "encoder", "decoder"), SEQUENCE_TO_SEQUENCE)
def test_exact_match_on_an_encoder_decoder(build, encoder, decoder):
    model, ids = build(), tokens(0, (3, 5))
    host, mask = host_of(model), torch.ones_like(ids)
    labels = torch.tensor(generate(Batch(host, ids), mask != 0, limit=4, beams=1, end=49))
    batch = {"input_ids": F.pad(ids, (0, 2), value=7), "attention_mask": F.pad(mask, (0, 2))}
    assert torch.equal(
        main_output(Batch(host, batch | {"labels": labels}).run()).argmax(-1), labels
    )
    labels[0, 2] += 1
    assert cl.accuracy.exact_match(model, batch | {"labels": labels}).tolist() == [0, 1, 1]


@pytest.mark.pretrained
def test_t5_translates_with_and_without_beams():
    model, tokenizer = pretrained("Seq2Seq", "google-t5/t5-small")
    texts = [
        f"translate English to German: {s}"
        for s in ("The house is small.", "Thank you very much, sir.")
    ]
    targets = ["Das Haus ist klein.", "Das Haus ist klein, und der Garten auch."]
    encoded = tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")
    for beams in (1, 3):
        score = partial(cl.accuracy.exact_match, model, tokenizer=tokenizer, beams=beams)
        assert score((texts, targets)).tolist() == score(encoded).tolist() == [1, 0]
    pair = {
        "text": texts[:1],
        "sentence_good": targets[:1],
        "sentence_bad": ["Das Haus sind klein."],
    }
    assert cl.accuracy.minimal_pairs(model, pair, tokenizer=tokenizer).tolist() == [1]


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("kind", "name"),
    [("Causal", "distilbert/distilgpt2"), ("Masked", "distilbert/distilbert-base-uncased")],
)
def test_real_models_prefer_grammatical_sentences(kind, name):
    model, tokenizer = pretrained(kind, name)
    score = partial(cl.accuracy.minimal_pairs, model, tokenizer=tokenizer)
    assert score((GOOD + BAD, BAD + GOOD)).tolist() == [1, 1, 1, 0, 0, 0]
    if kind == "Causal":
        batch = {"text": ["1, 2, 3, 4, 5,", "Monday, Tuesday,"], "target": ["6", "Friday"]}
        assert cl.accuracy.exact_match(model, batch, tokenizer=tokenizer, stop=",").tolist() == [
            1,
            0,
        ]


def test_an_option_for_text_is_refused_for_tokens():
    model, ids = transformer(), tokens()
    for name in ("tokenizer", "stop"):
        with pytest.raises(ValueError, match=f"{name}= has no effect"):
            cl.accuracy.exact_match(model, {"input_ids": ids, "labels": ids}, **{name: "."})
    with pytest.raises(ValueError, match="stop must be some text"):
        cl.accuracy.exact_match(model, (GOOD, BAD), stop="")
    with pytest.raises(ValueError, match="leave out tokenizer="):
        cl.accuracy.minimal_pairs(model, (ids, ids), tokenizer=object())


def test_blimp_files_load_as_they_are(tmp_path):
    lines = [
        json.dumps({"sentence_good": g, "sentence_bad": b, "UID": "x", "pairID": "0"})
        for g, b in zip(GOOD, BAD, strict=True)
    ]
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    )
    first, second = cl.read_blimp(tmp_path, batch_size=2)
    assert (first["sentence_good"], second) == (
        GOOD[:2],
        {"sentence_good": GOOD[2:], "sentence_bad": BAD[2:], "UID": ["x"]},
    )
    for broken in ("{", '{"sentence_good": "a"}'):
        (tmp_path / "b.jsonl").write_text(f"{lines[0]}\n{broken}")
        with pytest.raises(ValueError, match=r"b\.jsonl, line 2"):
            cl.read_blimp(tmp_path)

"""The pages on scrubbers and on the tests with a verdict."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import compolens as cl

import cases
from docs.pages.shared import TEXTS, heads, labelled, lens


def causal_test():
    model = cases.t5(vocab_size=400)
    model.save_pretrained("run/1000")
    model.save_pretrained("run/2000")
    rows = torch.randint(2, 10, (3, 200, 6))  # enough different ones to verify an erasure
    data = [{"input_ids": ids, "labels": ids, "tags": ids % 2} for ids in rows]
    ids = data[0]["input_ids"][:4, :2].contiguous()
    batches = [{"input_ids": ids, "labels": ids}]
    eraser = cl.fit_scrubber(model, data, sites="encoder.block.0")
    made = yield {
        "model": model,
        "mask_data": batches,
        "splits": {"generalization": batches},
        "scrubbers": {"number": eraser},
        "score": cl.accuracy.exact_match,
        "loss": cl.losses.next_token,
        "AutoModelForSeq2SeqLM": transformers.AutoModelForSeq2SeqLM,
    }
    assert made["sweep"].at(2000).verdict == "inconclusive"  # of an untrained model


def in_context():
    codes = (torch.arange(1, 16)[:, None] >> torch.arange(4) & 1).repeat(2, 1)
    made = yield {"gpt": lens(), "prompts": TEXTS[:30], "prompt_codes": codes}
    assert made["probe"].decodable == []  # of an untrained model


def structural_test():
    for name, words in {"agreement": ("is", "are"), "anaphor": ("dog", "dogs")}.items():
        good, bad = ([f"{text} {word}" for text in TEXTS[:16]] for word in words)
        pairs = [{"sentence_good": a, "sentence_bad": b} for a, b in zip(good, bad, strict=True)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    made = yield {"gpt": lens()}
    assert made["on_neurons"].verdict == "inconclusive"  # of an untrained model


def interventions():
    model = lens()
    with pytest.warns(UserWarning, match="not verified"):  # on so few sentences
        scrubber = cl.fit_scrubber(model, labelled(model), sites="blocks.0.hook_resid_post")
    made = yield {"model": model, "subnet": heads(model), "scrubber": scrubber}
    assert len(made["found"].settings["interventions"]) == 2
    assert (made["patched"] != made["alone"]).any()

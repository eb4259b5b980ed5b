"""Passes that leave out logits, against the model's own."""

from argparse import Namespace

import pytest
import torch

import compolens as cl
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.sites.editing import editing
from compolens.run.scorer import Scorer
from compolens.run.shortcuts import logits
from compolens.subnetworks.structural.checks.constant_answers import check_answers

from cases import bridge, envoy, tokens, transformer

DATA = {"input_ids": tokens(shape=(4, 7)), "correct": [3, 4, 5, 6], "incorrect": [7] * 4}
FIRST = "transformer.h.0"


@pytest.fixture
def blanks(monkeypatch):
    """The shape of each tensor of logits that was left blank."""
    seen, usual = [], logits._zeros
    monkeypatch.setattr(logits, "_MAPPED_FROM", 1)
    monkeypatch.setattr(logits, "_zeros", lambda x, n: seen.append(x.shape[:2]) or usual(x, n))
    return seen


def whole(model, batch):
    return model(batch["input_ids"])


@pytest.mark.parametrize(
    ("build", "site", "blank"),
    [
        (transformer, "transformer.ln_f", True),
        (transformer, "lm_head", False),
        (envoy, "transformer.ln_f", True),
        (bridge, "blocks.1.hook_out", True),
        (bridge, "unembed.hook_out", False),
    ],
)
def test_reading_computes_logits_only_if_they_are_read(build, site, blank, blanks):
    model = build()
    expected = cl.read_activations(model, [DATA], sites=site, forward=whole, progress=False)
    assert not blanks
    found = cl.read_activations(model, [DATA], sites=site, progress=False)
    torch.testing.assert_close(found, expected)
    assert bool(blanks) == blank


def test_a_site_around_the_head_has_its_logits():
    import peft

    plain = transformer("llama")
    expected = whole(plain, DATA).logits
    model = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["q_proj"]))
    found = cl.read_activations(model, [DATA], sites="base_model.model", progress=False)
    torch.testing.assert_close(found["base_model.model"], expected)


def test_a_hook_that_unembeds_gets_true_logits():
    model = transformer()

    def lens(_, __, x):
        return x + model.lm_head(x).softmax(-1) @ model.lm_head.weight

    model.transformer.h[1].ln_1.register_forward_hook(lens)
    expected = cl.metrics.logit_diff(model, DATA, forward=whole)
    torch.testing.assert_close(cl.metrics.logit_diff(model, DATA), expected)
    found, expected = (
        cl.read_activations(model, [DATA], sites="transformer.ln_f", forward=own, progress=False)
        for own in (None, whole)
    )
    torch.testing.assert_close(found, expected)


def test_under_an_edit_of_ours_only_the_answers_logits_are_computed(blanks):
    model, found = transformer(), []
    for forward in (whole, None):
        scale = torch.tensor(2.0, requires_grad=True)
        with editing(host_of(model), FIRST, lambda x, _, scale=scale: scale * x, copies=False):
            values = cl.metrics.logit_diff(model, DATA, forward=forward)
        found.append((values, torch.autograd.grad(values.sum(), scale)))
    torch.testing.assert_close(*found)
    assert blanks == [(4, 1)]


def test_constant_outputs_score_as_they_do_in_whole_passes(blanks):
    class Recording(Scorer):
        def __call__(self, *block, **only):
            found = super().__call__(*block, **only)
            self.seen.append(found["a"].tolist())
            return found

    def scores(score):
        scorer = Recording(host, score, {"a": [DATA]}, lambda *_: None)
        scorer.seen = []
        check_answers(host, scorer, {"a": Namespace(intact=one, threshold=one)})
        return scorer.seen

    host, one = host_of(transformer()), Namespace(value=1)
    expected = scores(lambda *given: cl.accuracy.logit_diff(*given))
    assert not blanks
    assert scores(cl.accuracy.logit_diff) == expected
    assert (4, 7) in blanks

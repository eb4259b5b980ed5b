"""Passes that are replayed from graphs, against the same calls with graphs switched off."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.core.runtime.graphs import GRAPHS
from compolens.hosts.adapters.detect import host_of
from compolens.run.shortcuts import replay
from compolens.subnetworks.training import gates

from cases import CASES, LANGUAGE, mlp, noise, params, small_tokenizer, tokens, transformer
from checks import find, untouched

STEPS = 2 * replay.PAYS_FROM
QUIET = {"progress": False}
NOUNS = ["cat", "old dog", "bird", "very old fox", "cow", "pig"]
TEXTS = [f"the {noun} near the {other}" for noun in NOUNS for other in NOUNS]


@pytest.fixture(autouse=True)
def _on_a_device(device, monkeypatch, caplog):
    if device.type not in GRAPHS:
        pytest.skip("needs --device simulated or cuda")
    monkeypatch.setenv("COMPOLENS_GRAPHS", "1")
    monkeypatch.setattr(gates, "LARGE", 300)
    caplog.set_level(logging.INFO, "compolens")


@pytest.fixture
def counts(device, monkeypatch):
    """How many graphs were captured, and how often they ran."""
    kind, seen = GRAPHS[device.type], {"graphs": 0, "replays": 0}
    usual = kind.capture

    def capture(self, function):
        run, outputs = usual(self, function)
        seen["graphs"] += 1
        return lambda: (seen.update(replays=seen["replays"] + 1), run()), outputs

    monkeypatch.setattr(kind, "capture", capture)
    return seen


@pytest.fixture
def both(monkeypatch):
    """A call's result with graphs, and without."""

    def results(call):
        found = call()
        with monkeypatch.context() as patch:
            patch.setenv("COMPOLENS_GRAPHS", "0")
            return found, call()

    return results


def assert_same_search(ours, usual, tolerance=1e-3):
    for column in ("loss", "validation_loss"):
        values = (found.history[column].astype(float) for found in (ours, usual))
        np.testing.assert_allclose(*values, rtol=tolerance, atol=tolerance / 10)
    assert (ours - usual).density <= 5 * tolerance
    assert ours.history["loss"].nunique() > 5


def prompts(seed, width=7, rows=4):
    real = torch.arange(width) < torch.tensor([width, 3, 4, 5] * (rows // 4))[:, None]
    ids, answers = tokens(seed, (rows, width)), tokens(seed + 50, (2, rows))
    batch = {"input_ids": ids * real, "attention_mask": real.long()}
    other = {"input_ids": tokens(seed + 99, (rows, width)) * real, "attention_mask": real.long()}
    return batch | {"counterfactual": other, "correct": answers[0], "incorrect": answers[1] - 1}


def speaking(device):
    tokenizer = small_tokenizer([*TEXTS, " is are was were"])
    model = transformer(vocab_size=len(tokenizer)).to(device)
    model.tokenizer = tokenizer
    return model


@pytest.mark.parametrize("name", params(LANGUAGE))
@pytest.mark.parametrize("granularity", ["weight", "head"])
def test_every_step_is_replayed_on_every_host(name, granularity, device, counts, both, caplog):
    model, data = CASES[name].on(device).build(), [prompts(seed) for seed in range(3)]
    options = {"loss": cl.losses.logit_diff, "granularity": granularity, "density": 0.6}
    with untouched(model):
        found = both(lambda: find(model, data, steps=replay.PAYS_FROM, **options))
    assert (counts, caplog.messages) == ({"graphs": 1, "replays": replay.PAYS_FROM}, [])
    assert_same_search(*found)


@pytest.mark.parametrize("name", ["timm-resnet", "hooked-resnet", "timm-vit", "plain"])
def test_a_classifier_is_replayed(name, device, counts, both, caplog):
    case = CASES[name].on(device)
    model, images = case.build(), [case.batch(seed) for seed in range(2)]
    data = [(x, [n] * len(x), [2] * len(x)) for n, x in enumerate(images)]
    options = {"loss": cl.losses.logit_diff, "granularity": "neuron", "steps": replay.PAYS_FROM}
    assert_same_search(*both(lambda: find(model, data, **options)))
    assert (counts["replays"], caplog.messages) == (replay.PAYS_FROM, [])


@pytest.mark.parametrize(
    "options",
    [
        {"loss": cl.losses.next_token, "validation": [prompts(9)]},
        {"loss": cl.losses.kl, "accumulate": 2, "density": 0.5},
        {"method": "hard_concrete", "weights": "*.h.1.*"},
        {"granularity": "neuron", "method": "hard_concrete", "validation": [prompts(9)]},
        {"granularity": "neuron", "ablation": "mean", "accumulate": 2},
        {"granularity": "head", "ablation": "counterfactual", "validation": [prompts(9)]},
    ],
)
def test_each_kind_of_search_is_replayed(options, device, counts, both, caplog):
    model, data = transformer().to(device), [prompts(seed) for seed in range(4)]
    options = {"loss": cl.losses.logit_diff, "steps": replay.PAYS_FROM} | options
    assert_same_search(*both(lambda: find(model, data, **options)))
    passes = replay.PAYS_FROM * options.get("accumulate", 1)
    assert (counts, caplog.messages) == ({"graphs": 1, "replays": passes}, [])


@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "float16"])
def test_half_precision_is_replayed(precision, device, counts, both):
    model = transformer().to(device, getattr(torch, precision.replace("autocast", "float32")))
    options = {"loss": cl.losses.next_token, "steps": replay.PAYS_FROM}
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        assert_same_search(*both(lambda: find(model, [prompts(0), prompts(1)], **options)), 0.02)
    assert counts["replays"] == replay.PAYS_FROM


@pytest.mark.parametrize("loss", ["logit_diff", "next_token", "minimal_pairs"])
def test_text_is_read_anew_for_each_replay(loss, device, counts, both):
    model, verbs = speaking(device), [" is", " are", " was", " were"]
    data = [
        {"text": TEXTS[n::9], "correct": [[v, " cat"] for v in verbs], "noun": [str(n)] * 4}
        | {"incorrect": verbs[n % 3 + 1 :] + verbs[: n % 3 + 1]}
        | {"sentence_good": TEXTS[n::9], "sentence_bad": TEXTS[8 - n :: 9]}
        for n in (0, 1, 2, 3, 5)
    ]
    options = {"loss": getattr(cl.losses, loss), "steps": STEPS, "granularity": "neuron"}
    assert_same_search(*both(lambda: find(model, data, **options)))
    assert counts["replays"] > STEPS / 2


@pytest.mark.parametrize("loss", ["logit_diff", "next_token", "kl"])
def test_narrower_batches_share_a_graph_and_others_run_as_usual(loss, device, counts, both):
    batches = [prompts(n, width) for n, width in enumerate([20, 18, 17, 8, 7, 30])]
    batches = [
        batch | {"labels": batch["input_ids"].where(batch["input_ids"] > 9, -100)}
        for batch in batches
    ]
    model, data = transformer().to(device), torch.utils.data.DataLoader(batches, batch_size=None)
    options = {"loss": getattr(cl.losses, loss), "steps": STEPS}
    assert_same_search(*both(lambda: find(model, data, **options)))
    assert counts == {"graphs": 2, "replays": STEPS * 5 / 6}


def test_a_resumed_search_replays_the_same_steps(device, counts, tmp_path):
    batches = [prompts(n, width) for n, width in enumerate([20, 8, 30, 12])]
    model, data = transformer().to(device), torch.utils.data.DataLoader(batches, batch_size=None)
    options = {"loss": cl.losses.next_token, "steps": STEPS}
    whole, replays = find(model, data, **options), counts["replays"]
    options |= {"checkpoint_every": 6}
    with pytest.raises(ZeroDivisionError):
        find(model, data, checkpoint=tmp_path, callback=lambda r: 1 / (r["step"] - 6), **options)
    resumed = find(model, data, checkpoint=tmp_path, **options)
    assert list(resumed.history["loss"]) == pytest.approx(list(whole.history["loss"]), 1e-5)
    assert counts["replays"] == 2 * replays == STEPS


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x * (1 + Counting.calls // 9)


@pytest.mark.parametrize("change", ["loss", "module", "hook", "backward hook", "block", "memory"])
def test_unknown_code_is_never_captured(change, device, counts):
    model, data = mlp().to(device), [(noise(8, 6)(), [0] * 8, [1] * 8)]
    options = {"loss": cl.losses.logit_diff, "steps": STEPS}
    if change == "loss":
        options["loss"] = lambda model, batch: cl.losses.logit_diff(model, batch)
    elif change == "module":
        model.append(Counting())
    elif change == "hook":
        model[4].register_forward_hook(lambda *_: None)
    elif change == "backward hook":
        model[5].register_full_backward_hook(lambda *_: None)
    elif change == "memory":
        options["memory_budget"] = 24 * 120 + 20 * 222 + 100  # the gradients do not fit
    with cl.edited(model if change == "block" else mlp(), sites="5", edit=lambda x, _: x):
        find(model, data, **options)
    assert counts["graphs"] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[5].register_forward_hook(lambda _, __, x: 3 * x),
        lambda model: setattr(model[1], "eps", 5.0),
        lambda model: setattr(model[6].bias, "data", model[6].bias.flip(0) * 9),
        lambda model: model.__setitem__(5, nn.Sigmoid()),
    ],
)
def test_a_change_that_a_callback_makes_is_seen(change, device, counts, both):
    def search():
        model, data = mlp().to(device), [(noise(8, 6)(), [0] * 8, [1] * 8)]
        callback = lambda row: row["step"] == 5 and change(model)  # noqa: E731
        return find(model, data, loss=cl.losses.logit_diff, steps=STEPS, callback=callback)

    assert_same_search(*both(search))
    assert counts["graphs"] == 1


def test_a_model_that_waits_for_the_device_runs_as_usual(device, counts, both, caplog):
    model = transformer("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}).to(device)
    options = {"loss": cl.losses.next_token, "steps": STEPS}
    assert_same_search(*both(lambda: find(model, [prompts(0)], **options)))
    assert (counts["graphs"], len(caplog.messages)) == (0, 1)


def test_a_graph_that_disagrees_is_not_used(device, caplog):
    replays, x = replay.Replays(host_of(mlp().to(device))), torch.ones(9, device=device)
    assert replays.run("same", lambda x: [2 * x], [x])[0].tolist() == [2] * 9
    assert replays.run("same", None, [x + 1])[0].tolist() == [4] * 9
    assert replays.run("other", lambda x: [x, x + 0.01 * replays.capturing], [x]) is None
    assert (replays.possible, "off by 0.01" in caplog.text) == (False, True)


def test_a_broken_capture_leaves_the_gpu_usable(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    model, x = mlp().to(device), torch.ones(9, device=device)
    breaking = lambda x: [x + 1, torch.cuda.synchronize() or x]  # noqa: E731
    assert replay.Replays(host_of(model)).run("broken", breaking, [x]) is None
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.cuda.get_sync_debug_mode() == 0
    assert torch.rand(9, device=device).sum() > 0
    torch.cuda.empty_cache()
    assert replay.Replays(host_of(model)).run("whole", lambda x: [x + 1], [x])[0].sum() == 18


@pytest.mark.parametrize("name", params(LANGUAGE))
def test_an_exact_ranking_is_replayed_on_every_host(
    name, device, counts, both, caplog, monkeypatch
):
    monkeypatch.setattr("compolens.run.runner.PAYS_FROM", 8)
    model, data = CASES[name].on(device).build(), [prompts(0), prompts(1, 9), prompts(2)]
    with untouched(model):
        ours, usual = both(lambda: cl.rank_units(model, data, method="exact", **QUIET).to_frame())
    assert (counts, caplog.messages) == ({"graphs": 4, "replays": 3 * 10}, [])
    np.testing.assert_allclose(ours["effect"], usual["effect"], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"positions": [1, -1]}, {"ablation": "mean", "positions": -1}, {"ablation": "zero"}],
)
def test_a_ranking_and_its_curve_are_replayed(options, device, counts, both, caplog, monkeypatch):
    monkeypatch.setattr("compolens.subnetworks.ranking.faithfulness._require_gap", lambda *_: None)
    model, data = transformer().to(device), [prompts(seed) for seed in range(6)]
    options |= {"granularity": ["head", "neuron"]} | QUIET
    rankings = both(lambda: cl.rank_units(model, data, **options))
    assert counts["replays"] == 3 * (3 + ("ablation" not in options))
    ours, usual = (
        ranking.to_frame().sort_values(["kind", "layer", "unit"]) for ranking in rankings
    )
    np.testing.assert_allclose(ours[["effect", "low"]], usual[["effect", "low"]], atol=1e-4)
    curves = both(
        lambda: cl.faithfulness(model, rankings[0], [prompts(8), prompts(9)], **QUIET).to_frame()
    )
    np.testing.assert_allclose(*(curve["faithfulness"] for curve in curves), atol=2e-3)
    assert (counts["replays"] > 40, caplog.messages) == (True, [])


def test_a_unit_that_cannot_matter_has_no_effect_at_all(device, counts):
    model = transformer(attn_pdrop=0).to(device, torch.bfloat16)
    model.set_attn_implementation("sdpa")
    ids, other = tokens(0), torch.cat([tokens(0)[:, :3], tokens(1)[:, 3:]], 1)
    data = [{"input_ids": ids, "counterfactual": other, "correct": [3] * 4, "incorrect": [4] * 4}]
    options = {"granularity": "neuron", "method": "exact", "positions": [0, 2]}
    assert (cl.rank_units(model, data, **options, **QUIET).to_frame()["importance"] == 0).all()
    assert counts["graphs"] == 2


def test_a_replayed_batch_is_still_checked(device, counts):
    model, data = transformer().to(device), [prompts(seed) for seed in range(6)]
    short = prompts(7) | {"attention_mask": (torch.arange(7) < 3).long().expand(4, 7)}
    with pytest.raises(ValueError, match="row 0 of the batch, the prompt has 3 tokens"):
        cl.rank_units(model, [*data, short], **QUIET)
    with pytest.raises(ValueError, match="has no position -7"):
        cl.rank_units(model, [*data, short], ablation="zero", positions=-7, **QUIET)
    assert counts["graphs"] == 3


def test_a_verdict_on_ranked_units_is_replayed(device, counts, both, caplog):
    model = transformer().to(device)
    subroutines = {
        name: cl.Subroutine(*([prompts(start + 9 * n + i) for i in range(3)] for n in range(3)))
        for name, start in {"a": 0, "b": 3}.items()
    }
    options = {"method": "attribution", "density": 0.2, "seeds": 2} | QUIET
    ours, usual = both(lambda: cl.structural_test(model, subroutines, **options))
    assert ours.to_frame().equals(usual.to_frame())
    assert (counts["replays"] > 50, caplog.messages) == (True, [])

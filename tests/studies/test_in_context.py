from dataclasses import replace

import pytest
import torch

import compolens as cl
from compolens.studies import fuzzy_logic, in_context
from compolens.tasks.fuzzy_logic import FuzzyLogic
from compolens.tasks.prompts import SymbolMaps

from small_studies import run_study


def test_a_latin_prompt_shows_its_two_modules_and_no_others():
    tasks = SymbolMaps(0, shared=True)
    assert cl.check_support(tasks.seen).connected
    prompts = tasks.prompts(masks := tasks.unseen.repeat(20, 1), torch.Generator(), "test")
    for tokens, answers, mask in zip(prompts.tokens, prompts.answers, masks, strict=True):
        fits = tasks._table[:, tokens[1:-1:2] - 1] == tokens[2::2]
        assert (fits.sum(0) == 1).all()
        assert not fits[~mask].any()
        assert answers.equal(tasks._table[mask, tokens[-1] - 1])


@pytest.mark.pretrained
def test_the_in_context_study(tmp_path):
    preset = in_context.Preset("quick", seeds=1, steps=6, small_prompts=2, prompts=3, layers=1)
    results = run_study("in-context", preset, tmp_path, "--model", "distilbert/distilgpt2")
    *_, untrained, pretrained = results["subjects"]
    assert untrained["task_vectors"][0]["verdict"] == "inconclusive"
    assert pretrained["task_vectors"][0]["unpatched"] == 0
    assert pretrained["tokens_r2"] is not None
    vectors = cl.TaskVectors.load(tmp_path / "pretrained" / "vectors-blocks.3.hook_resid_post")
    assert list(vectors.to_frame()["module"]) == ["-s", "-ing", "capital", "no space"]


def test_fuzzy_logic_follows_its_formula():
    tasks = FuzzyLogic(0)
    seen, unseen = ({tuple(m.tolist()) for m in part} for part in (tasks.seen, tasks.unseen))
    assert (len(seen), len(unseen), len(seen | unseen)) == (60, 60, 120)
    prompts = tasks.prompts(tasks.unseen[:5], 1, torch.Generator().manual_seed(0))
    for prompt, mask in zip(prompts.tolist(), tasks.unseen, strict=False):
        terms = [f"{index:04b}" for index in mask.nonzero()[:, 0].tolist()]
        for *inputs, value in prompt:
            literals = [
                [1 - x if bit == "1" else x for x, bit in zip(inputs, term, strict=True)]
                for term in terms
            ]
            assert value == pytest.approx(max(map(min, literals)), abs=1e-6)


def test_a_query_sees_neither_its_value_nor_another_query():
    tasks, model = FuzzyLogic(0), fuzzy_logic._Transformer(4)
    prompts = tasks.prompts(tasks.seen[:3], 2, torch.Generator().manual_seed(0))
    changed, other_example = prompts.clone(), prompts.clone()
    changed[:, -1, -1], changed[:, -2], other_example[:, :9, -1] = 9, 9, 9
    torch.testing.assert_close(model(changed)[:, -1], model(prompts)[:, -1])
    assert not torch.allclose(model(other_example), model(prompts), atol=1e-4)


def test_the_trial_on_fuzzy_logic(tmp_path, monkeypatch):
    monkeypatch.setattr(fuzzy_logic, "_PROMPTS_PER_TASK", 2)
    preset = replace(in_context.PRESETS["medium"], logic_steps=3)
    (trial,) = run_study("in-context", preset, tmp_path)["fuzzy_logic"]
    assert trial["seen_r2"] < 0.5
    assert [row["site"] for row in trial["untrained_attention"]][-1] == "all sites"
    assert trial["attention"] != trial["untrained_attention"]
    assert "Before training" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(ValueError, match="Leave out --model"):
        in_context.run(tmp_path / "other", preset, model="distilbert/distilgpt2")


def test_the_batches_of_fuzzy_logic_are_drawn_on_demand_and_alike_each_time():
    tasks = FuzzyLogic(0)
    endless, few = (fuzzy_logic._FreshBatches(tasks, 0, size) for size in (10**12, 3))
    first, second, third = few
    assert endless[2].equal(third)
    assert endless[0].equal(first)
    assert not first.equal(second)

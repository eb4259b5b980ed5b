"""The study from its command line, on the real model with every size cut down."""

import traceback

import pytest
import torch

import compolens as cl
from compolens import cli
from compolens.studies.common import subroutines
from compolens.studies.language import run as language
from compolens.studies.language.presets import PRESETS

from small_studies import results, small_language

pytestmark = pytest.mark.pretrained


def study(preset, out, *more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, preset.name, preset)
        words = ["study", "subroutines-language", "--preset", preset.name]
        words = ["demo", "--model", language.MODEL] if preset.name == "demo" else words
        return cli.main([*words, "--out", str(out), "--device", "cpu", *more])


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    out = tmp_path_factory.mktemp("quick")
    assert study(small_language("quick"), out) == 0
    return out


def test_every_condition_is_tested_with_its_controls(quick):
    tests = results(quick)["tests"]
    assert {(t["task"], t["pretrained"], t["pruned"]) for t in tests} == {
        *((task, start, False) for task in ("agreement", "reflexive") for start in (True, False)),
        ("agreement", True, True),
    }
    for test in tests:
        assert {"random subnetwork", "random ablation"} < {s["condition"] for s in test["scores"]}
        assert test["verdict"] == "inconclusive"  # four steps teach it nothing


def test_the_pruned_variant_searches_only_what_pruning_left(quick):
    def chance(kind):
        saved = cl.StructuralTest.load(quick / "tests" / f"agreement-singular-{kind}-0")
        subject, verb = (found[0] for found in saved.subnetworks.values())
        return (
            cl.overlap(subject, verb)["chance"].mean() / saved.overlap.query("a != b").chance.mean()
        )

    assert chance("pretrained") == pytest.approx(1, abs=0.2)
    assert chance("pretrained-pruned") < 0.7


def test_the_report_shows_the_numbers_of_the_results(quick, browse):
    page, tests = browse(quick / "report.html"), results(quick)["tests"]
    assert page.locator(".verdict").all_inner_texts() == [test["verdict"] for test in tests]
    assert page.locator("img").count() == 3 * len(tests)
    table = page.locator("table").first
    column = table.locator("th").all_inner_texts().index("ablated") + 1
    assert table.locator(f"td:nth-child({column})").all_inner_texts() == [
        "{target:.2f} / {other:.2f}".format(**row["ablated"])
        for test in tests
        for row in test["subroutines"]
    ]


def test_the_demo_of_an_encoder_prints_its_table_and_its_seed_fixes_it(tmp_path, capsys):
    def runs(seed):
        assert study(small_language("demo"), tmp_path, "--seed", seed) == 0
        return results(tmp_path)["tests"][0]["runs"]

    assert runs("1") == runs("1") != runs("2")
    printed = capsys.readouterr()
    assert "verb: random ablation" in printed.out
    assert "Fine-tuning" in printed.err


@pytest.mark.release
def test_the_paper_preset_resumes_after_ctrl_c(tmp_path, monkeypatch):
    search = {"learning_rate": [0.01], "initial_score": [0.05, -0.05]}
    conditions = PRESETS["paper"].conditions[4:5]
    preset = small_language(
        "paper", conditions=conditions, base_seeds=1, masked_shares=(1.0,), search=search
    )
    steps, logits = [], subroutines.odd_one_out.logits

    def interrupted(*arguments):
        callers = {frame.name for frame in traceback.extract_stack()}
        steps.append(torch.is_grad_enabled() and "suited_penalty" not in callers)
        if steps[-1] and sum(steps) == 12:
            raise KeyboardInterrupt
        return logits(*arguments)

    monkeypatch.setattr(subroutines.odd_one_out, "logits", interrupted)
    assert study(preset, tmp_path / "resumed") == 130
    assert study(preset, tmp_path / "resumed") == 0
    resumed = sum(steps)
    assert study(preset, tmp_path / "whole") == 0
    assert results(tmp_path / "resumed")["tests"] == results(tmp_path / "whole")["tests"]
    assert resumed == sum(steps) - resumed + 1  # only the interrupted step ran twice


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "abacus"], "Try --device cpu"),
        (["--seed", "-1"], "--seed must be"),
        (["--out", __file__], "must be a folder"),
        (["--model", "{empty}"], "Could not load"),
    ],
)
def test_bad_arguments(tmp_path, capsys, words, message):
    words = [word.format(empty=tmp_path) for word in words]
    assert study(small_language("demo"), tmp_path / "out", *words) == 1
    assert message in capsys.readouterr().err


def test_the_model_is_loaded_through_transformer_lens():
    model = language.load_encoder(language.MODEL, device="cpu", pretrained=True, seed=0)
    assert type(model).__name__ == "TransformerBridge"
    assert len(model.blocks) == 6

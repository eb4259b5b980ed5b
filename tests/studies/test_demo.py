"""The demo from its command line: on distilgpt2 with fewer prompts, and on another architecture."""

import pytest

import compolens as cl
from compolens import cli
from compolens.studies.demo import run as demo
from compolens.tasks import copulas

from cases import small_tokenizer, transformer
from small_studies import results

SMALL = {"nouns": 20, "erased_per_noun": 1, "explained_per_noun": 4, "mask_steps": 2}


def run(preset, out, *more):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(demo.PRESETS, "demo", preset)
        return cli.main(["demo", "--out", str(out), "--device", "cpu", *more])


@pytest.mark.pretrained
@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_distilgpt2_composes_and_the_demo_gives_that_one_answer(tmp_path, browse, capsys):
    assert run(demo.Preset(**SMALL), tmp_path) == 0
    printed = capsys.readouterr().out
    assert printed.count("Verdict") == printed.count("Verdict: additive") == 1
    assert printed.rpartition("\n\n")[2].startswith("Answer: Yes.")
    found = results(tmp_path)
    assert {"model", "tests", "pretraining"} < found.keys()
    assert cl.StructuralTest.load(tmp_path / "tests" / "neurons").verdict == "specific"
    assert sum(row["about"] == row["subroutine"] for row in found["formulas"]) >= 6
    erased = cl.CausalTest.load(tmp_path / "tests" / "erasure").findings.set_index("split")
    assert erased["low"]["number"] > 0.1 > 0.02 > erased["effect"]["tense"]
    assert ("stays open" in " ".join(printed.split())) == (
        erased["verdict"]["number"] == "inconclusive"
    )
    page = browse(tmp_path / "report.html")
    assert page.locator("h2").first.inner_text() == "The answer additive"
    assert "Yes. The tense of one prompt" in page.locator("body").inner_text()
    assert page.locator(".verdict").all_inner_texts() == [found["composition"]["verdict"]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_causal_model_that_cannot_do_the_task_gets_a_report_that_says_so(tmp_path):
    rows = copulas.examples("number", 8, 0, lambda text: len(text.split()), for_last_token=True)
    tokenizer = small_tokenizer([row[k] for row in rows for k in ("text", "correct")])
    tokenizer.save_pretrained(tmp_path / "llama")
    transformer("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "llama")
    preset = demo.Preset(labelled_per_noun=2, neuron_density=0.2, **SMALL)
    assert run(preset, tmp_path / "out", "--model", str(tmp_path / "llama")) == 0
    assert "This run cannot tell" in (tmp_path / "out" / "report.html").read_text("utf-8")

from dataclasses import replace
from statistics import fmean

import pytest
import transformers

from compolens.studies import abilities as study
from compolens.tasks import abilities

from small_studies import run_study

pytestmark = pytest.mark.pretrained
MODEL = "distilbert/distilgpt2"


@pytest.mark.parametrize("ability", abilities.ABILITIES)
def test_each_prompt_has_a_twin_of_its_length_with_the_other_answer(ability):
    encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
    rows = abilities.examples(ability, 100, 0, encode)
    assert len({row["text"] for row in rows}) >= 95
    assert 0.3 < fmean(row["correct"] < row["incorrect"] for row in rows) < 0.7  # both orders
    by_text = {row["text"]: row for row in rows}
    for row in rows:
        assert len(encode(row["text"])) == len(encode(row["counterfactual"]))
        assert row["correct"] != row["incorrect"]
        if ability == "greater-than":
            own, other = (int(row[key].split()[4][2:]) for key in ("text", "counterfactual"))
            assert 0 < int(row["correct"]) - own == int(row["incorrect"]) - other < 10
        elif twin := by_text.get(row["counterfactual"]):
            assert twin["correct"] == row["incorrect"]


@pytest.mark.release
def test_the_study_finds_separate_units_and_leaves_out_what_the_model_lacks(tmp_path, browse):
    preset = replace(
        study.PRESETS["quick"], prompts=45, steps=1, abilities=("tense", "gender", "IOI")
    )
    results = run_study("abilities", preset, tmp_path, "--model", MODEL)
    assert [row["tested"] for row in results["abilities"]] == [True, True, False]
    for row in results["damage"]:
        assert (row["damage"] > 0.4) == (row["removed"] == row["tested_on"])
    for row in results["overlap"][4:]:
        assert (row["shared"] > 0.35) == (row["first"] == row["second"])
    assert "Shared units" in browse(tmp_path / "report.html").inner_text("body")

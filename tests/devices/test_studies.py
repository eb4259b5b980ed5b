"""Every study on `--device`, with small sizes and models built from configs."""

import json
from dataclasses import replace
from functools import partialmethod

import pytest
import transformers

from compolens import cli
from compolens.studies import abilities, in_context
from compolens.studies.language import run as language
from compolens.studies.meta_learning import grid_goals, grid_preferences, hyperteacher
from compolens.studies.neurons import nli as neurons_nli
from compolens.studies.neurons import nli_models
from compolens.studies.neurons import vision as neurons_vision
from compolens.studies.shapes import run as shapes
from compolens.studies.sprites import run as sprites
from compolens.studies.syntax import run as syntax
from compolens.studies.teacher_student import run as teacher_student
from compolens.tasks import abilities as ability_tasks
from compolens.tasks import prompts

import cases
from small_studies import SPRITES, STUDENTS, SYNTAX, small_contest, small_language, small_shapes


def language_model(kind, folder):
    """With a tokenizer in which each word that a study reads or answers with is one token."""
    verbs = prompts._VERBS.split()
    stems = [*verbs, *map(str.capitalize, verbs)]
    forms = [
        space + stem + end for stem in stems for end in ("", "s", "ing") for space in ("", " ")
    ]
    for name in ABILITIES.abilities:
        for row in ability_tasks.examples(name, 400, 0, str.split):
            forms += [row[key] for key in ("text", "counterfactual", "correct", "incorrect")]
    tokenizer = cases.small_tokenizer(forms)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    return saved(folder, tokenizer, cases.transformer(kind, **sizes))


def resnet(_, folder):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=1)
    return saved(folder, processor, transformers.ResNetForImageClassification(config))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return ["--model", str(folder)]


def quick(module, **changes):
    return replace(module.PRESETS["quick"], **changes)


def first(preset, field, count=1):
    return replace(preset, **{field: getattr(preset, field)[:count]})


NLI = quick(neurons_nli, generated=400, lstm_epochs=1, transformer_epochs=1, length=2, trials=9)
ABILITIES = quick(abilities, prompts=45, steps=1, density=0.1, abilities=("tense", "number"))
STUDIES = {
    "subroutines-language": (language, first(small_language("quick"), "conditions"), "bert"),
    "subroutines-vision": (shapes, small_shapes(mask_seeds=1), None),
    "neurons-vision": (neurons_vision, quick(neurons_vision, scenes=60, trials=4), "resnet"),
    "neurons-nli": (neurons_nli, NLI, "bert"),
    "syntax": (syntax, replace(SYNTAX, kept=(1.0,)), None),
    "teacher-student": (teacher_student, first(STUDENTS, "factors"), None),
    "hyperteacher": (hyperteacher, small_contest(quick(hyperteacher)), None),
    "grid-preferences": (grid_preferences, small_contest(quick(grid_preferences)), None),
    "grid-goals": (grid_goals, small_contest(grid_goals.PRESETS["paper"]), None),
    "in-context": (in_context, in_context.Preset("quick", 1, 2, 2, 3, 1, logic_steps=2), "gpt2"),
    "sprites": (sprites, first(SPRITES, "runs"), None),
    "abilities": (abilities, ABILITIES, "gpt2"),
}


@pytest.mark.parametrize("name", cli.STUDIES)
def test_a_study_runs_on_the_device(name, device, tmp_path, monkeypatch):
    module, preset, kind = STUDIES[name]  # so a missing study fails on the CPU too
    if device.type == "cpu":
        pytest.skip("tests/studies runs them on the CPU")
    monkeypatch.setitem(module.PRESETS, "quick", preset)
    monkeypatch.setattr(abilities, "_COMPETENCE", 0)  # the model is untrained
    monkeypatch.setattr(teacher_student, "_EXAMPLES", 48 * 24)
    small = partialmethod(nli_models.Recurrent.__init__, hidden=8, units=16)
    monkeypatch.setattr(nli_models.Recurrent, "__init__", small)
    build = resnet if kind == "resnet" else language_model
    model = build(kind, tmp_path / "model") if kind else []
    assert cli.main(["study", name, "--out", str(tmp_path), "--device", str(device), *model]) == 0
    assert json.loads((tmp_path / "results.json").read_text())["device"] == str(device)
    assert "<img" in (tmp_path / "report.html").read_text()

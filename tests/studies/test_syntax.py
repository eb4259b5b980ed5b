"""The syntax study from its command line, with small sizes."""

from dataclasses import replace

import pytest
import torch

import compolens as cl
from compolens import cli
from compolens.studies.syntax import corpus
from compolens.studies.syntax.findings import judge
from compolens.studies.syntax.one_seed import Outcome, SeedRun
from compolens.tasks import grammar

from small_studies import SYNTAX, run_study


def test_the_study_on_our_grammar_reports_and_resumes(tmp_path, browse):
    options = ("--task", "parsing", "--pattern", "subj")
    arguments = ("syntax", replace(SYNTAX, resumes=True), tmp_path, *options)
    (record,) = run_study(*arguments)["experiments"]
    sweep = cl.CausalTest.load(tmp_path / "parsing-subj-0" / "sweep")
    assert sweep.to_frame().groupby(["step", "model", "split"]).size().tolist() == [13] * 8
    assert list(sweep.checks.query("feature == 'narrow dependency'")["rank"].unique()) == [2]
    words = {row["condition"]: row["accuracy"] for row in record["seeds"][0]["word_control"]}
    assert words["narrow dependency"] > 2 * words["commonest word"]
    assert {row["verdict"] for row in record["findings"]} == {"inconclusive"}
    assert "untrained, masked" in browse(tmp_path / "report.html").inner_text("body")
    assert run_study(*arguments)["experiments"] == [record]


@pytest.mark.release
def test_hints_and_all_scopes_with_only_the_narrow_one_at_early_checkpoints(tmp_path):
    preset = replace(SYNTAX, scopes=corpus.SCOPES, early_scopes=("narrow",))
    (record,) = run_study("syntax", preset, tmp_path, "--hints")["experiments"]
    assert record["sentences"]["train"] == 600 + 600 // 13
    sweep = cl.CausalTest.load(tmp_path / "translation-iobj-hints-0" / "sweep")
    assert set(sweep.at(3).verdicts) == {"narrow dependency", "narrow constituency"}
    conditions = [row["condition"] for row in record["seeds"][0]["specificity"]]
    assert conditions == ["no erasure", *sweep.at(6).verdicts]
    assert len(conditions) == 9
    assert "fewer than 3 seeds" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("kind", ["dependency", "constituency"])
def test_each_scope_marks_the_sentences_that_it_names(kind):
    data = corpus.generated("translation", "subj", SYNTAX.sizes, 0)
    verbs = {verb for kind in grammar._VERBS.values() for verb in kind}

    def pps(words):  # before the verb, and after it
        verb = next(i for i, word in enumerate(words) if word in verbs)
        sides = (words[:verb], words[verb:])
        early, late = (not {"in", "on", "beside"}.isdisjoint(side) for side in sides)
        return (False, early) if "," in words else (early, late)  # a fronted object

    for scope, marks in {"narrow": [0], "dobjmod": [1], "mod": [0, 1]}.items():
        rows = data.features[f"{scope} {kind}"]
        assert [any(labels) for _, labels in rows] == [
            any(pps(words)[side] for side in marks) for words, _ in rows
        ]
        assert len(rows) == (400 if scope == "narrow" else 100)


def test_hinted_files_are_trained_on_only_when_asked_for(tmp_path, shared_data):
    source = shared_data / "cg_interp" / "objpp2subjpp"
    arguments = ("translation", "subj", SYNTAX.sizes, 0)
    with pytest.raises(FileNotFoundError, match="train_ja_hint"):
        corpus.from_folder(source, *arguments, hints=True)
    for file in source.iterdir():
        (tmp_path / file.name).symlink_to(file)
    for language in ("en", "ja"):
        (tmp_path / f"train_{language}_hint.txt.gz").unlink(missing_ok=True)
        (tmp_path / f"train_{language}_hint.txt").write_text(
            "\n".join(f"hint {n}" for n in range(30))
        )
    for hints, count in ((True, 30), (False, 0)):
        train = corpus.from_folder(tmp_path, *arguments, scopes=["broad"], hints=hints).splits[
            "train"
        ]
        assert sum(pair.source[0] == "hint" for pair in train) == count


def test_the_study_on_parallel_text_with_parses(tmp_path):
    usual, novel = (grammar.generate(300, "subj", held_out=held, seed=1) for held in (False, True))
    for name, examples in {"train": usual, "gen": novel}.items():
        (tmp_path / f"{name}.src").write_text("\n".join(e.sentence.text for e in examples))
        (tmp_path / f"{name}.tgt").write_text("\n".join(" ".join(e.translation) for e in examples))
    rows = [
        "".join(
            f"{i}\t{w.form}\t_\t_\t_\t_\t{w.head}\t{w.relation}\t_\t_\n"
            for i, w in enumerate(e.sentence.words, 1)
        )
        for e in usual + novel
    ]
    (tmp_path / "parses.conllu").write_text("\n".join(rows))
    preset = replace(SYNTAX, kept=(1.0,), beams=2)
    (record,) = run_study("syntax", preset, tmp_path / "out", "--data", tmp_path)["experiments"]
    assert record["sentences"] == {"train": 250, "validation": 20, "test": 30} | {
        "mask": 64,
        "mask validation": 20,
        "generalization": 30,
    }


def test_scored_sentences_carry_the_labels_that_verify_an_erasure(tmp_path):
    data = corpus.generated("translation", "iobj", SYNTAX.sizes, 0)
    run = SeedRun(data, SYNTAX, 0, torch.device("cpu"), tmp_path)
    (test, *_), (novel, *_) = run._data["test"], run._data["generalization"]
    assert "broad dependency" in test
    assert "narrow dependency" not in test
    marked = novel["narrow dependency"].nan_to_num().any(2)
    assert marked.any(1).all()
    assert not (marked & (novel["attention_mask"] == 0)).any()


def assert_scored_apart(data):
    sources = [{pair.source for pair in pairs} for pairs in data.splits.values()]
    assert sum(map(len, sources)) == len(set().union(*sources))
    scored = {p.source for name in ("test", "generalization") for p in data.splits.get(name, [])}
    assert all(scored.isdisjoint(row[0] for row in rows) for rows in data.features.values())


def test_no_generated_sentence_is_both_trained_on_and_scored():
    assert_scored_apart(corpus.generated("translation", "iobj", SYNTAX.sizes, 0))


@pytest.mark.parametrize(("folder", "count"), [("cogs", 3), ("cg_interp/objpp2subjpp", 8)])
def test_no_real_sentence_is_both_trained_on_and_scored(shared_data, folder, count):
    data = corpus.from_folder(shared_data / folder, "parsing", "subj", SYNTAX.sizes, 0)
    assert_scored_apart(data)
    assert len(data.features) == count


@pytest.mark.pretrained
@pytest.mark.release
def test_number_is_erased_from_a_pretrained_model(tmp_path, shared_data):
    text = (shared_data / "ud_ewt" / "en_ewt-ud-dev.conllu").read_text()
    short = [sentence for sentence in text.split("\n\n") if 7 <= sentence.count("\n") <= 11]
    short.sort(key=lambda sentence: "\tNNS\t" not in sentence)  # the probe needs plurals
    (tmp_path / "a.conllu").write_text("\n\n".join(short[:260]))
    pairs = shared_data / "blimp" / "determiner_noun_agreement_1.jsonl.gz"
    files = ("--treebank", tmp_path / "a.conllu", "--pairs", pairs)
    files += ("--model", "distilbert/distilgpt2")
    record = run_study("syntax", replace(SYNTAX, pairs=32), tmp_path / "out", *files)
    scores = {row["condition"]: row["score"] for row in record["scores"]}
    assert scores["erased"] + 0.1 < scores["random"]
    assert record["checks"][0]["probe_before"] > record["checks"][0]["majority"]


def outcome(whole=0.4, masked=(0.2, 0.5, 0.9), narrow=(0.3, 0.4, 0.5), verified=True):
    """A seed with these generalization scores, whose test score is perfect from step 1."""
    scores, findings, checks = [], [], []
    for step in range(3):
        cells = {
            ("whole", None, "intact", "generalization"): whole,
            ("subnetwork", None, "intact", "test"): min(step, 1),
            ("subnetwork", None, "intact", "generalization"): masked[step],
            ("subnetwork", "narrow x", "erased", "generalization"): narrow[step],
        }
        for key, score in cells.items():
            row = dict(zip(("model", "feature", "condition", "split"), key, strict=True))
            scores.append(
                row | {"step": step, "score": score, "low": score - 0.03, "high": score + 0.03}
            )
        at = {"step": step, "split": "generalization", "verdict": "relies on it"}
        findings += [at | {"model": "whole", "feature": name} for name in ("broad x", "narrow x")]
        checks.append(
            {"step": step, "model": "subnetwork", "feature": "narrow x", "verified": verified}
        )
    tables = {
        "settings": {"along": "step"},
        "scores": scores,
        "findings": findings,
        "checks": checks,
    }
    return Outcome(0, cl.CausalTest._build(tables), {"untrained, masked": 0.0}, [])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["reproduces", "reproduces"]),
        ({"narrow": (0, 0, 0.05)}, ["does not reproduce", "does not reproduce"]),
        ({"narrow": (0, 0, 0.5)}, ["reproduces", "does not reproduce"]),
        ({"masked": (0, 0.9, 0.9)}, ["reproduces", "does not reproduce"]),
        ({"whole": 0.9}, ["does not reproduce", "reproduces"]),
        ({"verified": False}, ["inconclusive", "inconclusive"]),
    ],
)
def test_each_finding_can_hold_and_can_fail(changes, expected):
    rows = judge([outcome(**changes)] * 3)
    assert [row["verdict"] for row in rows] == ["reproduces", *expected]
    mixed = judge([outcome(), outcome(), outcome(narrow=(0, 0, 0))])
    assert mixed[1]["verdict"] == "inconclusive (2 seeds for, 1 against, 0 unclear)"


@pytest.mark.parametrize(
    ("more", "message"), [("--data", "COGS files"), ("--pairs", "both --treebank")]
)
def test_bad_arguments_are_explained(tmp_path, capsys, more, message):
    assert cli.main(["study", "syntax", "--out", str(tmp_path / "out"), more, str(tmp_path)]) == 1
    assert message in capsys.readouterr().err

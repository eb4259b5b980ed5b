import torch

from compolens.studies.teacher_student import run as students

from small_studies import STUDENTS, run_study


def test_the_teacher_student_study_meets_its_targets():
    trials = [students.Trial("continuous", *kind, seed=0) for kind in _supports("continuous")]
    good, bad = (trial.run(students.PRESETS["quick"], torch.device("cpu")) for trial in trials)
    assert (good["checker"], bad["checker"], good["modules"]) == (True, False, 6)
    assert good["alignment"] >= 0.99
    assert good["ood_loss"] <= min(1e-5, bad["ood_loss"] / 100)


def _supports(codes):
    return [(s, students.teachers.TASK_SETS[codes, s][0]) for s in ("connected", "disconnected")]


def test_the_teacher_student_study_reports(tmp_path, monkeypatch, browse):
    monkeypatch.setattr(students, "_EXAMPLES", 48 * 24)
    results = run_study("teacher-student", STUDENTS, tmp_path)
    assert [run["checker"] for run in results["runs"]] == [True, False] * 6
    assert [run["method"] for run in results["runs"]] == [
        m for m in ("no penalty", "penalty", "bilevel") for _ in range(4)
    ]
    assert [run["modules"] for run in results["sweep"] if run["method"] == "no penalty"] == [
        6,
        12,
    ] * 2
    assert "0.67-0.85" in browse(tmp_path / "report.html").inner_text("body")

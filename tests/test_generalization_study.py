"""The study of whether the recombined score predicts generalization."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1] / "findings"))
study = importlib.import_module("generalization")


def test_the_figures_follow_from_the_stored_results():
    assert study.rewritten() == study.REPORT.read_text("utf-8"), "Run findings/generalization.py"


@pytest.mark.parametrize("family", study.FAMILIES)
def test_a_tiny_model_is_measured_like_the_stored_ones(family):
    run = study.measure("sum", family, held_out=2, width=8, seed=100, steps=10, levels=3)
    stored = json.loads(study.RESULTS.read_text("utf-8"))[0]
    assert run.keys() == stored.keys()
    assert run["combinations"].keys() == stored["combinations"].keys()
    values = np.array(list(run["combinations"].values()))
    assert values.shape == (len(study.PREDICTORS) + 1, 2)
    assert np.isfinite(values).all()

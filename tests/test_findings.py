"""The tables of findings are those that the committed results give."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "findings"))
write, claims = map(importlib.import_module, ("write", "claims"))


def test_the_tables_are_current():
    stale = [p.name for p in write.PAGES if write.rewritten(p) != p.read_text("utf-8")]
    assert stale == [], "Run: python findings/write.py"


@pytest.mark.parametrize("pattern", ["docs/findings.md", "findings/*.md"])
def test_no_claim_is_left_out(pattern):
    text = "".join(page.read_text("utf-8") for page in ROOT.glob(pattern))
    assert [claim.text for claim in claims.CLAIMS if claim.text not in text] == []


@pytest.mark.parametrize("above", [True, False])
@pytest.mark.parametrize(("effect", "wrong"), [(0, "reproduces"), (1, "does not")])
def test_a_wrong_outcome_is_rare_at_either_bound(above, effect, wrong):
    sign = 1 if above else -1
    claim = claims.Claim("", "", above=above, smallest=sign)
    draws = sign * (effect + np.random.default_rng(0).standard_normal((1000, 5)))
    found = [write.outcome(claim, list(values)) for values in draws]
    assert 0 < np.mean([wrong in outcome for outcome in found]) < 0.04
    assert np.mean(["not tested" not in outcome for outcome in found]) > 0.3


def test_an_effect_too_small_to_count_does_not_reproduce():
    claim = claims.Claim("", "", smallest=1)
    assert write.outcome(claim, [0.1, 0.11, 0.12, 0.11, 0.1]) == "**does not**"


def test_a_rule_that_the_control_passes_too_shows_nothing():
    claim, clear, none = claims.Claim("", "", smallest=0.5), [1.0, 1.1, 1.2, 1.1, 1.0], [0.1] * 5
    assert write.controlled(claim, clear, clear) == "**the control passes too**"
    assert (
        write.controlled(claim, clear, none)
        == write.controlled(claim, clear, [])
        == "**reproduces**"
    )
    assert write.controlled(claim, none, clear) == "**does not**"


def test_too_few_competent_models_test_nothing():
    assert write.outcome(claims.Claim("", ""), [1.0, 1.1, 1.2, 1.1]).startswith("not tested")


def test_an_experiment_with_one_model_shows_no_interval(monkeypatch):
    first = write.all_runs("syntax")[:1]
    assert "±" in write.experiments()
    monkeypatch.setattr(write, "all_runs", lambda _: first)
    assert "±" not in write.experiments()

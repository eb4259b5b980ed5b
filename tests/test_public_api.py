"""A program written against a release keeps working, unless CHANGELOG.md has its upgrade step."""

import ast
import re
from pathlib import Path

import pytest

import public_api

LOCKED = (Path(__file__).parent / "public_api.txt").read_text(encoding="utf-8").splitlines()
CHANGELOG = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
COMMON = {"seed": "0", "progress": "True", "ax": "None", "forward": "None", "accelerator": "None"}


def parsed(line):
    """The name, the positional arguments, and each keyword-only one's default."""
    name, bracket, rest = line.partition("(")
    found = ast.parse(f"def f({rest if bracket else ')'}: ...").body[0].args
    defaults = [value and ast.unparse(value) for value in found.kw_defaults]
    options = dict(zip((a.arg for a in found.kwonlyargs), defaults, strict=True))
    options |= {"**": ""} if found.kwarg else {}
    from_torch = name.endswith((".forward", ".train"))
    assert from_torch or not found.defaults, f"{name}: options are keyword-only"
    return name, [a.arg for a in found.args] + list(map(ast.unparse, found.defaults)), options


def breaks(old, new, changelog=""):
    """The names that changed, but for those that one entry of the changelog gives in full."""
    entries = [
        set(re.findall(r"\w+", " ".join(entry.split("`")[1::2])))
        for entry in changelog.split("\n- ")
    ]
    current = {name: rest for name, *rest in map(parsed, new)}
    for name, positional, options in map(parsed, old):
        now, offered = current.get(name, (None, {}))
        required = {option for option, default in offered.items() if default is None}
        # An option that was required may gain a default, but none may lose or change one.
        changed = {
            o for o, was in options.items() if o not in offered or was not in (None, offered[o])
        }
        changed = changed | (required - set(options)) if name in current else set()
        words = changed | set(re.findall(r"\w+", name.removeprefix("cl.")))
        if (now != positional or changed) and not any(words <= entry for entry in entries):
            yield name


def test_no_released_name_argument_default_or_flag_has_changed_unannounced():
    assert list(breaks(LOCKED, public_api.lines(), CHANGELOG)) == []


def test_nothing_is_public_without_being_locked():
    message = "If these are to stay for good, add these lines to tests/public_api.txt"
    assert sorted(set(public_api.lines()) - set(LOCKED)) == [], message


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("f(a, *, b=1, c=2)", False),
        ("g(a, *, b=1)", True),
        ("f(x, *, b=1)", True),
        ("f(a, *, b=2)", True),
        ("f(a)", True),
        ("f(a, *, b=1, c)", True),
    ],
)
def test_the_lock_tells_an_addition_from_a_break(new, broken):
    assert any(breaks(["f(a, *, b=1)"], [new])) == broken


@pytest.mark.parametrize(
    ("changelog", "broken"),
    [
        ("- `f` has `b=2`.", False),
        ("- `f` is faster.\n- `g` has `b=2`.", True),
        ("- f has b=2.", True),
    ],
)
def test_a_default_may_change_if_one_entry_names_it(changelog, broken):
    assert any(breaks(["f(a, *, b=1)"], ["f(a, *, b=2)"], changelog)) == broken


def test_common_arguments_mean_the_same_everywhere():
    for name, positional, options in map(parsed, public_api.lines()):
        assert all(options[key] == COMMON[key] for key in COMMON.keys() & options), name
        if positional[:2] == ["model", "data"]:
            assert {"batch_size", "seed", "progress"} <= options.keys(), name
        assert "ax" in options or not name.rpartition(".")[2].startswith("plot"), name

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compolens as cl
from compolens.neurons.formula import AND, CONCEPT, NOT, OR, chain, node, quoted

ROWS = torch.tensor(list(itertools.product([False, True], repeat=4)))
TRUTH = dict(zip("abcd", ROWS.T, strict=True))
CONCEPTS = cl.Concepts.from_masks(TRUTH)
STEPS = st.lists(st.tuples(st.sampled_from([AND, OR, NOT]), st.sampled_from("abcd")), max_size=7)


@pytest.mark.parametrize(
    "text", ["a OR b AND NOT c", "NOT a AND b OR d", "NOT (a OR b) AND (c OR NOT NOT d)", "((a))"]
)
def test_a_formula_means_what_it_would_in_python(text):
    python = text.replace("AND", "&").replace("OR", "|").replace("NOT", "~")
    formula = cl.Formula.parse(text)
    assert torch.equal(formula.evaluate(CONCEPTS), eval(python, dict(TRUTH)))
    assert cl.Formula.parse(str(formula)) == formula == eval(repr(formula), {"Formula": cl.Formula})


@settings(max_examples=300)
@given(st.text(min_size=1) | st.sampled_from(["AND", "NOT", "a OR b", '"', "\\", "=1+1", "\ud800"]))
def test_any_name_parses_back_and_is_no_spreadsheet_formula(name):
    formula = chain([(AND, node(CONCEPT, name=name)), (NOT, node("NEIGHBORS", name=name))])
    text = str(formula)
    assert cl.Formula.parse(text) == formula
    assert cl.Formula.parse(text).concepts == [name]
    assert text.isprintable()
    assert text[0] not in "=+-@0123456789"


def test_ordinary_names_stay_bare():
    names = ["hyp:tok:n't", "blue-c", "größe", "or", "traffic light", "NA"]
    assert list(map(quoted, names)) == [*names[:4], '"traffic light"', '"NA"']


@settings(max_examples=400)
@given(STEPS)
def test_simplifying_keeps_the_meaning_and_names_each_concept_once(steps):
    expected = TRUTH["a"]
    for operator, name in steps:
        term = ~TRUTH[name] if operator == NOT else TRUTH[name]
        expected = expected | term if operator == OR else expected & term
    if expected.any() and not expected.all():
        formula = chain((op, node(CONCEPT, name=name)) for op, name in [(AND, "a"), *steps])
        assert torch.equal(formula.evaluate(CONCEPTS), expected)
        assert formula.length == len(formula.concepts)


def test_chains_with_the_same_truth_table_are_equal():
    by_table = {}
    for first, *steps in itertools.product(
        "abc", *[list(itertools.product([AND, OR, NOT], "abc"))] * 3
    ):
        try:
            formula = chain((op, node(CONCEPT, name=name)) for op, name in [(AND, first), *steps])
        except ValueError:  # never true
            continue
        assert by_table.setdefault(tuple(formula.evaluate(CONCEPTS).tolist()), formula) == formula
    assert len(set(by_table.values())) == len(by_table) > 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a concept"),
        ("a AND", "expected a concept but found the end"),
        ("(a OR b", r"expected '\)'"),
        ("traffic light", "double quotes"),
        ("a and b", "AND, OR or XOR"),
        ('"a', "double quotes"),
        ("(" * 10**5 + "a" + ")" * 10**5, "more than 100 deep"),
        ("NOT " * 101 + "a", "more than 100 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_formula_names_its_fault(text, message):
    with pytest.raises(ValueError, match=message):
        cl.Formula.parse(text)


def test_the_deepest_and_a_very_long_formula_work():
    deep = "a"
    for level in range(100):
        deep = f"b {'AND' if level % 2 else 'OR'} ({deep})"
    for text, expected in ((deep, "b"), (" OR ".join(["a"] * 5000), "a")):
        formula = cl.Formula.parse(text)
        assert torch.equal(cl.Formula.parse(str(formula)).evaluate(CONCEPTS), TRUTH[expected])
        assert formula == cl.Formula.parse(text)


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match=r"Unknown concept 'aa'. Nearest names: 'a'"):
        cl.Formula.parse("b OR aa").evaluate(CONCEPTS)
    with pytest.raises(ValueError, match="with_neighbors"):
        cl.Formula.parse("NEIGHBORS(a)").evaluate(CONCEPTS)


def test_xor_binds_between_and_and_or():
    formula = cl.Formula.parse("a OR b XOR c AND NOT d")
    assert str(formula) == "a OR (b XOR (c AND NOT d))"
    a, b, c, d = table = torch.cartesian_prod(*[torch.tensor([False, True])] * 4).T
    concepts = cl.Concepts.from_masks(dict(zip("abcd", table, strict=True)))
    assert torch.equal(formula.evaluate(concepts), a | (b ^ (c & ~d)))

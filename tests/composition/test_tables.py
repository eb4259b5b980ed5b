"""The forms of a table, what is refused, and what a result gives."""

import io

import datasets
import pandas
import pytest
import torch
import transformers
from PIL import Image

import compolens as cl

import cases
from checks import untouched
from composers import Composer

MODEL = Composer("table", (2, 3))
ROWS = MODEL.rows(12)


def changed(**columns):
    return [row | {key: f(row) for key, f in columns.items()} for row in ROWS]


def test_all_forms_of_a_table_give_one_result():
    table = pandas.DataFrame(ROWS)
    gaps = pandas.concat([table[:5], pandas.DataFrame([{}]), table[5:]], ignore_index=True)
    listed = changed(input=lambda row: row["input"].tolist())
    as_text = changed(a=lambda row: "+-"[row["a"]], answer=lambda row: str(row["answer"]))
    forms = [as_text, table, gaps, table.to_dict("list"), datasets.Dataset.from_list(listed)]
    expected = MODEL.tested(ROWS).to_frame()
    for form in forms:
        pandas.testing.assert_frame_equal(MODEL.tested(form).to_frame(), expected)
    by_list = MODEL.tested(ROWS, groups=[row["group"] for row in ROWS], batch_size=7)
    assert by_list.to_frame()["recombined"].equals(expected["recombined"])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (changed(a=lambda row: 1), {}, "'a' has 1 level, but needs 2 to 40"),
        (changed(a=lambda row: row["input"][3]), {}, "'a' has 72 levels"),
        (changed(a=lambda row: row["a"] or None), {}, "Row 0 of data has no 'a'"),
        (changed(answer=lambda row: row["group"] % 2), {}, "must follow from the factors"),
        (changed(answer=lambda row: row["a"]), {}, "never changes with 'b'"),
        (changed(answer=lambda row: row["answer"] + 1), {}, "6 is none of the model's 6 outputs"),
        (changed(answer=lambda row: row["answer"] / 2), {}, "An answer is text"),
        (changed(answer=lambda row: f"x{row['answer']}"), {}, "pass readout=True"),
        (changed(a=lambda row: ["no", "No", "yes"][row["a"] * 2 or row["b"] % 2]), {}, "case"),
        ([row for row in ROWS if row["a"] == row["b"] % 2], {}, "'a' is a function of 'b'"),
        (changed(input=lambda row: None), {}, "Row 0 of data has no 'input'"),
        (ROWS, {"answer": "label"}, "no column 'label'"),
        (ROWS, {"answer": "a"}, "other than the answer's"),
        (ROWS, {"answer": None, "readout": False}, "needs a readout"),
        (ROWS, {"positions": 3}, "no axis of positions"),
        (pandas.read_csv(io.StringIO("a;b;answer\n1;2;3")), {}, "sep=';'"),
    ],
)
def test_a_table_that_cannot_be_tested_is_refused(rows, options, message):
    with untouched(MODEL), pytest.raises(ValueError, match=message):
        MODEL.tested(rows, **options)


def test_text_beside_the_input_of_a_model_without_a_tokenizer_is_a_label():
    labelled = [row | {"text": f"a is {row['a']}"} for row in ROWS]
    assert str(MODEL.tested(labelled)) == str(MODEL.tested(ROWS))


def test_a_grid_without_a_case_is_inconclusive_and_not_refused():
    model = Composer("sum", (2, 2))
    result = model.tested([row for row in model.rows() if not (row["a"] and row["b"])])
    assert (result.verdict, "No case can be built" in str(result)) == ("inconclusive", True)
    assert result.plot() is not result.plot_combinations()


def test_classes_go_by_name_and_pictures_through_the_models_preprocess():
    preprocess = cases.noise(3, 32, 32)
    model = cl.HookedResNet(
        cases.resnet(),
        preprocess=lambda image: preprocess(image.getpixel((0, 0))[0]),
        class_names=["Cat", "Dog", "Fox"],
    )
    rows = [{"image": Image.new("L", (4, 4), n), "a": n % 2, "b": n // 2 % 2} for n in range(24)]
    results = [
        cl.composition_test(
            model,
            [row | {"answer": names[row["a"] + row["b"]]} for row in rows],
            factors=["a", "b"],
            sites="layer4",
            progress=False,
        )
        for names in (["fox", "cat", "dog"], [2, 0, 1])
    ]
    assert results[0].combinations()["accuracy"].equals(results[1].combinations()["accuracy"])
    assert not results[0].settings["readout"]
    part, x = results[0].parts()["a"], torch.randn(5, 8, 3, 3)
    moved = part.set(x, part.levels[1])
    torch.testing.assert_close(
        part.read(moved).flatten(), part.levels[1].expand(5), atol=1e-3, rtol=0
    )
    assert (moved - x).std((2, 3)).max() < 1e-5  # the same at every pixel


def test_a_result_is_saved_whole(tmp_path):
    model = Composer("table", (3, 3), misread=(1, 1))
    result = model.tested([row | {"a": f"$<b>{row['a']}$"} for row in model.rows(16)])
    result.save(tmp_path / "result")
    loaded = cl.load(tmp_path / "result")
    assert str(loaded) == str(result)
    assert loaded.combinations().equals(result.combinations())
    assert torch.equal(loaded.parts()["b"].readout, result.parts()["b"].readout)
    cl.write_report(loaded, path=tmp_path / "report.html")
    assert "<b>1" not in (tmp_path / "report.html").read_text()


def test_a_part_swaps_one_factor_in_ones_own_run():
    parts = MODEL.tested(ROWS).parts()
    x = torch.stack([row["input"] for row in MODEL.rows(3, seed=5)])
    with cl.edited(MODEL, sites="first", edit=lambda x, _: parts["b"].set(x, parts["b"].levels[2])):
        answers = MODEL(x).argmax(1).tolist()
    assert answers == [MODEL.answers[MODEL.cell((row["a"], 2))] for row in MODEL.rows(3)]


def tense_and_number(nouns):
    times, verbs = ["Right now", "Back then"], [[" is", " are"], [" was", " were"]]
    return [
        {"text": f"{times[t]}, the {noun}{'s' * n} at the lake", "answer": verbs[t][n]}
        | {"tense": t, "number": n, "noun": noun}
        for noun in nouns.split()
        for t in (0, 1)
        for n in (0, 1)
    ]


@pytest.mark.pretrained
def test_distilgpt2_adds_up_tense_and_number_with_or_without_shortcuts():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = tense_and_number("actor boy doctor farmer girl guard judge king nurse pilot")
    options = {"factors": ["tense", "number"], "groups": "noun", "progress": False}
    options |= {"sites": "transformer.h.4"}
    fast = cl.composition_test(model, rows, **options)
    with model.transformer.drop.register_forward_hook(lambda *_: None):  # whole prompts, then
        plain = cl.composition_test(model, rows, cache_gb=0, **options)
    pandas.testing.assert_frame_equal(fast.to_frame(), plain.to_frame(), atol=1e-3)
    assert fast.verdict == "additive"
    with pytest.raises(ValueError, match="far likelier with a space"):
        cl.composition_test(model, [r | {"answer": r["answer"][1:]} for r in rows], **options)
    with pytest.raises(ValueError, match="start of another"):
        cl.composition_test(
            model, [r | {"answer": r["answer"].replace("are", "is it")} for r in rows], **options
        )

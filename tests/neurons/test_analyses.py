import csv
import inspect
import io

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl

from checks import untouched
from dense import assert_same_results, blobs, explain, randn, random_masks

NAMES = ["a", "b", "$x^{ $", '<img src=x onerror="alert(1)">', "=cmd|' /C calc'!A0"]
MASKS = dict(zip(NAMES, random_masks(5, (200,)).values(), strict=True))
A, B, MATH, MARKUP, COMMAND = MASKS.values()
UNITS = torch.stack([A | B, B | A, A, MATH, MARKUP, COMMAND, A & ~A], 1) * (1 + randn(200, 7).abs())


@pytest.fixture(scope="module")
def found():
    return explain(UNITS, MASKS, threshold=0, length=2)


def test_uniqueness_counts_equivalent_formulas_together(found):
    longest = found.uniqueness().query("length == 2")
    assert list(longest["units"]) == [2, 1, 1, 1, 1]
    assert cl.Formula.parse(longest["formula"].iloc[0]) == cl.Formula.parse("a OR b")
    assert sum(bar.get_height() for bar in found.plot_uniqueness().patches) == 12


def test_accuracy_is_taken_where_a_unit_fires_and_a_label_is_known(found):
    correct = torch.where(MATH, torch.nan, B.float())
    row = found.accuracy_when_firing(correct).iloc[2]
    assert (row.samples, row.accuracy) == (
        (A & ~MATH).sum(),
        pytest.approx(B[A & ~MATH].float().mean()),
    )
    assert len(found.plot_accuracy(correct).collections[0].get_offsets()) == 5
    with pytest.raises(ValueError, match="predictions == labels"):
        found.accuracy_when_firing(torch.arange(200))


def test_class_drivers_are_the_heaviest_units_of_each_sign(found):
    weights = torch.tensor([0.1, -2, 3, 1, -0.5, 0.2, -1])
    assert list(found.class_drivers(weights, top=2)["unit"]) == [2, 3, 6, 1]
    ax = found.plot_class_drivers(weights)
    ax.figure.canvas.draw()  # a name that is broken mathematics would raise here
    assert ax.get_yticklabels()[1].get_text() == '3: "$x^{ $"'
    some = explain(UNITS, MASKS, threshold=0, units=[5, 2]).class_drivers(weights)
    assert some[["unit", "weight"]].to_numpy().tolist() == [[2, 3], [5, pytest.approx(0.2)]]
    with pytest.raises(ValueError, match="each of the site's 7 units"):
        found.class_drivers(weights[:3])


def test_top_samples_and_firing_are_those_of_the_raw_maps():
    values = randn(50, 2, 4, 4)
    found = explain(values, blobs(4, 50, 8), top_fraction=0.03)
    peaks, places = values[:, 1].flatten(1).max(1)
    top, order = found.top_samples().query("unit == 1"), peaks.topk(8).indices
    assert (list(top["sample"]), list(top["position"])) == (order.tolist(), places[order].tolist())
    assert torch.equal(found.fires(1), peaks > found.to_frame()["threshold"][1])


def test_the_plot_shows_the_mean_of_each_score(found):
    means = found.by_length().groupby("length").mean(numeric_only=True)
    *lines, chance = [list(line.get_ydata()) for line in found.plot().lines]
    assert chance[0] == found.to_frame()["chance_iou"].mean()
    assert lines == [list(means[name]) for name in ("iou", "shuffled_iou", "held_out_iou")]


def test_saving_keeps_everything(found, tmp_path):
    found.save(tmp_path / "found")
    loaded = cl.Explanations.load(tmp_path / "found")
    assert_same_results(loaded, found)
    assert (loaded.settings, str(loaded), repr(loaded)) == (found.settings, str(found), repr(found))
    assert torch.equal(loaded.fires(2), A)
    assert torch.equal(loaded.held_out, found.held_out)


def test_names_stay_text_in_a_spreadsheet_and_a_notebook(found):
    cells = [row["formula"] for row in csv.DictReader(io.StringIO(found.to_frame().to_csv()))]
    assert [cl.Formula.parse(cell).concepts for cell in cells[3:6]] == [
        [name] for name in NAMES[2:]
    ]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    assert "<img" not in found._repr_html_() + cl.Concepts.from_masks(MASKS)._repr_html_()


def test_the_report_sorts_searches_and_keeps_names_as_text(found, tmp_path, browse):
    texts = [f"</p><script>alert(1)</script> sentence{index}." for index in range(200)]
    cl.neuron_report(found, tmp_path / "new" / "report.html", samples=texts)
    page = browse(tmp_path / "new" / "report.html")

    def shown():
        return page.locator(".units tbody tr:visible td:first-child").all_inner_texts()

    page.get_by_role("button", name="unit").click()
    page.get_by_role("button", name="unit").click()
    assert shown() == list("6543210")
    page.get_by_role("button", name="chance").click()
    chance = found.to_frame().sort_values("chance_iou", ascending=False, kind="stable")
    assert shown() == list(map(str, chance["unit"]))
    page.get_by_role("searchbox").fill("ONERROR")
    assert shown() == ["4"]
    row = page.locator(".units tbody tr:visible").inner_text()
    assert str(found.formula(4)) in row
    assert texts[UNITS[:, 4].argmax()] in row


def test_the_page_starts_with_its_table_filters_it_and_links_each_unit(tmp_path, browse):
    masks = dict(zip(["car", "carrot", "sky"], random_masks(3, (300,)).values(), strict=True))
    car, carrot, sky = masks.values()
    units = torch.stack(
        [carrot, sky & ~car, car ^ (randn(300) > 1.5), car, randn(300, seed=7) > 0], 1
    )
    options = {"site": "0", "threshold": 0.5, "progress": False}
    model, concepts = nn.Sequential(nn.Identity()), cl.Concepts.from_masks(masks)
    found = cl.explain_neurons(model, units + 0.01 * randn(300, 5), concepts, **options)
    cl.neuron_report(found, tmp_path / "units.html")
    page = browse(tmp_path / "units.html")
    shown = page.locator(".units tbody tr:visible td:first-child").all_inner_texts
    heading = page.locator("dialog h3").inner_text
    lead = "Model: Sequential. Site: 0. Threshold: a unit is active above 0.5."
    assert page.locator("h1 + p").inner_text() == lead
    assert page.locator(".units table").bounding_box()["y"] < 600
    assert shown()[3:] == ["2", "4"]
    page.get_by_label("beats chance").check()
    assert len(shown()) == 4
    page.get_by_role("searchbox").fill("Car")
    assert shown() == ["3", "2"]
    page.get_by_role("searchbox").fill("car")
    assert shown() == ["3", "2"]
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Concept").select_option("car")
    page.get_by_role("link", name="3").click()
    for key, unit in (("ArrowRight", 2), ("ArrowRight", 2), ("ArrowLeft", 3)):
        page.keyboard.press(key)
        assert (heading(), page.evaluate("location.hash")) == (f"Unit {unit}: car", f"#unit-{unit}")
    page.goto(page.url.partition("#")[0] + "#unit-0")
    page.reload()
    assert heading() == "Unit 0: carrot"


def test_a_correlation_that_comes_from_the_firing_rate_is_shown_to():
    """Units are noise, and those that fire often do so on samples that the model gets wrong."""
    correct, rates = randn(1500) > 0, torch.linspace(0, 1, 60)
    units = randn(1500, 60, seed=1) + 2 * rates * (1 - 0.5 * correct[:, None]) > 1.2
    found = explain(units, random_masks(12, (1500,), seed=2, density=0.5))
    table, each = found.accuracy_correlation(correct), found.accuracy_when_firing(correct)
    table = table.set_index("score")
    assert list(each["firing_rate"]) == pytest.approx(units.double().mean(0).tolist())
    assert table.loc["iou", "correlation"] == pytest.approx(each["iou"].corr(each["accuracy"]))
    assert max(table.loc[["iou", "shuffled_iou"], "correlation"]) < -0.6
    assert abs(table.loc["held_out_iou", "firing_rate_fixed"]) < 0.3
    legend = [text.get_text() for text in found.plot_accuracy(correct).get_legend().texts]
    assert ("firing rate held fixed" in legend[0], "shuffled" in legend[1]) == (True, True)


def test_units_are_counted_by_concept_and_by_kind():
    names = ["pos:A", "dep:nmod:poss", "hyp:tok:10:30", "sky"]
    a, b, c, d = (masks := dict(zip(names, random_masks(4, (600,)).values(), strict=True))).values()
    units = torch.stack([a, a & ~b, b, c, d, randn(600, seed=5) > 0], 1)
    found = explain(units, masks)
    assert (found.units("pos:*"), found.units(["dep:*", "sky"])) == ([0, 1], [2, 4])
    assert found.by_concept().iloc[0].tolist() == ["pos:A", "pos", 2]
    assert dict(found.by_kind().to_numpy()) == {"pos": 2, "dep": 1, "hyp:tok": 1, "label": 1}
    assert [bar.get_width() for bar in found.plot_concepts().patches] == [2, 1, 1, 1]


def test_a_kind_that_is_never_the_best_is_plotted_too():
    common, rare = randn(600) > 0, randn(600, seed=1) > 0.8
    found = explain((common | rare)[:, None], {"pos:A": common, "dep:b": rare})
    ax = found.plot_concepts()
    assert len({bar.get_facecolor() for bar in ax.patches}) == 2
    assert [t.get_text() for t in ax.get_legend().texts] == ["pos: best for 1", "dep: best for 0"]


def test_a_printout_starts_with_the_evidence_and_not_the_fit():
    masks = random_masks(200, (300,), density=0.02) | {"real": randn(300) > 0}
    noisy = masks["real"] ^ (randn(300, seed=1) > 0.9)
    held = explain(noisy[:, None], masks).held_out
    found = explain(torch.stack([masks["c0"] & ~held, noisy], 1), masks)
    assert list(found.to_frame()["iou"] == 1) == [True, False]
    assert str(found).splitlines()[1].split()[:2] == ["1", "real"]


class RedOnBlue(nn.Module):
    """Says 1 if an image has both red and blue."""

    def forward(self, images):
        both = images[:, [0, 2]].amax((2, 3)).amin(1)
        return torch.stack([1 - both, both], 1)


def coloured_boxes():
    """Red boxes on the first third, green ones on the rest; blue corners on the last third."""
    images = torch.zeros(90, 3, 24, 24)
    images[:30, 0, 2:10, 4:12] = images[30:, 1, 12:20, 12:20] = 1
    images[60:, 2, ::23, ::23] = 1
    images[:, 1, 23, 1] = torch.arange(90) / 1000  # no two are equal
    masks = {"red": images[:, 0, ::2, ::2] > 0, "green": images[:, 1, ::2, ::2] > 0}
    return images, cl.Concepts.from_masks(masks)


def test_pasting_what_a_model_looks_for_beats_a_random_patch(tmp_path):
    (images, concepts), model = coloured_boxes(), RedOnBlue().train()
    with untouched(model):
        result = cl.paste_test(model, images, concepts, formula="red", target=1, progress=False)
    trials = result.trials
    assert sorted(trials["sample"]) == list(range(90))
    assert list(trials["after"]) == list(trials["sample"] >= 60)
    assert list(trials["after_random"]) == list(
        (trials["sample"] >= 60) & (trials["pasted_random"] < 30)
    )
    assert result.p_value == pytest.approx(0.5 ** (30 - trials["after_random"].sum()))
    assert [bar.get_width() for bar in result.plot().patches] == list(result.to_frame()["success"])
    assert model(torch.stack(result.examples)).argmax(1).all()
    assert cl.paste_test(model, images, concepts, formula="green", target=1).p_value > 0.5
    result.save(tmp_path / "paste")
    loaded = cl.PasteTest.load(tmp_path / "paste")
    assert (repr(loaded), loaded.trials.equals(trials)) == (repr(result), True)
    assert torch.equal(loaded.examples[-1], result.examples[-1])


class TwoPaths(nn.Sequential):
    """Channel 0 finds red, and so does a path around it. `through` is the channel's share."""

    class_names = ("other", "red, crimson")

    def __init__(self, through):
        super().__init__(nn.Identity())
        self.through = through

    def forward(self, images):
        red = self.through * self[0](images)[:, 0] + (1 - self.through) * images[:, 0]
        return torch.stack([torch.full((len(images),), 0.5), red.amax((1, 2))], 1)


@pytest.mark.parametrize("through", [0, 0.75])
def test_a_paste_shows_how_much_of_its_effect_goes_through_the_unit(through, tmp_path):
    (images, concepts), model = coloured_boxes(), TwoPaths(through)
    images[:30, 0] *= 0.4  # too faint for the class, so these can give patches
    images[30:, 0] = 0.1
    options = {"site": "0", "threshold": 0.3, "held_out": 0, "progress": False}
    small = cl.Concepts.from_masks({"red": images[:, 0] > 0.3})
    watched = {"explanations": cl.explain_neurons(model, images, small, **options), "unit": 0}
    with untouched(model):
        cl.paste_test(model, images, concepts, target="crimson", **watched).save(tmp_path)
    result = cl.load(tmp_path)
    rise, _, undone, control = result.through_unit()["change"]
    assert (rise > 0.1, undone, control) == (True, pytest.approx(through * rise, abs=0.02), 0)
    assert ("that part goes through" in result.explanation) == bool(through)
    first, ax = result.trials.iloc[0], result.plot_examples()
    assert first["response_before"] == images[int(first["sample"]), 0].max()
    assert ax.texts[1].get_text() == f"other\nunit 0: {first['response_after']:.3g}"
    before = ax.images[0].get_array() / 255
    assert np.abs(before - images[int(first["sample"])].permute(1, 2, 0).numpy()).max() < 0.01
    with pytest.raises(ValueError, match="No class is 'rde'"):
        cl.paste_test(model, images, concepts, target="rde", **watched)
    options = {"formula": "red", "target": "b", "trials": 2}
    assert (
        cl.paste_test(model, images, small, class_names={"b": 1, "a": 0}, **options).settings[
            "target"
        ]
        == 1
    )
    with pytest.raises(ValueError, match="numbered from 0"):
        cl.paste_test(model, images, small, class_names={1: "b", 2: "a"}, **options)


class Reversed(nn.Module):
    """A dictionary whose last feature is channel 0."""

    def encode(self, x):
        return x.flip(1)

    decode = encode


def test_a_feature_is_held_and_silenced_by_region_as_its_channel_is():
    model, sae, results = TwoPaths(0.75), Reversed(), []
    red = (masks := blobs(1, 160, 12))["c0"]
    images = torch.cat([0.5 * red[:, None] - 0.1, 0.1 * randn(160, 2, 12, 12)], 1)
    concepts = cl.Concepts.from_masks(masks)
    options = {"site": "0", "threshold": 0.3, "progress": False}
    for unit, encode, given in ((0, None, None), (2, sae.encode, {"0": sae})):
        found = cl.explain_neurons(model, images[:80], concepts[:80], encode=encode, **options)
        own = {"explanations": found, "dictionaries": given, "progress": False}
        pasted = cl.paste_test(model, images, concepts, target=1, unit=unit, **own)
        silenced = cl.concept_test(model, images, concepts, concept="c0", regions=True, **own)
        results.append([*pasted.through_unit()["change"], *silenced.to_frame()["score"]])
    assert (results[1], results[0][2] > 0.05) == (pytest.approx(results[0]), True)
    with pytest.raises(ValueError, match="dictionaries= must map"):
        cl.paste_test(model, images, concepts, target=1, unit=2, explanations=found)
    with pytest.raises(TypeError, match="unit= too"):
        cl.paste_test(model, images, concepts, target=1, formula="c0", dictionaries=given)


def test_only_one_sample_of_a_group_is_a_trial():
    images, concepts = coloured_boxes()
    groups = np.arange(len(images)) // 10
    result = cl.paste_test(RedOnBlue(), images, concepts, formula="red", target=1, groups=groups)
    assert sorted(result.trials["sample"] // 10) == list(range(9))


def test_no_patch_is_cut_from_an_image_of_the_target():
    images, concepts = coloured_boxes()
    images[:30, 2, 0, 0] = 1
    with pytest.raises(ValueError, match="Nothing can be pasted"):
        cl.paste_test(RedOnBlue(), images, concepts, formula="red", target=1)


def test_inserting_a_word_turns_the_formula_true(tmp_path):
    rng = np.random.default_rng(0)
    words = ["nobody", "cat", "runs", "sleeps", "now", "here"]
    pairs = [tuple(" ".join(rng.choice(words, 2)) for _ in range(2)) for _ in range(80)]

    def forward(model, batch):
        return torch.tensor([[0.5, "nobody" in h and "cat" not in p] for p, h in batch])

    options = {"target": 1, "forward": forward, "batch_size": 7}
    arguments = (nn.Identity(), pairs, cl.Concepts.from_pairs(pairs))
    result = cl.paste_test(*arguments, formula="hyp:tok:nobody AND NOT pre:tok:cat", **options)
    eligible = [i for i, (p, h) in enumerate(pairs) if "nobody" not in h and "cat" not in p]
    assert sorted(pairs[i] for i in result.trials["sample"]) == sorted({pairs[i] for i in eligible})
    assert list(result.to_frame()["success"]) == [1, 0]
    premise, hypothesis = pairs[result.trials["sample"][0]]
    assert (result.examples[0][0], result.examples[0][1].replace("nobody ", "")) == (
        premise,
        hypothesis,
    )
    result.save(tmp_path / "paste")
    assert cl.PasteTest.load(tmp_path / "paste").examples == result.examples
    with pytest.raises(ValueError, match="no word to insert"):
        cl.paste_test(*arguments, formula="NOT hyp:tok:cat", **options)


def test_the_settings_hold_every_argument_that_shapes_a_result(found):
    (images, concepts), model = coloured_boxes(), nn.Sequential(nn.Identity())
    options = {"site": "0", "batch_size": 30, "encode": lambda x: x[..., ::2, ::2]}
    options["held_out"] = 0
    results = {
        cl.explain: found,
        cl.explain_neurons: cl.explain_neurons(model, images, concepts, **options),
        cl.paste_test: cl.paste_test(RedOnBlue(), images, concepts, formula="red", target=1),
    }
    for function, result in results.items():
        parameters = inspect.signature(function).parameters.values()
        named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        assert named - set(result.settings) <= {"progress", "accelerator"}
    settings = results[cl.explain_neurons].settings
    assert (settings["encode"], settings["mask"], settings["batch_size"]) == (True, False, 30)


@pytest.mark.parametrize(
    ("threshold", "low", "high"),
    [
        (None, None, None),
        (0, 0, None),
        ((-np.inf, 2), None, 2),
        ((torch.arange(7) / 8, 3), [n / 8 for n in range(7)], 3),
    ],
)
def test_the_settings_keep_the_threshold_and_the_units(tmp_path, threshold, low, high):
    found = explain(UNITS, MASKS, threshold=threshold, units=torch.tensor([5, 2]))
    found.save(tmp_path)
    for settings in (found.settings, cl.Explanations.load(tmp_path).settings):
        assert (settings["threshold"], settings["upper_threshold"]) == (low, high)
        assert settings["units"] == [5, 2]

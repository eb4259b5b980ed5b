"""One unit on its samples: in `plot_unit`, in `top_samples`, and on a page."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compolens as cl
from compolens.neurons.views import stored
from compolens.neurons.views.viewer import REGIONS
from compolens.report import neurons as report

import cases
import released
from dense import active, blobs, explain, randn, random_masks

WORDS = ["the", "cat", "didn't", "see", "a", "hippopotamus", "café", "<b>", "$x^{"]
RNG = np.random.default_rng(0)
SENTENCES = [[str(word) for word in RNG.choice(WORDS, RNG.integers(3, 20))] for _ in range(60)]
TEXTS = [" ".join(words) for words in SENTENCES]
TOKENIZER = cases.small_tokenizer(["the cat see a hippo ippopot"])


def pieces(text):
    return TOKENIZER.tokenize(text)


def detector(*tokens):
    """A model with a unit for each token, and a little noise."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(len(TOKENIZER), len(tokens)))
    model[0].weight.data.uniform_(0, 0.5)
    model[0].weight.data[TOKENIZER.convert_tokens_to_ids(tokens), range(len(tokens))] = 2
    model.tokenizer = TOKENIZER
    return model


def explained(concepts, side="right"):
    batch = TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    options = {"site": "0", "threshold": 1, "progress": False}
    options["forward"] = lambda model, batch: model(batch["input_ids"])
    return cl.explain_neurons(detector("Ġcat", "m"), [dict(batch)], concepts, **options)


@pytest.fixture(scope="module")
def found():
    return explained(cl.Concepts.from_parses(SENTENCES, tokenizer=TOKENIZER))


@pytest.mark.parametrize(
    ("samples", "marked"),
    [
        (TEXTS, "m"),
        (SENTENCES, "hippopotamus"),
        ([[(word, "X") for word in words] for words in SENTENCES], "m"),
        ([pieces(text) for text in TEXTS], "m"),
    ],
)
def test_texts_words_parses_and_tokens_are_marked_at_the_right_place(
    found, samples, marked, tmp_path
):
    found.save(tmp_path)
    table = cl.Explanations.load(tmp_path).top_samples(samples=samples)
    assert table.groupby("unit")["token"].agg(set).tolist() == [{"cat"}, {marked}]
    assert all(token in text for token, text in zip(table["token"], table["text"], strict=True))


@pytest.mark.parametrize("side", ["left", "right"])
def test_they_are_marked_without_parses_too(side):
    found = explained(cl.Concepts.from_sets(map(set, SENTENCES)), side)
    for samples in (TEXTS, SENTENCES, list(map(pieces, TEXTS))):
        assert set(found.top_samples(samples=samples)["token"]) == {"cat", "m"}


def test_what_cannot_be_matched_is_not_marked(found):
    with pytest.warns(UserWarning, match="cannot be matched"):
        assert found.top_samples(samples=TEXTS[::-1])["token"].isna().all()
    values = randn(60, 1, 200)
    with pytest.warns(UserWarning, match="cannot be matched"):
        table = explain(values, random_masks(2, (60, 200))).top_samples(samples=SENTENCES)
    assert table["token"].isna().all()
    with pytest.raises(ValueError, match="same samples"):
        found.plot_unit(0, samples=TEXTS[1:])


@pytest.mark.parametrize("threshold", [1.0, (1.0, 2.0)])
def test_tokens_are_shaded_by_their_own_values(threshold):
    values, masks = randn(90, 3, 50).bfloat16().float(), random_masks(3, (90, 50))
    batches, concepts = list(values.mT.split(7)), cl.Concepts.from_masks(masks)
    options = {"site": "0", "threshold": threshold, "progress": False}
    found = cl.explain_neurons(nn.Sequential(nn.Identity()), batches, concepts, **options)
    for example in stored.examples(found._numbers, 2)[: stored.TOP]:
        around = values[example.sample, 2, max(example.peak - 20, 0) :][:32]
        assert example.context[: len(around)].tolist() == around.tolist()
    low, high = found._numbers["histogram_range"][2]
    expected = np.histogram(values[:, 2], 32, (low, high))[0]
    assert np.abs(found._numbers["histogram"][2] - expected).sum() < 10


def test_the_regions_are_those_of_the_unit_and_of_its_formula():
    values, concepts = randn(50, 2, 4, 4), cl.Concepts.from_masks(blobs(4, 50, 8))
    found = explain(values, concepts, top_fraction=0.1)
    unit = active(values, top=0.1, size=(8, 8))[0][:, 1]
    formula, examples = (
        found.formula(1).evaluate(concepts),
        stored.examples(found._numbers, 1),
    )
    figure = found.plot_unit(1, samples=randn(50, 3, 16, 16)).figure
    panels = [panel for panel in figure.axes if panel.images]
    assert (len(panels), len({example.sample for example in examples})) == (10, 10)
    for example, panel in zip(examples, panels, strict=True):
        n, centres = example.sample, (np.mgrid[:8, :8][::-1].reshape(2, -1).T + 0.5) / 8
        for color, region in zip(REGIONS.values(), (unit[n], formula[n]), strict=True):
            lines = [line.get_path() for line in panel.lines if line.get_color() == color]
            inside = sum((line.contains_points(centres) for line in lines), np.zeros(64)) % 2
            assert inside.tolist() == region.flatten().tolist()
        regions = (unit[n] & ~formula[n], formula[n] & ~unit[n])
        assert example.role == "most active" or regions[example.role == "formula alone"].any()


def test_a_figure_for_a_paper_has_a_layout_a_heat_map_file_names_and_real_fonts(tmp_path):
    values, files = randn(30, 1, 4, 4).relu(), [tmp_path / f"photo{n}.png" for n in range(30)]
    for file in files:
        Image.new("RGB", (8, 8), "red").save(file)
    found = explain(values, blobs(3, 30, 8), top_fraction=0.1, held_out=0)
    ax = found.plot_unit(0, samples=files, layout=(1, 3), heat_map=True)
    top = values.amax((1, 2, 3)).topk(3).indices
    for sample, panel, caption in zip(top, ax.figure.axes[1:], ax.texts[2:], strict=True):
        expected = 255 * values[sample, 0] / values.max()
        assert np.abs(panel.images[1].get_array() - expected.numpy()).max() < 0.51
        assert caption.get_text().startswith(files[sample].name)
    ax.figure.savefig(tmp_path / "unit.pdf")
    assert b"Type3" not in (pdf := (tmp_path / "unit.pdf").read_bytes())
    assert b"FontFile2" in pdf


def test_an_image_is_shown_with_the_crop_of_its_masks(tmp_path):
    def middle(picture):
        return torch.tensor(np.array(picture.resize((16, 8)))[:, 4:12] / 255).permute(2, 0, 1)

    maps = np.random.default_rng(0).integers(2, size=(20, 8, 16), dtype=np.uint8)
    pictures = [Image.fromarray(255 * labels) for labels in maps]
    concepts = cl.Concepts.from_label_maps(maps, ["dark", "light"], preprocess=middle, size=8)
    options = {"site": "0", "threshold": 0.5, "held_out": 0, "progress": False}
    cl.explain_neurons(nn.Sequential(nn.Identity()), pictures, concepts, **options).save(tmp_path)
    panel = cl.Explanations.load(tmp_path).plot_unit(0, samples=pictures).figure.axes[1]
    assert (panel.images[0].get_array()[..., 0] > 0).tolist() == (maps[0, :, 4:12] > 0).tolist()


def test_a_figure_keeps_text_as_text_and_draws_any_unit(found):
    ax = found.plot_unit(0, samples=SENTENCES)
    ax.figure.canvas.draw()  # broken mathematics would raise here
    assert {text.get_text() for text in ax.texts if text.get_weight() == "bold"} == {
        "Unit 0: tok:cat",
        "cat",
    }
    old = released.result("Explanations")
    for unit in old.to_frame()["unit"]:
        assert f"Unit {unit}" in old.plot_unit(unit).texts[0].get_text()


def test_a_click_opens_a_units_view(found, tmp_path, browse):
    cl.neuron_report(found, tmp_path / "text.html", samples=SENTENCES)
    page = browse(tmp_path / "text.html")
    assert set(page.locator("mark").all_inner_texts()) == {"cat", "hippopotamus"}
    page.locator("tr[data-row='1']").click()
    view = page.locator("dialog")
    assert view.locator("h3").inner_text() == "Unit 1: tok:hippopotamus"
    assert set(view.locator(".active.holds").all_inner_texts()) == {"hippopotamus"}
    assert (view.locator(".bins div").count(), view.locator("b").count()) == (32, 0)
    assert "<b>" in view.inner_text()
    view.get_by_role("button", name="Close").click()
    assert view.is_hidden()


def test_a_page_of_images_keeps_to_its_size(tmp_path, browse):
    found = explain(randn(100, 10, 4, 4), blobs(3, 100, 8), top_fraction=0.05)
    images = torch.rand(100, 3, 200, 200, generator=torch.manual_seed(0))
    table = report.table(found, images, budget=300_000)
    assert sum(map(len, table.data["pictures"].values())) < 320_000
    assert "fewer samples" in table.caption
    assert min(len(view["examples"]) for view in table.data["views"].values()) > 1
    cl.neuron_report(found, tmp_path / "images.html", samples=images[..., ::20, ::20])
    page = browse(tmp_path / "images.html")
    page.locator("tr[data-row] a").first.click()
    shown = page.locator("dialog .picture")
    assert (shown.count(), shown.first.locator("img, svg").count()) == (10, 2)
    assert shown.first.bounding_box()["width"] >= 200

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import compolens as cl
from compolens.neurons import explain as explaining
from compolens.neurons.activations import top_values

import dense
from dense import assert_same_results, blobs, explain, randn, random_masks

PAPER = {"held_out": 0, "xor": False}


@pytest.fixture(scope="module", autouse=True)
def _compiled():
    """The array operations are compared with the compiled loops in `test_paths`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPOLENS_SEARCH", "numba")
        yield


def scores(found, unit):
    return list(found.by_length().query(f"unit == {unit}")["iou"])


@given(st.integers(0, 999), st.sampled_from([(60,), (12, 7), (6, 4, 5)]), st.integers(1, 6))
def test_the_beam_equals_one_over_dense_masks(seed, shape, width):
    masks = random_masks(8, shape, seed, density=0.1 + seed % 5 / 10)
    units = torch.stack(list(random_masks(3, shape, seed + 1).values()), 1)
    concepts = cl.Concepts.from_masks(masks)
    found = explain(units, concepts, length=5, beam=width, **PAPER)
    for unit in range(3):
        assert scores(found, unit) == dense.beam(units[:, unit], masks.values(), 5, width)
    for row in found.by_length().itertuples():
        formula = cl.Formula.parse(row.formula)
        assert dense.iou(formula.evaluate(concepts), units[:, row.unit]) == row.iou
        assert formula.length == len(formula.concepts) <= row.length


@settings(max_examples=25)
@given(st.integers(0, 999), st.booleans())
def test_the_exact_search_equals_trying_every_chain(seed, boxes):
    def draw(count, seed):
        return blobs(count, 12, 6, seed) if boxes else random_masks(count, (90,), seed, 0.35)

    masks, units = draw(7, seed), torch.stack(list(draw(2, seed + 1).values()), 1)
    concepts = cl.Concepts.from_masks(masks)
    found = explain(units, concepts, length=4, beam=None, **PAPER)
    for unit in range(2):
        assert scores(found, unit) == dense.exhaustive(units[:, unit], masks.values(), 4)
        assert (
            dense.iou(found.formula(unit).evaluate(concepts), units[:, unit])
            == scores(found, unit)[-1]
        )


@pytest.mark.parametrize("density", [0.1, 0.5, 0.8])
def test_the_exact_search_finds_what_its_own_first_beam_misses(density):
    masks = random_masks(22, (150,), density=density)
    units = torch.stack(list(random_masks(30, (150,), 1, 0.15).values()), 1)
    exact, beam = (explain(units, masks, length=3, beam=width, **PAPER) for width in (None, 10))
    for unit in range(30):
        assert scores(exact, unit) == dense.exhaustive(units[:, unit], masks.values(), 3)
    assert (exact.by_length()["iou"] > beam.by_length()["iou"]).any()


@pytest.mark.parametrize(
    ("text", "beam"),
    [
        *itertools.product(["(c1 OR c4) AND NOT c2", "c2 AND c7", "c6"], [5, None]),
        ("(c0 AND c3) OR c5", None),  # a beam fills up with variants of c5
    ],
)
def test_a_planted_formula_is_recovered(text, beam):
    concepts, planted = cl.Concepts.from_masks(blobs(20, 200, 12)), cl.Formula.parse(text)
    noisy = planted.evaluate(concepts).float() + 0.15 * randn(200, 12, 12)
    found = explain(noisy[:, None], concepts, threshold=0.5, beam=beam, length=planted.length)
    assert found.formula(0) == planted
    row = found.to_frame().iloc[0]
    assert row.held_out_iou > 0.9 > 0.3 > max(row.shuffled_iou, row.chance_iou)
    assert row.q_value < 0.001


@pytest.mark.parametrize(
    "text",
    ["c3 XOR c17", "NOT (c3 XOR c17)", "(c3 XOR c17) AND NOT rare", "c3 OR c17", "c3 AND c17"],
)
def test_xor_is_found_among_many_concepts_and_only_where_it_is_clearly_better(text):
    masks = random_masks(24, (1500,), density=0.5) | {"rare": randn(1500) > 0.8}
    concepts, planted = cl.Concepts.from_masks(masks), cl.Formula.parse(text)
    unit = planted.evaluate(concepts) ^ (randn(1500, seed=1) > 2)
    found = explain(unit[:, None], concepts)
    assert (found.formula(0), found.to_frame()["q_value"][0] < 1e-6) == (planted, True)
    fit = ~found.held_out
    assert found.to_frame()["iou"][0] == dense.iou(planted.evaluate(concepts)[fit], unit[fit])
    assert found.units("c3") == [0] * ("XOR" not in text)
    assert "XOR" not in str(explain(unit[:, None], concepts, xor=False).formula(0))


def test_xor_does_not_stand_in_for_a_leading_not():
    masks = random_masks(3, (600,), density=0.5) | {"rare": torch.arange(600) < 4}
    assert "XOR" not in str(explain(~masks["c0"][:, None], masks, held_out=0).formula(0))


def test_the_tables_of_common_concepts_change_nothing():
    masks, units = random_masks(14, (1200,), density=0.5), randn(1200, 2) > 0
    found = explain(units, masks, length=4, beam=4, **PAPER)
    for unit in range(2):
        assert scores(found, unit) == dense.beam(units[:, unit], masks.values(), 4, 4)


def test_ties_go_to_the_shorter_formula_then_the_earlier_concept():
    masks = random_masks(3, (80,))
    twins = {
        "late": masks["c1"],
        "b": masks["c0"],
        "a": masks["c0"],
        "both": masks["c0"] | masks["c1"],
    }
    found = explain(torch.stack([masks["c0"], twins["both"]], 1), twins, held_out=0)
    assert list(found.to_frame()["formula"]) == ["b", "both"]


def test_a_concept_that_the_unit_wholly_avoids_can_be_subtracted():
    masks = random_masks(6, (200,))
    found = explain((masks["c0"] & ~masks["c3"])[:, None], masks, held_out=0)
    assert str(found.formula(0)) == "c0 AND NOT c3"


@pytest.mark.parametrize("top", [0.005, 0.1, 0.9])
@pytest.mark.parametrize("raw", [(5, 5), (7, 7), (16, 16), (1, 1)])
def test_thresholds_and_upsampling_equal_torchs(raw, top):
    masks, values = (
        blobs(6, 90, 16),
        randn(90, 4, *raw) * torch.tensor([1e-6, 1, 50, 1]).view(4, 1, 1),
    )
    values[:, 3] += 1000
    values[:, 2] -= 300
    found = explain(values, masks, top_fraction=top, length=2, xor=False)
    held, table = found.held_out, found.to_frame()
    active, thresholds = dense.active(values, top=top, size=(16, 16))
    assert list(table["threshold"]) == pytest.approx(thresholds.tolist(), rel=1e-6)
    concepts = cl.Concepts.from_masks(masks)
    for row in table[:3].query("status == 'explained'").itertuples():
        unit, mask = active[:, row.unit], found.formula(row.unit).evaluate(concepts)
        fitted = dense.beam(unit[~held], [m[~held] for m in masks.values()], 2, 10)[-1]
        assert scores(found, row.unit)[-1] == pytest.approx(fitted, abs=2e-4)
        assert row.iou == pytest.approx(dense.iou(unit[~held], mask[~held]), abs=2e-4)
        assert row.active == pytest.approx(unit[~held].numpy().mean(), abs=1e-4)


@pytest.mark.parametrize("side", [4, 12])
def test_thresholds_by_value_by_unit_and_by_range(side):
    masks, values = blobs(6, 40, 12), randn(40, 3, side, side)
    large, each = F.interpolate(values, (12, 12), mode="bilinear"), torch.tensor([-1.0, 0, 1])
    for threshold, active in (
        (0.5, large > 0.5),
        (each, large > each.view(3, 1, 1)),
        ((-0.2, 0.4), (large > -0.2) & (large <= 0.4)),
        ((-np.inf, 0), large <= 0),
    ):
        ours = explain(values, masks, threshold=threshold).to_frame().drop(columns="threshold")
        assert ours.equals(explain(active, masks).to_frame().drop(columns="threshold"))


def test_a_sparse_unit_is_active_wherever_it_is_not_zero():
    masks = random_masks(3, (500, 20), density=0.002)
    values = masks["c1"] * (1 + randn(500, 20).abs()) * torch.where(masks["c1"], 1, -1)
    row = explain(values[:, None], masks).to_frame().iloc[0]
    assert (row.threshold, row.formula, row.iou) == (0, "c1", 1)


@pytest.mark.parametrize("raw", [6, 12])
def test_small_batches_sorted_data_and_spilling_to_disk_change_nothing(monkeypatch, raw):
    masks, values = blobs(6, 120, 12), randn(120, 5, raw, raw)
    values *= torch.linspace(0.1, 3, 120).view(-1, 1, 1, 1)
    values[:, 0] = values[:, 0].flip(0)
    whole = explain(values, masks, top_fraction=0.03)
    monkeypatch.setattr(explaining, "_VALUES_AT_ONCE", 1000)
    monkeypatch.setattr(top_values, "PAGE_BYTES", 3000)
    assert_same_results(explain(values, masks, top_fraction=0.03), whole)


def test_units_layouts_dtypes_and_threads_change_nothing():
    masks, values = random_masks(6, (50, 9)), randn(50, 6, 9).bfloat16().float()
    options = {"top_fraction": 0.2}
    whole = explain(values, masks, **options)
    assert_same_results(explain(values.mT, masks, unit_dim=-1, **options), whole)
    for same in (values.bfloat16(), values.double().numpy(), values.clone().requires_grad_()):
        assert_same_results(explain(same, masks, **options), whole)
    some = explain(values, masks, units=[4, 1], **options).to_frame().drop(columns="q_value")
    assert some.equals(whole.to_frame().drop(columns="q_value").loc[[4, 1]].reset_index(drop=True))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_same_results(explain(values, masks, **options), whole)
    finally:
        torch.set_num_threads(threads)


def test_concepts_of_whole_samples_cover_all_positions():
    whole, values = random_masks(5, (60,)), randn(60, 3, 4, 4)
    spread = {name: mask.view(-1, 1, 1).expand(60, 4, 4) for name, mask in whole.items()}
    assert_same_results(*(explain(values, m, top_fraction=0.1) for m in (whole, spread)))


@pytest.mark.parametrize("whole_samples", [False, True])
def test_padding_counts_nowhere(whole_samples):
    masks, values = random_masks(5, (40,) if whole_samples else (40, 9)), randn(40, 2, 9)
    real = torch.arange(9) < torch.arange(40)[:, None] % 8 + 2
    padded = values.masked_fill(~real[:, None], torch.nan)
    options = {"top_fraction": 0.2, "held_out": 0}
    flat = {name: mask.view(40, -1).expand(40, 9)[real] for name, mask in masks.items()}
    expected = explain(values.mT[real], flat, **options).to_frame()
    assert explain(padded, masks, mask=real, **options).to_frame().equals(expected)


def test_units_that_cannot_be_explained_are_marked():
    masks = {"a": torch.arange(100) < 50}
    rare, elsewhere = torch.arange(100) == 0, torch.arange(100) >= 50
    units = torch.stack([torch.zeros(100), torch.ones(100), rare, elsewhere, masks["a"]], 1)
    found = explain(units, masks, threshold=0, min_active=0.05, held_out=0)
    table = found.to_frame()
    assert list(table["status"]) == ["dead", "always on", "rare", "no concept", "explained"]
    assert table[:4][["formula", "iou", "q_value"]].isna().all().all()
    assert found.formula(0) is None
    assert "1 dead, 1 always on" in found.summary
    nothing = explain(units[:, :2], masks)
    assert list(nothing.to_frame()["status"]) == ["dead", "saturated"]
    assert str(nothing).startswith("No unit has a formula")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_a_gpu_give_the_same_results():
    masks, values = blobs(6, 90, 16), randn(90, 4, 7, 7)
    on_gpu = {name: mask.to("cuda") for name, mask in masks.items()}
    assert_same_results(explain(values.to("cuda"), on_gpu), explain(values, masks))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (randn(19, 2, 8, 8), {}, "19 samples, but the concepts have 20"),
        (randn(20, 2, 16, 16), {}, r"\(16, 16\), but the concepts have \(8, 8\)"),
        (randn(20, 2, 2, 6), {}, "same proportions"),
        (randn(20, 2, 4, 4) > 0, {}, "Only float maps"),
        (randn(20, 2), {}, "positions of shape"),
        (randn(20, 2, 4, 4).log(), {}, "NaN"),
        (randn(20, 2, 8, 8) / 0, {}, "infinity"),
        (randn(20, 2, 8, 8), {"length": 51}, "at most 50"),
        (randn(20, 2, 8, 8), {"beam": 0}, "beam must be"),
        (randn(20, 2, 8, 8), {"beam": None, "length": 12}, "could take hours"),
        (randn(20, 2, 8, 8), {"top_fraction": 5}, "between 0 and 1"),
        (randn(20, 2, 8, 8), {"top_fraction": 0.1, "threshold": 0}, "not both"),
        (randn(20, 2, 8, 8), {"threshold": (2, 1)}, "low < high"),
        (randn(20, 2, 8, 8), {"threshold": [1, 2, 3]}, "each of the 2 units"),
        (randn(20, 2, 8, 8), {"units": [2]}, "from 0 to 1"),
        (randn(20, 2, 8, 8), {"held_out": 1}, "share of the samples"),
        (randn(20, 2, 8, 8), {"groups": [0] * 20}, "fewer than two of the 1 groups"),
        (randn(20, 2, 8, 8), {"groups": [0, 1]}, "2 entries"),
        (randn(20, 2, 8, 8), {"unit_dim": 0}, "unit_dim is 0"),
    ],
)
def test_bad_input_names_its_cause(values, options, message):
    with pytest.raises(ValueError, match=message):
        explain(values, blobs(10, 20, 8), **options)

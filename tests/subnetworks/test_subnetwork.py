import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compolens as cl

from cases import loss, tokens, transformer
from checks import find

SHAPES = {"a": (3, 5), "b": (2, 3, 4)}


def drawn(seed, density=0.5, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return cl.Subnetwork(
        {n: torch.rand(s, generator=generator) < density for n, s in shapes.items()}
    )


def entries(subnet, name=None):
    masks = subnet.masks if name is None else {name: subnet.masks[name]}
    return {(n, *index) for n, mask in masks.items() for index in mask.nonzero().tolist()}


subnetworks = st.builds(drawn, st.integers(0, 1000), st.floats(0, 1))


@given(subnetworks, subnetworks)
def test_the_operators_are_those_of_sets(a, b):
    assert entries(a & b) == entries(a) & entries(b)
    assert entries(a | b) == entries(a) | entries(b)
    assert entries(a - b) == entries(a) - entries(b)
    assert entries(~a) == entries(drawn(0, 1)) - entries(a)
    assert a.density == len(entries(a)) / 39


@given(subnetworks, subnetworks)
def test_overlap_is_intersection_over_union(a, b):
    for name, iou, _ in cl.overlap(a, b).itertuples(index=False):
        first, second = entries(a, name), entries(b, name)
        expected = len(first & second) / len(first | second) if first | second else float("nan")
        assert iou == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("pruned", [False, True])
def test_chance_is_the_overlap_of_random_masks(pruned):
    shapes = {"w": (400, 400)}
    pool = drawn(0, 0.4 if pruned else 1, shapes)
    a, b = drawn(1, 0.3, shapes) & pool, drawn(2, 0.6, shapes) & pool
    within = pool if pruned else None
    row = cl.overlap(a.control(seed=1, within=within), b, within=within).iloc[0]
    assert row["iou"] == pytest.approx(row["chance"], abs=0.01)
    assert row["chance"] == pytest.approx(0.18 / 0.72, abs=0.01)


@given(subnetworks, subnetworks, st.integers(0, 9))
def test_a_control_has_the_same_count_in_each_weight(a, pool, seed):
    assert a.control(seed=seed).to_frame().equals(a.to_frame())
    assert a.control(seed=seed) == a.control(seed=seed)
    assert entries((a & pool).control(seed=seed, within=pool)) <= entries(pool)


def test_a_control_is_uniform():
    subnet = drawn(0, 0.3)
    frequency = torch.stack([subnet.control(seed=s).masks["b"] for s in range(600)]).float().mean(0)
    assert (frequency - subnet.masks["b"].float().mean()).abs().max() < 0.08


@pytest.mark.parametrize("density", [0, 0.01, 0.3, 0.9, 1])
def test_the_control_of_a_large_weight_keeps_its_count_and_its_pool(density):
    shapes = {"a": (512, 256), "b": (301, 499), "c": (1,)}
    subnet, pool = drawn(0, density, shapes), drawn(1, 0.5, shapes)
    inside = subnet.control(within=pool)
    assert subnet.control().to_frame().equals(subnet.to_frame())
    assert inside.to_frame().equals(subnet.to_frame())
    for name in shapes:
        small, big = sorted((inside.masks[name], pool.masks[name]), key=torch.count_nonzero)
        assert not (small & ~big).any()


def test_the_control_of_a_large_weight_has_no_pattern():
    subnet = drawn(0, 0.1, {"w": (2048, 4096)})
    mask, other = (subnet.control(seed=seed).masks["w"] for seed in range(2))
    for axis in (0, 1):  # the counts of rows and of columns are binomial
        assert mask.sum(axis).float().var() / mask.shape[axis] == pytest.approx(0.09, rel=0.1)
    for partner in (other, mask.roll(1, 0), mask.roll(1, 1), mask.roll(1024, 0)):
        assert (mask & partner).float().mean() == pytest.approx(0.01, rel=0.02)


def test_subnetworks_over_other_weights_do_not_combine():
    for other in (drawn(0, shapes={"a": (3, 5)}), drawn(0, shapes=SHAPES | {"b": (6, 4)})):
        with pytest.raises(ValueError, match="different weights or shapes: 'b'"):
            drawn(0) & other
    with pytest.raises(ValueError, match="different weights"):
        cl.overlap(drawn(0), other)
    assert cl.overlap(drawn(0), drawn(0, shapes={"a": (3, 5)}))["weight"].tolist() == ["a"]


def test_masks_must_be_bool():
    with pytest.raises(TypeError, match=r"bool tensor, not torch\.float32"):
        cl.Subnetwork({"a": torch.ones(2, 2)})


@pytest.mark.parametrize("granularity", ["weight", "neuron", "head"])
def test_a_found_subnetwork_loads_whole(tmp_path, granularity):
    options = {"validation": [tokens(1)], "search": {"penalty": [1, 2]}, "density": 0.5}
    subnet = find(transformer(), [tokens()], loss=loss, granularity=granularity, **options)
    subnet.save(tmp_path / "saved")
    loaded = cl.Subnetwork.load(tmp_path / "saved")
    assert loaded == subnet
    assert (loaded.granularity, loaded.settings) == (granularity, subnet.settings)
    assert loaded.history.equals(subnet.history)
    assert loaded.search.equals(subnet.search)
    assert loaded.control(seed=1) == subnet.control(seed=1)
    assert (loaded & subnet).granularity == granularity
    other = transformer(initializer_range=0.1)
    with pytest.warns(match="another checkpoint"), loaded.only(other):
        pass


def test_plots_draw_the_figures_on_the_axes_given():
    subnet = find(transformer(), [tokens()], loss=loss, density=0.3, validation=[tokens(1)])
    left, middle, right = plt.subplots(1, 3)[1]
    assert subnet.plot(ax=left) is left
    assert [bar.get_width() for bar in left.patches] == list(subnet.to_frame()["density"])
    assert subnet.plot_history(ax=middle) is middle
    assert list(middle.lines[0].get_ydata()) == list(subnet.history["loss"])
    assert subnet.plot_overlap(subnet.control(), ax=right) is right
    assert list(right.lines[0].get_xdata()) == list(cl.overlap(subnet, subnet.control())["iou"])


def test_names_stay_text():
    name = r"<b>$\broken{$"
    subnet = drawn(0, shapes={name: (2, 2)})
    ax = subnet.plot()
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == name
    assert "<b>" not in subnet._repr_html_()


@pytest.mark.parametrize("granularity", ["weight", "neuron"])
def test_a_control_can_match_the_magnitudes_too(granularity):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 512)
    model.weight.data *= torch.rand(512, 1) ** 3
    options = {"method": "magnitude", "granularity": granularity, "progress": False}
    options["weights"] = "weight"
    large = cl.find_subnetwork(model, [torch.ones(1, 16)], density=0.3, **options)
    subnet = large & large.control(seed=9)
    plain, matched = subnet.control(), subnet.control(magnitudes_from=model)
    sizes = [model.weight[s.masks["weight"]].abs().mean().item() for s in (subnet, matched, plain)]
    assert matched.density == subnet.density
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    assert sizes[2] < 0.6 * sizes[0]
    assert cl.overlap(subnet, matched)["iou"][0] < 0.5

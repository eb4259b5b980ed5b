import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import compolens as cl
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.dependence import pairs, splits
from compolens.neurons.search import significance
from compolens.neurons.search.significance import Layout, Mask
from compolens.stats.permutation import q_values
from compolens.tasks import copulas

import dense
from dense import blobs, explain, randn, random_masks


def flagged(found):
    return (found.to_frame()["q_value"] <= 0.05).any()


def smooth_noise(seed):
    return explain(randn(100, 12, 4, 4, seed=seed), blobs(10, 100, 8, seed), top_fraction=0.05)


def flat_noise(seed):
    return explain(randn(300, 12, seed=seed), random_masks(20, (300,), seed + 99), threshold=0)


def a_shared_centre_bias(seed):
    """Units and concepts both favour the middle of every image, but know nothing of each other."""
    bump = torch.tensor([0.0, 1, 1, 0])
    middle = bump[:, None] * bump
    masks = {n: m & (middle > 0) for n, m in random_masks(6, (100, 4, 4), seed + 99).items()}
    return explain(randn(100, 12, 4, 4, seed=seed) + 3 * middle, masks, top_fraction=0.1)


def sentences_of_many_lengths(seed):
    real = torch.arange(30) <= torch.randint(30, (150, 1), generator=torch.manual_seed(seed))
    masks = random_masks(6, (150, 30), seed + 99, 0.5)
    return explain(randn(150, 12, 30, seed=seed + 1), masks, mask=real, threshold=0)


def copies(seed, grouped=True):
    """Each sample comes two to six times."""
    groups = torch.arange(80).repeat_interleave(torch.arange(80) % 5 + 2)
    masks = {name: mask[groups] for name, mask in random_masks(20, (80,), seed + 99).items()}
    units = randn(80, 12, seed=seed)[groups]
    return explain(units, masks, threshold=0, groups=groups if grouped else None)


@pytest.mark.parametrize(
    "noise", [smooth_noise, flat_noise, a_shared_centre_bias, sentences_of_many_lengths, copies]
)
def test_on_pure_noise_at_most_a_twentieth_of_seeds_flag_any_unit(noise):
    results = [noise(seed) for seed in range(20)]
    assert sum(map(flagged, results)) <= 1
    assert np.mean([found.to_frame()["p_value"] <= 0.05 for found in results]) < 0.02


def bags_of_words(seed, pool, grouped, *, knows_lengths=True):
    """Long sentences have more words, higher maxima and steadier means; and units count tokens."""
    rng, count = np.random.default_rng(seed), 600
    lengths = rng.permutation(np.geomspace(2, 40, count).round().astype(int))
    words = cl.Concepts.from_sets({f"w{w}" for w in rng.integers(20, size=n)} for n in lengths)
    real = torch.arange(40) < torch.tensor(lengths)[:, None]
    values = randn(count, 8, 40, seed=seed) + (pool == "last") * torch.arange(40) / 20
    options = {"top_fraction": 0.3, "groups": np.arange(count) // 3 if grouped else None}
    if not knows_lengths:
        return explain(values.masked_fill(~real[:, None], -9).amax(2), words, **options)
    return explain(values, words, mask=real, pool=pool, **options)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("pool", ["max", "mean", "first", "last", None])
def test_the_length_of_a_sentence_is_no_finding(pool, grouped):
    results = [bags_of_words(seed, pool, grouped) for seed in range(8)]
    assert not any(map(flagged, results))
    assert np.mean([found.to_frame()["p_value"] <= 0.05 for found in results]) < 0.03


def test_the_length_would_be_one_if_it_were_lost():
    assert sum(flagged(bags_of_words(s, "max", False, knows_lengths=False)) for s in range(6)) > 3


def test_a_pooled_unit_of_one_word_is_still_found():
    real = torch.arange(40) <= torch.randint(40, (400, 1), generator=torch.manual_seed(0))
    word = random_masks(1, (400, 40), density=0.01)["c0"] & real
    values, masks = randn(400, 1, 40) + 4 * word[:, None], {"word": word.any(1)}
    assert flagged(explain(values, masks, mask=real, pool="max", top_fraction=0.2))


def planted(groups, **options):
    masks, units = random_masks(3, (400, 6)), randn(400, 200, 6) > 1
    units[:, 0] = masks["c1"]
    return explain(units, masks, groups=np.arange(400) % groups, length=1, **options)


def test_too_few_groups_are_no_finding():
    with pytest.warns(UserWarning, match="too few groups: none of the 200 units would pass"):
        found = planted(8)
    assert (found.to_frame()["held_out_iou"][0], found.to_frame()["testable"].any()) == (1, False)
    assert "beat chance" not in str(found) + repr(found)
    assert planted(20).explanation.startswith("1 of 200 units beat chance")


def test_a_handful_of_active_samples_is_no_finding():
    with pytest.warns(UserWarning, match="too few samples.*in 2 of the 300.*top_fraction"):
        explain(randn(300, 100), random_masks(20, (300,)))


def rare_concept(seed, images):
    """Unit 0 responds to a concept that few of 400 images have. The others are noise."""
    masks = blobs(12, 400, 8, seed)
    masks["rare"] = torch.zeros(400, 8, 8, dtype=torch.bool)
    for sample in np.random.default_rng(seed).choice(400, images, replace=False):
        masks["rare"][sample, sample % 4 :, sample % 3 :][:4, :5] = True
    values = randn(400, 16, 4, 4, seed=seed)
    values[:, 0] += 5 * F.avg_pool2d(masks["rare"].float(), 2)
    return explain(values, masks)


def test_a_concept_in_5_images_of_400_is_found_and_one_in_a_single_image_has_too_few():
    results = [rare_concept(seed, 5) for seed in range(20)]
    assert sum(found.units("rare") == [0] for found in results) >= 19
    assert sum((found.to_frame()["q_value"][1:] <= 0.05).sum() for found in results) <= 1
    found = rare_concept(0, 1)
    assert (str(found.formula(0)), found.units("rare")) == ("rare", [])
    assert "too few images" in " ".join(found.plot_unit(0).texts[1].get_text().split())


def test_a_concept_is_listed_only_with_evidence_of_its_own():
    """`cake` is as much in the formula as `train`, but two images cannot bear it out."""
    masks = {"train": torch.arange(400) < 12, "cake": torch.arange(400) // 3 == 50}
    masks |= random_masks(3000, (400,), density=0.01)
    units = torch.cat([(masks["train"] | masks["cake"])[:, None], randn(400, 40) > 2], 1)
    found = explain(units, masks, length=2)
    assert found.formula(0) == cl.Formula.parse("train OR cake")
    assert (found.units("train"), found.units("cake")) == ([0], [])


@pytest.mark.parametrize("seed", range(3))
def test_the_bets_are_fair_over_all_permutations(seed):
    """The mean capital is 1, whatever the masks. That alone makes the p-values valid."""
    masks = np.random.default_rng(seed).random((2, 5, 2, 6)) < 0.4  # 5 groups of 2 samples
    shared = np.arange(6) < np.array([[6], [4]])
    layout = Layout(
        np.arange(10).reshape(5, 2).T.ravel(), np.arange(0, 11, 5), np.array([0, 2]), shared
    )

    def spans(mask):
        samples, positions = np.nonzero(mask.reshape(10, 6))
        ends = samples.searchsorted(np.arange(11))
        return Mask(
            ends[:-1], ends[1:], (positions[:, None] + [0, 1]).astype(np.uint32), np.diff(ends)
        )

    weights, unit = np.arange(1, 11).reshape(5, 2), spans(masks[0])
    capitals, overlaps = [], []
    for order in map(list, itertools.permutations(range(5))):
        dealt = (spans(masks[1][order]), weights[order].ravel())
        capitals.append(
            np.exp(significance._capital(layout, unit, *dealt, significance._BETS, 99.0))
        )
        overlaps.append((masks[0] & masks[1][order] & shared).sum())
    assert (np.mean(capitals), np.std(capitals) > 0.1) == (pytest.approx(1), True)
    assert significance._expected(layout, unit, spans(masks[1]))[0] == pytest.approx(
        np.mean(overlaps)
    )


def test_the_held_out_score_is_that_of_searches_without_each_fold():
    masks, units = blobs(6, 50, 8), torch.stack(list(blobs(8, 50, 8, 1).values()), 1)
    found, folds = explain(units, masks, length=1), splits.folds(np.arange(50), 0.2, 0)
    for row in found.to_frame().itertuples():
        unit, predicted = units[:, row.unit], torch.zeros(50, 8, 8, dtype=torch.bool)
        for own in (folds == fold for fold in range(5)):
            predicted[own] = max(masks.values(), key=lambda m: dense.iou(m[~own], unit[~own]))[own]
        overlap = (unit & predicted & masks[row.formula]).sum()
        assert row.held_out_iou == pytest.approx(overlap / (unit | predicted).sum())


def test_the_formula_drops_junk_and_keeps_rare_true_terms():
    masks = random_masks(300, (4000,), density=0.002) | {
        "a": randn(4000) > 1.3,
        "b": randn(4000, seed=1) > 1.3,
    }
    noise, a, b = randn(4000, 20, seed=2) > 2.3, masks["a"][:, None], masks["b"][:, None]
    found = explain(torch.cat([(a | b) ^ noise, a | masks["c7"][:, None]], 1), masks)
    assert sum(found.formula(unit, length=3).length == 3 for unit in range(20)) > 15
    assert sum(found.formula(unit) == cl.Formula.parse("a OR b") for unit in range(20)) > 17
    assert found.formula(20) == cl.Formula.parse("a OR c7")


@pytest.mark.parametrize(
    ("function", "dips"),
    [
        *((function, True) for function in (F.gelu, F.silu, F.mish, lambda x: 1.7 * F.gelu(x))),
        *((function, False) for function in (F.leaky_relu, F.elu, F.logsigmoid, lambda x: x)),
    ],
)
def test_a_unit_whose_top_values_are_its_most_inhibited_has_no_formula(function, dips):
    masks = random_masks(3, (300, 20), density=0.005)
    inputs = 0.7 * randn(300, 2, 20) + torch.tensor([[0], [-3]]) - 2 * masks["c0"][:, None]
    wanted = ["explained", "inhibited" if dips else "explained"]
    masks["all"] = torch.ones(300, dtype=torch.bool)
    assert list(explain(function(inputs), masks).to_frame()["status"]) == wanted
    assert list(explain(function(inputs), masks, units=[1]).to_frame()["status"]) == wanted[1:]


def test_copies_are_one_group_without_being_told():
    assert copies(0, grouped=False).to_frame().equals(copies(0).to_frame())


def test_so_are_equal_inputs_of_a_model_in_any_order():
    samples, inputs = torch.arange(400) % 40, randn(40, 8)
    masks = {name: mask[samples] for name, mask in random_masks(3, (40,)).items()}
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    batches = [(inputs[samples[rows]], rows) for rows in order.split(64)]
    options = {"site": "0", "threshold": 0, "index": lambda batch: batch[1], "progress": False}
    model = torch.nn.Sequential(torch.nn.Identity())
    found = cl.explain_neurons(model, batches, cl.Concepts.from_masks(masks), **options)
    assert found.settings["groups"] == 40
    assert not set(samples[found.held_out].tolist()) & set(samples[~found.held_out].tolist())


@pytest.mark.parametrize(("units", "position", "noise"), [(12, (4, 4), 0.3), (100, (), 0.3)])
def test_near_copies_are_one_group_in_any_order(units, position, noise):
    scenes = torch.randperm(300, generator=torch.manual_seed(0)) // 10
    masks = blobs(10, 30, 8) if position else random_masks(20, (30,))
    masks = {name: mask[scenes] for name, mask in masks.items()}
    values = randn(30, units, *position)[scenes] + noise * randn(300, units, *position, seed=1)
    found = explain(values, masks, top_fraction=0.2)
    assert not set(scenes[found.held_out].tolist()) & set(scenes[~found.held_out].tolist())
    assert (found.settings["groups"], flagged(found)) == (30, False)
    assert flagged(explain(values, masks, top_fraction=0.2, groups=range(300)))


def test_frames_that_are_only_somewhat_alike_are_grouped_if_they_come_in_order():
    scenes = torch.arange(300) // 10
    masks = {name: mask[scenes] for name, mask in blobs(10, 30, 8).items()}
    values = randn(30, 128, 4, 4)[scenes] + 1.6 * randn(300, 128, 4, 4, seed=1)
    assert explain(values, masks, units=[0]).settings["groups"] < 75
    assert explain(randn(300, 128, 4, 4), masks, units=[0]).settings["groups"] > 290


def test_samples_of_one_class_are_no_copies():
    classes = F.one_hot(torch.arange(400) // 20).bool()
    masks = {f"c{index}": mask for index, mask in enumerate(classes.T)}
    found = explain(classes + 0.02 * randn(400, 20), masks, threshold=0.5)
    assert (found.settings["groups"], len(found.units("c*"))) == (400, 20)


def test_one_true_unit_among_thousands_is_discovered():
    masks = random_masks(3, (400,))
    units = randn(400, 1500) > 0
    units[:, 1234] = masks["c1"]
    found = explain(units, masks, length=1)
    assert 1234 in list(found.to_frame().query("q_value <= 0.05")["unit"])
    assert found.summary.startswith("1 of 1500 units beat chance")


def test_true_units_are_found_among_groups_and_sentences_of_many_sizes():
    groups = torch.arange(60).repeat_interleave(torch.arange(60) % 23 + 1)
    real = torch.arange(20) <= torch.randint(20, (len(groups), 1), generator=torch.manual_seed(0))
    masks = random_masks(4, real.shape)
    assert flagged(explain(masks["c2"][:, None], masks, mask=real, groups=groups))


def test_the_concepts_of_held_out_samples_do_not_reach_the_fit():
    masks, values = blobs(8, 60, 8), randn(60, 5, 4, 4)
    found = explain(values, masks, top_fraction=0.1)
    held = found.held_out
    assert held.sum() == 12
    changed = explain(
        values, {n: m ^ held.view(-1, 1, 1) for n, m in masks.items()}, top_fraction=0.1
    )
    fitted = ["formula", "iou", "shuffled_iou"]
    assert changed.by_length()[fitted].equals(found.by_length()[fitted])
    assert not changed.to_frame()["held_out_iou"].equals(found.to_frame()["held_out_iou"])


def test_groups_stay_on_one_side():
    groups = [f"video {index % 17}" for index in range(100)]
    held = explain(randn(100, 1), random_masks(3, (100,)), groups=groups, threshold=0).held_out
    sides = [{g for g, h in zip(groups, held, strict=True) if h == side} for side in (True, False)]
    assert (len(sides[0]), len(sides[1])) == (3, 14)


def test_the_shuffled_score_is_that_of_a_search_on_other_samples_concepts():
    masks, units = blobs(6, 50, 8), torch.stack(list(blobs(3, 50, 8).values()), 1)
    found = explain(units, masks, xor=False, groups=range(50))
    fit = ~found.held_out.numpy()
    partners = splits.shuffled_partners(np.arange(50), fit, np.ones(50, int), 0)[fit]
    assert sorted(partners) == list(np.flatnonzero(fit))
    assert (partners != np.flatnonzero(fit)).all()
    for unit, rows in found.by_length().groupby("unit"):
        expected = dense.beam(units[fit, unit], [m[partners] for m in masks.values()], 3, 10)
        assert list(rows["shuffled_iou"]) == expected


def test_without_held_out_samples_no_control_runs_and_the_summary_says_so():
    found = explain(randn(50, 2), random_masks(3, (50,)), held_out=0, threshold=0)
    assert (
        found.to_frame()[["held_out_iou", "shuffled_iou", "p_value", "q_value"]].isna().all().all()
    )
    assert "No control was run" in found.summary


def test_q_values_leave_out_the_units_that_were_not_tested():
    ours = q_values(np.array([0.04, np.nan, 0.01, 0.03, 0.5]))
    assert ours == pytest.approx([0.16 / 3, np.nan, 0.04, 0.16 / 3, 0.5], nan_ok=True)
    assert np.isnan(q_values(np.full(2, np.nan))).all()


def test_near_copies_with_only_a_class_are_one_group():
    source = torch.arange(40).repeat(10)
    activations = randn(40, 64, seed=0)[source] + 0.25 * randn(400, 64, seed=1)
    concepts = cl.Concepts.from_label_maps(source % 5, list("abcde"))
    found = explain(activations, concepts, top_fraction=0.1)
    assert found.settings["groups"] == 40
    assert not flagged(found)


@pytest.mark.parametrize(
    ("videos", "density", "noise"), [(40, 0.08, 0.5), (10, 0.3, 0.5), (40, 0.3, 0.8)]
)
def test_videos_are_found_with_sparse_concepts_in_large_groups_and_in_noise(videos, density, noise):
    source = torch.randperm(400, generator=torch.manual_seed(0)) % videos
    masks = {name: mask[source] for name, mask in random_masks(12, (videos,), 1, density).items()}
    activations = randn(videos, 64)[source] + noise * randn(400, 64, seed=1)
    found = explain(activations, masks, top_fraction=0.1, units=range(8))
    assert (found.settings["groups"], flagged(found)) == (videos, False)


@pytest.mark.parametrize("levels", [(10,), (2, 2), (3, 4)])
def test_classes_and_the_cells_of_a_design_are_no_videos(levels):
    torch.manual_seed(0)
    marks = torch.cat([F.one_hot(torch.randint(count, (400,))) for count in levels], 1)
    marks = marks[marks.argmax(1).argsort()]
    activations = marks.float() @ randn(marks.shape[1], 64) + randn(400, 64, seed=1)
    masks = {f"c{index}": mask.bool() for index, mask in enumerate(marks.T)}
    assert explain(activations, masks, top_fraction=0.2, units=[0]).settings["groups"] > 390


def test_a_drift_in_the_given_order_is_no_finding_for_whole_samples():
    walk = F.avg_pool1d(randn(76, 439), 40, 1).T * 40**0.5
    masks = {f"c{index}": walk[:, 64 + index] > 0.5 for index in range(12)}
    activations = walk[:, :64] + 0.5 * randn(400, 64, seed=1)
    assert not flagged(explain(activations, masks, top_fraction=0.2))
    assert flagged(explain(activations, masks, top_fraction=0.2, groups=range(400)))


def of_marks(marks):
    return {f"c{index}": mask.bool() for index, mask in enumerate(marks.T)}


def share_of_pairs_apart(found, source):
    """Of the pairs of frames of one video, the share that the held-out split parts."""
    same = (source[:, None] == source).fill_diagonal_(False)
    return (found.held_out[:, None] != found.held_out)[same].float().mean()


@pytest.mark.parametrize(
    ("videos", "stills", "units", "noise"), [(40, 0, 64, 2), (40, 0, 6, 0.1), (3, 340, 64, 0.5)]
)
def test_videos_are_found_in_heavy_noise_in_few_units_and_among_stills(
    videos, stills, units, noise
):
    torch.manual_seed(0)
    source = torch.cat([torch.arange(400 - stills) % videos, videos + torch.arange(stills)])
    source = source[torch.randperm(400)]
    masks = of_marks((torch.rand(400, 12) < 0.3)[source])
    activations = torch.randn(400, units)[source] + noise * torch.randn(400, units)
    found = explain(activations, masks, top_fraction=0.1, units=range(6))
    assert abs(found.settings["groups"] - videos - stills) < 20
    assert share_of_pairs_apart(found, source) < 0.03  # 0.32 without groups
    assert not flagged(found)


@pytest.mark.parametrize("noise", [0.05, 0.3])
@pytest.mark.parametrize("levels", [(2, 2, 2), (5, 5), (4, 4, 4), (50,)])
def test_templates_and_nested_classes_keep_their_power(levels, noise):
    torch.manual_seed(0)
    factors = [torch.randint(count, (600,)) for count in levels]
    factors += [factors[0] // 5] * (len(levels) == 1)  # superclasses
    marks = torch.cat(list(map(F.one_hot, factors)), 1)
    inputs = torch.cat([marks - marks.float().mean(0), noise * torch.randn(600, 8)], 1)
    values = ((inputs @ torch.randn(inputs.shape[1], 64)).relu() @ torch.randn(64, 64)).relu()
    told, untold = (
        explain(values, of_marks(marks), top_fraction=0.1, units=range(8), groups=groups)
        for groups in (range(600), None)
    )
    told, untold = ((own.to_frame()["q_value"] <= 0.05).sum() for own in (told, untold))
    assert untold >= told - 1 >= 5


def test_videos_whose_concepts_fill_a_design_are_still_videos():
    torch.manual_seed(0)
    source, marks = torch.randperm(400) % 24, (torch.rand(24, 4) < 0.5).float()
    scenes = torch.randn(24, 64)
    scenes[:, 8:] += marks @ torch.randn(4, 56)
    values = scenes[source] + 0.5 * torch.randn(400, 64)
    found = explain(values, of_marks(marks[source]), top_fraction=0.1, units=range(8))
    assert (found.settings["groups"], flagged(found)) == (24, False)


def test_copies_are_found_however_far_apart_they_are(monkeypatch):
    monkeypatch.setattr(pairs, "_REACH", 64)
    monkeypatch.setattr(pairs, "chunks", lambda shape, _: chunks(shape, 64 * 64))
    source = torch.arange(1000) % 980  # too few for clumps
    masks = {name: mask[source] for name, mask in random_masks(100, (980,), 1, 0.05).items()}
    values = randn(980, 64)[source] + 0.05 * randn(1000, 64, seed=1)
    assert explain(values, masks, units=[0]).settings["groups"] == 980


def test_copies_are_found_in_thousands_of_sparse_features():
    source = torch.arange(400) % 40
    values = randn(40, 4096)[source] + 0.2 * randn(400, 4096, seed=1)
    values *= values > values.topk(21).values[:, -1:]
    masks = {name: mask[source] for name, mask in random_masks(12, (40,), 1).items()}
    assert explain(values, masks, threshold=0, units=[0]).settings["groups"] == 40


def one_hot(levels, *factors):
    return torch.cat([F.one_hot(own, count) for own, count in zip(factors, levels, strict=True)], 1)


@pytest.mark.parametrize(
    ("stills", "videos", "frames", "classes", "noise"),
    [(300, 4, 50, 0, 0.5), (300, 4, 50, 0, 1.5), (500, 5, 20, 10, 0.5), (300, 3, 50, 8, 1)],
)
def test_a_few_videos_are_found_among_many_stills(stills, videos, frames, classes, noise):
    torch.manual_seed(0)
    count = videos + stills
    source = torch.cat([torch.arange(videos).repeat(frames - 1), torch.arange(count)])
    source = source[torch.randperm(len(source))]
    marks = F.one_hot(torch.arange(count) % classes) if classes else torch.rand(count, 12) < 0.3
    values = torch.randn(count, 64)[source] + noise * torch.randn(len(source), 64)
    found = explain(values, of_marks(marks[source]), top_fraction=0.1, units=range(8))
    assert abs(found.settings["groups"] - count) < 15
    assert not flagged(found)


@pytest.mark.parametrize(("noise", "shift"), [(0.5, 0), (0.5, 2), (1.2, 0), (1, 1)])
def test_a_video_with_most_of_a_class_is_no_class(noise, shift):
    torch.manual_seed(0)
    source = torch.cat([torch.arange(4).repeat(49), torch.arange(304)])[torch.randperm(500)]
    classes, scenes = torch.arange(304) % 50, torch.randn(304, 64)
    scenes[:, 8:] += shift * torch.randn(50, 56)[classes]
    values = scenes[source] + noise * torch.randn(500, 64)
    found = explain(values, of_marks(F.one_hot(classes)[source]), top_fraction=0.1, units=range(8))
    assert abs(found.settings["groups"] - 304) < 15
    assert not flagged(found)


@pytest.mark.parametrize("classes", [2, 4, 10])
def test_one_video_with_nearly_half_of_the_samples_is_one_group(classes):
    torch.manual_seed(0)
    source = torch.arange(-149, 201).clamp(min=0)[torch.randperm(350)]
    values = torch.randn(201, 64)[source] + 0.5 * torch.randn(350, 64)
    found = explain(values, of_marks(F.one_hot(source % classes)), top_fraction=0.1, units=range(8))
    assert 140 < found.settings["groups"] <= 201


def test_a_class_that_leaves_the_units_silent_stays_the_contrast_of_the_other():
    present = torch.arange(400) % 5 > 1
    values = present[:, None] * (1 + randn(400, 16).abs()) + 0.2 * randn(400, 16, seed=1)
    found = explain(values, {"on": present, "off": ~present}, top_fraction=0.5, length=1)
    assert (found.to_frame()["q_value"] <= 0.05).all()


def test_the_one_class_that_stands_apart_is_no_video():
    classes = torch.arange(500) % 25
    values = randn(500, 64) + 2 * (classes == 0)[:, None] * randn(64, seed=1).sign()
    found = explain(values, of_marks(F.one_hot(classes)), top_fraction=0.04, length=1)
    assert found.settings["groups"] > 490
    assert (found.to_frame()["q_value"] <= 0.05).sum() > 10


def test_a_few_videos_of_images_are_found_and_similar_photographs_stay_apart():
    source = torch.cat([torch.arange(200), torch.zeros(24, dtype=torch.long)])
    values = randn(200, 64, 1, 1)[source] + 1.1 * randn(224, 64, 1, 1, seed=1)
    present = {name: mask[source, None, None] for name, mask in random_masks(12, (200,)).items()}
    places = randn(224, 8, 8, seed=2) > 0.5
    for regions, groups in ((places[source], 200), (places, 224)):
        masks = {name: mask & regions for name, mask in present.items()}
        found = explain(values.expand(-1, -1, 2, 2), masks, top_fraction=0.1, units=[0])
        assert abs(found.settings["groups"] - groups) < 5


@pytest.mark.parametrize(
    ("levels", "cells", "interaction", "others"),
    [((5, 5), 25, 2, 0), ((4, 4, 4), 32, 0.7, 0), ((10, 3), 24, 1.5, 0), ((6, 6), 36, 0, 3)],
)
def test_designs_with_holes_interactions_and_other_concepts_are_no_videos(
    levels, cells, interaction, others
):
    torch.manual_seed(0)
    design = torch.cartesian_prod(*map(torch.arange, levels))
    marks = one_hot(levels, *design[torch.randperm(len(design))[:cells]].T).float()
    means = marks @ torch.randn(sum(levels), 64) / len(levels) ** 0.5
    cell = torch.randint(cells, (600,))
    values = (means + interaction * torch.randn(cells, 64))[cell] + 0.5 * torch.randn(600, 64)
    masks = of_marks(torch.cat([marks[cell], torch.rand(600, others) < 0.3], 1))
    assert explain(values, masks, top_fraction=0.1, units=[0]).settings["groups"] > 580


@pytest.mark.parametrize(("videos", "levels", "noise"), [(20, (4, 4, 4), 0.5), (40, (10, 10), 2)])
def test_videos_whose_concepts_are_factors_are_no_design(videos, levels, noise):
    torch.manual_seed(0)
    marks = one_hot(levels, *(torch.randint(count, (videos,)) for count in levels)).float()
    scenes = torch.randn(videos, 64) + 0.6 * marks @ torch.randn(sum(levels), 64)
    source = torch.randperm(400) % videos
    values = scenes[source] + noise * torch.randn(400, 64)
    found = explain(values, of_marks(marks[source]), top_fraction=0.1, units=[0])
    assert found.settings["groups"] < 200


def test_classes_with_a_few_odd_members_each_are_no_videos():
    classes, odd = torch.arange(600) % 10, torch.arange(600) < 60
    values = randn(20, 64)[classes + 10 * odd] + 0.5 * randn(600, 64, seed=1)
    found = explain(values, of_marks(F.one_hot(classes)), top_fraction=0.1, units=[0])
    assert found.settings["groups"] > 500


@pytest.mark.pretrained
def test_prompts_that_clump_by_one_slot_of_their_template_keep_their_discoveries():
    model = transformers.AutoModel.from_pretrained(name := "EleutherAI/pythia-14m", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = copulas.examples("number", 4, 0, lambda x: len(tokenizer.encode(x)), for_last_token=True)
    texts = ["It was a long and quiet day in the old town. " + row["text"] for row in rows[:192]]
    with torch.no_grad():
        runs = (
            model(**tokenizer(x, return_tensors="pt"), output_hidden_states=True) for x in texts
        )
        values = torch.cat([run.hidden_states[4].mean(1) for run in runs])
    concepts = cl.Concepts.from_sets(text.split()[-8:] for text in texts)
    found = explain(values, concepts, top_fraction=0.15, length=1, units=range(32))
    assert found.settings["groups"] > 100
    assert (found.to_frame()["q_value"] <= 0.05).sum() > 5

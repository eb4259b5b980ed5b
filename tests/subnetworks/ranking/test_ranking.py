"""Rankings and their faithfulness, on a network whose effects are known, and on tiny GPTs."""

import numpy as np
import pytest
import scipy
import torch
from torch import nn

import compolens as cl

from cases import small_tokenizer, tokens, transformer
from checks import skewed_interval, untouched

WIDTH = 40


def network():
    """Neuron `n` copies input `n`, and adds `strengths[n]` times it to the first logit."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2)).eval()
    strengths = torch.linspace(-1, 2, WIDTH) ** 5
    model[0].weight.data, model[2].weight.data = (
        torch.eye(WIDTH),
        torch.stack([strengths, 0 * strengths]),
    )
    model[0].bias.data.zero_()
    model[2].bias.data.zero_()
    return model, strengths


def batches(count=64, size=16, seed=0):
    x, other = torch.rand(2, count, WIDTH, generator=torch.Generator().manual_seed(seed))
    answers = {"correct": torch.zeros(size).long(), "incorrect": torch.ones(size).long()}
    return [
        {"input": a, "counterfactual": b} | answers
        for a, b in zip((x + 0.3).split(size), other.split(size), strict=True)
    ]


def rank(model, data, **options):
    return cl.rank_units(model, data, **{"granularity": "neuron", "progress": False} | options)


def column(data, key):
    return torch.cat([batch[key] for batch in data])


@pytest.mark.parametrize("method", ["integrated", "exact"])
@pytest.mark.parametrize("ablation", ["counterfactual", "mean", "zero"])
def test_effects_and_intervals_are_those_of_the_formula(method, ablation):
    (model, strengths), data = network(), batches()
    x = column(data, "input")
    to = {"counterfactual": column(data, "counterfactual"), "mean": x.mean(0), "zero": 0}[ablation]
    falls = ((x - to) * strengths).numpy()
    table = rank(model, data, method=method, ablation=ablation).to_frame()
    assert list(table) == ["kind", "layer", "unit", "effect", "low", "high", "importance"]
    assert table["importance"].is_monotonic_decreasing
    ends = np.array([skewed_interval(own) if own.std() > 1e-6 else own[[0, 0]] for own in falls.T])
    expected = np.column_stack([falls.mean(0), ends, abs(falls).mean(0)])
    np.testing.assert_allclose(table.sort_values("unit").iloc[:, 3:], expected, atol=2e-4)


def test_the_size_of_the_batches_changes_nothing_and_noise_does_not_repeat():
    model, _ = network()
    small, large = (rank(model, batches(size=size)) for size in (1, 32))
    np.testing.assert_allclose(small.to_frame()["effect"], large.to_frame()["effect"], atol=1e-5)
    assert small.repeatability == pytest.approx(large.repeatability)
    assert small.repeatability > 0.95
    model[2].weight.data[0] = 1
    assert abs(rank(model, batches()).repeatability) < 0.5
    assert "too few examples" in rank(model, batches(1, 1)).explanation


def test_the_curve_is_that_of_the_formula():
    (model, strengths), test = network(), batches(seed=1)
    ranking = rank(model, batches())
    with untouched(model):
        curve = cl.faithfulness(model, ranking, test, progress=False)
    gains = ((column(test, "input") - column(test, "counterfactual")) * strengths).mean(0).numpy()
    effects, table = ranking.to_frame().sort_values("unit")["effect"].to_numpy(), curve.to_frame()
    shares = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100
    areas = {}
    for order, scores in (("absolute", abs(effects)), ("signed", effects)):
        kept = [np.argsort(-scores)[: int(share * WIDTH)] for share in shares]
        expected = np.array([gains[units].sum() / gains.sum() for units in kept])
        np.testing.assert_allclose(
            table.query("order == @order")["faithfulness"], expected, atol=1e-4
        )
        areas[order] = scipy.integrate.trapezoid(
            expected if order == "signed" else abs(1 - expected), shares
        )
    assert (curve.cmd, curve.cpr) == pytest.approx((areas["absolute"], areas["signed"]), abs=1e-4)
    at_half = table.query("share == 0.5").set_index("order")["faithfulness"]
    assert at_half["random"] < 0.8 < at_half["absolute"]


def test_results_are_saved_whole_and_go_into_a_report(tmp_path):
    model, data = transformer(), [prompts(0), prompts(2)]
    ranking = rank(model, data, granularity=["head", "neuron"], positions=slice(-3, None))
    network_ranking = rank(network()[0], batches())
    curve = cl.faithfulness(network()[0], network_ranking, batches(seed=1), progress=False)
    for result in (ranking, curve, ranking.top(9)):
        result.save(tmp_path / type(result).__name__)
        loaded = type(result).load(tmp_path / type(result).__name__)
        assert (str(loaded), loaded.settings) == (str(result), result.settings)
    top = cl.Ranking.load(tmp_path / "Ranking").top(9)
    assert top == ranking.top(9)
    assert top.units().equals(cl.Subnetwork.load(tmp_path / "Subnetwork").units())
    assert sorted(top.units()["score"]) == sorted(ranking.to_frame()["importance"][:9])
    cl.write_report([ranking, network_ranking, curve, top], tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("<img") == 5


def prompts(seed):
    answers = {"correct": torch.full((4,), 3), "incorrect": torch.full((4,), 4)}
    return {"input_ids": tokens(seed), "counterfactual": tokens(seed + 1)} | answers


TEXT = {
    "text": ["the dog", "the old dog near the wall", "a dog near"],
    "counterfactual": ["the cat", "the old cat near the wall", "a cat near"],
    "correct": [" is", " isn't", " is"],
    "incorrect": [" are", " aren't", " are"],
}


def speaking():
    tokenizer = small_tokenizer([*TEXT["text"], *TEXT["counterfactual"], " is are"])
    model = transformer(vocab_size=len(tokenizer))
    model.tokenizer = tokenizer
    return model


@pytest.mark.parametrize("positions", [None, -1, [1]])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(side, positions):
    model = speaking()

    def padded(key):
        return dict(
            model.tokenizer(TEXT[key], padding=True, padding_side=side, return_tensors="pt")
        )

    alone = [{key: rows[n : n + 1] for key, rows in TEXT.items()} for n in range(3)]
    answers = {key: TEXT[key] for key in ("correct", "incorrect")}
    together = padded("text") | {"counterfactual": padded("counterfactual")} | answers
    first, *others = (
        rank(model, data, granularity="head", positions=positions).to_frame()
        for data in (alone, [TEXT], [together])
    )
    for other in others:
        np.testing.assert_allclose(other["effect"], first["effect"], atol=1e-5)


def test_a_counterfactual_of_another_length_is_refused_with_its_row_and_tokens():
    model, other = speaking(), ["the cat", "the cat near the wall", "a cat near"]
    message = r"row 1 .*6 tokens, \['the', ' old', ' dog'.* 5 tokens, \['the', ' cat'"
    with pytest.raises(ValueError, match=message), untouched(model):
        rank(model, [TEXT | {"counterfactual": other}])
    heads = cl.Subnetwork.from_heads(model, [(0, 1)])
    with pytest.raises(ValueError, match=message), heads.ablated(model, source=other):
        cl.metrics.logit_diff(model, TEXT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": cl.losses.logit_diff}, "one number for each example"),
        ({"metric": lambda m, b: cl.metrics.logit_diff(m, b).detach()}, "detached"),
        ({"metric": lambda m, b: cl.metrics.logit_diff(m, b).view(2, 2).sum(1)}, "runs on 4 rows"),
        ({"metric": lambda m, b: m(tokens()).logits[:, -1, 0]}, "change none"),
        ({"granularity": "weight"}, "find_subnetwork"),
        ({"method": "fast"}, "'integrated' or 'exact'"),
        ({"ablation": "noise"}, "'counterfactual', 'mean' or 'zero'"),
        ({"opening": 2}, "from 0 to 1"),
        ({"positions": 30}, "no position 30"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message), untouched(model := transformer()):
        rank(model, [prompts(0)], **options)


def test_what_would_mislead_is_refused():
    model, data = network()[0], batches()
    with pytest.raises(ValueError, match="use ablation='mean'"):
        rank(transformer(), [(tokens(), [3] * 4, [4] * 4)])
    with pytest.raises(FloatingPointError, match="NaN"):
        rank(model, data, metric=lambda m, b: cl.metrics.logit_diff(m, b) * torch.nan)
    own = rank(model, data, metric=lambda m, b: m(b["input"])[:, 0])
    with pytest.raises(ValueError, match="metric of your own"):
        cl.faithfulness(model, own, data)
    same = [batch | {"counterfactual": batch["input"]} for batch in data]
    with pytest.raises(ValueError, match="nothing to be faithful"):
        cl.faithfulness(model, rank(model, batches(seed=1)), same, progress=False)
    assert "means nothing" in rank(model, same).explanation


def test_heads_and_neurons_make_one_circuit():
    model, data, source = transformer(), [prompts(0)], tokens(1)
    heads, neurons = (rank(model, data, granularity=kind).top(3) for kind in ("head", "neuron"))
    circuit = heads | neurons
    assert circuit.units()["kind"].value_counts().to_dict() == {"head": 3, "neuron": 3}
    assert (circuit.granularity, circuit.heads) == ("mixed", heads.heads)
    assert (circuit - heads).heads == []
    assert len((circuit & neurons).units()) == len(circuit.control().units()) - 3
    with heads.ablated(model, source=source), neurons.ablated(model, source=source):
        expected = model(tokens()).logits
    with circuit.ablated(model, source=source):
        torch.testing.assert_close(model(tokens()).logits, expected)


def test_learned_neurons_have_scores_and_are_told_from_residual_dimensions(tmp_path):
    model, options = transformer(), {"granularity": "neuron", "steps": 4, "progress": False}
    options |= {"loss": cl.losses.logit_diff, "weights": "*.0.mlp.*", "checkpoint": tmp_path}
    first, resumed = (cl.find_subnetwork(model, [prompts(0)], **options).units() for _ in range(2))
    kinds = dict(zip(first["weight"].str.split(".").str[-2], first["kind"], strict=True))
    assert kinds == {"c_fc": "neuron", "c_proj": "residual"}
    assert (first["score"] > 0).all()
    assert first.equals(resumed)
    with pytest.raises(ValueError, match="ablation"):
        cl.find_subnetwork(model, [prompts(0)], ablation="mean", **options)

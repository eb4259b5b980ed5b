"""Restoring what a mask dropped tells a circuit that the model uses from one that was built."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl
from compolens.subnetworks.sets import restoration

PAIRS = 64


def network(kind):
    """Pairs of neurons that pass on the first input, and as many that do what `kind` says."""
    model = nn.Sequential(nn.Linear(4, 4 * PAIRS, bias=False), nn.ReLU(), nn.Linear(4 * PAIRS, 1))
    signs = torch.tensor([1.0, -1.0]).repeat(2 * PAIRS)
    reads = torch.zeros(4 * PAIRS, 4)
    reads[:, 0], writes = signs, signs * 8 / PAIRS
    writes *= torch.linspace(0.5, 1.5, PAIRS).repeat_interleave(2).repeat(2)
    if kind == "uses":  # the others read another input, faintly
        reads[2 * PAIRS :] = reads[2 * PAIRS :].roll(1, 1) / 20
    else:  # the others cancel them, so the model itself cannot do the task
        writes[2 * PAIRS :] *= -1
    model.load_state_dict({"0.weight": reads, "2.weight": writes[None], "2.bias": torch.zeros(1)})
    return model


def data(count=4, seed=0):
    x = torch.randn(count, 256, 4, generator=torch.Generator().manual_seed(seed))
    return [(part, (part[:, 0] > 0).float()) for part in x]


def loss(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])


def find(model, batches=None, **options):
    usual = {"loss": loss, "density": 0.25, "steps": 30, "weights": "2.weight", "progress": False}
    if "granularity" in options:
        usual["weights"] = None
    return cl.find_subnetwork(model, batches or data(), **usual | options)


@pytest.mark.parametrize(
    "how", [{}, {"granularity": "neuron"}, {"granularity": "neuron", "ablation": "mean"}], ids=str
)
def test_it_tells_a_used_circuit_from_a_built_one(how):
    used, built = (find(network(kind), **how) for kind in ("uses", "cancels"))
    for subnet in used, built:  # by the mask alone, the two cannot be told apart
        alone, *_, chance = subnet.restoration["loss"]
        assert alone < 0.2
        assert chance > alone + 0.05
    assert used.restoration["loss"][:4].is_monotonic_decreasing
    assert "undoes none of its lead" in str(used)
    assert re.search(r"undoes (all|up to [5-9]\d%) of its lead", str(built))
    assert built.restoration["loss"][:4].is_monotonic_increasing
    assert built.restoration["loss"][3] == pytest.approx(0.693, abs=1e-3)


def test_it_sees_a_built_circuit_in_a_model_that_does_the_task_another_way():
    class Checked(nn.Module):
        """Right with all of `rest` and with none of it, and wrong with a part."""

        def __init__(self):
            super().__init__()
            self.rest = nn.Linear(400, 1, bias=False)
            self.rest.weight.data = torch.tensor([[1.0] * 100 + [0.1] * 300])

        def forward(self, x):
            values = self.rest(torch.eye(400))[:, 0]
            share = values[100:].mean() * 10
            return x[:, :1] * 8 * (values[:100].mean() - 5 * share * (1 - share))

    subnet = find(Checked(), weights=None, steps=2, learning_rate=1e-3)
    alone, _, half, whole, _ = subnet.restoration["loss"]
    assert alone == pytest.approx(whole)
    assert half > 10 * alone
    assert "undoes none" not in subnet.explanation
    assert "undoes" in subnet.explanation


def test_the_losses_are_those_of_plain_weights_with_that_share_restored():
    torch.manual_seed(0)
    model, seen, held_out = nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 1)), [], data(1, 1)

    def recording(model, batch):
        seen.append(model[0].weight.detach().clone())
        return loss(model, batch)

    subnet = find(model, loss=recording, weights="0.weight", steps=3, validation=held_out)
    kept, (*restored, chance) = subnet.masks["0.weight"], seen[-6:-1]  # the last one validates
    for weight, row in zip(seen[-6:-1], subnet.restoration.itertuples(), strict=True):
        x, y = held_out[0]
        logits = model[1](F.linear(x, weight, model[0].bias))[:, 0]
        assert row.loss == pytest.approx(F.binary_cross_entropy_with_logits(logits, y).item())
    for weight, share in zip(restored, (0, 0.25, 0.5, 1), strict=True):
        assert weight.equal(model[0].weight * (weight != 0))
        assert weight[kept].all()
        assert (weight[~kept] != 0).float().mean() == pytest.approx(share, abs=0.03)
    assert chance.count_nonzero() == kept.sum()
    assert not (chance != 0).equal(kept)
    assert "On 1 validation batch," in subnet.explanation


def test_inside_another_mask_nothing_comes_back_that_it_removed():
    model = network("cancels")
    outer = cl.Subnetwork({"2.weight": torch.arange(4 * PAIRS)[None] < 2 * PAIRS})
    with outer.only(model):
        alone, *_, whole, chance = find(model).restoration["loss"]
    assert whole < alone
    assert chance < 0.25


def test_it_is_saved_resumed_and_reported_and_leaves_the_masks_as_they_were(tmp_path):
    model, options = network("cancels"), {"density": [0.5, 0.25], "steps": 10}
    found = find(model, **options, checkpoint=tmp_path / "run")
    resumed = find(model, **options, checkpoint=tmp_path / "run")
    without = find(model, **options, restoration=False)
    assert found == without
    assert not found[0].restoration.equals(found[1].restoration)
    found[1].save(tmp_path / "mask")
    for same in resumed[1], cl.load(tmp_path / "mask"):
        assert same.restoration.equals(found[1].restoration)
        assert str(same) == str(found[1])
    curve = found[1].plot_restoration().lines[0]
    assert list(curve.get_ydata()) == list(found[1].restoration["loss"][:4])
    assert len(list(found[1]._plots())) == len(list(without[1]._plots())) + 1
    for other in without[1], ~found[1], found[1].with_ablation("zero"):
        assert other.restoration.empty
        assert "restored" not in str(other)
        with pytest.raises(ValueError, match="Nothing was restored"):
            other.plot_restoration()


def test_a_loss_that_takes_gradients_itself_is_measured_too():
    def with_slope(model, batch):
        x = batch[0].clone().requires_grad_()
        value = loss(model, (x, batch[1]))
        return value + torch.autograd.grad(value, x, retain_graph=True)[0].square().sum()

    assert find(network("uses"), loss=with_slope, steps=2).restoration["loss"].notna().all()


def test_a_loss_that_is_not_finite_is_shown_and_not_judged():
    def fails_whole(model, batch):
        return loss(model, batch) + (torch.nan if whole.equal(model[2].weight) else 0)

    model = network("cancels")
    whole = model[2].weight.detach().clone()
    subnet = find(model, loss=fails_whole, steps=5)
    assert subnet.restoration["loss"].isna().tolist() == [False, False, False, True, False]
    assert "undoes" not in subnet.explanation


def test_a_random_mask_is_not_drawn_from_the_larger_mask_of_the_same_run():
    model = network("uses")
    outer = cl.Subnetwork({"2.weight": torch.arange(4 * PAIRS)[None] % 8 < 6})
    seen = []

    def recording(model, batch):
        seen.append(model[2].weight.detach() != 0)
        return loss(model, batch)

    with outer.only(model):
        larger, _ = find(model, loss=recording, density=[0.3, 0.25], steps=10)
    assert seen[-1].sum() == PAIRS
    assert (seen[-1] & larger.masks["2.weight"]).sum() < 0.6 * PAIRS  # 0.4 by chance
    assert not (seen[-1] & ~outer.masks["2.weight"]).any()


@pytest.mark.parametrize("held_out", [False, True])
def test_sorted_data_is_sampled_all_over_and_weighted_by_size(held_out):
    """The loss of a batch is its number, and the later ones are larger."""
    numbers = torch.arange(40.0).repeat_interleave(torch.tensor([1] * 20 + [9] * 20))
    batches = [numbers[numbers == n, None].expand(-1, 4) for n in range(40)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    options = {"loss": lambda model, x: x.mean() + 0 * model(x).sum(), "steps": 200}
    subnet = find(network("uses"), loader, **options, validation=loader if held_out else None)
    assert subnet.restoration["loss"][3] == pytest.approx(numbers.mean(), abs=3.5)


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([1.38, 1.3, 1.0, 0.04, 1.39], "hardly better"),
        ([1.25, 1.32, 1.37, 1.49, 2.2], "25% .* own work"),
        ([0.11, 0.15, 0.15, 0.04, 1.2], r"4% .*\(little"),
    ],
)
def test_a_small_share_is_not_always_a_sign_of_use(losses, words):
    record = {"rows": [{"loss": loss} for loss in losses], "batches": 4, "data": "training"}
    assert re.search(words, restoration.in_words(record))


@pytest.mark.parametrize("how", [{}, {"granularity": "neuron"}], ids=str)
def test_the_unit_of_the_loss_does_not_decide_the_mask(how):
    model, small = network("cancels"), lambda model, batch: loss(model, batch) / 2**14
    usual, scaled = find(model, **how), find(model, loss=small, **how)
    assert (usual.settings["penalty"], scaled.settings["penalty"]) == (0.3, 0.3 / 2**13)
    with scaled.only(model):
        assert loss(model, data()[0]) < 0.2
    assert find(model, loss=small, penalty=0.3, steps=1, **how).settings["penalty"] == 0.3

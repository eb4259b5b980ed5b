import contextlib
import weakref

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.core.runtime.processes import SINGLE_PROCESS
from compolens.hosts.adapters.detect import host_of
from compolens.syntax.causal import experiment, verification
from compolens.syntax.causal.labelled import LabelledSplit
from compolens.syntax.erasers.targets import default_labels

from cases import output, tokens
from checks import products_with, random_subnetwork, untouched
from dense import randn
from scrubbing import fit, sites_of, tagged

WIDTH = 64


class Reader(nn.Module):
    """Carries every input dimension to its last site, and answers from the first."""

    def __init__(self, skill=1.0):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
        for block in self.blocks:
            nn.init.eye_(block.weight)
        self.skill = skill

    def forward(self, x):
        return self.skill * self.blocks(x)[:, 0] + (1 - self.skill) * x[:, -1]


def data(count, seed=0):
    """Dimension 0 holds the feature that decides the answer, and 1 another, as clearly."""
    signs = randn(count, 2, seed=seed).sign()
    x = randn(count, WIDTH, seed=seed + 1000)
    x[:, :2] = signs + 0.2 * x[:, :2]
    return [(x, (signs > 0).long())]


def score(model, batch):
    return ((model(batch[0]) > 0) == batch[1][:, 0]).float()


def scrubbers(model):
    return {
        name: fit(model, data(3000, 1), labels=lambda b, i=index: b[1][:, i], sites="blocks.?")
        for index, name in enumerate(("used", "unused"))
    }


def causal(model, count=400, run=cl.causal_test, **options):
    splits = {"test": data(count, 2), "generalization": data(count, 3)}
    options = {
        "scrubbers": options.get("scrubbers") or scrubbers(model),
        "score": score,
        "progress": False,
    } | options
    return run(model, splits, **options)


@pytest.mark.parametrize("chance", [None, 0.5])
def test_a_used_feature_is_told_from_a_decodable_one(chance):
    model = Reader()
    with untouched(model):
        result = causal(model, chance=chance)
    assert result.verdicts == {"used": "relies on it", "unused": "does not"}
    assert ": does not rely on it. " in result.explanation
    assert result.verdict == "mixed"
    assert (result.checks.query("site == 'blocks.0'")["probe_before"] > 0.99).all()


def test_the_table_holds_the_models_own_scores():
    model = Reader(0.8)
    erasers = scrubbers(model)
    table = causal(model, scrubbers=erasers, chance=0.5).to_frame().query("split == 'test'")
    assert list(table["condition"]) == ["intact", *["erased", "random", "swapped"] * 2]
    intact = score(model, data(400, 2)[0]).mean().item()
    with erasers["used"].applied(model):
        erased = score(model, data(400, 2)[0]).mean().item()
    assert list(table["score"][:2]) == pytest.approx([intact, erased])
    assert table["high"].iloc[1] - table["low"].iloc[1] == pytest.approx(3.92 * 0.5 / 20, rel=0.15)


@pytest.mark.parametrize("count", [3, 12, 24])
def test_a_small_sample_is_inconclusive(count):
    result = causal(Reader(), count, chance=0.5)
    assert result.verdicts["unused"] == "inconclusive"
    assert count > 20 or result.verdicts["used"] == "inconclusive"


def test_a_model_at_chance_is_inconclusive():
    result = causal(Reader(0), chance=0.5)
    assert set(result.findings["verdict"]) == {"inconclusive"}
    assert "not clearly above chance" in result.explanation


def test_damage_that_any_erasure_would_do_is_not_reliance():
    model, (x, _) = Reader(), data(6000, 1)[0]
    everything = fit(model, [(x, x[:, :62])], labels=lambda b: b[1], sites="blocks.?")
    assert causal(model, scrubbers=everything, chance=0.5).verdict == "inconclusive"


def test_no_effect_means_nothing_if_the_feature_was_never_there():
    model, noise = Reader(), (randn(3000, seed=77) > 0).long()
    absent = fit(model, [(data(3000, 1)[0][0], noise)], labels=lambda b: b[1], sites="blocks.?")
    result = causal(model, scrubbers=absent, chance=0.5)
    assert result.verdict == "inconclusive"
    assert "no linear probe found" in result.explanation


def test_the_subnetwork_gets_erasers_of_its_own(tmp_path):
    """The whole model hides the feature in a sum. Its subnetwork reads another mixture."""
    model = Reader()
    model.blocks[0].weight.data[[0, 2], [2, 0]] = torch.tensor([0.3, -40])
    subnet = cl.Subnetwork({"blocks.0.weight": torch.eye(WIDTH).bool()})
    erasers = scrubbers(model)
    result = causal(model, scrubbers=erasers, subnetwork=subnet, chance=0.5)
    with subnet.only(model), scrubbers(model)["used"].applied(model):
        expected = score(model, data(400, 2)[0]).mean().item()
    rows = result.to_frame().query("model == 'subnetwork' and condition == 'erased'")
    assert rows["score"].iloc[0] == pytest.approx(expected)
    assert result.verdicts["unused"] == "does not"

    erasers["unused"].save(tmp_path)
    loaded = causal(model, scrubbers=cl.Scrubber.load(tmp_path), subnetwork=subnet, chance=0.5)
    assert loaded.verdict == "inconclusive"
    assert "cannot be verified on this split" in loaded.explanation
    with pytest.raises(ValueError, match="has no data"):
        causal(model, scrubbers=cl.Scrubber.load(tmp_path), run=cl.layer_sweep)


def test_a_layer_sweep_finds_where_the_feature_is_used():
    class Early(Reader):
        def forward(self, x):
            self.blocks[1](first := self.blocks[0](x))
            return first[:, 0]

    model = Early()
    sweep = causal(model, run=cl.layer_sweep, chance=0.5)
    assert [sweep.at(f"blocks.{i}").verdicts["used"] for i in (0, 1)] == [
        "relies on it",
        "does not",
    ]
    assert [label.get_text() for label in sweep.plot().get_xticklabels()] == ["0", "1"]


def test_checkpoints_are_loaded_one_at_a_time():
    alive = []

    def load(skill):
        assert not any(model() for model in alive)
        alive.append(weakref.ref(model := Reader(skill)))
        return model

    def subnetwork(model):
        return cl.Subnetwork({"blocks.1.weight": model.blocks[1].weight != 0})

    options = {
        "load": load,
        "scrubbers": scrubbers(Reader()),
        "subnetwork": subnetwork,
        "chance": 0.5,
    }
    sweep = causal({0: 0.0, 10: 0.5, 30: 1.0}, run=cl.checkpoint_sweep, **options)
    assert [sweep.at(step).verdicts["used"] for step in (0, 30)] == ["inconclusive", "relies on it"]
    curve = sweep.plot(split="test").lines[0]
    assert list(curve.get_xdata()) == [0, 10, 30]
    assert list(curve.get_ydata()) == pytest.approx([0.5, 0.84, 1], abs=0.06)


@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_every_host_is_tested_and_left_whole(language):
    model, batches = language.build(), tagged(3)
    for batch in batches:
        batch["answer"] = output(model, batch["input_ids"])[:, -1].argmax(-1)

    def agrees(model, batch):
        return output(model, batch["input_ids"])[:, -1].argmax(-1) == batch["answer"]

    scrubber, subnet = fit(model, batches, sites=sites_of(language)), random_subnetwork(model)
    with untouched(model):
        options = {"score": agrees, "subnetwork": subnet, "controls": 1, "progress": False}
        table = cl.causal_test(model, {"test": batches}, scrubbers=scrubber, **options).to_frame()
    pruned = language.zeroed(subnet.masks)
    expected = torch.cat([agrees(pruned, batch) for batch in batches]).float().mean()
    assert list(table.query("condition == 'intact'")["score"]) == pytest.approx(
        [1, float(expected)]
    )


def test_every_host_verifies_on_pairs_that_are_joined_with_labels(language):
    def labelled(seed, first, count=500):
        """The last token is one of two, and the label says which."""
        ids, tags = tokens(seed, (count, 4)), torch.full((count, 4), -100)
        tags[:, -1] = ids[:, -1] % 2
        ids[:, -1] = first + tags[:, -1]
        return {"input_ids": ids, "tags": tags}

    def doubt(batch):
        pairs = dict.fromkeys(("sentence_good", "sentence_bad"), batch["input_ids"])
        arguments = ([pairs | batch], default_labels, None, 0, SINGLE_PROCESS)
        return verification.doubt(LabelledSplit(host_of(model), scrubber, *arguments))

    model = language.build()
    scrubber = fit(model, [labelled(0, 2, 2500)], sites=sites_of(language))
    with untouched(model):
        assert doubt(labelled(1, 2)) is None
        assert "not verified on this split" in doubt(labelled(1, 6))


def test_it_is_a_value_and_names_stay_text(tmp_path):
    name = "<b>$\\bad{$"
    result = causal(model := Reader(), scrubbers={name: scrubbers(model)["used"]})
    result.save(tmp_path)
    loaded = cl.CausalTest.load(tmp_path)
    assert (str(loaded), loaded.verdict) == (str(result), "relies on it")
    assert loaded.checks.equals(result.checks)
    assert "<b>$" not in loaded._repr_html_()
    loaded.plot().figure.canvas.draw()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score": lambda model, batch: model(batch[0])}, ValueError, "from 0 to 1"),
        ({"scrubbers": {"a": 1}}, TypeError, "fit_scrubber"),
        ({"controls": 0}, ValueError, "controls"),
        ({"subnetwork": "mask"}, TypeError, "Subnetwork"),
    ],
)
def test_bad_input_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        causal(Reader(), **options)


class Gated(nn.Module):
    """Carries the feature in two dimensions. A norm's gains decide which of them survives."""

    def __init__(self, kept):
        super().__init__()
        self.gain, self.site = nn.Parameter(torch.zeros(WIDTH)), nn.Identity()
        self.gain.data[kept] = 1

    def forward(self, x):
        return self.site(x[:, :1] * self.gain + 0.01 * x.roll(-2, 1) * (self.gain == 0)).sum(1)


def eraser_for(model):
    return fit(model, data(3000, 1), labels=lambda b: b[1][:, 0], sites="site")


def test_a_checkpoint_that_differs_only_in_its_gains_gets_its_own_eraser():
    options = {"load": Gated, "scrubbers": eraser_for(Gated(0)), "chance": 0.5}
    sweep = causal({0: 0, 1: 5}, run=cl.checkpoint_sweep, **options)
    refit = causal(later := Gated(5), scrubbers=eraser_for(later), chance=0.5)
    assert sweep.at(1).verdict == refit.verdict == "relies on it"
    assert list(sweep.at(1).to_frame()["score"]) == list(refit.to_frame()["score"])


@pytest.mark.parametrize("how", ["in place", "a hook", "an edit"])
def test_a_model_that_has_changed_since_the_fit_gets_a_new_eraser(how):
    scrubber, block = eraser_for(model := Gated(0)), contextlib.nullcontext()
    if how == "in place":
        model.gain.data = model.gain.data.roll(5)
    elif how == "a hook":
        model.site.register_forward_pre_hook(lambda _, args: args[0].roll(5, 1))
    else:
        block = cl.edited(model, sites="site", edit=lambda x, _: x.roll(5, 1))
    with block:
        assert causal(model, scrubbers=scrubber, chance=0.5).verdict == "relies on it"


def test_an_unchanged_model_keeps_its_eraser(monkeypatch):
    scrubber = eraser_for(model := Gated(0))
    monkeypatch.setattr(type(scrubber._arguments), "stacked", lambda *_: pytest.fail("A refit."))
    assert causal(model, scrubbers=scrubber, chance=0.5).verdict == "relies on it"
    assert "auc_before" in str(scrubber)
    assert f"AUC goes from {scrubber.to_frame()['auc_before'].max():.2f}" in str(scrubber)


def test_a_batch_that_is_a_list_of_examples_may_have_a_score_for_each():
    model, ((x, y),) = Reader(), data(100, 2)

    def by_example(model, batch):
        return score(model, [torch.stack(part) for part in zip(*batch, strict=True)])

    options = {"scrubbers": scrubbers(model)["used"], "score": by_example, "progress": False}
    result = cl.causal_test(model, {"test": [list(zip(x, y, strict=True))]}, chance=0.5, **options)
    assert (result.verdict, result.to_frame()["examples"][0]) == ("relies on it", 100)


@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_blocks_before_the_site_run_once_for_all_conditions(monkeypatch):
    def table():
        with products_with(blocks[0][0].weight) as calls:
            result = cl.causal_test(model, {"test": data}, scrubbers=scrubber, **options)
        return result.to_frame(), len(calls)

    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(3)))
    model = nn.Sequential(nn.Identity(), blocks)
    data = [{"input": (x := randn(200, 8)), "tags": (x[:, 0] > 0).long()}]
    scrubber, answers = fit(model, data, sites="1.1"), model(x).argmax(1)
    options = {"score": lambda m, batch: m(batch["input"]).argmax(1) == answers, "progress": False}
    shared, passes = table()
    monkeypatch.setattr(experiment, "from_first_block_with", lambda host, _: host.modules())
    whole, all_passes = table()
    assert shared.equals(whole)
    assert all_passes - passes >= 6

import itertools

import numpy as np
import pytest

import compolens as cl

import cases
from checks import untouched
from toys import Towers, TwoQuestions, correct, cross_entropy, questions


def run(model, data=None, **options):
    defaults = {"loss": cross_entropy, "score": correct, "steps": 100, "progress": False}
    return cl.structural_test(model, data or questions(), **defaults | options)


@pytest.fixture(scope="module")
def modular():
    return run(TwoQuestions("separate"), penalty=0.05)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [1, 4])
def test_separate_subroutines_are_modular(width, seed):
    model = TwoQuestions("separate", width)
    with untouched(model):
        assert run(model, seed=seed).verdict == "modular"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"density": 0.2},
        {"granularity": "neuron"},
        {"method": "hard_concrete"},
        {"search": {"penalty": [0.1, 1, 5]}},
    ],
)
def test_entangled_subroutines_are_never_modular(width, options, seed):
    result = run(TwoQuestions("entangled", width), seed=seed, seeds=2, **options)
    assert "modular" not in {result.verdict, *result.verdicts.values()}


@pytest.mark.parametrize("width", [1, 4])
def test_entangled_subroutines_are_called_so(width):
    assert run(TwoQuestions("entangled", width)).verdict == "entangled"


@pytest.mark.parametrize("granularity", ["weight", "neuron"])
def test_trained_towers_are_modular_and_one_shared_tower_is_entangled(granularity):
    assert run(Towers(shared=False), granularity=granularity).verdict == "modular"
    assert run(Towers(shared=True), granularity=granularity).verdict == "entangled"


def test_a_model_that_cannot_do_the_task_is_inconclusive():
    model = TwoQuestions("separate")
    model.out.weight.data[1] = 0
    events = []

    def loss(model, batch):
        events.append(len(caught))
        return cross_entropy(model, batch)

    with pytest.warns(match="will be inconclusive.*cannot do the task") as caught:
        result = run(model, loss=loss, steps=3)
    assert (result.verdict, events[0], len(result.subnetworks["first"])) == ("inconclusive", 1, 3)
    assert "cannot do the task" in result.explanation


def test_a_run_whose_verdict_is_fixed_can_stop_before_training(tmp_path):
    model = TwoQuestions("separate")
    model.out.weight.data[1] = 0
    result = run(model, loss=lambda *_: pytest.fail("It trained."), stop_early=True)
    result.save(tmp_path / "result")
    result = cl.StructuralTest.load(tmp_path / "result")
    assert (result.verdict, result.subnetworks) == ("inconclusive", {"first": [], "second": []})
    assert (len(result.to_frame()), len(result.runs), result.search.empty) == (4, 4, True)
    cl.write_report(result, tmp_path / "report.html")
    assert "cannot do the task" in (tmp_path / "report.html").read_text()


def test_a_handful_of_examples_is_inconclusive():
    assert run(TwoQuestions("separate"), questions(4), stop_early=True).verdict == "inconclusive"


@pytest.mark.parametrize("chance", [None, 0.5, 0.0])
def test_24_examples_that_are_all_right_cannot_show_that_a_spill_is_small(chance):
    data = {
        name: cl.Subroutine(many.train, many.validation, few.test)
        for (name, many), few in zip(questions().items(), questions(24).values(), strict=True)
    }
    result = run(TwoQuestions("separate"), data, chance=chance, penalty=0.05)
    assert set(result.verdicts.values()) <= {"specific", "inconclusive"}


def test_the_margin_is_a_share_of_the_lead_however_high_chance_is():
    assert run(TwoQuestions("separate"), chance=0.8, penalty=0.05).verdict == "modular"


def test_one_seed_speaks_of_one_mask(modular):
    assert "that one mask" in run(TwoQuestions("separate"), seeds=1).explanation
    assert "one mask" not in modular.explanation


def test_the_winner_of_a_search_is_not_tested():
    result = run(TwoQuestions("separate"), search={"penalty": [0.05, 0.1]}, steps=20, seeds=2)
    tried = run(TwoQuestions("separate"), steps=20, seeds=2).subnetworks["first"]
    seeds, of_the_search = [s.settings["seed"] for s in result.subnetworks["first"]], tried[0]
    assert (len(set(seeds)), of_the_search.settings["seed"] in seeds) == (2, False)
    assert ("penalty" in result.settings, result.settings["steps"]) == (False, 20)


def test_the_control_can_match_magnitudes():
    model = TwoQuestions("separate", 16)
    model.hidden.weight.data[4:] *= 1e-3  # four of 64 neurons do all the work
    model.out.weight.data[:, 4:] *= 1e-3

    def confident(model, batch):
        return model(batch[0]).gather(1, batch[1][:, None])[:, 0] > 0.01

    def random_ablation(**options):
        options |= {"method": "magnitude", "granularity": "neuron", "density": 4 / 64}
        table = run(model, weights="hidden.weight", score=confident, **options).to_frame()
        return table.query("condition == 'random ablation'")["score"].mean()

    assert random_ablation(control="magnitude") < 0.6 < 0.8 < random_ablation()


@pytest.mark.filterwarnings("ignore:The verdict will be")
def test_the_real_ablation_and_all_settings_are_named(tmp_path):
    model, data = cases.transformer(), [cases.tokens()]
    options = {"loss": cases.loss, "score": lambda m, b: m(b).logits[:, -1, 3] > 0, "steps": 2}
    parts = dict.fromkeys("ab", cl.Subroutine(data, data, [cases.tokens(1)]))
    with cl.heads_at_mean(model, data, progress=False):
        heads = run(model, parts, granularity="head", density=0.5, seeds=1, **options)
        ablations = [
            run(model, parts, weights=weights, stop_early=True, **options).settings["ablation"]
            for weights in ("*.mlp.*", "*.h.0.*", "*.c_attn.*")
        ]
    assert ablations == ["zero", "mean and zero", "zero"]
    cl.write_report(heads, tmp_path / "report.html")
    labels = " ".join(label.get_text() for label in heads.plot().get_yticklabels())
    for text in (str(heads), labels, page := (tmp_path / "report.html").read_text()):
        assert ("all selected units at their mean" in text, "zeroed" in text) == (True, False)
    assert all(part in page for part in ("density=0.5", "steps=2", "granularity=head"))


def test_the_table_holds_the_scores_of_models_really_zeroed(modular):
    model, frame = TwoQuestions("separate"), modular.to_frame()
    assert len(frame) == (2 + 2 * 4) * 2
    for row in frame[frame["condition"].isin(["subnetwork", "ablated"])].itertuples():
        (batch,) = questions()[row.tested_on].test
        found = modular.subnetworks[row.subroutine]
        copies = [(s if row.condition == "subnetwork" else ~s).pruned_copy(model) for s in found]
        expected = np.mean([correct(copy, batch).float().mean() for copy in copies])
        assert row.low <= row.score == pytest.approx(expected)
        assert row.score <= row.high


def test_overlap_is_high_within_a_subroutine_and_none_between(modular):
    means = modular.overlap.groupby("kind")[["iou", "chance"]].mean()
    assert means.loc["within", "iou"] > 2 * means.loc["within", "chance"]
    assert means.loc["between", "iou"] == 0


def test_the_test_data_has_no_say_in_the_masks():
    data, options = questions(), {"search": {"penalty": [0.1, 1, 30]}, "seeds": 1}
    wrong = {
        name: cl.Subroutine(s.train, s.validation, [(x, 1 - y) for x, y in s.test])
        for name, s in data.items()
    }
    first, second = (run(TwoQuestions("separate"), d, **options) for d in (data, wrong))
    assert first.subnetworks == second.subnetworks
    assert first.search.equals(second.search)
    assert first.search["chosen"].sum() == 2


def test_a_score_may_be_a_mean(modular):
    result = run(
        TwoQuestions("separate"), penalty=0.05, score=lambda *a: correct(*a).float().mean()
    )
    assert list(result.to_frame()["score"]) == pytest.approx(list(modular.to_frame()["score"]))
    assert result.verdict == "modular"


def test_controls_in_a_pruned_model_are_drawn_from_what_is_left():
    model = TwoQuestions("separate", 16)
    alive = cl.Subnetwork({name: p != 0 for name, p in model.named_parameters()})
    alive.masks["hidden.weight"][4:] = alive.masks["out.weight"][:, 4:] = False
    model.out.weight.data *= 16
    with alive.only(model):
        result = run(model)
    frame = result.to_frame()
    assert frame[frame["condition"] == "random ablation"]["score"].mean() < 0.85
    assert all((s - alive).density == 0 for found in result.subnetworks.values() for s in found)


def test_it_resumes_from_a_checkpoint(tmp_path, modular):
    calls = []

    def interrupted(model, batch):
        calls.append(1)
        if len(calls) == 450:
            raise KeyboardInterrupt
        return cross_entropy(model, batch)

    options = {"penalty": 0.05, "loss": interrupted, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run(TwoQuestions("separate"), **options)
    assert run(TwoQuestions("separate"), **options).to_frame().equals(modular.to_frame())
    assert len(calls) < 650


def test_it_loads_whole(tmp_path, modular):
    modular.save(tmp_path)
    loaded = cl.StructuralTest.load(tmp_path)
    assert str(loaded) == str(modular)
    assert loaded.subnetworks == modular.subnetworks
    for table in ("runs", "overlap", "search"):
        assert getattr(loaded, table).equals(getattr(modular, table))


def test_names_stay_text():
    names = ["<script>", r"$\broken{$"]
    result = run(
        TwoQuestions("separate"), dict(zip(names, questions().values(), strict=True)), steps=5
    )
    assert "<script>" not in result._repr_html_()
    for ax in (result.plot(), result.plot_overlap()):
        ax.figure.canvas.draw()
        assert any(names[1] in text.get_text() for text in ax.get_legend().get_texts())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"first": questions()["first"]}}, ValueError, "two subroutines or more"),
        ({"data": {"a": [], "b": []}}, TypeError, "Subroutine"),
        ({"score": lambda m, b: m(b[0])[:, 0]}, ValueError, "accuracies from 0 to 1"),
        ({"score": lambda m, b: correct(m, b).repeat(3)}, ValueError, "600 values for a batch of"),
        ({"score": lambda m, b: b[1][:, None] == b[1]}, ValueError, "one value for each example"),
        ({"control": "size"}, ValueError, "'count' or 'magnitude'"),
        ({"checkpoint": f"{__file__}/run", "score": None}, OSError, "Cannot write to"),
        ({"density": [0.1, 0.2]}, ValueError, "one density"),
        ({"epochs": 3}, TypeError, "no setting 'epochs'"),
        ({"chance": 25}, ValueError, "chance must be a share"),
    ],
)
def test_bad_input(options, error, message):
    model = TwoQuestions("separate")
    with untouched(model), pytest.raises(error, match=message):
        run(model, **options)


@pytest.mark.parametrize(
    ("collapsing", "retrained", "verdict"),
    [({1}, {"first": [1]}, "modular"), ({1, 3}, {"first": [1]}, None), ({1, 2}, {}, None)],
)
def test_a_fit_that_collapses_among_good_ones_gets_one_more_try(collapsing, retrained, verdict):
    steps = itertools.count()

    def loss(model, batch):
        return cross_entropy(model, batch) * (-1 if next(steps) // 100 in collapsing else 1)

    result = run(TwoQuestions("separate"), loss=loss)
    assert result.settings["retrained"] == retrained
    assert ("one more try" in result.explanation) == bool(retrained)
    assert result.verdict == (verdict or "inconclusive")


def test_the_second_try_can_be_switched_off():
    steps = itertools.count()

    def loss(model, batch):
        return cross_entropy(model, batch) * (-1 if next(steps) // 100 == 1 else 1)

    result = run(TwoQuestions("separate"), loss=loss, retry=False)
    assert (result.settings["retrained"], next(steps)) == ({}, 600)
    assert result.verdict == "inconclusive"

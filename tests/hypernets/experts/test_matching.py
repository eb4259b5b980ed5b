import copy
import itertools

import numpy as np
import peft
import pytest
import torch

import compolens as cl

pytestmark = pytest.mark.filterwarnings("error")


def modules(count=16, shape=(12, 10), seed=0):
    return np.random.default_rng(seed).standard_normal((count, *shape))


def statuses(match):
    table = match.to_frame()
    return {s: rows["module"].tolist() for s, rows in table.groupby("status") if s != "found"}


@pytest.mark.parametrize("seed", range(5))
def test_the_matching_is_the_best_of_all(seed):
    true, experts = modules(4, (5,), seed), modules(6, (5,), seed + 9)
    cosines = abs(np.array([[a @ b / (a @ a * b @ b) ** 0.5 for b in experts] for a in true]))
    best = max(itertools.permutations(range(6), 4), key=lambda p: cosines[range(4), p].sum())
    table = cl.match_modules(experts, true).to_frame()
    assert tuple(table["expert"]) == best
    np.testing.assert_allclose(table["score"], cosines[range(4), best])


def test_order_scale_sign_and_spare_experts_do_not_matter():
    true, rng = modules(), np.random.default_rng(1)
    order = rng.permutation(19)
    experts = np.concatenate([true, modules(2, seed=5), 0 * true[:1]])[order]
    experts *= (rng.choice([-1, 1], 19) * 10.0 ** rng.integers(-4, 4, 19))[:, None, None]
    match = cl.match_modules(torch.tensor(experts), list(torch.tensor(true)))
    assert match.to_frame()["expert"].tolist() == order.argsort()[:16].tolist()
    assert (match.score, statuses(match)) == (pytest.approx(1), {})


@pytest.mark.parametrize("shape", [(8, 6), (100, 80)])
def test_each_chance_level_is_what_such_experts_get(shape):
    true, rng = modules(8, shape), np.random.default_rng(1)
    table = cl.match_modules(true, true).to_frame()
    unrelated = [cl.match_modules(modules(8, shape, seed), true) for seed in range(1, 11)]
    turns = [np.linalg.qr(rng.standard_normal((8, 8))).Q for _ in range(10)]
    rotated = [cl.match_modules(np.tensordot(turn, true, 1), true) for turn in turns]
    assert np.mean([m.score for m in unrelated]) == pytest.approx(table["chance"].mean(), rel=0.1)
    assert np.mean([m.score for m in rotated]) == pytest.approx(table["rotated"].mean(), rel=0.1)
    assert all(len(statuses(m)["missing"]) >= 7 for m in unrelated)
    assert all("merely span" in m.explanation and "missing" not in statuses(m) for m in rotated)


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize("alike", [0, 0.8])
def test_missing_split_and_merged_modules_are_named(noise, alike):
    true = modules(shape=(30, 20)) + alike * modules(1, (30, 20), 7)
    half = np.arange(20) < 10
    experts = [
        *true[:10],
        true[10] * half,
        true[10] * ~half,
        true[11] - true[12],
        true[13],
        true[13],
    ]
    experts = np.array([*experts, true[14] + 1.5 * modules(1, (30, 20), 8)[0]])
    match = cl.match_modules(experts + noise * modules(16, (30, 20), 9), true)
    expected = {"split": [10, 13], "merged": [11, 12], "weak": [14], "missing": [15]}
    assert statuses(match) == expected
    for words in ("no expert: the modules 15", "10 is split or copied over the experts 10, 11"):
        assert words in match.explanation
    assert "in expert 12: the modules 11, 12" in match.explanation


def test_a_faded_copy_is_not_an_expert():
    true = modules(3)
    match = cl.match_modules([1e-9 * true[0], *(true + 0.1 * modules(3, seed=1))], true)
    assert (match.to_frame()["expert"].tolist(), statuses(match)) == ([1, 2, 3], {})


def test_a_module_without_an_expert_has_none_and_names_stay_text(tmp_path):
    true = dict(zip(["$a$", "<b>", "c"], modules(3), strict=True))
    cl.match_modules({"x": true["c"], "$^$": true["$a$"]}, true).save(tmp_path / "match")
    match = cl.ModuleMatch.load(tmp_path / "match")
    assert match.to_frame()["expert"].fillna("none").tolist() == ["$^$", "none", "x"]
    assert statuses(match) == {"missing": ["<b>"]}
    (ax := match.plot()).figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a$", "<b> (missing)", "c"]


def test_a_base_or_a_transposition_is_refused_until_settled():
    true, base = modules(6, (9, 9)), 2 * modules(1, (9, 9), 3)[0]
    with pytest.raises(ValueError, match="pass it as base="):
        cl.match_modules(true + base, true)
    assert cl.match_modules(true + base, true, base=base).score == pytest.approx(1)
    assert cl.match_modules(true + base, true, base=0).score < 0.6
    with pytest.raises(ValueError, match=r"1\.00 transposed"):
        cl.match_modules(true.swapaxes(1, 2), true)
    assert cl.match_modules(true.swapaxes(1, 2).reshape(6, -1), true.reshape(6, -1)).score < 0.4
    with pytest.raises(ValueError, match="transposed"):
        cl.match_modules(modules().swapaxes(1, 2), modules())


def test_a_peft_models_adapters_are_what_merging_them_adds():
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Linear(7, 7))
    config = peft.LoraConfig(r=2, target_modules=["0", "1"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config, adapter_name="x")
    model.add_adapter("b", config)
    true = {}
    for name in "bx":
        merged = copy.deepcopy(model).merge_and_unload(adapter_names=[name])
        true[name] = {str(n): merged[n].weight - base[n].weight for n in range(2)}
    first = [module["0"] for module in true.values()]
    for modules, options in ((true, {}), (first, {"layers": "0"})):
        table = cl.match_modules(model, modules, **options).to_frame()
        assert (table["expert"].tolist(), table["score"].min() > 0.9999) == (["b", "x"], True)
    assert cl.match_modules(model, model).score == pytest.approx(1)
    with pytest.raises(ValueError, match="Choose one with layers="):
        cl.match_modules(model, first)
    with pytest.raises(ValueError, match="transposed"):
        cl.match_modules(model, {n: {"1": module["1"].T} for n, module in true.items()})


def test_a_layer_that_only_one_side_adapts_counts_or_is_named():
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(9, 7), torch.nn.Linear(7, 7))
    first, both = (
        peft.get_peft_model(
            copy.deepcopy(base), peft.LoraConfig(r=2, target_modules=own, init_lora_weights=False)
        )
        for own in (["0"], ["0", "1"])
    )
    first.load_state_dict(both.state_dict(), strict=False)
    a, b = (layer.get_delta_weight("default").detach() for layer in both.base_model.model)
    expected = float(a.norm() / torch.cat([a, b], 1).norm())
    for pair in (first, both), (both, first):
        assert cl.match_modules(*pair).score == pytest.approx(expected)
    assert "adapters change in '1'" in cl.match_modules(both, {"m": {"0": a}}).explanation

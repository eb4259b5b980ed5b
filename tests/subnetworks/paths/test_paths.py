"""The path test against plain hooks, and on networks whose wiring is known."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import compolens as cl
from compolens.core.data.groups import Grouping
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import live_state
from compolens.subnetworks.paths.verdict import ALL, AROUND, CONTROLS, THROUGH, Evidence

import cases
import wired

path_test = functools.partial(cl.path_test, progress=False)
SENDERS, RECEIVERS = [(0, 1), (0, 2)], [(1, 0), (1, 3)]


def pairs(rows=5):
    ids = {"input_ids": cases.tokens(0, (rows, 7)), "counterfactual": cases.tokens(1, (rows, 7))}
    return ids | {"correct": torch.full([rows], 1), "incorrect": torch.full([rows], 2)}


def between(model, senders=SENDERS, receivers=RECEIVERS):
    ends = (cl.Subnetwork.from_heads(model, heads) for heads in (senders, receivers))
    return dict(zip(("senders", "receivers"), ends, strict=True))


def effects(result):
    return result.to_frame()["effect"][:3].tolist()


def of_heads(heads):
    """Takes these of a layer's four heads from other values."""

    def swap(x, other):
        marks = torch.tensor([any(n == head for _, head in heads) for n in range(4)])
        return other.where(marks.repeat_interleave(x.shape[-1] // 4), x)

    return swap


@torch.no_grad()
def by_plain_hooks(model, sender, receiver, batch=None):
    """The three falls. An end is `(module, whether its input is meant, swap)`."""
    batch = batch or pairs()

    def run(ids, *sources):
        seen = {}

        def edit(n, swap, x):
            seen[n] = x
            return swap(x, sources[n]) if n < len(sources) and sources[n] is not None else x

        with contextlib.ExitStack() as stack:
            for n, (module, on_input, swap) in enumerate((sender, receiver)):
                own = functools.partial(edit, n, swap)
                stack.enter_context(
                    module.register_forward_pre_hook(lambda _, x, f=own: (f(x[0]), *x[1:]))
                    if on_input
                    else module.register_forward_hook(lambda _, __, x, f=own: f(x))
                )
            logits = model(ids).logits[:, -1]
        right, wrong = (logits.gather(1, batch[side][:, None]) for side in ("correct", "incorrect"))
        return float((right - wrong).mean()), seen

    ids, twin = batch["input_ids"], run(batch["counterfactual"])[1][0]
    (intact, usual), (whole, sent) = run(ids), run(ids, twin)
    return [intact - x for x in (whole, run(ids, None, sent[1])[0], run(ids, twin, usual[1])[0])]


@pytest.mark.parametrize("via", [None, "q", "k", "v"])
def test_effects_are_those_of_plain_hooks(via):
    model = cases.transformer("llama", num_key_value_heads=4)
    first, second = (layer.self_attn for layer in model.model.layers)
    receiver = getattr(second, f"{via or 'o'}_proj"), not via, of_heads(RECEIVERS)
    expected = by_plain_hooks(model, (first.o_proj, True, of_heads(SENDERS)), receiver)
    before = live_state(host_of(model))
    found = effects(path_test(model, [pairs()], **between(model), via=via, controls=2))
    assert found == pytest.approx(expected, abs=1e-5)
    assert abs(expected[1]) > 1e-3
    assert live_state(host_of(model)) == before


def test_a_query_head_has_its_own_copy_of_shared_keys_and_values():
    grouped, plain = (cases.transformer("llama", num_key_value_heads=n) for n in (2, 4))
    plain.load_state_dict(
        {
            name: x.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
            if name.endswith(("k_proj.weight", "v_proj.weight"))
            else x
            for name, x in grouped.state_dict().items()
        }
    )
    found, expected = (
        effects(path_test(model, [pairs()], **between(model), via="kv", controls=2))
        for model in (grouped, plain)
    )
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
def test_all_three_inputs_of_a_fused_weight_are_the_whole_head_on_each_host(kind):
    from nnsight import NNsight

    model = cases.transformer(kind)
    expected = effects(path_test(model, [pairs()], **between(model), controls=2))
    for host in (NNsight(model), cases.bridge(kind)):
        found = effects(path_test(host, [pairs()], **between(host), via="qkv", controls=2))
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", wired.TRUTHS)
def test_the_verdict_on_a_known_wiring(name):
    wires, receivers, truth = wired.TRUTHS[name]
    model = wired.network(wires, noise=0.002)
    ends = {"senders": wired.units(model, [wired.S]), "receivers": wired.units(model, receivers)}
    result = path_test(model, [wired.prompts()], **ends, controls=3)
    assert result.verdict == truth, str(result)
    why = {
        "receivers that read everything": "not clearly more than with random senders",
        "all heads as receivers": "too few other units",
        "a backup": "as a backup does",
        "a sender that does nothing": "no clear effect",
    }
    assert why.get(name, "") in result.explanation


def evidence(through, count=64, groups=None):
    whole = np.ones((1, count))
    falls = {ALL: whole, THROUGH: through * whole, AROUND: (1 - through) * whole}
    falls |= dict.fromkeys(CONTROLS, np.zeros((3, count)))
    grouping = Grouping(np.arange(count) % (groups or count), np.arange(count))
    return Evidence(falls, whole[0], grouping, 0.2)


def test_no_more_is_claimed_than_the_examples_show():
    assert evidence(0).finding().verdict == "does not"
    cancelling = np.resize([1, -1], 64)
    for doubtful in (evidence(0.2), evidence(0, 24), evidence(0, groups=4), evidence(cancelling)):
        assert doubtful.finding().verdict == "inconclusive"
    assert "groups of test examples would settle it" in evidence(1, groups=4).finding().reason


def test_a_ranking_through_receivers_counts_only_those_paths():
    wires = [wired.SENT, (wired.R, "a", "out", 1), ((0, 1), "y", "out", 3)]
    model, batch = wired.network(wires), wired.prompts(8)
    ends = between(model, [wired.S], [wired.R])
    through = effects(path_test(model, [batch], **ends, controls=2))[1]
    rank = functools.partial(cl.rank_units, model, [batch], progress=False)
    assert rank().top(1).heads == [(0, 1)]
    for method in ("exact", "integrated"):
        table = rank(through=ends["receivers"], method=method).to_frame()
        assert table.loc[0, ["layer", "unit"]].tolist() == [0, 0]
        assert table["effect"].tolist() == pytest.approx([through] + [0] * 11, abs=0.02)


def test_each_part_of_a_composition_is_traced_to_the_head_that_brings_it():
    wires = [((0, 1), "x", "a", 1), ((0, 3), "y", "b", 1), (("mlp", 2), "a", "out", 1)]
    model = wired.network([*wires, (("mlp", 2), "b", "c", 1)], noise=0.002)
    out, c = (model.lm_head.weight[:, wired.FEATURES.index(name)] for name in ("out", "c"))
    out[:4], c[:4] = torch.tensor([3, -3, 3, -3]), torch.tensor([3, 3, -3, -3])
    ids, levels = wired.prompts(96, "xy")["input_ids"], torch.arange(96) % 4
    ids = ids | levels[:, None]
    ids[:, -1] = 0  # the last token tells nothing
    ids = torch.cat([ids[:, :2], ids], 1)
    rows = [
        {"input_ids": own, "x": n % 2, "y": n // 2, "answer": n}
        for own, n in zip(ids, levels.tolist(), strict=True)
    ]
    test = cl.composition_test(model, rows, factors=["x", "y"], progress=False)
    parts = test.parts(site="model.layers.1")
    batch = {"input_ids": ids, "counterfactual": ids ^ torch.tensor([3, 3, 3, 3, 0])}
    batch |= {"correct": levels, "incorrect": levels ^ 3}
    for name, other, head in (("x", "y", (0, 1)), ("y", "x", (0, 3))):
        found = cl.rank_units(model, [batch], through=parts[name], progress=False).top(1)
        assert found.heads == [head]
        with pytest.raises(ValueError, match="ranked or learned on these very examples"):
            path_test(model, [batch], senders=found | found, receivers=parts[name])
        options = {"granularity": "head", "density": 0.3, "steps": 2, "progress": False}
        learned = cl.find_subnetwork(model, [batch], loss=cl.losses.logit_diff, **options)
        with pytest.raises(ValueError, match="ranked or learned on these very examples"):
            path_test(model, [batch], senders=learned, receivers=parts[name])
        found = wired.units(model, [head])
        own, crossed = (
            path_test(model, [batch], senders=found, receivers=parts[n]) for n in (name, other)
        )
        assert (own.verdict, crossed.verdict) == ("acts through", "does not"), f"{own}\n{crossed}"

    def at_the_answer(x, source):
        part = parts["y"]
        return torch.cat([x[:, :-1], part.set(x[:, -1:], part.read(source[:, -1:]))], 1)

    layers = model.model.layers
    head, part = (
        (layers[0].self_attn.o_proj, True, of_heads([head])),
        (layers[1], False, at_the_answer),
    )
    assert effects(own) == pytest.approx(by_plain_hooks(model, head, part, batch), abs=1e-3)
    merging = wired.units(model, [("mlp", 2)])
    assert (
        path_test(model, [batch], senders=parts["x"], receivers=merging).verdict == "acts through"
    )


def test_features_are_patched_where_they_were_found_beside_others_that_fire():
    class Dictionary:
        """The stream's dimensions, and many features that never fire."""

        def encode(self, x):
            return torch.cat([x, x.new_zeros(*x.shape[:-1], 500)], -1)

        def decode(self, x):
            return x[..., : wired.WIDTH]

    model, batch = wired.network([wired.SENT, (wired.R, "a", "out", 1)], 0.01), wired.prompts(8)
    options = {"dictionaries": {"model.layers.0": Dictionary()}, "positions": -1, "progress": False}
    seen = wired.prompts(8, seed=9)
    senders, receivers = (
        cl.rank_units(model, [seen], **options).top(1),
        wired.units(model, [wired.R]),
    )
    result = path_test(model, [seen, batch], senders=senders, receivers=receivers)
    assert "that chose the units" in result.explanation
    with pytest.raises(ValueError, match="does not know which"):
        (~senders).control()
    assert senders.control().units()["feature"].max() < wired.WIDTH

    def feature(x, source):
        x = x.clone()
        x[:, -1, wired.FEATURES.index("a")] = source[:, -1, wired.FEATURES.index("a")]
        return x

    layers = model.model.layers
    ends = (layers[0], False, feature), (layers[2].self_attn.o_proj, True, of_heads([wired.R]))
    assert effects(result) == pytest.approx(by_plain_hooks(model, *ends, batch), abs=1e-4)
    assert result.to_frame().set_index("condition")["effect"]["random senders"] != 0


def test_the_result_is_a_value(tmp_path):
    model = wired.network(wired.TRUTHS["a chain"][0])
    batch = wired.prompts() | {"noun": torch.arange(64) // 2}
    result = path_test(model, [batch], **between(model, [wired.S], [wired.R]), groups="noun")
    result.save(tmp_path / "saved")
    loaded = cl.load(tmp_path / "saved")
    assert (str(loaded), repr(loaded)) == (str(result), "PathTest(acts through, share=1.00)")
    assert "From head 0.0 to head 2.0" in str(result)
    assert "in 32 groups" in str(result)
    cl.write_report(loaded, tmp_path / "report.html")
    assert '<span class="verdict">acts through' in (tmp_path / "report.html").read_text()


def test_what_has_no_path_is_refused_by_name():
    model = cases.transformer()
    ends, before = between(model), live_state(host_of(model))
    edges = cl.rank_units(model, [pairs()], granularity="edge", progress=False).top(3)
    for change, message in [
        (between(model, RECEIVERS, SENDERS), "No receiver runs after a sender"),
        (between(model, [(0, 0)], [(0, 1)]), "No receiver runs after a sender"),
        (between(model, [(0, 0), (1, 0)]), "both senders and receivers"),
        (between(model, []), "senders keeps no unit"),
        ({"receivers": edges}, "made of edges"),
        ({"via": "query"}, "via must be"),
        ({"controls": 1}, "controls"),
        ({"metric": lambda m, b: cl.metrics.logit_diff(m, b).mean()}, "not their mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            path_test(model, [pairs()], **ends | change)
    with pytest.raises(TypeError, match="from_heads"):
        path_test(model, [pairs()], **ends | {"senders": SENDERS})
    for options in ({"via": "q"}, {"through": ends["receivers"], "granularity": "edge"}):
        with pytest.raises(ValueError, match="through="):
            cl.rank_units(model, [pairs()], **options)
    assert live_state(host_of(model)) == before

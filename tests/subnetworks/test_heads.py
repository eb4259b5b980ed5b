import itertools
import math

import pytest
import torch
from scipy.stats import hypergeom
from torch import nn

import compolens as cl

import cases
from cases import CASES, LENS, output, params, tokens
from checks import assert_different, assert_same, find, random_subnetwork, untouched

HEADS = [(0, 1), (0, 3), (1, 2)]
QUIET = {"progress": False}


def with_other_heads_at(model, batch, value):
    """TransformerLens's own hooks put `value(site)` in the place of the heads outside HEADS."""

    def replace(z, hook):
        layer = int(hook.name.split(".")[1])
        kept = torch.tensor([(layer, head) in HEADS for head in range(z.shape[2])])
        return z.where(kept[:, None], value(hook.name))

    return model.run_with_hooks(batch, fwd_hooks=[(lambda n: n.endswith("hook_z"), replace)])


@pytest.mark.parametrize("axes", [(0, 1), (0,)])
@pytest.mark.parametrize("name", params(LENS))
def test_given_heads_act_as_hooks_on_the_others_do_at_zero_and_at_their_mean(name, axes):
    model = CASES[name].build()
    circuit, whole = cl.Subnetwork.from_heads(model, HEADS), output(model, tokens())
    assert circuit.heads == HEADS
    cache = model.run_with_cache(torch.cat([tokens(1), tokens(2)]))[1]
    at_zero = with_other_heads_at(model, tokens(), lambda _: 0)
    at_mean = with_other_heads_at(model, tokens(), lambda site: cache[site].mean(axes))
    assert_different(at_zero, at_mean)

    def means():
        return cl.heads_at_mean(model, [tokens(1), tokens(2)], by_position=axes == (0,), **QUIET)

    with untouched(model):
        with circuit.only(model):
            assert_same(output(model, tokens()), at_zero)
            with means():
                assert_same(output(model, tokens()), at_mean)
        with means():
            assert torch.equal(output(model, tokens()), whole)
            with circuit.only(model):
                assert_same(output(model, tokens()), at_mean)
                with cl.unmasked(model):
                    assert_same(output(model, tokens()), whole)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_a_head_at_its_mean_ignores_padding_on_a_plain_model(kind):
    model, rows = cases.transformer(kind), tokens(1)
    mask = torch.ones_like(rows)
    mask[:, -3:] = 0
    circuit, outputs = cl.Subnetwork.from_heads(model, HEADS), []
    for data in (rows[:, :-3], {"input_ids": rows, "attention_mask": mask}, rows):
        with cl.heads_at_mean(model, [data], **QUIET), circuit.only(model):
            outputs.append(output(model, tokens()))
    assert_same(outputs[0], outputs[1])
    assert_different(outputs[0], outputs[2])


def test_a_mean_ignores_padding_that_the_users_forward_does_not_pass_on():
    model, rows = cases.transformer(), tokens(1)
    mask = torch.ones_like(rows)
    mask[:, -3:] = 0
    circuit, outputs = cl.Subnetwork.from_heads(model, HEADS), []
    for data in ({"input_ids": rows[:, :-3]}, {"input_ids": rows, "attention_mask": mask}):
        with circuit.only(model, mean=[data], forward=lambda m, b: m(b["input_ids"])):
            outputs.append(output(model, tokens()))
    assert_same(*outputs)


def test_a_search_among_heads_at_their_mean_is_one_on_centred_activations():
    model, data, options = cases.bridge(), [tokens()], {"granularity": "head", "density": 0.5}
    options |= {"weights": "*.attn.o.weight", "loss": cl.losses.next_token}
    z = cl.read_activations(model, data, sites="*.attn.hook_z", **QUIET)
    shifts = {site: -values.mean((0, 1)) for site, values in z.items()}
    for layer, shift in enumerate(list(shifts.values())):
        shifts[f"blocks.{layer}.hook_attn_out"] = -shift.flatten() @ model.W_O[layer].flatten(0, 1)
    with cl.edited(model, sites=list(shifts), edit=lambda x, site: x + shifts[site].detach()):
        expected = find(model, data, **options)
    with cl.heads_at_mean(model, data, **QUIET):
        found = find(model, data, **options)
    assert found == expected
    assert list(found.history["loss"]) == pytest.approx(list(expected.history["loss"]), rel=1e-4)
    assert found.history["loss"].iloc[-1] != find(model, data, **options).history["loss"].iloc[-1]


def test_means_by_position_need_one_length():
    model, options = cases.transformer(), {"by_position": True} | QUIET
    padded = {"input_ids": tokens(), "attention_mask": torch.ones_like(tokens()).tril()}
    circuit = cl.Subnetwork.from_heads(model, HEADS)
    for data in ([tokens(), tokens()[:, 1:]], [padded], [tokens()[:, :1]]):
        block = cl.heads_at_mean(model, data, **options)
        with untouched(model), pytest.raises(ValueError, match="one length"):  # noqa: SIM117
            with block, circuit.only(model):
                model(tokens())


def test_heads_that_have_no_mean_are_refused():
    torch_attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    for model, message in ((torch_attention, "never calls"), (nn.Linear(8, 8), "no attention")):
        block = cl.heads_at_mean(model, [torch.ones(2, 3, 8)], **QUIET)
        with untouched(model), pytest.raises(ValueError, match=message), block:
            pass


def test_layers_that_share_a_number_go_by_their_names():
    model = cases.t5()
    layer = "decoder.block.1.layer.1.EncDecAttention"
    circuit = cl.Subnetwork.from_heads(model, [(layer, 2)])
    assert (circuit.heads, circuit.plot().has_data()) == ([(layer, 2)], True)
    with pytest.raises(ValueError, match=r"no attention layer 1\. Choose from 'encoder"):
        cl.Subnetwork.from_heads(model, [(1, 2)])


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ([(2, 0)], {}, "no attention layer 2"),
        ([(0, 0)], {"weights": "*.1.self_attn.*"}, "no attention layer 0"),
        ([(0, 4)], {}, "heads 0 to 3"),
        ([(0, -1)], {}, "heads 0 to 3"),
        ((0, 1), {}, "must be pairs"),
        ([(0, 0)], {"weights": "*.self_attn.*"}, "share keys and values"),
    ],
)
def test_bad_heads(heads, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cl.Subnetwork.from_heads(cases.transformer("llama"), heads, **options)


def test_the_pooled_overlap_of_heads_is_that_of_all_their_controls():
    model = cases.transformer()
    a = cl.Subnetwork.from_heads(model, HEADS)
    b = cl.Subnetwork.from_heads(model, [(0, 1), (0, 2), (1, 2), (1, 3)])
    controls = itertools.product(itertools.combinations(range(4), 2), range(4))
    shared = [len({*((0, h) for h in first), (1, last)} & set(b.heads)) for first, last in controls]
    (row,) = cl.overlap(a, b, pooled=True).itertuples()
    assert (row.shared, row.expected, row.iou) == (2, sum(shared) / len(shared), 2 / 5)
    assert row.p_value == pytest.approx(sum(n >= 2 for n in shared) / len(shared), abs=0.02)
    ax = a.plot_overlap(b, names=("found", "$published$"))
    assert "2 shared; 1.5 by chance" in ax.get_xlabel()
    assert ax.collections[0].get_offsets().tolist() == [[head, layer] for layer, head in HEADS]


def test_the_pooled_overlap_of_entries_within_a_pruned_model():
    model = nn.Linear(20, 10)
    a, b, pool = (random_subnetwork(model, seed) for seed in range(3))
    counts = [int((s & pool).masks["weight"].sum()) for s in (pool, a, b, a & b)]
    (row,) = cl.overlap(a, b, within=pool, pooled=True).itertuples()
    assert (row.shared, row.expected) == (counts[3], pytest.approx(hypergeom.mean(*counts[:3])))
    assert row.p_value == pytest.approx(hypergeom.sf(counts[3] - 1, *counts[:3]), abs=0.02)


def test_masks_for_unrelated_tasks_do_not_overlap_significantly():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))

    def mask(task, seed=0):
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(100 * task + seed))
        y = x @ torch.randn(8, 2, generator=torch.Generator().manual_seed(-task))
        options = {"density": 0.3, "steps": 30, "learning_rate": 0.1, "progress": False}
        return cl.find_subnetwork(
            model, [(x, y)], loss=lambda m, b: (m(b[0]) - b[1]).square().mean(), **options
        )

    b, *others = map(mask, range(21))
    tables = [
        cl.overlap(a, b, pooled=True, unrelated=[*others[:n], *others[n + 1 :]])
        for n, a in enumerate(others)
    ]
    assert sum(table["p_value"].item() <= 0.05 for table in tables) <= 1
    (plain,) = cl.overlap(others[0], b, pooled=True).itertuples()
    assert math.isnan(plain.p_value)
    assert tables[0]["expected"].item() > 1.1 * plain.expected  # why random masks are no null
    again = cl.overlap(mask(0, seed=1), b, pooled=True, unrelated=others[:19])
    assert again["p_value"].item() == 0.05
    by_weight = cl.overlap(others[0], b, unrelated=others[1:3])
    expected = sum(cl.overlap(other, b)["iou"] for other in others[1:3]) / 2
    assert by_weight["chance"].tolist() == pytest.approx(expected.tolist())


def test_a_layer_whose_heads_cannot_be_placed_does_not_silently_stay_whole():
    model = cases.transformer("llama")
    odd = model.model.layers[1].self_attn
    odd.first, odd.second = odd.q_proj, odd.o_proj
    del odd.q_proj, odd.o_proj
    data = [cases.tokens()]

    def metric(model, _):  # the weights that it does not read are left out
        return odd.first.weight.sum() + model.model.layers[0].self_attn.o_proj.weight.sum()

    for call in (
        lambda: cl.Subnetwork.from_heads(model, []),
        lambda: cl.rank_units(model, data, metric=metric),
    ):
        with pytest.raises(ValueError, match=r"layers\.1\.self_attn' cannot be placed"):
            call()
    assert cl.Subnetwork.from_heads(model, [(0, 1)], weights="*0.self_attn.o_*").heads == [(0, 1)]


def test_what_would_ignore_the_means_of_an_open_block_is_refused():
    model, ids = cases.transformer(), cases.tokens()
    data = [{"input_ids": ids, "correct": ids[:, 0] * 0 + 1, "incorrect": ids[:, 0] * 0 + 2}]
    options = {"loss": cl.losses.logit_diff, "granularity": "head", "density": 0.5, "steps": 2}
    with cl.heads_at_mean(model, [ids], progress=False):
        found = cl.find_subnetwork(model, data, **options, progress=False)
        for call in (
            lambda: cl.rank_units(model, data, ablation="zero"),
            lambda: cl.rank_units(model, data, ablation="mean"),
            lambda: cl.find_subnetwork(model, data, ablation="mean", **options),
        ):
            with pytest.raises(ValueError, match="Close that block"):
                call()
        with found.only(model):  # here the block has a mask to serve
            assert len(cl.rank_units(model, data, ablation="zero", progress=False).to_frame())
    with pytest.raises(ValueError, match="found inside"), found.ablated(model, positions=-1):
        model(ids)

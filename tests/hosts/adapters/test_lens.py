"""TransformerLens's own entry points, and the ways in which it can fail without a word."""

import pytest
import torch

import compolens as cl

from cases import CASES, LENS, bridge, hooked_transformer, loss, output, params, stored, tokens
from cases import transformer as hugging_face
from checks import assert_different, assert_same, find, random_subnetwork, untouched


@pytest.fixture(params=params(LENS))
def masked(request):
    """A model, a subnetwork of it, and the oracle for that subnetwork."""
    case = CASES[request.param]
    model = case.build()
    subnet = random_subnetwork(model)
    return model, subnet, case.zeroed(subnet.masks)


def test_run_with_cache(masked):
    model, subnet, oracle = masked
    with subnet.only(model):
        logits, cache = model.run_with_cache(tokens())
    expected_logits, expected = oracle.run_with_cache(tokens())
    assert_same(logits, expected_logits)
    assert "blocks.1.attn.hook_z" in cache
    assert_same(dict(cache.items()), dict(expected.items()))


def test_run_with_hooks_and_reset_hooks(masked):
    model, subnet, oracle = masked
    theirs = [("blocks.0.attn.hook_z", lambda z, hook: z.flip(2))]
    site = "blocks.1.hook_mlp_out"
    expected = oracle.run_with_hooks(tokens(), fwd_hooks=[*theirs, (site, lambda x, hook: -x)])
    with subnet.only(model), cl.edited(model, sites=site, edit=lambda x, _: -x):
        model.reset_hooks()
        assert_same(model.run_with_hooks(tokens(), fwd_hooks=theirs), expected)


def test_generate(masked):
    model, subnet, oracle = masked

    def generated(model):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        return model.generate(tokens(), max_new_tokens=5, **options)

    with subnet.only(model):
        assert torch.equal(generated(model), generated(oracle))
    assert not torch.equal(generated(model), generated(oracle))


def test_activations_equal_those_of_run_with_cache(masked):
    model = masked[0]
    labels = ("attn.hook_z", "attn.hook_q", "attn.hook_pattern", "mlp.hook_post", "hook_resid_mid")
    sites = [f"blocks.1.{label}" for label in labels]
    read = cl.read_activations(model, [tokens()], sites=sites, progress=False)
    cache = model.run_with_cache(tokens())[1]
    assert_same(read, {site: cache[site] for site in sites})


@pytest.mark.parametrize("label", ["attn.hook_z", "attn.hook_pattern", "mlp.hook_post"])
def test_an_edit_equals_the_same_hook(masked, label):
    model, site = masked[0], f"blocks.0.{label}"
    expected = model.run_with_hooks(tokens(), fwd_hooks=[(site, lambda x, hook: x.flip(2))])
    assert_different(expected, model(tokens()))
    with cl.edited(model, sites=site, edit=lambda x, _: x.flip(2)):
        assert_same(model(tokens()), expected)


def test_a_users_hook_before_the_masked_weights_runs_at_every_step(masked):
    model, calls = masked[0], []
    with model.hooks([("blocks.0.mlp.hook_post", lambda x, hook: calls.append(1))]):
        find(model, [tokens()], loss=loss, weights="blocks.1.*", steps=8, restoration=False)
    assert len(calls) == 8


def test_blocks_before_the_masked_weights_are_not_run_again(masked):
    # What start_at_layer seems to offer, and on a bridge does not.
    model, counts = masked[0], []
    for steps in (5, 15):
        with torch.profiler.profile() as profile:
            find(model, [tokens()], loss=cl.losses.next_token, weights="*.1.mlp.*", steps=steps)
        counts.append(sum(event.name == "aten::_softmax" for event in profile.events()))
    assert 0 < counts[1] <= counts[0] + 10  # of two attention layers, one at the most


def test_a_gated_hook_that_is_off_is_an_error(masked):
    model, site = masked[0], "blocks.0.hook_mlp_in"
    with pytest.raises(ValueError, match=r"hook_mlp_in' never fired"):
        cl.read_activations(model, [tokens()], sites=site, progress=False)
    with pytest.raises(ValueError, match="never fired"), cl.edited(model, sites=site, edit=max):
        model(tokens())
    model.set_use_hook_mlp_in(True)
    assert cl.read_activations(model, [tokens()], sites=site, progress=False)[site].ndim == 3


def test_an_edit_at_resid_mid_is_refused_on_a_bridge():
    model, site = bridge(), "blocks.0.hook_resid_mid"
    patched = [
        model.run_with_hooks(tokens(seed), fwd_hooks=[(site, lambda x, hook: 0 * x)])
        for seed in (1, 2)
    ]
    assert_different(*patched)  # the input leaks past the edit; once it stops, allow the site
    with pytest.raises(ValueError, match=r"skip connection.*blocks\.0\.hook_attn_out"):
        cl.edited(model, sites=site, edit=lambda x, _: 0 * x).__enter__()


@pytest.mark.legacy
def test_an_edit_at_resid_mid_is_whole_on_a_hooked_transformer():
    model = hooked_transformer()
    with cl.edited(model, sites="blocks.0.hook_resid_mid", edit=lambda x, _: 0 * x):
        assert_same(model(tokens(1)), model(tokens(2)))


def test_a_mask_on_split_queries_acts_as_on_the_fused_matrix():
    model, oracle = bridge(), hugging_face()
    assert not any("qkv" in name or "c_attn" in name for name in cl.weights(model))
    subnet = random_subnetwork(model, names=["blocks.0.attn.k.weight"])
    keys = stored(oracle)["transformer.h.0.attn.c_attn.weight"].data[:, 16:32]
    keys *= subnet.masks["blocks.0.attn.k.weight"].T
    with subnet.only(model):
        assert_same(model(tokens()), output(oracle, tokens()))


def test_a_mask_from_before_compatibility_mode_warns_after_it():
    model = bridge()
    subnet = find(model, [tokens()], loss=loss, weights="*.mlp.*")
    model.enable_compatibility_mode(disable_warnings=True)
    with untouched(model), pytest.warns(match="compatibility mode"), subnet.only(model):
        pass


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=marks)
        for kind in ("bert", "phi3", "gpt_neox")
        for marks in ([], pytest.mark.legacy)
    ],
)
def test_every_site_of_a_bridge_takes_an_edit_or_says_that_it_cannot(kind):
    model = bridge(kind)
    whole, silent, edited = model(tokens()), [], 0
    for site in (s for s in cl.sites(model) if s.startswith("blocks.0.")):
        try:
            with cl.edited(model, sites=site, edit=lambda x, _: x.roll(1, 0) * 1.5):
                changed = model(tokens())
        except ValueError:
            continue
        edited += 1
        silent += [site] * torch.equal(changed, whole)
    assert edited > 20
    assert silent == []

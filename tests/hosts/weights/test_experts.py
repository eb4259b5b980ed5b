"""Mixtures of experts, and other matrices that need care."""

import pytest
import torch

import compolens as cl
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.hosts.weights.naming import find_weights

from architectures import tiny
from cases import output, tokens
from checks import assert_different, assert_same, find, untouched


def mixtral(bridged=False):
    model = tiny.language_model("mixtral")
    return tiny.bridge(model) if bridged else model


def entries(model):
    return sum(weight.parameter.numel() for weight in find_weights(host_of(model)).values())


def test_the_bridge_has_all_of_the_experts_weights():
    model = mixtral(bridged=True)
    assert entries(model) == entries(mixtral())
    before = fingerprint(host_of(model))
    with torch.no_grad():
        model.original_model.model.layers[1].mlp.experts.down_proj[2] += 1
    assert fingerprint(host_of(model)) != before


@pytest.mark.parametrize("bridged", [False, True])
def test_a_removed_expert_gives_nothing(bridged, tmp_path):
    model, zeroed = mixtral(bridged), mixtral()
    for layer, expert in (chosen := [(0, 1), (1, 4)]):
        zeroed.model.layers[layer].mlp.experts.down_proj.data[expert] = 0
    cl.Subnetwork.from_experts(model, chosen).save(tmp_path)
    experts = cl.Subnetwork.load(tmp_path)
    assert list(experts.units().itertuples(index=False, name=None)) == chosen
    assert_different(output(model, tokens()), output(zeroed, tokens()))
    with untouched(model), experts.ablated(model):
        assert_same(output(model, tokens()), output(zeroed, tokens()))


@pytest.mark.parametrize(("kind", "seq2seq"), [("mixtral", False), ("switch_transformers", True)])
def test_a_search_keeps_whole_experts(kind, seq2seq):
    model = tiny.language_model(kind, "seq2seq" if seq2seq else "causal")
    batch = {"input_ids": tokens(), "labels": tokens(1), "decoder_input_ids": tokens(2)}
    found = find(model, [batch], loss=cl.losses.next_token, granularity="expert", density=0.5)
    assert len(found.units()) == len((~found).units()) == tiny.EXPERTS
    assert len(found.control().units()) == tiny.EXPERTS


@pytest.mark.parametrize(
    ("bridged", "site"), [(False, "model.layers.0.mlp.gate"), (True, "blocks.0.mlp.gate.hook_out")]
)
def test_a_router_is_read_by_example_and_refuses_an_edit_that_comes_too_late(bridged, site):
    model = mixtral(bridged)
    rows = cl.read_activations(model, [tokens()], sites=site)[site]
    codes = cl.read_codes(model, [tokens()], site=site, position=-1)
    assert_same(codes, rows.view(4, 7, tiny.EXPERTS)[:, -1])
    flipped = cl.edited(model, sites=site, edit=lambda x, _: -x)
    with pytest.raises(ValueError, match="router"), flipped:
        model(tokens())


def test_decay_rates_are_masked_only_when_they_are_named():
    model, options = tiny.language_model("mamba"), {"method": "magnitude", "density": 0.5}
    options["loss"] = cl.losses.next_token
    assert not any("A_log" in name for name in find(model, [tokens()], **options).masks)
    assert len(find(model, [tokens()], weights="*A_log", **options).masks) == 2


def test_a_norm_over_several_heads_refuses_their_queries():
    with pytest.raises(ValueError, match="q_norm"):
        cl.Subnetwork.from_heads(tiny.language_model("olmo2"), [(0, 1)], weights="*.self_attn.*")

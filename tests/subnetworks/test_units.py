"""Neurons and heads. The oracle is what a unit does in the host's own forward pass."""

import pytest
import torch
from torch import nn

import compolens as cl

from cases import (
    CASES,
    LENS,
    bridge,
    loss,
    noise,
    output,
    params,
    stored,
    tokens,
    transformer,
    vision_transformer,
)
from checks import assert_different, assert_same, find


def heads(model, batch=None, **options):
    data = [tokens() if batch is None else batch]
    return find(model, data, **{"loss": loss, "granularity": "head", "density": 0.5} | options)


@pytest.mark.parametrize("name", params(LENS))
def test_a_dropped_head_is_a_head_whose_z_is_zero(name):
    model = CASES[name].build()
    subnet = heads(model)
    kept = subnet.units()

    def drop(z, hook):
        here = kept[kept["layer"] == f"blocks.{hook.layer()}.attn"]["head"]
        return z * torch.isin(torch.arange(4), torch.tensor(list(here)))[:, None]

    hooks = [(f"blocks.{i}.attn.hook_z", drop) for i in range(2)]
    expected = model.run_with_hooks(tokens(), fwd_hooks=hooks)
    assert len(kept) == 4
    assert_different(expected, model(tokens()))
    with subnet.only(model):
        assert_same(model(tokens()), expected)


@pytest.mark.parametrize("name", params(LENS))
def test_a_dropped_neuron_is_one_that_no_input_moves(name):
    model = CASES[name].build()
    weight = next(w for w in cl.weights(model) if w.endswith(("0.mlp.in.weight", "0.mlp.W_in")))
    subnet = find(model, [tokens()], loss=loss, weights=weight, granularity="neuron", density=0.25)
    site = "blocks.0.mlp.hook_pre" + "_linear" * ("llama" in name)
    with subnet.only(model):
        activations = model.run_with_cache(tokens())[1][site].flatten(0, 1)
    moving = (activations != activations[0]).any(0).nonzero()[:, 0].tolist()
    assert moving == list(subnet.units()["neuron"])
    assert len(moving) == activations.shape[1] // 4


@pytest.mark.parametrize(
    ("build", "name", "axis"),
    [
        (transformer, "transformer.h.0.mlp.c_fc", -1),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3)), "0", 1),
        (lambda: nn.Sequential(nn.ConvTranspose2d(3, 8, 3)), "0", 1),
    ],
)
def test_neurons_lie_on_the_output_axis(build, name, axis):
    model, batch = build(), tokens() if axis < 0 else noise(2, 3, 5, 5)()
    options = {"weights": f"{name}.weight", "granularity": "neuron", "density": 0.25}
    subnet = find(model, [batch], method="magnitude", **options)
    with subnet.only(model):
        read = cl.read_activations(model, [batch], sites=name, progress=False)[name]
    rows = read.movedim(axis, 0).flatten(1)
    assert (rows != rows[:, :1]).any(1).nonzero()[:, 0].tolist() == list(subnet.units()["neuron"])


@pytest.mark.parametrize(
    ("kind", "changes", "projection"),
    [
        ("gpt2", {}, "c_proj"),
        ("llama", {}, "o_proj"),
        ("phi3", {}, "o_proj"),
        ("gpt_neox", {}, "attention.dense"),
        ("bloom", {}, "attention.dense"),
        ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16}, "out_proj"),
        ("bert", {}, "output.dense"),
        ("gpt_bigcode", {"multi_query": False}, "c_proj"),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, "attention.dense"),
        ("timm", {}, "attn.proj"),
    ],
)
def test_the_input_masks_of_a_head_cover_just_what_its_output_mask_reads(kind, changes, projection):
    model = vision_transformer() if kind == "timm" else transformer(kind, **changes)
    batch = noise(2, 3, 32, 32)() if kind == "timm" else tokens()
    patterns = [name for name in cl.weights(model) if "attn" in name or "attention" in name]
    subnet = heads(model, batch, weights=patterns)
    outputs = cl.Subnetwork({n: m for n, m in subnet.masks.items() if projection in n})
    assert len(outputs.masks) == 2
    assert subnet.density == outputs.density == 0.5
    with outputs.only(model):
        expected = output(model, batch)
        loss(model, batch).backward()
    with subnet.only(model):
        assert_same(output(model, batch), expected)
    for name, mask in subnet.masks.items():  # what the kept heads use is what has a gradient
        assert torch.equal(stored(model)[name].grad != 0, mask), name


def test_heads_that_share_keys_stand_alone_by_default_and_go_together_with_their_keys():
    model = bridge("llama")
    alone = heads(model, density=3 / 8)
    assert len(alone.units()) == 3
    assert not any(".k." in name or ".v." in name for name in alone.masks)
    together = heads(model, weights="*.attn.*").units()
    assert list(together.groupby(["layer", "group"]).size()) == [2, 2]


def test_a_control_draws_whole_heads():
    subnet = heads(transformer())
    controls = [subnet.control(seed=seed) for seed in range(5)]
    assert any(control != subnet for control in controls)
    for control in controls:
        assert control.to_frame().equals(subnet.to_frame())
        assert list(control.units()["layer"]) == list(subnet.units()["layer"])


def test_heads_need_attention_weights():
    with pytest.raises(ValueError, match="have no heads"):
        heads(transformer(), weights="*.h.0.*")

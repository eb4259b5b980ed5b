"""A forward pass that stores back a weight it has read must not make a mask last."""

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import compolens as cl

from cases import tokens, transformer
from checks import assert_different, assert_same, find, random_subnetwork, untouched


def through_the_table(layer):
    layer._parameters["weight"] = nn.Parameter(layer.weight.detach())


def deleted(layer):
    weight = layer.weight
    del layer.weight
    layer.weight = weight


def parametrized(layer):
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)


class Storing(nn.Linear):
    def forward(self, x):
        self.store(self)
        return super().forward(x)


@pytest.mark.parametrize(
    "store",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach())),
        lambda layer: layer.register_parameter("weight", nn.Parameter(layer.weight.detach())),
        through_the_table,
        deleted,
        parametrized,
    ],
)
@pytest.mark.parametrize("use", ["only", "weight", "neuron"])
def test_a_weight_that_is_stored_back_is_refused_and_kept(store, use):
    model, x = nn.Sequential(Storing(4, 4)), torch.ones(2, 4)
    model[0].store = store

    def call():
        if use != "only":
            loss = lambda m, x: m(x).square().mean()  # noqa: E731
            return find(model, [x], loss=loss, granularity=use, weights="*")
        with random_subnetwork(model).only(model):
            return model(x)

    with untouched(model), pytest.raises(ValueError, match="replaces the weight 'weight'"):
        call()


def mixture(**targets):
    model = transformer("mixtral", num_local_experts=4, num_key_value_heads=4)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def test_lora_on_all_of_a_mixture_is_refused_with_the_remedy():
    model = mixture(target_modules="all-linear").eval()
    with untouched(model), pytest.raises(ValueError, match="merge_and_unload"):
        find(model, [tokens()], loss=cl.losses.next_token, density=0.5)
    assert find(model.merge_and_unload(), [tokens()], loss=cl.losses.next_token).density < 1


def test_a_mask_acts_beside_a_weight_that_lora_replaces():
    targets = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    model, oracle = mixture(**targets).eval(), mixture(**targets).eval()
    names = [name for name in cl.weights(model) if name.endswith("gate_up_proj")]
    subnet = random_subnetwork(model, names=names)
    for name, mask in subnet.masks.items():
        oracle.get_parameter(name).data *= mask
    with untouched(model), subnet.only(model):
        found = model(input_ids=tokens()).logits
    assert_same(found, oracle(input_ids=tokens()).logits)
    assert_different(found, model(input_ids=tokens()).logits)


def test_a_parametrization_that_is_added_inside_a_block_outlasts_it():
    layer = nn.Linear(3, 3)
    with random_subnetwork(layer).only(layer):
        parametrize.register_parametrization(layer, "bias", nn.Tanh())
    parametrize.remove_parametrizations(layer, "bias")
    assert (type(layer), bool(layer.weight.all())) == (nn.Linear, True)

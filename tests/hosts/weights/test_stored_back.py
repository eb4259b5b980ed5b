"""A forward pass that stores back a weight it has read must not make a mask last."""

import copy
import io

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


def stored(layer):
    return layer._parameters["weight"]


def through_numpy(layer):
    stored(layer).detach().numpy()[:] = layer.weight.detach().numpy()


WRITES = {
    "data.copy_": lambda layer: stored(layer).data.copy_(layer.weight),
    "data =": lambda layer: setattr(stored(layer), "data", layer.weight.detach()),
    "rows": lambda layer: stored(layer).detach().T.__setitem__(slice(None), layer.weight.T),
    "out": lambda layer: torch.mul(layer.weight.detach(), 1, out=stored(layer).data),
    "foreach": lambda layer: torch._foreach_copy_([stored(layer).data], [layer.weight.data]),
    "alias": lambda layer: layer.alias.copy_(layer.weight.detach()),
    "state_dict": lambda layer: layer.load_state_dict({"weight": layer.weight}, strict=False),
    "numpy": through_numpy,
    "to the masked copy": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
}


def storing(store):
    torch.manual_seed(0)
    model = nn.Sequential(Storing(4, 6))
    model[0].store, model[0].alias = store, model[0].weight.data
    return model, torch.ones(2, 4)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("search", [False, True])
def test_a_write_into_a_masked_weight_is_refused_and_changes_nothing(write, search):
    model, x = storing(WRITES[write])

    def call():
        if search:
            return find(model, [x], loss=lambda m, x: m(x).square().mean(), weights="*")
        with random_subnetwork(model).only(model):
            return model(x)

    kind = RuntimeError if write == "state_dict" else ValueError  # torch wraps ours
    with untouched(model), pytest.raises(kind, match=r"writes to a weight|read-only"):
        call()
    assert (type(model[0].weight), type(model[0].alias)) == (nn.Parameter, torch.Tensor)


def test_a_write_that_changes_nothing_is_allowed():
    model, x = storing(lambda layer: layer.weight.data.clamp_(-9, 9))
    subnet = random_subnetwork(model)
    expected = x @ (model[0].weight * subnet.masks["0.weight"]).T + model[0].bias
    with untouched(model), subnet.only(model):
        assert_same(model(x), expected)


def test_a_write_outside_a_pass_is_not_lost_in_the_masked_copy():
    layer = nn.Linear(4, 6).requires_grad_(False)
    with untouched(layer), random_subnetwork(layer).only(layer):
        assert f"{layer.weight[0, 0]:.2f}" == f"{layer.weight[0, 0].item():.2f}"
        assert layer.weight.detach().requires_grad_().requires_grad
        for write in (
            lambda: nn.init.ones_(layer.weight),
            lambda: layer.weight.data[0].fill_(1),
            lambda: setattr(layer.weight, "requires_grad", True),
        ):
            with pytest.raises(ValueError, match="would be lost"):
                write()
        assert not layer.weight.detach().clone().zero_().any()


CACHES = {  # how to keep a weight, and how to get it back
    "attribute": (lambda m, w: setattr(m, "kept", w.T.contiguous()), lambda m: m.kept.T),
    "buffer": (lambda m, w: m.register_buffer("kept", w.double()), lambda m: m.kept.float()),
    "tuple": (lambda m, w: setattr(m, "kept", (2, w * 2)), lambda m: m.kept[1] / 2),
    "dict": (lambda m, w: m.table.update(w=w.flatten() + 0), lambda m: m.table["w"].view(6, 4)),
}


class Caching(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.kind, self.table, self.ready = nn.Linear(4, 6, False), kind, {}, False

    def forward(self, x):
        keep, get = CACHES[self.kind]
        if not self.ready:
            keep(self, self.layer.weight)
            self.ready = True
        return x @ get(self).T


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_neither_outlives_a_mask_nor_hides_it(kind):
    model, x = Caching(kind), torch.ones(2, 4)
    weight = model.layer.weight.detach().clone()
    for density in (0.3, 0.6):
        subnet = cl.Subnetwork({"layer.weight": (mask := weight > weight.quantile(density))})
        with subnet.only(model):
            assert_same([model(x), model(x)], [x @ (weight * mask).T] * 2)
    assert_same(model(x), x @ weight.T)
    with subnet.only(model), pytest.raises(ValueError, match="keeps a copy of a weight"):
        model(x)


def test_an_unused_copy_and_a_recorded_activation_stay():
    class Recording(nn.Linear):
        def forward(self, x):
            self.output = super().forward(x)
            return self.output

    layer = Recording(4, 6)
    layer.initial = layer.weight.detach().clone()
    with random_subnetwork(layer).only(layer):
        assert layer(torch.rand(4, 4)) is layer.output


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_guarded_weights_print_copy_and_save_as_plain_ones():
    seen = []
    model, x = storing(lambda layer: seen.append(layer.weight.detach()))
    weight, printed = model[0].weight, repr(model[0].weight)
    with random_subnetwork(model).only(model):
        model(x)
        assert repr(weight) == printed
        for clone in (copy.deepcopy, reloaded):
            first, second, masked = clone([weight, weight, seen[0]])
            assert (type(first), type(masked)) == (nn.Parameter, torch.Tensor)
            assert (first is second, first.requires_grad) == (True, True)
            assert first.data_ptr() != weight.data_ptr()
            assert_same([first, masked], [weight.detach(), seen[0]])
        assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_fine_tuning_inside_a_block_is_that_of_the_masked_weights(kind):
    (model, x), oracle = storing(lambda _: None), storing(lambda _: None)[0]
    mask = (subnet := random_subnetwork(model)).masks["0.weight"]
    optimizer = torch.optim.Adam([*model.parameters(), *oracle.parameters()], **{kind: True})
    with subnet.only(model):
        for _ in range(3):
            optimizer.zero_grad()
            expected = x @ (oracle[0].weight * mask).T + oracle[0].bias
            (model(x).square().sum() + expected.square().sum()).backward()
            optimizer.step()
    assert_same(model[0].weight, oracle[0].weight)
    assert_different(model[0].weight, storing(None)[0][0].weight)

"""Is this the same model? Every change that reaches the output must show, and no other."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import compolens as cl
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.weights import fingerprint as fingerprints

import cases
import released
from cases import output, tokens
from checks import assert_different, find
from scrubbing import fit, tagged
from toys import TwoQuestions

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")


def in_place(name, change):
    def changed(model):
        change(cases.stored(model)[name].data)
        return model

    return changed


def entry(tensor):
    tensor.view(-1)[-2] += 3


def mistral(window):
    return cases.transformer("mistral", num_key_value_heads=2, sliding_window=window)


class Wrapper(nn.Module):
    def forward(self, ids):
        return self.inner(ids).logits


def nested(window):
    """Its config is not at the top."""
    model = Wrapper()
    model.inner = mistral(window)
    return model


def mixture():
    return cases.transformer("mixtral", num_local_experts=4, num_key_value_heads=4)


def top_k(model):
    model.model.layers[0].mlp.gate.top_k = 1
    return model


def pruned(row):
    model, mask = cases.mlp(), torch.ones(3, 10)
    mask[row] = 0
    prune.custom_from_mask(model[6], "weight", mask)
    model[6].weight = model[6].weight.detach()  # so that it can be copied
    return model


def slope(model):
    model[2] = nn.LeakyReLU(0.5)
    return model


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (cases.mlp, in_place("0.bias", entry)),
        (cases.mlp, in_place("0.weight", entry)),
        (cases.mlp, in_place("0.weight", torch.Tensor.neg_)),
        (cases.mlp, in_place("1.weight", entry)),
        (cases.mlp, in_place("1.running_mean", torch.Tensor.normal_)),
        (cases.mlp, slope),
        (cases.transformer, lambda _: cases.transformer(layer_norm_epsilon=0.1)),
        (cases.transformer, lambda _: cases.transformer(activation_function="relu")),
        (cases.transformer, lambda _: cases.transformer(scale_attn_weights=False)),
        (lambda: cases.transformer("llama"), lambda _: cases.transformer("llama", rope_theta=3.0)),
        (lambda: mistral(6), lambda _: mistral(2)),
        (lambda: nested(6), lambda _: nested(2)),
        (mixture, top_k),
        (lambda: pruned(0), lambda _: pruned(1)),
    ],
)
def test_a_mask_warns_of_any_change_outside_its_own_weights(build, change):
    model = build()
    batch = cases.noise(8, 6)() if isinstance(model, nn.Sequential) else tokens()
    subnet = find(model, [batch], loss=cases.loss, weights=cl.weights(model)[-2])
    other = change(copy.deepcopy(model))
    assert_different(output(model, batch), output(other, batch))
    with pytest.warns(match="differ from those"), subnet.only(other):
        pass


def test_running_a_model_or_building_it_again_changes_nothing(case):
    model = case.build()
    subnet = find(model, [case.batch()], loss=cases.loss, weights=case.late_weights)
    output(model, case.batch(1))
    cases.module_of(model).train().requires_grad_(False)
    for same in (model, case.build()):
        with warnings.catch_warnings(action="error"), subnet.only(same):
            pass


def test_switching_a_peft_adapter_makes_another_model():
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(cases.transformer("llama"), lora)
    model.add_adapter("other", lora)
    expected = fingerprints.fingerprint(host := host_of(model))
    with model.disable_adapter():
        assert "_disable_adapters" in fingerprints.difference(expected, host)
    assert fingerprints.difference(expected, host) is None
    model.set_adapter("other")
    assert "_active_adapter" in fingerprints.difference(expected, host)


def test_nnsight_wraps_the_same_model():
    subnet = find(cases.transformer(), [tokens()], loss=cases.loss)
    envoy = cases.envoy()
    with warnings.catch_warnings(action="error"), subnet.only(envoy):
        pass


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach()[3, 5].add_(1),
        lambda weight: weight.data[3].zero_(),
        lambda weight: weight.data[:, 5].zero_(),
        lambda weight: setattr(weight, "data", weight.data.roll(1)),
    ],
)
def test_a_large_model_is_read_once_and_again_where_it_has_changed(monkeypatch, change):
    monkeypatch.setattr(fingerprints, "LARGE_MODEL", 0)
    host = host_of(model := nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40)))
    expected, read, digest = fingerprints.fingerprint(host), [], fingerprints.digest
    monkeypatch.setattr(fingerprints, "digest", lambda x: read.append(x) or digest(x))
    assert fingerprints.difference(expected, host) is None
    change(model[1].weight)
    assert "'1.weight' differ" in fingerprints.difference(expected, host)
    assert [id(x) for x in read if isinstance(x, nn.Parameter)] == [id(model[1].weight)]


def test_a_mask_with_the_first_kind_of_fingerprint_still_tells_its_model():
    subnet = cl.Subnetwork.load(released.FOLDER / "version-1" / "subnetwork")
    model = TwoQuestions("separate", 1)
    with warnings.catch_warnings(action="error"), subnet.only(model):
        pass
    model.hidden.weight.data[0, 0] = 2
    with pytest.warns(match="'hidden.weight' differ"), subnet.only(model):
        pass


def test_a_scrubber_warns_of_other_biases():
    scrubber = fit(model := cases.transformer(), tagged(), sites="*.h.?")
    model.transformer.h[0].ln_1.bias.data += 1
    with pytest.warns(match="ln_1.bias' differ") as caught, scrubber.applied(model):
        pass
    assert caught[0].filename == __file__

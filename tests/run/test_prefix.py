"""The cache before the first masked weight must never change a result."""

import itertools
import types
from functools import partial

import pytest
import torch
from torch import nn

import compolens as cl

from cases import loss, noise, tokens, transformer
from checks import find, products_with, random_subnetwork

DATA = [noise(8, 6)(1), noise(8, 6)(2)]


def network():
    torch.manual_seed(0)
    calls = []

    class Counted(nn.Linear):
        gain, noisy = 1.0, False

        def forward(self, x):
            calls.append(1)
            y = super().forward(x) * self.gain
            return y + torch.randn_like(y) if self.noisy else y

    return nn.Sequential(Counted(6, 12), nn.ReLU(inplace=True), nn.Linear(12, 3)), calls


@pytest.mark.parametrize(("room", "passes"), [(2**30, 2), (8 * 12 * 4, 1 + 10)])
def test_each_batch_passes_the_prefix_once_as_far_as_there_is_room(room, passes):
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(inplace=True), nn.Linear(12, 3))
    with products_with(model[0].weight) as calls:
        find(
            model,
            DATA,
            loss=loss,
            weights="2.*",
            steps=20,
            cache_gb=room / 2**30,
            restoration=False,
        )
    assert len(calls) == passes


def test_a_module_of_the_users_always_runs():
    model, calls = network()
    find(model, DATA, loss=loss, weights="2.*", steps=20)
    assert len(calls) == 20 + 5  # the steps, and the passes with the rest restored


class Wrapped(nn.Module):
    """It has a switch that nobody can see, and keeps a term for the loss."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.switch = inner, types.SimpleNamespace(scale=1.0)

    def forward(self, x):
        y = self.inner(x) * self.switch.scale
        self.term = y.square().mean()
        return y


def flips_a_switch(model, batch, **options):
    values = []
    for model.model.layers[0].mlp.switch.scale in (1.0, 0.0):
        values.append(cl.losses.logit_diff(model, batch, **options))
    return values[0] - values[1]


def flips_the_config(model, batch, **options):
    values = []
    for model.config.is_causal in (True, False):
        values.append(cl.losses.logit_diff(model, batch, **options))
    return values[0] - values[1]


def adds_a_stored_term(model, batch, **options):
    return cl.losses.logit_diff(model, batch, **options) + model.model.layers[1].mlp.term


@pytest.mark.parametrize("own", [flips_a_switch, flips_the_config, adds_a_stored_term])
def test_no_shortcut_changes_a_loss_of_the_users(own):
    model, batch = transformer("llama"), (tokens(), [3] * 4, [4] * 4)
    for layer in model.model.layers:
        layer.mlp = Wrapped(layer.mlp)
    plain = partial(own, forward=lambda model, batch: model(batch[0]))
    fast, slow = (
        find(model, [batch], weights="*layers.1.mlp*", granularity="neuron", **how).history["loss"]
        for how in ({"loss": own}, {"loss": plain, "cache_gb": 0})
    )
    assert fast.tolist() == pytest.approx(slow.tolist(), abs=1e-5)


def test_a_head_of_the_users_sees_all_its_logits():
    class Normalized(type(plain := transformer("llama"))):
        def forward(self, input_ids, **others):
            return nn.functional.normalize(super().forward(input_ids).logits, dim=-1)

    model = Normalized(plain.config).eval()
    logits = model(tokens())[:, -1]
    found = cl.metrics.logit_diff(model, (tokens(), [3] * 4, [4] * 4))
    torch.testing.assert_close(found, logits[:, 3] - logits[:, 4])


def changes_the_input(model, batch, step):
    return loss(model, batch + step % 3)


def changes_an_attribute(model, batch, step):
    model[0].gain = step % 3 + 1.0
    return loss(model, batch)


def changes_a_weight(model, batch, step):
    model[0].weight.mul_(1.1)
    return loss(model, batch)


def draws_noise(model, batch, step):
    model[0].noisy = True
    return loss(model, batch)


def edits(model, batch, step):
    with cl.edited(model, sites="0", edit=lambda x, _: x * step):
        return loss(model, batch)


def masks(model, batch, step):
    with random_subnetwork(model, step, ["0.weight"]).only(model):
        return loss(model, batch)


def autocasts(model, batch, step):
    with torch.autocast("cpu", enabled=step % 3 == 0):
        return loss(model, batch)


def feeds_back(model, batch, step):
    return loss(model, batch) + loss(model, model(batch).repeat(1, 2))


@pytest.mark.parametrize(
    "varying",
    [
        *(changes_the_input, changes_an_attribute, changes_a_weight, draws_noise),
        *(edits, masks, autocasts, feeds_back),
    ],
)
def test_a_loss_that_varies_the_prefix_gets_no_stale_value(varying):
    def history(cache_gb):
        steps = itertools.count()
        options = {"weights": "2.*", "steps": 12, "cache_gb": cache_gb}
        return find(network()[0], DATA, loss=lambda m, b: varying(m, b, next(steps)), **options)

    assert history(1).history.equals(history(0).history)

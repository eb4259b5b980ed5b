from functools import partial

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.support.jacobians import singular_values
from compolens.tasks import sprites

from checks import untouched

RENDER = partial(sprites.render, size=16)


def check(latents, compose, parts=RENDER, **options):
    options = {"probes": 12, "progress": False} | options
    return cl.check_sufficient_support(latents, parts=parts, compose=compose, **options)


def sample(support):
    return sprites.sample(support, 3000, torch.Generator().manual_seed(0))


def test_a_sum_passes_and_the_sigmoid_is_ill_conditioned():
    with torch.inference_mode():
        total = check(sample("orthogonal"), torch.add)
    assert (total.sufficient, list(total.to_frame()["worst"])) == (True, [1, 1])
    soft = check(sample("orthogonal"), sprites.COMPOSITIONS["sigmoid"])
    assert soft.sufficient
    assert 0.04 < soft.to_frame()["worst"].min() < 0.5


def test_a_sprite_that_is_always_hidden_fails(tmp_path):
    def painted(front, back):  # in place, as users write it
        back[front.sum(1, keepdim=True).expand_as(back) > 0] = 0
        return back + front

    latents = sample("random")
    assert check(latents, painted).sufficient
    latents[:, 0] = latents[:, 1]
    latents[:, 0, 3] *= 1.2
    result = check(latents, painted)
    assert (result.sufficient, list(result.to_frame()["failing"])) == (False, [0, 1])
    hidden = RENDER(result.failures(1) * torch.tensor([1, 1, 1, 1.2, 1])).any(1).sum((1, 2))
    assert result.to_frame()["lowest_rank"][1] == 3 * (256 - hidden.max())

    result.save(tmp_path)
    loaded = cl.SufficientSupport.load(tmp_path)
    assert (str(loaded), loaded.plot().has_data()) == (str(result), True)


def test_the_share_that_fails_is_that_of_the_hidden_values():
    latents = torch.rand(4000, 2, 1, generator=torch.Generator().manual_seed(0))
    result = check(latents, lambda a, b: a + b.clamp(min=0.3), lambda z: z, probes=200)
    assert result.to_frame()["failing"][1] == pytest.approx(0.3, abs=0.08)
    assert result.failures(1).max() < 0.3


@pytest.mark.parametrize(("noise", "sufficient"), [(0, False), (1, True)])
def test_a_curved_trend_is_not_taken_for_varied_contexts(noise, sufficient):
    generator = torch.Generator().manual_seed(0)
    value = torch.rand(4000, 4, generator=generator)
    context = (12 * value[:, :1]).sin() + noise * torch.randn(4000, 4, generator=generator)

    def hidden_if_negative(a, b):
        return a * b.clamp(min=0) + b

    result = check(torch.stack([value, context], 1), hidden_if_negative, lambda z: z, probes=60)
    share = result.to_frame()["failing"][0]
    assert share < 0.1 if sufficient else share > 0.35


@pytest.mark.parametrize(
    "function",
    [
        torch.sin,
        lambda x: x * x.sum(1, keepdim=True).sigmoid(),
        lambda x: x[..., :2] * x[..., 2:].square(),
        lambda x: x.cumsum(1).cumsum(2).tanh(),
        lambda x: x.square().sum((1, 2)),
    ],
)
def test_blocks_have_the_singular_values_of_the_whole_jacobian(function):
    generator = torch.Generator().manual_seed(0)
    part = torch.randn(5, 4, 3, generator=generator, dtype=torch.float64)
    rows = [torch.autograd.functional.jacobian(function, x[None]).reshape(-1, 12) for x in part]
    expected = torch.linalg.svdvals(torch.cat([*rows, part.new_zeros(12, 12)])) / 5**0.5
    found = singular_values(function, part, generator).sort(descending=True).values
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": [RENDER] * 3}, "one part, or 2 of them"),
        ({"parts": lambda z: z / 0}, "finite numbers"),
        ({"compose": lambda a, b: (a + b).sum()}, "a row for each sample"),
        ({"compose": lambda a, b: (a + b).flatten(1).cumsum(1), "neighbors": 300}, "The limits"),
        ({"tol": 0}, "tol must lie"),
    ],
)
def test_bad_functions_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        check(sample("random"), **{"compose": torch.add} | options)


def test_the_other_instruments_work_on_a_compositional_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = [nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)) for _ in "ab"]
        model, z = cl.CompositionalModel(parts, compose=torch.mul), torch.randn(64, 2, 2)
    with untouched(model):
        assert check(z, model.compose, model.parts).sufficient
    output, cache = model.eval().run_with_cache(z)
    assert output.equal(parts[0](z[:, 0]) * parts[1](z[:, 1]))
    assert cache["hook_parts.1"].equal(parts[1](z[:, 1]))
    with cl.edited(model, sites="hook_parts.0", edit=lambda x, _: torch.ones_like(x)):
        assert model(list(z.unbind(1))).equal(cache["hook_parts.1"])
    options = {"weights": "parts.0.*", "density": 0.5, "steps": 5, "progress": False}
    subnet = cl.find_subnetwork(model, [z], loss=lambda m, b: m(b).square().mean(), **options)
    with subnet.ablated(model):
        _, ablated = model.run_with_cache(z)
    assert [ablated[s].equal(cache[s]) for s in ("hook_parts.0", "hook_parts.1")] == [False, True]
    with pytest.raises(ValueError, match=r"must be \[batch, 2, dimension\]"):
        model(z[:, :1])

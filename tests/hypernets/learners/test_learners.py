import copy

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.hypernets.task_set import Examples

from checks import assert_different, assert_same, untouched

KINDS = {
    "linear": lambda target, **o: cl.Hypernetwork(target, n_modules=4, **o),
    "nonlinear": lambda target, **o: cl.Hypernetwork(target, n_modules=4, nonlinear=True, **o),
    "published": lambda target, **o: cl.Hypernetwork(
        target, n_modules=4, offset=False, code_per_layer=True, output_bias=2, **o
    ),
    "maml": lambda target, **o: cl.MAML(target, **{"inner_rate": 0.03} | o),
    "anil": lambda target, **o: cl.ANIL(target, **{"inner_steps": 10, "inner_rate": 0.1} | o),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 2))


def regressions(count, examples=40, seed=0):
    """Each task mixes three fixed linear maps."""
    maps = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(9)) / 4
    generator = torch.Generator().manual_seed(seed)
    codes, x = (torch.randn(count, *s, generator=generator) for s in [(3,), (examples, 5)])
    codes = 1 + codes / 2
    return codes, x, torch.einsum("tm,mio,tei->teo", codes, maps, x)


def train(learner, count=40, **options):
    tasks = list(zip(*regressions(count)[1:], strict=True))
    options = {"steps": 8, "shots": 16, "batch_size": 8, "progress": False} | options
    return cl.meta_train(learner, tasks, **options)


TARGETS = {
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten()
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "embedding": lambda: nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_hypernetwork_runs_any_module_as_that_module_would(name):
    torch.manual_seed(0)
    target, codes = TARGETS[name](), torch.randn(3, 4)
    x = torch.randint(9, (3, 6, 2)) if name == "embedding" else torch.randn(3, 6, 3, 8)
    with untouched(target):
        learner = cl.Hypernetwork(target, n_modules=4, inner_steps=2).train()
        outputs = learner(x, codes).detach()
    with torch.no_grad():
        assert_same(learner(x, codes), outputs)
    for task in range(3):
        plain = copy.deepcopy(target).eval()
        weights = {name: value[task] for name, value in learner.generate(codes).items()}
        assert not plain.load_state_dict(weights, strict=False).unexpected_keys
        assert_same(outputs[task], plain(x[task]))
    tasks = list(zip(x.repeat_interleave(2, 1), outputs.repeat_interleave(2, 1), strict=True))
    assert cl.meta_train(learner, tasks, method="bilevel", steps=2, shots=6).loss > 0


@each_kind
def test_inference_is_adam_on_each_task_alone_with_all_else_frozen(kind):
    learner, (_, x, y) = KINDS[kind](mlp()).double(), regressions(3)
    y, real = 1000 * y.double(), torch.arange(40) < torch.tensor([40, 9, 25])[:, None]
    with untouched(learner):
        codes = learner.infer(x, y, real=real, steps=5)
    for task in range(3):
        code = learner.start().detach().clone().requires_grad_()
        adam, kept = torch.optim.Adam([code], learner.inner_rate), real[task]
        for _ in range(5):
            adam.zero_grad()
            (learner(x[task, kept][None], code[None]) - y[task, kept]).square().mean().backward()
            adam.step()
        torch.testing.assert_close(codes[task], code, atol=2e-3, rtol=0)


def test_the_inner_step_has_its_epsilon_inside_the_root():
    """With gradients this small, an epsilon outside the root would give far longer steps."""
    learner = cl.MAML(nn.Linear(3, 1, bias=False), loss=lambda outputs, y: outputs[..., 0]).double()
    gradient = torch.tensor([0, 1e-5, -1e-4], dtype=torch.float64)
    support = Examples(gradient.view(1, 1, 3), torch.zeros(1, 1))
    codes = learner._inner(support, 4, 0.1, differentiable=True, falling=True)
    rates = 0.1 + 0.075 + 0.05 + 0.025
    expected = learner.start() - rates * gradient / (gradient.square() + 1e-8).sqrt()
    torch.testing.assert_close(codes[0], expected)


@each_kind
def test_the_bilevel_gradient_is_that_of_finite_differences(kind):
    learner = KINDS[kind](mlp()).double()
    x, y = (part.double() for part in regressions(2)[1:])
    shared = [p for p in learner.parameters() if p.requires_grad]

    def query_loss():
        codes = learner._inner(Examples(x[:, :20], y[:, :20]), 3, 0.05, differentiable=True)
        return (learner(x[:, 20:], codes) - y[:, 20:]).square().mean()

    gradients, ends = torch.autograd.grad(query_loss(), shared), []
    directions = [torch.randn_like(p) for p in shared]
    for step in (1e-8, -2e-8):
        for parameter, direction in zip(shared, directions, strict=True):
            parameter.data += step * direction
        ends.append(query_loss().item())
    slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert (ends[0] - ends[1]) / 2e-8 == pytest.approx(float(slope), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *[("linear", "joint"), ("nonlinear", "joint"), ("anil", "joint")],
        *[("linear", "bilevel"), ("maml", "bilevel"), ("maml", "first_order")],
    ],
)
def test_a_trained_learner_solves_new_tasks(kind, method):
    learner = KINDS[kind](mlp(), inner_steps=5, inner_rate=0.3 if "linear" in kind else 0.02)
    codes, x, y = regressions(12, seed=1)
    tasks, options = list(zip(x, y, strict=True)), {"true_codes": codes, "trained_on": codes}
    before = cl.combination_test(learner, tasks, **options).seen_loss
    train(learner, method=method, steps=400 if method == "joint" else 100, learning_rate=0.02)
    after = cl.combination_test(learner, tasks, **options)
    assert after.seen_loss < min(0.5 * before, after.to_frame()["other_task"][0] / 2)


@each_kind
def test_a_learner_has_sites(kind):
    learner, (_, x, y) = KINDS[kind](mlp()), regressions(3)
    codes = learner.infer(x, y)
    outputs, cache = learner.run_with_cache(x, codes)
    assert cache["hook_code"].equal(codes)
    with cl.edited(learner, sites="hook_code", edit=lambda codes, _: codes.flip(0)):
        swapped = learner(x, codes)
    assert_same(swapped, learner(x, codes.flip(0)))
    assert_different(swapped, outputs)


@pytest.mark.parametrize("method", ["joint", "bilevel"])
def test_an_interrupted_training_resumes_to_the_same_weights(method, tmp_path):
    whole, broken, resumed = (KINDS["linear"](mlp(), inner_steps=2) for _ in range(3))
    with untouched(nn.Identity()):
        expected = train(whole, method=method)
    steps = iter(range(5))
    broken.hook_out.add_hook(lambda x, hook: x + 0 * next(steps))
    with pytest.raises(StopIteration):
        train(broken, method=method, checkpoint=tmp_path / "run")
    train(resumed, method=method, checkpoint=tmp_path / "run").save(tmp_path / "result")
    loaded = cl.MetaTraining.load(tmp_path / "result")
    assert loaded.to_frame().equals(expected.to_frame())
    assert len(loaded.plot().lines[0].get_xdata()) == 8
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="other settings"):
        train(KINDS["linear"](mlp()), count=9, checkpoint=tmp_path / "run")


def test_bad_input_is_refused():
    learner, (_, x, y) = KINDS["linear"](mlp()), regressions(3)
    for call, message in [
        (lambda: learner.adapt(x[0, :3], y[0, :3]), "3 examples, but needs at least 4"),
        (lambda: learner.infer(x, y, real=(torch.arange(40) < 3).expand(3, -1)), "3 examples"),
        (lambda: learner.infer(x, y[..., :1]), r"y has shape \[1\]"),
        (lambda: learner.infer(x * torch.nan, y), "NaN"),
        (lambda: learner(x, torch.zeros(2, 4)), r"shape \[3, 4\]"),
        (lambda: train(cl.MAML(mlp()), method="joint"), "does not apply"),
        (lambda: train(learner, method="bilevel", shots=30), "Lower shots"),
        (lambda: cl.Hypernetwork(mlp(), generate="7.*"), "matches none"),
        (lambda: cl.Hypernetwork(mlp(), generate=["0.*", "7.*"]), r"'7\.\*' matches none"),
        (lambda: train(learner, method="bilevel", code_rate=0.1), "code_rate= has no effect"),
        (lambda: cl.meta_train(learner, lambda *_: [(x, y)] * 2, shots=4), "shots= has no effect"),
        (lambda: cl.Hypernetwork(nn.LSTM(2, 2)), "recurrent"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_training_inside_autocast_sees_its_own_updates():
    torch.manual_seed(0)
    target = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    tasks, outcomes = list(zip(torch.randn(4, 16, 3), torch.randn(4, 16, 2), strict=True)), []
    for cached in (True, False):
        learner = cl.Hypernetwork(target, n_modules=3)
        with torch.autocast("cpu", cache_enabled=cached):
            trained = cl.meta_train(learner, tasks, steps=10, progress=False)
            outcomes.append((trained.loss, learner(tasks[0][0][None]).tolist()))
    assert outcomes[0] == outcomes[1]

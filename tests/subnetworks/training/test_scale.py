"""Accumulation, checkpointing, compiled models, float16, and memory."""

import itertools
import re

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import compolens as cl
from compolens.core.runtime import linear
from compolens.hosts.adapters.detect import host_of
from compolens.subnetworks.selection import units
from compolens.subnetworks.training import gates, memory, schedule

import cases
from cases import loss, tokens, transformer
from checks import assert_different, assert_same, find, untouched
from toys import cross_entropy, quadrants, trained_mlp


@pytest.fixture(autouse=True)
def _as_for_large_weights(monkeypatch):
    monkeypatch.setattr(gates, "LARGE", 500)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)


def assert_alike(ours, theirs):
    assert list(ours.history["loss"]) == pytest.approx(list(theirs.history["loss"]), rel=1e-3)
    assert ((ours - theirs) | (theirs - ours)).density < 0.003


@pytest.mark.parametrize("kind", ["list", "dataset", "loader"])
@pytest.mark.parametrize("options", [{"density": 0.3}, {"granularity": "neuron"}])
def test_accumulated_batches_train_as_one_larger_batch(kind, options):
    dataset = TensorDataset(*quadrants(110, 0))

    def found(size, accumulate):
        loader = DataLoader(dataset, size)
        data = {"list": list(loader), "dataset": dataset, "loader": loader}[kind]
        given = {"batch_size": size} if kind == "dataset" else {}
        given |= {"loss": cross_entropy, "steps": 12, "accumulate": accumulate}
        return find(trained_mlp(), data, **given, **options)

    large = found(48, 1)
    assert_alike(found(16, 3), large)
    with pytest.raises(AssertionError):  # the same check tells small batches from large ones
        assert_alike(found(16, 1), large)


class Repeated(nn.Module):
    """One layer, used in three segments."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.reentrant = nn.Sequential(nn.Linear(30, 30), nn.Tanh()), reentrant

    def forward(self, x):
        for _ in range(3):
            plain = self.reentrant is None
            x = self.layer(x) if plain else checkpoint(self.layer, x, use_reentrant=self.reentrant)
        return x


class Segments(nn.Module):
    """Token ids in, then a checkpointed layer before, on and after a shared one."""

    def __init__(self, reentrant):
        super().__init__()
        self.shared, self.reentrant = Repeated(reentrant), reentrant
        self.embed, self.first, self.last = nn.Embedding(9, 30), nn.Linear(30, 30), nn.Linear(30, 5)

    def segment(self, layer, x):
        plain = self.reentrant is None
        return layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)

    def forward(self, ids):
        x = self.shared.layer(self.embed(ids))
        return self.segment(self.last, self.shared(self.segment(self.first, x)))


IDS = [torch.arange(9).view(3, 3), torch.arange(6).view(2, 3)]
quiet = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@quiet
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_weight_is_updated_once_its_gradient_is_whole(reentrant):
    data = [cases.noise(8, 30)()]
    assert_alike(*(find(Repeated(kind), data, loss=loss) for kind in (reentrant, None)))


@quiet
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "first.*"},
        {"weights": "last.*"},
        {"weights": "embed.*"},  # no segment holds a masked weight
        {"accumulate": 2, "density": 0.4, "validation": IDS},
        {"granularity": "neuron", "memory_budget": 25_000},  # gated weights are not kept
    ],
)
def test_reentrant_checkpoints_give_the_plain_mask_and_torch_is_not_patched(options):
    own = torch.ones(5, requires_grad=True)

    def noisy(model, ids):
        assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)
        return ((model(ids) - torch.rand(5)) * own).square().mean()

    with untouched(model := Segments(True)):
        ours = find(model, IDS, loss=noisy, **options)
    assert_alike(ours, find(Segments(None), IDS, loss=noisy, **options))
    assert own.grad is None
    assert own.requires_grad


def against_the_unmasked_model(model, x):
    with cl.unmasked(model):
        whole = model(x)
    return (model(x) - whole).square().mean()


@quiet
@pytest.mark.parametrize(
    ("used", "message"),
    [
        (lambda model, x: (model(x) + model(torch.ones(30))).sum(), "none of whose inputs"),
        (against_the_unmasked_model, "inside compolens.unmasked"),
    ],
)
def test_a_reentrant_checkpoint_that_would_give_a_wrong_gradient_is_refused(used, message):
    with untouched(model := Repeated(True)), pytest.raises(ValueError, match=message):
        find(model, [torch.ones(8, 30)], loss=used)


def in_two_parts(model, batch):
    cache = model(batch[:, :3]).past_key_values
    return model(batch[:, 3:], past_key_values=cache).logits.square().mean()


def with_an_edit(model, batch):
    with cl.edited(model, sites="*.0.mlp.act", edit=lambda x, _: x.tanh()):
        return loss(model, batch)


@pytest.mark.parametrize(
    ("build", "used", "runs"),
    [
        (transformer, loss, 2),
        (transformer, in_two_parts, 3),
        (transformer, with_an_edit, 1),
        (lambda: transformer("llama"), cl.losses.next_token, 2),
        (cases.bridge, loss, 2),
        (lambda: cases.bridge("llama"), loss, 2),
    ],
)
def test_hugging_face_checkpointing_acts_and_changes_nothing(build, used, runs):
    model, calls = build(), []
    inner = getattr(model, "original_model", model)
    inner.gradient_checkpointing_enable()
    layer = next(module for name, module in inner.named_modules() if name.endswith(".mlp"))
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    with untouched(model):
        ours = find(model, [tokens()], loss=used, restoration=False)
    # One pass looks for idle layers, and one tries the logits.
    assert len(calls) == 1 + 6 * runs + (used is cl.losses.next_token)
    assert_alike(ours, find(build(), [tokens()], loss=used))


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "one block"])
def test_a_compiled_model_sees_masks_and_edits(how, monkeypatch):
    monkeypatch.setattr(schedule, "_JITTER", 0)  # it is drawn by name
    torch.compiler.reset()
    model, plain, batch, graphs = Repeated(None), Repeated(None), cases.noise(8, 30)(), []
    options = {"backend": lambda graph, _: lambda *xs: graphs.append(1) or graph(*xs)}
    if how == "wrapped":
        model = torch.compile(model, **options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "in place":
        model.compile(**options)
    else:
        model.layer = torch.compile(model.layer, **options)
    whole = model(batch)
    assert graphs
    ours, theirs = (find(m, [batch], loss=loss, density=0.5) for m in (model, plain))
    with ours.only(model), cl.edited(model, sites="*.0", edit=lambda x, _: -x):
        changed = model(batch)
    with theirs.only(plain), cl.edited(plain, sites="*.0", edit=lambda x, _: -x):
        assert_same(changed, plain(batch))
    assert_different(changed, whole)
    graphs.clear()
    assert torch.equal(model(batch), whole)
    assert graphs


def test_a_compiled_wrapper_sees_a_block_that_is_opened_on_its_model():
    torch.compiler.reset()
    model, batch = Repeated(None), cases.noise(8, 30)()
    fast = torch.compile(model, backend="eager")
    whole = fast(batch)
    with cl.edited(model, sites="*.0", edit=lambda x, _: -x):
        assert_same(fast(batch), changed := model(batch))
    assert_different(changed, whole)
    assert_same(fast(batch), whole)


def test_an_edit_reaches_every_token_after_generate_has_compiled_itself():
    torch.compiler.reset()
    model, config = transformer("llama"), transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True}
    options |= {"return_dict_in_generate": True, "attention_mask": torch.ones_like(tokens())}
    static = {"cache_implementation": "static", "compile_config": config}
    model.generate(tokens(), **options, **static)
    assert hasattr(model, "_compiled_call")
    with cl.edited(model, sites="model.layers.0", edit=lambda x, _: -x):
        ours, plain = (model.generate(tokens(), **options, **how).logits for how in (static, {}))
    assert_same(torch.stack(ours), torch.stack(plain))


@pytest.mark.parametrize("factor", [1e-6, 300])
def test_float16_keeps_small_gradients_and_survives_large_ones(factor):
    def found(dtype):
        x, y = quadrants(256, 0)
        options = {"steps": 40, "density": 0.2, "penalty": 0.1 * factor}
        scaled = lambda model, batch: factor * cross_entropy(model, batch).float()  # noqa: E731
        return find(trained_mlp().to(dtype), [(x.to(dtype), y)], loss=scaled, **options)

    assert (found(torch.float16) - found(torch.float32)).density < 0.02


def test_a_nan_gradient_in_float16_is_not_taken_for_overflow():
    x = quadrants(8, 0)[0].half()
    with pytest.raises(FloatingPointError):
        find(trained_mlp().half(), [x], loss=lambda m, x: (m(x) * 0).sqrt().sum(), steps=20)


def wide(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [(nn.Linear(128, 128, bias=False), nn.Tanh()) for _ in range(40)]
    return nn.Sequential(*itertools.chain(*layers)).to(dtype)


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("dtype", "options", "cache_gated", "each"),
    [
        (torch.float32, {}, True, 12),
        (torch.float32, {}, False, 8),
        (torch.bfloat16, {}, True, 10),
        (torch.bfloat16, {"accumulate": 2}, False, 12),
        (torch.bfloat16, {"granularity": "neuron"}, True, 0),
        (torch.float32, {"granularity": "neuron"}, False, 0),
    ],
)
def test_the_bytes_for_each_weight_are_as_stated(dtype, options, cache_gated, each, monkeypatch):
    monkeypatch.setattr(schedule, "_SAMPLE", 1)
    model, data = wide(dtype), [torch.ones(1, 128, dtype=dtype)] * 2
    weights = list(units.select(host_of(model), None, "weight").weights.values())
    needs = memory.MemoryNeeds(
        True, "granularity" not in options, "accumulate" in options, 1, False
    )
    stated, entries = needs.bytes(weights, cache_gated=cache_gated), 40 * 128**2
    assert stated // entries == each
    options |= {"loss": loss, "steps": 2}
    found = []
    peak = peak_bytes(lambda: found.append(find(model, data, memory_budget=stated, **options)))
    assert each * entries <= peak <= 1.02 * stated
    assert found[0] == find(model, data, **options)


def test_a_search_that_cannot_fit_is_refused_with_options_that_do(monkeypatch):
    model, data = wide(), [torch.ones(1, 128)]
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2e6)
    with pytest.raises(ValueError, match=r"needs 5\.64 MB .* 2 MB.*granularity='neuron'") as error:
        find(model, data, loss=lambda *_: 1 / 0)
    count = int(re.search(r"the last (\d+) of these 40", str(error.value))[1])
    for options in ({"weights": cl.weights(model)[-count:]}, {"granularity": "neuron"}):
        assert len(find(model, data, loss=loss, steps=2, **options).history) == 2
    with pytest.raises(ValueError, match="would fit"):
        find(model, data, loss=loss, weights=cl.weights(model)[-count - 1 :])

"""The ready losses while a mask trains, against the same losses on the model's own logits."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import compolens as cl
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.weights.naming import reading_as
from compolens.run.shortcuts import chunked_logits, needed_rows
from compolens.run.shortcuts.block import taking_shortcuts
from compolens.subnetworks.selection import units
from compolens.subnetworks.training.gates import ContinuousSparsification, ScoreState, Step
from compolens.subnetworks.training.masks.unit_masks import UnitMasks

import cases
from cases import bridge, tokens, transformer

MODELS = {
    "gpt2": transformer,
    "bridge": bridge,
    "llama": partial(transformer, "llama"),
    "soft-capped": partial(
        transformer, "gemma2", num_key_value_heads=2, head_dim=4, final_logit_softcapping=2.0
    ),
    "scaled logits": partial(transformer, "cohere", logit_scale=0.3),
    "biased head": partial(transformer, "phi"),
    "flattened MLP": partial(transformer, "opt", ffn_dim=24, word_embed_proj_dim=8),
    "convolution last": partial(
        transformer, "lfm2", num_key_value_heads=2, layer_types=["full_attention", "conv"]
    ),
}
LOSSES = ["logit_diff", "next_token", "kl"]


def batch(padding, shape=(4, 7)):
    real = torch.arange(shape[1]) < torch.tensor([shape[1], 3, 2, 4])[:, None]
    masks = {"right": real, "left": real.flip(1), "none": torch.ones_like(real)}
    inputs = {"input_ids": tokens(shape=shape), "attention_mask": masks[padding].long()}
    return inputs | {"correct": torch.tensor([3, 3, 5, 9]), "incorrect": torch.tensor([4, 5, 3, 4])}


def whole(model, batch):
    """A `forward`, which makes a loss read the model's own logits."""
    return host_of(model).run({key: batch[key] for key in ("input_ids", "attention_mask")})


@contextlib.contextmanager
def gated(model, patterns=None, own_loss=False):
    """Each selected entry is multiplied by a gate that collects its gradient."""
    host = host_of(model)
    weights = units.select(host, patterns, "weight").weights.values()
    torch.manual_seed(1)
    gates = {
        weight: (0.5 + torch.rand_like(weight.parameter)).requires_grad_() for weight in weights
    }
    with (
        frozen(host, 0),
        reading_as(host, {weight: gate.mul for weight, gate in gates.items()}),
        taking_shortcuts(host, weights, own_loss=own_loss),
    ):
        yield list(gates.values())


def require_same(model, name, data, gates):
    loss = getattr(cl.losses, name)
    ours, plain = loss(model, data), loss(model, data, forward=whole)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(value, gates) for value in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


class Products(TorchFunctionMode):
    """The rows and output width of each linear layer's product."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (nn.functional.linear, torch.addmm):
            self.seen.append((result.shape[:-1].numel(), result.shape[-1]))
        return result


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_logits, "_FEWEST_ROWS", 5)
    monkeypatch.setitem(chunked_logits.CHUNK_ENTRIES, "cpu", 1)


@pytest.mark.parametrize("kind", MODELS)
def test_losses_and_gradients_are_those_of_the_whole_logits(kind):
    model = MODELS[kind]()
    with gated(model) as gates:
        for name in LOSSES:
            for padding, shape in [("none", (4, 7)), ("right", (4, 4)), ("left", (4, 7))]:
                require_same(model, name, batch(padding, shape), gates)


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_tied_head_gets_its_gradient(name):
    with gated(model := transformer(), "*") as gates:
        require_same(model, name, batch("right"), gates)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("site", ["lm_head", "transformer.h.1.mlp.c_fc"])
def test_a_hook_that_mixes_positions_sees_them_all(name, site):
    with gated(model := transformer()) as gates:
        require_same(model, name, batch("right"), gates)
        model.get_submodule(site).register_forward_hook(lambda _, __, out: out + out.flip(1))
        require_same(model, name, batch("right"), gates)


def test_second_derivatives_are_those_of_the_whole_logits():
    def curvature(**options):
        value = cl.losses.next_token(model, batch("right"), **options)
        first = torch.autograd.grad(value, gates, create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), gates)

    with gated(model := MODELS["soft-capped"]()) as gates:
        torch.testing.assert_close(curvature(), curvature(forward=whole), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "bridge", "soft-capped"])
def test_only_what_is_read_is_multiplied(kind):
    def products(loss):
        loss(model, batch("right"))
        with Products() as mode:
            loss(model, batch("right"))
        return mode.seen

    with gated(model := MODELS[kind]()):
        *early, last, head = products(cl.losses.logit_diff)
        assert ({rows for rows, _ in early}, last, head) == ({16, 4}, (4, 16), (4, 4))
        heads = [rows for rows, width in products(cl.losses.next_token) if width == 50]
        assert heads == [5, 5, 2]  # the 12 tokens that have a successor


class Keeping(nn.Identity):
    def forward(self, x):
        self.kept = x
        return x


@pytest.mark.parametrize("keeper", [None, "the user's", "a library's"])
def test_the_users_loss_skips_tokens_only_if_the_model_keeps_none(keeper, monkeypatch):
    model = transformer()
    if keeper:
        model.transformer.h[1].mlp.dropout = kept = Keeping()
    if keeper == "a library's":
        monkeypatch.setattr(needed_rows, "from_library", lambda _: True)
    with gated(model, own_loss=True) as gates:
        require_same(model, "logit_diff", data := batch("right"), gates)
        with Products() as mode:
            cl.losses.logit_diff(model, data)
    assert mode.seen[-2] == (28 if keeper else 4, 16)
    if keeper:  # also in the very first pass
        with gated(model, own_loss=True):
            cl.losses.logit_diff(model, data)
            first = kept.kept
            whole(model, data)
        torch.testing.assert_close(first, kept.kept)


@pytest.mark.parametrize(
    ("build", "data", "granularity"),
    [
        (bridge, tokens(), "head"),
        (MODELS["llama"], tokens(), "head"),
        (MODELS["llama"], tokens(), "neuron"),
        (cases.hooked_resnet, cases.noise(2, 3, 32, 32)(), "neuron"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12), cases.noise(3, 2, 8)(), "head"),
    ],
)
def test_gates_on_activations_give_the_gradients_of_gated_weights(build, data, granularity):
    host = host_of(model := build())
    selection, gate = units.select(host, None, granularity), ContinuousSparsification(1.0)
    scores = {u.group: torch.randn(u.count).requires_grad_() for u in selection.units.values()}
    learned = {group: ScoreState.start(s.detach().clone()) for group, s in scores.items()}
    reads = {
        selection.weights[name]: scores[unit.group].sigmoid()[unit.ids].mul
        for name, unit in selection.units.items()
    }
    with frozen(host, 0):
        with reading_as(host, reads):
            plain = torch.autograd.grad(cases.loss(model, data), list(scores.values()))
        soft = UnitMasks(selection, learned, set(), gate)
        with soft.applied(host):
            with soft.recording():
                value = cases.loss(model, data)
            soft.update(value, Step(1, gate, gate, 0.1, 0))
    # Adam's first moment is a tenth of the first gradient.
    ours = tuple(10 * state.mean.float() for state in learned.values())
    torch.testing.assert_close(ours, plain, rtol=2e-3, atol=1e-5)


def test_masks_of_units_can_be_written_to_entry_by_entry():
    found = cl.Subnetwork.from_heads(transformer(), [(0, 1)])
    name, before = next(iter(found.masks)), found.to_frame()["kept"].sum()
    found.masks[name][0, 0] = True
    assert found.to_frame()["kept"].sum() == before + 1

"""The user's code inside a pass must see what it would see without any shortcut."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.gpt2 import modeling_gpt2

import compolens as cl
from compolens.hosts.adapters.detect import host_of

from cases import bridge, envoy, tokens, transformer

REAL = torch.arange(7) < torch.tensor([7, 3, 5, 4])[:, None]
DATA = [
    {"input_ids": tokens(seed), "attention_mask": real.long()}
    | {"correct": [3, 3, 5, 9], "incorrect": [4, 5, 3, 4]}
    for seed, real in enumerate([REAL, REAL.flip(1), torch.ones_like(REAL)])
]


def inputs(batch):
    return {key: x for key, x in batch.items() if key not in ("correct", "incorrect")}


def whole(model, batch):
    """A `forward`, under which no shortcut is taken."""
    return host_of(model).run(inputs(batch))


def last_mlp(model):
    return [m for m in host_of(model).modules() if isinstance(m, modeling_gpt2.GPT2MLP)][-1]


def hook(model, seen):
    return last_mlp(model).c_proj.register_forward_hook(lambda *given: seen.append(given[2]))


def lens(model, seen):
    head = host_of(model).unembedding()[0]
    return last_mlp(model).c_proj.register_forward_hook(lambda *given: seen.append(head(given[2])))


def patched_class(model, seen):
    usual = modeling_gpt2.GPT2MLP.forward

    @functools.wraps(usual)
    def forward(self, x):
        seen.append(output := usual(self, x))
        return output

    return mock.patch.object(modeling_gpt2.GPT2MLP, "forward", forward)


def patched_attention(model, seen):
    usual = modeling_gpt2.eager_attention_forward

    def attention(*given, **options):
        seen.append((found := usual(*given, **options))[0])
        return found

    return mock.patch.object(modeling_gpt2, "eager_attention_forward", attention)


def patched_mlp(model, seen):
    mlp, stack = last_mlp(model), contextlib.ExitStack()
    usual = mlp.forward
    stack.enter_context(mock.patch.dict(vars(mlp)))
    mlp.forward = functools.partial(lambda x: seen.append(usual(x)) or seen[-1])
    return stack


def patched_model(model, seen):
    usual = transformers.GPT2LMHeadModel.forward

    @functools.wraps(usual)
    def forward(*given, **options):
        output = usual(*given, **options)
        output.logits = output.logits / output.logits.std(-1, keepdim=True)
        return output

    return mock.patch.object(transformers.GPT2LMHeadModel, "forward", forward)


def values(model, ready, reader, forward, first_step=0):
    """The loss at each step of a search, which adds a term for what `reader` saw."""
    found, seen = [], []

    def loss(model, batch):
        seen.clear()
        with reader(model, seen) if len(found) >= first_step else contextlib.nullcontext():
            value = getattr(cl.losses, ready)(model, batch, forward=forward)
        found.append(value + sum(x.square().sum() for x in seen))
        return found[-1]

    cl.find_subnetwork(model, DATA, loss=loss, steps=4, progress=False)
    return torch.stack(found).detach()


@pytest.mark.parametrize("ready", ["logit_diff", "next_token"])
@pytest.mark.parametrize(
    ("build", "reader", "first_step"),
    [
        (transformer, hook, 2),
        (transformer, lens, 0),
        (transformer, lens, 2),
        (transformer, patched_class, 0),
        (transformer, patched_class, 2),
        (transformer, patched_attention, 0),
        (transformer, patched_attention, 2),
        (transformer, patched_mlp, 0),
        (transformer, patched_model, 0),
        (transformer, patched_model, 2),
        (bridge, lens, 0),
        (bridge, hook, 0),
        (envoy, lens, 0),
        (envoy, patched_mlp, 0),
    ],
)
def test_a_loss_that_adds_what_it_saw_in_the_pass(build, reader, first_step, ready):
    model = build()
    found, expected = (values(model, ready, reader, own, first_step) for own in (None, whole))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_loss_that_continues_from_a_cache():
    def values(forward):
        found = []

        def loss(model, batch):
            cache = model(batch["input_ids"][:, :3], use_cache=True).past_key_values
            rest = batch | {"input_ids": batch["input_ids"][:, 3:], "past_key_values": cache}
            del rest["attention_mask"]
            found.append(cl.losses.logit_diff(model, rest, forward=forward))
            return found[-1]

        cl.find_subnetwork(transformer(), DATA, loss=loss, steps=2, progress=False)
        return torch.stack(found).detach()

    torch.testing.assert_close(values(None), values(whole))

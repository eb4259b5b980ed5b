"""Real models, with no setting tuned for them."""

import nnsight
import pytest
import timm
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import compolens as cl

from checks import assert_different, assert_same, find, untouched

pytestmark = pytest.mark.pretrained

NAME = "distilbert/distilgpt2"
TEXTS = ["The keys to the cabinet are on the table.", "It rained.", "She opened the door and"]
NOUNS = [
    "key",
    "book",
    "dog",
    "car",
    "road",
    "door",
    "bird",
    "tree",
    "boat",
    "house",
    "game",
    "ship",
]


def hugging_face():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, use_safetensors=True)


def bridge():
    return TransformerBridge.boot_transformers(NAME, device="cpu")


def envoy():
    return nnsight.TransformersModel(NAME, task="text-generation", dispatch=True)


def hooked():
    from transformer_lens import HookedTransformer

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return HookedTransformer.from_pretrained(
        "distilgpt2", hf_model=hugging_face(), tokenizer=tokenizer, device="cpu"
    )


def agreement(nouns, others):
    """Prompts whose verb agrees with the first noun, not with the nearer one."""
    prompts = [f"The {n} near the {o}s" for n in nouns for o in others]
    prompts += [f"The {n}s near the {o}" for n in nouns for o in others]
    half = len(prompts) // 2
    return prompts, [" is"] * half + [" are"] * half, [" are"] * half + [" is"] * half


@pytest.mark.parametrize(
    ("build", "prefix"),
    [
        (bridge, "<|endoftext|>"),
        (envoy, ""),
        pytest.param(hooked, "<|endoftext|>", marks=pytest.mark.legacy),
    ],
)
def test_text_gets_the_first_token_that_its_host_gives_it_and_no_padding(build, prefix):
    model, oracle = build(), hugging_face()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model.tokenizer.padding_side = "left"

    def mean_loss(prefix):
        rows = [tokenizer(prefix + text, return_tensors="pt").input_ids for text in TEXTS]
        totals = [oracle(row, labels=row).loss * (row.numel() - 1) for row in rows]
        return sum(totals) / sum(row.numel() - 1 for row in rows)

    assert_different(mean_loss(""), mean_loss("<|endoftext|>"))
    assert_same(cl.losses.next_token(model, TEXTS), mean_loss(prefix))


@pytest.mark.legacy  # the first tutorial does the same on a bridge
def test_the_defaults_find_the_agreement_heads_of_gpt2():
    model, held_out = hooked(), agreement(NOUNS[8:], NOUNS[:4])
    with untouched(model):
        options = {"granularity": "head", "density": 0.25, "steps": 40}
        train = [agreement(NOUNS[:8], [other]) for other in ("wall", "table", "hill", "river")]
        subnet = find(model, train, loss=cl.losses.logit_diff, **options)
    assert len(subnet.units()) == 18
    with torch.no_grad():
        with subnet.only(model):
            found = cl.accuracy.logit_diff(model, held_out).mean()
        with subnet.control().only(model):
            drawn = cl.accuracy.logit_diff(model, held_out).mean()
    assert found > 0.8 > 0.65 > drawn


@pytest.mark.release
def test_the_defaults_keep_what_gpt2_predicts_with_fewer_weights():
    model, tokenizer = hugging_face(), transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(" ".join(TEXTS), return_tensors="pt")
    subnet = find(model, [batch], loss=cl.losses.kl, weights="*.h.[45].mlp.*", steps=60)
    assert subnet.density < 0.8
    with torch.no_grad():
        with subnet.only(model):
            found = cl.losses.kl(model, batch)
        with subnet.control().only(model):
            assert found < cl.losses.kl(model, batch) / 5


def test_a_pretrained_resnet_is_masked_and_keeps_its_statistics():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).train()
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with untouched(model):
        options = {"weights": "layer4.*", "granularity": "neuron", "density": 0.5}
        subnet = find(model, [images], loss=cl.losses.kl, **options)
    oracle = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert_same(model.eval()(images), oracle(images))
    for name, mask in subnet.masks.items():
        oracle.get_parameter(name).data *= mask
    with subnet.only(model):
        assert_same(model(images), oracle(images))

"""A tiny model on every host. An instrument joins the contract suite through the `case` fixture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_EXTRAS = {
    "llama": {"num_key_value_heads": 2},
    "phi3": {"num_key_value_heads": 2},
    "gpt_bigcode": {"multi_query": True},
}


def transformer(kind="gpt2", **changes):
    """A Hugging Face model with the same random weights each time, and biases that are not zero."""
    torch.manual_seed(0)
    options = _SIZES | {"intermediate_size": 24} | _EXTRAS.get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **options, attn_implementation="eager")
    masked = kind in ("bert", "distilbert", "roberta")
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def small_tokenizer(texts):
    """Each word of the texts is one token, and all else is spelled in bytes."""
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train_from_iterator(texts, min_frequency=1, special_tokens=["<pad>", "<s>"])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=learned._tokenizer, **special)


def bridge(kind="gpt2", **changes):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = transformer(kind, **changes)
    built = build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()
    with torch.no_grad():  # TransformerLens 3 adds hooks of its own on the first run
        built(tokens())
    return built


def t5(vocab_size=VOCABULARY):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=vocab_size, decoder_start_token_id=0, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(
        config, attn_implementation="eager"
    ).eval()


def t5_bridge():
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = t5()
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def t5_envoy():
    from nnsight import NNsight

    return NNsight(t5())


def hooked_encoder(kind="HookedEncoder", **changes):
    import transformer_lens

    torch.manual_seed(0)
    sizes = {"n_layers": 2, "d_model": 16, "n_ctx": 32, "d_head": 4, "d_vocab": VOCABULARY}
    options = {"act_fn": "gelu", "device": "cpu", "attention_dir": "bidirectional"}
    config = transformer_lens.HookedTransformerConfig(**sizes, **options, **changes)
    model = getattr(transformer_lens, kind)(config)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1 and bool((parameter == 1).all())), 0.3)
    return model.eval()


def hooked_t5():
    relative = {"relative_attention_max_distance": 16, "relative_attention_num_buckets": 8}
    return hooked_encoder(
        "HookedEncoderDecoder", positional_embedding_type="relative_positional_bias", **relative
    )


def compatible_bridge():
    model = bridge()
    model.enable_compatibility_mode(disable_warnings=True)
    with torch.no_grad():  # as in `bridge`
        model(tokens())
    return model


def hooked_transformer(**changes):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    torch.manual_seed(0)
    sizes = {"n_layers": 2, "d_model": 16, "n_ctx": 32, "d_head": 4, "d_vocab": VOCABULARY}
    options = {"act_fn": "gelu", "device": "cpu", "initializer_range": 0.3}
    return HookedTransformer(HookedTransformerConfig(**sizes | options | changes)).eval()


def envoy():
    from nnsight import NNsight

    return NNsight(transformer())


def mlp():
    torch.manual_seed(0)
    hidden = [nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(inplace=True), nn.Dropout(0.5)]
    return nn.Sequential(*hidden, nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3)).eval()


def resnet():
    from timm.models.resnet import BasicBlock, ResNet

    torch.manual_seed(0)
    options = {"channels": (8, 8, 8, 8), "num_classes": 3, "zero_init_last": False}
    return ResNet(BasicBlock, (1, 1, 1, 1), **options).eval()


def hooked_resnet():
    import compolens as cl

    return cl.HookedResNet(resnet())


def vision_transformer():
    from timm.models.vision_transformer import VisionTransformer

    torch.manual_seed(0)
    return VisionTransformer(32, 8, num_classes=3, embed_dim=16, depth=2, num_heads=4).eval()


def tokens(seed=0, shape=(4, 7)):
    return torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def noise(*shape):
    return lambda seed=0: torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def module_of(model):
    return model if isinstance(model, nn.Module) else model._module


def stored(model):
    """The tensors as the host stores them, by name."""
    return module_of(model).state_dict(keep_vars=True)


def output(model, batch):
    """The host's own answer, with none of our code on the way."""
    result = model(batch)
    return getattr(result, "logits", result)


def loss(model, batch):
    logits = output(model, batch).float()
    return F.cross_entropy(logits.flatten(0, -2), torch.ones_like(logits[..., 0]).long().flatten())


@dataclass(frozen=True)
class Case:
    """A way to build one model, a batch for it, and a site that all of its output depends on."""

    build: Callable
    batch: Callable
    site: str
    late_weights: str
    legacy: bool = False

    def on(self, device):
        def build():
            module_of(model := self.build()).to(device)
            return model

        if device.type == "cpu":
            return self
        return replace(self, build=build, batch=lambda *seed: self.batch(*seed).to(device))

    def zeroed(self, masks):
        """The oracle: a second model in which all outside the masks really is zero."""
        model = self.build()
        tensors = stored(model)
        for name, mask in masks.items():
            tensors[name].data.mul_(mask.to(tensors[name].device))
        return model


_LENS = (tokens, "blocks.0.hook_resid_post", "blocks.1.*")
_GPT2 = (tokens, "transformer.h.0", "transformer.h.1.*")
_HOOKED_RESNET = (hooked_resnet, noise(2, 3, 32, 32), "blocks.0.hook_resid_post", "blocks.3.*")
CASES = {
    "plain": Case(mlp, noise(8, 6), "4", "6.*"),
    "timm-resnet": Case(resnet, noise(2, 3, 32, 32), "layer1", "layer4.*"),
    "hooked-resnet": Case(*_HOOKED_RESNET),
    "timm-vit": Case(vision_transformer, noise(2, 3, 32, 32), "blocks.0", "blocks.1.*"),
    "hf-gpt2": Case(transformer, *_GPT2),
    "hf-llama": Case(lambda: transformer("llama"), tokens, "model.layers.0", "*.layers.1.*"),
    "nnsight-gpt2": Case(envoy, *_GPT2),
    "bridge-gpt2": Case(bridge, *_LENS),
    "bridge-compatible": Case(compatible_bridge, *_LENS),
    "bridge-llama": Case(lambda: bridge("llama"), *_LENS),
    "bridge-bert": Case(lambda: bridge("bert"), *_LENS),
    "hooked": Case(hooked_transformer, *_LENS, legacy=True),
    "hooked-gqa": Case(lambda: hooked_transformer(n_key_value_heads=2), *_LENS, legacy=True),
    "hooked3-resnet": Case(*_HOOKED_RESNET, legacy=True),
    "bridge3-gpt2": Case(bridge, *_LENS, legacy=True),
}
LANGUAGE = [name for name, case in CASES.items() if case.batch is tokens and "bert" not in name]
LENS = [name for name in LANGUAGE if name.startswith(("bridge", "hooked"))]


def params(names):
    return [pytest.param(n, marks=[pytest.mark.legacy] * CASES[n].legacy) for n in names]

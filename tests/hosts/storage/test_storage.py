"""Quantized and offloaded models. Sharded ones are in devices/two_processes.py."""

import warnings
import weakref
from contextlib import ExitStack

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import compolens as cl

import cases
import on_activations
from cases import output, tokens, transformer
from checks import assert_different, assert_same, find, random_subnetwork
from dense import blobs
from on_activations import CALLS, QUIET, SLOW, assert_equal, prompts

WIDE = {"hidden_size": 32, "intermediate_size": 64}  # whole blocks of 4-bit weights


def loaded(kind, folder, **options):
    transformer(kind, **WIDE).save_pretrained(folder)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, attn_implementation="eager", **options)


def on_disk(kind, folder):
    """As transformers offloads it: some blocks stay, and the first parameter is gone."""
    inner = dict(transformer(kind).base_model.named_children())
    prefix = transformer(kind).base_model_prefix
    stack = next(name for name, part in inner.items() if isinstance(part, nn.ModuleList))
    places = {f"{prefix}.{name}": "disk" for name in inner if name != stack} | {"lm_head": "disk"}
    places |= {f"{prefix}.{stack}.0": "cpu", f"{prefix}.{stack}.1": "disk"}
    return loaded(kind, folder, device_map=places, offload_folder=folder / "offloaded")


def by_blocks(kind, folder):
    """Each block is loaded at once, and so are its buffers."""
    model = transformer(kind, **WIDE)
    options = {"preload_module_classes": list(model._no_split_modules), "offload_buffers": True}
    return accelerate.cpu_offload(model, torch.device("cpu"), **options)


def by_torchao(kind, config="Int8WeightOnlyConfig"):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := transformer(kind, **WIDE), getattr(quantization, config)())
    return model


def by_bitsandbytes(kind, folder, **options):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(**options)
    model = loaded(kind, folder, quantization_config=config, device_map="cpu")
    for module in model.modules():  # or, on some processors, the test's own passes would repack it
        vars(module).update({"support_avx512bf16_for_cpu": False})
    return model


def four_bits(kind, folder):
    return by_bitsandbytes(kind, folder, load_in_4bit=True, bnb_4bit_use_double_quant=True)


def eight_bits(kind, folder):
    return by_bitsandbytes(kind, folder, load_in_8bit=True, llm_int8_threshold=0.0)


def int8(kind, folder):
    return by_torchao(kind)


def twin(model, kind):
    """The oracle: a plain model, in which each layer has the matrix that it is seen to apply."""
    plain = transformer(kind, **WIDE)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and type(layer.weight) is not nn.Parameter:
            with torch.no_grad():
                matrix = layer(torch.eye(layer.in_features)) - layer(
                    torch.zeros(layer.in_features)[None]
                )
            own = plain.get_submodule(name)
            own.weight = nn.Parameter(
                (matrix.T if isinstance(own, nn.Linear) else matrix).contiguous()
            )
    return plain


def nnsight(model):
    from nnsight import NNsight

    return NNsight(model)


def bridged(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def itself(model):
    return model


def state(model):
    modules = list(cases.module_of(model).modules())
    hooks = [(type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules]
    return hooks, [(p.device, p.requires_grad) for m in modules for p in m.parameters(False)]


EVERY_WAY = [
    (store, kind, host)
    for store in (on_disk, by_blocks, int8, four_bits)
    for kind in ("llama", "gpt2")
    for host in (itself, nnsight, bridged)
    # A bridge cannot itself load blocks at once, nor split a packed matrix.
    if not (host is bridged and (store is by_blocks or (store, kind) == (four_bits, "gpt2")))
]
IN_CI = [(on_disk, "gpt2", nnsight), (four_bits, "llama", bridged)]


@pytest.mark.parametrize(
    ("store", "kind", "host"),
    [pytest.param(*way, marks=[pytest.mark.release] * (way not in IN_CI)) for way in EVERY_WAY],
)
def test_every_instrument_gives_what_it_gives_on_plain_weights(
    store, kind, host, tmp_path, request
):
    model = store(kind, tmp_path)
    plain = host(twin(model, kind))
    model = host(model)
    output(model, tokens())
    before = state(model)
    for call in CALLS + SLOW * request.config.getoption("--release"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The values of")  # a fingerprint that a pass changes
            assert_equal(call(model, list), call(plain, list), call.__name__, 2e-3)
    assert state(model) == before


@pytest.mark.parametrize(
    "store", [eight_bits, lambda kind, _: by_torchao(kind, "Int8DynamicActivationInt8WeightConfig")]
)
def test_layers_that_round_their_inputs_give_what_plain_hooks_give(store, tmp_path):
    model, (batch,) = store("llama", tmp_path), prompts(count=1)

    @torch.no_grad()
    def metric(*heads):
        with ExitStack() as hooks:
            for layer, head in heads:
                kept = torch.arange(32) // 8 != head
                projection = model.model.layers[layer].self_attn.o_proj
                hook = lambda _, args, kept=kept: args[0] * kept  # noqa: E731
                hooks.enter_context(projection.register_forward_pre_hook(hook))
            logits = output(model, batch["input_ids"])[:, -1]
        return (logits[range(6), batch["correct"]] - logits[range(6), batch["incorrect"]]).mean()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The values of")
        ranking = cl.rank_units(model, [batch], ablation="zero", method="exact", **QUIET)
        with ranking.top(2).ablated(model):
            ablated = cl.metrics.logit_diff(model, batch).mean()
    for row in ranking.to_frame().itertuples():
        assert row.effect == pytest.approx(
            float(metric() - metric((row.layer, row.unit))), abs=1e-4
        )
    assert_same(ablated, metric(*ranking.top(2).heads))


def test_a_gradient_that_a_quantized_layer_cuts_is_refused():
    model = by_torchao("llama", "Int8DynamicActivationInt8WeightConfig")
    for use in (
        lambda: cl.rank_units(model, prompts(), **QUIET),
        lambda: cl.rank_units(model, prompts(), sites="model.layers.0", **QUIET),
        lambda: find(model, prompts(), loss=cl.losses.logit_diff, granularity="neuron"),
    ):
        with pytest.raises(ValueError, match=r"No true gradient.*method='exact'"):
            use()


def test_a_gradient_that_passes_only_through_a_scale_is_refused():
    class QuantLinear(nn.Linear):
        def forward(self, x):
            scale = x.abs().amax(-1, keepdim=True) / 127
            return super().forward((x / scale).round() * scale)

    model = nn.Sequential(nn.Linear(6, 12), QuantLinear(12, 1))
    options = {"sites": "0", "ablation": "zero", "metric": lambda m, x: m(x)[:, 0]} | QUIET
    with pytest.raises(ValueError, match="No true gradient"):
        cl.rank_units(model, [cases.noise(8, 6)()], **options)


def test_bitsandbytes_is_kept_from_repacking_its_weights(tmp_path):
    model = four_bits("llama", tmp_path)
    expected = on_activations.gradients(model, list)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = True
    assert_equal(on_activations.gradients(model, list), expected, "gradients")
    assert model.model.layers[0].mlp.up_proj.weight.shape[1] == 1


@pytest.mark.parametrize(("store", "kind"), [(by_blocks, "offloaded"), (int8, "quantized")])
def test_what_needs_single_weights_is_refused(store, kind, tmp_path):
    model, plain = store("llama", tmp_path), transformer("llama", **WIDE)
    entries = random_subnetwork(plain, names=["model.layers.0.mlp.up_proj.weight"])
    for use, named in (
        (lambda: find(model, [tokens()], loss=cases.loss), "granularity='weight'"),
        (lambda: entries.only(model).__enter__(), "up_proj"),
        (lambda: cl.Subnetwork.from_heads(model, [(0, 0)]).pruned_copy(model), "pruned_copy"),
        (
            lambda: cl.composition_test(
                model, on_activations.factors(), factors=["a", "b"], answer=None, **QUIET
            ),
            "readout",
        ),
    ):
        with pytest.raises(ValueError, match=f"{named}.*{kind}"):
            use()


def test_a_layer_whose_weight_is_read_without_a_call_is_refused():
    model = accelerate.cpu_offload(
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
        torch.device("cpu"),
        preload_module_classes=["MultiheadAttention"],
    )
    heads = cl.Subnetwork.from_heads(model, [("self_attn", 0)], weights="*out_proj*")
    with pytest.raises(ValueError, match="without calling the layers"), heads.only(model):
        model(torch.ones(1, 2, 8))


def test_a_fingerprint_sees_the_values_wherever_they_are(tmp_path):
    heads = cl.Subnetwork.from_heads(transformer("llama", **WIDE), [(0, 0)])
    with warnings.catch_warnings(action="error"), heads.only(by_blocks("llama", tmp_path)):
        pass
    other = accelerate.cpu_offload(transformer("llama", **WIDE, initializer_range=1.0), "cpu")
    quantized, rescaled = by_torchao("llama"), by_torchao("llama")
    rescaled.lm_head.weight.scale.mul_(2)
    own = cl.Subnetwork.from_heads(quantized, [(0, 0)])
    for subnet, model in ((heads, other), (heads, quantized), (own, rescaled)):
        with pytest.warns(UserWarning, match="The values of"), subnet.only(model):
            pass


def test_a_trace_sees_the_units_that_are_removed(tmp_path):
    found, offloaded = [], transformer()
    accelerate.disk_offload(offloaded.transformer.h[1], tmp_path, torch.device("cpu"))
    for model in map(nnsight, (offloaded, transformer())):
        with cl.Subnetwork.from_heads(model, [(1, 0)]).only(model), model.trace(tokens()):
            found.append(model.transformer.h[1].attn.c_attn.output)
            found.append(model.lm_head.output)
    assert_same(found[:2], found[2:])


def test_a_backward_pass_does_not_hold_the_offloaded_weights(tmp_path):
    model, seen, held = accelerate.disk_offload(transformer("llama"), tmp_path), [], []
    layer = model.model.layers[1].mlp.up_proj
    usual = layer._old_forward
    layer._old_forward = lambda x: seen.append(weakref.ref(layer.weight)) or usual(x)

    def metric(model, batch):
        values = cl.metrics.logit_diff(model, batch)
        held.append(values.requires_grad and seen[-1]() is not None)
        return values

    cl.rank_units(model, prompts(count=1), metric=metric, **QUIET)
    assert not any(held)
    assert metric(model, prompts()[0]).requires_grad
    assert held[-1]  # as it would without us


def test_an_offloaded_convolutional_network_gives_what_a_whole_one_gives(tmp_path):
    def build():
        torch.manual_seed(0)
        first = [nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()]
        return nn.Sequential(
            *first, nn.Conv2d(6, 4, 8), nn.ReLU(), nn.Flatten(), nn.Linear(4, 2)
        ).eval()

    regions = blobs(3, 60, 8)
    images, concepts = (
        9 * torch.stack(list(regions.values()), 1).float() - 3,
        cl.Concepts.from_masks(regions),
    )
    data = list(zip(images.split(20), build()(images).argmax(1).split(20), strict=True))

    def results(model):
        subnet = find(
            model, list(images.split(20)), loss=cases.loss, granularity="neuron", density=0.5
        )
        with subnet.only(model):
            kept = model(images).detach()
        assert_different(kept, model(images))
        found = cl.explain_neurons(model, data, concepts, site="2", top_fraction=0.1, **QUIET)
        options = {"explanations": found, "concept": "c0", "controls": 2}
        tested = cl.concept_test(model, data, concepts, **options, **QUIET)
        return [subnet.history, kept, found.to_frame()["iou"].to_numpy(), tested.to_frame()]

    offloaded = accelerate.disk_offload(
        build(), tmp_path, torch.device("cpu"), offload_buffers=True
    )
    assert_equal(results(offloaded), results(build()), "convolutions")


@pytest.mark.parametrize("store", [four_bits, by_blocks])
def test_a_lora_on_top_gives_what_it_gives_on_plain_weights(store, tmp_path):
    def with_lora(model):
        torch.manual_seed(0)
        targets = ["v_proj", "o_proj", "down_proj"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    if store is by_blocks:  # the adapters are offloaded too
        plain = with_lora(transformer("llama"))
        model = accelerate.cpu_offload(with_lora(transformer("llama")), torch.device("cpu"))
    else:
        model = store("llama", tmp_path)
        plain, model = with_lora(twin(model, "llama")), with_lora(model)
    for call in (on_activations.patching, on_activations.masks):
        assert_equal(call(model, list), call(plain, list), call.__name__, 2e-3)

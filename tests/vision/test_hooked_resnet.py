import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

import compolens as cl

from cases import noise, output, resnet
from checks import assert_different, assert_same, find, untouched

IMAGES = noise(2, 3, 64, 64)()


def hugging_face(kind):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 3}
    config = transformers.ResNetConfig(layer_type=kind, **sizes)
    return transformers.ResNetForImageClassification(config)


def from_timm(name):
    options = {"layers": (2, 1, 1, 1), "channels": (8, 8, 8, 8), "zero_init_last": False}
    return timm.create_model(name, num_classes=3, **options)


ORIGINALS = {
    "torchvision-basic": lambda: ResNet(BasicBlock, [2, 1, 1, 1], 3),
    "torchvision-bottleneck": lambda: ResNet(Bottleneck, [1, 1, 1, 1], 3, width_per_group=8),
    "timm-basic": lambda: from_timm("resnet18"),
    "timm-bottleneck": lambda: from_timm("resnet50"),
    "timm-deep-stem-se-blur": lambda: from_timm("seresnetaa50d"),
    "hf-basic": lambda: hugging_face("basic"),
    "hf-bottleneck": lambda: hugging_face("bottleneck"),
}


@pytest.fixture(params=ORIGINALS)
def original(request):
    torch.manual_seed(0)
    model = ORIGINALS[request.param]()
    model(IMAGES)  # moves the batch statistics
    return model.eval()


@pytest.mark.parametrize("training", [False, True])
def test_the_logits_are_the_originals_which_is_left_alone(original, training):
    original.train(training)
    calls = []
    next(original.children()).register_forward_hook(lambda *_: calls.append(1))
    with untouched(original):
        model = cl.HookedResNet(original)
        logits, _ = model.run_with_cache(IMAGES)
        logits.sum().backward()
    assert calls == []
    assert torch.equal(logits, output(original, IMAGES))
    assert {module.training for module in model.modules()} == {training}
    assert len(list(model.parameters())) == len(list(original.parameters()))


def test_no_cached_tensor_is_overwritten(original):
    model, copies = cl.HookedResNet(original), {}

    def keep(x, hook):
        copies[hook.name] = x.clone()

    with model.hooks([(lambda _: True, keep)]):
        _, cache = model.run_with_cache(IMAGES)
    assert list(cache) == list(copies)
    assert set(cache) == set(cl.sites(model))
    assert all(torch.equal(cache[name], copies[name]) for name in cache)
    total = cache["blocks.0.hook_branch"] + cache["blocks.0.hook_shortcut"]
    assert torch.equal(total, cache["blocks.0.hook_resid_sum"])
    assert torch.equal(total.relu(), cache["blocks.1.hook_resid_pre"])
    assert cache["blocks.0.hook_bn1"].min() < 0 == cache["blocks.0.hook_act1"].min()


def test_an_edit_at_any_hook_reaches_the_logits_and_nothing_before_it(original):
    model = cl.HookedResNet(original)
    whole, clean = model.run_with_cache(IMAGES)

    def in_place(x, hook):
        x.mul_(-3)

    for place, name in enumerate(clean):
        with model.hooks([(name, in_place)]):
            logits, cache = model.run_with_cache(IMAGES)
        assert not torch.equal(logits, whole), name
        assert all(torch.equal(cache[earlier], clean[earlier]) for earlier in list(clean)[:place])
        assert torch.equal(
            logits, model.run_with_hooks(IMAGES, fwd_hooks=[(name, lambda x, hook: -3 * x)])
        )


def test_patching_the_stream_carries_the_whole_image(original):
    model = cl.HookedResNet(original)
    expected, cache = model.run_with_cache(IMAGES)
    for name in ("stem.hook_out", "blocks.1.hook_resid_pre", "layer1", "hook_pooled"):
        patch = [(name, lambda _, hook: cache[hook.name])]
        assert torch.equal(model.run_with_hooks(-IMAGES, fwd_hooks=patch), expected)


def test_backward_hooks_see_and_change_autograds_gradients():
    original, seen = resnet(), {}
    model, inner = cl.HookedResNet(original), []
    original.layer2.register_forward_hook(lambda *call: inner.append(call[2]))
    (expected,) = torch.autograd.grad(original(IMAGES).sum(), inner)
    with model.hooks(bwd_hooks=[(lambda _: True, lambda g, hook: seen.update({hook.name: g}))]):
        model(IMAGES).sum().backward()
    assert set(seen) == set(cl.sites(model))
    assert_same(seen["blocks.1.hook_resid_post"], expected)
    model.zero_grad()
    with model.hooks(bwd_hooks=[("layer2", lambda g, hook: 0 * g)]):
        model(IMAGES).sum().backward()
    assert not model.stem.conv.weight.grad.any()


def test_a_channel_mask_silences_whole_channels():
    model = cl.HookedResNet(resnet())
    options = {"weights": "blocks.*.conv1.*", "granularity": "neuron", "density": 0.5}
    subnet = find(model, [IMAGES], loss=cl.losses.kl, **options)
    with subnet.only(model):
        logits, cache = model.run_with_cache(IMAGES)
    for name, mask in subnet.masks.items():
        alive = cache[name.replace("conv1.weight", "hook_conv1")].abs().amax((0, 2, 3)) > 0
        assert torch.equal(alive, mask[:, 0, 0, 0])
    assert_different(logits, model(IMAGES))


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_a_checkpoint_like_that_of_places365_loads(block, tmp_path):
    original = ResNet(block, [1, 2, 1, 1], 365).eval()
    state = {f"module.{k}": v for k, v in original.state_dict().items() if "num_batches" not in k}
    safetensors.torch.save_file(state, tmp_path / "places.safetensors")
    names = [f"place {index}" for index in range(365)]
    for source in ({"epoch": 90, "state_dict": state}, tmp_path / "places.safetensors"):
        with untouched(original):
            model = cl.HookedResNet.from_state_dict(source, class_names=names)
        assert torch.equal(model(IMAGES), original(IMAGES))
    assert model.class_names == names
    assert model.preprocess(Image.new("L", (300, 200))).shape == (3, 224, 224)


def test_what_is_no_standard_resnet_is_refused():
    class Scaled(ResNet):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(ValueError, match="standard ResNet"):
        cl.HookedResNet(Scaled(BasicBlock, [1, 1, 1, 1]))
    with pytest.raises(TypeError, match="from_pretrained"):
        cl.HookedResNet(torchvision.models.squeezenet1_1())
    with pytest.raises(TypeError, match="from_pretrained"):
        cl.HookedResNet("resnet18")
    with pytest.raises(ValueError, match="loads no pickle"):
        cl.HookedResNet.from_state_dict("resnet18_places365.pth.tar")
    with pytest.raises(ValueError, match="not the state dict"):
        cl.HookedResNet.from_state_dict({"weight": torch.eye(2)})
    with pytest.raises(ValueError, match="2 names, but there are 3"):
        cl.HookedResNet(resnet(), class_names=["a", "b"])


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_pretrained_resnet_has_its_librarys_logits_preprocessing_and_names(name):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(250, 333, 3), dtype="u1"))
    if name.startswith("timm"):
        theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)
    else:
        theirs = transformers.AutoModelForImageClassification.from_pretrained(name)
        pixels = transformers.AutoImageProcessor.from_pretrained(name)(image)["pixel_values"][0]
    with untouched(theirs):
        model = cl.HookedResNet.from_pretrained(name)
    assert torch.equal(model.preprocess(image), torch.as_tensor(pixels))
    assert_same(model(pixels[None]), output(theirs, pixels[None]))
    assert model.class_names[207] == "golden retriever"

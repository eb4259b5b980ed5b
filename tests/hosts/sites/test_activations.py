import pytest
import torch
from torch import nn

import compolens as cl

from cases import mlp, noise, resnet, tokens, transformer
from checks import assert_same, untouched


def read(model, data, sites, **options):
    return cl.read_activations(model, data, sites=sites, progress=False, **options)


def test_in_place_layers_do_not_overwrite_what_was_read():
    model, images = resnet(), noise(2, 3, 32, 32)()
    found = read(model, [images], ["bn1", "layer1.0.bn2"])
    stem = model.bn1(model.conv1(images))
    block, inputs = model.layer1[0], model.maxpool(stem.relu())
    assert_same(found["bn1"], stem)
    assert_same(
        found["layer1.0.bn2"], block.bn2(block.conv2(block.bn1(block.conv1(inputs)).relu()))
    )


def test_in_place_layers_do_not_overwrite_the_users_patch():
    model, patch = mlp(), noise(8, 12)()
    with cl.edited(model, sites="1", edit=lambda *_: patch):
        model(noise(8, 6)())
    assert torch.equal(patch, noise(8, 12)())


def test_left_padding_does_not_change_the_activations(language):
    model, ids = language.build(), tokens()
    padded = {
        "input_ids": nn.functional.pad(ids, (2, 0)),
        "attention_mask": nn.functional.pad(torch.ones_like(ids), (2, 0)),
    }
    site = language.site
    assert_same(read(model, [padded], site)[site][:, 2:], read(model, [ids], site)[site])


def test_batches_are_joined_in_the_order_of_the_data():
    model, examples = mlp(), noise(10, 6)()
    assert_same(read(model, examples, "0", batch_size=4)["0"], model[0](examples))


def test_a_site_that_matches_nothing_lists_the_nearest_names():
    with pytest.raises(ValueError, match=r"Nearest names: 'transformer\.h\.1\.mlp'"):
        read(transformer(), [tokens()], "transformer.h.1.mpl")


def test_a_site_that_never_fires_is_an_error():
    model = nn.Linear(6, 3)
    model.spare = nn.Linear(3, 3)
    with untouched(model), pytest.raises(ValueError, match="'spare' never fired"):
        read(model, [noise(8, 6)()], "spare")
    with pytest.raises(ValueError, match="never fired"), cl.edited(model, sites="spare", edit=max):
        model(noise(8, 6)())


def test_a_site_that_fires_twice_has_no_single_activation():
    layer = nn.Linear(6, 6)
    with pytest.raises(ValueError, match="ran 2 times"):
        read(nn.Sequential(layer, layer), [noise(8, 6)()], "0")


def test_an_edit_of_the_wrong_shape_is_an_error():
    model = mlp()
    block = cl.edited(model, sites="0", edit=lambda x, _: x.mean(0))
    with untouched(model), pytest.raises(ValueError, match=r"shape \(8, 12\)"), block:
        model(noise(8, 6)())

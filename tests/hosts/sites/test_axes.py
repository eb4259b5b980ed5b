"""Which axis holds a site's units, and which tokens are a ViT's patches."""

import pytest

import compolens as cl

from architectures import tiny
from cases import noise, tokens
from checks import assert_same

OPTIONS = {"length": 1, "held_out": 0, "progress": False, "top_fraction": 0.2}


def patches(leading):
    return lambda x: x[:, leading:].unflatten(1, (4, 4)).movedim(-1, 1)


@pytest.mark.parametrize(
    ("kind", "site", "as_maps"),
    [
        ("swin_tiny_patch4_window7_224", "layers.0", lambda x: x.movedim(-1, 1)),
        ("convnext_atto", "stages.0.blocks.0.mlp.fc1", lambda x: x),
        ("convnext_tiny", "stages.0.blocks.0.mlp.fc1", lambda x: x.movedim(-1, 1)),
        ("vit_base_patch16_reg4_gap_256", "blocks.0", patches(4)),
        ("vit_small_patch14_reg4_dinov2", "blocks.0", patches(5)),
        ("vit_small_patch14_reg4_dinov2", "patch_embed", None),
    ],
)
def test_a_site_is_explained_as_its_maps_are(kind, site, as_maps):
    model, images = tiny.vision_model(kind), noise(6, 3, 64, 64)()
    concepts = cl.Concepts.from_masks({f"c{n}": noise(6, 32, 32)(n) > 0.5 for n in range(3)})
    read = cl.read_activations(model, [images], sites=site)[site]
    maps = (as_maps or patches(0))(read)
    found = cl.explain_neurons(model, [images], concepts, site=site, **OPTIONS).to_frame()
    expected = cl.explain(maps, concepts, **OPTIONS).to_frame()
    assert found[["formula", "iou"]].equals(expected[["formula", "iou"]])


def test_a_site_with_a_row_for_each_token_works_in_every_instrument():
    model, site = tiny.language_model("opt"), "model.decoder.layers.0.activation_fn"
    ids = tokens(shape=(40, 7))
    read = cl.read_activations(model, [ids], sites=site)[site].view(40, 7, tiny.HIDDEN)
    assert_same(cl.read_codes(model, [ids], site=site, position=2), read[:, 2])

    concepts = cl.Concepts.from_masks({"even": ids % 2 == 0, "low": ids < 20})
    found = cl.explain_neurons(model, [ids], concepts, site=site, **OPTIONS).to_frame()
    assert found["iou"].equals(cl.explain(read.mT, concepts, **OPTIONS).to_frame()["iou"])

    scrubber = cl.fit_scrubber(model, [ids], labels=lambda b: b % 2, sites=site, progress=False)
    with scrubber.applied(model, positions=slice(None)):
        erased = cl.read_activations(model, [ids], sites=site)[site].view_as(read)
    assert_same(erased[ids % 2 == 0].mean(0), erased[ids % 2 == 1].mean(0))

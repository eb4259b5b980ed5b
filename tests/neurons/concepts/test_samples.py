"""`concepts[indices]`."""

import numpy as np
import pytest
import torch
from PIL import Image

import compolens as cl

from dense import blobs, mask_of


@pytest.mark.parametrize("index", [slice(5, None, 3), [7, 0, 7, -1], torch.arange(20) % 3 == 0])
def test_some_samples_have_their_own_masks(index):
    some = cl.Concepts.from_masks(masks := blobs(4, 20, 6))[index]
    assert all(torch.equal(mask_of(some, name), mask[index]) for name, mask in masks.items())
    assert list(some.to_frame()["positions"]) == [mask[index].sum() for mask in masks.values()]


def test_images_and_parses_follow(tmp_path):
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
        for n in range(3):
            Image.new("L", (8, 8), n).save(tmp_path / folder / f"{n}.png")

    def preprocess(image):
        return torch.tensor(np.array(image.resize((8, 8))) / 255).permute(2, 0, 1)

    folders = tmp_path / "images", tmp_path / "labels"
    concepts = cl.Concepts.from_folders(*folders, names=list("abc"), preprocess=preprocess)
    assert torch.equal(concepts[[2, 0]].images[0], concepts.images[2])
    with pytest.raises(ValueError, match=r"another order: 2\.png meets 0\.png"):
        concepts.select("a")[::-1] + concepts.select("b")
    parsed = cl.Concepts.from_parses(["a b", "c", "b b b"])[1:]
    assert [sentence.text for sentence, _ in parsed._source.parses] == ["c", "b b b"]


@pytest.mark.parametrize(
    ("index", "error"),
    [("c0", TypeError), (3, TypeError), ([20], IndexError), (slice(0), ValueError)],
)
def test_anything_else_is_refused(index, error):
    with pytest.raises(error):
        cl.Concepts.from_masks(blobs(2, 20, 6))[index]


def test_a_mask_of_numbers_is_not_taken_for_the_first_two_samples():
    with pytest.raises(TypeError, match="bools"):
        cl.Concepts.from_masks(blobs(2, 20, 6))[torch.arange(20, dtype=torch.uint8) % 2]

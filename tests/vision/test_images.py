import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torchvision import transforms as T

from compolens.vision.images import Framing, Preprocess

TENSOR = [T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]
TRANSFORMS = {
    "crop": T.Compose([T.Resize(80), T.CenterCrop(64), *TENSOR]),
    "squash": T.Compose([T.Resize((48, 64), T.InterpolationMode.BICUBIC), *TENSOR]),
    "corner": T.Compose([T.Resize(90), T.Lambda(lambda i: i.crop((3, 5, 67, 69))), *TENSOR]),
    "mirror": T.Compose([T.Resize((64, 64)), T.RandomHorizontalFlip(1), *TENSOR]),
    "processor": transformers.ConvNextImageProcessor(size={"shortest_edge": 64}, crop_pct=0.8),
}


@pytest.mark.parametrize("size", [(480, 640), (333, 100), (40, 50)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_mask_lands_where_its_picture_does(name, size):
    coarse = np.random.default_rng(0).integers(2, size=(7, 7), dtype=np.uint8)
    mask = np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.NEAREST))
    preprocess = Preprocess(TRANSFORMS[name])
    picture = preprocess(Image.fromarray(255 * mask))[0]
    framed = Framing(preprocess, tuple(picture.shape))(mask)
    sure = picture.abs() > 0.6 * picture.max()  # away from the blurred edges
    assert sure.float().mean() > 0.85
    assert (framed == (picture > 0).numpy())[sure].all()


def test_a_transform_that_keeps_the_frame_keeps_the_mask():
    labels = np.arange(112 * 112).reshape(112, 112)
    framing = Framing(Preprocess(T.Compose([T.Resize((224, 224)), *TENSOR])), None)
    assert np.array_equal(framing(labels, (224, 224)), labels)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.RandomResizedCrop(64), *TENSOR], "must not be random"),
        ([T.Resize((64, 64)), T.RandomHorizontalFlip(), *TENSOR], "must not be random"),
        ([T.Resize(64), *TENSOR], "one size"),
        ([T.Resize((64, 64)), T.Pad(6), *TENSOR], "more than resize"),
        ([T.Resize((64, 64)), T.RandomRotation((90, 90)), *TENSOR], "more than resize"),
        ([T.Resize((64, 64))], "ToTensor"),
    ],
)
def test_a_transform_that_masks_cannot_follow_is_refused(steps, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Framing(Preprocess(T.Compose(steps)), 8)(np.zeros((100, 100), int))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "CMYK", "I;16"])
def test_every_kind_of_image_gives_the_same_pixels(mode):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = (
        Image.fromarray(grey * np.uint16(257))
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    assert torch.equal(Preprocess(T.PILToTensor())(image), torch.tensor(grey).expand(3, 16, 16))

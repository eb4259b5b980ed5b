import colorsys
import math

import numpy as np
import pytest
import torch
from matplotlib.path import Path

from compolens.tasks import sprites


def sample(support, count=3000):
    return sprites.sample(support, count, torch.Generator().manual_seed(0))


def test_a_sprite_is_the_regular_polygon_of_its_area_and_hue():
    latents, centres = sample("random", 24)[:, 0], (np.arange(128) + 0.5) / 128
    pixels = np.stack(np.meshgrid(centres, centres[::-1]), -1).reshape(-1, 2)
    images = sprites.render(latents, 128, alpha=True)
    for (x, y, shape, scale, hue), image in zip(latents.tolist(), images, strict=True):
        sides, turn = [(3, 1 / 4), (4, 1 / 8), (200, 0)][int(shape)]
        radius = scale / math.sqrt(sides / 2 * math.sin(math.tau / sides))
        angles = math.tau * (np.arange(sides) / sides + turn)
        corners = np.stack([x + radius * np.cos(angles), y + radius * np.sin(angles)], 1)
        assert (Path(corners).contains_points(pixels) != image[3].numpy().ravel()).sum() <= 1
        assert image[:3].amax((1, 2)).tolist() == pytest.approx(
            colorsys.hsv_to_rgb(hue, 1, 1), abs=1e-5
        )


def test_the_compositions_on_one_pixel():
    front, back = torch.tensor([[[1, 0, 0, 1], [0, 0, 0, 0]], [[0, 1, 0, 1]] * 2])[
        ..., None, None
    ].float()
    seen = 1 / (1 + math.exp(-1))
    expected = {
        "addition": [1, 1, 0, 0, 1, 0],
        "occlusion": [1, 0, 0, 0, 1, 0],
        "sigmoid": [seen, 1 - seen, 0, 0, 0.5, 0],
        "alpha": [1, 0, 0, 0, 1, 0],
    }
    for name, compose in sprites.COMPOSITIONS.items():
        channels = 3 + (name == "alpha")
        found = compose(front[:, :channels], back[:, :channels]).flatten().tolist()
        assert found == pytest.approx(expected[name])


def test_the_supports_are_thin_where_they_should_be():
    for name, fixed in {
        "orthogonal": [2, 1],
        "gaussian": [2, 1],
        "broad orthogonal": [2, 2],
    }.items():
        counts = [own.unique(dim=0, return_counts=True)[1] for own in sample(name).unbind(1)]
        assert [int((own > 500).sum()) for own in counts] == fixed
        assert sum(own[own > 500].sum() for own in counts) == 3000
    for width in (0.2, 0.1, 0.05):
        apart = sample(f"diagonal {width}")[:, :, 0].diff().abs().max() / 0.8
        assert apart == pytest.approx(width * math.sqrt(2), rel=0.01)

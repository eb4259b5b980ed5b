"""Input images tell a video from a class, where the activations cannot."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


def explained(images, classes, **options):
    model = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    concepts = cl.Concepts.from_masks({str(n): classes == n for n in classes.unique().tolist()})
    options |= {"site": "3", "top_fraction": 0.1, "length": 1, "progress": False}
    found = cl.explain_neurons(model, images, concepts, **options)
    return found.settings["groups"], int((found.to_frame()["q_value"] <= 0.05).sum())


def videos(speed, noise):
    """Twelve scenes of 30 frames, in any order. Each has its own class and tint."""
    torch.manual_seed(0)
    scenes = F.interpolate(torch.randn(12, 3, 4, 8), (64, 128), mode="bicubic")
    scenes += torch.randn(12, 3, 1, 1)
    frames = torch.stack([scenes[..., int(speed * t) :][..., :64] for t in range(30)], 1)
    order = torch.randperm(360)
    return frames.flatten(0, 1)[order] + noise * torch.randn(360, 3, 64, 64), order // 30


@pytest.mark.parametrize("speed", [0, 0.5, 1.5])
def test_a_video_that_has_a_class_to_itself_is_one_group(speed):
    assert explained(*videos(speed, 0.05)) == (12, 0)
    groups, passed = explained(*videos(speed, 0.05), groups=range(360))
    assert (groups, passed > 10) == (360, True)


def test_a_pattern_in_noise_is_a_class():
    torch.manual_seed(0)
    classes = torch.randint(12, (360,))
    patterns = torch.randn(12, 3, 64, 64) + torch.randn(12, 3, 1, 1)
    groups, passed = explained(patterns[classes] + 0.5 * torch.randn(360, 3, 64, 64), classes)
    assert (groups > 300, passed > 10) == (True, True)


def test_sprites_at_all_places_are_no_video():
    torch.manual_seed(0)
    colours, (x, y, size) = torch.randint(3, (2000,)), torch.rand(3, 2000, 1, 1)
    grid = torch.linspace(-0.5, 1.5, 32)
    inside = (grid - x).square() + (grid[:, None] - y).square() < (0.25 + 0.2 * size) ** 2
    groups, passed = explained(inside[:, None] * torch.eye(3)[colours, :, None, None], colours)
    assert (groups > 500, passed > 10) == (True, True)

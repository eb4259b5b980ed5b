"""The pages on concepts, neurons and token labels."""

import json
import random
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from docs.pages.shared import lens, treebank


def coco(count=120):
    """A ResNet, and grey pictures with a square of one concept each."""
    images, outlines, names = [], [], ["water", "river", "sky blue"]
    Path("coco/val2017").mkdir(parents=True)
    for index in range(count):
        picture, corner = Image.new("RGB", (32, 32), "grey"), index % 16
        low, high = corner, corner + 12
        picture.paste(("navy", "green", "cyan")[index % 3], (low, low, high, high))
        grain = Image.frombytes("RGB", (32, 32), random.Random(index).randbytes(32 * 32 * 3))
        Image.blend(picture, grain, 0.1).save(f"coco/val2017/{index}.png")  # or all peaks would tie
        images.append({"id": index, "file_name": f"{index}.png", "height": 32, "width": 32})
        square = [low, low, high, low, high, high, low, high]
        outlines.append({"image_id": index, "category_id": index % 3, "segmentation": [square]})
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    contents = {"images": images, "annotations": outlines, "categories": categories}
    Path("coco/instances_val2017.json").write_text(json.dumps(contents))

    model = nn.Sequential()
    model.add_module("layer4", nn.Conv2d(3, 90, 4, 4))
    model.layer4.weight.data.abs_()  # so that each channel peaks on the brightest squares
    model.add_module("fc", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(90, 210)))
    model.preprocess = lambda picture: to_tensor(picture.resize((32, 32)))
    return model


def concepts():
    made = yield {"model": coco()}
    assert len(made["found"]) == 90


def hooked_resnet():
    made = yield {"picture": Image.radial_gradient("L")}
    assert not torch.allclose(made["logits"], made["without"])


def checking_units():
    model, labels = coco(count := 120), Path("labels")
    Path("coco/val2017").rename("images")
    labels.mkdir()
    for index in range(count):
        label, low = Image.new("L", (32, 32)), index % 16
        label.paste(index % 3 + 1, (low, low, low + 12, low + 12))
        label.save(labels / f"{index}.png")
    model.layer4.weight.data[0] = torch.tensor([-1.0, -1, 1])[:, None, None]  # a detector of navy
    made = yield {"model": model}
    assert str(made["found"].formula(83)) in Path("units.html").read_text()
    assert made["test"].settings["units"] == list(made["water"].units()["neuron"])


def neurons():
    yield {}


def syntax_labels():
    treebank("en_ewt-ud-dev.conllu")
    made = yield {"model": lens()}
    assert made["before_the_verb"](made["sentences"][2]) == [True, True, False]

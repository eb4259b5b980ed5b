"""Concepts from folders, and what can be made of concepts: colours, selections, whole samples."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import compolens as cl

from dense import assert_same_results, explain, mask_of, randn, random_masks

NAMES = ["road", "sky", "big tree"]
TABLE = np.array([(200, 30, 30), (30, 60, 220), (40, 160, 60)], np.uint8)
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(48, transforms.InterpolationMode.NEAREST_EXACT),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
    ]
)
SIZES = [(48, 64), (96, 48), (48, 48)]
MAPS = [
    np.random.default_rng(n)
    .integers(3, size=(h // 8, w // 8), dtype=np.uint8)
    .repeat(8, 0)
    .repeat(8, 1)
    for n, (h, w) in enumerate(SIZES)
]


def palette(labels, colors=TABLE):
    image = Image.fromarray(labels).convert("P")
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


def folders(root, draw=Image.fromarray, suffix=""):
    """Each image shows its classes in their colours, so the model's input is the oracle."""
    for name in ("images", "labels"):
        (root / name).mkdir()
    for index, labels in enumerate(MAPS):
        Image.fromarray(TABLE[labels]).save(root / "images" / f"{index}.bmp")
        draw(labels).save(root / "labels" / f"{index}{suffix}.png")
    return root / "images", root / "labels"


def read(images, labels, **options):
    options = {"names": NAMES, "preprocess": PREPROCESS, "size": 32, "progress": False} | options
    return cl.Concepts.from_folders(images, labels, **options)


def assert_masks_match_the_input(concepts, names=NAMES, images=None):
    seen = (255 * torch.stack(list(images or concepts.images))).round().movedim(1, -1)
    for name, color in zip(names, TABLE, strict=True):
        assert torch.equal(mask_of(concepts, name), (seen == torch.tensor(color)).all(-1))


def colored(labels):
    return Image.fromarray(TABLE[labels])


@pytest.mark.parametrize(
    ("draw", "options"),
    [
        (Image.fromarray, {}),
        (palette, {}),
        (lambda m: palette(m, [[0] * 3, [100] * 3, [200] * 3]), {}),
        (lambda m: Image.fromarray(m).convert("RGBA"), {}),
        (lambda m: Image.fromarray(m[::2, ::2].copy()), {}),
        (
            lambda m: Image.fromarray(m.astype(np.uint16) * 300),
            {"names": dict(zip((0, 300, 600), NAMES, strict=True))},
        ),
        (colored, {"color_table": TABLE}),
        (colored, {"names": dict(zip(map(tuple, TABLE.tolist()), NAMES, strict=True))}),
        (lambda m: colored(m).quantize(3), {"color_table": dict(zip(NAMES, TABLE, strict=True))}),
    ],
)
def test_each_kind_of_label_gets_the_models_crop(tmp_path, draw, options):
    assert_masks_match_the_input(read(*folders(tmp_path, draw), **options))


@pytest.mark.parametrize(
    "text",
    [
        "200 30 30\troad\n30 60 220\t\tsky\n40 160 60 big tree\n",
        "\ufeffKey\r\nName; R;G;B\r\nroad;200;30;30\r\n\r\nsky;30;60;220\r\nbig tree;40;160;60",
    ],
)
def test_a_color_table_may_be_a_file(tmp_path, text):
    (tmp_path / "table.txt").write_bytes(text.encode())
    options = {"names": None, "color_table": tmp_path / "table.txt", "label_suffix": "_L"}
    assert_masks_match_the_input(read(*folders(tmp_path, colored, "_L"), **options))


def test_stray_files_letter_case_and_one_shared_folder_change_nothing(tmp_path):
    images, labels = folders(tmp_path)
    (images / "._0.bmp").write_bytes(b"x")
    (images / "Thumbs.db").write_bytes(b"x")
    (images / "1.bmp").rename(images / "1.BMP")
    assert_masks_match_the_input(read(images, labels.rename(images / "labels")))
    for file in list((images / "labels").iterdir()):
        file.rename(images / file.name)
    assert_masks_match_the_input(read(images, images))


def test_a_photograph_is_turned_as_its_label_is(tmp_path):
    images, labels = folders(tmp_path)
    exif = Image.Exif()
    exif[274] = 6
    (images / "0.bmp").unlink()
    colored(MAPS[0]).rotate(90, expand=True).save(images / "0.png", exif=exif)
    concepts = read(images, labels).with_colors(progress=False)
    assert_masks_match_the_input(concepts)
    assert_masks_match_the_input(concepts, ["color:red", "color:blue", "color:green"])


def test_what_cannot_be_paired_or_named_is_refused_by_name(tmp_path):
    images, labels = folders(tmp_path, colored, "_L")
    with pytest.raises(ValueError, match=r"0_L\.png holds colours.*color_table"):
        read(images, labels, label_suffix="_l")
    options = {"label_suffix": "_L", "names": NAMES[:2], "color_table": TABLE[:2]}
    with pytest.raises(ValueError, match=r"ignore=\(40, 160, 60\)"):
        read(images, labels, **options)
    assert read(images, labels, **options, ignore=[(40, 160, 60), "sky"]).names == ["road"]
    colored(MAPS[0]).save(labels / "2_L.png")
    with pytest.raises(ValueError, match=r"2_L\.png has height and width \(48, 64\)"):
        read(images, labels, **options)
    (labels / "2_L.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"1 of 3 images have no label.*'2\.bmp'"):
        read(images, labels, **options)


def test_a_grey_palette_that_could_mean_two_things_is_refused(tmp_path):
    paths = folders(tmp_path, lambda m: palette(m, [[0] * 3, [2] * 3, [3] * 3]))
    with pytest.raises(ValueError, match="palette of greys"):
        read(*paths, names=[*NAMES, "car"])


def test_lists_of_arrays_and_of_pil_images_agree_or_the_call_asks():
    inputs = [PREPROCESS(colored(labels)) for labels in MAPS]
    for maps in (MAPS, list(map(Image.fromarray, MAPS))):
        concepts = cl.Concepts.from_label_maps(maps, NAMES, preprocess=PREPROCESS, size=32)
        assert_masks_match_the_input(concepts, images=inputs)
        with pytest.raises(ValueError, match=r"differ in shape.*preprocess="):
            cl.Concepts.from_label_maps(maps, NAMES)
    arrays = [MAPS[0]] * 6
    with pytest.raises(ValueError, match="layered=False"):
        cl.Concepts.from_label_maps(arrays, NAMES)
    assert cl.Concepts.from_label_maps(arrays, NAMES, layered=True).shape == (48, 64)
    as_images = cl.Concepts.from_label_maps(list(map(Image.fromarray, arrays)), NAMES)
    as_arrays = cl.Concepts.from_label_maps(arrays, NAMES, layered=False)
    assert torch.equal(mask_of(as_arrays, "sky"), mask_of(as_images, "sky"))


def test_paths_and_pil_images_are_data_and_get_the_crop_of_the_masks(tmp_path):
    concepts, model = read(*folders(tmp_path)), torch.nn.Sequential(torch.nn.Identity())
    files = concepts.images.files
    options = {"site": "0", "threshold": 0.5, "held_out": 0, "progress": False}
    for data in (concepts.images, files, list(map(str, files)), list(map(Image.open, files))):
        table = cl.explain_neurons(model, data, concepts, **options).to_frame()
        assert (list(table["formula"]), set(table["iou"])) == (["road", '"big tree"', "sky"], {1})
    with pytest.raises(ValueError, match="another order"):
        cl.explain_neurons(model, files[::-1], concepts, **options)
    squash = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    with pytest.raises(ValueError, match="crops the images otherwise"):
        cl.explain_neurons(model, files, concepts, preprocess=squash, **options)
    by_hand = cl.Concepts.from_label_maps(
        [Image.fromarray(m).resize((32, 32), 0) for m in MAPS], NAMES
    )
    with pytest.raises(ValueError, match="Pass preprocess="):
        cl.explain_neurons(model, files, by_hand, **options)
    with pytest.raises(ValueError, match="would be out of place"):
        cl.explain_neurons(model, files, by_hand, preprocess=PREPROCESS, **options)


def test_the_basic_colours_get_their_names():
    names = "black grey white brown pink red orange yellow green blue purple"
    others = {"navy": "blue", "skyblue": "blue", "olive": "green", "gold": "yellow", "tan": "brown"}
    wanted = {name: name for name in names.split()} | others | {"brown": "red", "sienna": "brown"}
    images = [Image.new("RGB", (4, 4), color) for color in wanted]
    plain = cl.Concepts.from_masks({"all": torch.ones(len(images), 2, 2)})
    concepts = plain.with_colors(images=images)
    for index, name in enumerate(wanted.values()):
        assert mask_of(concepts, f"color:{name}")[index].all()
    with pytest.raises(ValueError, match="normalized"):
        plain.with_colors(images=randn(len(images), 3, 4, 4))


def test_a_selection_is_the_concepts_built_from_those_masks_alone():
    masks = dict(
        zip(["pos:A", "tok:b", "pos:C", "feat:d"], random_masks(4, (60, 9)).values(), strict=True)
    )
    chosen = cl.Concepts.from_masks(masks).select("feat:*", "pos:*", "!pos:C")
    alone, units = {name: masks[name] for name in ("pos:A", "feat:d")}, randn(60, 3, 9)
    assert chosen.names == list(alone)
    assert_same_results(*(explain(units, given, threshold=0) for given in (chosen, alone)))
    with pytest.raises(ValueError, match=r"Nearest names: 'pos:A'.*concepts\.names"):
        chosen.select("poss:*")


@pytest.mark.parametrize("share", [0, 0.25])
def test_a_whole_sample_has_what_covers_enough_of_it(share):
    masks = random_masks(3, (40, 2, 4), density=0.2)
    pooled = cl.Concepts.from_masks(masks).pooled(min_share=share)
    for name, mask in masks.items():
        assert torch.equal(mask_of(pooled, name), mask.float().mean((1, 2)) > share)

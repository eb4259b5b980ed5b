"""Concepts from COCO and Broden folders."""

import json

import numpy as np
import pycocotools.coco
import pycocotools.mask
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as T

import compolens as cl

from dense import mask_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WHOLE = T.Compose([T.Resize((20, 30)), T.ToTensor()])
CROWD = np.random.default_rng(0).random((20, 30)) < 0.4


def coco(folder, **options):
    return cl.Concepts.from_coco(folder / "instances.json", **{"preprocess": WHOLE} | options)


def write_coco(folder, change=lambda content: None):
    (folder / "images").mkdir(exist_ok=True)
    for name, mode in (("a.png", "L"), ("b.png", "RGBA"), ("c.png", "P")):
        Image.new(mode, (30, 20)).save(folder / "images" / name)
    text = pycocotools.mask.encode(np.asfortranarray(CROWD.astype(np.uint8)))["counts"].decode()
    shapes = [
        (9, 5, [[2, 2, 12, 2, 12, 8, 2, 8], [1, 1, 2, 2]]),
        (9, 5, [[20, 10, 30, 10, 30, 20, 20, 20]]),
        (9, 70, {"size": [20, 30], "counts": [20, 40, 540]}),
        (3, 70, {"size": [20, 30], "counts": text}),
    ]
    content = {
        "images": [
            {"id": id_, "file_name": f"{name}.png", "height": 20, "width": 30}
            for id_, name in ((9, "a"), (4, "b"), (3, "c"))
        ],
        "categories": [
            {"id": 70, "name": "hot dog", "supercategory": "thing"},
            {"id": 5, "name": "cat", "supercategory": "thing"},
        ],
        "annotations": [{"image_id": i, "category_id": c, "segmentation": s} for i, c, s in shapes],
    }
    change(content)
    (folder / "instances.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return folder


def test_coco_polygons_and_both_kinds_of_run_lengths(tmp_path):
    concepts = coco(write_coco(tmp_path), size=(20, 30), supercategories=True)
    cat, dog = np.zeros((2, 3, 20, 30), bool)
    cat[0, 2:8, 2:12] = cat[0, 10:, 20:] = dog[0, :, 1:3] = True
    dog[2] = CROWD
    for name, expected in (("cat", cat), ("hot dog", dog), ("super:thing", cat | dog)):
        assert np.array_equal(mask_of(concepts, name), expected)
    assert [tuple(image.shape) for image in concepts.images] == [(3, 20, 30)] * 3


def test_coco_masks_are_cropped_with_the_images(tmp_path):
    concepts = coco(
        write_coco(tmp_path), preprocess=T.Compose([T.CenterCrop(16), T.ToTensor()]), size=16
    )
    assert np.array_equal(mask_of(concepts, "hot dog")[2], CROWD[2:18, 7:23])


def test_coco_panoptic(tmp_path):
    segments = [{"id": 70_000, "category_id": 5}, {"id": 3, "category_id": 70, "area": 0}]
    annotation = {"image_id": 4, "file_name": "b.png", "segments_info": segments}
    write_coco(tmp_path, lambda content: content.update(annotations=[annotation]))
    with pytest.raises(FileNotFoundError, match="masks="):
        coco(tmp_path)
    (tmp_path / "instances").mkdir()
    colors = np.uint8(CROWD[..., None] * [112, 17, 1])
    for right in (image := Image.fromarray(colors), image.quantize(2)):
        right.save(tmp_path / "instances/b.png")
        assert np.array_equal(mask_of(coco(tmp_path, size=(20, 30)), "cat")[1], CROWD)
    for wrong in (image.convert("L"), image.convert("P"), Image.fromarray(colors[..., ::-1])):
        wrong.save(tmp_path / "instances/b.png")
        with pytest.raises(ValueError, match=r"b\.png has no pixel of the segments 70000"):
            coco(tmp_path)
    image.putalpha(Image.fromarray(np.tri(20, 30, dtype=bool)))
    image.save(tmp_path / "instances/b.png")
    with pytest.raises(ValueError, match="fully transparent"):
        coco(tmp_path)
    del segments[0], segments[0]["area"]
    write_coco(tmp_path, lambda content: content.update(annotations=[annotation]))
    Image.fromarray(np.uint8(3 * CROWD)).save(tmp_path / "instances/b.png")  # grey: the id itself
    assert np.array_equal(mask_of(coco(tmp_path, size=(20, 30)), "hot dog")[1], CROWD)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("images", {"file_name": "gone.png"}, "missing from .*'gone.png'"),
        ("images", {"width": 60}, "was annotated at"),
        ("images", {"id": 9}, "same id"),
        ("categories", {"name": "hot dog"}, "Duplicate concept names"),
        ("categories", {"name": None}, r"categories\[1\] \(id 5\): 'name' is null"),
        ("images", {"height": "tall"}, r"images\[2\] \(id 3\): 'height' is 'tall'"),
        ("annotations", {"segmentation": [[0, 0, None, 0, 5, 5]]}, r"\[3\] of image 3: .* None"),
        ("annotations", {"segmentation": [[0, 0, "1,5", 0, 5, 5]]}, r"\[3\] of image 3: .*'1,5'"),
        ("annotations", {"segmentation": [], "bbox": [1, 1, None, 4]}, r"\[3\].*as absent"),
        ("annotations", {"segmentation": None, "bbox": None}, r"\[3\].*as absent"),
        ("annotations", {"segmentation": [[1, 1, 4, 4]], "bbox": [1, 1, 4, 4]}, "as absent"),
        ("annotations", {"image_id": 1}, "image 1, which is missing"),
        ("annotations", {"category_id": 1}, "category 1"),
        ("annotations", {"segmentation": {"size": [20, 30], "counts": "53"}}, "damaged"),
        ("annotations", {"segmentation": {"size": [30, 20], "counts": [600]}}, "another size"),
        ("annotations", {"segmentation": [], "bbox": [1, 1, 4, 4]}, "would count as absent"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "damaged"),
        ("annotations", {"segmentation": [[0, 0, 1.01, 0, 0.5, 0.9]]}, "between 0 and 1"),
        ("annotations", {"segmentation": [[0, 0, 1, 0, 1, 1]], "area": 300}, "far smaller"),
        ("annotations", {"segmentation": [[0, 0, 6, 0, 6, 4]], "bbox": [0, 0, 30, 20]}, "smaller"),
    ],
)
def test_a_faulty_coco_file_names_its_fault(tmp_path, kind, change, message):
    write_coco(tmp_path, lambda content: content[kind][-1].update(change))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        coco(tmp_path)


def test_real_coco_masks_are_those_of_pycocotools(shared_data):
    file = shared_data / "coco_sample" / "instances.json"
    frame = T.Compose([T.Resize(256, T.InterpolationMode.BILINEAR), T.CenterCrop(224)])
    concepts = cl.Concepts.from_coco(file, preprocess=T.Compose([frame, T.ToTensor()]), size=224)
    theirs, ours = pycocotools.coco.COCO(file), mask_of(concepts, "person")
    shared = either = 0
    for image, mask in zip(theirs.dataset["images"], ours, strict=True):
        people = theirs.loadAnns(theirs.getAnnIds(image["id"], theirs.getCatIds("person")))
        if people:
            whole = np.max([theirs.annToMask(person) for person in people], 0)
            expected = np.asarray(frame(Image.fromarray(255 * whole))) > 127
            shared += (expected & mask.numpy()).sum()
            either += (expected | mask.numpy()).sum()
        else:
            assert not mask.any()
    assert shared / either > 0.99


def test_real_panoptic_files_equal_their_run_lengths(shared_data):
    folder = shared_data / "coco_sample" / "panoptic"
    from_png, from_text = (
        cl.Concepts.from_coco(folder / name, preprocess=WHOLE, size=100)
        for name in ("panoptic.json", "segments_rle.json")
    )
    assert from_png.to_frame()["positions"].sum() > 18_000
    assert all(torch.equal(mask_of(from_png, n), mask_of(from_text, n)) for n in from_png.names)


INDEX = """image,split,ih,iw,sh,sw,color,object,part,material,scene,texture
a/1.jpg,train,8,8,4,4,a/color.png,a/object.png,a/part_1.png;a/part_2.png,,300,
b/2.jpg,val,8,8,4,4,b/color.png,,,,0,7;9
"""
LABELS = {
    1: "red-c",
    2: "wall",
    7: "dotted",
    9: "striped",
    260: "door",
    300: "street-s",
    5: "unused",
}
MAPS = dict(
    zip(
        ["a/color", "a/object", "a/part_1", "a/part_2", "b/color"],
        [
            np.random.default_rng(i).choice(c, (4, 4))
            for i, c in enumerate([[0, 1], [0, 2, 260], [0, 260], [0, 2], [0, 1]])
        ],
        strict=True,
    )
)


def write_broden(folder, index=INDEX):
    for name in ("a/1.jpg", "b/2.jpg"):
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / "images" / name)
    for name, labels in MAPS.items():
        pixels = np.stack([labels % 256, labels // 256, 0 * labels], -1).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{name}.png")
    rows = [f"{number},{name},object(1);part(1),1,1.0," for number, name in LABELS.items()]
    (folder / "label.csv").write_text(
        "\n".join(["number,name,category,frequency,coverage,syns", *rows])
    )
    (folder / "index.csv").write_bytes(index.encode())
    return folder


@pytest.mark.parametrize(
    "index",
    [
        INDEX,
        "\ufeff" + INDEX.replace("\n", "\r\n\r\n"),
        "Broden, 224\n\n" + INDEX.replace(",", "\t").replace("image", " Image"),
        INDEX.replace(",", '";"').replace("\n", '"\n"').replace("image", '"image')[:-1],
        INDEX.replace("300,", "300.0") + ",,,,,,,,,,,\n",
    ],
)
def test_broden_layers_whole_image_labels_and_a_label_in_two_categories(tmp_path, index):
    concepts = cl.Concepts.from_broden(write_broden(tmp_path, index))
    first = np.stack([MAPS[name] for name in list(MAPS)[:4]] + [np.full((4, 4), 300)])
    second = np.stack([MAPS["b/color"], np.full((4, 4), 7), np.full((4, 4), 9)])
    assert concepts.names == ["red-c", "wall", "dotted", "striped", "door", "street-s"]
    for number, name in list(LABELS.items())[:-1]:
        expected = [(layers == number).any(0) for layers in (first, second)]
        assert np.array_equal(mask_of(concepts, name), expected)


def test_broden_can_be_narrowed_and_cropped(tmp_path):
    crop = T.Compose([T.CenterCrop(4), T.ToTensor()])
    options = {"categories": ["color", "scene"], "prefix": "a/", "preprocess": crop}
    concepts = cl.Concepts.from_broden(write_broden(tmp_path), **options)
    assert (concepts.names, len(concepts.images)) == (["red-c", "street-s"], 1)
    assert np.array_equal(mask_of(concepts, "red-c")[0], MAPS["a/color"][1:3, 1:3])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b/2.jpg", "b/3.jpg", "images that are missing"),
        ("b/color", "b/gone", "line 3: 'b/gone.png'"),
        ("7;9", "7;8", "line 3: label 8 is not in label.csv"),
        ("8,8,4,4,b", "8,8,5,4,b", "sh and sw say"),
        ("7;9", "7,9", "line 3: 13 cells"),
        ("image,", "file,", "no header"),
    ],
)
def test_a_faulty_broden_folder_names_its_fault(tmp_path, old, new, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        cl.Concepts.from_broden(write_broden(tmp_path, INDEX.replace(old, new)))


def test_what_exporters_add_to_a_coco_file_is_skipped_and_counted(tmp_path):
    def export(content):
        content["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"})
        content["annotations"].append({"image_id": 4, "category_id": 5, "bbox": [3, 3, 0, 0]})
        for image in content["images"]:
            image.update(height="20", width=30.0)

    clean = coco(write_coco(tmp_path))
    with pytest.warns(UserWarning, match="skipped 1 of") as caught:
        exported = coco(write_coco(tmp_path, export))
    assert [warning.filename for warning in caught] == [__file__]
    assert exported.names == clean.names
    assert all(np.array_equal(mask_of(exported, n), mask_of(clean, n)) for n in clean.names)


@pytest.mark.parametrize("code", range(1, 9))
@pytest.mark.parametrize("way", ["displayed", "stored"])
def test_a_photograph_with_an_exif_orientation_meets_its_mask(tmp_path, code, way):
    exif, pixels = Image.Exif(), np.zeros((20, 30), np.uint8)
    exif[0x0112], pixels[2:8, 2:12] = code, 255
    (tmp_path / "images").mkdir()
    Image.fromarray(pixels).save(file := tmp_path / "images/a.jpg", exif=exif, quality=100)
    with Image.open(file) as image:
        seen = np.asarray(ImageOps.exif_transpose(image) if way == "displayed" else image) > 127
    shape = pycocotools.mask.encode(np.asfortranarray(seen.astype(np.uint8)))
    shape["counts"] = shape["counts"].decode()
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": len(seen), "width": len(seen.T)}],
        "categories": [{"id": 1, "name": "bright"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": shape}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    options = {"preprocess": T.Compose([T.CenterCrop(20), T.ToTensor()]), "size": 20}
    if code in (2, 3, 4):  # the size does not show these
        with pytest.raises(ValueError, match="EXIF"):
            coco(tmp_path, **options)
        options["orientation"] = way
    concepts = coco(tmp_path, **options)
    assert np.array_equal(mask_of(concepts, "bright")[0], concepts.images[0][0] > 0.5)

"""Labels as datasets ship them: their file names, class tables, depths and orientations."""

import json
import struct
import zlib

import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import compolens as cl
from compolens.neurons.concepts.files.class_tables import read_classes
from compolens.neurons.concepts.files.label_images import Classes
from compolens.neurons.concepts.files.pairing import paired
from compolens.vision.depth import rgb
from compolens.vision.images import opened, read_label_image

from dense import mask_of

pytestmark = pytest.mark.filterwarnings("error")


def pairs(root, image, *labels, parts=("1", "2", "10", "11"), suffix="", stems=None):
    for folder, patterns in (("a", [image]), ("b", labels)):
        (root / folder).mkdir(exist_ok=True)
        for name in (pattern.format(part) for pattern in patterns for part in parts):
            (root / folder / f"{name}.png").touch()
    return {a.stem: b.stem for a, b in paired(root / "a", root / "b", suffix, stems).items()}


@pytest.mark.parametrize("parts", [("7",), ("1", "2", "10", "11"), ("ulm_0_19", "jena_0_19")])
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}_leftImg8bit", "{}_gtFine_labelIds"),
        ("img_{}", "Mask_{}"),
        ("{}_training", "{}_manual1"),
        ("{}", "{}_L"),
        ("case_{}_0000", "case_{}"),
        ("{}-rgb", "seg-{}"),
    ],
)
def test_names_pair_around_their_common_part(tmp_path, image, label, parts):
    expected = {image.format(part): label.format(part) for part in parts}
    assert pairs(tmp_path, image, label, parts=parts) == expected


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("cat_{}", "dog_{}"),
        ("poodle_{}", "labrador_{}"),
        ("cam1_{}", "cam2_mask_{}"),
        ("left_{}", "right_mask_{}"),
        ("train_img_{}", "val_mask_{}"),
        ("val_img_{}", "trainval_mask_{}"),
        ("{}_19_left", "{}_20_gt"),
    ],
)
def test_names_of_other_images_pair_only_when_asked(tmp_path, image, label):
    with pytest.raises(FileNotFoundError, match="stems="):
        pairs(tmp_path, image, label)
    stems = (image.format("*"), label.format("*"))
    assert pairs(tmp_path, image, label, stems=stems)[image.format(10)] == label.format(10)


def test_several_kinds_of_label_need_a_choice_and_a_missing_one_is_named(tmp_path):
    names = ("{}_leftImg8bit", "{}_gtFine_labelIds", "{}_gtFine_instanceIds")
    with pytest.raises(ValueError, match=r"several kinds.*instanceids.*labelids"):
        pairs(tmp_path, *names)
    assert pairs(tmp_path, *names, suffix="_labelIds")["2_leftImg8bit"] == "2_gtFine_labelIds"
    (tmp_path / "b/1_gtFine_labelIds.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"1 of 4 .*'1_leftImg8bit"):
        paired(tmp_path / "a", tmp_path / "b", "_labelIds", None)


NUMBERS, COLORS = [(0, "facade"), (1, "7")], [((128, 64, 255), "facade"), ((0, 17, 0), "7")]
RECORDS = [{"ID": 0, "Name": "facade", "color": "#8040ff"}, {"id": 1, "name": "7", "color": "#010"}]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (["facade", "7"], NUMBERS),
        ({"0": "facade", "1": "7"}, NUMBERS),
        ({"facade": "0", "7": "1"}, NUMBERS),
        ({"facade": 0, "7": 1.0}, NUMBERS),
        ({"size": 3, "id2label": {"0": "facade", "1": "7"}}, NUMBERS),
        ({"#8040FF": "facade", "#001100": "7"}, COLORS),
        ({"facade": "8040ff", "sky": "001100"}, [COLORS[0], ((0, 17, 0), "sky")]),
        ({"(128, 64, 255)": "facade", "0,17,0": "7"}, COLORS),
        ({"facade": [128, 64, 255], "7": [0, 17, 0]}, COLORS),
        (RECORDS, NUMBERS),
        (RECORDS, COLORS),
    ],
)
def test_a_class_table_reads_alike_in_memory_and_as_json(tmp_path, table, expected):
    (file := tmp_path / "classes.JSON").write_text(json.dumps(table), encoding="utf-8-sig")
    for given in (table, file):
        assert read_classes(given, colors=expected is not NUMBERS) == expected


def test_a_table_with_numbers_and_colours_serves_both_kinds_of_map(tmp_path):
    (file := tmp_path / "t.csv").write_text("Key\nid;Name;Hex\n0;facade;8040ff\n;;\n1;7;001100")
    for given in (file, pandas.read_csv(file, sep=";", skiprows=1, dtype=str).dropna()):
        assert (read_classes(given), read_classes(given, colors=True)) == (NUMBERS, COLORS)
    labels = np.array([[[0, 1], [1, 1]]])
    painted = np.uint8([color for color, _ in COLORS])[labels]
    for maps, names in ((labels, file), (painted, {"facade": "#8040ff", "7": "#010"})):
        assert np.array_equal(mask_of(cl.Concepts.from_label_maps(maps, names), "7"), labels)
    with pytest.raises(ValueError, match=r"names\['sky'\]: '#12' is neither"):
        read_classes({"road": "#123", "sky": "#12"})
    with pytest.raises(ValueError, match="has the numbers 'id', 'trainid'"):
        read_classes([{"name": "road", "id": 7, "trainId": 0}])


def netpbm(file, values, top):
    head = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} {top}\n"
    file.write_bytes(head.encode() + values.astype(">u2" if top > 255 else "u1").tobytes())
    return file


def deep_png(file, values, kind, bits=16):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = struct.pack(">IIBBBBB", values.shape[1], 1, bits, kind, 0, 0, 0)
    parts = (b"IHDR" + head, b"IDAT" + zlib.compress(b"\0" + values.astype(">u2").tobytes()))
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (*parts, b"IEND"))))
    return file


def saved(file, values):
    Image.fromarray(values).save(file)
    return file


def test_a_deep_image_keeps_its_greys_or_is_refused(tmp_path):
    greys = np.arange(256)[None]
    deep, colored = np.uint16(257 * greys), np.dstack([257 * greys] * 3)
    files = [saved(tmp_path / f"a.{kind}", deep) for kind in ("png", "tif", "pgm")]
    files += [netpbm(tmp_path / "b.pgm", np.rint(greys * 4095 / 255), 4095)]
    files += [netpbm(tmp_path / "b.ppm", colored, 65535), deep_png(tmp_path / "b.png", colored, 2)]
    for file in [*files, saved(tmp_path / "b.tif", np.float32(greys / 255))]:
        with opened(file) as image:
            assert np.array_equal(np.asarray(rgb(image))[..., 1], greys), file.name
    for values in (np.int32(deep), np.float32(greys - 9), deep >> 4):
        file = saved(tmp_path / "c.tif", values)
        with opened(file) as image, pytest.raises(ValueError, match=r"c\.tif has.*Scale"):
            rgb(image)


def test_deep_labels_keep_their_values_or_are_refused(tmp_path):
    labels, classes = np.array([[0, 1, 2, 300]]), Classes(["a"], None, ())
    files = [saved(tmp_path / f"a.{kind}", np.uint16(labels)) for kind in ("png", "tif", "pgm")]
    files += [saved(tmp_path / f"{kind}.tif", labels.astype(kind)) for kind in ("i4", "f4")]
    for file in [*files, netpbm(tmp_path / "b.pgm", labels, 1000)]:
        assert classes.codes(file).tolist() == labels.tolist(), file.name
        assert read_label_image(file, channels=2).tolist() == labels.tolist()
    assert classes.codes(netpbm(tmp_path / "c.pgm", labels % 7, 6)).tolist() == [[0, 1, 2, 6]]
    three = np.dstack([labels] * 3)
    files = [deep_png(tmp_path / "c.png", three, 2), netpbm(tmp_path / "c.ppm", three, 65535)]
    for file in [*files, deep_png(tmp_path / "d.png", three[..., :2], 4)]:
        with pytest.raises(ValueError, match="more than 8 bits"):
            classes.codes(file)
        with Image.open(file) as image, pytest.raises(ValueError, match="more than 8 bits"):
            cl.Concepts.from_label_maps([image], ["a"])
    with pytest.raises(ValueError, match="fractions"):
        classes.codes(saved(tmp_path / "d.tif", np.float32(labels / 2)))


def tiff(file, values, kind, *, compressed=False):
    """One row of one channel, with a NumPy type such as `>i2`."""
    order, data = kind[0], np.array(values).astype(kind).tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: len(values), 257: 1, 258: 8 * int(kind[2]), 259: 8 if compressed else 1, 262: 1}
    tags |= {273: 122, 278: 1, 279: len(data), 339: "uif".index(kind[1]) + 1}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in tags)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    file.write_bytes(head + entries + bytes(4) + data)
    return file


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "kind", [order + kind for order in "<>" for kind in ("i1", "i2", "i4", "f4")]
)
def test_a_signed_tiff_keeps_its_values_or_is_refused(tmp_path, kind, compressed):
    file = tiff(tmp_path / "a.tif", [0, 1, 100, -1], kind, compressed=compressed)
    if compressed and kind in (">i2", ">i4", ">f4"):
        with pytest.raises(ValueError, match="big-endian"):
            Classes(["a"], None, ()).codes(file)
    else:
        assert Classes(["a"], None, ()).codes(file).tolist() == [[0, 1, 100, -1]]
    with opened(file) as image, pytest.raises(ValueError, match=r"from -1 to 100|big-endian"):
        rgb(image)


def test_labels_that_pillow_would_wrap_or_stretch_are_refused(tmp_path):
    classes = Classes(["a"], None, ())
    assert classes.codes(tiff(tmp_path / "a.tif", [0, 2**30], "<u4")).tolist() == [[0, 2**30]]
    with pytest.raises(ValueError, match="holds 4294967295"):
        classes.codes(tiff(tmp_path / "a.tif", [0, 2**32 - 1], "<u4"))
    few_bits = deep_png(tmp_path / "a.png", np.array([[0x1200]]), 0, bits=4)
    for file in (few_bits, saved(tmp_path / "a.sgi", BANDS)):
        with pytest.raises(ValueError, match="shift or stretch"):
            classes.codes(file)


def test_a_patch_of_an_unknown_colour_is_refused_and_a_blended_edge_is_not(tmp_path):
    classes, codes = Classes(None, BY_NAME, ()), np.zeros((40, 40), np.int32)
    codes[0, :9] = 7
    assert (classes.concepts(tmp_path, codes) == 2).sum() == 1600 - 9
    codes[1, :2] = 7
    with pytest.raises(ValueError, match=r"\(7, 0, 0\), which no class has"):
        classes.concepts(tmp_path, codes)


@pytest.mark.parametrize("way", ["stored", "displayed", "tagged too"])
def test_a_tiff_meets_its_label_in_every_orientation(tmp_path, way):
    stored = np.random.default_rng(0).integers(2, size=(4, 6), dtype=np.uint8)
    turns = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1], stored.T]
    turns += [np.rot90(stored, -1), stored[::-1, ::-1].T, np.rot90(stored)]
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for code, displayed in enumerate(turns, 1):
        (exif := Image.Exif())[274] = code
        Image.fromarray(255 * stored).save(tmp_path / f"images/{code}.tif", exif=exif)
        label = Image.fromarray(displayed.copy() if way == "displayed" else stored)
        label.save(tmp_path / f"labels/{code}.tif", **({"exif": exif} if " " in way else {}))

    def preprocess(image):
        return torch.tensor(np.array(image.resize((24, 24), 0))).movedim(2, 0)

    options = {"names": ["dark", "bright"], "preprocess": preprocess, "size": 24, "progress": False}
    concepts = cl.Concepts.from_folders(tmp_path / "images", tmp_path / "labels", **options)
    assert torch.equal(mask_of(concepts, "bright"), torch.stack(list(concepts.images))[:, 0] > 0)


BANDS = np.uint8([[0, 1, 4, 0]]).repeat(8, 0).repeat(4, 1)
BY_NAME = {"road": (128, 64, 128), "sky": (70, 130, 180), "void": (0, 0, 0)}


@pytest.mark.parametrize(
    ("file", "pixels", "options", "cause"),
    [
        ("a.webp", BANDS, {}, "lossy"),
        ("a.tif", BANDS, {"compression": "jpeg"}, "lossy"),
        ("a.tif", BANDS, {"save_all": True, "append_images": [Image.new("L", (16, 8))]}, "pages"),
        ("a.png", np.dstack([0 * BANDS, BANDS]), {}, "transparency"),
        ("a.gif", BANDS, {}, "palette of greys"),
    ],
)
def test_labels_that_would_be_misread_are_refused(tmp_path, file, pixels, options, cause):
    Image.fromarray(pixels).save(tmp_path / file, **options)
    with pytest.raises(ValueError, match=cause):
        Classes(list("abcde"), None, ()).codes(tmp_path / file)


def test_a_transparent_pixel_is_not_read_as_the_class_that_it_hides(tmp_path):
    pixels = np.uint8([[(128, 64, 128, 255), (70, 130, 180, 255), (0, 0, 0, 0)]])
    file = saved(tmp_path / "a.png", pixels)
    classes = Classes(None, BY_NAME, "void")
    assert classes.concepts(file, classes.codes(file)).tolist() == [[0, 1, -1]]
    pixels[0, 1, 3] = 0
    with pytest.raises(ValueError, match=r"a\.png has fully transparent"):
        classes.codes(saved(file, pixels))
    greys = Image.fromarray(np.uint8([[(0, 255), (1, 0)]]))
    for labels, names in ((pixels, BY_NAME), (Image.fromarray(pixels), BY_NAME), (greys, [*"ab"])):
        with pytest.raises(ValueError, match="fully transparent"):
            cl.Concepts.from_label_maps([labels], names)


def test_a_palette_that_was_numbered_anew_is_refused(tmp_path):
    image, names = Image.fromarray(BANDS), list("abcde")
    image.putpalette(bytes(range(1, 16)))
    for name, options in (("a.gif", {"optimize": False}), ("a.png", {"transparency": 0})):
        image.save(tmp_path / name, **options)
        assert (Classes(names, None, ()).codes(tmp_path / name) == BANDS).all()
    image.save(tmp_path / "a.gif")
    with pytest.raises(ValueError, match="only the 3 colours"):
        Classes(names, None, ()).codes(tmp_path / "a.gif")
    with pytest.raises(ValueError, match=r"\(13, 14, 15\) at index 2.* at 4"):
        cl.Concepts.from_label_maps([image, image.remap_palette([0, 1, 4])], names)


def test_a_lossless_webp_is_read(tmp_path):
    Image.fromarray(BANDS).save(tmp_path / "a.webp", lossless=True, xmp=b"odd")
    assert (Classes(list("abcde"), None, ()).codes(tmp_path / "a.webp") == BANDS).all()


@pytest.mark.parametrize("stored", [BANDS, BANDS == 1])
def test_a_tiff_whose_zero_is_white_keeps_its_values(tmp_path, stored):
    Image.fromarray(stored).save(file := tmp_path / "a.tif")
    black, white = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert black in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(black, white))
    assert (Classes(list("abcde"), None, ()).codes(file) == stored).all()


def test_a_number_in_ignore_is_a_classs_own_and_not_its_row():
    records = [{"id": (n + 1) % 3, "name": k, "color": BY_NAME[k]} for n, k in enumerate(BY_NAME)]
    assert Classes(None, records, 0).names == ["road", "sky"]
    assert Classes(["sky", "road"], BY_NAME, 0).names == ["road", "void"]
    assert Classes(None, {"road": "ff0000"}, 255).names == ["road"]
    with pytest.raises(ValueError, match="no such number"):
        Classes(None, BY_NAME, 0)


def test_names_without_an_order_or_an_effect_are_refused():
    with pytest.raises(TypeError, match="no order"):
        Classes({"road", "sky"}, None, ())
    with pytest.raises(ValueError, match="lacks 'street'"):
        Classes(["street"], BY_NAME, ())


@pytest.mark.parametrize("line", ["{} a 1 2 3", "{} 1 2 3 a", "{}\ta\t#804080", "{} - a"])
def test_further_columns_are_not_read_as_part_of_a_name(tmp_path, line):
    (file := tmp_path / "classes.txt").write_text("\n".join(map(line.format, range(2))))
    with pytest.raises(ValueError, match="no header"):
        read_classes(file)


def test_a_label_of_another_split_is_not_taken_for_its_stem(tmp_path):
    for name in ("a/train/1.png", "b/val/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for split in ("val", "trainval"):
        next((tmp_path / "b").iterdir()).rename(tmp_path / "b" / split)
        with pytest.raises(ValueError, match="different splits"):
            paired(tmp_path / "a", tmp_path / "b", "", None)
    assert len(paired(tmp_path / "a/train", tmp_path / "b/trainval", "", None)) == 1


def test_a_json_table_that_names_a_class_twice_is_refused(tmp_path):
    (file := tmp_path / "classes.json").write_text('{"0": "sky", "1": "road", "1": "car"}')
    with pytest.raises(ValueError, match="'1' stands twice"):
        read_classes(file)

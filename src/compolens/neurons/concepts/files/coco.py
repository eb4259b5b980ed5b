"""Concepts from COCO annotations (Lin et al., 2014; Kirillov et al., 2019)."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm.auto import tqdm

from compolens.core.checks import warn
from compolens.core.names import brief
from compolens.core.optional import vision_library
from compolens.core.results.saved import PathLike
from compolens.neurons.concepts.atoms import Builder, Layer
from compolens.neurons.concepts.files.class_tables import read_json
from compolens.neurons.concepts.files.coco_records import checked, stated_area
from compolens.neurons.concepts.source import Source
from compolens.vision.images import Framing, Preprocess, Size, read_label_image
from compolens.vision.orientation import turned_files

Record = dict[str, Any]
_LARGEST_SHARE, _AREA_SLACK = 1.5, 2  # outlines may overshoot, and areas be rough


def read(
    annotations: PathLike,
    preprocess: Callable[[Any], Any],
    images: PathLike | None,
    masks: PathLike | None,
    size: int | Size | None,
    supercategories: bool,
    orientation: str | None,
    progress: bool,
) -> Source:
    """See `Concepts.from_coco`."""
    file = Path(annotations).expanduser()
    content = checked(read_json(file), file)
    transform = Preprocess(preprocess)
    framing = Framing(transform, size)
    by_image = _by_image(file, content)
    names, concepts_of = _concepts(_distinct(file, content), supercategories)
    files = _image_files(file, content["images"], images)
    shapes = [_size(image["height"], image["width"]) for image in content["images"]]
    turned = turned_files(files, shapes, orientation)
    builder = Builder(len(names))
    listed = list(zip(by_image.values(), shapes, strict=True))
    for drawn, shape in tqdm(listed, "Reading masks", disable=not progress, leave=False):
        layers = [Layer.of_mask(np.zeros((1, np.prod(framing.size)), bool), 0)]
        for category, mask in _masks(drawn, shape, framing, file, masks):
            if str(category) not in concepts_of:
                raise ValueError(f"{file} uses the category {category!r}, but does not list it.")
            layers += [Layer.of_mask(mask.reshape(1, -1), c) for c in concepts_of[str(category)]]
        builder.add(layers)
    frames, kinds = framing.frames(shapes, turned), {n: "object" for n in names if ":" not in n}
    return Source(names, framing.size, builder.finish(), frames.images(files), frames, kinds=kinds)


def _distinct(file: Path, content: Record) -> list[Record]:
    """The categories, without unused ones that repeat a name, as some exports' root does."""
    categories, counts = content["categories"], Counter(c["name"] for c in content["categories"])
    parts = (part for a in content["annotations"] for part in a.get("segments_info", [a]))
    used = {str(part["category_id"]) for part in parts}
    spare = []
    for category in categories:
        if counts[category["name"]] > 1 and str(category["id"]) not in used:
            counts[category["name"]] -= 1
            spare.append(category)
    if spare:
        warn(
            f"{file}: skipped {len(spare)} of {len(categories)} categories, which no annotation "
            f"uses and which repeat another's name: {brief(c['name'] for c in spare)}."
        )
    return [category for category in categories if not any(category is s for s in spare)]


def _concepts(categories: list[Record], parents: bool) -> tuple[list[str], dict[Any, list[int]]]:
    names = [category["name"] for category in categories]
    concepts_of = {str(category["id"]): [index] for index, category in enumerate(categories)}
    if len(concepts_of) < len(categories):
        raise ValueError("Two COCO categories have the same id. Give each its own.")
    for category in categories if parents else ():
        if parent := category.get("supercategory"):
            if (name := f"super:{parent}") not in names:
                names.append(name)
            concepts_of[str(category["id"])].append(names.index(name))
    return names, concepts_of


def _by_image(file: Path, content: Record) -> dict[Any, list[Record]]:
    grouped: dict[Any, list[Record]] = {str(image["id"]): [] for image in content["images"]}
    if len(grouped) < len(content["images"]):
        raise ValueError(f"{file} gives two images the same id. Give each its own.")
    for annotation in content["annotations"]:
        if str(annotation["image_id"]) not in grouped:
            raise ValueError(
                f"{file} has an annotation for image {annotation['image_id']!r}, which is missing "
                "from its 'images'. Add the image, or remove its annotations."
            )
        if "segments_info" in annotation or _has_area(annotation.get("segmentation")):
            grouped[str(annotation["image_id"])].append(annotation)
        elif not _is_empty(box := annotation.get("bbox")):
            raise ValueError(
                f"{annotation['place']} is an object with {'a box and ' * bool(box)}no "
                "segmentation. It would count as absent. Write its outline or its box as a "
                "polygon, or remove its image."
            )
    if content["annotations"] and not any(grouped.values()):
        raise ValueError(f"{file} has no segmentation in any annotation. Export it with masks.")
    return grouped


def _has_area(shape: Any) -> bool:
    return bool(shape) and (isinstance(shape, dict) or any(len(p) > 4 for p in _outlines(shape)))


def _is_empty(box: Any) -> bool:
    return isinstance(box, list) and any(side in (0, "0", "0.0") for side in box[2:])


def _outlines(shape: list[Any]) -> list[Float[np.ndarray, " coordinate"]]:
    return [
        np.asarray(p, float).ravel() for p in (shape if isinstance(shape[0], list) else [shape])
    ]


def _image_files(file: Path, images: list[Record], given: PathLike | None) -> list[Path]:
    split = file.stem.rpartition("_")[2]  # annotations/instances_val2017.json goes with val2017/
    near, above = file.resolve().parent, file.resolve().parent.parent
    usual = [near / "images", near, near / split, above / split, above / "images" / split]
    names = [image["file_name"].replace("\\", "/") for image in images]
    return _locate(names, [*usual, above / "images"], given, "images")


def _locate(names: list[str], usual: list[Path], given: PathLike | None, option: str) -> list[Path]:
    """These files in the given folder, or else in the first usual folder that has the first one."""
    folders = usual if given is None else [Path(given).expanduser()]
    folder = next((f for f in folders if (f / names[0]).is_file()), folders[0])
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise FileNotFoundError(
            f"The COCO file lists {option} that are missing from {folder}: {brief(missing, 3)}. "
            f"Give their folder with {option}=, or remove them and their annotations."
        )
    return [folder / name for name in names]


def _size(height: Any, width: Any) -> Size:
    """Some tools write sizes as text or as floats."""
    return round(float(height)), round(float(width))


def _masks(
    annotations: list[Record], size: Size, framing: Framing, file: Path, folder: PathLike | None
) -> Iterator[tuple[Any, Bool[np.ndarray, "height width"]]]:
    """The categories of one image, with their masks after the resize and crop."""
    shapes: dict[Any, list[Record]] = defaultdict(list)
    for annotation in annotations:
        if "segments_info" in annotation:
            ids = framing(_panoptic(annotation, size, file, folder))
            for segment in annotation["segments_info"]:
                yield segment["category_id"], ids == int(segment["id"])
        else:
            shapes[annotation["category_id"]] += _encoded(annotation, size)
    for category, encoded in shapes.items():
        tools = vision_library("pycocotools.mask")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            mask = tools.decode(tools.merge(encoded))
        yield category, framing(mask) > 0


def _encoded(annotation: Record, size: Size) -> list[Record]:
    """Polygons or run lengths in pycocotools' form, checked because it checks nothing."""
    tools, area = vision_library("pycocotools.mask"), size[0] * size[1]
    if isinstance(shape := annotation["segmentation"], list):
        outlines = _outlines(shape)
        if all(len(p) % 2 == 0 and np.all(np.abs(p) < 10 * max(size)) for p in outlines):
            polygons = [p.tolist() for p in outlines if len(p) >= 6]  # fewer points hold no area
            _require_pixels(annotation, np.concatenate(outlines).reshape(-1, 2))
            return tools.frPyObjects(polygons, *size)
    elif _size(*shape["size"]) == size:
        counts = shape["counts"]
        counts = _run_lengths(counts) if isinstance(counts, str) else counts
        if sum(counts) == area and min(counts) >= 0:
            return [tools.frPyObjects({"size": size, "counts": counts}, *size)]
    raise ValueError(
        f"{annotation['place']}: the segmentation does not fit its image's height and width, "
        f"{size}: it is damaged, or was drawn on another size. Export the annotations again."
    )


def _require_pixels(annotation: Record, points: Float[np.ndarray, "point 2"]) -> None:
    """Polygons in shares or percent of the image would give a speck in its corner."""
    width, height = np.ptp(points, axis=0)
    shares = points.max() < _LARGEST_SHARE and (points % 1).any()
    if shares or (stated_area(annotation) or 0) > _AREA_SLACK * (width + 1) * (height + 1):
        cause = "lies between 0 and 1" if shares else "is far smaller than its 'area' or 'bbox'"
        raise ValueError(
            f"{annotation['place']}: the polygon {cause}, spanning {width:.3g} by {height:.3g}. "
            "COCO's coordinates are pixels: scale them to the image's width and height."
        )


def _run_lengths(text: str) -> list[int]:
    """Decode COCO's run-length text. pycocotools returns uninitialized memory for a short one."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            value -= (1 << shift) if group & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _panoptic(
    annotation: Record, size: Size, file: Path, given: PathLike | None
) -> Int[np.ndarray, "row column"]:
    usual = [file.with_suffix(""), file.parent / "masks"]
    (path,) = _locate([annotation["file_name"]], usual, given, "masks")
    if (ids := read_label_image(path, channels=3)).shape != size:
        raise ValueError(f"{path} has size {ids.shape}, but its image has size {size}.")
    listed = (int(own["id"]) for own in annotation["segments_info"] if stated_area(own) != 0)
    if missing := [number for number in listed if number not in ids]:
        raise ValueError(
            f"{path} has no pixel of the segments {brief(missing, 3)}, which {annotation['place']} "
            "lists. It may have been saved as grey, as BGR or with a palette. Save it as an RGB "
            "PNG in which a segment's id is R + 256 * G + 65536 * B."
        )
    return ids

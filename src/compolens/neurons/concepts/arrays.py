"""Concepts from masks, label maps and sets that are already in memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from compolens.core.names import brief
from compolens.neurons.concepts import atoms
from compolens.neurons.concepts.atoms import NO_CONCEPT, Builder, Layer
from compolens.neurons.concepts.files.label_images import Classes
from compolens.neurons.concepts.source import Source
from compolens.vision.depth import label_values
from compolens.vision.images import Framing, Preprocess, Size

_USUAL_LAYERS = 4  # a longer list of matrices more likely has one for each image


def from_masks(masks: Mapping[str, Any]) -> Source:
    """See `Concepts.from_masks`."""
    if not isinstance(masks, Mapping) or not masks:
        raise ValueError("masks must map at least one concept's name to its mask.")
    held = {name: _sliceable(mask) for name, mask in masks.items()}
    shape = _common_shape({repr(name): mask for name, mask in held.items()})
    builder = Builder(len(held))
    for chunk in atoms.chunks(shape):
        parts = [_boolean(name, as_numpy(mask[chunk])) for name, mask in held.items()]
        builder.add([Layer.of_mask(_rows(part, shape), index) for index, part in enumerate(parts)])
    return Source(list(held), shape[1:], builder.finish())


def from_label_maps(
    maps: Any,
    names: Any,
    ignore: Any,
    layered: bool | None,
    preprocess: Callable[[Any], Any] | None,
    size: int | Size | None,
) -> Source:
    """See `Concepts.from_label_maps`."""
    classes = Classes(names, None, ignore)
    named = [classes.names[index] for index in classes.table.values() if index != NO_CONCEPT]
    if twice := [name for name, count in Counter(named).items() if count > 1]:
        raise ValueError(f"Duplicate concept names: {brief(twice)}. Rename or merge them.")
    if classes.colored:
        if layered:
            raise ValueError("Maps of colours have one layer. Add up several Concepts instead.")
        maps, layered = [_packed(classes, labels) for labels in maps], False
    layers, frames = maps if _is_layered(maps, layered, preprocess) else [maps], None
    layers = [_with_images_read(classes, layer) for layer in layers]
    if preprocess is not None:
        framing = Framing(Preprocess(preprocess), size)
        frames = framing.frames([_matrix(labels).shape for labels in layers[0]])
        layers = [np.stack([framing(_matrix(labels)) for labels in layer]) for layer in layers]
    elif size is not None:
        raise ValueError("size= needs preprocess=. Without it, the maps keep their own size.")
    layers = [_sliceable(layer) for layer in layers]
    shape = _common_shape({f"layer {index}": layer for index, layer in enumerate(layers)})

    def error(codes: list[int]) -> str:
        unnamed = list(map(classes.label, codes))
        return (
            f"The label maps hold {brief(unnamed)}, but names has no such label. Name them, "
            f"or pass ignore={unnamed[0]} for a label that stands for no concept."
        )

    builder = Builder(len(classes.names))
    for chunk in atoms.chunks(shape):
        parts = [as_numpy(layer[chunk]) for layer in layers]
        if wrong := [part.dtype for part in parts if part.dtype.kind not in "iu"]:
            raise TypeError(
                f"Label maps must hold integers, not {wrong[0]}. Resize them with the nearest "
                "neighbor, never by interpolation."
            )
        builder.add([Layer.of_table(_rows(part, shape), classes.table, error) for part in parts])
    return Source(classes.names, shape[1:], builder.finish(), frames=frames)


def _is_layered(maps: Any, layered: bool | None, preprocess: Any) -> bool:
    """Whether a list holds layers, and not a map for each sample."""
    if layered is not None:
        return layered
    if not (isinstance(maps, list | tuple) and all(hasattr(m, "shape") for m in maps)):
        return False
    if not maps or any(len(m.shape) != 2 for m in maps):
        return True
    if preprocess is not None or len({tuple(m.shape) for m in maps}) > 1:
        return False
    if len(maps) > _USUAL_LAYERS:
        rows, columns = maps[0].shape
        raise ValueError(
            f"If each of these {len(maps)} arrays is the map of one image, pass layered=False. If "
            f"they are layers over {rows} samples of {columns} positions, pass layered=True."
        )
    return True


def _with_images_read(classes: Classes, maps: Any) -> Any:
    if not isinstance(maps, list | tuple):
        return maps
    return [classes.of_image(own) if isinstance(own, Image.Image) else own for own in maps]


def _packed(classes: Classes, labels: Any) -> np.ndarray:
    if isinstance(labels, Image.Image):
        return classes.of_image(labels)
    if (pixels := as_numpy(labels)).dtype.kind not in "iu":
        raise TypeError(f"Maps of colours must hold integers from 0 to 255, not {pixels.dtype}.")
    return classes.of_colors(pixels, "A map")


def _matrix(labels: Any) -> np.ndarray:
    if (matrix := as_numpy(labels)).ndim != 2:
        raise ValueError(
            f"With preprocess=, each image needs a map [height, width], not {matrix.shape}. For "
            "files of colours, use Concepts.from_folders."
        )
    return matrix


def from_sets(sets: Iterable[Iterable[str]]) -> Source:
    """See `Concepts.from_sets`."""
    listed = []
    for index, members in enumerate(sets):
        if isinstance(members, str | Mapping) or not isinstance(members, Iterable):
            raise TypeError(
                f"Each sample needs a set or list of names, but sample {index} is {members!r}. "
                "For one name each, pass [{name} for name in names]."
            )
        listed.append(set(members))
    if not listed:
        raise ValueError("sets is empty, so there are no concepts. Give a set for each sample.")
    return from_numbered_sets(np.arange(len(listed)), listed, np.ones((len(listed), 1), bool))


def from_numbered_sets(labels: np.ndarray, sets: Sequence[Set[str]], real: np.ndarray) -> Source:
    """A position with label `i` has the concepts in `sets[i]`. `real` is false on padding."""
    names = sorted(set().union(*sets), key=str)  # a set's own order changes from run to run
    column = {name: index for index, name in enumerate(names)}
    pairs = [(label, column[name]) for label, members in enumerate(sets) for name in members]
    members, builder = atoms.true_at(pairs, (len(sets), len(names))), Builder(len(names))
    for chunk in atoms.chunks(labels.shape):
        builder.add([Layer.of_sets(_rows(labels[chunk], labels.shape), members)], real[chunk])
    return Source(names, labels.shape[1:], builder.finish())


def as_numpy(values: Any) -> np.ndarray:
    """An array, from a tensor on any device or from anything that NumPy takes."""
    if isinstance(values, Image.Image) and values.format and values.mode != "1":
        pixels = label_values(values, colors=False)
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def _sliceable(values: Any) -> Any:
    if hasattr(values, "shape"):
        return values
    if not isinstance(values, list | tuple) or not np.ndim(as_numpy(values[0]) if values else 0):
        return np.asarray(values)
    each = [as_numpy(sample) for sample in values]
    if len(shapes := dict.fromkeys(sample.shape for sample in each)) > 1:
        raise ValueError(
            f"The samples' masks differ in shape: {brief(shapes, 3)}. For images, pass "
            "preprocess= to Concepts.from_label_maps, which resizes and crops them."
        )
    return np.stack(each)


def _common_shape(named: Mapping[str, Any]) -> tuple[int, ...]:
    shapes = {name: tuple(values.shape) for name, values in named.items()}
    widest = max(shapes, key=lambda name: len(shapes[name]), default="")
    full = shapes.get(widest, ())
    if not full or 0 in full:
        raise ValueError(f"Concepts need the shape [sample, *position], and no empty axis: {full}.")
    for name, shape in shapes.items():
        if shape not in (full, full[:1]):
            raise ValueError(
                f"{name} has shape {shape}, but {widest} has shape {full}. Each must be "
                f"{full}, or {full[:1]} if it describes whole samples."
            )
    return full


def _boolean(name: str, mask: np.ndarray) -> np.ndarray:
    boolean = mask.astype(bool, copy=False)
    if mask.dtype != bool and not np.array_equal(mask, boolean):
        raise ValueError(f"The mask {name!r} has values other than 0 and 1. Pass mask > 0.")
    return boolean


def _rows(part: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A row of all positions for each sample."""
    rows = part.reshape(len(part), -1)
    return rows if part.ndim == len(shape) else rows.repeat(np.prod(shape[1:]), axis=1)

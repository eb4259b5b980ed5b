"""From the forms that data comes in to single examples, and back to batches."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from compolens.core.data.batches import as_tensor, is_text
from compolens.core.data.padding import LEFT_OUT, padded
from compolens.core.data.prompts import COUNTERFACTUAL, is_prompt, joined, require_kept_order

INPUT_KEYS = ("input", "input_ids", "tokens", "pixel_values", "images")
SIDES = ("sentence_good", "sentence_bad")
_TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")
_PADDED_WITH = dict.fromkeys((*_TOKEN_COLUMNS, "position_ids"), 0) | {"labels": LEFT_OUT}
_ANSWERS = ("correct", "target", "targets", "answer", "label", "labels", "class", "y")
OF_ANSWERS = ("correct", "incorrect")


def are_examples(items: Sequence[Any], *, sure: bool = False) -> bool:
    """Whether a list holds a mapping for each example, and not for each batch.

    A batch may hold a single value too, such as its task. With `sure`, any one marks an example.
    """
    if not (
        len(items) and isinstance(items, list | tuple) and isinstance(row := items[0], Mapping)
    ):
        return False
    if (ids := row.get("input_ids")) is not None:
        return len(ids) > 0 and _is_single(ids[0])
    if texts := [row[key] for key in ("text", SIDES[0]) if key in row]:
        return is_prompt(texts[0])
    singles = [key for key, value in row.items() if _is_single(value)]
    return len(singles) >= (1 if sure else len(row)) or any(key in _ANSWERS for key in singles)


def examples_of(data: Any) -> list[Any]:
    """The examples in batches, in one mapping of columns, or in a table, dataset or list."""
    require_kept_order(data)
    if hasattr(data, "iloc"):
        data = data.to_dict("list")
    if isinstance(data, Mapping):
        items, single = [data], False
    elif isinstance(data, str) or not isinstance(data, Iterable | Dataset):
        raise TypeError(
            f"data must hold batches or examples, not be a {type(data).__name__}. Read a file "
            "first, as with compolens.read_blimp or pandas.read_csv."
        )
    else:
        items = list(data)  # type: ignore[arg-type]
        single = isinstance(data, Tensor | Dataset) or hasattr(data, "column_names")
        single = single or are_examples(items) or any(map(_has_single_value, items[:1]))
    examples = items if single else [example for batch in items for example in _rows(batch, True)]
    if not examples:
        raise ValueError("data holds no example.")
    return [_with_token_tensors(tuple(e) if isinstance(e, list) else e) for e in examples]


def rows_of(batch: Any) -> list[Any]:
    """The examples in one batch."""
    return [_with_token_tensors(example) for example in _rows(batch, True)]


def batched(examples: Sequence[Any], size: int) -> list[Any]:
    """Batches of at most `size`. Examples share one only if their tensors have the same shapes."""
    return [collated([examples[n] for n in rows]) for rows in batch_rows(examples, size)]


def batch_rows(examples: Sequence[Any], size: int) -> list[list[int]]:
    """Which examples go into each of the batches of `batched`."""
    alike: dict[Any, list[int]] = {}
    for number, example in enumerate(examples):
        alike.setdefault(_form(example), []).append(number)
    return [rows[n : n + size] for rows in alike.values() for n in range(0, len(rows), size)]


def _has_single_value(item: Any) -> bool:
    """Whether a string or a number stands where a batch would have a column."""
    if isinstance(item, Mapping):
        return any(map(_is_single, item.values()))
    if isinstance(item, tuple | list) and not (isinstance(item, list) and is_text(item)):
        return any(map(_is_single, item))
    return _is_single(item)


def _is_single(value: Any) -> bool:
    return isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0


def _rows(batch: Any, outermost: bool) -> list[Any]:
    has_parts = outermost and isinstance(batch, tuple | list) and not is_text(batch)
    if not (has_parts or isinstance(batch, Mapping)):
        return list(as_tensor(batch) if _is_numeric_array(batch) else batch)
    parts = dict(enumerate(batch)) if has_parts else batch
    columns = {key: [] if _is_single(part) else _rows(part, False) for key, part in parts.items()}
    if len(set(lengths := list(map(len, columns.values())))) > 1:
        raise ValueError(
            "Each column of a batch needs one entry for each example, but their lengths are "
            f"{dict(zip(columns, lengths, strict=True))}."
        )
    rows = zip(*columns.values(), strict=True)
    return list(rows) if has_parts else [dict(zip(columns, row, strict=True)) for row in rows]


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _with_token_tensors(example: Any) -> Any:
    if not isinstance(example, Mapping):
        return example
    return {k: as_tensor(v) if k in _TOKEN_COLUMNS else v for k, v in joined(example).items()}


def _form(example: Any, outermost: bool = True) -> Any:
    if isinstance(example, Mapping):
        return tuple((key, _form(value, False)) for key, value in example.items())
    if outermost and isinstance(example, tuple):
        return tuple(_form(part, False) for part in example)
    return (example.shape, example.dtype) if isinstance(example, Tensor) else None


def collated(rows: list[Any], outermost: bool = True) -> Any:
    """Unlike torch's `default_collate`, it pads tokens, and leaves a list of answers as it is."""
    if isinstance(first := rows[0], Mapping):
        if odd := [key for row in rows for key in row.keys() ^ first.keys()]:
            raise ValueError(f"Only some examples have {odd[0]!r}. Give all the same entries.")
        rows = list(map(joined, rows))
        columns = {key: [row[key] for row in rows] for key in first}
        tokens = _padded_tokens(columns) if "input_ids" in columns else {}
        for key in columns.keys() & set(OF_ANSWERS):  # several that count stay a list
            columns[key] = [x.tolist() if getattr(x, "ndim", 0) else x for x in columns[key]]
        inputs = {
            key: _stacked(columns[key]) for key in INPUT_KEYS if key in columns.keys() - tokens
        }
        known = tokens | {key: x for key, x in inputs.items() if x is not None}
        return {
            k: known[k] if k in known else collated(x, False) for k, x in columns.items()
        } | known
    if outermost and isinstance(first, tuple):
        return tuple(collated(list(column), False) for column in zip(*rows, strict=True))
    if all(isinstance(row, int | float | np.number | np.bool_) for row in rows):
        return as_tensor(rows)
    stacked = _stacked(rows) if isinstance(first, Tensor | np.ndarray) else None
    return rows if stacked is None else stacked


def _stacked(rows: list[Any]) -> Tensor | None:
    with suppress(TypeError, ValueError, RuntimeError):  # of text, images, or unequal shapes
        return torch.stack(list(map(as_tensor, rows)))
    return None


def _padded_tokens(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The columns with a value for each token. Rows of unequal length are padded on the right."""
    lengths = list(map(len, columns["input_ids"]))
    found: dict[str, Any] = {}
    for key, values in columns.items():
        sizes = [None if _is_single(x) or not isinstance(x, Sized) else len(x) for x in values]
        of_tokens = sizes == lengths and key not in (*OF_ANSWERS, COUNTERFACTUAL, *INPUT_KEYS)
        if of_tokens or (key in _PADDED_WITH and None not in sizes):
            with suppress(TypeError, ValueError, RuntimeError):  # of words
                rows, fill = list(map(as_tensor, values)), _PADDED_WITH.get(key, LEFT_OUT)
                found[key] = pad_sequence(rows, batch_first=True, padding_value=fill)
    if "attention_mask" not in found and len(set(lengths)) > 1:
        found["attention_mask"] = padded([[1] * length for length in lengths])
    twins = columns.get(COUNTERFACTUAL, [None])
    if isinstance(twins[0], list | Tensor | np.ndarray) and as_tensor(twins[0]).ndim == 1:
        own = _padded_tokens({"input_ids": twins})
        found[COUNTERFACTUAL] = own if len(own) > 1 else own["input_ids"]
    return found

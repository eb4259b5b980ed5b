"""Which examples are not independent: equal ones, twins, and those that the user has grouped."""

import copy
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.core import names
from compolens.core.data.batches import digest, is_plain, leaves, to_device
from compolens.core.data.examples import COUNTERFACTUAL, INPUT_KEYS, SIDES, rows_of

Groups = str | Iterable[Any] | Callable[[Any], Any] | None  # the argument `groups`
Numbers = Int[np.ndarray, " example"]

_ANSWERS = ("correct", "incorrect", "target", SIDES[1])
_INDEX = re.compile(r"(?i)(^|_)(u?id|idx|index|row|path|file|filename)$|^unnamed")  # of a column
_LABELS = "compolens_groups"  # the attribute in which a batch carries its examples' labels


class Identity(NamedTuple):
    """What ties one example to others.

    Attributes:
        key: Equal for examples with the same inputs and answers.
        prompts: A hash of its input, for each form that it has: as text and as tokens.
        twin: That of its counterfactual, if it has one.
        beside: That of its other inputs.
        label: Its group, if the user gave one.
    """

    key: str
    prompts: tuple[str, ...] = ()
    twin: str | None = None
    beside: str = ""
    label: str | None = None

    def inputs(self) -> list[str]:
        """What the model was given, whatever the answers: the prompt, and then any twin."""
        forms = [*self.prompts[-1:], *filter(None, [self.twin])]
        return [digest([form, self.beside]) for form in forms] or [self.key]

    def group(self) -> list[str]:
        """Its group's label, if any, hashed as `inputs` are."""
        return [] if self.label is None else [digest(["group", self.label])]


@dataclass(frozen=True, eq=False)
class Grouping:
    """For each example of a set, the number of its group and that of its distinct example."""

    groups: Numbers
    equal: Numbers

    @classmethod
    def of(cls, identities: Sequence[Identity]) -> "Grouping":
        """Examples are one group if they are equal, each other's twins, or have one label."""
        ties = [
            [("key", own.key)]
            + [
                ("twins", own.beside, *sorted([prompt, own.twin]))
                for prompt in own.prompts
                if own.twin
            ]
            + ([] if own.label is None else [("label", own.label)])
            for own in identities
        ]
        return cls(connected(ties), connected([[own.key] for own in identities]))

    @classmethod
    def independent(cls, count: int) -> "Grouping":
        """Each example on its own."""
        return cls(np.arange(count), np.arange(count))

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(np.unique(self.groups))

    @property
    def distinct(self) -> int:
        """The number of examples, without repeats."""
        return len(np.unique(self.equal))

    def where(self, chosen: Bool[np.ndarray, " example"]) -> "Grouping":
        """That of some of the examples."""
        return Grouping(self.groups[chosen], self.equal[chosen])

    def times(self, copies: int) -> "Grouping":
        """That of a set which is so many times as large, and has as many more groups."""
        parts = (self.groups, self.equal)
        return Grouping(
            *(np.add.outer(np.arange(copies) * (p.max() + 1), p).ravel() for p in parts)
        )

    def __str__(self) -> str:
        return in_words(len(self.groups), self.count)


def in_words(examples: int, groups: int) -> str:
    """How much data a figure rests on."""
    grouped = f" in {groups:,} group{'s' * (groups > 1)}" if groups < examples else ""
    return f"{examples:,} examples{grouped}"


class Identities:
    """Reads the identities of one set's examples, batch by batch and in order."""

    def __init__(self, groups: Groups = None) -> None:
        by_example = groups is None or isinstance(groups, str) or callable(groups)
        self._groups = groups
        self._listed = None if by_example else [_label(x) for x in groups]  # type: ignore[union-attr]
        self._taken = 0

    @property
    def by_order(self) -> bool:
        """Whether the labels follow the order of the examples."""
        return self._listed is not None

    def of(self, batch: Any, count: int) -> list[Identity]:
        """Those of a batch for which a score or a metric gave `count` values."""
        try:
            examples = rows_of(to_device(_columns(batch, count), torch.device("cpu")))
        except (TypeError, ValueError):  # a batch of the user's own design
            examples = []
        if len(examples) == count:
            return self.of_examples(examples, getattr(batch, _LABELS, None))
        if self._groups is not None and not self.by_order:
            raise ValueError(
                "groups= needs batches in which every entry has a row for each example. "
                "Otherwise give a label for each example, as a list."
            )
        return [Identity(uuid.uuid4().hex, label=label) for label in self._labels([None] * count)]

    def labels(self, batch: Any, count: int) -> Sequence[str | None]:
        """The same examples' groups alone, as far as the user gave any."""
        if self._groups is None:
            return getattr(batch, _LABELS, None) or [None] * count
        return [own.label for own in self.of(batch, count)]

    def of_examples(self, examples: Sequence[Any], carried: Any = None) -> list[Identity]:
        """Those of single examples."""
        labels = carried if carried and self._groups is None else self._labels(examples)
        return [_identity(example, label) for example, label in zip(examples, labels, strict=True)]

    def require_all_used(self) -> None:
        """Refuse a list with more labels than there were examples."""
        if self._listed is not None and self._taken != len(self._listed):
            raise ValueError(f"groups has {len(self._listed)} labels for {self._taken} examples.")

    def _labels(self, examples: Sequence[Any]) -> Sequence[str | None]:
        groups = self._groups
        if self._listed is not None:
            start, self._taken = self._taken, self._taken + len(examples)
            if self._taken > len(self._listed):
                raise ValueError(
                    f"groups has {len(self._listed)} labels for {self._taken} examples or more."
                )
            return self._listed[start : self._taken]
        if callable(groups):
            return [_label(groups(example)) for example in examples]
        if groups is None:
            return [None] * len(examples)
        if lacking := [e for e in examples if not isinstance(e, Mapping) or groups not in e]:
            columns = names.brief(lacking[0], 10) if isinstance(lacking[0], Mapping) else "unnamed"
            raise ValueError(f"groups={groups!r} names no column. The columns are {columns}.")
        return [_label(example[groups]) for example in examples]


def groups_by_set(groups: Any, data: Mapping[str, Any]) -> dict[str, Groups]:
    """The argument `groups` of a call on several named sets of examples, for each of them."""
    if groups is None or isinstance(groups, str) or callable(groups):
        return dict.fromkeys(data, groups)
    if not isinstance(groups, Mapping) and len(data) == 1:
        groups = dict.fromkeys(data, groups)
    if not isinstance(groups, Mapping) or groups.keys() != data.keys():
        raise ValueError(
            "groups must name a column, be a function of an example, or map each of "
            f"{names.brief(data)} to the labels of its test examples."
        )
    for name, batches in data.items():
        require_order(Identities(groups[name]), batches)
    return dict(groups)


def require_order(reader: Identities, batches: Any) -> None:
    """Refuse a list of labels for data whose order changes."""
    if reader.by_order and not getattr(batches, "in_order", True):
        raise ValueError(
            "This loader shuffles, so its examples would get the wrong labels. Put the labels "
            "into the batches, and give groups= that column's name."
        )


def unseen(keys: Sequence[str], seen: Tensor | None, refusal: str) -> Bool[Tensor, " example"]:
    """The examples that had no say in a result, which would look too good on the others."""
    numbers = as_numbers(keys)
    if not (new := ~torch.isin(numbers, numbers[:0] if seen is None else seen)).any():
        raise ValueError(refusal)
    return new


def new_to(examples: Sequence[Identity], seen: Tensor | None, refusal: str) -> np.ndarray:
    """As `unseen`, for a ranking, which also knows the groups that it saw."""
    new = unseen([own.inputs()[0] for own in examples], seen, refusal)
    new &= unseen([(own.group() or own.inputs())[0] for own in examples], seen, refusal)
    if not new.any():
        raise ValueError(refusal)
    return new.numpy()


def as_numbers(keys: Sequence[str]) -> Int[Tensor, " example"]:
    """Examples' keys in the form in which a result keeps them."""
    return torch.tensor([int(key[:15], 16) for key in keys], device="cpu")


def carrying(batch: Any, labels: Sequence[str | None]) -> Any:
    """A new batch of ours, marked with its examples' groups for any instrument that it meets."""
    marked = batch if isinstance(batch, Tensor) else _CARRIERS[type(batch)](batch)
    setattr(marked, _LABELS, list(labels))
    return marked


class _GroupedDict(dict[str, Any]):
    pass


class _GroupedTuple(tuple[Any, ...]):
    pass


class _GroupedList(list[Any]):
    pass


_CARRIERS: dict[type, type] = {dict: _GroupedDict, tuple: _GroupedTuple, list: _GroupedList}


def connected(ties: Sequence[Sequence[Any]]) -> Numbers:
    """A number for each example, in order of appearance. Examples that share a tie share it."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first: dict[Any, int] = {}
    links = [(n, first.setdefault(tie, n)) for n, own in enumerate(ties) for tie in own]
    graph = coo_array((np.ones(len(links)), np.array(links).T), shape=(len(ties),) * 2)
    return connected_components(graph, directed=False)[1].astype(np.int64)


def some_rows(batch: Any, rows: list[int], count: int) -> Any:
    """A batch of the same form with only these of its `count` examples."""

    def taken(x: Any, outermost: bool = False) -> Any:
        if isinstance(x, Mapping):
            kept = copy.copy(x) if isinstance(x, MutableMapping) else {}
            kept.update({key: taken(column) for key, column in x.items()})
            return kept
        if outermost and _has_parts(x, count):
            return getattr(type(x), "_make", type(x))(map(taken, x))
        if not _is_column(x, count):
            return x
        return type(x)(x[row] for row in rows) if isinstance(x, list | tuple) else x[rows]

    if len(rows) == count:
        return batch
    fewer = taken(batch, outermost=True)
    if labels := getattr(batch, _LABELS, None):
        setattr(fewer, _LABELS, taken(labels))
    return fewer


def _columns(batch: Any, count: int) -> Any:
    """Without what is said of the whole batch, such as `tag_names`."""
    if isinstance(batch, Mapping):
        return {key: x for key, x in batch.items() if _is_column(x, count)}
    return tuple(x for x in batch if _is_column(x, count)) if _has_parts(batch, count) else batch


def _has_parts(batch: Any, count: int) -> bool:
    return isinstance(batch, list | tuple) and _is_column(batch[0], count)


def _is_column(x: Any, count: int) -> bool:
    listed = isinstance(x, list | tuple) and len(x) == count
    return listed or isinstance(x, Mapping) or getattr(x, "shape", ())[:1] == (count,)


def is_missing(label: Any) -> bool:
    """Whether it is `None`, NaN, or one of pandas's missing values."""
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def _label(value: Any) -> str:
    value = value.tolist() if isinstance(value, Tensor | np.generic | np.ndarray) else value
    if is_missing(value):
        raise ValueError("groups needs a label for every example, and one is missing.")
    return repr(value)


def _identity(example: Any, label: str | None) -> Identity:
    if not isinstance(example, Mapping):
        prompt, *rest = example if isinstance(example, tuple) else [example]
        # In (a, b, label), b is an input too. A number after the label may be an index.
        more = [*takewhile(lambda x: _kind(x) == _kind(prompt), rest[:-1])]
        kept = [x for n, x in enumerate(rest) if n < max(len(more), 1) or getattr(x, "shape", None)]
        forms = _prompts(prompt) if isinstance(prompt, Mapping) else {"": _hash(prompt)}
        return Identity(_hash([prompt, kept]), tuple(forms.values()), None, _hash(more), label)
    prompts, twin, ids = _prompts(example), example.get(COUNTERFACTUAL), example.get("input_ids")
    if isinstance(twin, list | tuple) and ids is not None:
        twin = torch.tensor(twin, device="cpu")
    if isinstance(twin, Tensor) and ids is not None and twin.shape == ids.shape:
        twin = {**example, "input_ids": twin}  # padded as the prompt is
    if twin is not None:
        twin = list(_prompts(twin).values())[-1] if isinstance(twin, Mapping) else _hash(twin)
    # Other inputs, such as an image. What has the tokens' shape would differ with the padding.
    beside = _hash(
        [
            x
            for key, x in example.items()
            if key not in (*prompts, COUNTERFACTUAL, *_ANSWERS)
            if key in INPUT_KEYS or getattr(x, "shape", ()) not in ((), getattr(ids, "shape", ()))
        ]
    )
    key = _hash([prompts, beside, [example.get(name) for name in _ANSWERS]])
    return Identity(key, tuple(prompts.values()), twin, beside, label)


def _kind(part: Any) -> tuple[Any, ...]:
    return type(part), getattr(part, "shape", None), getattr(part, "dtype", None)


def _prompts(example: Mapping[str, Any]) -> dict[str, str]:
    """A hash of its main input in each form, with the tokens last and without their padding."""
    forms = {key: _hash(example[key]) for key in ("text", SIDES[0]) if key in example}
    if (ids := example.get("input_ids")) is not None:
        mask = example.get("attention_mask")
        forms["input_ids"] = _hash(ids if mask is None else ids[mask != 0])
    if not forms and (key := next((key for key in INPUT_KEYS if key in example), None)):
        return {key: _hash(example[key])}
    return forms or {"": _hash({k: x for k, x in example.items() if not _INDEX.search(str(k))})}


def _hash(value: Any) -> str:
    """What cannot be read, such as an object of the user's, equals nothing else."""
    parts = [x.item() if isinstance(x, np.generic) else x for x in leaves(value)]
    readable = all(isinstance(x, Tensor | np.ndarray) or is_plain(x) for x in parts)
    return digest(list(map(_as_float32, parts))) if readable else uuid.uuid4().hex


def _as_float32(x: Any) -> Any:
    """A copy in double precision is the same example."""
    if isinstance(x, np.ndarray) and x.dtype == np.float64:
        return x.astype(np.float32)
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.float64 else x

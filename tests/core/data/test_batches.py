import itertools
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from compolens.core.data.batches import digest, leaves, to_device
from compolens.core.data.stream import Batches

KINDS = {
    "tensor": lambda n: torch.arange(n),
    "array": lambda n: torch.arange(n).numpy(),
    "strings": lambda n: list(map(str, range(n))),
    "torch": lambda n: TensorDataset(torch.arange(n)),
    "datasets": lambda n: datasets.Dataset.from_dict({"x": range(n)}),
    "streaming": lambda n: datasets.Dataset.from_dict({"x": range(n)}).to_iterable_dataset(),
}


def examples(batches):
    parts = [leaf for batch in batches for leaf in leaves(batch)]
    return [int(x) for part in parts for x in ([part] if isinstance(part, str) else part)]


@given(st.sampled_from(list(KINDS)), st.integers(1, 20), st.integers(1, 7))
def test_each_pass_holds_every_example_once(kind, count, size):
    batches = Batches(KINDS[kind](count), size)
    assert examples(batches) == list(range(count))
    forever = batches.forever(0)
    for _ in range(2):
        assert sorted(examples(itertools.islice(forever, -(-count // size)))) == list(range(count))


def test_nested_batches_move_and_keep_their_classes():
    @dataclass(frozen=True)
    class Record:
        values: torch.Tensor

    pair = namedtuple("pair", "record text")
    batch = {"pair": pair(Record(torch.ones(2)), "word")}
    moved = to_device(batch, torch.device("meta"))["pair"]
    assert (moved.record.values.device.type, moved.text) == ("meta", "word")
    assert batch["pair"].record.values.is_cpu


def test_a_digest_tells_values_shapes_and_types_apart():
    x = torch.zeros(2, 3)
    different = [x, x.T, x.int(), x + 1e-30, (x, 1), (x, True), (x, "1")]
    assert len(set(map(digest, different))) == len(different)


@pytest.mark.parametrize("name", ["data", "validation"])
def test_the_name_does_not_decide_whether_a_needless_batch_size_is_refused(name):
    ready = [torch.arange(3), torch.arange(3, 6)]
    with pytest.raises(ValueError, match=f"but {name} is a list"):
        Batches(ready, 2, name=name)
    assert list(map(len, Batches(ready, 2, name=name, may_be_batched=True))) == [3, 3]


def test_a_dict_of_splits_is_refused():
    with pytest.raises(TypeError, match="several splits, pick one"):
        Batches(datasets.DatasetDict(train=KINDS["datasets"](3)), 2)


@pytest.mark.parametrize(
    ("count", "options", "refused"),
    [
        (10, {}, True),
        (12, {}, False),
        (10, {"even_batches": False}, False),
        (10, {"drop_last": True}, False),
        (10, {"num_processes": 1}, False),
        (10, {"split_batches": True}, False),
        (11, {"split_batches": True}, True),
    ],
)
def test_a_loader_is_refused_just_if_accelerate_repeats_examples(count, options, refused):
    from accelerate.data_loader import prepare_data_loader

    options = {"num_processes": 2, "put_on_device": False} | options
    loader = torch.utils.data.DataLoader(range(count), 2, drop_last=options.pop("drop_last", False))
    ranks = range(options["num_processes"])
    shares = [prepare_data_loader(loader, process_index=rank, **options) for rank in ranks]
    seen = torch.cat([batch for share in shares for batch in share])
    assert (len(seen.unique()) < len(seen)) == refused
    for share in shares:
        with pytest.raises(ValueError, match="even_batches") if refused else nullcontext():
            Batches(share)

"""Which errors are blamed on skipping blocks."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from compolens.batch.batch import Batch
from compolens.hosts.adapters.detect import host_of
from compolens.run.passes import Passes, SkippingFailed


class Blocks(nn.Module):
    """Calls `check(number of blocks that really ran)` before its last block."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.ran, self.check = [], lambda count: None
        for block in self.blocks:
            block.register_forward_pre_hook(lambda *_: self.ran.append(1))

    def forward(self, x):
        self.ran.clear()
        x = self.blocks[1](self.blocks[0](x))
        self.check(len(self.ran))
        return self.blocks[2](x)


def read_last_site(check):
    model = Blocks()
    passes = Passes(host_of(model), [Batch.of(model, torch.ones(2, 4))], "blocks.*", None, 1e6)
    with passes.open(0):
        for site in ("blocks.0", "blocks.1"):
            list(passes.read(site))
        model.check = check
        return list(passes.read("blocks.2"))


def test_an_error_that_only_skipping_causes_asks_for_a_plain_run():
    with pytest.raises(SkippingFailed):
        read_last_site(lambda count: 1 / count)


def test_an_error_that_a_plain_run_has_too_is_raised_as_it_is():
    with pytest.raises(KeyError, match="the model's own"):
        read_last_site(lambda count: {}["the model's own"])


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, MemoryError, RuntimeError])
def test_running_out_of_memory_is_raised_at_once(kind):
    counts = []

    def check(count):
        counts.append(count)
        if kind is RuntimeError:
            torch.empty(2**60, dtype=torch.uint8)  # refused by the CPU's allocator
        raise kind

    with pytest.raises(kind):
        read_last_site(check)
    assert counts == [0]


@pytest.mark.parametrize("skips_matter", [False, True])
def test_noise_between_two_plain_runs_is_not_blamed_on_skipping(skips_matter):
    model, noise = Blocks(), torch.Generator().manual_seed(0)

    def jitter(_, __, output):
        wrong = skips_matter and len(model.ran) < 3
        return output + 1e-3 * torch.randn(output.shape, generator=noise) + 0.1 * wrong

    model.blocks[2].register_forward_hook(jitter)
    passes = Passes(host_of(model), [Batch.of(model, torch.ones(50, 4))], "blocks.*", None, 1e6)
    with passes.open(0):
        for site in passes.shapes:
            list(passes.read(site))
        with pytest.raises(SkippingFailed) if skips_matter else nullcontext():
            passes.confirm()

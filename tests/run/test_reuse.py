import pytest
import torch
from torch import nn

from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.reuse import SharedProducts


@pytest.mark.parametrize("gigabytes", [1, 1e-5])
@torch.no_grad()
def test_shared_products_are_the_plain_ones_whatever_is_done_to_them(gigabytes):
    torch.manual_seed(0)
    layer, pool = nn.Linear(512, 256), torch.randn(30, 512)
    shared = SharedProducts(layer, Budget.of(gigabytes))
    for step in range(40):
        x = pool[torch.randint(30, (2, step % 7 + 1))]
        if step == 20:
            layer.weight.mul_(2)
        expected = layer(x)
        with shared.active(), shared.keeping() if step % 3 else torch.no_grad():
            found = layer(x)
        torch.testing.assert_close(found, expected)
        found.zero_()
    assert shared.reused > shared.computed if gigabytes == 1 else shared.reused < shared.computed

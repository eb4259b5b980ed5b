"""The untrained copy: as random as shuffled weights, in the memory of one block."""

import pytest
import torch
from torch import nn

from compolens.composition import untrained
from compolens.hosts.adapters.detect import host_of

from checks import untouched


@pytest.mark.parametrize("period", [untrained._PERIOD, 8 * 509])
def test_weights_are_random_and_keep_the_scale_of_their_kind(period, monkeypatch):
    monkeypatch.setattr(untrained, "_PERIOD", period)
    torch.manual_seed(0)
    blocks = [nn.ModuleDict({k: nn.Linear(96, 96) for k in ("up", "down")}) for _ in range(8)]
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    for block in blocks:
        block.up.weight.data = 5 * torch.randn(96, 1) * torch.randn(96).sign()  # of rank 1
    with untouched(model), untrained.untrained(host_of(model), 0):
        up, down = ([block[kind].weight for block in blocks] for kind in ("up", "down"))
    for kind, drawn in {"up": up, "down": down}.items():
        real = torch.stack([block[kind].weight.detach() for block in blocks])
        assert all(x.std() == pytest.approx(float(real.std()), rel=0.1) for x in drawn)
        assert all(torch.linalg.matrix_rank(x) >= 95 for x in drawn)
        alike = torch.stack([*drawn, real[0]]).flatten(1).corrcoef() - torch.eye(9)
        assert alike.abs().max() < 0.08
        assert not any(x.requires_grad for x in drawn)
        held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in drawn}
        assert sum(held.values()) <= real[0].nbytes + 2 * 4 * period

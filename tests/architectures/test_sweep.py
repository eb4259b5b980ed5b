"""One model of each kind. `make architectures` checks them all."""

import pytest
import torch

import compolens as cl

from architectures import cells, sweep

NO_EDGES = {"edge": "refused"}
# What each one stands for, and the cells that it must refuse or has no oracle for.
KINDS = [
    ("gpt2", "causal", False, {}),  # fused projections
    ("llama", "causal", True, {}),  # grouped queries
    ("olmo2", "causal", False, NO_EDGES),  # a norm over all heads
    ("mixtral", "causal", True, NO_EDGES),  # experts
    ("deepseek_v3", "causal", False, NO_EDGES),  # latent attention
    ("opt", "causal", False, {}),  # a row for each token
    ("mamba", "causal", False, {"head": "no oracle"} | NO_EDGES),
    ("diffllama", "causal", False, {"head": "refused"} | NO_EDGES),
    ("t5", "seq2seq", True, NO_EDGES),
    ("bart", "seq2seq", False, {"padding": "refused"} | NO_EDGES),
    ("roberta", "masked", False, {}),
    ("bert", "classifier", False, {"padding": "refused"}),
    ("llava", "images", False, {}),
    ("swin_tiny_patch4_window7_224", "timm", False, {"padding": "no oracle"} | NO_EDGES),
    ("vit_base_patch16_reg4_gap_256", "timm", False, {"padding": "no oracle"}),
]


@pytest.mark.parametrize(("kind", "family", "bridged", "others"), KINDS, ids=[k[0] for k in KINDS])
def test_each_cell_is_right_or_refused(kind, family, bridged, others):
    _, row = sweep.row((kind, family, bridged))
    expected = dict.fromkeys(cells.cells_of(family), "right") | others
    assert {cell: outcome for cell, (outcome, _) in row.items()} == expected, row


@pytest.mark.parametrize("cell", ["head", "neuron", "weights"])
def test_a_mask_that_does_nothing_is_found_wrong(cell, monkeypatch):
    for block in ("only", "ablated"):
        monkeypatch.setattr(cl.Subnetwork, block, lambda *_: torch.no_grad())
    assert cells.outcome(cell, cells.Subject("gpt2", "causal"))[0] == "wrong"

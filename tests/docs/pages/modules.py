"""The pages on modules and on training sets."""

import pandas
import torch
import transformers
from torch import nn

import compolens as cl


def latent_support():
    made = yield {}
    cache = made["cache"]
    torch.testing.assert_close(cache["hook_parts.0"] + cache["hook_parts.1"], made["outputs"])


def meta_learners():
    made = yield {}
    assert (made["outputs"] - made["new_y"]).square().mean() < 0.01


class OwnHypernetwork(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.encoder, self.generator = nn.Linear(8, 4), nn.Linear(4, 48, bias=False)
        self.generator.weight.data = modules.mT.flatten(1).T

    def forward(self, x, code=None):
        weights = self.generator(self.encoder(x) if code is None else code)
        return (weights.unflatten(-1, (6, 8)) @ x[..., None])[:, :3, 0]


def recovery():
    modules = torch.randn(4, 8, 6)
    made = yield {"model": OwnHypernetwork(modules), "batches": [torch.randn(24, 8)]}
    assert made["error"] < 1e-3
    truth = {"true_modules": modules, "true_codes": made["codes"]}
    assert cl.module_alignment(made["weights"], layout="out_in", **truth) > 0.999


def factors():
    made = yield {}
    assert len(made["report"].repair) == 2


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    ids = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    made = yield {
        "model": transformers.MixtralForCausalLM(config),
        "batches": [{"input_ids": ids, "correct": [7] * 16, "incorrect": [8] * 16}],
        "table": pandas.DataFrame(ids, columns=["first", "second"]),
    }
    assert len(made["probe"].to_frame()) == 8 * 8

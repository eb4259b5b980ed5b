"""Data for scrubbers, and the oracle: LEACE from its formula, with one whole pass for each site."""

from contextlib import ExitStack

import pytest
import torch

import compolens as cl

import cases
from cases import CASES, tokens


def tagged(count=6, shape=(8, 7)):
    return [{"input_ids": (ids := tokens(seed, shape)), "tags": ids % 3} for seed in range(count)]


def fit(model, data, **options):
    return cl.fit_scrubber(model, data, **{"progress": False} | options)


def block_sites(name):
    """Sites inside and at the end of both blocks of a language case."""
    if name.startswith(("bridge", "hooked")):
        return ["blocks.*.hook_resid_post", "blocks.?.hook_attn_out"]
    return ["model.layers.?", "model.layers.?.mlp"] if "llama" in name else ["*.h.?", "*.h.?.mlp"]


def sites_of(case):
    return block_sites(next(name for name in CASES if CASES[name] is case))


SEQUENCE_TO_SEQUENCE = [
    pytest.param(cases.t5, "encoder.block.?", "decoder.block.?", id="hf"),
    pytest.param(cases.t5_envoy, "encoder.block.?", "decoder.block.?", id="nnsight"),
    pytest.param(
        cases.t5_bridge, *(f"{s}coder_blocks.?.hook_out" for s in ("en", "de")), id="bridge"
    ),
    pytest.param(
        cases.hooked_t5,
        *(f"{side}coder.?.hook_resid_post" for side in ("en", "de")),
        id="hooked",
        marks=pytest.mark.legacy,
    ),
]


def leace(x, z):
    """`erase(x)`, by the formula of Belrose et al., with concept-erasure's own shrinkage."""
    from concept_erasure import optimal_linear_shrinkage

    x, z = x.double(), z.double()
    mean = x.mean(0)
    covariance = optimal_linear_shrinkage(torch.cov(x.T, correction=0), len(x))
    cross = (x - mean).T @ (z - z.mean(0)) / len(x)
    inverse = torch.linalg.inv(covariance)
    removed = cross @ torch.linalg.pinv(cross.T @ inverse @ cross, rtol=1e-9) @ cross.T @ inverse
    return lambda y, _=None: (y.double() - (y.double() - mean) @ removed.T).to(y.dtype)


def slow_scrubbing(model, data, sites):
    """A block with every site erased, each fitted under the earlier ones."""
    stack = ExitStack()
    z = torch.nn.functional.one_hot(torch.cat([batch["tags"] for batch in data]).flatten())
    for site in sites:
        x = cl.read_activations(model, data, sites=site, progress=False)[site]
        stack.enter_context(cl.edited(model, sites=site, edit=leace(x.flatten(0, -2), z)))
    return stack


def class_gap(x, tags):
    """The furthest that a class's mean lies from the overall mean, relative to the spread."""
    x, tags = x.reshape(tags.numel(), -1).double(), tags.flatten()
    x, tags = x[tags >= 0], tags[tags >= 0]
    gaps = [(x[tags == tag].mean(0) - x.mean(0)).norm() for tag in tags.unique()]
    return float(max(gaps) / x.std(0).norm())

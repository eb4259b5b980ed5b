"""The two forms of the search give the same result: compiled loops, and array operations."""

import sys

import numpy as np
import pytest
import torch

import compolens as cl
from compolens.neurons import jit
from compolens.neurons.activations import on_device, top_values

OPTIONS = {
    "upsampled": {"top_fraction": 0.1},
    "upsampled range": {"threshold": (0.0, 1.0), "beam": 2},
    "tokens": {"top_fraction": 0.3, "length": 4, "beam": 3},
    "bool": {"beam": 40},
    "samples": {"top_fraction": 0.9, "held_out": 0},
    "exact": {"beam": None, "threshold": 0.0, "length": 2},
}


def problem(kind, seed):
    """Few values and repeated concepts, so that there are many ties."""
    rng = np.random.default_rng(seed)
    position = {"tokens": (7,), "samples": ()}.get(kind, (6, 9))
    masks = rng.random((6, 30, *position)) < rng.random((6, 1, *[1] * len(position)))
    masks[3], masks[4] = masks[0], False
    grid = (2, 3) if kind.startswith("upsampled") else position
    values = torch.from_numpy(rng.normal(size=(30, 5, *grid)).round(1)).float()
    values[:, 0], values[:, 1] = 0, -values[:, 1].abs()
    if grid == position:
        values[:, 2] += 3 * torch.from_numpy(masks[0] & ~masks[1])
    padding = {"mask": np.arange(7) < rng.integers(2, 8, (30, 1))} if kind == "tokens" else {}
    named = {f"c{index}": mask for index, mask in enumerate(masks)}
    return values > 0.5 if kind == "bool" else values, named, OPTIONS[kind] | padding


def explained(kind, seed):
    values, masks, options = problem(kind, seed)
    result = cl.explain(values, cl.Concepts.from_masks(masks), progress=False, **options)
    return result._record["formulas"], result._tensors


def require_same(ours, theirs):
    assert ours[0] == theirs[0]
    assert any(ours[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", OPTIONS)
def test_torch_operations_give_exactly_what_the_loops_give(kind, monkeypatch):
    monkeypatch.setenv("COMPOLENS_SEARCH", "numba")
    expected = [explained(kind, seed) for seed in range(6)]
    monkeypatch.setenv("COMPOLENS_SEARCH", "torch")
    monkeypatch.setattr(jit._Kernel, "_compile", None)
    monkeypatch.setattr(top_values.LoopSieve, "__call__", None)
    monkeypatch.setattr("compolens.neurons.search.counting.Counter._counted", None)
    for seed, theirs in enumerate(expected):
        if seed == 3:  # from here on, in many batches, pages and chunks, and as on a GPU
            monkeypatch.setattr(sys.modules["compolens.neurons.explain"], "_VALUES_AT_ONCE", 70)
            monkeypatch.setattr("compolens.neurons.search.batched_beam._SCIPY_READS", ())
            monkeypatch.setattr(top_values, "PAGE_BYTES", 500)
            monkeypatch.setattr(on_device, "VALUES_AT_ONCE", 200)
        require_same(explained(kind, seed), theirs)


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("COMPOLENS_SEARCH", "cuda")
    with pytest.raises(ValueError, match="'numba' or 'torch'"):
        explained("bool", 0)


def test_a_kernel_compiles_once_that_pays_and_says_so_even_with_nowhere_to_cache(
    monkeypatch, capsys
):
    monkeypatch.delenv("COMPOLENS_SEARCH", raising=False)
    for name, value in {"spent": 0, "pays": False, "looked": True, "announced": False}.items():
        monkeypatch.setattr(jit._Account, name, value)
    monkeypatch.setattr(jit, "_kernels", [])
    total = jit.kernel(eval("lambda values: values.sum()"))  # with no file, it cannot be cached
    assert (total(np.ones(5)), total._compiled, capsys.readouterr().err) == (5, None, "")
    assert not total.is_on_disk()
    jit._Account.spent += jit.COMPILING
    assert total(np.ones(7)) == 7
    assert "compiling" in capsys.readouterr().err

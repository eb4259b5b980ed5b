"""Bool activations are stored as runs, and must give what the same floats give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compolens as cl
from compolens.neurons.activations import top_values


@given(
    st.sampled_from([1, 2, 5, 63, 64, 65, 128]),
    st.sampled_from([0.05, 0.5, 0.95]),
    st.booleans(),
    st.integers(0, 99),
)
def test_bool_activations_equal_thresholded_floats(positions, share, paged, seed):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.rand(4, 30, positions, generator=generator) < 0.5
    active = torch.rand(30, 3, positions, generator=generator) < share
    concepts = cl.Concepts.from_masks(dict(zip("abcd", masks, strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPOLENS_SEARCH", "numba")
        patch.setattr(top_values, "PAGE_BYTES", 8 if paged else 2**26)
        found = cl.explain(active, concepts, progress=False)
    expected = cl.explain(active.float(), concepts, threshold=0, progress=False)
    assert found.to_frame().equals(expected.to_frame())

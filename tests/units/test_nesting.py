"""Nested blocks, and what results record of the blocks that they were made in."""

import copy

import pytest
import torch

import compolens as cl
from compolens.tasks import teachers

import cases
from cases import CASES, LENS, output, params, tokens
from checks import assert_different, assert_same, find, untouched
from scrubbing import fit, tagged

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")
HEADS, QUIET = [(0, 1), (0, 3), (1, 2)], {"progress": False}
CODES = teachers.all_masks(4, 3).float()


def means(model, seed, **options):
    return cl.heads_at_mean(model, [tokens(seed)], **options, **QUIET)


def test_of_two_blocks_of_means_the_inner_one_decides(language):
    model = language.build()
    circuit, alone = cl.Subnetwork.from_heads(model, HEADS), []
    for seed in (1, 2):
        with means(model, seed), circuit.only(model):
            alone.append(output(model, tokens()))
    assert_different(*alone)
    with untouched(model), circuit.only(model), means(model, 1):
        with means(model, 2):
            assert_same(output(model, tokens()), alone[1])
        assert_same(output(model, tokens()), alone[0])


def test_of_two_replacements_the_inner_one_decides():
    model = cases.transformer()
    scrubber = fit(model, tagged(), sites="*.h.0")
    with scrubber.counterfactual(1).applied(model):
        expected = output(model, tokens())
    with scrubber.counterfactual(0).applied(model), scrubber.counterfactual(1).applied(model):
        torch.testing.assert_close(output(model, tokens()), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("name", params(LENS))
def test_means_hold_whenever_use_attn_result_is_switched(name, by_position):
    model = CASES[name].build()
    circuit = cl.Subnetwork.from_heads(model, HEADS)
    with circuit.only(model):
        at_zero = output(model, tokens())
        with means(model, 1, by_position=by_position):
            expected = output(model, tokens())
            model.set_use_attn_result(True)
            assert_same(output(model, tokens()), expected)
        with means(model, 1, by_position=by_position):
            assert_same(output(model, tokens()), expected)
            model.set_use_attn_result(False)
            assert_same(output(model, tokens()), expected)
    assert_different(at_zero, expected)


def test_means_by_position_refuse_left_padding():
    model = cases.transformer()
    circuit, mask = cl.Subnetwork.from_heads(model, HEADS), torch.ones_like(tokens()).triu()
    with means(model, 1, by_position=True), circuit.only(model):  # noqa: SIM117
        with pytest.raises(ValueError, match="no padding"):
            model(tokens(), attention_mask=mask)


def test_a_copy_made_inside_a_block_is_plain():
    model = cases.transformer()
    with means(model, 1), cl.Subnetwork.from_heads(model, HEADS).only(model):
        twin = copy.deepcopy(model)
        assert "interventions" not in find(twin, [tokens()], loss=cases.loss).settings
        twin_output = output(twin, tokens())
    assert_same(twin_output, output(model, tokens()))


def agrees(model, batch):
    return (output(model, batch)[:, -1, 3] > 0).float()


def results_of(model):
    site, data, options = "transformer.h.1", [tokens(shape=(14, 7))], {"true_codes": CODES} | QUIET
    scrubber = fit(model, tagged(), sites=site)
    vectors = cl.fit_task_vectors(model, data, site=site, **options)
    parts = dict.fromkeys("ab", cl.Subroutine(data, data, [tokens(7)]))
    concepts = cl.Concepts.from_masks({"even": torch.arange(14) % 2 == 0})
    return [
        find(model, data, loss=cases.loss, weights="*.1.mlp.*"),
        scrubber,
        scrubber.interchange(model, tokens()),
        cl.causal_test(model, {"test": data}, scrubbers=scrubber, score=agrees, **QUIET),
        vectors,
        cl.task_vector_test(
            model, data, vectors=vectors, score=agrees, true_codes=torch.ones(14, 4), **QUIET
        ),
        cl.structural_test(model, parts, loss=cases.loss, score=agrees, stop_early=True, **QUIET),
        cl.explain_neurons(model, data, site=site, concepts=concepts, pool="max", **QUIET),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_result_records_the_blocks_that_it_was_made_in(tmp_path):
    model = cases.transformer()
    circuit, scrubber = cl.Subnetwork.from_heads(model, HEADS), fit(model, tagged(), sites="*.h.0")
    assert not any("interventions" in result.settings for result in results_of(model))
    with means(model, 1), circuit.ablated(model), scrubber.applied(model):
        results = results_of(model)
    for result in results:
        result.save(folder := tmp_path / type(result).__name__)
        loaded = type(result).load(folder)
        first, second, third = (b["description"] for b in loaded.settings["interventions"])
        assert first == "masked heads at their mean"
        assert (second.endswith("removed"), third.startswith("erasure of")) == (True, True)
        assert first in str(loaded), type(result)
        assert first in loaded._repr_html_()


def test_the_record_tells_blocks_apart_and_leaves_out_paused_masks():
    model = cases.transformer()
    circuit, scrubber = cl.Subnetwork.from_heads(model, HEADS), fit(model, tagged(), sites="*.h.0")

    def record(block):
        with block:
            found = find(model, [tokens()], method="magnitude", density=0.1, weights="*.mlp.*")
        return str(found.settings.get("interventions"))

    blocks = [means(model, 1), means(model, 2), circuit.only(model), circuit.ablated(model)]
    blocks += [circuit.control().only(model), scrubber.control().applied(model)]
    blocks += [scrubber.applied(model, positions=at) for at in (None, 1, slice(1), slice(2))]
    assert len(set(map(record, blocks))) == len(blocks)
    assert record(means(model, 1)) == record(means(model, 1))
    with circuit.only(model):
        assert record(cl.unmasked(model)) == "None"

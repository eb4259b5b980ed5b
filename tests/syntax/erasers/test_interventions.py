import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl
from compolens.hosts.adapters.detect import host_of

import cases
from cases import CASES, LENS, output, params, tokens
from checks import assert_different, assert_same, random_subnetwork, untouched
from dense import randn
from scrubbing import SEQUENCE_TO_SEQUENCE, fit, sites_of, tagged

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")
MODEL = nn.Sequential(nn.Identity())
TAGS = torch.arange(4000).view(500, 8) % 3
X = (randn(500, 8, 12) + 3 * F.one_hot(TAGS, 12)) @ randn(12, 12, seed=1) + 5
MASK = torch.tensor([[0, 1, 0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 0, 0, 0, 1, 0]]).bool()


@pytest.fixture(scope="module")
def scrubber():
    return fit(MODEL, [(X, TAGS)], labels=lambda batch: batch[1], sites="0")


def under(change, x, **options):
    with change.applied(MODEL, **options):
        return MODEL(x)


def variants(scrubber, model):
    """Each kind of intervention, with the positions to make it at."""
    swap = scrubber.interchange(model, tokens(5, (2, 9)))
    moved = scrubber.interchange(model, tokens(5, (2, 9)), positions=[0, 4])
    return [
        (scrubber, None),
        (scrubber.control(), slice(3, None)),
        (scrubber.mean_ablation(), [2, 8]),
        (scrubber.counterfactual(1, strength=3), MASK),
        (swap, None),
        (moved, MASK),
    ]


def test_a_control_removes_as_many_whitened_directions_and_spares_the_feature(scrubber):
    x = X.flatten(0, 1).double()
    whiten = torch.linalg.inv(torch.linalg.cholesky(torch.cov(x.T)))
    for change in (scrubber, scrubber.control(seed=0), scrubber.control(seed=1)):
        after = under(change, X).flatten(0, 1).double()
        variances = torch.linalg.eigvalsh(torch.cov(whiten @ after.T))
        assert (variances < 1e-6).sum() == 2
        assert variances[2:].median() == pytest.approx(1, abs=0.01)
        assert_same(after.mean(0).float(), x.mean(0).float())
        probe = torch.linalg.lstsq(
            F.pad(after, (0, 1), value=1),
            F.one_hot(TAGS.flatten()).double(),
            rcond=1e-5,
            driver="gelsd",
        )
        right = (F.pad(after, (0, 1), value=1) @ probe.solution).argmax(1) == TAGS.flatten()
        assert (right.float().mean() > 0.7) == (change is not scrubber)
    assert torch.equal(under(scrubber.control(seed=1), X), under(scrubber.control(seed=1), X))
    assert_different(under(scrubber.control(seed=1), X), under(scrubber.control(seed=2), X))


def test_all_seeds_of_a_control_share_one_decomposition(scrubber, monkeypatch):
    first = under(scrubber.control(seed=5), X)
    monkeypatch.setattr(torch.linalg, "eigh", None)
    assert_different(under(scrubber.control(seed=6), X), first)


def test_a_control_does_not_waste_itself_on_directions_without_variance():
    x = (randn(500, 8, 4) + F.one_hot(TAGS, 4)) @ torch.linalg.qr(randn(40, 4)).Q.T
    found = fit(MODEL, [(x, TAGS)], labels=lambda batch: batch[1], sites="0")
    after = under(found.control(), x).flatten(0, 1)
    assert (torch.linalg.eigvalsh(torch.cov(after.T)) > 1e-4).sum() == 2


def test_a_counterfactual_moves_every_class_to_the_chosen_ones_mean(scrubber):
    for value in (2, "2", [0, 0, 1]):
        after = under(scrubber.counterfactual(value), X)
        for tag in range(3):
            torch.testing.assert_close(
                after[tag == TAGS].mean(0), X[TAGS == 2].mean(0), atol=1e-3, rtol=0
            )
    torch.testing.assert_close(under(scrubber, after), under(scrubber, X), atol=1e-3, rtol=0)
    assert_same(under(scrubber.counterfactual(2, strength=0), X), under(scrubber, X))
    with pytest.raises(ValueError, match="one of '0', '1', '2'"):
        scrubber.counterfactual("Plur")


@pytest.mark.parametrize("value", [0, 1, 4.5])
def test_a_counterfactual_sets_a_number(value):
    depth = randn(500, 8) + 2
    x = torch.cat([depth[..., None], randn(500, 8, 3, seed=1)], -1)
    found = fit(MODEL, [(x, depth)], labels=lambda batch: batch[1], sites="0")
    assert (under(found.counterfactual(value), x)[..., 0] - value).abs().max() < 0.1


def test_mean_ablation_and_positions(scrubber):
    for positions, chosen in [(1, [1]), ([-1, 2], [2, 7]), (slice(-3, None, 2), [5, 7])]:
        expected = X[:3].clone()
        expected[:, chosen] = X.mean((0, 1))
        assert_same(under(scrubber.mean_ablation(), X[:3], positions=positions), expected)
    mask = MASK[:, :8]
    expected = torch.where(mask[..., None], under(scrubber, X[:2]), X[:2])
    assert torch.equal(under(scrubber, X[:2], positions=mask), expected)


def test_an_interchange_takes_the_feature_and_keeps_the_rest(scrubber):
    base, source = X[:2], X[10:12]
    feature = source - under(scrubber, source)
    assert_same(under(scrubber.interchange(MODEL, source), base), under(scrubber, base) + feature)
    expected = base.clone()
    expected[:, 5] = under(scrubber, base)[:, 5] + feature[0, 2]
    one = scrubber.interchange(MODEL, source[:1], positions=2)
    assert_same(under(one, base, positions=5), expected)
    with pytest.raises(ValueError, match="as many positions"):
        under(one, base, positions=[4, 5])


@pytest.mark.parametrize(
    ("positions", "error", "message"),
    [
        (20, ValueError, "never reached"),
        (MASK, ValueError, "2 rows, but the model runs on 4"),
        (MASK.long(), TypeError, r"\.bool\(\)"),
        ("last", ValueError, "regions of this pass are unknown"),
    ],
)
def test_wrong_positions_are_refused(scrubber, positions, error, message):
    with pytest.raises(error, match=message):
        under(scrubber, X[:4], positions=positions)


def test_hugging_face_generation_with_a_cache_equals_that_without(language):
    model = language.build()
    if (generator := host_of(model).generator) is None:
        pytest.skip("not a Hugging Face model")
    scrubber = fit(model, tagged(), sites=sites_of(language))

    def scores(beams, cache):
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams, "use_cache": cache}
        result = generator.generate(
            tokens(3, (2, 6)), **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(result.logits)

    for change, positions in variants(scrubber, model):
        for beams in (1, 3):
            with change.applied(model, positions=positions):
                cached, uncached = scores(beams, True), scores(beams, False)
            torch.testing.assert_close(cached, uncached, rtol=1e-3, atol=1e-3)
            assert_different(cached, scores(beams, True))


@pytest.mark.parametrize("name", params(LENS))
def test_transformer_lens_generation_equals_one_pass_over_its_output(name):
    model = CASES[name].build()
    if name.startswith("hooked"):  # its own cache shifts learned positions if it has no tokenizer
        model = cases.hooked_transformer(
            positional_embedding_type="rotary", n_key_value_heads=model.cfg.n_key_value_heads
        )
    scrubber = fit(model, tagged(), sites=sites_of(CASES[name]))
    options = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False}
    for change, positions in variants(scrubber, model):
        with untouched(model), change.applied(model, positions=positions):
            generated = model.generate(tokens(3, (2, 6)), **options).clone()
            assert torch.equal(model(generated)[:, 5:-1].argmax(-1), generated[:, 6:])


@pytest.mark.parametrize(("build", "encoder", "decoder"), SEQUENCE_TO_SEQUENCE[:3])
def test_an_encoder_decoder_searches_beams_under_both_sides(build, encoder, decoder):
    model = build()
    data = [batch | {"labels": batch["input_ids"]} for batch in tagged()]
    first, second = (fit(model, data, sites=sites) for sites in (encoder, decoder))

    def scores(cache):
        options = {"max_new_tokens": 9, "min_new_tokens": 9, "num_beams": 3, "use_cache": cache}
        result = host_of(model).generator.generate(
            tokens(3, (2, 9)), **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(result.logits)

    with first.applied(model, positions=MASK):
        encoder_only = scores(True)
        with second.counterfactual(0).applied(model, positions=MASK):
            both = scores(True)
            torch.testing.assert_close(both, scores(False), rtol=1e-3, atol=1e-3)
    assert_different(encoder_only, scores(True))
    assert torch.equal(both[0], encoder_only[0])
    assert_different(both[1], encoder_only[1])


def test_interventions_stack_with_a_subnetwork_in_either_order(language):
    model, batch = language.build(), tokens(1, (2, 9))
    subnet = random_subnetwork(model)
    pruned = language.zeroed(subnet.masks)
    with subnet.only(model):
        scrubber = fit(model, tagged(), sites=sites_of(language))
        ours = variants(scrubber, model)
    theirs = variants(fit(pruned, tagged(), sites=sites_of(language)), pruned)
    for (change, at), (oracle, _) in zip(ours, theirs, strict=True):
        with oracle.applied(pruned, positions=at):
            expected = output(pruned, batch)
        with untouched(model), subnet.only(model), change.applied(model, positions=at):
            assert_same(output(model, batch), expected)
        with change.applied(model, positions=at), subnet.only(model):
            assert_same(output(model, batch), expected)


def test_the_hosts_own_tools_see_the_erasure():
    model, site = cases.bridge(), "blocks.0.hook_resid_post"
    with fit(model, tagged(), sites=site).applied(model):
        expected = model(tokens())
        logits, _ = model.run_with_cache(tokens())
        twin = copy.deepcopy(model)
    assert_same(logits, expected)
    assert_same(twin(tokens()), model(tokens()))
    envoy = cases.envoy()
    scrubber = fit(envoy, tagged(), sites="*.h.0")
    with scrubber.applied(envoy, positions=slice(0, None)), envoy.trace(tokens()):
        traced = envoy.lm_head.output.save()
    torch.testing.assert_close(traced, expected, rtol=1e-3, atol=1e-3)


def test_gradients_pass_through_and_a_mask_can_be_trained_under_it():
    model = cases.transformer()
    scrubber = fit(model, tagged(), sites="*.h.0")
    losses = []
    for block in (nullcontext(), scrubber.applied(model)):
        with block:
            options = {"loss": cl.losses.next_token, "steps": 3, "progress": False}
            losses.append(
                cl.find_subnetwork(model, [tokens()], weights="*.h.0.mlp.*", **options).history[
                    "loss"
                ][0]
            )
    assert abs(losses[0] - losses[1]) > 1e-3


def test_all_kinds_are_saved_and_loaded(tmp_path):
    model, batch = cases.transformer(), tokens(1, (2, 9))
    scrubber = fit(model, tagged(), sites="*.h.?")
    scrubber.save(tmp_path / "scrubber")
    again = cl.Scrubber.load(tmp_path / "scrubber")
    assert again.to_frame().equals(scrubber.to_frame())
    for (change, at), (derived, _) in zip(
        variants(scrubber, model), variants(again, model), strict=True
    ):
        change.save(tmp_path / type(change).__name__)
        loaded = type(change).load(tmp_path / type(change).__name__)
        assert (repr(loaded), loaded.settings) == (repr(change), change.settings)
        assert loaded.plot().get_yticklabels()[0].get_text() == "transformer.h.0"
        results = []
        for each in (change, loaded, derived):
            with each.applied(model, positions=at):
                results.append(output(model, batch))
        assert torch.equal(results[0], results[1])
        assert torch.equal(results[0], results[2])


def test_another_model_is_an_error_and_another_checkpoint_a_warning():
    scrubber = fit(cases.transformer(), tagged(), sites="*.h.?")
    for other, message in [
        (cases.transformer(hidden_size=32), "shape"),
        (cases.bridge(), "no site"),
    ]:
        with pytest.raises(ValueError, match=f"another model.*{message}"), scrubber.applied(other):
            pass
    later = cases.transformer()
    later.transformer.h[0].mlp.c_fc.weight.data += 0.01
    with pytest.warns(UserWarning, match="another checkpoint"), scrubber.applied(later):
        pass

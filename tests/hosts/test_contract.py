"""What must hold on every host."""

import copy
import signal

import pytest
import torch

import compolens as cl
from compolens.core.runtime import linear
from compolens.subnetworks.training import gates

from cases import loss, module_of, output, stored
from checks import assert_different, assert_same, find, random_subnetwork, untouched


def test_only_and_ablated_equal_a_model_really_zeroed(case):
    model, batch = case.build(), case.batch()
    subnet, whole = random_subnetwork(model), output(model, batch)
    for block, kept in ((subnet.only, subnet), (subnet.ablated, ~subnet)):
        expected = output(case.zeroed(kept.masks), batch)
        assert_different(expected, whole)
        with untouched(model), block(model):
            assert_same(output(model, batch), expected)
    assert torch.equal(output(model, batch), whole)


def test_every_listed_weight_matters(case):
    model, batch = case.build(), case.batch()
    whole = output(model, batch)
    for name in cl.weights(model):
        with random_subnetwork(model, names=[name], density=0).only(model):
            assert not torch.equal(output(model, batch), whole), name


def test_no_matrix_that_matters_is_left_out(case):
    model = case.build()
    loss(model, case.batch()).backward()
    used = [p for p in module_of(model).parameters() if p.grad is not None]
    biases = [p for name, p in stored(model).items() if "b_" in name or "token" in name[-5:]]
    matrices = {id(p) for p in used if p.ndim > 1} - set(map(id, biases))
    assert {id(stored(model)[name]) for name in cl.weights(model)} == matrices


def test_gradients_inside_a_block_are_those_of_the_zeroed_model(case):
    model, batch = case.build(), case.batch()
    subnet = random_subnetwork(model)
    oracle = case.zeroed(subnet.masks)
    loss(oracle, batch).backward()
    with subnet.only(model):
        loss(model, batch).backward()
    ours, theirs = stored(model), stored(oracle)
    for name, mask in subnet.masks.items():
        assert_same(ours[name].grad, theirs[name].grad * mask.to(batch.device))


def test_blocks_nest_and_unmasked_pauses_them(case):
    model, batch = case.build(), case.batch()
    a, b = random_subnetwork(model, 1), random_subnetwork(model, 2, density=0.2)
    whole, outer = output(model, batch), output(case.zeroed(a.masks), batch)
    both, inner = (output(case.zeroed(s.masks), batch) for s in (a - b, ~b))
    with untouched(model), a.only(model):
        with b.ablated(model):
            assert_same(output(model, batch), both)
        with cl.unmasked(model):
            assert torch.equal(output(model, batch), whole)
            with b.ablated(model):
                assert_same(output(model, batch), inner)
        assert_same(output(model, batch), outer)


def test_a_block_leaves_the_state_dict_alone(case):
    model = case.build()
    before = {name: tensor.clone() for name, tensor in stored(model).items()}
    with random_subnetwork(model).only(model):
        torch.testing.assert_close(dict(stored(model)), before, rtol=0, atol=0)


def test_a_deepcopy_made_inside_a_block_is_a_plain_whole_model(case):
    model, batch = case.build(), case.batch()
    with torch.no_grad():
        whole, subnet = output(model, batch), random_subnetwork(model)
        with subnet.only(model), cl.edited(model, sites=case.site, edit=lambda x, _: x.flip(-1)):
            masked = output(model, batch)
            twin = copy.deepcopy(model)
            assert torch.equal(output(twin, batch), whole)
            assert torch.equal(output(model, batch), masked)
        for name in subnet.masks:
            stored(model)[name].zero_()
        assert torch.equal(output(twin, batch), whole)


def test_a_pruned_copy_stands_alone(case):
    model, batch = case.build(), case.batch()
    subnet = random_subnetwork(model)
    with untouched(model):
        pruned = subnet.pruned_copy(model)
    assert type(pruned) is type(model)
    assert_same(output(pruned, batch), output(case.zeroed(subnet.masks), batch))


def test_activations_are_read_and_patched_whole(case):
    model, source, target = case.build(), case.batch(1), case.batch(2)
    expected, unpatched = output(model, source), output(model, target)
    assert_different(expected, unpatched)
    with untouched(model):
        read = cl.read_activations(model, [source], sites=case.site, progress=False)
        with cl.edited(model, sites=case.site, edit=lambda _, site: read[site]):
            assert_same(output(model, target), expected)


def test_masks_and_edits_stack_in_either_order(case):
    model, batch = case.build(), case.batch()
    subnet = random_subnetwork(model)
    oracle = case.zeroed(subnet.masks)

    def flipped(model):
        return cl.edited(model, sites=case.site, edit=lambda x, _: x.flip(-1))

    with flipped(oracle):
        expected = output(oracle, batch)
    with subnet.only(model), flipped(model):
        assert_same(output(model, batch), expected)
    with flipped(model), subnet.only(model):
        assert_same(output(model, batch), expected)


def in_use(case):
    """A model in the middle of its user's training: mixed modes, a frozen weight, gradients."""
    model = case.build()
    module = module_of(model).train()
    next(module.children()).eval()
    loss(model, case.batch()).backward()
    next(module.parameters()).requires_grad_(False)
    return model


@pytest.mark.parametrize("granularity", ["weight", "neuron"])
def test_a_fit_leaves_the_model_as_it_was(case, granularity):
    model = in_use(case)
    with untouched(model):
        subnet = find(model, [case.batch()], loss=loss, density=0.5, granularity=granularity)
    assert subnet.density == pytest.approx(0.5, abs=0.02)


def test_a_fit_runs_in_evaluation_mode(case):
    training, data = case.build(), [case.batch()]
    module_of(training).train()
    first, second = (find(m, data, loss=loss, density=0.5) for m in (training, case.build()))
    assert first == second
    assert first.history.equals(second.history)


@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize("stop", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_or_ctrl_c_leaves_the_model_as_it_was(case, device, stop, moment):
    if (device.type, moment) == ("simulated", "backward"):
        pytest.skip("torch aborts on an exception in the backward pass of a Python backend")
    model, calls = in_use(case), []

    def fail(*_):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT) if stop is KeyboardInterrupt else 1 / 0

    def failing_loss(model, batch):
        edit = fail if moment == "forward" else lambda x, _: x.register_hook(fail) and None
        with cl.edited(model, sites=case.site, edit=edit):
            return loss(model, batch)

    with untouched(model), pytest.raises(stop), random_subnetwork(model).only(model):
        find(model, [case.batch()], loss=failing_loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_train_in_float32_and_bfloat16(case, dtype):
    model, batch = case.build(), case.batch()
    module_of(model).to(dtype)
    batch = batch.to(dtype) if batch.is_floating_point() else batch
    subnet = find(model, [batch], loss=loss, steps=30, density=0.5)
    with subnet.only(model):
        learned = loss(model, batch)
        assert output(model, batch).dtype == output(subnet.pruned_copy(model), batch).dtype
    with subnet.control().only(model):
        assert learned < loss(model, batch)
    assert learned < loss(model, batch)


def test_the_cached_prefix_changes_nothing(case):
    model, data = case.build(), [case.batch(1), case.batch(2)]
    options = {"loss": loss, "weights": case.late_weights, "steps": 10, "density": 0.5}
    cached, plain = find(model, data, **options), find(model, data, **options, cache_gb=0)
    assert cached == plain
    assert cached.history.equals(plain.history)


def test_a_fit_inside_a_block_searches_the_masked_model(case):
    model, data = case.build(), [case.batch()]
    outer = random_subnetwork(model)
    with outer.only(model):
        inner = find(model, data, loss=loss, density=0.3)
    assert inner == find(case.zeroed(outer.masks), data, loss=loss, density=0.3)
    assert all(not (mask.cpu() & ~outer.masks[name]).any() for name, mask in inner.masks.items())


def test_the_loss_gets_the_very_object_that_was_passed(case):
    model, seen = case.build(), []
    find(model, [case.batch()], loss=lambda m, b: seen.append(m is model) or loss(m, b))
    assert seen == [True] * (6 + 5)  # the steps, and the passes with the rest restored


def test_the_path_for_large_weights_trains_as_the_plain_one_does(case, monkeypatch):
    model, data = case.build(), [case.batch()]
    plain = find(model, data, loss=loss, validation=data, steps=5)
    monkeypatch.setattr(gates, "LARGE", 0)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    with untouched(model):
        fast = find(model, data, loss=loss, validation=data, steps=5)
    assert list(fast.history["loss"]) == pytest.approx(list(plain.history["loss"]), rel=0.02)
    assert ((fast - plain) | (plain - fast)).density < 0.005

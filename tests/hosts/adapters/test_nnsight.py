import nnsight
import pytest
import torch

import compolens as cl

from cases import CASES, envoy, loss, output, tokens, transformer
from checks import assert_different, assert_same, find, random_subnetwork
from scrubbing import fit, tagged

NAME = "distilbert/distilgpt2"


def test_a_trace_reads_and_edits_the_masked_model():
    model = envoy()
    subnet = random_subnetwork(model)

    def traced(model):
        with model.trace(tokens()):
            model.transformer.h[0].mlp.output = -model.transformer.h[0].mlp.output
            logits = model.lm_head.output.save()
        return logits

    expected = traced(CASES["nnsight-gpt2"].zeroed(subnet.masks))
    assert_different(traced(model), expected)
    with subnet.only(model):
        assert_same(traced(model), expected)


def test_an_edit_acts_inside_a_trace():
    model = envoy()
    with cl.edited(model, sites="transformer.h.0", edit=lambda x, _: x.flip(-1)):
        expected = output(model, tokens())
        with model.trace(tokens()):
            logits = model.lm_head.output.save()
    assert_same(logits, expected)
    assert_different(logits, output(model, tokens()))


def test_a_trace_meets_the_output_of_an_edited_module_after_the_edit():
    model, block = envoy(), "transformer.h.0"
    before = cl.read_activations(model, [tokens()], sites=block, progress=False)[block]
    with cl.edited(model, sites=block, edit=lambda x, _: x + 1):
        with cl.edited(model, sites=block, edit=lambda x, _: 2 * x):
            with model.trace(tokens()) as tracer:
                stopped = model.transformer.h[0].output.save()
                tracer.stop()
            with model.trace(tokens()):
                read = model.transformer.h[0].output.save()
                model.transformer.h[0].output = before
                logits = model.lm_head.output.save()
        outside = cl.read_activations(model, [tokens()], sites=block, progress=False)[block]
    assert_same((stopped, read, outside), (2 * (before + 1), 2 * (before + 1), before + 1))
    assert_same(logits, output(model, tokens()))


def test_a_loss_may_be_a_trace():
    model, calls = envoy(), []

    def traced_loss(model, batch):
        with model.trace(batch):
            early = model.transformer.h[0].mlp.output.save()
            logits = model.lm_head.output.save()
        calls.append(early.shape)
        return loss(lambda _: logits, batch)

    options = {"weights": "*.h.1.*", "density": 0.5}
    subnet = find(model, [tokens()], loss=traced_loss, **options)
    assert subnet == find(model, [tokens()], loss=loss, **options)
    assert len(calls) == 1 + 6 + 5  # for the loss's size, the steps, and with the rest restored


def test_a_fit_does_not_go_through_the_backward_that_nnsight_replaces(monkeypatch):
    expected = find(envoy(), [tokens()], loss=loss, density=0.5)
    monkeypatch.setattr(torch.Tensor, "backward", lambda *args, **kwargs: None)
    assert find(envoy(), [tokens()], loss=loss, density=0.5) == expected


@pytest.mark.pretrained
def test_a_model_that_is_not_dispatched_is_refused():
    model = nnsight.TransformersModel(NAME, task="text-generation", tokenizer=NAME)
    with pytest.raises(ValueError, match=r"meta device.*dispatch=True"):
        find(model, ["Hello there"], batch_size=1, loss=cl.losses.next_token)


@pytest.mark.pretrained
def test_generate_is_masked_and_a_remote_run_is_refused():
    model = nnsight.TransformersModel(NAME, task="text-generation", dispatch=True)
    subnet = random_subnetwork(model, names=["transformer.h.0.mlp.c_fc.weight"], density=0.3)

    def generated(model):
        with model.generate("The tower is in", max_new_tokens=5, do_sample=False) as tracer:
            result = tracer.result.save()
        return result.tolist()

    whole, expected = generated(model), generated(subnet.pruned_copy(model))
    with subnet.only(model):
        assert generated(model) == expected != whole
        # "local" takes the remote path without a server.
        with pytest.raises(RuntimeError, match="remote run"), model.trace("Hi", remote="local"):
            model.lm_head.output.save()


@pytest.mark.pretrained
def test_a_block_may_open_inside_a_trace_but_not_inside_one_of_several_invokes():
    model = nnsight.TransformersModel(NAME, task="text-generation", dispatch=True)
    scrubber = fit(model, tagged(1, (120, 7)), sites="transformer.h.0", spare_outliers=True)
    with scrubber.applied(model):
        erased = output(model, tokens())
    with model.trace(tokens()):  # noqa: SIM117
        with scrubber.applied(model):
            logits = model.lm_head.output.save()
    assert_same(logits, erased)

    def in_one_invoke(block):
        with model.trace() as tracer:
            with tracer.invoke(tokens()):  # noqa: SIM117
                with block:
                    model.lm_head.output.save()
            with tracer.invoke(tokens()):
                model.lm_head.output.save()

    subnet = random_subnetwork(model, names=["transformer.h.0.mlp.c_fc.weight"])
    for block in (scrubber.applied, subnet.only, cl.unmasked):
        with pytest.raises(ValueError, match="would change them all"):
            in_one_invoke(block(model))
    with model.trace() as tracer:
        with tracer.invoke(tokens()):
            first = model.transformer.h[0]
            first.output = scrubber.edit(first.output, "transformer.h.0")
            changed = model.lm_head.output.save()
        with tracer.invoke(tokens()):
            spared = model.lm_head.output.save()
    torch.testing.assert_close(changed, erased)
    torch.testing.assert_close(spared, output(model, tokens()))
    assert_different(changed, spared)


def test_a_loss_that_traces_a_masked_layer_sees_its_gates():
    def traced(model, batch):
        with model.trace(batch):
            hidden = model.transformer.h[0].mlp.c_fc.output.save()
        return hidden.square().mean()

    def plain(model, batch):
        seen = []
        with model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda *a: seen.append(a[2])):
            model(batch)
        return seen[0].square().mean()

    options = {"weights": "*h.0.mlp.c_fc*", "granularity": "neuron", "steps": 4}
    ours, theirs = (
        find(build(), [tokens()], loss=own, **options).history["loss"].tolist()
        for build, own in ((envoy, traced), (transformer, plain))
    )
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] != ours[0]

"""A model with adapters must behave as the merged model does."""

import contextlib
import copy

import pytest
import torch

import compolens as cl
from compolens.subnetworks.training import schedule

from cases import output, tokens, transformer
from checks import assert_different, assert_same, find, untouched

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
TARGETS = {
    "query and value": (
        "llama",
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0]},
    ),
    "all of llama": ("llama", {"target_modules": "all-linear"}),
    "all of gpt2": ("gpt2", {"target_modules": "all-linear"}),
}


def adapted(kind, **options):
    config = peft.LoraConfig(r=3, task_type="CAUSAL_LM", init_lora_weights=False, **options)
    model = peft.get_peft_model(transformer(kind), config).eval()
    return model, copy.deepcopy(model).merge_and_unload()


@pytest.fixture(params=TARGETS)
def models(request):
    kind, options = TARGETS[request.param]
    return adapted(kind, **options)


def ablated(model, subnetwork, **options):
    with untouched(model), subnetwork.ablated(model, **options):
        return output(model, tokens())


def test_a_head_is_that_of_the_merged_model(models):
    heads = [cl.Subnetwork.from_heads(model, [(0, 1)]) for model in models]
    assert len((~heads[0]).units()) == 7
    ours, expected = map(ablated, models, heads)
    assert_same(ours, expected)
    assert_different(ours, output(models[1], tokens()))


@pytest.mark.parametrize("granularity", ["head", "neuron"])
@pytest.mark.parametrize("options", [{"method": "magnitude", "density": 0.5}, {"penalty": 0.0}])
def test_a_search_finds_what_it_finds_in_the_merged_model(
    models, granularity, options, monkeypatch
):
    monkeypatch.setattr(schedule, "_JITTER", 0)  # its seed comes from the weights' names
    # A penalty would differ, since it counts the adapter's entries too.
    options = options | {"granularity": granularity, "loss": cl.losses.next_token, "steps": 12}
    found = [find(model, [tokens()], **options) for model in models]
    assert 0 < found[0].density < 1
    assert_same(*map(ablated, models, found))


def test_a_ranking_is_that_of_the_merged_model(models):
    batch = {"input_ids": tokens(), "counterfactual": tokens(1)}
    batch |= {"correct": torch.full([4], 5), "incorrect": torch.full([4], 6)}
    options = {"granularity": ["head", "neuron"], "progress": False}
    ours, expected = (cl.rank_units(model, [batch], **options).to_frame() for model in models)
    assert ours["effect"].tolist() == pytest.approx(expected["effect"].tolist(), abs=1e-4)


def test_left_padding_changes_nothing(models):
    ids = torch.nn.functional.pad(tokens(), (3, 0))
    padded = cl.losses.next_token(models[0], {"input_ids": ids, "attention_mask": (ids > 0).long()})
    assert_same(padded, models[1](tokens(), labels=tokens()).loss)


def test_the_adapters_own_weights_can_be_masked(models):
    model = models[0]
    own = find(model, [tokens()], loss=cl.losses.next_token, weights="*lora_B*", density=0.5)
    with (own | ~own).ablated(model):
        without = output(model, tokens())
    with model.disable_adapter():
        assert_same(without, output(model, tokens()))


def test_an_adapter_that_masks_cannot_pass_is_refused_by_name():
    model, _ = adapted("llama", target_modules="all-linear", use_dora=True)
    with pytest.raises(ValueError, match=r"Dora.*merge_and_unload"):
        cl.Subnetwork.from_heads(model, [(0, 1)])


def test_virtual_tokens_are_refused_where_positions_matter():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(transformer(), config).eval()
    logits = model(input_ids=tokens()).logits[:, 2:-1]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens()[:, 1:].flatten())
    torch.testing.assert_close(cl.losses.next_token(model, tokens()), expected)
    with pytest.raises(ValueError, match="2 virtual tokens"):
        cl.rank_units(model, [(tokens(), [3] * 4, [4] * 4)], ablation="zero", positions=-1)


def test_an_adapter_cannot_be_merged_into_a_masked_weight():
    model, _ = adapted("llama", target_modules=["q_proj"])
    before = model(tokens()).logits
    options = {"method": "magnitude", "density": 0.5}
    subnet = cl.find_subnetwork(model, [tokens()], **options)
    with pytest.raises(ValueError, match="cannot be merged"), subnet.only(model):
        model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(model(tokens()).logits, before)


@pytest.mark.filterwarnings("ignore:The values of")
def test_a_head_is_removed_from_the_adapter_that_runs_or_that_is_refused():
    model, merged = adapted("llama", target_modules="all-linear")
    model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    with model.eval().disable_adapter():
        head = cl.Subnetwork.from_heads(model, [(0, 1)])
    assert_same(ablated(model, head), ablated(merged, cl.Subnetwork.from_heads(merged, [(0, 1)])))
    with pytest.raises(ValueError, match="another adapter"), head.ablated(model):
        model(tokens(), adapter_names=["other"] * 4)
    at_mean = cl.heads_at_mean(model, [tokens()], progress=False)
    with at_mean, head.ablated(model), pytest.raises(ValueError, match="no adapter_names"):
        model(tokens(), adapter_names=["__base__"] * 4)


def test_a_mean_does_not_pass_through_an_adapter_that_is_disabled():
    model, _ = adapted("llama", target_modules=["o_proj"], layers_to_transform=[0])
    found = []
    for own in (model, transformer("llama")):
        head = cl.Subnetwork.from_heads(own, [(0, 1)])
        disabled = getattr(own, "disable_adapter", contextlib.nullcontext)()
        with cl.heads_at_mean(own, [tokens(1)], progress=False), head.ablated(own), disabled:
            found.append(output(own, tokens()))
    assert_same(*found)

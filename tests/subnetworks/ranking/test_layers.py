"""The map by layer and position, against plain hooks."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import compolens as cl

import cases
from checks import assert_same, untouched
from regional import NAMES, ROWS, Oracle, columns, plain, reader

KINDS = ("residual", "attention", "mlp")
_GPT2 = ("transformer.h.{}", "transformer.h.{}.attn", "transformer.h.{}.mlp")
_LENS = ("blocks.{}.hook_resid_post", "blocks.{}.hook_attn_out", "blocks.{}.hook_mlp_out")
SITES = {
    "hf-gpt2": _GPT2,
    "nnsight-gpt2": _GPT2,
    "hf-llama": ("model.layers.{}", "model.layers.{}.self_attn", "model.layers.{}.mlp"),
}


def mapped(model, data=ROWS, granularity="residual", positions="each", **options):
    options |= {"granularity": granularity, "positions": positions, "progress": False}
    return cl.rank_units(model, data, **options)


def effects(ranking):
    return torch.tensor(ranking.to_frame()["effect"].to_numpy(), dtype=torch.float32)


@pytest.mark.parametrize(
    "host", cases.params([*SITES, "bridge-compatible", "bridge-llama", "hooked"])
)
def test_each_cell_is_the_effect_of_that_patch(host):
    oracle, rows = Oracle(model := reader(host)), ROWS[:2]
    for kind, site in zip(KINDS, SITES.get(host, _LENS), strict=True):
        expected = [oracle.effects(rows, site.format(n), [at]) for n in (0, 1) for at in NAMES]
        with untouched(model):
            found = mapped(model, rows, kind)
        assert_same(effects(found), torch.stack(expected).mean(1))
        assert effects(found).abs().max() > 1e-2


def test_the_table_counts_groups_and_survives_saving(tmp_path):
    oracle = Oracle(model := reader())
    found = mapped(model, groups=["a", "b", "a", "b"], batch_size=3)
    table = found.to_frame()
    assert list(table) == ["layer", "position", "effect", "low", "high"]
    assert table["position"].tolist() == [*NAMES, *NAMES]
    means = oracle.effects(ROWS, "transformer.h.0", ["subject"]).view(2, 2).mean(0).numpy()
    ends = scipy.stats.ttest_1samp(means, 0).confidence_interval()
    np.testing.assert_allclose(table.loc[1, ["low", "high"]].tolist(), ends, rtol=1e-3)
    found.save(tmp_path)
    for loaded in (cl.load(tmp_path), cl.Ranking.load(tmp_path)):
        assert loaded.to_frame().equals(table)
        assert (str(loaded), loaded.settings) == (str(found), found.settings)
    assert [label.get_text() for label in found.plot().get_xticklabels()] == list(NAMES)
    assert len(found.plot_top(count=2).get_yticks()) == 2


def test_without_each_there_is_one_effect_for_each_layer():
    oracle = Oracle(model := reader())
    for positions, shown in ((None, "all"), (["subject"], "subject")):
        found = mapped(model, ROWS, "attention", positions)
        expected = [oracle.effects(ROWS, _GPT2[1].format(n), positions).mean() for n in (0, 1)]
        assert_same(effects(found), torch.stack(expected))
        assert found.to_frame()["position"].tolist() == [shown] * 2


@pytest.mark.parametrize("side", ["left", "right"])
def test_tokens_count_from_the_start_and_a_mean_is_over_the_rows_that_have_one(side):
    oracle = Oracle(model := reader())
    rows = [ROWS[2], ROWS[2] | {k: ROWS[2][k] | {"place": " near it"} for k in list(ROWS[2])[:2]}]
    batch = columns(plain(rows))
    text, twins = (
        model.tokenizer(batch.pop(key), padding=True, padding_side=side, return_tensors="pt")
        for key in ("text", "counterfactual")
    )
    found = mapped(model, [batch | dict(text) | {"counterfactual": dict(twins)}])

    def by_token(text):
        return {str(n): model.tokenizer.decode(token) for n, token in enumerate(oracle.ids(text))}

    split = [row | {k: by_token(row[k]) for k in ("text", "counterfactual")} for row in plain(rows)]
    expected = [
        oracle.effects([r for r in split if at in r["text"]], _GPT2[0].format(n), [at]).mean()
        for n in (0, 1)
        for at in split[0]["text"]
    ]
    assert_same(effects(found), torch.stack(expected))
    assert "At 6, 7, the mean is over the examples that have" in found.explanation


def test_a_region_that_no_twin_has_is_not_measured():
    rows = [row | {"counterfactual": row["counterfactual"] | {"time": ""}} for row in ROWS]
    found = mapped(model := reader(), rows)
    assert found.to_frame()["effect"].isna().tolist() == [True, False, False] * 2
    assert "Nothing was measured at 'time'" in found.explanation
    for granularity in ("mlp", "head"):
        with pytest.raises(ValueError, match="No token was ablated"):
            mapped(model, rows, granularity, "time")


def test_zero_ablation_empties_the_bias_too():
    oracle, row = Oracle(model := reader()), ROWS[0]
    ids, spans = oracle.spans(row["text"])
    logits = oracle.run(ids, [_GPT2[2].format(0)], lambda _, x: x[spans["place"][0] :].zero_())
    right, wrong = (oracle.ids(row[side])[0] for side in ("correct", "incorrect"))
    expected = oracle.difference(row) - (logits[-1, right] - logits[-1, wrong])
    assert_same(effects(mapped(model, [row], "mlp", ablation="zero"))[2], expected)


def test_a_vision_transformer_is_mapped_by_patch():
    model, images = cases.vision_transformer(), cases.noise(2, 3, 32, 32)
    batch = {"images": images(0), "counterfactual": images(1), "correct": [0, 0]}
    found = effects(mapped(model, [batch | {"incorrect": [1, 1]}], "attention")).view(2, 17)
    source = cl.read_activations(model, [images(1)], sites="blocks.0.attn")["blocks.0.attn"]
    intact, at = model(images(0)), torch.arange(17)[:, None] == 5
    model.blocks[0].attn.register_forward_hook(lambda *call: source.where(at, call[2]))
    assert_same(found[0, 5], -(intact - model(images(0)))[:, :2].diff().mean())


def test_what_has_no_meaning_is_refused():
    found = mapped(model := reader())
    for call, words in [
        (lambda: found.top(1), "no top units"),
        (lambda: cl.faithfulness(model, found, ROWS), "no faithfulness"),
        (lambda: mapped(model, granularity="head"), "pass granularity='residual'"),
        (lambda: mapped(model, granularity=["mlp", "head"], positions=None), "takes one of"),
        (lambda: mapped(model, method="integrated"), "Leave out method="),
        (lambda: mapped(model, weights="*.0.*"), "Leave out method=, weights="),
        (lambda: mapped(model, steps=5), "Leave out steps="),
        (lambda: mapped(model, [ROWS[2], *plain(ROWS[2:3])]), "Only some prompts"),
        (lambda: mapped(model, [ROWS[2], *plain(ROWS[2:3])], batch_size=1), "Only some prompts"),
        (lambda: mapped(cases.t5()), "one list of blocks"),
        (lambda: mapped(reader("hf-mixtral"), granularity="mlp"), "mixture of experts"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.pretrained
def test_distilgpt2_moves_number_from_the_subject_to_the_end():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    found, oracle = effects(mapped(model, ROWS[:1])).view(6, 3), Oracle(model)
    for layer, at in ((0, 1), (3, 2)):
        expected = oracle.effects(ROWS[:1], _GPT2[0].format(layer), [NAMES[at]]).mean()
        torch.testing.assert_close(found[layer, at], expected, atol=1e-3, rtol=0)
    assert (found[0].argmax(), found[5].argmax()) == (1, 2)


def test_a_map_refuses_regions_that_it_cannot_tell_apart_or_that_some_prompts_lack():
    model = reader()
    text, twin = ({"a": "Today, the", "stem": " pilot", "number": s} for s in ("", "s"))
    with pytest.raises(ValueError, match="across the regions 'stem' and 'number'"):
        mapped(model, [ROWS[2] | {"text": text, "counterfactual": twin}])
    longer = ROWS[1] | {k: ROWS[1][k] | {"end": " it"} for k in ("text", "counterfactual")}
    for size in (1, 2):
        with pytest.raises(ValueError, match="Give every prompt that region"):
            mapped(model, [ROWS[0], longer], batch_size=size)


def test_every_pass_of_a_metric_brings_its_positions():
    oracle = Oracle(model := reader())
    rows = [{"text": "Today, it"}, {"text": "Today, the old dogs"}]

    def one_by_one(model, batch):
        each = (model(torch.tensor([oracle.ids(text)])) for text in batch["text"])
        return torch.stack([output.logits[0, -1, 5] for output in each])

    with pytest.raises(ValueError, match="batch_size=1"):
        mapped(model, rows, metric=one_by_one, ablation="zero", batch_size=2)

    def two_passes(sign):
        texts = {"text": [row["text"] for row in rows][::sign]}
        return lambda model, _: sign * one_by_one(model, texts).diff()

    first, second = (
        mapped(model, rows[:1], metric=two_passes(sign), ablation="zero", batch_size=1)
        for sign in (1, -1)
    )
    assert first.to_frame()["position"].max() == 4
    assert_same(effects(first), effects(second))


@pytest.mark.parametrize("cache", [True, False])
def test_indices_run_on_through_a_metric_that_generates(cache):
    model, batch = cases.transformer(), {"input_ids": cases.tokens(shape=(2, 4)).clamp(min=2)}

    def metric(model, batch):
        options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": cache}
        new = model.generate(batch["input_ids"], min_new_tokens=3, max_new_tokens=3, **options)
        return new.logits[-1][:, 5]

    for index, column in ((0, 0), (-1, 3), (4, 4)):
        seen = [0]

        def zero(_, __, x, column=column, seen=seen):
            start, seen[0] = seen[0] * cache, seen[0] + x.shape[1]
            return x * (torch.arange(start, start + x.shape[1]) != column)[:, None]

        with model.transformer.h[0].mlp.register_forward_hook(zero):
            ablated = metric(model, batch)
        found = mapped(model, [batch], "mlp", index, metric=metric, ablation="zero")
        assert_same(effects(found)[0], (metric(model, batch) - ablated).mean())


def test_logits_that_were_left_out_are_not_replayed():
    """A metric reads other answers from the same prompts, and one answer has several tokens."""
    model = reader("bridge-gpt2")

    def both(model, batch):
        other = batch | {"correct": [" it"] * 4, "incorrect": [" the"] * 4}
        return cl.metrics.logit_diff(model, batch) + cl.metrics.logit_diff(model, other)

    options = {"sites": "blocks.0.hook_resid_post", "method": "exact", "progress": False}
    longer = [row | {"correct": row["correct"] + " near it"} for row in ROWS]
    for rows, how in ((ROWS, {"metric": both}), (longer, {"positions": "time"})):
        found = [cl.rank_units(model, rows, cache_gb=gb, **how, **options) for gb in (1, 0)]
        assert_same(*(effects(ranking).sort().values for ranking in found))

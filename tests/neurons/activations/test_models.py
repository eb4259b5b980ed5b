"""`explain_neurons` on every host, against `explain` on activations that the host itself gave."""

import tracemalloc

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import compolens as cl
from compolens.neurons.activations import top_values

import cases
from checks import random_subnetwork, untouched
from dense import assert_same_results, blobs, explain, mask_of, randn, random_masks

OPTIONS = {"top_fraction": 0.2, "progress": False}


def neurons(model, data, masks, **options):
    concepts = cl.Concepts.from_masks(masks) if isinstance(masks, dict) else masks
    return cl.explain_neurons(model, data, concepts, **OPTIONS | options)


def read(model, data, site):
    return cl.read_activations(model, data, sites=site, progress=False)[site]


def test_every_host_is_explained_as_its_activations_are_also_inside_a_subnetwork(case):
    model, data = case.build(), [case.batch(seed) for seed in range(8)]
    subnet = random_subnetwork(model)
    values = read(case.zeroed(subnet.masks), data, case.site)
    if values.shape[1:] == (17, 16):  # a class token, then patches
        values = values[:, 1:].mT.unflatten(2, (4, 4))
    values = values.mT if values.ndim == 3 else values
    position = (16, 16) if values.ndim == 4 else values.shape[2:]
    masks = random_masks(5, (len(values), *position))
    cases.module_of(model).train()
    with untouched(model), subnet.only(model):
        found = neurons(model, data, masks, site=case.site)
    assert_same_results(found, explain(values, masks, **OPTIONS))


def test_padding_on_either_side_is_left_out(language):
    model, ids = language.build(), cases.tokens(shape=(24, 7))
    lengths = torch.arange(24) % 6 + 2
    real, masks = torch.arange(7) < lengths[:, None], random_masks(5, (24, 7))
    unpadded = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    expected = neurons(model, unpadded, masks, site=language.site, held_out=0)

    def left(rows):
        return torch.stack([row.roll(7 - int(n)) for row, n in zip(rows, lengths, strict=True)])

    for move in (torch.clone, left):
        batch = {"input_ids": move(ids), "attention_mask": move(real).long()}
        moved = {name: move(mask) for name, mask in masks.items()}
        found = neurons(model, [batch], moved, site=language.site, held_out=0)
        assert list(found.to_frame()["iou"]) == list(expected.to_frame()["iou"])


@pytest.mark.parametrize("pool", ["max", "mean", "first", "last", None])
def test_concepts_of_whole_sentences_meet_pooled_or_all_real_tokens(pool):
    model, ids, site = cases.transformer(), cases.tokens(shape=(30, 7)), "transformer.h.0.mlp.act"
    real, masks = torch.arange(7) < torch.arange(30)[:, None] % 6 + 2, random_masks(5, (30,))
    values = read(model, [ids], site)
    found = neurons(
        model, [{"input_ids": ids, "attention_mask": real}], masks, site=site, pool=pool
    )
    assert_same_results(found, explain(values, masks, mask=real, unit_dim=-1, pool=pool, **OPTIONS))
    if pool is None:
        return
    reduce = {"max": lambda x: x.amax(0), "mean": lambda x: x.mean(0), "first": lambda x: x[0]}
    pooled = [reduce.get(pool, lambda x: x[-1])(x[r]) for x, r in zip(values, real, strict=True)]
    fitted, by_hand = (
        ["formula", "iou", "held_out_iou"],
        explain(torch.stack(pooled), masks, **OPTIONS),
    )
    assert found.to_frame()[fitted].equals(by_hand.to_frame()[fitted])


def test_several_sites_take_one_pass_and_give_what_each_gives_alone(tmp_path):
    model, data, masks = cases.resnet(), [randn(40, 3, 32, 32)], blobs(4, 40, 8)
    passes = []
    model.conv1.register_forward_hook(lambda *_: passes.append(1))
    found = neurons(model, data, masks, sites=["layer[12]"])
    assert (list(found), len(passes)) == (["layer1", "layer2"], 1)
    found.save(tmp_path)
    for site, own in cl.SiteExplanations.load(tmp_path).items():
        assert_same_results(own, neurons(model, data, masks, site=site))
    assert list(found.to_frame()["site"]) == ["layer1"] * 8 + ["layer2"] * 8


def test_features_of_a_sparse_autoencoder_and_of_attention_heads():
    model, ids, masks = cases.bridge(), cases.tokens(shape=(30, 7)), random_masks(5, (30, 7))
    encoder, site = randn(16, 40), "blocks.0.hook_resid_post"
    cache = model.run_with_cache(ids)[1]
    found = neurons(model, [ids], masks, site=site, encode=lambda x: (x @ encoder).relu())
    expected = explain((cache[site] @ encoder).relu(), masks, unit_dim=-1, **OPTIONS)
    assert_same_results(found, expected)
    by_head = explain(cache["blocks.0.attn.hook_z"].flatten(2), masks, unit_dim=-1, **OPTIONS)
    assert_same_results(neurons(model, [ids], masks, site="blocks.0.attn.hook_z"), by_head)
    with pytest.raises(ValueError, match="no vector for each token"):
        neurons(model, [ids], masks, site="blocks.0.attn.hook_pattern")


def test_a_shuffling_loader_is_refused_unless_it_gives_indices():
    model, masks = cases.mlp(), random_masks(4, (40,))
    data = TensorDataset(randn(40, 6), torch.arange(40))
    expected = neurons(model, DataLoader(data, 8), masks, site="4")
    for order in ({"shuffle": True}, {"sampler": SubsetRandomSampler(range(40))}):
        loader = DataLoader(data, 8, **order)
        with untouched(model), pytest.raises(ValueError, match="shuffles"):
            neurons(model, loader, masks, site="4")
        assert_same_results(neurons(model, loader, masks, site="4", index=lambda b: b[1]), expected)
    with pytest.raises(ValueError, match="more than once"):
        neurons(model, loader, masks, site="4", index=lambda batch: batch[1] // 2)
    assert_same_results(
        neurons(model, DataLoader(data, 8, sampler=range(40)), masks, site="4"), expected
    )


def test_the_model_runs_once_and_no_further_than_the_site():
    model, calls = cases.mlp(), []
    for name in ("0", "6"):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    neurons(model, randn(40, 6), random_masks(4, (40,)), site="4", batch_size=10)
    assert calls == ["0", "6", "0", "0", "0"]


@pytest.mark.parametrize("options", [{}, {"top_fraction": None, "threshold": 0}])
def test_memory_does_not_grow_with_units_by_positions(monkeypatch, options):
    monkeypatch.setattr(top_values, "PAGE_BYTES", 2**20)
    model, peaks = nn.Sequential(nn.Conv2d(1, 128, 1, bias=False)), []
    for samples in (32, 200, 1600):
        concepts = cl.Concepts.from_masks(blobs(3, samples, 12))
        tracemalloc.start()
        neurons(model, randn(samples, 1, 12, 12), concepts, site="0", batch_size=16, **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.1 * 1400 * 128 * 12 * 12 * 4


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((9, 7), {}, "has 8 samples, but the concepts have 9"),
        ((7, 7), {"held_out": 0}, "concepts have 7 samples"),
        ((8, 6), {}, "BOS"),
        ((8, 8), {}, "BOS"),
        ((8, 7), {"site": "transformer.h.*.mlp"}, "one site"),
        ((8, 7), {"site": "transformer.h.0.mpl"}, "Nearest names"),
        ((8, 7), {"encode": lambda x: x.sqrt()}, "NaN"),
        ((8, 7), {"pool": "sum"}, "pool must be"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_the_model_whole(shape, options, message):
    model, data = cases.transformer().train(), [cases.tokens(0), cases.tokens(1)]
    with untouched(model), pytest.raises(ValueError, match=message):
        neurons(model, data, random_masks(3, shape), **{"site": "transformer.h.0"} | options)


WORDS = ["cats", "unquestionably", "sleep", "antidisestablishmentarianism", "dogs", "."]


@pytest.mark.pretrained
@pytest.mark.parametrize("host", ["bridge", "nnsight", "bert"])
def test_parses_meet_the_tokens_of_a_real_model(host):
    picks = torch.randint(6, (60, 6), generator=torch.Generator().manual_seed(0)).tolist()
    tagged = [[(WORDS[i], f"T{i % 3}") for i in row[: 2 + n % 5]] for n, row in enumerate(picks)]
    texts = [" ".join(word for word, _ in sentence) for sentence in tagged]
    if host == "bridge":
        from transformer_lens.model_bridge import TransformerBridge

        model = TransformerBridge.boot_transformers("distilbert/distilgpt2", device="cpu")
        holder, site, options = model, "hook_embed", {"batch_size": 7}
        table, data = model.W_E, texts
    elif host == "nnsight":
        from nnsight import LanguageModel

        model = LanguageModel("distilbert/distilgpt2", dispatch=True, device_map="cpu")
        holder, site, options = model, "transformer.wte", {"batch_size": 7}
        table, data = model.transformer.wte.weight, texts
    else:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        model, holder = (
            k.from_pretrained(name) for k in (transformers.AutoModel, transformers.AutoTokenizer)
        )
        site, options, table = "embeddings.word_embeddings", {}, model.get_input_embeddings().weight
        data = [holder(texts, padding=True, padding_side="left", return_tensors="pt")]
    tokenizer = getattr(holder, "tokenizer", holder)
    concepts = cl.Concepts.from_parses(tagged, tokenizer=holder)
    pieces = tokenizer([WORDS[3], f" {WORDS[3]}"], add_special_tokens=False)["input_ids"]
    pieces = table[pieces[0] + pieces[1]]

    def is_a_piece(x):
        return (x[:, :, None] == pieces).all(-1).any(-1, keepdim=True)

    options |= {"site": site, "encode": is_a_piece, "top_fraction": None}
    found = neurons(model, data, concepts, **options)
    assert (str(found.formula(0)), found.to_frame()["held_out_iou"][0]) == (f"tok:{WORDS[3]}", 1)
    assert mask_of(concepts, "tag:T0").sum() > mask_of(concepts, f"tok:{WORDS[3]}").sum()
    near = concepts.with_neighbors(model, tokenizer=tokenizer, count=1).neighbors
    assert near["tok:cats"] == ["tok:dogs"]
    for wrong in (tagged[::-1], tagged):
        other = cl.Concepts.from_parses(wrong, tokenizer=None if wrong is tagged else holder)
        with pytest.raises(ValueError, match="of its parse"):
            neurons(model, data, other, **options)

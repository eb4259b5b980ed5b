"""An example's score is the same in any batch. The oracle runs it alone, through `forward`."""

import random

import datasets
import pandas
import pytest
import tokenizers
import torch
import transformers
from torch import nn

import compolens as cl
from compolens.batch.batch import Batch
from compolens.batch.twins import twin_of
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.detect import host_of
from compolens.run.scores.generation import generate
from compolens.run.scores.metric import Metric

import cases

WORDS = ["cat", "cats", "a", "dog", "is", "are", "17", "33", "on"]
LETTERS = sorted(set("".join(WORDS)))


def byte_level():
    return cases.small_tokenizer([" ".join(WORDS)] * 2)


def sentence_piece(**special):
    pieces = ["<unk>", "<s>", "</s>", "▁", *LETTERS, "▁a", "▁c", "at", "ats"]
    merges = [("a", "t"), ("at", "s"), ("▁", "a"), ("▁", "c")]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocabulary, merges, pad_token="<unk>", **special)


TOKENIZERS = {
    "bytes": byte_level,
    "pieces": lambda: sentence_piece(add_bos_token=True),
    "pieces with an end": lambda: sentence_piece(add_bos_token=True, add_eos_token=True),
}


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask=None):
        return self.inner(input_ids, attention_mask=attention_mask).logits


def hosted(kind, tokenizer):
    """The model, and the Hugging Face model with the same weights."""
    plain = cases.transformer(vocab_size=300, max_position_embeddings=64)
    model = cases.transformer(vocab_size=300, max_position_embeddings=64)
    if kind == "nnsight":
        import nnsight

        model = nnsight.NNsight(model)
    elif kind == "bridge":
        model = cases.bridge(vocab_size=300, max_position_embeddings=64)
    elif kind == "wrapper":
        model = Wrapper(model)
    model.tokenizer = tokenizer
    if kind == "bridge":  # so that it adds what the tokenizer adds
        model.cfg.default_prepend_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos
    return model, plain


def own_ids(tokenizer, text):
    ids = tokenizer(text)["input_ids"]
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def log_p(plain, tokenizer, text):
    ids = torch.tensor([own_ids(tokenizer, text)])
    return plain(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum()


def drawn(rng):
    text = " ".join(["a", *rng.choices(WORDS, k=rng.randint(1, 4))]) + rng.choice(["", "", " "])
    space = "" if text[-1] == " " else rng.choice([" ", " ", ""])
    answers = [space + " ".join(rng.choices(WORDS, k=rng.randint(1, 2))) for _ in range(2)]
    return {"text": text, "correct": answers[0], "incorrect": answers[1]}


def forms(rows, tokenizer):
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    texts, table = columns.pop("text"), datasets.Dataset.from_list(rows)
    yield from ([columns | {"text": texts}], rows, pandas.DataFrame(rows), table)
    yield table.to_iterable_dataset()
    ids = [tokenizer(text)["input_ids"] for text in texts]
    yield [{"input_ids": own} | row for own, row in zip(ids, rows, strict=True)]
    for tokenizer.padding_side in ("left", "right"):
        padded = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        yield [columns | padded]
        yield [(padded["input_ids"], columns["correct"], columns["incorrect"])]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("host", ["transformers", "nnsight", "wrapper", "bridge"])
@torch.no_grad()
def test_any_form_of_data_gives_each_example_its_own_log_odds(host, tokenizer):
    rng, tokenizer = random.Random(host + tokenizer), TOKENIZERS[tokenizer]()
    (model, plain), rows = hosted(host, tokenizer), [drawn(rng) for _ in range(24)]
    expected = torch.stack(
        [
            log_p(plain, tokenizer, row["text"] + row["correct"])
            - log_p(plain, tokenizer, row["text"] + row["incorrect"])
            for row in rows
        ]
    )
    for data in forms(rows, tokenizer):
        batches = Batches(data, 7, may_be_batched=True)
        found = torch.cat([cl.metrics.logit_diff(model, batch) for batch in batches])
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@torch.no_grad()
def test_lists_of_answers_stay_with_their_rows_and_leave_the_prompt_whole():
    model, plain = hosted("transformers", tokenizer := byte_level())
    rows = [
        {"text": "a dog on", "correct": [" cat", " dog"], "incorrect": [" is"]},
        {"text": "a cat", "correct": ["s", " is"], "incorrect": [" on", " a", " dog"]},
    ]

    def probability(text, answers):
        chances = plain(torch.tensor([own_ids(tokenizer, text)])).logits[0, -1].softmax(-1)
        return sum(chances[own_ids(tokenizer, answer)[0]] for answer in answers)

    expected = [
        probability(r["text"], r["correct"]) - probability(r["text"], r["incorrect"]) for r in rows
    ]
    for data in (rows, datasets.Dataset.from_list(rows).to_iterable_dataset()):
        (batch,) = Batches(data)
        torch.testing.assert_close(cl.metrics.prob_diff(model, batch), torch.stack(expected))


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@torch.no_grad()
def test_pairs_score_the_same_as_text_and_as_ids_and_equal_ones_tie(tokenizer):
    model, _ = hosted("transformers", tokenizer := TOKENIZERS[tokenizer]())
    good, bad = ["cat is on a dog", "a dog", "cats are"], ["dog is", "a dog", "cats is on a cat"]
    alone = [cl.metrics.minimal_pairs(model, ([g], [b])) for g, b in zip(good, bad, strict=True)]
    assert alone[1] == 0 != alone[0]
    for tokenizer.padding_side in ("left", "right"):
        ids = [dict(tokenizer(side, padding=True, return_tensors="pt")) for side in (good, bad)]
        for batch in ((good, bad), ids):
            found = cl.metrics.minimal_pairs(model, batch)
            torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=0)
            assert found[1] == 0


@torch.no_grad()
def test_a_masked_model_is_read_at_its_mask():
    words = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model = cases.transformer("bert")
    model.tokenizer = tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )
    texts = ["cats [MASK] on a dog", "[MASK] cat"]
    logits = [
        model(**tokenizer(t, return_tensors="pt")).logits[0, n]
        for t, n in zip(texts, (1, 0), strict=True)
    ]
    expected = torch.stack([own[words["are"]] - own[words["is"]] for own in logits])
    torch.testing.assert_close(
        cl.metrics.logit_diff(model, (texts, ["are"] * 2, ["is"] * 2)), expected
    )
    for text, message in [("a cat", "only at a mask token"), ("[MASK] [MASK]", "2 mask tokens")]:
        with pytest.raises(ValueError, match=message):
            cl.metrics.logit_diff(model, ([text], ["are"], ["is"]))


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def llava():
    text = cases.transformer("llama", vocab_size=300).config
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=text,
        image_token_id=299,
        initializer_range=0.3,
    )
    return transformers.LlavaForConditionalGeneration(config).eval(), [299] * 4


def git():
    sizes = VISION | {"vocab_size": 300, "initializer_range": 0.3}
    return transformers.GitForCausalLM(
        transformers.GitConfig(vision_config=VISION, **sizes)
    ).eval(), []


@pytest.mark.parametrize("build", [llava, git])
@pytest.mark.parametrize("answer", [" cat", " cat is on"])
@torch.no_grad()
def test_an_image_reaches_every_pass(build, answer):
    torch.manual_seed(0)
    (model, places), images = build(), 3 * torch.randn(2, 3, 8, 8)
    model.tokenizer = tokenizer = byte_level()
    prompts = [[5, *places, *own_ids(tokenizer, text)] for text in ("a dog on", "a")]

    def log_odds(prompt, image):
        totals = []
        for tokens in (own_ids(tokenizer, answer), own_ids(tokenizer, " dog")):
            logits = model(torch.tensor([prompt + tokens]), pixel_values=image[None]).logits[0]
            steps = logits[-len(tokens) - 1 : -1].log_softmax(-1)
            totals.append(steps[range(len(tokens)), tokens].sum())
        return totals[0] - totals[1]

    rows = [
        {"input_ids": prompt, "pixel_values": image, "correct": answer, "incorrect": " dog"}
        for prompt, image in zip(prompts, images, strict=True)
    ]
    expected = torch.stack(list(map(log_odds, prompts, images)))
    (batch,) = Batches(rows)
    torch.testing.assert_close(cl.metrics.logit_diff(model, batch), expected, atol=1e-4, rtol=0)


def test_a_counterfactual_may_be_another_image_and_idle_layers_are_left_out():
    torch.manual_seed(0)
    (model, places), images = llava(), 3 * torch.randn(2, 4, 3, 8, 8)
    ids = torch.tensor([[5, *places, 7]] * 4)
    batch = {"input_ids": ids, "pixel_values": images[0], "correct": [3] * 4, "incorrect": [4] * 4}
    options = {"method": "exact", "progress": False}
    at_input = "model.multi_modal_projector"
    with torch.no_grad():
        own, other = (cl.metrics.logit_diff(model, batch | {"pixel_values": x}) for x in images)
    for twin in (images[1], {"pixel_values": images[1]}):
        ranking = cl.rank_units(
            model, [batch | {"counterfactual": twin}], sites=at_input, **options
        )
        with ranking.top(16).ablated(model, source=batch | {"pixel_values": images[1]}):
            torch.testing.assert_close(cl.metrics.logit_diff(model, batch), other)
        assert ranking.to_frame()["importance"].min() > 0 < (own - other).abs().min()
    text = {"input_ids": ids[:, -1:], "correct": [3] * 4, "incorrect": [4] * 4}
    assert len(cl.rank_units(model, [text], ablation="zero", progress=False).to_frame()) == 8
    found = cl.find_subnetwork(model, [text], metric=cl.metrics.logit_diff, steps=2, progress=False)
    assert all("language_model" in name for name in found.masks)


def adapted(**options):
    import peft

    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"],
        init_lora_weights=False,
        task_type="CAUSAL_LM",
        **options,
    )
    return peft.get_peft_model(cases.transformer("llama"), config, "one").eval(), config


@torch.no_grad()
def test_adapters_get_their_arguments_also_in_a_generation():
    model, config = adapted()
    model.add_adapter("two", config)
    inputs = {"input_ids": cases.tokens(shape=(3, 5)), "adapter_names": ["one", "two", "__base__"]}
    logits = model.eval()(**inputs).logits[:, -1]
    found = cl.metrics.logit_diff(model, inputs | {"correct": [4] * 3, "incorrect": [5] * 3})
    torch.testing.assert_close(found, logits[:, 4] - logits[:, 5])

    model, _ = adapted(alora_invocation_tokens=[7])
    model.tokenizer, ids = byte_level(), torch.tensor([[1, 5, 7, 9, 11]])
    new = model.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, 5:]
    batch = Batch(host_of(model), ids)
    assert generate(batch, batch.real, limit=4, beams=1, end=None) == [new.tolist()]


def test_removing_an_adapter_removes_its_copies_of_whole_modules():
    model, _ = adapted(modules_to_save=["lm_head"])
    model.base_model.model.lm_head.modules_to_save["one"].weight.data[4] += 1
    batch = {"input_ids": cases.tokens(shape=(8, 5)), "correct": [4] * 8, "incorrect": [5] * 8}
    with model.disable_adapter():
        without = cl.metrics.logit_diff(model, batch)
    expected = (cl.metrics.logit_diff(model, batch) - without)[:4].mean().item()
    factors = pandas.DataFrame({"kind": list("aaaabbbb")})
    probe = cl.probe_experts(
        model, [batch], factors=factors, metric=cl.metrics.logit_diff, progress=False
    )
    assert probe.to_frame()["damage"][0] == pytest.approx(expected, abs=1e-5)
    assert "nothing is linked" in probe.explanation


def test_an_edit_that_is_stored_in_nnsight_is_refused():
    model = cases.envoy()
    with model.edit(inplace=True):
        model.transformer.h[0].mlp.output = 0 * model.transformer.h[0].mlp.output
    with pytest.raises(ValueError, match="clear_edits"):
        cl.metrics.logit_diff(model, (cases.tokens(), [3] * 4, [4] * 4))


def test_a_dataset_keeps_its_transform_and_a_stream_its_first_batch():
    table = datasets.Dataset.from_dict({"text": ["cat", "dog"]})
    changed = table.with_transform(lambda rows: {"text": [f"a {text}" for text in rows["text"]]})
    assert list(Batches(changed)) == [{"text": ["a cat", "a dog"]}]

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.source = ((cases.tokens(n), [3] * 4, [4] * 4) for n in range(3))

        def __iter__(self):
            yield from self.source

    stream = torch.utils.data.DataLoader(Stream(), batch_size=None)
    ranking = cl.rank_units(cases.transformer(), stream, ablation="mean", progress=False)
    assert "on 12 examples" in ranking.explanation


@torch.no_grad()
def test_a_causal_classifier_is_read_at_its_last_token_whatever_its_pad_id():
    config = cases.transformer(vocab_size=300, pad_token_id=1, num_labels=2).config
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.tokenizer, texts = byte_level(), ["a cat", "a dog is on a cat"]
    alone = torch.cat([model(**model.tokenizer(t, return_tensors="pt")).logits for t in texts])
    found = cl.metrics.logit_diff(model, (texts, [0, 0], [1, 1]))
    torch.testing.assert_close(found, alone[:, 0] - alone[:, 1])


def test_a_counterfactual_keeps_its_own_token_types():
    ids, types = cases.tokens(shape=(2, 4)), torch.tensor([[0, 0, 1, 1]] * 2)
    own = {"input_ids": ids, "token_type_ids": 0 * types}
    twin = own | {"token_type_ids": types}
    read = twin_of(Batch.of(cases.transformer("bert"), own | {"counterfactual": twin}))
    assert torch.equal(read.inputs["token_type_ids"], types)


def test_lists_in_any_kind_of_example_stay_with_their_rows():
    class Triples(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, n):
            return "a cat", [n, n + 2], [9]

    assert next(iter(Batches(Triples())))[1] == [[0, 2], [1, 3]]
    rows = [
        {"input_ids": [5] * n, "ner": [1] * n, "correct": [n, 7], "incorrect": 3} for n in (2, 3)
    ]
    table = datasets.Dataset.from_list(rows)
    for data in (rows, table, table.to_iterable_dataset(), table.to_pandas()):
        (batch,) = Batches(data)
        assert (batch["correct"], batch["ner"].tolist()) == (
            [[2, 7], [3, 7]],
            [[1, 1, -100], [1, 1, 1]],
        )
    assert len(cl.Subroutine.split([{"input_ids": [n, n]} for n in range(10)]).test) == 1
    assert next(iter(Batches([{"input": torch.ones(4), "y": 1}] * 3)))["input"].shape == (3, 4)


def test_a_metric_of_ones_own_is_right_only_above_0_and_is_no_probability():
    def accuracy(values):
        return Metric.of(lambda *_: torch.tensor(values * 4)).accuracy(nn.Identity(), None)[:2]

    for values in ([1.0, 0.0], [True, False], [2.5, -0.1]):
        assert accuracy(values).tolist() == [1, 0]
    with pytest.raises(ValueError, match="as a probability's do"):
        accuracy([0.9, 0.2])


def test_units_of_a_model_without_its_adapter_are_refused_with_it():
    heads = cl.Subnetwork.from_heads(cases.transformer("llama"), [(0, 1)])
    with pytest.raises(ValueError, match="another model or host"), heads.ablated(adapted()[0]):
        pass

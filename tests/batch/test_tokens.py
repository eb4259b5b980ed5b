"""Start tokens, answers, each side's padding, and greedy decoding."""

import pytest
import tokenizers
import torch
import transformers

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.detect import host_of
from compolens.run.scores.generation import generate

import cases
from architectures import tiny
from cases import small_tokenizer, tokens, transformer
from checks import assert_same, untouched

TEXTS = ["the dog is here", "a cat is there"]


def speaking(tokenizer, **changes):
    model = transformer(vocab_size=len(tokenizer), **changes)
    model.tokenizer = tokenizer
    return model


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 9, "do_sample": True},
    ],
)
def test_greedy_decoding_ignores_the_models_own_settings(setting):
    model, ids = transformer(), tokens()
    for _ in range(8):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    model.generation_config.update(**setting)
    before = model.generation_config.to_dict()
    with untouched(model):
        rows = generate(Batch(host_of(model), tokens()), tokens() > 0, limit=8, beams=1, end=2)
    assert rows == ids[:, 7:].tolist()
    assert model.generation_config.to_dict() == before


def test_text_that_starts_with_the_bos_gets_no_second_one():
    tokenizer = small_tokenizer(TEXTS)
    template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor = template
    model = speaking(tokenizer)
    for score in (cl.losses.next_token, lambda m, text: cl.read_codes(m, [text], site="lm_head")):
        assert_same(score(model, [f"<s>{TEXTS[0]}"]), score(model, TEXTS[:1]))
    assert host_of(model).encode("<s><s>the")[:2] == [1, 1]  # the user's own are kept


def test_an_answer_with_a_space_is_one_token_for_an_old_sentencepiece_tokenizer():
    words = ["<unk>", "<s>", "▁", "▁is", "▁are", "▁a", "▁dog"]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(w, -1.0) for w in words], 0))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer = tokenizers.normalizers.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<unk>")
    assert tokenizer(" is")["input_ids"] == [2, 3]
    model = speaking(tokenizer)
    logits = model(torch.tensor([[5, 6]])).logits[:, -1]
    batch = {"text": ["a dog"], "correct": [" is"], "incorrect": [" are"]}
    assert_same(cl.metrics.logit_diff(model, batch), logits[:, 3] - logits[:, 4])


@pytest.mark.parametrize("build", [cases.t5, cases.t5_bridge, cases.t5_envoy])
@pytest.mark.parametrize("lengths", [None, (3, 3), (3, 2)])
def test_each_side_of_an_encoder_decoder_uses_its_own_mask(build, lengths):
    source, target, plain = tokens(shape=(2, 7)), tokens(1, (2, 3)), cases.t5()
    batch = {
        "input_ids": source,
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long(),
    }
    if lengths:
        batch["decoder_input_ids"] = target
    if lengths == (3, 2):
        batch["decoder_attention_mask"] = (torch.arange(3) < torch.tensor([[3], [2]])).long()
    starts = (
        [target[row, :n] for row, n in enumerate(lengths)] if lengths else torch.zeros(2, 1).long()
    )
    last = torch.cat(
        [
            plain(source[row, None, :n], decoder_input_ids=starts[row][None]).logits[:, -1]
            for row, n in enumerate((7, 5))
        ]
    )
    model, answers = build(), {"correct": torch.tensor([5, 5]), "incorrect": torch.tensor([6, 6])}
    assert_same(cl.metrics.logit_diff(model, batch | answers), last[:, 5] - last[:, 6])
    head = "unembed.hook_out" if build is cases.t5_bridge else "lm_head"
    assert_same(cl.read_codes(model, [batch], site=head, position=-1), last)


def test_left_padding_is_refused_where_it_would_shift_the_positions():
    ids = torch.nn.functional.pad(tokens(), (2, 0))
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    with pytest.raises(ValueError, match="Pad on the right"):
        cl.losses.next_token(tiny.language_model("bart"), batch)

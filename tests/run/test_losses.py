from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import compolens as cl
from compolens.hosts.adapters.detect import host_of

from cases import (
    CASES,
    LENS,
    bridge,
    hooked_encoder,
    mlp,
    noise,
    output,
    params,
    tokens,
    transformer,
)
from checks import assert_same, random_subnetwork

LEGACY = pytest.mark.legacy
ROWS = [tokens(seed, (1, length)) for seed, length in enumerate((7, 4, 5, 3))]


def padded(side):
    def pad(rows):
        return nn.utils.rnn.pad_sequence([r[0] for r in rows], batch_first=True, padding_side=side)

    return {"input_ids": pad(ROWS), "attention_mask": pad(map(torch.ones_like, ROWS))}


def test_next_token_equals_the_hosts_own_loss():
    model, ids = transformer(), tokens()
    assert_same(cl.losses.next_token(model, ids), model(ids, labels=ids).loss)
    assert_same(cl.losses.next_token(bridge(), ids), bridge()(ids, return_type="loss"))
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(7) > 4, -100)}
    assert_same(cl.losses.next_token(model, batch), model(**batch).loss)


def test_next_token_on_an_encoder_decoder_equals_its_own_loss():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    batch = {"input_ids": tokens(), "labels": tokens(1, (4, 3))}
    assert_same(cl.losses.next_token(model, batch), model(**batch).loss)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_never_counts(language, side):
    model, batch = language.build(), padded(side)
    subnet = random_subnetwork(model)
    whole = [output(model, row)[0].log_softmax(-1) for row in ROWS]
    with subnet.only(model):
        each = [output(model, row)[0].log_softmax(-1) for row in ROWS]
        surprise = [-p[:-1].gather(1, row[0, 1:, None]) for p, row in zip(each, ROWS, strict=True)]
        assert_same(cl.losses.next_token(model, batch), torch.cat(surprise).mean())

        p, q = torch.cat(whole), torch.cat(each)
        assert_same(cl.losses.kl(model, batch), (p.exp() * (p - q)).sum(-1).mean())

        answers = {"correct": torch.tensor([5, 6, 7, 8]), "incorrect": [9, 9, 9, 9]}
        gaps = torch.stack([p[-1, 5 + i] - p[-1, 9] for i, p in enumerate(each)])
        assert_same(cl.losses.logit_diff(model, batch | answers), -F.logsigmoid(gaps).mean())
        assert (
            cl.accuracy.logit_diff(model, (batch, *answers.values())).tolist()
            == (gaps > 0).tolist()
        )


@pytest.mark.parametrize("build", [transformer, bridge])
def test_next_token_refuses_a_model_that_sees_the_answer(build):
    with pytest.raises(ValueError, match="needs a causal language model"):
        cl.losses.next_token(build("bert"), tokens())


@pytest.mark.parametrize("build", [transformer, bridge, pytest.param(bridge, marks=LEGACY)])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "gpt_neox", "phi3"])
def test_a_model_counts_as_causal_if_no_token_sees_a_later_one(build, kind):
    model, ids = build(kind), tokens()
    other_end = torch.cat([ids[:, :-1], tokens(1)[:, -1:]], 1)
    blind = torch.allclose(output(model, ids)[:, 0], output(model, other_end)[:, 0])
    assert host_of(model).causal == blind


def test_odd_one_out_is_the_published_formula():
    model, stimuli, odd = mlp(), noise(5, 4, 6)(), torch.tensor([0, 3, 1, 2, 2])
    embeddings = [[F.normalize(model(s[None]))[0] for s in problem] for problem in stimuli]
    logits = torch.tensor([[-sum(a @ b for b in e).item() for a in e] for e in embeddings])
    assert_same(cl.losses.odd_one_out(model, (stimuli, odd)), F.cross_entropy(logits, odd))
    assert (
        cl.accuracy.odd_one_out(model, (stimuli, odd)).tolist()
        == (logits.argmax(1) == odd).tolist()
    )


@pytest.mark.parametrize("build", [transformer, bridge, pytest.param(bridge, marks=LEGACY)])
def test_odd_one_out_embeds_a_sentence_as_berts_first_token(build):
    batch = {key: value[None] for key, value in padded("right").items()} | {"odd": [2]}
    states = torch.cat([transformer("bert").bert(row).last_hidden_state[:, 0] for row in ROWS])
    expected = cl.losses.odd_one_out(nn.Identity(), (states[None], [2]))
    assert_same(cl.losses.odd_one_out(build("bert"), batch), expected)


@pytest.mark.parametrize("name", [*params(LENS), pytest.param("encoder", marks=LEGACY)])
def test_odd_one_out_embeds_the_last_blocks_state_and_not_the_logits(name):
    model, position = (CASES[name].build(), -1) if name in CASES else (hooked_encoder(), 0)
    with cl.edited(model, sites="blocks.1.hook_resid_post", edit=lambda x, _: x + 1):
        loss = cl.losses.odd_one_out(model, (tokens()[None], [2]))
    states = model.run_with_cache(tokens())[1]["blocks.1.hook_resid_post"][:, position] + 1
    assert_same(loss, cl.losses.odd_one_out(nn.Identity(), (states[None], [2])))
    assert loss.requires_grad


def test_a_model_with_one_answer_for_everything_scores_chance():
    batch = (noise(5, 4, 6)(), torch.zeros(5).long())
    constant = partial(cl.accuracy.odd_one_out, forward=lambda _, stimuli: torch.ones(20, 3))
    assert constant(mlp(), batch).tolist() == [0.25] * 5


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        (cl.losses.logit_diff, tokens(), r"\(inputs, correct, incorrect\)"),
        (cl.losses.logit_diff, (tokens(), [1], [2]), "one integer answer for each of 4"),
        (cl.losses.odd_one_out, (tokens(), [1]), "laid out"),
        (cl.losses.next_token, {"sentence": tokens()}, "'sentence'"),
    ],
)
def test_a_batch_of_the_wrong_form_says_what_is_needed(loss, batch, message):
    with pytest.raises(ValueError, match=message):
        loss(transformer(), batch)

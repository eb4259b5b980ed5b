"""One rule for positions: a row of a padded batch is treated as that row alone would be."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.detect import host_of
from compolens.tasks import teachers
from compolens.units.blocks import intervened
from compolens.units.editor import Editor, Place
from compolens.units.positions import Chosen
from compolens.units.replacement import Replacement

import cases
from cases import CASES, output, params, tokens
from checks import assert_different, assert_same, untouched
from scrubbing import fit, tagged

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")
CODES, LENGTHS = teachers.all_masks(4, 3).float(), torch.tensor([7, 3, 5, 4])
INDEX = st.integers(-9, 9)


def padded(side):
    real = torch.arange(7) < LENGTHS[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": tokens() * real, "attention_mask": real.long()}, real


def logits(model, batch):
    result = Batch(host_of(model), batch).run()
    return getattr(result, "logits", result)


def vectors_of(model, site, **options):
    data = [tokens(shape=(14, 7))]
    return cl.fit_task_vectors(model, data, true_codes=CODES, site=site, progress=False, **options)


@given(
    st.lists(INDEX, min_size=1)
    | st.builds(slice, st.none() | INDEX, st.none() | INDEX, st.integers(1, 3)),
    st.integers(0, 3),
    st.integers(1, 6),
    st.integers(0, 3),
)
def test_positions_choose_the_tokens_that_python_indexing_does(positions, left, length, right):
    own = list(range(left, left + length))
    real = torch.tensor([[column in own for column in range(left + length + right)]])
    chosen = Chosen.of(positions).mask(real, real.shape[1]) & real
    if isinstance(positions, slice):
        expected = own[positions]
    else:
        expected = sorted({own[index] for index in positions if -length <= index < length})
    assert chosen[0].nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing_on_any_host(language, side):
    model, (batch, real) = language.build(), padded(side)
    ablation = fit(model, tagged(), sites=language.site).mean_ablation()
    last, second = (vectors_of(model, language.site, position=at) for at in (-1, 1))
    for block in (
        lambda: last.applied(model, [9, -9, 9, 0]),
        lambda: second.applied(model, [9, -9, 9, 0], replace="all"),
        lambda: last.applied(model, [9, -9, 9, 0], position=0),
        lambda: ablation.applied(model, positions=[1, -1]),
        lambda: ablation.applied(model, positions=slice(-2, None)),
    ):
        with untouched(model), block():
            together = logits(model, batch)[real]
            alone = [
                output(model, row[kept][None])[0] for row, kept in zip(tokens(), real, strict=True)
            ]
        assert_same(together, torch.cat(alone))
        assert_different(together, logits(model, batch)[real])


@pytest.mark.parametrize("name", params(["bridge-gpt2", "bridge3-gpt2", "hooked"]))
def test_text_that_the_host_pads_itself_is_patched_at_its_last_token(name, tmp_path):
    texts = ["the dog near the old key", "the dog"]
    tokenizer = cases.small_tokenizer(texts)
    if name == "hooked":
        model = cases.hooked_transformer()
        model.tokenizer, model.to_tokens = (
            tokenizer,
            lambda *_, **__: tokens(shape=(2, 6)) * torch.tensor([[1] * 6, [1, 1, 0, 0, 0, 0]]),
        )
    else:
        tokenizer.save_pretrained(tmp_path)
        cases.transformer(vocab_size=400).save_pretrained(tmp_path)
        model = type(cases.bridge()).boot_transformers(str(tmp_path), device="cpu")
        model.cfg.default_prepend_bos = False
    site, seen = CASES[name].site, []
    ablation = fit(model, tagged(), sites=site).mean_ablation()
    before, after = (cl.edited(model, sites=site, edit=lambda x, _: seen.append(x)) for _ in "ab")
    with before, ablation.applied(model, positions=-1), after:
        model(texts)
    assert (seen[0] != seen[1]).any(-1).nonzero().tolist() == [[0, 5], [1, 1]]


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_padded_generation_is_patched_as_each_prompt_alone(cache):
    model, (batch, real) = cases.transformer(), padded("left")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ablation = fit(model, tagged(), sites="*.h.0").mean_ablation()
    with ablation.applied(model, positions=[0, -2, 4]):
        together = torch.stack(model.generate(**batch, **options, **cache).logits, 1)
        for row, ids, kept in zip(together, tokens(), real, strict=True):
            assert_same(row, torch.cat(model.generate(ids[kept][None], **options).logits))


@pytest.mark.parametrize("name", params(["bridge-gpt2", "bridge3-gpt2", "hooked"]))
def test_without_a_cache_the_last_position_stays_with_the_prompt(name):
    model = CASES[name].build()
    ablation = fit(model, tagged(), sites=CASES[name].site).counterfactual(1, strength=30)
    options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with untouched(model), ablation.applied(model, positions=-1):
        generated = model.generate(tokens(), use_past_kv_cache=False, **options).clone()
    with ablation.applied(model, positions=6):
        assert torch.equal(model(generated)[:, 6:-1].argmax(-1), generated[:, 7:])


@pytest.mark.parametrize(
    ("side", "ids", "expected"),
    [
        ("right", [5, 6, 0], [1, 1, 0]),
        ("left", [0, 5, 6], [0, 1, 1]),
        ("left", [5, 6, 0], [1, 1, 0]),
    ],
)
def test_without_a_mask_the_tokenizer_tells_the_padding(side, ids, expected):
    model = cases.transformer()
    model.tokenizer = cases.small_tokenizer(["a b"])
    model.tokenizer.padding_side = side
    assert Batch(host_of(model), torch.tensor([ids])).real.tolist() == [expected]


def test_an_index_beyond_all_left_padding_counts_tokens():
    model, (batch, _) = cases.transformer(), padded("left")
    ablation = fit(model, tagged(), sites="*.h.0").mean_ablation()
    fifth = torch.arange(7) == (7 - LENGTHS[:, None]) + 4
    with ablation.applied(model, positions=fifth):
        expected = logits(model, batch)
    with ablation.applied(model, positions=4):
        assert torch.equal(logits(model, batch), expected)


def test_an_interchange_refuses_a_source_that_padding_has_shifted():
    model, (left, real), (right, _) = cases.transformer(), padded("left"), padded("right")
    swap = fit(model, tagged(), sites="*.h.0").interchange(model, left)
    expected = logits(model, left)
    with swap.applied(model):
        assert_same(logits(model, left)[real], expected[real])
    with pytest.raises(ValueError, match="do not line up"), swap.applied(model):
        logits(model, right)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_task_vector_test_takes_prompts_of_any_length(side):
    model, (batch, real) = cases.transformer(), padded(side)
    vectors, new = vectors_of(model, "*.h.0"), torch.ones(4, 4)

    def score(model, batch):
        rows = zip(logits(model, batch), batch["attention_mask"], strict=True)
        return torch.stack([row[kept == 1][-1, 3].sigmoid() for row, kept in rows])

    options = {"vectors": vectors, "true_codes": new, "score": score, "progress": False}
    alone = [
        {"input_ids": row[kept][None], "attention_mask": torch.ones(1, int(kept.sum()))}
        for row, kept in zip(tokens(), real, strict=True)
    ]
    found, expected = (cl.task_vector_test(model, data, **options) for data in ([batch], alone))
    assert found.scores == pytest.approx(expected.scores, abs=1e-4)
    assert abs(found.scores["composed"] - found.scores["unpatched"]) > 1e-3


@pytest.mark.parametrize("values", [None, torch.arange(6.0), torch.arange(60.0).view(2, 5, 6)])
def test_a_place_is_its_units_at_its_positions(values):
    model, x = nn.Sequential(nn.Identity()), torch.rand(2, 5, 3, 2)
    place = Place("0", Chosen.of([1, -1]), units=torch.tensor([[True], [False], [True]]))
    with intervened(host_of(model), [Editor(place, Replacement((3, 2), values))], "a test"):
        edited = model(x)
    new = torch.zeros_like(x) if values is None else values.unflatten(-1, (3, 2)).expand_as(x)
    for position in (1, 4):
        x[:, position, ::2] = new[:, position, ::2]
    assert torch.equal(edited, x)

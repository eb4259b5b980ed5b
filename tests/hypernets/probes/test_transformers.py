"""The probes on every host, and on small models that are built to compose or not to."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.hypernets.probes.ridge import Decoder, summary
from compolens.hypernets.probes.vector_test import _explained
from compolens.tasks import teachers

from cases import CASES, LENS, output, params, tokens
from checks import assert_different, assert_same, untouched
from dense import randn

MASKS = teachers.all_masks(4, 3).float()
QUIET = {"progress": False}


def test_codes_are_read_from_any_host(case):
    model, data = case.build(), [case.batch(0), case.batch(1)]
    with untouched(model):
        codes = cl.read_codes(model, data, site=case.site, **QUIET)
    seen = []
    with cl.edited(model, sites=case.site, edit=lambda x, _: seen.append(x.detach().clone())):
        for batch in data:
            output(model, batch)
    assert_same(codes, torch.cat(seen).cpu())


def test_a_position_does_not_count_padding(language):
    model, ids = language.build(), tokens()
    real = torch.arange(7) < torch.tensor([7, 3, 5, 4])[:, None]
    padded = [{"input_ids": ids * real, "attention_mask": real.long()}]
    alone = [row[kept][None] for row, kept in zip(ids, real, strict=True)]
    options = {"site": language.site, "position": -1} | QUIET
    assert_same(cl.read_codes(model, padded, **options), cl.read_codes(model, alone, **options))
    with pytest.raises(ValueError, match="shortest has 3 tokens"):
        cl.read_codes(model, padded, **options | {"position": 4})


@pytest.mark.parametrize("name", params(LENS))
def test_the_attention_code_is_the_hosts_own_pattern(name):
    model, ids, true = CASES[name].build(), tokens(shape=(28, 7)), MASKS.repeat(2, 1)
    with untouched(model):
        probe = cl.probe_attention(model, ids, true_codes=true, key=[1, -2], batch_size=9, **QUIET)
    cache, decoder = (
        model.run_with_cache(ids)[1],
        Decoder(true.double().numpy(), None, 0, true.device),
    )
    assert len(probe.to_frame()) == 3
    for layer in range(2):
        code = cache[f"blocks.{layer}.attn.hook_pattern"][:, :, -1, [1, -2]].flatten(1)
        expected = summary(decoder.r2(code.double().numpy()))["r2"]
        assert probe.to_frame()["r2"][layer] == pytest.approx(expected, abs=1e-3)
    assert probe.decodable == []
    assert probe.tokens_r2 < 0.1


@pytest.mark.parametrize(("tokens_r2", "lowest"), [(0.8, -3.0), (0.1, -0.5), (-2.0, -0.5)])
def test_a_probe_says_when_tokens_do_as_well_and_when_a_bar_is_cut(tokens_r2, lowest):
    controls = {"shuffled_r2": -0.4, "shuffled_high": -0.2, "p_value": 0.01}
    rows = [{"site": site, "r2": r2} | controls for site, r2 in [("a", 0.3), ("b", lowest)]]
    record = {"rows": rows, "tokens_r2": tokens_r2, "constant": [], "seen": 0}
    probe = cl.AttentionProbe._build(record)
    assert ("tokens alone do at least as well" in probe.explanation) == (tokens_r2 == 0.8)
    assert ("drawn at -1" in probe.plot().get_xlabel()) == (lowest == -3 or tokens_r2 == -2)


def test_a_patch_changes_one_token_on_any_host(language):
    model, ids = language.build(), tokens(shape=(14, 7))
    options = {"site": language.site} | QUIET
    with untouched(model):
        vectors = cl.fit_task_vectors(model, [ids], true_codes=MASKS, **options)
        before = cl.read_codes(model, [ids], **options)
        with vectors.applied(model, [1, 1, 1, 1], replace="all"):
            whole = cl.read_codes(model, [ids], **options)
        with vectors.applied(model, MASKS, position=2):
            partly = cl.read_codes(model, [ids], **options)
    fit = torch.linalg.lstsq(nn.functional.pad(MASKS, (0, 1), value=1), before[:, -1]).solution
    torch.testing.assert_close(whole[:, -1], fit.sum(0).expand(14, -1), atol=1e-3, rtol=1e-3)
    assert whole[:, :-1].equal(before[:, :-1])
    along = torch.linalg.pinv(fit[:4]) @ fit[:4]
    expected = before[:, 2] + (MASKS @ fit[:4] + fit[4] - before[:, 2]) @ along
    torch.testing.assert_close(partly[:, 2], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["hf-gpt2", "bridge-gpt2"])
def test_a_patch_stays_at_its_token_during_generation(name):
    model, ids, site = CASES[name].build(), tokens(shape=(14, 7)), CASES[name].site
    vectors = cl.fit_task_vectors(model, [ids], true_codes=MASKS, site=site, **QUIET)
    options = {"max_new_tokens": 4, "do_sample": False}
    options |= {"verbose": False, "stop_at_eos": False} if "bridge" in name else {}
    options |= {} if "bridge" in name else {"eos_token_id": None}
    plain = model.generate(ids, **options)
    with vectors.applied(model, [9, -9, 9, 0]):
        generated = model.generate(ids, **options)
    with vectors.applied(model, [9, -9, 9, 0], position=6):
        assert output(model, generated[:, :-1])[:, 6:].argmax(-1).equal(generated[:, 7:])
    assert_different(generated, plain)


class Reader(nn.Module):
    """Answers with its task's number, which it holds as a sum of modules or as a lookup."""

    def __init__(self, composes):
        super().__init__()
        drawn = torch.randn(len(MASKS), 32, generator=torch.Generator().manual_seed(0))
        table = MASKS @ drawn[:4] if composes else drawn
        self.embed = nn.Embedding.from_pretrained(nn.functional.pad(table, (0, 0, 0, 1)))
        self.hook_pattern = nn.Identity()

    def forward(self, tasks):
        x = self.embed(tasks)
        self.hook_pattern(x[:, -1, :6, None, None])
        return torch.cdist(x[:, -1], self.embed.weight[:-1]).argmin(1)


def in_contexts(last):
    """Prompts that end in these tokens, each after another context."""
    return torch.cat([torch.arange(len(last))[:, None] >> torch.arange(8) & 1, last[:, None]], 1)


def reader_test(model, repeats=10, prompted=True, **options):
    seen, unseen = torch.arange(10)[:, None], torch.arange(10, 14).repeat(repeats)
    vectors = cl.fit_task_vectors(model, [seen], true_codes=MASKS[:10], site="embed", **QUIET)
    return cl.task_vector_test(
        model,
        [(in_contexts(torch.full_like(unseen, 14)), unseen)],
        prompted=[(unseen[:, None], unseen)] if prompted else None,
        score=lambda model, batch: model(batch[0]) == batch[1],
        **{"vectors": vectors, "true_codes": MASKS[unseen], "replace": "all"} | QUIET | options,
    )


def test_another_models_vectors_give_no_does_not():
    model, other, seen = Reader(composes=True), Reader(composes=False), torch.arange(10)[:, None]
    vectors = cl.fit_task_vectors(other, [seen], true_codes=MASKS[:10], site="embed", **QUIET)
    with pytest.warns(UserWarning, match="may mean nothing"):
        result = reader_test(model, vectors=vectors)
    assert (result.verdict, "another model's" in result.explanation) == ("inconclusive", True)


def test_the_verdicts_follow_how_the_model_was_built(tmp_path):
    with untouched(model := Reader(composes=True)):
        result = reader_test(model)
    assert (result.verdict, result.scores["composed"]) == ("composes", 1)
    assert (result.scores["nearest seen"], result.scores["prompted"]) == (0, 1)
    assert reader_test(model, repeats=2).verdict == "inconclusive"
    assert reader_test(model, prompted=False).verdict == "inconclusive"
    grouped = reader_test(model, groups=torch.arange(40) % 4)
    assert (grouped.verdict, "in 4 groups" in grouped.explanation) == ("inconclusive", True)
    table = reader_test(Reader(composes=False))
    assert (table.verdict, table.scores["own vector"]) == ("does not", 1)
    assert reader_test(Reader(composes=False), prompted=False).verdict == "inconclusive"

    tasks, options = [torch.arange(14)[:, None]], {"true_codes": MASKS} | QUIET
    probe = cl.probe_attention(model, tasks, sites="hook_pattern", **options)
    other = cl.probe_attention(Reader(composes=False), tasks, sites="hook_pattern", **options)
    assert (probe.decodable, other.decodable) == (["hook_pattern"], [])

    vectors = cl.fit_task_vectors(model, tasks, site="embed", **options)
    for index, kept in enumerate([result, probe, vectors]):
        kept.save(tmp_path / str(index))
        loaded = type(kept).load(tmp_path / str(index))
        assert (str(loaded), loaded.plot().has_data()) == (str(kept), True)
    assert loaded.compose(MASKS).equal(vectors.compose(MASKS))
    random = vectors.control(kind="random")
    assert np.allclose(random.to_frame()["norm"], vectors.to_frame()["norm"])


def lamps_test(table, read, modules, seed, answers=None, **options):
    """A model that looks its task up in `table(codes, noise)`, and answers `read(x, ...)`."""
    codes = (torch.arange(2**modules)[:, None] >> torch.arange(modules) & 1).float()
    seen, answers = codes.sum(1) <= modules / 2, codes if answers is None else answers
    rows = table(codes, randn(len(codes), 32, seed=seed))
    model = nn.Sequential(nn.Embedding.from_pretrained(nn.functional.pad(rows, (0, 0, 0, 1))))
    vectors = cl.fit_task_vectors(
        model, [seen.nonzero()], true_codes=codes[seen], site="0", **QUIET
    )
    new = (~seen).nonzero()[:, 0].repeat(40)

    def score(model, batch):
        return (read(model(batch[0])[:, -1], rows, answers, seen) == batch[1]).all(1)

    return cl.task_vector_test(
        model,
        [(in_contexts(torch.full_like(new, len(codes))), answers[new])],
        prompted=[(new[:, None], answers[new])],
        **{"vectors": vectors, "true_codes": codes[new], "score": score, "seed": seed} | QUIET,
        **options,
    )


def lookup(codes, noise):
    return noise


def additive(codes, noise):
    return codes @ randn(codes.shape[1], 32, seed=99) + 0.1 * noise


def linear_on_seen(x, rows, answers, seen):
    return x @ torch.linalg.pinv(rows[seen]) @ answers[seen] > 0.5


def linear_on_all(x, rows, answers, seen):
    return linear_on_seen(x, rows, answers, seen | True)


def nearest_row(x, rows, answers, seen):
    return answers[torch.cdist(x, rows).argmin(1)]


@pytest.mark.parametrize("replace", ["subspace", "all"])
@pytest.mark.parametrize("modules", [2, 4])
@pytest.mark.parametrize(
    ("table", "read", "verdict", "reason"),
    [
        (lookup, linear_on_seen, "inconclusive", "Nothing shows that the model can do"),
        (lookup, linear_on_all, "inconclusive", "explain nothing of them"),
        (additive, linear_on_all, "composes", "the sums explain 9"),
    ],
)
def test_sums_that_work_compose_only_if_they_are_the_models_own(
    table, read, verdict, reason, modules, replace
):
    for seed in range(3):
        result = lamps_test(table, read, modules, seed, replace=replace)
        assert result.scores["composed"] == 1 or (table, replace) == (lookup, "subspace")
        assert (result.verdict, reason in result.explanation) == (verdict, True), str(result)


@pytest.mark.parametrize("controls", [3, 20])
def test_an_exclusive_or_does_not_compose_though_shuffles_solve_it(controls):
    same = torch.tensor([[1.0], [0], [0], [1]])

    def table(codes, noise):
        return (2 * same - 1) * noise[0] + 0.1 * noise

    def read(x, rows, answers, seen):
        return (x @ rows[0] > 0)[:, None]

    result = lamps_test(table, read, 2, 0, same, controls=controls)
    scores = [result.scores[name] for name in ("own vector", "composed", "shuffled")]
    assert (result.verdict, scores) == ("does not", [1, 0, 1])


def test_a_score_that_a_single_module_passes_settles_nothing():
    either = torch.tensor([[0.0], [1], [1], [1]])
    result = lamps_test(additive, nearest_row, 2, 0, either)
    assert (result.verdict, result.scores["composed"]) == ("inconclusive", 1)
    assert "nearest seen control does about as well" in result.explanation


def test_a_site_where_no_vector_works_proves_nothing():
    model, unseen = Reader(composes=True), torch.arange(10, 14).repeat(10)
    options = {"true_codes": MASKS[:10], "site": "hook_pattern"} | QUIET
    vectors = cl.fit_task_vectors(model, [torch.arange(10)[:, None]], **options)
    result = reader_test(model, vectors=vectors, true_codes=MASKS[unseen], position=0)
    assert (result.verdict, result.scores["prompted"]) == ("inconclusive", 1)


def test_what_cannot_show_composition_is_refused():
    model = Reader(composes=True)
    with pytest.raises(ValueError, match=r"were fitted on the code \[1.0, 0.0, 0.0, 0.0\]"):
        reader_test(model, true_codes=MASKS[:1].repeat(40, 1))
    with pytest.raises(ValueError, match="never reached position 15"):
        reader_test(model, position=15)
    pairs = torch.arange(4, 10)
    vectors = cl.fit_task_vectors(model, [pairs[:, None]], true_codes=MASKS[pairs], site="embed")
    with pytest.raises(ValueError, match="do not determine"):
        vectors.compose([1, 1, 1, 0])
    loader = torch.utils.data.DataLoader(pairs[:, None], shuffle=True)
    with pytest.raises(ValueError, match="shuffles"):
        cl.read_codes(model, loader, site="embed")
    with pytest.raises(ValueError, match=r"not \[batch, head, query, key\]"):
        cl.probe_attention(model, [pairs[:, None]], true_codes=MASKS[pairs], sites="embed")


@pytest.mark.parametrize("modules", [2, 4])
@pytest.mark.parametrize("length", [0, 5])
def test_a_direction_that_counts_the_modules_neither_makes_nor_hides_a_sum(modules, length):
    codes = (torch.arange(2**modules)[:, None] >> torch.arange(modules) & 1).double()
    seen, draws = codes.sum(1) <= modules // 2, torch.Generator().manual_seed(0)
    own = torch.randn(len(codes), 200, generator=draws).double()
    counted = length * codes.sum(1, keepdim=True) * torch.randn(200, generator=draws)
    design = torch.cat([codes, torch.ones(len(codes), 1)], 1)
    for means, is_a_sum in [(codes @ own[:modules] + 0.1 * own, True), (own, False)]:
        means = means + counted
        fitted = torch.linalg.pinv(design[seen]) @ means[seen]
        tensors = {"means": means[seen], "counts": torch.ones(int(seen.sum()))}
        vectors = SimpleNamespace(_tensors=tensors | {"codes": codes[seen], "vectors": fitted[:-1]})
        explained = _explained(vectors, design[~seen] @ fitted, means[~seen], codes[~seen].numpy())
        assert explained > 0.8 if is_a_sum else explained < 0.1

"""Prompts in named regions: their forms, their tokens, and the instruments that take positions."""

import pickle

import datasets
import pandas
import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader

import compolens as cl
from compolens.batch.batch import Batch
from compolens.units.positions import position_mask

import cases
from checks import assert_different, assert_same, untouched
from regional import NAMES, ROWS, Oracle, columns, joined, plain, reader

SITE, BLOCK = "transformer.h.0.mlp.act", "transformer.h.0"
TEXTS, TWINS = columns(ROWS)["text"], columns(ROWS)["counterfactual"]


@pytest.fixture(scope="module")
def model():
    return reader()


def rank(model, data=ROWS, **options):
    options = {"sites": SITE, "method": "exact", "progress": False} | options
    return cl.rank_units(model, data, **options)


def effects(ranking):
    by_unit = ranking.to_frame().sort_values(["layer", "unit"])["effect"].to_numpy()
    return torch.tensor(by_unit, dtype=torch.float32)


def quick(model, data=ROWS, **options):
    return effects(rank(model, data, method="integrated", steps=1, **options))


def whole(model, data=ROWS, **options):
    """The effect of the first block's output."""
    found = cl.rank_units(model, data, granularity="residual", progress=False, **options)
    return torch.tensor(found.to_frame()["effect"][0], dtype=torch.float32)


def tokens_at(model, text, positions):
    batch = Batch.of(model, {"text": [text]})
    return model.tokenizer.convert_ids_to_tokens(batch.ids[position_mask(batch, positions)])


def encoded(model, texts, side="right"):
    return model.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")


def last_logits(model, texts):
    tokens = encoded(model, texts, "left")
    places = (tokens["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**tokens, position_ids=places).logits[:, -1]


def test_all_forms_of_data_agree(model):
    expected = quick(model, positions="subject")
    nested = [row | {"counterfactual": {"text": row["counterfactual"]}} for row in ROWS]
    for data in (
        pandas.DataFrame(ROWS),
        datasets.Dataset.from_list(ROWS),
        [columns(ROWS[:1]), columns(ROWS[1:])],
        DataLoader(ROWS, batch_size=3),
        nested,
        DataLoader(nested, batch_size=3),
    ):
        assert_same(quick(model, data, positions="subject"), expected)
    assert ROWS[0]["text"].__class__ is dict


def test_without_positions_they_are_their_joined_text(model):
    rows = [row | {"counterfactual": row["text"]} for row in ROWS] * 2
    found, expected = (rank(model, r, ablation="mean") for r in (rows, plain(rows)))
    assert str(found) == str(expected)
    assert "8 examples in 4 groups" in found.explanation
    split, plain_split = (cl.Subroutine.split(r) for r in (rows, plain(rows)))
    assert vars(split) == vars(plain_split)
    assert pickle.loads(pickle.dumps(split)).test[0]["text"][0].regions in TEXTS
    by_time = rank(model, groups=lambda row: row["text"]["time"], method="integrated")
    assert "in 2 groups" in by_time.explanation


@pytest.mark.parametrize("positions", [None, ["subject"], ["time", "place"]])
def test_twins_meet_from_the_end_of_each_region(model, positions):
    ranking, oracle = rank(model, positions=positions), Oracle(model)
    expected = [oracle.effects(ROWS, SITE, positions, units=unit).mean() for unit in (0, 5)]
    assert_same(effects(ranking)[[0, 5]], torch.stack(expected))


def test_gradients_meet_in_the_same_way(model):
    total = effects(rank(model, positions="subject", method="integrated", opening=1, steps=16))
    expected = Oracle(model).effects(ROWS, SITE, ["subject"]).mean()
    torch.testing.assert_close(total.sum(), expected, atol=0.02, rtol=0)


def test_regions_of_other_lengths_decide_even_if_the_totals_are_equal(model):
    twin = {"time": "Today,", "subject": " all the old dogs", "place": " at the lake"}
    rows = [ROWS[0] | {"counterfactual": twin}]
    assert_same(whole(model, rows), Oracle(model).effects(rows, BLOCK).mean())
    assert_different(whole(model, rows), whole(model, plain(rows)))


@pytest.mark.parametrize("positions", [None, ["place"]])
def test_answers_of_several_tokens_follow_the_last_region(model, positions):
    rows = [row | {"correct": row["correct"] + " near it"} for row in ROWS]
    expected = Oracle(model).effects(rows, BLOCK, positions).mean()
    assert_same(whole(model, rows, positions=positions), expected)


def test_a_metric_may_generate(model):
    def metric(model, batch):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        new = model.generate(**encoded(model, batch["text"], "left"), **options)
        return new.logits[0][:, 5]

    oracle = Oracle(model)
    falls = [oracle.patched(r, ())[-1] - oracle.patched(r, [BLOCK], ["subject"])[-1] for r in ROWS]
    assert_same(whole(model, metric=metric, positions="subject"), torch.stack(falls)[:, 5].mean())


def test_a_space_may_end_a_region_or_the_prompt(model):
    def moved(pieces):
        return {name: piece.strip() + " " for name, piece in pieces.items()}

    rows = [
        {k: moved(x) if isinstance(x, dict) else x.strip() for k, x in row.items()} for row in ROWS
    ]
    for name in NAMES[1:]:
        assert_same(whole(model, rows, positions=name), whole(model, positions=name))


def test_a_token_across_two_regions_makes_them_one(model):
    text, twin = ({"a": "Today, the", "stem": " pilot", "number": s} for s in ("s", ""))
    rows = [ROWS[2] | {"text": text, "counterfactual": twin}]
    assert tokens_at(model, text, ["stem", "number"]) == ["Ġpilots"]
    assert_same(quick(model, rows), quick(model, plain(rows)))
    for data in (rows, [rows[0] | {"text": twin, "counterfactual": text}]):
        with pytest.raises(ValueError, match="across the regions 'stem' and 'number'"):
            quick(model, data, positions="stem")


def test_special_tokens_belong_to_no_region_and_meet_their_like():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "old", "dog", "##s", "is", "are"]
    inner = tokenizers.BertWordPieceTokenizer({word: n for n, word in enumerate(words)})
    special = {f"{word[1:-1].lower()}_token": word for word in words[:5]}
    model = cases.transformer("bert")
    model.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, **special
    )
    text, twin = ({"subject": s, "verb": "[MASK] old"} for s in ("the old dogs ", "the dog "))
    assert tokens_at(model, text, "subject") == ["the", "old", "dog", "##s"]
    assert tokens_at(model, text, ["verb", 0]) == ["[CLS]", "[MASK]", "old"]
    row = {"text": text, "counterfactual": twin, "correct": "are", "incorrect": "is"}
    ids, other = (model.tokenizer(joined(pieces))["input_ids"] for pieces in (text, twin))
    oracle, site, source = Oracle(model), ["bert.encoder.layer.0"], {}
    oracle.run(other, site, source.__setitem__)

    def edit(name, x):
        x[[0, 3, 4, 5, 6, 7]] = source[name]

    change = oracle.run(ids)[5] - oracle.run(ids, site, edit)[5]
    assert_same(whole(model, [row]), change[10] - change[9])


def test_a_metric_of_ones_own_may_pad_on_the_left_but_not_reword(model):
    def metric(model, batch, before=""):
        answers = [encoded(model, batch[side])["input_ids"] for side in ("incorrect", "correct")]
        logits = last_logits(model, [before + text for text in batch["text"]])
        return logits.gather(1, torch.cat(answers, 1)).diff()[:, 0]

    for positions in (None, "subject"):
        assert_same(*(whole(model, metric=m, positions=positions) for m in (metric, None)))
    with pytest.raises(ValueError, match="other tokens than those of the prompt"):
        whole(model, metric=lambda *given: metric(*given, "Today, "))


def test_the_log_odds_ratio_falls_by_causalgyms_figure(model):
    oracle, ratio = Oracle(model), cl.metrics.log_odds_ratio
    twins = [row | {"text": row["counterfactual"]} for row in ROWS]
    own, other = (torch.stack(list(map(oracle.difference, rows))) for rows in (ROWS, twins))
    for rows in (ROWS, plain(ROWS)):
        assert_same(ratio(model, columns(rows)), own - other)
    expected = oracle.effects(ROWS, BLOCK, ["subject"]).mean()
    assert_same(whole(model, metric=ratio, positions="subject"), expected)
    assert_same(quick(model, metric=ratio), quick(model))
    with pytest.raises(ValueError, match="key 'counterfactual'"):
        ratio(model, (["Today,"], [" it"], [" the"]))


@pytest.mark.parametrize("host", cases.params(["hf-gpt2", "bridge-gpt2", "hooked"]))
def test_a_block_finds_the_regions_in_a_pass_of_ones_own(host, tmp_path):
    oracle = Oracle(model := reader(host))
    lens = hasattr(model, "to_tokens")
    site = "blocks.0.mlp.hook_post" if lens else SITE
    ranking = rank(model, sites=site, positions="subject", method="integrated", steps=1)
    ranking.top(len(ranking.to_frame())).save(tmp_path)
    subnet, ends = cl.load(tmp_path), [len(oracle.spans(text)[0]) - 1 for text in TEXTS]
    with untouched(model), subnet.ablated(model, source=TWINS), cl.regions(model, TEXTS) as texts:
        logits = model(texts) if lens else model(**encoded(model, texts)).logits
    expected = [oracle.patched(row, [site], ["subject"])[-1] for row in ROWS]
    assert_same(logits[range(4), ends], torch.stack(expected))
    with pytest.raises(ValueError, match="with compolens"), subnet.ablated(model, source=TWINS):
        model(cases.tokens())


def test_a_block_finds_them_in_a_trace():
    oracle = Oracle(model := reader("nnsight-gpt2"))
    subnet = rank(model, positions="subject", method="integrated", steps=1).top(64)
    with (
        cl.regions(model, TEXTS[0]) as texts,
        subnet.ablated(model, source=TWINS[0]),
    ):
        tokens = encoded(model, texts)["input_ids"]
        with model.trace(tokens):
            logits = model.lm_head.output.save()
    assert_same(logits[0], oracle.patched(ROWS[0], [SITE], ["subject"]))


def test_a_block_follows_the_regions_from_batch_to_batch_and_through_a_generation(model):
    subnet = rank(model, ablation="zero", positions="b", data=[_cut(3)]).top(30)
    with subnet.ablated(model):  # which stays open
        found = [cl.metrics.logit_diff(model, columns([_cut(n)])) for n in (3, 6)]
        with cl.regions(model, _cut(6)["text"]) as texts:
            new = model.generate(**encoded(model, texts), max_new_tokens=3, num_beams=2)
    for start, value in zip((3, 6), found, strict=True):
        with subnet.ablated(model, positions=slice(start, 9)):
            assert_same(value, cl.metrics.logit_diff(model, columns(plain(ROWS[:1]))))
    with subnet.ablated(model, positions=slice(6, 9)):
        assert new.equal(model.generate(**encoded(model, texts), max_new_tokens=3, num_beams=2))


def _cut(tokens):
    words = ["Back", " then", ",", " the", " old", " pilots", " at", " the", " lake"]
    return {"text": {"a": "".join(words[:tokens]), "b": "".join(words[tokens:])}} | {
        side: ROWS[0][side] for side in ("correct", "incorrect")
    }


def test_scrubbers_erase_and_interchange_by_region(model, tmp_path):
    oracle, ids = Oracle(model), cases.tokens(shape=(40, 7))
    with pytest.warns(UserWarning, match="not verified"):
        scrubber = cl.fit_scrubber(model, [ids], labels=lambda b: b % 2, sites=BLOCK)

    def each_alone(intervention, places):
        for text in TEXTS:
            with intervention(text).applied(model, positions=places(oracle.spans(text)[1])):
                yield last_logits(model, [joined(text)])[0]

    def together(intervention, **where):
        with cl.regions(model, TEXTS) as texts, intervention.applied(model, **where):
            return last_logits(model, texts)

    expected = torch.stack(list(each_alone(lambda _: scrubber, lambda spans: spans["subject"])))
    assert_same(together(scrubber, positions="subject"), expected)

    twin = TWINS[0] | {"subject": " it"}  # of one token, which meets each subject's last
    alone = scrubber.interchange(model, [joined(twin)], positions=3)
    expected = torch.stack(list(each_alone(lambda _: alone, lambda spans: spans["subject"][-1])))
    scrubber.interchange(model, [twin], positions="subject").save(tmp_path)
    assert_same(together(cl.load(tmp_path)), expected)
    assert_same(together(cl.load(tmp_path), positions="subject"), expected)
    assert_same(together(scrubber.interchange(model, twin), positions="subject"), expected)
    with pytest.raises(ValueError, match="cannot find a region"):
        scrubber.edit(torch.zeros(1, 3, 16), BLOCK, positions="subject")


def test_one_position_is_a_regions_last_token(model, tmp_path):
    ends = [Oracle(model).spans(text)[1]["subject"][-1] for text in TEXTS]
    options = {"site": BLOCK, "progress": False}
    read = cl.read_codes(model, ROWS, position="subject", **options)
    assert_same(read, cl.read_codes(model, ROWS, position=lambda _: ends, **options))
    codes = [[0, 0], [1, 0], [0, 1], [0, 1]]
    cl.fit_task_vectors(model, ROWS, true_codes=codes, position="subject", **options).save(tmp_path)
    vectors = cl.load(tmp_path)
    with cl.regions(model, TEXTS[0]) as texts, vectors.applied(model, [1, 1]):
        found = last_logits(model, texts)
    with vectors.applied(model, [1, 1], position=ends[0]):
        assert_same(found, last_logits(model, texts))
    options = {"true_codes": [[1, 1]] * 4, "metric": cl.metrics.logit_diff, "progress": False}
    tested = cl.task_vector_test(model, ROWS, vectors=vectors, prompted=ROWS, controls=1, **options)
    assert tested.settings["position"] == "subject"


def test_faults_are_named(model):
    row = ROWS[0]
    for data, positions, words in [
        (ROWS, "verb", "no region 'verb', only 'time', 'subject', 'place'"),
        (plain(ROWS[2:3]), "subject", "regions of this pass are unknown"),
        (plain(ROWS), None, "named regions"),
        ([row | {"counterfactual": {"all": "Today,"}}], None, "same names in the same order"),
        ([row | {"text": row["text"] | {"time": 1.5}}], None, "a string for its text"),
        ([columns(ROWS) | {"text": {"a": ["x"], "b": ["x", "y"]}}], None, "for each example"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            quick(model, data, positions=positions)
    with pytest.raises(TypeError, match="must each be a mapping"), cl.regions(model, ["Today,"]):
        pass


def test_searches_and_tests_take_them(model, tmp_path):
    times = [a + b for a in ("Today,", "Back then,", "Back,") for b in ("", " at it,")]
    rows = [
        row | {key: row[key] | {"time": time} for key in ("text", "counterfactual")}
        for time in times
        for row in ROWS
    ]
    options = {"granularity": "neuron", "ablation": "counterfactual", "progress": False}
    found = cl.find_subnetwork(model, ROWS, metric=cl.metrics.logit_diff, steps=2, **options)
    with cl.regions(model, TEXTS) as texts, found.only(model, source=TWINS):
        assert last_logits(model, texts).isfinite().all()

    def twin_gap(model, batch):
        return cl.metrics.log_odds_ratio(model, batch).abs()

    ranking = rank(model, metric=twin_gap, positions="subject", method="integrated", steps=1)
    curve = cl.faithfulness(model, ranking, rows, metric=twin_gap, controls=1, progress=False)
    assert curve.settings["positions"] == ["subject"]


def test_more_faults_are_named(model):
    turned = {key: dict(reversed(ROWS[1][key].items())) for key in ("text", "counterfactual")}
    for data, positions, words in [
        (DataLoader([ROWS[0], ROWS[1] | turned], batch_size=2), None, "in one order"),
        (ROWS, slice("time", "place"), "list of names"),
        ([ROWS[2] | {"text": joined(TEXTS[2])}], None, "If they are regions"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            quick(model, data, positions=positions)


def agreeing(model, place, start=0):
    """Rows whose subject is always tokens 2 and 3, with the answer that the model prefers."""
    words = [" old", " dog", " dogs", " pilot", " pilots", " lake"]
    rows = [
        {
            "text": {"time": "Today,", "subject": first + second, "place": place},
            "counterfactual": {"time": "Today,", "subject": " the it", "place": place},
            "correct": " is",
            "incorrect": " are",
        }
        for first in words
        for second in words[start : start + 4]
    ]
    right = cl.metrics.logit_diff(model, columns(rows)) > 0
    other = {"correct": " are", "incorrect": " is"}
    return [row if kept else row | other for row, kept in zip(rows, right, strict=True)]


def test_the_structural_test_takes_a_name_for_its_indices(model, tmp_path):
    data = {place: cl.Subroutine.split(agreeing(model, place)) for place in (" at", " near it")}
    options = {"method": "attribution", "density": 0.1, "steps": 1, "seeds": 1, "progress": False}
    named, indexed, other = (
        cl.structural_test(model, data, positions=positions, **options)
        for positions in ("subject", [2, 3], 3)
    )
    pandas.testing.assert_frame_equal(named.to_frame(), indexed.to_frame())
    assert named.subnetworks == indexed.subnetworks != other.subnetworks


def test_the_causal_test_takes_a_subnetwork_that_was_found_at_a_name(model):
    rows = agreeing(model, " at")
    with pytest.warns(UserWarning, match="not verified"):
        scrubber = cl.fit_scrubber(
            model, rows, labels=lambda b: encoded(model, b["text"])["input_ids"] % 2, sites=BLOCK
        )
    options = {"metric": cl.metrics.logit_diff, "chance": 0.5, "controls": 1, "progress": False}

    def table(positions):
        ranking = rank(model, rows, positions=positions, ablation="mean", method="integrated")
        given = {"scrubbers": scrubber, "subnetwork": ranking.top(4)}
        return cl.causal_test(model, {"test": rows}, **given, **options).to_frame()

    pandas.testing.assert_frame_equal(named := table("subject"), table([2, 3]))
    assert not named.equals(table("place"))


def test_attention_is_probed_at_a_regions_last_token():
    rows = agreeing(model := reader("bridge-gpt2"), " near it")
    codes = [[n % 7 + 1 >> bit & 1 for bit in range(3)] for n in range(len(rows))]
    named, indexed, other = (
        cl.probe_attention(model, rows, true_codes=codes, query=query, key=key, progress=False)
        for query, key in (("place", "subject"), (-1, -3), (-1, -4))
    )
    pandas.testing.assert_frame_equal(named.to_frame(), indexed.to_frame())
    assert not named.to_frame().equals(other.to_frame())


def test_a_checkpoint_tells_other_borders_in_the_same_text(model, tmp_path):
    def search(last):
        rows = [ROWS[0], _cut(last) | {"counterfactual": _cut(6)["text"]}]
        options = {"ablation": "counterfactual", "granularity": "head", "progress": False}
        data = [columns([row]) for row in rows]
        options |= {"metric": cl.metrics.logit_diff, "validation": data, "checkpoint": tmp_path}
        return cl.find_subnetwork(model, data[:1], steps=2, **options)

    assert search(3) == search(3)
    with pytest.raises(ValueError, match="another run"):
        search(4)


def test_a_dataset_keeps_each_rows_order_or_is_refused(model):
    turned = {"subject": "Today,", "time": " the dog", "place": " near it"}
    longer = {"time": "Today,", "other": " all", "subject": " it", "place": " near it"}
    keys = ("text", "counterfactual")
    for text, words in [(turned, "the dogToday, near it"), (longer, "'other', is None")]:
        rows = [ROWS[0], ROWS[1] | dict.fromkeys(keys, text)]
        data = datasets.Dataset.from_list(rows)
        for form in (data, DataLoader(data, batch_size=2)):
            with pytest.raises(ValueError, match=words):
                quick(model, form)
        with pytest.raises(ValueError, match=words):
            cl.Subroutine.split(data)
        if hasattr(datasets, "Json"):
            kept = datasets.Features(data.features | dict.fromkeys(keys, datasets.Json()))
            kept = datasets.Dataset.from_list(rows, features=kept)
            assert_same(*(quick(model, own, positions="subject") for own in (kept, rows)))


def test_a_dataset_whose_regions_were_sorted_is_refused(model):
    def rows(*names):
        def named(text):
            return dict(zip(names, text.values(), strict=True))

        return [row | {key: named(row[key]) for key in ("text", "counterfactual")} for row in ROWS]

    def as_older_arrow_stores(rows):
        regions = {name: datasets.Value("string") for name in sorted(rows[0]["text"])}
        features = datasets.Dataset.from_list(rows).features
        features |= dict.fromkeys(("text", "counterfactual"), regions)
        return datasets.Dataset.from_list(rows, features=datasets.Features(features))

    with pytest.raises(ValueError, match="the alphabet's"):
        quick(model, as_older_arrow_stores(rows("context", "subject", "location")))
    numbered = rows("r1", "r2", "r3")
    assert_same(quick(model, as_older_arrow_stores(numbered)), quick(model, numbered))


def test_a_dataset_may_lack_a_region_whose_place_is_known(model):
    def rows(**time):
        rest = {"subject": " the dog", "place": " near it"}
        twin = rest | {"subject": " the old dogs"}
        return [ROWS[0], ROWS[1] | {"text": time | rest, "counterfactual": time | twin}]

    data = datasets.Dataset.from_list(rows())
    for form in (data, data.to_pandas()):
        assert_same(*(quick(model, own, positions="subject") for own in (form, rows(time=""))))
    with pytest.raises(ValueError, match="'time', is None"):
        quick(model, datasets.Dataset.from_list(rows()[::-1]))


@pytest.mark.parametrize("ablation", ["zero", "counterfactual"])
def test_a_mask_is_learned_and_kept_at_a_region(model, ablation, tmp_path):
    options = {"metric": lambda *given: cl.metrics.logit_diff(*given) - 9, "progress": False}
    options |= {"granularity": "neuron", "weights": "*h.0.mlp.c_fc*", "ablation": ablation}
    options |= {"steps": 2, "density": 0.25, "validation": ROWS, "checkpoint": tmp_path / "run"}
    with untouched(model):
        found = cl.find_subnetwork(model, ROWS, positions="subject", **options)
    found.save(tmp_path / "found")
    dropped = ~torch.zeros(len(found._kept_units().popitem()[1]), dtype=torch.bool)
    dropped[found.units()["neuron"].tolist()] = False
    oracle, site, layer = Oracle(model), "transformer.h.0.mlp.c_fc", model.transformer.h[0].mlp.c_fc

    def by_hooks(row):
        if ablation == "counterfactual":
            return oracle.patched(row, [site], ["subject"], dropped)[-1]
        ids, spans = oracle.spans(row["text"])

        def edit(_, x):
            for token in spans["subject"]:
                x[token, dropped] = layer.bias[dropped]

        return oracle.run(ids, [site], edit)[-1]

    expected = torch.stack(list(map(by_hooks, ROWS)))
    source = TWINS if ablation == "counterfactual" else None
    with cl.regions(model, TEXTS) as texts, cl.load(tmp_path / "found").only(model, source=source):
        assert_same(last_logits(model, texts), expected)
    answers = torch.tensor([oracle.ids(row["correct"] + row["incorrect"]) for row in ROWS])
    margins = -expected.gather(1, answers).diff()[:, 0] - 9
    loss = torch.nn.functional.softplus(-margins).mean()
    assert found.history["validation_loss"].iloc[-1] == pytest.approx(float(loss), abs=1e-5)
    with pytest.raises(ValueError, match="another run"):
        cl.find_subnetwork(model, ROWS, positions="place", **options)


def test_masks_that_cannot_have_positions_are_refused(model):
    options = {"metric": cl.metrics.logit_diff, "positions": "subject", "density": 0.5}
    for other, words in [
        ({}, "granularity='weight' holds for all tokens"),
        ({"granularity": "edge"}, "granularity='edge' holds for all tokens"),
        ({"granularity": "head", "method": "magnitude"}, "no use for positions="),
    ]:
        with pytest.raises(ValueError, match=words):
            cl.find_subnetwork(model, ROWS, **options | other)
    with cl.heads_at_mean(model, [columns(ROWS)]), pytest.raises(ValueError, match="close that"):
        cl.find_subnetwork(model, ROWS, granularity="head", **options)


@pytest.mark.filterwarnings("ignore:The verdict will be")
def test_the_structural_test_learns_masks_at_a_name(model):
    data = {place: cl.Subroutine.split(agreeing(model, place)) for place in (" at", " near it")}
    options = {"granularity": "neuron", "weights": "*h.0.mlp.c_fc*", "density": 0.5, "steps": 2}
    options |= {"seeds": 1, "retry": False, "progress": False, "loss": cl.losses.logit_diff}
    options["score"] = score = lambda *given: cl.metrics.logit_diff(*given).sigmoid()
    named, indexed, other = (
        cl.structural_test(model, data, positions=positions, **options)
        for positions in ("subject", [2, 3], 3)
    )
    pandas.testing.assert_frame_equal(named.to_frame(), indexed.to_frame())
    assert named.settings["positions"] == ["subject"]
    mask, same, different = (own.subnetworks[" at"][0] for own in (named, indexed, other))
    assert mask.units().equals(same.units())
    assert not mask.units().equals(different.units())
    assert "ablated at position 'subject'" in named.explanation
    largest = cl.structural_test(model, data, positions="subject", method="magnitude", **options)
    assert "only at position 'subject'" in largest.subnetworks[" at"][0].explanation
    table = named.to_frame().query("subroutine == tested_on == ' at' and condition == 'ablated'")
    with torch.no_grad(), same.ablated(model):
        scores = torch.cat([score(model, batch) for batch in data[" at"].test])
    assert table["score"].item() == pytest.approx(float(scores.mean()), abs=1e-6)

import json

import pytest

from compolens.tasks import nli

TABLE = """sentence1\tsentence2\tgold_label
"A sign says ""stop"", twice."\tA café is open.\tneutral
Dogs run.\tNobody agrees.\t-
Dogs run.\tDogs sleep; cats too.\tcontradiction
"""
EXPECTED = [
    nli.Pair('A sign says "stop", twice.', "A café is open.", 1),
    nli.Pair("Dogs run.", "Dogs sleep; cats too.", 2),
]


def read(tmp_path, text, name="pairs.tsv"):
    (tmp_path / name).write_bytes(text.encode())
    return nli.read(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("\t", ","),
        "\ufeffMy pairs\n\n" + TABLE.replace("\n", "\t\r\n\t\t\r\n"),
        TABLE.replace("gold_label", "Gold Label").replace("neutral", " Neutral"),
        TABLE + TABLE.split("\n")[0],
    ],
    ids=range(5),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


def test_snlis_own_files_have_bare_quotes_and_parses(tmp_path):
    row = {
        "gold_label": "entailment",
        "sentence1_parse": "(ROOT (S (NP (NNS Dogs)) (VP (VBP run))))",
        "sentence2_parse": "(ROOT (NP (NN Motion)))",
        "sentence1": '"Dogs" run',
        "sentence2": '"Motion',
    }
    tagged = ((("Dogs", "NNS"), ("run", "VBP")), (("Motion", "NN"),))
    table = "\t".join(row) + "\n" + "\t".join(row.values())
    for pairs in (read(tmp_path, table, "a.txt"), read(tmp_path, json.dumps(row), "a.jsonl")):
        assert pairs == [nli.Pair('"Dogs" run', '"Motion', 0, tagged)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("neutral", "1", "line 2.*label is '1'"),
        ("\tA café", " A café", "line 2: 2 cells"),
        ("sentence1", "premise", "no header"),
        ("gold_label", "gold_label\tSentence1", "twice"),
    ],
)
def test_a_faulty_table_names_its_fault(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, TABLE.replace(old, new))


def test_a_split_shares_no_premise():
    train, probe = nli.split(nli.generate(600, 0), 0.3, 0)
    assert 120 < len(probe) == 600 - len(train) < 240
    assert {pair.premise for pair in train}.isdisjoint(pair.premise for pair in probe)


def test_a_real_pair_and_its_rewrites_are_one_family(shared_data):
    _, probe = nli.read_splits(shared_data / "nli", 0)
    family = dict(zip((pair.texts for pair in probe), nli.families(probe), strict=True))
    for split in ("dev", "test"):
        files = {f.parent.name: nli.read(f) for f in shared_data.glob(f"nli/*/{split}.tsv")}
        for index, pair in enumerate(files.pop("original")):
            rewrites = [r for pairs in files.values() for r in pairs[2 * index : 2 * index + 2]]
            assert {family[r.texts] for r in rewrites} == {family[pair.texts]}, pair


def test_a_gzipped_dev_and_test_set_give_dev_to_probe_with(shared_data):
    assert list(map(len, nli.read_splits(shared_data / "snli", 0))) == [9824, 9842]

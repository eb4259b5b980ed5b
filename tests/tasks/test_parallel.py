import csv
import gzip
import io

import pytest

from compolens.tasks import parallel

ROWS = [
    (
        "Emma saw a cat in a box .",
        "see . agent ( x _ 1 , Emma ) AND see . theme ( x _ 1 , x _ 3 ) AND cat ( x _ 3 ) "
        "AND cat . nmod . in ( x _ 3 , x _ 6 ) AND box ( x _ 6 )",
        "in_distribution",
    ),
    ("The dog ran .", "* dog ( x _ 1 ) ; run . agent ( x _ 2 , x _ 1 )", "in_distribution"),
]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("above", [[], [["COGS"], [], ["Sentence", "Logical form", "Type"]]])
def test_cogs_files_as_people_save_them(tmp_path, separator, above):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([*above, ROWS[0], ["", "", ""], ROWS[1]])
    (tmp_path / "Train.TSV.gz").write_bytes(gzip.compress(f"\ufeff{text.getvalue()}".encode()))
    pairs = parallel.read_splits(tmp_path, "parsing")["train"]
    assert [(" ".join(p.source), " ".join(p.target), p.kind) for p in pairs] == ROWS
    words = parallel.cogs_parse(pairs[0]).words
    assert [(w.form, w.head, w.relation) for w in words if w.head] == [
        ("Emma", 2, "nsubj"),
        ("cat", 2, "obj"),
        ("box", 4, "nmod"),
    ]


def test_a_cogs_row_without_its_form_names_its_line(tmp_path):
    (tmp_path / "dev.tsv").write_text("\t".join(ROWS[0]) + "\nA dog ran .\n")
    with pytest.raises(ValueError, match="line 2: expected a sentence"):
        parallel.read_splits(tmp_path, "parsing")


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1), (2, 0, 1)])
def test_cogs_columns_in_another_order_are_refused(tmp_path, order):
    (tmp_path / "dev.tsv").write_text("\n".join("\t".join(row[i] for i in order) for row in ROWS))
    with pytest.raises(ValueError, match="in the order"):
        parallel.read_splits(tmp_path, "parsing")


def test_parallel_text(tmp_path):
    def read(source, target):
        (tmp_path / "train.src").write_bytes(source.encode())
        (tmp_path / "train.tgt").write_bytes(target.encode())
        return parallel.read_splits(tmp_path, "translation")

    assert read("\ufeffa b\r\n\r\nc\r\n\r\n", "x\n\ny z") == {
        "train": [(("a", "b"), ("x",), ""), (("c",), ("y", "z"), "")]
    }
    with pytest.raises(ValueError, match=r"has 2 lines, but .*tgt has 1"):
        read("a\nb\n", "x\n")
    with pytest.raises(ValueError, match=r"Line 2 is empty in .*tgt"):
        read("a\nb\nc", "x\n\nz")


def test_the_real_files_are_read_whole(shared_data):
    cogs = parallel.read_splits(shared_data / "cogs", "parsing")
    assert {name: len(pairs) for name, pairs in cogs.items()} == {
        "train": 24_155,
        "validation": 3000,
        "test": 3000,
    }
    folder = shared_data / "cg_interp" / "objpp2subjpp"
    assert len(parallel.read_splits(folder, "translation")["generalization"]) == 30_000
    assert 9950 <= len(parallel.read_splits(folder, "parsing")["test"]) < 10_000
    labels = folder / "labels" / "dependency"
    words, marks = parallel.read_marks(labels / "val_en.txt.gz", labels / "val_label.txt.gz")[1]
    assert (words[1:3], marks[:3]) == (("buyer", "slept"), [set(), {"01"}, {"00"}])

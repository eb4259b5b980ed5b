from types import SimpleNamespace

import pytest
import torch
import transformers
from nltk import Tree

import compolens as cl
from compolens import features
from compolens.syntax import labelling
from compolens.text.parses import as_sentence

CONLLU = """
1 Dogs dog NOUN _ Number=Plur 4 nsubj:pass _ _
2 in in ADP _ _ 3 case _ _
3 town town NOUN _ Number=Sing 1 nmod _ _
4 got get VERB _ _ 0 root _ _
5 marrowbones marrowbone NOUN _ Number=Plur 4 obj _ SpaceAfter=No
6 . . PUNCT _ _ 4 punct _ _
""".replace(" ", "\t")
TREES = """* a comment (
( (S (NP-SBJ-1 (NP (NNS Dogs)) (PP (IN in) (NP (NN town))))
     (VP (VBP do) (RB n't) (NP (-NONE- *T*-1))) (. .)) )
(ROOT (NP (-LRB- -LRB-) (`` ``) (NN x) ('' '') (-RRB- -RRB-)))
"""
TOKENIZERS = ["openai-community/gpt2", "google-bert/bert-base-cased", "google-t5/t5-small"]


@pytest.fixture
def parsed(tmp_path):
    (tmp_path / "a.conllu").write_text(CONLLU)
    return cl.read_conllu(tmp_path / "a.conllu")[0]


def read_trees(tmp_path, text=TREES, **options):
    (tmp_path / "a.mrg").write_bytes(text.encode())
    return cl.read_trees(tmp_path / "a.mrg", **options)


def spelled(labels):
    return " ".join(
        "+".join(sorted(x)).replace(" ", "_") or "-" if isinstance(x, set) else str(x)
        for x in labels
    )


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (features.pos(), "NOUN ADP NOUN VERB NOUN PUNCT"),
        (features.morphology("number"), "Plur None Sing None Plur None"),
        (
            features.morphology("Number", relation=["nsubj", "nmod"]),
            "Plur None Sing None None None",
        ),
        (features.relation(relation="nsubj>nmod"), "other other nmod other other other"),
        (features.relation(relation="obj>nmod"), "other other other other other other"),
        (features.dependency(relation="nmod"), "nmod_head - nmod_dependent - - -"),
        (features.head(limit=2), "+2 +1 -2 root -1 -2"),
        (features.depth(), "1.0 3.0 2.0 0.0 1.0 1.0"),
        (features.depth(relation="nmod"), "0.0 1.0 1.0 0.0 0.0 0.0"),
    ],
)
def test_features_of_dependencies(parsed, feature, expected):
    assert spelled(feature(parsed)) == expected


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (features.pos(phrase="PP"), "None IN NN None None None"),
        (features.constituents(), "NP+S NP+PP+S NP+PP+S S+VP S+VP S"),
        (features.constituents(phrase="NP-SBJ>PP"), "- PP PP - - -"),
        (features.boundaries(phrase="PP"), "- PP_begins PP_ends - - -"),
        (
            features.boundaries(phrase=["NP-SBJ", "PP>NP"], nested=True),
            "NP_begins - NP_ends+NP/2_begins+NP/2_ends - - -",
        ),
        (features.depth(), "3.0 3.0 4.0 2.0 2.0 1.0"),
        (features.depth(phrase="NP"), "2.0 1.0 2.0 0.0 0.0 0.0"),
    ],
)
def test_features_of_trees(tmp_path, feature, expected):
    assert spelled(feature(read_trees(tmp_path)[0])) == expected


def test_trees_are_spelled_as_people_write(tmp_path):
    sentences = read_trees(tmp_path)
    assert [s.text for s in sentences] == ["Dogs in town don't.", '("x")']
    assert all(s.text[w.start : w.end] == w.form for s in sentences for w in s.words)
    assert read_trees(tmp_path, detokenize=False)[0].text == "Dogs in town do n't ."
    assert read_trees(tmp_path, "\ufeff" + TREES.replace("\n", "\r\n\r\n")) == sentences
    assert as_sentence(Tree.fromstring(TREES.splitlines()[-1])) == sentences[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TREES.replace("(. .)) )", "(. .))"), "line 2: this tree never ends"),
        (TREES + "(A b))", r"line 5: '\)' is outside"),
        ("\n(S )", "line 2: this tree has no words"),
        ("(A " * 5000, "line 1: this tree is over 200"),
    ],
    ids=range(4),
)
def test_a_malformed_tree_names_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_trees(tmp_path, text)


def test_a_spacy_span_is_read_by_its_attributes():
    class Span(list):
        doc, ents, start_char, text = None, (), 10, "Dogs  bark"

    def token(i, idx, text, dep, **morph):
        tags = {
            "lemma_": text.lower(),
            "pos_": "X",
            "tag_": "",
            "dep_": dep,
            "is_space": text.isspace(),
        }
        return SimpleNamespace(
            i=i, idx=idx, text=text, morph=SimpleNamespace(to_dict=morph.copy), **tags
        )

    span = Span(
        [
            token(3, 10, "Dogs", "nsubj", Number="Plur"),
            token(4, 15, " ", "dep"),
            token(5, 16, "bark", "ROOT"),
        ]
    )
    for item in span:
        item.head = span[2]
    dogs, bark = as_sentence(span).words
    assert (dogs.head, dogs.features, bark.head, bark.relation) == (
        2,
        (("Number", "Plur"),),
        0,
        "root",
    )
    assert (bark.start, bark.end, bark.xpos) == (6, 10, None)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_token_gets_its_words_label(parsed, name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def labelled(tag, **options):
        (batch,) = cl.label_tokens(
            [parsed, parsed.text * 2],
            features.morphology("Number"),
            tokenizer=tokenizer,
            padding_side=side,
            **options,
        )
        assert batch["tag_names"] == ("Plur", "Sing")
        ids, real = batch["input_ids"][0], batch["attention_mask"][0]
        assert ids[real == 1].tolist() == tokenizer(parsed.text)["input_ids"]
        assert real[0 if side == "left" else -1] == 0
        return [
            token.strip("Ġ▁#")
            for token in tokenizer.convert_ids_to_tokens(ids[batch["tags"][0] == tag])
        ]

    assert "".join(labelled(0)) == "Dogsmarrowbones"
    assert labelled(1) == ["town"]
    assert len(labelled(0, subwords="first")) == 2
    assert [token[-1] for token in labelled(0, subwords="last")] == ["s", "s"]


@pytest.mark.pretrained
def test_a_models_own_bos_shifts_the_labels(parsed):
    from compolens.hosts.pretrained import load_decoder

    model = load_decoder("distilbert/distilgpt2", device=torch.device("cpu"))
    (batch,) = cl.label_tokens([parsed], features.dependency(relation="nmod"), tokenizer=model)
    assert torch.equal(batch["input_ids"], model.to_tokens(parsed.text))
    assert batch["tags"][0, 0].isnan().all()
    assert batch["tags"][0, model.to_str_tokens(parsed.text).index(" town")].tolist() == [1, 0]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_sentence_of_a_real_treebank_aligns(shared_data, name):
    sentences = cl.read_conllu(shared_data / "ud_ewt" / "en_ewt-ud-dev.conllu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = cl.label_tokens(sentences, features.pos(), tokenizer=tokenizer, subwords="last")
    assert sum(len(batch["tags"]) for batch in batches) == 2001
    assert sum((batch["tags"] >= 0).sum() for batch in batches) > 0.99 * 25_147
    the = tokenizer("of the", add_special_tokens=False)["input_ids"][-1]
    tags = torch.cat([batch["tags"][batch["input_ids"] == the] for batch in batches])
    assert (tags == batches[0]["tag_names"].index("DET")).float().mean() > 0.97


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("sentence", "feature", "error", "message"),
    [
        (["a", "\u200b", "b"], features.pos(), ValueError, r"Cannot align the word .* in 'a "),
        ("no parse", features.dependency(), ValueError, "no dependency parse"),
        ("no parse", features.boundaries(), ValueError, "no phrases"),
        ("no parse", features.morphology("Case"), ValueError, "labels no word"),
        ("a b", lambda sentence: [1], ValueError, "1 labels for the 2 words"),
        ("a b", lambda sentence: [{"x"}, "y"], TypeError, "not a mix"),
        ("a b", features.pos, TypeError, r"features\.pos\(\.\.\.\)"),
    ],
)
def test_bad_input_is_explained(sentence, feature, error, message):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[1])
    with pytest.raises(error, match=message):
        cl.label_tokens([sentence], feature, tokenizer=tokenizer)


def test_an_option_without_effect_is_refused():
    with pytest.raises(ValueError, match="Leave out names="):
        labelling.batches([[1, 2]], [[0.5, 1.5]], 1, 0, names=["depth"])
    with pytest.raises(ValueError, match="limit"):
        features.head(limit=0)

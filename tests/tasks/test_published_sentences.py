import itertools

import pytest

from compolens.tasks.published_sentences import PublishedSentences
from compolens.tasks.sentences import SPLITS


@pytest.mark.parametrize("plural", [False, True])
@pytest.mark.parametrize("name", ["agreement", "reflexive"])
def test_the_odd_sentence_has_the_named_word_wrong_and_splits_share_none(name, plural, shared_data):
    task = PublishedSentences(name, plural, file=shared_data / "marvin_linzen" / "pairs.tsv.gz")

    def numbers(sentence):
        words = sentence.replace("television ", "").split()
        if name == "reflexive":
            return words[1].endswith("s"), words[-1] == "themselves"
        verbs = {"are", "laugh", "swim", "smile", "bring", "interest"}
        return words[1].endswith("s"), bool(verbs & set(words[2:]))

    for index, subroutine in enumerate(task.subroutines):
        for problem in task.probe(subroutine, 50, "test"):
            for place, sentence in enumerate(problem.sentences):
                wrong = [place == problem.odd and word == index for word in range(2)]
                assert [number != plural for number in numbers(sentence)] == wrong, sentence
    seen = [{s for p in task.base(300, split) for s in p.sentences} for split in SPLITS]
    assert not any(a & b for a, b in itertools.combinations(seen, 2))

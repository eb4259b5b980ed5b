import itertools
from collections import Counter

import pytest

from compolens.tasks.sentences import SentenceTask

TASKS = [
    SentenceTask(name, plural) for name in ("agreement", "reflexive") for plural in (False, True)
]
every_task = pytest.mark.parametrize("task", TASKS, ids=repr)


def kind(task, sentence):
    """Whether each of the two words has the task's number, read off the text."""
    words = sentence.split()
    last = words[-1] == "themselves" if task.name == "reflexive" else not words[-1].endswith("s")
    return "".join("+" if plural == task.plural else "-" for plural in (words[1][-1] == "s", last))


def kinds(task, problems):
    regular = {kind(task, s) for p in problems for i, s in enumerate(p.sentences) if i != p.odd}
    return regular, {kind(task, p.sentences[p.odd]) for p in problems}


@every_task
def test_each_set_holds_the_published_kinds(task):
    first, second = task.subroutines
    assert kinds(task, task.base(200)) == ({"++"}, {"-+", "+-"})
    assert kinds(task, task.mask_training(first, 200)) == ({"++", "+-"}, {"-+"})
    assert kinds(task, task.mask_training(second, 200)) == ({"++", "-+"}, {"+-"})
    assert kinds(task, task.probe(first, 200, "test")) == ({"++"}, {"-+"})
    assert kinds(task, task.probe(second, 200, "validation")) == ({"++"}, {"+-"})


@every_task
def test_no_two_splits_share_a_sentence(task):
    splits = [
        task.base(1500),
        [p for name in task.subroutines for p in task.mask_training(name, 1500)],
        *(
            [p for n in task.subroutines for p in task.probe(n, 500, s)]
            for s in ("validation", "test")
        ),
    ]
    sentences = [{s for problem in split for s in problem.sentences} for split in splits]
    assert min(map(len, sentences)) > 1500
    assert not any(a & b for a, b in itertools.combinations(sentences, 2))


def test_the_odd_position_is_uniform_and_the_seed_fixes_the_draw():
    problems = SentenceTask("agreement").base(2000)
    assert all(430 < count < 570 for count in Counter(p.odd for p in problems).values())
    assert problems == SentenceTask("agreement").base(2000)
    assert problems != SentenceTask("agreement", seed=1).base(2000)

"""Answers are not subroutines, whatever the loss, the batches and the number of classes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl
from compolens.core.nested import map_leaves

import cases
from checks import untouched
from toys import TwoQuestions, correct, cross_entropy, questions


def classifier(classes):
    """No biases, so that with all weights at zero every answer ties. Input i votes for class i."""
    model = nn.Sequential(
        nn.Linear(classes, classes, bias=False), nn.ReLU(), nn.Linear(classes, classes, bias=False)
    )
    model[0].weight.data, model[2].weight.data = torch.eye(classes), 4 * torch.eye(classes)
    return model


def examples(labels, classes):
    y = torch.tensor(labels).repeat(120 // len(labels))
    noise = torch.rand(len(y), classes, generator=torch.Generator().manual_seed(0))
    return F.one_hot(y, classes) + 0.3 * noise, y


def varied(x):
    """Other inputs with the same answers. Prompts get other tokens, as nothing trains on them."""
    return x * 1.01 if x.is_floating_point() else x.flip(1) if x.ndim == 2 else x


def run(model, batches, score, **options):
    others = [map_leaves(varied, data) for data in batches]
    parts = {str(n): cl.Subroutine(others[n], others[n], data) for n, data in enumerate(batches)}
    options = {"loss": cross_entropy, "stop_early": True, "progress": False, "steps": 30} | options
    with untouched(model):
        return cl.structural_test(model, parts, score=score, **options)


def assert_caught(result):
    assert result.verdict == "inconclusive"
    assert "can be passed with a constant answer" in result.explanation


@pytest.mark.parametrize("chance", [None, 0.5])
@pytest.mark.parametrize("groups", [[[0], [1]], [[0], [1], [2]], [[0, 1], [2, 3]]])
def test_answers_under_a_logit_difference(groups, chance):
    classes = sum(map(len, groups))
    data = [examples(group, classes) for group in groups]
    batches = [[(x, y, (y + len(groups[0])) % classes)] for x, y in data]
    assert_caught(run(classifier(classes), batches, cl.accuracy.logit_diff, chance=chance))


def test_answers_that_the_emptied_model_does_not_give():
    assert_caught(run(classifier(5), [[examples([c], 5)] for c in (1, 3, 4)], correct))


def test_answers_that_the_score_works_out_from_the_input():
    def score(model, x):
        return model.forward(x).argmax(1) == x.argmax(1)

    assert_caught(run(classifier(3), [list(examples([c], 3)[0].split(1)) for c in (1, 2)], score))


def test_two_answers_of_a_sigmoid():
    model = nn.Sequential(classifier(2), nn.Linear(2, 1, bias=False), nn.Flatten(0), nn.Sigmoid())
    model[1].weight.data = torch.tensor([[-1.0, 1]])

    def score(model, batch):
        return (((model(batch[0]) - 0.5) * (2 * batch[1] - 1)).sign() + 1) / 2

    assert_caught(run(model, [[examples([c], 2)] for c in (0, 1)], score))


def test_two_answers_of_a_language_model(language):
    model, prompts = language.build(), cases.tokens(shape=(400, 5))
    logits = cases.output(model, prompts)[:, -1].detach()
    first, second = (logits.mean(0) / logits.std(0)).abs().argsort()[:2].tolist()
    order = (logits[:, first] - logits[:, second]).argsort()
    answers = torch.tensor([first, second]).expand(60, 2).T
    batches = [[(prompts[order[-60:]], *answers)], [(prompts[order[:60]], *answers.flip(0))]]
    assert_caught(run(model, batches, cl.accuracy.logit_diff, chance=0.5, weights="*"))


def test_real_subroutines_pass_even_if_each_batch_holds_one_answer():
    def by_answer(data):
        ((x, y),) = data.test
        return [(x[y == label], y[y == label]) for label in (0, 1)]

    batches = list(map(by_answer, questions().values()))
    result = run(TwoQuestions("separate"), batches, correct, learning_rate=0.2)
    assert (result.verdict, "answer" in result.explanation) == ("modular", False)


def reading_inside(layer, right):
    def score(model, batch):
        seen = []
        with layer.register_forward_hook(lambda *call: seen.append(call[2])):
            model(batch[0])
        return right(seen[0], *batch)

    return score


def test_a_score_that_does_not_read_the_output_is_judged_by_its_answers():
    model = classifier(3)
    score = reading_inside(model[2], lambda logits, x, y: logits.argmax(1) == y)
    assert_caught(run(model, [[examples([c], 3)] for c in (1, 2)], score))

    model = TwoQuestions("separate")
    score = reading_inside(model.out, lambda z, x, y: (z.gather(1, x[:, 2:].long())[:, 0] > 0) == y)
    result = run(model, [data.test for data in questions().values()], score, learning_rate=0.2)
    assert (result.verdict, "it is not checked" in result.explanation) == ("modular", True)


def test_answers_at_an_inner_position():
    def padded(label):
        x, y = examples([label], 3)
        other = examples([0], 3)[0] * 9
        return [(torch.stack([other, x, other], 1), y)]

    def score(model, batch):
        return model(batch[0])[:, 1].argmax(1) == batch[1]

    assert_caught(run(classifier(3), [padded(1), padded(2)], score))


def trained(model, batches):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    both = tuple(map(torch.cat, zip(*batches, strict=True)))
    for _ in range(150):
        optimizer.zero_grad()
        cross_entropy(model, both).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([32], {}),
        ([32, 32], {}),
        ([32, 32], {"weights": ["0.weight", "2.weight"], "granularity": "neuron"}),
    ],
)
def test_two_classes_against_the_other_two_are_one_ability(widths, options):
    torch.manual_seed(0)
    centres, labels = 1.5 * torch.randn(4, 10), torch.arange(200) % 2
    halves = [(centres[y] + 0.5 * torch.randn(200, 10), y) for y in (labels, labels + 2)]
    hidden = [[nn.Linear(a, b), nn.ReLU()] for a, b in itertools.pairwise([10, *widths])]
    model = trained(nn.Sequential(*itertools.chain(*hidden), nn.Linear(32, 4)), halves)
    result = run(model, [[half] for half in halves], correct, seeds=1, steps=100, **options)
    assert not {"modular", "specific", "partial"} & set(result.verdicts.values())
    assert "cut in two by its answers" in result.explanation


class Headed(nn.Module):
    """A classifier whose readout is not simply its last layer."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.body, self.value = kind, nn.Linear(10, 32), nn.Linear(32, 1)
        self.head = nn.Conv1d(32, 4, 1) if kind == "convolution" else nn.Linear(32, 4)

    def forward(self, x):
        hidden = self.body(x).relu()
        if self.kind == "convolution":
            return self.head(hidden[..., None].expand(-1, -1, 3)).mean(2)
        if self.kind == "pooled":
            return self.head(hidden[:, None].expand(-1, 3, -1)).mean(1)
        logits = self.head(hidden)
        return logits + 0 * self.value(hidden)


@pytest.mark.parametrize("kind", ["convolution", "pooled", "with a value head"])
def test_the_readout_is_found_wherever_it_is(kind):
    torch.manual_seed(0)
    centres, labels = 1.5 * torch.randn(4, 10), torch.arange(200) % 2
    halves = [(centres[y] + 0.5 * torch.randn(200, 10), y) for y in (labels, labels + 2)]
    options = {"seeds": 1, "steps": 100, "weights": ["body.*", "head.*"]}
    result = run(trained(Headed(kind), halves), [[half] for half in halves], correct, **options)
    assert (result.verdict, "cut in two" in result.explanation) == ("inconclusive", True)


def test_masks_of_the_readout_alone_only_silence_answers():
    batches = [[examples(group, 4)] for group in ([0, 1], [2, 3])]
    model = classifier(4)
    model[2].weight.data += 0.1
    result = run(model, batches, correct, weights="2.weight", seeds=1)
    assert (result.verdict, "cut in two" in result.explanation) == ("inconclusive", True)


class TwoAbilities(nn.Module):
    """Each works out an XOR of its own, and gives two of the four answers."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(2, 16), nn.ReLU()) for _ in range(2))
        self.out = nn.Linear(32, 4)

    def forward(self, x):
        a, b = self.towers[0](x[:, :2]), self.towers[1](x[:, 2:4])
        return self.out(torch.cat([a * (1 - x[:, 4:]), b * x[:, 4:]], 1))


def test_two_abilities_with_different_answers_are_modular():
    torch.manual_seed(0)
    x = (2 * torch.randint(2, (300, 4)) - 1) * (0.5 + torch.rand(300, 4))
    data = [
        (F.pad(x, (0, 1), value=q), (x[:, 2 * q] * x[:, 2 * q + 1] > 0) + 2 * q) for q in (0, 1)
    ]
    result = run(trained(TwoAbilities(), data), [[d] for d in data], correct, seeds=1, steps=100)
    assert result.verdict == "modular"

"""Near misses of `modular`: a code that mixes the factors, and units that only stand for a word."""

import functools
import math

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.hosts.pretrained import load_decoder

SIGNS = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])  # is, are, was, were
QUICK = {"method": "attribution", "seeds": 1, "progress": False}


def rotated(degrees):
    """Each neuron carries cos² of one factor and sin² of the other."""
    c, s = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    code = torch.tensor([[c, s], [-s, c], [-c, -s], [s, -c]])
    model = nn.Sequential(nn.Linear(2, 200, bias=False), nn.ReLU(), nn.Linear(200, 4, bias=False))
    for parameter in model.parameters():
        parameter.data.zero_()
    model[0].weight.data[:4], model[2].weight.data[:, :4] = code, SIGNS @ code.T
    return model


def factor(index, *, swap_answers=False):
    y = torch.arange(800) % 4
    x = SIGNS[y] * (1 + torch.rand(800, 2, generator=torch.Generator().manual_seed(index)))
    twin = x * (1 - 2 * torch.eye(2)[index])
    answers = (y, y ^ (2 >> index))[:: -1 if swap_answers else 1]
    return cl.Subroutine.split(
        {"input": x, "counterfactual": twin, "correct": answers[0], "incorrect": answers[1]}
    )


FACTORS = {"tense": factor(0), "number": factor(1)}


@pytest.mark.parametrize(
    ("degrees", "modular"), [(0, True), (15, True), (32, False), (40, False), (127, False)]
)
def test_a_rotated_code_is_modular_only_if_its_true_spill_is_within_the_margin(degrees, modular):
    result = cl.structural_test(rotated(degrees), FACTORS, **QUICK)
    assert (result.verdict == "modular") == modular
    row = result.to_frame().query(
        "subroutine == 'tense' and condition == 'ablated' and tested_on == 'number'"
    )
    spill = min(math.sin(math.radians(degrees)) ** 2, math.cos(math.radians(degrees)) ** 2)
    assert 1 - row["gap"].item() == pytest.approx(spill, abs=0.02)
    assert row["score"].item() == 1  # an accuracy shows none of it


@pytest.mark.parametrize(
    "options",
    [
        {"score": lambda model, batch: cl.metrics.logit_diff(model, batch) > 0},
        {"score": functools.partial(cl.accuracy.logit_diff)},
        {"metric": lambda model, batch: cl.metrics.logit_diff(model, batch)},
    ],
)
def test_a_score_or_metric_of_ones_own_hides_no_spill(options):
    verdicts = [
        cl.structural_test(rotated(d), FACTORS, **options, **QUICK).verdict for d in (0, 35)
    ]
    assert verdicts == ["modular", "partial"]


def test_an_accuracy_alone_cannot_show_that_patching_spares_the_rest():
    own = {
        "loss": lambda *a: cl.losses.logit_diff(*a),
        "score": lambda *a: cl.accuracy.logit_diff(*a),
    }
    result = cl.structural_test(rotated(32), FACTORS, **own, **QUICK)
    assert (result.verdict, "pass metric=" in result.explanation) == ("specific", True)


def relayed(depth, merged):
    """Layers that pass on two inputs, and then a last one in which they may meet."""
    model = nn.Sequential(nn.Linear(2, 8, bias=False))
    for width in [8] * depth + [2]:
        model.extend([nn.ReLU(), nn.Linear(8, width, bias=False)])
    for layer in model[::2]:
        layer.weight.data = torch.eye(*layer.weight.shape)
    model[0].weight.data[:4] = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    joined = model[-3 if merged else -1].weight.data.zero_()
    joined[:2, :4] = torch.eye(2).repeat(1, 2)
    return model


class CoreListedFirst(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.core, self.early = layers[-3:], layers[:-3]

    def forward(self, x):
        return self.core(self.early(x))


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("depth", [1, 3])
def test_units_that_only_pass_on_two_inputs_to_one_circuit_get_no_verdict(depth, merged):
    def wording(index):
        x = SIGNS[torch.arange(800) % 2, 1:] * torch.linspace(1, 2, 800)[:, None]
        x, y = x * torch.eye(2)[index], (x[:, 0] < 0).long()
        rows = {"input": x, "counterfactual": -x, "correct": y, "incorrect": 1 - y}
        return cl.Subroutine.split(rows, batch_size=800)

    wordings = {"a": wording(0), "b": wording(1)}
    result = cl.structural_test(relayed(depth, merged), wordings, **QUICK)
    assert result.verdict == ("inconclusive" if merged else "modular")
    assert ("to one circuit" in result.explanation) == merged
    backwards = cl.structural_test(CoreListedFirst(relayed(depth, merged)), wordings, **QUICK)
    assert backwards.verdict == result.verdict
    with_classes = cl.structural_test(relayed(depth, merged), wordings, weights="*", **QUICK)
    assert (with_classes.verdict == "inconclusive") == merged


def test_a_subroutine_that_the_model_cannot_do_drops_out(tmp_path):
    three = FACTORS | {"reversed": factor(0, swap_answers=True)}
    result = cl.structural_test(rotated(0), three, **QUICK)
    assert result.verdicts == {"tense": "modular", "number": "modular", "reversed": "inconclusive"}
    assert "scores 0.00 on reversed" in result.explanation
    assert set(result.subnetworks) == set(FACTORS)
    result.save(tmp_path / "saved")
    assert str(cl.load(tmp_path / "saved")) == str(result)


NOUNS = "actor author boy doctor driver farmer girl guard judge king lawyer nurse pilot poet singer"
VERBS = [[" is", " are"], [" was", " were"]]


def copulas(dt, dn, times=("Right now", "Back then"), wording="{time}, the {noun} at the lake"):
    def text(noun, t, n):
        return wording.format(time=times[t], noun=noun + "s" * n)

    rows = [
        {"text": text(noun, t, n), "counterfactual": text(noun, t ^ dt, n ^ dn), "noun": noun}
        | {"correct": VERBS[t][n], "incorrect": VERBS[t ^ dt][n ^ dn]}
        for noun in NOUNS.split()
        for t, n in [(0, 0), (0, 1), (1, 0), (1, 1)]
    ]
    return cl.Subroutine.split(rows, groups="noun")


@pytest.fixture(scope="module")
def gpt():
    return load_decoder("distilbert/distilgpt2", device=torch.device("cpu"))


@pytest.mark.pretrained
def test_tense_and_number_dissociate_at_the_last_token_but_not_in_the_first_block(gpt):
    both = {"tense": copulas(1, 0), "number": copulas(0, 1)}
    result = cl.structural_test(gpt, both, **QUICK)
    assert result.verdict == "specific"
    assert set(result.subnetworks["tense"][0].units()["kind"]) == {"head", "neuron"}
    assert "at position -1" in str(result)
    first_block = cl.structural_test(gpt, both, weights="blocks.0.*", **QUICK)
    assert set(first_block.verdicts.values()) == {"inconclusive"}


@pytest.mark.pretrained
def test_tense_in_two_wordings_is_one_ability(gpt):
    both = {"now": copulas(1, 0), "today": copulas(1, 0, ("Today", "Yesterday"))}
    result = cl.structural_test(gpt, both, **QUICK)
    assert result.to_frame().query("condition == 'intact'")["score"].min() > 0.8
    assert not {"modular", "specific"} & set(result.verdicts.values())


@pytest.mark.pretrained
def test_prompts_that_end_in_their_one_cue_word_get_no_verdict(gpt):
    wording = "The {noun} at the lake {time}"
    both = {"tense": copulas(1, 0, ("today", "yesterday"), wording), "number": copulas(0, 1)}
    result = cl.structural_test(gpt, both, stop_early=True, competence=0.5, **QUICK)
    assert result.verdict == "inconclusive"
    assert "end in the word that their counterfactual changes" in result.explanation

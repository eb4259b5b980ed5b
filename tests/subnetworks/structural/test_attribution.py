"""The structural test on ranked units, on networks whose structure is known, and on distilgpt2."""

import itertools

import pandas
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.hosts.pretrained import load_decoder
from compolens.tasks import copulas

from checks import untouched

WIDTH, NAMES = 100, ("colour", "shape", "size")


def network(routes):
    """Input `i` is a sign. Two hidden neurons for each of its routes pass it on to output `i`."""
    inputs = len(routes)
    model = nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2 * inputs)).eval()
    for parameter in model.parameters():
        parameter.data.zero_()
    for index, route in enumerate(routes):
        for sign, neuron in ((1, 2 * route), (-1, 2 * route + 1)):
            model[0].weight.data[neuron, index] = sign
            model[2].weight.data[2 * index + (sign < 0), neuron] = 1
    return model


def questions(inputs, asked, seed=0, count=200):
    """Each asks for the sign of one of the `asked` inputs. The others are 0."""
    x = torch.zeros(count, inputs)
    signs = 1 + torch.rand(count, generator=torch.Generator().manual_seed(seed))
    signs[::2] *= -1
    which = torch.tensor(asked)[torch.arange(count) // 2 % len(asked)]
    x[range(count), which] = signs
    answers = {"correct": 2 * which + (signs < 0), "incorrect": 2 * which + (signs > 0)}
    return {"input": x, "counterfactual": -x, "template": which} | answers


def run(model, asked, **options):
    inputs = model[0].in_features
    data = {
        name: cl.Subroutine.split(questions(inputs, own, seed), shares=(0.3, 0.2, 0.5))
        for seed, (name, own) in enumerate(zip(NAMES, asked, strict=False))
    }
    options = {"method": "attribution", "density": 0.02, "progress": False} | options
    with untouched(model):
        return cl.structural_test(model, data, **options)


def test_three_separate_routes_are_found_and_the_damage_is_diagonal(tmp_path):
    result = run(network([3, 7, 9]), [[0], [1], [2]])
    assert (result.verdict, result.settings["ablation"]) == ("modular", "counterfactual")
    found = {name: own[0].units()["neuron"].tolist() for name, own in result.subnetworks.items()}
    assert found == {"colour": [6, 7], "shape": [14, 15], "size": [18, 19]}
    assert result.damage["damage"].tolist() == torch.eye(3).flatten().tolist()
    assert "allows no sham split" in result.explanation
    assert set(result.overlap["kind"]) == {"within"}
    assert len(result.plot_damage().texts) == 9
    result.save(tmp_path / "saved")
    assert str(cl.StructuralTest.load(tmp_path / "saved")) == str(result)
    cl.write_report(result, tmp_path / "report.html")


def test_one_shared_route_is_not_modular():
    assert run(network([3, 3]), [[0], [1]]).verdict not in ("modular", "partial", "specific")


def test_the_sham_split_withdraws_the_verdict_where_wordings_have_routes_of_their_own():
    shared = run(network([3, 3, 7, 7]), [[0, 1], [2, 3]])
    assert shared.verdict == "modular"
    assert "found no separate units for the two halves" in shared.explanation
    separate = run(network([3, 4, 7, 7]), [[0, 1], [2, 3]], density=0.04)
    assert separate.verdicts == {"colour": "inconclusive", "shape": "modular"}
    assert "two halves of colour, cut by template, come apart too" in separate.explanation
    rows = separate.sham.query("subroutine == 'colour' and removed != 'nothing'")
    assert rows["score"].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_other_ablations_and_a_loss_of_ones_own(ablation):
    def loss(model, batch):
        return -cl.metrics.logit_diff(model, batch).mean()

    result = run(network([3, 7]), [[0], [1]], ablation=ablation, loss=loss)
    assert result.verdict == "modular"
    assert result.subnetworks["shape"][0].units()["neuron"].tolist() == [14, 15]


def test_a_search_takes_the_density_that_works():
    result = run(network([3, 7]), [[0], [1]], search={"density": [0.01, 0.02]})
    assert result.search.query("chosen")["density"].tolist() == pytest.approx([0.02, 0.02])


@pytest.mark.parametrize(("neurons", "density"), [(1, 0.003), (5, 0.01), (15, 0.03), (50, 0.1)])
def test_the_density_is_chosen_on_validation_data(neurons, density):
    """Each sign has so many neurons among 1,000. Any further units would be the other's."""
    model = nn.Sequential(nn.Linear(2, 1000, bias=False), nn.ReLU(), nn.Linear(1000, 4, bias=False))
    model[0].weight.data.zero_()
    model[2].weight.data.zero_()
    for answer, rows in enumerate(torch.arange(4 * neurons).view(4, -1)):
        model[0].weight.data[rows, answer // 2] = (-1.0) ** answer
        model[2].weight.data[answer, rows] = 1
    result = run(model, [[0], [1]], density=None, seeds=1)
    assert result.verdict == "modular"
    assert result.search.query("chosen")["density"].tolist() == [density] * 2
    assert f"the top {100 * density:g}%, as chosen on the validation data" in result.explanation
    assert result.plot_density().lines[0].get_ydata()[-1] == 1


def test_learned_masks_take_an_ablation_too():
    options = {"method": "continuous_sparsification", "granularity": "neuron", "steps": 60}
    result = run(
        network([3, 7]),
        [[0], [1]],
        weights="0.weight",
        ablation="counterfactual",
        seeds=1,
        **options,
    )
    assert result.verdict == "modular"
    assert "Patching the colour subnetwork" in result.explanation


def test_each_counterfactual_runs_once_and_equal_masks_are_scored_once():
    model, inputs = network([3, 7]), []
    model[2].weight.data += 0.01  # controls are drawn among the neurons that are not pruned
    data = {
        name: cl.Subroutine(
            [questions(2, [n], 9)], [questions(2, [n], 8)], [questions(2, [n], n, 40)]
        )
        for n, name in enumerate(NAMES[:2])
    }

    def score(model, batch):
        inputs.append(batch["input"])
        return cl.accuracy.logit_diff(model, batch)

    def passes(seeds):
        inputs.clear()
        options = {"method": "attribution", "density": 0.02, "seeds": seeds, "progress": False}
        cl.structural_test(model, data, score=score, **options)
        (batch,) = data["colour"].test
        return [sum(torch.equal(x, batch[k]) for x in inputs) for k in ("counterfactual", "input")]

    (once, few), (again, more) = passes(1), passes(3)
    assert once == again == 1
    assert more - few == 2 * 2 * 2  # only the random controls are new


def test_a_setting_of_learned_masks_is_refused():
    with pytest.raises(TypeError, match="has no setting 'penalty'"):
        run(network([3, 7]), [[0], [1]], penalty=1)


def rows(part):
    return [text for batch in part for text in batch["text"]]


def test_a_split_keeps_groups_twins_and_copies_together_from_every_form_of_data():
    table = pandas.DataFrame(
        {"text": f"{noun}{s} {n}", "counterfactual": f"{noun}{'' if s else 's'} {n}", "noun": noun}
        | {"correct": [" a", " b"], "incorrect": " c"}
        for noun, s, n, _ in itertools.product("abcdefghij", ("", "s"), range(3), range(2))
    )
    columns = table.to_dict("list")
    pieces = [{key: own[n : n + 7] for key, own in columns.items()} for n in range(0, 120, 7)]
    for groups in (None, "noun", table["noun"], lambda row: row["noun"]):
        first, *others = (
            vars(cl.Subroutine.split(data, groups=groups, batch_size=10))
            for data in (table, columns, pieces, table.to_dict("records"))
        )
        assert all(other == first for other in others)
        parts = [rows(part) for part in first.values()]
        assert list(map(len, parts)) == ([72, 24, 24] if groups is None else [36, 12, 72])
        keys = [{t.replace("s", "") if groups is None else t[0] for t in part} for part in parts]
        assert sum(map(len, keys)) == len(set().union(*keys))
        assert first["test"][0]["correct"][0] == [" a", " b"]
    assert rows(cl.Subroutine.split(table, seed=1).test) != rows(cl.Subroutine.split(table).test)


def test_a_split_of_tensors_keeps_each_examples_parts_together():
    data = [
        (torch.arange(n, n + 10)[:, None].expand(10, n + 1), torch.arange(n, n + 10))
        for n in (0, 10)
    ]
    found = [batch for part in vars(cl.Subroutine.split(data)).values() for batch in part]
    assert all(torch.equal(x[:, 0], y) for x, y in found)
    assert sorted(torch.cat([y for _, y in found]).tolist()) == list(range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "verb"}, "names no column"),
        ({"groups": [0, 1]}, "2 labels for 4"),
        ({"groups": [0, 0, 1, 1]}, "examples form 2"),
        ({"shares": (60, 20, 20)}, "add up to 1"),
    ],
)
def test_a_split_that_cannot_be_made(options, message):
    with pytest.raises(ValueError, match=message):
        cl.Subroutine.split({"text": list("abcd")}, **options)


@pytest.mark.pretrained
@pytest.mark.release
def test_number_in_two_templates_is_not_two_modules():
    model = load_decoder("distilbert/distilgpt2", device=torch.device("cpu"))
    examples = copulas.examples("number", 4, 0, lambda text: model.to_tokens(text).shape[1])
    data = {
        name: cl.Subroutine.split(
            [e for e in examples if e["template"] == name], shares=(0.4, 0.1, 0.5)
        )
        for name in copulas.TEMPLATES
    }
    result = cl.structural_test(model, data, method="attribution", seeds=1, progress=False)
    assert result.to_frame().query("condition == 'intact'")["score"].min() > 0.9
    assert not {"modular", "partial"} & set(result.verdicts.values()), str(result)

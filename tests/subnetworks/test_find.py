import inspect

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import compolens as cl
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.detect import host_of
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.subnetworks.find import _Options
from compolens.subnetworks.training.job import Job
from compolens.subnetworks.training.loop import Training
from compolens.subnetworks.training.settings import resolve

from cases import stored
from checks import assert_same, find, untouched
from toys import correct, cross_entropy, quadrants, trained_mlp

TRAIN = [quadrants(64, seed) for seed in range(8)]
HELD_OUT = quadrants(1000, 99)
LEARNED = ["continuous_sparsification", "hard_concrete"]


def accuracy(subnet, model):
    with subnet.only(model):
        return correct(model, HELD_OUT).float().mean()


def kept(subnet):
    return sum(int(mask.sum()) for mask in subnet.masks.values())


@pytest.mark.parametrize("granularity", ["weight", "neuron"])
@pytest.mark.parametrize("method", LEARNED)
def test_the_defaults_find_a_sparse_working_subnetwork_of_an_mlp(method, granularity):
    model, options = trained_mlp(), {"method": method, "granularity": granularity}
    subnet = cl.find_subnetwork(model, TRAIN, loss=cross_entropy, **options, progress=False)
    assert subnet.density < (0.25 if granularity == "weight" else 0.5)
    assert accuracy(subnet, model) > 0.92
    controls = [accuracy(subnet.control(seed=seed), model) for seed in range(10)]
    # Half of the neurons, drawn at random, still do much of so easy a task.
    assert 1 - sum(controls) / 10 > 2 * (1 - accuracy(subnet, model))


def test_the_mask_keeps_the_inputs_that_matter():
    mask = find(trained_mlp(), TRAIN, loss=cross_entropy, steps=200).masks["0.weight"]
    assert mask[:, :2].sum() > 20 * mask[:, 2:].sum()


@pytest.mark.parametrize("method", LEARNED)
def test_a_learned_mask_beats_magnitude_pruning(method):
    model, options = trained_mlp(), {"loss": cross_entropy, "density": 0.04, "steps": 200}
    # With only 36 entries kept, rounding can decide a single run, so take the median of three.
    masks = [find(model, TRAIN, method=method, seed=seed, **options) for seed in range(3)]
    learned = sorted(accuracy(subnet, model) for subnet in masks)[1]
    assert learned > accuracy(find(model, TRAIN, method="magnitude", **options), model)
    assert learned > 0.9


def test_a_higher_penalty_keeps_less():
    options = {"loss": cross_entropy, "steps": 100}
    low, high = (find(trained_mlp(), TRAIN, penalty=p, **options).density for p in (0.1, 10))
    assert high < low / 2


@given(st.floats(0.002, 1), st.sampled_from([*LEARNED, "magnitude"]), st.integers(1, 5))
def test_a_density_is_met_to_the_entry(density, method, steps):
    options = {"density": density, "method": method, "steps": steps}
    assert kept(find(trained_mlp(), TRAIN, loss=cross_entropy, **options)) == round(density * 896)


def test_a_density_is_met_on_a_few_dozen_examples():
    model, few = trained_mlp(), quadrants(36, 0)
    subnet = find(model, [few], loss=cross_entropy, density=0.125, steps=200)
    assert kept(subnet) == 112
    with subnet.only(model):
        assert correct(model, few).all()
    assert accuracy(subnet, model) > accuracy(subnet.control(), model) + 0.2


@pytest.mark.parametrize("method", [*LEARNED, "magnitude"])
def test_one_run_gives_nested_subnetworks_in_the_order_asked(method):
    model, steps = trained_mlp(), []
    options = {"method": method, "steps": 210, "callback": steps.append}
    middle, small, large = find(
        model, TRAIN, loss=cross_entropy, density=[0.25, 0.125, 0.5], **options
    )
    assert [kept(s) for s in (small, middle, large)] == [112, 224, 448]
    assert kept(small - middle) == kept(middle - large) == 0
    assert len(steps) == (0 if method == "magnitude" else 210)
    assert accuracy(middle, model) > 0.9


def test_magnitude_pruning_keeps_the_largest_absolute_values_of_each_weight():
    model = trained_mlp()
    for name, mask in find(model, TRAIN, method="magnitude", density=0.25).masks.items():
        size = stored(model)[name].abs()
        assert torch.equal(mask, size > size.quantile(0.75))


def test_the_seed_alone_fixes_the_result():
    def found(seed):
        model = trained_mlp()
        torch.manual_seed(len(results))
        loader = DataLoader(TensorDataset(*quadrants(64, 0)), batch_size=16, shuffle=True)
        with untouched(model):
            return find(model, loader, loss=cross_entropy, density=0.3, seed=seed, steps=20)

    results = []
    for seed in (0, 0, 1):
        results.append(found(seed))
    assert results[0] == results[1] != results[2]


def test_every_kind_of_data_gives_the_same_mask():
    x, y = quadrants(32, 0)

    def found(data, **options):
        def either(model, batch):
            pair = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
            return cross_entropy(model, pair)

        return find(trained_mlp(), data, loss=either, density=0.3, **options)

    expected = found([(x, y)])
    assert found(DataLoader(TensorDataset(x, y), batch_size=32)) == expected
    assert found(TensorDataset(x, y), batch_size=32) == expected
    assert found(datasets.Dataset.from_dict({"x": x, "y": y}), batch_size=32) == expected


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_a_fit_works_where_gradients_are_switched_off(block):
    model, options = trained_mlp(), {"loss": cross_entropy, "density": 0.3}
    expected = find(model, TRAIN, **options)
    with block(), untouched(model):
        assert find(model, TRAIN, **options) == expected


def test_history_callback_and_validation():
    model, rows, options = trained_mlp(), [], {"loss": cross_entropy, "steps": 25}
    subnet = find(model, TRAIN, validation=[HELD_OUT], callback=rows.append, **options)
    history = subnet.history
    assert list(history["step"]) == list(range(1, 26))
    assert list(history["loss"]) == [row["loss"] for row in rows]
    assert history["density"].iloc[-1] == subnet.density
    assert history["validation_loss"].count() == 5
    with subnet.only(model):
        assert_same(
            float(history["validation_loss"].iloc[-1]), cross_entropy(model, HELD_OUT).item()
        )
    assert subnet == find(model, TRAIN, **options)


def test_a_search_picks_the_best_setting_on_the_validation_data():
    model, options = trained_mlp(), {"loss": cross_entropy, "steps": 40}
    penalties = [0.01, 1.0, 100.0]
    chosen = find(model, TRAIN, validation=[HELD_OUT], search={"penalty": penalties}, **options)
    each, objectives = [find(model, TRAIN, penalty=p, **options) for p in penalties], []
    for subnet in each:
        with subnet.only(model):
            objectives.append(cross_entropy(model, HELD_OUT).item() + subnet.density)
    best = objectives.index(min(objectives))
    assert list(chosen.search["objective"]) == pytest.approx(objectives)
    assert list(chosen.search["chosen"]) == [index == best for index in range(3)]
    assert chosen == each[best]
    assert chosen.settings["penalty"] == penalties[best]


def arguments(result):
    return {name: value for name, value in result.settings.items() if name != "model"}


def test_the_recorded_settings_repeat_the_run():
    subnet = find(trained_mlp(), TRAIN, loss=cross_entropy, density=0.2, seed=3, weights="0.*")
    assert find(trained_mlp(), TRAIN, loss=cross_entropy, **arguments(subnet)) == subnet


def test_the_recorded_settings_hold_how_the_examples_were_batched():
    data, options = TensorDataset(*quadrants(64, 0)), {"loss": cross_entropy, "density": 0.2}
    subnet = find(trained_mlp(), data, batch_size=8, accumulate=2, **options)
    assert find(trained_mlp(), data, loss=cross_entropy, **arguments(subnet)) == subnet
    assert find(trained_mlp(), data, batch_size=4, accumulate=2, **options) != subnet


def test_validation_data_may_be_in_batches_while_the_training_data_is_cut():
    data = TensorDataset(*quadrants(64, 0))
    subnet = find(trained_mlp(), data, batch_size=8, validation=[HELD_OUT], loss=cross_entropy)
    assert subnet.history["validation_loss"].count() == 6


def test_a_method_that_does_not_train_reaches_every_weight():
    host = host_of(trained_mlp())
    job = Job(host, cross_entropy, Batches(TRAIN), PrefixCache(host, Budget(0)))
    training = Training(job, resolve(method="magnitude", density=0.5))
    training.run()
    assert training.state.reached == {"0.weight", "2.weight"}


def test_the_overloads_take_the_same_arguments_as_the_function():
    options = inspect.getfullargspec(inspect.unwrap(cl.find_subnetwork)).kwonlyargs
    assert {"density", *_Options.__annotations__} == set(options)


class Once:
    def __init__(self):
        self.batches = iter(TRAIN[:2])

    def __iter__(self):
        return self.batches


def nan_gradient(model, batch):
    return cross_entropy(model, batch) + (0 * model(batch[0]).sum()).sqrt()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "0.wieght"}, ValueError, r"No weight matches.*Nearest names: '0\.weight'"),
        ({"weights": ["0.*", "nothing"]}, ValueError, "No weight matches 'nothing'"),
        ({"weights": []}, ValueError, "selects no weight"),
        ({"loss": lambda m, b: m[0](b[0]).mean()}, ValueError, r"does not reach '2\.weight'"),
        ({"data": []}, ValueError, "data is empty"),
        ({"data": iter(TRAIN)}, TypeError, "spent after one pass"),
        ({"data": Once()}, ValueError, "spent by an earlier pass"),
        ({"data": [quadrants(0, 0)]}, ValueError, "no examples"),
        ({"validation": []}, ValueError, "validation is empty"),
        ({"loss": None}, TypeError, "loss must be a function"),
        ({"loss": lambda m, b: m(b[0])}, ValueError, r"scalar, not a tensor of shape \(64, 4\)"),
        ({"loss": lambda m, b: cross_entropy(m, b).item()}, TypeError, r"without \.item\(\)"),
        ({"loss": lambda m, b: cross_entropy(m, b).detach()}, ValueError, "detached"),
        ({"loss": lambda m, b: (-cross_entropy(m, b)).log()}, FloatingPointError, "nan at step 1"),
        ({"loss": nan_gradient}, FloatingPointError, "NaN"),
        ({"density": 10}, ValueError, "at most 1"),
        ({"density": 0}, ValueError, "above 0"),
        ({"steps": 0}, ValueError, "steps must be"),
        ({"method": "magnitude"}, ValueError, "Add density="),
        ({"method": "l0"}, ValueError, "method must be one of"),
        ({"granularity": "head"}, ValueError, "found no attention layer"),
        ({"search": {"penalty": [1, 2]}}, ValueError, "Add validation="),
        ({"search": {"seed": [1]}, "validation": TRAIN}, ValueError, "cannot vary 'seed'"),
    ],
)
def test_bad_input_gets_a_clear_error_and_leaves_the_model_whole(options, error, message):
    model = trained_mlp()
    with untouched(model), pytest.raises(error, match=message):
        find(model, **{"data": TRAIN, "loss": cross_entropy} | options)

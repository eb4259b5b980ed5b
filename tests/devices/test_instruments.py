"""Every instrument on `--device` and in every precision, against float32 on the CPU.

Each function below builds its inputs, and returns a call that gives the instrument's figures.
"""

import functools
import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.subnetworks.training import gates, schedule
from compolens.tasks import teachers

import cases
from cases import tokens
from composers import Composer
from dense import blobs, randn
from scrubbing import tagged
from toys import Mixture, TwoQuestions, correct, cross_entropy, questions

QUIET = {"progress": False}
MASKS = teachers.all_masks(4, 3).float()


def shown(result, folder):
    """All that a user does with a result."""
    result.save(folder := folder / type(result).__name__)
    for version in (result, type(result).load(folder)):
        assert (len(version.to_frame()) > 0, len(str(version)) > 0) == (True, True)
    result.plot()
    return result


def masks(place):
    model, data = place(cases.transformer()), [tokens(0), tokens(1)]

    def call(folder):
        figures = []
        for options in (
            {"density": [0.6, 0.3], "validation": data, "checkpoint": folder / "checkpoint"},
            {"granularity": "head", "density": 0.5, "accumulate": 2, "loss": cl.losses.kl},
            {"granularity": "neuron", "method": "hard_concrete", "initial_score": 9},
            {"method": "magnitude", "density": 0.5},
        ):
            options = {"loss": cl.losses.next_token, "steps": 4} | QUIET | options
            found = cl.find_subnetwork(model, data, **options)
            subnet = shown(found[0] if isinstance(found, list) else found, folder / "mask")
            assert {mask.device for mask in subnet.masks.values()} == {model.device}
            loaded = cl.load(folder / "mask" / "Subnetwork")
            assert (cl.overlap(subnet & loaded, subnet | loaded)["iou"].dropna() == 1).all()
            with subnet.control().ablated(model):
                cl.read_activations(subnet.pruned_copy(model), data, sites="*.h.0", **QUIET)
            figures += [subnet.density, *subnet.history["loss"][:2] / 5]
        with cl.heads_at_mean(model, data, **QUIET), torch.no_grad():
            circuit = cl.Subnetwork.from_heads(model, [(0, 1), (1, 2)])
            with circuit.only(model):
                figures.append(float(cl.losses.next_token(model, data[0].to(model.device))) / 5)
        return [*figures, *cl.overlap(circuit, ~circuit, pooled=True)["expected"]]

    return call


def structure(place):
    model, subroutines = place(TwoQuestions("separate")), questions(64)
    model.mix = place(model.mix)
    subroutines = {
        name: cl.Subroutine(*([(place(x), y) for x, y in part] for part in vars(data).values()))
        for name, data in subroutines.items()
    }
    options = {"loss": cross_entropy, "score": correct, "seeds": 1, "steps": 20, "density": 0.25}

    def call(folder):
        result = shown(cl.structural_test(model, subroutines, **options, **QUIET), folder)
        return list(result.to_frame().query("condition == 'intact'")["score"])

    return call


def rankings(place):
    model = place(cases.transformer())
    answers = {"correct": [[3, 4]] * 24, "incorrect": [5] * 24}
    data = [
        {"input_ids": tokens(n, (24, 7)), "counterfactual": tokens(9 + n, (24, 7))} | answers
        for n in range(2)
    ]
    options = {"metric": cl.metrics.logit_diff, "granularity": ["head", "neuron"]} | QUIET

    def call(folder):
        figures = []
        for how in ({"positions": [2, -1]}, {"method": "exact"}, {"ablation": "mean"}):
            ranking = shown(cl.rank_units(model, data[:1], **options, **how), folder / "ranking")
            figures += ranking.to_frame().query("kind == 'head'")["importance"].tolist()
        with ranking.top(9).only(model, source=data[0]["counterfactual"]), torch.no_grad():
            cl.read_activations(model, [data[0]["input_ids"]], sites="*.ln_f", **QUIET)
        zeroed = cl.rank_units(model, data[:1], ablation="zero", **options)
        curve = shown(cl.faithfulness(model, zeroed, data, **QUIET), folder / "curve")
        subroutines = dict.fromkeys("ab", cl.Subroutine(data[:1], data[:1], data[1:]))
        shown(
            cl.structural_test(model, subroutines, method="attribution", seeds=1, **QUIET),
            folder / "test",
        )
        learned = {"granularity": "head", "ablation": "counterfactual", "steps": 2} | QUIET
        found = cl.find_subnetwork(model, data, loss=cl.losses.logit_diff, **learned)
        return [*figures, curve._record["intact"], found.history["loss"][0]]

    return call


def composition(place):
    built, language = place(Composer("table", (2, 3))), place(cases.transformer())
    rows = [row | {"input": place(row["input"])} for row in built.rows(12)]
    prompts = [
        {"input_ids": [1, 10 + n, 3 + a, 5 + b], "a": a, "b": b, "n": n}
        for n, a, b in itertools.product(range(12), (0, 1), (0, 1))
    ]

    def call(folder):
        result = shown(built.tested(rows), folder / "built")
        options = {"factors": ["a", "b"], "groups": "n", "answer": None} | QUIET
        read = shown(cl.composition_test(language, prompts, **options), folder / "readout")
        return [*result.to_frame()["recombined"], read.to_frame()["whole"].iloc[-1]]

    return call


def edges(place):
    model, source = place(cases.transformer("llama")), tokens(9)
    batch = {"input_ids": tokens(), "counterfactual": source, "correct": [3] * 4}
    data, options = [batch | {"incorrect": [5] * 4}], {"granularity": "edge"} | QUIET

    def call(folder):
        ranking = shown(cl.rank_units(model, data, steps=1, **options), folder)
        found = shown(cl.find_subnetwork(model, data, density=0.2, steps=1, **options), folder)
        with found.only(model, source=source), torch.no_grad():
            assert cl.metrics.logit_diff(model, data[0]).isfinite().all()
        return [*ranking.to_frame()["importance"][:9], found.history["loss"][0]]

    return call


def scrubbers(place):
    model, data = place(cases.transformer()), tagged(12)
    pairs = {"test": [(tokens(0), tokens(1))]}

    def call(folder):
        scrubber = cl.fit_scrubber(model, data, sites="*.h.?", spare_outliers=True, **QUIET)
        shown(scrubber, folder / "scrubber")
        figures = []
        for change in (
            scrubber,
            scrubber.control(),
            scrubber.mean_ablation(),
            scrubber.counterfactual(1),
            scrubber.interchange(model, data[1]),
        ):
            with change.applied(model, positions=[2, -1]):
                read = cl.read_activations(model, data[:1], sites="*.ln_f", **QUIET)
            figures += read["transformer.ln_f"][:, -1].float().mean(0).tolist()
        options = {"scrubbers": scrubber, "score": cl.accuracy.minimal_pairs, "controls": 1}
        shown(cl.causal_test(model, pairs, **options, **QUIET), folder / "test")
        return figures

    return call


def neurons(place):
    regions = blobs(3, 60, 8)
    images = torch.stack(list(regions.values()), 1) + 0.1 * randn(60, 3, 8, 8)
    layers = nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    layers[0].weight.data = torch.eye(3)[..., None, None]
    model, on_device = place(nn.Sequential(*layers)), place(images)

    def call(folder):
        concepts, options = cl.Concepts.from_masks(regions), {"threshold": 0.5} | QUIET
        found = cl.explain_neurons(model, images, concepts, site="0", batch_size=16, **options)
        direct = cl.explain(on_device, concepts, top_fraction=0.05, **QUIET)
        pasted = cl.paste_test(model, images, concepts, formula="c1", target=1, trials=9, **QUIET)
        shown(pasted, folder / "paste")
        options = {"explanations": found, "concept": "c1", "controls": 2, "batch_size": 16}
        tested = cl.concept_test(model, images, concepts, **options, **QUIET)
        figures = [*shown(found, folder / "found").to_frame()["iou"], *direct.to_frame()["iou"]]
        return [*figures, *shown(tested, folder / "tested").to_frame()["score"]]

    return call


def recovery(place):
    teacher, generator = teachers.Teacher.random(0, 2, 4, 3, 2), torch.Generator().manual_seed(0)
    codes = torch.tensor([[1.0, 0], [0, 1], [1, 1], [1, 2]])
    tasks = list(zip(*map(place, teacher.examples(codes, 200, generator)), strict=True))
    codes, modules = place(codes), place(teacher.modules)

    def call(folder):
        sizes = {"max_modules": 3, "max_hidden": 8, "tolerance": 1e-3}
        learned = shown(cl.recover_modules(tasks, **sizes, **QUIET), folder / "learned")
        assert learned.adapt(*tasks[0])(tasks[1][0]).device == codes.device
        test = cl.combination_test(learned, tasks, true_codes=codes, trained_on=codes[:2])
        alignment = cl.module_alignment(learned, true_modules=modules, true_codes=codes)
        support = shown(cl.check_support(codes), folder / "support")
        return [shown(test, folder / "test").unseen_loss, float(alignment), support.rank]

    return call


def experts(place):
    torch.manual_seed(0)
    model, x, codes = place(Mixture(4, 3, 2)), randn(14, 12, 3), MASKS
    with torch.no_grad():
        tasks = [
            (place(part), model(place(part), place(code)))
            for part, code in zip(x, codes, strict=True)
        ]
    batch, true = (place(x[:, 0]), place(codes)), model.bank.detach().clone()

    def score(model, batch):
        return -model(*batch).float().square().mean(1)

    def call(folder):
        options = {"argument": "code", "start": codes[:4], "true_codes": codes[4:6]}
        test = cl.combination_test(model, tasks[4:6], trained_on=codes[:4], **options, **QUIET)
        options = {"experts": "bank", "forward": lambda model, batch: model(*batch), "shuffles": 99}
        probe = cl.probe_experts(model, [batch], factors=batch[1], score=score, **options, **QUIET)
        match = shown(cl.match_modules(model.bank, true), folder / "match")
        return [test.unseen_loss, match.score, *shown(probe, folder / "probe").to_frame()["use"]]

    return call


def learners(place):
    torch.manual_seed(0)
    target = place(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)))
    tasks = [(randn(12, 3, seed=seed), randn(12, 2, seed=-seed)) for seed in range(4)]

    def call(folder):
        figures = []
        for learner in (
            cl.Hypernetwork(target, n_modules=3),
            cl.Hypernetwork(target, n_modules=3, nonlinear=True),
            cl.MAML(target, inner_steps=2),
            cl.ANIL(target),
        ):
            trained = shown(cl.meta_train(learner, tasks, steps=3, shots=6, **QUIET), folder)
            predicted = learner.adapt(*tasks[0], steps=2)(tasks[0][0])
            figures += [trained.loss, predicted.float().abs().mean().item()]
        return figures

    return call


def in_context(place):
    model, ids, unseen = place(cases.bridge()), tokens(shape=(14, 7)), MASKS[10:]

    def call(folder):
        options = {"site": "blocks.0.hook_resid_post"} | QUIET
        probe = cl.probe_attention(model, [ids], true_codes=MASKS, **QUIET)
        vectors = cl.fit_task_vectors(model, [ids[:10]], true_codes=MASKS[:10], **options)
        test = cl.task_vector_test(
            model,
            [ids[10:]],
            vectors=vectors,
            true_codes=unseen,
            score=lambda model, batch: model(batch)[:, -1, 0].sigmoid(),
            prompted=[ids[10:]],
            **QUIET,
        )
        decoded = cl.decode_codes(cl.read_codes(model, [ids], position=-1, **options), MASKS)
        for index, result in enumerate((probe, vectors, test, decoded)):
            shown(result, folder / str(index))
        return [test.scores["composed"], *vectors.to_frame()["norm"] / 20]

    return call


def support(place):
    latents = torch.rand(2000, 2, 2, generator=torch.Generator().manual_seed(0))
    latents = place(latents[(latents[:, 0, 0] - 0.5).abs() > 0.2])
    torch.manual_seed(0)
    part = place(nn.Linear(2, 3))

    def call(folder):
        covered = shown(cl.check_latent_support(latents), folder / "covered")
        rank = cl.check_sufficient_support(latents, parts=part, compose=torch.add, **QUIET)
        scenes = cl.CompositionalModel([part, part], compose=torch.add)(latents)
        figures = [covered.to_frame()["low"][0], shown(rank, folder / "rank").sufficient]
        return [*figures, scenes.float().mean().item()]

    return call


INSTRUMENTS = [
    masks,
    structure,
    rankings,
    composition,
    edges,
    scrubbers,
    neurons,
    recovery,
    experts,
    learners,
    in_context,
    support,
]
PRECISIONS = {
    "float32": (torch.float32, None, 2e-3),
    "bfloat16": (torch.bfloat16, None, 0.15),
    "float16": (torch.float16, None, 0.05),
    "autocast": (torch.float32, torch.bfloat16, 0.15),
}
_expected = {}


def placed(thing, device, dtype):
    return thing.to(device).to(dtype)


@pytest.mark.filterwarnings("ignore:The erasure is not verified")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_the_figures_are_those_of_the_cpu(instrument, precision, device, tmp_path, monkeypatch):
    dtype, autocast, tolerance = PRECISIONS[precision]
    if device.type == "simulated" and dtype != torch.float32:
        pytest.skip("it computes as the CPU does")
    monkeypatch.setattr(schedule, "_JITTER", 0)  # each device draws other numbers
    monkeypatch.setattr(gates, "LARGE", 500)
    if instrument not in _expected:
        _expected[instrument] = instrument(lambda thing: thing)(tmp_path / "cpu")
    call = instrument(functools.partial(placed, device=device, dtype=dtype))
    # A tensor that is made without a device lands on meta, where any use of it fails.
    default = torch.device("meta") if precision == "float32" else nullcontext()
    with default, torch.autocast(device.type, autocast) if autocast else nullcontext():
        figures = call(tmp_path / "device")
    np.testing.assert_allclose(figures, _expected[instrument], atol=tolerance, rtol=tolerance)


def test_counts_stay_exact_past_the_integers_of_float32(device):
    region = torch.ones(17, 1000, 1001, dtype=torch.bool)
    count, unit = region.numel(), region.clone()
    region[0, 0, 0], unit[0, 0, 1:3] = False, False
    assert count > 2**24
    concepts, unit = cl.Concepts.from_masks({"all": region}), unit.to(device)
    found = cl.explain(unit[:, None].bfloat16(), concepts, threshold=0.5, held_out=0, **QUIET)
    a, b = (cl.Subnetwork({"w": mask.flatten(1).to(device)}) for mask in (region, unit))
    assert found.to_frame()["iou"][0] == cl.overlap(a, b)["iou"][0] == (count - 3) / count


def test_a_recurrent_layer_trains_its_mask_without_cudnn(device, monkeypatch):
    def loss(model, batch):
        assert not torch.backends.cudnn.enabled
        return model(batch)[0].square().mean()

    monkeypatch.setattr(schedule, "_JITTER", 0)
    torch.manual_seed(0)
    model, options = nn.LSTM(4, 6), {"loss": loss, "steps": 5, "density": 0.5} | QUIET
    expected = cl.find_subnetwork(model, [randn(5, 2, 4)], **options)
    found = cl.find_subnetwork(model.to(device), [randn(5, 2, 4)], **options)
    np.testing.assert_allclose(found.history["loss"], expected.history["loss"], rtol=1e-3)
    assert found.history["loss"][4] < found.history["loss"][0]
    assert torch.backends.cudnn.enabled


def test_a_teacher_with_one_output_is_recovered_on_the_device(device):
    teacher, generator = teachers.Teacher.random(0, 2, 8, 2, 1), torch.Generator().manual_seed(0)
    codes = 0.2 + torch.rand(8, 2, generator=generator)
    x, y = (part.to(device) for part in teacher.examples(codes, 200, generator))
    with torch.device("meta"):
        sizes = {"max_modules": 3, "max_hidden": 4, "steps": 300}
        learned = cl.recover_modules(list(zip(x, y, strict=True)), **sizes, **QUIET)
    assert cl.module_alignment(learned, true_modules=teacher.modules, true_codes=codes) > 0.999

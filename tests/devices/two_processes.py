"""Run by test_processes.py under torchrun. Each check sets two processes beside one."""

import contextlib
import dataclasses
import io
import json
import sys
import warnings
from pathlib import Path

import pandas
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader, TensorDataset

import compolens as cl
from compolens import cli
from compolens.core.results import saved
from compolens.core.runtime.processes import ProcessGroup
from compolens.neurons.activations import top_values
from compolens.studies.common.output import Output
from compolens.studies.teacher_student import run as teacher_student
from compolens.subnetworks.training import gates

import on_activations
from cases import mlp, output, tokens, transformer
from checks import assert_same, find, untouched
from dense import assert_same_results, blobs, randn
from scrubbing import fit, tagged
from toys import TwoQuestions, correct, cross_entropy, quadrants, questions, trained_mlp

UNEVEN = DataLoaderConfiguration(even_batches=False)
ACCELERATOR = Accelerator(cpu=True, dataloader_config=UNEVEN)
RANK, TEAM, FOLDER = ACCELERATOR.process_index, {"accelerator": ACCELERATOR}, Path(sys.argv[1])
RELEASE = "--release" in sys.argv
gates.LARGE = 500


def assert_alike(ours, theirs):
    pandas.testing.assert_frame_equal(ours.history, theirs.history, rtol=1e-3, atol=3e-3)
    assert ((ours - theirs) | (theirs - ours)).density < 0.003
    bits = torch.cat([mask.flatten() for mask in ours.masks.values()]).float()
    assert torch.equal(*ACCELERATOR.gather(bits[None]))


def gathering():
    view = torch.arange(10.0).requires_grad_()[RANK : RANK + 2]
    gathered = ProcessGroup(ACCELERATOR).gather({"rank": RANK, "nested": [(view, None)]})
    assert [value["rank"] for value in gathered] == [0, 1]
    tensors = [value["nested"][0][0] for value in gathered]
    assert [t.tolist() for t in tensors] == [[0, 1], [1, 2]]
    assert [(t.requires_grad, t.untyped_storage().nbytes()) for t in tensors] == [(False, 8)] * 2
    assert ProcessGroup(ACCELERATOR).interleave([None, 2, 3] if RANK else [0]) == [0, None, 2, 3]


def masks():
    for count, options in (
        (75, {"density": 0.3}),  # the last global batch has 11 examples, all in process 0
        (90, {"granularity": "neuron", "search": {"penalty": [0.1, 3]}}),  # 16 and 10
        (75, {"method": "hard_concrete", "accumulate": 2}),
    ):
        dataset = TensorDataset(*quadrants(count, 0))
        small, large = DataLoader(dataset, 16), DataLoader(dataset, 32)
        options |= {"loss": cross_entropy, "steps": 12}
        for own, whole in (
            (list(small)[RANK::2], list(large)),
            (ACCELERATOR.prepare(small), large),
        ):
            with untouched(model := trained_mlp()):
                ours = find(model, own, validation=own, **options, **TEAM)
            assert ours.settings["processes"] == 2
            assert_alike(ours, find(model, whole, validation=whole, **options))


def masks_where_the_processes_reach_other_weights():
    def routed(model, batch):
        x, experts = batch
        return sum(model[e](x[experts == e]).square().sum() for e in experts.unique()) / len(x)

    torch.manual_seed(0)
    model, x = nn.ModuleList(nn.Linear(30, 30) for _ in range(2)), randn(8, 30)
    experts = torch.arange(8) // 4
    own = [(x[experts == RANK], experts[experts == RANK])]
    assert_alike(find(model, own, loss=routed, **TEAM), find(model, [(x, experts)], loss=routed))


def checkpoints_and_bars():
    def stop(row):
        if row["step"] == 7:
            raise KeyboardInterrupt

    own, save, writes = [quadrants(16, seed) for seed in range(5)][RANK::2], saved.save, []
    options = {"loss": cross_entropy, "steps": 10, "density": 0.3} | TEAM
    resumable = options | {"checkpoint": FOLDER / "checkpoint"}
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as bars:
        patch.setattr(saved, "save", lambda *given: writes.append(save(*given)))
        with pytest.raises(KeyboardInterrupt):
            find(trained_mlp(), own, **resumable, callback=stop, progress=True)
    assert bool(writes) == bool(bars.getvalue()) == (RANK == 0)
    assert find(trained_mlp(), own, **resumable) == find(trained_mlp(), own, **options)
    with pytest.raises(ValueError, match="another run"):
        find(trained_mlp(), [*own[:1], quadrants(16, 9)] if RANK else own, **resumable)


def the_structural_test():
    def halves(take):
        def cut(batches):
            return take(list(zip(*(part.split(40) for part in batches[0]), strict=True)))

        return {n: cl.Subroutine(*map(cut, vars(s).values())) for n, s in questions(120).items()}

    model = TwoQuestions("separate")
    options = {"loss": cross_entropy, "score": correct, "seeds": 1, "steps": 30, "progress": False}
    ours = cl.structural_test(model, halves(lambda parts: parts[RANK::2]), **options, **TEAM)
    theirs = cl.structural_test(model, halves(list), **options, accumulate=2)
    pandas.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame())


def rankings():
    model, data = transformer(), []
    for n in range(6):
        ids = tokens(n, (12, 7))
        logits = output(model, ids)[:, -1]
        answers = {"correct": logits.argmax(1), "incorrect": logits.argmin(1)}
        data.append({"input_ids": ids, "counterfactual": tokens(9 + n, (12, 7))} | answers)

    def tables(data, others, **team):
        ranking = cl.rank_units(model, data, ablation="mean", progress=False, **team)
        halves = {name: cl.Subroutine(data, data, data + others) for name in "ab"}
        test = cl.structural_test(model, halves, method="attribution", progress=False, **team)
        zeroed = cl.faithfulness(model, ranking, others, ablation="zero", progress=False, **team)
        return [result.to_frame() for result in (ranking, test, zeroed)]

    shared = tables(data[RANK:3:2], data[3 + RANK :: 2], **TEAM)
    for ours, theirs in zip(shared, tables(data[:3], data[3:]), strict=True):
        pandas.testing.assert_frame_equal(ours, theirs, atol=1e-4)
    learned = {"granularity": "edge", "density": 0.2, "steps": 3, "progress": False}
    ours = cl.find_subnetwork(model, data[RANK:2:2], **learned, **TEAM)
    assert ours == cl.find_subnetwork(model, data[:2], **learned, accumulate=2)


def scrubbers():
    model, data = transformer(), [*tagged(8), *tagged(1, (3, 5))]
    data[1]["tags"][0] = 3  # a class that only one process meets
    for held in (None, tagged(3)):
        options = {"sites": "*.h.?", "spare_outliers": True}
        own = held and held[RANK::2]
        ours = fit(
            model, data[RANK::2], validation=own, memory_budget=1e9 * RANK, **options, **TEAM
        )
        theirs = fit(model, data, validation=held, **options)
        pandas.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame(), atol=1e-5)
        with ours.applied(model):
            erased = output(model, tokens())
        with theirs.applied(model):
            assert_same(erased, output(model, tokens()))
    pairs = [(tokens(seed), tokens(seed + 9)) for seed in range(5)]
    options = {"score": cl.accuracy.minimal_pairs, "controls": 1, "progress": False}
    one = cl.layer_sweep(model, {"test": pairs}, scrubbers=theirs, **options)
    two = cl.layer_sweep(model, {"test": pairs[RANK::2]}, scrubbers=ours, **options, **TEAM)
    pandas.testing.assert_frame_equal(one.to_frame(), two.to_frame())
    with pytest.raises(ValueError, match="spread over processes"):
        cl.layer_sweep(model, {"test": pairs}, scrubbers=ours, **options)


def neurons():
    regions = blobs(5, 70, 8)
    maps = torch.stack(list(regions.values()), 1) + 0.3 * randn(70, 5, 8, 8)
    tags = {name: mask[:, 3] for name, mask in regions.items()}
    real = torch.arange(8) < 3 + torch.arange(70)[:, None] % 6
    for values, concepts, options, top_values.PAGE_BYTES in (
        (maps, regions, {"top_fraction": 0.1}, 2**26),
        (maps[..., ::2, ::2], regions, {"top_fraction": 0.1, "units": [4, 0, 1]}, 999),
        (maps[:, :, 3].mT, tags, {"threshold": 0.5, "mask": lambda batch: real[batch[1]]}, 999),
    ):
        data = list(zip(values.split(16), torch.arange(70).split(16), strict=True))
        options |= {"site": "0", "index": lambda batch: batch[1], "progress": False}
        model, concepts = nn.Sequential(nn.Identity()), cl.Concepts.from_masks(concepts)
        ours = cl.explain_neurons(model, data[RANK::2], concepts, **options, **TEAM)
        assert_same_results(ours, cl.explain_neurons(model, data, concepts, **options))
        assert ours.to_frame()["held_out_iou"].min() > 0.2
    with pytest.raises(ValueError, match="more than one process"):
        cl.explain_neurons(model, data, concepts, **options, **TEAM)
    with pytest.raises(ValueError, match="pass index="):
        cl.explain_neurons(model, data, concepts, site="0", **TEAM)


def sharded(model, **options):
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    for module in (*blocks, model):
        fsdp.fully_shard(module, **options)
    return model


def a_sharded_model():
    if not hasattr(fsdp.FSDPModule, "reset_iter_state"):
        with pytest.raises(ValueError, match="Upgrade torch"):
            cl.rank_units(sharded(transformer()), on_activations.prompts(), **TEAM)
        return
    whole, model = transformer(), sharded(transformer())
    before = list(model.parameters())
    # Process 0 gets more batches than process 1.
    for n, call in enumerate(on_activations.CALLS + on_activations.SLOW * RELEASE):
        ours = call(model, lambda batches: batches[RANK::2], **TEAM)
        if RELEASE or n % 2 == RANK:
            on_activations.assert_equal(ours, call(whole, list), call)
    heads = cl.Subnetwork.from_heads(whole, [(0, 0)])
    with warnings.catch_warnings(action="error"), heads.only(model):  # it is the same model
        pass
    for was, now in zip(before, model.parameters(), strict=True):
        assert (now is was, now.requires_grad, now.grad) == (True, True, None)

    dataset, options = TensorDataset(tokens(0, (10, 7))), {"granularity": "head", "density": 0.5}
    options["loss"] = lambda model, batch: output(model, batch[0]).square().mean()
    ours = find(model, ACCELERATOR.prepare(DataLoader(dataset, 4)), **options, **TEAM)
    assert_alike(ours, find(whole, DataLoader(dataset, 8), **options))

    with pytest.raises(ValueError, match="entry by entry, but they are sharded"):
        find(model, [tokens()], loss=cl.losses.next_token, **TEAM)
    with pytest.raises(ValueError, match="cannot be negative"):
        fit(model, tagged(), labels=lambda b: b["tags"] - RANK, sites="*.h.0", **TEAM)
    with pytest.raises(ZeroDivisionError) if RANK else contextlib.nullcontext():  # each on its own
        cl.read_activations(
            model,
            [tokens()],
            sites="*.h.0",
            forward=lambda m, x: [m(x), 1 / (1 - RANK)],
            progress=False,
        )
    for own in (model, whole):  # it still trains
        output(own, tokens()).square().mean().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_same(ours.grad.full_tensor(), theirs.grad)

    if not RELEASE:
        return
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model, whole = sharded(transformer("llama"), mp_policy=policy), transformer("llama")
    for parameter in whole.parameters():
        parameter.data = parameter.data.bfloat16()
    ours = on_activations.gradients(model, lambda batches: batches[RANK::2], **TEAM)
    on_activations.assert_equal(ours, on_activations.gradients(whole, list), "mixed precision")


def a_mistake_in_one_process_stops_both():
    with pytest.raises(ValueError, match="differ in their settings"):
        find(trained_mlp(), [quadrants(8, 0)], loss=cross_entropy, seed=RANK, **TEAM)
    with pytest.raises(ValueError, match="differ in their weights"):
        fit(transformer(initializer_range=0.3 + RANK), tagged(), sites="*.h.0", **TEAM)
    with pytest.raises(ValueError, match="cannot be negative"):
        fit(transformer(), tagged(), labels=lambda b: b["tags"] - RANK, sites="*.h.0", **TEAM)
    with pytest.raises(TypeError, match="unwrap_model"):
        find(ACCELERATOR.prepare(mlp()), [quadrants(8, 0)], loss=cross_entropy, **TEAM)
    if RANK:  # without an accelerator, a call waits for no one
        assert len(find(trained_mlp(), [quadrants(8, 0)], loss=cross_entropy).history) == 6


def studies():
    def part(seed):
        cl.check_support([[seed + 1]]).save(output.folder / str(seed))
        return [seed, RANK]

    tiny = {"seeds": 1, "sweep_seeds": 1, "factors": (2,), "steps": 10, "test": (2, 64)}
    tiny = dataclasses.replace(teacher_student.PRESETS["quick"], **tiny)
    output = Output("", FOLDER / f"parts-{RANK}", tiny, 0, "cpu")
    assert output.spread(part, range(3)) == [[0, 0], [1, 1], [2, 0]]
    ACCELERATOR.wait_for_everyone()
    assert cl.SupportReport.load(FOLDER / "parts-0" / "1").connected
    assert not (FOLDER / "parts-1").exists()

    teacher_student.PRESETS["quick"] = tiny
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert (
            cli.main(["study", "teacher-student", "--out", f"{FOLDER}/two", "--device", "cpu"]) == 0
        )
    assert bool(printed.getvalue()) == (RANK == 0)
    if RANK == 0:
        row = json.loads((FOLDER / "two" / "results.json").read_text())["runs"][1]  # process 1's
        trial = teacher_student.Trial(
            *(row[f.name] for f in dataclasses.fields(teacher_student.Trial))
        )
        assert trial.run(tiny, torch.device("cpu"))["ood_loss"] == row["ood_loss"]


for check in (
    gathering,
    masks,
    masks_where_the_processes_reach_other_weights,
    checkpoints_and_bars,
    the_structural_test,
    rankings,
    scrubbers,
    neurons,
    a_sharded_model,
    a_mistake_in_one_process_stops_both,
    studies,
):
    check()
print(f"process {RANK} of {ACCELERATOR.num_processes} passed")

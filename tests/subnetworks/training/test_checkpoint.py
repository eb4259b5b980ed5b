import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import compolens as cl
from compolens.subnetworks.training import gates

import cases
from checks import find
from toys import cross_entropy, quadrants, trained_mlp

DATA = [quadrants(32, seed) for seed in range(3)]
OPTIONS = {"loss": cross_entropy, "steps": 30, "checkpoint_every": 4}
UNSAVED = {"checkpoint_every": None}
# A child for each moment: before and after each operation on the checkpoint's files.
KILLED = """
import itertools, os, signal, sys
from checks import find
from toys import *

def kill_at(moment):
    moments = itertools.count()

    def maybe(*_):
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    for name in ("fsync", "replace", "unlink"):
        setattr(os, name, lambda *a, run=getattr(os, name): (maybe(), run(*a), maybe())[1])
    return maybe

torch.set_num_threads(1)
model, data = trained_mlp(), [quadrants(32, seed) for seed in range(3)]
options = {"loss": cross_entropy, "steps": 30, "checkpoint_every": 4}
for moment in range(int(sys.argv[2])):
    if not (child := os.fork()):
        find(model, data, **options, checkpoint=f"{sys.argv[1]}/{moment}", callback=kill_at(moment))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
"""


def interrupt(row):
    if row["step"] == 18:
        raise KeyboardInterrupt


@pytest.mark.release
def test_a_process_killed_at_any_moment_resumes_to_the_same_mask(tmp_path):
    moments, whole, first_steps = 36, find(trained_mlp(), DATA, **OPTIONS | UNSAVED), set()
    command = [sys.executable, "-c", KILLED, str(tmp_path), str(moments)]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # with one, autograd cannot be forked
    subprocess.run(command, cwd=Path(__file__).parents[2], env=no_gpu, check=True)
    for moment in range(moments):
        rows, folder = [], tmp_path / str(moment)
        resumed = find(trained_mlp(), DATA, **OPTIONS, checkpoint=folder, callback=rows.append)
        assert (resumed == whole, resumed.history.equals(whole.history)) == (True, True)
        assert len(list(folder.iterdir())) == 2
        first_steps.add(rows[0]["step"])
    assert first_steps == {1, 5, 9}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"density": 0.2},
        {"density": [0.5, 0.2]},
        {"method": "hard_concrete"},
        {"granularity": "neuron", "density": 0.3},
        {"validation": DATA[:1], "search": {"penalty": [1, 5]}},
        {"data": DataLoader(TensorDataset(*quadrants(80, 0)), batch_size=16, shuffle=True)},
    ],
)
def test_every_kind_of_run_resumes_to_the_same_mask(tmp_path, monkeypatch, changes, compiled):
    if compiled:
        monkeypatch.setattr(gates, "LARGE", 0)
    model, options = trained_mlp(), {"data": DATA} | OPTIONS | changes
    with pytest.raises(KeyboardInterrupt):
        find(model, **options, checkpoint=tmp_path, callback=interrupt)
    whole = find(model, **options | UNSAVED)
    for _ in ("resumed", "finished already"):
        again = find(model, **options, checkpoint=tmp_path)
        assert again == whole
        first, second = (s[-1] if isinstance(s, list) else s for s in (again, whole))
        assert first.history.equals(second.history)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "'seed'"),
        ({"steps": 40}, "'steps'"),
        ({"loss": lambda m, b: 2 * cross_entropy(m, b)}, "the loss"),
        ({"data": [*DATA, quadrants(32, 9)]}, "the data"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path, changes, message):
    options = {"data": DATA, "checkpoint": tmp_path} | OPTIONS
    first = find(trained_mlp(), **options)
    with pytest.raises(ValueError, match=f"from another run.*{message}"):
        find(trained_mlp(), **options | changes)
    assert find(trained_mlp(), **options) == first


def shifted(name):
    model = trained_mlp()
    model.get_parameter(name).data[0] += 1e-4  # too little for the loss to show
    return model


def distance(power):
    def loss(model, batch):
        with cl.unmasked(model), torch.no_grad():
            whole = model(batch[0])
        return (model(batch[0]) - whole).abs().pow(power).mean()

    return loss


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"loss": cl.losses.kl}, {"loss": distance(2)}, "the loss"),
        ({"loss": distance(2)}, {"loss": distance(4)}, "the loss"),
        ({}, {"model": shifted("0.bias")}, "parameters"),
        ({"weights": "0.*"}, {"model": shifted("2.weight"), "weights": "0.*"}, "parameters"),
        ({"validation": DATA[:1]}, {"validation": DATA[1:]}, "validation"),
    ],
)
def test_runs_that_start_at_the_same_loss_are_told_apart(tmp_path, first, second, message):
    options = {"model": trained_mlp(), "data": DATA, "checkpoint": tmp_path} | OPTIONS
    found = find(**options | first)
    with pytest.raises(ValueError, match=f"from another run.*{message}"):
        find(**options | second)
    assert find(**options | first) == found


def test_a_checkpoint_belongs_to_the_blocks_that_were_open(tmp_path):
    model, data = cases.transformer(), [cases.tokens()]
    options = {"loss": cases.loss, "granularity": "head", "density": 0.5, "checkpoint": tmp_path}

    def means(seed):
        return cl.heads_at_mean(model, [cases.tokens(seed)], progress=False)

    with means(1):
        found = find(model, data, **options)
    for other in (contextlib.nullcontext(), means(2)):
        with other, pytest.raises(ValueError, match="differs in 'the open interventions'"):
            find(model, data, **options)
    with means(1):
        assert find(model, data, **options) == found


def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step():
    rows = []
    with pytest.raises(OSError, match="Cannot write to"):
        find(trained_mlp(), DATA, **OPTIONS, checkpoint=f"{__file__}/run", callback=rows.append)
    assert rows == []

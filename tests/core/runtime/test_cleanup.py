"""Ctrl-C at every point at which Python can deliver it while a block opens or closes."""

import gc
import signal
import sys
import time

import pytest
import torch

import compolens as cl
from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.core.runtime.precision import exact_float32

from checks import untouched


def interrupted_at(count, call):
    """Whether the call came to its `count`-th Python function in this module's concern."""

    def profile(frame, event, _):
        nonlocal count
        watched = frame.f_code.co_filename.endswith(("contextlib.py", "cleanup.py", "hooks.py"))
        if watched and event in ("call", "c_return") and (count := count - 1) == 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # Python drops an interrupt that lands in the finalizer of some other object
    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
        for _ in range(2000 * (count <= 0)):  # an interrupt may be late, but is never lost
            time.sleep(0.001)
    except KeyboardInterrupt as error:
        return error
    finally:
        gc.enable()
    assert count > 0
    return None


def test_no_moment_leaves_a_hook_or_a_mask():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    subnet = cl.Subnetwork({"0.weight": torch.eye(2, dtype=torch.bool)})

    def call():
        with subnet.only(model), cl.edited(model, sites="0", edit=lambda x, _: x):
            model(torch.ones(2))

    call()
    for count in range(1, 10_000):
        with untouched(model):  # the error is still held, as a notebook holds it
            error = interrupted_at(count, call)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if error is None:
            break
    assert 100 < count < 9999


def test_work_inside_a_block_is_interrupted_at_once():
    done = []

    def work():
        with cleanup_stack() as undo:
            undo.callback(done.append, "undone")
            with uninterrupted():
                signal.raise_signal(signal.SIGINT)
                done.append("delayed")
            done.append("too late")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert done == ["delayed", "undone"]


@pytest.mark.parametrize("before", ["none", "tf32"])
def test_precision_switches_follow_their_parent_afterwards(before, monkeypatch):
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)

    def read(value):
        monkeypatch.setattr(backends, "fp32_precision", value)
        return [switch.fp32_precision for switch in switches]

    expected = [read(value) for value in ("ieee", "tf32", "none", before)]
    with exact_float32():
        assert {switch.fp32_precision for switch in switches} == {"ieee"}
    assert [switch.fp32_precision for switch in switches] == expected[-1]
    assert [read(value) for value in ("ieee", "tf32", "none", before)] == expected

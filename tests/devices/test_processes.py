import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate import Accelerator, DistributedType

from cases import CASES
from checks import find

HERE = Path(__file__).parent


def test_two_processes_give_what_one_gives(tmp_path, device, request):
    if device.type != "cpu":
        pytest.skip("they meet over gloo, on the CPU")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    release = ["--release"] * request.config.getoption("--release")
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    done = subprocess.run(
        [sys.executable, *launch, HERE / "two_processes.py", tmp_path, *release],
        env=os.environ
        | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo" + "0" * (sys.platform == "darwin")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.count("of 2 passed") == 2, done.stderr


def test_processes_that_have_not_joined_are_refused(monkeypatch):
    case, alone = CASES["plain"], Accelerator(cpu=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    options = {"loss": lambda model, batch: model(batch).square().mean()}
    with pytest.raises(ValueError, match=r"2 processes were started.*cpu=True"):
        find(case.build(), [case.batch(0)], accelerator=alone, **options)
    assert 0 < find(case.build(), [case.batch(0)], density=0.5, **options).density < 1


@pytest.mark.parametrize("kind", [DistributedType.FSDP, DistributedType.DEEPSPEED])
def test_deepspeed_and_the_first_fsdp_are_refused(kind):
    # Neither can be started without a GPU.
    case = CASES["plain"]
    sharding = SimpleNamespace(
        num_processes=2, process_index=0, distributed_type=kind, is_fsdp2=False
    )
    with pytest.raises(ValueError, match=f"{kind.value} is not supported"):
        find(case.build(), [case.batch(0)], loss=lambda m, x: m(x).sum(), accelerator=sharding)

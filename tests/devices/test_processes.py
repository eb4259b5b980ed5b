import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_two_processes_give_what_one_gives(tmp_path, device):
    if device.type != "cpu":
        pytest.skip("they meet over gloo, on the CPU")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    done = subprocess.run(
        [sys.executable, *launch, HERE / "two_processes.py", tmp_path],
        env=os.environ
        | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo" + "0" * (sys.platform == "darwin")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.count("of 2 passed") == 2, done.stderr

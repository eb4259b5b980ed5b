"""Each way to install, in a new environment outside the checkout, and without the vision extra."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.release
ROOT = Path(__file__).parents[2]
CLEAN = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}


def run(folder, *words):
    done = subprocess.run(words, cwd=folder, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(params=["wheel", "sdist", "git"])
def installed(request, tmp_path):
    """The new environment's programs. The git URL gives the last commit."""
    source = f"git+{ROOT.as_uri()}"
    if request.param != "git":
        build = ["-m", "build", f"--{request.param}", "--outdir", tmp_path / "dist"]
        run(ROOT, sys.executable, *build)
        (source,) = (tmp_path / "dist").iterdir()
    venv.create(tmp_path / "venv", with_pip=True)
    try:
        run(tmp_path, tmp_path / "venv/bin/pip", "install", "--quiet", "--no-compile", source)
        yield tmp_path / "venv/bin"
    finally:
        shutil.rmtree(tmp_path / "venv")  # torch takes several gigabytes


def test_an_installation_runs_the_demo_and_names_the_extra_that_it_lacks(installed, tmp_path):
    run(tmp_path, installed / "python", Path(__file__).parents[1] / "without_vision.py", "--really")
    run(tmp_path, installed / "compolens", "demo")
    results = json.loads((tmp_path / "compolens-demo" / "results.json").read_bytes())
    assert results["composition"]["verdict"] == "additive"
    assert results["erasure"]["findings"][1]["verdict"] == "relies on it"
    page = (tmp_path / "compolens-demo" / "report.html").read_text("utf-8")
    assert '<span class="verdict">additive</span>' in page

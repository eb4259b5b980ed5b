"""The README's and the manual's code, exactly as it is printed."""

import contextlib
import itertools
import re
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

import compolens as cl
from compolens import cli

from docs import output, pages

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "findings" / "README.md"]
INSTRUMENTS = (
    *("composition", "edges", "paths"),
    *("subnetworks", "ranking", "structural-test", "scrubbers", "causal-test", "neurons"),
    *("recovery", "meta-learners", "in-context", "latent-support", "experts", "factors"),
)


def downloads(file):
    return bool(re.search(r'(boot_transformers|from_pretrained)\("', file.read_text("utf-8")))


def blocks(file, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", file.read_text("utf-8"), re.S | re.M)


def commands(file, program):
    lines = (line for block in blocks(file, "sh") for line in block.splitlines())
    split = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in split if words[:1] == [program]]


def examples(file):
    """Each Python block, and the output that a `text` block shows before the next heading."""
    parts = re.findall(r"^ *```(\w*)\n(.*?)^ *```|^#+ ", file.read_text("utf-8"), re.S | re.M)
    for (language, code), (following, text) in itertools.pairwise([*parts, ("", "")]):
        if language == "python":
            yield code, text if following == "text" else None


def run(code, shown, names, page):
    """Run a block, and compare its output and its warnings with the page."""
    source = Path(f"{page}.{zlib.crc32(code.encode())}.py").resolve()
    source.write_text(code, "utf-8")  # nnsight reads a trace's source
    printed, warned = output.captured(compile(code, source, "exec"), names)
    given = "\n".join([*warned, printed])
    assert output.agrees(shown, printed, warned), f"{page} shows:\n{shown}\nbut gives:\n{given}"


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=file.stem, marks=[pytest.mark.pretrained] * downloads(file))
        for file in FILES
        if blocks(file, "python")
    ],
)
def test_the_code_of_a_page_runs_and_prints_what_the_page_shows(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    remaining, names = list(examples(file)), {}
    if file.stem in INSTRUMENTS:
        code, shown = remaining.pop(0)
        assert shown, "An instrument's page opens with a complete example and its output."
        run(code, shown, names, file.name)
    with contextlib.closing(pages.setup_for(file.stem)) as page:
        given = next(page)
        names |= given and {"cl": cl, "torch": torch, "nn": torch.nn} | given
        for code, shown in remaining:
            if program := re.match(r"# (\w+\.py)\n", code):
                Path(program[1]).write_text(code)
            else:
                run(code, shown, names, file.name)
        for words in commands(file, "python"):
            python = [sys.executable, "-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
            names["printed"] = subprocess.check_output([*python, *words], text=True)
        with pytest.raises(StopIteration):
            page.send(names)


@pytest.mark.parametrize(
    "words", [words for file in FILES for words in commands(file, "compolens")], ids=" ".join
)
def test_a_printed_command_reaches_its_study(words, monkeypatch):
    module, calls = cli.STUDIES[words[1]].module if words[0] == "study" else "demo.run", []
    target = f"compolens.studies.{module}.run"
    monkeypatch.setattr(target, lambda out, preset, **options: calls.append(out))
    assert cli.main(words) == 0
    assert calls == [Path(words[words.index("--out") + 1])]

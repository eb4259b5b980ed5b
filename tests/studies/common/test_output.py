import json
from dataclasses import dataclass

import pytest
import torch

import compolens as cl
from compolens.studies.common.output import Output


@dataclass
class Preset:
    resumes: bool = True


@pytest.mark.parametrize(
    "leave",
    [
        lambda folder: Output("sprites", folder, Preset()),  # killed before it had results
        lambda folder: (folder / "results.json").write_text(json.dumps({"study": "sprites"})),
        lambda folder: (folder / "results.json").write_text("[]"),
        lambda folder: (folder / "report.html").write_text("mine"),
    ],
)
def test_a_study_leaves_the_files_of_another_alone(leave, tmp_path):
    leave(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="Choose another --out"):
        Output("syntax", tmp_path, Preset())
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_study_runs_again_in_its_own_folder_and_remembers_each_models_result(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"study": "abilities"}))
    masks = {name: cl.Subnetwork({name: torch.eye(2, dtype=torch.bool)}) for name in "AB"}
    computed = []
    for name in "ABA":
        output = Output("abilities", tmp_path, Preset())
        compute = lambda _, name=name: computed.append(name) or masks[name]  # noqa: E731
        assert output.remembered_result(name, cl.Subnetwork, compute) == masks[name]
    assert computed == ["A", "B"]

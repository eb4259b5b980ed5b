import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compolens as cl
from compolens.core.results import saved

import released

OLD = cl.Subnetwork({"w": torch.eye(40, dtype=torch.bool)})
NEW = ~OLD


@pytest.fixture
def folder(tmp_path):
    OLD.save(tmp_path / "result")
    return tmp_path / "result"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 99))
def test_packing_round_trips_at_a_bit_an_entry(shape, seed):
    mask = (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.5).transpose(0, -1)
    assert len(saved.pack(mask)) == -(-mask.numel() // 8)
    assert torch.equal(saved.unpack(saved.pack(mask), mask.shape), mask)


def test_saving_again_replaces_the_result_and_keeps_the_users_files(folder):
    (folder / "notes.txt").write_text("mine")
    NEW.save(folder)
    assert cl.Subnetwork.load(folder) == NEW
    assert sorted(f.suffix for f in folder.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("fails_at", [1, 2])
def test_a_save_that_fails_midway_leaves_the_old_result(folder, monkeypatch, fails_at):
    calls, replace = [], Path.replace

    def failing(source, target):
        calls.append(target)
        if len(calls) == fails_at:
            raise OSError("No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="No space"):
        NEW.save(folder)
    assert cl.Subnetwork.load(folder) == OLD


def test_a_folder_or_file_that_is_not_a_result_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(FileExistsError, match="not a saved compolens result"):
            OLD.save(path)
    assert [f.read_text() for f in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("suffix", ["json", "safetensors"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_refused_by_name(folder, suffix, share):
    (file,) = folder.glob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        cl.Subnetwork.load(folder)


def test_a_missing_file_is_refused_by_name(folder):
    (file,) = folder.glob("*.safetensors")
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        cl.Subnetwork.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade compolens"),
        ({"kind": "Scrubber"}, "holds a Scrubber, not a Subnetwork"),
        ({"shapes": {"w": [20, 80]}}, "has changed since it was saved"),
    ],
)
def test_a_record_that_is_newer_other_or_altered_is_refused(folder, change, message):
    file = folder / saved.MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        cl.Subnetwork.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_saved_again_loads(folder, encoding):
    file = folder / saved.MANIFEST
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert cl.Subnetwork.load(folder) == OLD


def test_a_result_outlives_its_folder(folder):
    loaded = cl.Subnetwork.load(folder)
    shutil.rmtree(folder)
    assert loaded == OLD


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("hf://lab/masks", {}),
        ("hf://lab/masks@v2/verb/seed-0/", {"revision": "v2", "subfolder": "verb/seed-0"}),
        ("hf://datasets/lab/masks", {"repo_type": "dataset"}),
    ],
)
def test_only_an_hf_path_is_fetched_from_the_hub(path, options, folder, monkeypatch):
    asked = []

    def download(repo, name, **options):
        asked.append((repo, options))
        return folder / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(FileNotFoundError, match="hf://owner/repo"):
        cl.Subnetwork.load("lab/masks")
    with pytest.raises(ValueError, match="local folder"):
        OLD.save(path)
    assert asked == []
    assert cl.load(path) == OLD
    assert asked == [("lab/masks", options)] * 3


@pytest.mark.parametrize("kind", released.KINDS)
def test_load_opens_every_kind(kind):
    assert type(cl.load(released.folder(kind))) is getattr(cl, kind)


@pytest.mark.parametrize("kind", ["Checkpoint", "find_subnetwork", "Concepts"])
def test_load_refuses_what_is_no_result(kind, tmp_path):
    saved.save(tmp_path, kind, {}, {})
    with pytest.raises(ValueError, match=f"holds a {kind}, which is no result"):
        cl.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "Ranking"}, "holds a Ranking"), ({"format_version": 3}, "Upgrade compolens")],
)
def test_a_result_of_another_kind_or_a_newer_format_is_not_replaced(folder, change, message):
    file = folder / saved.MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    before = {f.name: f.read_bytes() for f in folder.iterdir()}
    with pytest.raises((FileExistsError, ValueError), match=message):
        NEW.save(folder)
    assert {f.name: f.read_bytes() for f in folder.iterdir()} == before


def test_a_damaged_result_can_be_saved_anew(folder):
    (folder / saved.MANIFEST).write_text("{")
    NEW.save(folder)
    assert cl.load(folder) == NEW


def test_savers_and_readers_at_once_always_meet_a_whole_result(folder):
    def work(number):
        for turn in range(40):
            if number < 3:
                cl.Subnetwork({"w": OLD.masks["w"].roll(number + 3 * turn, 0)}).save(folder)
            assert cl.load(folder).density == OLD.density

    with ThreadPoolExecutor(4) as threads:  # each lock has a file descriptor of its own
        list(threads.map(work, range(4)))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_files_get_the_mode_that_the_umask_gives(tmp_path, umask):
    before = os.umask(umask)
    try:
        OLD.save(tmp_path / "result")
    finally:
        os.umask(before)
    modes = [file.stat().st_mode & 0o777 for file in (tmp_path / "result").iterdir()]
    assert modes == [0o666 & ~umask] * 2


def test_a_kill_inside_the_first_save_does_not_block_the_folder(tmp_path, monkeypatch):
    def killed(tensors, file):
        (file.parent / ".any-temporary-name").write_text("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save_file", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # a kill cleans nothing up
        with pytest.raises(KeyboardInterrupt):
            OLD.save(tmp_path)
    (tmp_path / ".tmpAb3xYz").write_text("left by version 0.1.0")
    NEW.save(tmp_path)
    assert cl.Subnetwork.load(tmp_path) == NEW
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", ".gitkeep"])
def test_a_folder_that_only_looks_empty_takes_a_result(tmp_path, name):
    (tmp_path / name).write_text("kept")
    OLD.save(tmp_path)
    assert cl.Subnetwork.load(tmp_path) == OLD
    assert (tmp_path / name).read_text() == "kept"


def test_a_file_that_cannot_be_written_is_an_os_error(folder, monkeypatch):
    write = saved.safetensors.torch.save_file
    monkeypatch.setattr(saved.safetensors.torch, "save_file", lambda t, to: write(t, to / "no/dir"))
    with pytest.raises(OSError, match="Could not write to"):
        NEW.save(folder)
    assert cl.Subnetwork.load(folder) == OLD


def test_a_mask_of_units_takes_no_room_for_their_entries(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 500), torch.nn.Linear(500, 4000))
    subnet = cl.find_subnetwork(model, [], method="magnitude", granularity="neuron", density=0.1)
    subnet.save(tmp_path / "units")
    assert sum(file.stat().st_size for file in (tmp_path / "units").iterdir()) < 20_000
    assert cl.load(tmp_path / "units") == subnet


def test_a_report_replaces_only_a_report(tmp_path):
    subnet = cl.Subnetwork({"a": torch.ones(2, 2, dtype=torch.bool)})
    subnet.save(tmp_path / "saved")
    (tmp_path / "notes.html").write_text("<!doctype html>mine")
    for file in ("notes.html", "saved/compolens.json"):
        with pytest.raises(FileExistsError, match="not a report"):
            cl.write_report(subnet, tmp_path / file)
    for _ in range(2):
        cl.write_report(subnet, tmp_path / "report.html")
    assert cl.load(tmp_path / "saved") == subnet

"""Both studies of neurons from their command line, on the real models with small sizes."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import compolens as cl
from compolens import cli
from compolens.studies.neurons import nli as neurons_nli
from compolens.studies.neurons import nli_models, vision
from compolens.tasks import nli, scenes

from dense import randn
from small_studies import results

pytestmark = pytest.mark.pretrained


def study(name, out, *more):
    return cli.main(["study", name, "--out", str(out), "--device", "cpu", *map(str, more)])


def test_the_vision_study_on_generated_scenes(tmp_path, monkeypatch, browse):
    monkeypatch.setitem(vision.PRESETS, "quick", vision.Preset("quick", 100, 4, 3))
    assert study("neurons-vision", tmp_path) == 0
    record, found = results(tmp_path), cl.Explanations.load(tmp_path / "explanations")
    longest = record["by_length"][-1]
    assert longest["iou"] == pytest.approx(found.by_length().query("length == 3")["iou"].mean())
    assert longest["held_out_iou"] > 2 * found.to_frame()["chance_iou"].mean()
    page = browse(tmp_path / "report.html")
    assert found.summary in page.inner_text("body")
    assert page.locator(".units tbody tr").count() == 512
    assert page.locator(".picture").count() > 512


@pytest.mark.release
def test_the_vision_study_on_real_photographs(tmp_path, shared_data):
    content = json.loads((shared_data / "coco_sample" / "instances.json").read_text())
    content["images"] = content["images"][:40]
    ids = {image["id"] for image in content["images"]}
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] in ids]
    (tmp_path / "instances.json").write_text(json.dumps(content))
    (tmp_path / "images").symlink_to(shared_data / "coco_sample" / "images")
    assert study("neurons-vision", tmp_path / "out", "--data", tmp_path) == 0
    longest = results(tmp_path / "out")["by_length"][-1]
    assert longest["iou"] > longest["shuffled_iou"] > longest["held_out_iou"]  # too few images


def test_a_scenes_labels_describe_its_pixels():
    for index in range(10):
        scene = scenes.draw(index, seed=0, size=64)
        pixels, (_, color, pattern) = np.asarray(scene.image), np.array(scenes.NAMES)[scene.labels]
        shade = pixels / np.array([scenes.COLORS[name] for name in color.flat]).reshape(64, 64, 3)
        assert np.ptp(shade, axis=2).max() < 0.05
        assert shade[pattern == "plain"].min(initial=1) > 0.75


def test_the_head_is_scored_on_images_that_it_did_not_train_on():
    features = randn(200, 100)  # enough of them to memorize any labels
    real, noise = (features[:, 0] > 0).long().numpy(), (randn(200, seed=1) > 0).long().numpy()
    real[:5] = -1
    correct = vision._head_correct(features, real, seed=0)
    assert list(np.flatnonzero(np.isnan(correct))) == list(range(5))
    assert np.nanmean(correct) > 0.75
    assert vision._head_correct(features, noise, seed=0).mean() < 0.6


@pytest.mark.release
def test_the_inference_study_on_a_file(tmp_path, monkeypatch, browse):
    preset = replace(neurons_nli.PRESETS["quick"], lstm_epochs=8, length=2, trials=20, resumes=True)
    preset = replace(preset, lstm={"hidden": 32, "units": 96}, explained=64)
    monkeypatch.setitem(neurons_nli.PRESETS, "quick", preset)
    monkeypatch.setattr(neurons_nli, "load_encoder", partial(neurons_nli.load_encoder, blocks=1))
    rows = [f"{p.premise},{p.hypothesis},{nli.LABELS[p.label]}" for p in nli.generate(1500, 0)]
    (tmp_path / "pairs.csv").write_text("\n".join(["sentence1,sentence2,gold_label", *rows]))
    assert study("neurons-nli", tmp_path, "--data", tmp_path / "pairs.csv") == 0
    record = results(tmp_path)
    assert record["lstm"]["accuracy"] > 0.5
    page = browse(tmp_path / "report.html")
    for name in ("lstm", "transformer"):
        assert record[name]["beat_chance"] > 10
        assert record[name]["summary"] in page.inner_text("body")
        assert (
            cl.PasteTest.load(tmp_path / name / "paste-1").settings["formula"]
            == record[name]["pastes"][0]["formula"]
        )
    assert study("neurons-nli", tmp_path, "--data", tmp_path / "pairs.csv") == 0  # from checkpoints
    assert results(tmp_path)["lstm"] == record["lstm"]


def test_the_lstm_does_not_see_padding():
    pairs = [pair.texts for pair in nli.generate(20, 0)]
    model = nli_models.Recurrent(pairs, hidden=8, units=8).eval()
    alone = torch.cat([model(**model.batch([pair])) for pair in pairs])
    torch.testing.assert_close(model(**model.batch(pairs)), alone)


@pytest.mark.parametrize(
    ("name", "message"), [("neurons-vision", "COCO annotation file"), ("neurons-nli", "train.tsv")]
)
def test_a_folder_without_data_is_refused(tmp_path, capsys, name, message):
    assert study(name, tmp_path / "out", "--data", tmp_path) == 1
    assert message in capsys.readouterr().err

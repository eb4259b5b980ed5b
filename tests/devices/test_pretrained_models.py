"""The instruments on pretrained weights, on `--device` and on the CPU. `-rP` shows the figures."""

import huggingface_hub
import numpy as np
import pytest
import torch

import compolens as cl
from compolens.subnetworks.training import schedule
from compolens.tasks import copulas, scenes

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore:The erasure is not")]

PYTHIA, RESNET = "EleutherAI/pythia-14m", "timm/resnet18.a1_in1k"
QUIET = {"progress": False}
IMAGES = 96


def pythia(device):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(PYTHIA, device=device, dtype=torch.float32)


def resnet(device):
    return cl.HookedResNet.from_pretrained(RESNET, device=device)


def subroutine(model, name):
    rows = copulas.examples(name, 8, 0, lambda text: len(model.tokenizer(text)["input_ids"]))
    return cl.Subroutine.split(rows, groups="noun", batch_size=16)


def masks(model):
    data, figures = subroutine(model, "number"), {}
    for granularity in ("weight", "neuron"):
        options = {"loss": cl.losses.logit_diff, "granularity": granularity, "density": 0.5}
        found = cl.find_subnetwork(model, data.train[:1], steps=24, **options, **QUIET)
        figures[f"{granularity}s: first losses"] = found.history["loss"][:3]
        figures[f"{granularity}s: density"] = found.density
    return figures


def ranking(model):
    data = subroutine(model, "number")
    found = cl.rank_units(model, data.train, **QUIET)
    exact = cl.rank_units(model, data.test[:2], method="exact", **QUIET)
    curve = cl.faithfulness(model, found, data.test[:2], controls=1, **QUIET)
    return {
        "effects": found.to_frame()["effect"],
        "exact effects": exact.to_frame()["effect"],
        "faithfulness": curve.to_frame()["faithfulness"],
    }


def structure(model):
    subroutines = {name: subroutine(model, name) for name in copulas.SUBROUTINES}
    found = cl.structural_test(model, subroutines, method="attribution", seeds=2, **QUIET)
    return {"verdict": found.verdict, "scores": found.to_frame()["score"]}


def edges(model):
    data = subroutine(model, "number").train[:1]
    found = cl.rank_units(model, data, granularity="edge", **QUIET)
    return {"effects": found.to_frame().sort_values(["source", "target"])["effect"]}


def composition(model):
    forms = [("now", "", " is"), ("now", "s", " are"), ("then", "", " was"), ("then", "s", " were")]
    rows = [
        {"text": f"Right {time}, the {noun}{s}", "time": time, "s": bool(s), "noun": noun}
        | {"answer": verb}
        for noun in ("actor", "boy", "doctor", "driver", "girl", "king", "nurse", "pilot")
        for time, s, verb in forms
    ]
    options = {"factors": ["time", "s"], "groups": "noun", "readout": True}
    found = cl.composition_test(model, rows, **options, **QUIET)
    return {"verdict": found.verdict, "interaction": found.to_frame()["interaction"]}


def erasure(model):
    data = subroutine(model, "number")
    words = [model.to_tokens(text).cpu() for batch in data.train for text in batch["text"]]
    ids = torch.cat([row for row in words if row.shape == words[0].shape]).split(32)
    plurals = torch.tensor(
        [model.tokenizer(f" {copulas.plural_of(n)}")["input_ids"][-1] for n in copulas.NOUNS]
    )
    tagged = [{"input_ids": part, "tags": torch.isin(part, plurals).long()} for part in ids]
    scrubber = cl.fit_scrubber(model, tagged, sites="blocks.[01].hook_resid_post", **QUIET)
    options = {"scrubbers": scrubber, "score": cl.accuracy.logit_diff, "controls": 2}
    found = cl.causal_test(model, {"test": data.test}, **options, **QUIET)
    return {"verdict": found.verdict, "scores": found.to_frame()["score"]}


def probes(model):
    rows = copulas.examples("tense", 4, 0, lambda text: len(model.tokenizer(text)["input_ids"]))
    texts = [[row["text"] for row in rows]]
    codes = torch.tensor([[r["past"], not r["past"], r["plural"]] for r in rows]).float()
    options = {"site": "blocks.3.hook_resid_post"} | QUIET
    vectors = cl.fit_task_vectors(model, texts, true_codes=codes, **options)
    decoded = cl.decode_codes(cl.read_codes(model, texts, position=-1, **options), codes)
    attention = cl.probe_attention(model, texts, true_codes=codes, **QUIET)
    figures = {"task vectors": vectors, "decoded": decoded, "attention": attention}
    return {name: found.to_frame().select_dtypes("float") for name, found in figures.items()}


def pictures(model):
    drawn = [scenes.draw(index, seed=0, size=96) for index in range(IMAGES)]
    layers = list(np.stack([scene.labels for scene in drawn], 1))
    images = torch.stack([torch.tensor(np.array(s.image)).permute(2, 0, 1) for s in drawn])
    return images / 64 - 2, cl.Concepts.from_label_maps(layers, scenes.NAMES)


def neurons(model):
    (images, concepts), options = pictures(model), {"batch_size": 32} | QUIET
    site = "blocks.3.hook_resid_post"
    found = cl.explain_neurons(model, images, concepts, site=site, top_fraction=0.02, **options)
    concept = max(scenes.PATTERNS.keys() - {"plain"}, key=lambda c: (len(found.units(c)), c))
    silenced = cl.concept_test(
        model, images, concepts, explanations=found, concept=concept, controls=2, **options
    )
    pasted = cl.paste_test(model, images, concepts, formula=concept, target=1, trials=32, **QUIET)
    return {
        "IoUs": found.to_frame()["iou"],
        "silenced": silenced.to_frame()["score"],
        "pasted": pasted.to_frame().select_dtypes("float"),
    }


def channels(model):
    images = pictures(model)[0].split(8)
    options = {"granularity": "neuron", "weights": "blocks.[67].*"} | QUIET
    data = [(part, [1] * len(part), [2] * len(part)) for part in images]
    ranked = cl.rank_units(model, data, ablation="mean", **options)
    found = cl.find_subnetwork(model, images, loss=cl.losses.kl, steps=12, density=0.5, **options)
    return {"effects": ranked.to_frame()["effect"][:50], "first losses": found.history["loss"][:3]}


CASES = [
    (PYTHIA, pythia, f) for f in (masks, ranking, structure, edges, composition, erasure, probes)
]
CASES += [(RESNET, resnet, f) for f in (neurons, channels)]


@pytest.mark.parametrize(("name", "load", "instrument"), CASES, ids=[c[2].__name__ for c in CASES])
def test_the_figures_are_those_of_the_cpu(name, load, instrument, device, monkeypatch):
    if device.type == "cpu":
        pytest.skip("needs --device simulated or cuda")
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} has not been downloaded")
    monkeypatch.setattr(schedule, "_JITTER", 0)  # each device draws other numbers
    ours, expected = (instrument(load(on)) for on in (device, torch.device("cpu")))
    assert ours.pop("verdict", None) == expected.pop("verdict", None)
    for key, values in expected.items():
        gap = np.nanmax(np.abs(np.array(ours[key]) - np.array(values)))
        print(f"{key}: up to {np.nanmax(np.abs(values)):.3g}, and {gap:.1g} off")
    for key, values in expected.items():
        np.testing.assert_allclose(ours[key], values, rtol=0.02, atol=0.02, err_msg=key)

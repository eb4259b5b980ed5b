"""What only shows off the CPU: waits for the device, and models that span two."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import compolens as cl
from compolens.core.data.batches import digest
from compolens.subnetworks.training import gates, schedule
from compolens.subnetworks.training import loop as training

import simulated
from cases import CASES, output, tokens, transformer
from checks import assert_same, find
from regional import ROWS, reader
from scrubbing import fit, tagged


@pytest.fixture(autouse=True)
def _off_the_cpu(device):
    if device.type == "cpu":
        pytest.skip("needs --device simulated or cuda")


def test_the_device_objects_to_a_stray_tensor(device):
    x = torch.ones(2, device=device)
    for mistake in (
        lambda: x + torch.ones(2),
        lambda: torch.ones(2)[x.long()],
        lambda: x.normal_(generator=torch.Generator()),
        lambda: x.long() @ x.long(),
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool])
def test_a_tensor_has_the_hash_that_it_has_on_the_cpu(device, dtype):
    large = torch.randn(3001, 3001, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    for part in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[:1, 5],
        lambda x: x[0, 0],
        lambda x: x[:0],
    ):
        assert digest(part(large.to(device))) == digest(part(large))


@pytest.mark.parametrize(("kind", "positions"), [("residual", "each"), ("head", "subject")])
def test_regions_are_found_as_on_the_cpu(device, kind, positions):
    options = {"granularity": kind, "positions": positions, "progress": False}
    found = (cl.rank_units(m, ROWS, **options).to_frame() for m in (reader().to(device), reader()))
    assert_same(*(torch.tensor(table["effect"].tolist()) for table in found))


def test_autocast_casts_what_cuda_casts(device):
    x = torch.eye(2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.bfloat16, torch.float32)
        with pytest.raises(RuntimeError):  # the CPU's autocast would widen it
            torch.linalg.solve(x @ x, x)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"density": 0.3}),
        (torch.float16, {"accumulate": 2}),
        (torch.bfloat16, {"method": "hard_concrete", "granularity": "neuron", "density": 0.3}),
    ],
)
def test_a_step_never_waits_for_the_device(device, dtype, options, monkeypatch):
    monkeypatch.setattr(gates, "LARGE", 500)
    model, seen = CASES["plain"].build().to(device, dtype), []
    data = [CASES["plain"].batch(seed).to(device, dtype) for seed in range(2)]
    after = training.Training._after_step

    def watched(self, *arguments):
        after(self, *arguments)
        seen.append(simulated.waits.copy())
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 2 <= len(seen) < 5 else "default")

    monkeypatch.setattr(training.Training, "_after_step", watched)
    try:
        find(model, data, loss=lambda model, x: model(x).square().mean(), **options)
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert seen[1] == seen[4]
    assert seen[4] != seen[5] or device.type == "cuda"  # the last step reads the results


@pytest.mark.parametrize("loss", ["logit_diff", "next_token", "kl"])
def test_a_ready_loss_trains_the_mask_that_it_trains_on_the_cpu(device, loss, monkeypatch):
    monkeypatch.setattr(schedule, "_JITTER", 0)
    real = (torch.arange(7) < torch.tensor([[7], [3], [2], [5]])).long()
    answers = {"correct": torch.tensor([3, 3, 5, 9]), "incorrect": torch.tensor([4, 5, 3, 4])}
    data = [{"input_ids": tokens(), "attention_mask": real} | answers]
    options = {"loss": getattr(cl.losses, loss), "granularity": "neuron"}
    ours, theirs = (find(transformer().to(on), data, **options) for on in (device, "cpu"))
    assert list(ours.history["loss"]) == pytest.approx(list(theirs.history["loss"]), abs=2e-3)


def test_each_mask_and_eraser_lives_with_its_layer(device, monkeypatch):
    monkeypatch.setattr(schedule, "_JITTER", 0)
    two = torch.get_device_module(device).device_count() > 1
    second = torch.device(device.type, 1) if two else torch.device("cpu")
    whole, split = transformer("llama"), transformer("llama").to(device)
    for part in (split.model.layers[1], split.model.norm, split.lm_head):
        add_hook_to_module(part.to(second), AlignDevicesHook(second))  # as device_map does

    for options in ({"density": 0.5}, {"granularity": "head", "density": 0.5, "accumulate": 2}):
        options |= {"loss": cl.losses.next_token, "validation": [tokens(1)]}
        ours, theirs = (find(model, [tokens()], **options) for model in (split, whole))
        assert (ours - theirs).density < 0.005
        assert all(m.device == split.get_parameter(n).device for n, m in ours.masks.items())
    results = []
    for model in (split, whole):
        scrubber = fit(model, tagged(), sites="model.layers.?")
        with theirs.only(model), scrubber.applied(model):
            results.append(output(model, tokens().to(model.device)).cpu())
    assert_same(*results)


def test_a_seed_gives_the_control_that_it_gives_on_the_cpu(device):
    found = []
    for model in (transformer().to(device), transformer()):
        options = {"method": "magnitude", "weights": "*.h.1.mlp.*"}
        small, pool = (find(model, [tokens()], density=d, **options) for d in (0.2, 0.6))
        ways = ({}, {"within": pool}, {"within": pool, "magnitudes_from": model})
        found.append([mask for way in ways for mask in small.control(**way).masks.values()])
    assert {mask.device for mask in found[0]} == {device}
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(*found, strict=True))

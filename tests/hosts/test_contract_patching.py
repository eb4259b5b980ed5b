"""Patching heads, neurons and channels on every host, against plain torch hooks."""

from contextlib import ExitStack, contextmanager

import pytest
import torch

import compolens as cl

from cases import module_of, output
from checks import assert_different, assert_same, random_subnetwork, untouched

# For the first layer: its weights, and the modules whose input holds its heads and its neurons.
_LENS = ("blocks.0.*", "blocks.0.attn.hook_z", "blocks.0.mlp.hook_post")
_GPT2 = ("transformer.h.0.*", "transformer.h.0.attn.c_proj", "transformer.h.0.mlp.c_proj")
_HOOKED_RESNET = ("blocks.0.conv1*", None, "blocks.0.bn1")
PLACES = {
    "plain": ("0.*", None, "4"),
    "timm-resnet": ("layer1.0.conv1*", None, "layer1.0.bn1"),
    "hooked-resnet": _HOOKED_RESNET,
    "hooked3-resnet": _HOOKED_RESNET,
    "timm-vit": ("blocks.0.*", "blocks.0.attn.proj", "blocks.0.mlp.fc2"),
    "hf-gpt2": _GPT2,
    "nnsight-gpt2": _GPT2,
    "hf-llama": ("*.0.*", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"),
    "bridge-bert": ("blocks.0.*", "blocks.0.attn.o.hook_in", "blocks.0.mlp.out.hook_in"),
}
HEADS = 4


class Oracle:
    def __init__(self, name, model):
        self.model, (self.weights, *sites) = model, PLACES.get(name, _LENS)
        hook_points = getattr(model, "hook_dict", {})
        self.modules = {
            kind: hook_points[site] if site in hook_points else module_of(model).get_submodule(site)
            for kind, site in zip(("head", "neuron"), sites, strict=True)
            if site
        }
        self.kinds = list(self.modules)

    def values(self, batch):
        seen = {}
        with self.hooks(lambda kind, x: seen.update({kind: x.clone()})), torch.no_grad():
            output(self.model, batch)
        return seen

    def patched(self, units, values, position=slice(None)):
        def patch(kind, x):
            x = x.clone()
            for unit in units.get(kind, ()):
                self.unit(kind, x, unit, position)[:] = self.unit(
                    kind, values[kind], unit, position
                )
            return (x,)

        return self.hooks(patch)

    def unit(self, kind, x, unit, position):
        if kind == "head":
            return x.view(*x.shape[:2], HEADS, -1)[:, position, unit]
        return x[:, position, unit] if x.ndim == 3 else x[:, unit]

    def count(self, kind, x):
        return HEADS if kind == "head" else x.shape[-1 if x.ndim == 3 else 1]

    @contextmanager
    def hooks(self, hook):
        with ExitStack() as stack:
            for kind, module in self.modules.items():
                before = lambda _, args, kind=kind: hook(kind, args[0])  # noqa: E731
                stack.enter_context(module.register_forward_pre_hook(before))
            yield

    def ranking(self, data, **options):
        options = {"granularity": self.kinds, "weights": self.weights, "metric": metric} | options
        return cl.rank_units(self.model, data, progress=False, **options)


def metric(model, batch):
    logits = output(model, batch["input"])
    logits = logits[:, -1] if logits.ndim == 3 else logits
    return logits[:, 1] - logits[:, 2]


def paired(case):
    return {"input": case.batch(0), "counterfactual": case.batch(1)}


def top(ranking, count):
    rows = ranking.to_frame().head(count)
    return ranking.top(count), {kind: part["unit"].tolist() for kind, part in rows.groupby("kind")}


@pytest.fixture
def oracle(case, request):
    return Oracle(request.node.callspec.params["case"], case.build())


def test_units_take_a_sources_values_as_under_plain_hooks(case, oracle):
    model, batch, source = oracle.model, case.batch(0), case.batch(1)
    subnet, units = top(oracle.ranking([paired(case)]), 6)
    values, whole = oracle.values(source), output(model, batch)
    rest = {k: set(range(oracle.count(k, x))) - set(units.get(k, ())) for k, x in values.items()}
    for block, chosen in ((subnet.ablated, units), (subnet.only, rest)):
        with oracle.patched(chosen, values):
            expected = output(model, batch)
        assert_different(expected, whole)
        with untouched(model), block(model, source=source):
            assert_same(output(model, batch), expected)
            with cl.unmasked(model):
                assert_same(output(model, batch), whole)


def test_units_take_their_means_and_a_patch_keeps_to_its_positions(case, oracle):
    model, batch, source = oracle.model, case.batch(0), case.batch(1)
    subnet, units = top(oracle.ranking([paired(case)]), 6)
    values = oracle.values(source)
    axes = {
        k: (0, 1) if x.ndim == 3 or k == "head" else (0, *range(2, x.ndim))
        for k, x in values.items()
    }
    means = {k: x.mean(axes[k], keepdim=True).expand_as(x).contiguous() for k, x in values.items()}
    with oracle.patched(units, means):
        expected = output(model, batch)
    with subnet.ablated(model, mean=[source]):
        assert_same(output(model, batch), expected)
    if "head" in oracle.kinds:
        with oracle.patched(units, values, slice(2, 4)):
            expected = output(model, batch)
        with subnet.ablated(model, source=source, positions=[2, 3]):
            assert_same(output(model, batch), expected)


def test_a_patch_stacks_with_a_mask_and_an_edit_in_any_order(case, oracle):
    model, batch, source = oracle.model, case.batch(0), case.batch(1)
    subnet, units = top(oracle.ranking([paired(case)]), 6)
    mask = random_subnetwork(model, density=0.9)
    blocks = [
        lambda: mask.only(model),
        lambda: cl.edited(model, sites=case.site, edit=lambda x, _: x * 0.5),
        lambda: subnet.ablated(model, source=source),
    ]
    with blocks[0](), blocks[1](), oracle.patched(units, oracle.values(source)):
        expected = output(model, batch)
    for order in (blocks, blocks[::-1]):
        with untouched(model), order[0](), order[1](), order[2]():
            assert_same(output(model, batch), expected)


def test_exact_effects_are_those_of_plain_hooks(case, oracle):
    model, batch = oracle.model, paired(case)
    with untouched(model):
        table = oracle.ranking([batch], method="exact").to_frame()
    values, intact = oracle.values(batch["counterfactual"]), metric(model, batch)
    assert len(table) == sum(oracle.count(kind, x) for kind, x in values.items())
    for row in table.itertuples():
        with oracle.patched({row.kind: [row.unit]}, values), torch.no_grad():
            falls = intact - metric(model, batch)
        expected = (falls.mean().item(), falls.abs().mean().item())
        assert (row.effect, row.importance) == pytest.approx(expected, abs=1e-4)


def test_fully_integrated_effects_add_up_to_that_of_patching_all(case, oracle):
    model, batch = oracle.model, paired(case)
    with untouched(model):
        table = oracle.ranking([batch], opening=1, steps=40).to_frame()
    units = {kind: rows["unit"].tolist() for kind, rows in table.groupby("kind")}
    with oracle.patched(units, oracle.values(batch["counterfactual"])):
        patched = metric(model, batch)
    falls = (metric(model, batch) - patched).detach()
    assert table["effect"].sum() == pytest.approx(
        falls.mean().item(), abs=0.05 * falls.abs().max().item()
    )


@pytest.mark.parametrize("ablation", ["counterfactual", "mean"])
def test_a_learned_mask_is_validated_under_its_own_ablation(case, oracle, ablation):
    model, batch = oracle.model, paired(case)
    granularity = "head" if "head" in oracle.kinds else "neuron"
    weights = None if granularity == "head" else oracle.weights

    def loss(model, batch):
        return metric(model, batch).square().mean()

    with untouched(model):
        found = cl.find_subnetwork(
            model,
            [batch],
            loss=loss,
            validation=[batch],
            granularity=granularity,
            weights=weights,
            ablation=ablation,
            density=0.5,
            steps=4,
            progress=False,
        )
    how = {"mean": [batch["input"]]} if ablation == "mean" else {"source": batch["counterfactual"]}
    with found.only(model, **how):
        expected = loss(model, batch).item()
    assert found.history["validation_loss"].iloc[-1] == pytest.approx(expected, rel=1e-3)
    assert found.settings["ablation"] == ablation

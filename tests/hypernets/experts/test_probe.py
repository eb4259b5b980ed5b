"""The oracle of use is the router's own output, and that of damage an edited copy of the model."""

import copy
import itertools

import numpy as np
import pandas
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import compolens as cl

from checks import untouched
from dense import randn
from toys import Mixture

QUIET = {"progress": False, "shuffles": 1999}
SIZES = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2}
MAPS = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)).argsort(1)
# A prompt names two maps and a digit. The answer is the second map of the first map of the digit.
TASKS = pandas.DataFrame(itertools.product(range(4), range(4), range(6)), columns=[*"fgx"])
F_, G_, X_ = torch.tensor(TASKS.to_numpy()).T
BATCH = {"input_ids": torch.stack([8 + F_, 12 + G_, X_], 1), "answer": MAPS[G_, MAPS[F_, X_]]}


def logits(model, batch):
    return model(batch["input_ids"]).logits[:, -1]


def score(model, batch):
    return logits(model, batch).softmax(1).gather(1, batch["answer"][:, None])[:, 0]


def train(model, loss, steps):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def by_level(values, factors):
    table = factors.assign(value=values.detach().numpy())
    return np.concatenate([table.groupby(factor)["value"].mean() for factor in factors])


@pytest.fixture(scope="module")
def mixtral():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        num_hidden_layers=2, num_local_experts=4, initializer_range=0.15, **SIZES
    )
    model = transformers.MixtralForCausalLM(config)
    train(model, lambda: F.cross_entropy(logits(model, BATCH), BATCH["answer"]), 200)
    assert score(model, BATCH).mean() > 0.8
    return model


def test_a_trained_mixtral_is_measured_by_its_router_and_by_removal(mixtral):
    factors = TASKS[["f", "g"]]
    with untouched(mixtral):
        probe = cl.probe_experts(mixtral, [BATCH], factors=factors, score=score, **QUIET)
    assert "routing weight" in probe.explanation
    routed = mixtral(BATCH["input_ids"], output_router_logits=True).router_logits
    for (layer, expert), rows in probe.to_frame().groupby(["layer", "expert"]):
        top = routed[int(layer.split(".")[2])].topk(2)
        use = (top.values.softmax(1) * (top.indices == expert)).sum(1).view(-1, 3).mean(1)
        np.testing.assert_allclose(rows["use"], by_level(use, factors), atol=1e-5)
        without = copy.deepcopy(mixtral)
        without.get_submodule(layer).down_proj.data[expert] = 0
        damage = score(mixtral, BATCH) - score(without, BATCH)
        np.testing.assert_allclose(rows["damage"], by_level(damage, factors), atol=1e-5)
    assert probe.to_frame()["use_linked"].any()


def test_padding_and_the_host_do_not_change_the_use(mixtral):
    import nnsight

    def use(model, batch):
        def flat(_, batch):
            return torch.zeros(len(batch["input_ids"]))

        probe = cl.probe_experts(model, [batch], factors=TASKS[["f", "g"]], score=flat, **QUIET)
        return probe.to_frame()["use"]

    ids = BATCH["input_ids"]
    padded = {
        "input_ids": F.pad(ids, (0, 2)),
        "attention_mask": F.pad(torch.ones_like(ids), (0, 2)),
    }
    expected = use(mixtral, {"input_ids": ids})
    np.testing.assert_allclose(use(mixtral, padded), expected, atol=1e-5)
    wrapped = nnsight.NNsight(copy.deepcopy(mixtral))
    np.testing.assert_allclose(use(wrapped, {"input_ids": ids}), expected, atol=1e-5)


def test_each_trained_adapter_is_linked_to_its_own_map():
    """Adapter k learns the tasks whose first map is k, with all adapters on."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **SIZES))
    model.lm_head.weight.data *= 20
    config = {"r": 8, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**config), adapter_name="0")
    for name in "123":
        model.add_adapter(name, peft.LoraConfig(**config))
    for name in "0123":
        model.set_adapter(name)
        own = {key: value[int(name) == F_] for key, value in BATCH.items()}
        train(model, lambda own=own: F.cross_entropy(logits(model, own), own["answer"]), 60)
    model.eval()

    def forward(model, batch):
        names = [str(first - 8) for first in batch["input_ids"][:, 0].tolist()]
        return model(batch["input_ids"], adapter_names=names).logits[:, -1]

    def correct(model, batch):
        return forward(model, batch).argmax(1) == batch["answer"]

    options = {"factors": TASKS[["f", "g"]]} | QUIET
    with untouched(model):
        probe = cl.probe_experts(model, [BATCH], score=correct, forward=forward, **options)
    for measure in ("use", "damage"):
        links = probe.to_frame().query(f"{measure}_linked")[["expert", "factor", "level"]]
        assert links.to_numpy().tolist() == [[str(k), "f", k] for k in range(4)]
    with pytest.raises(ValueError, match="'0', '1', '2' change nothing"):
        cl.probe_experts(model, [BATCH], score=score, **options)
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        cl.probe_experts(model, [BATCH], score=score, **options)


class Listed(nn.Module):
    def __init__(self, stacked, name):
        super().__init__()
        self.base, self.name = stacked.base, name
        self.add_module(name, nn.ModuleList(nn.Linear(*w.shape, bias=False) for w in stacked.bank))
        for layer, weight in zip(getattr(self, name), stacked.bank, strict=True):
            layer.weight.data = weight.data.T

    def forward(self, x, code):
        parts = torch.stack([expert(x) for expert in getattr(self, self.name)], 1)
        return torch.tanh(self.base(x) + (parts * code[..., None]).sum(1))


def probe_mixture(model=lambda model: model, codes=None, order=range(6), seed=0, **options):
    torch.manual_seed(seed)
    teacher = Mixture(6, 5, 3)
    pairs = torch.tensor([[m in p for m in range(6)] for p in itertools.combinations(range(6), 2)])
    true = pairs.float().repeat(8, 1)
    x, used = torch.randn(len(true), 5), true[:, order] if codes is None else codes.repeat(8, 1)
    batch = (x, used, teacher(x, used).detach())
    options |= {"forward": lambda model, batch: model(*batch[:2]), "factors": true} | QUIET
    options.setdefault("score", lambda m, b: -(m(*b[:2]) - b[2]).square().mean(1))
    return cl.probe_experts(model(teacher), [batch], **options)


@pytest.mark.parametrize(
    ("model", "experts"),
    [
        (lambda model: model, "bank"),
        (lambda model: Listed(model, "experts"), None),
        (lambda model: Listed(model, "parts"), "parts"),
        (lambda model: Listed(model, "parts"), "parts.*"),
        (lambda model: Listed(model, "parts"), {n: f"parts.{n}.weight" for n in range(6)}),
    ],
)
def test_planted_experts_are_found_however_they_are_named(model, experts):
    order = [3, 0, 5, 1, 2, 4]
    probe = probe_mixture(model, order=order, experts=experts)
    links = probe.to_frame().query("damage_linked and use_linked")
    assert list(zip(map(int, links["expert"]), links["factor"], strict=True)) == [
        (expert, f"module {module}") for expert, module in enumerate(order)
    ]
    assert "module 3 uses expert 0, and suffers without expert 0." in probe.explanation


def test_experts_that_follow_the_task_but_no_factor_are_seldom_linked():
    draws = torch.rand(20, 15, 6, generator=torch.Generator().manual_seed(0))
    found = [probe_mixture(codes=codes, experts="bank").to_frame() for codes in draws]
    assert sum(table["use_linked"].any() for table in found) <= 3


class Bank(nn.Module):
    def __init__(self, bank):
        super().__init__()
        self.bank = nn.Parameter(bank)

    def forward(self, x, gates):
        return torch.einsum("ni,eio,ne->no", x, self.bank, gates)


GRID = pandas.DataFrame(list(itertools.product(range(6), range(6))) * 10, columns=["a", "b"])
A, B = torch.tensor(GRID.to_numpy()).T


def links_of(bank, gates, factors=GRID, within=None):
    """The links by use and by damage, where the level b=0 has inputs twice as large."""
    model, x = Bank(bank), randn(len(GRID), 16, seed=1) * (1 + (B == 0))[:, None]

    def score(model, batch):
        error = (model(*batch[:2]) - batch[2]).square().mean(1)
        return -error if within is None else error < within

    options = {"factors": factors, "score": score, "experts": "bank"} | QUIET
    batch = (x, gates, model(x, gates).detach())
    table = cl.probe_experts(model, [batch], forward=lambda m, b: m(*b[:2]), **options).to_frame()
    return [
        table[table[f"{measure}_linked"]][["expert", "factor", "level"]].to_numpy().tolist()
        for measure in ("use", "damage")
    ]


@pytest.mark.parametrize(
    ("bank", "within"),
    [
        (randn(1, 16, 4).repeat(4, 1, 1), None),
        (randn(1, 16, 4).repeat(4, 1, 1), 2),
        (randn(4, 16, 4), None),
        (randn(4, 16, 4) * torch.tensor([3, 1, 1, 0.3])[:, None, None], None),
        (randn(4, 16, 4) * torch.tensor([3, 1, 1, 0.3])[:, None, None], 2),
    ],
)
def test_a_level_that_raises_all_experts_alike_has_none_of_its_own(bank, within):
    assert links_of(bank, torch.full((len(GRID), 4), 0.25), within=within) == [[], []]


@pytest.mark.parametrize("own", [1, 6])
def test_a_levels_own_expert_is_found_beside_a_shared_one(own):
    gates = F.pad(F.one_hot(A)[:, :own].float(), (0, 1), value=0.5)
    assert links_of(randn(own + 1, 16, 4), gates) == [[[e, "a", e] for e in range(own)]] * 2


def test_experts_that_are_used_alike_are_linked_to_the_level_that_needs_them():
    """Each expert writes an output of its own, and the level says which one is scored."""
    model, gates = Bank(randn(6, 16, 6) * torch.eye(6)[:, None]), torch.ones(len(GRID), 6)
    batch = (x := randn(len(GRID), 16, seed=1), gates, model(x, gates).detach())

    def score(model, batch):
        return (model(*batch[:2]) - batch[2])[torch.arange(len(A)), A].abs() < 0.1

    options = {"factors": GRID, "score": score, "experts": "bank"} | QUIET
    table = cl.probe_experts(model, [batch], forward=lambda m, b: m(*b[:2]), **options).to_frame()
    links = table.query("damage_linked and not use_linked")[["expert", "factor", "level"]]
    assert links.to_numpy().tolist() == [[e, "a", e] for e in range(6)]


@pytest.mark.parametrize("factor", ["a", "half"])
def test_an_expert_is_not_linked_to_a_level_that_merely_comes_with_its_own(factor):
    factors = GRID.assign(half=GRID["a"] // 2)
    gates = F.one_hot(torch.tensor(factors[factor].to_numpy())).float()
    expected = [[e, factor, e] for e in range(gates.shape[1])]
    assert links_of(randn(gates.shape[1], 16, 4), gates, factors) == [expected] * 2


def test_links_that_cannot_be_told_apart_are_refused():
    with pytest.raises(ValueError, match="a=5 and c=0 occur in the same tasks"):
        links_of(randn(6, 16, 4), F.one_hot(A).float(), GRID.assign(c=5 - GRID["a"]))
    assert links_of(randn(1, 16, 4), torch.ones(len(GRID), 1)) == [[], []]


def test_what_cannot_be_measured_is_refused_by_name():
    with pytest.raises(ValueError, match="Pass experts="):
        probe_mixture()
    with pytest.raises(ValueError, match="one number for each"):
        probe_mixture(experts="bank", score=lambda model, batch: 0.5)
    with pytest.raises(ValueError, match="along their first axis"):
        probe_mixture(experts=["bank", "base.weight"])


def test_use_is_read_at_the_chosen_positions(mixtral):
    factors, ids = TASKS[["f", "g"]], BATCH["input_ids"]
    top = mixtral(ids, output_router_logits=True).router_logits[0].topk(2)
    last = (top.values.softmax(1) * (top.indices == 0)).sum(1).view(-1, 3)[:, -1]
    padded = {"input_ids": F.pad(ids, (0, 1)), "attention_mask": F.pad(ids * 0 + 1, (0, 1))}
    batches = [{key: x[part] for key, x in padded.items()} for part in (slice(50), slice(50, None))]
    options = {"factors": factors, "score": lambda _, b: b["input_ids"][:, 0]} | QUIET
    for positions in (-1, (torch.arange(4) == 2).expand(len(ids), 4)):
        table = cl.probe_experts(mixtral, batches, positions=positions, **options).to_frame()
        np.testing.assert_allclose(table["use"][:8], by_level(last, factors), atol=1e-5)
    with pytest.raises(ValueError, match="no token at position 3"):
        cl.probe_experts(mixtral, batches, positions=3, **options)
    with pytest.raises(ValueError, match="Leave positions out"):
        probe_mixture(experts="bank", positions=0)


def test_an_expert_with_too_few_tasks_is_not_said_to_serve_nothing():
    """Expert 5 serves one task of its level, and the level a=4 has a single task."""
    kept = (A != 4) | (B == 0)
    gates = (F.one_hot(A) * ((A != 5) | (B == 1))[:, None]).float()[kept]
    probe = cl.probe_experts(
        Bank(randn(6, 16, 4)),
        [(randn(len(gates), 16), gates)],
        factors=GRID[kept.numpy()],
        score=lambda model, batch: model(*batch).norm(dim=1),
        forward=lambda model, batch: model(*batch),
        experts="bank",
        **QUIET,
    )
    assert "a=5 may use expert 5, with too few tasks" in probe.explanation
    assert "Too few tasks have 'a=4'" in probe.explanation
    assert not probe.to_frame().query("expert < 4 and level < 4")["too_few_tasks"].any()


def test_an_expert_of_a_soft_router_with_too_few_tasks_is_named_too():
    table = pandas.DataFrame([*itertools.product("abcd", "wxy")] * 8, columns=["f", "g"])
    gates = torch.tensor(np.c_[table["f"] == "a", table["g"] == "w"]) + 0.05
    probe = cl.probe_experts(
        Bank(randn(2, 16, 4)),
        [(randn(96, 16), gates)],
        factors=table,
        score=lambda model, batch: model(*batch).norm(dim=1),
        forward=lambda model, batch: model(*batch),
        experts="bank",
        **QUIET,
    )
    assert "g=w may use expert 1" in probe.explanation
    assert "No expert stands out for 'g=x', 'g=y'." in probe.explanation

"""Edges against an explicit graph of heads, on every host."""

import functools
import json

import pytest
import torch
from per_head import PerHead, only_these

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import live_state
from compolens.subnetworks.edges.runner import EdgeRunner
from compolens.subnetworks.selection.units import by_group
from compolens.units.edges.graph import Graph

import cases

KINDS = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {},
    "gemma2": {"head_dim": 4, "num_key_value_heads": 2},
}
rank = functools.partial(cl.rank_units, granularity="edge", progress=False)
find = functools.partial(cl.find_subnetwork, granularity="edge", progress=False)


def pairs(seed=0, rows=3):
    """Twins that differ from the first, the fourth and the last token on."""
    own, other = cases.tokens(seed, (rows, 7)), cases.tokens(seed + 100, (rows, 7))
    other = other.where(torch.arange(7) >= torch.arange(rows)[:, None] % 3 * 3, own)
    answers = {"correct": torch.full([rows], 1), "incorrect": torch.full([rows], 2)}
    return {"input_ids": own, "counterfactual": other} | answers


def margin(logits):
    return logits[:, -1, 1] - logits[:, -1, 2]


def effects(ranking):
    return ranking.to_frame().set_index(["source", "target"])["effect"].to_dict()


def edges_of(subnetwork):
    return set(subnetwork.units()[["source", "target"]].itertuples(False, None))


@functools.cache
def subject(kind="gpt2"):
    """A model, its ranking, the oracle, the prompts' embeddings, and the writers on the twins."""
    model, batch = cases.transformer(kind, **KINDS[kind]), pairs()
    graph = PerHead(model, batch["input_ids"])
    with torch.no_grad():
        twin = graph.run(graph.embedded(batch["counterfactual"]))[1]
    return model, rank(model, [batch]), graph, graph.embedded(batch["input_ids"]), twin


@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_those_of_autograd_on_the_explicit_graph(kind):
    model, ranking, graph, own, twin = subject(kind)
    logits, written, _ = graph.run(own)
    torch.testing.assert_close(logits, model(pairs()["input_ids"]).logits, atol=1e-4, rtol=0)
    expected = dict.fromkeys(found := effects(ranking), 0)
    for step in range(5):
        logits, _, read = graph.run(twin["input"].lerp(own, step / 5).requires_grad_())
        gradients = torch.autograd.grad(margin(logits).mean(), list(read.values()))
        at = dict(zip(read, gradients, strict=True))
        for source, target in expected:
            change = (written[source] - twin[source]).detach()
            expected[source, target] += float((change * at[target]).sum()) / 5
    assert len(found) == (102 if kind == "gpt_neox" else 110)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_circuit_runs_as_the_explicit_graph_does(kind):
    model, ranking, graph, own, twin = subject(kind)
    batch, circuit = pairs(), ranking.top(40).control()
    for block, patched in ((circuit.only, ~circuit), (circuit.ablated, circuit)):
        with block(model, source=batch["counterfactual"]):
            logits = model(batch["input_ids"]).logits
        expected = graph.run(own, edges_of(patched), twin)[0]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_exact_effects_patch_one_edge():
    model, _, graph, own, twin = subject("llama")
    found = effects(rank(model, [pairs()], method="exact"))
    for edge in [("input", "a0.h1<k>"), ("a0.h2", "a1.h3<v>"), ("a1.h0", "m1"), ("m1", "logits")]:
        fall = margin(graph.run(own)[0]) - margin(graph.run(own, {edge}, twin)[0])
        assert found[edge] == pytest.approx(float(fall.mean()), abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@torch.no_grad()
def test_faithfulness_keeps_the_top_edges_that_lie_on_a_path(kind):
    model, ranking, *_ = subject(kind)
    batch = pairs(1, 12)
    own, other = batch["input_ids"], batch["counterfactual"]
    lead = model(own).logits[:, -1] - model(other).logits[:, -1]
    batch |= {"correct": lead.argmax(1), "incorrect": lead.argmin(1)}
    curve = cl.faithfulness(model, ranking, [batch], controls=1, progress=False).to_frame()
    graph = PerHead(model, own)
    twin, every = graph.run(graph.embedded(other))[1], set(effects(ranking))

    def value(kept):
        for _ in range(6):
            fed = {"input"} | {target.partition("<")[0] for _, target in kept}
            read = {"logits"} | {source for source, _ in kept}
            kept = {(s, t) for s, t in kept if s in fed and t.partition("<")[0] in read}
        logits = graph.run(graph.embedded(own), every - kept, twin)[0][:, -1]
        return float(
            (logits[range(12), batch["correct"]] - logits[range(12), batch["incorrect"]]).mean()
        )

    empty, whole = value(set()), value(every)
    for row in curve.query("order == 'absolute' and 10 < units < 110").itertuples():
        expected = (value(edges_of(ranking.top(row.units))) - empty) / (whole - empty)
        assert row.faithfulness == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", cases.params([*cases.LANGUAGE, "timm-vit"]))
def test_on_every_host_the_gradient_is_the_slope_of_a_patch(name, device):
    case = cases.CASES[name].on(device)
    model, own = case.build(), case.batch()
    cases.module_of(model).double()
    own = own.double() if own.is_floating_point() else own
    other = own + 1e-3 * own.flip(0) if own.is_floating_point() else case.batch(1)
    if not own.is_floating_point():  # so near that the metric is linear between the two
        table = next(p for p in cases.module_of(model).parameters() if len(p) == cases.VOCABULARY)
        table.data[25:] = table.data[:25] + 1e-3 * table.data[25:]
        own = own % 24 + 1
        other = own + 25 * (torch.arange(7, device=device) > 1)
    before, key = live_state(host_of(model)), "images" if own.ndim == 4 else "input_ids"

    def metric(model, batch):
        logits = cases.output(model, batch[key])
        return 1e3 * (margin(logits) if logits.ndim == 3 else logits[:, 1])

    batch = {key: own, "counterfactual": other}
    ranking = rank(model, [batch], metric=metric, steps=1)
    found = effects(ranking)
    for end in ("<k>", "<v>"):
        edge = next(e for e in found if e[1].endswith(end) and e[0].startswith("a"))
        with torch.no_grad(), only_these(ranking, {edge}).ablated(model, source=other):
            patched = metric(model, batch)
        fall = float((metric(model, batch).detach() - patched).mean())
        assert found[edge] == pytest.approx(fall, rel=0.05)
    assert live_state(host_of(model)) == before


def test_intervals_count_groups():
    model, batch = subject()[0], pairs(rows=6)
    halves = [{k: x[part] for k, x in batch.items()} for part in (slice(3), slice(3, 6))]
    first, second = (effects(rank(model, [half], steps=1)) for half in halves)
    for row in rank(model, [batch], steps=1, groups=list("aaabbb")).to_frame().head(9).itertuples():
        apart = abs(first[edge := (row.source, row.target)] - second[edge])
        assert row.high - row.low == pytest.approx(12.706 * apart, rel=1e-3)  # Student's t, 1 df


def test_padding_batching_and_skipping_change_no_score():
    model, ranking, *_ = subject()
    batch = pairs()
    for side in ((2, 0), (0, 2)):
        own, other = (torch.nn.functional.pad(batch[k], side) for k in list(batch)[:2])
        padded = {"input_ids": own, "counterfactual": other, "attention_mask": (own > 0).long()}
        rows = [
            {k: x[part] for k, x in (batch | padded).items()} for part in (slice(1), slice(1, 3))
        ]
        assert effects(rank(model, rows)) == pytest.approx(effects(ranking), abs=1e-4)
    with model.transformer.h[0].register_forward_hook(lambda *_: None):  # nothing is skipped
        assert effects(rank(model, [batch])) == pytest.approx(effects(ranking), abs=1e-4)


def test_a_metric_may_call_the_model_twice():
    model, ranking, *_ = subject()
    twice = rank(
        model, [pairs()], metric=lambda m, b: sum(cl.metrics.logit_diff(m, b) for _ in "12")
    )
    assert effects(twice) == pytest.approx(
        {e: 2 * x for e, x in effects(ranking).items()}, abs=1e-4
    )


@torch.no_grad()
def test_blocks_stack_in_either_order():
    model, ranking, *_ = subject("llama")
    batch, head = pairs(), cl.Subnetwork.from_heads(model, [(0, 1)])
    blocks = [
        lambda: ranking.top(30).only(model, source=batch["counterfactual"]),
        lambda: head.ablated(model, mean=[batch["input_ids"]]),
    ]
    found = []
    for outer, inner in (blocks, blocks[::-1]):
        with outer(), inner():
            found.append(model(batch["input_ids"]).logits)
    torch.testing.assert_close(*found)
    for other in (blocks[0], lambda: head.ablated(model, source=batch["counterfactual"])):
        with pytest.raises(ValueError, match="cannot be nested"), blocks[0](), other():
            pass


def test_results_save_load_and_write_mibs_file(tmp_path):
    _, ranking, *_ = subject()
    ranking.save(tmp_path / "ranking")
    loaded = cl.load(tmp_path / "ranking")
    assert loaded.to_frame().equals(ranking.to_frame())
    (circuit := loaded.top(30)).save(tmp_path / "circuit")
    assert cl.load(tmp_path / "circuit").units().equals(ranking.top(30).units())
    assert edges_of(circuit - ranking.top(29)) == {list(effects(ranking))[29]}
    assert circuit.explanation == "Keeps 30 of 110 edges."
    assert cl.overlap(circuit, ranking.top(10), pooled=True)["shared"].item() == 10
    assert "→" in loaded.plot().get_yticklabels()[0].get_text()
    loaded.save_mib(tmp_path / "mib.json", top=30)
    file = json.loads((tmp_path / "mib.json").read_text())
    assert file["cfg"] == {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 16}
    edges = {tuple(name.split("->")): entry for name, entry in file["edges"].items()}
    assert {edge: entry["score"] for edge, entry in edges.items()} == effects(ranking)
    assert set() < {edge for edge, entry in edges.items() if entry["in_graph"]} <= edges_of(circuit)
    assert len(Graph(12, 12, parallel=False).names()) == 32491


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: cases.transformer("bert"), "no norm"),
        (lambda: cases.transformer("granite", residual_multiplier=0.9), "differs from the sum"),
        (lambda: cases.transformer("phi3"), "their own q, k and v"),
        (cases.t5, "two lists"),
    ],
)
def test_a_stream_that_is_no_sum_of_its_writers_is_refused(build, cause):
    before = live_state(host_of(model := build()))
    with pytest.raises(ValueError, match=f"Edges need a residual stream.*{cause}"):
        rank(model, [pairs()])
    assert live_state(host_of(model)) == before


@pytest.mark.parametrize(
    "option",
    [{"ablation": "mean"}, {"positions": -1}, {"weights": "*"}, {"sites": "*"}, {"cache_gb": 2}],
)
def test_arguments_without_a_use_are_refused(option):
    with pytest.raises(ValueError, match=f"Leave out {next(iter(option))}="):
        rank(subject()[0], [pairs()], **option)


def test_what_a_circuit_cannot_do_is_refused():
    model, ranking, *_ = subject()
    circuit, ids, before = ranking.top(9), pairs()["input_ids"], live_state(host_of(model))
    first = model.transformer.h[0]
    for message, attempt in {
        "Pass source=": lambda: circuit.only(model),
        "no other ablation": lambda: circuit.with_ablation("zero"),
        "edges of the same model": lambda: circuit | cl.Subnetwork.from_heads(model, [(0, 0)]),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    with pytest.raises(ValueError, match="tokens"), circuit.only(model, source=ids):
        model.generate(ids, max_new_tokens=2)
    with pytest.raises(ValueError, match="changes the stream"), circuit.only(model, source=ids):  # noqa: SIM117
        with first.register_forward_hook(lambda _, __, x: 2 * x):
            model(ids)
    assert live_state(host_of(model)) == before


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_soft_gates_is_that_of_the_explicit_graph(kind):
    model, _, graph, own, twin = subject(kind)
    runner = EdgeRunner(batch := Batch(host_of(model), pairs()))
    names, metric = runner.wiring.graph.names(), cl.metrics.logit_diff
    shares = torch.rand(len(names), generator=torch.Generator().manual_seed(0), requires_grad=True)
    groups = by_group(shares, runner.counts)
    with runner.open():
        found = runner.run(metric, runner.prepare(metric, batch), lambda group, _: groups[group])
    expected = margin(graph.run(own, dict(zip(names, shares, strict=True)), twin)[0])
    ours, theirs = ([x, *torch.autograd.grad(x.sum(), shares)] for x in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_learned_circuit_is_nearer_to_the_model_than_the_rankings_top(tmp_path):
    model, train, test = subject()[0], pairs(2, 48), pairs(3, 48)
    before = live_state(host_of(model))
    small, large = find(model, [train], density=[0.1, 0.3], steps=30, validation=[test])
    assert live_state(host_of(model)) == before
    assert (len(small.units()), len(large.units()), small - large) == (11, 33, small - small)

    @torch.no_grad()
    def distance(circuit, batch):
        with circuit.only(model, source=batch["counterfactual"]):
            inside = cl.metrics.logit_diff(model, batch)
        return float((inside - cl.metrics.logit_diff(model, batch)).square().mean())

    ranking = rank(model, [train])
    assert distance(small, test) < 0.9 * distance(ranking.top(11), test)
    expected = distance(small, test) / distance(ranking.top(0), train)
    assert small.history["validation_loss"].iloc[-1] == pytest.approx(expected, rel=1e-3)

    small.save(tmp_path)
    own, other = test["input_ids"], test["counterfactual"]
    lead = (model(own).logits - model(other).logits)[:, -1]
    test |= {"correct": lead.argmax(1), "incorrect": lead.argmin(1)}
    curve = cl.faithfulness(model, cl.load(tmp_path), [test, train], controls=1, progress=False)
    assert "without 48 that" in curve.explanation
    values = []
    for circuit in (small, small - small, small | ~small):
        with torch.no_grad(), circuit.only(model, source=other):
            values.append(float(cl.metrics.logit_diff(model, test).mean()))
    found = curve.to_frame().query("order == 'absolute' and units == 11")["faithfulness"].item()
    assert found == pytest.approx((values[0] - values[1]) / (values[2] - values[1]), abs=1e-4)
    with pytest.raises(TypeError, match="any other Subnetwork"):
        cl.faithfulness(model, ~small, [test])


def test_neither_the_cache_nor_a_restart_changes_a_learned_circuit(tmp_path):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    search = functools.partial(find, subject()[0], [pairs(0), pairs(1)], density=0.2, steps=6)
    with pytest.raises(KeyboardInterrupt):
        search(checkpoint=tmp_path, callback=stop)
    resumed, plain = search(checkpoint=tmp_path), search(cache_gb=0, loss=cl.losses.logit_diff)
    assert resumed == plain
    assert resumed.history["loss"].tolist() == pytest.approx(plain.history["loss"].tolist())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"ablation": "zero"}, "Leave out ablation="),
        ({"weights": "*"}, "Leave out weights="),
        ({"method": "hard_concrete"}, "Leave out method="),
        ({"loss": lambda model, batch: 0}, "Pass metric="),
        ({"metric": lambda m, b: 0 * cl.metrics.logit_diff(m, b)}, "any circuit would match"),
    ],
)
def test_a_search_that_would_mean_nothing_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        find(subject()[0], [pairs()], density=0.1, **option)


def unmasked(model, batch):
    everything = torch.zeros(len(batch["input_ids"]), 1, 7, 7)
    return margin(model(batch["input_ids"], attention_mask=everything).logits)


def at_padding(model, batch):
    mask = (torch.arange(7) < 6).expand_as(batch["input_ids"])
    return margin(model(batch["input_ids"], attention_mask=mask).logits)


@pytest.mark.parametrize(
    ("config", "metric"),
    [
        ({"is_causal": False}, lambda model, batch: margin(model(batch["input_ids"]).logits)),
        ({}, unmasked),
        ({}, at_padding),
    ],
)
def test_no_token_that_matters_is_skipped(config, metric):
    model = cases.transformer("llama", **config)
    assert host_of(model).causal == (not config)
    found = effects(rank(model, [pairs()], metric=metric, steps=2))
    with model.register_forward_hook(lambda *_: None):  # nothing is skipped
        expected = effects(rank(model, [pairs()], metric=metric, steps=2))
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_parallel_block_whose_norms_are_equal():
    folded = cases.bridge("gpt_neox")
    folded.enable_compatibility_mode(disable_warnings=True)
    expected = effects(subject("gpt_neox")[1])
    assert effects(rank(folded, [pairs()])) == pytest.approx(expected, abs=1e-4)


def test_a_block_that_runs_twice_is_refused():
    model = cases.transformer(num_hidden_layers=3, use_cache=False)
    model.transformer.h[2] = model.transformer.h[1]
    with pytest.raises(ValueError, match="more than once"):
        rank(model, [pairs()])


@pytest.mark.parametrize(
    ("site", "silenced", "cause"),
    [("attn.c_attn", 4, "a head misses"), ("mlp", 64, "added to the stream before 'logits'")],
)
def test_rounding_does_not_hide_a_hook(site, silenced, cause):
    model = cases.transformer(num_attention_heads=16, hidden_size=64, initializer_range=0.08)
    last = model.bfloat16().transformer.h[1]
    last.mlp.c_proj.weight.data *= 0.05
    rank(model, [pairs()], steps=1)
    last.get_submodule(site).register_forward_hook(
        lambda _, __, x: x * (torch.arange(x.shape[2]) >= silenced)
    )
    with pytest.raises(ValueError, match=f"{cause}.*float32"):
        rank(model, [pairs()])


@pytest.mark.parametrize("site", ["", "attn.c_attn"])
def test_nor_one_that_is_as_small_as_rounding(site):
    model = cases.transformer().bfloat16()

    def nudged(_, __, output):
        return 1.03 * output

    model.transformer.h[0].mlp.act.register_forward_hook(nudged)  # which an edge carries
    rank(model, [pairs()], steps=1)
    model.transformer.h[0].get_submodule(site).register_forward_hook(nudged)
    with pytest.raises(ValueError, match="a hook"):
        rank(model, [pairs()])


@pytest.mark.parametrize("granularity", ["edge", "head"])
def test_a_metric_that_reorders_its_rows_is_refused(granularity):
    def backwards(model, batch):
        return margin(model(batch["input_ids"].flip(0)).logits).flip(0)

    batch = pairs(rows=6)
    with pytest.raises(ValueError, match=r"reorders|order"):
        rank(subject()[0], [batch], granularity=granularity, metric=backwards)


@pytest.mark.parametrize("granularity", ["edge", "head"])
def test_a_ranking_inside_a_block_of_edges_is_refused(granularity):
    model, ranking, *_ = subject()
    block = ranking.top(9).only(model, source=pairs()["counterfactual"])
    with block, pytest.raises(ValueError, match=r"cannot be ranked.* inside a block"):
        rank(model, [pairs()], granularity=granularity)

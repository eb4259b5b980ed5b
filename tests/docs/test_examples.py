"""Each public function's docstring has an example, and it runs on tiny models."""

import contextlib
import doctest
import functools
import inspect
import json
from pathlib import Path

import pandas
import pytest
import torch

import compolens as cl

import cases
from composers import Composer
from docs.pages.modules import OwnHypernetwork
from docs.pages.neurons import coco
from docs.pages.shared import TEXTS, heads, labelled, lens, treebank

MODULES = {"": cl} | {
    f"{name}.": getattr(cl, name) for name in ("losses", "metrics", "accuracy", "features")
}
FUNCTIONS = {
    prefix + name: getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if inspect.isroutine(getattr(module, name))
} | {
    "Subroutine.split": cl.Subroutine.split,
    "Subnetwork.only": cl.Subnetwork.only,
    "Subnetwork.ablated": cl.Subnetwork.ablated,
    "Scrubber.applied": cl.Scrubber.applied,
}
SMALLER = {  # than the defaults, which train for too long
    "find_subnetwork": {"steps": 3},
    "structural_test": {"steps": 3, "seeds": 1},
    "meta_train": {"steps": 3},
    "recover_modules": {"steps": 10},
}
TREE = "(S (NP (DT The) (NNS dogs)) (VP (VBP bark)))"


def agreement(texts):
    """Rows that ask for a verb, each with a twin of the other number."""
    rows = []
    for text in texts:
        singular = text.removesuffix("s")
        if text == singular:
            twin = {"counterfactual": f"{text}s", "correct": " is", "incorrect": " are"}
        else:
            twin = {"counterfactual": singular, "correct": " are", "incorrect": " is"}
        rows.append({"text": text, "noun": singular.split()[-1]} | twin)
    return rows


def batched(rows):
    return [pandas.DataFrame(rows).to_dict("list")]


def language():
    model, rows = lens(), agreement(TEXTS[:16])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in batched(rows) * 30:  # faithfulness refuses a model that cannot do the task
        optimizer.zero_grad()
        cl.losses.logit_diff(model, batch).backward()
        optimizer.step()
    batches, subnet = batched(rows[:8]), heads(model)
    scrubber = cl.fit_scrubber(model, labelled(model), sites="blocks.0.hook_resid_post")
    pair = {"sentence_good": "The dogs are", "sentence_bad": "The dogs is"}
    Path("anaphor_number_agreement.jsonl").write_text(json.dumps(pair))
    Path("wsj_0001.mrg").write_text(TREE)
    return {
        "model": model,
        "tokenizer": model.tokenizer,
        "tokens": cases.tokens(),
        "sentences": cl.read_conllu(treebank("en_ewt-ud-dev.conllu")),
        "batches": batches,
        "held_out_batches": batched(rows[8:]),
        "ranking": cl.rank_units(model, batches),
        "scrubber": scrubber,
        "scrubbers": {"number": scrubber},
        "splits": {"test": batches},
        "score": cl.accuracy.logit_diff,
        "load": lambda folder: model,
        **dict.fromkeys(["rows", "tense_rows", "number_rows"], rows),
        **dict.fromkeys(["subnet", "circuit", "tense_subnet", "number_subnet"], subnet),
    }


def parses():
    Path("dogs.conllu").write_text(
        "1\tThe\tthe\tDET\tDT\t_\t2\tdet\t_\t_\n"
        "2\tdogs\tdog\tNOUN\tNNS\tNumber=Plur\t3\tnsubj\t_\t_\n"
        "3\tbark\tbark\tVERB\tVBP\tNumber=Plur\t0\troot\t_\t_\n"
    )
    return {"sentence": cl.read_conllu("dogs.conllu")[0]}


def trees():
    Path("dogs.mrg").write_text(TREE)
    return {"sentence": cl.read_trees("dogs.mrg")[0]}


def in_context():
    model, codes = lens(), (torch.arange(1, 16)[:, None] >> torch.arange(4) & 1)
    site, seen = "blocks.1.hook_resid_post", codes.sum(1) <= 2
    return {
        "model": model,
        **dict.fromkeys(["batches", "shown"], batched(agreement(TEXTS[:15]))),
        "codes": codes,
        "new_codes": codes[~seen].repeat(3, 1),
        "vectors": cl.fit_task_vectors(model, [TEXTS[:10]], true_codes=codes[seen], site=site),
        "score": cl.accuracy.logit_diff,
    }


def vision():
    model = coco()
    concepts = cl.Concepts.from_coco(
        "coco/instances_val2017.json", images="coco/val2017", preprocess=model.preprocess
    )
    model.layer4.weight.data[0] = torch.tensor([-1.0, -1, 1])[:, None, None]  # a detector of water
    images = concepts.images
    return {
        "model": model,
        "images": images,
        "concepts": concepts,
        "activations": model.layer4(torch.stack(list(images))).detach(),
        "found": cl.explain_neurons(model, images, concepts, site="layer4", top_fraction=0.05),
        "stimuli": torch.rand(2, 4, 3, 32, 32),
        "odd": torch.tensor([0, 3]),
    }


def modules():
    true_modules, readout = torch.randn(4, 8, 6) / 2, torch.randn(6, 3)

    def tasks(masks):
        codes = torch.tensor(masks).repeat(3, 1) * (1 + torch.rand(3 * len(masks), 4)) / 2
        x = torch.randn(len(codes), 64, 8)
        y = (x @ torch.einsum("tm,mih->tih", codes, true_modules) / 8**0.5).relu() @ readout
        return codes, list(zip(x, y, strict=True))

    codes, seen = tasks([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]])
    new_codes, new = tasks([[1, 0, 1, 0], [0, 1, 0, 1]])
    return {
        "model": OwnHypernetwork(true_modules),
        "batches": [torch.randn(12, 8)],
        "learner": cl.Hypernetwork(torch.nn.Linear(8, 3), n_modules=4),
        "learned": (true_modules, codes),
        "tasks": seen,
        "new_tasks": new,
        "new_codes": new_codes,
        **dict.fromkeys(["codes", "true_codes", "learned_codes"], codes),
        **dict.fromkeys(["true_modules", "expert_weights"], true_modules),
    }


def experts():
    ids = torch.cartesian_prod(torch.arange(2, 6), torch.arange(2, 6))
    return {
        "model": cases.transformer("mixtral", num_key_value_heads=2, num_hidden_layers=1),
        "batches": [{"input_ids": ids, "correct": [7] * 16, "incorrect": [8] * 16}],
        "table": pandas.DataFrame(ids, columns=["first", "second"]),
    }


def support():
    rows = [(c, s) for c in ("red", "green", "blue") for s in ("ball", "cone", "cube")]
    table = pandas.DataFrame(rows, columns=["color", "shape"])
    return {
        "table": table,
        "train": table[:7],
        "test": table[7:],
        "train_latents": torch.rand(500, 2, 1),
        "test_latents": torch.rand(500, 2, 1),
        "render": torch.sin,
    }


def composition():
    model = Composer("sum", (2, 2))
    table = pandas.DataFrame(model.rows(12)).rename(columns={"a": "tense", "b": "number"})
    return {"model": model, "table": table}


GROUPS = {  # The examples of all other functions get the names of `language`.
    parses: "features.pos features.morphology features.head features.relation "
    "features.dependency features.depth",
    trees: "features.constituents features.boundaries",
    in_context: "fit_task_vectors task_vector_test probe_attention",
    vision: "explain explain_neurons concept_test paste_test neuron_report "
    "losses.odd_one_out accuracy.odd_one_out",
    modules: "recover_modules module_alignment match_modules combination_test meta_train "
    "read_codes decode_codes",
    composition: "composition_test",
    experts: "probe_experts",
    support: "check_support check_factors split_factors check_latent_support "
    "check_sufficient_support",
}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Builds a group's folder and names, once."""

    @functools.cache
    def build(group):
        torch.manual_seed(0)
        with contextlib.chdir(folder := tmp_path_factory.mktemp(group.__name__)):
            return folder, group()

    return build


@pytest.mark.filterwarnings(  # of so little data and training
    "ignore:The erasure is not verified",
    "ignore:The verdict will be inconclusive",
    "ignore:.*The fit did not converge",
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_an_example_that_runs(name, given, monkeypatch):
    _, _, section = inspect.getdoc(FUNCTIONS[name]).partition("\nExamples:\n")
    example = doctest.DocTestParser().get_doctest(section, {}, name, None, 0)
    assert any(name.split(".")[-1] in line.source for line in example.examples), (
        f"End the docstring of {name} with an Examples: section that uses it."
    )
    group = next((group for group, users in GROUPS.items() if name in users.split()), language)
    folder, names = given(group)
    monkeypatch.chdir(folder)
    for slow, settings in SMALLER.items():
        monkeypatch.setattr(cl, slow, functools.partial(FUNCTIONS[slow], **settings))
    example.globs |= {"cl": cl, "torch": torch} | names
    report = []
    doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not report, "".join(report)

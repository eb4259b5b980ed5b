"""Keep the figures of finished runs, and write the tables of findings from them.

Usage: python findings/write.py [RUN_FOLDER ...]
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from claims import CLAIMS, JUDGED
from figures import FIGURES
from ours import OURS

from compolens.stats.estimate import t_half_width

RESULTS, ROOT = Path(__file__).parent / "results", Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("findings/*.md")]
FIRST_FRESH_SEED, FEWEST_MODELS = 200, 5
REPRODUCES, CONTROL_TOO, DOES_NOT = "**reproduces**", "**the control passes too**", "**does not**"
_BLOCK = re.compile(r"(<!-- findings/write.py: (.+?) -->\n).*?(<!-- end -->)", re.S)


def keep(folder):
    """Add a run to its study's file, or replace the run of the same seed and model."""
    results = json.loads((folder / "results.json").read_text("utf-8"))
    if results["preset"]["name"] != "medium" or results["seed"] < FIRST_FRESH_SEED:
        sys.exit(f"{folder}: only medium runs with a seed from {FIRST_FRESH_SEED} are reported.")
    study, run = (
        results["study"],
        {k: results[k] for k in ("seed", "model", "data") if k in results},
    )
    found = FIGURES[study](results) | {"seconds": results["seconds"]}
    run |= {"experiment": found.pop("experiment")} if "experiment" in found else {}
    others = [old for old in all_runs(study) if not run.items() <= old.items()]
    run |= {key: None if value is None else float(f"{value:.4g}") for key, value in found.items()}
    lines = sorted(json.dumps(each) + "\n" for each in [*others, run])
    (RESULTS / f"{study}.jsonl").write_text("".join(lines), "utf-8")


def runs(study):
    """Of the syntax study, only the experiment that the claims are judged on."""
    return [run for run in all_runs(study) if run.get("experiment", JUDGED) == JUDGED]


def all_runs(study):
    file = RESULTS / f"{study}.jsonl"
    return list(map(json.loads, file.read_text("utf-8").splitlines())) if file.exists() else []


def outcome(claim, values):
    """The verdict on a claim, from its measure on each competent model."""
    if len(values) < FEWEST_MODELS:
        return f"not tested: needs {FEWEST_MODELS} models that learn the task"
    sign, half = 1 if claim.above else -1, t_half_width(np.array(values))
    if sign * (np.mean(values) - claim.smallest) < -half:
        return DOES_NOT
    if (lead := sign * (np.mean(values) - claim.bound)) > half:
        return REPRODUCES
    # The number that gives 80% power for the smallest effect that counts, or else for the seen one.
    effect = abs(claim.smallest - claim.bound) or abs(lead)
    needed = math.ceil((2.8 * np.std(values, ddof=1) / effect) ** 2) + 2
    count = "over 100" if needed > 100 else f"about {max(needed, len(values) + 1)}"
    return f"not tested: too wide an interval; needs {count} models"


def interval(values):
    if len(values) < 2:
        return ""
    mean, half = np.mean(values), t_half_width(np.array(values))
    digits = 1 if abs(mean) > 2 else 2 if max(abs(mean), half) >= 0.05 else 3
    return f"{mean:z.{digits}f} [{mean - half:z.{digits}f}, {mean + half:z.{digits}f}]"


def table(columns, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def measured(claim):
    """The claim's measure on each competent model, and its control's."""
    able = [run for run in runs(claim.study) if claim.competent(run)]
    return list(map(claim.value, able)), list(map(claim.control, able)) if claim.control else []


def controlled(claim, values, controls):
    """A rule that the control passes as well does not test the claim."""
    found = outcome(claim, values)
    return CONTROL_TOO if found == outcome(claim, controls) == REPRODUCES else found


def outcomes(paper):
    rows = []
    for number, claim in enumerate(CLAIMS, 1):
        if claim.paper == paper:
            values, controls = measured(claim)
            found = controlled(claim, values, controls)
            found += f", after a change: {claim.changed}" if claim.changed else ""
            control = f"{claim.control_text}: {interval(controls)}" if controls else ""
            models = f"{len(values)} of {len(runs(claim.study))}"
            rows.append(
                [
                    f"{number}. {claim.text}",
                    found,
                    interval(values),
                    control,
                    claim.published,
                    models,
                ]
            )
    return table(["Claim", "Outcome", "Ours", "Control", "Published", "Models"], rows)


def summary(paper):
    """The outcomes alone, for the manual. A dagger marks a trial that was changed."""
    rows = []
    for claim in CLAIMS:
        if claim.paper == paper:
            found = controlled(claim, *measured(claim)).partition(":")[0]
            rows.append([claim.text, found + " †" * bool(claim.changed)])
    return table(["Claim", "Outcome"], rows)


def tally():
    found = [(controlled(claim, *measured(claim)), bool(claim.changed)) for claim in CLAIMS]
    counts = Counter(outcome for outcome, _ in found)
    untested = len(found) - sum(counts[kind] for kind in (REPRODUCES, CONTROL_TOO, DOES_NOT))
    return (
        f"Of {len(found)} claims, {counts[REPRODUCES]} reproduce on our small models, "
        f"{found.count((REPRODUCES, True))} of them only after a change to the trial. For "
        f"{counts[CONTROL_TOO]} more, our control passes the same rule. {counts[DOES_NOT]} do not "
        f"reproduce, and {untested} are not tested.\n"
    )


def rules():
    rows = []
    for number, claim in enumerate(CLAIMS, 1):
        past, short = ("above", "below") if claim.above else ("below", "above")
        bounds = f"{past} {claim.bound:g}", f"{short} {claim.smallest:g}"
        rows.append([str(number), claim.measure, *bounds, claim.competence])
    return table(["Claim", "Measure", "Holds if", "Fails if", "A model must reach"], rows)


def ours(study):
    every = runs(study)
    rows = [[text, interval([value(run) for run in every])] for text, value in OURS[study].items()]
    return table([f"Over all {len(every)} seeds", "Mean, with 95% interval"], rows)


def learners():
    names = ("ANIL", "MAML", "Linear", "Nonlinear")
    scores = {"hyperteacher": "accuracy", "grid-preferences": "loss", "grid-goals": "accuracy"}
    rows = [
        [f"`{study}`: {score}", part]
        + [interval([run[name + suffix] for run in runs(study)]) for name in names]
        for study, score in scores.items()
        for part, suffix in (("unseen", ""), ("seen", ", seen"))
    ]
    return table(["Study", "Combinations", *names], rows)


def _means(every, *keys):
    return [f"{np.mean([run[key] for run in every]):.2f}" for key in keys]


def erasures():
    """Generalization under each erasure, and in brackets under a random one of the same rank."""
    every, models = runs("syntax"), ("whole", "subnetwork")
    rows = [["nothing", *_means(every, *models)]]
    for scope in ("broad", "narrow", "dobjmod", "mod"):
        cells = (_means(every, f"{m} {scope} erased", f"{m} {scope} random") for m in models)
        rows.append([f"`{scope}`", *("{} ({})".format(*cell) for cell in cells)])
    return table(["Erased", "Whole model", "Subnetwork"], rows)


def checkpoints():
    curves = {"whole": "Whole model: generalization", "test": "Subnetwork: test"}
    curves |= {"subnetwork": "Subnetwork: generalization", "narrow": "After a narrow erasure"}
    rows = [
        [text, *_means(runs("syntax"), *(f"{index}: {key}" for index in range(5)))]
        for key, text in curves.items()
    ]
    return table(["Share of the training", "1/16", "1/8", "1/4", "1/2", "All"], rows)


def _plus_minus(values):
    """One model shows no spread, so it gets no interval."""
    half = f" ± {t_half_width(np.array(values)):.2f}" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{half}"


def experiments():
    columns = {"whole test": "Test", "whole": "Generalization", "subnetwork": "By the subnetwork"}
    columns |= {f"subnetwork {scope} erased": f"After `{scope}`" for scope in ("broad", "narrow")}
    columns |= {"narrow: no PP": "Test with no PP, after `narrow`"}
    every, rows = all_runs("syntax"), []
    for name in sorted({run["experiment"] for run in every}, reverse=True):
        own = [run for run in every if run["experiment"] == name]
        cells = (_plus_minus([run[key] for run in own]) for key in columns)
        rows.append([name, str(len(own)), *cells])
    return table(["Experiment", "Models", *columns.values()], rows)


def abilities(model):
    """A matrix of shared units, and one of damage. Cells are means over the seeds."""
    own = [run for run in runs("abilities") if run["model"] == model]

    def values(key):
        return [run[key] for run in own if key in run]

    def mean(key):
        return np.mean(values(key))

    named = [key.partition(":")[0] for key in own[0] if key.endswith(": accuracy")]
    names = [name for name in named if all(f"{name}, {name}: damage" in run for run in own)]

    def shared(a, b):
        pair = ", ".join(sorted([a, b]))
        return f"{mean(f'{pair}: heads'):.2f} / {mean(f'{pair}: neurons'):.2f}"

    def damage(a, b):
        losses, control = values(f"{a}, {b}: damage"), mean(f"{a}, {b}: random")
        text = f"{np.mean(losses):z.2f}"
        text = f"{min(losses):z.2f} to {max(losses):z.2f}" if np.ptp(losses) > 0.2 else text
        text = f"**{text}**" if min(losses) - max(control, 0) >= 0.2 else text
        return f"{text} ({control:.2f})" if abs(control) >= 0.1 else text

    def most(suffix):
        return max(abs(mean(key)) for key in own[0] if key.endswith(suffix))

    left_out = ", ".join(
        f"{n} ({min(values(f'{n}: accuracy')):.2f})" for n in named if n not in names
    )
    overlaps = [
        [a, *(shared(a, b) if j <= i else "" for j, b in enumerate(names))]
        for i, a in enumerate(names)
    ]
    return "\n".join(
        [
            f"Left out, with their lowest accuracies: {left_out}.\n" if left_out else "",
            table(["Shared heads / neurons", *names], overlaps),
            f"By chance, up to {most('heads by chance'):.2f} / {most('neurons by chance'):.2f}.\n",
            table(["Removed", *names], [[a, *(damage(a, b) for b in names)] for a in names]),
        ]
    ).lstrip()


def seconds():
    rows = [
        [f"`{study}`", f"{np.median([run['seconds'] for run in runs(study)]) / 60:.1f}"]
        for study in FIGURES
        if runs(study)
    ]
    return table(["Study", "Minutes for a seed"], rows)


_WRITERS = {
    writer.__name__: writer
    for writer in (
        outcomes,
        summary,
        tally,
        rules,
        ours,
        learners,
        erasures,
        checkpoints,
        experiments,
        abilities,
        seconds,
    )
}


def rewritten(page):
    """A page's text, with each marked block written anew."""

    def block(found):
        name, *arguments = found[2].split(": ")
        return f"{found[1]}\n{_WRITERS[name](*arguments)}\n{found[3]}"

    return _BLOCK.sub(block, page.read_text("utf-8"))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    for page in PAGES:
        page.write_text(rewritten(page), "utf-8")

"""The few figures that are kept of each study's results.json."""

from statistics import fmean

_GUESSING = 0.25


def teacher_student(results):
    found = {}
    for run in results["runs"]:
        name = f"{run['codes']} {run['support']}" + " penalized" * (run["method"] == "penalty")
        found |= {f"{name} loss": run["ood_loss"], f"{name} fit": run["fit_error"]}
        found |= {f"{name} alignment": run["alignment"]}
    return found


def sprites(results):
    found = {}
    for run in results["runs"]:
        name = run["support"] if run["model"] == "compositional" else run["model"]
        found |= {f"{name} own": run["r2_id"], f"{name} all": run["r2_all"]}
    return found


def _subroutines(rows):
    """Differences are Lepori et al.'s: a score below guessing counts as guessing."""
    found = {"intact": min(row["intact"]["target"] for row in rows)}
    found["alone"] = min(row["subnetwork"]["target"] for row in rows)
    for state in ("subnetwork", "ablated", "random ablation"):
        found[state] = fmean(
            max(row[state]["target"], _GUESSING) - max(row[state]["other"], _GUESSING)
            for row in rows
        )
    return found


def language(results):
    found = {}
    for test in results["tests"]:
        arm = "pretrained" if test["pretrained"] else "random" if test["trained"] else "untrained"
        found |= {f"{arm} {key}": value for key, value in _subroutines(test["subroutines"]).items()}
    return found


def shapes(results):
    """Over the subroutines that the model has learned, and whose mask does its part alone."""
    rows = [
        row
        for test in results["tests"]
        if _subroutines(test["subroutines"])["intact"] >= 0.9
        for row in test["subroutines"]
        if row["subnetwork"]["target"] >= 0.85
    ]
    return {"subroutines": len(rows)} | (_subroutines(rows) if rows else {})


def syntax(results):
    """Erasures are means over the two kinds of label: dependencies and phrases."""
    (experiment,) = results["experiments"]
    (run,) = experiment["seeds"]
    steps = sorted({row["step"] for row in run["scores"]})

    def score(model, split, condition="intact", scope="", step=steps[-1]):
        keys, wanted = ("model", "split", "condition", "step"), (model, split, condition, step)
        rows = [row for row in run["scores"] if tuple(map(row.get, keys)) == wanted]
        return fmean(row["score"] for row in rows if (row["feature"] or "").startswith(scope))

    name = "{task}, {pattern}".format(**experiment) + ", hints" * experiment["hints"]
    found = {"experiment": name + ", our grammar" * (results["data"] == "our own grammar")}
    for model in ("whole", "subnetwork"):
        found[f"{model} test"] = score(model, "test")
        found[model] = score(model, "generalization")
        for scope in ("broad", "narrow", "dobjmod", "mod"):
            for condition in ("erased", "random"):
                found[f"{model} {scope} {condition}"] = score(
                    model, "generalization", condition, scope
                )
    found |= {f"test broad {c}": score("whole", "test", c, "broad") for c in ("erased", "random")}
    found |= {"test narrow erased": score("whole", "test", "erased", "narrow")}
    for index, step in enumerate(steps):
        found[f"{index}: whole"] = score("whole", "generalization", step=step)
        found[f"{index}: test"] = score("subnetwork", "test", step=step)
        found[f"{index}: subnetwork"] = score("subnetwork", "generalization", step=step)
        found[f"{index}: narrow"] = score("subnetwork", "generalization", "erased", "narrow", step)
    for scope in ("no erasure", "narrow", "dobjmod"):
        rows = [row for row in run["specificity"] if row["condition"].startswith(scope)]
        found |= {f"{scope}: {kind}": fmean(row[kind] for row in rows) for kind in ("no PP", "PP")}
    checks = [row for row in run["checks"] if row["step"] == steps[-1]]
    found["verified"] = fmean(row["verified"] for row in checks)
    words = {row["condition"]: row["accuracy"] for row in run["word_control"]}
    found["words"] = words.pop("no erasure")
    found["words erased"] = min(v for k, v in words.items() if k != "commonest word")
    return found | run["masks"]


def neurons(record):
    first, *_, last = record["by_length"]
    found = {key: record[key] for key in record if key.endswith("correlation") and key[0] != "a"}
    found["correlation at a fixed rate"] = record["correlation_with_firing_rate_fixed"]["iou"]
    found["gain"] = last["iou"] - first["iou"]
    found["shuffled gain"] = last["shuffled_iou"] - first["shuffled_iou"]
    found["held-out gain"] = last["held_out_iou"] - first["held_out_iou"]
    leads = [paste["success"] - paste["random_paste"] for paste in record["pastes"]]
    return found | {"accuracy": record["accuracy"], "pastes": fmean(leads or [0])}


def learners(results):
    """The hypernetwork is the one that does better on the training combinations."""
    rows = {(row["learner"], row["tested_on"]): row for row in results["runs"]}
    seen = {name: row for (name, tested), row in rows.items() if tested == "seen"}
    key, best = ("accuracy", max) if "accuracy" in seen["ANIL"] else ("loss", min)
    found = {name: rows[name, "unseen"][key] for name in seen}
    chosen = best(("Linear", "Nonlinear"), key=lambda name: seen[name][key])
    found |= {"hypernetwork": found[chosen], "baseline": best(found["ANIL"], found["MAML"])}
    found |= {f"{name}, seen": row[key] for name, row in seen.items()}
    baseline = best(("ANIL", "MAML"), key=found.__getitem__)
    found |= {"hypernetwork, seen": seen[chosen][key], "baseline, seen": seen[baseline][key]}
    learned = seen[chosen].keys() & {"accuracy", "episodes", "optimal"}
    return found | {f"seen {name}": seen[chosen][name] for name in sorted(learned)}


def fuzzy_logic(results):
    """As in the paper, the code is that of all layers."""
    (run,) = results["fuzzy_logic"]
    trained, untrained = (run[key][-1] for key in ("attention", "untrained_attention"))
    found = {
        "code": trained["r2"],
        "shuffled": trained["shuffled_r2"],
        "untrained": untrained["r2"],
    }
    return found | {"seen": run["seen_r2"], "unseen": run["unseen_r2"]}


def abilities(results):
    found = {f"{row['ability']}: accuracy": row["accuracy"] for row in results["abilities"]}
    for row in results["overlap"]:
        if row["first"] <= row["second"]:
            name = f"{row['first']}, {row['second']}: {row['kind']}s"
            found |= {name: row["shared"], f"{name} by chance": row["chance"]}
    for row in results["damage"]:
        name = f"{row['removed']}, {row['tested_on']}"
        found |= {
            f"{name}: damage": row["damage"],
            f"{name}: random": row["intact"] - row["random"],
        }
    return found


FIGURES = {
    "teacher-student": teacher_student,
    "sprites": sprites,
    "subroutines-language": language,
    "subroutines-vision": shapes,
    "syntax": syntax,
    "neurons-nli": lambda results: neurons(results["lstm"]),
    "neurons-vision": neurons,
    **dict.fromkeys(("hyperteacher", "grid-preferences", "grid-goals"), learners),
    "in-context": fuzzy_logic,
    "abilities": abilities,
    "ioi": lambda results: results["figures"],
}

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


def language(results):
    """Differences are Lepori et al.'s: a score below guessing counts as guessing."""
    found = {}
    for test in results["tests"]:
        arm = "pretrained" if test["pretrained"] else "random" if test["trained"] else "untrained"
        rows = test["subroutines"]
        found[f"{arm} intact"] = min(row["intact"]["target"] for row in rows)
        found[f"{arm} alone"] = min(row["subnetwork"]["target"] for row in rows)
        for state in ("subnetwork", "ablated", "random ablation"):
            found[f"{arm} {state}"] = fmean(
                max(row[state]["target"], _GUESSING) - max(row[state]["other"], _GUESSING)
                for row in rows
            )
    return found


def nli(results):
    lstm = results["lstm"]
    first, *_, last = lstm["by_length"]
    found = {key: lstm[key] for key in lstm if key.endswith("correlation") and key[0] != "a"}
    found["correlation at a fixed rate"] = lstm["correlation_with_firing_rate_fixed"]["iou"]
    found["gain"] = last["iou"] - first["iou"]
    found["shuffled gain"] = last["shuffled_iou"] - first["shuffled_iou"]
    found["held-out gain"] = last["held_out_iou"] - first["held_out_iou"]
    leads = [paste["success"] - paste["random_paste"] for paste in lstm["pastes"]]
    return found | {"accuracy": lstm["accuracy"], "pastes": fmean(leads or [0])}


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
    "neurons-nli": nli,
    "abilities": abilities,
    "ioi": lambda results: results["figures"],
}

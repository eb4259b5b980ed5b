"""Recovering modules and checking support, against their targets. Run: make bench."""

import statistics

import numpy as np
import torch
from measure import DEVICE, table, timed

import compolens as cl
from compolens.studies.teacher_student.run import PRESETS, Trial
from compolens.tasks import teachers
from compolens.tasks.teachers import TASK_SETS

COLUMNS = ("modules", "fit_error", "alignment", "ood_loss", "seconds")


def recovery(codes):
    rows, medians = [], []
    for support in ("connected", "disconnected"):
        trials = [Trial(codes, support, TASK_SETS[codes, support][0], seed) for seed in range(5)]
        runs = [trial.run(PRESETS["quick"], DEVICE) for trial in trials]
        rows += [(support, *(run[column] for column in COLUMNS)) for run in runs]
        medians.append(statistics.median(run["ood_loss"] for run in runs))
    table(f"Recovering modules from {codes} codes, on five seeds", ("support", *COLUMNS), rows)
    print("\nTargets when connected: alignment 0.99, ood_loss 1e-5, and 10 seconds.")
    print(f"Median loss, disconnected to connected: {medians[1] / medians[0]:,.0f} (target: 100).")


def one_output(seed):
    """The theorem's own setting, on a ring. The search was tuned on seeds below 300."""
    teacher, generator = (
        teachers.Teacher.random(seed, outputs=1),
        torch.Generator().manual_seed(seed),
    )
    ring = teachers.masks_of(TASK_SETS["continuous", "connected"][0])
    codes = teachers.continuous_codes(ring.repeat(8, 1), generator)
    x, y = (part.to(DEVICE) for part in teacher.examples(codes, 512, generator))
    tasks = list(zip(x, y, strict=True))
    seconds, found = timed(lambda: cl.recover_modules(tasks, seed=seed, progress=False))
    alignment = cl.module_alignment(found, true_modules=teacher.modules, true_codes=codes)
    return seed, found.n_modules, len(found.readout), found.error, float(alignment), seconds


def support(tasks, modules):
    rng = np.random.default_rng(0)
    codes = np.zeros((tasks, modules))
    np.put_along_axis(codes, rng.integers(modules, size=(tasks, 3)), 1, axis=1)
    return f"{tasks:,}", modules, timed(lambda: cl.check_support(codes))[0]


if __name__ == "__main__":
    recovery("continuous")
    recovery("discrete")
    columns = ("seed", "modules", "hidden", "fit_error", "alignment", "seconds")
    table("A teacher with one output", columns, map(one_output, range(300, 310)))
    print("\nTarget: 6 modules and an alignment of 0.99 within a minute, on 9 seeds of 10.")
    sizes = ((100_000, 32), (1_000_000, 32), (100_000, 256))
    table("check_support", ("Tasks", "Modules", "Seconds"), (support(*size) for size in sizes))

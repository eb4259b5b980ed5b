"""Recovering modules and checking support, against their targets. Run: make bench."""

import statistics
import time

import numpy as np
import torch

import compolens as cl
from compolens.studies.teacher_student import PRESETS, Trial
from compolens.tasks.teachers import TASK_SETS


def recovery(codes):
    medians = []
    for support in ("connected", "disconnected"):
        trials = [Trial(codes, support, TASK_SETS[codes, support][0], seed) for seed in range(5)]
        runs = [trial.run(PRESETS["quick"], torch.device("cpu")) for trial in trials]
        print(f"\n{codes}, {support}")
        for column in ("modules", "fit_error", "alignment", "ood_loss", "seconds"):
            print(f"  {column:10}", *(f"{run[column]:10.4g}" for run in runs))
        medians.append(statistics.median(run["ood_loss"] for run in runs))
    print(f"Median loss, disconnected to connected: {medians[1] / medians[0]:,.0f} (target: 100)")


def support(tasks, modules):
    rng = np.random.default_rng(0)
    codes = np.zeros((tasks, modules))
    np.put_along_axis(codes, rng.integers(modules, size=(tasks, 3)), 1, axis=1)
    start = time.perf_counter()
    report = cl.check_support(codes)
    print(f"{tasks:,} tasks, {modules} modules: {time.perf_counter() - start:.2f} s, {report!r}")


if __name__ == "__main__":
    print("Targets when connected: alignment 0.99, ood_loss 1e-5, and 10 seconds, on every seed.")
    recovery("continuous")
    recovery("discrete")
    print()
    for size in ((100_000, 32), (1_000_000, 32), (100_000, 256)):
        support(*size)

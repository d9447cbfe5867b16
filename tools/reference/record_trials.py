"""Draws the gate trials and records their outcomes on the mock GPU. Jobs that trials.json holds already are kept.

Usage: tools/mockcuda/run PYTHON -m tools.reference.record_trials

A job is one of our own cases at a drawn batch size and on a drawn kind of card. Its need is the least capacity on which
it survives, to within 1%. Each trial draws a capacity within 15% of that.
"""

import math
import random
from dataclasses import replace
from functools import partial
from typing import Any

from tools.mockcuda.forks import in_fork
from tools.reference.real.case import CASES, UNLIMITED_MIB, Case, case_named
from tools.reference.real.trial import run_here
from tools.reference.trials import PATH
from tools.zoo import answers
from tools.zoo.preload import preload

JOBS_FOR_EACH_CASE = {"core": 1, "speech": 1, "epoch": 3, "gate": 1}
TRIALS_FOR_EACH_JOB = 5
CARDS = ("a100-40gb", "rtx-3090", "l4", "h100")
OVERHEAD_MIB = 300


def run_with_allocator(case: Case, capacity_mib: int) -> dict[str, Any]:
    """One process serves every job, so the allocator's settings cannot come from the environment."""
    import torch

    torch._C._accelerator_setAllocatorSettings(case.section("gpu").get("allocator", ""))
    return run_here(case, capacity_mib)


def measure(case: Case, capacity_mib: int) -> dict[str, Any]:
    return in_fork(partial(run_with_allocator, case, capacity_mib), quiet=True)


def need_mib(case: Case) -> int:
    unlimited = measure(case, UNLIMITED_MIB)
    low = high = unlimited["peak_allocated_bytes"] // 2**20 + OVERHEAD_MIB
    while measure(case, high := math.ceil(high * 1.08))["failure"]:
        low = high
    while high > 1.01 * low:
        middle = (low + high) // 2
        low, high = (middle, high) if measure(case, middle)["failure"] else (low, middle)
    return high


def record_job(name: str, base: str) -> dict[str, Any]:
    draw, case = random.Random(name), Case.load(case_named(base))
    size = max(round(case.config["batch_size"] * draw.uniform(0.8, 1.6)), 2)
    gpu = {"name": draw.choice(CARDS), "overhead": f"{OVERHEAD_MIB}MiB", "margin": 0.05}
    case = replace(case, config={**case.config, "batch_size": size, "gpu": {**case.config["gpu"], **gpu}})
    need, trials = need_mib(case), []
    for _ in range(TRIALS_FOR_EACH_JOB):
        capacity = round(need * draw.uniform(0.85, 1.15))
        survives = not measure(case, capacity)["failure"]
        trials.append((capacity, survives, survives and not measure(case, int(0.9 * capacity))["failure"]))
    overrides = {"batch_size": size, **{f"gpu.{key}": value for key, value in gpu.items()}}
    return {"case": base, "overrides": overrides, "need_mib": need, "trials": trials}


def main() -> None:
    Case({"gpu": {"name": CARDS[0]}}, CASES).set_up_mock()
    preload("tools.reference.real.loop", "peft", "transformers.trainer_pt_utils")
    for path in sorted(CASES.glob("*/*-own-*.yaml")):
        for number in range(1, JOBS_FOR_EACH_CASE.get(path.stem.partition("-")[0], 0) + 1):
            if (name := f"{path.stem}/{number}") not in answers.load(PATH):
                job = record_job(name, path.stem)
                answers.save({**answers.load(PATH), name: job}, PATH)
                print(name, job["need_mib"], job["trials"], flush=True)


if __name__ == "__main__":
    main()

"""A first check of a script, beside really running it on the mock GPU."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import JOBS, Bench, Row, summary
from benchmarks.processes import Usage, measure, on_mock

SCRIPTS = {"A plain loop": "plain.py", "Trainer": "trainer.py", "Lightning": "with_lightning.py"}
MANY_SAMPLES, BATCH_SIZE, LEAST_GAIN = 100_000, 8, 20


def config_for(bench: Bench, script: Path, *flags: str, **keys: object) -> Path:
    config = bench.folder / f"{script.stem}.yaml"
    config.write_text(json.dumps({"command": [sys.executable, str(script), *flags], "gpu": "a100-40gb", **keys}))
    return config


def first_steps(bench: Bench) -> list[Row]:
    rows = []
    for label, name in SCRIPTS.items():
        script = JOBS / "scripts" / name
        five_steps = partial(measure, on_mock(script, "--steps", "5"))
        real, ours = bench.medians(five_steps, partial(bench.oomcheck, config_for(bench, script)))
        ratio = ours.wall / real.wall
        rows += [
            Row.of(f"{label}: five steps on the mock GPU", real),
            Row.of(
                f"{label}: first check", ours, f"{ratio:.2f} times as long; {summary(ours)}", "at most 2", ratio <= 2
            ),
        ]
    return rows


def again(bench: Bench) -> list[Row]:
    """A check that takes under a third of the first cannot have imported torch and run the script."""
    config, cache = config_for(bench, JOBS / "scripts" / "trainer.py"), bench.new_cache()
    first = bench.oomcheck(config, cache=cache)
    changes = {"again": (), "on an A100 80GB": ("--gpu", "a100-80gb")}
    usages = bench.medians(*(partial(bench.oomcheck, config, *flags, cache=cache) for flags in changes.values()))
    return [
        Row.of(f"Trainer: checked {change}", usage, summary(usage), "no new trace", usage.wall < first.wall / 3)
        for change, usage in zip(changes, usages, strict=True)
    ]


def cure(bench: Bench) -> list[Row]:
    """The Trainer script at a batch size that overflows, with no `{batch_size}` in its command."""
    config = config_for(bench, JOBS / "scripts" / "trainer.py", "--batch-size", "128")
    verdict, whole = bench.medians(
        partial(bench.oomcheck, config, "--no-search", "--no-remedies"), partial(bench.oomcheck, config)
    )
    ratio, remedies = whole.wall / verdict.wall, len(json.loads(whole.output)["remedies"])
    found = f"{ratio:.2f} times as long; {summary(whole)}; {remedies} remedies"
    return [
        Row.of("Trainer that overflows: the verdict alone", verdict),
        Row.of("With the safe batch and all cures", whole, found, "at most 2.5", ratio <= 2.5),
    ]


def whole_epoch(bench: Bench) -> list[Row]:
    """The real run is stopped once it has taken long enough to settle the comparison."""
    script, flags = JOBS / "scripts" / "trainer.py", ("--samples", str(MANY_SAMPLES))
    ours = bench.oomcheck(config_for(bench, script, *flags))
    real: Usage = measure(on_mock(script, *flags, "--seconds", str(LEAST_GAIN * ours.wall)))
    done, ratio = int(real.output.split()[-1]), real.wall / ours.wall
    label, steps = f"Trainer with {MANY_SAMPLES:,} samples", f"{done:,} of {MANY_SAMPLES // BATCH_SIZE:,} steps"
    return [
        Row.of(f"{label}: {steps} on the mock GPU", real),
        Row.of(f"{label}: first check of all", ours, f"{ratio:.1f} times as fast", "at least 20", ratio >= LEAST_GAIN),
    ]


def compiled(bench: Bench) -> list[Row]:
    script = JOBS / "scripts" / "compiled.py"
    start = (
        f"import runpy, tools.mockcuda.launches as mock; mock.install(); runpy.run_path({str(script)!r}); print('ran')"
    )
    config = config_for(bench, script, "--batch-size", "{batch_size}", batch_size=BATCH_SIZE)
    checks = {"the verdict": ("--no-search",), "with the search": ()}
    runs = (partial(bench.oomcheck, config, *flags) for flags in checks.values())
    real, *usages = bench.medians(partial(measure, on_mock("-c", start, "--one-step")), *runs)
    rows = [Row.of("Compiled GPT-2: one step on the mock GPU", real)]
    for label, usage in zip(checks, usages, strict=True):
        ratio = usage.wall / real.wall
        rows.append(
            Row.of(
                f"Compiled GPT-2: {label}", usage, f"{ratio:.2f} times as long; {summary(usage)}", "under 3", ratio < 3
            )
        )
    return rows


def verdict_of(bench: Bench, name: str, *flags: str, cache: Path | None = None, **keys: object) -> Usage:
    """Checks one of the scripts, with no search."""
    config = config_for(bench, JOBS / "scripts" / name, *flags, **keys)
    return bench.oomcheck(config, "--no-search", "--no-remedies", cache=cache)


class StepCost(NamedTuple):
    real: float
    ours: float
    """In milliseconds, as the mock GPU's is."""
    usage: Usage

    @property
    def ratio(self) -> float:
        return self.ours / self.real


def cost_of_a_step(bench: Bench, name: str, real_steps: int, our_steps: int, *flags: str) -> StepCost:
    """The difference between a run of five steps and one of so many, on the mock GPU and under oomcheck."""
    real = (partial(measure, on_mock(JOBS / "scripts" / name, "--steps", str(steps))) for steps in (5, real_steps))
    ours = (partial(verdict_of, bench, name, "--steps", str(steps), *flags) for steps in (5, our_steps))
    few_real, more_real, few, more = bench.medians(*real, *ours)
    seconds = (more_real.wall - few_real.wall) / (real_steps - 5), (more.wall - few.wall) / (our_steps - 5)
    return StepCost(1000 * seconds[0], 1000 * seconds[1], more)

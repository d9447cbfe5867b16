"""A first check of a script, beside really running it on the mock GPU."""

import json
import sys
from functools import partial
from pathlib import Path

from benchmarks.bench import JOBS, Bench, Row, summary
from benchmarks.processes import Usage, measure, on_mock

SCRIPTS = {"A plain loop": "plain.py", "Trainer": "trainer.py", "Lightning": "with_lightning.py"}
MANY_SAMPLES, BATCH_SIZE, LEAST_GAIN = 100_000, 8, 20


def _config(bench: Bench, script: Path, *flags: str) -> Path:
    config = bench.folder / f"{script.stem}.yaml"
    config.write_text(json.dumps({"command": [sys.executable, str(script), *flags], "gpu": "a100-40gb"}))
    return config


def first_steps(bench: Bench) -> list[Row]:
    rows = []
    for label, name in SCRIPTS.items():
        script = JOBS / "scripts" / name
        five_steps = partial(measure, on_mock(script, "--steps", "5"))
        real, ours = bench.medians(five_steps, partial(bench.oomcheck, _config(bench, script)))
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
    config, cache = _config(bench, JOBS / "scripts" / "trainer.py"), bench.new_cache()
    first = bench.oomcheck(config, cache=cache)
    changes = {"again": (), "on an A100 80GB": ("--gpu", "a100-80gb")}
    usages = bench.medians(*(partial(bench.oomcheck, config, *flags, cache=cache) for flags in changes.values()))
    return [
        Row.of(f"Trainer: checked {change}", usage, summary(usage), "no new trace", usage.wall < first.wall / 3)
        for change, usage in zip(changes, usages, strict=True)
    ]


def whole_epoch(bench: Bench) -> list[Row]:
    """The real run is stopped once it has taken long enough to settle the comparison."""
    script, flags = JOBS / "scripts" / "trainer.py", ("--samples", str(MANY_SAMPLES))
    ours = bench.oomcheck(_config(bench, script, *flags))
    real: Usage = measure(on_mock(script, *flags, "--seconds", str(LEAST_GAIN * ours.wall)))
    done, ratio = int(real.output.split()[-1]), real.wall / ours.wall
    label, steps = f"Trainer with {MANY_SAMPLES:,} samples", f"{done:,} of {MANY_SAMPLES // BATCH_SIZE:,} steps"
    return [
        Row.of(f"{label}: {steps} on the mock GPU", real),
        Row.of(f"{label}: first check of all", ours, f"{ratio:.1f} times as fast", "at least 20", ratio >= LEAST_GAIN),
    ]

"""Times whole checks of a speech encoder over a hundred thousand and a million samples, with the trace cached.

Usage: python benchmarks/million_samples.py [--sampler NAME] [--gpu NAME] [--batch-size N]
Exits 1 if a million samples take over 60 s or 1 GiB, or over eleven times as long as a tenth of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MODELS = Path(__file__).resolve().parent.parent / "tools" / "reference" / "models.py"
COUNTS = (100_000, 1_000_000)
MOST_SECONDS, MOST_BYTES, MOST_RATIO = 60, 2**30, 11


class Measured(NamedTuple):
    seconds: float
    processor_seconds: float
    bytes: int
    report: dict[str, Any]


def write_job(folder: Path, count: int, options: argparse.Namespace) -> Path:
    durations = np.clip(np.random.default_rng(0).lognormal(2, 0.6, count), 1, 35)
    with (folder / f"{count}.csv").open("w") as file:
        file.write("id,duration\n")
        file.writelines(f"clip-{index},{duration:.3f}\n" for index, duration in enumerate(durations))
    config = {
        "model": {"factory": f"{MODELS}:SpeechEncoder"},
        "batch_size": options.batch_size,
        "dims": {"frames": {"column": "duration", "scale": 100}, "tokens": {"column": "duration", "scale": 4}},
        "data": {"file": f"{count}.csv", "sampler": options.sampler},
        "inputs": {"features": {"shape": ["batch", 80, "frames"]}},
        "targets": {"labels": {"shape": ["batch", "tokens"], "dtype": "int64"}},
        "loss": "ctc",
        "training": {"precision": "bf16-mixed"},
        "gpu": options.gpu,
    }
    path = folder / f"{count}.yaml"
    path.write_text(json.dumps(config))
    return path


def measure(config: Path) -> Measured:
    command = [sys.executable, "-m", "oomcheck", "run", str(config), "--format", "json"]
    environment = {**os.environ, "OOMCHECK_CACHE_DIR": str(config.parent / "cache")}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        _, _, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=output).pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        report = json.load(output)
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit, report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sampler", default="shuffled")
    parser.add_argument("--gpu", default="a100-80gb")
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        measure(write_job(Path(name), 1000, options))
        runs = [measure(write_job(Path(name), count, options)) for count in COUNTS]
    for count, (seconds, processor, size, report) in zip(COUNTS, runs, strict=True):
        print(
            f"{count:>9,} samples: {seconds:5.1f} s ({processor:.1f} s of processor time), {size / 2**20:4.0f} MiB, "
            f"{report['verdict']}, {report['run']['replayed_steps']:,} of {report['run']['steps']:,} steps replayed, "
            f"largest safe batch {report['max_safe_batch_size']}"
        )
    ratio = runs[1].seconds / runs[0].seconds
    print(f"Ten times the samples took {ratio:.1f} times as long.")
    return int(runs[1].seconds > MOST_SECONDS or runs[1].bytes > MOST_BYTES or ratio > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())

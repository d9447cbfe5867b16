"""Times the reading of a synthetic million-row manifest, in a process of its own for each format.

python benchmarks/read_manifest.py [--rows N] [FORMAT ...]

Exits 1 if a million rows take over 10 s or 500 MiB.
"""

import argparse
import gzip
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

MOST_SECONDS, MOST_MIB = 10, 500
TEXT = "THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG WHILE THE CAT SLEEPS BY THE DOOR"
NEMO = '{{"audio_filepath": "/corpus/train/{id}.flac", "duration": {seconds}, "text": "' + TEXT + '"}}'
CUT = (
    '{{"id": "{id}", "start": 0, "duration": {seconds}, "channel": 0, "supervisions": [{{"id": "{id}", '
    '"duration": {seconds}, "text": "' + TEXT + '"}}], "type": "MonoCut"}}'
)
FORMATS = {
    # name: file, start, row, separator, end
    "csv": ("train.csv", "id,duration,text\n", "{id},{seconds}," + TEXT, "\n", "\n"),
    "quoted-csv": ("quoted.csv", "id;duration\n", '"{id}";"{comma}"', "\n", "\n"),
    "kaldi": ("utt2dur", "", "{id} {seconds}", "\n", "\n"),
    "fairseq": ("train.tsv", "/corpus/train\n", "{id}.flac\t{samples}", "\n", "\n"),
    "nemo": ("manifest.json", "", NEMO, "\n", "\n"),
    "lhotse": ("cuts.jsonl.gz", "", CUT, "\n", "\n"),
    "json": ("array.json", "[", NEMO, ",\n", "]"),
}
READ = """
import sys
from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples, make_batches, worst_possible
data = DataSettings(file=sys.argv[1], sample_rate=16000)
samples = load_samples({"frames": DimSettings(column="duration", scale=100)}, data)
assert len(samples) == int(sys.argv[2])
make_batches(samples, data, 32), worst_possible(samples, data, 32)
"""


def write_manifest(folder: Path, name: str, rows: int) -> Path:
    file_name, start, row, separator, end = FORMATS[name]
    path, rng = folder / file_name, random.Random(0)
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        for index in range(rows):
            seconds = str(round(rng.uniform(1, 30), 2))
            comma, samples = seconds.replace(".", ","), round(float(seconds) * 16000)
            line = row.format(id=f"utt-{index:09}", seconds=seconds, comma=comma, samples=samples)
            file.write((separator if index else start) + line)
        file.write(end)
    return path


def measure(path: Path, rows: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of a process that reads the file and forms a shuffled epoch."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", READ, str(path), str(rows)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Reading {path.name} failed.")
    mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, mib


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    if unknown := set(options.formats) - set(FORMATS):
        parser.error(f"there is no format {unknown.pop()}")
    table = []
    for name in options.formats or FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            path = write_manifest(Path(folder), name, options.rows)
            table.append((name, path.stat().st_size / 2**20, *measure(path, options.rows)))
    print(tabulate(table, ["format", "file MiB", "wall s", "CPU s", "peak MiB"], floatfmt=".1f"))
    missed = any(wall > MOST_SECONDS or mib > MOST_MIB for _, _, wall, _, mib in table)
    return int(missed and options.rows <= 1_000_000)


if __name__ == "__main__":
    sys.exit(main())

"""What a script's check costs as its run, or its corpus, gets longer."""

import itertools
import os
import random
import wave
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Row, summary
from benchmarks.scripts import cost_of_a_step, verdict_of

_STEPS = 505
_HOLLOW = {"GPT-2 under the Trainer": ("trainer.py", 1 / 6), "ResNet-50 in a plain loop": ("pictures.py", 1 / 10)}
_RATE = 16000


def hollow_steps(bench: Bench) -> list[Row]:
    rows = []
    for label, (name, most) in _HOLLOW.items():
        cost = cost_of_a_step(bench, name, _STEPS, _STEPS)
        result = f"{cost.ours:.1f} ms a step, {cost.ratio:.2f} of the mock GPU's {cost.real:.1f} ms"
        rows.append(Row.of(f"{label}: {_STEPS} steps", cost.usage, result, f"at most {most:.2f}", cost.ratio <= most))
    return rows


def long_run(bench: Bench) -> list[Row]:
    runs = (partial(verdict_of, bench, "warm_up.py", "--steps", str(steps)) for steps in (5, 200_000, 2_000_000))
    few, many, most = bench.medians(*runs)
    time, memory = most.wall / few.wall, most.resident_mib / many.resident_mib
    return [
        Row.of("A length warm-up: 5 steps", few),
        Row.of("200,000 steps", many),
        Row.of(
            "2,000,000 steps",
            most,
            f"{time:.1f} times as long as 5; {memory:.2f} times the memory of 200,000",
            "at most 8; at most 1.5",
            time <= 8 and memory <= 1.5,
        ),
    ]


def _write_clips(folder: Path, count: int) -> str:
    """Synthetic silence of 2 to 16 s, in files with holes. One clip near the end lasts 95 s."""
    folder.mkdir()
    draws = random.Random(0)
    for index in range(count):
        frames = int(_RATE * (95 if index == count * 9 // 10 else draws.uniform(2, 16)))
        with (folder / f"{index:07}.wav").open("wb") as file:
            with wave.open(file, "wb") as header:
                header.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.seek(file.tell() - 4)  # the header ends with the size of the data
            file.write((2 * frames).to_bytes(4, "little"))
            file.truncate(file.tell() + 2 * frames)
    return str(folder)


def million_clips(bench: Bench) -> list[Row]:
    """Links to the same 100,000 files stand for the further ones, which would take 4 GB."""
    large, larger = Path(_write_clips(bench.folder / "100000", 100_000)), bench.folder / "1000000"
    larger.mkdir()
    for copy, clip in itertools.product(range(10), large.iterdir()):
        os.link(clip, larger / f"{copy}{clip.name}")
    many, most = (verdict_of(bench, "speech.py", str(folder), cache=bench.new_cache()) for folder in (large, larger))
    ratio = most.wall / many.wall
    return [Row.of("A million clips", most, f"{ratio:.1f} times 100,000; {summary(most)}", "at most 11", ratio <= 11)]


def corpus(bench: Bench) -> list[Row]:
    small, large = (_write_clips(bench.folder / str(count), count) for count in (200, 100_000))
    cache = bench.new_cache()
    few = verdict_of(bench, "speech.py", small)
    first, second = (verdict_of(bench, "speech.py", large, cache=cache) for _ in range(2))
    ratio, again = first.wall / few.wall, second.wall / first.wall
    return [
        Row.of("A corpus of 200 clips", few, summary(few)),
        Row.of(
            "100,000 clips",
            first,
            f"{ratio:.1f} times as long; {summary(first)}",
            "at most 8; under 1,536 MiB",
            ratio <= 8 and first.resident_mib < 1536,
        ),
        Row.of("100,000 clips, again", second, f"{again:.2f} of the first check", "at most 0.2", again <= 0.2),
    ]

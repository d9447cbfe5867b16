"""One benchmark for each speed target."""

import json
import random
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml

from benchmarks import depth, long_runs, million_samples, read_manifest, scripts
from benchmarks.bench import JOBS, Bench, Row, peak_mib, summary
from benchmarks.processes import ROOT, Usage, measure, on_mock
from tools.reference import lengths
from tools.reference.real.case import CASES, case_named

LIBRISPEECH, LIBRISPEECH_ROWS = "librispeech-train-clean-100.csv", 28_539
PUBLISHED_JOINER_MIB = 18_921.8


def first_run(case: str, most: float, bench: Bench) -> list[Row]:
    config = case_named(case)
    tracker = partial(measure, [sys.executable, "-m", "benchmarks.memtracker", config])
    theirs, ours = bench.medians(tracker, partial(bench.oomcheck, config))
    ratio = ours.wall / theirs.wall
    return [
        Row.of(f"`{case}`: MemTracker", theirs),
        Row.of(f"`{case}`: first run", ours, f"{ratio:.2f} of MemTracker's time", f"at most {most}", ratio <= most),
    ]


def cached(bench: Bench) -> list[Row]:
    config, cache = case_named("core-gpt2-bf16-mixed"), bench.new_cache()
    first = bench.oomcheck(config, cache=cache)
    changes = {"batch size": ("--batch-size", "12"), "capacity": ("--set", "gpu.memory=32GiB")}
    usages = bench.medians(*(partial(bench.oomcheck, config, *flags, cache=cache) for flags in changes.values()))
    return [
        Row.of(
            f"`{config.stem}`: cached, another {change}",
            usage,
            f"{share:.3f} of the first run",
            "under 1 s; at most 0.06",
            usage.wall < 1 and share <= 0.06,
        )
        for change, usage in zip(changes, usages, strict=True)
        if (share := usage.wall / first.wall)
    ]


def _beside(bench: Bench, runs: dict[str, Callable[[], Usage]], most: float) -> list[Row]:
    """The second run may take so many times as long as the first."""
    (base_label, label), (base, usage) = runs, bench.medians(*runs.values())
    ratio = usage.wall / base.wall
    return [Row.of(base_label, base), Row.of(label, usage, f"{ratio:.2f} times as long", f"under {most}", ratio < most)]


def remedies(bench: Bench) -> list[Row]:
    check = partial(bench.oomcheck, JOBS / "no-batch-fits.yaml")
    alone = partial(check, "--no-search", "--no-remedies")
    return _beside(bench, {"`no-batch-fits`: the verdict alone": alone, "With searches and remedies": check}, 2.5)


def loop(bench: Bench) -> list[Row]:
    configs = {"ResNet-50": case_named("core-resnet50-fp32"), "`decoder-loop`": JOBS / "decoder-loop.yaml"}
    return _beside(bench, {f"{name}: first run": partial(bench.oomcheck, each) for name, each in configs.items()}, 3)


def epoch(bench: Bench) -> list[Row]:
    file, source = lengths.folder() / LIBRISPEECH, "LibriSpeech train-clean-100"
    if not file.exists():
        file, source, draw = bench.folder / "made-up.csv", f"{LIBRISPEECH_ROWS:,} synthetic lengths", random.Random(0)
        file.write_text(
            "duration\n" + "".join(f"{draw.triangular(1.4, 24.5, 14):.3f}\n" for _ in range(LIBRISPEECH_ROWS))
        )
    job, config = yaml.safe_load((case_named("epoch-shuffled")).read_text()), bench.folder / "epoch.yaml"
    job["model"]["factory"], job["data"]["file"] = str(CASES / "epoch" / job["model"]["factory"]), str(file)
    config.write_text(json.dumps(job))
    real, ours = measure(on_mock(ROOT / "tools/reference/measure.py", config)), bench.oomcheck(config)
    ratio, label = real.wall / ours.wall, f"`epoch-shuffled` on {source}"
    return [
        Row.of(f"{label}: really run on the mock GPU", real),
        Row.of(f"{label}: first run", ours, f"{ratio:.1f} times as fast", "at least 5", ratio >= 5),
    ]


def million(bench: Bench) -> list[Row]:
    options, cache = Namespace(sampler="shuffled", gpu="a100-80gb", batch_size=16), bench.new_cache()
    configs = [million_samples.write_job(bench.folder, count, options) for count in million_samples.COUNTS]
    for config in configs:  # either may hold a shape that needs a trace of its own
        bench.oomcheck(config, cache=cache)
    tenth, whole = bench.medians(*(partial(bench.oomcheck, config, cache=cache) for config in configs))
    ratio, run = whole.wall / tenth.wall, json.loads(whole.output)["run"]
    seconds, mib, growth = million_samples.MOST_SECONDS, million_samples.MOST_BYTES >> 20, million_samples.MOST_RATIO
    return [
        Row.of("100,000 samples, trace cached", tenth),
        Row.of(
            "A million samples, trace cached",
            whole,
            f"{ratio:.1f} times as long; {run['replayed_steps']:,} of {run['steps']:,} steps replayed",
            f"under {seconds} s and {mib:,} MiB; at most {growth} times",
            whole.wall < seconds and whole.resident_mib < mib and ratio <= growth,
        ),
    ]


def manifest(bench: Bench) -> list[Row]:
    rows, count, seconds, mib = [], 1_000_000, read_manifest.MOST_SECONDS, read_manifest.MOST_MIB
    for name in read_manifest.FORMATS:
        path = read_manifest.write_manifest(bench.folder, name, count)
        command = [sys.executable, "-c", f"{read_manifest.READ}\nprint('read')", path, str(count)]
        (usage,) = bench.medians(partial(measure, command))
        size, met = (
            f"a file of {path.stat().st_size / 2**20:.0f} MiB",
            usage.wall < seconds and usage.resident_mib < mib,
        )
        rows.append(Row.of(f"Reading a million rows: {name}", usage, size, f"under {seconds} s and {mib} MiB", met))
        path.unlink()
    return rows


def fsdp(bench: Bench) -> list[Row]:
    (usage,) = bench.medians(partial(bench.oomcheck, JOBS / "llama-70b-fsdp.yaml"))
    met = usage.wall < 60 and usage.resident_mib < 2048
    return [
        Row.of("Llama 70B under FSDP on 64 cards: first run", usage, summary(usage), "under 60 s and 2,048 MiB", met)
    ]


def _flat(bench: Bench, config: Path, key: str, values: tuple[int, ...], what: str) -> list[Row]:
    """Processor time is compared, since other programs change it least."""
    runs = (partial(bench.oomcheck, config, "--no-remedies", "--set", f"{key}={value}") for value in values)
    usages = bench.medians(*runs)
    rows = []
    for value, usage in zip(values, usages, strict=True):
        ratio = usage.processor / usages[0].processor
        result = f"{ratio:.2f} of the first's CPU time"
        rows.append(Row.of(f"`{config.stem}`: {value:,} {what}", usage, result, "at most 2", ratio <= 2))
    return rows


def tokens(bench: Bench) -> list[Row]:
    return _flat(bench, JOBS / "llama-generate.yaml", "evaluation.generate.max_new_tokens", (8, 4096), "new tokens")


def ranks(bench: Bench) -> list[Row]:
    return _flat(bench, JOBS / "llama-mesh.yaml", "distributed.world_size", (8, 1024), "ranks")


def joiner(bench: Bench) -> list[Row]:
    losses = {"`loss: rnnt`": "rnnt", "the loss as published": f"{JOBS / 'joiner.py'}:two_output_loss"}
    rows = []
    for label, loss in losses.items():
        usage = bench.oomcheck(JOBS / "joiner.yaml", "--set", f"loss={loss}")
        peak = peak_mib(usage)
        result = f"peak {peak:,.0f} MiB, {peak / PUBLISHED_JOINER_MIB - 1:+.2%} from {PUBLISHED_JOINER_MIB:,.0f}"
        rows.append(Row.of(f"RNN-T joiner, {label}", usage, result))
    return rows


BENCHMARKS: dict[str, Callable[[Bench], list[Row]]] = {
    "llama": partial(first_run, "large-llama-8b-full", 0.25),
    "gpt2": partial(first_run, "core-gpt2-bf16-mixed", 0.75),
    "resnet": partial(first_run, "core-resnet50-fp32", 1.25),
    "cached": cached,
    "remedies": remedies,
    "loop": loop,
    "scripts": scripts.first_steps,
    "script-again": scripts.again,
    "cure": scripts.cure,
    "script-epoch": scripts.whole_epoch,
    "hollow": long_runs.hollow_steps,
    "traced": depth.traced_step,
    "layers": depth.more_layers,
    "imports": depth.over_imports,
    "sharded": depth.sharded,
    "long": long_runs.long_run,
    "corpus": long_runs.corpus,
    "million-clips": long_runs.million_clips,
    "compiled": scripts.compiled,
    "epoch": epoch,
    "million": million,
    "manifest": manifest,
    "fsdp": fsdp,
    "tokens": tokens,
    "ranks": ranks,
    "joiner": joiner,
}

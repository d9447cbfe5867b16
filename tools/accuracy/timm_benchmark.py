"""The gate against a real RTX 3090: timm's training benchmark, which lowers a model's batch until it runs.

Usage: PYTHON -m tools.accuracy.timm_benchmark [--models N]

published/timm-rtx3090.csv holds the rows of results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv in
github.com/huggingface/pytorch-image-models (Ross Wightman, Apache-2.0) that are from timm's `resnet`, `efficientnet`
and `convnext` modules, which have no self-attention, and whose batch is below the 512 that the benchmark starts from.
Its last column is the largest batch that ran at that image size in this file, or in those for pt110 (at eac2df3d) and
pt111 (at 02b806e0). The benchmark steps down on any error, so only a size that ran in no year counts as failed.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tools.accuracy import store
from tools.accuracy.checker import Check, checker
from tools.markdown import brief, table

_BUILT_AS = {
    **{f"ig_resnext101_32x{width}d": {"model_name": "resnext101_32x8d", "base_width": width} for width in (16, 32, 48)},
    "ecaresnext50t_32x4d": {"model_name": "ecaresnext26t_32x4d"},
}
"""Today's timm builds other networks under these names. With these arguments, the parameters are the benchmark's."""
_OVERHEAD = "1385MiB"
"""CUDA 11.3 loads every kernel at the start. This is the median of eleven public out-of-memory messages of that time
from 24 GB Ampere cards, which show 1,015 to 1,969 MiB outside PyTorch."""
_VERDICTS = ("fits", "tight", "oom", "unknown")


class Row(NamedTuple):
    model: str
    batch_size: int
    side: int
    million_parameters: float
    largest_in_any_year: int

    @property
    def failed_size(self) -> int:
        return rung_above(self.largest_in_any_year)


def rows() -> dict[str, Row]:
    """In the order of a hash of the name, so that the first N are a sample that nobody chose."""
    with (Path(__file__).with_name("published") / "timm-rtx3090.csv").open() as file:
        _, *lines = csv.reader(file)
    found = [
        Row(model, int(batch), int(side), float(millions), int(most)) for model, batch, side, millions, most in lines
    ]
    return {row.model: row for row in sorted(found, key=lambda row: store.digest(row.model))}


def rung_above(batch_size: int) -> int:
    """The benchmark steps down through the powers of two and the sizes halfway between them."""
    return batch_size + max(2 ** (batch_size.bit_length() - 1) // 2, 1)


def config(row: Row, batch_size: int) -> dict[str, Any]:
    """timm's TrainBenchmarkRunner under torch 1.12, where `zero_grad` kept the gradients and SGD had no `foreach`."""
    return {
        "model": {"factory": "timm:create_model", "args": _BUILT_AS.get(row.model, {"model_name": row.model})},
        "batch_size": batch_size,
        "inputs": {"x": {"shape": ["batch", 3, row.side, row.side]}},
        "targets": {"labels": {"shape": ["batch"], "dtype": "int64"}},
        "loss": "cross_entropy",
        "optimizer": {"name": "sgd", "args": {"lr": 1e-4, "momentum": 0.9, "nesterov": True, "foreach": False}},
        "training": {
            "precision": "fp16-mixed",
            "zero_grad": "before_forward",
            "set_to_none": False,
            "keep_output": "until_step_end",
            "cudnn_benchmark": True,
        },
        "gpu": {"name": "rtx-3090", "overhead": _OVERHEAD},
    }


def measure(check: Check, row: Row) -> store.Entry:
    entry: store.Entry = {}
    for outcome, batch_size in (("ran", row.batch_size), ("failed", row.failed_size)):
        result = check(config(row, batch_size))
        entry[outcome] = {"verdict": result.verdict}
        if result.run and result.need_bytes and result.capacity_bytes:
            entry[outcome]["share"] = round(result.need_bytes / result.capacity_bytes, 4)
            entry["million_parameters"] = round(result.run.parameters / 1e6, 2)
        else:
            entry[outcome]["reason"] = brief(result.reason)
    return entry


def run(redo: store.Redo, models: int | None = None) -> None:
    """With `models`, measures only the first so many, and keeps what is known of the others."""
    known, code = rows(), store.digest(store.product_stamp(), store.versions(["timm"]))
    stamps = {name: entry["stamp"] for name, entry in store.load("timm").items() if name in known}
    stamps |= {row.model: store.digest(code, str(config(row, row.failed_size))) for row in [*known.values()][:models]}
    with checker() as check:
        store.update("timm", stamps, lambda name: measure(check, known[name]), redo)


def holds(entry: store.Entry) -> bool:
    """`tight` allows for either outcome."""
    return entry["ran"]["verdict"] in ("fits", "tight") and entry["failed"]["verdict"] in ("oom", "tight")


def met() -> bool:
    return all(map(holds, store.load("timm").values()))


def _said(found: store.Entry) -> str:
    return f"`{found['verdict']}`, " + (f"{found['share']:.0%}" if "share" in found else found["reason"])


def blocks() -> dict[str, str]:
    known, results = rows(), store.load("timm")
    counts = {side: Counter(entry[side]["verdict"] for entry in results.values()) for side in ("ran", "failed")}
    summary = table(
        ("On the real card", *(f"`{verdict}`" for verdict in _VERDICTS)),
        [
            (title, *(counts[side][verdict] for verdict in _VERDICTS))
            for side, title in (("ran", "The batch that ran"), ("failed", "The next size up, which failed"))
        ],
    )
    missed = sum(not holds(entry) for entry in results.values())
    each = table(
        ("Model", "Parameters then and now, millions", "Ran", "Verdict, need", "Failed", "Verdict, need", ""),
        [
            (
                f"`{name}`",
                f"{known[name].million_parameters}, {entry.get('million_parameters', '')}",
                known[name].batch_size,
                _said(entry["ran"]),
                known[name].failed_size,
                _said(entry["failed"]),
                "ok" if holds(entry) else "**miss**",
            )
            for name, entry in results.items()
        ],
    )
    return {
        "timm": f"{len(results)} of the {len(known)} models were run, with {missed} misses.\n\n{summary}",
        "each-timm": each,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, metavar="N", help="only the first N, in a fixed shuffled order")
    parser.add_argument("--redo", choices=store.REDO, default="stale", help="which results to measure (default: stale)")
    options = parser.parse_args()
    run(options.redo, options.models)
    print(blocks()["timm"])


if __name__ == "__main__":
    main()

"""The batches of a run, as the length of each sample in each dim."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tools.reference.real.case import Case

Sizes = dict[str, list[int]]
"""The length of each sample in each dim. `batch` is a dim too, in which every sample has the batch's size."""


def training_epochs(case: Case) -> Iterator[list[Sizes]]:
    steps = 3 * case.section("training").get("gradient_accumulation", 1)
    return epochs(case.folder, case.section("data"), case.section("dims"), case.config["batch_size"], steps)


def evaluation_dims(case: Case) -> dict[str, Any]:
    return {**case.section("dims"), **case.section("evaluation").get("dims", {})}


def evaluation_batches(case: Case) -> list[Sizes]:
    spec = case.section("evaluation")
    size = spec.get("batch_size", case.config["batch_size"])
    return next(epochs(case.folder, spec.get("data", {}), evaluation_dims(case), size, spec.get("steps", 3)))


def epochs(folder: Path, data: dict[str, Any], dims: dict[str, Any], size: int, steps: int) -> Iterator[list[Sizes]]:
    """`steps` counts only when there is no data."""
    if not data:
        yield [{name: [length] * size for name, length in {"batch": size, **dims}.items()}] * steps
        return
    path = folder / data["file"]
    with path.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    lengths = {name: [length_of(row, dim) for row in rows] for name, dim in dims.items()}
    sampler = data.get("sampler", "shuffled")
    for epoch in range(data.get("epochs", 1)):
        order = list(range(len(rows)))
        if sampler == "sorted":
            order.sort(key=next(iter(lengths.values())).__getitem__)
        if sampler == "shuffled":
            generator = torch.Generator().manual_seed(data.get("seed", 0) + epoch)
            order = torch.randperm(len(rows), generator=generator).tolist()
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        yield [
            {"batch": [len(group)] * len(group), **{name: [all_[i] for i in group] for name, all_ in lengths.items()}}
            for group in groups
            if len(group) == size or not data.get("drop_last")
        ]


def length_of(row: dict[str, str], dim: int | dict[str, Any]) -> int:
    if isinstance(dim, int):
        return dim
    length = math.ceil(round(float(row[dim["column"]]) * dim.get("scale", 1), 6))
    return min(length, dim.get("truncate_to", length))

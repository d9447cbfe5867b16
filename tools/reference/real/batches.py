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
    size, accumulation = case.config["batch_size"], case.section("training").get("gradient_accumulation", 1)
    return epochs(case.folder, case.section("data"), case.section("dims"), size, 3 * accumulation, accumulation)


def largest_batch(case: Case) -> Sizes:
    """The batch of the run whose padded dims have the largest product."""
    batches = (sizes for epoch in training_epochs(case) for sizes in epoch)
    return max(batches, key=lambda sizes: math.prod(map(max, sizes.values())))


def evaluation_dims(case: Case) -> dict[str, Any]:
    return {**case.section("dims"), **case.section("evaluation").get("dims", {})}


def evaluation_batches(case: Case) -> list[Sizes]:
    spec = case.section("evaluation")
    size = spec.get("batch_size", case.config["batch_size"])
    return next(epochs(case.folder, spec.get("data", {}), evaluation_dims(case), size, spec.get("steps", 3)))


def epochs(
    folder: Path, data: dict[str, Any], dims: dict[str, Any], size: int, steps: int, accumulation: int = 1
) -> Iterator[list[Sizes]]:
    """`steps` counts only when there is no data."""
    if not data:
        yield [{name: [length] * size for name, length in {"batch": size, **dims}.items()}] * steps
        return
    path = folder / data["file"]
    with path.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    lengths = {name: [length_of(row, dim) for row in rows] for name, dim in dims.items()}
    sampler, first = data.get("sampler", "shuffled"), next(iter(lengths.values()))
    for epoch in range(data.get("epochs", 1)):
        order = list(range(len(rows)))
        generator = torch.Generator().manual_seed(data.get("seed", 0) + epoch)
        if sampler in ("sorted", "sortagrad"):
            order.sort(key=first.__getitem__)
        if sampler == "shuffled":
            order = torch.randperm(len(rows), generator=generator).tolist()
        if sampler == "group_by_length":
            from transformers.trainer_pt_utils import get_length_grouped_indices

            order = get_length_grouped_indices(first, size * accumulation, generator=generator)
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        groups = [group for group in groups if len(group) == size or not data.get("drop_last")]
        if sampler == "sortagrad" and epoch:
            groups = [groups[index] for index in torch.randperm(len(groups), generator=generator).tolist()]
        yield [
            {"batch": [len(group)] * len(group), **{name: [all_[i] for i in group] for name, all_ in lengths.items()}}
            for group in groups
        ]


def length_of(row: dict[str, str], dim: int | dict[str, Any]) -> int:
    if isinstance(dim, int):
        return dim
    length = math.ceil(round(float(row[dim["column"]]) * dim.get("scale", 1), 6)) + dim.get("add", 0)
    return min(length, dim.get("truncate_to", length))

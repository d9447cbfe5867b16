"""The inputs of a torchvision detector: a list of images, and a list of their boxes and labels."""

from typing import Any

import torch


def inputs(batch: int, height: int, width: int, objects: int) -> dict[str, Any]:
    boxes = torch.tensor([[10.0, 10.0, 100.0, 100.0]]).repeat(objects, 1)
    return {
        "images": [torch.rand(3, height, width) for _ in range(batch)],
        "targets": [{"boxes": boxes, "labels": torch.ones(objects, dtype=torch.int64)} for _ in range(batch)],
    }

"""The inputs and targets of one batch."""

import ast
import operator
from typing import Any

import torch

from tools.reference.real.batches import Sizes
from tools.reference.real.case import Case

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def weights_dtype(case: Case) -> torch.dtype:
    return HALF.get(case.section("training").get("precision", "fp32"), torch.float32)


def make_tensors(
    case: Case, section: str, sizes: Sizes, dims: dict[str, Any], device: str = "cuda"
) -> dict[str, torch.Tensor]:
    return {name: make_tensor(case, spec, sizes, dims, device) for name, spec in case.section(section).items()}


def make_tensor(case: Case, spec: dict[str, Any], sizes: Sizes, dims: dict[str, Any], device: str) -> torch.Tensor:
    if "lengths_of" in spec:
        return torch.tensor(sizes[spec["lengths_of"]])
    if "mask_of" in spec:
        lengths = torch.tensor(sizes[spec["mask_of"]])
        mask = (torch.arange(max(sizes[spec["mask_of"]])) < lengths[:, None]).long()
        if isinstance(dims[spec["mask_of"]], int) and spec.get("padded", True):
            mask[-1, -1] = 0
        return mask.to(device)
    shape = [value_of(ast.parse(str(dim), mode="eval").body, sizes) for dim in spec["shape"]]
    dtype = getattr(torch, spec["dtype"]) if "dtype" in spec else weights_dtype(case)
    if len(shape) == 4 and case.section("training").get("channels_last"):
        return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).fill_(1)
    return torch.ones(shape, dtype=dtype, device=device)


def value_of(node: ast.expr, sizes: Sizes) -> int:
    if isinstance(node, ast.Name):
        return max(sizes[node.id])
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](value_of(node.left, sizes), value_of(node.right, sizes))
    return ast.literal_eval(node)

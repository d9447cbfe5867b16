"""A model with an autotuned Triton kernel that works in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.autotune([triton.Config({"block": size}) for size in (256, 1024)], key=["count"], restore_value=["values"])
@triton.jit
def double(values, count, block: tl.constexpr):  # noqa: ANN001, ANN201  (Triton reads annotations)
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(values + at, 2 * tl.load(values + at, at < count), at < count)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        x = x.clone()
        double[lambda chosen: (triton.cdiv(x.numel(), chosen["block"]),)](x, x.numel())
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return 2 * gradient


first, second = nn.Linear(1024, 4096).cuda(), nn.Linear(4096, 16).cuda()
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
for _ in range(3):
    second(Double.apply(first(torch.ones(8192, 1024, device="cuda")))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

"""One operator or layer with its operands, and the forward and backward pass that is measured."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

DTYPES = ("float32", "float16", "bfloat16", "autocast")
"""`autocast` is fp16 operands and fp32 weights under fp16 autocast."""

Measure = Callable[[], AbstractContextManager[Any]]


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    """None is the dtype under test."""
    gradient: bool = True
    order: tuple[int, ...] | None = None
    """The dimensions as they lie in memory when it is not contiguous. The default swaps the last two."""


class Case(NamedTuple):
    build: Callable[[], Callable[..., Any]]
    """Returns the function or the module."""
    operands: tuple[Operand, ...]
    setting: Measure = nullcontext
    """A global switch under which both passes run."""
    true_values: bool = True
    """Whether the mock GPU follows values. That takes a function mode, under which PyTorch leaves its fast paths."""


def floats(*shape: int) -> Operand:
    return Operand(shape)


def constant(*shape: int) -> Operand:
    return Operand(shape, gradient=False)


def images(*shape: int) -> Operand:
    """Channels last when it is not contiguous."""
    return Operand(shape, order=(0, *range(2, len(shape)), 1))


def heads(*shape: int) -> Operand:
    """`[batch, heads, length, width]`, and when it is not contiguous, as a projection leaves it."""
    return Operand(shape, order=(0, 2, 1, 3))


def indices(*shape: int) -> Operand:
    return Operand(shape, torch.int64, gradient=False)


def mask(*shape: int) -> Operand:
    return Operand(shape, torch.bool, gradient=False)


def function(call: Callable[..., Any], *operands: Operand) -> Case:
    return Case(lambda: call, operands)


def layer(build: Callable[[], torch.nn.Module], *operands: Operand) -> Case:
    return Case(build, operands)


def make(operand: Operand, dtype: torch.dtype, contiguous: bool) -> torch.Tensor:
    rank = len(operand.shape)
    order = tuple(range(rank))
    if not contiguous and rank > 1:
        order = operand.order or (*order[:-2], rank - 1, rank - 2)
    stored = torch.ones([operand.shape[dim] for dim in order], dtype=operand.dtype or dtype, device="cuda")
    return stored.permute([order.index(dim) for dim in range(rank)]).detach().requires_grad_(operand.gradient)


def take_cublas_workspaces() -> None:
    """They are taken once in each thread, and would otherwise count against whichever case came first."""
    square = torch.ones(64, 64, device="cuda", requires_grad=True)
    torch.addmm(square[0], square, square).sum().backward()


def run(case: Case, dtype: str, contiguous: bool, measure: Measure) -> None:
    """The operands exist before the measured part. The gradients of the outputs are made inside it."""
    mixed = dtype == "autocast"
    kind = torch.float16 if mixed else getattr(torch, dtype)
    take_cublas_workspaces()
    call = case.build()
    if isinstance(call, torch.nn.Module):
        call = call.to(torch.float32 if mixed else kind).cuda()
    operands = [make(operand, kind, contiguous) for operand in case.operands]
    with case.setting(), measure():
        with torch.autocast("cuda", torch.float16, enabled=mixed):
            result = call(*operands)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if outputs:
            gradients = [make(constant(*output.shape), output.dtype, contiguous) for output in outputs]
            torch.autograd.backward(outputs, gradients)

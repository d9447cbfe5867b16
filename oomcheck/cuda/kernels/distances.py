"""Distances between every pair of rows. Backward keeps a term for each pair and column, and then sums them."""

import math
from typing import Any

from torch import Tensor

from oomcheck.cuda.kernels.reductions import stage
from oomcheck.cuda.rules import empty, kernel, noted
from oomcheck.meta.layouts import broadcast

_TERMS = "The backward pass of a pairwise distance keeps a term for every pair of rows and every column."


def _broadcast(first: Tensor, second: Tensor) -> list[Tensor]:
    leading = broadcast([first.shape[:-2], second.shape[:-2]])
    return [each.expand(*leading, *each.shape[-2:]).contiguous() for each in (first, second)]


def _sum_terms(terms: tuple[Any, ...], like: Tensor, dim: int) -> None:
    held = noted(terms, like.dtype, _TERMS)
    stage(held, {dim}, like.dtype.itemsize)


@kernel("_cdist_forward")
def _cdist(first: Tensor, second: Tensor, *_: Any) -> Tensor:
    """Follows cdist_impl in Distance.cpp. Euclidean distances by a matrix product do not come here."""
    first, second = _broadcast(first, second)
    return empty((*first.shape[:-1], second.shape[-2]), first.dtype)


@kernel("_cdist_backward")
def _cdist_backward(gradient: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor) -> Tensor:
    """Follows _cdist_backward in Distance.cpp and cdist_backward_kernel_impl in cuda/DistanceKernel.cu."""
    first, second = _broadcast(first, second)
    _distances, _gradient = distances.contiguous(), gradient.contiguous()
    result = empty(first.shape, first.dtype)
    if p:
        _sum_terms((math.prod(first.shape[:-2]), second.shape[-2], *first.shape[-2:]), result, 1)
    return result


@kernel("_pdist_forward")
def _pdist(rows: Tensor, p: float = 2) -> Tensor:
    """Follows _pdist_forward in Distance.cpp."""
    return empty((rows.shape[0] * (rows.shape[0] - 1) // 2,), rows.dtype)


@kernel("_pdist_backward")
def _pdist_backward(gradient: Tensor, rows: Tensor, p: float, distances: Tensor) -> Tensor:
    """Follows pdist_backward_kernel_impl in cuda/DistanceKernel.cu."""
    result = empty(rows.shape, rows.dtype)
    if p and rows.shape[0] > 1:
        _sum_terms((rows.shape[0] - 1, *rows.shape), result, 0)
    return result

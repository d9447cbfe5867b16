"""The linear algebra that needs only cuBLAS. Factorisations go to cuSOLVER, whose workspaces are not known."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels.blas import use_cublas
from oomcheck.cuda.rules import empty, kernel
from oomcheck.meta.layouts import broadcast
from oomcheck.meta.symbolic.sizes import Size, choose

_FEW, _LARGE = 8, 64
"""So few matrices, this large, are solved one by one. From triangular_solve_kernel in
cuda/linalg/BatchLinearAlgebra.cpp."""


def _by_columns(shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
    return empty((*shape[:-2], shape[-1], shape[-2]), dtype).mT


def _expanded(matrix: Tensor, sides: Tensor) -> list[Tensor]:
    leading = broadcast([matrix.shape[:-2], sides.shape[:-2]])
    return [each.expand(*leading, *each.shape[-2:]) for each in (matrix, sides)]


def _is_usable(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.mT.is_contiguous()


def _solve(matrix: Tensor) -> None:
    """A batch is passed as two arrays of addresses."""
    count = math.prod(matrix.shape[:-2])
    listed = choose((count <= _FEW) & (matrix.shape[-1] >= _LARGE), 0, count)
    _addresses = [empty((listed,), torch.int64) for _ in range(2)]
    use_cublas()


@kernel("linalg_solve_triangular")
def _solve_triangular(matrix: Tensor, sides: Tensor, **_: Any) -> Tensor:
    """Follows linalg_solve_triangular_out in BatchLinearAlgebra.cpp."""
    matrix, sides = _expanded(matrix, sides)
    result = _by_columns(sides.shape, sides.dtype)
    _solve(matrix if _is_usable(matrix) else _by_columns(matrix.shape, matrix.dtype))
    return result


@kernel("triangular_solve")
def _solve_with_copy(sides: Tensor, matrix: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Follows triangular_solve_out in BatchLinearAlgebra.cpp."""
    matrix, sides = _expanded(matrix, sides)
    results = _by_columns(sides.shape, sides.dtype), _by_columns(matrix.shape, matrix.dtype)
    _solve(matrix)
    return results


@kernel("lu_unpack")
def _unpack(factors: Tensor, pivots: Tensor, triangles: bool = True, permutation: bool = True) -> tuple[Tensor, ...]:
    """Follows lu_unpack_out in BatchLinearAlgebra.cpp."""
    *leading, rows, columns = factors.shape
    inner = min(rows, columns)
    wanted = ((rows, rows), permutation), ((rows, inner), triangles), ((inner, columns), triangles)
    results = tuple(empty((*leading, *shape) if each else (0,), factors.dtype) for shape, each in wanted)
    if permutation:
        _order = empty((rows,), torch.int64).expand(*leading, rows).contiguous()
        pivots.contiguous()
    return results

"""Matrix products: the copies that cuBLAS needs of oddly strided matrices, and its workspaces."""

import os
import re
from typing import Any

import torch
from torch import DispatchKey, Tensor

from oomcheck.cuda.rules import TORCH, aten, capability, composite, empty, in_place_adds, kernel, scratch
from oomcheck.meta.layouts import broadcast, is_dense, numel
from oomcheck.meta.state import current

_KIB = 1024
_LIGHT_WORKSPACE = _KIB**2
"""cuBLASLt's default, from _parseChosenWorkspaceSize in ../cuda/CUDABlas.cpp."""


def _workspace_size() -> int:
    """The bytes of one cuBLAS workspace. Follows parseChosenWorkspaceSize in ../cuda/CublasHandlePool.cpp."""
    if asked := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kibibytes) * int(count) for kibibytes, count in asked) * _KIB
    major = capability()[0]
    return 32 * _KIB**2 if major == 9 or (major > 9 and TORCH >= (2, 12)) else (4096 * 2 + 16 * 8) * _KIB


def workspaces(light: bool) -> list[int]:
    """The sizes of what one thread keeps for one stream, from its first product on."""
    return [_workspace_size(), _LIGHT_WORKSPACE] if light and TORCH < (2, 12) else [_workspace_size()]


def use_cublas(light: bool = False) -> None:
    """Takes the workspace of a product, through cuBLASLt if `light`.

    From 2.15 it is taken for each call, and not kept.
    """
    if TORCH >= (2, 15) and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") != "1":
        scratch(_LIGHT_WORKSPACE if light else _workspace_size())
    else:
        current().ledger.use_cublas(light)


def _has_leading_dimension(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    if across == 1 and (down >= columns or (matrix.dim() == 3 and rows == 1)):
        return True
    return bool(down == 1 and (across >= rows or (matrix.dim() == 3 and columns == 1)))


def _prepared(matrix: Tensor) -> Tensor:
    """The matrix, or a copy if cuBLAS cannot read its strides.

    Follows prepare_matrix_for_cublas and prepare_batch_matrix_for_cublas in cuda/Blas.cpp.
    """
    usable = _has_leading_dimension(matrix) or (matrix.dim() == 2 and is_dense(matrix))
    return matrix if usable else matrix.contiguous()


def _check(a: Tensor, b: Tensor) -> None:
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    if a.dtype != b.dtype:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}")


def _multiply(a: Tensor, b: Tensor, light: bool = False) -> None:
    _b, _a = _prepared(b), _prepared(a)
    use_cublas(light)


@kernel("mm", "bmm", "mm.dtype", "bmm.dtype")
def _product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None, light: bool = False) -> Tensor:
    """Follows addmm_out_cuda_impl and baddbmm_out_cuda_impl in cuda/Blas.cpp."""
    _check(a, b)
    result = empty((*a.shape[:-1], b.shape[-1]), dtype or a.dtype)
    _multiply(a, b, light)
    return result


@kernel("addmm", "baddbmm", "_addmm_activation")
def _product_and_sum(bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """Follows addmm_out_cuda_impl in cuda/Blas.cpp, which gives a bias vector to cuBLASLt."""
    return _product(a, b, light=bias.dim() == 1 and a.dim() == 2)


@kernel("addmm_", "baddbmm_")
def _product_into(total: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """Follows addmm_out_cuda_impl in cuda/Blas.cpp."""
    _multiply(a, b)
    return total


@kernel("mm.out", "bmm.out", "addmm.out", "baddbmm.out")
def _product_out(*tensors: Tensor, out: Tensor, **_: Any) -> Tensor:
    """Follows addmm_out_cuda_impl in cuda/Blas.cpp."""
    return _product_into(out, *tensors[-2:])


@kernel("addmm.dtype_out", "baddbmm.dtype_out")
def _wider_product_out(bias: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor, **_: Any) -> Tensor:
    """Follows _addmm_dtype_out_cuda in cuda/Blas.cpp."""
    return _product_into(out, a, b)


@kernel("addbmm")
def _sum_of_products(bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """Follows addbmm_impl_ in LinearAlgebra.cpp, which adds one product at a time."""
    return _product(a[0], b[0])


@kernel("mv", "addmv")
def _matrix_vector(*tensors: Tensor, **_: Any) -> Tensor:
    """Follows addmv_out_cuda in cuda/Blas.cpp."""
    matrix, vector = tensors[-2:]
    result = empty(matrix.shape[:1], matrix.dtype)
    _vector = vector.contiguous() if vector.stride(0) == 0 else vector
    _matrix = _prepared(matrix)
    use_cublas()
    return result


@kernel("dot", "vdot")
def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Follows dot_cuda in cuda/Blas.cpp."""
    result = empty((), a.dtype)
    use_cublas()
    return result


def _folds(stack: Tensor, matrix: Tensor, matrix_first: bool) -> bool:
    """Whether a stack of matrices is multiplied as one tall matrix. Follows should_fold in LinearAlgebra.cpp."""
    if stack.dim() < 3 or matrix.dim() > 2:
        return False
    if matrix.requires_grad:
        return True
    if matrix_first and matrix.dim() == 2:
        return False
    strides = stack.stride()
    return all(strides[dim] == strides[dim + 1] * stack.shape[dim + 1] for dim in range(stack.dim() - 2))


def _folded(stack: Tensor, matrix: Tensor) -> Tensor:
    tall = stack.reshape(numel(stack.shape[:-1]), stack.shape[-1])
    product = tall.mm(matrix) if matrix.dim() == 2 else tall.mv(matrix)
    return aten._unsafe_view.default(product, (*stack.shape[:-1], *matrix.shape[1:]))


def _batched(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() == b.dim() == 3 and a.shape[0] != b.shape[0]:
        if a.requires_grad and a.shape[0] == 1:
            return torch.matmul(a.squeeze(0), b)
        if b.requires_grad and b.shape[0] == 1:
            return torch.matmul(a, b.squeeze(0))
    leading = broadcast([a.shape[:-2], b.shape[:-2]])
    shape = (*leading, *a.shape[-2:-1], *b.shape[1:][-1:])
    left = (a if a.dim() > 1 else a.unsqueeze(0)).shape[-2:]
    a = a.expand(*leading, *left).reshape(numel(leading), *left)
    right = b.shape[-2:]
    b = b.expand(*leading, *right).reshape(numel(leading), *right)
    return aten._unsafe_view.default(a.bmm(b if len(right) == 2 else b.unsqueeze(2)), shape)


@composite("matmul")
def _matmul(a: Tensor, b: Tensor) -> Any:
    """Follows _matmul_impl in LinearAlgebra.cpp.

    That takes another path on meta tensors, and in older releases no symbolic sizes.
    """
    if not a.dim() or not b.dim() or max(a.dim(), b.dim()) < 3:
        return NotImplemented
    if a.dim() >= b.dim():
        return _folded(a, b) if _folds(a, b, False) else _batched(a, b)
    if not _folds(b.mT, a, True):
        return _batched(a, b)
    product = _folded(b.mT, a.t())
    return product.mT.contiguous() if a.dim() == 2 else product


@composite("linear")
def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """PyTorch's own, with the bias added in place as on a GPU. Follows linear in Linear.cpp."""
    if bias is None:
        return NotImplemented
    return in_place_adds(aten.linear.default._op_dk, DispatchKey.CompositeImplicitAutograd, tensor, weight, bias)


@kernel("_grouped_mm")
def _grouped(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """One result and a cuBLAS workspace. This is an estimate: it is not held to PyTorch's source."""
    if a.dim() == b.dim():
        shape = (a.shape[0] if offs is None else offs.shape[0], a.shape[-2], b.shape[-1])
    else:
        shape = (a.shape[-2], b.shape[-1])  # type: ignore[assignment]
    result = empty(shape, out_dtype or a.dtype)
    use_cublas()
    return result

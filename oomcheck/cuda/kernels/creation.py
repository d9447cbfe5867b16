"""Operators that make, copy, join and pad tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymFloat, Tensor

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.rules import allocate, empty, empty_like, kernel, permuted, scratch
from oomcheck.guesses import MEASURE_IT, upper_bound
from oomcheck.meta.layouts import Layout, dense_strides, elementwise, suggested_format
from oomcheck.meta.ledger import Request
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, hint

_CHUNK_BLOCK = 2048
"""BYTES_PER_BLOCK in cuda/TensorShape.cu."""
_SHORT_KEYS = 30083
"""The most elements that randperm_out_cuda, in cuda/Randperm.cu, shuffles with random keys of 32 bits."""


def _dtype_of(*numbers: Any) -> torch.dtype:
    if any(isinstance(number, float | SymFloat) for number in numbers):
        return torch.get_default_dtype()
    return torch.bool if all(isinstance(number, bool) for number in numbers) else torch.int64


@kernel("empty.memory_format", "zeros", "ones", "rand", "rand.generator", "randn", "randn.generator")
def _sized(
    size: Sequence[Size], dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None, **_: Any
) -> Tensor:
    """Follows empty_cuda in cuda/TensorFactories.cu."""
    if any(hint(length) < 0 for length in size):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {size}")
    return empty(size, dtype or torch.get_default_dtype(), memory_format)


@kernel("full")
def _full(size: Sequence[Size], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows full in TensorFactories.cpp."""
    return empty(size, dtype or _dtype_of(value))


@kernel("_efficientzerotensor")
def _zeros_without_memory(size: Sequence[Size], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows _efficientzerotensor_cuda in cuda/TensorFactories.cu."""
    return allocate(Layout(tuple(size), dense_strides(size), 0, dtype or torch.get_default_dtype()), Request(0))


@kernel("scalar_tensor")
def _scalar(value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows scalar_tensor in TensorFactories.cpp."""
    return empty((), dtype or torch.get_default_dtype())


@kernel("randint", "randint.generator", "randint.low", "randint.low_generator")
def _randint(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows randint in TensorFactories.cpp."""
    return empty(args[-1], dtype or torch.int64)


@kernel("randperm", "randperm.generator")
def _randperm(count: Size, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Sorts random keys. Follows randperm_out_cuda in cuda/Randperm.cu, whose keys go up to about 5 n ** 2."""
    result = empty((count,), dtype or torch.int64)
    short, value = count <= _SHORT_KEYS, result.dtype.itemsize
    _range, _sorted, _keys = empty_like(result), *(scratch(choose(short, 4, 8) * count) for _ in range(2))
    cub.radix_sort(count, 4, value, short, largest=5 * count * count)
    cub.radix_sort(count, 8, value, count > _SHORT_KEYS, largest=5 * count * count)
    return result


@kernel("empty_strided")
def _strided(size: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows empty_strided_cuda in cuda/TensorFactories.cu."""
    return allocate(Layout(tuple(size), tuple(stride), 0, dtype or torch.get_default_dtype()))


@kernel("_sparse_coo_tensor_with_dims_and_tensors")
def _sparse(
    sparse_dims: int, dense_dims: int, size: Sequence[Size], indices: Tensor, values: Tensor, **_: Any
) -> Tensor:
    """A dense tensor stands in for a sparse one. This is an estimate, and follows no kernel."""
    current().guess(
        upper_bound("Sparse tensors, such as a sparse embedding's gradient, are counted as dense ones.", MEASURE_IT)
    )
    return empty(size, values.dtype)


@kernel("empty_permuted")
def _permuted(size: Sequence[Size], order: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows empty_permuted_symint in TensorFactories.cpp."""
    return permuted(size, dtype or torch.get_default_dtype(), order[::-1])


@kernel("arange", "arange.start", "arange.start_step")
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows arange_cuda_out in cuda/RangeFactories.cu."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    natural = _dtype_of(start, end, step)
    if natural.is_floating_point:
        count = math.ceil((end - start) / step)
    else:
        count = ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step)
    if count < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    return empty((count,), dtype or natural)


@kernel("linspace", "logspace")
def _linspace(start: Any, end: Any, steps: Size, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    """Follows linspace_cuda_out in cuda/RangeFactories.cu."""
    return empty((steps,), dtype or torch.get_default_dtype())


@kernel("eye", "eye.m")
def _eye(*sizes: Size, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Follows eye_out_cuda in cuda/TensorFactories.cu."""
    return empty((sizes[0], sizes[-1]), dtype or torch.get_default_dtype())


@kernel("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
@kernel("randint_like.low_dtype", "clone", "_to_copy", "bernoulli.p", "fill.Scalar", "fill.Tensor", "copy")
def _like(
    tensor: Tensor,
    *_: Any,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **__: Any,
) -> Tensor:
    """Follows empty_like in TensorFactories.cpp."""
    return empty_like(tensor, dtype, memory_format)


@kernel("new_empty", "new_zeros", "new_ones", "new_full")
def _new(tensor: Tensor, size: Sequence[Size], *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    """Follows new_empty_symint in TensorFactories.cpp."""
    return empty(size, dtype or tensor.dtype)


@kernel("new_empty_strided")
def _new_strided(
    tensor: Tensor, size: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    """Follows new_empty_strided_symint in TensorFactories.cpp."""
    return _strided(size, stride, dtype or tensor.dtype)


@kernel("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Follows cat and cat_compute_output_memory_format in TensorShape.cpp."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [tensor for tensor in tensors if tensor.dim() != 1 or hint(tensor.shape[0])]
    if not parts:
        return empty((0,), dtype)
    shape = list(parts[0].shape)
    dim = range(len(shape))[dim]
    for part in parts[1:]:
        if part.dim() != len(shape) or any(d != dim and size != shape[d] for d, size in enumerate(part.shape)):
            raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {shape} and {list(part.shape)}")
        shape[dim] = shape[dim] + part.shape[dim]
    formats = {suggested_format(tensor) for tensor in tensors}
    return empty(shape, dtype, formats.pop() if len(formats) == 1 else None)


@kernel("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Follows stack in TensorShape.cpp."""
    dim = range(tensors[0].dim() + 1)[dim]
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise RuntimeError("stack expects each tensor to be equal size")
    if dim == tensors[0].dim():
        return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
    return _cat(tensors, dim).unflatten(dim, (len(tensors), tensors[0].shape[dim]))


@kernel("_chunk_cat", "_chunk_cat.out")
def _chunk_cat(tensors: Sequence[Tensor], dim: int, chunks: int, out: Tensor | None = None) -> Tensor:
    """FSDP's packing of gradients. Follows _chunk_cat_cuda and get_chunk_cat_metadata in cuda/TensorShape.cu."""
    dim %= tensors[0].dim()
    leading = tensors[0].shape[:dim]
    widths = [ceil_div(each.shape[dim], chunks) * math.prod(each.shape[dim + 1 :]) for each in tensors]
    fused = all(each.is_contiguous() for each in tensors)
    # Otherwise it is _chunk_cat in TensorShape.cpp, which may pad or reshape each one into a copy.
    _copies = [
        empty((*leading, chunks, width), each.dtype)
        for each, width in zip(tensors, widths, strict=True)
        if not fused and (each.shape[dim] % chunks or not each.is_contiguous())
    ]
    result = empty((*leading, chunks, sum(widths)), tensors[0].dtype) if out is None else out
    if fused:
        blocks = sum(ceil_div(width * result.dtype.itemsize, _CHUNK_BLOCK) for width in widths)
        scratch(8 * (6 * len(tensors) + 2 + blocks))
    return result


def _padded(shape: Sequence[Size], pad: Sequence[Size], sign: int = 1) -> list[Size]:
    sizes = list(shape)
    for index in range(len(pad) // 2):
        sizes[-1 - index] = sizes[-1 - index] + sign * (pad[2 * index] + pad[2 * index + 1])
    return sizes


@kernel("constant_pad_nd")
def _constant_pad(tensor: Tensor, pad: Sequence[Size], value: Any = 0) -> Tensor:
    """Follows constant_pad_nd in PadNd.cpp."""
    if any(amount > 0 for amount in pad):
        return empty(_padded(tensor.shape, pad), tensor.dtype, suggested_format(tensor))
    return empty_like(tensor.as_strided(_padded(tensor.shape, pad), tensor.stride()))


@kernel("reflection_pad3d", "replication_pad1d", "replication_pad2d", "replication_pad3d")
def _edge_pad(tensor: Tensor, pad: Sequence[Size]) -> Tensor:
    """Follows replication_pad2d_out_cuda in cuda/ReplicationPadding.cu, and its twins."""
    return empty(_padded(tensor.shape, pad), tensor.dtype)


@kernel("reflection_pad1d", "reflection_pad2d")
def _edge_pad_of_copy(tensor: Tensor, pad: Sequence[Size]) -> Tensor:
    """Follows reflection_pad2d_out_template in cuda/ReflectionPad.cu, which reads a contiguous input."""
    result = _edge_pad(tensor, pad)
    tensor.contiguous()
    return result


@kernel("reflection_pad3d_backward", *(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def _edge_pad_backward(gradient: Tensor, tensor: Tensor, pad: Sequence[Size]) -> Tensor:
    """Follows replication_pad2d_backward_out_cuda_template in cuda/ReplicationPadding.cu, and its twins."""
    return empty(tensor.shape, tensor.dtype)


@kernel("repeat")
def _repeat(tensor: Tensor, repeats: Sequence[Size]) -> Tensor:
    """Follows repeat in TensorShape.cpp."""
    shape = (1,) * (len(repeats) - tensor.dim()) + tuple(tensor.shape)
    return empty([size * times for size, times in zip(shape, repeats, strict=True)], tensor.dtype)


@kernel("slice_backward", "select_backward", "diagonal_backward")
def _into_zeros(gradient: Tensor, sizes: Sequence[Size], *_: Any) -> Tensor:
    """Follows slice_backward in TensorShape.cpp, and its twins."""
    return empty(sizes, gradient.dtype)


@kernel("unfold_backward")
def _windows_backward(gradient: Tensor, sizes: Sequence[Size], dim: int, size: int, step: int) -> Tensor:
    """Windows that overlap need an index. Follows _make_unfold_backward_iter_over_grad_out in UnfoldBackward.h."""
    result = empty(sizes, gradient.dtype)
    if step < size:
        scratch(8 * ((gradient.shape[dim % len(sizes)] - 1) * step + size))
    return result


@kernel("flip")
def _flip(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Follows flip in TensorTransformations.cpp."""
    return empty_like(tensor)


@kernel("roll")
def _roll(tensor: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    """Follows roll_cuda in cuda/TensorTransformations.cu."""
    if len(dims) > 1:
        return _roll(_roll(tensor, shifts[:1], dims[:1]), shifts[1:], dims[1:])
    return empty_like(tensor.contiguous())


@kernel("tril", "triu")
def _triangle(tensor: Tensor, diagonal: Size = 0) -> Tensor:
    """Follows tril_cuda in cuda/TriangularOps.cu."""
    return empty(tensor.shape, tensor.dtype)


@kernel("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(tensor: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Follows masked_fill in TensorAdvancedIndexing.cpp."""
    return empty(elementwise([tensor, mask], tensor.dtype).shape, tensor.dtype)


@kernel("where.self")
def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Follows where_self_out in TensorCompare.cpp, which first casts operands of another type."""
    dtype = torch.result_type(chosen, other)
    operands = [condition, *(each if each.dtype == dtype else empty_like(each, dtype) for each in (chosen, other))]
    return allocate(elementwise(operands, dtype))


@kernel("polar", "complex")
def _complex(first: Tensor, second: Tensor) -> Tensor:
    """Follows complex and polar in TensorFactories.cpp."""
    return allocate(elementwise([first, second], first.dtype.to_complex()))

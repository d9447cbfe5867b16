"""Batch, layer, group and RMS normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

from oomcheck.cuda.rules import accumulator, aten, composite, empty, empty_like, kernel, multiprocessors, scratch
from oomcheck.tracing.layouts import suggested_format
from oomcheck.tracing.symbols import Size, ceil_div, choose, smaller

Gradients = tuple[Tensor | None, ...]


def _check_channels(tensor: Tensor, weight: Tensor | None) -> None:
    if weight is not None and weight.numel() != tensor.shape[1]:
        raise RuntimeError(f"weight should contain {tensor.shape[1]} elements not {weight.numel()}")


@composite("batch_norm")
def _batch_norm(
    tensor: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    _check_channels(tensor, weight)
    affine = weight is not None and bias is not None and tensor.dim() >= 3 and tensor.dtype != torch.bfloat16
    if not (cudnn and affine and weight.dtype == accumulator(tensor.dtype) and (training or mean is not None)):
        return aten.native_batch_norm.default(tensor, weight, bias, mean, var, training, momentum, eps)[0]
    dense = tensor.contiguous(memory_format=suggested_format(tensor))
    return aten.cudnn_batch_norm.default(dense, weight, bias, mean, var, training, momentum, eps)[0]


@kernel("cudnn_batch_norm")
def _cudnn_batch_norm(tensor: Tensor, weight: Tensor, bias: Any, mean: Any, var: Any, training: bool, *_: Any) -> Any:
    output = empty(tensor.shape, tensor.dtype, suggested_format(tensor))
    shape = (tensor.shape[1] if training else 0,)
    return output, empty(shape, weight.dtype), empty(shape, weight.dtype), empty((0,), torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(tensor: Tensor, gradient: Tensor, weight: Tensor, *_: Any) -> Gradients:
    _gradient = gradient.contiguous(memory_format=suggested_format(tensor))
    return empty(tensor.shape, tensor.dtype, suggested_format(tensor)), empty_like(weight), empty_like(weight)


@kernel("native_batch_norm")
def _native_batch_norm(tensor: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_like(tensor), *(empty(tensor.shape[1:2], accumulator(tensor.dtype)) for _ in range(2))


@kernel("native_batch_norm_backward")
def _native_batch_norm_backward(gradient: Tensor, tensor: Tensor, weight: Tensor | None, *rest: Any) -> Gradients:
    wanted, dtype = rest[-1], accumulator(tensor.dtype) if weight is None else weight.dtype
    if tensor.is_contiguous() and gradient.is_contiguous():
        of_input = empty(tensor.shape, tensor.dtype) if wanted[0] else None
        return of_input, *(empty(tensor.shape[1:2], dtype) if each else None for each in wanted[1:])
    channels_last = all(each.movedim(1, -1).is_contiguous() for each in (tensor, gradient))
    if not channels_last:
        _flat = [each.reshape(*each.shape[:2], -1) for each in (tensor, gradient)]
    _sums = [empty(tensor.shape[1:2], accumulator(tensor.dtype)) for _ in range(2)]
    affine = [empty(tensor.shape[1:2], dtype) if each else None for each in wanted[1:]]
    _flat = []
    if not wanted[0]:
        return None, *affine
    if channels_last:
        return empty_like(tensor), *affine
    return empty(tensor.shape, tensor.dtype, suggested_format(gradient)), *affine


def _row_statistic(tensor: Tensor, normalized: Sequence[Size]) -> Tensor:
    rows = tensor.dim() - len(normalized)
    if list(tensor.shape[rows:]) != list(normalized):
        raise RuntimeError(f"Given normalized_shape={list(normalized)}, but got input of size {list(tensor.shape)}")
    return empty((*tensor.shape[:rows], *[1] * len(normalized)), accumulator(tensor.dtype))


@kernel("native_layer_norm")
def _layer_norm(tensor: Tensor, normalized: Sequence[Size], *_: Any) -> tuple[Tensor, ...]:
    dense = tensor.contiguous()
    return empty_like(dense), _row_statistic(dense, normalized), _row_statistic(dense, normalized)


def _row_gradients(
    gradient: Tensor, tensor: Tensor, normalized: Sequence[Size], wanted: Sequence[bool], weight: Any
) -> Any:
    dense = tensor.contiguous()
    dtype = tensor.dtype if weight is None else weight.dtype
    results = [
        empty_like(dense) if wanted[0] else None,
        *(empty(normalized, dtype) if each else None for each in wanted[1:]),
    ]
    _gradient = gradient.contiguous()
    width = math.prod(normalized)
    rows = tensor.numel() // width
    if width // 32 < multiprocessors() // 2:
        # Very many narrow rows are first summed in blocks.
        blocks = smaller(ceil_div(rows, 32), 32768 // ceil_div(width, 32))
        _partials = [scratch(choose(rows > 65536, blocks * width * dtype.itemsize, 0)) for each in wanted[1:] if each]
    return tuple(results)


@kernel("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    tensor: Tensor,
    normalized: Sequence[Size],
    mean: Any,
    rstd: Any,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> Gradients:
    return _row_gradients(gradient, tensor, normalized, wanted, weight)


@composite("_fused_rms_norm")
def _choose_fused_rms_norm(*args: Any) -> Any:
    return aten._fused_rms_norm.default._op_dk(DispatchKey.AutogradCUDA, *args)


@kernel("_fused_rms_norm")
def _rms_norm(tensor: Tensor, normalized: Sequence[Size], *_: Any) -> tuple[Tensor, ...]:
    dense = tensor.contiguous()
    return empty_like(dense), _row_statistic(dense, normalized)


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor, tensor: Tensor, normalized: Any, rstd: Any, weight: Any, wanted: Any
) -> Gradients:
    return _row_gradients(gradient, tensor, normalized, wanted, weight)


@kernel("native_group_norm")
def _group_norm(
    tensor: Tensor, weight: Any, bias: Any, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> Any:
    dense = tensor.contiguous()
    results = empty_like(dense), empty((batch, groups), tensor.dtype), empty((batch, groups), tensor.dtype)
    if weight is not None or bias is not None:
        _scale_and_shift = [empty((batch, channels), accumulator(tensor.dtype)) for _ in range(2)]
    return results


@kernel("native_group_norm_backward")
def _group_norm_backward(
    gradient: Tensor, tensor: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *rest: Any
) -> Gradients:
    batch, channels, _, groups, wanted = rest
    _gradient, dense = gradient.contiguous(), tensor.contiguous()
    results = empty_like(dense) if wanted[0] else None, *(empty_like(weight) if each else None for each in wanted[1:])
    widths = [channels] * 2 + ([channels] * (weight is not None) + [groups] * 2 if wanted[0] else [])
    _sums = [empty((batch, width), accumulator(tensor.dtype)) for width in widths]
    return results


@composite("_weight_norm")
def _choose_weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    direction, length = direction.contiguous(), length.contiguous()
    if dim in (0, direction.dim() - 1) and torch.float16 not in (direction.dtype, length.dtype):
        return aten._weight_norm_interface.default(direction, length, dim)[0]
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


@kernel("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    return empty_like(direction), empty_like(length, accumulator(length.dtype))


@kernel("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, *_: Any) -> Gradients:
    return empty_like(direction), empty_like(length)

"""Batch, layer, group and RMS normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels.reductions import power_of_two, stage
from oomcheck.cuda.rules import (
    HALF,
    TORCH,
    accumulator,
    aten,
    composite,
    empty,
    empty_like,
    kernel,
    multiprocessors,
    scratch,
)
from oomcheck.meta.layouts import suggested_format
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, smaller

Gradients = tuple[Tensor | None, ...]


def _check_channels(tensor: Tensor, weight: Tensor | None) -> None:
    if weight is not None and weight.numel() != tensor.shape[1]:
        raise RuntimeError(f"weight should contain {tensor.shape[1]} elements not {weight.numel()}")


def _suits_cudnn(tensor: Tensor, weight: Tensor | None) -> bool:
    """Follows _select_batch_norm_backend in Normalization.cpp."""
    usable = torch.backends.cudnn.enabled and tensor.dim() >= 3 and tensor.dtype != torch.bfloat16
    return usable and weight is not None and weight.dtype == accumulator(tensor.dtype)


@composite("batch_norm")
def _batch_norm(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    """Chooses between cuDNN and PyTorch's own kernel. Follows _batch_norm_impl_index in Normalization.cpp."""
    _check_channels(tensor, weight)
    if not (cudnn and bias is not None and _suits_cudnn(tensor, weight) and (training or mean is not None)):
        return aten.native_batch_norm.default(tensor, weight, bias, mean, var, training, momentum, eps)[0]
    dense = tensor.contiguous(memory_format=suggested_format(tensor))
    return aten.cudnn_batch_norm.default(dense, weight, bias, mean, var, training, momentum, eps)[0]


@kernel("cudnn_batch_norm")
def _cudnn_batch_norm(
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    """Follows cudnn_batch_norm in cudnn/BatchNorm.cpp. cuDNN's workspace and reserve are taken to be empty."""
    output = empty(tensor.shape, tensor.dtype, suggested_format(tensor))
    shape = (tensor.shape[1] if training else 0,)
    return output, empty(shape, weight.dtype), empty(shape, weight.dtype), empty((0,), torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(tensor: Tensor, gradient: Tensor, weight: Tensor, *_: Any) -> Gradients:
    """Follows cudnn_batch_norm_backward in cudnn/BatchNorm.cpp."""
    _gradient = gradient.contiguous(memory_format=suggested_format(tensor))
    return empty(tensor.shape, tensor.dtype, suggested_format(tensor)), empty_like(weight), empty_like(weight)


def _is_channels_last(tensor: Tensor) -> bool:
    """Follows batch_norm_choose_impl in cuda/Normalization.cu."""
    if tensor.is_contiguous():
        return bool(tensor.stride(1) == 1)
    return tensor.dim() > 3 and tensor.movedim(1, -1).is_contiguous()


def _stage_by_channel(tensor: Tensor, sums: int) -> None:
    """The buffer of the channels-last kernel, for eight or more blocks that share a channel.

    Follows flexible_launch_configs in cuda/Normalization.cuh, whose constants these are.
    """
    channels = tensor.shape[1]
    rows = tensor.numel() // channels
    down = power_of_two(ceil_div(rows, 16), 512 // power_of_two(channels, 32))
    blocks = smaller(ceil_div(rows, 16 * down), 128)
    staged = choose(blocks >= 8, 1, 0)
    _sums = scratch(staged * sums * channels * blocks * accumulator(tensor.dtype).itemsize)
    _semaphores = scratch(staged * 4 * ceil_div(channels, power_of_two(channels, 512 // down)))


def _per_channel(tensor: Tensor, dtype: torch.dtype, wanted: Sequence[bool] = (True, True)) -> list[Any]:
    return [empty(tensor.shape[1:2], dtype) if each else None for each in wanted]


@kernel("native_batch_norm", "_native_batch_norm_legit")
def _native_batch_norm(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    """Follows batch_norm_cuda and batch_norm_mean_var in cuda/Normalization.cu."""
    wide = accumulator(tensor.dtype)
    results = empty_like(tensor), *_per_channel(tensor, wide)
    if training and _is_channels_last(tensor) and (tensor.dim() < 5 or tensor.is_contiguous()):
        _stage_by_channel(tensor, 4)
    elif training and not tensor.is_contiguous():
        read = tensor.to(wide) if tensor.dtype == torch.bfloat16 else tensor
        stage(read, set(range(tensor.dim())) - {1}, 4 * wide.itemsize)
    if not tensor.is_contiguous() and not _is_channels_last(tensor):
        _stand_ins = [empty((), wide) for each in (weight, bias) if each is None]
    return results


@kernel("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """Follows _batch_norm_legit_no_stats_cuda in cuda/Normalization.cu."""
    return _native_batch_norm(tensor, weight, bias, None, None, *rest)


def _flattened(*tensors: Tensor) -> list[Tensor]:
    return [each.reshape(*each.shape[:2], -1) for each in tensors]


@kernel("native_batch_norm_backward")
def _native_batch_norm_backward(gradient: Tensor, tensor: Tensor, weight: Tensor | None, *rest: Any) -> Gradients:
    """Follows batch_norm_backward_cuda in cuda/Normalization.cu."""
    wanted, dtype = rest[-1], accumulator(tensor.dtype) if weight is None else weight.dtype
    training = rest[-3]
    if not training and not any(wanted[1:]):
        return empty(tensor.shape, tensor.dtype), None, None
    if wanted[0] and not _is_channels_last(tensor):
        _flat = _flattened(tensor, gradient)
        return empty(tensor.shape, tensor.dtype), *_per_channel(tensor, dtype, wanted[1:])
    both_last = _is_channels_last(tensor) and _is_channels_last(gradient)
    flat = [] if both_last else _flattened(tensor, gradient)
    _sums, affine = _per_channel(tensor, accumulator(tensor.dtype)), _per_channel(tensor, dtype, wanted[1:])
    if both_last:
        _stage_by_channel(tensor, 2)
    del flat
    if weight is None and training and not both_last:
        _one = empty((), dtype)
    memory_format = suggested_format(tensor) if training else None
    return empty(tensor.shape, tensor.dtype, memory_format) if wanted[0] else None, *affine


@kernel("batch_norm_stats")
def _batch_norm_stats(tensor: Tensor, eps: float) -> tuple[Tensor, ...]:
    """This and the next four make up `SyncBatchNorm`. Follows batch_norm_stats_cuda in cuda/Normalization.cu."""
    results = _per_channel(tensor, accumulator(tensor.dtype))
    if _is_channels_last(tensor):
        _stage_by_channel(tensor, 4)
    else:
        _flat = _flattened(tensor)
    return tuple(results)


@kernel("batch_norm_gather_stats_with_counts")
def _batch_norm_gather_stats(tensor: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Follows batch_norm_gather_stats_cuda_template in cuda/Normalization.cuh."""
    return tuple(_per_channel(tensor, accumulator(tensor.dtype)))


@kernel("batch_norm_elemt")
def _batch_norm_elements(tensor: Tensor, *_: Any) -> Tensor:
    """Follows batch_norm_elemt_cuda in cuda/Normalization.cu."""
    return empty_like(tensor)


@kernel("batch_norm_backward_reduce")
def _batch_norm_backward_reduce(
    gradient: Tensor, tensor: Tensor, mean: Tensor, _: Tensor, weight: Tensor | None, *wanted: bool
) -> Gradients:
    """Follows batch_norm_backward_reduce_cuda in cuda/Normalization.cu."""
    dtype = mean.dtype if weight is None else weight.dtype
    if _is_channels_last(tensor) and _is_channels_last(gradient):
        sums, affine = _per_channel(tensor, mean.dtype), _per_channel(tensor, dtype, [weight is not None] * 2)
        _stage_by_channel(tensor, 2)
        return *sums, *affine
    _flat = _flattened(tensor, gradient)
    return *_per_channel(tensor, mean.dtype, wanted[:1] * 2), *_per_channel(tensor, dtype, wanted[1:])


@kernel("batch_norm_backward_elemt")
def _batch_norm_backward_elements(gradient: Tensor, tensor: Tensor, *_: Any) -> Tensor:
    """Follows batch_norm_backward_elemt_cuda in cuda/Normalization.cu."""
    if _is_channels_last(tensor) and _is_channels_last(gradient):
        return empty_like(tensor)
    _flat = _flattened(tensor, gradient)
    return empty(tensor.shape, tensor.dtype)


@kernel("_batch_norm_with_update")
def _batch_norm_with_update(
    tensor: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, var: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    """Follows _batch_norm_with_update_cuda in cuda/Normalization.cu."""
    if bias is not None and _suits_cudnn(tensor, weight):
        return _cudnn_batch_norm(tensor, weight, bias, mean, var, True)
    return *_native_batch_norm(tensor, weight, bias, mean, var, True), empty((0,), torch.uint8)


@kernel("batch_norm_backward")
def _batch_norm_backward(gradient: Tensor, tensor: Tensor, weight: Tensor, *rest: Any) -> Gradients:
    """Follows _new_batch_norm_backward_cuda in cuda/Normalization.cu."""
    if _suits_cudnn(tensor, weight):
        return _cudnn_batch_norm_backward(tensor, gradient, weight)
    return _native_batch_norm_backward(gradient, tensor, weight, *rest[:-1])


def _dense_tensors(*values: object) -> list[Tensor]:
    return [value.contiguous() for value in values if isinstance(value, Tensor)]


def _row_statistic(tensor: Tensor, normalized: Sequence[Size]) -> Tensor:
    """A tensor with one number for each row that is normalised."""
    rows = tensor.dim() - len(normalized)
    if list(tensor.shape[rows:]) != list(normalized):
        raise RuntimeError(f"Given normalized_shape={list(normalized)}, but got input of size {list(tensor.shape)}")
    return empty((*tensor.shape[:rows], *[1] * len(normalized)), accumulator(tensor.dtype))


@kernel("native_layer_norm")
def _layer_norm(tensor: Tensor, normalized: Sequence[Size], *rest: Any) -> tuple[Tensor, ...]:
    """Follows layer_norm_cuda in cuda/layer_norm_kernel.cu."""
    dense, _affine = tensor.contiguous(), _dense_tensors(*rest)
    return empty_like(dense), _row_statistic(dense, normalized), _row_statistic(dense, normalized)


def _row_gradients(
    gradient: Tensor, tensor: Tensor, normalized: Sequence[Size], wanted: Sequence[bool], *affine: Tensor | None
) -> Gradients:
    """The gradients of a layer norm or an RMS norm.

    Follows layer_norm_backward_cuda in cuda/layer_norm_kernel.cu. The sums in blocks are newer than 2.6, and their
    bounds are held to the mock GPU.
    """
    dense, _affine, weight = tensor.contiguous(), _dense_tensors(*affine), affine[0]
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
        many = choose(rows > 65536, 1, 0)
        size = (accumulator(dtype) if TORCH >= (2, 16) else dtype).itemsize
        _partials = [scratch(many * blocks * width * size) for each in wanted[1:] if each]
        _sum = scratch(many * width * dtype.itemsize)
        stage(dense.as_strided((blocks, width), (width, 1)), {0}, accumulator(dtype).itemsize, many)
    return tuple(results)


@kernel("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    tensor: Tensor,
    normalized: Sequence[Size],
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    """Follows layer_norm_backward_cuda in cuda/layer_norm_kernel.cu."""
    return _row_gradients(gradient, tensor, normalized, wanted, weight, bias)


@kernel("_fused_rms_norm")
def _rms_norm(tensor: Tensor, normalized: Sequence[Size], *rest: Any) -> tuple[Tensor, ...]:
    """Layer norm without a mean. The kernel is newer than 2.6, and this is held to the mock GPU."""
    dense, _weight = tensor.contiguous(), _dense_tensors(*rest)
    return empty_like(dense), _row_statistic(dense, normalized)


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor,
    tensor: Tensor,
    normalized: Sequence[Size],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    """As layer norm's backward. The kernel is newer than 2.6, and this is held to the mock GPU."""
    return _row_gradients(gradient, tensor, normalized, wanted, weight)


def _group_format(tensor: Tensor) -> torch.memory_format:
    return suggested_format(tensor) if TORCH >= (2, 15) else torch.contiguous_format


@kernel("native_group_norm")
def _group_norm(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    """Follows native_group_norm in group_norm.cpp and GroupNormKernelImplInternal in cuda/group_norm_kernel.cu."""
    dense = tensor.contiguous(memory_format=_group_format(tensor))
    results = empty_like(dense), empty((batch, groups), tensor.dtype), empty((batch, groups), tensor.dtype)
    if tensor.dtype in HALF and TORCH >= (2, 14):
        _wide = [empty((batch, groups), torch.float32) for _ in range(2)]
    if (weight is not None or bias is not None) and area != 1:
        _scale_and_shift = [empty((batch, channels), accumulator(tensor.dtype)) for _ in range(2)]
    return results


@kernel("native_group_norm_backward")
def _group_norm_backward(
    gradient: Tensor, tensor: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    """Follows GroupNormBackwardKernelImplInternal and GroupNorm1dBackward in cuda/group_norm_kernel.cu."""
    batch, channels, area, groups, wanted = rest
    _gradient, dense = (each.contiguous(memory_format=_group_format(tensor)) for each in (gradient, tensor))
    results = (
        empty_like(dense) if wanted[0] else None,
        *(empty((channels,), (tensor if weight is None else weight).dtype) if each else None for each in wanted[1:]),
    )
    widths = [channels] * 2 + ([channels] * (weight is not None) + [groups] * 2 if wanted[0] else [])
    if area == 1:
        widths = [groups] * 2 * wanted[0]
    _sums = [empty((batch, width), accumulator(tensor.dtype)) for width in widths]
    return results


@composite("_weight_norm")
def _choose_weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """Chooses the fused kernel where a GPU would. Follows _weight_norm in WeightNorm.cpp."""
    direction, length = direction.contiguous(), length.contiguous()
    if dim in (0, direction.dim() - 1) and torch.float16 not in (direction.dtype, length.dtype):
        return aten._weight_norm_interface.default(direction, length, dim)[0]
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


@kernel("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Follows weight_norm_cuda in cuda/WeightNorm.cu."""
    return empty_like(direction), empty_like(length, accumulator(length.dtype))


@kernel("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, *_: Any) -> Gradients:
    """Follows weight_norm_backward_cuda in cuda/WeightNorm.cu."""
    return empty_like(direction), empty_like(length)

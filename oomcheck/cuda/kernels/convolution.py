"""Convolutions: the layout that cuDNN works in, the copies made to reach it, and an estimate of its workspace."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels import native_convolution
from oomcheck.cuda.rules import HALF, empty, kernel, scratch
from oomcheck.guesses import stated
from oomcheck.meta.layouts import suggested_format
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size, hint, round_up
from oomcheck.trace.format import Certainty

ESTIMATED = (
    "cuDNN's convolution workspaces are estimated from the sizes of the operands. They never cause a failure, since "
    "cuDNN takes a smaller plan when one does not fit."
)
_TRIAL_FACTOR = 24
"""An estimate from one public report, in which a plan asked for 24 times its input. Benchmark mode tries such plans."""


def _memory_format(tensor: Tensor, weight: Tensor) -> torch.memory_format:
    """Follows cudnn_conv_suggest_memory_format in ConvUtils.h."""
    formats = {suggested_format(tensor), suggested_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats and tensor.dtype != torch.float64 else torch.contiguous_format


def _converted_bytes(tensor: Tensor) -> Size:
    """The bytes of a channels-last copy. Tensor cores read channels in groups of 16 bytes."""
    channels = round_up(tensor.shape[1], 16 // tensor.dtype.itemsize)
    return tensor.shape[0] * channels * math.prod(tensor.shape[2:]) * tensor.dtype.itemsize


def _workspace(tensor: Tensor, weight: Tensor, output: Tensor, groups: int, stride: Sequence[Size]) -> None:
    """An estimate of cuDNN's workspace: channels-last copies of the operands.

    When it is taken follows run_conv_plan and generate_and_filter_plans in cudnn/Conv_v8.cpp.
    """
    channels_last = _memory_format(tensor, weight) != torch.contiguous_format
    if groups > 1 and groups == tensor.shape[1] and not channels_last:
        return
    current().guess(stated(ESTIMATED))
    if all(hint(size) == 1 for size in (*weight.shape[2:], *stride)):
        return
    if torch.backends.cudnn.benchmark:
        scratch(_TRIAL_FACTOR * (_converted_bytes(tensor) + _converted_bytes(output)), Certainty.TRIAL)
    converted = [weight] if channels_last else [weight, tensor, output] if tensor.dtype in HALF else [weight, tensor]
    scratch(sum(map(_converted_bytes, converted)), Certainty.ELASTIC)


def _each(values: Sequence[Size], count: int) -> Sequence[Size]:
    return list(values) * count if len(values) == 1 else values


def _suits_cudnn(stride: Sequence[Size], output_padding: Sequence[Size]) -> bool:
    """Follows use_cudnn and is_output_padding_big in Convolution.cpp."""
    rank = max(len(stride), len(output_padding))
    pairs = zip(_each(stride, rank)[::-1], _each(output_padding, rank)[::-1], strict=False)
    return torch.backends.cudnn.enabled and all(extra < step for step, extra in pairs)


@kernel("convolution", "_convolution")
def _convolution(
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: int,
    *_: Any,
) -> Tensor:
    """Follows _convolution in Convolution.cpp and cudnn_convolution in cudnn/ConvShared.cpp."""
    if tensor.dim() != weight.dim() or tensor.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
        raise RuntimeError(f"a convolution with weight {list(weight.shape)} cannot take input {list(tensor.shape)}")
    if tensor.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({tensor.dtype}) and weight type ({weight.dtype}) should be the same")
    if tensor.dim() == 3:
        geometry = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *output_padding], groups
        return _convolution(tensor.contiguous().unsqueeze(2), weight.unsqueeze(2), bias, *geometry).squeeze(2)
    shape = [tensor.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    settings = (_each(values, tensor.dim() - 2) for values in (stride, padding, dilation, output_padding))
    for size, width, step, pad, spacing, extra in zip(tensor.shape[2:], weight.shape[2:], *settings, strict=True):
        reach = spacing * (width - 1) + 1
        if not transposed and size + 2 * pad < reach:
            raise RuntimeError(f"Kernel size ({reach}) can't be greater than actual input size ({size + 2 * pad})")
        shape.append(
            (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
        )
    if not _suits_cudnn(stride, output_padding):
        how = native_convolution.Geometry(stride, padding, dilation, transposed, groups)
        return native_convolution.forward(tensor, weight, bias is not None, shape, how)
    memory_format = _memory_format(tensor, weight)
    tensor = tensor.contiguous(memory_format=memory_format)
    output = empty(shape, tensor.dtype, memory_format)
    _workspace(tensor, weight.contiguous(memory_format=memory_format), output, groups, stride)
    return output


@kernel("convolution_backward")
def _backward(
    gradient: Tensor,
    tensor: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[Size] | None,
    stride: Sequence[Size],
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    """Follows convolution_backward in Convolution.cpp and cudnn_convolution_backward in cudnn/ConvShared.cpp."""
    padding, dilation, transposed, output_padding, groups, wanted = rest
    if tensor.dim() == 3:
        gradient, tensor, weight = (each.unsqueeze(2) for each in (gradient, tensor.contiguous(), weight))
        *first, of_bias = _backward(gradient, tensor, weight, bias_sizes, stride, *rest)
        return *(each if each is None else each.squeeze(2) for each in first), of_bias
    if not _suits_cudnn(stride, output_padding):
        how = native_convolution.Geometry(stride, padding, dilation, transposed, groups)
        return tuple(native_convolution.backward(gradient, tensor, weight, wanted, how))
    memory_format = _memory_format(tensor, weight)

    def operand_gradients() -> list[Tensor | None]:
        dense, dense_gradient = (each.contiguous(memory_format=memory_format) for each in (tensor, gradient))
        # `to` copies where sizes of 1 leave the format open.
        if not transposed and suggested_format(dense_gradient) != memory_format:
            dense_gradient = empty(gradient.shape, gradient.dtype, memory_format)
        results: list[Tensor | None] = [None, None]
        if wanted[0]:
            results[0] = empty(tensor.shape, tensor.dtype, memory_format)
            _workspace(dense, weight.contiguous(memory_format=memory_format), dense_gradient, groups, stride)
        if wanted[1]:
            results[1] = empty(weight.shape, tensor.dtype, memory_format)
            _workspace(dense, weight, dense_gradient, groups, stride)
        return results

    return *operand_gradients(), gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None

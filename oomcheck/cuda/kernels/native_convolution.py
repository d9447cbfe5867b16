"""PyTorch's own convolutions, which run when cuDNN is switched off.

All but the depthwise ones unfold one sample at a time into a matrix of columns, and multiply that. Files are
cuda/ConvolutionMM2d.cu, cuda/NaiveDilatedConvolution.cu and cuda/NaiveConvolutionTranspose2d.cu, with its 3d twin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from oomcheck.cuda.kernels.blas import use_cublas
from oomcheck.cuda.rules import aten, empty, noted
from oomcheck.meta.symbolic.sizes import Size, hint

_COLUMNS = "Without cuDNN, a convolution unfolds a sample into columns: channels x kernel volume x positions."


class Geometry(NamedTuple):
    stride: Sequence[Size]
    padding: Sequence[Size]
    dilation: Sequence[Size]
    transposed: bool
    groups: int

    def is_plain_2d(self, weight: Tensor) -> bool:
        """Whether _select_conv_backend, in Convolution.cpp, picks Slow2d."""
        return weight.dim() == 4 and not self.transposed and all(hint(each) == 1 for each in self.dilation)

    def is_pointwise(self, weight: Tensor) -> bool:
        """Whether a sample is its own columns."""
        ones = (*weight.shape[2:], *self.stride, *self.dilation)
        return all(hint(each) == 1 for each in ones) and not any(map(hint, self.padding))

    def is_depthwise(self, tensor: Tensor) -> bool:
        return not self.transposed and self.groups > 1 and self.groups == tensor.shape[1]


def _columns(weight: Tensor, positions: Tensor) -> Tensor:
    """`positions` is the output, or the input of a transposed convolution."""
    return noted((math.prod(weight.shape[1:]), math.prod(positions.shape[2:])), weight.dtype, _COLUMNS)


def _group(tensor: Tensor, groups: int) -> Tensor:
    """One group's channels. Follows subtensor in Convolution.cpp."""
    return tensor.narrow(1, 0, tensor.shape[1] // groups).contiguous()


def _forward_of_group(tensor: Tensor, weight: Tensor, biased: bool, shape: Sequence[Size], how: Geometry) -> Tensor:
    """Follows slow_conv2d_forward, slow_conv_dilated_all_cuda_template and slow_conv_transpose2d_out_cuda_template."""
    output = empty(shape, tensor.dtype)
    if not (how.is_plain_2d(weight) and how.is_pointwise(weight)):
        _unfolded = _columns(weight, tensor if how.transposed else output)
    if how.transposed and biased:
        _ones = empty(shape[2:], tensor.dtype)
    use_cublas()
    return output


def forward(tensor: Tensor, weight: Tensor, biased: bool, shape: Sequence[Size], how: Geometry) -> Tensor:
    """Follows _convolution in Convolution.cpp, which runs the groups one by one and joins their results."""
    tensor, weight = tensor.contiguous(), weight.contiguous()
    if how.is_depthwise(tensor):
        return empty(shape, tensor.dtype)
    shape, weight = (shape[0], shape[1] // how.groups, *shape[2:]), weight[: weight.shape[0] // how.groups]
    outputs = [_forward_of_group(_group(tensor, how.groups), weight, biased, shape, how) for _ in range(how.groups)]
    return outputs[0] if how.groups == 1 else aten.cat.default(outputs, 1)


def _backward_of_group(
    gradient: Tensor, tensor: Tensor, weight: Tensor, wanted: Sequence[bool], how: Geometry
) -> list[Tensor | None]:
    """Follows slow_conv2d_backward_out_cuda, slow_conv_dilated2d_backward_cuda and their twins."""
    shapes = tensor.shape, weight.shape, gradient.shape[1:2]
    results = [empty(shape, tensor.dtype) if each else None for shape, each in zip(shapes, wanted, strict=True)]
    if any(wanted[:2]) and not (how.transposed and how.is_pointwise(weight)):
        _unfolded = _columns(weight, tensor if how.transposed else gradient)
    if wanted[2] and not how.transposed and not how.is_plain_2d(weight):
        empty(shapes[2], tensor.dtype)
    use_cublas()
    return results


def _depthwise_backward(
    gradient: Tensor, tensor: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Follows conv_depthwise2d_backward_cuda_out in cuda/DepthwiseConv2d.cu."""
    _gradient, dense = gradient.contiguous(), tensor.contiguous() if wanted[1] else None
    of_weight = empty(weight.shape, tensor.dtype) if wanted[1] else None
    del dense
    return [empty(tensor.shape, tensor.dtype) if wanted[0] else None, of_weight]


def backward(
    gradient: Tensor, tensor: Tensor, weight: Tensor, wanted: Sequence[bool], how: Geometry
) -> list[Tensor | None]:
    """The gradients of the input, the weight and the bias. Follows convolution_backward in Convolution.cpp."""
    if how.is_depthwise(tensor):
        return [
            *_depthwise_backward(gradient, tensor, weight, wanted),
            gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None,
        ]
    tensor, weight = tensor.contiguous(), weight.contiguous()
    weight = weight[: weight.shape[0] // how.groups]
    parts = [
        _backward_of_group(_group(gradient, how.groups), _group(tensor, how.groups), weight, wanted, how)
        for _ in range(how.groups)
    ]
    if how.groups == 1:
        return parts[0]
    by_operand = zip(zip(*parts, strict=True), (1, 0, 0), wanted, strict=True)
    return [aten.cat.default(pieces, dim) if each else None for pieces, dim, each in by_operand]

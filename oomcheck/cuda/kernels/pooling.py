"""Pooling, resampling and unfolding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import aten, composite, empty, kernel
from oomcheck.meta.layouts import dense_strides, suggested_format
from oomcheck.meta.symbolic.sizes import Size, choose, hint


def _pooled(
    tensor: Tensor,
    rank: int,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
) -> list[Size]:
    """The shape of a pooling's result. Follows pooling_output_shape_pad_lr in Pool.h."""
    shape = list(tensor.shape[:-rank])
    settings = (list(each) for each in (window, stride or window, padding, dilation))
    spread = (each * rank if len(each) == 1 else each for each in settings)
    for size, width, step, pad, spacing in zip(tensor.shape[-rank:], *spread, strict=True):
        count = (size + 2 * pad - spacing * (width - 1) - 1 + (step - 1 if ceil else 0)) // step + 1
        shape.append(choose((count - 1) * step >= size + pad, count - 1, count) if ceil else count)
        if shape[-1] < 1:
            raise RuntimeError(f"Given input size {list(tensor.shape)}, the pooled output size is too small")
    return shape


def _format(tensor: Tensor, rank: int) -> torch.memory_format:
    return suggested_format(tensor) if tensor.dim() == rank + 2 else torch.contiguous_format


def _register(rank: int) -> None:
    """Registers the rules of poolings over this many dimensions."""

    @kernel(f"max_pool{rank}d_with_indices")
    def maximum(
        tensor: Tensor,
        window: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil: bool = False,
    ) -> tuple[Tensor, ...]:
        """Follows max_pool2d_with_indices_out_cuda in cuda/DilatedMaxPool2d.cu, and its 3d twin."""
        shape, memory_format = _pooled(tensor, rank, window, stride, padding, dilation, ceil), _format(tensor, rank)
        results = empty(shape, tensor.dtype, memory_format), empty(shape, torch.int64, memory_format)
        tensor.contiguous(memory_format=memory_format)
        return results

    @kernel(f"max_pool{rank}d_with_indices_backward", *(["avg_pool2d_backward"] if rank == 2 else []))
    def backward(gradient: Tensor, tensor: Tensor, *_: Any) -> Tensor:
        """Follows max_pool2d_with_indices_backward_out_cuda in cuda/DilatedMaxPool2d.cu, and its twins."""
        memory_format = _format(tensor, rank)
        result = empty(tensor.shape, tensor.dtype, memory_format)
        read = (tensor, gradient) if rank == 2 else (gradient,)
        _dense = [each.contiguous(memory_format=memory_format) for each in read]
        return result

    @kernel(f"avg_pool{rank}d")
    def average(
        tensor: Tensor,
        window: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil: bool = False,
        *_: Any,
    ) -> Tensor:
        """Follows avg_pool2d_out_cuda in cuda/AveragePool2d.cu, and its 3d twin."""
        return _resampled(tensor, _pooled(tensor, rank, window, stride, padding, (1,), ceil)[-rank:], rank == 2)

    @kernel(f"_adaptive_avg_pool{rank}d")
    def adaptive_average(tensor: Tensor, size: Sequence[Size]) -> Tensor:
        """Follows adaptive_avg_pool2d_out_cuda_template in cuda/AdaptiveAveragePooling.cu, and its 3d twin."""
        if tensor.dim() == rank + 1 or (rank == 2 and _format(tensor, 2) == torch.channels_last):
            return empty((*tensor.shape[:-rank], *size), tensor.dtype, _format(tensor, rank))
        return _resampled(tensor, size, False)

    @kernel(f"adaptive_max_pool{rank}d")
    def adaptive_maximum(tensor: Tensor, size: Sequence[Size]) -> tuple[Tensor, Tensor]:
        """Follows adaptive_max_pool2d_out_cuda in cuda/AdaptiveMaxPooling2d.cu, and its 3d twin."""
        shape, memory_format = (*tensor.shape[:-rank], *size), _format(tensor, 2) if rank == 2 else None
        results = empty(shape, tensor.dtype, memory_format), empty(shape, torch.int64, memory_format)
        if tensor.dim() == rank + 2:
            _dense = [each.contiguous() for each in (tensor, *results)]
        return results

    @kernel(f"max_unpool{rank}d")
    def unpool(tensor: Tensor, indices: Tensor, size: Sequence[Size], *_: Any) -> Tensor:
        """Follows max_unpooling2d_forward_out_cuda in cuda/MaxUnpooling.cu, and its 3d twin."""
        _dense = tensor.contiguous(), indices.contiguous()
        return empty((*tensor.shape[:-rank], *size), tensor.dtype)

    @kernel(f"fractional_max_pool{rank}d")
    def fractional(tensor: Tensor, window: Sequence[int], size: Sequence[Size], draws: Tensor) -> tuple[Tensor, Tensor]:
        """Follows fractional_max_pool2d_out_cuda in cuda/FractionalMaxPool2d.cu, and its 3d twin."""
        shape = (*tensor.shape[:-rank], *size)
        return empty(shape, tensor.dtype), empty(shape, torch.int64)

    @kernel(f"fractional_max_pool{rank}d_backward")
    def fractional_backward(gradient: Tensor, tensor: Tensor, *_: Any) -> Tensor:
        """Follows fractional_max_pool2d_backward_cuda in cuda/FractionalMaxPool2d.cu, and its 3d twin."""
        return empty(tensor.shape, tensor.dtype)


_register(2)
_register(3)


def _resampled(tensor: Tensor, size: Sequence[Size], keeps_format: bool = True) -> Tensor:
    """A result with these last sizes, made while the input is held dense."""
    memory_format = _format(tensor, len(size)) if keeps_format else torch.contiguous_format
    result = empty((*tensor.shape[: -len(size)], *size), tensor.dtype, memory_format)
    tensor.contiguous(memory_format=memory_format)
    return result


@kernel("_adaptive_avg_pool2d_backward")
def _adaptive_backward(gradient: Tensor, tensor: Tensor) -> Tensor:
    """Follows adaptive_avg_pool2d_backward_out_cuda_template in cuda/AdaptiveAveragePooling.cu."""
    result = empty(tensor.shape, tensor.dtype, _format(tensor, 2))
    if _format(tensor, 2) == torch.contiguous_format:
        gradient.contiguous()
    return result


@kernel("adaptive_max_pool2d_backward")
def _adaptive_maximum_backward(gradient: Tensor, tensor: Tensor, indices: Tensor) -> Tensor:
    """Follows adaptive_max_pool2d_backward_out_cuda in cuda/AdaptiveMaxPooling2d.cu."""
    result = empty(tensor.shape, tensor.dtype, _format(tensor, 2))
    _dense = [each.contiguous() for each in (gradient, indices, result)]
    return result


@kernel("_adaptive_avg_pool3d_backward", "adaptive_max_pool3d_backward", "avg_pool3d_backward")
@kernel("reflection_pad1d_backward", "reflection_pad2d_backward")
def _plain_backward(gradient: Tensor, tensor: Tensor, *_: Any) -> Tensor:
    """A result and a contiguous gradient.

    Follows adaptive_avg_pool3d_backward_out_cuda_template in cuda/AdaptiveAveragePooling3d.cu, and its like.
    """
    result = empty(tensor.shape, tensor.dtype)
    gradient.contiguous()
    return result


@composite("max_pool1d")
def _max_pool1d(tensor: Tensor, *args: Any) -> Tensor:
    """A GPU always computes the indices. Follows max_pool1d in MaxPooling.cpp."""
    return _max_pool1d_with_indices(tensor, *args)[0]


@composite("max_pool1d_with_indices")
def _max_pool1d_with_indices(
    tensor: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil: bool = False,
) -> tuple[Tensor, Tensor]:
    """Follows max_pool1d_with_indices in Pooling.cpp."""
    settings = [1, *window], [1, *(stride or window)], [0, *padding], [1, *dilation]
    values, indices = aten.max_pool2d_with_indices.default(tensor.unsqueeze(-2), *settings, ceil)
    return values.squeeze(-2), indices.squeeze(-2)


_CHANNELS, _LINEAR_CHANNELS = 4, 16
"""The fewest channels for a channels-last kernel, and for the bilinear forward one. From cuda/UpSampleNearest2d.cu and
cuda/UpSampleBilinear2d.cu."""
_RESAMPLERS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d
    _upsample_bicubic2d_aa upsample_trilinear3d
"""


def _register_resampler(name: str) -> None:
    has_channels_last_kernel = name.endswith(("nearest2d", "exact2d", "bilinear2d"))

    @composite(f"{name}.vec")
    def by_size_or_scale(tensor: Tensor, size: Any, *rest: Any) -> Tensor:
        """Keeps scaled sizes symbolic. Follows compute_output_size in UpSample.cpp."""
        *corners, scales = rest
        if size is None:
            size = [math.floor(length * scale) for length, scale in zip(tensor.shape[2:], scales, strict=True)]
        return getattr(aten, name).default(tensor, size, *corners, *(scales or ()))

    def works_channels_last(tensor: Tensor, least: int) -> bool:
        return has_channels_last_kernel and suggested_format(tensor) == torch.channels_last and tensor.shape[1] >= least

    @kernel(name)
    def forward(tensor: Tensor, size: Sequence[Size], *_: Any) -> Tensor:
        """Follows the `_out_cuda_template` of each method, as in cuda/UpSampleBilinear2d.cu."""
        result = empty((*tensor.shape[:2], *size), tensor.dtype, suggested_format(tensor))
        if works_channels_last(tensor, _LINEAR_CHANNELS if "linear" in name else _CHANNELS):
            tensor.contiguous(memory_format=torch.channels_last)
        elif "nearest" in name or name.endswith("_aa"):
            _dense = result.contiguous(), tensor.contiguous()
        return result

    @kernel(f"{name}_backward")
    def backward(gradient: Tensor, output_size: Sequence[Size], input_size: Sequence[Size], *_: Any) -> Tensor:
        """Follows the `_backward_out_cuda_template` of each method, as in cuda/UpSampleBilinear2d.cu."""
        keeps_format = has_channels_last_kernel or name.endswith(("_aa", "trilinear3d"))
        result = empty(input_size, gradient.dtype, suggested_format(gradient) if keeps_format else None)
        if works_channels_last(gradient, _CHANNELS):
            gradient.contiguous(memory_format=torch.channels_last)
        else:
            _dense = result if name.endswith("_aa") else result.contiguous(), gradient.contiguous()
        return result


for _name in _RESAMPLERS.split():
    _register_resampler(_name)


def _resized_from_like(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """A result that is first made as large as the input and then resized, so that it keeps that
    memory if it is enough.
    """
    result, _dense = empty(tensor.shape, tensor.dtype), tensor.contiguous()
    if math.prod(shape) > tensor.numel():
        return empty(shape, tensor.dtype)
    return result.as_strided(shape, dense_strides(shape))


@kernel("im2col")
def _unfold(
    tensor: Tensor, window: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """Follows im2col_cuda in cuda/Im2Col.cu."""
    *leading, channels, height, width = _pooled(tensor, 2, window, stride, padding, dilation, False)
    return _resized_from_like(tensor, (*leading, channels * math.prod(window), height * width))


@kernel("col2im")
def _fold(tensor: Tensor, size: Sequence[Size], window: Sequence[int], *_: Any) -> Tensor:
    """Follows col2im_cuda in cuda/Col2Im.cu."""
    return _resized_from_like(tensor, (*tensor.shape[:-2], tensor.shape[-2] // math.prod(window), *size))


@kernel("pixel_shuffle")
def _pixel_shuffle(tensor: Tensor, factor: int) -> Tensor:
    """Follows math_pixel_shuffle in PixelShuffle.cpp."""
    *leading, channels, height, width = tensor.shape
    return empty((*leading, channels // factor**2, height * factor, width * factor), tensor.dtype)


@kernel("pixel_unshuffle")
def _pixel_unshuffle(tensor: Tensor, factor: int) -> Tensor:
    """Follows math_pixel_unshuffle in PixelShuffle.cpp."""
    *leading, channels, height, width = tensor.shape
    return empty((*leading, channels * factor**2, height // factor, width // factor), tensor.dtype)


@composite("grid_sampler")
def _choose_sampler(tensor: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """Follows grid_sampler in GridSampler.cpp and cond_cudnn_grid_sampler in GridSamplerUtils.h, which has the bound on
    channels.
    """
    if tensor.dim() == 4 and (mode, padding, corners) == (0, 0, True) and hint(tensor.shape[1]) <= 1024:
        return aten.cudnn_grid_sampler.default(tensor, grid)
    return (aten.grid_sampler_2d if tensor.dim() == 4 else aten.grid_sampler_3d).default(
        tensor, grid, mode, padding, corners
    )


@kernel("grid_sampler_2d", "grid_sampler_3d")
def _sample(tensor: Tensor, grid: Tensor, *_: Any) -> Tensor:
    """Follows grid_sampler_2d_cuda in cuda/GridSampler.cpp."""
    return empty((*tensor.shape[:2], *grid.shape[1:-1]), tensor.dtype)


@kernel("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _sample_backward(gradient: Tensor, tensor: Tensor, grid: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """Follows grid_sampler_2d_backward_cuda in cuda/GridSampler.cpp."""
    return empty(tensor.shape, tensor.dtype) if rest[-1][0] else None, empty(grid.shape, grid.dtype)


@kernel("cudnn_grid_sampler")
def _cudnn_sample(tensor: Tensor, grid: Tensor) -> Tensor:
    """Follows cudnn_grid_sampler_forward in cudnn/GridSampler.cpp."""
    return _sample(tensor, grid.contiguous())


@kernel("cudnn_grid_sampler_backward")
def _cudnn_sample_backward(tensor: Tensor, grid: Tensor, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Follows cudnn_grid_sampler_backward in cudnn/GridSampler.cpp."""
    _gradient = gradient.contiguous() if 0 in map(hint, gradient.stride()) else gradient
    return _sample_backward(gradient, tensor, grid.contiguous(), [True])


@kernel("torchvision::roi_align")
def _roi_align(tensor: Tensor, boxes: Tensor, scale: float, height: Size, width: Size, *_: Any) -> Tensor:
    """torchvision's kernel: a result and a contiguous input. It is not held to torchvision's source."""
    result = empty((boxes.shape[0], tensor.shape[1], height, width), tensor.dtype)
    tensor.contiguous()
    return result


@kernel("torchvision::_roi_align_backward")
def _roi_align_backward(gradient: Tensor, boxes: Tensor, scale: float, height: Size, width: Size, *rest: Any) -> Tensor:
    """torchvision's kernel: one result. It is not held to torchvision's source."""
    return empty(rest[:4], gradient.dtype)

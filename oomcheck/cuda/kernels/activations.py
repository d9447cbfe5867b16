"""Activation functions, dropout, and the element-wise operators that are made of several others."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import allocate, aten, composite, empty, empty_like, kernel
from oomcheck.meta.layouts import elementwise, suggested_format


@kernel("gelu", "softplus", "hardswish", "hardsigmoid", "leaky_relu", "elu", "mish", "threshold", "softshrink")
def _activation(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    """One result, laid out like its input.

    Follows the meta function of each operator in Activation.cpp, such as gelu.
    """
    return allocate(elementwise([tensor], tensor.dtype))


@kernel("hardtanh", "log_sigmoid_backward")
def _like_first(tensor: Tensor, *_: Any) -> Tensor:
    """Follows hardtanh and log_sigmoid_backward_cuda in Activation.cpp."""
    return empty_like(tensor)


@kernel("gelu_backward", "softplus_backward", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward")
@kernel("elu_backward", "mish_backward", "silu_backward", "softshrink_backward", "hardshrink_backward", "_prelu_kernel")
def _activation_backward(*args: Any, **_: Any) -> Tensor:
    """One result, laid out like the operands. Follows gelu_backward in Activation.cpp, and its neighbours."""
    return allocate(elementwise([value for value in args if isinstance(value, Tensor)], args[0].dtype))


@kernel("leaky_relu_backward")
def _leaky_backward(gradient: Tensor, tensor: Tensor, *_: Any) -> Tensor:
    """Follows leaky_relu_backward in Activation.cpp, which takes its layout from the input."""
    return allocate(elementwise([tensor, gradient], gradient.dtype))


@kernel("_prelu_kernel_backward")
def _prelu_backward(gradient: Tensor, tensor: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Follows _prelu_kernel_backward in Activation.cpp. The weight's gradient is input-sized until it is summed."""
    layout = elementwise([tensor, weight, gradient], gradient.dtype)
    return allocate(layout), allocate(layout)


@kernel("glu")
def _glu(tensor: Tensor, dim: int = -1) -> Tensor:
    """Follows glu in GatedLinearUnit.cpp."""
    return allocate(elementwise([tensor.narrow(dim, 0, tensor.shape[dim] // 2)], tensor.dtype))


@kernel("glu_backward")
def _glu_backward(gradient: Tensor, tensor: Tensor, dim: int) -> Tensor:
    """Follows glu_backward_cuda in cuda/Activation.cpp."""
    return empty(tensor.shape, tensor.dtype)


@kernel("log_sigmoid_forward")
def _log_sigmoid(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Follows log_sigmoid_forward_cuda in cuda/Activation.cpp, which leaves its buffer empty."""
    return empty_like(tensor), empty((0,), tensor.dtype)


@composite("dropout")
def _dropout(tensor: Tensor, p: float, train: bool) -> Any:
    """A GPU gets the fused kernel, which saves a mask of bytes. Follows dropout in Dropout.cpp."""
    return aten.native_dropout.default(tensor, p, train)[0] if train and 0 < p < 1 else NotImplemented


@kernel("native_dropout")
def _native_dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Follows dropout_cuda in cuda/Dropout.cu."""
    mask = empty_like(tensor, torch.bool)
    return empty_like(tensor), mask


@kernel("native_dropout_backward")
def _dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Follows dropout_backward_cuda in cuda/Dropout.cu."""
    return empty(gradient.shape, gradient.dtype, suggested_format(gradient))


@kernel("isinf")
def _is_infinite(tensor: Tensor) -> Tensor:
    """Follows isinf in TensorCompare.cpp."""
    return tensor.abs() == 0 if tensor.is_floating_point() else empty_like(tensor, torch.bool)


@kernel("ldexp.Tensor")
def _times_power_of_two(tensor: Tensor, exponents: Tensor) -> Tensor:
    """Follows ldexp in BinaryOps.cpp. Integer exponents have a kernel of their own, as read off the mock GPU."""
    if tensor.is_floating_point() and not exponents.is_floating_point():
        return allocate(elementwise([tensor, exponents], tensor.dtype))
    powers = empty_like(exponents, torch.result_type(exponents, 2.0))
    empty((), torch.float64)
    return tensor * powers


@kernel("mvlgamma")
def _multivariate_log_gamma(tensor: Tensor, order: int) -> Tensor:
    """Follows mvlgamma in UnaryOps.cpp."""
    terms = empty((order,), torch.result_type(tensor, 1.0)) + tensor.unsqueeze(-1)
    return terms.sum(-1)


@kernel("mvlgamma_")
def _multivariate_log_gamma_in_place(tensor: Tensor, order: int) -> Tensor:
    """Follows mvlgamma_ in UnaryOps.cpp, which copies the plain result."""
    _multivariate_log_gamma(tensor, order)
    return tensor


@kernel("fake_quantize_per_tensor_affine_cachemask", "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
@kernel("fake_quantize_per_channel_affine_cachemask")
def _fake_quantize(tensor: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Follows quantized/FakeQuantPerTensorAffine.cpp and quantized/FakeQuantPerChannelAffine.cpp."""
    return empty_like(tensor), empty_like(tensor, torch.bool)

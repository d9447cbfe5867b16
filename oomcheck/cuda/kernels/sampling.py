"""Random draws whose parameters are tensors."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import TORCH, accumulator, empty, empty_like, kernel
from oomcheck.meta.layouts import broadcast
from oomcheck.meta.symbolic.sizes import Size, hint


@kernel("bernoulli")
def _bernoulli(chances: Tensor, **_: Any) -> Tensor:
    """Follows bernoulli_kernel in cuda/DistributionTemplates.h, which reads chances in single precision or more."""
    result = empty(chances.shape, chances.dtype)
    chances.to(torch.promote_types(chances.dtype, torch.float32))
    return result


@kernel("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(mean: Tensor | float, spread: Tensor | float = 1.0, **_: Any) -> Tensor:
    """Follows normal_impl and normal_out_impl in DistributionTemplates.h, which each check the spread."""

    def check() -> None:
        if isinstance(spread, Tensor) and hint(spread.numel()):
            spread.min().ge(0)

    given = [each for each in (mean, spread) if isinstance(each, Tensor)]
    check()
    result = empty(broadcast([each.shape for each in given]), given[0].dtype)
    check()
    if not isinstance(spread, Tensor):
        empty_like(result)
    elif not isinstance(mean, Tensor):
        empty((), result.dtype)
    return result


@kernel("_standard_gamma", "poisson", "binomial", "_standard_gamma_grad", "_dirichlet_grad")
def _one_draw_each(parameters: Tensor, *_: Any, **__: Any) -> Tensor:
    """Follows _s_gamma_cuda and its kin in cuda/Distributions.cpp."""
    return empty(parameters.shape, parameters.dtype)


@kernel("_sample_dirichlet")
def _dirichlet(concentration: Tensor, *_: Any, **__: Any) -> Tensor:
    """Follows _s_dirichlet_cuda in cuda/Distributions.cpp."""
    result = empty(concentration.shape, concentration.dtype)
    result.sum(-1, keepdim=True)
    return result


@kernel("multinomial")
def _multinomial(weights: Tensor, count: Size, replacement: bool = False, **_: Any) -> Tensor:
    """Follows multinomial_out in Distributions.cpp, and with replacement cuda/MultinomialKernel.cu."""
    result = empty((*weights.shape[:-1], count), torch.int64)
    wide = accumulator(weights.dtype) if TORCH >= (2, 16) else weights.dtype
    if replacement and count > 1:
        *_original, normalized = (empty(weights.shape, wide) for _ in range(1 if TORCH >= (2, 16) else 2))
        normalized.cumsum(-1)
        return result
    least, most = weights.aminmax()
    _valid = (least >= 0) & (most < 1)
    _is_zero = weights.sum() == 0 if weights.dim() == 1 else (weights.sum(1) == 0).any()
    _is_zero.logical_not()
    races = empty_like(weights, wide)
    if count > 1:
        torch.topk(races, count, out=(empty(result.shape, wide), result))
    else:
        torch.argmax(races, -1, keepdim=True, out=result)
    return result


@kernel("rrelu_with_noise")
def _random_slopes(
    tensor: Tensor, noise: Tensor, lower: float = 0, upper: float = 0, training: bool = False, *_: Any
) -> Tensor:
    """Follows rrelu_with_noise_cuda in cuda/RreluWithNoise.cu."""
    result = empty(tensor.shape, tensor.dtype)
    if training:
        _dense = tensor.contiguous(), noise.contiguous()
    return result


@kernel("rrelu_with_noise_")
def _random_slopes_in_place(
    tensor: Tensor, noise: Tensor, lower: float = 0, upper: float = 0, training: bool = False, *_: Any
) -> Tensor:
    """Follows _rrelu_with_noise_cuda_train in cuda/RreluWithNoise.cu, with the input as its output."""
    if training:
        _dense = tensor.contiguous(), noise.contiguous(), tensor.contiguous()
    return tensor

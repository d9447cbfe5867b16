"""CUDA autocast for meta tensors: the same operators, casts and weight cache, on a dispatch key of our own.

The lists follow AT_FORALL_LOWER_PRECISION_FP, AT_FORALL_FP32, AT_FORALL_FP32_SET_OPT_DTYPE and AT_FORALL_PROMOTE in
../autocast_mode.h.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload

from oomcheck.cuda.names import operator_named
from oomcheck.cuda.rules import aten, on_gpu
from oomcheck.meta.state import current, slot
from oomcheck.meta.values.recipes import AUTOCAST_KEY, AUTOCAST_KEYS
from oomcheck.patching import patch_all

LOWER_PRECISION = """
    _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm
    bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa
"""
FP32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_libraries: list[Any] = []


@dataclass
class Autocast:
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """The low-precision copies of weights."""
    on_end: Callable[[], None] = lambda: None


def _eligible(value: Any) -> bool:
    return on_gpu(value) and value.is_floating_point() and value.dtype != torch.float64


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts a float tensor on the card.

    A weight is cast down once for each outermost autocast block. Follows cached_cast in ../autocast_mode.cpp.
    """
    if isinstance(value, list):
        return [cast(item, dtype) for item in value]
    if not _eligible(value) or value.dtype == dtype:
        return value
    weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    cached = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (weight and cached and dtype == torch.get_autocast_dtype("cuda")):
        return aten._to_copy.default(value, dtype=dtype)
    cache = current().part(Autocast).copies
    if id(value) not in cache:
        with torch.enable_grad():  # a copy that was first needed under `no_grad` serves later calls too
            cache[id(value)] = value, aten._to_copy.default(value, dtype=dtype)
    return cache[id(value)][1]


def _call_cast(operator: OpOverload, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """Casts the arguments from the last to the first, as the compiled C++ evaluates them, and calls the operator."""
    return operator(*[cast(value, dtype) for value in reversed(args)][::-1], **kwargs)


def _lower(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    return _call_cast(operator, torch.get_autocast_dtype("cuda"), args, kwargs)


def _fp32(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    return _call_cast(operator, torch.float32, args, kwargs)


def _fp32_result(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Asks for an fp32 result, unless the caller chose a type. Follows set_opt_dtype in ../autocast_mode.h."""
    given = kwargs.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
    return operator(*args, **kwargs if given or not _eligible(args[0]) else {**kwargs, "dtype": torch.float32})


def _widest(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Casts to the widest type among the arguments. Follows prioritize in ../autocast_mode.h."""
    wide = any(_eligible(value) and value.dtype == torch.float32 for value in args)
    return _fp32(operator, args, kwargs) if wide else _lower(operator, args, kwargs)


def _norm(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    if not _eligible(args[0]):
        return operator(*args, **kwargs)
    defaults: list[Any] = [None, 2, [], False]
    return aten.norm.ScalarOpt_dim_dtype(*args, *defaults[len(args) :], dtype=torch.float32)


def _refused(operator: OpOverload, args: Any, kwargs: Any) -> Any:
    if on_gpu(args[0]):
        raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast; use the forms that take logits")
    return operator(*args, **kwargs)


def suspended() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS)


def _kernel(operator: OpOverload, policy: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with suspended():
            return policy(operator, args, kwargs)

    return kernel


def is_on() -> bool:
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(AUTOCAST_KEY)


def _follow_switches() -> None:
    """Turns our dispatch key on and off with CUDA autocast, and clears our cache with PyTorch's."""
    enable, clear = torch.set_autocast_enabled, torch.clear_autocast_cache

    def set_enabled(*args: Any) -> None:
        enable(*args)
        on = torch.is_autocast_enabled("cuda")
        torch._C._dispatch_tls_set_dispatch_key_included(AUTOCAST_KEY, on)
        torch._C._dispatch_tls_set_dispatch_key_excluded(AUTOCAST_KEY, not on)

    def clear_cache() -> None:
        clear()
        if slot.tracing is not None:
            slot.tracing.part(Autocast).copies.clear()
            slot.tracing.part(Autocast).on_end()

    patch_all(torch, {"set_autocast_enabled": set_enabled, "clear_autocast_cache": clear_cache})


POLICIES: dict[str, Callable[[Any, Any, Any], Any]] = {
    LOWER_PRECISION: _lower,
    FP32: _fp32,
    FP32_RESULT: _fp32_result,
    WIDEST: _widest,
    "norm.Scalar norm.ScalarOpt_dim": _norm,
    "binary_cross_entropy": _refused,
}
"""By the names of the operators that follow each."""


def install(library: torch.library.Library) -> None:
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, policy in POLICIES.items():
        for operator in filter(None, map(operator_named, names.split())):
            # The lists are the newest release's. An older one leaves some of these alone.
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "AutocastCUDA"):
                library.impl(operator, _kernel(operator, policy), "AutocastPrivateUse1")
    _follow_switches()

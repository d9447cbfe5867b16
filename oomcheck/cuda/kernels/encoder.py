"""The fast path of `nn.TransformerEncoder` and `nn.MultiheadAttention`, taken in evaluation without gradients.

Each is one operator whose C++ calls others. Which it calls depends on whether query, key and value are one tensor, so
these run for every call, and are not recorded.
"""

import torch
from torch import Tensor
from torch.nn import functional

from oomcheck.cuda.kernels.attention import has_fused_kernel
from oomcheck.cuda.rules import TORCH, aten, empty, empty_like, kernel

_FUSED_SOFTMAX, _FUSED_SOFTMAX_BYTES = 1024, 4096
"""The longest row of the fused kernel. From masked_softmax_cuda in cuda/SoftMax.cu."""
_HEAD_ALIGNMENT = 8
"""From native_multi_head_attention_cuda in transformers/cuda/attention.cu. The mock GPU shows that 2.14 needs none."""


@kernel("_masked_softmax")
def _masked_softmax(scores: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    """Follows masked_softmax_cuda in cuda/SoftMax.cu. Past the fused kernel's reach, its result is made in vain."""
    result, dim = empty_like(scores), -1 if dim is None else dim
    if mask_type == 0 and mask.dim() == 2:
        mask = mask.expand(scores.shape)
    longest = min(_FUSED_SOFTMAX, _FUSED_SOFTMAX_BYTES // scores.dtype.itemsize)
    if mask.is_contiguous() and dim in (-1, scores.dim() - 1) and scores.shape[dim] <= longest:
        return result
    return aten._softmax.default(empty(scores.shape, scores.dtype), dim, False)


def _heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.unflatten(-1, (heads, -1)).transpose(1, 2)


def _projected(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """Queries, keys and values side by side. Follows qkv_projection in transformers/attention.cpp."""
    if key is value and query is key:
        return query @ weight.t()
    width = weight.shape[1]
    sources, widths = ((query, key), [width, 2 * width]) if key is value else ((query, key, value), [width] * 3)
    return torch.cat([source @ part.t() for source, part in zip(sources, weight.split(widths), strict=True)], 2)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Follows native_multi_head_attention_cuda in transformers/cuda/attention.cu.

    With a mask, or when the weights are asked for, it makes the whole matrix of scores.
    """
    aligned = TORCH >= (2, 14) or width // heads % _HEAD_ALIGNMENT == 0
    plain = query is key is value and aligned and not need_weights and mask is None
    if plain and has_fused_kernel(_heads(query, heads)):
        q, k, v = (_heads(part, heads) for part in functional.linear(query, in_weight, in_bias).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), None
    joined = _projected(query, key, value, in_weight)
    q, k, _ = joined.new_empty((3, joined.shape[0], heads, joined.shape[1], width // heads))
    del joined
    scores: Tensor | None = q @ k.mT
    if mask is not None:
        scores = aten._masked_softmax.default(scores, mask.bool(), 3, mask_type)
    scores = scores if need_weights else None
    output = functional.linear(q.transpose(1, 2).contiguous().flatten(2), out_weight, out_bias)
    return output, scores.sum(1) if scores is not None and average_weights else scores


def layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Follows transformer_encoder_layer_forward in transformers/transformer.cpp."""

    def normalized(tensor: Tensor, wanted: bool) -> Tensor:
        return aten.native_layer_norm.default(tensor, [width], first_scale, first_shift, eps)[0] if wanted else tensor

    def feed_forward(tensor: Tensor) -> Tensor:
        hidden = aten._addmm_activation.default(up_bias, tensor.flatten(0, 1), up_weight.t())
        return aten.addmm.default(down_bias, hidden, down_weight.t()).view(tensor.shape)

    x = normalized(source, norm_first)
    weights = in_weight, in_bias, out_weight, out_bias
    x = multi_head_attention(x, x, x, width, heads, *weights, mask, False, True, mask_type)[0]
    x = _residual = normalized(x, not norm_first)
    x = feed_forward(normalized(x, norm_first))
    return normalized(x, not norm_first)

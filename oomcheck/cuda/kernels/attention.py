"""Scaled dot product attention: the kernel that the card would choose, and what each kernel allocates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from oomcheck.cuda.attention_order import kernel_order
from oomcheck.cuda.rules import (
    HALF,
    TORCH,
    aten,
    capability,
    composite,
    cudnn_version,
    empty,
    empty_like,
    in_place_adds,
    kernel,
    multiprocessors,
    scratch,
)
from oomcheck.guesses import stated
from oomcheck.meta.layouts import is_dense
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size, ceil_div, choose, hint, larger, round_up, smaller
from oomcheck.trace.format import Certainty

_NEWEST = (12, 1)
"""The newest capability that the fused kernels accept. It is newer than the checks of 2.6, and moves with releases."""
_SCALE = 10**6
"""Ours: it turns a share into a whole number, since symbolic sizes have no fractions."""
_MOST_SPLIT_BLOCKS = 200
"""The cap on num_splits_key in _efficient_attention_backward, transformers/cuda/attention_backward.cu."""
_LARGEST_GRID = 65535
"""The most blocks along the second and third dimensions of a CUDA grid, which hold the batch and the heads."""
_QUERY_TILE = 128
"""What mha_bwd, in transformers/cuda/flash_attn/flash_api.cpp, rounds the queries' length up to."""


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _strictly_deterministic() -> bool:
    """With `warn_only`, attention warns and keeps its usual kernels."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _has_little_shared_memory() -> bool:
    """About 100 KiB for each multiprocessor, where the A100 and its successors have 164 or more."""
    return (8, 6) <= capability() <= (8, 9) or capability()[0] == 12


def _fusable(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether the shapes suit any fused kernel.

    Follows check_tensor_shapes and check_batch_size_and_num_heads_dense in transformers/sdp_utils_cpp.h.
    """
    if not q.dim() == k.dim() == v.dim() == 4 or not q.shape[0] == k.shape[0] == v.shape[0]:
        return False
    heads = (
        q.shape[1] % k.shape[1] == 0 and k.shape[1] == v.shape[1] if grouped else q.shape[1] == k.shape[1] == v.shape[1]
    )
    return bool(heads and hint(q.shape[2]) and hint(k.shape[2]) and all(each.stride(3) == 1 for each in (q, k, v)))


def _flash_can(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool) -> bool:
    """Follows can_use_flash_attention in transformers/cuda/sdp_utils.cpp, with the limits of the
    checks that it lists.
    """
    card, width = capability(), q.shape[-1]
    if not (torch.backends.cuda.flash_sdp_enabled() and (8, 0) <= card <= _NEWEST and q.dtype in HALF and mask is None):
        return False
    if (
        _has_little_shared_memory()
        and _needs_gradient(q, k, v)
        and (192 < width <= 224 or (width > 224 and dropout > 0))
    ):
        return False
    return (
        _fusable(q, k, v, gqa)
        and width == k.shape[3] == v.shape[3] <= 256
        and not (causal and q.shape[2] != k.shape[2])
    )


def _efficient_can(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool
) -> bool:
    """Follows can_use_mem_efficient_attention in transformers/cuda/sdp_utils.cpp, with its checks of alignment."""
    card = capability()
    dtypes = (torch.float32, *HALF) if card >= (8, 0) else (torch.float32, torch.float16)
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() and (5, 0) <= card <= _NEWEST and q.dtype in dtypes):
        return False
    tensor_cores = card >= (8, 0) or (card >= (7, 0) and q.dtype in HALF)
    alignment = 16 // q.dtype.itemsize if tensor_cores else 1
    if not _fusable(q, k, v, gqa and TORCH >= (2, 14)) or (mask is not None and mask.stride(-1) != 1):
        return False
    if not (q.shape[3] % alignment == 0 and v.shape[3] % alignment == 0):
        return False
    is_unchecked = card < (8, 0) or TORCH < (2, 12)  # 2.11 takes any address, as the mock GPU shows
    return is_unchecked or all(each.storage_offset() % alignment == 0 for each in (q, k, v))


def _cudnn_takes_widths(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Follows check_cudnn_tensor_shapes and check_cudnn_d256_bprop_head_dim in transformers/cuda/sdp_utils.cpp."""
    widths = hint(q.shape[3]), hint(v.shape[3])
    if any(width % 8 for width in widths):
        return False
    if max(widths) <= 128:
        return True
    if capability()[0] not in (9, 10):
        return False
    if widths == (192, 128):
        return cudnn_version() >= (9, 11, 0)
    wide = TORCH >= (2, 14) and cudnn_version() > (9, 22, 0) and max(widths) <= 256
    return wide and (widths == (256, 256) or not _needs_gradient(q, k, v))


def _cudnn_can(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool) -> bool:
    """Follows can_use_cudnn_attention in transformers/cuda/sdp_utils.cpp."""
    if not (torch.backends.cuda.cudnn_sdp_enabled() and (8, 0) <= capability() <= _NEWEST and q.dtype in HALF):
        return False
    if _strictly_deterministic() or not _fusable(q, k, v, gqa) or k.shape[2] == 1:
        return False
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4) or mask.stride(-1) != 1):
        return False
    if dropout and ((9, 11, 0) < cudnn_version() < (9, 14, 0) or q.shape[2] == 1):
        return False
    if TORCH >= (2, 12) and dropout * 16 % 1:
        return False
    return _cudnn_takes_widths(q, k, v) and bool(q.shape[0] <= _LARGEST_GRID and q.shape[1] <= _LARGEST_GRID)


def _priority() -> list[Callable[..., bool]]:
    """The fused kernels that are tried before the plain one, in their order."""
    order = kernel_order()
    if torch.backends.cuda.math_sdp_enabled():
        order = order[: order.index(SDPBackend.MATH)]
    fused = {
        SDPBackend.FLASH_ATTENTION: _flash_can,
        SDPBackend.EFFICIENT_ATTENTION: _efficient_can,
        SDPBackend.CUDNN_ATTENTION: _cudnn_can,
    }
    return [fused[backend] for backend in order if backend in fused]


def has_fused_kernel(heads: Tensor) -> bool:
    """Whether self-attention over this tensor, with no mask, avoids the matrix of scores."""
    return any(can(heads, heads, heads, None, 0.0, False, False) for can in _priority())


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A boolean mask as numbers to add. Follows convert_boolean_attn_mask in transformers/attention.cpp."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    hidden = torch.scalar_tensor(-math.inf, dtype=dtype, device=mask.device)
    return torch.where(mask, 0.0, hidden)


def _aligned(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Pads a mask's rows to a multiple of 8. Follows preprocess_mask and pad_bias in transformers/attention.cpp."""
    if any(stride % 8 != 0 for stride in mask.stride()[:-1]):
        mask = pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    return mask.expand(*q.shape[:3], k.shape[2])


@composite("scaled_dot_product_attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Calls the kernel that the card would get. Follows scaled_dot_product_attention in transformers/attention.cpp."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            f"Expected query, key, and value to have the same dtype, but got {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if TORCH >= (2, 14) and q.dim() == k.dim() == v.dim() == 3:
        mask = attn_mask.unsqueeze(0) if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        q, k, v = (each.unsqueeze(0) for each in (q, k, v))
        return attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa).squeeze(0)
    grouped = enable_gqa or (TORCH >= (2, 14) and k.dim() == 4 and hint(k.shape[1]) == 1)
    chosen = next((can for can in _priority() if can(q, k, v, attn_mask, dropout_p, is_causal, grouped)), None)
    mask, training = _additive(attn_mask, q.dtype), _needs_gradient(q, k, v)
    if chosen is _flash_can:
        return flash(q, k, v, dropout_p, is_causal)
    if chosen is _efficient_can:
        mask = mask if mask is None else _aligned(mask, q, k)
        return aten._scaled_dot_product_efficient_attention.default(q, k, v, mask, training, dropout_p, is_causal)[0]
    if chosen is _cudnn_can:
        return aten._scaled_dot_product_cudnn_attention.default(q, k, v, mask, training, dropout_p, is_causal)[0]
    plain = aten._scaled_dot_product_attention_math.default._op_dk
    arguments = DispatchKey.CompositeImplicitAutograd, q, k, v, mask, dropout_p, is_causal
    return in_place_adds(plain, *arguments, scale=scale, enable_gqa=enable_gqa)[0]


def flash(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> Tensor:
    """Flash attention, with heads padded to a multiple of 8. Follows pad_last_dim in transformers/attention.cpp."""
    width = q.shape[3]
    padded = [pad(each, (0, -width % 8)) if width % 8 else each for each in (q, k, v)]
    output = aten._scaled_dot_product_flash_attention.default(*padded, dropout, causal)[0]
    return output[..., :width] if width % 8 else output


def _heads_inside(shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
    """[batch, heads, length, width], laid out as [batch, length, heads, width]."""
    return empty((shape[0], shape[2], shape[1], shape[3]), dtype).transpose(1, 2)


def _rounded_width(width: Size) -> Size:
    """A head's width as flash attention's accumulators hold it: head_size_rounded of mha_fwd in
    transformers/cuda/flash_attn/flash_api.cpp.
    """
    return round_up(width, 32 if width <= 128 else 64)


def _key_splits(q: Tensor, k: Tensor) -> Size:
    """Into how many parts flash attention cuts the keys, to fill a card that the queries alone would not.

    Follows set_params_splitkv and num_splits_heuristic in transformers/cuda/flash_attn/flash_api.cpp, which have these
    tiles and shares.
    """
    batch, heads, length, width = q.shape
    work, slots = batch * heads * ceil_div(length, 64), 2 * multiprocessors()
    blocks = ceil_div(k.shape[2], 256 if width <= 64 else 128 if width <= 128 else 64)
    if isinstance(work, int) and 5 * work >= 4 * slots:
        return 1
    most = min(blocks, 128) if isinstance(blocks, int) else 16 if (blocks <= 16) | (5 * work >= 4 * slots) else 128
    efficiencies = {}
    for parts in range(1, most + 1):
        differs = parts == 1 or (ceil_div(blocks, parts) != ceil_div(blocks, parts - 1)) & (blocks >= parts)
        efficiencies[parts] = choose(differs, work * parts * _SCALE // (slots * ceil_div(work * parts, slots)), 0)
    best, chosen = 0, 1
    for efficiency in efficiencies.values():
        best = larger(best, efficiency)
    for parts, efficiency in reversed(efficiencies.items()):
        chosen = choose(100 * efficiency >= 85 * best, parts, chosen)
    return choose(5 * work >= 4 * slots, 1, chosen)


@kernel("_scaled_dot_product_flash_attention")
def _flash(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, *_: Any, **__: Any) -> tuple[Any, ...]:
    """Follows mha_fwd in transformers/cuda/flash_attn/flash_api.cpp."""
    output, sums = empty_like(q), empty(q.shape[:3], torch.float32)
    if not dropout:
        parts = _key_splits(q, k)
        rows = choose(parts > 1, parts, 0) * math.prod(q.shape[:3])
        _partial_sums, _partial_outputs = scratch(4 * rows), scratch(4 * rows * _rounded_width(q.shape[3]))
    state, unused = empty((2,), torch.uint64), empty((), torch.uint64)
    if dropout:
        empty((2,), torch.int64)
    return output, sums, None, None, q.shape[2], k.shape[2], state, unused, empty((0,), q.dtype)


def _by_position(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous()


def _flash_accumulators(rows: Size, problems: Size, width: Size) -> tuple[Tensor, Tensor]:
    """Row sums and the queries' gradient in fp32. Deterministic mode gives each block a gradient of its own."""
    copies = ceil_div(multiprocessors(), problems) if _strictly_deterministic() else 1
    return scratch(4 * rows), scratch(4 * copies * rows * _rounded_width(width))


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Follows mha_bwd in transformers/cuda/flash_attn/flash_api.cpp."""
    _gradient, _output = _by_position(gradient), _by_position(output)
    results = tuple(empty_like(each.transpose(1, 2)).transpose(1, 2) for each in (q, k, v))
    batch, heads, length, width = q.shape
    _held = _flash_accumulators(batch * heads * round_up(length, _QUERY_TILE), batch * heads, width)
    if k.shape[1] != heads:
        _expanded = [scratch(batch * heads * k.shape[2] * width * q.dtype.itemsize) for _ in range(2)]
    return results


@kernel("_flash_attention_forward")
def _flash_by_position(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, key_starts: Tensor | None, *rest: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Flash attention on [batch, length, heads, width], or with `starts` on [positions, heads, width].

    Follows mha_fwd and mha_varlen_fwd in transformers/cuda/flash_attn/flash_api.cpp.
    """
    if starts is None:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        output, sums, *_, state, unused, debug = _flash(q, k, v, rest[2])
        return output.transpose(1, 2), sums, state, unused, debug
    output, sums = empty_like(q), empty((q.shape[1], q.shape[0]), torch.float32)
    return output, sums, empty((2,), torch.uint64), empty((), torch.uint64), empty((0,), q.dtype)


@kernel("_flash_attention_backward")
def _flash_by_position_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    sums: Tensor,
    starts: Tensor | None,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, ...]:
    """Follows mha_bwd and mha_varlen_bwd in transformers/cuda/flash_attn/flash_api.cpp."""
    if starts is None:
        results = _flash_backward(*(each.transpose(1, 2) for each in (gradient, q, k, v, output)))
        return tuple(each.transpose(1, 2) for each in results)
    _dense, results = (gradient.contiguous(), output.contiguous()), (empty_like(q), empty_like(k), empty_like(v))
    batch, (positions, heads, width) = starts.shape[0] - 1, q.shape
    _held = _flash_accumulators(heads * (positions + _QUERY_TILE * batch), batch * heads, width)
    if k.shape[1] != heads:
        _expanded = [scratch(k.shape[0] * heads * width * q.dtype.itemsize) for _ in range(2)]
    return results


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, training: bool, dropout: float = 0, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """A batch that no grid holds is run in parts, and the first part's results stay until the last is done.

    Follows _scaled_dot_product_efficient_attention_cuda in transformers/cuda/attention.cu.
    """
    if q.shape[0] <= _LARGEST_GRID:
        return _efficient_part(q, v, training, dropout)
    _first, part_sums, seed, offset = _efficient_part(q[:_LARGEST_GRID], v, training, dropout)
    output = _heads_inside((*q.shape[:3], v.shape[3]), q.dtype)
    sums = empty((q.shape[0], *part_sums.shape[1:]), torch.float32)
    _efficient_part(q[: smaller(q.shape[0] - _LARGEST_GRID, _LARGEST_GRID)], v, training, dropout)
    return output, sums, seed, offset


def _efficient_part(q: Tensor, v: Tensor, training: bool, dropout: float) -> tuple[Tensor, ...]:
    """Follows _efficient_attention_forward in transformers/cuda/attention.cu."""
    # The generator's state stays on the CPU with dropout, and before torch 2.14 without it too.
    seed, offset = (empty((0,) if dropout or TORCH < (2, 14) else (), torch.int64) for _ in range(2))
    output = _heads_inside((*q.shape[:3], v.shape[3]), q.dtype)
    sums = empty((*q.shape[:2], round_up(q.shape[2], 32) if training else 0), torch.float32)
    if q.dtype in HALF and max(q.shape[3], v.shape[3]) > 128:
        scratch(4 * output.numel())
    return output, sums, seed, offset


def _efficient_workspace(q: Tensor, k: Tensor, v: Tensor) -> Size:
    """The bytes of the backward kernel's workspace, with the tiles that PyTorch picks for this head size and card.

    Follows workspace_strideBH in transformers/cuda/mem_eff_attention/kernel_backward.h.
    """
    batch, heads, length, width = q.shape
    widest, half = max(width, v.shape[3]), q.dtype in HALF
    down, across = 128 if capability() >= (7, 0) and widest > 64 else 64, 64
    if capability() >= (8, 0) and half and 64 < widest <= 128:
        if not _has_little_shared_memory():
            across = 128
        elif widest > 96 or capability()[0] == 12:  # only Ampere and Ada have a kernel for heads of 96
            down = 64
    elements = ceil_div(length, down) * ceil_div(width, across) * (down * across + 4)
    if half and widest > down:
        splits = larger(smaller(ceil_div(k.shape[2], across), _MOST_SPLIT_BLOCKS // (batch * heads)), 1)
        elements += splits * across * (round_up(width, down) + round_up(v.shape[3], down))
    return 4 * batch * heads * elements


def _row_products(gradient: Tensor, output: Tensor) -> Tensor:
    """The sum of gradient times output for each query, for kernels that do not compute it themselves."""
    output, gradient = output.float(), gradient.float()
    products = gradient * output
    return products.sum(-1).transpose(1, 2).contiguous()


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, output: Tensor, *rest: Any, **_: Any
) -> tuple[Tensor | None, ...]:
    """Of a batch that no grid holds, each part's gradients are copied into the whole ones.

    Follows _scaled_dot_product_efficient_attention_backward_cuda in transformers/cuda/attention_backward.cu.
    """
    wanted = next(value for value in rest if isinstance(value, list))
    if q.shape[0] <= _LARGEST_GRID:
        return _efficient_part_backward(gradient, q, k, v, bias, output, wanted[3])
    inputs = zip((q, k, v, bias), wanted, strict=True)
    results = tuple(empty_like(each) if each is not None and is_wanted else None for each, is_wanted in inputs)
    gradient, q, k, v, output = (each[:_LARGEST_GRID] for each in (gradient, q, k, v, output))
    _efficient_part_backward(gradient, q, k, v, bias if bias is None else bias[:_LARGEST_GRID], output, wanted[3])
    return results


def _efficient_part_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, output: Tensor, trains_bias: bool
) -> tuple[Tensor | None, ...]:
    """Follows _efficient_attention_backward in transformers/cuda/attention_backward.cu."""
    dense = _by_position(gradient)
    results = [_heads_inside(each.shape, q.dtype) for each in (q, k, v)]
    _expanded = [empty((*q.shape[:2], *each.shape[2:]), q.dtype) for each in (k, v) if each.shape[1] != q.shape[1]]
    of_bias = None
    if bias is not None and trains_bias:
        of_bias = empty((*bias.shape[:3], round_up(bias.shape[3], 16)), bias.dtype)[..., : bias.shape[3]]
    # kKernelComputesDelta in mem_eff_attention/kernel_backward.h. Volta's does only where a head fits its registers.
    if q.dtype in HALF and (capability() != (7, 0) or max(q.shape[3], v.shape[3]) <= 128):
        _sums = empty(q.shape[:3], torch.float32)
    else:
        _sums = _row_products(dense, output.transpose(1, 2))
    scratch(_efficient_workspace(q, k, v))
    return *results, of_bias


def _like_query(q: Tensor, width: Size) -> Tensor:
    """An output whose dimensions lie as the query's do. Follows alloc_with_matching_layout in cudnn/MHA.cpp."""
    if q.shape[3] == width and is_dense(q):
        return empty_like(q)
    shape = (*q.shape[:3], width)
    return _heads_inside(shape, q.dtype) if hint(q.stride(1)) < hint(q.stride(2)) else empty(shape, q.dtype)


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, training: bool, *_: Any, **__: Any) -> tuple[Any, ...]:
    """Follows _scaled_dot_product_cudnn_attention_cuda in transformers/cuda/attention.cu."""
    seed, offset = empty((), torch.int64), empty((), torch.int64)
    output, sums = _like_query(q, v.shape[3]), empty((*q.shape[:3], 1), torch.float32) if training else None
    return output, sums, None, None, q.shape[2], k.shape[2], seed, offset, None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Follows run_cudnn_SDP_bprop in cudnn/MHA.cpp.

    The workspace is cuDNN's own, and that for grouped heads an estimate.
    """
    results = empty_like(q), empty_like(k), empty_like(v)
    if gradient.stride(3) != 1:
        gradient = empty_like(output)
    batch, heads, length, width = q.shape
    _accumulators = scratch(4 * batch * heads * length * (width + 1))
    if k.shape[1] != heads:
        current().guess(stated("cuDNN's workspace for grouped attention is estimated, and may be twice as large."))
        scratch(2 * batch * heads * k.shape[2] * width * q.dtype.itemsize, Certainty.ESTIMATE, 2.0)
    return results

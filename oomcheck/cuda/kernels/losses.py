"""The kernels of losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels.reductions import stage
from oomcheck.cuda.rules import (
    TORCH,
    accumulator,
    allocate,
    aten,
    composite,
    empty,
    empty_like,
    kernel,
    noted,
    on_gpu,
    scratch,
)
from oomcheck.guesses import stated
from oomcheck.meta.layouts import Layout, elementwise
from oomcheck.meta.ledger import Request
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size, choose, hint, larger
from oomcheck.meta.values import reading
from oomcheck.trace.format import Certainty
from oomcheck.trace.labels import Category

_NONE, _MEAN = 0, 1
"""The numbers of the reductions, from ../core/Reduction.h."""
_LATTICE = "CTC keeps a score for every frame and label position: batch x frames x (2 x labels + 1)."


@kernel("nll_loss_forward", "nll_loss2d_forward")
def _nll(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size) -> tuple[Tensor, Tensor]:
    """Follows nll_loss_forward_out_cuda_template in cuda/Loss.cu and nll_loss2d_forward_out_cuda_template in
    cuda/NLLLoss2d.cu.
    """
    if scores.dim() > 1 and (scores.shape[0], *scores.shape[2:]) != tuple(target.shape):
        raise ValueError(f"Expected input of size {list(scores.shape)} to match target of size {list(target.shape)}")
    results = empty(target.shape if reduction == _NONE else (), scores.dtype), empty((), scores.dtype)
    if reduction != _NONE or scores.dim() < 3:
        _dense = scores.contiguous(), target.contiguous()
    return results


@kernel("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(gradient: Tensor, scores: Tensor, target: Tensor, *_: Any) -> Tensor:
    """Follows nll_loss_backward_out_cuda_template in cuda/Loss.cu."""
    result = empty(scores.shape, scores.dtype)
    _dense = scores.contiguous(), target.contiguous()
    return result


@kernel("mse_loss", "smooth_l1_loss")
def _distance(output: Tensor, target: Tensor, reduction: int = _MEAN, *_: Any) -> Tensor:
    """Before torch 2.16, the reduced loss is a scalar that keeps the storage of the unreduced one.

    Follows mse_loss_out and smooth_l1_loss_out in Loss.cpp.
    """
    each = elementwise([output, target], torch.result_type(output, target))
    if reduction == _NONE:
        return allocate(each)
    result = allocate(Layout((), (), 0, each.dtype), Request.of(each) if TORCH < (2, 16) else None)
    stage(allocate(each), set(range(len(each.shape))), accumulator(each.dtype).itemsize)
    return result


@kernel("huber_loss")
def _huber(output: Tensor, target: Tensor, reduction: int = _MEAN, *_: Any) -> Tensor:
    """Follows huber_loss in Loss.cpp."""
    each = empty_like(output)
    return each if reduction == _NONE else each.sum()


@kernel("soft_margin_loss")
def _reduced_in_place(output: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """A reduced loss keeps the unreduced one's memory. Follows soft_margin_loss_out in Loss.cpp."""
    each = empty_like(output)
    if reduction == _NONE:
        return each
    each.sum()
    return each.as_strided((), ())


@kernel("soft_margin_loss_backward")
def _soft_margin_backward(gradient: Tensor, output: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Follows soft_margin_loss_backward_out in Loss.cpp."""
    negated = -target
    exponents = negated * output
    powers = exponents.exp()
    del negated, exponents
    return target * powers


def _by_sample(scores: Tensor, reduction: int, batched: bool) -> Tensor:
    """A loss for each sample, or their sum."""
    result = empty(scores.shape[:1] if reduction == _NONE and batched else (), scores.dtype)
    if reduction != _NONE and scores.dim() == 2:
        stage(empty(scores.shape[:1], scores.dtype), {0}, accumulator(scores.dtype).itemsize)
    return result


@kernel("multi_margin_loss")
def _margin(
    scores: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """Follows multi_margin_loss_cuda_out in cuda/MultiMarginLoss.cu."""
    dense = scores.contiguous(), target.contiguous()
    return _by_sample(dense[0], reduction, scores.dim() == 2 or target.dim() > 0)


@kernel("multilabel_margin_loss_forward")
def _label_margins(scores: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Follows multilabel_margin_loss_forward_out_cuda_template in cuda/MultiLabelMarginCriterion.cu."""
    _dense, is_target = (scores.contiguous(), target.contiguous()), empty(target.shape, scores.dtype)
    return _by_sample(scores, reduction, scores.dim() == 2), is_target


@kernel("multi_margin_loss_backward", "multilabel_margin_loss_backward")
def _margin_backward(gradient: Tensor, scores: Tensor, target: Tensor, *_: Any) -> Tensor:
    """Follows the backward functions of cuda/MultiMarginLoss.cu and cuda/MultiLabelMarginCriterion.cu."""
    result = empty(scores.shape, scores.dtype)
    _dense = [each.contiguous() for each in (scores, target, gradient)]
    return result


@kernel("binary_cross_entropy")
def _binary(output: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    """Follows binary_cross_entropy_out_cuda in cuda/Loss.cu."""
    return _reduced_in_place(output, target, reduction)


@kernel("binary_cross_entropy_backward")
def _binary_backward(gradient: Tensor, output: Tensor, *_: Any) -> Tensor:
    """Follows binary_cross_entropy_backward_cuda in cuda/Loss.cu."""
    return empty_like(output)


@kernel("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")
def _distance_backward(gradient: Tensor, output: Tensor, *_: Any) -> Tensor:
    """Follows mse_loss_backward in Loss.cpp, and its twins."""
    return empty(output.shape, output.dtype)


def _longest(lengths: Tensor, bound: Size) -> Size:
    """The largest of these lengths if it is known, and otherwise the bound."""
    known = reading.known(lengths, lambda values: int(values.max()), pin=False, only_linear=True)
    return bound if known is None else known


def _suits_cudnn(scores: Tensor, targets: Tensor, frames: Tensor, longest: Size, blank: int) -> bool:
    """Follows _use_cudnn_ctc_loss in cudnn/LossCTC.cpp, which takes targets shorter than 256."""
    if not (torch.backends.cudnn.enabled and scores.dtype == torch.float32 and blank == 0):
        return False
    if targets.dim() != 1 or targets.dtype != torch.int32 or on_gpu(targets) != on_gpu(frames):
        return False
    return bool(reading.known(frames == scores.shape[0], lambda same: bool(same.all())) and longest < 256)


@composite("ctc_loss.IntList")
def _ctc_with_lists(
    scores: Tensor, targets: Tensor, frames: Sequence[int], labels: Sequence[int], *rest: Any
) -> Tensor:
    """Follows ctc_loss in LossCTC.cpp."""
    return _ctc(scores, targets, torch.tensor(frames), torch.tensor(labels), *rest)


@composite("ctc_loss.Tensor")
def _ctc(
    scores: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """Follows ctc_loss_impl in LossCTC.cpp. cuDNN's workspace is an estimate."""
    batched = scores.dim() == 3
    scores = scores if batched else scores.unsqueeze(1)
    spread_evenly = larger(targets.shape[-1] // scores.shape[1], 1)
    longest = _longest(labels, targets.shape[-1] if targets.dim() == 2 else spread_evenly)
    if _suits_cudnn(scores, targets, frames, longest, blank):
        current().guess(stated("cuDNN's CTC workspace is estimated as two score lattices, and may be twice as large."))
        losses = aten._cudnn_ctc_loss.default(scores, targets, [], [hint(longest)], blank, True, zero_infinity)[0]
        _workspace = scratch(
            8 * scores.shape[0] * scores.shape[1] * (2 * longest + 1), Certainty.ESTIMATE, 2.0, Category.LOSS
        )
    else:
        losses = _NativeCtc.apply(scores, targets.cuda(), longest, zero_infinity)
        if zero_infinity:
            losses = torch.where(losses == float("inf"), losses.new_zeros(()), losses)
    if reduction == _MEAN:
        return (losses / losses.new_empty(losses.shape).clamp_min(1)).mean()
    return losses.sum() if reduction != _NONE else losses if batched else losses.squeeze(0)


def _lengths(batch: Size) -> list[Tensor]:
    return [empty((batch,), torch.int64) for _ in range(3)]


class _NativeCtc(torch.autograd.Function):
    """Follows ctc_loss_gpu_template and ctc_loss_backward_gpu_template in cuda/LossCTC.cu.

    The bound of 450 is the latter's is_large.
    """

    @staticmethod
    def forward(context: Any, scores: Tensor, targets: Tensor, longest: Size, zero_infinity: bool) -> Tensor:
        current().recorder.operator = "ctc_loss"
        frames, batch, _ = scores.shape
        _held = _lengths(batch)
        lattice, losses = noted((batch, frames, 2 * longest + 1), scores.dtype, _LATTICE), empty((batch,), scores.dtype)
        context.save_for_backward(scores, targets, lattice, losses)
        context.zero_infinity = zero_infinity
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scores, _, lattice, _ = context.saved_tensors
        current().recorder.operator = "ctc_loss_backward"
        frames, batch, classes = scores.shape
        _held, _backward = _lengths(batch), noted(lattice.shape, scores.dtype, _LATTICE)
        result = empty(scores.shape, scores.dtype)
        large = choose(2 * frames + 24 * batch // 10 + 2 * classes // 10 > 450, scores.dtype.itemsize, 0)
        columns = lattice.shape[2] // 2 + 1
        blanks = [scratch(large * batch * frames * width, category=Category.LOSS) for width in (columns, 1, 1, columns)]
        del blanks
        if context.zero_infinity:
            _where = [scratch(large * count, category=Category.LOSS) for count in (1, 1, scores.numel())]
        return result, None, None, None


@kernel("_cudnn_ctc_loss")
def _cudnn_ctc(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The gradient is made in the forward pass. Follows _cudnn_ctc_loss in cudnn/LossCTC.cpp."""
    return empty(scores.shape[1:2], scores.dtype), empty(scores.shape, scores.dtype)

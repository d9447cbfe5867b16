"""The memory of the RNN-T and ASG losses, whose kernels are native extensions. They compute nothing."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.guesses import stated
from oomcheck.patching import patch_on_import
from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator

_RNNT = "The RNN-T loss keeps a gradient as large as the logits: batch x time x (tokens + 1) x classes."
_ASG = (
    "The ASG loss scores every pair of classes at every frame, so this buffer grows with the square of the classes, "
    "and backward holds three of them. Fewer classes help far more than a smaller batch."
)


class _Rnnt(torch.autograd.Function):
    """Allocates as torchaudio's loss does: the gradient is computed in forward, and scaled out of place in backward."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        batch, time, tokens, _ = logits.shape
        costs = logits.new_empty((batch,))
        context.save_for_backward(annotator().note(torch.zeros_like(logits), _RNNT))
        _counters = logits.new_empty((2 * batch * tokens,), dtype=torch.int32)
        _scores = logits.new_empty((5 * batch * time * tokens,), dtype=torch.float32)
        return costs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return annotator().note(context.saved_tensors[0] * gradient.view(-1, 1, 1, 1), _RNNT)


def _reduced(costs: Tensor, reduction: str) -> Tensor:
    return costs.mean() if reduction == "mean" else costs.sum() if reduction == "sum" else costs


def rnnt_loss(logits: Tensor, *args: Any, reduction: str = "mean", **kwargs: Any) -> Tensor:
    """Allocates what `torchaudio.functional.rnnt_loss` does, and takes the same arguments."""
    annotator().guess(stated("The RNN-T loss is counted by a rule that follows torchaudio's kernel."))
    with annotator().section("rnnt_loss", Category.LOSS):
        return _reduced(_Rnnt.apply(logits), args[5] if len(args) > 5 else reduction)


def _one_frame(emissions: Tensor, sums: int) -> None:
    """Makes and frees one frame's temporaries, the same in every frame: broadcast sums, and one inside logsumexp."""
    _, batch, classes = emissions.shape
    _held = [annotator().note(emissions.new_empty((batch, classes, classes)), _ASG) for _ in range(sums + 1)]


def _normalised(scores: Tensor, note: str = "") -> Tensor:
    """A softmax, with a passing mask of the entries that are minus infinity."""
    result = annotator().note(torch.empty_like(scores), note)
    annotator().note(torch.empty_like(scores, dtype=torch.bool), note)
    return result


class _Asg(torch.autograd.Function):
    """Allocates as torch-asg's loss does, for a batch whose lengths differ. Emissions are [time, batch, classes]."""

    @staticmethod
    def forward(context: Any, emissions: Tensor, transitions: Tensor, labels: Any) -> Tensor:
        time, batch, classes = emissions.shape
        new = emissions.new_empty
        backward, _aligned, transposed = new(emissions.shape), new(emissions.shape), torch.empty_like(transitions)
        _one_frame(emissions, 1)
        del transposed
        backward, forward = torch.empty_like(backward), new(emissions.shape)
        pairs = annotator().note(new((time - 1, batch, classes, classes)), _ASG)
        _one_frame(emissions, 2)
        occupancy = torch.empty_like(forward)
        _along_target = [new((time, batch, labels)) for _ in range(5)]
        context.save_for_backward(pairs, occupancy, new((time - 1, 2, batch, labels - 1)), new((time, batch, labels)))
        return new((batch,))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        pairs, occupancy, moves, aligned = context.saved_tensors
        of_emissions = _normalised(occupancy) * gradient.view(1, -1, 1)
        shares = _normalised(pairs, _ASG)
        weighted = annotator().note(torch.empty_like(pairs), _ASG)
        of_transitions = pairs.new_empty(pairs.shape[2:])
        del shares, weighted
        _aligned = _normalised(aligned) * gradient.view(1, -1, 1), _normalised(moves)
        return of_emissions, of_transitions, None


def asg_loss(emissions: Tensor, labels: Tensor, transitions: Tensor | None = None) -> Tensor:
    annotator().guess(stated("The ASG loss is counted by a rule that follows the buffers of torch-asg."))
    time, _, classes = emissions.shape
    with annotator().section("asg_loss", Category.LOSS):
        if transitions is None:
            transitions = emissions.new_zeros((classes, classes), requires_grad=True)
        return _Asg.apply(emissions, transitions, min(labels.shape[1], time)).mean()


def _asg_forward(self: Any, inputs: Tensor, targets: Tensor, *lengths: Any, **named: Any) -> Tensor:
    return asg_loss(inputs, targets, self.transition)


def install() -> None:
    patch_on_import("torchaudio.functional", "rnnt_loss", rnnt_loss)
    patch_on_import("torch_asg", "ASGLoss.forward", _asg_forward)

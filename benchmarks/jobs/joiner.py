"""An RNN-T joiner, and the memory of its loss in the torchaudio with which its peak was published."""

from typing import Any

import torch
from torch import Tensor, nn


class Joiner(nn.Module):
    def __init__(self, width: int = 512, classes: int = 500) -> None:
        super().__init__()
        self.output = nn.Linear(width, classes)

    def forward(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the sum as well as the logits, because the published loop holds on to both."""
        summed = encoded.requires_grad_()[:, :, None] + predicted.requires_grad_()[:, None]
        return summed, self.output(torch.tanh(summed))


class _TwoOutputs(torch.autograd.Function):
    """The gradient is a second output, so autograd hands backward a tensor of zeros as large as the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        gradient = torch.zeros_like(logits)
        context.save_for_backward(gradient)
        return logits.new_empty(logits.shape[:1]), gradient

    @staticmethod
    def backward(context: Any, of_costs: Tensor, _of_gradient: Tensor) -> Tensor:
        return context.saved_tensors[0] * of_costs.view(-1, 1, 1, 1)


def two_output_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return _TwoOutputs.apply(logits)[0].sum()

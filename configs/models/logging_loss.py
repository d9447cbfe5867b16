"""A loss with a common leak: it keeps each batch's predictions on the GPU."""

from torch import Tensor
from torch.nn import functional

predictions: list[Tensor] = []


def loss(output: Tensor, labels: Tensor) -> Tensor:
    predictions.append(output.detach().softmax(-1))
    return functional.cross_entropy(output.flatten(0, -2), labels.flatten())

"""A loss that calls a native extension, and the declaration of that extension's memory."""

from typing import Any

from torch import Tensor

import oomcheck


@oomcheck.extension("warp_ctc_binding:ctc", loss=True)
def declared(memory: Any, scores: Tensor, labels: Tensor) -> Tensor:
    batch, time, _ = scores.shape
    memory.save(memory.tensor(scores.shape))  # the gradient, which it computes in forward
    memory.scratch(4 * batch * time * (2 * labels.shape[1] + 1))  # the forward variables
    memory.scratch(4 * scores.numel())  # the softmax
    return memory.tensor((batch,))


def loss(output: Tensor, labels: Tensor) -> Tensor:
    from warp_ctc_binding import ctc

    return ctc(output, labels).mean()

"""Direct preference optimisation. The first half of a batch holds the chosen answers, the second the rejected."""

from typing import Any

import torch
from torch import Tensor, nn


def log_likelihood(model: nn.Module, tokens: Tensor) -> Tensor:
    scores = model(input_ids=tokens).logits[:, :-1].log_softmax(-1)
    return scores.gather(2, tokens[:, 1:, None]).sum((1, 2))


def step(models: dict[str, Any], batch: dict[str, Tensor], beta: float = 0.1) -> Tensor:
    with torch.no_grad():
        reference = log_likelihood(models["reference"], batch["tokens"])
    chosen, rejected = (log_likelihood(models["model"], batch["tokens"]) - reference).view(2, -1)
    return -nn.functional.logsigmoid(beta * (chosen - rejected)).mean()

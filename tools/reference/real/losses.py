"""From the model's output to the loss."""

from typing import Any

import torch
import torch.nn.functional as F

from tools.reference.real.case import Case


def chosen_output(case: Case, output: Any) -> Any:
    choice = case.config["model"].get("output")
    return output if choice is None else output[choice]


def compute_loss(case: Case, output: Any, targets: dict[str, torch.Tensor]) -> torch.Tensor:
    name, output = case.config.get("loss", "model"), chosen_output(case, output)
    if name == "model":
        loss = getattr(output, "loss", output)
        return sum(loss.values()) if isinstance(loss, dict) else loss
    if name == "cross_entropy":
        return F.cross_entropy(output.flatten(0, -2), targets["labels"].flatten())
    if name == "mse":
        return F.mse_loss(output, targets["labels"])
    if name == "ctc":
        log_probs = output.transpose(0, 1).log_softmax(-1, dtype=torch.float32)
        frames, count = log_probs.shape[:2]
        labels = targets["labels"]
        return F.ctc_loss(log_probs, labels, [frames] * count, [labels.shape[1]] * count)
    return case.resolve(name)(output, **targets)

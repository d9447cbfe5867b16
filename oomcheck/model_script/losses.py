"""From the model's output to the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oomcheck.config.references import resolve
from oomcheck.errors import InputError
from oomcheck.integrations.rnnt_asg import asg_loss, rnnt_loss


def choose_output(output: Any, choice: int | str | None) -> Any:
    if choice is None:
        return output
    try:
        return (
            getattr(output, choice) if isinstance(choice, str) and not isinstance(output, Mapping) else output[choice]
        )
    except (AttributeError, LookupError, TypeError):
        keys = f" with the keys {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
        problem = f"forward returned a {type(output).__name__}{keys}, which has no {choice!r}"
        raise InputError(problem, "Name an index or key that it has.", key="model.output") from None


def scores_of(output: Any) -> Tensor:
    scores = getattr(output, "logits", output)
    if not isinstance(scores, Tensor):
        problem = f"the loss needs a tensor, and forward returned a {type(output).__name__}"
        raise InputError(problem, "Set `model.output` to the index or key of the scores.", key="loss")
    return scores


def own_loss(output: Any) -> Tensor:
    """The scalar loss that an output is or holds. A mapping of scalars with no `loss` is summed."""
    loss = getattr(output, "loss", output)
    if isinstance(loss, Mapping) and "loss" in loss:
        loss = loss["loss"]
    elif isinstance(loss, Mapping) and all(isinstance(value, Tensor) and not value.dim() for value in loss.values()):
        loss = sum(loss.values())
    if not isinstance(loss, Tensor) or any(size != 1 for size in loss.shape):
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(output).__name__}"
        remedy = "Set `loss` and `targets`, pass the model its `labels`, or pick the loss with `model.output`."
        raise InputError(f"the step gives {got} where a loss is needed", remedy, key="loss")
    return loss


def _cross_entropy(output: Any, labels: Tensor, **_: Tensor) -> Tensor:
    flat = labels.flatten(0, -2) if labels.is_floating_point() and labels.dim() > 1 else labels.flatten()
    if flat.is_floating_point() and flat.dim() == 1:
        raise InputError("class labels must be integers", "Add `dtype: int64`.", key="targets.labels")
    return functional.cross_entropy(scores_of(output).flatten(0, -2), flat)


def _mse(output: Any, labels: Tensor, **_: Tensor) -> Tensor:
    return functional.mse_loss(scores_of(output), labels)


def _ctc(output: Any, labels: Tensor, **_: Tensor) -> Tensor:
    scores = scores_of(output).transpose(0, 1).log_softmax(-1, dtype=torch.float32)
    frames, count = scores.shape[:2]
    return functional.ctc_loss(scores, labels, torch.full((count,), frames), torch.full((count,), labels.shape[1]))


def _with_rank(output: Any, rank: int, wanted: str) -> Tensor:
    scores = scores_of(output)
    if scores.dim() != rank:
        raise InputError(f"the output has the shape {list(scores.shape)}", f"This loss needs {wanted}.", key="loss")
    return scores


def _rnnt(output: Any, **_: Tensor) -> Tensor:
    scores = _with_rank(output, 4, "[batch, time, tokens + 1, classes]")
    return rnnt_loss((scores.float() if scores.dtype == torch.bfloat16 else scores).contiguous())


def _asg(output: Any, labels: Tensor, **_: Tensor) -> Tensor:
    return asg_loss(_with_rank(output, 3, "[batch, time, classes]").transpose(0, 1), labels)


_BUILT_IN: dict[str, Callable[..., Tensor]] = {
    "model": lambda output, **_: output,
    "cross_entropy": _cross_entropy,
    "mse": _mse,
    "ctc": _ctc,
    "rnnt": _rnnt,
    "asg": _asg,
}


def loss_function(name: str) -> Callable[..., Any]:
    """The built-in loss of this name, or else the user's. Its result still goes through `own_loss`."""
    return _BUILT_IN.get(name) or resolve(name, "loss")  # type: ignore[no-any-return]

"""What a forward and a backward pass ask of the allocator, through which cuDNN gets its scratch memory too."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from tools.measure_card.isolation import Row, one_line, shuffled
from tools.operators.case import take_cublas_workspaces

Value = TypeVar("Value")
_SIGNS = {"alloc": 1, "free_requested": -1}


def recorded(action: Callable[[], Value]) -> tuple[Value, Row]:
    """Sizes are as requested, before rounding. `events` has each in order, negative where it is freed."""
    torch.cuda.memory._record_memory_history(context=None)
    try:
        before = len(_history())
        value = action()
        torch.cuda.synchronize()
        events = [_SIGNS[event["action"]] * event["size"] for event in _history()[before:] if event["action"] in _SIGNS]
    finally:
        torch.cuda.memory._record_memory_history(None)
    peak, kept = max(itertools.accumulate(events, initial=0)), sum(events)
    return value, {"kept_bytes": kept, "temporary_bytes": peak - kept, "events": events}


def _history() -> list[dict[str, Any]]:
    return torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]


def both_passes(forward: Callable[[], Tensor], inspect: Callable[[Tensor], Row] = lambda _: {}) -> Row:
    """`inspect` sees the output while its graph is alive. `node` names the kernel that PyTorch chose."""
    output, first = recorded(forward)
    found = {"node": output.grad_fn.name(), "output_bytes": output.nbytes, **inspect(output)}
    gradient = torch.ones_like(output)
    _, second = recorded(lambda: output.backward(gradient))
    return {**found, "forward": first, "backward": second}


def over_grid(measure: Callable[..., Row], share: slice, **axes: list[Any]) -> Iterator[Row]:
    """A row for each combination in the share."""
    take_cublas_workspaces()
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for point in shuffled(points)[share]:
        try:
            found = measure(**point)
        except torch.cuda.OutOfMemoryError:
            found = {"skipped": "too large for the card"}
        except RuntimeError as error:
            found = {"skipped" if "No available kernel" in str(error) else "error": one_line(error)}
        yield {**point, **found}
        torch.cuda.empty_cache()


def allow(room: int) -> None:
    """Lets the allocator reserve this many bytes, as if the card had no more."""
    torch.cuda.set_per_process_memory_fraction(min(room / torch.cuda.mem_get_info()[1], 1.0))


def operand(*shape: int, dtype: str = "float32") -> Tensor:
    return torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda", requires_grad=True)

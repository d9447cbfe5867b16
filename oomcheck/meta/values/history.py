"""Finds the tensors of one number that a model carries from step to step, such as a counter in a buffer."""

from typing import Any

from torch import Tensor

from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.choices import decide
from oomcheck.meta.values.numbers import UnknownFloat, guessed_integer
from oomcheck.trace.labels import Phase


def _in_model(tracing: Tracing) -> bool:
    return tracing.recorder.phase in (Phase.FORWARD, Phase.LOSS) and not tracing.is_steered


def outlives_steps(tracing: Tracing, tensor: Tensor, *, since_set_up: bool) -> bool:
    """Whether a model works on a number on the card that an earlier step made, or with `since_set_up` the set-up."""
    allocation = storage_of(tensor).allocation if is_meta(tensor) and hint(tensor.numel()) == 1 else None
    if allocation is None or not _in_model(tracing):
        return False
    return (not since_set_up) <= allocation.made_in < len(tracing.recorder.programs) - 1


def at_any_step(value: bool | int | float) -> Any:
    """What the model is told when it reads such a number."""
    return (
        decide(value) if type(value) is bool else guessed_integer(value) if type(value) is int else UnknownFloat(value)
    )


def on_cpu(tracing: Tracing, operator: str, tensors: list[Tensor], result: Any) -> Any:
    """The result of real work on the CPU. A number that is added to in two steps counts them, as do its results."""
    if not tensors or not _in_model(tracing):
        return result
    program = len(tracing.recorder.programs)
    if operator == "add_" and tensors[0].numel() == 1 and vars(tensors[0]).setdefault("_added_in", program) != program:
        vars(tensors[0])["_counts"] = True
    if not any("_counts" in vars(tensor) for tensor in tensors):
        return result
    if isinstance(result, Tensor):
        vars(result)["_counts"] = True
    return at_any_step(result) if operator == "_local_scalar_dense" else result

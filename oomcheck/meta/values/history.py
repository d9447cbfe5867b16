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
    first_program = 0 if since_set_up else 1
    return first_program <= allocation.made_in < len(tracing.recorder.programs) - 1


def at_any_step(value: bool | int | float) -> Any:
    """What a model is told when it reads a number that it carries from step to step: an unknown one."""
    return (
        decide(value) if type(value) is bool else guessed_integer(value) if type(value) is int else UnknownFloat(value)
    )


def on_cpu(tracing: Tracing, operator: str, tensors: list[Tensor], result: Any) -> Any:
    """The result of real work on the CPU, made unknown if a model reads a counter of the steps.

    A number that is added to in two steps is taken for such a counter, and so is all that is computed from it.
    """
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

"""A plan is what one operator does for one set of argument layouts. It is worked out once and then repeated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oomcheck.tracing.buffers import Buffer, Ledger, Place, Request, buffer_of, is_meta, is_static, new_tensor, new_view
from oomcheck.tracing.layouts import Layout
from oomcheck.tracing.symbols import hint

_ALLOCATE, _FREE, _CUBLAS = range(3)


class Sketch:
    """The ledger of one operator's rule."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, Any]] = []
        self.requests: list[Request] = []

    def allocate(self, request: Request) -> int:
        self.steps.append((_ALLOCATE, request))
        self.requests.append(request)
        return len(self.requests) - 1

    def free(self, allocation: int) -> None:
        self.steps.append((_FREE, allocation))

    def restart(self) -> None:
        """Forgets an attempt that failed, once its tensors are gone."""
        self.steps.clear()
        self.requests.clear()

    def use_cublas(self, light: bool) -> None:
        self.steps.append((_CUBLAS, light))


class _Fresh(NamedTuple):
    slot: int
    layout: Layout
    exact: bool


class _Alias(NamedTuple):
    argument: int
    layout: Layout | None
    """None for the argument itself."""


class Plan:
    __slots__ = ("result", "steps")

    def __init__(self, steps: Sequence[tuple[int, Any]], result: Any) -> None:
        self.steps, self.result = tuple(steps), result

    @classmethod
    def of_views(cls, layouts: Layout | list[Layout]) -> "Plan":
        return cls((), _Alias(0, layouts) if isinstance(layouts, Layout) else [_Alias(0, each) for each in layouts])

    @classmethod
    def of_sketch(cls, sketch: Sketch, result: Any, arguments: list[Tensor]) -> "Plan":
        """Whatever the rule made and did not return is freed, even if a reference cycle still holds it."""
        returned: set[int] = set()
        described = _describe(result, sketch, arguments, returned)
        freed = {operand for action, operand in sketch.steps if action == _FREE}
        left = [(_FREE, slot) for slot in range(len(sketch.requests)) if slot not in returned | freed]
        return cls([*sketch.steps, *left], described)

    def run(self, arguments: list[Tensor], ledger: Ledger | None, place: Place) -> Any:
        """Enters the allocations in the ledger, if there is one, and makes the results."""
        allocations: list[Any] = []
        if ledger is not None:
            for action, operand in self.steps:
                if action == _ALLOCATE:
                    allocations.append(ledger.allocate(operand))
                elif action == _FREE:
                    ledger.free(allocations[operand])
                else:
                    ledger.use_cublas(operand)
        return _make(self.result, arguments, ledger, place, allocations, {})


def _describe(value: Any, sketch: Sketch, arguments: list[Tensor], returned: set[int]) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(
            [_describe(item, sketch, arguments, returned) for item in value]
        )
    if not isinstance(value, Tensor) or not is_meta(value):
        return value
    buffer, layout = buffer_of(value), Layout.of(value)
    if buffer.ledger is sketch:
        returned.add(buffer.allocation)
        whole = is_static(layout) and not layout.offset
        return _Fresh(
            buffer.allocation, layout, whole and hint(sketch.requests[buffer.allocation].size) == layout.nbytes
        )
    for index, argument in enumerate(arguments):
        if argument is value:
            return _Alias(index, None)
    for index, argument in enumerate(arguments):
        if is_meta(argument) and buffer_of(argument) is buffer:
            return _Alias(index, layout)
    returned.add(slot := sketch.allocate(Request.of(layout)))
    return _Fresh(slot, layout, False)


def _make(
    value: Any, arguments: list[Tensor], ledger: Ledger | None, place: Place, held: list[Any], made: dict[int, Tensor]
) -> Any:
    kind = type(value)
    if kind is _Alias:
        base = arguments[value.argument]
        return base if value.layout is None else new_view(base, value.layout)
    if kind is _Fresh:
        if value.slot in made:
            return new_view(made[value.slot], value.layout)
        buffer = Buffer(ledger, held[value.slot] if held else None, place)
        made[value.slot] = tensor = new_tensor(value.layout, buffer, value.exact)
        return tensor
    if kind is list or kind is tuple:
        return kind([_make(item, arguments, ledger, place, held, made) for item in value])
    return value

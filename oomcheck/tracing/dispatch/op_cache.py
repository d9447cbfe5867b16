"""What one operator allocates for one set of argument layouts. Its rule runs once, and the recording is repeated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oomcheck.meta.layouts import Layout
from oomcheck.meta.ledger import Ledger, Request
from oomcheck.meta.storage import Device, Storage, is_meta, is_static, new_tensor, new_view, storage_of
from oomcheck.meta.symbolic.sizes import hint

_ALLOCATE, _FREE, _CUBLAS = range(3)


class RuleLedger:
    """The ledger of one operator's rule."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, Any]] = []
        self.requests: list[Request] = []
        self.waived: set[int] = set()

    def allocate(self, request: Request) -> int:
        self.steps.append((_ALLOCATE, request))
        self.requests.append(request)
        return len(self.requests) - 1

    def free(self, allocation: int) -> None:
        self.steps.append((_FREE, allocation))

    def waive(self, allocation: int) -> None:
        """Takes an allocation back, as if it had never been made."""
        self.waived.add(allocation)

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


class OpRecording:
    __slots__ = ("result", "steps")

    def __init__(self, steps: Sequence[tuple[int, Any]], result: Any) -> None:
        self.steps, self.result = tuple(steps), result

    @classmethod
    def of_views(cls, layouts: Layout | list[Layout]) -> "OpRecording":
        return cls((), _Alias(0, layouts) if isinstance(layouts, Layout) else [_Alias(0, each) for each in layouts])

    @classmethod
    def of_rule(cls, rule_ledger: RuleLedger, result: Any, arguments: list[Tensor]) -> "OpRecording":
        """Whatever the rule made and did not return is freed, even if a reference cycle still holds it."""
        returned: set[int] = set()
        described = _describe(result, rule_ledger, arguments, returned)
        freed = {operand for action, operand in rule_ledger.steps if action == _FREE}
        left = [(_FREE, slot) for slot in range(len(rule_ledger.requests)) if slot not in returned | freed]
        return cls(_without([*rule_ledger.steps, *left], rule_ledger.waived), described)

    def run(self, arguments: list[Tensor], ledger: Ledger | None, device: Device) -> Any:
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
        return _make(self.result, arguments, ledger, device, allocations, {})


def _without(steps: list[tuple[int, Any]], waived: set[int]) -> list[tuple[int, Any]]:
    """Waived allocations keep their places, so that the others keep their numbers, and take no bytes."""
    places = [place for place, (action, _) in enumerate(steps) if action == _ALLOCATE]
    for allocation in waived:
        steps[places[allocation]] = _ALLOCATE, Request(0)
    return steps


def _describe(value: Any, rule_ledger: RuleLedger, arguments: list[Tensor], returned: set[int]) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(
            [_describe(item, rule_ledger, arguments, returned) for item in value]
        )
    if not isinstance(value, Tensor) or not is_meta(value):
        return value
    buffer, layout = storage_of(value), Layout.of(value)
    if buffer.ledger is rule_ledger:
        returned.add(buffer.allocation)
        whole = is_static(layout) and not layout.offset
        return _Fresh(
            buffer.allocation, layout, whole and hint(rule_ledger.requests[buffer.allocation].size) == layout.nbytes
        )
    for index, argument in enumerate(arguments):
        if argument is value:
            return _Alias(index, None)
    for index, argument in enumerate(arguments):
        if is_meta(argument) and storage_of(argument) is buffer:
            return _Alias(index, layout)
    returned.add(slot := rule_ledger.allocate(Request.of(layout)))
    return _Fresh(slot, layout, False)


def _make(
    value: Any, arguments: list[Tensor], ledger: Ledger | None, device: Device, held: list[Any], made: dict[int, Tensor]
) -> Any:
    kind = type(value)
    if kind is _Alias:
        base = arguments[value.argument]
        return base if value.layout is None else new_view(base, value.layout)
    if kind is _Fresh:
        if value.slot in made:
            return new_view(made[value.slot], value.layout)
        buffer = Storage(ledger, held[value.slot] if held else None, device).take_host_memory(value.layout)
        made[value.slot] = tensor = new_tensor(value.layout, buffer, value.exact)
        return tensor
    if kind is list or kind is tuple:
        return kind([_make(item, arguments, ledger, device, held, made) for item in value])
    return value

"""Compares one update with the next in bytes, and carries on the sizes of tensors that keep getting larger."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oomcheck.meta.call_sites import current_line
from oomcheck.meta.recorder import RecordedAllocation, Recorder, made_in
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.trace.format import Action
from oomcheck.trace.labels import Phase
from oomcheck.tracing.assemble import kind_of

MODEL_PHASES = (Phase.INPUTS, Phase.FORWARD, Phase.LOSS)
_NO_END = 2**62
_NOTABLE_CURVE = 8
"""A second difference below this part of the first comes from rounding."""

Key = tuple[object, ...]


class Leak(NamedTuple):
    size: Size
    line: str
    module: str
    remade: bool


def _changes(recorder: Recorder, programs: range) -> Iterator[tuple[RecordedAllocation, int]]:
    """What these programs leave, with 1, and what they free of earlier ones, with -1."""
    for index in programs:
        for action, allocation in recorder.programs[index]:
            if action == Action.ALLOCATE and allocation.freed_in not in programs:
                yield allocation, 1
            elif action == Action.FREE and allocation.made_in not in programs:
                yield allocation, -1


def net_bytes(recorder: Recorder, programs: range, phases: Sequence[Phase] = tuple(Phase)) -> dict[str, int]:
    """For each kind of allocation that these programs do not leave as they found it, the change in bytes."""
    net: Counter[str] = Counter()
    for allocation, sign in _changes(recorder, programs):
        if allocation.phase in phases:
            net[kind_of(allocation)] += sign * hint(allocation.request.size)
    return {kind: size for kind, size in net.items() if size}


def leaks(recorder: Recorder, programs: range) -> list[Leak]:
    """What these programs add for each line, largest first."""
    net, freed = net_bytes(recorder, programs), Counter[str]()
    changes = [(allocation, sign) for allocation, sign in _changes(recorder, programs) if kind_of(allocation) in net]
    for allocation, sign in changes:
        freed[kind_of(allocation)] -= sign
    sizes: dict[tuple[str, str, bool], Size] = {}
    for allocation, sign in changes:
        if net[kind_of(allocation)] > 0:
            site = allocation.site.line, allocation.site.module, freed[kind_of(allocation)] >= 0
            sizes[site] = sizes.get(site, 0) + sign * allocation.request.size
    return sorted((Leak(size, *site) for site, size in sizes.items()), key=lambda leak: -hint(leak.size))


def total_bytes(recorder: Recorder, programs: range, phases: Sequence[Phase] = tuple(Phase)) -> int:
    made = (allocation for index in programs for allocation in made_in(recorder.programs[index]))
    return sum(hint(allocation.request.size) for allocation in made if allocation.phase in phases)


def kinds(recorder: Recorder, programs: range) -> set[str]:
    return {kind_of(allocation) for index in programs for allocation in made_in(recorder.programs[index])}


def _keyed(recorder: Recorder, programs: range) -> dict[Key, RecordedAllocation]:
    """By names that the same allocation has in each update, and in an evaluation."""
    keyed: dict[Key, RecordedAllocation] = {}
    for batch, index in enumerate(programs):
        seen: Counter[Key] = Counter()
        for allocation in made_in(recorder.programs[index]):
            site, request = allocation.site, allocation.request
            name = site.module, site.line, allocation.operator, request.dtype, len(request.shape), allocation.node < 0
            keyed[batch, seen[name], name] = allocation
            seen[name] += 1
    return keyed


def drifts(recorder: Recorder, earlier: range, later: range) -> bool:
    """Whether the model makes some tensor larger in the later update than in the earlier."""
    before, after = _keyed(recorder, earlier), _keyed(recorder, later)
    return any(
        hint(allocation.request.size) > hint(before[key].request.size)
        for key, allocation in after.items()
        if key in before and allocation.phase in MODEL_PHASES
    )


class Trend:
    """How sizes rise from update to update: a line or a parabola through three updates that lie `step` apart."""

    def __init__(self, recorder: Recorder, samples: Sequence[range], step: int) -> None:
        self._recorder, self._step = recorder, step
        first, second, third = (_keyed(recorder, programs) for programs in samples)
        self._rises: dict[Key, list[tuple[Size, Size]]] = {}
        for key in first.keys() & second.keys() & third.keys():
            numbers = [(each[key].request.size, *each[key].request.shape) for each in (first, second, third)]
            if hint(numbers[2][0]) > hint(numbers[0][0]):
                self._rises[key] = [_differences(*column) for column in zip(*numbers, strict=True)]

    def __bool__(self) -> bool:
        return bool(self._rises)

    def carry_on(self, updates: Mapping[range, int], grown: Size) -> None:
        """Writes sizes in terms of `grown`. `updates` says how long after the first sample each one ran."""
        for programs, ran_after in updates.items():
            for key, allocation in _keyed(self._recorder, programs).items():
                if rises := self._rises.get(key):
                    request = allocation.request
                    size, *shape = (
                        number + self._rise(*rise, grown) - self._rise(*rise, ran_after)
                        for number, rise in zip((request.size, *request.shape), rises, strict=True)
                    )
                    allocation.request = request._replace(size=size, shape=tuple(shape))

    def _rise(self, slope: Size, curve: Size, updates: Size) -> Size:
        step = self._step
        return slope * updates // step + curve * updates * (updates - step) // (2 * step * step)


def _differences(first: Size, second: Size, third: Size) -> tuple[Size, Size]:
    slope, curve = second - first, third - 2 * second + first
    if hint(curve) * _NOTABLE_CURVE > hint(slope) > 0:
        return slope, curve
    return (slope if hint(curve) <= 0 else third - second), 0


def note_slice(
    slices: dict[str, tuple[Size, int]], tensor: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> None:
    """Takes down a slice such as `[-65536:]` that keeps all of a tensor now, and will cap it once it has grown."""
    limit = -start if type(start) is int and start < 0 else end
    if type(limit) is int and hint(tensor.shape[dim]) < limit < _NO_END:
        slices[current_line()] = tensor.shape[dim], limit


def updates_until_capped(before: Mapping[str, tuple[Size, int]], after: Mapping[str, tuple[Size, int]]) -> int | None:
    """From the slices of two updates in a row. It pins the sizes by which the sliced tensors grow."""
    pairs = [(before[line], after[line]) for line in before.keys() & after.keys()]
    rising = [(int(new[0] - old[0]), new) for old, new in pairs if hint(new[0]) > hint(old[0]) and old[1] == new[1]]
    return max((-((hint(length) - limit) // rise) for rise, (length, limit) in rising), default=None)


def level_off(recorder: Recorder, programs: range) -> None:
    """Makes these programs free as many tensors of each kind as they leave."""
    surplus: Counter[str] = Counter()
    for allocation, sign in _changes(recorder, programs):
        surplus[kind_of(allocation)] += sign
    for allocation, sign in list(_changes(recorder, programs)):
        if sign > 0 and surplus[kind_of(allocation)] > 0:
            surplus[kind_of(allocation)] -= 1
            # The oldest of its name goes in its place, as in a queue.
            recorder.programs[programs[-1]].append((Action.FREE_EARLIER, allocation))

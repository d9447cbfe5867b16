"""What was alive during one replayed step, worked out afterwards from its record."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from oomcheck.analysis.replay.live_tensors import LiveTensors, Resident, StepRecord
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.result import Buffer
from oomcheck.trace.format import Allocation
from oomcheck.trace.labels import Category, Phase
from oomcheck.trace.symbols import Shape


class Held(NamedTuple):
    """A tensor and the size of its block."""

    bytes: int
    tensor: Allocation
    traced: PreparedTrace
    shape: Shape

    def dims(self) -> list[int]:
        values = self.traced.values_at(self.shape) if self.tensor.shape else {}
        return [int(values[node]) for node in self.tensor.shape]


class BlockChange(NamedTuple):
    key: int | Resident
    held: Held
    sign: int


class StepPeak:
    """A step and its allocated peak. `record` must be the memory's latest or watched one."""

    def __init__(self, memory: LiveTensors, record: StepRecord) -> None:
        self.record = record
        self.before = {resident: _held(resident) for resident in memory.residents_before(record) if resident.bytes}
        self.changes = list(changes_of(record))
        total = highest = self.peak_after = 0
        for count, change in enumerate(self.changes, 1):
            total += change.sign * change.held.bytes
            if total > highest:
                highest, self.peak_after = total, count

    @property
    def alive(self) -> list[Held]:
        return list(self.at_peak.values())

    @cached_property
    def at_peak(self) -> dict[int | Resident, Held]:
        """The tensors alive at the peak, keyed by index if the step made them, and by resident if it found them."""
        alive: dict[int | Resident, Held] = {**self.before}  # type: ignore[dict-item]
        for key, held, sign in self.changes[: self.peak_after]:
            if sign > 0:
                alive[key] = held
            else:
                alive.pop(key, None)
        return alive

    def breakdown(self) -> dict[str, int]:
        sums = {category.value: 0 for category in Category}
        for held in self.alive:
            sums[held.tensor.category] += held.bytes
        return sums

    def modules(self) -> dict[str, int]:
        sums: Counter[str] = Counter()
        for held in self.alive:
            sums[held.tensor.module] += held.bytes
        return dict(sums.most_common())


def changes_of(record: StepRecord) -> Iterator[BlockChange]:
    """The blocks that a step took and gave back, in order, up to its failure if it had one."""
    tensors, traced = record.prepared.program.tensors, record.prepared.traced
    for change in record.changes:
        if isinstance(change, Resident):
            if change.bytes:
                yield BlockChange(change, _held(change), -1)
        elif size := record.held[index := max(change, ~change)]:
            yield BlockChange(index, Held(size, tensors[index], traced, record.shape), 1 if change >= 0 else -1)


def peak_phase(record: StepRecord) -> Phase:
    """The phase of the allocation that brings a step to its peak."""
    total, highest, phase = 0, None, Phase.SETUP
    for _, held, sign in changes_of(record):
        total += sign * held.bytes
        if sign > 0 and (highest is None or total > highest):
            highest, phase = total, held.tensor.phase
    return phase


def buffers(tensors: Iterable[Held], count: int) -> list[Buffer]:
    """The `count` largest groups of tensors that are alike."""
    groups = Counter(
        (held.bytes, held.tensor._replace(size=0, shape=(), stream=0), tuple(held.dims())) for held in tensors
    )
    ranked = sorted(groups.items(), key=lambda group: -group[0][0] * group[1])[:count]
    return [
        Buffer(size, times, t.category.value, t.phase.value, t.module, t.operator, t.line, list(dims), t.dtype, t.note)
        for (size, t, dims), times in ranked
    ]


def _held(resident: Resident) -> Held:
    return Held(resident.bytes, resident.tensor, resident.traced, resident.shape)

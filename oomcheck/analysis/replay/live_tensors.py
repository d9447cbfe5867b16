"""The job's tensors in the allocator: runs one program after another, and keeps what outlives each.

This is the only Python that gives a trace's events their meaning. `native/loop.c` is its twin in C.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from oomcheck.allocator import Block, CachingAllocator, OutOfMemory
from oomcheck.analysis.replay.prepared_trace import (
    ALLOCATE,
    ALLOCATE_ELASTIC,
    ALLOCATE_TRIAL,
    FREE,
    FREE_EARLIER,
    FREE_TRIAL,
    PreparedProgram,
    PreparedTrace,
)
from oomcheck.trace.format import Allocation
from oomcheck.trace.symbols import Shape


class Lane(IntEnum):
    """A kind of step. What one leaves for "the next step" waits for the next of its own kind."""

    TRAINING = 0
    EVALUATION = 1


@dataclass(slots=True, eq=False)
class Resident:
    """A tensor that has outlived its step."""

    name: str
    block: Block | None
    bytes: int
    tensor: Allocation
    traced: PreparedTrace
    shape: Shape
    born: int
    """The number of the step that made it."""


@dataclass(eq=False)
class StepRecord:
    """Enough about one step to tell afterwards what was alive at any event of it."""

    prepared: PreparedProgram
    shape: Shape
    number: int
    held: list[int]
    """The size of each tensor's block."""
    changes: list[int | Resident] = field(default_factory=list)
    """In order: a tensor's index where it was allocated, its complement where it was freed, or a resident freed."""
    gone: list[Resident] = field(default_factory=list)
    """Residents from before it that have been freed since it began."""
    failed: int | None = None
    """The tensor that could not be allocated."""


class LiveTensors:
    def __init__(self, allocator: CachingAllocator, trial_room: int) -> None:
        """`trial_room` is the card that benchmark trials fill when the allocator has no limit."""
        self.allocator, self._trial_room = allocator, trial_room
        self.latest: StepRecord | None = None
        self.watched: StepRecord | None = None
        """A record that `residents_before` must still work for, besides the latest."""
        self._residents: dict[str, dict[Resident, None]] = {}
        self._transient: dict[Lane, list[Resident]] = {}
        self._tried: set[tuple[str, int]] = set()
        self._count = 0

    def run(self, prepared: PreparedProgram, shape: Shape, sizes: list[int], lane: Lane = Lane.TRAINING) -> StepRecord:
        """Runs one step. Raises `OutOfMemory`, after which `latest` says where."""
        program = prepared.program
        self._count += 1
        self.latest = record = StepRecord(prepared, shape, self._count, [0] * len(program.tensors))
        blocks: list[Block | None] = [None] * len(program.tensors)
        malloc, free, held = self.allocator.malloc, self.allocator.free, record.held
        note = record.changes.append
        block: Block | None
        try:
            for action, operand, slot, stream in prepared.events:
                if action == ALLOCATE:
                    if size := sizes[slot]:
                        blocks[operand] = block = malloc(size, stream)
                        held[operand] = block.size
                        note(operand)
                elif action == FREE:
                    if (block := blocks[operand]) is not None:
                        free(block)
                        note(~operand)
                elif action == FREE_EARLIER:
                    if oldest := next(iter(self._residents.get(program.earlier[operand], ())), None):
                        note(oldest)
                        self._release(oldest)
                elif action in (ALLOCATE_ELASTIC, ALLOCATE_TRIAL):
                    tensor = program.tensors[operand]
                    attempt = self._attempt if action == ALLOCATE_ELASTIC else self._trial
                    blocks[operand] = block = attempt(tensor, sizes[slot])
                    held[operand] = block.size if block else 0
                    note(operand)
                elif action != FREE_TRIAL:
                    self.allocator.empty_cache()
                elif (block := blocks[operand]) is not None:
                    free(block)
                    note(~operand)
                    self.allocator.empty_cache()
        except OutOfMemory:
            record.failed = operand
            raise
        self._settle(record, blocks, lane)
        return record

    def residents_before(self, record: StepRecord) -> list[Resident]:
        """The residents that were alive when a step began. `record` must be the latest or the watched one."""
        return [*record.gone, *(resident for resident in self.residents() if resident.born < record.number)]

    def residents(self) -> Iterator[Resident]:
        return (resident for named in self._residents.values() for resident in named)

    def state(self) -> Hashable:
        """A key that is equal at two moments between steps only if all that follows will be equal too."""
        blocks = tuple(
            (resident.name, resident.block and resident.block.address, resident.bytes) for resident in self.residents()
        )
        return self.allocator.segment_changes, len(self._tried), self.latest and self.latest.prepared, blocks

    def _settle(self, record: StepRecord, blocks: list[Block | None], lane: Lane) -> None:
        """Makes residents of a step's survivors, and frees the transient ones that another trace left in its lane."""
        traced, program = record.prepared.traced, record.prepared.program
        for resident in self._transient.get(lane, ()):
            if resident.traced is not traced and resident in self._residents[resident.name]:
                self._release(resident)
        transient = self._transient[lane] = []
        for index, name, is_transient in program.survivors:
            tensor, held = program.tensors[index], record.held[index]
            resident = Resident(name, blocks[index], held, tensor, traced, record.shape, record.number)
            self._residents.setdefault(name, {})[resident] = None
            if is_transient:
                transient.append(resident)

    def _release(self, resident: Resident) -> None:
        del self._residents[resident.name][resident]
        if resident.block:
            self.allocator.free(resident.block)
        for record in (self.latest, self.watched) if self.watched is not self.latest else (self.latest,):
            if record and resident.born < record.number:
                record.gone.append(resident)

    def _attempt(self, tensor: Allocation, size: int) -> Block | None:
        """Allocates a workspace that cuDNN can do without, or returns None if there is no room."""
        try:
            return self.allocator.malloc(size, tensor.stream) if size > 0 else None
        except OutOfMemory:
            return None

    def _trial(self, tensor: Allocation, size: int) -> Block | None:
        """Allocates as much of a benchmark trial's workspace as there is room for, once for each operator and size."""
        if (tensor.operator, size) in self._tried:
            return None
        self._tried.add((tensor.operator, size))
        free = self.allocator.driver_free()
        if free is None:
            size = min(size, self._trial_room - self.allocator.allocated)
        else:
            size = min(size, max(free, self.allocator.largest_free_block()))
        while size > 0:
            if block := self._attempt(tensor, size):
                return block
            size //= 2
        return None

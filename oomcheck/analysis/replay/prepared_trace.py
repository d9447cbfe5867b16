"""A trace made ready for replays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.size_slots import SizeSlots
from oomcheck.trace.evaluate import Columns, Expressions, take
from oomcheck.trace.format import Action, Certainty, Program, Trace
from oomcheck.trace.schedule import TRAINING_KINDS, StepKind
from oomcheck.trace.symbols import Shape

ALLOCATE, FREE, FREE_EARLIER, EMPTY_CACHE = map(int, Action)
ALLOCATE_ELASTIC, ALLOCATE_TRIAL, FREE_TRIAL = 4, 5, 6
_SPECIAL = {
    (ALLOCATE, int(Certainty.ELASTIC)): ALLOCATE_ELASTIC,
    (ALLOCATE, int(Certainty.TRIAL)): ALLOCATE_TRIAL,
    (FREE, int(Certainty.TRIAL)): FREE_TRIAL,
}
_GUARD_CHUNK = 2**22


@dataclass(frozen=True, eq=False)
class PreparedProgram:
    """A program with all that the replay loop needs in one tuple for each event."""

    traced: "PreparedTrace"
    program: Program
    events: list[tuple[int, int, int, int]]
    """What to do, its operand, and for an allocation the size's slot and the stream."""


class PreparedTrace:
    repeats_itself = True
    """Whether the memory may come back to an earlier state, so that a replay does well to look for that."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._guards = Expressions(trace.nodes, trace.guards)
        self._prepared: dict[int, PreparedProgram] = {}
        self._on_card: dict[tuple[PreparedProgram, int], PreparedProgram] = {}
        self._values: dict[tuple[tuple[str, int], ...], dict[int, int]] = {}

    @cached_property
    def sizes(self) -> SizeSlots:
        return SizeSlots(self.trace)

    def holds_at(self, shape: Shape) -> bool:
        return all(self._guards.at(shape))

    def holds_over(self, columns: Columns) -> np.ndarray:
        step = max(_GUARD_CHUNK // max(len(self._guards.nodes), 1), 1)
        starts = range(0, len(columns["batch"]), step)
        return np.concatenate([self._guards.over(take(columns, slice(at, at + step))).all(0) for at in starts])

    def values_at(self, shape: Shape) -> dict[int, int]:
        """The value of every node."""
        key = tuple(shape.items())
        if key not in self._values:
            self._values[key] = self._everything.every_value(shape)
        return self._values[key]

    @cached_property
    def _everything(self) -> Expressions:
        return Expressions(self.trace.nodes, self._used_nodes)

    @property
    def _used_nodes(self) -> Iterable[int]:
        return range(len(self.trace.nodes))

    def prepared(self, program: Program) -> PreparedProgram:
        if id(program) not in self._prepared:
            self._prepared[id(program)] = PreparedProgram(self, program, self._events(program))
        return self._prepared[id(program)]

    @cached_property
    def cards(self) -> set[int]:
        return {tensor.card for program in self.trace.programs for tensor in program.tensors}

    def on_card(self, whole: PreparedProgram, card: int) -> PreparedProgram:
        """The part of a program that one card sees."""
        if (whole, card) not in self._on_card:
            tensors = whole.program.tensors
            program = replace(
                whole.program,
                events=[
                    (action, at) for action, at in whole.program.events if action > FREE or tensors[at].card == card
                ],
                survivors=[each for each in whole.program.survivors if tensors[each.tensor].card == card],
            )
            self._on_card[whole, card] = PreparedProgram(self, program, self._events(program))
        return self._on_card[whole, card]

    def step(self, kind: StepKind, updates_done: int = 0) -> PreparedProgram:
        return self.prepared(self.trace.program(kind, updates_done))

    def warm_up(self) -> list[PreparedProgram]:
        """The steps after the set-up, until the steady state has run once."""
        kinds = [kind for kind in TRAINING_KINDS if self.trace.has(kind)]
        return [self.step(kind, done) for done in range(max(self.trace.warm_up, 2)) for kind in kinds]

    def _events(self, program: Program) -> list[tuple[int, int, int, int]]:
        tensors, slots = program.tensors, self.sizes.slots(program.tensors)
        return [
            (_SPECIAL.get((action, tensors[at].certainty), action), at, slots[at], tensors[at].stream)
            if action <= FREE
            else (action, at, 0, 0)
            for action, at in program.events
        ]

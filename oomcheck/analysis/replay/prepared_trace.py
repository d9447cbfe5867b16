"""A trace made ready for replays and bounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oomcheck.analysis.replay.peak_estimate import PeakEstimate, highest_sum, net_counts
from oomcheck.analysis.replay.size_slots import Scratch, SizeSlots
from oomcheck.trace.evaluate import Columns, Expressions, distinct, symbol_value, take
from oomcheck.trace.format import Action, Certainty, Program, Shape, Trace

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
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._guards = Expressions(trace.nodes, trace.guards)
        self._prepared: dict[int, PreparedProgram] = {}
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

    def growth_over(self, columns: Columns, scratch: Scratch, accumulation: int) -> np.ndarray:
        """The bytes that a step at each shape leaves behind for good, on average over an update."""
        if not self.trace.growth:
            return np.zeros(len(columns["batch"]))
        last = self.trace.cycles - 1
        shares = {"first": 1, "middle": accumulation - 2, "update": 1} if accumulation > 1 else {"update": 1}
        cycle = [self.trace.programs[f"{last}.{kind}"] for kind in shares]
        counts = net_counts(self.sizes, [self.trace.programs["setup"], *self.updates()], cycle)
        per_step = np.array(list(shares.values())) @ counts / accumulation
        weights = self.sizes.weights(scratch, elastic=False)
        return np.maximum(highest_sum(self.sizes, per_step[None], columns, weights), 0)

    def values_at(self, shape: Shape) -> dict[int, int]:
        """The value of every node."""
        key = tuple(shape.items())
        if key not in self._values:
            self._values[key] = self._everything.every_value(shape)
        return self._values[key]

    @cached_property
    def _everything(self) -> Expressions:
        return Expressions(self.trace.nodes, range(len(self.trace.nodes)))

    def peaks_over(self, columns: Columns, scratch: Scratch, *, elastic: bool, evaluation: bool = False) -> np.ndarray:
        bound = self.evaluation_bound if evaluation else self.training_bound
        used = {"batch", *self.sizes.expressions.symbols.values()}
        shapes, rows = distinct({name: symbol_value(columns, name) for name in sorted(used)})
        return bound.peaks(shapes, self.sizes.weights(scratch, elastic=elastic))[rows]

    def resting_over(self, columns: Columns, scratch: Scratch) -> np.ndarray:
        """What training at each shape holds when an evaluation starts."""
        return self.evaluation_bound.before(columns, self.sizes.weights(scratch, elastic=False))

    @cached_property
    def training_bound(self) -> PeakEstimate:
        return PeakEstimate(self.sizes, [self.trace.programs["setup"]], self.updates())

    @cached_property
    def evaluation_bound(self) -> PeakEstimate:
        programs = self.trace.programs
        batches = [programs["evaluation.first"], programs["evaluation.next"]]
        return PeakEstimate(self.sizes, [programs["setup"], *self.updates()], batches)

    def prepared(self, program: Program) -> PreparedProgram:
        if id(program) not in self._prepared:
            self._prepared[id(program)] = PreparedProgram(self, program, self._events(program))
        return self._prepared[id(program)]

    def updates(self) -> list[Program]:
        """The steps from the set-up to the steady state."""
        cycles = [min(done, self.trace.cycles - 1) for done in range(max(self.trace.cycles, 2))]
        names = (f"{cycle}.{kind}" for cycle in cycles for kind in ("first", "middle", "update"))
        return [self.trace.programs[name] for name in names if name in self.trace.programs]

    def _events(self, program: Program) -> list[tuple[int, int, int, int]]:
        tensors, slots = program.tensors, self.sizes.slots(program.tensors)
        return [
            (_SPECIAL.get((action, tensors[at].certainty), action), at, slots[at], tensors[at].stream)
            if action <= FREE
            else (action, at, 0, 0)
            for action, at in program.events
        ]

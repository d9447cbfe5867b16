"""Passes what rewritten code says of its loops and comparisons on to the parts of a pass that need it."""

from types import FrameType
from typing import Any

from torch import Tensor

from oomcheck.meta.storage import is_meta
from oomcheck.run.jumps.comparisons import is_hit
from oomcheck.run.jumps.jump import Jumper
from oomcheck.run.jumps.loops import Loops, RunningLoop
from oomcheck.run.observer import ScriptObserver
from oomcheck.run.plateaus import Plateaus
from oomcheck.run.ranks.singled_out import FixedTests
from oomcheck.run.steering import Steering
from oomcheck.tracing.comparisons import DIVISIONS, Comparison, Operand, Relation
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.instrument import Listener, take_reads
from oomcheck.tracing.sample_tables import SampleTables, is_long_table
from oomcheck.tracing.variables.measures import plain

_OPERATORS_A_READ = 1 / 64
"""What a watched comparison's side costs. A script that packs its batches in Python spends most of its time so."""


class ScriptListener(Listener):
    def __init__(self, observer: ScriptObserver, jumper: Jumper, steering: Steering, seconds: float) -> None:
        self._observer, self._jumper, self._steering = observer, jumper, steering
        self.loops = Loops(
            observer.tracing, seconds, lambda: observer.step.number if observer.step else 0, lambda: observer.updates
        )
        self.loops.on_turn, self.loops.on_end = self._iteration_ends, self._loop_ends
        self._sides: list[Any] = []
        self.fixed_tests = FixedTests()
        self._tables: dict[Comparison, Any] = {}
        self._samples = observer.tracing.part(SampleTables)
        self._plateaus = Plateaus(observer.tracing.unknowns)
        self._dispatch = observer.tracing.part(Dispatch)

    def step_begins(self) -> None:
        self._dispatch.operators += take_reads() * _OPERATORS_A_READ

    def read(self, operand: Operand, value: Any) -> Any:
        if operand.comparison.relation is Relation.TABLE:
            self._read_lookup(operand, value)
            return value
        self.fixed_tests.note(operand, value)
        if operand.comparison.relation in DIVISIONS:
            if self._jumper.measuring and self._observer.runs_own_code:
                self._jumper.read(operand, value)
            return value
        if self._jumper.measuring and not self._observer.tracing.fetching:
            self._jumper.read(operand, value)
        if operand.comparison.relation is Relation.PERIOD:
            self._sides = [*self._sides[: operand.number], plain(value)]
            if is_hit(operand.comparison, self._sides):
                self._observer.period = max(self._observer.period, int(self._sides[1]))
        may_tie = operand.comparison.is_users_bound and self._observer.runs_own_code
        return self._plateaus.read(operand, value) if may_tie else value

    def _read_lookup(self, operand: Operand, value: Any) -> None:
        """Takes a lookup's table and then its index. The table is held only until the index has been worked out."""
        if operand.number and operand.comparison in self._tables:
            self.watch(operand.comparison, self._tables.pop(operand.comparison), value)
        elif not operand.number and (table := self._on_host(value)) is not None:
            self._tables[operand.comparison] = table

    def _on_host(self, table: Any) -> Any:
        """The table with its values on the host. None for a table on the card whose values are of no use."""
        if not (isinstance(table, Tensor) and is_meta(table)):
            return table
        return self._samples.from_card(table) if self._observer.runs_own_code else None

    def watch(self, use: Comparison, table: Any, index: Any) -> None:
        self.fixed_tests.note_lookup(use, table, index)
        if (table := self._on_host(table)) is None:
            return
        if is_long_table(table) and self._observer.runs_own_code:
            self._samples.note(table)
        if self._jumper.measuring and self._observer.runs_own_code:
            self._jumper.watch(use, table, index)

    def formula(self, comparison: Comparison, frame: FrameType) -> None:
        if self._jumper.measuring and self._observer.runs_own_code and comparison.formula:
            for operand, value in zip(comparison.operands, comparison.formula.arguments(frame), strict=False):
                self._jumper.read(operand, value)

    def iterate(self, iterable: Any, line: str) -> Any:
        return self.loops.follow(iterable, line) if self._observer.runs_own_code else iterable

    def turn(self, line: str, has_exit: bool) -> bool:
        return self.loops.turn(line, has_exit) if self._observer.runs_own_code else True

    def leave(self, line: str) -> None:
        self.loops.leave(line)

    def _iteration_ends(self, loop: RunningLoop) -> None:
        self._observer.iteration_ends(loop)
        if not self._observer.tracing.decoding:
            self._jumper.turn(loop, self._observer.updates, self._observer.accumulated)

    def _loop_ends(self, loop: RunningLoop, is_exhausted: bool) -> None:
        self._jumper.end(loop)
        if loop.steps_at_turn is not None and self._observer.updates > loop.updates_at_start:
            self._steering.loop_ends(loop.updates_at_start, is_exhausted=is_exhausted)

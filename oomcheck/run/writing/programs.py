"""Writes one kind of step out as a program: its own events, with each hollow piece's replaced by its template's."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import SymInt

from oomcheck.meta.recorder import Events, RecordedAllocation, made_in
from oomcheck.meta.symbolic.algebra import NodeTable
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.meta.values.recipes import symbols_in
from oomcheck.run.hollow.symbols import dim_named
from oomcheck.run.hollow.templates import Piece, Template
from oomcheck.run.steps import BALLAST, Kind, Numbers
from oomcheck.run.writing.splicing import Place, placed, spliced
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action, Allocation, Certainty, Program, Survivor
from oomcheck.trace.labels import OUTSIDE_STEPS, Phase
from oomcheck.trace.symbols import BALLAST_COUNTS, BATCH, Shape
from oomcheck.tracing import assemble

Formulas = Mapping[Place, RecordedAllocation]
"""For the script's own operators, allocations whose sizes were traced in terms of the batch's dims."""


class Written(NamedTuple):
    program: Program
    guards: list[int]
    shapes: dict[Numbers, Shape]
    """The value of each of the program's symbols in each of the steps."""
    rise: int
    """How far the first step's peak lies above its start, in bytes."""
    short_loops: set[tuple[int, int]]
    """The node of the true count of each loop over time that was ended early, with the rounds that it ran."""


def formulas_of(kinds: Sequence[Kind]) -> Formulas:
    found = {}
    for kind in kinds:
        for place, allocation in placed(made_in(kind.first.events)).items():
            names = symbols_in(allocation.request.size)
            if names and all("@" in name and dim_named(name) for name in names):
                found[place] = allocation
    return found


class ProgramWriter:
    """Writes one kind of step.

    A size of the script's own making is written as a formula, so that it follows the batch, plus what that lacks.
    """

    def __init__(self, kind: Kind, table: NodeTable, formulas: Formulas) -> None:
        self._step, self._table, self._formulas = kind.first, table, formulas
        self._numbers = list(kind.numbers)
        self._shapes = [dict(numbers.batch) for numbers in self._numbers]
        self._program = Program([], [], [], [])
        self._guards: list[int] = []
        self._short_loops: set[tuple[int, int]] = set()
        self._indices: dict[Hashable, int] = {}
        self._bytes: dict[Hashable, int] = {}
        self._held = self._rise = 0
        self._differences: dict[tuple[int, ...], int] = {}
        made = made_in(self._step.events)
        has_symbols = self._step.has_symbols
        plain = [each for each in made if not each.is_inner and (type(each.request.size) is int or not has_symbols)]
        self._columns = {allocation: at for at, allocation in enumerate(plain)}
        self._places = {allocation: place for place, allocation in placed(made).items()}
        batch = self._step.batch
        self._dims = {f"{dim}@{value}": dim for dim, value in batch.items()} if self._step.fed else {}

    def write(self) -> Written:
        events, position = self._step.events, 0
        for number, piece in enumerate(self._step.pieces):
            self._table.rename(self._dims)
            if piece.match:
                self._write_events(events[position : piece.start])
                self._write_hollow(number, piece, events[piece.start : piece.end])
                position = piece.end
            else:
                self._write_conditions(piece)
        self._table.rename(self._dims)
        self._write_events(events[position:])
        shapes: dict[Numbers, Shape] = dict(zip(self._numbers, self._shapes, strict=True))
        return Written(self._program, self._guards, shapes, self._rise, self._short_loops)

    def _write_conditions(self, traced: Piece | Template) -> None:
        self._short_loops |= {(self._table.index(count), rounds) for count, rounds in traced.short_loops.items()}
        for condition, truth in traced.guards:
            node = self._table.index(condition)
            self._guards.append(node if truth else self._table.node("not", node))

    def _write_events(self, events: Events) -> None:
        for action, allocation in events:
            if action == Action.EMPTY_CACHE:
                self._program.events.append((action, 0))
            elif action == Action.ALLOCATE:
                self._allocate(allocation, self._own_tensor(allocation), hint(allocation.request.size))
                self._note_survivor(allocation)
            else:
                self._free(allocation)

    def _write_hollow(self, number: int, piece: Piece, events: Events) -> None:
        assert piece.match
        template, values = piece.match
        names = {name: dim_named(name) or f"{name.replace('@', '.')}.{number}" for name in template.symbols}
        for numbers, shape in zip(self._numbers, self._shapes, strict=True):
            given = dict(numbers.symbols[number]) or values
            shape.update({written: given[name] for name, written in names.items() if not dim_named(name)})
        self._table.rename(names)
        self._write_conditions(template)
        for action, actual, traced in spliced(template, events, piece.given):
            key = actual or (number, traced)
            if action == Action.EMPTY_CACHE:
                self._program.events.append((action, 0))
            elif action == Action.FREE:
                self._free(key)
            elif actual:
                self._allocate(key, self._own_tensor(actual, traced), hint(actual.request.size))
                self._note_survivor(actual)
            elif traced:
                self._allocate(key, self._tensor(traced), values.of(traced.request.size))

    def _allocate(self, key: Hashable, tensor: Allocation, size: int) -> None:
        self._bytes[key] = 0 if tensor.certainty == Certainty.TRIAL else size
        self._held += self._bytes[key]
        self._rise = max(self._rise, self._held)
        if self._table.nodes[tensor.size] != ("const", 0):
            self._indices[key] = len(self._program.tensors)
            self._program.events.append((Action.ALLOCATE, len(self._program.tensors)))
            self._program.tensors.append(tensor)

    def _note_survivor(self, allocation: RecordedAllocation) -> None:
        if allocation.name and allocation in self._indices:
            self._program.survivors.append(Survivor(self._indices[allocation], allocation.name, False))

    def _free(self, key: Hashable) -> None:
        if key in self._bytes:
            self._held -= self._bytes[key]
            if key in self._indices:
                self._program.events.append((Action.FREE, self._indices[key]))
        elif isinstance(key, RecordedAllocation):
            self._held -= hint(key.request.size)
            self._program.events.append((Action.FREE_EARLIER, len(self._program.earlier)))
            self._program.earlier.append(key.name)

    def _tensor(self, allocation: RecordedAllocation) -> Allocation:
        tensor = assemble.described(self._table, allocation)
        is_evaluation = self._step.number and not self._step.trains and tensor.phase not in OUTSIDE_STEPS
        return tensor._replace(phase=Phase.EVALUATION) if is_evaluation else tensor

    def _own_tensor(self, allocation: RecordedAllocation, traced: RecordedAllocation | None = None) -> Allocation:
        tensor = self._sized(allocation, traced)
        if allocation.request.note != BALLAST:
            return tensor
        for row in self._shapes:  # the replay may take the skipped steps themselves in its place
            row[BALLAST_COUNTS] = 1
        return tensor._replace(size=self._table.node("mul", tensor.size, self._table.node("symbol", BALLAST_COUNTS)))

    def _sized(self, allocation: RecordedAllocation, traced: RecordedAllocation | None) -> Allocation:
        """The tensor with the first formula that gives its size in every step, or else with the first plus a rest."""
        tensor = self._tensor(allocation)
        if allocation not in self._columns:
            return tensor
        sizes = [numbers.sizes[self._columns[allocation]] for numbers in self._numbers]
        first = None
        for size, shape in self._candidates(allocation, traced):
            differences = tuple(a - b for a, b in zip(sizes, self._evaluated(size), strict=True))
            if not any(differences):
                return tensor._replace(size=size, shape=shape)
            first = first or (size, differences)
        assert first
        return tensor._replace(size=self._table.node("add", first[0], self._difference(first[1])), shape=())

    def _evaluated(self, node: int) -> list[int]:
        if self._table.nodes[node][0] == "const":
            return [self._table.nodes[node][1]] * len(self._shapes)
        expression = Expressions(self._table.nodes, [node])
        return [expression.at(shape)[0] for shape in self._shapes]

    def _difference(self, differences: tuple[int, ...]) -> int:
        """The node of a symbol that has these values in the steps."""
        if differences not in self._differences:
            name = f"rest.{len(self._differences)}"
            self._differences[differences] = self._table.node("symbol", name)
            for shape, difference in zip(self._shapes, differences, strict=True):
                shape[name] = difference
        return self._differences[differences]

    def _candidates(
        self, allocation: RecordedAllocation, traced: RecordedAllocation | None
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The nodes of a size and a shape: as in the template, as in a traced step, by its axes, and as they are."""
        table, request = self._table, allocation.request._replace(size=hint(allocation.request.size))
        if traced and type(traced.request.size) is SymInt:
            yield (
                assemble.node(table, traced.request.size),
                tuple(assemble.node(table, n) for n in traced.request.shape),
            )
        known = self._formulas.get(self._places[allocation]) if self._dims else None
        if known and {dim_named(name) for name in symbols_in(known.request.size)} <= self._step.batch.keys():
            size, *shape = (self._in_dims(each) for each in (known.request.size, *known.request.shape))
            yield size, tuple(shape)
        if self._dims and not allocation.label and (count := math.prod(map(hint, request.shape))):
            axes = self._axes([hint(each) for each in request.shape])
            if request.size % count == 0 and any(table.nodes[axis][0] == "symbol" for axis in axes):
                yield table.node("mul", table.index(request.size // count), *axes), axes
        yield table.index(request.size), tuple(table.index(hint(each)) for each in request.shape)

    def _in_dims(self, size: Size) -> int:
        """Writes a size of another step in terms of this one's dims."""
        before = self._table.names
        self._table.rename({name: dim_named(name) or "" for name in symbols_in(size) if "@" in name})
        node = assemble.node(self._table, size)
        self._table.rename(before or {})
        return node

    def _axes(self, shape: list[int]) -> tuple[int, ...]:
        """The nodes of a shape's axes. An axis that equals a dim of the batch is taken to be that dim."""
        batch, table = self._step.batch, self._table
        dims = {value: dim for dim, value in batch.items() if dim != BATCH and value > 1}
        batch_axis = shape[:2].index(batch[BATCH]) if batch[BATCH] in shape[:2] else None
        names = [BATCH if at == batch_axis else dims.get(size) for at, size in enumerate(shape)]
        return tuple(
            table.node("symbol", name) if name else table.index(size) for name, size in zip(names, shape, strict=True)
        )

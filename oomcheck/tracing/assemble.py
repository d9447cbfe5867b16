"""Turns what the recorder took down into the programs of a trace."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import SymInt

from oomcheck.meta.recorder import Events, RecordedAllocation, Recorder, made_in
from oomcheck.meta.symbolic.algebra import NodeTable
from oomcheck.meta.symbolic.sizes import Size, node_of
from oomcheck.trace.format import Action, Allocation, Program, Survivor
from oomcheck.trace.labels import Category, Phase
from oomcheck.trace.schedule import ScheduledStep


def kind_of(allocation: RecordedAllocation) -> str:
    """A name that the same allocation has in every step and every trace of the job."""
    return (
        allocation.label or f"{allocation.phase}|{allocation.site.module}|{allocation.operator}|{allocation.site.line}"
    )


def peak_and_total_bytes(
    events: Iterable[tuple[Action, Any]], bytes_of: Callable[[RecordedAllocation], int]
) -> tuple[int, int]:
    """The most bytes that tensors hold during these events, and the sum of all that are allocated."""
    held = most = total = 0
    for action, allocation in events:
        if action != Action.EMPTY_CACHE:
            size = bytes_of(allocation)
            held += size if action == Action.ALLOCATE else -size
            most = max(most, held)
            if action == Action.ALLOCATE:
                total += size
    return most, total


def node(table: NodeTable, size: Size) -> int:
    """The index of a size's node in the table."""
    return table.index(node_of(size) if type(size) is SymInt else int(size))


def described(table: NodeTable, allocation: RecordedAllocation) -> Allocation:
    """A recorded allocation as a trace holds it, with nodes for its sizes."""
    request, site = allocation.request, allocation.site
    phase = Phase.LOSS if allocation.phase is Phase.FORWARD and site.category is Category.LOSS else allocation.phase
    return Allocation(
        node(table, request.size), allocation.category, phase, site.module, allocation.operator, site.line,
        tuple(node(table, size) for size in request.shape), str(request.dtype).removeprefix("torch."),
        allocation.stream, request.certainty, request.spread, request.note, allocation.caught_at, allocation.card,
    )  # fmt: skip


class Assembler:
    def __init__(self, recorder: Recorder, table: NodeTable, successors: Mapping[int, int]) -> None:
        """`successors` gives the index of the next step's program, for each step that has one of its kind.

        The last steps recur, so what they leave is transient if its namesake in an earlier step was.
        """
        self.recorder, self.table = recorder, table
        self._names: dict[RecordedAllocation, str] = {}
        for index, events in enumerate(recorder.programs):
            seen: Counter[str] = Counter()
            for allocation in made_in(events):
                if allocation.freed_in != index:
                    kind = kind_of(allocation)
                    self._names[allocation] = f"{kind}#{seen[kind]}"
                    seen[kind] += 1
        self._transient = {each for each in self._names if successors.get(each.made_in, -1) == each.freed_in}
        names = {self._names[each] for each in self._transient}
        self._transient = {each for each, name in self._names.items() if name in names}

    def node(self, size: Size) -> int:
        return node(self.table, size)

    def program(self, events: Events) -> Program:
        """The program that these events make, with the allocations that outlive it named as survivors."""
        program = Program([], [], [], [])
        own: dict[RecordedAllocation, int] = {}
        for action, allocation in events:
            if action == Action.EMPTY_CACHE:
                program.events.append((action, 0))
            elif type(allocation.request.size) is int and not allocation.request.size:
                continue
            elif action == Action.ALLOCATE:
                own[allocation] = len(program.tensors)
                program.events.append((action, own[allocation]))
                program.tensors.append(described(self.table, allocation))
                if name := self._names.get(allocation):
                    program.survivors.append(Survivor(own[allocation], name, allocation in self._transient))
            elif allocation in own and action == Action.FREE:
                program.events.append((action, own[allocation]))
            else:
                program.events.append((Action.FREE_EARLIER, len(program.earlier)))
                program.earlier.append(self._names[allocation])
        return program


class DistinctPrograms:
    """Writes out the scheduled programs. Those that are alike, as while a queue fills, are written once."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self.programs: list[Program] = []
        self._numbers: dict[int, int] = {}
        self._alike: dict[tuple[int, int], list[int]] = {}

    def numbered(self, schedule: Iterable[ScheduledStep]) -> list[ScheduledStep]:
        """The same steps, with indices into `programs` in place of the recorder's."""
        return [step._replace(program=self._number(step.program)) for step in schedule]

    def _number(self, recorded: int) -> int:
        if recorded not in self._numbers:
            program = self._assembler.program(self._assembler.recorder.programs[recorded])
            alike = self._alike.setdefault((len(program.events), sum(each.size for each in program.tensors)), [])
            number = next((number for number in alike if self.programs[number] == program), len(self.programs))
            if number == len(self.programs):
                alike.append(number)
                self.programs.append(program)
            self._numbers[recorded] = number
        return self._numbers[recorded]

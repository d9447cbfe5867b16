"""Makes the trace of loops of any length from two traces in which they ran a few rounds, and one round more.

What the second has more are the events of one round: a stretch in the forward pass, one in backward, and one wherever
a list of results is used or dropped. Each stretch is repeated as often as the longest loop needs. A copy's sizes are 0,
and so take no block, at a shape whose loop is too short for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oomcheck.meta.symbolic.algebra import NodeTable
from oomcheck.trace.format import Action, Allocation, Node, Program, Trace

FEWEST_ALIKE = 7
"""Rounds that must allocate alike. The first and the last few of a loop may differ."""


class Irregular(Exception):
    """The two traces differ in more than a repeated round."""


class _Stretch(NamedTuple):
    at: int
    """Where a round in the middle of the loop begins, among the events of the first trace."""
    events: int
    rounds: int
    """How many such rounds follow each other there."""


class RoundCounts(NamedTuple):
    """The loops of one program that were ended early."""

    rounds_run: Mapping[int, int]
    """The node of each one's true count, with the rounds that it ran in the first trace."""
    most_skipped: int


def lengthened(first: Trace, second: Trace, counts: Sequence[RoundCounts]) -> tuple[Trace, list[int]]:
    """The trace with whole loops, and the guards that say no loop is too long for it. Raises `Irregular`."""
    meanings: dict[object, int] = {}
    ours, theirs = _numbered(first.nodes, meanings), _numbered(second.nodes, meanings)
    if _outline(first, ours) != _outline(second, theirs):
        raise Irregular
    table, programs, guards = NodeTable(), [], dict[int, None]()
    for node in first.nodes:
        table.node(*node)
    for short, longer, own in zip(first.programs, second.programs, counts, strict=True):
        stretches = list(_stretches(_tokens(short, ours, meanings), _tokens(longer, theirs, meanings)))
        if stretches and not own.rounds_run:
            raise Irregular
        copies = _Copies(table, own)
        programs.append(_with_copies(short, longer, stretches, copies) if stretches else short)
        guards |= dict.fromkeys(copies.guards())
    return replace(first, nodes=table.nodes, programs=programs), list(guards)


def _numbered(nodes: Sequence[Node], meanings: dict[object, int]) -> list[int]:
    """For each node a number that is the same in every trace where the expression is."""
    numbers: list[int] = []
    for kind, *operands in nodes:
        parts = operands if kind in ("const", "symbol") else [numbers[operand] for operand in operands]
        numbers.append(
            meanings.setdefault((kind, *(sorted(parts) if kind in ("add", "mul") else parts)), len(meanings))
        )
    return numbers


def _outline(trace: Trace, numbers: list[int]) -> object:
    """All of a trace that must not change when its loops run one round more."""
    sizes = [numbers[risk.size] for risk in trace.risks]
    survivors = [[survivor.name for survivor in program.survivors] for program in trace.programs]
    return trace.schedule, trace.renewal, trace.doubts, trace.is_steady, sizes, survivors


def _tokens(program: Program, numbers: list[int], meanings: dict[object, int]) -> list[int]:
    """A number for each event, which is equal for events that do the same to the same kind of tensor."""
    kinds = [
        each._replace(size=numbers[each.size], shape=tuple(numbers[n] for n in each.shape)) for each in program.tensors
    ]
    operands: list[Sequence[object]] = [kinds, kinds, program.earlier, [None]]  # in the order of `Action`
    events = ((action, operands[action][at]) for action, at in program.events)
    return [*(meanings.setdefault(event, len(meanings)) for event in events), -1]


def _stretches(short: list[int], longer: list[int]) -> Iterator[_Stretch]:
    """The stretches of events that `longer` repeats once more than `short`.

    The two part where a repetition has ended in `short`, and goes on for one more round in `longer`.
    """
    ahead = 0
    for at, token in enumerate(short):
        if at + ahead >= len(longer):
            raise Irregular
        if token == longer[at + ahead]:
            continue
        end, following = at + ahead, short[at : at + FEWEST_ALIKE]
        for length in range(1, at // FEWEST_ALIKE + 1):
            if longer[end + length : end + length + FEWEST_ALIKE] == following:
                rounds, body = 0, longer[end : end + length]
                while short[max(at - (rounds + 1) * length, 0) : at - rounds * length] == body:
                    rounds += 1
                if rounds >= FEWEST_ALIKE:
                    yield _Stretch(at - (rounds + 1) // 2 * length, length, rounds)
                    break
        else:
            raise Irregular
        ahead += length


class _Copies:
    """Which copies of a round count at a shape. A group of 2^b copies does if bit b of the skipped rounds is set.

    That takes few nodes, however long the loop. The groups lie symmetrically, so that it does not matter whether a
    stretch goes through the rounds from the first, as the forward pass does, or from the last.
    """

    def __init__(self, table: NodeTable, counts: RoundCounts) -> None:
        self.table, self._rounds_run = table, counts.rounds_run
        half = [bit for bit in range(1, counts.most_skipped.bit_length()) for _ in range(1 << bit - 1)]
        self.bits = [*reversed(half), 0, *half]

    def guards(self) -> Iterator[int]:
        return (
            self.table.node("le", self._skipped(count), self.table.index(len(self.bits))) for count in self._rounds_run
        )

    def of(self, tensors: Sequence[Allocation], rounds: int) -> list[Allocation]:
        """The tensors of every copy of a stretch that ran about so many rounds."""
        table, count = self.table, min(self._rounds_run, key=lambda count: abs(self._rounds_run[count] - 1 - rounds))
        groups = {}
        for bit in set(self.bits):
            counts = table.node(
                "mod", table.node("floordiv", self._skipped(count), table.index(1 << bit)), table.index(2)
            )
            groups[bit] = [tensor._replace(size=table.node("mul", tensor.size, counts)) for tensor in tensors]
        return [tensor for bit in self.bits for tensor in groups[bit]]

    def _skipped(self, count: int) -> int:
        return self.table.node("add", count, self.table.index(-self._rounds_run[count]))


def _with_copies(short: Program, longer: Program, stretches: list[_Stretch], copies: _Copies) -> Program:
    """The short program with the copies of each stretch put in, and each free paired with its allocation."""
    times, tensors = len(copies.bits), list(short.tensors)
    sources, freed = _places(_allocated_at(short), _allocated_at(longer), stretches, times)
    actions, operands = np.array(short.events)[sources].T
    originals, inserted = operands.copy(), 0
    for at, length, rounds in stretches:
        body = [short.tensors[each] for action, each in short.events[at : at + length] if action == Action.ALLOCATE]
        part = slice(at + inserted, at + inserted + times * length)
        operands[part][actions[part] == Action.ALLOCATE] = len(tensors) + np.arange(times * len(body))
        tensors += copies.of(body, rounds)
        inserted += times * length
    frees = np.flatnonzero(actions == Action.FREE)
    made = freed[frees]
    if not (np.all((made >= 0) & (made < frees)) and np.all(actions[made] == Action.ALLOCATE)):
        raise Irregular
    kinds = np.array([hash(tensor) for tensor in short.tensors])
    once_each = len(np.unique(made)) == len(made) == len(tensors) - len(short.survivors)
    if not (once_each and np.array_equal(kinds[originals[made]], kinds[originals[frees]])):
        raise Irregular
    operands[frees] = operands[made]
    return replace(short, tensors=tensors, events=list(zip(actions.tolist(), operands.tolist(), strict=True)))


def _allocated_at(program: Program) -> np.ndarray:
    """For each event that frees one of the program's own tensors, the event that made it."""
    made = {at: place for place, (action, at) in enumerate(program.events) if action == Action.ALLOCATE}
    return np.array([made[at] if action == Action.FREE else 0 for action, at in program.events])


def _places(
    short: np.ndarray, longer: np.ndarray, stretches: list[_Stretch], times: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each event with `times` more rounds: the event of the short program that it repeats, and `_allocated_at`.

    The latter moves in a straight line, both from round to round and with the number of rounds.
    """
    sources, freed, start, ahead = [], [], 0, 0
    for at, length, _ in (*stretches, _Stretch(len(short), 0, 0)):
        own, body = np.arange(start, at), np.arange(at, at + length)
        added, each_round = longer[body + ahead], longer[body + ahead + length] - longer[body + ahead]
        first = added + (times - 1) * (added - short[body])
        sources += [own, np.tile(body, times)]
        freed += [
            short[own] + times * (longer[own + ahead] - short[own]),
            (first + np.arange(times)[:, None] * each_round).ravel(),
        ]
        start, ahead = at, ahead + length
    return np.concatenate(sources), np.concatenate(freed)

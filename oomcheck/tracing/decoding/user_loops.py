"""What the user's rewritten loops call.

Each run of one goes to `decoding_loop.py`, or to `long_loops/` if it trains.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any

from torch import SymInt

from oomcheck.meta.call_sites import caller
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.symbolic.sizes import Size, ceil_div, hint, simplest
from oomcheck.tracing.comparisons import Comparison, Operand
from oomcheck.tracing.decoding.decoding_loop import DecodingLoop
from oomcheck.tracing.decoding.rewriting import SourceLoop
from oomcheck.tracing.long_loops.shortening import ShortLoop, count_of_range, slack_of
from oomcheck.tracing.long_loops.state import LongLoops


class _Loop:
    """One run of a loop, which is a decoding loop until it turns out to be a long one that trains."""

    def __init__(self, tracing: Tracing, source: SourceLoop, short: ShortLoop | None = None) -> None:
        self._tracing, self._line, self.short = tracing, source.line, short
        self._decoding, self._rounds = DecodingLoop(tracing, source), 0
        self._first_slack: Size = 0
        self._latest: tuple[Comparison, dict[int, Any]] | None = None
        """The comparison that was made last, with its sides."""
        self._own_test: Comparison | None = None
        if short:
            self._decoding.end()

    def turn(self, frame: FrameType, left: int | None) -> int:
        self._rounds += 1
        if self.short:
            self.short.turn()
        return int(self._decoding.turn(frame, left)) if self._decoding.is_decoding else 0

    def compare(self, operand: Operand, value: Any) -> None:
        if self.short or self._rounds <= 2:
            sides = self._latest[1] if self._latest and self._latest[0] is operand.comparison else {}
            self._latest = (
                operand.comparison,
                {**sides, operand.number: value if isinstance(value, int | SymInt) else None},
            )
        if self.short:
            self.short.compare(operand, value)
        else:
            self._decoding.compare(operand, value)

    def stay(self, stays_on: bool, guesses_before: int, value: Any) -> Any:
        """The outcome of a test that may end the loop. A shortened loop's own test ends it after its few rounds."""
        latest, self._latest = self._latest, None
        if latest and not self.short and self._rounds <= 2 and value is stays_on:
            self._try_shortening(latest[0], slack_of(*latest, stays_on))
        if not (self.short and latest and latest[0] is self._own_test):
            return self._decoding.stay(stays_on, guesses_before, value)
        self.short.forget_comparison()
        return stays_on == (self._rounds <= self.short.rounds)

    def _try_shortening(self, test: Comparison, slack: Size | None) -> None:
        """Shortens the loop if its own test, in two rounds, shows that there are many in all."""
        if slack is None:
            return
        if self._rounds == 1 and self._own_test is None:
            self._first_slack, self._own_test = slack, test
        elif test is self._own_test and type(step := simplest(self._first_slack - slack)) is int and step > 0:
            self.short = ShortLoop.of(self._tracing, self._line, ceil_div(self._first_slack, step))
            if self.short:
                self._decoding.end()
                for _ in range(self._rounds):
                    self.short.turn()

    def end(self) -> None:
        self._decoding.end()


class UserLoops:
    """What rewritten loops call. With no trace in progress, none of it changes anything."""

    def __init__(self) -> None:
        self.sources: list[SourceLoop] = []
        self._runs: dict[tuple[int, int], _Loop] = {}
        self._shortened: dict[int, ShortLoop] = {}

    def _listens(self) -> bool:
        if slot.tracing is None:
            return False
        return not slot.tracing.fetching and threading.current_thread() is threading.main_thread()

    def span(self, number: int, function: Any, *arguments: Any) -> Any:
        """Stands for the `range` of a loop, which would pin a symbol."""
        if function is range and self._listens() and slot.tracing:
            short = ShortLoop.of(slot.tracing, self.sources[number].line, count_of_range(arguments))
            if short:
                self._shortened[number] = short
                return short.items_of(range(*map(hint, arguments)))
        return function(*arguments)

    def turns(self, number: int, iterable: Any) -> Any:
        """The items of a `for` loop, without those of the iterations that are skipped."""
        if not self._listens() or not isinstance(iterable, Sized | itertools.count):
            return iterable
        return self._turns(number, iterable, caller())

    def _turns(self, number: int, iterable: Any, frame: FrameType) -> Iterator[Any]:
        assert slot.tracing
        run = self._runs[id(frame), number] = _Loop(
            slot.tracing, self.sources[number], self._shortened.pop(number, None)
        )
        try:
            left = len(iterable) if isinstance(iterable, Sized) else None
        except (OverflowError, TypeError):
            left = None
        try:
            items = iter(iterable)
            for item in items:
                skipped = run.turn(frame, left)
                yield next(itertools.islice(items, skipped - 1, None)) if skipped else item
                left = left and left - skipped - 1
        finally:
            self._runs.pop((id(frame), number), run).end()

    def turn(self, number: int) -> bool:
        if self._listens() and slot.tracing:
            frame = caller()
            if (id(frame), number) not in self._runs:
                self._runs[id(frame), number] = _Loop(slot.tracing, self.sources[number])
            self._runs[id(frame), number].turn(frame, None)
        return True

    def leave(self, number: int) -> None:
        if self._listens() and (run := self._runs.pop((id(caller()), number), None)):
            run.end()

    def stay(self, number: int, stays_on: bool, counts: tuple[int, int], value: Any) -> Any:
        run = self._runs.get((id(caller()), number)) if self._listens() else None
        return run.stay(stays_on, counts[0], value) if run else value

    def compare(self, operand: Operand, value: Any) -> None:
        if not slot.tracing:
            return
        for run in list(self._runs.values()):
            run.compare(operand, value)
        if type(value) in (int, float):
            self._note(value)

    def counted(self, items: Any) -> Any:
        """Notes the length of the argument of `len`, and returns that argument."""
        if type(items) in (list, tuple, deque):
            self._note(len(items))
        return items

    def _note(self, number: float) -> None:
        """Keeps a number that the job reads after a shortened loop, since it may show how short the loop was."""
        if slot.tracing and slot.tracing.part(LongLoops).lines and not any(run.short for run in self._runs.values()):
            slot.tracing.part(LongLoops).numbers.append(number)

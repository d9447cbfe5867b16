"""Hand-written decoding loops: those that call a model over and over, and build no autograd graph.

No test of an unknown value ends one early. It is moved on to just before its bound, and one with no bound is refused.
A long loop that only reads unknown numbers out of a tensor, as a greedy CTC decoder does, is moved on in the same way.
"""

import itertools
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor

from oomcheck.errors import TraceError
from oomcheck.guesses import stated
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.algebra import GUESS
from oomcheck.meta.symbolic.sizes import Size, hint, node_of
from oomcheck.meta.values.choices import bound_key, line_of
from oomcheck.meta.values.recipes import Origin, known_tensor
from oomcheck.tracing.comparisons import Comparison, Operand, Relation
from oomcheck.tracing.decoding.fast_forward import LAST_TRACED, FastForward
from oomcheck.tracing.decoding.readings import steady_change
from oomcheck.tracing.decoding.rewriting import SourceLoop

_ROUNDS_WITHOUT_BOUND = 6
_SHORT = 8
"""A loop with fewer iterations left than this is traced whole."""
_SHORT_READ_OUT = 32
_EXACT = Origin.CONSTANT | Origin.LENGTHS

Compared = dict[Comparison, dict[int, Size]]


def _progress(tracing: Tracing) -> tuple[int, int]:
    """The counts of autograd nodes and of fetches. A loop that raises the first trains, and the second evaluates."""
    return torch._C._autograd._get_sequence_nr(), tracing.fetches


def _is_guess(value: Any) -> bool:
    """Whether a size or a tensor holds a guess, or anything else than constants and lengths."""
    if isinstance(value, SymBool | SymInt):
        node = node_of(value)
        return any(name.startswith(GUESS) for name in getattr(node, "condition", node).symbols)
    if isinstance(value, Tensor) and is_meta(value):
        source = known_tensor(value)
        return source is None or source.recipe.origin not in _EXACT
    return False


class DecodingLoop:
    """One run of a loop, for as long as it looks like decoding."""

    def __init__(self, tracing: Tracing, source: SourceLoop) -> None:
        self._tracing, self._source, self._progress = tracing, source, _progress(tracing)
        self._forward: FastForward | None = None
        self._compared: list[Compared] = [{}]
        self._latest_event = tracing.recorder.events[-1:]
        self._rounds = self._rounds_on_guesses = 0
        self._holds_step = self._released = self._stayed = False
        self._is_decoding, self._reads_out, self._read_before = True, False, tracing.unknowns.numbers_read

    @property
    def is_decoding(self) -> bool:
        if self._is_decoding and _progress(self._tracing) != self._progress:
            self.end()
        return self._is_decoding

    def turn(self, frame: FrameType, left: int | None) -> Size:
        """Begins an iteration, one of `left`, and gives how many were skipped before it."""
        tracing, self._rounds = self._tracing, self._rounds + 1
        if self._rounds == 2 and not self._called_a_model():
            self._reads_out = (left or 0) >= _SHORT_READ_OUT and tracing.unknowns.numbers_read > self._read_before
            if not self._reads_out:
                self.end()
        if self._reads_out and tracing.recorder.events[-1:] != self._latest_event:
            self.end()
        if not self.is_decoding or self._rounds == 1:
            return 0
        is_uniform = self._source.is_uniform or self._reads_out
        if left is not None and not self._forward and (left < _SHORT or not is_uniform):
            return 0
        forward = self._forward = self._forward or FastForward(tracing, locals_are_bounds=True)
        forward.turn(frame)
        if self._stayed:
            self._rounds_on_guesses += 1
        self._compared, self._stayed = [*self._compared[-3:], {}], False
        if self._source.is_uniform and forward.carries_growth and not self._holds_step:
            self._holds_step, tracing.decoding = True, tracing.decoding + 1
        limits = list(self._until_comparisons_turn())
        if left is not None:
            limits.append(left)
        elif (bound := tracing.unknowns.bound_at(self._source.line)) is not None:
            limits.append(bound - self._rounds + 1)
            self._released = bool(limits[-1] <= 0)
        if not limits:
            self._refuse_if_endless(forward)
            return 0
        # With nothing that grows, a loop in a script is an evaluation, whose steps the rehearsal runs.
        if not is_uniform or (tracing.is_steered and not (self._holds_step or self._reads_out)):
            return 0
        skipped = forward.jump(frame, min(limits) - LAST_TRACED)
        if hint(skipped):
            self._rounds, self._compared = self._rounds + hint(skipped), [{}]
            self._rounds_on_guesses = 0
        return skipped

    def _called_a_model(self) -> bool:
        events = self._tracing.recorder.events
        start = self._latest_event[0] if self._latest_event else None
        since = list(itertools.takewhile(lambda event: event is not start, reversed(events)))
        return any(allocation.site.module for allocation in made_in(since))

    def _until_comparisons_turn(self) -> Iterator[Size]:
        """For each comparison of a counter, the iterations that are left until it has another outcome."""
        rounds = self._compared[-4:-1]
        for comparison, sides in rounds[-1].items() if len(rounds) == 3 else ():
            pairs = [(0, 1)] if comparison.relation is Relation.PERIOD else itertools.pairwise(sorted(sides))
            for left, right in pairs:
                if not all({left, right} <= each.get(comparison, {}).keys() for each in rounds):
                    continue
                gaps = [[each[comparison][left] - each[comparison][right]] for each in rounds]
                step = hint((steady_change(*gaps) or [0])[0])
                if step and comparison.relation is Relation.PERIOD:
                    # What it guards must be traced once. After that the counter is past its first period.
                    if 0 <= hint(sides[0]) < hint(sides[1]):
                        yield math.ceil(-hint(gaps[-1][0]) / abs(step)) - 1
                elif step and (ahead := -gaps[-1][0] // step) >= 0:
                    yield ahead - 1

    def _refuse_if_endless(self, forward: FastForward) -> None:
        """After a few rounds kept going on guesses, lets the loop end, or raises if its memory grows."""
        if self._rounds_on_guesses < _ROUNDS_WITHOUT_BOUND:
            return
        if forward.carries_growth:
            line = self._source.line
            raise TraceError(
                f"The loop at {line} ends only on a value that cannot be known, and its memory grows with each round.",
                f"Give the loop a limit, or give the most rounds that it can take as {bound_key(line)}.",
            )
        self._released = True

    def compare(self, operand: Operand, value: Any) -> None:
        if self._is_decoding and (type(value) is int or (type(value) is SymInt and not _is_guess(value))):
            self._compared[-1].setdefault(operand.comparison, {})[operand.number] = value

    def stay(self, stays_on: bool, guesses_before: int, value: Any) -> Any:
        """The outcome of a test that may end the loop. If `value` is a guess, the loop goes on until released."""
        tracing = self._tracing
        guessed = tracing.unknowns.guess_count != guesses_before
        if not self.is_decoding or self._reads_out or not (guessed or _is_guess(value)):
            return value
        if self._rounds < 2 and not self._called_a_model():
            return value
        if guessed and not tracing.is_steered and tracing.unknowns.branches:
            branch, _ = tracing.unknowns.branches.popitem()  # its other side only ends the loop sooner
            for visited in [each for each in tracing.unknowns.visits if line_of(each[0]) == line_of(branch)]:
                del tracing.unknowns.visits[visited]
        self._stayed = True
        tracing.guess(stated(f"The loop at {self._source.line} may end on a value, and is taken not to end early."))
        return stays_on != self._released

    def end(self) -> None:
        if self._forward and self._is_decoding:
            self._forward.finish()
        if self._holds_step:
            self._tracing.decoding -= 1
        self._is_decoding = self._holds_step = False

"""Runs passes down the other sides of a job's unknown branches, and keeps the one that needs the most memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from oomcheck.errors import OomcheckError
from oomcheck.guesses import Guess, distinct, doubt, stated
from oomcheck.meta.values.choices import line_of
from oomcheck.trace.format import Branches, Trace
from oomcheck.tracing.checks import only_checks
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

RunPass = Callable[[Choices], Pass | FailedPass]

MOST_PASSES = 32
_OFFSETS = 63, 1
"""What is added to the usual guess of an integer, in turn. 63 may be past the end of a short table, as an alphabet."""


def largest_branches(run: RunPass, first: Pass, known: Branches) -> Trace:
    """The trace of the hungriest sides of a job's branches.

    `first` has taken the sides that are `known`, and those branches are not tried again.
    """
    search = _Search(run, first, known)
    search.flip_each()
    search.train_every_side()
    search.try_other_guesses()
    return search.tell()


class _Search:
    def __init__(self, run: RunPass, first: Pass, known: Branches) -> None:
        self.best, self._run, self._known = first, run, known
        self._passes = [first]
        self._seen_in = dict.fromkeys(first.branches, first)
        """Each branch, with a pass that reaches it."""
        self._compared = set(known.compared)
        self._checks = {*known.checks, *first.choices.flipped} - self._compared

    def _attempt(self, choices: Choices) -> Pass | FailedPass | None:
        try:
            return self._run(choices)
        except OomcheckError:
            return None

    def flip_each(self) -> None:
        """Flips one branch at a time, and keeps a flip if the peak rises.

        The branches inside a lighter side are tried too, since one of them may be hungry.
        """
        tried, passes = self._checks | self._compared, 0
        while (
            passes < MOST_PASSES
            and (branch := next((each for each in self._seen_in if each not in tried), None)) is not None
        ):
            tried.add(branch)
            if only_checks(line_of(branch)):
                self._checks.add(branch)
                continue
            base, passes = self.best if branch in self.best.branches else self._seen_in[branch], passes + 1
            other = self._attempt(base.choices._replace(flipped=base.choices.flipped | {branch}))
            if isinstance(other, FailedPass) and other.refused_branch == branch:
                self._checks.add(branch)
            elif isinstance(other, Pass):
                self._compared.add(branch)
                self._passes.append(other)
                self._seen_in |= {each: other for each in other.branches if each not in self._seen_in}
                self.best = other if other.peak_and_total_bytes > self.best.peak_and_total_bytes else self.best

    def train_every_side(self) -> None:
        """Runs a pass that trains the weights of every side, if the best pass does not.

        A real run takes every side sooner or later, and the optimizer then keeps state for the weights of each.
        """
        trained, sides = set(self.best.trained), []
        for each in self._passes:
            if each.trained - trained:
                trained |= each.trained
                sides.append(each.choices.flipped)
        choices = self.best.choices._replace(other_sides=(*self.best.choices.other_sides, *sides))
        if sides and isinstance(both := self._attempt(choices), Pass):
            self.best = both

    def try_other_guesses(self) -> None:
        """Drops the doubts about guessed integers if another guess needs the same memory.

        An integer that only goes into a log or an index changes no allocation.
        """
        best = self.best
        others = (self._attempt(best.choices._replace(guess_offset=each)) for each in _OFFSETS if best.guess_doubts)
        other = next((each for each in others if isinstance(each, Pass)), None)
        if isinstance(other, Pass) and other.peak_and_total_bytes == best.peak_and_total_bytes:
            best.trace.guesses[:] = [guess for guess in best.trace.guesses if guess not in best.guess_doubts]

    def tell(self) -> Trace:
        """The best pass's trace, with the branches that were searched and the doubts of every pass."""
        trace, choices = self.best.trace, self.best.choices
        # A side that looked lighter is not ruled out if its own trace may be too low.
        doubts = [guess for each in self._passes for guess in each.trace.doubts if guess not in each.guess_doubts]
        doubts = [guess for guess in (*doubts, *self._known.doubts) if guess not in trace.guesses]
        sides = [sorted(side) for side in choices.other_sides]
        found = Branches(
            sorted(choices.flipped),
            sorted(self._compared),
            sorted(self._checks),
            sides,
            [*doubts],
            bool(self._known.compared),
        )
        return replace(trace, branches=found, guesses=distinct([*trace.guesses, *doubts, *self._of_branches()]))

    def _of_branches(self) -> Iterator[Guess]:
        """A sentence for each branch whose sides were compared, and a doubt for each that had only one traced."""
        for branch in self._seen_in:
            line = line_of(branch)
            where = f"The code at {line}" if line else "PyTorch"
            if branch in self._compared and branch and ":" not in branch:  # a config key, which has its own sentence
                continue
            if branch in self._compared:
                yield stated(f"{where} branches on a value; the side that needs more memory is assumed.", line=line)
            elif branch not in self._checks:
                remedy = "Check the job once more with that condition fixed to its other side."
                yield doubt(f"{where} branches on a value, and only one side was traced.", remedy, line=line)

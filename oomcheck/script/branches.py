"""Hears the script's comparisons, loops and branches, and takes once each branch that only a value would decide."""

from typing import Any

from oomcheck.guesses import doubt, stated
from oomcheck.meta.state import Tracing
from oomcheck.script.observer import ScriptObserver
from oomcheck.tracing.counters import Operand
from oomcheck.tracing.instrument import Branch, Listener


class ScriptListener(Listener):
    def __init__(self, observer: ScriptObserver, *, forces: bool) -> None:
        """Without `forces`, a side that never ran is left as a doubt."""
        self._observer, self._tracing, self._forces = observer, observer.tracing, forces
        self._usual: dict[Branch, bool] = {}
        self.forced: set[Branch] = set()

    def read(self, operand: Operand, value: Any) -> Any:
        if not self._tracing.started and self._observer.step is None and not self._observer.optimizers:
            return value
        return self._observer.pacer.counters.read(operand, value, in_model=not self._observer.outside_models)

    def iterate(self, iterable: Any) -> Any:
        follows = self._observer.outside_models and not self._tracing.fetching
        return self._observer.pacer.loops.follow(iterable) if follows else iterable

    def guesses(self) -> int:
        return self._tracing.guess_count

    def branch(self, branch: Branch, guesses_before: int, test: Any) -> Any:
        observer = self._observer
        if observer.step is None or not observer.outside_models:
            return test
        taken = bool(test)
        if self._tracing.guess_count == guesses_before:
            return taken
        # A branch on a draw keeps to one side, so that the loop has a steady state.
        usual = self._usual.setdefault(branch, taken)
        if branch.leaves:
            return taken
        if self._forces and branch.allocates[not usual] and branch not in self.forced and observer.pacer.is_steady:
            self.forced.add(branch)
            observer.step.special = True
            return not usual
        return usual

    def report(self, tracing: Tracing) -> None:
        for branch, usual in self._usual.items():
            if branch in self.forced:
                tracing.guess(stated(f"The loop at {branch.line} branches on a value, so each side was traced."))
            elif branch.allocates[not usual] and not branch.leaves:
                tracing.guess(
                    doubt(
                        f"The loop at {branch.line} branches on a value, and a side that may allocate never ran.",
                        "Check the job once more with that condition fixed to its other side.",
                        line=branch.line,
                    )
                )

"""Runs a loop again and again: with fewer shortcuts after a failure, and down the other sides of its branches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from oomcheck.guesses import TRIFLE, Guess, doubt, upper_bound
from oomcheck.integrations.flash_attn import package as flash_attn
from oomcheck.integrations.no_weights import NoWeights
from oomcheck.meta.values.choices import line_of
from oomcheck.run.one_pass import Finished, Plan, Stopped
from oomcheck.run.time_loops import lengthen_steps
from oomcheck.trace.schedule import HORIZON
from oomcheck.tracing import tracer
from oomcheck.tracing.long_loops.passes import with_short_loops
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

_LINES_KEPT = 200
_MOST_RETRACES = 3
_MOST_RUNS = 6
"""Each of a script's early stops takes a run to put off, as those by patience, by a target and by the clock do."""
_SAME_PEAK = 0.001
"""Of two runs whose peaks are so close, the longer one is reported, unless it has no end."""


class Passes(ABC):
    """The passes of one training."""

    def __init__(self, plan: Plan, *, shortens_loops: bool) -> None:
        self._plan = plan
        self._latest: Finished | Stopped | None = None
        self._run = with_short_loops(self._run_planned, lengthen_steps) if shortens_loops else self._run_planned
        self.guesses: list[Guess] = []
        self.first_output: list[str] = []

    @abstractmethod
    def _run_once(self, choices: Choices) -> Any:
        """What one pass under the present plan gives."""

    def _last_output(self, count: int) -> list[str]:
        """The last lines that the latest pass printed, if they are kept."""
        return []

    def run(self, choices: Choices) -> Pass | FailedPass:
        done = self._run(choices)
        if isinstance(done, Pass) and isinstance(self._latest, Finished):
            self._latest = self._latest._replace(done=done)
        return done

    def _run_planned(self, choices: Choices) -> Pass | FailedPass:
        """Runs the script until a pass asks for no other plan."""
        retraced = 0
        earlier = self._latest.precedents if choices.spread_rounds and isinstance(self._latest, Finished) else {}
        self._plan = self._plan._replace(precedents=earlier)
        while isinstance(ended := self._run_once(choices), Plan):
            retraced += ended.traced_steps != self._plan.traced_steps
            self._plan = ended._replace(traced_steps=None) if retraced > _MOST_RETRACES else ended
        self._latest = ended
        return ended.failure if isinstance(ended, Stopped) else ended.done

    def first(self) -> Pass:
        """The heaviest pass that gets through, before the branches inside the models are searched."""
        return self._with_other_sides(self._first_that_works(Choices(symbolic=True)))

    def _first_that_works(self, choices: Choices) -> Finished:
        """Gives up one thing after another that the failing pass had done, and the script itself would not."""
        while isinstance(done := tracer.past_checks(self.run, choices), FailedPass):
            stopped, plan = self._latest, self._plan
            assert isinstance(stopped, Stopped)
            if stopped.branch and stopped.branch[0] not in plan.held:
                name, outcome = stopped.branch
                self._plan = plan._replace(held={**plan.held, name: not outcome})
                if not stopped.is_check:
                    self.guesses.append(_never_ran(name))
            elif not plan.has_flash_attn and flash_attn.is_missed_in(" ".join(self._last_output(4))):
                self._plan = plan._replace(has_flash_attn=True)
            elif not plan.raises_missing_files and NoWeights.__name__ in done.error.reason:
                self._plan = plan._replace(raises_missing_files=True)
            elif done.error.fault == "script":
                raise done.error
            elif stopped.jumped and (stopped.missed_an_item or not (stopped.ran_hollow or stopped.was_symbolic)):
                self._plan = plan._replace(unjumped=plan.unjumped | {stopped.jumped})
            elif stopped.ran_hollow:
                self._plan = plan._replace(traced_steps=None)
            elif stopped.was_symbolic:
                choices, self._plan = Choices(symbolic=False), plan._replace(traced_steps=frozenset(), held={})
                self.guesses = [tracer.needs_concrete_sizes(done.line)]
            elif done.shared_layers:
                self._plan = plan._replace(shares_layers=False)
            else:
                raise done.error
        assert isinstance(self._latest, Finished)
        self.first_output = self._last_output(_LINES_KEPT)
        return self._latest

    def _with_other_sides(self, first: Finished) -> Pass:
        """Runs on past each early stop, and down the sides that never ran. Keeps the run that needs the most."""
        runs, latest = [(first, self._plan)], first
        if first.to_hold and first.to_repeat and self._is_same_in_brief(first, {**first.to_hold, **first.to_repeat}):
            return first.done
        while latest.to_hold and len(runs) < _MOST_RUNS:
            if self._is_same_in_brief(latest, latest.to_hold):
                break
            self._hold(latest.to_hold)
            if isinstance(self.run(first.done.choices), FailedPass):
                assert isinstance(self._latest, Stopped)
                if not self._latest.is_check:
                    self.guesses += map(_never_ran, latest.to_hold)
                break
            assert isinstance(self._latest, Finished)
            runs.append((latest := self._latest, self._plan))
        else:
            self.guesses += map(_never_ran, latest.to_hold)
        most = max(run.done.peak_and_total_bytes[0] for run, _ in runs)
        heavy = [(run, plan) for run, plan in runs if run.done.peak_and_total_bytes[0] >= (1 - _SAME_PEAK) * most]
        chosen, self._plan = max(heavy, key=lambda pair: pair[0].steps if pair[0].steps < HORIZON else 0)
        doubts = (guess for run, _ in runs for guess in run.done.trace.doubts)
        self.guesses += [guess for guess in doubts if guess not in chosen.done.guess_doubts]  # a pass may settle those
        return self._with_repeats(chosen)

    def _with_repeats(self, once: Finished) -> Pass:
        """Takes each time the sides that may lead further. That is an upper bound, and counts if it needs more."""
        if not once.to_repeat or self._is_same_in_brief(once, once.to_repeat):
            return once.done
        plan = self._hold(once.to_repeat)
        always = self.run(once.done.choices)
        if isinstance(self._latest, Stopped) and not self._latest.is_check:
            self.guesses += map(_never_ran, once.to_repeat)
        peak = once.done.peak_and_total_bytes[0]
        if not isinstance(always, Pass) or always.peak_and_total_bytes[0] <= (1 + TRIFLE) * peak:
            self._plan = plan
            return once.done
        for line in map(line_of, once.to_repeat):
            what = f"The branch at {line} needs more memory the more often it is taken, so it is taken each time."
            self.guesses.append(upper_bound(what, "Limit in the script what that branch adds.", line=line))
        return always

    def _hold(self, sides: Mapping[str, bool]) -> Plan:
        """Has the next passes keep these branches to these sides, and gives the plan as it was."""
        before, self._plan = self._plan, self._plan._replace(held={**self._plan.held, **sides})
        return before

    def _is_same_in_brief(self, whole: Finished, sides: Mapping[str, bool]) -> bool:
        """Whether these sides, with few steps rehearsed, give a run as heavy as this long one, and no longer."""
        assert whole.done.trace.script
        if not whole.done.trace.script.loop["steps_skipped"]:
            return False
        plan = self._hold(sides)
        self._plan = self._plan._replace(is_brief=True)
        brief, self._plan = self.run(whole.done.choices), plan
        if not isinstance(brief, Pass) or not isinstance(self._latest, Finished):
            return False
        peaks = brief.peak_and_total_bytes[0], whole.done.peak_and_total_bytes[0]
        is_no_longer = self._latest.steps == whole.steps or self._latest.steps < whole.steps < HORIZON
        is_alike = is_no_longer and math.isclose(*peaks, rel_tol=_SAME_PEAK)
        return is_alike and not self._latest.to_hold and brief.trace.doubts == whole.done.trace.doubts


def _never_ran(branch: str) -> Guess:
    line = line_of(branch)
    remedy = "Check the job once more with that condition fixed to its other side."
    return doubt(f"The loop at {line} branches on a value, and one side could not be run.", remedy, line=line)

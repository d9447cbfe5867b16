"""Traces the script that a `command` config names."""

import functools
import math
import os
import re
import tempfile
from collections.abc import Mapping
from typing import IO, Any

from oomcheck import chatter
from oomcheck.command import Command
from oomcheck.config.settings import Settings
from oomcheck.errors import OomcheckError, TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import TRIFLE, Guess, distinct, doubt, upper_bound
from oomcheck.integrations.flash_attn import package as flash_attn
from oomcheck.meta.ranks import Siblings
from oomcheck.meta.values.choices import line_of
from oomcheck.run import first_card, installing, pipeline, trainings
from oomcheck.run.children.board import Key, Request
from oomcheck.run.children.root import Gathered, Root
from oomcheck.run.one_pass import Finished, Plan, Stopped
from oomcheck.run.time_loops import lengthen_steps
from oomcheck.trace.format import Branches, Trace
from oomcheck.trace.schedule import HORIZON
from oomcheck.trace.symbols import Shape
from oomcheck.tracing import tracer
from oomcheck.tracing.branch_search import largest_branches
from oomcheck.tracing.long_loops.passes import with_short_loops
from oomcheck.tracing.patches.allocator_settings import inherited_variables
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass

_LINES_SHOWN, _LINES_KEPT, _BYTES_READ = 12, 200, 2**17
_MOST_RETRACES, _MOST_RUNS = 2, 4
_BRIEF_STEPS = 256
_SAME_PEAK = 0.001
"""Of two runs whose peaks are so close, the longer one is reported, unless it has no end."""
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def trace_script(settings: Settings, gpu: Gpu, shape: Shape, isolation: Isolation) -> Trace:
    """Raises InputError or TraceError. A script decides its own shapes, so `shape` is not used."""
    installing.install()
    untested = tracer.release_warnings(gpu)
    command = settings.parsed_command()
    if not (settings.extensions or command.environment or command.needs_own_process):
        modules = [command.target.partition(":")[0]] * (command.kind in ("module", "function"))
        launched = [os.path.abspath(word) for word in command.arguments if word.endswith(".py")][:1]
        isolation.preload(modules, [command.target] if command.kind == "file" else launched)

    def trace_next(earlier: Mapping[Key, tuple[Choices, Plan]]) -> trainings.Training:
        with tempfile.TemporaryFile() as output:
            request = Request(settings, gpu, Choices(symbolic=True), Plan(), earlier, inherited_variables())
            return _Passes(request, command, isolation, output).trace()

    trace = trainings.heaviest(trace_next, gpu)
    trace.guesses[:] = distinct([*trace.guesses, *untested])
    return trace


class _Passes:
    """Those of one training."""

    def __init__(self, request: Request, command: Command, isolation: Isolation, output: IO[bytes]) -> None:
        self._request, self._command = request, command
        self._isolation, self._output, self._plan = isolation, output, Plan()
        self._latest: Finished | Stopped | None = None
        self._whole: tuple[Gathered, Choices, Plan] | None = None
        """Of the first pass that got through, which alone runs the command on past this training."""
        # A length file may hold longer samples than the pass meets, and a short loop has room only for those.
        is_whole = request.settings.data or request.settings.rehearse == "all"
        self._run = self._run_planned if is_whole else with_short_loops(self._run_planned, lengthen_steps)
        self.rank = 0
        self.guesses: list[Guess] = []
        self.first_output: list[str] = []

    def trace(self) -> trainings.Training:
        try:
            trace = pipeline.fullest_rank(self.of_rank)
        except TraceError as error:
            error.output = "\n".join(_last_lines(self._output, _LINES_SHOWN))
            raise
        assert trace.script and self._whole
        trace.script.loop["output"] = self.first_output
        trace.guesses.extend(self.guesses)
        gathered, choices, plan = self._whole
        return trainings.Training(trace, gathered, choices, plan._replace(steps=_BRIEF_STEPS, precedents=()))

    def _isolated(self, choices: Choices, host: Siblings | None = None) -> Any:
        """Runs the command once, and gives what came of this training."""
        request = self._request._replace(
            choices=choices, plan=self._plan, rank=self.rank, host=host, shelved=self._isolation.shelved
        )

        def work() -> Gathered:
            for descriptor in (1, 2):
                os.dup2(self._output.fileno(), descriptor)
            chatter.allow()  # a script's output is held back as a whole
            Root(request, self._command, self._isolation).take_part()

        self._output.seek(0)
        self._output.truncate()
        gathered = self._isolation.run(work)
        self._isolation.shelved = {**self._isolation.shelved, **gathered.shelved}
        if isinstance(gathered.outcome, OomcheckError):
            raise gathered.outcome
        if isinstance(gathered.outcome, Finished) and not self._whole:
            self._whole = gathered._replace(outcome=None, shelved={}), choices, self._plan
            self._request = self._request._replace(target=gathered.key)
        return gathered.outcome

    def run(self, choices: Choices) -> Pass | FailedPass:
        done = self._run(choices)
        if isinstance(done, Pass) and isinstance(self._latest, Finished):
            self._latest = self._latest._replace(done=done)
        return done

    def _run_planned(self, choices: Choices) -> Pass | FailedPass:
        """Runs the script until a pass asks for no other plan."""
        retraced = 0
        earlier = self._latest.precedents if choices.spread_rounds and isinstance(self._latest, Finished) else ()
        self._plan = self._plan._replace(precedents=earlier)
        while isinstance(ended := self._isolated(choices), Plan):
            retraced += ended.traced_steps != self._plan.traced_steps
            self._plan = ended._replace(traced_steps=None) if retraced > _MOST_RETRACES else ended
        self._latest = ended
        return ended.failure if isinstance(ended, Stopped) else ended.done

    def of_rank(self, rank: int) -> Pass:
        self.rank = rank
        first = self._with_other_sides(self._first_that_works(Choices(symbolic=True)))
        trace = largest_branches(self.run, first, Branches())
        if not rank and first.siblings and first.siblings.count:
            guest = functools.partial(self._run_guest, first.choices, first.siblings)
            trace = first_card.with_guests(trace, self._request.gpu, first.siblings, guest)
        if not rank and first.siblings:
            trace = first_card.with_parent(trace, first.siblings)
        return first._replace(trace=trace)

    def _run_guest(self, choices: Choices, of_rank_zero: Siblings) -> first_card.Visit:
        visit = self._isolated(choices, of_rank_zero)
        return visit if isinstance(visit, first_card.Visit) else first_card.Visit(failed=True)

    def _first_that_works(self, choices: Choices) -> Finished:
        """Gives up one thing after another that the failing pass had done, and the script itself would not."""
        while isinstance(done := tracer.past_checks(self.run, choices), FailedPass):
            stopped, plan = self._latest, self._plan
            assert isinstance(stopped, Stopped)
            if stopped.branch and stopped.branch[0] not in plan.held:
                name, outcome = stopped.branch
                self._plan = plan._replace(held={**plan.held, name: not outcome})
                self.guesses += [] if stopped.is_check else [_never_ran(name)]
            elif not plan.has_flash_attn and flash_attn.is_missed_in(" ".join(_last_lines(self._output, 4))):
                self._plan = plan._replace(has_flash_attn=True)
            elif done.error.fault == "script":
                raise done.error
            elif stopped.ran_hollow:
                self._plan = plan._replace(traced_steps=None)
            elif stopped.was_symbolic:
                choices, self._plan = (
                    Choices(symbolic=False),
                    Plan(watched=plan.watched, has_flash_attn=plan.has_flash_attn),
                )
                self.guesses = [tracer.needs_concrete_sizes(done.line)]
            elif stopped.jumped:
                self._plan = plan._replace(jumps=False)
            else:
                raise done.error
        assert isinstance(self._latest, Finished)
        self.first_output = _last_lines(self._output, _LINES_KEPT)
        return self._latest

    def _with_other_sides(self, first: Finished) -> Pass:
        """Runs on past each early stop, and down the sides that never ran. Keeps the run that needs the most."""
        runs, latest = [(first, self._plan)], first
        while latest.to_hold and len(runs) < _MOST_RUNS:
            self._plan = self._plan._replace(held={**self._plan.held, **latest.to_hold})
            if self._is_same_in_brief(latest):
                break
            if isinstance(self.run(first.done.choices), FailedPass):
                assert isinstance(self._latest, Stopped)
                self.guesses += [] if self._latest.is_check else map(_never_ran, latest.to_hold)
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
        if not once.to_repeat:
            return once.done
        plan, self._plan = self._plan, self._plan._replace(held={**self._plan.held, **once.to_repeat})
        always = None if self._is_same_in_brief(once) else self.run(once.done.choices)
        peak = once.done.peak_and_total_bytes[0]
        if not isinstance(always, Pass) or always.peak_and_total_bytes[0] <= (1 + TRIFLE) * peak:
            self._plan = plan
            return once.done
        for line in map(line_of, once.to_repeat):
            what = f"The branch at {line} needs more memory the more often it is taken, so it is taken each time."
            self.guesses.append(upper_bound(what, "Limit in the script what that branch adds.", line=line))
        return always

    def _is_same_in_brief(self, whole: Finished) -> bool:
        """Whether the present plan, with few steps rehearsed, gives a run as long and as heavy as this long one."""
        assert whole.done.trace.script
        if not whole.done.trace.script.loop["steps_skipped"]:
            return False
        plan, self._plan = self._plan, self._plan._replace(steps=_BRIEF_STEPS)
        brief, self._plan = self.run(whole.done.choices), plan
        if not isinstance(brief, Pass) or not isinstance(self._latest, Finished):
            return False
        peaks = brief.peak_and_total_bytes[0], whole.done.peak_and_total_bytes[0]
        is_alike = self._latest.steps == whole.steps and math.isclose(*peaks, rel_tol=_SAME_PEAK)
        return is_alike and not self._latest.to_hold and brief.trace.doubts == whole.done.trace.doubts


def _never_ran(branch: str) -> Guess:
    line = line_of(branch)
    remedy = "Check the job once more with that condition fixed to its other side."
    return doubt(f"The loop at {line} branches on a value, and one side could not be run.", remedy, line=line)


def _last_lines(output: IO[bytes], count: int) -> list[str]:
    """Of a progress bar that redraws its line, only the last state."""
    output.seek(max(output.seek(0, os.SEEK_END) - _BYTES_READ, 0))
    text = _ESCAPES.sub("", output.read().decode(errors="replace"))
    lines = (line.rstrip("\r").rpartition("\r")[2].rstrip()[:300] for line in text.split("\n"))
    return [line for line in lines if line][-count:]

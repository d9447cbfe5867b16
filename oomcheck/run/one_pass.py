"""One run of a training loop under the tracer, in a fork that ends with it."""

import math
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, NoReturn

from oomcheck.config.settings import Settings
from oomcheck.errors import OomcheckError, TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import doubt
from oomcheck.integrations import extensions
from oomcheck.meta.call_sites import current_line, failing_line, is_deliberate
from oomcheck.meta.values.choices import line_of
from oomcheck.run import hooks, stops
from oomcheck.run.batches.loaders import Loaders
from oomcheck.run.batches.shelf import Shelf
from oomcheck.run.children.processes import Trainers
from oomcheck.run.hollow.rehearsal import Rehearsal
from oomcheck.run.jumps import library_code
from oomcheck.run.jumps.budget import DEFAULT_STEPS, Budget
from oomcheck.run.jumps.jump import Jumper
from oomcheck.run.listener import ScriptListener
from oomcheck.run.observer import ScriptObserver
from oomcheck.run.precedents import Precedents
from oomcheck.run.steering import Load, Steering
from oomcheck.run.writing import peaks, summary, whole
from oomcheck.trace.format import Trace
from oomcheck.tracing import instrument
from oomcheck.tracing.compiler import entry as compiler
from oomcheck.tracing.single_pass import Choices, FailedPass, Pass, failed_pass, new_tracing, observed_by, short_loops

_FEWEST_UPDATES = 3
_TIMEOUTS = 4
"""`trace_timeout` is for a script that hangs. Steps that keep coming may take so many times as long."""
_STEPS_WITHOUT_JUMP = 256
"""Within so many steps past the budget, a loop that is watched has been jumped."""


class Plan(NamedTuple):
    """What earlier passes have shown that this one must do."""

    traced_steps: frozenset[int] | None = frozenset()
    """The steps that may not run hollow. None says that none may."""
    shares_layers: bool = True
    """Whether layers that are alike may share one trace."""
    held: Mapping[str, bool] = {}
    """The branches of the loop that keep to one side."""
    watched: frozenset[str] = frozenset()
    """The modules of libraries that hold the loop."""
    unjumped: frozenset[str] = frozenset()
    """The lines of the loops that may not be jumped."""
    precedents: Mapping[Hashable, object] = {}
    is_brief: bool = False
    """Whether few steps are rehearsed, if the settings leave that open."""
    has_flash_attn: bool = False
    """Whether that package is made to seem installed."""
    raises_missing_files: bool = False
    """Whether a checkpoint that is not there is an error, as it would really be."""
    trainers: Trainers | None = None
    """The processes whose target is run in the script's own."""


class Finished(NamedTuple):
    done: Pass
    steps: int
    """The steps that train. How many others are counted depends on where the jumps land."""
    to_hold: Mapping[str, bool]
    """The other sides of branches, for a further pass."""
    to_repeat: Mapping[str, bool]
    precedents: Mapping[Hashable, object]


class Stopped(NamedTuple):
    """A pass that failed, and what it had done by then that the script itself would not."""

    failure: FailedPass
    was_symbolic: bool
    ran_hollow: bool
    jumped: str
    """The line of the outermost loop that was jumped, or ""."""
    missed_an_item: bool
    """Whether it looked up what was not there, which a step that was skipped may have been meant to put there."""
    branch: tuple[str, bool] | None
    """The side of a branch on an unknown value that may be to blame."""
    is_check: bool
    """Whether the script itself raised, as it does when a value is not as it should be, or found no entry in a mask."""


class Idle(NamedTuple):
    """A process that ended well, and trained nothing on the card."""

    on_cpu: bool
    """Whether it has an optimizer, and no model on the card."""


class ScriptPass(ABC):
    """The loop is a command's own, or the one that a config means."""

    usual_steps = DEFAULT_STEPS
    """How many steps are rehearsed before any is jumped over, unless the settings say."""

    def __init__(
        self, settings: Settings, gpu: Gpu, isolation: Isolation, shelf: Shelf, choices: Choices, plan: Plan
    ) -> None:
        self._settings, self._isolation, self._choices = settings, isolation, choices
        self._plan, self._first_step_at, self._looked_at = plan, 0.0, 0
        self.tracing = tracing = new_tracing(gpu, {}, choices)
        tracing.unknowns.least_sizes = settings.least_sizes
        self.on_backward: Callable[[], None] = lambda: None
        tracing.part(Precedents).earlier = plan.precedents
        steps = math.inf if settings.rehearse == "all" else settings.rehearse
        self._budget = Budget(steps, self.usual_steps, is_brief=plan.is_brief)
        self._rehearsal = Rehearsal(
            tracing, plan.traced_steps if settings.hollow_calls else None, symbolic=choices.symbolic
        )
        self._observer = observer = ScriptObserver(tracing, self._rehearsal, self._budget)
        observer.layers.may_be_hollow = plan.shares_layers and settings.hollow_calls
        self._steering = Steering(tracing, plan.held, lambda: observer.updates, self._load)
        library = library_code.LibraryCode(lambda: observer.outside_models and not tracing.fetching)
        self._jumper = Jumper(tracing, observer.steps, self._budget, library, lambda: observer.feeds, plan.unjumped)
        self._jumper.landings.on_horizon = self._steering.release
        self._jumper.landings.on_endless = lambda: self._stop(endless=True)
        observer.on_step, observer.on_backward = self._on_step, self._on_backward
        self._listener = ScriptListener(observer, self._jumper, self._steering, settings.survey_timeout)
        self._budget.expected_steps = self._listener.loops.iterations
        self._rehearsal.is_near_the_end = self._listener.loops.is_one_iteration_left
        self._loaders = Loaders(tracing, observer, settings.survey_timeout, isolation.report, shelf)

    @abstractmethod
    def _execute(self) -> None:
        """Runs the loop with all that comes before and after it."""

    def _explain(self, error: BaseException, usual: TraceError) -> TraceError:
        return usual

    def run(self) -> Finished | Stopped | Plan | Idle:
        hooks.install(self._observer, self._loaders)
        library_code.watch_modules(self._plan.watched)
        with observed_by(self._observer), instrument.heard_by(self._listener):
            try:
                compiler.expect(self._settings, self._isolation.report)
                extensions.load(self._settings.extensions)
                self._execute()
            except SystemExit as error:
                if error.code or self._left_mid_loop():
                    return self._stopped(error)
                return self._finish()
            except OomcheckError:
                raise
            except (Exception, KeyboardInterrupt) as error:
                if not (self._observer.updates >= _FEWEST_UPDATES and stops.was_saving(error)):
                    return self._stopped(error)
                traceback.print_exception(error)
                self.tracing.guess(
                    doubt(
                        f"The script raised {type(error).__name__} while saving at {failing_line(error)}, perhaps "
                        "since its tensors have no memory, and what follows was not traced.",
                        "Turn saving off for the check.",
                        line=failing_line(error),
                    )
                )
                return self._finish()
            return self._finish()

    @property
    def peak(self) -> int:
        """The most bytes that its tensors have taken on one card."""
        return self.tracing.recorder.most_ever_held

    def _on_backward(self) -> None:
        self._steering.training_goes_on()
        self.on_backward()

    def _load(self) -> Load:
        recorder = self.tracing.recorder
        return Load(recorder.held.total(), recorder.most_ever_held, self._observer.steps.input_sizes.records)

    def _on_step(self) -> None:
        steps = self._observer.steps
        self._listener.step_begins()
        if steps.rehearsed < _STEPS_WITHOUT_JUMP or steps.rehearsed % 16 == 0:
            self._isolation.report("Rehearsing the script's steps", steps.count, None, untimed=True)
        if self._rehearsal.pieces.is_contradicted or self._observer.layers.is_contradicted:
            self._stop()
        is_early = not (self._plan.traced_steps or self._budget.is_overdrawn)
        if is_early and self._rehearsal.has_lost_a_piece and (plan := self._plan_for_misses()):
            self._isolation.finish(plan)
        sides = (*self._choices.other_sides, self._choices.flipped)  # the first updates train the weights of each
        self.tracing.unknowns.flipped = sides[min(self._observer.updates, len(sides) - 1)]
        self._watch_loops_that_are_not_jumped()
        self._stop_if_time_is_up()

    def _plan_for_misses(self) -> Plan | None:
        """The plan that traces the hollow pieces which no template stands for, if there are any."""
        unmatched, traced = self._rehearsal.unmatched_steps(), self._rehearsal.traced_steps
        return self._plan._replace(traced_steps=frozenset(unmatched | traced)) if unmatched else None

    def _watch_loops_that_are_not_jumped(self) -> None:
        """Asks for another pass if a library holds the loop, since a loop can be moved only once it is rewritten."""
        steps = self._observer.steps
        self._looked_at = (
            max(self._looked_at, self._jumper.steps_at_last_jump) if self._budget.is_spent else steps.rehearsed
        )
        step, budget = self._observer.step, self._budget
        left = step.fed.feed.remaining if step and step.fed and math.isfinite(step.fed.feed.remaining) else 0
        needs_a_jump = not self._jumper.jumped and (budget.is_overdrawn or budget.cannot_last(left))
        if needs_a_jump or steps.rehearsed - self._looked_at > _STEPS_WITHOUT_JUMP:
            self._looked_at = steps.rehearsed
            if modules := library_code.unwatched_loops(sys._getframe()) - self._plan.watched:
                self._isolation.finish(self._plan._replace(watched=self._plan.watched | modules))

    def _stop_if_time_is_up(self) -> None:
        steps, self._first_step_at = self._observer.steps, self._first_step_at or time.monotonic()
        if time.monotonic() - self._first_step_at > _TIMEOUTS * self._settings.trace_timeout:
            what = f"The loop at {current_line()} was left after {steps.count:,} steps, when the time was up."
            self.tracing.guess(doubt(what, "Raise `trace_timeout`.", line=current_line(), key="trace_timeout"))
            self._stop()

    def _left_mid_loop(self) -> bool:
        """Whether the script is leaving with batches left, before its first updates are over.

        Any other exit with no error ends a run.
        """
        step = self._observer.step
        has_batches = step is not None and step.trains and step.fed is not None and step.fed.feed.remaining > 0
        return has_batches and self._observer.updates < _FEWEST_UPDATES

    def _stop(self, *, endless: bool = False) -> NoReturn:
        """Ends the pass where it stands. An exception would run the script's own `finally` blocks."""
        self._isolation.finish(self._finish(endless=endless))

    def _finish(self, *, endless: bool = False) -> Finished | Plan | Idle:
        """Ends the run, and gives what came of it. A plan says that the pass must be run again."""
        observer, tracing, plan = self._observer, self.tracing, self._plan
        sys.setprofile(None)
        if observer.layers.is_contradicted:
            return plan._replace(shares_layers=False)
        observer.finish()
        if not observer.steps.position:
            return Idle(on_cpu=bool(observer.optimizers and not observer.seen_models))
        if self._rehearsal.pieces.is_contradicted:
            return plan._replace(traced_steps=None)
        if retracing := self._plan_for_misses():
            return retracing
        self._loaders.finish()
        self._jumper.landings.check_run()
        for guess in self._steering.guesses():
            tracing.guess(guess)
        loop = summary.summarise(observer, self._loaders.loaders)
        ranks = max(tracing.ranks.launched, tracing.ranks.count)
        trace, guess_doubts = whole.write_trace(observer, self._loaders.epochs, ranks, loop, endless=endless)
        trace = self._completed(trace)
        need, peers = peaks.need_of(trace), frozenset(tracing.ranks.peers) | self._ranks_with_unseen_lengths()
        done = Pass(trace, self._choices, need, list(tracing.unknowns.branches), guess_doubts, peers=peers)
        done = done._replace(
            siblings=tracing.ranks.siblings, trained=frozenset(observer.trained), loops=short_loops(observer)
        )
        to_repeat = {} if self._settings.least_sizes else self._steering.to_repeat()
        return Finished(
            done,
            observer.steps.position,
            {} if endless else self._steering.to_hold(),
            to_repeat,
            tracing.part(Precedents).taken,
        )

    def _ranks_with_unseen_lengths(self) -> set[int]:
        """All the ranks, if the script cuts batches of one shape to lengths whose longest another rank may hold."""
        epochs = [epoch for loader in self._loaders.loaders if loader.trains for epoch in loader.surveys]
        count, sizes = self.tracing.ranks.count, self._observer.steps.input_sizes
        has_one_shape = epochs and not any(epoch.varies for epoch in epochs)
        return set(range(count)) if count > 1 and has_one_shape and sizes.has_open_tail() else set()

    def _completed(self, trace: Trace) -> Trace:
        """Adds what only this kind of pass knows."""
        return trace

    def _stopped(self, error: BaseException) -> Stopped | Plan:
        sys.setprofile(None)
        if self._observer.layers.is_contradicted:
            return self._plan._replace(shares_layers=False)
        failure, is_check = failed_pass(self.tracing, error), is_deliberate(error)
        of_tensors = not isinstance(error, OSError | ImportError)  # no symbol and no hollow call causes those
        shared_layers = of_tensors and self._observer.layers.has_run_hollow
        has_symbols = self._rehearsal.door.used or self.tracing.unknowns.guess_count > 0
        blamed = self._steering.turned or self._steering.latest
        # `if mask.any():` is turned with no change to the mask, so the code behind it may find nothing there.
        if blamed and line_of(blamed[0]) in self.tracing.unknowns.tests_of_arrays:
            is_check |= isinstance(error, IndexError | ValueError)
        return Stopped(
            failure._replace(error=self._explain(error, failure.error), shared_layers=shared_layers),
            of_tensors and self._choices.symbolic and has_symbols,
            of_tensors and self._rehearsal.pieces.has_run_hollow,
            max(self._jumper.jumped, key=self._jumper.jumped.__getitem__, default=""),
            isinstance(error, LookupError),
            blamed if is_check else self._steering.turned,
            is_check,
        )

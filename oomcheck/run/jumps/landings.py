"""Decides how far a jump may go, and raises a doubt where a landing shows that it went wrong.

A jump lands before the end of the loop, before a watched comparison turns, where a count meets a mark, on a batch that
is larger than all before it, in each epoch, and otherwise a little further into the run each time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NoReturn

from oomcheck.guesses import REHEARSE_ALL, TRIFLE, doubt, stated
from oomcheck.locations import is_users
from oomcheck.meta.state import Tracing
from oomcheck.run.batches.feeds import Feed, SurveyedFeed, Thrift
from oomcheck.run.jumps import variable_limits
from oomcheck.run.jumps.budget import Budget
from oomcheck.run.jumps.caches import Caches
from oomcheck.run.jumps.comparisons import Comparisons, Side, Turn
from oomcheck.run.jumps.cycles import CYCLES_TO_LEARN, Counts, LoopHistory, Progress, movers
from oomcheck.run.jumps.loops import RunningLoop
from oomcheck.run.jumps.marks import Count
from oomcheck.run.jumps.periods import Emptying, Periodic
from oomcheck.run.jumps.rates import Rates
from oomcheck.run.jumps.stairs import MOVES_LANDED_ON
from oomcheck.run.jumps.tables import Tables
from oomcheck.run.steps import Steps
from oomcheck.trace.schedule import HORIZON
from oomcheck.tracing.comparisons import TESTS, Comparison, Relation
from oomcheck.tracing.variables.measures import capacity
from oomcheck.tracing.variables.paths import Path, Variables

_FINE, _COARSE = 0.06, 3.0
"""The longest jump as a share of the steps so far: while steps are cheap, and once they have cost too much."""
_FEWEST_LANDINGS = 8
"""The landings that a loop of known length gets."""
_EPOCHS_LANDED_IN, _CYCLES_TO_END = 1000, 32
_MOST_LANDINGS = 200
"""The landings for one comparison that keeps turning, and keeps changing the script's variables."""
_STEPS_AT_A_CHANGE, _LONGEST_QUEUE = 16, 512
"""After a change, the run stays until it has met several of the batches that vary, and has refilled its queues."""
_LONGEST_OWN_EPOCH = 20_000
_FEW_TURNS = 4
"""The turns of a formula that comes true twice."""
_MOST_TRIED = 10 * HORIZON
"""The cycles of one jump on which a formula is tried, at under a microsecond each."""


class Landings:
    def __init__(self, tracing: Tracing, steps: Steps, budget: Budget) -> None:
        self._tracing, self._steps, self._budget = tracing, steps, budget
        self._periodic: dict[Comparison, Periodic] = defaultdict(Periodic)
        self._ran_through: set[str] = set()
        self._behind: list[tuple[Side, Rates]] = []
        self.tables = Tables()
        self.caches: dict[str, Caches] = defaultdict(Caches)
        """By the line of their loop."""
        self.on_horizon: Callable[[], None] = lambda: None
        """Is called when a loop with no end in sight has gone on for long enough."""
        self.on_endless: Callable[[], NoReturn]

    def loop_ends(self, loop: RunningLoop) -> None:
        if loop.index > CYCLES_TO_LEARN and not loop.remaining:
            self._ran_through.add(loop.line)

    def check_run(self) -> None:
        """Raises the doubts that only the whole run can show."""
        # Only the whole run tells a count from a number of the data's, which may rise evenly for a few steps.
        for side in (side for side, rates in self._behind if not rates.has_gone_round(side)):
            self._doubt_test(side)
        for line, caches in self.caches.items():
            if caches.most_bytes:
                what = (
                    f"The loop at {line} keeps a further tensor now and then, and may do so in the skipped steps too."
                )
                self._tracing.guess(doubt(what, REHEARSE_ALL, line=line, key="rehearse"), caches.most_bytes)
        if self._steps.input_sizes.fell_behind():
            what = "The models' inputs grow with the steps, and follow something that no jump could move."
            self._tracing.guess(doubt(what, REHEARSE_ALL, key="rehearse"))

    def note_hits(
        self,
        site: LoopHistory,
        progress: Progress,
        hits: set[Comparison],
        earlier: dict[Hashable, float],
        outer: set[Path],
    ) -> None:
        """Notes what the hits of periodic tests in the latest cycle have changed.

        A periodic test has to be landed on for as long as its hits change something that a jump would not. `outer`
        holds the variables that move in the loops around this one.
        """
        carried = progress.stairs.carried() | site.paced
        for comparison in progress.hits:
            self._periodic[comparison].note_work(self._steps, progress, carried)
            # Where the batch decides how many tensors a step makes, hits seem to do more at random.
            if self._budget.is_overdrawn:
                self._periodic[comparison].note_batches(self._steps, progress.cycles[-1])
        began = self._steps.count - progress.cycles[-1].steps
        hits = {each for each in hits if self._periodic[each].latest <= began}  # an inner loop has noted the others
        new, progress.hits = hits - progress.hits, hits
        if not new:
            return
        # A copy of a counter, such as the step in a checkpoint, is right again after any later hit.
        counters = {*(path for path, _ in movers(site, progress)), *outer} & earlier.keys() & progress.values.keys()
        spans = {path: sorted((earlier[path], progress.values[path])) for path in counters}
        changed = any(
            (motion := site.rates.of(path)) and motion.after(earlier[path], 1) != progress.values[path]
            for path in set(site.own_paths) - carried
            if type(earlier.get(path)) is int and path in progress.values
            if not any(low <= progress.values[path] <= high for low, high in spans.values())
            if not site.rates.period(path)  # a jump starts it again by itself
        )
        rising = ((path, motion.step) for path, motion in movers(site, progress) if motion.step > 0 and path in earlier)
        lost = {path: 1 + (earlier[path] - progress.values[path]) / step for path, step in rising}
        for comparison in new:
            self._periodic[comparison].set_back = {path: cycles for path, cycles in lost.items() if cycles > 1}
            self._periodic[comparison].note_hit(self._steps, progress, carried, changed_counter=changed)

    def check_landing(self, site: LoopHistory, progress: Progress, before: dict[Hashable, float]) -> None:
        """Notes each compared number that has not come along with a jump, and so is kept where no jump can reach it."""
        sides = (key for key in progress.values if type(key) is Side and key in before and progress.jumped > 4)
        tests = (side for side in sides if side.comparison.relation in TESTS)
        for side in (side for side in tests if side.comparison in progress.landings and is_users(side.comparison.line)):
            if site.rates.is_behind(side, before[side], progress.values[side]):
                self._behind.append((side, site.rates))

    def _doubt_test(self, side: Side) -> None:
        line = side.comparison.line
        what = f"The test at {line} reads a number that moves with the steps, and that no jump could move."
        self._tracing.guess(doubt(what, REHEARSE_ALL, line=line, key="rehearse"))

    def room(
        self,
        loop: RunningLoop,
        site: LoopHistory,
        progress: Progress,
        made: Comparisons,
        feeds: dict[Feed, int],
        found: Variables,
    ) -> float:
        """How many cycles may be skipped now."""
        cycle, steps = progress.cycles[-1], self._steps
        beats = {side.comparison: period for side, period in progress.thresholds().items()}
        turns = [
            turn._replace(period=turn.period or beats.get(turn.comparison, 0))
            for turn in made.turns(site.rates, with_restarts=not cycle.alive)  # a pile must meet each restart
        ]
        turns += made.slow_turns(site.rates, progress.stairs)
        if steps.input_sizes.since_change < _STEPS_AT_A_CHANGE:
            for feed in feeds:
                if isinstance(feed, SurveyedFeed) and feed.epoch.varies:
                    feed.note_change()
        ends = [loop.remaining / cycle.iterations - 1]
        ends += variable_limits.ends_of_slow_iterators(site, progress)
        once = (each for each in turns if not each.period and each.comparison.relation is not Relation.TABLE)
        next_turn = min((each.cycles - 2 for each in once), default=math.inf)
        wraps = self._is_endless(progress, feeds, min(*ends, next_turn)) or self._may_pass_restarts(progress)
        if not wraps:
            ends += [feed.remaining / rate - 2 for feed, rate in feeds.items()]
        end = min(*ends, next_turn)
        if math.isinf(end) and not self._goes_on(loop, progress):
            return 0
        needs_traces = cycle.traced > 0 or any(feed.loader.thrift for feed in feeds)
        is_epoch = cycle.updates > 2 or (cycle.epochs and not wraps)
        is_early_epoch = is_epoch and math.isfinite(end) and loop.index < _EPOCHS_LANDED_IN
        queue = self._longest_queue(site, found) if steps.input_sizes.records > 1 else 0
        if not self._budget.is_overdrawn and (is_early_epoch or self._next_may_differ(site, cycle, feeds, queue)):
            return 0
        longest = self._longest_jump(loop, cycle, needs_traces=needs_traces)
        # Inside a `while` loop, only a test that turns after this loop's end shows that it comes again.
        comes_again = loop.runs_again or (loop.is_in_while and end < next_turn < math.inf)
        if self._budget.is_exhausted and math.isfinite(end):
            longest = math.inf
            self._pass_known_records(feeds, next_turn, comes_again=comes_again)
        may_grow = bool(site.added) or steps.input_sizes.since_change < _STEPS_AT_A_CHANGE
        skips_last_hit = self._budget.is_overdrawn and (loop.runs_again or (comes_again and not may_grow))
        limits = [
            *ends,
            longest,
            end - queue if not loop.runs_again else math.inf,  # it is to be full of the last steps' tensors
            *self._until_turns(progress, turns, feeds, math.inf if skips_last_hit else end),
            *variable_limits.of_movers(site, progress, found, self.tables),
            *self._until_marks(site, progress, made),
            *variable_limits.of_slow_movers(site, progress, found, only_listed=self._budget.is_exhausted),
            self._towards_overflow(progress),
        ]
        surveyed = ((feed, rate) for feed, rate in feeds.items() if isinstance(feed, SurveyedFeed) and not wraps)
        room = min([*limits, *(self._until_record(feed, needs_traces=needs_traces) // rate for feed, rate in surveyed)])
        tried = made.formula_turns(site.rates, int(min(max(room, 0), _MOST_TRIED)) + 2)
        return min([room, *self._until_formulas_turn(tried)])

    def _until_record(self, feed: SurveyedFeed, *, needs_traces: bool) -> float:
        """The batches before a feed's next record. Small records are passed over once landings have cost much.

        Sorted labels, as in a validation set, make a record of each batch.
        """
        is_costly = self._budget.is_exhausted
        coarse = needs_traces or is_costly or (self._budget.is_overdrawn and feed.epoch.times_fed > 1)
        return feed.room(coarse=coarse, is_costly=is_costly)

    def _next_may_differ(self, site: LoopHistory, cycle: Counts, feeds: dict[Feed, int], queue: int) -> bool:
        """Whether a pile grows unevenly, the inputs have just changed, or a queue takes in batches that vary."""
        varies = any(feed.epoch and feed.epoch.varies for feed in feeds)
        piles_unevenly = (cycle.alive > 0 and len(set(site.added)) > 1) or (varies and cycle.piles_up)
        has_changed = self._steps.input_sizes.since_change < max(queue, _STEPS_AT_A_CHANGE * varies)
        return bool(piles_unevenly or has_changed or (queue and varies))

    def _longest_jump(self, loop: RunningLoop, cycle: Counts, *, needs_traces: bool) -> float:
        """The most cycles for one jump.

        That grows with the run, and leaves several landings in a loop that holds most of the run.
        """
        is_cheap = not (self._budget.is_overdrawn if needs_traces else self._budget.are_landings_costly)
        longest = self._steps.count * (_FINE if is_cheap else _COARSE) / cycle.steps
        if math.isfinite(loop.remaining) and self._steps.count < 2 * loop.index * cycle.steps / cycle.iterations:
            longest = min(longest, (loop.index + loop.remaining) / cycle.iterations / _FEWEST_LANDINGS)
        return max(longest, 2)

    def _is_endless(self, progress: Progress, feeds: dict[Feed, int], end: float) -> bool:
        """Whether the loop has no end in sight, and has gone on after an epoch that is longer than the horizon."""
        is_long = any(feed.epoch and feed.epoch.found.length > HORIZON for feed in feeds)
        return is_long and math.isinf(end) and bool(progress.epoch_sizes)

    def _may_pass_restarts(self, progress: Progress) -> bool:
        """Whether a jump may pass a loader's restarts.

        The first are landed on, and so are those that change a number in a way that no jump would.
        """
        is_early = progress.epoch_sizes.total() <= MOVES_LANDED_ON + 1
        if is_early or (progress.restless and not self._budget.is_overdrawn):
            return False
        for side in (each for each in progress.restless if type(each) is Side):
            if side.comparison.relation in TESTS:
                self._doubt_test(side)
        return True

    def _pass_known_records(self, feeds: dict[Feed, int], next_turn: float, *, comes_again: bool) -> None:
        """Runs large batches that each need a trace only in their first epoch, after a change, and near the end."""
        for feed, rate in feeds.items():
            if isinstance(feed, SurveyedFeed) and feed.loader.thrift:
                is_far = feed.epoch.times_fed > 1 and next_turn > 2 * feed.epoch.found.length / rate
                feed.loader.thrift = Thrift.NO_RECORDS if is_far and comes_again else Thrift.LARGEST

    def emptying(self, site: LoopHistory, made: Comparisons) -> Emptying | None:
        """The periodic test, if any, that keeps some of the loop's piles from growing."""
        for comparison, cycles, period in made.turns(site.rates, with_restarts=False):
            periodic = self._periodic[comparison]
            lists = frozenset(path for path, lost in periodic.set_back.items() if round(lost) == period)
            if lists and periodic.freed:
                return Emptying(int(cycles), int(period), lists, periodic.freed)
        return None

    def may_skip_own_batches(
        self, loop: RunningLoop, site: LoopHistory, made: Comparisons, *, is_fed: bool, draws: bool
    ) -> bool:
        """Whether a jump may pass batches that the script makes itself.

        A script that takes its batches by index, by name or from a file has its first epoch rehearsed, or a doubt.
        Batches from a loader or an iterator are measured, and so are the samples in a list that it picks from.
        """
        if is_fed or loop.line in self._ran_through or loop.progress.cycles[-1].updates > 1:
            return True
        is_unmeasured = made.reads_a_dataset or any(part.numbers.are_names for part in loop.parts)
        is_measured = draws or any(part.drawn for part in loop.parts) or made.goes_through_samples(site.rates)
        reads_on = site.holds_a_stream and not is_measured  # such a loop may end with its file
        left = 0 if reads_on and loop.has_exit else loop.remaining
        sizes, is_short = site.input_sizes, loop.index + left <= _LONGEST_OWN_EPOCH
        is_unmeasured |= reads_on
        if is_unmeasured and (sizes.are_few or (is_short and sizes.vary())):
            return False
        if (is_measured and not is_unmeasured) or not sizes.has_open_tail():
            return True
        if is_short:
            return False
        what = f"The loop at {loop.line} makes batches of many sizes, and a larger one may be skipped."
        self._tracing.guess(doubt(what, REHEARSE_ALL, line=loop.line, key="rehearse"))
        return True

    def _longest_queue(self, site: LoopHistory, variables: Variables) -> int:
        """The steps for which a bounded queue of tensors remembers their sizes, if it holds enough to matter."""
        if self._steps.piled < TRIFLE * self._tracing.recorder.most_held[0]:
            return 0
        bounds = (capacity(variables.value(path)) for path in site.paths)
        lengths = (*bounds, *(pile.most for pile in self._steps.piles.values() if pile.is_ring))
        return min(max(lengths, default=0), _LONGEST_QUEUE)

    def _goes_on(self, loop: RunningLoop, progress: Progress) -> bool:
        """Whether a loop with no end in sight is followed further. At the horizon, it is given the chance to end."""
        if self._steps.count < HORIZON:
            return True
        if progress.released_at is None:
            progress.released_at = loop.index
            self.on_horizon()
        elif loop.index - progress.released_at > _CYCLES_TO_END * progress.cycles[-1].iterations:
            if not loop.has_exit:
                self.on_endless()
            # It may end on what no jump can move, such as a file or a queue, and then the code after it runs.
            loop.is_cut_off = True
            self._tracing.guess(
                stated(f"The loop at {loop.line} is taken to end after {HORIZON:,} steps.", line=loop.line)
            )
        return False

    def _until_turns(
        self, progress: Progress, turns: list[Turn], feeds: dict[Feed, int], end: float
    ) -> Iterator[float]:
        """The limits that the tests' turns set on a jump, in cycles.

        A periodic test that changes nothing is landed on at doubling steps, at records, and before the `end`.
        """
        steps = self._steps.count
        # A pile may be at its highest before a test that has not yet hit, since that may empty it.
        unmet = (each for each in turns if each.period and not self._periodic[each.comparison].hits)
        top = min([end, *(each.cycles for each in unmet if progress.cycles[-1].piles_up)])
        for comparison, cycles, period in turns:
            progress.landings[comparison] += not period and 0 < cycles <= 1
            if not period and 0 < cycles <= 1 and is_users(comparison.line):
                self._steps.input_sizes.since_change = 0
            periodic = self._periodic[comparison]
            periodic.steps_apart = min(periodic.steps_apart, period * progress.cycles[-1].steps or math.inf)
            if period and self._budget.is_overdrawn and 2 * periodic.steps_apart <= progress.cycles[-1].steps:
                continue  # every cycle has several hits, and the loop inside it lands on those
            landings = periodic.hits if period else progress.landings[comparison]
            if landings < _MOST_LANDINGS // 2:
                periodic.peak_halfway = self._tracing.recorder.most_held[0]
            # Where landings cost most, one hit will do, once the cycle after it has shown what it left.
            is_quiet = periodic.quiet >= (1 if self._budget.is_exhausted and periodic.latest < steps else 2)
            if period and periodic.latest == steps and periodic.quiet < 2 and comparison.relation is Relation.PERIOD:
                yield 0  # what a hit leaves behind is counted only when the next step begins
            if comparison.relation is Relation.REMAINDER:  # most are indices, so only their first hits are landed on
                yield cycles - 2 if periodic.hits < 2 else math.inf
            elif period and is_quiet and (steps < 2 * periodic.latest or self._budget.is_exhausted):
                yield cycles + (top - cycles) // period * period - 2 if cycles <= top < math.inf else math.inf
                if periodic.hits < _MOST_LANDINGS:
                    yield from (periodic.until_heavier_batch(cycles, period, *each) - 2 for each in feeds.items())
                # Any other pile is highest at the last hit.
                if periodic.hits < _MOST_LANDINGS and (self._steps.has_emptied_a_pile or math.isinf(end)):
                    slack, rate = TRIFLE * self._tracing.recorder.most_held[0], progress.cycles[-1].added
                    yield periodic.until_higher_pile(cycles, period, self._steps.piled, rate, slack) - 2
            elif landings < _MOST_LANDINGS or (period and steps >= 2 * periodic.latest):
                yield cycles - 2
            elif self._tracing.recorder.most_held[0] > 1.01 * periodic.peak_halfway:
                what = f"The test at {comparison.line} changes the run again and again, and its memory still grows."
                self._tracing.guess(doubt(what, REHEARSE_ALL, line=comparison.line, key="rehearse"))

    def _until_formulas_turn(self, turns: Iterable[Turn]) -> Iterator[float]:
        """The limits that the formulas' turns set on a jump, in cycles.

        A formula that keeps turning, as `step // 1000 > last` does, is later landed on only at doubling steps.
        """
        steps, most = self._steps.count, _FEW_TURNS if self._budget.is_overdrawn else MOVES_LANDED_ON
        for comparison, cycles, _ in turns:
            landed = self._periodic[comparison]
            if landed.hits < most or steps >= 2 * landed.latest:
                if cycles <= 1:
                    landed.hits, landed.latest, self._steps.input_sizes.since_change = landed.hits + 1, steps, 0
                yield cycles - 2

    def _towards_overflow(self, progress: Progress) -> float:
        """Half the cycles until the card is full, while something grows, so that the jumps find that step."""
        gpu, rise = self._tracing.gpu, min(cycle.peak if cycle.added > 0 else 0 for cycle in progress.cycles)
        left = gpu.capacity_bytes - gpu.overhead_bytes - self._tracing.recorder.most_ever_held
        return left / rise / 2 if rise > 0 and left > 0 else math.inf

    def _until_marks(self, site: LoopHistory, progress: Progress, made: Comparisons) -> Iterator[float]:
        """For each rising count of the script's, the cycles that may be skipped before its next mark."""
        rising = ((path, motion.step) for path, motion in movers(site, progress) if path.is_users and motion.step > 0)
        counts = [Count(path, progress.values[path], step) for path, step in rising if type(step) is int]
        emptying = self.emptying(site, made)
        for count in (*counts, *made.quotients(site.rates)):
            # One that keeps starting again has had every value that it can have.
            if not (site.rates.period(count.key) or (emptying and count.key in emptying.lists)):
                only_listed = self._budget.is_overdrawn if type(count.key) is Path else self._budget.is_exhausted
                yield site.marks.until_next(count, only_listed=only_listed) - 2

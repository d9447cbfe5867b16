"""Moves a long run on, once its budget of steps is spent, by writing the script's own variables.

It measures a few cycles of a loop, and then skips whole ones. `landings.py` says how many.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any

from oomcheck.guesses import REHEARSE_ALL, doubt, spot_checked
from oomcheck.meta.recorder import RecordedAllocation
from oomcheck.meta.state import Tracing, untraced
from oomcheck.run.batches.drawing import Drawn, skip_together
from oomcheck.run.batches.feeds import Feed, StreamFeed, SurveyedFeed, Thrift
from oomcheck.run.batches.reading import random_state
from oomcheck.run.batches.records import LARGE_RECORD
from oomcheck.run.jumps.budget import Budget
from oomcheck.run.jumps.carry import Carry
from oomcheck.run.jumps.comparisons import Comparisons, Side
from oomcheck.run.jumps.cycles import CYCLES_TO_LEARN, Counts, LoopHistory, Moment, Progress, is_the_users
from oomcheck.run.jumps.landings import Landings
from oomcheck.run.jumps.library_code import LibraryCode, unheard
from oomcheck.run.jumps.loops import RunningLoop
from oomcheck.run.jumps.periods import Emptying
from oomcheck.run.jumps.rates import STILL
from oomcheck.run.jumps.search import REACH, read_variables
from oomcheck.run.precedents import Precedents
from oomcheck.run.sources import FilesOpened
from oomcheck.run.steps import SMALL, Skipped, Steps
from oomcheck.trace.format import Action
from oomcheck.tracing.comparisons import Comparison, Operand
from oomcheck.tracing.variables.paths import Path, Variables, running_frames

_MOST_WAITS = 16
"""A number that has been waited for in so many cycles, as a count of random outcomes may be, is no schedule."""
_LIKE_THE_LANDINGS = spot_checked(
    "The steps that were skipped are taken to be like those at which the jumps landed.", REHEARSE_ALL, key="rehearse"
)


class Jumper:
    def __init__(
        self,
        tracing: Tracing,
        steps: Steps,
        budget: Budget,
        library: LibraryCode,
        feeds: Callable[[], list[Feed]],
        unjumped: Collection[str],
    ) -> None:
        self._tracing, self._steps, self._budget, self._library, self._feeds = tracing, steps, budget, library, feeds
        self._sites: dict[str, LoopHistory] = defaultdict(LoopHistory)
        self.landings = Landings(tracing, steps, budget)
        self.measuring: list[RunningLoop] = []
        self._unjumped = unjumped
        self.jumped: dict[str, int] = {}
        """The steps in a cycle of each loop that was jumped, by its line."""
        self.steps_at_last_jump = 0

    def read(self, operand: Operand, value: Any) -> None:
        for loop in self.measuring:
            loop.progress.comparisons.note(operand, value)

    def watch(self, use: Comparison, table: Any, index: Any) -> None:
        for loop in self.measuring:
            loop.progress.comparisons.note_lookup(use, table, index, self.landings.tables)

    def end(self, loop: RunningLoop) -> None:
        self.landings.loop_ends(loop)
        if loop in self.measuring:
            self.measuring.remove(loop)
            self._listen_for_innermost()

    def turn(self, loop: RunningLoop, updates: int, accumulated: int) -> None:
        """Takes the end of an iteration that held a step, and may jump from there.

        So many `updates` have really run, and `accumulated` batches since the last.
        """
        site = self._sites[loop.line]
        progress = loop.progress = loop.progress or Progress(loop.updates_at_start)
        has_updated, progress.updates = updates != progress.updates, updates
        site.updates |= has_updated
        site.input_sizes.note(self._steps.latest_input, 0)
        if not self._budget.is_spent or loop.line in self._unjumped or (site.updates and not has_updated):
            return
        if has_updated and not progress.is_in_phase(loop, accumulated):
            return
        if loop not in self.measuring:
            if loop.remaining <= CYCLES_TO_LEARN:  # as for the batches of one update: it ends before any jump
                return
            self.measuring.append(loop)
        if self._library.watch_what_ran():
            site.cycles = min(site.cycles, 1)
        self._listen_for_innermost()
        own = [part.passing_on for part in loop.parts]
        self._end_cycle(loop, site, progress, Variables(running_frames(sys._getframe()), own, REACH))

    def _listen_for_innermost(self) -> None:
        """Listens for calls during the first cycles of the innermost measured loop, which show what it calls.

        For an outer loop, that is all but its inner ones.
        """
        self._library.listen(bool(self.measuring) and self._sites[self.measuring[-1].line].cycles < 2)

    def _counts(self, loop: RunningLoop) -> Counts:
        steps = self._steps
        run = steps.count, steps.position, steps.updates, steps.epochs, len(steps.timeline)
        return Counts(
            loop.index,
            *run,
            steps.alive,
            steps.added,
            steps.traced,
            steps.tensors,
            self._tracing.recorder.most_ever_held,
        )

    def _end_cycle(self, loop: RunningLoop, site: LoopHistory, progress: Progress, variables: Variables) -> None:
        """Measures the cycle that has ended, learns from it, and jumps if there is room."""
        comparisons, progress.comparisons = progress.comparisons, Comparisons(has_gaps=progress.comparisons.has_gaps)
        ran = self._library.ran if self._budget.is_overdrawn else None
        with unheard():
            values: dict[Hashable, float] = {**read_variables(site, variables, ran), **comparisons.values()}
        counts, places = self._counts(loop), {feed: feed.next_place for feed in self._feeds()}
        draws = self._draws_its_sizes(progress)
        if (before := progress.advance(Moment(counts, values, places, self._steps.pile_sizes()))) is None:
            return
        cycle = counts.since(before.counts)
        progress.add(cycle)
        if progress.since_level_jump == 1:
            self.landings.caches[loop.line].note_landing(self._steps.piles_with_running_step())
        self._spare_traces([feed for feed, place in places.items() if place != before.places.get(feed)], cycle)
        feeds = {feed: rate for feed, place in places.items() if (rate := place - before.places.get(feed, place)) > 0}
        is_known = self._learn(loop, site, comparisons, before, set(feeds))
        gathered = site.learn_growth(before.values, values, variables)
        self.landings.caches[loop.line].note_cycle(loop.index, cycle.iterations, gathered)
        if not (self._budget.is_exhausted or cycle.traced or cycle.epochs):  # further cycles are cheap
            is_known &= site.paces.are_clear(progress.stairs.learned)
        room = self.landings.room(loop, site, progress, comparisons, feeds, variables) if is_known else 0
        room = progress.stairs.trimmed(int(room)) if room >= 2 else 0
        emptying = self.landings.emptying(site, comparisons) if room >= 2 and cycle.alive > 0 else None
        room = emptying.trimmed(int(room)) if emptying else room
        if room < 2 or not self.landings.may_skip_own_batches(loop, site, comparisons, is_fed=bool(feeds), draws=draws):
            room = 0
        if room := self._tracing.part(Precedents).follow(("jump", loop.line, loop.index, counts.steps), room):
            self._jump(loop, site, int(room), feeds, variables, emptying)

    def _draws_its_sizes(self, progress: Progress) -> bool:
        """Whether the cycle drew random numbers, whose ends have been tried, and opened no file that they may pick."""
        state = _random_state(), self._tracing.unknowns.draw_count  # the script may have generators of its own
        opened = self._tracing.part(FilesOpened).count
        draws = state != progress.random_state and opened == progress.files_opened
        progress.random_state, progress.files_opened = state, opened
        return draws

    def _learn(
        self, loop: RunningLoop, site: LoopHistory, comparisons: Comparisons, before: Moment, feeds: set[Feed]
    ) -> bool:
        """Takes the cycle that has just ended, in which these feeds moved. Says whether it stands for the next ones."""
        progress = loop.progress
        cycle, values = progress.cycles[-1], progress.values
        if progress.cycles[0].alive == cycle.alive > 0 and len(progress.cycles) > 1:
            site.added.append(cycle.added)
        restarted = site.rates.restarts(before.values, values)
        restarts = {key.comparison for key in restarted if type(key) is Side}
        outer_movers = set[Path]()
        for outer in (self._sites[each.line] for each in self.measuring if each is not loop):
            outer_movers.update(path for path in outer.moved_paths if outer.rates.is_a_count(path))
            outer.deny_rates([*restarted, *site.rates.noise])
        reached = {side.comparison for side in progress.thresholds() if values.get(side) != before.values.get(side)}
        self.landings.note_hits(site, progress, comparisons.hits() | restarts | reached, before.values, outer_movers)
        self.landings.check_landing(site, progress, before.values)
        unsettled = site.learn_rates(before, progress.now, jumped=progress.jumped)
        progress.learn_stairs(before, loop.index, site.rates)
        rare = [key for key in values if type(key) is Side and not site.rates.knows(key)]
        site.marks.note_rare({(key.comparison, key.time, key.number): values[key] for key in rare if is_the_users(key)})
        tests = (key for key in values if type(key) is Side and is_the_users(key))
        site.marks.note_tested(values[key] for key in tests if site.rates.of(key) == STILL)
        unsettled += rare
        if self._budget.is_overdrawn:
            unsettled = [key for key in unsettled if site.rates.waits[key] <= _MOST_WAITS]
        if self._budget.is_exhausted:  # a rate or a mean is seldom more than logged, and its tests are waited for
            unsettled = [key for key in unsettled if type(key) is Side or type(values[key]) is int]
        is_costly = self._budget.is_exhausted or cycle.epochs  # then only the user's numbers are waited for
        is_learning = any(map(is_the_users, unsettled)) if is_costly else bool(unsettled)
        site.cycles, progress.jumped = site.cycles + 1, 0
        if has_new_feed := bool(progress.now.places.keys() - before.places.keys()):
            progress.note_restart(site.rates)
        is_usual = progress.shows_pace(feeds, has_new_feed=has_new_feed) and progress.is_steady
        # A step is counted when the next begins, so the cycle after an evaluation may hold only a step of that.
        has_work = (cycle.updates if site.updates else cycle.steps) > 0
        return bool(is_usual and has_work and not is_learning and site.cycles >= CYCLES_TO_LEARN)

    def _spare_traces(self, feeds: list[Feed], cycle: Counts) -> None:
        """Sets the loaders' thrift.

        A landing is made for the script's counters. Its batch would have been skipped, unless it sets a record. What a
        pile takes in follows the batches, so they are all the run's own while one grows.
        """
        for loader in (feed.loader for feed in feeds):
            if cycle.alive > 0 and cycle.added > SMALL:
                loader.thrift = Thrift.NONE
            elif loader.reads_counts and cycle.traced > 0:
                loader.thrift = max(loader.thrift, Thrift.RECORDS)
                self._tracing.guess(_LIKE_THE_LANDINGS)

    def _jump(
        self,
        loop: RunningLoop,
        site: LoopHistory,
        cycles: int,
        feeds: dict[Feed, int],
        variables: Variables,
        emptying: Emptying | None,
    ) -> None:
        """Skips up to so many cycles: moves the iterators, variables and feeds on, and adds to the piles."""
        progress = loop.progress
        cycle = progress.cycles[-1]
        drawn = [(part.drawn, cycle.iterations) for part in loop.parts if part.drawn]
        drawn += [(feed.items, rate) for feed, rate in feeds.items() if isinstance(feed, StreamFeed)]
        if not all(items.can_skip for items, _ in drawn):
            return
        step = LARGE_RECORD if cycle.traced or self._budget.is_overdrawn else 1
        if drawn and not (cycles := self._draw(loop, drawn, cycles, step)):
            return
        carry = Carry(self._tracing.recorder, self._steps.piles, site, progress, cycles, emptying)
        after_drawing = variables.read(site.moved_paths) if drawn else {}
        loop.move(cycles * cycle.iterations)  # first, since a variable may hold its iterator
        for outer in (each for each in self.measuring if each is not loop):
            outer.progress.comparisons.has_gaps = True
        lengthened = carry.write(variables, after_drawing)
        site.paces.note_jump()
        self._record(progress, cycles, feeds, carry.add_ballast(variables, lengthened=lengthened))
        progress.values.update(variables.read([key for key in progress.values if type(key) is Path]).items())
        progress.now = progress.now._replace(
            counts=self._counts(loop)._replace(**self._steps.after_skips()),
            places={feed: feed.next_place for feed in progress.now.places},
        )
        self._tracing.unknowns.landed_in = len(self._tracing.recorder.programs)
        if cycle.alive <= 0:
            progress.since_level_jump, kept = 0, self._steps.piles_with_running_step()
            self.landings.caches[loop.line].note_jump(kept, self._steps.count, cycles * cycle.steps)
        progress.jumped, self.jumped[loop.line], self.steps_at_last_jump = cycles, cycle.steps, self._steps.rehearsed

    def _draw(self, loop: RunningLoop, drawn: list[tuple[Drawn, int]], cycles: int, step: float) -> int:
        """Draws and drops the items of up to so many cycles, and says how many.

        What the dropped batches took on the card is left out of the trace.
        """
        tracing = self._tracing
        events, start = tracing.recorder.events, len(tracing.recorder.events)
        rises = loop.progress.cycles[-1].piles_up or any(part.numbers.are_a_count for part in loop.parts)
        with tracing.making_batches():
            cycles = skip_together(drawn, cycles, step, keeps_last=rises)
        dropped = {each for action, each in events[start:] if action == Action.ALLOCATE and each.freed_in is not None}
        events[start:] = [event for event in events[start:] if event[1] not in dropped]
        if any(part.drawn.is_too_slow for part in loop.parts if part.drawn):
            what = f"The batches of the loop at {loop.line} could not all be read in time, so a larger one may come."
            tracing.guess(doubt(what, "Raise `survey_timeout`.", line=loop.line, key="survey_timeout"))
        return cycles

    def _record(
        self, progress: Progress, cycles: int, feeds: dict[Feed, int], ballast: list[RecordedAllocation]
    ) -> None:
        """Moves the feeds past the skipped cycles, and enters those in the run's steps."""
        cycle, wraps = progress.cycles[-1], 0
        main = next((feed for feed in feeds if not feed.loader.secondary), None)
        first, batches = (main.next_place, feeds[main]) if main else (0, 0)
        skipped = Skipped(cycle.entries, cycles, 0, main, first, batches, ballast)
        for feed, rate in feeds.items():
            feed.next_place += cycles * rate
            if isinstance(feed, SurveyedFeed) and feed.remaining < 0:
                passes, last = divmod(feed.next_place - 1, int(feed.epoch.found.length))
                feed.next_place = last + 1  # at an epoch's very end, the script starts the next one itself
                wraps += passes if feed is main else 0
        epochs = cycles * cycle.epochs + wraps
        self._steps.skip(skipped, cycles * cycle.steps, cycles * cycle.position, cycles * cycle.updates, epochs)
        self._tracing.guess(_LIKE_THE_LANDINGS)


def _random_state() -> object:
    with untraced():
        return random_state(None)

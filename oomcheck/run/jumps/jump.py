"""Moves a long run on, once its budget of steps is spent, by writing the script's own variables.

A cycle of a loop is its iterations from one update to the next, or one iteration if it makes no update. A jump skips
whole cycles. It lands before the end of the loop, before a watched comparison turns, on a batch that is larger than
all before it, in each epoch, and otherwise a little further into the run each time.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from oomcheck.guesses import TRIFLE, doubt, stated
from oomcheck.locations import is_users
from oomcheck.meta.call_sites import caller
from oomcheck.meta.ledger import Request
from oomcheck.meta.state import Tracing, untraced
from oomcheck.run.batches.drawing import Drawn
from oomcheck.run.batches.feeds import Feed, StreamFeed, SurveyedFeed
from oomcheck.run.batches.reading import random_state
from oomcheck.run.jumps.budget import Budget
from oomcheck.run.jumps.comparisons import Comparisons, Side, Turn
from oomcheck.run.jumps.library_code import LibraryCode
from oomcheck.run.jumps.loops import Loop
from oomcheck.run.jumps.rates import STILL, Rates
from oomcheck.run.jumps.tables import Tables
from oomcheck.run.jumps.variables import Path, Variables
from oomcheck.run.steps import BALLAST, Skipped, Steps
from oomcheck.trace.format import Action
from oomcheck.trace.schedule import HORIZON
from oomcheck.tracing.counters import Comparison, Operand, Relation

REHEARSE_ALL = "Run every step with `--rehearse all`."
_FINE, _COARSE = 0.06, 3.0
"""The longest jump as a share of the steps so far: while steps are cheap, and once they have cost too much."""
_FEWEST_LANDINGS = 8
"""In a loop whose length is known."""
_EPOCHS_LANDED_IN, _RESTARTS_LANDED_ON = 1000, 32
_MOST_LANDINGS = 200
"""For one comparison that keeps turning, and keeps changing the script's variables."""
_CYCLES_TO_LEARN = 3
_SEARCH_EVERY = 16
"""Cycles. In between, only the variables that are known to move, and the user's own, are read."""
_BALLAST_PIECES, _PILE_SAMPLES = 8, 64
_LARGER_RECORD = 1.02
_STEPS_AT_A_CHANGE, _LONGEST_QUEUE = 16, 512
"""After a change, the run stays until it has met several of the batches that vary, and has refilled its queues."""
_LONGEST_OWN_EPOCH = 20_000


class Counts(NamedTuple):
    """Where the run stands, or how far it gets in one cycle."""

    iterations: int
    steps: int
    position: int
    updates: int
    epochs: int
    entries: int
    alive: int
    added: int
    traced: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass
class _Site:
    """What all the runs of one loop in the source have shown."""

    rates: Rates = field(default_factory=Rates)
    updates: bool = False
    cycles: int = 0
    """Those that were measured since any more code came to be watched."""
    own_paths: list[Path] = field(default_factory=list)
    has_filled_lists: bool = False
    added: deque[int] = field(default_factory=lambda: deque(maxlen=_PILE_SAMPLES))
    """The bytes that each of the latest cycles which piled something up left behind."""


@dataclass
class _Progress:
    """The same for one run of it."""

    updates: int
    counts: Counts | None = None
    values: dict[Hashable, float] = field(default_factory=dict)
    places: dict[Feed, int] = field(default_factory=dict)
    comparisons: Comparisons = field(default_factory=Comparisons)
    cycles: list[Counts] = field(default_factory=list)
    """The latest two."""
    hits: set[Comparison] = field(default_factory=set)
    jumped: int = 0
    """The cycles that were skipped just before the present one."""
    restarts: int = 0
    landings: Counter[Comparison] = field(default_factory=Counter)
    released_at: int | None = None
    random_state: object = None


@dataclass
class _Periodic:
    hits: int = 0
    quiet: int = 0
    """The latest hits that changed none of the user's counters and left no tensor behind."""
    latest: int = 0
    """The steps of the run at the latest one."""
    peak_halfway: int = 0


class Jumper:
    def __init__(
        self, tracing: Tracing, steps: Steps, budget: Budget, library: LibraryCode, feeds: Callable[[], list[Feed]]
    ) -> None:
        self._tracing, self._steps, self._budget, self._library, self._feeds = tracing, steps, budget, library, feeds
        self._sites: dict[str, _Site] = defaultdict(_Site)
        self._periodic: dict[Comparison, _Periodic] = defaultdict(_Periodic)
        self._tables = Tables()
        self._ran_through: set[str] = set()
        self.measuring: list[Loop] = []
        self.has_jumped = False
        self.steps_at_last_jump = 0
        self.on_horizon: Callable[[], None] = lambda: None
        """Is called when a loop with no end in sight has gone on for long enough."""
        self.on_endless: Callable[[], NoReturn]

    def read(self, operand: Operand, value: Any) -> None:
        for loop in self.measuring:
            loop.progress.comparisons.note(operand, value)

    def watch(self, use: Comparison, first: Any, second: Any) -> None:
        for loop in self.measuring:
            loop.progress.comparisons.note_use(use, first, second, self._tables)

    def finish(self) -> None:
        if self.has_jumped and self._steps.input_sizes.fell_behind():
            what = "The models' inputs grow with the steps, and follow something that no jump could move."
            self._tracing.guess(doubt(what, REHEARSE_ALL, key="rehearse"))

    def end(self, loop: Loop) -> None:
        if loop.index > _CYCLES_TO_LEARN and not loop.remaining:
            self._ran_through.add(loop.line)
        if loop in self.measuring:
            self.measuring.remove(loop)
            self._library.stop_listening(loop)

    def turn(self, loop: Loop, updates: int) -> None:
        """An iteration that held a step is over. `updates` counts those so far that were really run."""
        site = self._sites[loop.line]
        progress = loop.progress = loop.progress or _Progress(loop.updates_at_start)
        has_updated, progress.updates = updates != progress.updates, updates
        site.updates |= has_updated
        if not self._budget.is_spent or (site.updates and not has_updated):
            return
        if loop not in self.measuring:
            if loop.remaining <= _CYCLES_TO_LEARN:  # as for the batches of one update: it ends before any jump
                return
            self.measuring.append(loop)
        if self._library.watch_what_ran():
            site.cycles = min(site.cycles, 1)
        (self._library.listen if site.cycles < 2 else self._library.stop_listening)(loop)
        self._end_cycle(loop, site, progress, Variables(caller()))

    def _counts(self, loop: Loop) -> Counts:
        steps = self._steps
        run = steps.count, steps.position, steps.updates, steps.epochs, len(steps.timeline)
        return Counts(loop.index, *run, steps.alive, steps.added, steps.traced)

    def _end_cycle(self, loop: Loop, site: _Site, progress: _Progress, variables: Variables) -> None:
        comparisons, progress.comparisons = progress.comparisons, Comparisons()
        values: dict[Hashable, float] = {**self._read_variables(site, variables), **comparisons.values()}
        counts, places = self._counts(loop), {feed: feed.next_place for feed in self._feeds()}
        state = _random_state()
        draws, progress.random_state = state != progress.random_state, state
        before, earlier, earlier_places = progress.counts, progress.values, progress.places
        progress.counts, progress.values, progress.places = counts, values, places
        if before is None:
            return
        cycle = counts.since(before)
        progress.cycles = [*progress.cycles[-1:], cycle]
        progress.restarts += bool(cycle.epochs)
        site.added += [cycle.added] if progress.cycles[0].alive == cycle.alive > 0 and len(progress.cycles) > 1 else []
        self._note_hits(site, progress, comparisons.hits(), earlier)
        self._check_landing(site, progress, earlier)
        is_learning = site.rates.learn(earlier, values, after_jump=bool(progress.jumped))
        is_learning |= not all(site.rates.knows(key) for key in values if type(key) is Side)
        site.cycles, progress.jumped = site.cycles + 1, 0
        if is_learning or site.cycles < _CYCLES_TO_LEARN or not cycle.steps or not _is_steady(progress.cycles):
            return
        feeds = {feed: place - earlier_places[feed] for feed, place in places.items() if feed in earlier_places}
        feeds = {feed: rate for feed, rate in feeds.items() if rate > 0}
        has_restarted = cycle.epochs or places.keys() - earlier_places.keys()
        if has_restarted and sum(bool(each.epochs) for each in progress.cycles) < 2:
            return  # its loader has just started again, so this cycle does not show how fast that moves
        room = self._room(loop, site, progress, list(comparisons.turns(site.rates)), feeds, variables)
        if room >= 2 and self._may_skip_own_batches(loop, progress, feeds, draws):
            self._jump(loop, site, progress, int(room), feeds, variables)

    def _may_skip_own_batches(self, loop: Loop, progress: _Progress, feeds: dict[Feed, int], draws: bool) -> bool:
        """A script that picks its batches by index has its first epoch rehearsed, or else a doubt.

        Batches from a loader or an iterator are measured, and random ones have been drawn many times by now.
        """
        is_known = feeds or draws or any(part.drawn for part in loop.parts) or loop.line in self._ran_through
        if is_known or progress.cycles[-1].updates > 1 or not self._steps.input_sizes.has_open_tail():
            return True
        if loop.remaining <= _LONGEST_OWN_EPOCH:
            return False
        what = f"The loop at {loop.line} makes batches of many sizes, and a larger one may be skipped."
        self._tracing.guess(doubt(what, REHEARSE_ALL, line=loop.line, key="rehearse"))
        return True

    def _read_variables(self, site: _Site, variables: Variables) -> dict[Any, float]:
        if site.cycles <= _CYCLES_TO_LEARN or site.cycles % _SEARCH_EVERY < 3:
            found = variables.find()
            site.own_paths = [path for path, value in found.items() if path.is_users and type(value) is int]
            return found
        return variables.read({*site.own_paths, *(key for key in site.rates.moved if type(key) is Path)})

    def _note_hits(
        self, site: _Site, progress: _Progress, hits: set[Comparison], earlier: dict[Hashable, float]
    ) -> None:
        """A periodic test has to be landed on for as long as its hits change something that a jump would not."""
        new, progress.hits = hits - progress.hits, hits
        if not new:
            return
        # A copy of a counter, such as the step in a checkpoint, is right again after any later hit.
        counters = {each.get(path) for path, _ in self._movers(site, progress) for each in (earlier, progress.values)}
        changed = progress.cycles[-1].alive > progress.cycles[0].alive or any(
            (motion := site.rates.of(path)) and motion.after(earlier[path], 1) != progress.values[path]
            for path in site.own_paths
            if path in earlier and path in progress.values and progress.values[path] not in counters
        )
        for periodic in (self._periodic[comparison] for comparison in new):
            periodic.hits, periodic.latest = periodic.hits + 1, self._steps.count
            periodic.quiet = 0 if changed else periodic.quiet + 1

    def _check_landing(self, site: _Site, progress: _Progress, before: dict[Hashable, float]) -> None:
        """A compared number that has not come along is kept where no jump can reach it."""
        sides = (key for key in progress.values if type(key) is Side and key in before and progress.jumped > 4)
        tests = (side for side in sides if side.comparison.relation not in (Relation.TABLE, Relation.REMAINDER))
        for side in (side for side in tests if side.comparison in progress.landings and is_users(side.comparison.line)):
            if site.rates.is_behind(side, before[side], progress.values[side]):
                line = side.comparison.line
                what = f"The test at {line} reads a number that moves with the steps, and that no jump could move."
                self._tracing.guess(doubt(what, REHEARSE_ALL, line=line, key="rehearse"))

    def _room(
        self, loop: Loop, site: _Site, progress: _Progress, turns: list[Turn], feeds: dict[Feed, int], found: Variables
    ) -> float:
        """How many cycles may be skipped now."""
        cycle, steps = progress.cycles[-1], self._steps
        ends = [loop.remaining / cycle.iterations - 1]
        wraps = progress.restarts > _RESTARTS_LANDED_ON
        ends += [] if wraps else [feed.remaining / rate - 2 for feed, rate in feeds.items()]
        end = min(
            [
                *ends,
                *(
                    turn.cycles - 2
                    for turn in turns
                    if not turn.period and turn.comparison.relation is not Relation.TABLE
                ),
            ]
        )
        if math.isinf(end) and not self._goes_on(loop, progress):
            return 0
        is_cheap = not cycle.traced or not self._budget.is_overdrawn
        is_epoch = cycle.updates > 2 or (cycle.epochs and not wraps)
        is_early_epoch = is_epoch and math.isfinite(end) and loop.index < _EPOCHS_LANDED_IN
        piles_unevenly = cycle.alive > 0 and len(set(site.added)) > 1
        if (is_early_epoch or piles_unevenly) and not self._budget.is_overdrawn:
            return 0
        queue = self._longest_queue(site, found) if steps.input_sizes.records > 1 else 0
        varies = any(feed.epoch and feed.epoch.varies for feed in feeds)
        if steps.input_sizes.since_change < max(queue, _STEPS_AT_A_CHANGE * varies) and not self._budget.is_overdrawn:
            return 0
        longest = max(steps.count * (_FINE if is_cheap else _COARSE) / cycle.steps, 2)
        if math.isfinite(loop.remaining) and steps.count < 2 * loop.index * cycle.steps / cycle.iterations:
            longest = min(longest, max((loop.index + loop.remaining) / cycle.iterations / _FEWEST_LANDINGS, 2))
        limits = [
            *ends,
            longest,
            end - queue if not loop.runs_again else math.inf,  # it is to be full of the last steps' tensors
            *self._until_turns(progress, turns, math.inf if loop.runs_again and self._budget.is_overdrawn else end),
            *self._until_variables_end(site, progress, found),
        ]
        surveyed = ((feed, rate) for feed, rate in feeds.items() if isinstance(feed, SurveyedFeed) and not wraps)
        return min([*limits, *(feed.room(coarse=bool(cycle.traced)) // rate for feed, rate in surveyed)])

    def _longest_queue(self, site: _Site, variables: Variables) -> int:
        """The steps for which a bounded queue of tensors remembers their sizes, if it holds enough to matter."""
        if self._steps.piled < TRIFLE * self._tracing.recorder.most_held[0]:
            return 0
        paths = variables.read(key for key in site.rates.moved if type(key) is Path)
        bounds = (getattr(variables.value(path), "maxlen", None) or 0 for path in paths)
        lengths = (*bounds, *(pile.most for pile in self._steps.piles.values() if pile.is_ring))
        return min(max(lengths, default=0), _LONGEST_QUEUE)

    def _goes_on(self, loop: Loop, progress: _Progress) -> bool:
        """Whether a loop with no end in sight is followed further. At the horizon, it is given the chance to end."""
        if self._steps.count < HORIZON:
            return True
        if progress.released_at is None:
            progress.released_at = loop.index
            self.on_horizon()
        elif loop.index - progress.released_at > _RESTARTS_LANDED_ON * progress.cycles[-1].iterations:
            self.on_endless()
        return False

    def _until_turns(self, progress: _Progress, turns: list[Turn], end: float) -> Iterator[float]:
        """A periodic test that changes nothing is landed on at doubling steps, and once more before the `end`."""
        steps = self._steps.count
        for comparison, cycles, period in turns:
            progress.landings[comparison] += not period and 0 < cycles <= 1
            if not period and 0 < cycles <= 1 and is_users(comparison.line):
                self._steps.input_sizes.since_change = 0
            periodic = self._periodic[comparison]
            landings = periodic.hits if period else progress.landings[comparison]
            if landings < _MOST_LANDINGS // 2:
                periodic.peak_halfway = self._tracing.recorder.most_held[0]
            if comparison.relation is Relation.REMAINDER:  # most are indices, so only their first hits are landed on
                yield cycles - 2 if periodic.hits < 2 else math.inf
            elif period and periodic.quiet >= 2 and steps < 2 * periodic.latest:
                yield cycles + (end - cycles) // period * period - 2 if cycles < end < math.inf else math.inf
            elif landings < _MOST_LANDINGS or (period and steps >= 2 * periodic.latest):
                yield cycles - 2
            elif self._tracing.recorder.most_held[0] > 1.01 * periodic.peak_halfway:
                what = f"The test at {comparison.line} changes the run again and again, and its memory still grows."
                self._tracing.guess(doubt(what, REHEARSE_ALL, line=comparison.line, key="rehearse"))

    def _until_variables_end(self, site: _Site, progress: _Progress, variables: Variables) -> Iterator[float]:
        """A number that falls may be held at zero, and a queue that fills lets its oldest go."""
        for path, motion in self._movers(site, progress):
            value = progress.values[path]
            if motion.step < 0 < value:
                yield value / -motion.step - 1
            elif (most := getattr(variables.value(path), "maxlen", None)) and motion.step > 0 and value < most:
                yield (most - value) / motion.step

    def _movers(self, site: _Site, progress: _Progress) -> Iterator[tuple[Path, Any]]:
        for key in site.rates.moved:
            if type(key) is Path and key in progress.values and (motion := site.rates.of(key)) and motion != STILL:
                yield key, motion

    def _jump(
        self, loop: Loop, site: _Site, progress: _Progress, cycles: int, feeds: dict[Feed, int], variables: Variables
    ) -> None:
        cycle = progress.cycles[-1]
        drawn = [(part.drawn, cycle.iterations) for part in loop.parts if part.drawn]
        drawn += [(feed.items, rate) for feed, rate in feeds.items() if isinstance(feed, StreamFeed)]
        if not all(items.can_skip for items, _ in drawn):
            return
        for items, rate in drawn:
            cycles = self._draw(loop, items, cycles, rate, _LARGER_RECORD if cycle.traced else 1)
        if not cycles:
            return
        lengthened = False
        for path, motion in list(self._movers(site, progress)):
            lengthened |= isinstance(value := variables.value(path), list | deque) and motion.step > 0
            if motion.step >= 0 or not isinstance(value, list | deque | Tensor):
                variables.write(path, motion.after(progress.values[path], cycles), motion.step)
        # Once a list that was filled with repeats is at its cap, new tensors only seem to pile up.
        if cycle.alive > 0 and (lengthened or not site.has_filled_lists):
            site.has_filled_lists |= lengthened
            self._add_ballast(cycle.entries, cycles * max(sum(site.added) // len(site.added), cycle.added))
        loop.move(cycles * cycle.iterations)
        self._record(progress, cycles, feeds)
        progress.values.update(variables.read([key for key in progress.values if type(key) is Path]).items())
        progress.counts = self._counts(loop)._replace(**self._steps.after_skips())
        progress.places = {feed: feed.next_place for feed in progress.places}
        progress.jumped, self.has_jumped, self.steps_at_last_jump = cycles, True, self._steps.rehearsed

    def _draw(self, loop: Loop, items: Drawn, cycles: int, rate: int, step: float) -> int:
        """What the dropped batches took on the card is left out of the trace."""
        tracing = self._tracing
        events, start, was_fetching = tracing.recorder.events, len(tracing.recorder.events), tracing.fetching
        tracing.fetching = True
        try:
            cycles = items.skip(cycles, rate, step)
        finally:
            tracing.fetching = was_fetching
        dropped = {each for action, each in events[start:] if action == Action.ALLOCATE and each.freed_in is not None}
        events[start:] = [event for event in events[start:] if event[1] not in dropped]
        if items.is_too_slow and any(part.drawn is items for part in loop.parts):
            what = f"The batches of the loop at {loop.line} could not all be read in time, so a larger one may come."
            tracing.guess(doubt(what, "Raise `survey_timeout`.", line=loop.line, key="survey_timeout"))
        return cycles

    def _add_ballast(self, steps: int, size: int) -> None:
        """Stands for what the skipped steps would have added to the largest pile, and is freed with that."""
        latest = len(self._tracing.recorder.programs) - 2 * steps - 2
        own = (pile for pile in self._steps.piles.values() if pile.latest and pile.latest.request.note != BALLAST)
        pile = max(
            own, key=lambda pile: pile.bytes if pile.count > 1 and pile.latest and pile.latest.made_in > latest else 0
        )
        if size <= 0 or pile.latest is None or pile.latest.freed_in is not None:
            return
        request = Request(-(-size // _BALLAST_PIECES), note=BALLAST)
        ballast = [self._tracing.recorder.repeat(pile.latest, request) for _ in range(_BALLAST_PIECES)]
        pile.latest.followers = [*pile.latest.followers, *ballast]

    def _record(self, progress: _Progress, cycles: int, feeds: dict[Feed, int]) -> None:
        cycle, wraps = progress.cycles[-1], 0
        main = next((feed for feed in feeds if not feed.loader.secondary), None)
        skipped = Skipped(cycle.entries, cycles, 0, main, main.next_place if main else 0, feeds[main] if main else 0)
        for feed, rate in feeds.items():
            feed.next_place += cycles * rate
            if isinstance(feed, SurveyedFeed) and feed.remaining < 0:
                passes, feed.next_place = divmod(feed.next_place, int(feed.epoch.found.length))
                wraps += passes if feed is main else 0
        epochs = cycles * cycle.epochs + wraps
        self._steps.skip(skipped, cycles * cycle.steps, cycles * cycle.position, cycles * cycle.updates, epochs)
        self._tracing.guess(
            stated(
                "Steps that were skipped are taken to be like those around them. A size that is large for only a few "
                "of them, with no comparison or batch to show it, is not seen.",
                REHEARSE_ALL,
                key="rehearse",
            )
        )


def _random_state() -> object:
    with untraced():
        return random_state(None)


def _is_steady(cycles: list[Counts]) -> bool:
    """Whether the latest cycle left no more tensors than it found, or as many more as the one before it."""
    alike = len({(each.iterations, each.steps, each.updates) for each in cycles}) == 1
    return alike and (cycles[-1].alive == 0 or (len(cycles) > 1 and cycles[0].alive == cycles[1].alive > 0))

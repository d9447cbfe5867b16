"""Decides which steps of the script's loop are traced, and skips the others.

A stretch of the loop is traced until it repeats itself, and then with batches of the shapes that are not yet covered.
The pacer then passes over batches, moves `for` loops on and advances the counters, up to just before the next thing
that is new: a comparison that will turn out otherwise, or the end of a loop. It skips whole epochs in the same way.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from oomcheck.guesses import stated
from oomcheck.meta.state import Tracing
from oomcheck.script import feeds, groups, own_batches, steady_state
from oomcheck.script.feeds import Feed
from oomcheck.script.loops import Loop, Loops, Stream, loop_rates, stream_among
from oomcheck.script.timeline import (
    Clocks,
    Entry,
    Signature,
    Skipped,
    Stretch,
    TracedStep,
    balance,
    signature,
    steps_in,
    training_steps_in,
)
from oomcheck.tracing.counters import Counters, Rates, Relation, Test, period_in_cycles, rates_of

_WARM_UP = 2
"""The first updates make the optimizer's state and DDP's buckets, and get the run's own batches."""
_MOST_EXTRA_STEPS, _MOST_EXTRA_SHAPES = 48, 12
"""For each loader. The shapes that are left are rounded up to one that was traced."""
_MOST_EPOCHS_COMPARED = 4
_UNITS_WITHOUT_END = 48
"""A loop whose end cannot be told is followed for so many updates."""
_UPDATES_IN_AN_EPOCH = 3
"""An iteration of a `for` loop with so many updates is taken for an epoch."""


class Pacer:
    def __init__(
        self, tracing: Tracing, stop: Callable[[], NoReturn], *, skips_evaluation: bool, survey_seconds: float
    ) -> None:
        """`stop` ends the pass, for a loop that has no end."""
        self._tracing, self._stop, self._skips_evaluation = tracing, stop, skips_evaluation
        self._survey_seconds = survey_seconds
        self.counters, self.loops = Counters(), Loops(self._iteration_starts)
        self.timeline: list[Entry] = []
        self.position = self.updates = 0
        self.endless = False
        self.regimes: dict[Signature, int] = {}
        self.training: Stretch | None = None
        self._evaluation: Stretch | None = None
        self._unit_start = 0
        self._asked: dict[Feed, set[int]] = {}
        self._due: dict[Skipped, tuple[Rates, dict[Loop, int]]] = {}
        """Skips that wait for the batches which were fetched ahead."""
        self._rare: list[tuple[Test, TracedStep, int]] = []
        self._tries: dict[Test, int] = {}
        self._epochs: list[tuple[Clocks, int]] = []
        """At the end of each: the clocks, and where in the timeline it began."""
        self._epoch_start: int | None = None
        self._skipped_epochs: Skipped | None = None

    @property
    def is_steady(self) -> bool:
        return bool(self.regimes) and self.updates > _WARM_UP

    def step_starts(self, step: TracedStep) -> None:
        """The step before it has been finished."""
        before = next((entry for entry in reversed(self.timeline) if isinstance(entry, TracedStep)), None)
        if before:
            self.position += before.backward
            self.updates += before.backward and bool(before.updates)
            self._assign(before)
        trains = (
            step.with_gradients if step.feed is None or step.feed.loader.trains is None else step.feed.loader.trains
        )
        ends_unit = trains and self.training is not None and step.phase == 0
        if ends_unit:
            self._end_unit(step)
        if before and not before.backward and not trains and before.feed is step.feed and self._evaluation:
            self._tick(self._evaluation, [before])
        if step.fed and step.fed.skip:
            self._carry_out(step.fed.skip)
        if trains and self._epoch_start is None:
            if self._skipped_epochs:
                self._record(self._skipped_epochs)
            self._skipped_epochs, self._epoch_start = None, len(self.timeline)
        if ends_unit:
            self._unit_start = len(self.timeline)
        step.position = self.position
        self.timeline.append(step)

    def finish(self) -> None:
        if self._skipped_epochs:
            self._record(self._skipped_epochs)
        if (last := steps_in(self.timeline)[-1:]) and last[0].stretch is None:
            self.position += last[0].backward
            self._assign(last[0])

    def epoch_starts(self, feed: Feed) -> None:
        if (
            self.training
            and self.training.feed
            and self.training.feed.source.dataset is feed.source.dataset
            and feed.loader.trains is not False
        ):
            self._epoch_ends()
        feed.probing = self._may_probe(feed)

    def _may_probe(self, feed: Feed) -> bool:
        return not feeds.all_alike(feed.epoch) and (feed.loader.trains is False or self.updates >= _WARM_UP)

    def _assign(self, step: TracedStep) -> None:
        """Puts a finished step in its stretch, which may be a new one."""
        if step.backward:
            if self.training is None or (step.feed is not None and step.feed is not self.training.feed):
                self.training, self._unit_start = Stretch(step.feed, training=True), self.timeline.index(step)
            self._evaluation, step.stretch = None, self.training
            self._epoch_start = (
                self._unit_start if self._epoch_start is None and not self._epochs else self._epoch_start
            )
        else:
            if self._evaluation is None or step.feed is not self._evaluation.feed:
                self._evaluation = Stretch(step.feed, training=False)
            step.stretch = self._evaluation
        if step.feed and step.stretch.template is None:
            step.feed.probing = self._may_probe(step.feed)

    def _end_unit(self, starting: TracedStep) -> None:
        stretch, unit = self.training, self.timeline[self._unit_start :]
        assert stretch
        if not any(step.backward for step in steps_in(unit)):
            return
        self._weigh_rare_steps(stretch, unit)
        if starting.feed is None or starting.feed is stretch.feed:
            self._tick(stretch, unit)

    def _weigh_rare_steps(self, stretch: Stretch, unit: list[Entry]) -> None:
        """A periodic branch counts as traced once it has run in a steady loop and left nothing new behind."""
        for test, step, start in self._rare:
            leaking, _ = balance(steps_in(self.timeline[start:]))
            self._tries[test] = self._tries.get(test, 0) + 1
            settled = not +leaking or (
                stretch.template is not None and leaking.keys() <= stretch.template.leaking.keys()
            )
            if settled or self._tries[test] > 1:
                test.visits += 1
                cycles = period_in_cycles(test, stretch.rates[0]) if stretch.template and settled else None
                step.every = cycles * training_steps_in(stretch.template.entries) if cycles and stretch.template else 0
        self._rare = []
        if stretch.template is None:
            return
        usual = {test for step in steps_in(stretch.template.entries) for test in step.hits}
        trained = None
        for step in steps_in(unit):
            trained = step if step.backward else trained  # an evaluation comes again with the step that it follows
            for test in step.hits - usual:
                if trained and test.counters[0] in stretch.rates[0]:
                    trained.special = True
                    self._rare += [(test, trained, self._unit_start)] * (not test.visits)

    def _clocks(self) -> Clocks:
        return Clocks(self.counters.snapshot(), self.loops.snapshot())

    def _tick(self, stretch: Stretch, unit: list[Entry]) -> None:
        stretch.units.append(unit)
        stretch.snapshots.append(self._clocks())
        if stretch.template and self._passed_a_bound(stretch):
            return
        if stretch.template is None and not self._settle(stretch):
            return
        self._learn_rates(stretch)
        feed = stretch.feed
        if (
            self._rare
            or self._due
            or any(step.special for step in steps_in(unit))
            or (feed and self._covers(stretch, feed))
        ):
            return
        if stretch.training or self._skips_evaluation:
            self._skip(stretch)

    def _learn_rates(self, stretch: Stretch) -> None:
        """From the latest two cycles, if no skip lies in them. A counter that is seldom read keeps the rate it had."""
        recent = stretch.snapshots[:: -stretch.units_in_cycle][:3][::-1]
        if len(recent) == 3 or (len(recent) == 2 and not any(stretch.rates)):
            stretch.rates = rates_of([each.counters for each in recent]), loop_rates([each.loops for each in recent])

    def _settle(self, stretch: Stretch) -> bool:
        if len(stretch.snapshots) < 2 or (stretch.training and self.updates <= _WARM_UP):
            return False
        stream = None if stretch.feed else stream_among(loop_rates([each.loops for each in stretch.snapshots[-2:]]))
        follows_items = stream is not None and len(stream.sizes) > 1
        if follows_items and (heaviest := steady_state.despite_sizes(stretch)):
            stretch.template = heaviest
            self._tracing.guess(stated(own_batches.ROUNDED_UP))
        elif found := steady_state.find_template(stretch, self.regimes):
            stretch.template, stretch.units_in_cycle = found
            if stretch.feed is None and not follows_items and steady_state.sizes_wander(stretch):
                self._tracing.guess(own_batches.UNSURVEYED)
        elif len(stretch.units) > steady_state.PATIENCE + 4:
            stretch.template = steady_state.heaviest_unit(stretch)
            self._tracing.guess(own_batches.UNSURVEYED)
        else:
            return False
        template = stretch.template
        # One cycle that matches a known one is taken for steady, which must not happen where sizes grow.
        known = signature(steps_in(template.entries)) + (("grows", 1),) * bool(template.slopes)
        stretch.regime = self.regimes.setdefault(known, len(self.regimes))
        for test in (test for step in steps_in(template.entries) for test in step.hits):
            period = period_in_cycles(
                test, rates_of([each.counters for each in stretch.snapshots[:: -stretch.units_in_cycle][:2][::-1]])
            )
            test.visits += period is not None
        if stretch.feed:
            stretch.feed.probing = False
        return True

    def _passed_a_bound(self, stretch: Stretch) -> bool:
        """After a branch such as `step > 1000` has turned, the loop has to show its steady state anew."""
        crossed = (
            self.counters.crossed(stretch.rates[0], stretch.snapshots[-2].counters)
            if len(stretch.snapshots) > 1
            else []
        )
        if not crossed:
            return False
        for test in crossed:
            test.visits += 1
        scopes = {test.comparison.scope for test in crossed}
        for test in self.counters.tests.values():  # `step % 100 == 0 and step > 1000`
            if test.comparison.relation is Relation.PERIOD and test.comparison.scope in scopes:
                test.visits = 0
        for step in (step for unit in stretch.units[-2:] for step in steps_in(unit)):
            step.special = step.special or step not in stretch.template.entries  # type: ignore[union-attr]
        fresh = Stretch(stretch.feed, stretch.training, snapshots=stretch.snapshots[-1:])
        self.training, self._evaluation = (fresh, self._evaluation) if stretch.training else (self.training, fresh)
        if stretch.feed:
            stretch.feed.probing = self._may_probe(stretch.feed)
        return True

    def _covers(self, stretch: Stretch, feed: Feed) -> bool:
        """Has batches of a shape that no trace covers fed for one cycle. False once there is no more of that to do."""
        assert stretch.template
        asked, batches_in_cycle = self._asked.setdefault(feed, set()), stretch.template.batches
        if feed.remaining <= 1 or feed.loader.secondary:
            return False
        if (
            feed.wanted
            or any(fed.wanted for fed in feed.waiting)
            or any(step.fed and step.fed.wanted for step in steps_in(stretch.units[-1]))
        ):
            return True
        spent = feed.loader.extra_steps
        if spent and (spent + batches_in_cycle > _MOST_EXTRA_STEPS or spent >= _MOST_EXTRA_SHAPES * batches_in_cycle):
            return False
        own = steps_in(stretch.template.entries)
        for group in groups.group_steps(steps_in(self.timeline)):
            if any(step in own and step.feed is feed for step in group):
                row = groups.next_wanted(feed, group, self._tracing.algebra, asked)
                if row is not None:
                    asked.add(row)
                    feed.wanted.extend([row] * batches_in_cycle)
                    feed.loader.extra_steps += batches_in_cycle
                    return True
        return False

    def _skip(self, stretch: Stretch) -> None:
        template, feed = stretch.template, stretch.feed
        assert template
        counters, loops = stretch.rates
        loops = {loop: rate for loop, rate in loops.items() if loop in self.loops.active}
        stream = None if feed else stream_among(loops)
        items_in_cycle = loops[stream] if stream else 0
        if stream and (stream.ahead or stream.ended):
            return
        loops = {
            loop: rate
            for loop, rate in loops.items()
            if not isinstance(loop, Stream) and (stream is None or loop.within is None)
        }
        # The batches that were fetched ahead run before the skip, and one more cycle leads up to whatever is next.
        ahead = math.ceil((len(feed.waiting) + 1) / template.batches) if feed and template.batches else 0
        limits = [self.counters.cycles_until_change(counters) - ahead - 2]
        limits += [loop.remaining / rate - ahead - 1 for loop, rate in loops.items()]
        limits += [(feed.remaining - 1) / template.batches] if feed and template.batches else []
        if stream and min(limits) >= 2:
            before, most = self.counters.snapshot(), min(limits) - 1
            times = own_batches.pass_over(self._tracing, stream, most, items_in_cycle, self._survey_seconds)
            now = self.counters.snapshot()
            still = {counter: rate for counter, rate in counters.items() if now[counter] == before[counter]}
            if times:  # the generator's own counters have really moved
                self._due[skip := replace(template, times=times)] = still, loops
                self._carry_out(skip)
            return
        if math.isinf(min(limits)):
            if stretch.training and (feed is not None or len(stretch.units) >= _UNITS_WITHOUT_END):
                self._end_without_end(template)
            return
        if (times := int(min(limits))) < 2:
            return
        skip = replace(template, times=times, first_batch=feed.next_place if feed else 0)
        self._due[skip] = counters, loops
        if feed and template.batches:
            feed.pass_over(times * template.batches, skip)
        else:
            self._carry_out(skip)

    def _carry_out(self, skip: Skipped) -> None:
        counters, loops = self._due.pop(skip)
        self._advance(counters, loops, skip.times)
        first = steps_in(skip.entries)[0]
        if first.backward:  # with batches fetched ahead, the skip may start in the middle of a cycle
            turn = (self.position - first.position) % training_steps_in(skip.entries)
            start = [at for at, entry in enumerate(skip.entries) if isinstance(entry, TracedStep) and entry.backward][
                turn
            ]
            skip.entries = [*skip.entries[start:], *skip.entries[:start]]
        self._record(skip)
        if first.stretch:
            first.stretch.snapshots.clear()

    def _advance(self, counters: Rates, loops: dict[Loop, int], cycles: int) -> None:
        self.counters.advance(counters, cycles)
        for loop, rate in loops.items():
            loop.index += rate * cycles

    def _record(self, skip: Skipped) -> None:
        self.timeline.append(skip)
        self.position += training_steps_in([skip])

    def _end_without_end(self, repeated: Skipped) -> NoReturn:
        self.endless = True
        self._skipped_epochs = replace(repeated, times=0)
        self._stop()

    def _iteration_starts(self, loop: Loop) -> None:
        """An iteration of one of the script's `for` loops is over, or its first is about to begin."""
        feed = self.training.feed if self.training else None
        whole_loader = feed is not None and feed.ended and loop.feed_at_start is not feed
        if loop.index and (self.updates - loop.updates_at_start >= _UPDATES_IN_AN_EPOCH or whole_loader):
            self._epoch_ends()
        loop.updates_at_start, loop.feed_at_start = self.updates, feed

    def _epoch_ends(self) -> None:
        if self._epoch_start is None:
            return
        self._epochs.append((self._clocks(), self._epoch_start))
        entries, self._epoch_start = self.timeline[self._epoch_start :], None
        if len(self._epochs) < 2 or self._due:
            return
        clocks = [each for each, _ in self._epochs[-2:]]
        counters, loops = rates_of([each.counters for each in clocks]), loop_rates([each.loops for each in clocks])
        for test in {test for step in steps_in(entries) for test in step.hits} | self.counters.hits:
            test.visits += test.counters[0] in counters and self.is_steady
        skip = _epoch_template(entries)
        changed = bool(self.counters.crossed(counters, clocks[0].counters))
        if (changed or skip.leak > 2**20) and len(self._epochs) < _MOST_EPOCHS_COMPARED:
            return
        if any(isinstance(loop, Stream) and isinstance(loop.items, list | tuple) for loop in loops):
            return  # each item may set its epoch up differently
        # The last epoch is traced too, since sizes may follow the epoch's number with no branch that tests it.
        limit = min(
            [
                self.counters.cycles_until_change(counters) - 1,
                *(loop.remaining / rate - 1 for loop, rate in loops.items()),
            ]
        )
        if math.isinf(limit):
            if len(self._epochs) > _MOST_EPOCHS_COMPARED:
                self._end_without_end(skip)
        elif limit >= 2:
            self._advance(counters, loops, int(limit))
            self._skipped_epochs = replace(skip, times=int(limit))
            self._epochs[-1] = self._clocks(), self._epochs[-1][1]


def _epoch_template(entries: list[Entry]) -> Skipped:
    leaking, leak = balance(steps_in(entries))
    inner = sum(
        entry.leak * entry.times for entry in entries if isinstance(entry, Skipped) and entry.leaking & +leaking
    )
    return Skipped(entries, 0, leak=max(leak, 0) + inner if +leaking else 0, leaking=+leaking, whole_epochs=True)

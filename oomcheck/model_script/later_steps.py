"""Skips ahead to the updates at which a counter makes the job do something new, and schedules them."""

import math
from collections import Counter
from collections.abc import Iterator
from time import monotonic

import numpy as np

from oomcheck.errors import TraceError
from oomcheck.forks import CAN_FORK, in_fork
from oomcheck.guesses import doubt, stated
from oomcheck.model_script import carried
from oomcheck.model_script.steady_state import MOST_EVENTS, SteadyState
from oomcheck.model_script.updates import Update, Updates
from oomcheck.trace.schedule import HORIZON, Step, When
from oomcheck.tracing import growth
from oomcheck.tracing.counters import Relation, Test, period_in_cycles

_MOST_SKIPS, _MOST_LEAKY = 96, 512
_SECONDS_FOR_A_LOOK = 60
_SPARSE_RATIO = 128
"""Between the times at which a large model is looked at."""
_DONE = 1000
"""The visits of a comparison that needs no more."""


class LaterSteps:
    def __init__(self, updates: Updates, steady: SteadyState) -> None:
        self._updates, self._steady, self._tracing = updates, steady, updates.tracing
        self._judged = self._stage = 0
        self._hits: Counter[Test] = Counter()
        self._bounds: dict[Test, int] = {}
        """How many bounds each comparison had at first. If it passes more, a bound moves or a counter restarts."""
        self._crossings: dict[Test, list[int]] = {}
        self._coincided: set[tuple[int, frozenset[Test]]] = set()
        self._attributes: dict[carried.Place, float] = {}
        self._ahead = 0
        """By how many updates the attributes are ahead of the time."""
        self._far_bytes: int | None = None
        """The most that an update up to the horizon allocates, if that is more than the first ones did."""
        self.leaky: list[int] = []
        self.scaled = False
        """Whether the schedule depends on the number of batches in an update."""

    def follow(self) -> None:
        updates = self._updates
        if not updates.moves:
            return
        if len(updates.snapshots) < 3:
            self._steady.settle(1)
        if updates.wandering:  # it takes three updates to tell, so no comparison has branched on them yet
            self._steady.settle(1)
        self._measure_attributes()
        self._look_far()
        for _ in range(_MOST_SKIPS):
            self._judge()
            if (target := min(self._targets(), default=HORIZON)) >= HORIZON:
                return
            self._go_to(target)
        self._tracing.guess(
            doubt(
                f"The job changes what it does over {_MOST_SKIPS} times, and the rest were not traced.",
                "Check its later stages as jobs of their own.",
            )
        )

    def _measure_attributes(self) -> None:
        """A trend already follows sizes that rise, and would count a rise through an attribute again."""
        self._attributes = {} if self._steady.trend else self._updates.carried.counters

    def _advance_attributes(self, updates: int) -> None:
        accumulation = self._updates.job.training.gradient_accumulation
        # Three batches stand for an update, and the attribute may count batches.
        self._updates.carried.advance(self._attributes, updates * (1 if self._updates.whole else -(-accumulation // 3)))

    def _total_bytes(self) -> int:
        return growth.total_bytes(self._tracing.recorder, self._updates.done[-1].programs)

    def _look_far(self) -> None:
        """Sizes may follow a counter with no comparison, as in `min(8 + step // 100, 64)`. A fork looks ahead."""
        updates = self._updates

        def most_until_horizon() -> int:
            updates.held = {counter: counter.value for counter in updates.rates}
            events = sum(len(self._tracing.recorder.programs[index]) for index in updates.done[-1].programs)
            ratio = 2 if events * HORIZON.bit_length() < MOST_EVENTS else _SPARSE_RATIO
            time, most = updates.time, 0
            while time < HORIZON:
                self._advance_attributes(time * (ratio - 1))
                updates.run()
                time, most = time * ratio, max(most, self._total_bytes())
            return most

        if self._attributes and CAN_FORK:
            deadline = monotonic() + _SECONDS_FOR_A_LOOK
            try:
                far = in_fork(most_until_horizon, lambda: deadline - monotonic())
            except TraceError as error:
                self._doubt_far_steps(error)
                return
            if far > self._total_bytes():
                self._far_bytes, self.scaled = far, True
                self._tracing.guess(
                    stated(
                        "Sizes follow a counter of steps, so each stretch of the run has those of a step twice as late."
                    )
                )

    def _doubt_far_steps(self, error: TraceError) -> None:
        self._tracing.guess(
            doubt(
                f"The job counts its steps, and a later step could not be traced ({error.reason.rstrip('.')}).",
                "Check its later stages as jobs of their own.",
            )
        )

    def _targets(self) -> Iterator[int]:
        """The times of the updates that are still to be seen."""
        updates, time = self._updates, self._updates.time
        for cycles, test in updates.counters.coming(updates.rates):
            # A pile's own length cannot be moved on while the sizes that are made from it stay behind.
            if not (
                (self._steady.trend or self._steady.piles_up)
                and any("len(" in operand.name for operand in test.comparison.operands)
            ):
                yield max(time - 1 + math.ceil(cycles), time)
        yield from (time + count for count, _ in updates.carried.filling)
        if self._far_bytes is not None and self._total_bytes() < self._far_bytes:
            yield time + self._ahead
        yield from self._coincidence()

    def _periodic(self) -> dict[Test, int]:
        periods = {test: period_in_cycles(test, self._updates.rates) or 1 for test in self._hits}
        return {test: period for test, period in periods.items() if period > 1}

    def _coincidence(self) -> Iterator[int]:
        """The next update that all the periodic comparisons hit at once."""
        periods, done = self._periodic(), self._updates.done
        if len(periods) > 1 and (self._stage, frozenset(periods)) not in self._coincided:
            times = np.arange(self._updates.time, HORIZON)
            for test, period in periods.items():
                times = times[(times - next(each.time for each in reversed(done) if test in each.hits)) % period == 0]
            yield from times[:1].tolist()

    def _go_to(self, target: int) -> None:
        updates = self._updates
        skipped, filling = max(target - 1 - updates.time, 0), updates.carried.filling
        for queue in (queue for count, queue in filling if updates.time + count <= target):
            carried.fill(queue)
        lead = max(min(target, HORIZON - target) - self._ahead, 0) if self._far_bytes is not None else 0
        self._ahead += lead
        if skipped + lead:
            self._advance_attributes(skipped + lead)
        updates.skip(skipped)
        while updates.time <= target + 1:
            updates.run()
        self._steady.settle(1)
        self._measure_attributes()

    def _judge(self) -> None:
        """Takes note of what the latest updates have shown, and of which of them will come again."""
        done = self._updates.done
        for index in range(self._judged, len(done) - 1):
            update = done[index]
            for test in update.crossed:
                self._judge_crossing(test, index)
            update.stage, periods = self._stage, self._updates.periods(update)
            self._hits.update(periods.keys())
            for test in update.hits:
                test.visits = _DONE * (test not in periods or self._hits[test] > 1)
            if (
                len(periods) > 1
                and periods.keys() == self._periodic().keys()
                and min(self._hits[t] for t in periods) > 1
            ):
                self._coincided.add((self._stage, frozenset(periods)))
            # The first hit may set something up for good, such as an optimizer's state, so the second is repeated.
            if periods and min(self._hits[test] for test in periods) > 1:
                second = [period for test, period in periods.items() if self._hits[test] == 2]
                self._repeat(done[index : index + 2], max(second) if second else math.lcm(*periods.values()))
        self._judged, done[-1].stage = len(done) - 1, self._stage

    def _judge_crossing(self, test: Test, index: int) -> None:
        done = self._updates.done
        bounds = self._bounds.setdefault(test, len(list(test.bounds(self._updates.rates))))
        times = self._crossings.setdefault(test, [])
        times.append(done[index].time)
        if len(times) <= bounds:
            self._stage += 1
            self._hits = Counter(dict.fromkeys(self._hits, 0))
            for other in self._updates.counters.tests.values():
                other.visits *= other.comparison.relation is not Relation.PERIOD
        else:
            test.visits = _DONE
            if times[-1] - times[-2] > 3:
                self._repeat(done[index - 1 : index + 2], times[-1] - times[-2])

    def _repeat(self, episode: list[Update], every: int) -> None:
        updates = self._updates
        if self._steady.piles_up:  # what these free would not be there
            return
        for update in episode:
            update.every = every if update is episode[0] else update.every or every
        usual = sum(updates.net_bytes(updates.done[-1]).values())
        if sum(updates.net_bytes(episode[0], episode[-1]).values()) > usual * len(episode) and not self.leaky:
            times = range(episode[0].time, HORIZON, every)[:_MOST_LEAKY]
            self.leaky = [time + offset for time in times for offset in range(len(episode) - 1)]
            self._tracing.guess(
                stated(f"One update in {every:,} leaves memory behind, and is followed up to update {times[-1]:,}.")
            )


def schedule_of(done: list[Update]) -> list[Step]:
    """Each update stands for those after it. Rare ones come again until the next bound is passed."""
    kept, schedule = [update for update in done if not update.dropped], []
    for stage in sorted({update.stage for update in kept}):
        own = [update for update in kept if update.stage == stage]
        schedule += [step for update in own for step in update.scheduled(When(update.time))]
        for update in sorted((update for update in own if update.every), key=lambda update: update.every):
            schedule += update.scheduled(When(update.time, update.every))
    return schedule

"""Runs updates until one leaves what it found, and follows memory that grows to its cap or for as long as is cheap."""

from oomcheck.guesses import doubt, stated
from oomcheck.meta.symbolic.sizes import hint, smaller
from oomcheck.model_script.updates import SMALLEST_GROWTH, Update, Updates
from oomcheck.trace.symbols import GROWN
from oomcheck.tracing import growth
from oomcheck.tracing.dispatch.state import Dispatch

_SPARE_UPDATES = 2
MOST_UPDATES, MOST_EVENTS = 300, 30_000
"""How far growth is followed. The events bound the time that it takes for a large model."""
_EVENTS_AN_ITEM = 6
_LARGEST_GROWTH = 2**44


class SteadyState:
    def __init__(self, updates: Updates) -> None:
        self._updates, self._recorder = updates, updates.tracing.recorder
        self.followed = False
        self.trend: growth.Trend | None = None
        self._base: Update | None = None
        """The update that stands for those after it while memory grows."""
        self._leaks: list[growth.Leak] = []
        self._kinds: set[str] = set()
        """Those that grow."""
        self._emptied_after = 0
        """For a pile that the job empties from time to time, the updates that it takes to build up."""
        self.ends: int | None = None
        """The update at which the growth was seen to stop."""
        self.cap: int | None = None
        """The one at which a slice will stop it."""

    def settle(self, least: int) -> None:
        updates = self._updates
        for count in range(least + _SPARE_UPDATES):
            if count >= least and self._is_steady():
                break
            updates.run()
        self._to_usual_update()
        if self._base is None and not self._emptied_after and self._grows():
            self._follow()
        elif self._base and self.ends is None and self.cap is None:
            later = [each for each in updates.done[updates.done.index(self._base) + 1 :] if not each.dropped]
            if self._is_steady() or self._emptied(later):
                self.ends = next((each.time for each in later if self._added_by(each) <= 0), None)

    def _to_usual_update(self) -> None:
        """The last update will stand for those that are skipped, so neither it nor the one before may be a rare one."""
        for _ in range(2 * _SPARE_UPDATES):
            if any(map(self._updates.periods, self._updates.done[-2:])):
                self._updates.run()

    def _is_steady(self) -> bool:
        updates = self._updates
        before, last = updates.done[-2:]
        if any(map(updates.periods, (before, last))):
            return not updates.net_bytes(before, last)
        return not updates.net_bytes(last) and not self._drifts()

    def _drifts(self) -> bool:
        before, last = (update.programs for update in self._updates.done[-2:])
        totals = [growth.total_bytes(self._recorder, each, growth.MODEL_PHASES) for each in (before, last)]
        return totals[0] != totals[1] and growth.drifts(self._recorder, before, last)

    def _grows(self) -> bool:
        """Sizes that follow a counter in an attribute are left to `later_steps`, which can move it."""
        if self._is_steady():
            return False
        updates = self._updates
        return sum(updates.net_bytes(updates.done[-1]).values()) > 0 or (
            self._drifts() and not updates.carried.counters
        )

    def _emptied(self, updates: list[Update]) -> bool:
        """Whether one of these frees much of what had piled up."""
        return any(self._added_by(update) < 0 for update in updates)

    def _added_by(self, update: Update) -> int:
        return sum(size for kind, size in self._updates.net_bytes(update).items() if kind in self._kinds)

    def _follow(self) -> None:
        updates, events = self._updates, 0
        first = len(updates.done) - 3
        self._kinds = {kind for kind, size in updates.net_bytes(updates.done[-1]).items() if size > 0}
        found = growth.leaks(self._recorder, updates.done[-1].programs)
        leaks = [leak.size for leak in found]
        self.followed = not leaks or type(sum(leaks)) is not int or sum(leaks) > SMALLEST_GROWTH
        # An operator on the whole of a list, as `torch.stack` is, takes longer with each item.
        joins = self._drifts() and not all(leak.remade for leak in found)
        for count in range(MOST_UPDATES * self.followed):
            programs = updates.run().programs
            events += sum(len(self._recorder.programs[index]) for index in programs) + joins * count * _EVENTS_AN_ITEM
            if self._is_steady():
                self._to_usual_update()
                return
            if self._emptied(updates.done[-1:]):
                self._emptied_after = updates.done[-1].time - updates.done[first].time + 1
                return
            if events > MOST_EVENTS or growth.total_bytes(self._recorder, programs) > _LARGEST_GROWTH:
                break
        if self.followed:
            self._look_for_a_cap()
        self._to_usual_update()
        self._extrapolate(updates.done[first:])

    def _look_for_a_cap(self) -> None:
        """A slice that caps the growth shows long before the cap is met. It must account for all that grows."""
        updates, dispatch = self._updates, self._updates.tracing.part(Dispatch)
        slices = []
        for _ in range(2):
            dispatch.slices = {}
            slices.append(dispatch.slices)
            updates.run()
        dispatch.slices = None
        leaks = growth.leaks(self._recorder, updates.done[-1].programs)
        remade = {leak.line for leak in leaks if leak.remade}
        if leaks and len(slices[1]) >= len(remade) > 0 and all(leak.remade for leak in leaks):
            count = growth.updates_until_capped(*slices)
            self.cap = count and updates.time + count

    def _extrapolate(self, followed: list[Update]) -> None:
        """The first of the last updates that do the same things stands for the rest."""
        last, start = growth.kinds(self._recorder, followed[-1].programs), len(followed) - 1
        while start and growth.kinds(self._recorder, followed[start - 1].programs) == last:
            start -= 1
        alike = followed[start:]
        self._base = alike[0]
        self._leaks = growth.leaks(self._recorder, followed[-1].programs)
        for update in alike[1:]:
            update.dropped = True
        if step := (len(alike) - 1) // 2:
            self.trend = growth.Trend(self._recorder, [alike[at * step].programs for at in range(3)], step) or None
        elif self._drifts():
            self._updates.tracing.guess(
                doubt(
                    "Tensors get larger from step to step, at a rate that was not found.",
                    "Give them their final size from the first step, and check that job.",
                )
            )

    def finish(self) -> None:
        """A pile that is emptied from time to time is left at its height, where any batch may meet it."""
        updates = self._updates
        for _ in range(self._emptied_after):
            if self._emptied([updates.run()]):
                updates.done[-1].dropped = True
                break
        if self._emptied_after or self.ends is not None:
            growth.level_off(self._recorder, next(each for each in reversed(updates.done) if not each.dropped).programs)

    @property
    def piles_up(self) -> bool:
        """Whether memory grew to a height from which the job may empty it."""
        return bool(self._emptied_after) or self.ends is not None

    @property
    def leaks(self) -> list[growth.Leak]:
        return [leak for leak in self._leaks if hint(leak.size) > 0]

    def carry_on(self, evaluations: list[range]) -> int | None:
        """Writes the sizes that rise in terms of a symbol, and gives the time from which it counts."""
        updates, base = self._updates, self._base
        if base and self.followed and not (self.ends or self.cap):
            count = sum(update.dropped for update in updates.done) + base.time + 1
            updates.tracing.guess(stated(f"Memory still grew after {count:,} updates, and is taken to have no cap."))
        if base is None or self.trend is None:
            return None
        later = updates.done[updates.done.index(base) :]
        ran_after = {
            update.programs: count
            for count, update in enumerate(later)
            if not update.dropped and (self.ends is None or not count)
        }
        ran_after |= dict.fromkeys(evaluations if self.ends is None else (), len(later))
        grown = updates.tracing.algebra.symbol(GROWN, 0).value
        self.trend.carry_on(ran_after, smaller(grown, self.cap - base.time) if self.cap else grown)
        return base.time

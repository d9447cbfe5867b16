"""Does in one go what the skipped cycles would have done to the script's variables and piles."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from oomcheck.integrations.pytorch import keeping_rates
from oomcheck.meta.ledger import Request
from oomcheck.meta.recorder import RecordedAllocation, Recorder
from oomcheck.run.jumps.cycles import LoopHistory, Progress, movers, piles_fed_by, slow_movers
from oomcheck.run.jumps.periods import Emptying
from oomcheck.run.steps import BALLAST, FEWEST_LEAKED, Pile
from oomcheck.tracing.variables.measures import is_array
from oomcheck.tracing.variables.paths import Path, Variables

_BALLAST_PIECES = 8


class Carry(NamedTuple):
    recorder: Recorder
    piles: Mapping[str, Pile]
    site: LoopHistory
    progress: Progress
    cycles: int
    emptying: Emptying | None

    @property
    def _kept_cycles(self) -> int:
        """How many cycles' worth is left in the lists that a periodic test empties."""
        return self.emptying.gained(self.cycles) if self.emptying else self.cycles

    def write(self, variables: Variables, after_drawing: Mapping[Path, float]) -> bool:
        """Moves the variables, and says whether a container that grows in each cycle or at a pace is among them."""
        site, progress, values, lengthened = self.site, self.progress, self.progress.values, False
        targets = {
            path: (values[path] + progress.stairs.gain(stair, self.cycles), stair.rise)
            for path, stair in slow_movers(site, progress)
        }
        for path, motion in movers(site, progress):
            is_container = isinstance(value := variables.value(path), list | deque | dict | tuple)
            lengthened |= is_container and motion.step > 0
            if is_array(value) and not site.rates.goes_one_way(path):  # a batch, which has grown evenly by chance
                continue
            if not (is_container or isinstance(value, Tensor)):
                targets[path] = site.rates.carried(path, values[path], motion, self.cycles), motion.step
            elif motion.step >= 0 or (is_container and path.is_users):
                moved = self._kept_cycles if self.emptying and path in self.emptying.lists else self.cycles
                targets[path] = motion.after(values[path], moved), motion.step
        for path, pace in site.paces.of_growing().items():
            targets[path], lengthened = (values[path] + pace * self.cycles, pace), True
        with keeping_rates(map(variables.owner, targets)):
            for path, (target, rate) in targets.items():
                # An iterator's own count has moved as it was drawn on, and is ahead if an item now waits.
                now = after_drawing.get(path, values[path])
                is_behind = now == values[path] or (target - now) * rate >= 0
                if is_behind and target != now and variables.value(path) is not None:
                    variables.write(path, target, rate)
        return lengthened

    def add_ballast(self, variables: Variables, *, lengthened: bool) -> list[RecordedAllocation]:
        """Allocates what each pile would have gained. Gives that ballast if each cycle would have added the same."""
        site, cycle = self.site, self.progress.cycles[-1]
        self._add_to_slow_piles(variables)
        # Once a list that was filled with repeats is at its cap, new tensors only seem to pile up.
        if cycle.alive <= 0 or (site.has_filled_lists and not lengthened):
            return []
        site.has_filled_lists |= lengthened
        ballast = self._add_to_steady_piles()
        is_even = self._kept_cycles == self.cycles and set(site.added) == {cycle.added} and cycle.piles_up
        return ballast if is_even else []

    def _add_to_steady_piles(self) -> list[RecordedAllocation]:
        """Adds ballast to the piles that grow in each cycle, and gives it.

        Where many grow, as in a graph that is kept, those that gain the most stand for all.
        """
        added, progress = self.site.added, self.progress
        rate = max(sum(added) // len(added), progress.cycles[-1].added)
        lasts = {name: last for name in progress.gains if (last := self._last_of(name))}
        gains = +Counter({name: progress.gains[name] for name in lasts})
        growing, ballast = dict(gains.most_common(_BALLAST_PIECES)), []
        for name, gain in growing.items():
            share = gain / sum(growing.values())
            cycles = self._kept_cycles if self.emptying and name in self.emptying.piles else self.cycles
            ballast += self._ballast(lasts[name], rate * share * cycles, math.ceil(_BALLAST_PIECES * share))
        return ballast

    def _add_to_slow_piles(self, variables: Variables) -> None:
        """Adds ballast to the piles that grow on a beat or at a pace. Landings can feign a beat, so the pace wins."""
        stairs = self.progress.stairs
        counts = {name: stairs.gain(stair, self.cycles) for name, stair in stairs.learned.items() if type(name) is str}
        for name, count in (counts | self._paced_gains(variables)).items():
            if count > 0 and (last := self._last_of(name)):
                pile = self.piles[name]
                self._ballast(last, count * pile.bytes / pile.count, min(math.ceil(count), _BALLAST_PIECES))

    def _paced_gains(self, variables: Variables) -> dict[str, float]:
        """The tensors that the lists with a pace would have added to each pile, unless it grows in each cycle."""
        progress, counts = self.progress, defaultdict[str, float](float)
        for path, pace in self.site.paces.of_growing().items():
            for name in piles_fed_by(variables.value(path)):
                counts[name] += pace * self.cycles
        steady = {name for name, gain in progress.gains.items() if gain > 0 and progress.cycles[-1].alive > 0}
        piling = (name for name in counts if name in self.piles and self.piles[name].count >= FEWEST_LEAKED)
        return {name: counts[name] for name in piling if name not in steady}

    def _last_of(self, name: str) -> RecordedAllocation | None:
        """The latest tensor of a pile, if it is still alive."""
        last = self.piles[name].latest
        return last if last and last.freed_in is None else None

    def _ballast(self, last: RecordedAllocation, size: float, count: int) -> list[RecordedAllocation]:
        """Allocates so many bytes in so many pieces, which are freed with the `last` tensor of their pile."""
        request = Request(math.ceil(size / count), note=BALLAST)
        pieces = [self.recorder.repeat(last, request) for _ in range(count if size else 0)]
        last.followers = [*last.followers, *pieces]
        return pieces

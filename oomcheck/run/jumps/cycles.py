"""What is known of a loop's cycles. A cycle lasts from one update to the next."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from oomcheck.locations import is_users
from oomcheck.meta.recorder import RecordedAllocation
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.run.batches.feeds import Feed
from oomcheck.run.jumps.caches import Gathered
from oomcheck.run.jumps.comparisons import Comparisons, Side
from oomcheck.run.jumps.input_sizes import InputSizes
from oomcheck.run.jumps.loops import RunningLoop
from oomcheck.run.jumps.marks import Marks
from oomcheck.run.jumps.paces import Paces
from oomcheck.run.jumps.rates import STILL, Rates
from oomcheck.run.jumps.stairs import MOVES_LANDED_ON, Stair, Stairs
from oomcheck.run.steps import SMALL, PileSize, pile_of
from oomcheck.tracing.comparisons import Comparison
from oomcheck.tracing.variables.measures import bytes_of_last_results, last_results
from oomcheck.tracing.variables.paths import Path, Variables

CYCLES_TO_LEARN = 3
_MOST_EPOCHS_A_CYCLE = 16
_PILE_SAMPLES = 64
_WAITS_FOR_A_LIBRARY = 8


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
    tensors: int
    peak: int

    @property
    def piles_up(self) -> bool:
        """Whether a cycle leaves further tensors behind that are larger than a loss."""
        return self.added > SMALL * self.alive > 0

    @property
    def size(self) -> tuple[int, int, int]:
        return self.updates, self.steps, self.iterations

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Moment(NamedTuple):
    """What is measured between two cycles."""

    counts: Counts
    values: dict[Hashable, float]
    places: dict[Feed, int]
    piles: dict[str, PileSize]


def is_the_users(key: Path | Side) -> bool:
    return key.is_users if isinstance(key, Path) else not key.is_sample and is_users(key.comparison.line)


def piles_fed_by(container: Any) -> list[str]:
    """The pile of each tensor on the card in a container's last item."""
    kept = (each for each in last_results(container) if type(each) is Tensor and is_meta(each))
    allocations = dict.fromkeys(storage_of(each).allocation for each in kept)
    return [pile_of(each) for each in allocations if isinstance(each, RecordedAllocation)]


def _patience(key: Path | Side) -> float:
    """The cycles for which a number with no clear rate may put jumps off.

    A library's number that keeps changing its rate, as the length of a game's episode does, is no schedule.
    """
    return math.inf if is_the_users(key) else 0 if isinstance(key, Side) and key.is_sample else _WAITS_FOR_A_LIBRARY


@dataclass
class LoopHistory:
    """What all the runs of one loop in the source have shown."""

    rates: Rates = field(default_factory=lambda: Rates(_patience))
    paces: Paces = field(default_factory=Paces)
    paced: set[Hashable] = field(default_factory=set)
    """The lists that grow at a known pace, and the names of their piles."""
    marks: Marks = field(default_factory=Marks)
    updates: bool = False
    input_sizes: InputSizes = field(default_factory=InputSizes)
    cycles: int = 0
    """The cycles that were measured since any more code came to be watched."""
    own_paths: list[Path] = field(default_factory=list)
    shortest: dict[Path, float] = field(default_factory=dict)
    """The least length so far of each list that the loop takes items from."""
    sides_without_rate: set[tuple[Comparison, int]] = field(default_factory=set)
    """The operands that go round or go up and down in an inner loop."""
    has_filled_lists: bool = False
    holds_a_stream: bool = False
    """Whether the script has in hand an open file or a library's generator, which no jump moves on."""
    added: deque[int] = field(default_factory=lambda: deque(maxlen=_PILE_SAMPLES))
    """The bytes that each of the latest cycles which piled something up left behind."""

    @property
    def moved_paths(self) -> list[Path]:
        return [key for key in self.rates.moved if type(key) is Path]

    @property
    def paths(self) -> set[Path]:
        """The paths of the user's own variables, and of the libraries' that have been seen to move."""
        return {*self.own_paths, *self.moved_paths}

    def deny_rates(self, keys: Iterable[Hashable]) -> None:
        """Marks numbers that an inner loop has shown to have no rate in this loop."""
        for key in keys:
            if type(key) is Side:  # it may come at another time in this loop's cycle
                self.sides_without_rate.add((key.comparison, key.number))
            else:
                self.rates.without_rate.add(key)

    def learn_growth(
        self, before: dict[Hashable, float], after: dict[Hashable, float], variables: Variables
    ) -> dict[Path, Gathered]:
        """Takes what the user's lists of results gained in one cycle, and gives how each container of results stands.

        A dict that grows now and then may be a cache, whose keys no jump can make up. `Caches` bounds those.
        """
        own = (path for path in self.moved_paths if path.is_users and path in before and path in after)
        held = {path: variables.value(path) for path in own}
        found = {
            path: Gathered(after[path], after[path] - before[path], bytes_of_last_results(value))
            for path, value in held.items()
        }
        no_dicts = (path for path, value in held.items() if not isinstance(value, dict))
        self.paces.learn(
            {path: found[path].rise for path in no_dicts if path in self.paces or last_results(held[path])}
        )
        growing = self.paces.of_growing()
        self.paced = {*growing, *(name for path in growing for name in piles_fed_by(held[path]))}
        return {path: each for path, each in found.items() if each.item_bytes or each.rise < 0}  # it may be empty now

    def learn_rates(self, before: Moment, after: Moment, *, jumped: int) -> list[Any]:
        """Takes one cycle, and gives the numbers whose rate is not yet clear."""
        sides = (key for key in after.values if type(key) is Side)
        self.rates.without_rate.update(key for key in sides if (key.comparison, key.number) in self.sides_without_rate)
        return self.rates.learn(before.values, after.values, jumped=jumped)


@dataclass
class Progress:
    """What one run of a loop has shown."""

    updates: int
    now: Moment | None = None
    """The end of the latest cycle, or of the jump after it."""
    feeds: set[Feed] = field(default_factory=set)
    """The feeds that moved in the latest cycle."""
    comparisons: Comparisons = field(default_factory=Comparisons)
    stairs: Stairs = field(default_factory=Stairs)
    """The stairs of the `values`, and under each pile's name that of its number of tensors."""
    cycles: list[Counts] = field(default_factory=list)
    """The latest two cycles."""
    gains: dict[str, int] = field(default_factory=dict)
    """How far the bytes of each pile changed in the latest cycle."""
    hits: set[Comparison] = field(default_factory=set)
    jumped: int = 0
    """The cycles that were skipped just before the present one."""
    since_level_jump: float = math.inf
    """The cycles since a jump over which no pile grew steadily."""
    landings: Counter[Comparison] = field(default_factory=Counter)
    released_at: int | None = None
    random_state: object = None
    files_opened: int = 0
    accumulated: int = 0
    """The batches that were waiting for their update when the latest cycle ended."""
    epoch_sizes: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    """The sizes of the cycles in which a loader started."""
    at_restart: dict[Path | Side, float] = field(default_factory=dict)
    restless: list[Path | Side] = field(default_factory=list)
    """The user's numbers that no jump moves, as they were at the latest restart; and those that were new then."""
    off_beat_at: int = 0
    """The run's steps when a number of the user's last moved that is neither steady nor on a beat."""

    @property
    def values(self) -> dict[Hashable, float]:
        return self.now.values if self.now else {}

    @property
    def piles(self) -> dict[str, PileSize]:
        return self.now.piles if self.now else {}

    def note_restart(self, rates: Rates) -> None:
        """Notes which of the user's numbers a loader's restart has changed, of those that no jump moves."""
        learned, before = self.stairs.learned, self.at_restart
        own = (key for key in self.values if isinstance(key, Path | Side) and is_the_users(key))
        self.at_restart = {key: self.values[key] for key in own if rates.of(key) == STILL and key not in learned}
        new = [key for key, value in self.at_restart.items() if before.get(key, value) != value and rates.knows(key)]
        self.restless = new if Path in map(type, new) else []  # a test alone reads a variable that is carried

    def add(self, cycle: Counts) -> None:
        self.cycles, self.since_level_jump = [*self.cycles[-1:], cycle], self.since_level_jump + 1
        if cycle.epochs:
            self.epoch_sizes[cycle.size] += 1

    def advance(self, now: Moment) -> Moment | None:
        """Ends a cycle, and gives the moment at which it began, unless none has been measured yet."""
        self.gains = {name: pile.bytes - self.piles.get(name, PileSize(0, 0)).bytes for name, pile in now.piles.items()}
        before, self.now = self.now, now
        return before

    def thresholds(self) -> dict[Side, float]:
        """The bounds that move on whenever a count reaches them, as in `step >= next_save`, each with its period.

        Such a test is a periodic one, once it and all that it changes have kept their beat.
        """
        stairs, steps = self.stairs, self.now.counts.steps if self.now else 0
        sides = (key for key in stairs.carried() if type(key) is Side)
        turned = (side for side in sides if self.landings[side.comparison] >= MOVES_LANDED_ON)
        periods = {side: stairs.period(stairs.learned[side], 1) for side in turned}
        return {
            side: each for side, each in periods.items() if steps - self.off_beat_at > 2 * each * self.cycles[-1].steps
        }

    def learn_stairs(self, before: Moment, index: int, rates: Rates) -> None:
        """Learns the stairs from the latest cycle.

        If a count of the user's has lost its beat, the restarts are landed on again.
        """
        carried, cycle = self.stairs.carried(), self.cycles[-1]
        rises = {
            key: value - old for key, value in self.values.items() if value != (old := before.values.get(key, value))
        }
        for name, pile in self.piles.items():
            if rise := pile.tensors - before.piles.get(name, pile).tensors:
                rises[name] = rise
        self.stairs.move_clock(index, cycle.iterations, cycle.steps)
        self.stairs.learn(rises, landed=bool(self.jumped))
        own = (key for key, rise in rises.items() if type(key) is Path and key.is_users and type(rise) is int)
        if (
            self.now
            and not self.jumped
            and any(key not in self.stairs.learned and rates.is_mostly_still(key) for key in own)
        ):
            self.off_beat_at = self.now.counts.steps
        if any(type(key) is Path and key.is_users for key in carried - self.stairs.carried()):
            self.epoch_sizes.clear()

    @property
    def is_steady(self) -> bool:
        """Whether the latest cycle is a usual one, and left no tensors, or as many more as the one before it.

        An evaluation every so many steps may make each epoch unlike the last. Then one is usual that has come
        before and has the usual updates.
        """
        before, latest = self.cycles[0], self.cycles[-1]
        repeated = [size for size, times in self.epoch_sizes.most_common() if times > 1]
        is_usual = before.size == latest.size or (latest.size in repeated and latest.updates == _usual(repeated))
        # A small tensor that is freed late can hide the one that a pile has gained.
        is_level = latest.alive == 0 and (before.alive <= 0 or latest.added <= SMALL)
        # What a landing adds to a cache is counted in the cycle after it, and says nothing of the next.
        is_rising = len(self.cycles) > 1 and before.alive == latest.alive > 0 and self.since_level_jump > 3
        return is_usual and (is_level or is_rising)

    def shows_pace(self, feeds: set[Feed], *, has_new_feed: bool) -> bool:
        """Takes the feeds that moved in the latest cycle, and says whether the next will move them as far.

        It will not after a restart, unless each cycle has one, nor when a prefetcher gives out its last batch.
        """
        before, self.feeds = self.feeds, feeds
        has_restarted = self.cycles[-1].epochs or has_new_feed
        return feeds >= before and (not has_restarted or sum(bool(each.epochs) for each in self.cycles) > 1)

    def is_in_phase(self, loop: RunningLoop, accumulated: int) -> bool:
        """Whether a cycle may end here. It takes several epochs if an accumulation runs on into the next."""
        if self.now is None or loop.index - self.now.counts.iterations > _MOST_EPOCHS_A_CYCLE:
            self.accumulated = accumulated
        return accumulated == self.accumulated


def _usual(sizes: list[tuple[int, int, int]]) -> int:
    """The updates of an epoch, given the sizes that have come, the commonest first.

    An evaluation may move an update into the next epoch, so they are the commonest's if that has no further steps.
    Otherwise they are the fewest, since an evaluation may also cut a batch's step in two.
    """
    updates, steps, _ = sizes[0]
    return updates if steps == min(each[1] for each in sizes) else min(sizes)[0]


def movers(site: LoopHistory, progress: Progress) -> Iterator[tuple[Path, Any]]:
    """The variables that move in a way that can be carried forward, each with its motion."""
    for key in site.rates.moved:
        if type(key) is Path and key in progress.values and (motion := site.rates.of(key)) and motion != STILL:
            yield key, motion


def slow_movers(site: LoopHistory, progress: Progress) -> Iterator[tuple[Path, Stair]]:
    """The variables that move only once in many cycles, each with its stair."""
    for key, stair in progress.stairs.learned.items():
        if type(key) is Path and key in progress.values and site.rates.of(key) in (STILL, None):
            yield key, stair

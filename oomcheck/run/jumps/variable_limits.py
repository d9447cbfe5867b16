"""The cycles for which the script's variables can be carried forward, until one of them ends or starts to matter."""

import math
from collections import deque
from collections.abc import Iterator

from oomcheck.run.jumps.cycles import CYCLES_TO_LEARN, LoopHistory, Progress, movers, slow_movers
from oomcheck.run.jumps.marks import Count
from oomcheck.run.jumps.tables import Tables, is_table
from oomcheck.tracing.variables import iterators
from oomcheck.tracing.variables.measures import capacity
from oomcheck.tracing.variables.paths import Variables


def ends_of_slow_iterators(site: LoopHistory, progress: Progress) -> Iterator[float]:
    """The cycles until each slow iterator runs out.

    A generator's loop over the epochs ends the loop that draws on it, unless it has been seen to start again.
    """
    for path, stair in slow_movers(site, progress):
        if not path.function and stair.rise < 0 <= progress.values[path] and not stair.has_started_again:
            yield progress.stairs.cycles_to(stair, progress.values[path] / -stair.rise + 1) - 2


def of_slow_movers(
    site: LoopHistory, progress: Progress, variables: Variables, *, only_listed: bool
) -> Iterator[float]:
    """The limits that the variables which seldom move set on a jump, in cycles.

    One that falls may end or start again after zero, one that rises may reach a mark, and a queue its cap.
    """
    if progress.stairs.is_waiting:
        yield 0
    for path, stair in slow_movers(site, progress):
        value = progress.values[path]
        if stair.rise < 0 <= value:
            yield progress.stairs.cycles_to(stair, value / -stair.rise) - 2
        elif capacity(variables.value(path)):
            yield progress.stairs.cycles_to(stair, 1) - 2
        elif type(stair.rise) is int and stair.rise > 0 and path.is_users:
            moves = site.marks.until_next(Count(path, value, stair.rise), only_listed=only_listed)
            yield progress.stairs.cycles_to(stair, moves) - 2


def of_movers(site: LoopHistory, progress: Progress, variables: Variables, tables: Tables) -> Iterator[float]:
    """The limits that the variables which move in each cycle set on a jump, in cycles.

    A number that falls may be held at zero, a queue that fills lets its oldest go, and an item may be larger.
    """
    for path, motion in movers(site, progress):
        value, held = progress.values[path], variables.value(path)
        is_list = type(held) in (list, deque)
        if motion.step < 0 <= value:
            yield value / -motion.step - 1
            if is_table(table := iterators.container_of(held)):
                yield tables.until_record(table, len(table) - int(value) - 1) / -motion.step - 2
            # A jump cannot tell which items the script would take from a list, so the script takes them all once.
            if is_list and path.is_users and value < site.shortest.get(path, math.inf):
                site.shortest[path] = value
                yield 0
        elif (most := capacity(held)) and motion.step > 0 and value < most:
            may_pile = site.added or progress.cycles[-1].alive > 0 or type(held) is not deque
            yield (most - value) / motion.step if may_pile else math.inf
        # A list that was just emptied does not yet show what each cycle adds to its pile.
        is_short = is_list and value <= CYCLES_TO_LEARN * motion.step
        if is_short and site.added and (progress.cycles[-1].alive <= 0 or not value):
            yield 0

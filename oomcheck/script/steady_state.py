"""Tells when a stretch of the loop has begun to repeat itself, and what grows as it does."""

from collections.abc import Sequence
from dataclasses import replace

from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.script import feeds
from oomcheck.script.timeline import (
    SMALL,
    Entry,
    Occurrence,
    Signature,
    Skipped,
    Stretch,
    TracedStep,
    balance,
    signature,
    steps_in,
)
from oomcheck.trace.format import Action
from oomcheck.trace.labels import Phase

PATIENCE = 24
"""Cycles. What grows in training may be a queue that fills, so it is watched for so long before it is called a leak."""
_TRIFLE = 2**20
"""Bytes in a cycle. A list of losses is not worth that wait."""
_LONGEST_CYCLE = 4
_UNITS_OF_ANY_SIZE = 4
JOINS = ("cat", "stack")


def find_template(stretch: Stretch, known: dict[Signature, int]) -> tuple[Skipped, int] | None:
    """One cycle of the steady state and the number of units in it, if the latest units show one.

    A cycle is longer than one update where, say, a generator is trained in every other step.
    """
    for span in range(1, _LONGEST_CYCLE + 1 if stretch.training else 2):
        cycles = _latest_cycles(stretch, span)
        if cycles and (template := _template(stretch, cycles, known)):
            return template, span
    return None


def _latest_cycles(stretch: Stretch, span: int) -> list[list[Entry]]:
    """Up to three, the latest first, for as long as they were fed alike and nothing rare happened in them."""
    units, cycles = stretch.units, []
    alike = stretch.feed is None or feeds.all_alike(stretch.feed.epoch)
    for end in range(len(units), max(len(units) - 3 * span, span - 1), -span):
        entries = [entry for unit in units[end - span : end] for entry in unit]
        own = [step for step in steps_in(entries) if step.feed is stretch.feed]
        if any(step.special for step in steps_in(entries)) or not (
            alike or all(step.fed and step.fed.heaviest for step in own)
        ):
            break
        cycles.append(entries)
    return cycles


def _template(stretch: Stretch, cycles: list[list[Entry]], known: dict[Signature, int]) -> Skipped | None:
    steps = [steps_in(cycle) for cycle in cycles]
    if _frees_from_the_start(stretch, steps[0]):
        return None
    signatures = [signature(each) for each in steps]
    leaking, leak = balance(steps[0])
    template = Skipped(
        cycles[0], 0, stretch.feed, batches=_batches_in(stretch, steps), leak=max(leak, 0), leaking=+leaking
    )
    if signatures[0] in known and not leaking and (stretch.feed is None or stretch.feed.depth is not None):
        return template
    if len(steps) < 2 or [kind for kind, _ in signatures[0]] != [kind for kind, _ in signatures[1]]:
        return None
    if leaking and (-leaking or leaking != balance(steps[1])[0]):
        return None
    if signatures[0] != signatures[1]:
        slopes = _slopes(steps[1], steps[0])
        if (
            len(steps) < 3
            or _hints(slopes) != _hints(_slopes(steps[2], steps[1]))
            or min(_hints(slopes).values(), default=-1) < 0
        ):
            return None
        template.slopes = slopes
    grows = template.leak + sum(_hints(template.slopes).values())
    return None if stretch.training and grows > _TRIFLE and len(stretch.units) < PATIENCE else template


def _frees_from_the_start(stretch: Stretch, cycle: list[TracedStep]) -> bool:
    """A prefetcher makes two batches in its first step. A cycle that frees the second cannot be repeated as it is."""
    first = steps_in(stretch.units[0])[0].program
    return cycle[0].program > first + 1 and any(
        action == Action.FREE and allocation.made_in == first for step in cycle for action, allocation in step.events
    )


def _batches_in(stretch: Stretch, cycles: list[list[TracedStep]]) -> int:
    """How many batches a cycle takes from the loader, which may be more than it has steps."""
    places = [[step.fed.place for step in steps if step.fed and step.feed is stretch.feed] for steps in cycles[:2]]
    return max(places[0][0] - places[1][0], len(places[0])) if len(places) > 1 and all(places) else len(places[0])


def _slopes(earlier: Sequence[TracedStep], later: Sequence[TracedStep]) -> dict[Occurrence, Size]:
    slopes = {}
    for before, after in zip(earlier, later, strict=False):
        old = before.placed()
        for occurrence, allocation in after.placed().items():
            size = hint(allocation.request.size)
            if occurrence in old and size > SMALL and size != hint(old[occurrence].request.size):
                slopes[occurrence] = allocation.request.size - old[occurrence].request.size
    return slopes


def _hints(slopes: dict[Occurrence, Size]) -> dict[Occurrence, int]:
    return {occurrence: hint(slope) for occurrence, slope in slopes.items()}


def despite_sizes(stretch: Stretch) -> Skipped | None:
    """The heaviest unit, once the latest ones do the same work on batches of any size, and nothing is being joined."""
    units = [steps_in(unit) for unit in stretch.units[-2:]]
    if len(stretch.units) < _UNITS_OF_ANY_SIZE or any(step.special for unit in units for step in unit):
        return None
    kinds = [[kind for step in unit for kind, _ in step.placed()] for unit in units]
    (leaking, leak), earlier = balance(units[1]), balance(units[0])[0]
    joins = any(
        each.operator in JOINS and each.made_in != each.freed_in and each.phase is not Phase.INPUTS
        for step in units[1]
        for each in step.placed().values()
    )
    if kinds[0] != kinds[1] or leaking != earlier or -leaking or joins:
        return None
    template = heaviest_unit(stretch)
    return replace(
        template, leak=max(leak, balance(steps_in(template.entries))[1], 0) * bool(leaking), leaking=+leaking
    )


def sizes_wander(stretch: Stretch) -> bool:
    """Whether the units differed in more ways than a cycle and a short last batch explain. Two may agree by chance."""
    ordinary = [steps for steps in map(steps_in, stretch.units[1:]) if not any(step.special for step in steps)]
    totals = {sum(size for _, size in signature(steps)) for steps in ordinary}
    return len(totals) > stretch.units_in_cycle + 1 and not (stretch.template and stretch.template.slopes)


def heaviest_unit(stretch: Stretch) -> Skipped:
    """For a loop that never repeats itself, as one that draws its own lengths does not."""
    ordinary = [unit for unit in stretch.units[1:] if not any(step.special for step in steps_in(unit))]
    unit = max(
        ordinary or stretch.units[-1:], key=lambda entries: sum(size for _, size in signature(steps_in(entries)))
    )
    return Skipped(unit, 0, stretch.feed, batches=_batches_in(stretch, [steps_in(unit)]))

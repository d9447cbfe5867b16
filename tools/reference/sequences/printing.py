"""Prints how oomcheck's events differ from the mock GPU's."""

from collections import Counter, defaultdict

from tools.mockcuda.history import Event
from tools.reference.sequences.alignment import Difference, differences, token
from tools.reference.sequences.peaks import alive_at_peak

MOST_ROWS = 12


def describe(event: Event) -> str:
    stream = f" stream {event.stream}" if event.stream else ""
    return f"{event.size:+15,}{stream}  {event.operator}  {event.line.rpartition('/')[2]}".rstrip()


def print_differences(expected: list[Event], got: list[Event], *, most: int, context: int, seen: set[object]) -> None:
    """Differences in the same operators are shown once, and not at all if they are in `seen`, which this adds to."""
    kinds: dict[object, list[Difference]] = defaultdict(list)
    for difference in differences(expected, got):
        events = [expected[at] for at in difference.expected] + [got[at] for at in difference.got]
        kinds[tuple((event.size > 0, event.operator.partition(" [")[0]) for event in events)].append(difference)
    new = [kind for kind in kinds if kind not in seen]
    print(
        f"  {sum(map(len, kinds.values()))} differences of {len(kinds)} kinds, {len(new)} new" if kinds else "  equal"
    )
    for kind in new[:most]:
        seen.add(kind)
        left, right = kinds[kind][0]
        print(f"  @ event {left.start} of the mock's, {len(kinds[kind])} times")
        _print_rows("", got[max(right.start - context, 0) : right.start])
        _print_rows("mock", expected[left.start : left.stop])
        _print_rows("oomcheck", got[right.start : right.stop])
        _print_rows("", got[right.stop : right.stop + context])


def print_peak_difference(expected: list[Event], got: list[Event]) -> None:
    """The sizes of which one side holds more than the other, each at its own peak."""
    sides = {"mock": alive_at_peak(expected), "oomcheck": alive_at_peak(got)}
    counts = {name: Counter(map(token, events)) for name, events in sides.items()}
    for (name, events), other in zip(sides.items(), reversed(sides), strict=True):
        surplus = counts[name] - counts[other]
        if events and counts[name] != counts[other]:
            print(f"  {name:8} peaks at {describe(events[-1]).strip()}")
        for blocks, extra in sorted(surplus.items(), key=lambda item: -item[0] * item[1])[:5]:
            latest = next(event for event in reversed(events) if token(event) == blocks)
            print(f"    {extra} more of {describe(latest).strip()}")


def _print_rows(side: str, events: list[Event]) -> None:
    for event in events[:MOST_ROWS]:
        print(f"    {side:8} {describe(event)}")
    if len(events) > MOST_ROWS:
        print(f"    {side:8} and {len(events) - MOST_ROWS} more")

"""The peaks that a sequence of events reaches."""

from collections.abc import Iterable

from oomcheck.allocator import Block, CachingAllocator, parse_settings
from tools.mockcuda.history import Event


def replayed_peaks(events: Iterable[Event], allocator_text: str = "") -> tuple[int, int]:
    """Allocated and reserved bytes, on a card without limit."""
    allocator = CachingAllocator(None, parse_settings(allocator_text))
    blocks: dict[int, Block] = {}
    for event in events:
        if event.size > 0:
            blocks[event.number] = allocator.malloc(event.size, event.stream)
        else:
            allocator.free(blocks.pop(event.number))
    return allocator.peak_allocated, allocator.peak_reserved


def alive_at_peak(events: list[Event]) -> list[Event]:
    """The allocations that are alive when the most bytes are requested."""
    total = highest = stop = 0
    for index, event in enumerate(events, 1):
        total += event.size
        if total > highest:
            highest, stop = total, index
    freed = {event.number for event in events[:stop] if event.size < 0}
    return [event for event in events[:stop] if event.number not in freed]

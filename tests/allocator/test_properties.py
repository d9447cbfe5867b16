"""What holds for any sequence of requests, under any settings."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from oomcheck.allocator import CachingAllocator, OutOfMemory, parse_settings

MIB = 1 << 20
TEXTS = st.sampled_from(
    [
        "",
        "expandable_segments:True",
        "max_split_size_mb:40",
        "roundup_power2_divisions:2",
        "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
        "expandable_segments:True,large_segment_size_mb:32,roundup_power2_divisions:8",
    ]
)
SIZES = st.integers(1, 2 * MIB) | st.integers(MIB, 150 * MIB)
STEPS = st.lists(st.tuples(st.integers(0, 11), SIZES, st.integers(0, 1)), min_size=10, max_size=50)
CAPACITIES = st.integers(20, 600).map(lambda size: size * MIB)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def play(allocator, steps):
    """Each step frees its slot or fills it. Yields the live blocks after each."""
    live = {}
    for slot, size, stream in steps:
        try:
            if slot in live:
                allocator.free(live.pop(slot))
            else:
                live[slot] = allocator.malloc(size, stream)
        except OutOfMemory:
            pass
        yield live


@seeded
@given(TEXTS, CAPACITIES, STEPS)
def test_blocks_tile_the_segments_and_the_totals_add_up(text, capacity, steps):
    allocator = CachingAllocator(capacity, parse_settings(text))
    for live in play(allocator, steps):
        segments = allocator.segments()
        assert allocator.allocated == sum(block.size for block in live.values()) <= allocator.peak_allocated
        assert allocator.reserved == sum(segment["total_size"] for segment in segments) <= capacity
        assert all(block.size >= block.requested for block in live.values())
        assert all(a["address"] + a["total_size"] <= b["address"] for a, b in pairwise(segments))
        for segment in segments:
            for a, b in pairwise(segment["blocks"]):
                assert a["address"] + a["size"] == b["address"]
                assert "active_allocated" in (a["state"], b["state"])


@seeded
@given(TEXTS, CAPACITIES, STEPS)
def test_everything_goes_back_to_the_driver(text, capacity, steps):
    allocator = CachingAllocator(capacity, parse_settings(text))
    *_, live = play(allocator, steps)
    for block in live.values():
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved, allocator.segments()) == (0, 0, [])
    assert allocator.driver_free() == capacity


@seeded
@given(st.sampled_from(["", "max_split_size_mb:40", "roundup_power2_divisions:2"]), STEPS)
def test_a_card_as_large_as_the_unlimited_peak_never_retries(text, steps):
    unlimited = CachingAllocator(None, parse_settings(text))
    list(play(unlimited, steps))
    exact = CachingAllocator(unlimited.peak_reserved, parse_settings(text))
    list(play(exact, steps))
    assert (exact.retries, exact.peak_allocated) == (0, unlimited.peak_allocated)


@seeded
@given(TEXTS, CAPACITIES, STEPS)
def test_the_listener_hears_of_every_reserved_byte(text, capacity, steps):
    heard = []

    def listen(action, address, size, stream):
        heard.append(size if action in ("segment_alloc", "segment_map") else -size)

    allocator = CachingAllocator(capacity, parse_settings(text), listener=listen)
    for _ in play(allocator, steps):
        assert sum(heard) == allocator.reserved
    assert len(heard) == allocator.segment_changes

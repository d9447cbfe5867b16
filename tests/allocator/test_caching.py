"""The allocator's rules, one at a time."""

import pytest

from oomcheck.allocator import CachingAllocator, OutOfMemory, parse_settings

MIB = 1 << 20


def allocator_of(capacity_mib=None, text=""):
    return CachingAllocator(capacity_mib and capacity_mib * MIB, parse_settings(text))


@pytest.mark.parametrize(
    ("size", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_block_and_segment_sizes(size, block, segment):
    allocator = allocator_of()
    assert (allocator.malloc(size).size, allocator.reserved) == (block, segment)


def test_a_stream_cannot_use_the_cache_of_another():
    allocator = allocator_of()
    allocator.free(allocator.malloc(100 * MIB))
    allocator.malloc(100 * MIB, stream=1)
    assert allocator.reserved == 200 * MIB
    assert allocator.largest_free_block() == 100 * MIB


def test_the_cache_is_released_before_a_request_fails():
    allocator = allocator_of(150)
    allocator.free(allocator.malloc(100 * MIB))
    allocator.malloc(120 * MIB)
    assert (allocator.reserved, allocator.retries) == (120 * MIB, 1)


def pin_a_cached_segment(allocator):
    allocator.free(allocator.malloc(100 * MIB))
    allocator.malloc(2 * MIB)


def test_a_small_tensor_in_a_cached_segment_can_cause_a_failure():
    allocator = allocator_of(160)
    pin_a_cached_segment(allocator)
    with pytest.raises(OutOfMemory) as failure:
        allocator.malloc(119 * MIB)
    error = failure.value
    assert (error.requested, error.request_bytes) == (119 * MIB, 120 * MIB)
    assert (error.allocated, error.reserved, error.free_bytes) == (2 * MIB, 100 * MIB, 60 * MIB)


@pytest.mark.parametrize("text", ["expandable_segments:True", "max_split_size_mb:64"])
def test_settings_that_cure_that_failure(text):
    allocator = allocator_of(160, text)
    pin_a_cached_segment(allocator)
    assert allocator.malloc(119 * MIB).size >= 119 * MIB


def test_a_memory_fraction_is_of_the_whole_card():
    allocator = CachingAllocator(900 * MIB, parse_settings("", 0.5), device_total=1000 * MIB)
    allocator.malloc(500 * MIB)
    with pytest.raises(OutOfMemory):
        allocator.malloc(1)

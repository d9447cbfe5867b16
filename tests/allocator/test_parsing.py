"""The text of PYTORCH_CUDA_ALLOC_CONF."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomcheck.allocator import AllocatorSettings, CachingAllocator, OutOfMemory, parse_settings
from oomcheck.allocator.parsing import MODELLED
from oomcheck.errors import InputError, OomcheckError, TraceError

MIB = 1 << 20


def test_options_with_spaces_between_them():
    parsed = parse_settings(" max_split_size_mb : 128, expandable_segments:True,garbage_collection_threshold:0.8 ")
    assert parsed == AllocatorSettings(True, 128 * MIB, garbage_collection_threshold=0.8)


def test_options_that_move_no_block_are_accepted():
    assert parse_settings("backend:native,pinned_num_register_threads:8") == AllocatorSettings()


@pytest.mark.parametrize("written", ["128MB", "128.0", "+128", "0128"])
def test_a_number_is_read_as_far_as_pytorch_reads_it(written):
    assert parse_settings(f"max_split_size_mb:{written}") == AllocatorSettings(max_split_size=128 * MIB)


def test_minus_one_is_no_limit():
    assert parse_settings("max_split_size_mb:-1") == AllocatorSettings()


def test_a_fraction_of_zero_allows_nothing():
    with pytest.raises(OutOfMemory):
        CachingAllocator(1024 * MIB, parse_settings("per_process_memory_fraction:0")).malloc(1)


def test_the_call_wins_over_the_fraction_in_the_text():
    assert parse_settings("per_process_memory_fraction:0.5").memory_fraction == 0.5
    assert parse_settings("per_process_memory_fraction:0.5", 0.7).memory_fraction == 0.7


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("expandable_segment:True", "Did you mean expandable_segments?"),
        ("expandable_segments:true", "expandable_segments:True"),
        ("expandable_segments=True", "name:value"),
        ("max_split_size_mb:10", "20 or more"),
        ("max_split_size_mb:MB128", "no unit"),
        ("max_split_size_mb:1GB", "20 or more"),
        ("max_split_size_mb:99999999999999999999", "digits"),
        ("garbage_collection_threshold:0", "0.8"),
        ("roundup_power2_divisions:0", "1, 2, 4, 8"),
        ("pinned_num_register_threads:3", "power of two"),
        ("pinned_num_register_threads:256", "up to 128"),
        ("pinned_reserve_segment_size_mb:0", "1 or more"),
        ("garbage_collection_threshold:80", "0.8"),
        ("garbage_collection_threshold:nan", "0.8"),
        ("roundup_power2_divisions:3", "1, 2, 4, 8"),
        ("roundup_power2_divisions:[256]", "[256:1,>:4]"),
        ("backend:other", "backend:native"),
    ],
)
def test_a_mistake_gets_its_remedy(text, remedy):
    with pytest.raises(InputError) as refusal:
        parse_settings(text)
    assert refusal.value.key == "gpu.allocator"
    assert remedy in refusal.value.remedy


@pytest.mark.parametrize("text", ["backend:cudaMallocAsync", "throw_on_cudamalloc_oom:True"])
def test_what_cannot_be_replayed_gives_no_verdict(text):
    with pytest.raises(TraceError, match=text.partition(":")[0]):
        parse_settings(text)


VALUES = st.sampled_from(["True", "0.5", "64", "[8:2,>:4]", "[>:2,>:4]", "[]"]) | st.text(
    "0123456789.:,[]>-e", max_size=9
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(MODELLED), VALUES), max_size=2))
def test_any_text_is_refused_or_gives_a_working_allocator(options):
    try:
        parsed = parse_settings(",".join(f"{name}:{value}" for name, value in options))
    except OomcheckError as refusal:
        assert "gpu.allocator" in str(refusal)
    else:
        assert CachingAllocator(None, parsed).malloc(3 * MIB + 1).size > 3 * MIB

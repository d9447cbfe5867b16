"""A loop over time that is traced in a few rounds gives the peaks of one that is traced whole."""

from pathlib import Path

import pytest
from checking import assumes, checked

SHORTENED = "The first rounds of the loop"


def decoder(loop, whole=False, **keys):
    factory = f"{Path(__file__).with_name('recurrent_models.py')}:Decoder"
    return checked(
        {
            "model": {"factory": factory, "args": {"loop": loop, "whole": whole}},
            "inputs": {"frames": {"shape": ["batch", "t", 256]}, "text": {"shape": ["batch", "u", 256]}},
            "dims": {"t": 70, "u": 64},
            "batch_size": 64,
            "gpu": "a100-80gb",
            **keys,
        }
    )


@pytest.mark.parametrize("loop", ["counted", "while_shorter", "two_loops"])
def test_a_few_rounds_stand_for_all(loop):
    short, whole = decoder(loop), decoder(loop, whole=True)
    assert assumes(short, SHORTENED) and not assumes(whole, SHORTENED) and not short.doubts
    assert short.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.002)
    assert short.peak_reserved_bytes == pytest.approx(whole.peak_reserved_bytes, rel=0.02)


@pytest.mark.parametrize("loop", ["heavier_later", "heavier_now_and_then", "heavier_in_stages", "counting_results"])
def test_a_loop_for_which_a_few_rounds_cannot_stand_is_traced_whole(loop):
    assert not assumes(decoder(loop, dims={"t": 64, "u": 8}), SHORTENED)


def test_one_trace_serves_every_length():
    result = decoder("counted", dims={"t": {"min": 20, "median": 40, "max": 70}, "u": 64}, data={"count": 2048})
    assert not assumes(result, "rounded up")
    assert result.peak_allocated_bytes == pytest.approx(decoder("counted").peak_allocated_bytes, rel=0.02)

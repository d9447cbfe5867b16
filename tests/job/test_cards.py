from pathlib import Path

import pytest
from checking import MIB, checked

FILE = Path(__file__).with_name("decoders.py")


def test_each_card_has_its_own_allocator_and_the_fullest_is_named():
    inputs = {"x": {"shape": ["batch", 2048]}}
    config = {"model": {"factory": f"{FILE}:TwoCards"}, "inputs": inputs, "batch_size": 8, "gpu": "a100-80gb"}
    result = checked(config, {"optimizer.args.fused": True})
    assert any("fullest card, cuda:1" in note for note in result.notes)
    assert result.breakdown["optimizer"] == pytest.approx(2 * 64 * MIB, rel=0.01)
    assert result.breakdown["gradients"] == 64 * MIB


def test_data_parallel_gives_each_card_its_share_of_the_batch():
    def peak(step, batch_size):
        config = {"model": {"factory": f"{FILE}:Wide"}, "inputs": {"x": {"shape": ["batch", 64]}}, "gpu": "a100-80gb"}
        return checked(config, {"training.step_function": f"{FILE}:{step}", "batch_size": batch_size})

    assert peak("in_parallel", 4096).peak_allocated_bytes == pytest.approx(
        peak("alone", 2048).peak_allocated_bytes, rel=0.02
    )

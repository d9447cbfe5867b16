import inspect
from pathlib import Path

import pytest
from checking import answered, assumes, checked
from job import decoders

FILE = Path(__file__).with_name("decoders.py")


def decoding(step, **keys):
    return {
        "model": {"factory": f"{FILE}:Decoder"},
        "inputs": {"ids": {"shape": ["batch", 4], "dtype": "int64"}},
        "batch_size": 64,
        "optimizer": "sgd",
        "training": {"step_function": f"{FILE}:{step}"},
        "gpu": "a100-80gb",
        **keys,
    }


@pytest.fixture(scope="module")
def whole():
    return checked(decoding("every_token"))


@pytest.mark.parametrize("step", ["counted", "while_shorter"])
def test_a_loop_that_is_moved_on_peaks_as_one_that_is_traced_whole(step, whole):
    result = checked(decoding(step))
    assert (result.verdict, result.doubts) == ("fits", [])
    assert assumes(result, "not to end early")
    assert result.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.001)
    assert result.peak_reserved_bytes == pytest.approx(whole.peak_reserved_bytes, rel=0.02)


def test_a_hundred_thousand_tokens_are_counted():
    result = checked(decoding("counted_long", batch_size=2))
    assert result.breakdown["kv_cache"] >= 2 * 100_000 * decoders.WIDTH * 4


def test_a_loop_with_no_bound_is_unknown_until_it_gets_one(whole):
    line = f"decoders.py:{inspect.getsourcelines(decoders.unbounded)[1] + 3}"
    result = answered(decoding("unbounded"))
    assert result.verdict == "unknown" and line in result.reason
    bounded = checked(decoding("unbounded", bounds={line: 60}))
    assert bounded.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.01)


def test_vllm_is_a_doubt(tmp_path):
    (tmp_path / "vllm.py").write_text("class LLM: ...")
    (tmp_path / "step.py").write_text(FILE.read_text())
    result = checked(decoding("counted"), {"training.step_function": f"{tmp_path}/step.py:with_vllm"})
    assert result.verdict == "unknown"
    assert any("vLLM" in doubt and "30%" in doubt for doubt in result.doubts)


@pytest.mark.parametrize("beams", [1, 2])
def test_evaluation_generates_to_the_limit(llama, beams):
    generate = {"max_new_tokens": 3840, "num_beams": beams, "pad_token_id": 0}
    evaluation = {"steps": 1, "generate": generate}
    result = llama({"batch_size": 256, "dims.tokens": 8, "training.padded": False, "evaluation": evaluation})
    assert not result.doubts
    keys_and_values = 2 * 256 * beams * 8 * 64 * 2
    assert result.worst_batch.phase == "evaluation"
    assert 3840 * keys_and_values <= result.breakdown["kv_cache"] <= 2 * 3848 * keys_and_values

import math

from analysis.toy import GIB, MIB, check, config

ROOMY = {"gpu.name": "a100-40gb", "gpu.memory": "30GiB"}


def unexplained(result):
    """What the high end holds besides the likely figure and the tolerance of the cache."""
    return result.nvidia_smi_high_bytes - result.nvidia_smi_bytes - math.ceil(result.peak_reserved_bytes / 10)


def test_the_range_runs_from_the_tensors_to_an_eager_context(monkeypatch):
    assert unexplained(check(config({**ROOMY, "gpu.overhead": None}))) == 0
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    result = check(config({**ROOMY, "gpu.overhead": None}))
    assert result.nvidia_smi_low_bytes == result.peak_allocated_bytes + result.overhead_bytes
    assert unexplained(result) == round(1.8 * GIB) - result.overhead_bytes
    assert any("nvidia-smi may show" in line and "EAGER" in line for line in result.assumptions)


def test_a_given_overhead_is_believed():
    assert unexplained(check(config({**ROOMY, "gpu.overhead": "100MiB"}))) == 0


def test_a_convolution_workspace_widens_the_range():
    result = check(config({**ROOMY, "gpu.overhead": "100MiB", "model.args.scratch": 40 * MIB}))
    assert unexplained(result) == 180 * MIB


def test_the_range_of_a_job_that_survives_ends_at_the_card(monkeypatch):
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    result = check(config({**ROOMY, "gpu.memory": "1500MiB", "gpu.overhead": None}))
    assert (result.verdict, result.nvidia_smi_high_bytes) == ("fits", 1500 * MIB)

"""`gpu: auto`, on the mock GPU."""

import json

import pytest
from mock import needs_mock, run_on_mock

from oomcheck.config.settings import GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus import resolve_gpu

MIB = 1 << 20
SCRIPT = """
import dataclasses, json, sys
from oomcheck.config.settings import GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus import resolve_gpu
try:
    answer = dataclasses.asdict(resolve_gpu(GpuSettings()))
except InputError as error:
    answer = {"error": str(error)}
print(json.dumps({**answer, "imports_torch": "torch" in sys.modules}))
"""


def local_gpu(**card):
    done = run_on_mock("-c", SCRIPT, **card)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@needs_mock
def test_a_listed_card_has_cudas_figures_and_the_catalogues_overhead():
    gpu = local_gpu(name="NVIDIA GeForce RTX 4090", mib=24000, cc=89, sms=128)
    assert (gpu["key"], gpu["capability"], gpu["multiprocessors"]) == ("rtx-4090", [8, 9], 128)
    assert (gpu["capacity_bytes"], gpu["overhead_bytes"], gpu["other_processes_bytes"]) == (24000 * MIB, 480 * MIB, 0)
    assert not gpu["imports_torch"]


@needs_mock
def test_an_unlisted_card_borrows_an_overhead():
    gpu = local_gpu(name="NVIDIA H800 NVL", mib=81000, cc=90, sms=132)
    assert (gpu["key"], gpu["name"], gpu["overhead_bytes"]) == ("auto", "NVIDIA H800 NVL", 749 * MIB)
    assert "borrowed from h100" in gpu["guesses"][0][1]


@needs_mock
@pytest.mark.parametrize("nvml", [{}, {"no_nvml": 1}], ids=["nvml", "context"])
def test_what_other_processes_hold_counts_as_overhead(nvml):
    gpu = local_gpu(name="Tesla T4", mib=14912, context_mib=135, others_mib=3000, **nvml)
    assert (gpu["other_processes_bytes"], gpu["overhead_bytes"]) == (3000 * MIB, 3135 * MIB)
    assert "Other processes hold 3000 MiB" in gpu["guesses"][-1][1]


@needs_mock
def test_a_card_too_full_for_a_context_has_nothing_left():
    gpu = local_gpu(name="Tesla T4", mib=14912, context_mib=135, others_mib=14900, no_nvml=1)
    assert gpu["overhead_bytes"] == gpu["capacity_bytes"]


@needs_mock
def test_the_first_visible_card_is_the_one():
    gpu = local_gpu(mib="8000,16000,24000", env={"CUDA_VISIBLE_DEVICES": "2,0"})
    assert gpu["capacity_bytes"] == 24000 * MIB


@needs_mock
def test_a_visible_device_that_does_not_exist():
    error = local_gpu(mib="8000", env={"CUDA_VISIBLE_DEVICES": "3"})["error"]
    assert "CUDA sees no device; CUDA_VISIBLE_DEVICES is '3'" in error


@pytest.mark.parametrize("visible", ["", "-1"])
def test_with_no_visible_device_the_user_is_told_to_name_a_card(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match="found no GPU") as refusal:
        resolve_gpu(GpuSettings())
    assert "--gpu" in refusal.value.remedy

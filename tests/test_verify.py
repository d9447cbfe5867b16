import json
import shutil

import pytest
from mock import ROOT, needs_mock, run_on_mock

from oomcheck import InputError
from oomcheck.verify.compare import verify

JOB = {
    "model": {"factory": "torch.nn:Linear", "args": {"in_features": 512, "out_features": 4096}},
    "batch_size": 8,
    "dims": {"frames": {"min": 50, "median": 200, "max": 900}},
    "data": {"count": 64, "sampler": "sorted"},
    "inputs": {"input": {"shape": ["batch", "frames", 512]}},
    "targets": {"labels": {"shape": ["batch", "frames"], "dtype": "int64"}},
    "loss": "cross_entropy",
    "training": {"precision": "fp16-mixed"},
    "gpu": "h100",
}
SCRIPT = """
import json, sys
from oomcheck.verify.compare import verify
print(json.dumps(verify(json.loads(sys.argv[1]), json.loads(sys.argv[2]), cache=False).to_dict()))
"""


def verify_on_mock(overrides):
    done = run_on_mock("-c", SCRIPT, json.dumps(JOB), json.dumps(overrides), mib=8000)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@needs_mock
def test_the_worst_batch_is_measured_on_the_local_card():
    result = verify_on_mock({"evaluation": {"batch_size": 64, "keep_outputs": True}})
    assert result["measured"]["allocated_bytes"] > 4 * 64 * 900 * 4096 * 4  # the kept logits, and their join
    assert (result["batch_size"], result["dims"]) == (8, {"frames": 900})
    assert result["capacity_bytes"] == 8000 << 20
    assert (result["verdict"], result["overflowed"], result["agrees"]) == ("fits", False, True)
    assert result["predicted"] == pytest.approx(result["measured"], rel=0.01)


@needs_mock
def test_a_real_overflow_is_an_answer():
    result = verify_on_mock({"dims.frames.max": 90_000})
    assert (result["verdict"], result["agrees"]) == ("oom", True)
    assert "Tried to allocate" in result["overflow"]


def test_without_a_gpu_it_says_what_to_run_instead(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=r"found no GPU \(no device is visible") as caught:
        verify(JOB)
    assert "oomcheck run" in caught.value.remedy


@needs_mock
def test_a_script_runs_its_first_steps_for_real_and_changes_no_file(tmp_path):
    shutil.copy(ROOT / "tools/reference/scripts/unfreezing/train.py", tmp_path / "train.py")
    with (tmp_path / "train.py").open("r+") as file:
        source = file.read()
        file.seek(0)
        file.write(f"open('log.txt', 'w').write('started')\n{source}")
    job = {"command": "python train.py", "folder": str(tmp_path)}
    done = run_on_mock("-c", SCRIPT, json.dumps(job), "{}", mib=8000)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["verdict"], result["agrees"], result["batch_size"]) == ("fits", True, 512)
    assert result["predicted"] == pytest.approx(result["measured"], rel=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]

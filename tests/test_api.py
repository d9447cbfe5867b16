"""The Python interface, with the real tracer."""

import json
import subprocess
import sys

import pytest
from analysis import toy

import oomcheck

MODEL = """
from torch import nn

def build(width=4096):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 8))
"""
CONFIG = """
model: {factory: 'net.py:build'}
batch_size: 64
inputs: {input: {shape: [batch, 4096]}}
targets: {labels: {shape: [batch], dtype: int64}}
loss: cross_entropy
gpu: t4
"""
CALLER = """
import json, sys
import oomcheck
from oomcheck.worker import client

first = oomcheck.check("job.yaml", search=False)
client._Worker = None
config = {
    "model": {"factory": "net.py:build"},
    "inputs": {"input": {"shape": ["batch", 4096]}},
    "targets": {"labels": {"shape": ["batch"], "dtype": "int64"}},
    "loss": "cross_entropy",
}
second = oomcheck.check(config, {"gpu.memory": "2GiB"}, gpu="t4", batch_size=128, details=True)
rows = oomcheck.sweep("job.yaml", ["t4"], {"gpu.memory": ["2GiB", "4GiB"]})
sizes = [row.max_safe_batch_size for row in rows]
print(json.dumps([first.to_dict(), second.to_dict(details=True), sizes, "torch" in sys.modules]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OOMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "job.yaml").write_text(CONFIG)
    return tmp_path


def test_checks_share_one_trace_and_the_caller_never_imports_torch(folder):
    done = subprocess.run([sys.executable, "-c", CALLER], cwd=folder, stdout=subprocess.PIPE, check=True)
    first, second, sizes, imported_torch = json.loads(done.stdout)
    assert not imported_torch
    assert (first["verdict"], first["max_safe_batch_size"]) == ("fits", None)
    assert first["run"]["parameters"] == 4097 * (4096 + 8)
    assert first["peak_allocated_bytes"] == sum(first["breakdown"].values()) > 5 * 4 * 4096**2
    assert (second["run"]["batch_size"], second["capacity_bytes"]) == (128, 2**31)
    assert second["details"]["module_tree"]["bytes"] == second["peak_allocated_bytes"]
    assert 128 < second["max_safe_batch_size"] == sizes[0] < sizes[1]


def test_bad_input_is_raised_with_its_file_and_line(folder):
    (folder / "job.yaml").write_text(CONFIG.replace("gpu: t4", "gpu: {name: t4, allocator: 'expandable:True'}"))
    with pytest.raises(oomcheck.InputError) as raised:
        oomcheck.check(folder / "job.yaml", cache=False)
    assert (raised.value.key, raised.value.line) == ("gpu.allocator", 7)
    assert raised.value.file.endswith("job.yaml")
    assert not (folder / "cache").exists()


def test_the_guard_raises_for_oom_with_the_remedies():
    result = toy.check(toy.config({"batch_size": 64}), remedies=True)
    with pytest.raises(oomcheck.PredictedOverflow, match="accumulation") as raised:
        result.raise_for_overflow()
    assert raised.value.result is result


def test_the_guard_lets_tight_pass_unless_strict():
    assert toy.check(toy.config()).raise_for_overflow(strict=True) is None
    tight = toy.check(toy.config({"gpu.margin": 0.6}))
    assert tight.raise_for_overflow() is None
    with pytest.raises(oomcheck.PredictedOverflow, match="margin"):
        tight.raise_for_overflow(strict=True)


def test_the_guard_never_lets_unknown_pass():
    with pytest.raises(oomcheck.TraceError, match=r"toy\.py:3"):
        toy.check(toy.config(refuses_batch=8)).raise_for_overflow()

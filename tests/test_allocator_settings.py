"""The allocator's settings count wherever they come from, and a job that reads its card is traced for each card."""

import pytest
from analysis import toy
from checking import GIB, assumes, checked

from oomcheck.allocator import environment
from oomcheck.config import load_config
from oomcheck.errors import InputError
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study

NET = """
import os
import torch
{start}
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
    def forward(self, x):
        scratch = torch.empty({size}, dtype=torch.uint8, device="cuda")
        return super().forward(x).mean()
"""


def job(folder, start="", size=8 * GIB):
    (folder / "net.py").write_text(NET.format(start=start, size=size))
    return {"model": {"factory": f"{folder}/net.py:Net"}, "inputs": {"x": {"shape": ["batch", 4]}}, "gpu": "t4"}


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_environment_counts_unless_the_key_is_set(monkeypatch, variable):
    monkeypatch.setattr(environment, "torch_release", lambda: (2, 10))
    monkeypatch.setenv(variable, "per_process_memory_fraction:0.05")
    result = toy.check(toy.config())
    assert result.verdict == "oom"
    assert assumes(result, variable)
    assert toy.check(toy.config({"gpu.allocator": ""})).verdict == "fits"


@pytest.mark.parametrize(("release", "verdict"), [((2, 9), "fits"), ((2, 10), "oom")])
def test_the_newer_variable_counts_only_where_torch_reads_it(monkeypatch, release, verdict):
    monkeypatch.setattr(environment, "torch_release", lambda: release)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.05")
    result = toy.check(toy.config())
    assert (result.verdict, assumes(result, "torch 2.9 ignores")) == (verdict, verdict == "fits")


def test_a_mistake_in_the_environment_is_blamed_on_it(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:yes")
    with pytest.raises(InputError, match="environment's PYTORCH_CUDA_ALLOC_CONF"):
        toy.check(toy.config())


@pytest.mark.parametrize(
    ("start", "verdict"),
    [
        ("torch.cuda.set_per_process_memory_fraction(0.5)", "oom"),
        ("torch.cuda.memory.set_per_process_memory_fraction(0.9, 0)", "fits"),
        ("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'per_process_memory_fraction:0.5'", "oom"),
        ("torch.ones(1).cuda(); os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'per_process_memory_fraction:0.5'", "fits"),
    ],
)
def test_what_the_job_tells_the_allocator_counts(tmp_path, start, verdict):
    assert checked(job(tmp_path, start)).verdict == verdict


def test_only_a_job_that_reads_its_card_is_traced_again_on_another_of_its_kind(tmp_path):
    def peaks(size):
        config = job(tmp_path, size=size)
        studies = [Study(tracer), Study(tracer)]
        tracer._cache = TraceCache(tmp_path / size)
        found = [
            answer(study, load_config({**config, "gpu": card}), search=False, remedies=False, details=False)
            for study, card in ((studies[0], "a100-40gb"), (studies[0], "a100-80gb"), (studies[1], "a100-80gb"))
        ]
        return [round(each.peak_allocated_bytes / GIB) for each in found], len(list((tmp_path / size).iterdir()))

    with Tracer() as tracer:
        assert peaks("torch.cuda.get_device_properties(0).total_memory // 2") == ([20, 40, 40], 2)
        assert peaks("2**30 * (1 + ('80' in torch.cuda.get_device_name()))") == ([1, 2, 2], 2)
        assert peaks("2**30 * torch.cuda.get_device_properties(0).major") == ([8, 8, 8], 1)

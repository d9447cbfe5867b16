"""What depends on the machine that a local card is in."""

import json
import platform
import subprocess
from dataclasses import asdict
from unittest import mock

import pytest

from oomcheck.config import load_config
from oomcheck.config.settings import GpuSettings
from oomcheck.gpus import expandable_caveat, has_expandable_segments, probe, query, resolve, resolve_gpu
from oomcheck.gpus.query import LocalDevice
from oomcheck.workloads.command.workload import CommandWorkload
from oomcheck.workloads.study import Study

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def local(monkeypatch):
    def card(device):
        monkeypatch.setattr(resolve, "query_device", lambda variables: device)
        return resolve_gpu(GpuSettings())

    return card


class UnifiedDriver:
    """The driver of a GB10. It has no call that makes a context."""

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, answer, ordinal):
        return 0

    def cuDeviceGetName(self, name, size, device):
        name.value = b"NVIDIA GB10"

    def cuDeviceGetAttribute(self, answer, attribute, device):
        answer._obj.value = {16: 48, 18: 1, 75: 12, 76: 1}[attribute]

    def cuDeviceTotalMem_v2(self, answer, device):
        answer._obj.value = 120 * GIB


def test_on_unified_memory_the_page_cache_is_not_another_process(tmp_path, monkeypatch, local):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(f"MemTotal: {120 * MIB} kB\nMemFree: {41 * MIB} kB\nMemAvailable: {115 * MIB} kB\n")
    monkeypatch.setattr(probe, "MEMINFO", str(meminfo))
    gpu = local(LocalDevice(**probe.ask_driver(UnifiedDriver())))
    assert (gpu.key, gpu.capacity_bytes, gpu.other_processes_bytes) == ("gb10", 120 * GIB, 5 * GIB)
    assert any("shares its memory" in guess.what for guess in gpu.guesses)


def test_a_local_cards_display_is_measured_and_not_guessed(local):
    gpu = local(LocalDevice("NVIDIA GeForce RTX 3060", 11908 * MIB, 8, 6, 28, 300 * MIB, None))
    assert (gpu.overhead_bytes, gpu.uncertain_bytes) == (415 * MIB, 0)


def test_the_card_is_the_one_that_the_command_chooses(monkeypatch):
    def run(command, env, **options):
        asked.append(env)
        device = LocalDevice("Tesla T4", 14912 * MIB, 7, 5, 40, 0, None)
        return subprocess.CompletedProcess(command, 0, json.dumps(asdict(device)).encode())

    asked = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(query.subprocess, "run", run)
    command = "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 python -m json.tool"
    CommandWorkload(Study(mock.Mock()), load_config({"command": command}).settings)
    assert [(env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) for env in asked] == [("1", "PCI_BUS_ID")]


def test_the_size_of_a_local_card_tells_namesakes_apart(local):
    assert local(LocalDevice("NVIDIA GeForce RTX 4060 Ti", 16000 * MIB, 8, 9, 34, 0, None)).key == "rtx-4060-ti-16gb"


@pytest.mark.parametrize(
    ("system", "release", "works", "caveat"),
    [
        ("Linux", "6.8.0-generic", True, ""),
        ("Linux", "5.15.153.1-microsoft-standard-WSL2", True, " (it can fail under WSL)"),
        ("Linux", "5.15.148-tegra", True, " (it can fail on Jetson)"),
        ("Windows", "11", False, " (PyTorch ignores it on Windows)"),
    ],
)
def test_expandable_segments_by_platform(system, release, works, caveat, monkeypatch, local):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    gpu, named = local(LocalDevice("Tesla T4", 14912 * MIB, 7, 5, 40, 0, None)), resolve_gpu(GpuSettings(name="t4"))
    assert (has_expandable_segments(gpu), expandable_caveat(gpu)) == (works, caveat)
    assert (has_expandable_segments(named), expandable_caveat(named)) == (True, " (Linux only)")

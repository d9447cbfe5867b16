"""How the published figures of real cards are read and judged."""

from oomcheck.config import load_config
from tools.accuracy import peaks, store, timm_benchmark


def test_the_failed_batch_is_one_rung_up():
    ladder = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
    assert [timm_benchmark.rung_above(size) for size in ladder[:-1]] == ladder[1:]
    assert {row.batch_size for row in timm_benchmark.rows().values()} <= set(ladder[:-1])


def test_only_a_whole_device_is_compared_with_the_context():
    found = {"verdict": "fits", "peak_reserved_bytes": 800, "overhead_bytes": 200}
    found |= {"nvidia_smi_low_bytes": 900, "nvidia_smi_high_bytes": 1100}
    device, reserved = ({"metric": metric, "bytes": 1000} for metric in ("device", "reserved"))
    assert (peaks.error(device, found), peaks.holds(device, found)) == (0, True)
    assert (round(peaks.error(reserved, found), 6), peaks.in_range(reserved, found)) == (-0.2, False)
    assert not peaks.holds(reserved, found)
    assert not peaks.holds({"metric": "overflow", "bytes": None}, found)


def test_each_published_peak_has_a_valid_config_or_a_reason(monkeypatch):
    monkeypatch.chdir(store.ROOT)
    for name, job in peaks.PUBLISHED.items():
        assert job.get("left_out") or load_config(job["config"]).settings.batch_size, name

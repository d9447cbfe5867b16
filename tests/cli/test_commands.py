import re

import pytest

from oomcheck.result import Card
from oomcheck.verify import compare


def test_explain_shows_modules_tensors_and_the_formula(cli):
    ran = cli("explain", "oom.yaml")
    assert ran.code == 0
    for expected in ("├ layers", "0, 1, 2, 3", "f32[64, 64]", "toy.py:7", "× batch × frames", "Within"):
        assert expected in ran.out
    assert "0, 1, 2, 3" not in cli("explain", "oom.yaml", "--all-modules").out
    report = cli("explain", "oom.yaml", "-f", "json").json
    assert report["details"]["module_tree"]["bytes"] == report["peak_allocated_bytes"]


def test_explain_says_why_it_cannot(cli):
    ran = cli("explain", "unknown.yaml")
    assert ran.code == 3 and "toy.py:3" in ran.out


def test_sweep_has_a_row_for_each_card_and_value(cli):
    command = ["sweep", "fits.yaml", "--gpus", "t4,h100", "--vary", "dims.frames=64,256"]
    rows = cli(*command, "-f", "json").json["rows"]
    short_t4, short_h100, long_t4, _ = sizes = [row["max_safe_batch_size"] for row in rows]
    assert long_t4 < short_t4 < short_h100
    for size, line in zip(sizes, cli(*command).out.splitlines()[1:], strict=False):
        assert f" {size:,} " in line


@pytest.mark.parametrize("flags", ["--vary dims.frames", "--vary dims.frames=", "--vary nonesuch=1", "--gpus nonesuch"])
def test_sweep_refuses_bad_flags(cli, flags):
    assert cli("sweep", "fits.yaml", *flags.split()).code == 2


def test_gpus_and_schema(cli):
    table = cli("gpus").out
    assert all(card["key"] in table for card in cli("gpus", "-f", "json").json)
    assert "batch_size" in cli("schema", "--output", "-").json["properties"]


@pytest.mark.parametrize(
    ("verdict", "overflow", "code", "said"),
    [("fits", None, 0, "+1.00%"), ("fits", "CUDA out of memory.", 1, "DISAGREES"), ("oom", "Full.", 1, "Full.")],
)
def test_verify_sets_predicted_against_measured(cli, monkeypatch, verdict, overflow, code, said):
    peaks = compare.Peaks(101 << 20, 128 << 20), compare.Peaks(100 << 20, 128 << 20)
    found = compare.Verification(Card("t4", "T4", (7, 5), 0), 1 << 34, 8, {}, 3, verdict, *peaks, overflow, [])
    monkeypatch.setattr(compare, "verify", lambda *_, **__: found)
    ran = cli("verify", "fits.yaml")
    assert ran.code == code and said in ran.out and re.search(r"101.00 MiB +100.00 MiB", ran.out)

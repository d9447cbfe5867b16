"""The command that owners of real cards run, here on the mock GPU."""

import json
import os
import time

from mock import needs_mock, run_on_mock

from tools.measure_card import cases
from tools.measure_card.isolation import isolated


@needs_mock
def test_each_part_measures_its_first_point(tmp_path):
    parts = ["context", "recurrent", "convolution", "attention", "ctc"]
    output = tmp_path / "card.json"
    done = run_on_mock("-m", "tools.measure_card", *parts, "--quick", "--output", output, mib=8000, context_mib=300)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(output.read_text())
    assert (found["card"]["mock"], found["card"]["capacity_bytes"]) == (True, 8000 * 2**20)
    context, recurrent, convolution, attention, ctc = (found["parts"][name]["rows"][0] for name in parts)
    assert context["outside_bytes"] == 300 * 2**20
    # The mock GPU gives cuDNN no scratch memory.
    assert (recurrent["node"], recurrent["reserve_bytes"]) == ("CudnnRnnBackward0", 0)
    assert convolution["forward"]["events"] == [8 * 64 * 56 * 56 * 4]
    assert "EfficientAttention" in attention["node"]
    assert attention["backward"]["temporary_bytes"] > 0
    assert ctc["node"].startswith("CudnnCtcLoss")


def hangs(share):
    yield {"point": 1}
    time.sleep(600)


def dies(share):
    yield {"point": 1}
    os._exit(1)


def test_a_part_that_hangs_or_dies_keeps_its_rows():
    for part, seconds, why in ((hangs, 2, "out of time"), (dies, 60, "its process died")):
        result = isolated(part, seconds)
        assert (result["rows"], result["stopped"]) == ([{"point": 1}], why)


def counts(share):
    return ({"point": point} for point in range(7)[share])


def test_workers_share_the_points_of_a_part():
    result = isolated(counts, 60, workers=3)
    assert (sorted(row["point"] for row in result["rows"]), result["stopped"]) == ([*range(7)], None)


def test_the_sampled_cases_exist():
    assert [name for name in cases.SAMPLE if not (cases.ROOT / "tools" / "reference" / name).is_file()] == []

"""Where a part of the overhead is known only by its ends, the low one decides `oom` and the high one `fits`."""

import pytest
from checking import MIB, answered

from tools.accuracy import overheads

NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, size):
        super().__init__(4, 4)
        self.register_buffer("table", torch.empty(size, dtype=torch.uint8), persistent=False)

    def forward(self, x):
        return super().forward(x).mean()
"""


@pytest.mark.parametrize(
    ("gpu", "mib", "verdict", "key"),
    [
        ("rtx-3060", 10_400, "fits", ""),
        ("rtx-3060", 11_000, "tight", "gpu.display"),
        ({"name": "rtx-3060", "display": False}, 11_000, "fits", ""),
        ("rtx-a6000", 42_800, "fits", ""),
        ("rtx-a6000", 45_600, "tight", "gpu.memory"),
        ({"name": "rtx-a6000", "memory": "45490MiB"}, 45_600, "oom", ""),
        ("rtx-a6000", 48_400, "oom", ""),
    ],
)
def test_between_the_ends_a_job_is_tight_and_is_told_the_key(tmp_path, gpu, mib, verdict, key):
    (tmp_path / "net.py").write_text(NET)
    model = {"factory": f"{tmp_path}/net.py:Net", "args": {"size": mib * MIB}}
    result = answered({"model": model, "inputs": {"x": {"shape": ["batch", 4]}}, "gpu": gpu})
    assert (result.verdict, key in result.reason) == (verdict, True), result.reason


def test_a_job_that_fits_has_room_for_the_overhead_of_every_public_message_from_an_unmeasured_card():
    estimated = [each for each in overheads.messages() if each.kind == "One card, estimated"]
    assert estimated and all(each.is_covered for each in estimated)


def test_the_low_end_of_nccl_is_never_far_above_a_public_message():
    assert min(each.excess_mib for each in overheads.messages() if each.several_cards) > -256

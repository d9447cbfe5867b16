import re
from pathlib import Path

import torch
from tracing import jobs

from oomcheck.cuda import autocast

HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
LISTS = {
    "LOWER_PRECISION_FP": autocast.LOWER_PRECISION,
    "FP32": autocast.FP32,
    "FP32_SET_OPT_DTYPE": autocast.FP32_RESULT,
    "PROMOTE": autocast.WIDEST,
}


def test_our_autocast_lists_hold_those_of_the_installed_wheel():
    text = HEADER.read_text().replace("\\\n", " ")
    for macro, ours in LISTS.items():
        (body,) = re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", text)
        theirs = {entry.replace(", ", ".") for entry in re.findall(r"_\((.*?)\)", body)}
        assert len(theirs) > 5
        assert {name for name in theirs if "dimname" not in name.lower()} <= set(ours.split()), macro


def test_a_tested_release_is_not_probed(apart):
    assert apart(jobs.self_check, (2, 14), True) == [[], []]


def test_another_release_that_passes_the_self_check_gets_a_warning(apart):
    for (warning,) in apart(jobs.self_check, (3, 0), False):
        assert "torch 3.0 is outside the tested range" in warning


def test_another_release_that_fails_it_gets_no_trace(apart):
    assert "fails the self-check" in apart(jobs.self_check, (2, 5), True)

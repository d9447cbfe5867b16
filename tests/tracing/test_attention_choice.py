"""The kernel that attention gets, and what it allocates."""

import json

import pytest
from mock import needs_mock, run_on_mock
from tracing import attention_choices

from oomcheck.cuda.rules import TORCH


@needs_mock
@pytest.mark.parametrize(
    ("gpu", "cc", "sms"), [("t4", 75, 40), ("a100-80gb", 80, 108), ("l4", 89, 58), ("h100", 90, 132)]
)
def test_kernels_and_peaks_are_those_of_the_mock_gpu(apart, gpu, cc, sms):
    done = run_on_mock(attention_choices.__file__, cc=cc, sms=sms)
    assert done.returncode == 0, done.stderr
    real = {name: tuple(found) for name, found in json.loads(done.stdout).items()}
    assert apart(attention_choices.traced, gpu) == real


def test_an_odd_address_or_a_priority_leads_to_the_plain_kernel(apart):
    kernels = {name: kernel for name, (kernel, _) in apart(attention_choices.traced, "a100-80gb").items()}
    assert "Attention" not in kernels["plain first"]
    assert ("Attention" in kernels["odd address"]) == (TORCH < (2, 12))
    assert "Efficient" in kernels["aligned address"] and "Cudnn" in kernels["cudnn first"]


@pytest.mark.parametrize(
    ("release", "cudnn", "kernel"),
    [
        ((2, 9), (9, 19, 0), "Flash"),
        ((2, 10), (9, 10, 2), "Flash"),
        ((2, 10), (9, 15, 1), "Cudnn"),
        ((2, 14), (9, 15, 0), "Flash"),
    ],
)
def test_cudnn_comes_first_on_hopper_by_its_version(apart, release, cudnn, kernel):
    assert kernel in apart(attention_choices.kernel_on_hopper, release, cudnn)

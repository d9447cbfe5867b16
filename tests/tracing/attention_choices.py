"""Calls of attention whose kernel is easy to get wrong. Run as a script, it prints the peak of each on the card."""

import contextlib
import json
import os
from itertools import accumulate
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PLAIN, EFFICIENT, CUDNN = SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
FLASH = SDPBackend.FLASH_ATTENTION
MANY = {"batch": 65536 + 8, "heads": 1, "length": 8, "width": 8}
CASES = {
    "first call, plain first": {"order": [PLAIN, FLASH, CUDNN]},
    "after the first": {},
    "plain first": {"order": [PLAIN, FLASH]},
    "efficient first": {"order": [EFFICIENT, FLASH, PLAIN]},
    "cudnn first": {"order": [CUDNN, FLASH, PLAIN]},
    "flash, then plain": {"order": [FLASH, PLAIN, EFFICIENT], "dtype": torch.float32},
    "odd address": {"offset": 1, "dtype": torch.float32},
    "odd address, half": {"offset": 4},
    "odd address, half, mask": {"offset": 4, "mask": (256, 256)},
    "aligned address": {"offset": 4, "dtype": torch.float32},
    "mask of three dimensions": {"mask": (4, 256, 256)},
    "mask of four dimensions": {"mask": (2, 1, 1, 256)},
    "mask by columns": {"mask": (256, 256), "by_columns": True},
    "grouped, mask": {"mask": (2, 1, 256, 256), "key_heads": 2, "backward": False},
    "heads of 96": {"width": 96, "mask": (256, 256)},
    "heads of 128": {"width": 128, "mask": (256, 256)},
    "wide heads": {"width": 160, "mask": (256, 256)},
    "wide heads, no training": {"width": 160, "mask": (256, 256), "backward": False},
    "many": MANY,
    "many, mask": {**MANY, "mask": (8, 8)},
    "many, fp32": {**MANY, "dtype": torch.float32},
    "many, fp32, no training": {**MANY, "dtype": torch.float32, "backward": False},
}


def attend(
    batch=2,
    heads=4,
    length=256,
    width=64,
    *,
    key_heads=None,
    dtype=torch.float16,
    offset=0,
    mask=None,
    by_columns=False,
    order=None,
    backward=True,
):
    def make(count):
        flat = torch.empty(offset + batch * count * length * width, dtype=dtype, device="cuda", requires_grad=backward)
        return flat[offset:].view(batch, count, length, width)

    q, k, v = make(heads), make(key_heads or heads), make(key_heads or heads)
    mask = mask and torch.empty(mask, dtype=dtype, device="cuda")
    with sdpa_kernel(order, set_priority=True) if order else contextlib.nullcontext():
        output = scaled_dot_product_attention(q, k, v, mask.mT if by_columns else mask, enable_gqa=bool(key_heads))
    if backward:
        output.backward(torch.empty_like(output))
    return type(output.grad_fn).__name__


def on_card():
    """The kernel and the peak of each case, with cuBLAS's workspaces made beforehand."""
    warm_up()
    found = {}
    for name, options in CASES.items():
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        found[name] = attend(**options), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return found


def warm_up():
    square = torch.empty(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()


def traced(gpu):
    """The same under the tracer. One trace runs them all, since the first call of a process is special."""
    from tracing import jobs

    kernels = []

    def job(measure):
        warm_up()
        for options in CASES.values():
            with measure():
                kernels.append(attend(**options))

    trace = jobs.tracer_module().trace_function(job, jobs.card(gpu))
    peaks = [max(accumulate(jobs.sizes(trace, trace.programs[step.program], {}))) for step in trace.schedule[1:]]
    return dict(zip(CASES, zip(kernels, peaks, strict=True), strict=True))


def kernel_on_hopper(release, cudnn):
    from tracing import jobs

    from oomcheck.cuda import attention_order

    kernels = []
    with mock.patch.multiple(attention_order, TORCH=release, cudnn_version=lambda: cudnn):
        jobs.tracer_module().trace_function(lambda measure: kernels.append(attend()), jobs.card("h100"))
    return kernels[0]


if __name__ == "__main__":
    print(json.dumps(on_card()), flush=True)
    os._exit(0)  # autograd's thread can abort an interpreter that is shutting down

"""Registers the support for every library. That for one starts only when the job imports it."""

import functools
import traceback
from itertools import takewhile

from oomcheck.integrations import (
    accelerate,
    diffusers,
    lightning,
    media,
    numba,
    picklers,
    pytorch,
    pyyaml,
    rnnt_asg,
    urllib3,
    vllm,
    weightless,
    zero_optimizer,
)
from oomcheck.integrations.bitsandbytes import real as real_bitsandbytes
from oomcheck.integrations.deepspeed import real as real_deepspeed
from oomcheck.integrations.flash_attn import package as flash_attn
from oomcheck.integrations.transformers import trainer
from oomcheck.meta.call_sites import OUTERMOST
from oomcheck.tracing import tracer
from oomcheck.tracing.compiler import unpatched

_LOOPS = {**trainer.LOOPS, **lightning.LOOPS, **accelerate.LOOPS}
"""The name of each framework, by the package that holds its loop. The first that is running names the loop."""


@functools.cache
def for_tracing() -> None:
    """Installs the tracer, and takes the libraries' kernels and weights away."""
    tracer.install()
    with unpatched.noting_patches():
        for library in (real_bitsandbytes, real_deepspeed, pytorch, rnnt_asg, vllm, flash_attn, weightless, numba):
            library.install()


@functools.cache
def for_scripts() -> None:
    """Adds what the frameworks' own loops need."""
    for_tracing()
    for library in (trainer, accelerate, lightning, diffusers, media, picklers, pyyaml, urllib3, zero_optimizer):
        library.install()


def running_framework() -> str:
    """The name of the framework whose loop is on the stack, or "" for none."""
    frames = takewhile(lambda frame: frame.f_code not in OUTERMOST, (each for each, _ in traceback.walk_stack(None)))
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    return next((name for owner, name in _LOOPS.items() if any(each.startswith(owner) for each in modules)), "")

"""The variables from which PyTorch takes the allocator's settings."""

import re
from collections.abc import Iterator, Mapping
from functools import cache

from oomcheck.guesses import Guess, stated

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""In the order of c10/cuda/CUDAAllocatorConfig.h. The first that is set counts, even if it is empty."""
_READS_BOTH = (2, 10)
"""In 2.9.1 that header names only the first, though torch warns against it (pytorch/pytorch#183387)."""


@cache
def torch_release() -> tuple[int, ...]:
    """The first two numbers of the installed torch's version, read without importing torch."""
    from importlib import metadata  # slow to import, and seldom needed

    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2]))
    except metadata.PackageNotFoundError:
        return _READS_BOTH


def _is_read(variable: str) -> bool:
    return variable == VARIABLES[0] or torch_release() >= _READS_BOTH


def exported(environment: Mapping[str, str]) -> tuple[str, str]:
    """The variable that counts and its text, or two empty strings."""
    return next(((name, environment[name]) for name in VARIABLES if name in environment and _is_read(name)), ("", ""))


def ignored(environment: Mapping[str, str]) -> Iterator[Guess]:
    """Says which settings the installed torch does not read."""
    for name in VARIABLES:
        if environment.get(name) and not _is_read(name):
            release = ".".join(map(str, torch_release()))
            what = f"torch {release} ignores {name}={environment[name]} for CUDA, so the run is replayed without it."
            yield stated(what, f"Set {VARIABLES[0]} instead.")

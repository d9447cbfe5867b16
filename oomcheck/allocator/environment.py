"""The variables from which PyTorch takes the allocator's settings."""

from collections.abc import Mapping

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""In the order of c10/cuda/CUDAAllocatorConfig.h. The first that is set counts, even if it is empty."""


def exported(environment: Mapping[str, str]) -> tuple[str, str]:
    """The variable that counts and its text, or two empty strings."""
    return next(((name, environment[name]) for name in VARIABLES if name in environment), ("", ""))

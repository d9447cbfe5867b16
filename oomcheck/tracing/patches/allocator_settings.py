"""Takes down what the job itself tells the allocator: a memory fraction, or the text of its settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from oomcheck.allocator.environment import VARIABLES, exported, ignored
from oomcheck.guesses import stated
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import Tracing, current
from oomcheck.patching import patch, patch_all


@dataclass
class AllocatorCalls:
    text: str | None = None
    memory_fraction: float | None = None


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    tracing = current()
    # Once the loop has begun, steps have already run under the earlier fraction.
    earlier = tracing.part(AllocatorCalls).memory_fraction if tracing.started else None
    tracing.part(AllocatorCalls).memory_fraction = float(fraction if earlier is None else min(fraction, earlier))
    if fraction < 1:
        tracing.guess(stated(f"The code at {current_line()} limits the job to {fraction:.0%} of the card."))


def _get_fraction(device: Any = None) -> float:
    return current().part(AllocatorCalls).memory_fraction or 1.0


def _set_text(text: str) -> None:
    current().part(AllocatorCalls).text = text


def inherited_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in VARIABLES if name in os.environ}


def follow_environment(tracing: Tracing, inherited: Mapping[str, str]) -> None:
    """PyTorch reads its variables when the allocator is first used, so the job may set them until then.

    `inherited` has those of the check itself, which are not the job's doing.
    """
    before = exported(inherited)

    def read() -> None:
        if os.environ.get(VARIABLES[1]) != inherited.get(VARIABLES[1]):
            for guess in ignored(os.environ):
                tracing.guess(guess)
        if (now := exported(os.environ)) != before and tracing.part(AllocatorCalls).text is None:
            tracing.part(AllocatorCalls).text = now[1]

    tracing.recorder.at_first_allocation = read


def install() -> None:
    fractions = {"set_per_process_memory_fraction": _set_fraction, "get_per_process_memory_fraction": _get_fraction}
    patch_all(torch.cuda, fractions)
    patch_all(torch.cuda.memory, {**fractions, "_set_allocator_settings": _set_text})
    if hasattr(torch._C, "_accelerator_setAllocatorSettings"):  # new in torch 2.10
        patch(torch._C, "_accelerator_setAllocatorSettings", _set_text)

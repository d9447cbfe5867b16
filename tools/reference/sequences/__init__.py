"""The allocations and frees of a job in order, on the mock GPU and as oomcheck predicts them, and how they differ."""

from tools.mockcuda.history import Event

Parts = list[tuple[str, list[Event]]]
"""The set-up, each step and each evaluation, with a title."""

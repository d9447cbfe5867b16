"""Makes a whole replay, with its records, from the block sizes that the loop in C found.

Only the few steps that a report describes are gone through event by event. Of the others, only what outlives them is.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from oomcheck.allocator import CachingAllocator, OutOfMemory
from oomcheck.analysis.replay.given_blocks import FAILS, GivenBlocks
from oomcheck.analysis.replay.live_tensors import LiveTensors
from oomcheck.analysis.replay.native import StepOutcome
from oomcheck.analysis.replay.prepared_trace import ALLOCATE, ALLOCATE_ELASTIC, FREE_EARLIER, PreparedProgram
from oomcheck.analysis.replay.sequence import Replay, RunStep, Stop, take_down
from oomcheck.analysis.replay.size_slots import Scratch


def played_back(
    steps: Sequence[RunStep], outcomes: Sequence[StepOutcome], like: CachingAllocator, scratch: Scratch
) -> Replay:
    """The replay that these outcomes describe.

    `like` is an unused allocator with the settings and the card of the replay.
    """
    ran = list(zip(steps, outcomes, strict=False))
    allocator = GivenBlocks(_failure(*ran[-1], like, scratch))
    replayed, whole, lasting = Replay(LiveTensors(allocator, 0)), cache(_whole), cache(_lasting)
    in_run = (outcome for step, outcome in ran if step.where.in_run and outcome.failed < 0)
    highest = max(in_run, key=lambda outcome: outcome.peak_allocated, default=None)
    for step, outcome in ran:
        sizes, fails = np.frombuffer(outcome.blocks, np.int64).tolist(), outcome.failed >= 0
        if fails:
            sizes[outcome.failed] = FAILS
        described = fails or outcome is highest or (not step.where.in_run and step.where.batch >= 0)
        allocator.peak_allocated, allocator.peak_reserved = outcome.peak_allocated, outcome.peak_reserved
        allocator.retries = outcome.retries
        try:
            prepared = (whole if described else lasting)(step.prepared)
            take_down(replayed, step.where, replayed.memory.run(prepared, step.shape, sizes, step.where.lane))
        except OutOfMemory as error:
            assert replayed.memory.latest
            replayed.stop = Stop(step.where, replayed.memory.latest, error.with_traceback(None))
    return replayed


def _failure(step: RunStep, outcome: StepOutcome, like: CachingAllocator, scratch: Scratch) -> OutOfMemory | None:
    if outcome.failed < 0:
        return None
    slots = step.prepared.traced.sizes
    (slot,) = slots.slots([step.prepared.program.tensors[outcome.failed]])
    requested = slots.at(step.shape, scratch)[slot]
    segment = like.settings.segment_size(like.settings.block_size(requested))
    return OutOfMemory(segment, requested, outcome.allocated, outcome.reserved, (like.capacity or 0) - outcome.taken)


def _whole(prepared: PreparedProgram) -> PreparedProgram:
    """The program with a slot for each tensor, so that each can be given its own block's size."""
    events = [(ALLOCATE if action == ALLOCATE_ELASTIC else action, at, at, 0) for action, at, _, _ in prepared.events]
    return PreparedProgram(prepared.traced, prepared.program, events)


def _lasting(prepared: PreparedProgram) -> PreparedProgram:
    """The program cut down to the residents that it frees and the tensors that outlive it."""
    made = [(ALLOCATE, survivor.tensor, survivor.tensor, 0) for survivor in prepared.program.survivors]
    freed = [event for event in prepared.events if event[0] == FREE_EARLIER]
    return PreparedProgram(prepared.traced, prepared.program, [*freed, *made])

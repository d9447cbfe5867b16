"""Traces in turn the ranks that may run other code than the first, as the stages of a pipeline do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from oomcheck.errors import TraceError
from oomcheck.guesses import MEASURE_IT, Guess, as_clause, distinct, doubt, stated
from oomcheck.meta.state import slot
from oomcheck.patching import wrap, wrap_on_import
from oomcheck.trace.format import Trace
from oomcheck.tracing.single_pass import Pass
from oomcheck.units import format_bytes

_MOST_RANKS = 8


def _note_peers(ranks: list[int]) -> None:
    if slot.tracing:
        slot.tracing.ranks.peers.update(ranks)


def _make_stage(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
    original(stage, *args, **kwargs)
    _note_peers(dist.get_process_group_ranks(stage.group or dist.group.WORLD))


def _exchange(original: Any, group: Any, tensors: Any, peer: int, *args: Any) -> Any:
    _note_peers([dist.get_global_rank(group, peer)])
    return original(group, tensors, peer, *args)


def install() -> None:
    wrap_on_import("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", _make_stage)
    for name in ("send", "recv"):
        wrap(dist.ProcessGroup, name, _exchange)


def fullest_rank(trace_rank: Callable[[int], Pass]) -> Trace:
    """The trace of the rank whose tensors peak highest, with the doubts of them all.

    Of a long pipeline the ends go first: the first stage keeps the most micro-batches, and the last has the loss.
    """
    first = trace_rank(0)
    passes, peers, doubts = {0: first}, {*first.peers, *first.singled_out}, list[Guess]()
    tried = {0}
    while (waiting := sorted(peers - tried)) and len(tried) < _MOST_RANKS:
        tried.add(rank := waiting[-1 if len(tried) % 2 else 0])
        try:
            passes[rank] = trace_rank(rank)
            peers |= passes[rank].peers
        except TraceError as error:
            what = f"Rank {rank} may run other code than rank 0, and could not be traced: {as_clause(error.reason)}"
            doubts.append(doubt(what, error.remedy))
    if waiting:
        what = f"The ranks differ in their code or their batches, and {len(waiting):,} of them were not traced."
        doubts.append(doubt(what, MEASURE_IT))
    if len(tried) == 1:
        return first.trace
    doubts += [guess for done in passes.values() for guess in done.trace.doubts]
    peaks = {rank: passes[rank].peak_and_total_bytes[0] for rank in sorted(passes)}
    fullest = max(peaks, key=lambda rank: peaks[rank] + passes[rank].trace.guest_bytes)
    each = ", ".join(f"{format_bytes(peak)} on rank {rank}" for rank, peak in peaks.items())
    trace = passes[fullest].trace
    said = f"The ranks differ, and the figures are those of the fullest, rank {fullest}. Tensors peak at {each}."
    differ = [stated(said)] if first.peers - {0} or len(set(peaks.values())) > 1 else []
    return replace(trace, guesses=distinct([*differ, *trace.guesses, *doubts]))

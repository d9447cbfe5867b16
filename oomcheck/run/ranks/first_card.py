"""What the other ranks of a machine put on its first card, as by using `cuda` before `set_device`.

Rank 0 cannot tell, since that card is its own. So rank 1 is run too, as a guest, and stands for all the others.
"""

import builtins
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oomcheck.allocator import CachingAllocator
from oomcheck.allocator.blocks import Block
from oomcheck.allocator.settings import AllocatorSettings
from oomcheck.gpus.cards import unmeasured_overhead
from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import KEEP_OFF_FIRST_CARD, Guess, doubt, stated
from oomcheck.integrations import checkpoints
from oomcheck.meta.ranks import Siblings
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing
from oomcheck.patching import patch, wrap
from oomcheck.run.writing.peaks import need_of
from oomcheck.trace.format import Action, Trace
from oomcheck.tracing.single_pass import needed_bytes
from oomcheck.units import format_bytes

_STEPS = 3
"""By then a rank has made all that it keeps, the optimizer's state included."""
_MOST_NAPS = 10_000


class Visit(NamedTuple):
    """What the guest's allocator reserves on the first card."""

    in_set_up: int = 0
    """The most bytes during its set-up."""
    in_steps: Sequence[int] = (0,)
    """At the start of the first step, and then the most in each."""
    line: str = ""
    """The code that puts the most there, or else that makes a context."""
    loads: frozenset[str] = frozenset()
    """The lines at which it loaded with no `map_location`."""
    failed: bool = False
    peak: int = 0
    """The most bytes that its tensors have taken on any card."""
    same_tests: frozenset[str] = frozenset()
    """The tests in `Siblings.singled_out` that have read 0 in the guest's pass too, and so do not read the rank."""


def become_guest(tracing: Tracing, of_rank_zero: Siblings) -> None:
    """Prepares the pass of rank 1, for which no rank 0 is running."""
    tracing.ranks.siblings.files = of_rank_zero.files
    os.environ.update(of_rank_zero.variables)
    naps = iter(range(_MOST_NAPS))

    def nap(seconds: float) -> None:
        if next(naps, None) is None:
            raise TimeoutError("this rank waits for rank 0")

    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and mode == "rb":
            checkpoints.exists(os.fsdecode(file))
        return original(file, mode, *args, **kwargs)

    patch(time, "sleep", nap)
    wrap(builtins, "open", open_file)


def has_seen_enough(tracing: Tracing, of_rank_zero: Siblings) -> bool:
    """Whether the guest has trained for a few steps on its own card alone, and will load nothing later."""
    programs = tracing.recorder.programs
    if of_rank_zero.loads_late or len(programs) <= _STEPS + 1 or not tracing.started:
        return False
    return all(allocation.card for events in programs[-_STEPS:] for allocation in made_in(events))


def visit_of(tracing: Tracing, of_rank_zero: Siblings, *, failed: bool) -> Visit:
    """Replays the guest's use of the first card. What it frees there stays in its cache."""
    loads = frozenset(tracing.ranks.siblings.unmapped_loads)
    if first_visible() != of_rank_zero.first_visible:  # its `cuda:0` is another card
        return Visit(loads=frozenset(of_rank_zero.unmapped_loads))
    allocator, blocks, peaks = CachingAllocator(None, AllocatorSettings()), dict[object, Block](), list[int]()
    by_line, parent = dict[str, int](), tracing.ranks.siblings.spawned_at
    for events in tracing.recorder.programs:
        allocator.peak_reserved = allocator.reserved
        for action, allocation in events[parent:]:
            if action == Action.EMPTY_CACHE:
                allocator.empty_cache()
            elif action == Action.FREE and allocation in blocks:
                allocator.free(blocks.pop(allocation))
            elif action == Action.ALLOCATE and not allocation.card and (size := needed_bytes(allocation)):
                blocks[allocation] = allocator.malloc(size, allocation.stream)
                by_line[allocation.site.line] = by_line.get(allocation.site.line, 0) + size
        peaks += [allocator.peak_reserved] if peaks else [allocator.peak_reserved, allocator.reserved]
        parent = max(parent - len(events), 0)
    line = max(by_line, key=by_line.__getitem__, default=tracing.cards.context_line)
    return Visit(peaks[0], peaks[1:], line, loads, failed)


def first_visible() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]


def with_guests(trace: Trace, gpu: Gpu, siblings: Siblings, visit: Visit) -> Trace:
    """Rank 0's trace, with what the other ranks hold on its card."""
    guesses = [*trace.guesses, *_unseen_loads(siblings, visit)]
    if not (visit.in_set_up or max(visit.in_steps) or visit.line):
        return replace(trace, guesses=guesses)
    # Whatever rank 0 has ever needed stays in its cache, where no other process can have it, unless it is emptied.
    empties = any(action == Action.EMPTY_CACHE for program in trace.programs[1:] for action, _ in program.events)
    held = min(visit.in_steps) if empties else max(visit.in_steps)
    stays = bool(held or visit.in_set_up or not max(visit.in_steps))
    who = "The other rank" if siblings.count == 1 else f"Each of the {siblings.count} other ranks"
    if stays:
        keeps = f"{format_bytes(held)} and a CUDA context" if held else "a CUDA context"
        what = f"{who} keeps {keeps} on cuda:0, because of the code at {visit.line}."
        guesses.append(stated(what, KEEP_OFF_FIRST_CARD, line=visit.line))
    contexts = 0 if stays else siblings.count * unmeasured_overhead(gpu.capability, gpu.multiprocessors)[0]
    if (most := _beyond(trace, siblings.count, visit, held) + contexts) > 0:
        size = format_bytes(max(visit.in_set_up, *visit.in_steps))
        what = f"{who} puts {size} on cuda:0 for a while, at {visit.line}, perhaps when that card is fullest."
        guesses.append(doubt(what, KEEP_OFF_FIRST_CARD, line=visit.line)._replace(most_bytes=most))
    return replace(trace, guesses=guesses, guests=siblings.count * stays, guest_bytes=siblings.count * held)


def with_parent(trace: Trace, siblings: Siblings) -> Trace:
    """Rank 0's trace, with the context of the process that spawned the ranks.

    That one's tensors are in the trace already.
    """
    if not (line := siblings.parent_line):
        return trace
    what = f"The process that starts the ranks keeps a CUDA context on cuda:0, because of the code at {line}."
    return replace(trace, guests=trace.guests + 1, guesses=[*trace.guesses, stated(what, line=line)])


def _beyond(trace: Trace, guests: int, visit: Visit, held: int) -> int:
    """How much more the card may hold for a while than at rank 0's peak. The ranks set up at the same time."""
    assert trace.script
    in_set_up = guests * (visit.in_set_up - held) - (need_of(trace)[0] - trace.script.steps[0].rise)
    return max(in_set_up, guests * (max(visit.in_steps) - held))


def _unseen_loads(siblings: Siblings, visit: Visit) -> Iterator[Guess]:
    """If the guest failed: a note of that, and a doubt for each load with no `map_location` that it did not reach."""
    if not visit.failed:
        return
    yield stated("Rank 1 could not be run without the others, so what it does later is taken to stay on its own card.")
    for line, size in siblings.unmapped_loads.items():
        if line not in visit.loads:
            what = f"Every rank may load {format_bytes(size)} onto cuda:0 at {line}, which has no `map_location`."
            yield doubt(what, 'Load with `map_location="cpu"`.', line=line)._replace(most_bytes=siblings.count * size)

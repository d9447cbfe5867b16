"""Traces the threads that the user's code starts. PyTorch gives a new thread no dispatch mode."""

import functools
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils._pytree import tree_leaves

from oomcheck.guesses import doubt
from oomcheck.locations import PACKAGE, is_users
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.recorder import made_in
from oomcheck.meta.state import Tracing, slot
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import wrap
from oomcheck.tracing import swallowed
from oomcheck.tracing.dispatch.mode import MemoryMode
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.instrument import never_returns

_HEAD_START_SECONDS = 0.2
"""Lets a short task end before its starter goes on, so that the trace does not depend on timing."""
_IDLE_SECONDS = 3
_join = threading.Thread.join
_one_operator_at_a_time = threading.RLock()


@dataclass
class _Threads:
    lines: dict[threading.Thread, str] = field(default_factory=dict)
    """The line that started each thread."""
    unjoined: set[threading.Thread] = field(default_factory=set)
    alongside: set[str] = field(default_factory=set)
    """The lines whose threads the job did not wait for."""
    allocated: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The bytes that the threads of each line allocate in each program."""
    pools: WeakSet[ThreadPoolExecutor] = field(default_factory=WeakSet)
    endless: WeakSet[threading.Thread] = field(default_factory=WeakSet)


def _dispatch(original: Callable[..., Any], mode: MemoryMode, *args: Any, **kwargs: Any) -> Any:
    """Runs one operator at a time, and notes what threads allocate and whether the job goes on beside them."""
    with _one_operator_at_a_time:
        tracing = mode.tracing
        threads: _Threads | None = tracing.kept.get(_Threads)
        if threads is None or tracing.ledger is not tracing.recorder:
            return original(mode, *args, **kwargs)
        events, line = tracing.recorder.events, threads.lines.get(threading.current_thread())
        before, result = len(events), original(mode, *args, **kwargs)
        if line is None:
            threads.alongside.update(threads.lines[thread] for thread in threads.unjoined)
        else:
            size = sum(allocation.request.size for allocation in made_in(events[before:]))
            threads.allocated[line, len(tracing.recorder.programs)] += size
        return result


@functools.cache
def _take_turns() -> None:
    """Puts the lock around the dispatch mode, once a thread needs it. A job with one thread does not pay for it."""
    wrap(MemoryMode, "__torch_dispatch__", _dispatch)


def _started_by_user() -> bool:
    """Whether the user's code is starting a thread, directly or through the standard library's pools.

    A library's threads load data or draw progress bars.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
        if not file.startswith(PACKAGE) and (is_users(file) or package not in sys.stdlib_module_names):
            return is_users(file)
    return False


def _start(start: Callable[..., None], thread: threading.Thread) -> None:
    """Starts a thread, under the dispatch mode and with a head start if it is the user's."""
    tracing, run = slot.tracing, thread.run
    if tracing is None or not _started_by_user():
        return start(thread)

    def traced() -> None:
        try:
            with MemoryMode(tracing):
                run()
        except Exception as error:
            swallowed.caught(error)
            raise

    _take_turns()
    threads = tracing.kept.setdefault(_Threads, _Threads())
    threads.lines[thread] = current_line()
    threads.unjoined.add(thread)
    if never_returns(getattr(thread, "_target", None) or run):
        threads.endless.add(thread)
    thread.run = traced  # type: ignore[method-assign]
    start(thread)
    return _join(thread, _HEAD_START_SECONDS)


def _submit(submit: Callable[..., Any], pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Submits a task to a pool.

    A library's pool is traced for a task that is handed a tensor on the card, as a logger's is.
    """
    tracing = slot.tracing
    on_card = (isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((args, kwargs)))
    if tracing and (is_users_pool := _started_by_user()):
        tracing.kept.setdefault(_Threads, _Threads()).pools.add(pool)
    if tracing is None or is_users_pool or not any(on_card):
        return submit(pool, task, *args, **kwargs)

    def traced() -> Any:
        with MemoryMode(tracing):
            return task(*args, **kwargs)

    _take_turns()
    wait([future := submit(pool, traced)], _HEAD_START_SECONDS)
    return future


def _joined(join: Callable[..., None], thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
    join(thread, *args, **kwargs)
    if slot.tracing is not None and (threads := slot.tracing.kept.get(_Threads)) and not thread.is_alive():
        threads.unjoined.discard(thread)


def wait_for_all(tracing: Tracing, seconds: float) -> None:
    """Waits for the job's threads, as Python does before it exits.

    A thread that cannot return is left once no more operators come.
    """
    threads, dispatch = tracing.kept.get(_Threads) or _Threads(), tracing.part(Dispatch)
    deadline = time.monotonic() + seconds
    for pool in threads.pools:
        pool.shutdown(wait=False)
    for thread in [each for each in threads.unjoined if not each.daemon]:
        while thread.is_alive():
            operators = dispatch.operators
            thread.join(_IDLE_SECONDS)
            if thread in threads.endless and dispatch.operators == operators:
                break
            if thread.is_alive() and time.monotonic() > deadline:
                what = f"The thread started at {threads.lines[thread]} had not ended with the script."
                tracing.guess(doubt(what, "Join it, or make it a daemon.", line=threads.lines[thread]))
                break


def note_risks(tracing: Tracing) -> None:
    """Raises a doubt for each line whose threads allocate while the job goes on.

    What a thread allocates beside the job may be alive at the job's peak, whenever the trace saw it.
    """
    threads = tracing.kept.get(_Threads) or _Threads()
    for (line, _), size in sorted(threads.allocated.items(), key=lambda item: hint(item[1])):
        if line in threads.alongside and hint(size):
            sentence = f"The thread started at {line} allocates while the job goes on, and may do so at its peak."
            tracing.guess(doubt(sentence, "Join the thread before the next step.", line=line), size)


def install() -> None:
    wrap(threading.Thread, "start", _start)
    wrap(threading.Thread, "join", _joined)
    wrap(ThreadPoolExecutor, "submit", _submit)

"""CUDA graphs and memory pools. The captured code is traced once, and a replay allocates nothing."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.patching import patch_present
from oomcheck.tracing.annotator import annotator

_POOL_NOTE = "A CUDA graph keeps all that its capture used, which is counted here as allocated."


class Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._pool: Any = None
        self._kept: torch.Tensor | None = None
        self._outer = (0, 0)

    def capture_begin(self, pool: Any = None, *_: Any, **__: Any) -> None:
        """Moves to a stream that stands for the graph's private pool: neither shares a block with the usual one."""
        recorder, self._pool = current().recorder, pool or _new_pool()
        self._outer = recorder.stream, recorder.most_held[recorder.card]
        recorder.stream, recorder.most_held[recorder.card] = self._pool[1], recorder.held[recorder.card]

    def capture_end(self) -> None:
        """Allocates what the capture used and freed, since the graph's pool keeps it, and goes back to the stream."""
        tracing, recorder = current(), current().recorder
        freed = recorder.most_held[recorder.card] - recorder.held[recorder.card]
        kept = tracing.kept.setdefault(("graph pool", self._pool), [0])  # graphs that share a pool share its blocks
        recorder.empty_cache()
        with annotator().section("pool of a CUDA graph"):
            self._kept = torch.empty(max(freed - kept[0], 0), dtype=torch.uint8, device="cuda")
        kept[0] = max(freed, kept[0])
        tracing.guess(stated(_POOL_NOTE))
        recorder.stream = self._outer[0]
        recorder.most_held[recorder.card] = max(recorder.most_held[recorder.card], self._outer[1])

    def pool(self) -> Any:
        return self._pool

    def reset(self) -> None:
        self._kept = None

    def replay(self, *_: Any, **__: Any) -> None:
        pass

    instantiate = register_generator_state = enable_debug_mode = debug_dump = replay


def _new_pool() -> tuple[int, int]:
    return 0, next(current().kept.setdefault("streams", itertools.count(1)))


@contextlib.contextmanager
def _capturing(graph: Graph, pool: Any = None, *_: Any, **__: Any) -> Iterator[None]:
    gc.collect()
    torch.cuda.empty_cache()
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


class MemPool:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.id = _new_pool()


@contextlib.contextmanager  # Dynamo looks for the `__wrapped__` of this whenever it meets a context manager
def _using(pool: MemPool, device: Any = None) -> Iterator[None]:
    with torch.cuda.Stream(stream_id=pool.id[1]):
        yield


def install() -> None:
    graphs = {"CUDAGraph": Graph, "graph": _capturing, "graph_pool_handle": _new_pool}
    pools = {"MemPool": MemPool, "use_mem_pool": _using}
    patch_present(torch.cuda, graphs | pools)
    patch_present(torch.cuda.graphs, graphs)
    patch_present(torch.cuda.memory, pools)

"""Triton without a GPU. A launch allocates nothing: the Python around it and the autotuner do, and both still run."""

import ast
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oomcheck.cuda.rules import scratch
from oomcheck.guesses import Guess, doubt, stated
from oomcheck.meta.recorder import Recorder, made_in
from oomcheck.meta.state import current
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.values.recipes import Origin, symbols_in
from oomcheck.patching import patch, require, when_imported, wrap
from oomcheck.trace.symbols import BATCH
from oomcheck.tracing.annotator import annotator

_FLUSH_BYTES = 256 << 20
"""The buffer that flushes L2 while a kernel is timed. From Triton's `CudaDriver.get_empty_cache_for_benchmark`."""


def forget_values(arguments: Iterable[Any]) -> None:
    """Drops the known values of a kernel's arguments.

    A kernel may write any tensor, so `torch.zeros(n)` must not go on reading as zeros. Integers that follow from the
    batch, such as labels and offsets, are what kernels read, and stay known.
    """
    for value in arguments:
        if isinstance(value, Tensor) and is_meta(value):
            storage = storage_of(value)
            storage.most_set = None
            if storage.value and (value.is_floating_point() or storage.value.origin == Origin.CONSTANT):
                storage.value = None


def _launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
    forget_values(tree_leaves((args, kwargs)))


def _benchmark(launch: Callable[[], Any], *args: Any, quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    """As `triton.testing.do_bench`. Each launch makes the autotuner's own copies for `restore_value`."""
    launch()
    with annotator().section("Triton's autotuner"):
        _flush = scratch(_FLUSH_BYTES)
    launch()
    return [1.0] * len(quantiles) if quantiles else 1.0


class _Tuned(dict[Any, Any]):
    """An autotuner's results. One that is keyed by a length tunes again at each new length, so here in each step."""

    @staticmethod
    def _plain(key: tuple[Any, ...]) -> tuple[Any, ...]:
        varies = any(not name.startswith(BATCH) for name in symbols_in(key))
        if varies:
            annotator().guess(stated("A Triton kernel is tuned for each new length, which is counted in every step."))
        return (*map(hint, key), len(current().recorder.programs) if varies else None)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._plain(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._plain(key))

    def __setitem__(self, key: Any, config: Any) -> None:
        super().__setitem__(self._plain(key), config)


def _tune(run: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    # Made-up timings must not reach the cache on disk, and a result from there would skip the tuning.
    tuner.cache_results, tuner.do_bench = False, _benchmark
    tuner.cache = current().kept.setdefault(("tuned", id(tuner)), _Tuned())
    return run(tuner, *args, **kwargs)


def _limits(index: int = 0) -> dict[str, int]:
    card: Any = torch.cuda.get_device_properties(index)
    return {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": 65536,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
    }


def _driver() -> Any:
    """Triton's own CUDA driver, without the C module that needs libcuda."""
    kind = require(import_module("triton.backends.nvidia.driver"), "CudaDriver")
    driver = kind.__new__(kind)
    vars(driver).update(
        utils=SimpleNamespace(get_device_properties=_limits),
        get_device_capability=lambda index=None: torch.cuda.get_device_capability(),
        get_current_stream=lambda index=None: 0,
        get_current_device=lambda: 0,
        set_current_device=lambda index: None,
        get_benchmarker=lambda: _benchmark,
    )
    return driver


def _stand_in(triton: Any) -> None:
    patch(triton, "runtime.JITFunction.run", _launch)
    wrap(triton, "runtime.Autotuner.run", _tune)
    patch(triton, "testing.do_bench", _benchmark)
    require(triton, "runtime.driver.set_active")(_driver())


def install() -> None:
    when_imported("triton", _stand_in)


def _asks_for_triton(path: str) -> bool:
    """Whether any name or import in a source file mentions Triton."""
    try:
        source = Path(path).read_bytes()
        nodes = ast.walk(ast.parse(source)) if b"triton" in source.lower() else iter(())
    except (OSError, SyntaxError, ValueError):
        return False
    names = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "module"))
    return any(isinstance(name, str) and "triton" in name.lower() for name in names)


def doubts_if_missing(recorder: Recorder) -> list[Guess]:
    """A doubt if Triton is not installed and a file that allocates in a step looks for it.

    Triton comes with PyTorch's CUDA builds for Linux. Code that finds none here may run other kernels there.
    """
    if sys.modules.get("triton") or ("triton" not in sys.modules and find_spec("triton")):
        return []
    lines = {allocation.site.line for events in recorder.programs[1:] for allocation in made_in(events)}
    files = sorted({line.rpartition(":")[0] for line in lines if line})
    return [
        doubt(
            f"The code in {file} looks for Triton, which is not installed here, and may take another path where it is.",
            "Install triton, or check in the environment that you train in.",
        )
        for file in files
        if _asks_for_triton(file)
    ][:1]

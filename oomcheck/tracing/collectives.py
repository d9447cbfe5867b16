"""Collectives move no data, and sharded weights give their memory back by resizing their storage."""

from typing import Any

import torch
from torch import UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from oomcheck.job.hooks import when_imported
from oomcheck.tracing.buffers import Place, Request
from oomcheck.tracing.context import current, slot
from oomcheck.tracing.symbols import hint


def finished(function: Any, args: Any) -> Any:
    """What an operator of `c10d` returns: the tensors that it would fill, and work that is done."""
    work = torch._C._distributed_c10d.FakeWork().boxed()  # type: ignore[attr-defined]
    returns = len(function._schema.returns)
    return (args[0], work) if returns == 2 else work if returns else None


def _propagate_untraced(module: Any) -> None:
    """DTensor works out the shapes of results on fake tensors, which take no memory."""
    propagate = module.ShardingPropagator._propagate_tensor_meta_non_cached

    def untraced(*args: Any, **kwargs: Any) -> Any:
        tracing, slot.tracing = slot.tracing, None
        try:
            with _disable_current_modes():
                return propagate(*args, **kwargs)
        finally:
            slot.tracing = tracing

    module.ShardingPropagator._propagate_tensor_meta_non_cached = untraced


def install() -> None:
    when_imported("torch.distributed.tensor._sharding_prop", _propagate_untraced)
    resize, size = UntypedStorage.resize_, UntypedStorage.nbytes

    def resized(storage: Any, count: Any) -> Any:
        buffer = getattr(storage, "buffer", None)
        if buffer is None:
            return resize(storage, count)
        old, recorder = buffer.allocation, current().recorder
        if buffer.place is Place.GPU:
            recorder.operator = "resize_"
            new = recorder.allocate(Request(count, category="parameters")) if hint(count) else None
            if old is not None:
                recorder.free(old)
            buffer.ledger, buffer.allocation = recorder, new
        return storage

    def held(storage: Any) -> Any:
        buffer = getattr(storage, "buffer", None)
        if buffer is None or buffer.ledger is None:
            return size(storage)
        return 0 if buffer.allocation is None else buffer.allocation.actual.request.size

    patches: dict[str, Any] = {"resize_": resized, "nbytes": held, "size": held}
    for name, patch in patches.items():
        setattr(UntypedStorage, name, patch)

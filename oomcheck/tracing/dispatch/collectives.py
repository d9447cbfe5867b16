"""Collectives move no data, and sharded weights give their memory back by resizing their storage."""

from typing import Any

import torch
from torch import ScriptObject, Tensor, UntypedStorage
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves, tree_map_only

from oomcheck.meta.ledger import Request
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device, device_of, local_part
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.patching import patch_all, when_imported
from oomcheck.trace.labels import Category
from oomcheck.tracing.dispatch import dtensor, other_ranks
from oomcheck.tracing.patches import groups

_ELEMENTWISE = frozenset({"add", "addcdiv", "addcmul", "div", "lerp", "maximum", "mul", "neg", "sqrt", "sub", "zero"})
_FUSED = frozenset(f"aten::_fused_{name}_" for name in ("adagrad", "adam", "adamw", "sgd"))


def finished(function: Any, args: Any) -> Any:
    """What an operator of `c10d` returns: the tensors that it would fill, and work that is done."""
    done, reduces = torch.futures.Future[Any](), function._schema.name == "c10d::allreduce_"
    done.set_result(args[0] if reduces else None)  # DDP's hooks read it
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    returns = len(function._schema.returns)
    return (args[0], work) if returns == 2 else work if returns else None


def note_group(args: Any) -> None:
    """Notes the use of a collective's process group, if a tensor is on the card.

    An operator of `c10d` is given its process group, and a functional one the group's name, last.
    """
    if not any(isinstance(each, Tensor) and device_of(each) is Device.GPU for each in tree_leaves(args)):
        return
    group = next((each for each in args if isinstance(each, ScriptObject | ProcessGroup)), args[-1])
    if isinstance(group := groups.unwrapped(group), ProcessGroup):
        groups.note_use(group)


def on_shards(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs an optimizer's element-wise `foreach` or fused operator on this rank's shards. Otherwise NotImplemented.

    DTensor would do the same, after planning it in a time that grows with the square of the number of weights.
    """
    name = function._schema.name.removeprefix("aten::_foreach_")
    if name.removesuffix("_") not in _ELEMENTWISE and name not in _FUSED:
        return NotImplemented
    lists = [value for value in args if isinstance(value, list) and value and isinstance(value[0], Tensor)]
    placements = [[getattr(tensor, "placements", None) for tensor in tensors] for tensors in lists]
    if name in _FUSED:  # the counts of steps are plain tensors
        placements = [placements[0], *filter(any, placements[1:])]
    if not lists or None in placements[0] or any(each != placements[0] for each in placements):
        return NotImplemented
    args, kwargs = tree_map_only(Tensor, local_part, (args, kwargs))
    results = function(*args, **kwargs)
    if results is None:
        return None
    pairs = zip(lists[0], results, strict=True)
    return [type(whole)(shard, whole._spec, requires_grad=False) for whole, shard in pairs]


def _tell_storages_apart(flat_param: Any) -> None:
    """Has FSDP1 compare storages themselves. It goes by their addresses, which are all 0 on the meta device."""
    patch_all(
        flat_param,
        {
            "_same_storage": lambda a, b: (
                local_part(a).untyped_storage()._cdata == local_part(b).untyped_storage()._cdata
            ),
            "_data_ptr_allocated": lambda tensor: tensor.untyped_storage().size() > 0,
        },
    )


def install() -> None:
    when_imported("torch.distributed.fsdp._flat_param", _tell_storages_apart)
    dtensor.install()
    other_ranks.install()
    resize, size = UntypedStorage.resize_, UntypedStorage.nbytes

    def resized(storage: Any, count: Any) -> Any:
        buffer = getattr(storage, "buffer", None)
        if buffer is None:
            return resize(storage, count)
        old, recorder = buffer.allocation, current().recorder
        if buffer.device is Device.GPU:
            recorder.operator, recorder.card = "resize_", buffer.card
            new = recorder.allocate(Request(count, category=Category.PARAMETERS)) if hint(count) else None
            if old is not None:
                recorder.free(old)
            buffer.ledger, buffer.allocation = recorder, new
        return storage

    def held(storage: Any) -> Any:
        buffer = getattr(storage, "buffer", None)
        if buffer is None or buffer.ledger is None:
            return size(storage)
        return 0 if buffer.allocation is None else buffer.allocation.actual.request.size

    patch_all(UntypedStorage, {"resize_": resized, "nbytes": held, "size": held})

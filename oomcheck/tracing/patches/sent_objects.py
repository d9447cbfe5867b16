"""The collectives that send Python objects. Every other rank is taken to send what this one does."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import slot
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.tracing.patches.groups import is_on_host, own_rank, replace_function


def _send_object(obj: Any, group: Any, *, is_received: bool) -> None:
    """Allocates what sending an object takes.

    NCCL takes each rank's pickle through the card (`_object_to_tensor` in distributed_c10d.py).
    """
    tracing, ranks = slot.tracing, dist.get_world_size(group)
    if tracing is None or ranks < 2 or is_on_host(group):
        return
    weigher = _Weigher(file := io.BytesIO())
    weigher.dump(obj)
    size = file.tell() + sum(map(hint, weigher.on_card + weigher.on_host))
    _own = torch.empty(size, dtype=torch.uint8, device="cuda")
    if is_received:
        torch.empty(ranks * size, dtype=torch.uint8, device="cuda")
    if is_received and (on_card := sum(weigher.on_card)):
        line = current_line()
        what = (
            f"The objects that are gathered at {line} hold CUDA tensors, which each rank loads onto the sender's card."
        )
        most = (ranks - 1) * tracing.gpu.overhead_bytes + ranks * on_card
        tracing.guess(doubt(what, "Move them to the CPU first.", line=line), most)


class _Weigher(pickle.Pickler):
    """Leaves the tensors out, and lists their bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.on_card: list[Size] = []
        self.on_host: list[Size] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        (self.on_card if value.is_cuda else self.on_host).append(value.numel() * value.dtype.itemsize)
        return int, ()


def _gather_objects(_: Any, object_list: list[Any], obj: Any, group: Any = None, **kwargs: Any) -> None:
    _send_object(obj, group, is_received=True)
    object_list[:] = [obj] * len(object_list)


def _gather_object(
    _: Any, obj: Any, object_gather_list: Any = None, dst: Any = None, group: Any = None, *args: Any, **kwargs: Any
) -> None:
    _send_object(obj, group, is_received=object_gather_list is not None)
    if object_gather_list is not None:
        object_gather_list[:] = [obj] * len(object_gather_list)


def _scatter_objects(
    _: Any, scatter_object_output_list: list[Any], scatter_object_input_list: Any = None, *args: Any, **kwargs: Any
) -> None:
    if scatter_object_input_list:
        scatter_object_output_list[0] = scatter_object_input_list[own_rank()]


def install() -> None:
    replace_function("all_gather_object", _gather_objects)
    replace_function("gather_object", _gather_object)
    replace_function("scatter_object_list", _scatter_objects)

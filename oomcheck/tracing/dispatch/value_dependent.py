"""Operators that no recording can describe, since what they do depends on values or on which storage they are given.

Each function gets the device of the results and the operator's arguments, and runs with the dispatch mode on. It may
return NotImplemented to leave the call to its rule.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from oomcheck.cuda.kernels import cub
from oomcheck.cuda.kernels.selection import count_nonzeros, unique_temporaries
from oomcheck.cuda.rules import aten, registrar
from oomcheck.meta.cards import running_card
from oomcheck.meta.layouts import Layout, dense_strides, format_order
from oomcheck.meta.storage import Device, adopt, device_of, is_meta, storage_of, unknown
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Origin, define, set_result
from oomcheck.tracing.dispatch import distinct_values, unruled
from oomcheck.tracing.dispatch.op_cache import RuleLedger
from oomcheck.tracing.dispatch.set_entries import bound_of

SPECIAL: dict[str, Callable[..., Any]] = {}


def special(*names: str) -> Callable[[Any], Any]:
    """Registers a function in `SPECIAL` for these operators."""
    return registrar(SPECIAL, names)


def made_at(device: Device, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
    """A new tensor whose values are not known."""
    if device is Device.CPU:
        return reading.on_cpu(shape, dtype)
    return unknown(torch.empty(shape, dtype=dtype, device=running_card()))


@special("_local_scalar_dense")
def _item(device: Device, tensor: Tensor) -> Any:
    return reading.item(tensor)


@special("equal")
def _equal(device: Device, first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and reading.item(torch.eq(first, second).all())


@special("allclose")
def _allclose(device: Device, first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> bool:
    return reading.item(torch.isclose(first, second, *args, **kwargs).all())


@special("_amp_foreach_non_finite_check_and_unscale_", "_assert_async", "_assert_async.msg")
@special("record_stream", "fsdp::record_grad_output_stream")
def _nothing(device: Device, /, *args: Any, **kwargs: Any) -> None:
    """Stands for operators that need do nothing.

    No gradient overflows, so the optimizer steps. Streams finish at once.
    """


def _passes(answer: bool, device: Device, tensor: Tensor) -> Tensor:
    """A flag that holds `answer`, so that PyTorch's checks pass, as in `torch.distributions` and anomaly detection."""
    return define(made_at(device, (), torch.bool), lambda _: torch.tensor(answer), frozenset(), Origin.CONSTANT)


special("_is_all_true")(functools.partial(_passes, True))
special("_is_any_true")(functools.partial(_passes, False))


@special("is_pinned")
def _is_pinned(device: Device, /, *args: Any, **kwargs: Any) -> bool:
    return False


@special("is_set_to")
def _is_set_to(device: Device, first: Tensor, second: Tensor) -> bool:
    is_shared = is_meta(first) and is_meta(second) and storage_of(first) is storage_of(second)
    return is_shared and Layout.of(first) == Layout.of(second)


@special("set_.source_Tensor")
def _set(device: Device, tensor: Tensor, source: Tensor) -> Tensor:
    return adopt(tensor, source)


@special("set_", "set_.source_Storage", "set_.source_Storage_storage_offset")
def _set_storage(device: Device, tensor: Tensor, *args: Any) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return tensor.set_(*args)


def _bytes_held(tensor: Tensor) -> Size:
    buffer = storage_of(tensor)
    if buffer.allocation is None:
        return Layout.of(tensor).nbytes
    if isinstance(buffer.ledger, RuleLedger):
        return buffer.ledger.requests[buffer.allocation].size
    return buffer.allocation.request.size


@special("resize_")
def _resize(
    device: Device, tensor: Tensor, size: Sequence[Size], memory_format: torch.memory_format | None = None
) -> Tensor:
    strides = dense_strides(size, format_order(len(size), memory_format))
    wanted = Layout(tuple(size), strides, tensor.storage_offset(), tensor.dtype)
    if wanted.nbytes > _bytes_held(tensor):
        adopt(tensor, made_at(device_of(tensor), size, tensor.dtype))
    return tensor.as_strided_(size, strides)


def _scatter_into_copy(function: OpOverload) -> Callable[..., Tensor]:
    """Makes the rule of `slice_scatter` and its kin, which copy the whole storage of their first argument.

    From clone_preserve_strides in TensorShape.cpp.
    """

    def rule(device: Device, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_meta(tensor) or 0 in map(hint, tensor.stride()):
            result = made_at(device, tensor.shape, tensor.dtype)
        else:
            whole = made_at(device, (_bytes_held(tensor) // tensor.dtype.itemsize,), tensor.dtype)
            result = whole.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset())
        set_result(result, function, (tensor, *args), kwargs, 0)
        return result

    return rule


for _name in ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"):
    special(_name)(_scatter_into_copy(getattr(aten, _name).default))


def _counted(
    device: Device,
    function: OpOverload,
    args: Any,
    kwargs: Any,
    bound: Size,
    shapes: Callable[[Size], Any],
    room: Size | None = None,
) -> Any:
    """The results of an operator whose first result has a length that depends on values.

    With `room`, they are made at that length and then shrunk, so they keep that memory.
    """
    name = function._schema.name.split("::")[-1].strip("_")

    def length(values: Tensor) -> int:
        result = function(values, *args[1:], **kwargs)
        return len(result if isinstance(result, Tensor) else result[0])

    simple = not any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
    size, exact = reading.count(args[0], length if simple else None, bound, name)
    results = [made_at(device, shape, dtype) for shape, dtype in shapes(size if room is None else room)]
    for result, (shape, _) in zip(results, shapes(size), strict=True):
        result.as_strided_(shape, dense_strides(shape))
    for index, result in enumerate(results if exact else ()):
        set_result(result, function, args, kwargs, index)
    return results[0] if len(results) == 1 else tuple(results)


@special("nonzero")
def _nonzero(device: Device, tensor: Tensor) -> Tensor:
    size, exact = reading.count(tensor, lambda values: int(values.count_nonzero()), bound_of(tensor), "nonzero")
    _held = count_nonzeros(tensor) if device is Device.GPU else []
    result = made_at(device, (tensor.dim(), size), torch.int64).t()
    if device is Device.GPU:
        cub.scan(tensor.numel(), 4)
    if exact:
        set_result(result, aten.nonzero.default, (tensor,), {}, 0)
    return result


@special("bincount")
def _bincount(device: Device, tensor: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    dtype = torch.int64 if weights is None else weights.dtype
    arguments = (tensor, weights, minlength)
    if weights is not None and dtype != torch.float32:
        _wide, dtype = weights.double(), torch.float64
    _range = tensor.aminmax() if hint(tensor.numel()) else None
    return _counted(
        device, aten.bincount.default, arguments, {}, minlength or tensor.numel(), lambda n: [((n,), dtype)]
    )


@special("repeat_interleave.Tensor")
def _repeat(device: Device, repeats: Tensor, output_size: Size = None) -> Tensor:
    size = reading.item(repeats.sum()) if output_size is None else output_size
    _ends = repeats.contiguous().cumsum(0)
    result = made_at(device, (size,), repeats.dtype)
    set_result(result, aten.repeat_interleave.Tensor, (repeats,), {}, 0)
    return result


def _unique(function: OpOverload) -> Callable[..., Any]:
    """Makes the rule of one of the forms of `unique`."""

    def rule(device: Device, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip((argument.name for argument in function._schema.arguments[1:]), args, strict=False)) | kwargs
        dim: Any = given.get("dim")

        def shapes(size: Size) -> list[tuple[Sequence[Size], torch.dtype]]:
            values = (
                [size] if dim is None else [size if d == dim % tensor.dim() else n for d, n in enumerate(tensor.shape)]
            )
            inverse = (tensor.shape if dim is None else [tensor.shape[dim]]) if given.get("return_inverse") else [0]
            counts = [size if given.get("return_counts") else 0]
            every: list[Any] = [(values, tensor.dtype), (inverse, torch.int64), (counts, torch.int64)]
            return every[: len(function._schema.returns)]

        if device is Device.GPU and dim is None:
            sort = function is not aten.unique_consecutive.default
            _held = unique_temporaries(tensor, sort=sort, inverse=bool(given.get("return_inverse")))
        elif device is Device.GPU:
            _held = [tensor.movedim(dim, 0).contiguous(), made_at(device, (3, tensor.shape[dim]), torch.int64)]
        bound = tensor.numel() if dim is None else tensor.shape[dim]
        if dim is None and function is not aten.unique_consecutive.default:
            bound = distinct_values.bound_of(tensor)
        room = tensor.numel() if dim is None else None
        return _counted(device, function, (tensor, *args), kwargs, bound, shapes, room)

    return rule


for _name in ("_unique", "_unique2", "unique_consecutive", "unique_dim"):
    special(_name)(_unique(getattr(aten, _name).default))


@special("masked_select")
def _masked_select(device: Device, tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), torch.atleast_1d(mask))
    return aten.index.Tensor(tensor, [mask])


@special("masked_scatter_backward")
def _masked_scatter_backward(device: Device, gradient: Tensor, mask: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Selects the gradient by the mask, and joins zeros for any unused part of the source, as PyTorch's C++ does."""
    selected = gradient.masked_select(mask)
    unused = math.prod(sizes) - selected.numel()
    if hint(unused) > 0:
        return torch.cat([selected, selected.new_zeros(unused)]).view(sizes)
    return selected[: math.prod(sizes)].view(sizes)


def _has_masks(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices with each mask replaced by the positions that `nonzero` gives for it."""
    masks = (torch.bool, torch.uint8)
    return [
        each
        for index in indices
        for each in (index.nonzero().unbind(1) if index is not None and index.dtype in masks else [index])
    ]


@special("index.Tensor")
def _index(device: Device, tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index.Tensor(tensor, _positions(indices)) if _has_masks(indices) else NotImplemented


@special("index_put_", "_index_put_impl_")
def _index_put(
    device: Device, tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    fills = not accumulate and len(indices) == 1 and hint(values.numel()) == 1
    if fills or not _has_masks(indices) or not is_meta(tensor):
        return NotImplemented
    return aten.index_put_.default(tensor, _positions(indices), values, accumulate)


@special("linalg_lstsq")
def _least_squares(device: Device, matrix: Tensor, sides: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    """The results of `linalg.lstsq`.

    A card's one driver, `gels`, gives no rank and no singular values. From the docs of `torch.linalg.lstsq`.
    """
    *leading, rows, columns = matrix.shape
    count = () if sides.dim() < matrix.dim() else sides.shape[-1:]
    shapes = (*leading, columns, *count), (*leading, *(count or (1,))) if rows > columns else (0,), (0,), (0,)
    kinds = matrix.dtype, matrix.dtype.to_real(), torch.int64, matrix.dtype.to_real()
    results = tuple(made_at(device, shape, kind) for shape, kind in zip(shapes, kinds, strict=True))
    unruled.account_for(aten.linalg_lstsq.default, (matrix, sides, results))
    return results


@special("torchvision::nms")
def _nms(device: Device, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    given = boxes.shape[0]
    _order, _sorted = made_at(device, (given,), torch.int64), made_at(device, boxes.shape, boxes.dtype)
    _overlaps = made_at(device, (given * ((given + 63) // 64),), torch.int64)
    return made_at(device, (reading.count(scores, None, given, "NMS")[0],), torch.int64)
